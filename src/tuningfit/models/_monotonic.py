"""Responses that only rise, only fall, or stay level."""

from dataclasses import replace

import torch
from torch import Tensor

from tuningfit.models._define import define
from tuningfit.models._model import Model
from tuningfit.models._parameters import Parameter, Weight
from tuningfit.models._ranges import centers, levels, log_centers, log_levels, log_or_zero, widths
from tuningfit.spaces import Space

_STEP = Weight(height=1.0)


def Sigmoid(feature: str) -> Model:
    """The response ``amplitude / (1 + exp(-(x - center) / width)) + baseline``.

    A negative amplitude makes it fall.

    Parameters
    ----------
    feature : str
        The name of ``x`` in the space.
    """
    width = widths(levels(feature), finest=1 / 10)

    @define(feature, center=centers(levels(feature)), width=width, amplitude=_STEP)
    def Sigmoid(x: Tensor, *, center: Tensor, width: Tensor) -> Tensor:
        return torch.sigmoid((x - center) * (1 / width))

    return Sigmoid


def NakaRushton(feature: str) -> Model:
    """The response ``amplitude * x**exponent / (x**exponent + half**exponent) + baseline``.

    A negative amplitude makes it fall.

    Parameters
    ----------
    feature : str
        The name of ``x``, such as contrast, which is never negative.
    """

    half = log_centers(log_levels(feature))

    @define(feature, half=half, exponent=Parameter(0.25, 10, "log"), amplitude=_STEP)
    def NakaRushton(x: Tensor, *, half: Tensor, exponent: Tensor) -> Tensor:
        return torch.sigmoid(exponent * (log_or_zero(x) - torch.log(half))) * (x != 0).to(x.dtype)

    return NakaRushton


def PowerLaw(feature: str) -> Model:
    """The response ``amplitude * x**exponent + baseline``, with an exponent of 0.02 to 5.

    A negative amplitude makes it fall.

    Parameters
    ----------
    feature : str
        The name of ``x``, which is never negative.
    """

    def checked_lower(space: Space) -> float:
        log_levels(feature)(space)  # refuses negative and circular features
        return 0.02

    @define(feature, exponent=Parameter(checked_lower, 5.0, scale="log"))
    def PowerLaw(x: Tensor, *, exponent: Tensor) -> Tensor:
        return torch.exp(exponent * log_or_zero(x)) * (x != 0).to(x.dtype)

    return PowerLaw


def Constant() -> Model:
    """A ``baseline`` and nothing else: the floor that any other model has to beat."""

    @define()
    def Constant() -> tuple[()]:
        return ()

    return replace(Constant, weights={})
