"""
Retinotopy: from NIfTI to maps
==============================

Two runs of pRF mapping at 0.8 mm, with a mask, from Ingo Marquardt and colleagues' pyprf. This
needs the extra ``fmri``, and a clone of pyprf for the stimulus.
"""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import nibabel
import numpy as np

import tuningfit as tfit

# sphinx_gallery_thumbnail_number = 2

# %%
# Read the scans
# --------------

folder = tfit.datasets.fetch("retinotopy_nifti")
mask = folder / "exmpl_data_mask.nii.gz"
series = tfit.io.read_bold(sorted(folder.glob("*func*.nii.gz")), mask=mask, t_r=2.079)
print(dict(series.sizes))

# %%
# Read the stimulus
# -----------------
# There is one image per volume, runs end to end. These 400 are not part of the download, so first
# get them from pyprf's repository. A reduced copy in the data folder, if there is one, spares that.
#
# .. code-block:: sh
#
#    git clone https://github.com/ingo-m/pyprf && git -C pyprf checkout 6492bd1

reduced = folder / "derived_aperture_100px.npz"
if reduced.exists():
    frames = np.load(reduced)["aperture"].reshape(400, 100, 100)
else:
    frames = tfit.io.read_apertures("pyprf/pyprf/analysis/testing/stimuli/run_*.png", size=100)
space = tfit.spaces.VisualField(frames, width=10.38)

# %%
# Fit, and test on the other run
# ------------------------------

model, bold = tfit.models.GaussianPRF(), tfit.fmri.Bold(series.attrs["t_r"], runs=[200, 200])
result = tfit.fit(model, space, series, observation=bold)
scores = tfit.compare({"pRF": model}, space, series, observation=bold)
result["held_out_r2"] = scores.r2.sel(model="pRF", drop=True)
print(tfit.summary(result[["eccentricity", "sigma", "r2", "held_out_r2", "hrf_delay", "status"]]))

tfit.plot.series(model, space, series, result, observation=bold, unit=result.r2.idxmax().item())

# %%
# Write maps
# ----------
# Each variable becomes an image on the mask's grid, for any viewer. Voxels left out are NaN.

good = result.where(result.held_out_r2 > 0.03)[["polar_angle", "eccentricity", "held_out_r2"]]
with tempfile.TemporaryDirectory() as output:
    paths = tfit.io.write_maps(good, Path(output) / "prf_{name}.nii.gz", like=mask)
    volumes = [nibabel.load(path).get_fdata() for path in paths]

cut = np.isfinite(volumes[0]).sum((0, 1)).argmax()
anatomy = nibabel.load(folder / "exmpl_data_func_01.nii.gz").dataobj[:, :, cut].mean(-1)
_, panels = plt.subplots(1, 3, figsize=(10, 2.6), layout="constrained")
for ax, path, volume in zip(panels, paths, volumes, strict=True):
    ax.imshow(anatomy.T, cmap="gray", origin="lower")
    plt.colorbar(ax.imshow(volume[:, :, cut].T, origin="lower"), ax=ax, shrink=0.7)
    ax.set(title=path.name, xticks=[], yticks=[])
