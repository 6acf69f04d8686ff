"""
Direction tuning, from simulation to figure
===========================================

Simulate six neurons, fit them, and compare the estimates with the truth.
"""

import matplotlib.pyplot as plt
import numpy as np

import tuningfit as tfit
from tuningfit.spaces import Circular, Features

model = tfit.models.DirectionTuning("direction")
space = Features(direction=Circular(np.arange(0, 360, 22.5), cycle=360))
truth = {
    "center": [20, 75, 140, 200, 290, 355],
    "kappa": [2, 8, 4, 12, 3, 6],
    "amplitude": [20, 35, 12, 28, 16, 24],
    "opposite_amplitude": [2, 25, 6, 1, 10, 12],
    "baseline": 8,
}
responses = tfit.simulate(model, space, truth, noise=5, repeats=8, rng=0)
result = tfit.fit(model, space, responses)

table = result[["center", "center_stderr", "fwhm", "direction_index", "r2", "status"]].to_pandas()
table.insert(0, "true_center", truth["center"])
print(table.round(2).to_string())

# %%
# Each plot has the mean responses, the fitted curve, and its 95% band.

figure, panels = plt.subplots(2, 3, figsize=(9, 5), sharex=True, sharey=True, layout="constrained")
for unit, ax in enumerate(panels.flat):
    tfit.plot.curve(model, space, responses, result, unit=unit, ax=ax).label_outer()
figure.savefig("demo.png", dpi=120)
print("The figure is in demo.png.")
