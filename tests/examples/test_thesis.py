import numpy as np
import xarray as xr

from benchmarks.workloads import SPACE
from examples.thesis.analysis import response_models, two_fold


def test_each_half_is_scored_by_the_others_fit_and_poor_units_are_left_out(rng):
    rising = SPACE["duration"] ** 0.5
    halves = [[rising, rising + rising.std() / 2], rng.normal(size=(2, 210)), np.zeros((2, 210))]
    responses = xr.DataArray(np.array(halves), dims=["unit", "repeat", "stimulus"])
    fits = two_fold(responses, SPACE, response_models(SPACE))
    np.testing.assert_allclose(fits.r2.sel(model="monotonic"), [0.75, np.nan, np.nan], atol=1e-6)
    assert fits.excluded.values.tolist() == [0, 1, 1]
    assert fits.center_period[0] <= 0.95
