"""Reduce something that every frame has to one number per timing."""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from tuningfit.networks._movies import require_movies

POOLINGS = ("event", "movie", "second")


class Pool:
    """Pools ``per`` one of `POOLINGS`. With ``halves``, alternate shifts are kept apart."""

    def __init__(self, movies: xr.DataArray, per: str, halves: bool = False) -> None:
        require_movies(movies, "stimulus", "duration", "period", "window", "time")
        window, stimulus, duration, period = (
            movies[name].variable.set_dims(dict(movie=len(movies), frame=movies.shape[1])).values
            for name in ("window", "stimulus", "duration", "period")
        )
        if not (np.isin(window, [0, 1]).all() and window.any()):
            raise ValueError("The window must be True or False at each frame, and True somewhere.")
        window = window.astype(bool)
        stimuli, first, place = np.unique(stimulus, return_index=True, return_inverse=True)
        place, step = place.reshape(window.shape), float(movies.time[1] - movies.time[0])
        self._coords: dict = {"stimulus": stimuli}
        for name, values in (("duration", duration), ("period", period)):
            self._coords[name] = "stimulus", values.ravel()[first]
            if not np.array_equal(values.ravel()[first][place], values, equal_nan=True):
                raise ValueError(
                    "Different timings have one 'stimulus'. Make all the movies from one space."
                )
        self.repeats = 2 if halves and "shift" in movies.coords else 1
        half = movies["shift"].values[:, None] % 2 if self.repeats == 2 else 0
        self._cell = half * len(stimuli) + place
        self._lone = np.isclose(period.ravel()[first], step)  # its one shift serves both halves

        # A showing is one stimulus in one movie. Each has an equal say in its cell.
        counted = np.ones_like(window) if per == "movie" and "shift" in movies.coords else window
        cells = self.repeats * len(stimuli)
        keys = (np.arange(len(window))[:, None] * cells + self._cell)[counted]
        showings, showing, frames = np.unique(keys, return_inverse=True, return_counts=True)
        self._showings = np.bincount(showings % cells, minlength=cells)
        self._weights = np.zeros(window.shape)
        self._weights[counted] = 1 / (frames * self._showings[showings % cells])[showing]
        if per != "movie":
            self._weights *= (period if per == "event" else 1) / step

    def zeros(self, size: int, device: torch.device) -> Tensor:
        return torch.zeros(len(self._showings), size, dtype=torch.float64, device=device)

    def add(self, sums: Tensor, span: slice, values: Tensor) -> None:
        """Add values (movie, frame, anything) of some movies to the sums."""
        weights = torch.tensor(self._weights[span], dtype=values.dtype, device=values.device)
        cell = torch.tensor(self._cell[span], device=values.device)
        if (self._cell[span] == self._cell[span, :1]).all():
            sums.index_add_(0, cell[:, 0], (weights[:, None] @ values)[:, 0].double())
        else:
            sums.index_add_(0, cell.flatten(), (weights[..., None] * values).flatten(0, 1).double())

    def labelled(self, sums: Tensor, dim: str) -> xr.DataArray:
        """Return the sums over (``dim``, repeat, stimulus), with NaN where no movie was shown."""
        values = np.where(self._showings, sums.T.cpu().numpy(), np.nan)
        values = values.reshape(len(values), self.repeats, -1)
        values[:, 1:, self._lone] = values[:, :1, self._lone]
        return xr.DataArray(values, self._coords, [dim, "repeat", "stimulus"])
