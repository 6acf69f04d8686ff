"""The response per event to the duration and period of repeating events."""

import math

import torch
from torch import Tensor

from tuningfit.models._define import define
from tuningfit.models._model import Model
from tuningfit.models._parameters import Parameter, Weight
from tuningfit.models._ranges import centers, levels, widths


def MonotonicTiming() -> Model:
    """A response that changes steadily with duration ``D`` and period ``P``.

    It is ``duration_weight * D**duration_exponent + period_weight * P**(1 - period_exponent) +
    baseline``. The weights take either sign. The exponents stop 0.02 short of where their
    component would equal the baseline.
    """

    @define(
        duration_exponent=Parameter(0.02, 1.0),
        period_exponent=Parameter(0.0, 0.98),
        duration_weight=Weight(),
        period_weight=Weight(),
    )
    def MonotonicTiming(
        duration: Tensor, period: Tensor, *, duration_exponent: Tensor, period_exponent: Tensor
    ) -> tuple[Tensor, Tensor]:
        return (
            torch.exp(duration_exponent * torch.log(duration)),
            torch.exp((1 - period_exponent) * torch.log(period)),
        )

    return MonotonicTiming


def TunedTiming() -> Model:
    """A rotated Gaussian of duration and period ``P``, times ``amplitude * P**(1 - exponent)``.

    The Gaussian has ``center_duration``, ``center_period``, ``sigma_major >= sigma_minor`` and an
    ``angle`` in [0, 180) degrees, where 0 puts the major axis along period. The factor in ``P``
    moves the response's maximum, which is derived as ``peak_duration`` and ``peak_period``.
    """
    durations, periods = levels("duration"), levels("period")

    @define(
        center_duration=centers(durations),
        center_period=centers(periods),
        sigma_major=widths(durations, periods),
        sigma_minor=widths(durations, periods),
        angle=Parameter(0.0, 180.0, scale="circular"),
        exponent=Parameter(0.0, 1.0),
        amplitude=Weight(lower=0.0, height=lambda space: min(1.0, periods(space)[-1])),
    )
    def TunedTiming(
        duration: Tensor,
        period: Tensor,
        *,
        center_duration: Tensor,
        center_period: Tensor,
        sigma_major: Tensor,
        sigma_minor: Tensor,
        angle: Tensor,
        exponent: Tensor,
    ) -> Tensor:
        d, q = duration - center_duration, period - center_period
        cos, sin = _cos_sin(angle)
        across = (d * cos - q * sin) * (1 / sigma_minor)
        along = (d * sin + q * cos) * (1 / sigma_major)
        return torch.exp((across**2 + along**2) * -0.5 + (1 - exponent) * torch.log(period))

    model = TunedTiming.with_exchange("sigma_major", "sigma_minor", turning="angle")
    return model.with_derived(peak_duration=_peak_duration, peak_period=_peak_period)


def _cos_sin(degrees: Tensor) -> tuple[Tensor, Tensor]:
    radians = degrees * (math.pi / 180)
    return torch.cos(radians), torch.sin(radians)


def _peak_period(
    center_period: Tensor, sigma_major: Tensor, sigma_minor: Tensor, angle: Tensor, exponent: Tensor
) -> Tensor:
    # At the maximum, (peak - center) = covariance @ (0, (1 - exponent) / P): a quadratic in P.
    cos, sin = _cos_sin(angle)
    variance = (sigma_major * cos) ** 2 + (sigma_minor * sin) ** 2
    return (center_period + torch.sqrt(center_period**2 + 4 * (1 - exponent) * variance)) / 2


def _peak_duration(
    center_duration: Tensor,
    center_period: Tensor,
    sigma_major: Tensor,
    sigma_minor: Tensor,
    angle: Tensor,
    exponent: Tensor,
) -> Tensor:
    cos, sin = _cos_sin(angle)
    covariance = (sigma_major**2 - sigma_minor**2) * sin * cos
    period = _peak_period(center_period, sigma_major, sigma_minor, angle, exponent)
    return center_duration + torch.where(exponent == 1, 0.0, covariance * (1 - exponent) / period)
