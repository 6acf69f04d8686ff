"""The warning about results that need a look."""

import inspect
import traceback
import warnings
from itertools import takewhile


class FitWarning(UserWarning):
    """Some units have no proper fit, and their ``status`` says why; or another value has none."""


def warn(message: str) -> None:
    """Issue a `FitWarning`, from the line that called the library."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    inside = sum(1 for _ in takewhile(lambda name: name.startswith("tuningfit."), modules))
    warnings.warn(message, FitWarning, stacklevel=inside + 1)
