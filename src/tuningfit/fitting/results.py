"""Put the engine's estimates in canonical form, and collect them in a labelled dataset."""

import inspect
import json
import warnings
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from tuningfit._engine.estimate import Estimates
from tuningfit._engine.targets import Status
from tuningfit.fitting.bounds import Bounds
from tuningfit.fitting.responses import Units
from tuningfit.models import Model
from tuningfit.spaces import Space

FORMAT_VERSION = 1


class FitWarning(UserWarning):
    """Some units could not be fitted, or did not converge. Their ``status`` says why."""


def canonical(estimates: Estimates, bounds: Bounds, lower: Tensor, upper: Tensor) -> None:
    """Order an exchangeable pair and wrap circular parameters, in place and within bounds."""
    names, exchange, values = bounds.model.parameters, bounds.model.exchange, estimates.values
    if exchange:
        larger, smaller = names.index(exchange.larger), names.index(exchange.smaller)
        turning, cycle = names.index(exchange.turning), bounds.cycle(exchange.turning) or 0.0
        order = list(range(len(names)))
        order[larger], order[smaller] = smaller, larger
        other = values[order]
        other[turning] = _wrap(values[turning] + cycle / 2, lower[turning], cycle)
        rows = [larger, smaller, turning]
        allowed = ((other >= lower) & (other <= upper))[rows].all(0)
        swap = allowed & (values[smaller] > values[larger])
        values.copy_(torch.where(swap, other, values))
        for paired in (estimates.stderr, estimates.at_bound, estimates.unidentified):
            paired.copy_(torch.where(swap, paired[order], paired))
    for row, name in enumerate(names):
        if bounds.wraps(name):
            values[row] = _wrap(values[row], lower[row], bounds.cycle(name) or 0.0)


def _wrap(values: Tensor, start: Tensor, cycle: float) -> Tensor:
    wrapped = (values - start) % cycle + start
    return torch.where(wrapped >= start + cycle, start, wrapped)


def derive(model: Model, space: Space, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the model's derived values."""
    known = {**parameters, **model.settings_in(space)}
    return {name: _call_by_name(formula, known) for name, formula in model.derived.items()}


def _call_by_name(formula: Callable[..., Tensor], known: Mapping[str, Any]) -> Tensor:
    arguments = inspect.signature(formula).parameters
    if any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values()):
        return formula(**known)
    return formula(**{name: known[name] for name in arguments if name in known})


def variable_names(model: Model) -> list[str]:
    """Return the names of a result's numeric variables, then those of its text."""
    stderr = [f"{name}_stderr" for name in model.parameters]
    return [*model.parameters, *model.derived, "r2", *stderr, "status", "at_bound", "unidentified"]


class Collector:
    """Gathers batches of estimates into a result."""

    def __init__(self, model: Model, space: Space, units: Units) -> None:
        self.model, self.space, self.units = model, space, units
        names = variable_names(model)
        taken = [*names, *units.dims, *(set(units.template.coords) - set(units.dims))]
        for name in names:
            if taken.count(name) > 1:
                raise ValueError(
                    f"The result will have a variable {name!r}, but a dim, coordinate or derived "
                    "value has that name already. Rename it."
                )
        self._numbers = np.empty((len(names) - 3, units.size))
        self._text = np.empty((3, units.size), dtype=object)  # units share a few string objects
        self._tally = np.zeros(len(Status), dtype=int)

    def add(self, batch: slice, estimates: Estimates) -> None:
        named = dict(zip(self.model.parameters, estimates.values, strict=True))
        derived = derive(self.model, self.space, named).values()
        rows = [*estimates.values, *derived, estimates.r2, *estimates.stderr]
        self._numbers[:, batch] = torch.stack(rows).cpu().numpy()
        status = estimates.status.cpu().numpy()
        self._tally += np.bincount(status, minlength=len(Status))
        self._text[0, batch] = np.array([s.name.lower() for s in Status], dtype=object)[status]
        self._text[1, batch] = self._listed(estimates.at_bound)
        self._text[2, batch] = self._listed(estimates.unidentified)

    def _listed(self, flags: Tensor) -> np.ndarray:
        """Return the names of each unit's flagged parameters, as one string."""
        names = np.array(self.model.parameters)
        columns = flags.cpu().numpy()
        codes = (1 << np.arange(len(names))) @ columns
        _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
        return np.array([" ".join(names[columns[:, unit]]) for unit in first], object)[inverse]

    def warn(self) -> None:
        counts = [f"{self._tally[s]} {s.name.lower()}" for s in list(Status)[1:] if self._tally[s]]
        if counts:
            warnings.warn(
                f"{self._tally[1:].sum()} of {self.units.size} units have no proper fit "
                f"({', '.join(counts)}). See the result's 'status'.",
                FitWarning,
                stacklevel=3,
            )

    def dataset(self, bounds: Bounds, options: Mapping[str, Any]) -> xr.Dataset:
        columns = zip(variable_names(self.model), [*self._numbers, *self._text], strict=True)
        return xr.Dataset(
            {name: (self.units.dims, column.reshape(self.units.shape)) for name, column in columns},
            coords=self.units.template.coords,
            attrs={
                "format_version": json.dumps(FORMAT_VERSION),
                "provenance": json.dumps(self._provenance(bounds, options), allow_nan=False),
            },
        )

    def _provenance(self, bounds: Bounds, options: Mapping[str, Any]) -> dict[str, Any]:
        def plain(bound: np.ndarray) -> float | str | None:
            return "per unit" if bound.ndim else float(bound) if np.isfinite(bound) else None

        return {
            "tuningfit": version("tuningfit"),
            "model": self.model.name,
            "features": self.model.features,
            "settings": self.model.settings_in(self.space),
            "bounds": {name: [plain(b) for b in pair] for name, pair in bounds.pairs.items()},
            "space": repr(self.space),
            **options,
        }
