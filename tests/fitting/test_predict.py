import numpy as np
import pytest
import xarray as xr

import tuningfit as tfit
from tests.bells import MODEL, SPACE, X, bell, bells
from tuningfit.spaces import Circular, Features

TRUTH = {"center": [3, 6], "sigma": 1, "amplitude": 2, "baseline": 1}


def test_predicts_other_stimuli_from_a_result():
    result = tfit.fit(MODEL, SPACE, tfit.predict(MODEL, SPACE, TRUTH))
    curves = tfit.predict(MODEL, Features(x=[3.3, 20]), result)
    np.testing.assert_allclose(curves, bell(curves.x.values, np.array([[3], [6]]), 1, 2, 1))


def test_labelled_parameters_broadcast_and_fixed_ones_fill_in():
    center, sigma = xr.DataArray([3, 6], dims="a"), xr.DataArray([1, 2, np.nan], dims="b")
    curves = tfit.predict(MODEL.fix(amplitude=2), SPACE, {"center": center, "sigma": sigma})
    xr.testing.assert_allclose(curves, bell(curves.x, center, sigma, 2, 0).transpose("a", "b", ...))


def test_simulated_noise_is_seeded_and_has_the_given_sd():
    first, second = (
        tfit.simulate(MODEL, SPACE, TRUTH, noise=0.3, repeats=500, rng=0) for _ in "ab"
    )
    xr.testing.assert_identical(first, second)
    assert first.dims == ("unit", "repeat", "stimulus")
    assert (first - tfit.predict(MODEL, SPACE, TRUTH)).std() == pytest.approx(0.3, rel=0.02)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"center": 1}, r"needs values for \['sigma', 'amplitude'\]"),
        (TRUTH | {"basline": 1}, "has no"),
        (TRUTH | {"sigma": [1, 2, 3]}, "same units"),
    ],
)
def test_bad_parameters_name_the_cause(params, message):
    with pytest.raises(ValueError, match=message):
        tfit.predict(MODEL, SPACE, params)


def test_a_result_of_another_model_or_unit_is_noticed():
    with pytest.warns(UserWarning, match="fitted with Gaussian"):
        tfit.predict(tfit.models.LogGaussian("x"), SPACE, tfit.fit(MODEL, SPACE, bells(1)))
    model = tfit.models.VonMises("x")
    result = tfit.fit(model, Features(x=Circular(X * 34, 360)), bells(1))
    with pytest.raises(ValueError, match="unit that was fitted"):
        tfit.predict(model, Features(x=Circular(X, 2 * np.pi)), result)


def test_a_fitted_parameter_is_never_dropped():
    result = tfit.fit(tfit.models.LogGaussian("x", offset=True), SPACE, bells(1))
    with pytest.raises(ValueError, match="This result has the parameters"):
        tfit.predict(tfit.models.LogGaussian("x"), SPACE, result)


def test_a_setting_keeps_the_value_that_it_had_in_the_fit():
    count = tfit.models.Setting(lambda space: (space["x"] > 0).sum())

    @tfit.models.define(count=count)
    def share(x, *, count):
        return x / count

    result = tfit.fit(share, SPACE, X)
    np.testing.assert_allclose(tfit.predict(share, Features(x=[3, 4]), result), [3, 4])


def test_a_stored_setting_needs_no_feature_in_the_new_space():
    top = tfit.models.Setting(lambda space: space["level"].max())

    @tfit.models.define(power=tfit.models.Parameter(0.5, 3), top=top)
    def rising(x, *, power, top):
        return (x / top) ** power

    x = np.arange(1.0, 9)
    result = tfit.fit(rising, tfit.spaces.Features(x=x, level=x), x**2)
    assert tfit.predict(rising, tfit.spaces.Features(x=[3]), result).item() == pytest.approx(9)
