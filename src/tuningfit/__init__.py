"""Fit neural tuning models to voxels, neurons and network units."""

from importlib.metadata import version

from tuningfit import cv, datasets, fmri, io, models, networks, plot, rsa, spaces, stats, testing
from tuningfit._warning import FitWarning
from tuningfit.fitting.fit import fit
from tuningfit.fitting.lmfit_result import as_lmfit
from tuningfit.fitting.overview import summary, table
from tuningfit.fitting.predict import predict
from tuningfit.fitting.simulate import simulate
from tuningfit.fitting.storage import load, save
from tuningfit.inference.bootstrap import bootstrap
from tuningfit.inference.classify import classify
from tuningfit.inference.compare import compare
from tuningfit.inference.recovery import recovery

__version__ = version("tuningfit")
__all__ = [
    "FitWarning",
    "as_lmfit",
    "bootstrap",
    "classify",
    "compare",
    "cv",
    "datasets",
    "fit",
    "fmri",
    "io",
    "load",
    "models",
    "networks",
    "plot",
    "predict",
    "recovery",
    "rsa",
    "save",
    "simulate",
    "spaces",
    "stats",
    "summary",
    "table",
    "testing",
]
