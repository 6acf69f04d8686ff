import numpy as np
import pytest
import xarray as xr
from scipy import special
from sklearn import model_selection
from sklearn.metrics import r2_score

import tuningfit as tfit
from tests.bells import MODEL, SPACE, X, bell
from tuningfit.cv import Halves, KFold, LeaveOneOut
from tuningfit.spaces import Features

MODELS = {"bell": MODEL, "step": tfit.models.Sigmoid("x")}
CURVE = bell(X, 5, 1.5, 2, 1)


def repeated(values):
    return xr.DataArray(values, dims=["unit", "repeat", "stimulus"])


@pytest.fixture
def responses(rng):
    return repeated(CURVE + rng.normal(0, 0.3, (5, 3, 21)))


def by_hand(responses, tests, **options):
    """Held-out predictions, with each mask of (repeat, stimulus) in turn hidden from `fit`."""
    predicted = np.empty(responses.shape)
    for test in tests:
        result = tfit.fit(MODEL, SPACE, responses.where(~test), **options)
        curves = tfit.predict(MODEL, SPACE, result).values[:, None]
        predicted = np.where(test, curves, predicted)
    return predicted.reshape(len(predicted), -1).T


REPEAT, STIMULUS = np.indices((3, 21))


@pytest.mark.parametrize(
    ("cv", "fold"),
    [
        (LeaveOneOut("repeat"), REPEAT),
        (Halves(), REPEAT % 2),
        (None, REPEAT % 2),
        (LeaveOneOut("stimulus"), STIMULUS),
        (LeaveOneOut("run"), STIMULUS % 3),
        (model_selection.PredefinedSplit(np.arange(21) % 4), STIMULUS % 4),
        ([(np.arange(k, 21, 2), np.arange(1 - k, 21, 2)) for k in (0, 1)], STIMULUS % 2),
    ],
)
def test_r2_is_that_of_fits_that_never_saw_the_test_fold(cv, fold, responses):
    responses = responses.assign_coords(run=("stimulus", np.array(list("abc") * 7)))
    scores = tfit.compare(MODELS, SPACE, responses, cv=cv)
    predicted = by_hand(responses, [fold == k for k in np.unique(fold)])
    expected = r2_score(responses.values.reshape(5, -1).T, predicted, multioutput="raw_values")
    assert scores.r2.dims == ("model", "unit")
    np.testing.assert_allclose(scores.r2.sel(model="bell"), expected, atol=3e-4)


def test_counts_are_scored_by_deviance(rng):
    counts = repeated(rng.poisson(6 * CURVE, (5, 3, 21)))
    options = {"likelihood": "poisson", "exposure": 2}
    scores = tfit.compare(MODELS, SPACE, counts, cv=LeaveOneOut(), **options)
    y = counts.values.reshape(5, -1).T
    means = 2 * by_hand(counts, [k == REPEAT for k in range(3)], **options)
    expected = 1 - special.kl_div(y, means).sum(0) / special.kl_div(y, y.mean(0)).sum(0)
    np.testing.assert_allclose(scores.r2[0], expected, atol=1e-3)


def test_repeats_listed_in_the_space_are_repeats(responses):
    trials = Features(x=np.tile(X, 3))
    listed = tfit.compare(MODELS, trials, responses.values.reshape(5, -1), cv=LeaveOneOut())
    stacked = tfit.compare(MODELS, SPACE, responses, cv=LeaveOneOut())
    for name in ("r2", "floor", "ceiling", "aic"):
        np.testing.assert_allclose(listed[name], stacked[name], atol=1e-3, rtol=1e-3)


def test_held_out_stimuli_take_all_their_presentations_along(rng):
    noise = np.tile(rng.normal(size=(40, 21)), 4)  # the same on every presentation
    scores = tfit.compare({"bell": MODEL}, Features(x=np.tile(X, 4)), noise, cv=KFold(7))
    assert scores.r2.median() < 0


def test_group_splitters_take_a_coordinate(responses):
    responses = responses.assign_coords(run=("stimulus", np.arange(21) % 3))
    theirs = model_selection.LeaveOneGroupOut()
    xr.testing.assert_allclose(
        tfit.compare(MODELS, SPACE, responses, cv=theirs, groups="run").r2,
        tfit.compare(MODELS, SPACE, responses, cv=LeaveOneOut("run")).r2,
    )


def test_gain_is_refitted_only_when_asked_and_negative_scores_stay():
    responses = repeated([[CURVE, 10 * CURVE]])
    assert tfit.compare(MODELS, SPACE, responses).r2[0] < -1
    assert tfit.compare(MODELS, SPACE, responses, rescale=True).r2[0] == pytest.approx(1)


def test_criteria_are_lmfits(responses):
    scores = tfit.compare(MODELS, SPACE, responses).sel(model="bell", unit=0)
    single = tfit.as_lmfit(MODEL, SPACE, responses[0])
    np.testing.assert_allclose([scores.aic, scores.bic], [single.aic, single.bic], atol=0.05)


@pytest.mark.parametrize(
    ("likelihood", "gain"), [("gaussian", 1), ("poisson", 4), ("poisson", 0.2)]
)
def test_the_true_response_reaches_the_ceiling_on_average(likelihood, gain, rng):
    rates = np.broadcast_to(gain * CURVE, (1000, 2, 21))
    y = rng.normal(rates, 0.7) if likelihood == "gaussian" else rng.poisson(rates)
    loss = (lambda a, b: (a - b) ** 2) if likelihood == "gaussian" else special.kl_div
    truth = 1 - loss(y, rates).sum((1, 2)) / loss(y, y.mean((1, 2), keepdims=True)).sum((1, 2))
    constant = {"constant": tfit.models.Constant()}
    scores = tfit.compare(constant, SPACE, repeated(y), likelihood=likelihood)
    assert scores.ceiling.mean() == pytest.approx(truth.mean(), abs=0.03)
    np.testing.assert_allclose(scores.r2[0], scores.floor, atol=1e-5)


def test_best_names_a_clear_winner_and_no_other(rng):
    curves = np.repeat([CURVE, 2 * special.expit(3 * (X - 3)), 0 * X], 100, axis=0)
    responses = repeated(rng.normal(curves[:, None], 0.2, (300, 4, 21)))
    best = tfit.compare(MODELS, SPACE, responses).best.values.reshape(3, 100)
    assert (best[:2] == [["bell"], ["step"]]).mean() > 0.95
    assert np.isin(best[2], ["constant", "undecided"]).mean() >= 0.95
    twins = tfit.compare({"a": MODEL, "b": MODEL}, SPACE, responses[:100])
    assert (twins.best == "undecided").all()


def test_bad_units_leave_the_others_alone(responses):
    alone = tfit.compare(MODELS, SPACE, responses[:1])
    responses[1], responses[2], responses[3, 0, 0], responses[4, 1:] = np.nan, 0.1, np.inf, np.nan
    with pytest.warns(tfit.FitWarning, match="4 of 5"):
        scores = tfit.compare(MODELS, SPACE, responses)
    assert scores.status[0].values.tolist() == ["ok", "no_data", "constant", "infinite", "no_data"]
    assert scores.best.values.tolist() == ["bell", "undecided", "constant", *["undecided"] * 2]
    np.testing.assert_allclose(scores.r2[:, :1], alone.r2, atol=1e-4)
    assert scores.r2[:, 1:].isnull().all()


def test_a_spike_in_a_silent_fold_costs_a_finite_amount():
    counts = np.zeros((1, 2, 21))
    counts[0, 1, 3] = 1
    assert np.isfinite(tfit.compare(MODELS, SPACE, repeated(counts), likelihood="poisson").r2).all()


def test_scores_can_be_saved(responses, tmp_path):
    scores = tfit.compare(MODELS, SPACE, responses)
    tfit.save(scores, tmp_path / "scores.nc")
    xr.testing.assert_identical(tfit.load(tmp_path / "scores.nc"), scores)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": LeaveOneOut("repeat")}, "at least 2 of each stimulus"),
        ({"cv": LeaveOneOut("run")}, "Give the responses a coordinate 'run'"),
        ({"cv": KFold(30)}, "need at least 30"),
        ({"cv": 5}, "cv must be a splitter"),
        ({"cv": [([0, 1, 2], [2, 3])]}, "different ones to test on"),
        ({"cv": LeaveOneOut("stimulus"), "rescale": True}, "at least 3 distinct stimuli"),
        ({"alpha": 5}, "alpha must be"),
    ],
)
def test_bad_input_names_the_cause(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfit.compare(MODELS, SPACE, CURVE, **options)


@pytest.mark.parametrize(("peak", "repeats"), [(3, 2), (10, 2), (3, 5)])
def test_the_ceiling_of_counts_with_silent_stimuli(peak, repeats, rng):
    true = {"center": 5, "sigma": 1, "amplitude": peak, "baseline": 0.01}
    counts = repeated(rng.poisson(bell(X, *true.values()), (1000, repeats, 21)))
    scores = tfit.compare({"true": MODEL.fix(**true)}, SPACE, counts, likelihood="poisson")
    assert scores.ceiling.mean() == pytest.approx(scores.r2.mean().item(), abs=0.04)


def test_the_ceiling_is_for_the_tested_stimuli(rng):
    true = MODEL.fix(center=5, sigma=1.5, amplitude=2, baseline=1)
    responses = repeated(rng.normal(CURVE, 0.3, (300, 4, 21)))
    scores = tfit.compare({"true": true}, SPACE, responses, cv=[(np.arange(17), np.arange(17, 21))])
    assert scores.ceiling.mean() == pytest.approx(scores.r2.mean().item(), abs=0.1)


def test_an_offered_constant_can_win(rng):
    models = {"level": tfit.models.Constant(), "bell": MODEL}
    best = tfit.compare(models, SPACE, repeated(rng.normal(size=(100, 4, 21)))).best
    assert (best == "level").mean() > 0.7


def test_a_narrow_peak_with_little_noise_wins(rng):
    responses = repeated(rng.normal(bell(X, 5, 0.3, 1, 0), 0.01, (20, 2, 21)))
    assert (tfit.compare(MODELS, SPACE, responses).best == "bell").all()


def test_a_feature_that_no_model_reads_still_tells_stimuli_apart():
    space = Features(x=np.tile(X, 2), contrast=np.repeat([0, 1], 21))
    with pytest.raises(ValueError, match="at least 2 of each stimulus"):
        tfit.compare(MODELS, space, np.tile(CURVE, 2), cv=Halves())
