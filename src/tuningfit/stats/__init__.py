"""Group tests over labelled arrays, as tables with one row per test."""

from tuningfit.stats._factorial import anova, tukey
from tuningfit.stats._pairs import paired, wilcoxon

__all__ = ["anova", "paired", "tukey", "wilcoxon"]
