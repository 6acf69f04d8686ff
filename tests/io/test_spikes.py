from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pynapple as nap
import pynwb
import pytest
import xarray as xr
from pynwb.behavior import Position, SpatialSeries

from tuningfit import io

RNG = np.random.default_rng(0)
SPIKES = {name: RNG.uniform(0, 100, count) for name, count in ((5, 900), (2, 300), (9, 0))}
TRIALS = pd.DataFrame({"onset": np.arange(1.0, 97, 3), "speed": np.tile([1, 2, 4, 8], 8)})
TRIALS["end"] = TRIALS.onset + RNG.uniform(1, 2.5, len(TRIALS))
TIMES = np.arange(0, 100, 0.05)
PLACES = np.column_stack([10 * np.sin(TIMES), 5 * np.cos(0.37 * TIMES)])


def by_hand(starts, stops):
    return [
        [sum((t >= a) & (t < b)) for a, b in zip(starts, stops, strict=True)]
        for t in SPIKES.values()
    ]


def test_counts_in_a_window_or_up_to_a_column():
    _, counts = io.read_spikes(SPIKES, TRIALS, "speed", window=(-0.5, 1))
    np.testing.assert_array_equal(counts, by_hand(TRIALS.onset - 0.5, TRIALS.onset + 1))
    assert counts.unit.values.tolist() == [5, 2, 9]
    _, counts = io.read_spikes(list(SPIKES.values()), TRIALS, "speed", stop="end")
    np.testing.assert_array_equal(counts, by_hand(TRIALS.onset, TRIALS.end))
    np.testing.assert_allclose(counts.exposure, TRIALS.end - TRIALS.onset)


def test_files_in_milliseconds(tmp_path):
    rows = [(unit, 1000 * time) for unit, times in SPIKES.items() for time in times]
    pd.DataFrame(rows, columns=["Unit", "Time"]).to_csv(tmp_path / "spikes.csv")
    TRIALS.assign(onset=1000 * TRIALS.onset).to_csv(tmp_path / "trials.tsv", sep="\t")
    files = tmp_path / "spikes.csv", tmp_path / "trials.tsv", "speed"
    _, counts = io.read_spikes(*files, window=(0, 500), time_unit="ms")
    np.testing.assert_array_equal(
        counts.sel(unit=[5, 2]), by_hand(TRIALS.onset, TRIALS.onset + 0.5)[:2]
    )
    assert (counts.exposure == 0.5).all()
    with pytest.raises(ValueError, match="look like milliseconds"):
        io.read_spikes(*files, window=(0, 500))
    with pytest.raises(ValueError, match=r"window is 0\.0005 s long"):
        io.read_spikes(*files, window=(0, 0.5), time_unit="ms")


@pytest.mark.parametrize(
    ("onsets", "options", "message"),
    [
        (1000 * TRIALS.onset, {"window": (0, 1)}, "same clock"),
        (TRIALS.onset / 1000, {"window": (0, 0.001)}, "same clock"),
        (TRIALS.onset + 50, {"window": (0, 1)}, "were not recorded"),
        (TRIALS.onset, {"window": (0, 500)}, "window is 500 s long"),
        (TRIALS.onset, {"window": 1}, "window must be"),
        (TRIALS.onset, {}, "either window"),
        (TRIALS.onset + 5, {"stop": "end"}, "has to be after onset"),
    ],
)
def test_times_that_cannot_be_right(onsets, options, message):
    with pytest.raises(ValueError, match=message):
        io.read_spikes(SPIKES, TRIALS.assign(onset=onsets), "speed", **options)


CLUSTERS = np.repeat([5, 2], [900, 300])
FLAT = np.concatenate([SPIKES[5], SPIKES[2]])


@pytest.mark.parametrize(
    "spikes",
    [
        {"Unit": CLUSTERS, "Time": FLAT},
        pd.Series(SPIKES),
        {unit: times[None] for unit, times in SPIKES.items()} | {1: 3.0, 3: np.empty((0, 0))},
    ],
)
def test_other_forms_of_spikes(spikes):
    _, counts = io.read_spikes(spikes, TRIALS, "speed", stop="end")
    np.testing.assert_array_equal(counts.sel(unit=[5, 2]), by_hand(TRIALS.onset, TRIALS.end)[:2])


@pytest.mark.parametrize(
    "spikes", [(FLAT, CLUSTERS), {"t": FLAT, "id": CLUSTERS}, np.c_[CLUSTERS, FLAT]]
)
def test_labels_are_not_taken_for_times(spikes):
    with pytest.raises(ValueError, match="Give a spike table"):
        io.read_spikes(spikes, TRIALS, "speed", stop="end")


def test_sample_numbers_are_not_milliseconds():
    trials = TRIALS.assign(onset=3e6 * TRIALS.onset, end=3e6 * TRIALS.end)
    with pytest.raises(ValueError, match="look like sample numbers"):
        io.read_spikes(np.round(3e6 * FLAT), trials, "speed", stop="end", time_unit="ms")


def test_time_outside_pynapples_support_is_missing():
    group = nap.TsGroup({5: nap.Ts(np.sort(SPIKES[5]))}).restrict(
        nap.IntervalSet([0, 60], [30, 80])
    )
    trials = nap.IntervalSet(TRIALS.onset, TRIALS.end, metadata=TRIALS[["speed"]])
    _, counts = io.read_spikes(group, trials, "speed", start="start", stop="end")
    seen = (TRIALS.end <= 30) | ((TRIALS.onset >= 60) & (TRIALS.end <= 80))
    expected = np.where(seen, by_hand(TRIALS.onset, TRIALS.end)[0], np.nan)
    np.testing.assert_array_equal(counts[0], expected)


def test_v1_counts_equal_the_derived_ones(data):
    from benchmarks.recordings import v1_direction

    space, counts = v1_direction()
    with np.load(data / "v1_direction" / "derived_counts.npz") as file:
        np.testing.assert_array_equal(counts, file["counts"].T)
        np.testing.assert_array_equal(space["direction"], file["direction_deg"])


@pytest.fixture(scope="module")
def nwb(tmp_path_factory):
    file = pynwb.NWBFile("simulated", "1", datetime(2027, 1, 1, tzinfo=UTC))
    file.add_trial_column("speed", "deg/s")
    for onset, speed, end in TRIALS.itertuples(index=False):
        file.add_trial(onset, end, speed=speed, tags=["a", "b"])
    file.add_unit_column("quality", "as sorted")
    for (unit, times), until in zip(SPIKES.items(), (100.0, 51.0, 100.0), strict=True):
        periods = [[0.0, 20.0], [20.0, until]]
        file.add_unit(id=unit, spike_times=np.sort(times), obs_intervals=periods, quality="good")
    place = SpatialSeries(name="place", data=PLACES, timestamps=TIMES, reference_frame="middle")
    file.create_processing_module("behavior", "tracking").add(Position(spatial_series=place))
    file.add_invalid_time_interval(97.5, 98.0)
    path = tmp_path_factory.mktemp("nwb") / "session.nwb"
    with pynwb.NWBHDF5IO(path, "w") as target:
        target.write(file)
    return path


def test_nwb_trials_are_missing_where_a_unit_was_not_observed(nwb):
    space, counts = io.read_nwb(nwb, "speed")
    expected = np.array(by_hand(TRIALS.onset, TRIALS.end), float)
    expected[1, TRIALS.end > 51] = np.nan
    np.testing.assert_array_equal(counts, expected)
    np.testing.assert_array_equal(space["speed"], TRIALS.speed)
    assert counts.sel(unit=2).unit_quality == "good"


def test_nwb_time_series_are_pooled_by_trial_and_bin(nwb):
    edges = np.linspace(-10, 10, 6)
    _, counts = io.read_nwb(nwb, {"x": "place/x"}, bins=edges)
    inside = [t for t in SPIKES[5] if ((t >= TRIALS.onset) & (t < TRIALS.end)).any()]
    expected = np.histogram(PLACES[TIMES.searchsorted(inside) - 1, 0], edges)[0]
    np.testing.assert_array_equal(counts.sel(unit=5).groupby("x").sum(), expected)
    np.testing.assert_allclose(counts.exposure[0].groupby("trial").sum(), TRIALS.end - TRIALS.onset)
    assert counts.sel(unit=2).where(counts.trial > 17).isnull().all()
    space, whole = io.read_nwb(nwb, ["place/x", "place/y"], bins=4, intervals=None)
    assert whole.exposure[0].sum() == pytest.approx(TIMES[-1] - 0.5, abs=0.11)
    assert len(np.unique(space["place/y"])) == 4


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ("contrast", {}, "no single column 'contrast'.*speed"),
        ("place/x", {}, "Give bins="),
        ("place/x", {"bins": [50, 60, 70]}, "outside its bins"),
        ("place/x", {"bins": 5, "cycles": {"x": 20}}, "cycles has"),
        ("pupil", {"bins": 5}, "behavior/Position/place/x"),
        ("speed", {"intervals": "stimuli"}, "Choose from .*'trials'"),
    ],
)
def test_nwb_errors_say_what_there_is(features, options, message, nwb):
    with pytest.raises(ValueError, match=message):
        io.read_nwb(nwb, features, **options)


@pytest.mark.parametrize("kind", ["truncated", "text", "netCDF"])
def test_other_files_are_not_nwb(kind, nwb, tmp_path):
    path = tmp_path / "other.nwb"
    path.write_bytes(nwb.read_bytes()[:9000] if kind == "truncated" else b"unit,time")
    if kind == "netCDF":
        TRIALS.to_xarray().to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="is not an NWB file"):
        io.read_nwb(path, "speed")


@pytest.mark.filterwarnings("ignore:::pynwb", "ignore:::hdmf")
def test_real_nwb_in_milliseconds_with_one_id_for_all_units(data):
    path = data / "formats" / "nwb_trials" / "spatial_data.nwb"
    with pytest.raises(ValueError, match="look like milliseconds"):
        io.read_nwb(path, "object_position")
    _, counts = io.read_nwb(path, "position", bins=20, time_unit="ms")
    assert counts.unit.values.tolist() == list(range(23))
    halves = [counts[:, counts.trial % 2 == side] for side in (0, 1)]
    odd, even = (h.groupby("position").sum() / h.exposure.groupby("position").sum() for h in halves)
    assert xr.corr(odd, even, "position")[13] == pytest.approx(0.78, abs=0.05)  # as its notes say


@pytest.mark.parametrize("return_counts", [False, True])
@pytest.mark.parametrize("fs", [20.0, 1.0])
def test_pynapple_curves_become_counts_and_seconds(return_counts, fs):
    support, scale = nap.IntervalSet(0, 2000 / fs), 20 / fs
    group = nap.TsGroup(
        {k: nap.Ts(np.sort(SPIKES[k]) * scale) for k in (2, 5)}, time_support=support
    )
    places = nap.TsdFrame(TIMES * scale, PLACES, columns=["x", "y"], time_support=support)
    how = {"bins": 6, "range": [(-20, 10), (-5, 5)], "fs": fs}
    curves = nap.compute_tuning_curves(group, places, return_counts=return_counts, **how)
    space, counts = io.from_pynapple(curves)
    rates = nap.compute_tuning_curves(group, places, **how).sel(x=counts.x, y=counts.y)
    np.testing.assert_allclose(counts / counts.exposure, rates)
    assert counts.sum("stimulus").values.tolist() == [300, 900]
    _, masked = io.from_pynapple(curves.where(curves.unit == 5).astype("f4"))
    np.testing.assert_array_equal(masked.sel(unit=5), counts.sel(unit=5))
    with pytest.raises(ValueError, match="say kind="):
        io.from_pynapple(curves.copy(data=np.sqrt(curves.values)))
    assert space["x"].min() > -15  # bins that were never visited are not zeros
    _, by_trial = io.read_spikes(
        group, TRIALS.assign(onset=TRIALS.onset * scale), "speed", window=(0, scale)
    )
    np.testing.assert_array_equal(
        by_trial.sel(unit=[5, 2]), by_hand(TRIALS.onset, TRIALS.onset + 1)[:2]
    )


def test_pynapple_means_of_a_signal_are_not_counts():
    place = nap.Tsd(TIMES, PLACES[:, 0])
    curves = nap.compute_tuning_curves(nap.TsdFrame(TIMES, PLACES**2), place, bins=8)
    space, means = io.from_pynapple(curves, "x")
    np.testing.assert_array_equal(means, curves)
    assert space.names == ("x",)
    assert means.occupancy.sum() == pytest.approx(100)
    assert "exposure" not in means.coords
    with pytest.raises(ValueError, match="no longer match"):
        io.from_pynapple(curves[:, 1:])
    with pytest.raises(TypeError, match="compute_tuning_curves"):
        io.from_pynapple(curves.to_pandas())
