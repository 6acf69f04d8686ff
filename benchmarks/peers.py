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
    """Return optimistix' float32 Levenberg-Marquardt, under ``jit(vmap)``."""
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

    return _in_chunks(solve, chunk)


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


def jax_solver(steps, chunk):
    """Return a hand-written float32 Levenberg-Marquardt of so many steps, under ``jit(vmap)``."""
    import jax
    import jax.numpy as jnp

    def linearised(point, response):
        def curve(point):
            return (tuned_timing(point, jnp),) * 2

        jacobian, fitted = jax.jacfwd(curve, has_aux=True)(point)
        residual = response - fitted
        return point, residual @ residual, jacobian.T @ jacobian, jacobian.T @ residual

    def solved(matrix, right):
        """Unrolled elimination, which vmap makes far faster than LAPACK's loop over units."""
        rows = [[*row, value] for row, value in zip(matrix, right, strict=True)]
        for k, pivot in enumerate(rows):
            for row in rows[k + 1 :]:
                row[k:] = [
                    a - row[k] / pivot[k] * b for a, b in zip(row[k:], pivot[k:], strict=True)
                ]
        found = []
        for k, row in reversed(list(enumerate(rows))):
            known = sum(a * x for a, x in zip(row[k + 1 : -1], found, strict=True))
            found.insert(0, (row[-1] - known) / row[k])
        return jnp.stack(found)

    def solve(response, start):
        def step(_, state):
            damping, now = state
            point, cost, curvature, descent = now
            free = ~(((point <= LOWER) & (descent < 0)) | ((point >= UPPER) & (descent > 0)))
            damped = curvature * free * free[:, None] + jnp.diag(
                damping * curvature.diagonal() + 1e-9
            )
            trial = linearised(
                (point + solved(damped, descent * free)).clip(LOWER, UPPER), response
            )
            better = trial[1] < cost
            kept = jax.tree.map(lambda new, old: jnp.where(better, new, old), trial, now)
            return damping * jnp.where(better, 0.3, 5.0), kept

        return jax.lax.fori_loop(0, steps, step, (0.01, linearised(start, response)))[1][0]

    return _in_chunks(jax.jit(jax.vmap(solve)), chunk)


def _in_chunks(solve, chunk):
    """Compile a batched solver, and return one that takes multiples of ``chunk`` units."""

    def run(responses, starts):
        parts = (
            array.astype("f4").reshape(-1, chunk, array.shape[1]) for array in (responses, starts)
        )
        return np.concatenate([solve(*pair) for pair in zip(*parts, strict=True)]).astype(float)

    run(np.ones((chunk, 210)), np.full((chunk, 8), 0.5))
    return run
