"""Time `fit` on the timing workload against an lmfit loop and optimistix, in one run."""

import resource
import subprocess
import sys
import time
from functools import partial

import numpy as np

import tuningfit as tfit
from benchmarks import peers
from benchmarks.workloads import KINDS, MODEL, SPACE, noisy, r2, table

UNITS, LMFIT_UNITS, TRIAL_UNITS, RUNS = 100_000, 1_000, 10_000, 3
EQUAL_R2 = 1e-4  # in the mean over units


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def fastest_equal_optimistix(responses, starts, target):
    """Try its settings, and return the fastest solver that reaches our R2."""
    for max_steps in (10, 15, 20, 25, 30, 40, 60, 256):
        solvers = [peers.optimistix_solver(max_steps, chunk) for chunk in (25, 100, 500)]
        trials = [timed(solver, responses, starts) for solver in solvers]
        if r2(responses, trials[0][0]).mean() >= target - EQUAL_R2:
            break
    return solvers[np.argmin([seconds for _, seconds in trials])], max_steps


def against_peers():
    responses = noisy(UNITS, np.random.default_rng(0))
    ours = tfit.fit(MODEL, SPACE, responses, progress=False).r2.values
    starts = table(tfit.fit(MODEL, SPACE, responses, refine=None, progress=False))
    trial = slice(TRIAL_UNITS)
    optimistix, steps = fastest_equal_optimistix(
        responses[trial], starts[trial], ours[trial].mean()
    )
    contenders = {
        "tuningfit": (lambda y, _: table(tfit.fit(MODEL, SPACE, y, progress=False)), UNITS),
        f"optimistix, {steps} steps": (optimistix, UNITS),
        "lmfit loop": (peers.lmfit_loop, LMFIT_UNITS),
    }
    times, quality = {name: [] for name in contenders}, {}
    for _ in range(RUNS):  # in turn, so that a busy machine slows all alike
        for name, (solve, count) in contenders.items():
            found, seconds = timed(solve, responses[:count], starts[:count])
            times[name].append(seconds / count)
            quality[name] = np.mean(r2(responses[:count], found) - ours[:count])
    print(f"mean R2 {ours.mean():.4f}\n{'':24}{'ms/unit':>9}{'ratio':>8}{'R2 - ours':>12}")
    for name in contenders:
        each, ratio = np.median(times[name]), np.median(times[name]) / np.median(times["tuningfit"])
        print(f"{name:24}{1e3 * each:9.4f}{ratio:8.1f}{quality[name]:12.1e}")


def first_call():
    _, seconds = timed(tfit.fit, MODEL, SPACE, noisy(50, np.random.default_rng(0)))
    print(f"50 units, first call: {seconds:.2f} s")


def other_units():
    for name, make in KINDS.items():
        responses = make(TRIAL_UNITS, np.random.default_rng(1))
        _, seconds = timed(partial(tfit.fit, progress=False), MODEL, SPACE, responses)
        print(f"{name:14}{1e3 * seconds / TRIAL_UNITS:7.3f} ms/unit")


def million():
    rng, responses = np.random.default_rng(0), np.empty((1_000_000, len(SPACE)))
    for block in np.split(responses, 1000):
        block[:] = noisy(len(block), rng)
    before = peak_bytes()
    result, seconds = timed(partial(tfit.fit, progress=False), MODEL, SPACE, responses)
    extra = peak_bytes() - before - result.nbytes
    print(f"1,000,000 units: {seconds:.0f} s, {extra / 1e6:.0f} MB beyond data and result")


def run(*parts):
    """Run the part named on the command line, or each in a new process so that none is warm."""
    named = {part.__name__: part for part in parts}
    if sys.argv[1:]:
        named[sys.argv[1]]()
    else:
        module = sys.modules["__main__"].__spec__.name
        for name in named:
            subprocess.run([sys.executable, "-m", module, name], check=True)


if __name__ == "__main__":
    run(against_peers, first_call, other_units, million)
