"""Check users' responses, and hand them out batch by batch without copying the whole."""

import math
import re
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
import xarray as xr

from tuningfit.spaces import Space

STIMULUS, REPEAT = "stimulus", "repeat"
_LIKE_A_REPEAT = re.compile(r"(trial|run|rep|repeat|repetition)s?", re.IGNORECASE)


def as_numpy(values: Any) -> np.ndarray:
    """Return any array or tensor as a NumPy array, in which masked entries are NaN."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    if np.ma.isMaskedArray(values):
        return np.ma.filled(values.astype(float), np.nan)
    return np.asarray(values)


def unit_dims(count: int) -> list[str]:
    """Name the unit axes of a plain array."""
    return ["unit"] if count == 1 else [f"unit_{axis}" for axis in range(count)]


def labelled(responses: Any, space: Space) -> xr.DataArray:
    """Return responses with dims (*units, repeat, stimulus), checked against the space."""
    if isinstance(responses, xr.Dataset):
        raise TypeError(f"Pass one variable of this Dataset: one of {list(responses.data_vars)}.")
    if not isinstance(responses, xr.DataArray):
        values = as_numpy(responses)
        if values.ndim == 0:
            raise ValueError(f"Responses need one value per stimulus, but are {responses!r}.")
        responses = xr.DataArray(values, dims=[*unit_dims(values.ndim - 1), STIMULUS])
    if responses.dtype.kind not in "biuf":
        raise TypeError(
            f"Responses must be real numbers, with NaN where missing, not {responses.dtype}."
        )
    _check_dims(responses, len(space))
    _check_features(responses, space)
    if REPEAT not in responses.dims:
        responses = responses.drop_vars(REPEAT, errors="ignore").expand_dims(REPEAT)
    if not responses.sizes[REPEAT]:
        raise ValueError("The responses have a 'repeat' dim of length 0.")
    return responses.transpose(..., REPEAT, STIMULUS)


def _check_dims(responses: xr.DataArray, stimuli: int) -> None:
    if STIMULUS not in responses.dims:
        raise ValueError(
            f"Responses need a 'stimulus' dim, but have {dict(responses.sizes)}. "
            f"Rename the one with the space's {stimuli} stimuli, or stack the features' dims."
        )
    if responses.sizes[STIMULUS] != stimuli:
        matching = [dim for dim, size in responses.sizes.items() if size == stimuli]
        hint = "They look transposed: stimuli go on the last axis, or the dim named 'stimulus'."
        raise ValueError(
            f"The space has {stimuli} stimuli, but the responses have {responses.sizes[STIMULUS]} "
            f"(shape {responses.shape}). {hint if matching else ''}".strip()
        )
    for dim in responses.dims:
        if dim != REPEAT and _LIKE_A_REPEAT.fullmatch(str(dim)):
            raise ValueError(
                f"The dim {dim!r} looks like repeated measurements. To pool them, use "
                f".rename({dim}='repeat'). To fit each apart, use .rename({dim}='{dim}_id')."
            )


def _check_features(responses: xr.DataArray, space: Space) -> None:
    for name in space.names:
        expected = space[name]
        if expected.ndim > 1:
            continue
        if name in responses.coords:
            given = responses[name].broadcast_like(responses[STIMULUS]).transpose(..., STIMULUS)
            if STIMULUS not in responses[name].dims or given.dtype.kind not in "iuf":
                continue
        elif _stimulus_labels_are(responses, expected):
            given = responses[STIMULUS]
        else:
            continue
        differs = _differs(given.values, expected, space.cycle(name))
        if differs.any():
            place = tuple(np.argwhere(differs)[0])
            raise ValueError(
                f"Responses and space disagree on {name!r}: stimulus {place[-1]} has "
                f"{given.values[place]:g} in the responses and {expected[place[-1]]:g} in the "
                "space. Give both the same stimulus order and unit."
            )


def _stimulus_labels_are(responses: xr.DataArray, feature: np.ndarray) -> bool:
    """Tell whether the stimulus labels are this feature's values, in some order."""
    labels = responses[STIMULUS].values
    if labels.dtype.kind not in "iuf":
        return False
    counting = labels.dtype.kind != "f" and (np.diff(np.sort(labels)) == 1).all()
    return not counting and not _differs(np.sort(labels), np.sort(feature), None).any()


def _differs(given: np.ndarray, expected: np.ndarray, cycle: float | None) -> np.ndarray:
    difference = given - expected
    if cycle:
        difference = (difference + cycle / 2) % cycle - cycle / 2
    rounding = 2 * np.finfo(given.dtype).eps if given.dtype.kind == "f" else 0.0
    return np.abs(difference) > rounding * np.abs(expected) + 1e-6 * np.ptp(expected)


class Units:
    """The unit dims of some responses, with their coordinates, flattened in C order."""

    def __init__(self, responses: xr.DataArray) -> None:
        self.dims: tuple[Hashable, ...] = responses.dims[:-2]
        self.shape: tuple[int, ...] = responses.shape[:-2]
        self.size = math.prod(self.shape)
        self.template = responses.isel({REPEAT: 0, STIMULUS: 0}, drop=True).drop_vars(
            [name for name, c in responses.coords.items() if {REPEAT, STIMULUS} & set(c.dims)],
            errors="ignore",
        )

    def batches(self, size: int) -> Iterator[slice]:
        for start in range(0, self.size, size):
            yield slice(start, min(start + size, self.size))

    def take(self, array: np.ndarray, batch: slice) -> np.ndarray:
        """Copy a batch from an array that starts with the unit axes, as native float64."""
        if not self.shape:
            return np.array(array[None], dtype=np.float64, order="C")
        index = np.unravel_index(np.arange(batch.start, batch.stop), self.shape)
        return np.ascontiguousarray(array[index], dtype=np.float64)


def broadcast(what: str, values: Any, like: xr.DataArray) -> np.ndarray:
    """Return a view of ``values`` in the shape of ``like``, matched by label where it has any."""
    if not isinstance(values, xr.DataArray):
        try:
            return np.broadcast_to(values, like.shape)
        except ValueError:
            raise ValueError(
                f"{what} has shape {np.shape(values)}, which does not match {dict(like.sizes)}."
            ) from None
    if not set(values.dims) <= set(like.dims):
        raise ValueError(f"{what} has dims {values.dims}, but may only have {like.dims}.")
    try:
        for dim in set(values.dims) & set(values.indexes) & set(like.indexes):
            if not values.indexes[dim].equals(like.indexes[dim]):
                values = values.sel({dim: like.indexes[dim].values})
        return (
            values.variable.set_dims(dict(like.sizes))
            .transpose(*like.dims)
            .values.reshape(like.shape)
        )
    except (KeyError, ValueError) as error:
        raise ValueError(f"{what} does not match the responses: {error}") from None


def observation_weights(weights: Any, given: Any, responses: xr.DataArray) -> np.ndarray | None:
    """Return a view of the weights that is shaped like the `labelled` responses."""
    if weights is None:
        return None
    if not isinstance(weights, xr.DataArray):
        weights = as_numpy(weights)
        if weights.ndim <= 1:
            weights = xr.DataArray(weights, dims=[STIMULUS][: weights.ndim])
        else:  # axes are as in the responses that the user gave
            like = given if isinstance(given, xr.DataArray) else responses.isel({REPEAT: 0})
            weights = xr.DataArray(broadcast("weights", weights, like), dims=like.dims)
    lowest, highest = (
        reduce(weights.values, axis=None) for reduce in (np.fmin.reduce, np.fmax.reduce)
    )
    if not (lowest >= 0 and highest < np.inf):
        raise ValueError(
            f"weights must be finite and not negative, but run from {lowest} to {highest}."
        )
    return broadcast("weights", weights, responses)
