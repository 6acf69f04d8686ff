"""What `classify` calls units of known shape, beside the rule that the better fit wins."""

import warnings

import numpy as np
import xarray as xr

import tuningfit as tfit
from benchmarks.families import MONOTONIC, TUNED, measured_twice, timing_voxels
from benchmarks.workloads import SPACE

UNITS = 2000
MODELS = {"tuned": tfit.models.TunedTiming(), "monotonic": tfit.models.MonotonicTiming()}

if __name__ == "__main__":
    warnings.simplefilter("ignore", tfit.FitWarning)
    print(f"{'':30}{'tuned':>8}{'monotonic':>11}{'flat':>7}{'better fit is tuned':>21}")
    for likelihood in ("gaussian", "poisson"):
        for name, make in (MONOTONIC | TUNED).items():
            rng = np.random.default_rng(2027)
            values = measured_twice(make(UNITS, rng), rng, likelihood)
            responses = xr.DataArray(values, dims=["unit", "repeat", "stimulus"])
            label = tfit.classify(SPACE, responses, likelihood=likelihood).label.values
            r2 = tfit.compare(MODELS, SPACE, responses, likelihood=likelihood).r2.values
            print(
                f"{likelihood:10}{name:20}{np.mean(label == 'tuned'):8.1%}"
                f"{np.mean(label == 'monotonic'):11.1%}{np.mean(label == 'flat'):7.1%}"
                f"{np.mean(r2[0] > r2[1]):21.1%}",
                flush=True,
            )
    cases = ((1, 1), (1, 0.3), (4, 1), (4, 0.1))
    print(f"\n{'fMRI: runs, noise':20}", *(f"{case!s:>13}" for case in cases))
    for name in MONOTONIC | TUNED:
        shares = []
        for runs, noise in cases:
            space, bold, series = timing_voxels(
                name, UNITS, np.random.default_rng(2027), noise, runs
            )
            shares.append(np.mean(tfit.classify(space, series, observation=bold).label == "tuned"))
        print(f"{name:20}", *(f"{share:13.1%}" for share in shares), flush=True)
