"""Collect the engine's estimates in a labelled dataset."""

import json
import warnings
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from tuningfit._engine.estimate import Estimates, unfitted
from tuningfit._engine.targets import Status
from tuningfit.fitting.fitter import Fitter
from tuningfit.fitting.warning import FitWarning
from tuningfit.models import Model

FORMAT_VERSION = 1
_STATUS_NAMES = np.array([status.name.lower() for status in Status], dtype=object)


def variable_names(model: Model) -> list[str]:
    """Return the names of the numeric variables that every result of a model has."""
    stderr = [f"{name}_stderr" for name in model.parameters]
    return [*model.parameters, *model.derived, "r2", *stderr]


def report_status(codes: np.ndarray, stacklevel: int = 3) -> np.ndarray:
    """Return the names of `Status` codes (..., unit), and warn of the units that are not ok."""
    tally = np.bincount(codes.max(tuple(range(codes.ndim - 1))), minlength=len(Status))
    counts = [f"{tally[s]} {s.name.lower()}" for s in list(Status)[1:] if tally[s]]
    if counts:
        warnings.warn(
            f"{tally[1:].sum()} of {tally.sum()} units have no proper fit "
            f"({', '.join(counts)}). See the result's 'status'.",
            FitWarning,
            stacklevel=stacklevel,
        )
    return _STATUS_NAMES[codes]


def listed(names: Sequence[str], flags: Tensor) -> np.ndarray:
    """Return each unit's flagged names as one string. Units share a few string objects."""
    kind = flags.new_zeros(flags.shape[1], dtype=torch.long)
    for rows in flags.split(24):  # so few that their bits fit beside the kinds so far
        powers = 2 ** torch.arange(len(rows), device=flags.device)
        codes = (kind << len(rows)) + (rows * powers[:, None]).sum(0)
        distinct, kind = codes.unique(return_inverse=True)
    examples = distinct.scatter(0, kind, torch.arange(len(kind), device=kind.device))
    texts = [" ".join(np.array(names)[unit]) for unit in flags[:, examples].T.cpu().numpy()]
    return np.array(texts, object)[kind.cpu().numpy()]


def stamped(result: xr.Dataset, provenance: Mapping[str, Any]) -> xr.Dataset:
    """Add the attributes that say what made a result."""
    return result.assign_attrs(
        format_version=json.dumps(FORMAT_VERSION),
        provenance=json.dumps({"tuningfit": version("tuningfit"), **provenance}, allow_nan=False),
    )


def describe_fit(fitter: Fitter) -> dict[str, Any]:
    """Return the provenance of a fit."""

    def plain(bound: np.ndarray) -> float | str | None:
        return "per unit" if bound.ndim else float(bound) if np.isfinite(bound) else None

    model, options, space = fitter.model, fitter.options, fitter.measurements.space
    scan = fitter.measurements.scan
    return {
        "model": model.name,
        "features": model.features,
        "cycles": [space.cycle(name) for name in model.features],
        "settings": model.settings_in(space),
        "bounds": {name: [plain(b) for b in pair] for name, pair in fitter.bounds.pairs.items()},
        "space": repr(space),
        "observation": scan and repr(scan.observation),
        "hrf": scan and scan.observation.hrf_name,
        "likelihood": fitter.measurements.likelihood,
        "weighted": fitter.measurements.weighted,
        "refine": options.refine,
        "starts": options.starts and int(options.starts),
        "max_iterations": int(options.max_iterations),
        "device": fitter.device.type,
    }


class Collector:
    """Gathers batches of estimates, and any ``extra`` numbers, into a result."""

    def __init__(self, fitter: Fitter, extra: Sequence[str] = ()) -> None:
        self.fitter, self.units = fitter, fitter.measurements.units
        nothing = unfitted(0, 0, torch.zeros(0))
        self._names = [*variable_names(fitter.model), *fitter.extras(nothing), *extra]
        self.units.require_free([*self._names, "status", "at_bound", "unidentified"])
        self._numbers = np.empty((len(self._names), self.units.size))
        self._flagged = np.empty((2, self.units.size), dtype=object)
        self._status = np.empty(self.units.size, dtype=np.int8)

    def add(self, batch: np.ndarray, estimates: Estimates, extra: Sequence[Tensor] = ()) -> None:
        """Store a batch. Rows of ``unidentified`` past the parameters are for derived values."""
        model, place = self.fitter.model, slice(batch[0], batch[-1] + 1)
        named = dict(zip(model.parameters, estimates.values, strict=True))
        derived = model.derive(self.fitter.measurements.space, named).values()
        rows = [*estimates.values, *derived, estimates.r2, *estimates.stderr]
        rows += [*self.fitter.extras(estimates).values(), *extra]
        for numbers, row in zip(torch.from_numpy(self._numbers), rows, strict=True):
            numbers[place] = row
        status = estimates.status
        if model.outside:
            outside = model.outside(self.fitter.measurements.space, named) & (status == Status.OK)
            status = status.masked_fill(outside, Status.OUTSIDE_FIELD)
        self._status[place] = status.cpu().numpy()
        for text, flags in zip(
            self._flagged, (estimates.at_bound, estimates.unidentified), strict=True
        ):
            text[place] = listed(self._names[: len(flags)], flags)

    def finish(self, **provenance: Any) -> xr.Dataset:
        variables = dict(zip(self._names, self._numbers, strict=True))
        variables["status"] = report_status(self._status, stacklevel=4)
        variables["at_bound"], variables["unidentified"] = self._flagged
        return stamped(self.units.dataset(variables), describe_fit(self.fitter) | provenance)
