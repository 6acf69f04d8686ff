"""Bell-shaped tuning to one or two features."""

import math

import numpy as np
import torch
from torch import Tensor

from tuningfit.models._define import define
from tuningfit.models._model import Model
from tuningfit.models._parameters import Angle, Parameter
from tuningfit.models._ranges import (
    PEAK,
    centers,
    levels,
    log_centers,
    log_levels,
    log_or_zero,
    widths,
)

HALF_WIDTH = math.sqrt(2 * math.log(2))  # at half height, in standard deviations


def Gaussian(feature: str) -> Model:
    """Tuning of the form ``amplitude * exp(-(x - center)**2 / (2 * sigma**2)) + baseline``.

    Derives ``fwhm``, the full width at half height.

    Parameters
    ----------
    feature : str
        The name of ``x`` in the space.
    """

    @define(feature, center=centers(levels(feature)), sigma=widths(levels(feature)), amplitude=PEAK)
    def Gaussian(x: Tensor, *, center: Tensor, sigma: Tensor) -> Tensor:
        return torch.exp(((x - center) * (1 / sigma)) ** 2 * -0.5)

    return Gaussian.with_derived(fwhm=lambda sigma: 2 * HALF_WIDTH * sigma)


def LogGaussian(feature: str, offset: bool = False) -> Model:
    """A Gaussian of ``ln((x + offset) / (center + offset))``, for speed, frequency or number.

    ``center`` is in the feature's unit and ``sigma`` in natural-log units. The component is 0
    where ``x + offset`` is 0. Derives ``fwhm``, in the feature's unit.

    Parameters
    ----------
    feature : str
        The name of ``x`` in the space.
    offset : bool
        Whether to fit ``offset``, which lets the response to 0 differ from the baseline.
    """
    if not isinstance(offset, bool):
        raise TypeError(f"offset is True or False. For a value, add .fix(offset={offset!r}).")
    logs = log_levels(feature)
    declared = {"center": log_centers(logs), "sigma": widths(logs)}
    if offset:
        declared = {
            "center": Parameter(0.0, declared["center"].upper, scale="log"),
            "sigma": widths(logs, finest=1 / 10),
            "offset": Parameter(
                lambda space: np.exp(logs(space)[0]) / 100,
                lambda space: np.exp(logs(space)[-1]),
                scale="log",
            ),
        }

    @define(feature, **declared, amplitude=PEAK)
    def LogGaussian(
        x: Tensor, *, center: Tensor, sigma: Tensor, offset: Tensor | float = 0.0
    ) -> Tensor:
        shifted = x + offset
        distance = log_or_zero(shifted) - torch.log(center + offset)
        return torch.exp((distance * (1 / sigma)) ** 2 * -0.5) * (shifted != 0).to(x.dtype)

    def fwhm(center: Tensor, sigma: Tensor, offset: Tensor | float = 0.0) -> Tensor:
        return 2 * (center + offset) * torch.sinh(HALF_WIDTH * sigma)

    return LogGaussian.with_derived(fwhm=fwhm)


def AnisotropicGaussian(a: str, b: str) -> Model:
    """A two-dimensional Gaussian, with a width in each feature's own unit.

    Its parameters are ``center_<a>``, ``center_<b>``, ``sigma_<a>``, ``sigma_<b>``,
    ``correlation`` and ``amplitude``. Derives ``sigma_major``, ``sigma_minor`` and ``angle``, which
    make sense when both features have one unit. The angle is in degrees, in [0, 180): 0 puts the
    major axis along ``b``, and 90 along ``a``.

    Parameters
    ----------
    a, b : str
        The names of the two features in the space.
    """
    if a == b:
        raise ValueError(f"AnisotropicGaussian needs two different features, not {a!r} twice.")
    declared = {f"center_{feature}": centers(levels(feature)) for feature in (a, b)}
    declared |= {f"sigma_{feature}": widths(levels(feature)) for feature in (a, b)}

    @define(a, b, **declared, correlation=Parameter(-0.99, 0.99), amplitude=PEAK)
    def AnisotropicGaussian(x: Tensor, y: Tensor, *, correlation: Tensor, **p: Tensor) -> Tensor:
        u = (x - p[f"center_{a}"]) * (1 / p[f"sigma_{a}"])
        v = (y - p[f"center_{b}"]) * (1 / p[f"sigma_{b}"])
        across = (v - correlation * u) * torch.rsqrt(1 - correlation**2)
        return torch.exp((u**2 + across**2) * -0.5)

    def axes(correlation: Tensor, **p: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        along_a, along_b = p[f"sigma_{a}"], p[f"sigma_{b}"]
        stretch, shear = (along_b**2 - along_a**2) / 2, correlation * along_a * along_b
        major = torch.sqrt((along_a**2 + along_b**2) / 2 + torch.hypot(stretch, shear))
        minor = along_a * along_b * torch.sqrt(1 - correlation**2) / major
        return major, minor, (torch.rad2deg(torch.atan2(shear, stretch)) / 2 + 180) % 180

    return AnisotropicGaussian.with_derived(
        sigma_major=lambda **p: axes(**p)[0],
        sigma_minor=lambda **p: axes(**p)[1],
        angle=Angle(lambda **p: axes(**p)[2], cycle=180.0),
    )
