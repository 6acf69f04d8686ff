"""Recurrent networks as a source of responses: build, train, evaluate and record."""

from tuningfit.networks._categories import accuracy, train_categories
from tuningfit.networks._convolutional import RecurrentConvNet, match_parameters
from tuningfit.networks._movies import split_movies, timing_movies, timing_sequence
from tuningfit.networks._next_frame import evaluate, predict_frames, train
from tuningfit.networks._recording import record, record_images
from tuningfit.networks._recurrent import RecurrentNet
from tuningfit.networks._training import DivergenceError

__all__ = [
    "DivergenceError",
    "RecurrentConvNet",
    "RecurrentNet",
    "accuracy",
    "evaluate",
    "match_parameters",
    "predict_frames",
    "record",
    "record_images",
    "split_movies",
    "timing_movies",
    "timing_sequence",
    "train",
    "train_categories",
]
