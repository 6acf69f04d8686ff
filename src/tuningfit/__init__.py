"""Fit neural tuning models to voxels, neurons and network units."""

from importlib.metadata import version

from tuningfit import models, spaces, testing
from tuningfit.fitting.fit import fit
from tuningfit.fitting.lmfit_result import as_lmfit
from tuningfit.fitting.predict import predict, simulate
from tuningfit.fitting.results import FitWarning
from tuningfit.fitting.storage import load, save

__version__ = version("tuningfit")
__all__ = [
    "FitWarning",
    "as_lmfit",
    "fit",
    "load",
    "models",
    "predict",
    "save",
    "simulate",
    "spaces",
    "testing",
]
