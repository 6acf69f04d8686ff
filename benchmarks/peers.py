"""The timing workload as other tools solve it, from given starts (unit, 8)."""

import lmfit
import numpy as np
from scipy.optimize import least_squares
from scipy.special import kl_div

from benchmarks.workloads import LOWER, MODEL, UPPER, r2, tuned_timing


def lmfit_loop(responses, starts, poisson=False):
    def residual(parameters, response):
        curve = tuned_timing(list(parameters.valuesdict().values()))
        if poisson:
            return np.sign(curve - response) * np.sqrt(2 * kl_div(response, curve + 1e-12).clip(0))
        return curve - response

    found, lower = [], np.append(LOWER[:-1], 0) if poisson else LOWER
    # lmfit cannot move a parameter that starts on its bound.
    for response, start in zip(responses, starts.clip(lower + 1e-4, UPPER - 1e-4), strict=True):
        parameters = lmfit.Parameters()
        parameters.add_many(*zip(MODEL.parameters, start, [True] * 8, lower, UPPER, strict=True))
        fitted = lmfit.minimize(residual, parameters, args=(response,))
        found.append(list(fitted.params.valuesdict().values()))
    return np.array(found)


def optimistix_solver(max_steps, chunk):
    """Return a compiled float32 Levenberg-Marquardt, which takes multiples of ``chunk`` units."""
    import jax
    import jax.numpy as jnp
    import lineax
    import optimistix

    # It has no bounds, so the exponent, which needs them, goes through a sine as in lmfit.
    def natural(free):
        return free.at[4].multiply(180 / np.pi).at[5].set((jnp.sin(free[5]) + 1) / 2)

    solver = optimistix.LevenbergMarquardt(
        rtol=1e-4, atol=1e-4, linear_solver=lineax.Normal(lineax.Cholesky())
    )

    @jax.jit
    @jax.vmap
    def solve(response, start):
        free = start.at[4].multiply(np.pi / 180).at[5].set(jnp.arcsin(2 * start[5] - 1))
        solution = optimistix.least_squares(
            lambda free, _: tuned_timing(natural(free), jnp) - response,
            solver,
            free,
            max_steps=max_steps,
            throw=False,
        )
        return natural(solution.value)

    def run(responses, starts):
        parts = (
            array.astype("f4").reshape(-1, chunk, array.shape[1]) for array in (responses, starts)
        )
        return np.concatenate([solve(*pair) for pair in zip(*parts, strict=True)]).astype(float)

    run(np.ones((chunk, 210)), np.full((chunk, 8), 0.5))
    return run


def many_start_scipy(responses, rng, starts=40):
    """Return each unit's best R2 from random starts, under tuningfit's default bounds."""
    best = []
    for response in responses:
        upper = UPPER.copy()
        upper[6] = 30 * np.ptp(response)
        found = []
        for _ in range(starts):
            centre = np.sort(rng.uniform(0.05, 1, 2))
            widths = np.exp(rng.uniform(np.log(0.04), np.log(0.8), 2))
            start = [*centre, *widths, rng.uniform(0, 180), rng.uniform(), response.max(), 0]
            solution = least_squares(
                lambda parameters, response=response: tuned_timing(parameters) - response,
                start,
                bounds=(LOWER, upper),
                x_scale=[1, 1, 1, 1, 180, 1, 1, 1],
                max_nfev=100,
            )
            found.append(solution.x)
        best.append(r2(response[None], np.array(found)).max())
    return np.array(best)
