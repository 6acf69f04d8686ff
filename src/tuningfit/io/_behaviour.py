"""Spike counts by the value of something that varies continuously, such as position."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tuningfit.io._design import feature_space, labelled
from tuningfit.io._trains import Trains
from tuningfit.spaces import Space

_GAP = 3  # a sample that lasts this many usual steps has a gap after it
BLOCKS = 10  # of time, which stand in for trials where there are none


def binned(
    trains: Trains,
    series: Mapping[str, tuple[np.ndarray, np.ndarray]],
    trials: tuple[np.ndarray, np.ndarray] | None,
    bins: Any,
    cycles: Mapping[str, float],
) -> tuple[Space, xr.DataArray]:
    """Pool the samples of ``series``, each (times, values), by trial and by bin.

    Neighbouring samples share noise, so it is the trials that count as repeats.
    """
    edges = np.unique(np.concatenate([times for times, _ in series.values()]))
    if trials is None:
        blocks = np.linspace(edges[0], edges[-1], BLOCKS + 1)
        trials = blocks[:-1], blocks[1:]
    trains.require_within(*trials)
    # Between these moments, neither the trial nor any feature changes.
    ends = {name: _ends(times) for name, (times, _) in series.items()}
    edges = np.unique(np.concatenate([edges, *ends.values(), *trials]))
    starts, stops = edges[:-1], edges[1:]
    order = np.argsort(trials[0], kind="stable")
    pieces = {"trial": _current(trials[0][order], trials[1][order], order, starts)}
    for name, (times, values) in series.items():
        pieces[name] = _current(times, ends[name], values, starts)
    table = pd.DataFrame(pieces).dropna()
    if table.empty:
        raise ValueError(f"No sample of {list(series)} lies in a trial. Check their clocks.")
    for name in series:
        own = bins[name] if isinstance(bins, Mapping) else bins
        table[name] = _centres(table[name].to_numpy(), own, cycles.get(name))
    table = table.dropna().astype({"trial": int})
    starts, stops = starts[table.index], stops[table.index]
    groups = table.groupby(list(table))
    place, rows = groups.ngroup().to_numpy(), groups.size().index.to_frame(index=False)
    counts = np.stack([np.bincount(place, row) for row in trains.count(starts, stops)])
    exposure = np.bincount(place, stops - starts) * trains.seconds
    space = feature_space({name: rows[name] for name in series}, cycles)
    return space, labelled(counts, trains.units, rows, exposure)


def _ends(times: np.ndarray) -> np.ndarray:
    """Return until when each sample holds."""
    steps = np.diff(times, append=np.inf)
    if len(times) < 2 or not (steps >= 0).all():
        raise ValueError("A time series needs at least 2 timestamps, in rising order.")
    usual = np.median(steps[:-1])
    return np.where(steps < _GAP * usual, np.append(times[1:], np.inf), times + usual)


def _current(starts: np.ndarray, stops: np.ndarray, values: Any, times: np.ndarray) -> np.ndarray:
    place = starts.searchsorted(times, "right") - 1
    return np.where((place >= 0) & (times < stops[place]), values[place], np.nan)


def _centres(values: np.ndarray, bins: Any, cycle: float | None) -> np.ndarray:
    """Return the middle of each value's bin, or NaN if it is in none."""
    if isinstance(bins, Integral) and int(bins) >= 2:
        low, high = (0, cycle) if cycle else (values.min(), values.max())
        bins = np.linspace(low, high, int(bins) + 1)
    edges = np.asarray(bins, float)
    if edges.ndim != 1 or len(edges) < 3 or not (np.diff(edges) > 0).all():
        raise ValueError(f"bins must be a number of at least 2, or rising edges, not {bins!r}.")
    if cycle:
        values = (values - edges[0]) % cycle + edges[0]
    place = edges[1:-1].searchsorted(values, "right")
    inside = (values >= edges[0]) & (values <= edges[-1])
    return np.where(inside, (edges[place] + edges[place + 1]) / 2, np.nan)
