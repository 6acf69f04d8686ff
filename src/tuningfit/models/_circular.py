"""Tuning to a feature that wraps around."""

import math

import numpy as np
import torch
from torch import Tensor

from tuningfit.models._define import define
from tuningfit.models._model import Model
from tuningfit.models._parameters import Parameter, Setting
from tuningfit.models._ranges import PEAK, distinct, spacing
from tuningfit.spaces import Space


def VonMises(feature: str) -> Model:
    """Tuning of the form ``amplitude * exp(kappa * (cos(phase) - 1)) + baseline``.

    The phase is ``2 pi (x - center) / cycle``. Derives ``fwhm``, the full width halfway between
    trough and peak, in the feature's unit.

    Parameters
    ----------
    feature : str
        The name of a `~tuningfit.spaces.Circular` feature.
    """

    @define(feature, **_lobe(feature), amplitude=PEAK)
    def VonMises(x: Tensor, *, center: Tensor, kappa: Tensor, cycle: float) -> Tensor:
        return torch.exp(kappa * (_cosine(x, center, cycle) - 1))

    return VonMises.with_derived(fwhm=_fwhm)


def DirectionTuning(feature: str) -> Model:
    """Two `VonMises` lobes half a cycle apart, which share ``kappa``.

    ``center`` is the lobe with ``amplitude``, and the other has the smaller
    ``opposite_amplitude``. Derives one lobe's ``fwhm``, and ``direction_index``: the amplitudes'
    difference over their sum, from 0 (orientation tuning) to 1 (one lobe).

    Parameters
    ----------
    feature : str
        The name of a `~tuningfit.spaces.Circular` feature.
    """

    @define(feature, **_lobe(feature), amplitude=PEAK, opposite_amplitude=PEAK)
    def DirectionTuning(
        x: Tensor, *, center: Tensor, kappa: Tensor, cycle: float
    ) -> tuple[Tensor, Tensor]:
        cosine = _cosine(x, center, cycle)
        return torch.exp(kappa * (cosine - 1)), torch.exp(-kappa * (cosine + 1))

    def direction_index(amplitude: Tensor, opposite_amplitude: Tensor) -> Tensor:
        return (amplitude - opposite_amplitude) / (amplitude + opposite_amplitude)

    model = DirectionTuning.with_exchange("amplitude", "opposite_amplitude", turning="center")
    return model.with_derived(fwhm=_fwhm, direction_index=direction_index)


def _lobe(feature: str) -> dict[str, Parameter | Setting]:
    def cycle(space: Space) -> float:
        length = space.cycle(feature)
        if length is None:
            raise ValueError(
                f"This model wraps around, but {feature!r} has no cycle. "
                f"Give the space {feature}=Circular(values, cycle=360), or 180 for orientation."
            )
        return length

    def sharpest(space: Space) -> float:
        phases = distinct(space[feature] % cycle(space)) * 2 * np.pi / cycle(space)
        return (4 / spacing(np.append(phases, phases[0] + 2 * np.pi))) ** 2

    return {
        "center": Parameter(0.0, cycle, scale="circular"),
        "kappa": Parameter(0.01, sharpest, scale="log"),
        "cycle": Setting(cycle),
    }


def _cosine(x: Tensor, center: Tensor, cycle: float) -> Tensor:
    # Expanded, so that no cosine is taken per unit and stimulus.
    phase, preferred = x * (2 * math.pi / cycle), center * (2 * math.pi / cycle)
    return torch.cos(phase) * torch.cos(preferred) + torch.sin(phase) * torch.sin(preferred)


def _fwhm(kappa: Tensor, cycle: float) -> Tensor:
    return torch.acos(1 + torch.log1p(torch.expm1(-2 * kappa) / 2) / kappa) * cycle / math.pi
