"""
Feature tuning in fMRI: spatial frequency
=========================================

300 voxels of V1, V2 and V3, while the spatial frequency changed with every volume (Aghajari, Vinke
and Ling, 2020). Any feature works the same way: pitch, size, number or speed.
"""

import matplotlib.pyplot as plt

import tuningfit as tfit

# %%
# The space has a value for each volume, and NaN where the screen was blank. Yours would be
# ``tfit.spaces.Features(frequency=values)``. For events at any times, see :doc:`../fmri`.

space, series = tfit.datasets.spatial_frequency_fmri(person=0)
print(space, dict(series.sizes))

# %%
# Fit
# ---
# Blocks of stimulation repeat about every 50 s, so the default drift filter of 0.01 Hz spares them.
# Dims other than ``time`` come back in the result.

model = tfit.models.LogGaussian("frequency")
bold = tfit.fmri.Bold(t_r=series.attrs["t_r"])
result = tfit.fit(model, space, series, observation=bold)
print(tfit.summary(result))

# %%
# One voxel's signal, and the tuning behind it.

voxel = {"area": "V1", "voxel": result.r2.sel(area="V1").idxmax().item()}
_, (course, tuning) = plt.subplots(1, 2, figsize=(11, 3), width_ratios=(5, 2), layout="constrained")
tfit.plot.series(model, space, series, result, observation=bold, unit=voxel, ax=course)
tfit.plot.curve(model, space, series, result, observation=bold, unit=voxel, ax=tuning)
course.set_xlim(0, 300)

# %%
# Preferred frequency, by area
# ----------------------------
# A centre that ended on a bound says only that the peak lies beyond the stimuli.

inside = result.where(~result.at_bound.str.contains("center"))
_, panels = plt.subplots(1, 3, figsize=(10, 2.8), sharex=True, sharey=True, layout="constrained")
for area, ax in zip(result.area.values, panels, strict=True):
    tfit.plot.distribution(inside.sel(area=area), "center", bins=12, ax=ax).set_title(area)

# %%
# The tuned model predicts held-out volumes better than a saturating one. That alone does not show
# a peak, which is what `~tuningfit.classify` tests.

rivals = {"saturating": tfit.models.NakaRushton("frequency"), "tuned": model}
tfit.plot.comparison(tfit.compare(rivals, space, series, observation=bold))
verdict = tfit.classify(space, series, observation=bold)
print(tfit.summary(verdict[["label", "direction_frequency"]]))

# %%
# In most voxels it finds the fall towards high frequencies, but no clear rise at the low end. The
# fitted peaks lie about an octave above the lowest stimulus, so they rest largely on the model.
