"""One unit's responses and fit, which the plots of single units share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from tuningfit.fitting.measurements import Measurements
from tuningfit.fitting.overview import provenance
from tuningfit.fitting.responses import STIMULUS, as_data_array, loaded
from tuningfit.fitting.stimuli import require_pair
from tuningfit.models import Model
from tuningfit.observation import TIME, Observation
from tuningfit.plot._axes import label, text
from tuningfit.spaces import Space

_MOST_LEVELS, _BINS = 48, 24


class Unit:
    """``values`` and ``weights`` are (repeat, presentation), and both 0 where missing."""

    def __init__(
        self,
        model: Model,
        space: Space,
        responses: Any,
        result: xr.Dataset,
        unit: Any,
        observation: Observation | None = None,
        exposure: Any = None,
        weights: Any = None,
    ) -> None:
        require_pair(model, space)
        if not isinstance(result, xr.Dataset):
            raise TypeError(f"The fourth argument must be a result, not {type(result).__name__}.")
        about, axis = provenance(result), STIMULUS if observation is None else TIME
        if about.get("observation") and observation is None:
            raise ValueError("This result was fitted to time series. Give its observation= too.")
        responses = as_data_array(responses, axis)
        how = about.get("likelihood", "gaussian"), weights, exposure, observation
        self.measurements = Measurements(space, responses, *how)
        if about.get("weighted") and weights is None:
            raise ValueError("This result was fitted with weights. Give those weights= too.")
        if about.get("exposed") and not self.measurements.exposed:
            raise ValueError("This result was fitted with an exposure. Give that exposure= too.")

        units = self.measurements.units
        wanted = _selection(unit, [*result.dims] or [*units.dims])
        self.result = loaded(_pick(result, wanted))
        wanted |= _own_labels(self.result, [*wanted, *units.dims])
        places = units.template.copy(data=np.arange(units.size).reshape(units.shape))
        self.place = np.array([_pick(places, wanted).item()])
        if self.measurements.chunked:
            data = self.measurements.data.data[np.unravel_index(self.place[0], units.shape)]
            self.measurements.hold(self.place, np.asarray(data)[None])
        taken = self.measurements.take(self.place, torch.device("cpu"))
        values = taken[0][0].numpy()
        self.weights = np.isfinite(values) * (1.0 if taken[1] is None else taken[1][0].numpy())
        self.values = np.where(self.weights > 0, values, 0.0)

        self.fitted = all(np.isfinite(self.result[n]) for n in model.parameters if n in self.result)
        named = [f"{dim} {value}" for dim, value in wanted.items()]
        fit = f"R² = {self.result.r2.item():.2f}" if self.fitted and "r2" in result else ""
        status = self.result.status.item() if "status" in result else "ok"
        self.title = text(", ".join(filter(None, [*named, fit, status * (status != "ok")])))
        if how[0] == "poisson":
            own = exposure is None and self.measurements.exposed
            self.quantity = label("rate", "spikes/s" if own else None)
        else:
            self.quantity = label(responses.name or "response", responses.attrs.get("units"))

    def means(self, *features: np.ndarray, values: np.ndarray | None = None) -> pd.DataFrame:
        """Return the responses' or values' ``mean`` and its ``error``, by the features."""
        seen = self.weights > 0
        keys = [np.broadcast_to(feature, seen.shape)[seen] for feature in features]
        y, w = (
            np.broadcast_to(self.values if values is None else values, seen.shape)[seen],
            self.weights[seen],
        )
        sums = pd.DataFrame({"w": w, "wy": w * y, "n": 1}).groupby(keys)
        residuals = y - (sums.wy.transform("sum") / sums.w.transform("sum")).to_numpy()
        squares, totals = pd.Series(w * residuals**2).groupby(keys).sum(), sums.sum()
        error = np.sqrt(squares / totals.w / (totals.n - 1))
        return pd.DataFrame({"mean": totals.wy / totals.w, "error": error})


def coarsened(feature: np.ndarray) -> np.ndarray:
    """Return a feature as it is or, if it is continuous, as the means of equally full bins."""
    levels = np.unique(feature)
    if len(levels) <= _MOST_LEVELS:
        return feature
    edges = np.quantile(feature, np.linspace(0, 1, _BINS + 1)[1:-1])
    return pd.Series(feature).groupby(edges.searchsorted(feature)).transform("mean").to_numpy()


def _selection(unit: Any, dims: list[Any]) -> dict[Any, Any]:
    if isinstance(unit, Mapping):
        return dict(unit)
    if unit is None:
        return {}
    if len(dims) != 1:
        raise ValueError(f"Give unit= as a dict with a label for each of the dims {dims}.")
    return {dims[0]: unit}


def _own_labels(result: xr.Dataset, dims: Any) -> dict[Any, Any]:
    return {dim: result[dim].item() for dim in dims if dim in result.coords}


def _pick(values: Any, wanted: Mapping[Any, Any]) -> Any:
    try:
        values = values.sel(
            {d: v for d, v in wanted.items() if d in values.dims or d in values.xindexes}
        )
    except (KeyError, IndexError):
        raise ValueError(
            f"There is no unit {dict(wanted)}. Give unit= a label, as in .sel."
        ) from None
    if any(size != 1 for size in values.sizes.values()):
        raise ValueError(f"This plot shows one of {dict(values.sizes)}. Choose it with unit=.")
    return values.squeeze()
