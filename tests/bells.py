"""A small problem that many tests share, written without tuningfit's models."""

import numpy as np

import tuningfit as tfit

X = np.linspace(0, 10, 21)
SPACE = tfit.spaces.Features(x=X)
MODEL = tfit.models.Gaussian("x")


def bell(x, center, sigma, amplitude, baseline):
    return amplitude * np.exp(-((x - center) ** 2) / (2 * sigma**2)) + baseline


def bells(count, seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    clean = bell(X, rng.uniform(2, 8, (count, 1)), rng.uniform(0.7, 2, (count, 1)), 2, 1)
    return clean + rng.normal(0, noise, clean.shape)


def assert_same_tuning(first, second, tolerance=2e-3):
    np.testing.assert_allclose(first.r2, second.r2, atol=1e-6)
    for name in ("center", "sigma"):
        np.testing.assert_allclose(first[name], second[name], atol=tolerance)
