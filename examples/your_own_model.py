"""
Your own model and space
========================

An auditory neuron's threshold is lowest at its best frequency, and its response saturates above
that. No built-in model says so, and it takes a few lines to write one.
"""

import matplotlib.pyplot as plt
import numpy as np
import torch

import tuningfit as tfit
from tuningfit.models import Parameter, Weight, define

# %%
# The space
# ---------
# ``Features`` would do. A subclass is the place for checks, and for what you derive.


class Tones(tfit.spaces.Space):
    """Every combination of these frequencies and levels."""

    def __init__(self, kilohertz, decibels):
        frequency, level = np.meshgrid(kilohertz, decibels)
        super().__init__({"frequency": frequency.ravel(), "level": level.ravel()})


space = Tones(np.geomspace(1, 32, 16), np.arange(0, 81, 10))
space = space.with_units(frequency="kHz", level="dB SPL")

# %%
# The model
# ---------
# Features come first, and parameters after the star. It is plain torch, and the amplitude, the
# baseline and all derivatives are supplied.


@define(
    best_frequency=Parameter(1, 32, scale="log"),
    threshold=Parameter(0, 80),
    sharpness=Parameter(5, 200, scale="log"),  # dB per squared octave
    amplitude=Weight(lower=0, height=1),
)
def response_area(frequency, level, *, best_frequency, threshold, sharpness):
    octaves = torch.log2(frequency / best_frequency)
    return torch.sigmoid((level - threshold - sharpness * octaves**2) / 5)


model = response_area.with_derived(octaves_at_10_db=lambda sharpness: 2 * (10 / sharpness).sqrt())
tfit.testing.check_model(model, space)

# %%
# Every verb and plot now works with it.

truth = {"best_frequency": 6, "threshold": 25, "sharpness": 30, "amplitude": 12, "baseline": 1}
counts = tfit.simulate(model, space, truth, likelihood="poisson", repeats=3, rng=0)
result = tfit.bootstrap(model, space, counts, likelihood="poisson", rng=0)
print(tfit.summary(result))
tfit.plot.maps(model, space, counts, result)

# %%
# How well would three repeats recover other neurons?

report = tfit.recovery(model, space, likelihood="poisson", peak=12, repeats=3, rng=0)
_, panels = plt.subplots(1, 3, figsize=(10, 3.5), layout="constrained")
for name, ax in zip(["best_frequency", "threshold", "sharpness"], panels, strict=True):
    tfit.plot.recovery(report, name, ax=ax)
