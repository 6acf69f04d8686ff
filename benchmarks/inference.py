"""Time `compare` against its own fits, and Poisson fits."""

from functools import partial

import numpy as np
import xarray as xr
from scipy.special import kl_div

import tuningfit as tfit
from benchmarks import peers
from benchmarks.harness import RUNS, peak_bytes, run, timed
from benchmarks.verdicts import MODELS
from benchmarks.workloads import MODEL, SPACE, peaks, table, tuned_timing


def two_repeats(count, noise=0.1):
    rng = np.random.default_rng(0)
    values = rng.normal(peaks(count, rng)[:, None], noise, (count, 2, len(SPACE)))
    return xr.DataArray(values, dims=["unit", "repeat", "stimulus"])


def comparison():
    def four_fits(responses):
        for model in MODELS.values():
            for half in (0, 1):
                tfit.fit(model, SPACE, responses[:, half], progress=False)

    both = partial(tfit.compare, MODELS, SPACE, progress=False)
    for count, noise in ((50, 0.1), (20_000, 0.1), (5_000, 0.5)):
        responses = two_repeats(count, noise)
        seconds = [[timed(f, responses)[1] for f in (both, four_fits)] for _ in range(5)]
        ours, fits = np.median(seconds, axis=0)
        print(
            f"compare, {count} units, noise {noise}: {ours:.2f} s, {ours / fits:.2f} x its 4 fits"
        )


def poisson():
    fit = partial(tfit.fit, MODEL, SPACE, likelihood="poisson", progress=False)
    for peak, baseline in ((20, 2), (4, 0.2)):
        rng = np.random.default_rng(0)
        counts = rng.poisson(peak * peaks(20_000, rng) + baseline)
        few = counts[:300]
        starts = table(fit(few, refine=None))
        runs = [
            (timed(fit, counts), timed(peers.lmfit_loop, few, starts, True)) for _ in range(RUNS)
        ]
        ours, theirs = np.median([[a[1] / len(counts), b[1] / len(few)] for a, b in runs], axis=0)
        (result, _), (found, _) = runs[0]
        deviance = kl_div(few, tuned_timing(found.T[..., None])).sum(1)
        explained = 1 - deviance / kl_div(few, few.mean(1, keepdims=True)).sum(1)
        print(
            f"Poisson, peak {peak}: {1e3 * ours:.3f} ms/unit; lmfit {theirs / ours:.0f} x that, "
            f"explaining {np.mean(explained - result.r2.values[: len(few)]):.1e} more"
        )


def time_bins():
    rng = np.random.default_rng(0)
    heading, preferred = rng.uniform(0, 360, 200_000), rng.uniform(0, 360, 100)
    counts = np.empty((100, len(heading)), dtype=np.uint8)
    for row, center in zip(counts, preferred, strict=True):
        row[:] = rng.poisson(
            0.01 * (1 + 20 * np.exp(4 * (np.cos(np.radians(heading - center)) - 1)))
        )
    space = tfit.spaces.Features(heading=tfit.spaces.Circular(heading, 360))
    model, before = tfit.models.VonMises("heading"), peak_bytes()
    fit = partial(tfit.fit, likelihood="poisson", exposure=0.01, progress=False)
    result, seconds = timed(fit, model, space, counts)
    error = abs((result.center.values - preferred + 180) % 360 - 180).max()
    print(
        f"200,000 bins x 100 neurons: {seconds:.1f} s, {(peak_bytes() - before) / 1e6:.0f} MB, "
        f"centres within {error:.1f} degrees"
    )


if __name__ == "__main__":
    run(comparison, poisson, time_bins)
