"""Tuning to a feature that wraps around."""

import math

import numpy as np
import torch
from torch import Tensor

from tuningfit.models._define import define
from tuningfit.models._model import Model
from tuningfit.models._parameters import Angle, Parameter, Setting
from tuningfit.models._ranges import PEAK, distinct, spacing
from tuningfit.spaces import Space

# Broader lobes than this cancel each other, so their amplitudes would grow without limit.
_BROADEST_PAIR = 0.5


def VonMises(feature: str) -> Model:
    """Tuning of the form ``amplitude * exp(kappa * (cos(phase) - 1)) + baseline``.

    The phase is ``2 pi (x - center) / cycle``. Derives ``fwhm``, the full width halfway between
    trough and peak, in the feature's unit.

    Parameters
    ----------
    feature : str
        The name of a `~tuningfit.spaces.Circular` feature.
    """

    @define(feature, **_lobe(feature, 0.01), amplitude=PEAK)
    def VonMises(x: Tensor, *, center: Tensor, kappa: Tensor, cycle: float) -> Tensor:
        return torch.exp(kappa * (_cosine(x, center, cycle) - 1))

    return VonMises.with_derived(fwhm=lambda kappa, cycle: _fwhm(kappa, cycle, 1.0, 0.0))


def DirectionTuning(feature: str) -> Model:
    """Two `VonMises` lobes half a cycle apart, which share ``kappa``.

    ``center`` is the lobe with ``amplitude``, and the other has the smaller
    ``opposite_amplitude``. Derives ``axis``, the centre modulo half a cycle, and two values that
    measure the summed curve from its trough: the ``fwhm`` of the peak at ``center``, and
    ``direction_index``, the peaks' difference over their sum, from 0 (equal) to 1 (one peak).

    Parameters
    ----------
    feature : str
        The name of a `~tuningfit.spaces.Circular` feature.
    """

    @define(feature, **_lobe(feature, _BROADEST_PAIR), amplitude=PEAK, opposite_amplitude=PEAK)
    def DirectionTuning(
        x: Tensor, *, center: Tensor, kappa: Tensor, cycle: float
    ) -> tuple[Tensor, Tensor]:
        cosine = _cosine(x, center, cycle)
        return torch.exp(kappa * (cosine - 1)), torch.exp(-kappa * (cosine + 1))

    model = DirectionTuning.with_exchange("amplitude", "opposite_amplitude", turning="center")
    return model.with_derived(
        fwhm=_fwhm,
        direction_index=_direction_index,
        axis=Angle(
            lambda center, cycle: center % (cycle / 2),
            cycle=lambda space: model.settings_in(space)["cycle"] / 2,
        ),
    )


def _lobe(feature: str, broadest: float) -> dict[str, Parameter | Setting]:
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
        "kappa": Parameter(broadest, sharpest, scale="log"),
        "cycle": Setting(cycle),
    }


def _cosine(x: Tensor, center: Tensor, cycle: float) -> Tensor:
    # Expanded, so that no cosine is taken per unit and stimulus.
    phase, preferred = x * (2 * math.pi / cycle), center * (2 * math.pi / cycle)
    return torch.cos(phase) * torch.cos(preferred) + torch.sin(phase) * torch.sin(preferred)


def _landmarks(kappa: Tensor, near: Tensor | float, far: Tensor | float) -> list[Tensor]:
    """Return the two lobes' sum at the centre, opposite it, and at its lowest."""
    lowest = (torch.log(far / near + 0 * kappa) / (2 * kappa)).clamp(-1, 1)
    return [
        near * torch.exp(kappa * (cosine - 1)) + far * torch.exp(-kappa * (cosine + 1))
        for cosine in (1.0, -1.0, lowest)
    ]


def _direction_index(kappa: Tensor, amplitude: Tensor, opposite_amplitude: Tensor) -> Tensor:
    preferred, opposite, trough = _landmarks(kappa, amplitude, opposite_amplitude)
    return (preferred - opposite) / (preferred + opposite - 2 * trough)


def _fwhm(
    kappa: Tensor, cycle: float, amplitude: Tensor | float, opposite_amplitude: Tensor | float
) -> Tensor:
    preferred, _, trough = _landmarks(kappa, amplitude, opposite_amplitude)
    half = (preferred + trough) / 2
    # The curve is a quadratic in exp(kappa * (cosine - 1)).
    product = 4 * amplitude * opposite_amplitude * torch.exp(-2 * kappa)
    root = (half + (half**2 - product).clamp(min=0).sqrt()) / (2 * amplitude)
    return torch.acos((1 + torch.log(root) / kappa).clamp(-1, 1)) * cycle / math.pi
