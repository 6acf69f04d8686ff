"""Learning curves and RDM movies."""

from typing import Any

import numpy as np
import xarray as xr

from tuningfit.plot._axes import Axes, label, new_axes, plain_numbers, row_of_axes, text

_MOST_NAMED = 10


def learning(history: xr.DataArray, *, ax: Axes | None = None) -> Axes:
    """Draw the loss by epoch, with a line for each network.

    Parameters
    ----------
    history : xarray.DataArray
        From `~tuningfit.networks.train` or its kin. Its other dims name the lines.
    ax : Axes, optional
        Where to draw.
    """
    if "epoch" not in getattr(history, "dims", ()):
        raise ValueError("learning takes a history with an 'epoch' dim, as train returns.")
    ax, history = new_axes(ax), history.compute().transpose(..., "epoch")
    lines = ax.plot(history.epoch, history.values.reshape(-1, history.shape[-1]).T, linewidth=1)
    if 1 < len(lines) <= _MOST_NAMED:
        dims = history.dims[:-1]
        names = [
            ", ".join(f"{dim} {history[dim].values[k]}" for dim, k in zip(dims, place, strict=True))
            for place in np.ndindex(history.shape[:-1])
        ]
        ax.legend(lines, map(text, names), frameon=False, fontsize="small")
    ax.set(xlabel="epoch", ylabel=label(history.name or "loss"))
    low, high = history.min().item(), history.max().item()
    if 0 < 10 * low < high < np.inf:
        ax.set_yscale("log")
        plain_numbers(ax.yaxis, np.geomspace(low, high))
    return ax


def rdms(
    movie: xr.DataArray, *, frames: int = 8, shared: bool = True, axes: Any = None
) -> np.ndarray:
    """Draw an RDM movie as a row of frames, with a blank diagonal.

    Parameters
    ----------
    movie : xarray.DataArray
        With the dims ``stimulus_a`` and ``stimulus_b``, and at most one more, such as ``time``.
    frames : int
        The most frames to draw, evenly spread. Given ``axes``, there is one for each.
    shared : bool
        Whether all frames have one colour scale, which a bar shows, or each its own.
    axes : Axes, optional
        Where to draw.
    """
    pair = "stimulus_a", "stimulus_b"
    if not {*pair} <= {*getattr(movie, "dims", ())}:
        raise ValueError("rdms takes what rsa.rdm returns, with dims stimulus_a and stimulus_b.")
    movie = movie.squeeze([d for d, size in movie.sizes.items() if size == 1 and movie.ndim > 3])
    if movie.ndim > 3:
        raise ValueError(
            f"rdms draws one movie. Select or average all but one of {movie.dims[:-2]}."
        )
    movie = movie.transpose(..., *pair)
    stack = movie.values.reshape(-1, *movie.shape[-2:])
    count = min(frames, len(stack)) if axes is None else np.size(axes)
    if count > len(stack):
        raise ValueError(f"There are {count} axes, but only {len(stack)} frames.")
    chosen = np.linspace(0, len(stack) - 1, count).round().astype(int)
    images = np.where(
        movie.stimulus_a.values[:, None] == movie.stimulus_b.values, np.nan, stack[chosen]
    )
    limits = {"vmin": np.nanmin(images), "vmax": np.nanmax(images)} if shared else {}
    axes = row_of_axes(axes, count, (1.4 * count + 1, 1.8))
    for ax, place, values in zip(axes, chosen, images, strict=True):
        image = ax.imshow(values, interpolation="nearest", **limits)
        ax.set(xticks=[], yticks=[])
        if movie.ndim == 3:
            along = movie[movie.dims[0]]
            value, unit = along.values[place], along.attrs.get("units")
            value = f"{value:g}" if along.dtype.kind == "f" else value
            ax.set_title(
                text(f"{value} {unit}" if unit else f"{along.name} {value}"), fontsize="small"
            )
    if shared:
        ax.figure.colorbar(image, cax=ax.inset_axes((1.08, 0, 0.07, 1)), label="distance")
    return axes
