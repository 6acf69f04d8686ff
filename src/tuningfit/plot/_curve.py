"""One unit's tuning curve."""

from typing import Any

import numpy as np
import xarray as xr

from tuningfit.fitting.options import require_share
from tuningfit.fitting.predict import predict
from tuningfit.fitting.simulate import Rng
from tuningfit.inference.bootstrap import replicates
from tuningfit.models import Model
from tuningfit.observation import Observation
from tuningfit.plot._axes import (
    DATA,
    FIT,
    Axes,
    few_ticks,
    label,
    logarithmic,
    new_axes,
    round_the_cycle,
    scale_for,
)
from tuningfit.plot._unit import Unit, coarsened
from tuningfit.spaces import Circular, Space

_POINTS, _SAMPLES = 300, 400


def curve(
    model: Model,
    space: Space,
    responses: Any,
    result: xr.Dataset,
    *,
    unit: Any = None,
    level: float | None = 0.95,
    observation: Observation | None = None,
    exposure: Any = None,
    weights: Any = None,
    rng: Rng = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw a unit's mean responses with their standard errors, its fitted curve, and a band.

    Parameters
    ----------
    model, space, responses, observation, exposure, weights
        As they were given to `~tuningfit.fit`. The model has to read one feature. For time series
        there are no points, and the curve is the response before the HRF.
    result : xarray.Dataset
        The fit.
    unit : label or dict, optional
        Which unit, as for ``.sel``, if there are several.
    level : float or None
        The band's confidence at each point, from 400 refits as in `~tuningfit.bootstrap`.
    rng : int or numpy.random.Generator
        The source of the refits' randomness.
    ax : Axes, optional
        New axes are polar for a circular feature. Given ones may be polar or not.
    """
    one = Unit(model, space, responses, result, unit, observation, exposure, weights)
    names = model.features or space.names
    if len(names) != 1 or space[names[0]].ndim != 1:
        raise ValueError(
            f"A curve needs one feature, but {model.name} reads {list(names)}. "
            "Use plot.maps for two, and plot.series or plot.coverage for a pRF."
        )
    name, cycle = names[0], space.cycle(names[0])
    feature = space[name] % cycle if cycle else space[name]
    seen = one.weights.any(0) if observation is None and one.weights.any() else ~np.isnan(feature)
    levels = np.unique(feature[seen])
    x = np.linspace(0, cycle, _POINTS) if cycle else _between(levels)
    fine = Space({name: Circular(x, cycle) if cycle else x})
    ax = new_axes(ax, polar=bool(cycle))
    if ax.name == "polar" and not cycle:
        raise ValueError(f"Polar axes need a circular feature, which {name!r} is not.")
    factor = round_the_cycle(ax, cycle) if cycle else 1.0
    if one.fitted:
        if level is not None:
            require_share("level", level)
            draws = replicates(model, one.measurements, one.place, one.result, _SAMPLES, rng)
            ends = predict(model, fine, draws).quantile(
                [(1 - level) / 2, (1 + level) / 2], "sample"
            )
            ax.fill_between(x * factor, *ends.values, color=FIT, alpha=0.2, linewidth=0)
        ax.plot(x * factor, predict(model, fine, one.result), color=FIT)
    if observation is None:
        data = one.means(coarsened(feature))
        ax.errorbar(
            data.index * factor, data["mean"], data["error"], fmt="o", color=DATA, markersize=4
        )
    if not cycle:
        scale_for(ax, "x", levels)
    ax.set(xlabel=label(name, space.units.get(name)), title=one.title)
    if ax.name == "polar":
        ax.set_ylim(bottom=min(0.0, ax.dataLim.y0))
        few_ticks(ax.yaxis)
        ax.set_xlabel(f"{one.quantity} by {ax.get_xlabel()}")
    else:
        ax.set_ylabel(one.quantity)
    return ax


def _between(levels: np.ndarray) -> np.ndarray:
    """Return points that follow a curve on the axis that these levels get."""
    if not logarithmic(levels):
        return np.linspace(levels[0], levels[-1], _POINTS)
    least = levels[levels > 0][0]
    return np.union1d(np.linspace(levels[0], least, 30), np.geomspace(least, levels[-1], _POINTS))
