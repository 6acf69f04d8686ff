"""What `Bold` makes of stimuli, seen through `predict`."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import tuningfit as tfit
from tuningfit.fmri import Bold, designs
from tuningfit.spaces import Features, Timing

LINE = tfit.models.PowerLaw("x").fix(exponent=1)
TIMING = dict(
    center_duration=0.4, center_period=0.6, sigma_major=0.4, sigma_minor=0.2, angle=45, exponent=1
)


def hrf(time):
    return (stats.gamma.pdf(time, 6) - stats.gamma.pdf(time, 16) / 6) * 6 / 5


def signal(drive, bold, **more):
    params = {"amplitude": 1, **more}
    return tfit.predict(LINE, Features(x=drive), params, observation=bold)


def table(onset, duration=0.0):
    return pd.DataFrame({"onset": onset, "duration": duration})


@pytest.mark.parametrize("t_r", [0.5, 1, 2])
@pytest.mark.parametrize("slice_time_ref", [0, 0.5, 0.8])
def test_an_impulse_gives_the_same_hrf_at_any_t_r(t_r, slice_time_ref):
    bold = Bold(t_r, runs=[40], events=table([3.3]), slice_time_ref=slice_time_ref)
    found = signal([1], bold)
    np.testing.assert_allclose(found.time, (np.arange(40) + slice_time_ref) * t_r)
    np.testing.assert_allclose(found, hrf(found.time - 3.3), atol=1e-6)


@pytest.mark.parametrize("t_r", [0.5, 1, 2])
def test_a_volumes_stimulus_lasts_the_volume(t_r):
    found = signal(np.eye(30)[2], Bold(t_r, hrf_delay=1.0))
    expected = [integrate.quad(hrf, t - 3 * t_r, t - 2 * t_r)[0] for t in found.time.values - 1]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_kernel_is_used_as_given_run_by_run_and_the_baseline_is_not_convolved(rng):
    kernel, drive = [0.3, 2, -1, 0.5], rng.uniform(1, 2, 25)
    drive[[3, 4]] = np.nan
    found = signal(drive, Bold(1.3, runs=[10, 15], hrf=kernel), baseline=7)
    runs = np.split(np.nan_to_num(drive), [10])
    expected = np.concatenate([np.convolve(run, kernel)[: len(run)] for run in runs])
    np.testing.assert_allclose(found, expected + 7)


def test_a_kernel_takes_events_volume_by_volume():
    bold = Bold(2.0, runs=[6], events=table([2.0, 7.0], [0.0, 2.0]), hrf=[1, 10])
    np.testing.assert_allclose(signal([1, 2], bold), [0, 1, 10, 1, 11, 10])


@pytest.mark.parametrize("delay", [-2, 0, 2])
def test_nothing_spills_into_another_run(delay):
    bold = Bold(1.0, runs=[20, 20], hrf_delay=delay)
    assert not signal(np.eye(40)[19], bold)[20:].any()
    assert not signal(np.eye(40)[20], bold)[:20].any()


def test_each_units_own_delay_is_used():
    delays = [-2.5, 0.3, 1.7]
    found = signal([1], Bold(1.0, runs=[40], events=table([5.0])), hrf_delay=delays)
    np.testing.assert_allclose(found, hrf(found.time.values - 5 - np.c_[delays]), atol=5e-5)


def test_timing_volumes_give_the_same_parameters_as_their_events():
    volumes, bold = designs.timing(hrf_delay=0)
    onsets, shown, time = [], [], 0.0
    while time < 224 * 2.1:
        onsets.append(time)
        shown.append(int(time / 2.1 + 1e-9))
        time += volumes["period"][shown[-1]]
    events = Timing(volumes["duration"][shown], volumes["period"][shown])
    # Each event's offset falls in the middle of its period, as it does on average in a volume.
    impulses = table(onsets + events["period"] / 2 - events["duration"], events["duration"])
    model = tfit.models.TunedTiming().fix(exponent=1)
    series = tfit.predict(
        model, events, TIMING | {"amplitude": 1}, observation=Bold(2.1, runs=[224], events=impulses)
    )
    result = tfit.fit(model, volumes, series.values, observation=bold)
    assert result.r2 > 0.97
    np.testing.assert_allclose(
        [result.center_duration, result.center_period], [0.4, 0.6], atol=0.04
    )
    assert result.amplitude == pytest.approx(1, rel=0.1)


def test_a_timing_volume_holds_t_r_over_period_events():
    space = Timing([0.1, 0.1, np.nan], [0.5, 0.25, np.nan])
    model, params = tfit.models.PowerLaw("duration").fix(exponent=1), {"amplitude": 10}
    found = tfit.predict(model, space, params, observation=Bold(2.0, hrf=[1.0]))
    np.testing.assert_allclose(found, [4, 8, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"t_r": 2000}, "in seconds"),
        ({"t_r": 0}, "in seconds"),
        ({"high_pass": 128}, "give 1 / 128"),
        ({"hrf": "gamma"}, "hrf is one of"),
        ({"hrf": [1, 2], "hrf_delay": "shared"}, "used as given"),
        ({"runs": [10, 10]}, "each of the 20 volumes"),
        ({"events": table(np.arange(30) * 1500.0)}, "not milliseconds"),
        ({"events": table(np.arange(30) - 1000.0)}, "events run from -1000"),
        ({"events": table(np.arange(30), 300)}, "not milliseconds"),
        ({"runs": 2}, "number of volumes, such as"),
        ({"events": table([1.0, 2])}, "each of the 2 rows of events"),
        ({"events": [table([1.0])] * 2}, "2 events tables"),
        ({"runs": [30], "confounds": np.ones((29, 2))}, "confounds have"),
        ({"confounds": np.eye(30)}, "leaves nothing to fit"),
    ],
)
def test_bad_input_names_the_cause(options, message):
    space = Features(x=np.arange(30))
    with pytest.raises(ValueError, match=message):
        tfit.fit(LINE, space, np.arange(30), observation=Bold(**{"t_r": 2.0} | options))


def test_what_the_responses_say_of_themselves_is_checked():
    space, series = Features(x=np.arange(30)), signal(np.arange(30), Bold(2.0, runs=[10, 20]))
    with pytest.raises(ValueError, match=r"runs=\[10, 20\]"):
        tfit.fit(LINE, space, series, observation=Bold(2.0))
    with pytest.raises(ValueError, match=r"the responses have 1\.5"):
        tfit.fit(LINE, space, series.assign_attrs(t_r=1.5), observation=Bold(2.0, runs=[10, 20]))
    with pytest.raises(ValueError, match="need observation="):
        tfit.fit(LINE, space, series)


def test_timings_in_a_plain_space_are_refused():
    space = Features(duration=np.ones(30), period=np.arange(1, 31))
    with pytest.raises(ValueError, match="would not be counted"):
        tfit.fit(tfit.models.MonotonicTiming(), space, np.arange(30), observation=Bold(2.0))


def test_t_r_may_be_an_array_of_one_value():
    assert Bold(np.array(1.5)).t_r == 1.5
