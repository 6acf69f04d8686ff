"""One unit's responses over two features."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tuningfit.fitting.predict import predict
from tuningfit.models import Model
from tuningfit.plot._axes import label, logarithmic, row_of_axes, scale_for
from tuningfit.plot._unit import Unit, coarsened
from tuningfit.spaces import Space


def maps(
    model: Model,
    space: Space,
    responses: Any,
    result: xr.Dataset,
    *,
    unit: Any = None,
    exposure: Any = None,
    weights: Any = None,
    axes: Any = None,
) -> np.ndarray:
    """Draw a unit's mean responses, its fit and their difference, over two features.

    Parameters
    ----------
    model, space, responses, result, unit, exposure, weights
        As in `curve`. The model, or else the space, has to have two features.
    axes : three Axes, optional
        For the data, the fit and the residual. Stimuli that were not shown stay blank.
    """
    one = Unit(model, space, responses, result, unit, None, exposure, weights)
    names = model.features if len(model.features) == 2 else space.names
    if len(names) != 2 or any(space[name].ndim != 1 for name in names):
        raise ValueError(f"Maps need two features, not {list(names)}. Use plot.curve for one.")
    cycles = [space.cycle(name) for name in names]
    features = [
        coarsened(space[n] % c if c else space[n]) for n, c in zip(names, cycles, strict=True)
    ]
    data = one.means(*features)["mean"]
    fit = one.means(*features, values=predict(model, space, one.result).values)["mean"]
    x, y = (np.unique(feature) for feature in features)
    shared = {"vmin": np.fmin(data.min(), fit.min()), "vmax": np.fmax(data.max(), fit.max())}
    reach = np.nan_to_num((data - fit).abs().max()) or 1.0
    panels: dict[str, tuple[pd.Series, dict[str, Any]]] = {
        "data": (data, shared),
        "fit": (fit, shared),
        "residual": (data - fit, {"vmin": -reach, "vmax": reach, "cmap": "RdBu_r"}),
    }
    axes, meshes = row_of_axes(axes, 3, (11, 3.2)), []
    for ax, (title, (values, colours)) in zip(axes, panels.items(), strict=True):
        image = values.unstack(0).reindex(index=y, columns=x).to_numpy()
        meshes.append(ax.pcolormesh(_edges(x), _edges(y), image, **colours))
        scale_for(ax, "x", x)
        scale_for(ax, "y", y)
        ax.set(xlabel=label(names[0], space.units.get(names[0])), facecolor="0.92")
        ax.set_title(f"{title}: {one.title}" if title == "fit" and one.title else title)
    axes[0].set_ylabel(label(names[1], space.units.get(names[1])))
    axes[1].figure.colorbar(meshes[1], ax=axes[1], label=one.quantity)
    axes[2].figure.colorbar(meshes[2], ax=axes[2], label="data - fit")
    return axes


def _edges(levels: np.ndarray) -> np.ndarray:
    if levels[0] > 0 and logarithmic(levels):
        return np.exp(_midway(np.log(levels)))
    return _midway(levels)


def _midway(levels: np.ndarray) -> np.ndarray:
    if len(levels) == 1:
        return levels + np.array([-0.5, 0.5])
    padded = np.pad(levels, 1, "reflect", reflect_type="odd")
    return (padded[1:] + padded[:-1]) / 2
