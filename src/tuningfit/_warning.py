"""Warnings, which point at the user's own line."""

import inspect
import traceback
import warnings
from itertools import takewhile


class FitWarning(UserWarning):
    """Some units have no proper fit, and their ``status`` says why; or another value has none."""


def warn(message: str, category: type[Warning] = FitWarning) -> None:
    """Issue a warning from the line that called the library."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    inside = sum(1 for _ in takewhile(lambda name: name.startswith("tuningfit."), modules))
    warnings.warn(message, category, stacklevel=inside + 1)
