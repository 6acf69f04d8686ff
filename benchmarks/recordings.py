"""Read the public recordings in TUNINGFIT_DATA, and print the verdicts on them."""

import os
from pathlib import Path

import numpy as np
import xarray as xr
from scipy.io import loadmat

import tuningfit as tfit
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


def selectivity(space, counts, samples=500):
    """Each V1 neuron's kind, beside its intervals."""
    how = {"likelihood": "poisson", "exposure": 2.0}
    model = tfit.models.DirectionTuning("direction")
    found = tfit.bootstrap(model, space, counts, samples=samples, rng=0, **how)
    tuned = tfit.classify(space, counts, **how).label == "tuned"
    kind = xr.where(found.direction_index_low > 0, "direction", "orientation")
    return found.assign(kind=kind.where(tuned, "unselective"))


if __name__ == "__main__":
    folder = Path(os.environ["TUNINGFIT_DATA"])
    v1 = selectivity(*v1_direction(folder))
    shown = [
        f"{name}{end}" for name in ("axis", "direction_index") for end in ("", "_low", "_high")
    ]
    table = v1[["kind", *shown, "dispersion"]].to_pandas()
    table.index += 1  # as the recording numbers its neurons
    print(table.round(2).to_string(), table.kind.value_counts(), table.describe(), sep="\n\n")
    mt = tfit.classify(*mt_speed(folder)).to_pandas()
    print(mt.groupby(["label", "direction_speed"]).depth.agg(["size", "median"]).round(2))
