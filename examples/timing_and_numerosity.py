"""
Timing and numerosity in fMRI
=============================

Simulated voxels on two designs: what each can recover, and how to fit your own events.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import tuningfit as tfit

# sphinx_gallery_thumbnail_number = 3

# %%
# Event timing
# ------------
# This design (Harvey et al., 2020) has a duration and a period for each volume. We simulate a
# tuned voxel whose HRF is a second early, and leave the fit to find that out.

space, bold = tfit.fmri.designs.timing(runs=2)
tuned = tfit.models.TunedTiming().fix(exponent=0.5)
truth = {"center_duration": 0.3, "center_period": 0.6, "sigma_major": 0.3, "sigma_minor": 0.15}
truth |= {"angle": 45, "amplitude": 1, "hrf_delay": -1.0}
voxel = tfit.simulate(tuned, space, truth, observation=bold, noise=0.3, autocorrelation=0.3, rng=0)
result = tfit.fit(tuned, space, voxel, observation=bold)
print(tfit.summary(result))
tfit.plot.series(tuned, space, voxel, result, observation=bold)

# %%
# Before scanning, ask whether the design can tell the models apart at your level of noise.

central = tuned.with_bounds(center_duration=(0.1, 0.9), center_period=(0.1, 0.9))
models = {"tuned": central, "monotonic": tfit.models.MonotonicTiming()}
report = tfit.recovery(models, space, observation=bold, noise=0.3, units=60, rng=0)
_, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
tfit.plot.recovery(report, "center_duration", ax=left)
tfit.plot.confusion(report, ax=right)

# %%
# Numerosity, from events
# -----------------------
# Each run has a BIDS table, as `~tuningfit.io.read_events` returns it. The space has an entry for
# each row, and rows that are no stimulus, such as button presses, are NaN.

dots = np.tile(np.repeat([1, 2, 3, 4, 5, 20, 20, 20, 5, 4, 3, 2, 1, 20, 20, 20], 6), 4)
run = pd.DataFrame({"onset": 2 + 0.7 * np.arange(len(dots)), "duration": 0.3})
run["trial_type"] = [f"{count}_dots" for count in dots]
run.loc[len(run)] = 50.0, 0.0, "button_press"
events = [run, run]  # or [tfit.io.read_events(path) for path in paths]

shown = pd.concat(events).trial_type.str.extract(r"(\d+)")[0].astype(float)
space = tfit.spaces.Features(numerosity=shown)
bold = tfit.fmri.Bold(t_r=2.1, runs=[135, 135], events=events)
model = tfit.models.LogGaussian("numerosity")
truth = {"center": [1.5, 2.5, 4], "sigma": 0.5, "amplitude": 3}
series = tfit.simulate(model, space, truth, observation=bold, noise=0.3, rng=0)
result = tfit.fit(model, space, series, observation=bold)

_, panels = plt.subplots(1, 3, figsize=(10, 3), sharey=True, layout="constrained")
for unit, ax in enumerate(panels):
    tfit.plot.curve(model, space, series, result, observation=bold, unit=unit, ax=ax).label_outer()
