"""Bind a model to the stimuli of a space."""

import inspect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tuningfit._engine.box import Box
from tuningfit._engine.curve import Curve
from tuningfit.models import Model
from tuningfit.spaces import Space


def require_pair(model: object, space: object) -> None:
    """Check that the first two arguments of a verb are a model and a space that it can read."""
    if not isinstance(model, Model):
        hint = f" Call it: {model.__name__}(...)." if inspect.isfunction(model) else ""
        raise TypeError(
            "The first argument must be a model, such as models.TunedTiming() or one made by "
            f"models.define, not {type(model).__name__}.{hint}"
        )
    model.bind(require_space(space))


def require_space(space: object) -> Space:
    if not isinstance(space, Space):
        raise TypeError(
            "The stimuli must be a space, such as spaces.Features(speed=...), "
            f"not {type(space).__name__}."
        )
    return space


def feature_values(names: Sequence[str], space: Space) -> list[np.ndarray]:
    """Return these features, with circular ones inside their first cycle."""
    values = []
    for name in names:
        cycle = space.cycle(name)
        if np.isnan(space[name]).any():
            raise ValueError(
                f"Feature {name!r} is NaN for stimulus {np.argwhere(np.isnan(space[name]))[0, 0]}. "
                "Leave that stimulus out of the space and the responses."
            )
        values.append(space[name] % cycle if cycle else space[name])
    return values


def distinct_stimuli(
    features: Sequence[np.ndarray], count: int
) -> tuple[list[np.ndarray], np.ndarray | None]:
    """Return the features without repeats, and which of those each stimulus is, if any repeats."""
    if not features:
        return [], None
    table = np.hstack([feature.reshape(count, -1) + 0.0 for feature in features])  # -0.0 is 0.0
    rows = np.ascontiguousarray(table).view(np.dtype((np.void, table.shape[1] * table.itemsize)))[
        :, 0
    ]
    _, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
    if len(first) == count:
        return list(features), None
    return [feature[first] for feature in features], inverse


def make_curve(
    model: Model,
    space: Space,
    features: Sequence[np.ndarray],
    example: Tensor,
    free: Sequence[int] = (),
) -> Curve:
    tensors = [torch.tensor(feature, device=example.device) for feature in features]
    stimuli = len(features[0]) if features else len(space)
    return Curve(model.bind(space), tensors, stimuli, example, free)


def pooled_curve(model: Model, space: Space, box: Box) -> tuple[Curve, Tensor | None]:
    """Return the curve at distinct stimuli and, if any repeats, which of those each stimulus is."""
    example = (box.lower + box.upper) / 2
    features = feature_values(model.features, space)
    whole = make_curve(model, space, features, example[:, 0], box.free)
    distinct, inverse = distinct_stimuli(features, len(space))
    if inverse is None:
        return whole, None
    curve = make_curve(model, space, distinct, example[:, 0], box.free)
    index = torch.tensor(inverse, device=example.device)
    # A model with memory, or that scales by the mean stimulus, needs every presentation.
    alike = torch.allclose(
        curve.values(example)[..., index], whole.values(example), atol=0, equal_nan=True
    )
    return (curve, index) if alike else (whole, None)
