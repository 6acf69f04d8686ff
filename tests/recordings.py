"""Read the public recordings that the tests fit."""

import numpy as np
import xarray as xr
from scipy.io import loadmat

from tuningfit.spaces import Circular, Features


def v1_direction(data):
    """Spike counts (neuron, repeat, stimulus)."""
    with np.load(data / "v1_direction" / "derived_counts.npz") as file:
        counts, direction = file["counts"], file["direction_deg"]
    counts = counts[np.argsort(direction, kind="stable")].reshape(16, 11, 41).T
    space = Features(direction=Circular(np.unique(direction), cycle=360))
    return space, xr.DataArray(counts, dims=["neuron", "repeat", "stimulus"])


def mt_speed(data):
    """Rates (cell, repeat, stimulus), with NaN for the trials that a cell lacks."""
    cells = [loadmat(path, squeeze_me=True) for path in sorted((data / "mt_speed").glob("*/*.mat"))]
    speeds = np.unique(np.concatenate([cell["speed_values"] for cell in cells]))
    most = max(np.unique(cell["speed_values"], return_counts=True)[1].max() for cell in cells)
    rates = np.full((len(cells), most, len(speeds)), np.nan)
    for row, cell in zip(rates, cells, strict=True):
        for column, speed in zip(row.T, speeds, strict=True):
            trials = cell["response_values"][cell["speed_values"] == speed]
            column[: len(trials)] = trials
    return Features(speed=speeds), xr.DataArray(rates, dims=["cell", "repeat", "stimulus"])
