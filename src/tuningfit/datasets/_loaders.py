"""The sets whose files are in a layout of their own, ready to fit."""

import numpy as np
import pandas as pd
import xarray as xr

from tuningfit.datasets._fetch import fetch
from tuningfit.spaces import Features, VisualField


def retinotopy_7t() -> tuple[VisualField, xr.DataArray, pd.DataFrame]:
    """Return bar apertures, V1's series, and the published pRFs (Szinte et al., 2024).

    The series have dims ``(voxel, time)``, and the TR in ``attrs["t_r"]``.
    """
    folder = fetch("retinotopy_7t")
    with np.load(folder / "dm_gazecenter.npz") as file:
        # The file is (time, x, y), and the centres of its 80 columns span 17.824 degrees.
        space = VisualField(file["arr_0"].transpose(0, 2, 1), width=17.824 * 80 / 79)
    values = pd.read_csv(folder / "mask-v1_bold.tsv.gz", sep="\t", index_col="time").T.to_numpy()
    coords, dims = {"voxel": np.arange(len(values))}, ["voxel", "time"]
    series = xr.DataArray(values, coords, dims, "BOLD", {"t_r": 1.317025})
    return space, series, pd.read_csv(folder / "gauss_parameters.tsv", sep="\t")


def spatial_frequency_fmri(person: int = 0) -> tuple[Features, xr.DataArray]:
    """Return the ``frequency`` of each volume, and one person's series (Aghajari et al., 2020).

    Blank volumes are NaN. The series have dims ``(area, voxel, time)``, and the TR in
    ``attrs["t_r"]``.

    Parameters
    ----------
    person : {0, 1}
        Whose scans.
    """
    import h5py

    if person not in (0, 1):
        raise ValueError(f"person must be 0 or 1, not {person!r}.")
    with h5py.File(fetch("spatial_frequency_fmri") / "sample_data.mat") as file:
        shown, values = (
            file[file[f"sample_data/{n}"][person, 0]][:] for n in ("I", "measured_BOLD")
        )
    space = Features(frequency=np.where(shown[0] > 0.001, shown[0], np.nan))
    coords = {"area": ["V1", "V2", "V3"], "voxel": np.arange(values.shape[1])}
    series = xr.DataArray(values, coords, [*coords, "time"], "BOLD", {"t_r": 1.0, "units": "%"})
    return space.with_units(frequency="cycles/degree"), series
