import numpy as np
import pytest
from scipy import optimize

import tuningfit as tfit
from tests.bells import MODEL, SPACE, X, bell, bells


@pytest.mark.parametrize("scale", [1, 1e-12])
def test_report_agrees_with_fit(scale, rng):
    y, weights = scale * bells(1)[0], rng.uniform(0.5, 2, 21)
    y[2] = np.nan
    ours, theirs = (f(MODEL, SPACE, y, weights=weights) for f in (tfit.fit, tfit.as_lmfit))
    assert "sigma" in theirs.fit_report()
    for name, parameter in theirs.params.items():
        assert parameter.value == pytest.approx(ours[name].item(), rel=1e-3, abs=0)
        assert parameter.stderr == pytest.approx(ours[f"{name}_stderr"].item(), rel=1e-2, abs=0)
    np.testing.assert_allclose(theirs.eval(x=X), tfit.predict(MODEL, SPACE, ours), rtol=1e-3)


def test_profile_intervals_work():
    result = tfit.as_lmfit(MODEL, SPACE, bells(1))
    (_, low), _, (_, high) = result.conf_interval(sigmas=[1])["center"]
    assert (high - low) / 2 == pytest.approx(result.params["center"].stderr, rel=0.1)


def test_constraints_tie_parameters():
    y = bells(1)[0]
    constraints = {"baseline": "amplitude / 4"}
    found = tfit.as_lmfit(MODEL, SPACE, y, constraints=constraints).params
    best = optimize.least_squares(lambda p: bell(X, *p, p[2] / 4) - y, [5, 1, 1]).x
    np.testing.assert_allclose(
        [found["center"], found["baseline"]], [best[0], best[2] / 4], rtol=1e-4
    )


def test_several_units_are_refused():
    with pytest.raises(ValueError, match="one unit, not 2"):
        tfit.as_lmfit(MODEL, SPACE, bells(2))


def test_an_expression_is_not_clipped_by_default_bounds():
    found = tfit.as_lmfit(MODEL, SPACE, bells(1), constraints={"sigma": "30 + center"}).params
    assert found["sigma"].value == pytest.approx(30 + found["center"].value)


def test_a_misspelt_constraint_is_refused():
    with pytest.raises(ValueError, match="no 'sgma'"):
        tfit.as_lmfit(MODEL, SPACE, bells(1), constraints={"sgma": "center"})


@pytest.mark.parametrize("feature", [X * 1e-12, X + 1e9])
def test_features_that_lmfit_cannot_resolve_are_refused(feature):
    with pytest.raises(ValueError, match="rescale the feature"):
        tfit.as_lmfit(MODEL, tfit.spaces.Features(x=feature), bells(1))
