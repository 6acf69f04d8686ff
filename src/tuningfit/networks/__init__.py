"""Recurrent networks as a source of responses: build, train, evaluate and record."""

from tuningfit.networks._movies import split_movies, timing_movies, timing_sequence
from tuningfit.networks._next_frame import evaluate, predict_frames, train
from tuningfit.networks._recording import record
from tuningfit.networks._recurrent import RecurrentNet
from tuningfit.networks._training import DivergenceError

__all__ = [
    "DivergenceError",
    "RecurrentNet",
    "evaluate",
    "predict_frames",
    "record",
    "split_movies",
    "timing_movies",
    "timing_sequence",
    "train",
]
