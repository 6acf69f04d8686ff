"""Noiseless timing units of known shape, written without tuningfit's models."""

import numpy as np
from scipy.signal import lfilter

from benchmarks.retinotopy_workload import convolution, kernel
from benchmarks.workloads import SPACE, tuned_timing
from tuningfit.fmri import designs

D, P = SPACE["duration"], SPACE["period"]


def _power(x, count, rng):
    return x ** rng.uniform(0.2, 1, (count, 1))


def _saturating(x, count, rng):
    return 1 - np.exp(-x / rng.uniform(0.05, 0.3, (count, 1)))


def _sigmoid(x, count, rng):
    return np.tanh((x - rng.uniform(0.25, 0.75, (count, 1))) / rng.uniform(0.05, 0.2, (count, 1)))


def _step(x, count, rng):
    return 1.0 * (x > rng.uniform(0.25, 0.75, (count, 1)))


def _mixed(shape, duration_sign=1, period_sign=1):
    """A third of the units follow duration, a third period, and a third both."""

    def make(count, rng, space=SPACE):
        share = rng.choice([0, 0.5, 1], (count, 1)) if duration_sign == period_sign else 0.5
        parts = [shape(space[name], count, rng) for name in ("duration", "period")]
        return duration_sign * share * parts[0] + period_sign * (1 - share) * parts[1]

    return make


def interior_peaks(count, rng, space=SPACE, major=(0.15, 0.35), minor=(0.08, 0.2)):
    """Peaks at least 0.15 s from every edge of the stimuli."""
    duration = rng.uniform(0.2, 0.55, (count, 1))
    period = rng.uniform(duration + 0.2, 0.85)
    widths = [rng.uniform(*limits, (count, 1)) for limits in (major, minor)]
    angle = rng.uniform(0, 180, (count, 1))
    return tuned_timing([duration, period, *widths, angle, 1, 1, 0], space=space)


MONOTONIC = {
    "power law": _mixed(_power),
    "saturating": _mixed(_saturating),
    "sigmoid": _mixed(_sigmoid),
    "step": _mixed(_step),
    "falling": _mixed(_power, -1, -1),
    "rising and falling": _mixed(_sigmoid, 1, -1),
    "pure noise": lambda count, rng, space=SPACE: np.zeros((count, len(space))),
}
TUNED = {
    "interior peak": interior_peaks,
    "broad peak": lambda count, rng, space=SPACE: interior_peaks(
        count, rng, space, (0.3, 0.6), (0.2, 0.3)
    ),
    "trough": lambda count, rng, space=SPACE: -interior_peaks(count, rng, space),
}


def measured_twice(curves, rng, likelihood="gaussian", noise=1.0):
    """Add noise whose SD is ``noise`` times the signal's, or draw counts that have it."""
    spread = curves.std(1, keepdims=True)
    signal = (curves - curves.min(1, keepdims=True)) / np.where(spread > 0, spread, 1)
    if likelihood == "gaussian":
        return signal[:, None] + rng.normal(0, noise, (len(curves), 2, curves.shape[1]))
    rates = signal + 0.5
    rates *= rates.mean(1, keepdims=True) / noise**2  # so that the mean rate is the noise variance
    return rng.poisson(rates[:, None].repeat(2, 1))


def timing_voxels(family, count, rng, noise, runs):
    """Return the fMRI timing design and voxels on it, with an early HRF and AR(1) noise of 0.4."""
    space, bold = designs.timing(runs)
    drive = (MONOTONIC | TUNED)[family](count, rng, space) / space["period"]
    signal = drive.reshape(count, runs, -1) @ convolution(224, kernel(-1.1, t_r=2.1)).T
    spread = signal.std((1, 2), keepdims=True)
    noises = lfilter([np.sqrt(1 - 0.4**2)], [1, -0.4], rng.normal(0, noise, signal.shape))
    return space, bold, (signal / np.where(spread > 0, spread, 1) + noises).reshape(count, -1)
