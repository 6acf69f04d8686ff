"""Spaces describe what was shown: one value of each feature per stimulus."""

from tuningfit.spaces._space import Circular, Features, Space
from tuningfit.spaces._timing import Timing

__all__ = ["Circular", "Features", "Space", "Timing"]
