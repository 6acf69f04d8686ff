"""Responses with their weights or exposure, as batches of tensors."""

from typing import Any, Literal

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from tuningfit.fitting.options import require_choice
from tuningfit.fitting.responses import (
    REPEAT,
    STIMULUS,
    Units,
    as_data_array,
    as_numpy,
    broadcast,
    check_features,
    in_order,
    labelled,
)
from tuningfit.fitting.scan import Scan
from tuningfit.observation import TIME, Observation
from tuningfit.spaces import Space

Likelihood = Literal["gaussian", "poisson"]


def require_likelihood(likelihood: str, exposure: Any, observation: object) -> None:
    require_choice("likelihood", likelihood, ["gaussian", "poisson"])
    if exposure is not None and likelihood != "poisson":
        raise ValueError("exposure is for counts, so it needs likelihood='poisson'.")
    if observation is not None and not isinstance(observation, Observation):
        raise TypeError(f"observation must be such as fmri.Bold(t_r=2.0), not {observation!r}.")
    if observation is not None and likelihood != "gaussian":
        raise ValueError("Time series under an observation take only likelihood='gaussian'.")


def _along_stimuli(values: Any) -> Any:
    """Rename a time series' dim, so that its samples are handled as stimuli are."""
    timed = isinstance(values, xr.DataArray) and TIME in values.dims
    return values.drop_vars(STIMULUS, errors="ignore").rename({TIME: STIMULUS}) if timed else values


class Measurements:
    """What a verb was given to work on. Counts come out as rates, weighted by their exposure."""

    def __init__(
        self,
        space: Space,
        responses: Any,
        likelihood: Likelihood = "gaussian",
        weights: Any = None,
        exposure: Any = None,
        observation: Observation | None = None,
    ) -> None:
        require_likelihood(likelihood, exposure, observation)
        self.space, self.likelihood = space, likelihood
        self.scan: Scan | None = None
        if observation is None:
            self.data = labelled(responses, space)
        else:
            series = as_data_array(responses, TIME)
            self.scan = Scan(observation, observation.schedule(space, series))
            self.data = in_order(_along_stimuli(series))
            responses, weights = _along_stimuli(responses), _along_stimuli(weights)
        self.units = Units(self.data)
        self.shape = self.data.shape[-2:]  # (repeat, presentation)
        self.observations = self.shape[0] * self.shape[1]  # of each unit
        self._values = self.data.values
        self._weights = self._like_data("weights", weights, responses)
        self._exposure = self._like_data("exposure", exposure, responses)
        self.weighted = weights is not None
        if likelihood == "poisson" and self._values.size:
            lowest = np.fmin.reduce(self._values, axis=None)
            if -np.inf < lowest < 0:
                raise ValueError(
                    f"likelihood='poisson' needs counts, but a response is {lowest:g}. "
                    "Give them without subtracting a baseline, and NaN where one is missing."
                )

    def take(self, batch: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Return values (unit, repeat, presentation) and weights, with one row if all share it."""
        values = self.units.take(self._values, batch, device)
        weights, exposure = (self._take(a, batch, device) for a in (self._weights, self._exposure))
        if exposure is None:
            return values, weights
        if ((exposure == 0) & (values > 0)).any():
            raise ValueError("A count is above 0 where its exposure is 0. Check their order.")
        exposure = exposure.nan_to_num(0.0)
        values /= torch.where(exposure > 0, exposure, 1.0)
        return values, exposure if weights is None else weights * exposure

    def _take(
        self, array: np.ndarray | None, batch: np.ndarray, device: torch.device
    ) -> Tensor | None:
        if array is None:
            return None
        shared = not any(array.strides[:-2])
        taken = self.units.take(array, batch[:1] if shared else batch, device)
        return taken if array is self._exposure else taken.nan_to_num(0.0)

    def _like_data(self, what: str, values: Any, responses: Any) -> np.ndarray | None:
        """Return a view of weights or exposures that is shaped like the labelled responses."""
        if values is None:
            return None
        if not isinstance(values, xr.DataArray):
            values = as_numpy(values)
            if values.ndim <= 1:
                values = xr.DataArray(values, dims=[STIMULUS][: values.ndim])
            else:  # axes are as in the responses that the user gave
                given = isinstance(responses, xr.DataArray)
                like = responses if given else self.data.isel({REPEAT: 0})
                values = xr.DataArray(broadcast(what, values, like), dims=like.dims)
        lowest, highest = (f.reduce(values.values, axis=None) for f in (np.fmin, np.fmax))
        if not (lowest >= 0 and highest < np.inf):
            raise ValueError(
                f"{what} must be finite and not negative, but runs from {lowest} to {highest}."
            )
        shaped = broadcast(what, values, self.data)
        by_label = STIMULUS in values.indexes and STIMULUS in self.data.indexes
        if STIMULUS in values.dims and not by_label and self.scan is None:
            check_features(what.capitalize(), values, self.space)
        return shaped
