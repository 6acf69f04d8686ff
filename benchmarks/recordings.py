"""Read the public recordings in TUNINGFIT_DATA, and print the verdicts on them."""

import os
from pathlib import Path

import pandas as pd
import xarray as xr
from scipy.io import loadmat

import tuningfit as tfit


def v1_direction():
    """Spike counts (unit, trial)."""
    folder = tfit.datasets.fetch("v1_direction")
    files = folder / "nds_cl_4_spiketimes.csv", folder / "nds_cl_4_stimulus.csv"
    columns = {"unit": "Neuron", "time": "SpikeTimes", "start": "StimOnset"}
    how = {"window": (0, 2000), "time_unit": "ms", "cycles": {"direction": 360}}
    return tfit.io.read_spikes(*files, {"direction": "Dir"}, **columns, **how)


def mt_speed(data):
    """Rates (unit, trial), with NaN for the trials that a cell lacks."""
    cells = [loadmat(path, squeeze_me=True) for path in sorted((data / "mt_speed").glob("*/*.mat"))]
    trials = pd.concat(
        pd.DataFrame(
            {"cell": number, "speed": cell["speed_values"], "rate": cell["response_values"]}
        )
        for number, cell in enumerate(cells)
    )
    return tfit.io.read_trials(trials, "speed", "rate", unit="cell")


def selectivity(space, counts, samples=500):
    """Each V1 neuron's kind, beside its intervals."""
    how = {"likelihood": "poisson"}
    model = tfit.models.DirectionTuning("direction")
    found = tfit.bootstrap(model, space, counts, samples=samples, rng=0, **how)
    tuned = tfit.classify(space, counts, **how).label == "tuned"
    kind = xr.where(found.direction_index_low > 0, "direction", "orientation")
    return found.assign(kind=kind.where(tuned, "unselective"))


if __name__ == "__main__":
    folder = Path(os.environ["TUNINGFIT_DATA"])
    v1 = selectivity(*v1_direction())
    shown = [
        f"{name}{end}" for name in ("axis", "direction_index") for end in ("", "_low", "_high")
    ]
    table = v1[["kind", *shown, "dispersion"]].to_pandas()
    print(table.round(2).to_string(), table.kind.value_counts(), table.describe(), sep="\n\n")
    mt = tfit.classify(*mt_speed(folder)).to_pandas()
    print(mt.groupby(["label", "direction_speed"]).depth.agg(["size", "median"]).round(2))
