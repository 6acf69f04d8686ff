"""How often `bootstrap`'s 95% intervals contain the truth."""

import sys
import warnings

import numpy as np

import tuningfit as tfit
from tuningfit import models
from tuningfit.spaces import Circular, Features, Timing

UNITS, SAMPLES = 1000, 199
LINE = Features(x=np.linspace(0, 10, 21))
SPEEDS = Features(x=[0.5, 1, 2, 4, 8, 16, 32, 64])
RING = Features(x=Circular(np.arange(16) * 22.5, 360))
BELL = {"center": (3, 7), "sigma": (0.8, 1.6), "amplitude": (8, 12), "baseline": (2, 4)}
LOBE = {"center": (-20, 20), "kappa": (2, 6), "amplitude": (8, 12), "baseline": (2, 4)}
TIMING = {
    "center_duration": (0.25, 0.4),
    "center_period": (0.6, 0.75),
    "sigma_major": (0.2, 0.3),
    "sigma_minor": (0.08, 0.14),
    "angle": (0, 180),
    "exponent": (0, 1),
    "amplitude": (1, 1),
    "baseline": (0, 0),
}
POISSON = {"likelihood": "poisson"}
# The model, the space, each parameter's range, and how to simulate.
CASES = {
    "Gaussian": (models.Gaussian("x"), LINE, BELL, {"noise": 2, "repeats": 2}),
    "one repeat": (models.Gaussian("x"), LINE, BELL, {"noise": 1}),
    "8 speeds": (
        models.LogGaussian("x"),
        SPEEDS,
        BELL | {"sigma": (0.6, 1)},
        {"noise": 1.5, "repeats": 3},
    ),
    "von Mises": (models.VonMises("x"), RING, LOBE, {"noise": 2, "repeats": 3}),
    "counts": (models.VonMises("x"), RING, LOBE, POISSON | {"repeats": 5}),
    "counts, no baseline": (
        models.VonMises("x"),
        RING,
        LOBE | {"baseline": (0, 0.02)},
        POISSON | {"repeats": 5},
    ),
    "two lobes": (
        models.DirectionTuning("x"),
        RING,
        LOBE | {"opposite_amplitude": (0, 8)},
        POISSON | {"repeats": 10},
    ),
    "timing": (models.TunedTiming(), Timing.grid(), TIMING, {"noise": 0.15, "repeats": 2}),
    "weak": (models.Gaussian("x"), LINE, BELL, {"noise": 8, "repeats": 2}),
    "fair": (models.Gaussian("x"), LINE, BELL, {"noise": 4.5, "repeats": 2}),
    "no response": (models.Gaussian("x"), LINE, BELL | {"amplitude": (0, 0)}, {"noise": 1}),
}


def coverage(case, units=UNITS, samples=SAMPLES, seed=0):
    """Return, for each parameter and unit, whether it is covered, and whether it is marked."""
    model, space, ranges, how = case
    rng = np.random.default_rng(seed)
    truth = {name: rng.uniform(*limits, units) for name, limits in ranges.items()}
    responses = tfit.simulate(model, space, truth, rng=rng, **how)
    likelihood = how.get("likelihood", "gaussian")
    with warnings.catch_warnings(action="ignore", category=tfit.FitWarning):
        found = tfit.bootstrap(
            model, space, responses, likelihood=likelihood, samples=samples, rng=rng
        )
    marks = [text.split() for text in (found.at_bound + " " + found.unidentified).values]
    outcome = {}
    for name, value in truth.items():
        cycle = 180 if name == "angle" else 360 if space is RING and name == "center" else 0
        turns = np.array([[-1], [0], [1]]) * cycle + value
        inside = (found[f"{name}_low"].values <= turns) & (turns <= found[f"{name}_high"].values)
        outcome[name] = inside.any(0), np.array([name in mark for mark in marks])
    return outcome


if __name__ == "__main__":
    print(f"{'':40}{'identified':>18}{'the rest':>18}")
    for label in sys.argv[1:] or CASES:
        for name, (covered, marked) in coverage(CASES[label]).items():
            shares = [
                f"{covered[group].mean():.1%} of {group.sum():3}" if group.any() else ""
                for group in (~marked, marked)
            ]
            print(f"{label:20}{name:20}{shares[0]:>18}{shares[1]:>18}", flush=True)
