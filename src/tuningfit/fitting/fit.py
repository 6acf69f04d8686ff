"""The main verb."""

from typing import Any, Literal

import numpy as np
import torch
import xarray as xr
from tqdm.auto import tqdm

from tuningfit._engine.budget import plan
from tuningfit._engine.estimate import estimate
from tuningfit._engine.grid import CELLS
from tuningfit._engine.problem import Problem
from tuningfit._engine.refine import refine as refine_batched
from tuningfit._engine.search import Strategy
from tuningfit._engine.targets import Observations
from tuningfit.fitting.bounds import Bounds
from tuningfit.fitting.lmfit_refiner import refine_with_lmfit
from tuningfit.fitting.options import parse_memory, require_count, resolve_device
from tuningfit.fitting.responses import Units, labelled, observation_weights
from tuningfit.fitting.results import Collector, canonical
from tuningfit.fitting.stimuli import pooled_curve, require_pair
from tuningfit.models import Model
from tuningfit.models._parameters import number_in
from tuningfit.spaces import Space

_REFINERS: dict[str | None, Any] = {
    "batched": refine_batched,
    "lmfit": refine_with_lmfit,
    None: None,
}
_LMFIT_BATCH = 64  # small enough for the progress bar to move


def fit(
    model: Model,
    space: Space,
    responses: Any,
    *,
    refine: Literal["batched", "lmfit"] | None = "batched",
    weights: Any = None,
    starts: int | None = None,
    max_iterations: int = 300,
    device: str | torch.device | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Fit a model to every unit, by least squares.

    Parameters
    ----------
    model : Model
        How a unit responds.
    space : Space
        What was shown.
    responses : DataArray, ndarray or Tensor
        With a ``stimulus`` dim, or with stimuli on the last axis. A ``repeat`` dim is pooled, and
        every other dim holds units. NaN is a missing observation.
    refine : {"batched", "lmfit", None}
        Refine all units at once, refine them one by one with lmfit, or stop after the grid.
    weights : DataArray or array_like, optional
        Each observation's relative precision (1 / variance): per stimulus, or anything that
        broadcasts to the responses. An observation of weight 0 or NaN is missing.
    starts : int, optional
        Refine this many starts for every unit, at most 64. By default a unit gets 1 to 16,
        according to how likely it is to have a better optimum.
    max_iterations : int
        The most steps to take from one start.
    device : str or torch.device, optional
        Where to compute. By default CUDA when present, and otherwise the CPU.
    max_memory : int or str, optional
        Working memory beyond the responses and the result, in bytes or such as ``"256MB"``.
        By default 1 GB on a CPU, and half of what is free on a GPU.
    progress : bool, optional
        Whether to show a progress bar. By default, in a terminal or notebook after two seconds.

    Returns
    -------
    xarray.Dataset
        Over the unit dims: each parameter and its ``<name>_stderr``, the model's derived values,
        ``r2``, and the strings ``status``, ``at_bound`` and ``unidentified``.

    Examples
    --------
    >>> import tuningfit as tfit
    >>> space = tfit.spaces.Features(size=[1, 2, 3, 4, 5, 6, 7])
    >>> result = tfit.fit(tfit.models.Gaussian("size"), space, [1, 2, 6, 9, 6, 2, 1])
    >>> print(f"{result.center.item():.2f} {result.status.item()}")
    4.00 ok
    """
    require_pair(model, space)
    if refine not in _REFINERS:
        raise ValueError(f"refine must be one of {list(_REFINERS)}, not {refine!r}.")
    require_count("max_iterations", max_iterations)
    require_count("starts", 1 if starts is None else starts, CELLS)
    device = resolve_device(device)
    data = labelled(responses, space)
    weights = observation_weights(weights, responses, data)
    units = Units(data)
    bounds = Bounds(model, space, units)
    collector = Collector(model, space, units)

    envelope = bounds.envelope(device)
    curve, stimulus = pooled_curve(model, space, envelope)
    observations = data.shape[-2] * data.shape[-1]
    sizes = plan(
        parse_memory(max_memory), device, observations, curve.stimuli, len(model.parameters)
    )
    heights = [w.height and number_in(space, w.height) for w in model.weights.values()]
    problem = Problem(curve, envelope, heights, sizes.elements)
    if not problem.finite:
        raise ValueError(
            f"{model.name} is NaN or infinite throughout its bounds in this space. "
            "tuningfit.testing.check_model shows where."
        )
    strategy = Strategy(_REFINERS[refine], max_iterations, starts, sizes.problems)

    values = data.values
    hidden = None if progress is None else not progress
    size = min(sizes.units, _LMFIT_BATCH) if refine == "lmfit" else sizes.units
    with tqdm(total=units.size, unit="unit", disable=hidden, delay=0 if progress else 2) as bar:
        for batch in units.batches(size):
            observed = Observations(
                torch.from_numpy(units.take(values, batch)).to(device),
                _batch_weights(weights, units, batch, device),
                stimulus,
            )
            lower, upper = bounds.batch(batch, device)
            box = envelope if bounds.shared_box else bounds.box(lower, upper)
            linear = slice(len(model.nonlinear), None)
            with torch.no_grad():
                found = estimate(problem, observed, box, lower[linear], upper[linear], strategy)
                canonical(found, bounds, lower, upper)
                collector.add(batch, found)
            bar.update(batch.stop - batch.start)
    collector.warn()
    options = {"refine": refine, "weighted": weights is not None, "device": device.type}
    return collector.dataset(bounds, options)


def _batch_weights(
    weights: np.ndarray | None, units: Units, batch: slice, device: torch.device
) -> torch.Tensor | None:
    if weights is None:
        return None
    shared = not any(weights.strides[:-2])
    taken = units.take(weights, slice(0, 1) if shared else batch)
    return torch.from_numpy(taken).to(device).nan_to_num(0.0)
