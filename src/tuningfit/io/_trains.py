"""The spike times of some units, and their counts in windows."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from tuningfit.io._design import Table, require_room
from tuningfit.io._tables import refuse

TimeUnit = Literal["s", "ms"] | None
_SECONDS = {None: 1.0, "s": 1.0, "ms": 1e-3}
# Read as seconds, milliseconds give a very long recording of very slow units.
_LONG, _SLOW = 1e4, 0.25


@dataclass(frozen=True)
class Trains:
    """``observed`` has each unit's (start, stop) rows, if it was not recorded throughout."""

    units: Sequence[Any]
    times: list[np.ndarray]
    time_unit: TimeUnit
    observed: Sequence[np.ndarray] | None = None

    def __post_init__(self) -> None:
        if self.time_unit not in _SECONDS:
            raise ValueError(f"time_unit must be 's' or 'ms', not {self.time_unit!r}.")
        for place, (unit, given) in enumerate(zip(self.units, self.times, strict=True)):
            times = np.asarray(getattr(given, "t", given), float)  # pynapple's are in `t`
            if times.ndim != 1 and times.shape[1:] != (1,):
                raise ValueError(f"Unit {unit!r} needs a list of spike times, not {times.shape}.")
            self.times[place] = np.sort(times[np.isfinite(times)])
        if not any(map(len, self.times)):
            raise ValueError("There are no spikes.")
        first, last = self.span
        fastest = max(map(len, self.times)) / max(last - first, _LONG)
        if self.time_unit is None and last - first > _LONG and fastest < _SLOW:
            hours = (last - first) / 3600
            raise ValueError(
                f"These times look like milliseconds: as seconds they span {hours:,.0f} hours, "
                f"with at most {fastest:.2g} spikes/s. Give time_unit='ms', or 's'."
            )

    @classmethod
    def read(cls, spikes: Any, unit: str, time: str, time_unit: TimeUnit) -> Self:
        if isinstance(spikes, str | os.PathLike | pd.DataFrame) or (
            isinstance(spikes, dict) and unit in spikes and time in spikes
        ):
            table = Table(spikes, "spikes", [unit, time])
            labels, times = table.labels(unit), table.numbers(time)
            refuse(table.column(unit), labels.isna(), table.name, "Each spike needs its unit.")
            spikes = dict(iter(times.groupby(labels)))
        if not isinstance(spikes, Mapping):
            spikes = dict(enumerate(spikes))
        return cls(list(spikes), list(spikes.values()), time_unit)

    @property
    def seconds(self) -> float:
        """The length of one unit of time."""
        return _SECONDS[self.time_unit]

    @property
    def span(self) -> tuple[float, float]:
        """The first and last spike of any unit."""
        spiking = [times for times in self.times if len(times)]
        return min(times[0] for times in spiking), max(times[-1] for times in spiking)

    def require_within(self, starts: np.ndarray, stops: np.ndarray) -> None:
        """Refuse windows that are on another clock than the spikes, or were never recorded."""
        first, last = self.span
        # A silence is believable if it would have held under 20 spikes at the usual rate.
        silence = max(20 * (last - first) / sum(map(len, self.times)), 10 / self.seconds)
        outside = (stops < first - silence) | (starts > last + silence)
        squeezed = stops.max() - starts.min() < (last - first) / 500 and stops.max() < last / 500
        if outside.any() or (squeezed and len(starts) > 2):
            raise ValueError(
                f"The trials run from {starts.min():g} to {stops.max():g}, but the spikes from "
                f"{first:g} to {last:g}. Give both in the same unit and on the same clock, and "
                "leave out trials that were not recorded."
            )

    def count(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return (unit, window) counts in [start, stop), or NaN where a unit was not observed."""
        require_room(len(self.times), len(starts))
        counts = np.empty((len(self.times), len(starts)))
        for row, times in zip(counts, self.times, strict=True):
            row[:] = times.searchsorted(stops) - times.searchsorted(starts)
        for row, periods in zip(counts, self.observed or (), strict=False):
            row[~covered(periods, starts, stops)] = np.nan
        return counts


def covered(periods: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Tell which windows lie wholly in the union of the (start, stop) rows of ``periods``."""
    if not len(periods):
        return np.zeros(len(starts), bool)
    begins, ends = np.asarray(periods)[np.argsort(periods[:, 0])].T
    ends = np.maximum.accumulate(ends)
    apart = begins[1:] > ends[:-1]
    begins, ends = begins[np.append(True, apart)], ends[np.append(apart, True)]
    place = begins.searchsorted(starts, "right") - 1
    return (place >= 0) & (stops <= ends[place])
