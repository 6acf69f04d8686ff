"""
Is it tuned?
============

Simulate timing units of known shape, with as much noise as signal. The rule that the better fit
wins calls nearly all sigmoids and steps tuned, and `~tuningfit.classify` does not.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr

import tuningfit as tfit

space, rng, units = tfit.spaces.Timing.grid(), np.random.default_rng(0), 200
duration, period = space["duration"], space["period"]
place = rng.uniform(0.3, 0.6, (units, 1))
shapes = {
    "power law": duration**place,
    "saturating": 1 - np.exp(-duration / (place / 3)),
    "sigmoid": np.tanh((duration - place) / 0.1),
    "step": 1.0 * (period > place),
    "falling": -(period**place),
    "rising and falling": np.tanh((duration - place) / 0.1) - np.tanh((period - 0.6) / 0.1),
    "tuned": np.exp(-((duration - place + 0.1) ** 2 + (period - 0.7) ** 2) / (2 * 0.15**2)),
}
curves = np.array(list(shapes.values()))[:, :, None]
responses = xr.DataArray(
    rng.normal(curves, curves.std(-1, keepdims=True), (len(shapes), units, 2, len(space))),
    dims=["truth", "unit", "repeat", "stimulus"],
    coords={"truth": list(shapes)},
)

models = {"tuned": tfit.models.TunedTiming(), "monotonic": tfit.models.MonotonicTiming()}
r2 = tfit.compare(models, space, responses).r2
called_tuned = {
    "the better fit wins": r2.sel(model="tuned") > r2.sel(model="monotonic"),
    "classify": tfit.classify(space, responses).label == "tuned",
}
table = pd.DataFrame({rule: 100 * c.mean("unit").to_series() for rule, c in called_tuned.items()})
print(table.round(1))

axes = table[::-1].plot.barh(xlabel="units called tuned (%)", figsize=(7, 4))
axes.axvline(5, color="0.4", linestyle=":")
plt.tight_layout()
