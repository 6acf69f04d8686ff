"""How often `fit` ends within 0.001 of the R2 that 40 scipy starts find."""

import time

import numpy as np

import tuningfit as tfit
from benchmarks.peers import many_start_scipy
from benchmarks.workloads import MODEL, SPACE, noisy, two_peaked

UNITS, TIMED_UNITS = 200, 10_000
KINDS = {
    "noise SD 0.1": noisy,
    "noise SD 0.3": lambda count, rng: noisy(count, rng, noise=0.3),
    "noise SD 0.5": lambda count, rng: noisy(count, rng, noise=0.5),
    "two peaks": two_peaked,
    "noise SD 1": lambda count, rng: noisy(count, rng, noise=1),
    "pure noise": lambda count, rng: rng.normal(size=(count, len(SPACE))),
}

if __name__ == "__main__":
    print(f"{'':14}{'median R2':>10}{'ms/unit':>9}{'reached':>9}{'starts=64':>11}")
    for name, make in KINDS.items():
        rng = np.random.default_rng(2027)
        responses = make(TIMED_UNITS, rng)
        start = time.perf_counter()
        default = tfit.fit(MODEL, SPACE, responses, progress=False).r2.values[:UNITS]
        each = (time.perf_counter() - start) / TIMED_UNITS
        thorough = tfit.fit(MODEL, SPACE, responses[:UNITS], starts=64).r2.values
        goal = many_start_scipy(responses[:UNITS], rng) - 1e-3
        print(
            f"{name:14}{np.median(default):10.2f}{1e3 * each:9.3f}"
            f"{np.mean(default > goal):9.1%}{np.mean(thorough > goal):11.1%}",
            flush=True,
        )
