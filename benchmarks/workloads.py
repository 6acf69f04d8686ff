"""Simulated timing units, and the timing model written without tuningfit."""

import numpy as np

import tuningfit as tfit

SPACE = tfit.spaces.Timing.grid()
MODEL = tfit.models.TunedTiming()
# In the order of MODEL.parameters. The angle may go round.
LOWER = np.array([0.025, 0.025, 0.0125, 0.0125, -np.inf, 0, 0, -np.inf])
UPPER = np.array([1.025, 1.025, 1.9, 1.9, np.inf, 1, np.inf, np.inf])


def tuned_timing(parameters, xp=np, space=SPACE):
    """The response to the timings, for NumPy or JAX."""
    center_duration, center_period, major, minor, angle, exponent, amplitude, baseline = parameters
    d, q = space["duration"] - center_duration, space["period"] - center_period
    cos, sin = xp.cos(angle * np.pi / 180), xp.sin(angle * np.pi / 180)
    distance = ((d * sin + q * cos) / major) ** 2 + ((d * cos - q * sin) / minor) ** 2
    return amplitude * xp.exp((1 - exponent) * np.log(space["period"]) - distance / 2) + baseline


def peaks(count, rng, widths=(0.12, 0.5)):
    """Noiseless units of height 1, with centres among the stimuli."""
    duration, period = np.sort(rng.uniform(0.1, 0.95, (2, count, 1)), axis=0)
    major = rng.uniform(*widths, (count, 1))
    minor = np.minimum(major, rng.uniform(widths[0] / 2, widths[1] / 2, (count, 1)))
    angle, exponent = rng.uniform(0, 180, (count, 1)), rng.uniform(0, 1, (count, 1))
    curves = tuned_timing([duration, period, major, minor, angle, exponent, 1, 0])
    return curves / curves.max(1, keepdims=True)


def noisy(count, rng, noise=0.1, widths=(0.12, 0.5)):
    return peaks(count, rng, widths) + rng.normal(0, noise, (count, len(SPACE)))


def two_peaked(count, rng):
    second = rng.uniform(0.7, 1, (count, 1)) * peaks(count, rng, (0.08, 0.3))
    return noisy(count, rng, 0.1, (0.08, 0.3)) + second


def r2(responses, parameters):
    """R2 of each unit, for parameters (unit, 8)."""
    residual = responses - tuned_timing(parameters.T[..., None])
    return 1 - np.mean(residual**2, axis=1) / responses.var(axis=1)


def table(result):
    """A result's parameters as (unit, 8)."""
    return np.column_stack([result[name] for name in MODEL.parameters])


KINDS = {
    "noise SD 0.1": noisy,
    "noise SD 0.3": lambda count, rng: noisy(count, rng, noise=0.3),
    "noise SD 0.5": lambda count, rng: noisy(count, rng, noise=0.5),
    "two peaks": two_peaked,
    "noise SD 1": lambda count, rng: noisy(count, rng, noise=1),
    "pure noise": lambda count, rng: rng.normal(size=(count, len(SPACE))),
}
