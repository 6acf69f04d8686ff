"""
Retinotopy: receptive fields in V1
==================================

2,365 voxels at 7T, while a bar swept across the screen (Szinte, de Hollander, Aqil, Verissimo,
Dumoulin and Knapen, 2024). To start from scanner files, see :doc:`real_nifti`.
"""

import matplotlib.pyplot as plt

import tuningfit as tfit

# sphinx_gallery_thumbnail_number = 2

# %%
# The space holds one aperture per volume. Yours would be
# ``tfit.spaces.VisualField(frames, width=degrees)``, with an array (volume, row, column).

space, series, published = tfit.datasets.retinotopy_7t()
series = series[series.std("time") > 0]
print(space, dict(series.sizes))

# %%
# Fit
# ---
# `~tuningfit.fmri.Bold` says how the response was measured. It estimates the HRF's delay, and by
# default removes drift, which these series no longer have.

model = tfit.models.GaussianPRF()
bold = tfit.fmri.Bold(t_r=series.attrs["t_r"], high_pass=None)
result = tfit.fit(model, space, series, observation=bold)
print(tfit.summary(result))

# %%
tfit.plot.series(model, space, series, result, observation=bold, unit=result.r2.idxmax().item())

# %%
# The visual field
# ----------------
# Choose voxels by their fit, and by whether the data pin down their place.

good = result.where((result.r2 > 0.4) & (result.unidentified == ""), drop=True)
_, (field, sizes) = plt.subplots(1, 2, figsize=(10, 3.4), width_ratios=(3, 2), layout="constrained")
tfit.plot.coverage(space, good, ax=field)
tfit.plot.distribution(good, "sigma", ax=sizes)

# %%
# What the HRF's delay is worth
# -----------------------------
# These are the voxels that the authors fitted well.

well_fitted = (published.r2 > 0.3).to_numpy()[series.voxel]
canonical = tfit.fmri.Bold(t_r=series.attrs["t_r"], high_pass=None, hrf_delay=0)
fits = {
    "estimated delay": result.isel(voxel=well_fitted),
    "canonical HRF": tfit.fit(model, space, series[well_fitted], observation=canonical),
}
for name, fit in fits.items():
    print(f"{name}: median R2 {fit.r2.median():.2f}, sigma {fit.sigma.median():.2f} degrees")
