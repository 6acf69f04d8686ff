import numpy as np
import pytest
import torch
from scipy.optimize import lsq_linear

from tuningfit._engine.linalg import bounded_step


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_bounded_step_equals_scipy(size, rng):
    designs = rng.normal(size=(200, 12, size)) + 3 * rng.normal(size=(200, 12, 1))
    targets = rng.normal(size=(200, 12))
    lower = rng.choice([-np.inf, -0.1, 0], (200, size))
    upper = rng.choice([np.inf, 0.1, 0.3], (200, size))
    arrays = np.einsum("usi,usj->iju", designs, designs), np.einsum("usi,us->iu", designs, targets)
    step = bounded_step(*map(torch.tensor, (*arrays, lower.T, upper.T)))
    expected = [
        lsq_linear(design, target, bounds, method="bvls").x
        for design, target, *bounds in zip(designs, targets, lower, upper, strict=True)
    ]
    np.testing.assert_allclose(step.T, expected, atol=1e-9)
