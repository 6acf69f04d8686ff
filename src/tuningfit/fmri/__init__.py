"""BOLD time series: the measurement, and ready experimental designs."""

from tuningfit.fmri import designs
from tuningfit.fmri._bold import Bold
from tuningfit.fmri._hrf import glover, spm

__all__ = ["Bold", "designs", "glover", "spm"]
