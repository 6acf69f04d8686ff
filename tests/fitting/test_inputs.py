import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import tuningfit as tfit
from benchmarks import workloads
from tests.bells import MODEL, SPACE, X, assert_same_tuning, bells
from tuningfit.spaces import Features, Timing

both_refiners = pytest.mark.parametrize("refine", ["batched", "lmfit"])


@both_refiners
def test_bad_units_get_a_reason_and_spoil_no_other(refine):
    y = bells(7)
    y[1], y[2, 4], y[3], y[4, 0], y[5, 3:] = np.nan, np.nan, 0.1, np.inf, np.nan
    with pytest.warns(tfit.FitWarning, match="4 of 7 units") as caught:
        result = tfit.fit(MODEL, SPACE, y, refine=refine)
    assert len(caught) == 1
    assert list(result.status) == ["ok", "no_data", "ok", "constant", "infinite", "too_few", "ok"]
    assert result[[*MODEL.parameters, "r2"]].isel(unit=[1, 3, 4, 5]).to_dataarray().isnull().all()
    assert_same_tuning(result.isel(unit=[0, 6]), tfit.fit(MODEL, SPACE, y[[0, 6]]))
    without = tfit.fit(MODEL, Features(x=np.delete(X, 4)), np.delete(y[2], 4))
    assert_same_tuning(result.isel(unit=2), without)


@both_refiners
@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e6, 0), (1, 1e6), (1e-200, 0)])
def test_the_unit_of_the_responses_changes_nothing(scale, offset, refine):
    plain, changed = (
        tfit.fit(MODEL, SPACE, y, refine=refine) for y in (bells(3), bells(3) * scale + offset)
    )
    assert_same_tuning(plain, changed)
    np.testing.assert_allclose(changed.amplitude / scale, plain.amplitude, rtol=1e-3)


@both_refiners
@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e-30, 0), (1e12, 0), (1, 1e9)])
def test_the_unit_of_a_feature_changes_nothing(scale, offset, refine):
    changed = tfit.fit(MODEL, Features(x=X * scale + offset), bells(3), refine=refine)
    changed = changed.assign(center=(changed.center - offset) / scale, sigma=changed.sigma / scale)
    assert_same_tuning(changed, tfit.fit(MODEL, SPACE, bells(3)))


@pytest.mark.parametrize("model", [tfit.models.TunedTiming(), tfit.models.MonotonicTiming()])
def test_milliseconds_for_seconds_change_no_r2(model, rng):
    y, seconds = workloads.noisy(50, rng), workloads.SPACE
    milliseconds = Timing(1000 * seconds["duration"], 1000 * seconds["period"])
    np.testing.assert_allclose(
        *(tfit.fit(model, s, y).r2 for s in (seconds, milliseconds)), atol=1e-5
    )


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@both_refiners
@pytest.mark.parametrize(
    "convert",
    [
        *(lambda a, t=dtype: a.astype(t) for dtype in ("f2", "f4", "i8", "u1", ">f8", ">i2")),
        read_only,
        lambda a: a[..., ::-1].copy()[..., ::-1],
        np.asfortranarray,
        np.ndarray.tolist,
        torch.tensor,
    ],
)
def test_any_kind_of_array_equals_float64(convert, refine):
    x, y = 2 * X, np.round(40 * bells(2))
    expected = tfit.fit(MODEL, Features(x=x), y, refine=refine)
    xr.testing.assert_identical(
        tfit.fit(MODEL, Features(x=convert(x)), convert(y), refine=refine), expected
    )


def test_masked_entries_and_zero_weights_are_missing():
    y, gaps = bells(3), bells(3, seed=1) > 2.5
    expected = tfit.fit(MODEL, SPACE, np.where(gaps, np.nan, y))
    assert_same_tuning(tfit.fit(MODEL, SPACE, np.ma.array(y, mask=gaps)), expected)
    assert_same_tuning(tfit.fit(MODEL, SPACE, np.where(gaps, np.inf, y), weights=~gaps), expected)


def test_the_responses_are_left_as_they_were():
    y = bells(1)[0]
    tfit.fit(MODEL, SPACE, y)
    np.testing.assert_array_equal(y, bells(1)[0])


def test_repeats_pool_and_r2_counts_every_observation(rng):
    y = bells(4, noise=0)[:, None] + rng.normal(0, 0.4, (4, 3, 21))
    y[0, 1, :9] = np.nan
    labelled = xr.DataArray(y, dims=["unit", "repeat", "stimulus"])
    pooled = tfit.fit(MODEL, SPACE, labelled)
    flat = tfit.fit(MODEL, Features(x=np.tile(X, 3)), y.reshape(4, -1))
    xr.testing.assert_allclose(pooled, flat, atol=1e-4)
    error = ((labelled - tfit.predict(MODEL, SPACE, pooled)) ** 2).mean(["repeat", "stimulus"])
    np.testing.assert_allclose(pooled.r2, 1 - error / labelled.var(["repeat", "stimulus"]))


def test_a_weight_counts_like_repeats(rng):
    counts = rng.integers(0, 4, 21)
    repeated = tfit.fit(MODEL, Features(x=X.repeat(counts)), bells(4).repeat(counts, axis=1))
    assert_same_tuning(tfit.fit(MODEL, SPACE, bells(4), weights=counts), repeated)


def test_unit_dims_and_coordinates_return():
    coords = {"layer": [3, 5], "cell": list("abc"), "depth": ("cell", [1, 2, 3]), "animal": "m1"}
    y = xr.DataArray(bells(6).reshape(2, 3, 21), dims=["layer", "cell", "stimulus"], coords=coords)
    result = tfit.fit(MODEL, SPACE, y.assign_coords(x=("stimulus", X)))
    xr.testing.assert_identical(result.r2.coords.to_dataset(), y.coords.to_dataset())
    assert tfit.predict(MODEL, SPACE, result).dims == y.dims


def test_no_units_give_an_empty_result():
    assert tfit.fit(MODEL, SPACE, np.empty((0, 21))).sizes == {"unit": 0}


def named(dims=("unit", "stimulus"), **coords):
    return xr.DataArray(bells(3), dims=dims, coords=coords)


@pytest.mark.parametrize(
    ("responses", "options", "message"),
    [
        (bells(3).T, {}, "transposed"),
        (named(x=("stimulus", X[::-1])), {}, "disagree on 'x'.*order"),
        (named(stimulus=X[::-1]), {}, "disagree on 'x'.*order"),
        (named(["trial", "stimulus"]), {}, r"rename\(trial='repeat'\)"),
        (named(["unit", "x"]), {}, "need a 'stimulus' dim"),
        (named(sigma=("unit", [1, 2, 3])), {}, "variable 'sigma'"),
        (bells(3).astype(complex), {}, "real numbers"),
        (bells(3), {"weights": -X}, "not negative"),
        (bells(3), {"weights": [1, 2, 3]}, "weights has 3 entries"),
        (bells(3), {"refine": "scipy"}, "refine must be one of"),
        (bells(3), {"device": "cuda:99"}, "CUDA devices"),
        (bells(3), {"max_memory": "lots"}, "number of bytes"),
        (bells(3), {"starts": 0}, "from 1 to 64"),
    ],
)
def test_bad_input_names_the_cause(responses, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfit.fit(MODEL, SPACE, responses, **options)


COUNTING = np.arange(21, 0, -1)


@pytest.mark.parametrize(
    "responses",
    [
        xr.DataArray(bells(2), dims=["unit", "stimulus"], coords={"stimulus": COUNTING}),
        xr.DataArray(
            bells(1)[0], dims="stimulus", coords={"x": ("stimulus", COUNTING.astype("O"))}
        ),
        pd.DataFrame(bells(2), columns=COUNTING),
        pd.DataFrame(bells(2), columns=pd.Index(COUNTING, name="x")),
    ],
)
def test_labels_in_another_order_are_noticed(responses):
    with pytest.raises(ValueError, match="disagree on 'x'"):
        tfit.fit(MODEL, Features(x=COUNTING[::-1]), responses)


def test_weights_in_another_order_are_noticed():
    weights = xr.DataArray(1 + X, dims="stimulus", coords={"x": ("stimulus", X[::-1])})
    with pytest.raises(ValueError, match="Weights and space disagree"):
        tfit.fit(MODEL, SPACE, bells(2), weights=weights)


def test_a_data_frame_and_a_series_keep_their_labels():
    table = pd.DataFrame(bells(3), index=pd.Index(list("abc"), name="cell"), columns=X)
    model = MODEL.fix(sigma=pd.Series([1, 2, 3], index=list("cba")))
    assert tfit.fit(model, SPACE, table).sigma.to_series().to_dict() == {"a": 3, "b": 2, "c": 1}


def test_a_selected_unit_finds_its_own_fixed_value():
    responses = xr.DataArray(bells(2), dims=["unit", "stimulus"], coords={"unit": ["a", "b"]})
    model = MODEL.fix(sigma=xr.DataArray([1, 2], coords={"unit": ["a", "b"]}))
    assert tfit.fit(model, SPACE, responses.sel(unit="b")).sigma == 2
