"""Default bounds that follow from the stimuli, so that a change of unit changes nothing else."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tuningfit.models._parameters import Parameter, Weight
from tuningfit.spaces import Space

Levels = Callable[[Space], np.ndarray]

PEAK = Weight(lower=0.0, height=1.0)
_MOST_STEPS = 250


def distinct(values: np.ndarray) -> np.ndarray:
    return np.unique(values[~np.isnan(values)])


def levels(feature: str) -> Levels:
    """The distinct values of a feature that lies on a line."""

    def read(space: Space) -> np.ndarray:
        if space.cycle(feature):
            raise ValueError(
                f"{feature!r} is circular, but this model does not wrap around. "
                "Use VonMises or DirectionTuning, or give the space the plain values."
            )
        if space[feature].ndim != 1:
            raise ValueError(
                f"This model needs one value of {feature!r} per stimulus, "
                f"but it has shape {space[feature].shape}."
            )
        return distinct(space[feature])

    return read


def log_levels(feature: str) -> Levels:
    """The logarithms of the positive values of a feature that is never negative."""

    def read(space: Space) -> np.ndarray:
        values = levels(feature)(space)
        if values[0] < 0 or values[-1] == 0:
            raise ValueError(
                f"This model needs {feature!r} to be positive or zero, and not all zero, "
                f"but it runs from {values[0]:g} to {values[-1]:g}."
            )
        return np.log(values[values > 0])

    return read


def extent(values: np.ndarray) -> float:
    return float(np.ptp(values) or abs(values[0]) or 1.0)


def spacing(values: np.ndarray) -> float:
    """A typical small gap between sorted values, ignoring those that only rounding has made."""
    gaps = np.diff(values)
    gaps = gaps[gaps > 1e-5 * extent(values)]
    typical = (
        np.quantile(gaps, 0.25) if gaps.size else extent(values) / min(len(values), _MOST_STEPS)
    )
    return float(max(typical, extent(values) / _MOST_STEPS))


def centers(read: Levels) -> Parameter:
    """From half a step below the stimuli to half a step above."""
    return Parameter(
        lambda space: read(space)[0] - spacing(read(space)) / 2,
        lambda space: read(space)[-1] + spacing(read(space)) / 2,
    )


def log_centers(read: Levels) -> Parameter:
    """`centers` for levels that are logarithms."""
    logs = centers(read)
    return Parameter(
        lambda space: np.exp(logs.bounds(space)[0]),
        lambda space: np.exp(logs.bounds(space)[1]),
        scale="log",
    )


def widths(*reads: Levels, finest: float = 1 / 4) -> Parameter:
    """From a fraction of the stimuli's spacing to twice their range."""
    return Parameter(
        lambda space: finest * min(spacing(read(space)) for read in reads),
        lambda space: 2 * max(extent(read(space)) for read in reads),
        scale="log",
    )


def log_or_zero(values: Tensor) -> Tensor:
    """The logarithm, but 0 at 0, so that masking it there leaves finite gradients."""
    return torch.log(values + (values == 0))
