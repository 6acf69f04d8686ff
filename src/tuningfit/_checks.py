"""Check the arguments that many functions share."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

Rng = int | np.random.Generator | None
LONGEST_T_R = 30.0


def require_choice(name: str, value: object, choices: Sequence[str | None]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")


def require_count(name: str, value: object, most: float = float("inf")) -> None:
    if not isinstance(value, Integral) or not 1 <= int(value) <= most:
        limit = f"from 1 to {most}" if most < float("inf") else "of at least 1"
        raise ValueError(f"{name} must be a whole number {limit}, not {value!r}.")


def require_share(name: str, value: float, most: float = 1.0) -> None:
    if not (isinstance(value, Real) and 0 < value < most):
        raise ValueError(f"{name} must be above 0 and below {most:g}, not {value!r}.")


def require_keywords(verb: str, given: Mapping[str, Any], known: list[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"There is no keyword {unknown[0]!r}. The options of {verb} are {known}.")


def checked_t_r(t_r: float) -> float:
    """Return a user's repetition time, if it can be in seconds."""
    if not isinstance(t_r, Real) or not 0 < t_r <= LONGEST_T_R:
        raise ValueError(f"t_r must be in seconds, above 0 and up to {LONGEST_T_R:g}, not {t_r!r}.")
    return float(t_r)
