"""The retinotopy workload as pyprf solves it, in the environment of requirements-pyprf.txt."""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

# pyprf's default grid: this many values each of x, y and sigma, with sigma's range in degrees.
STEPS, SIGMAS = 40, (0.2, 7.0)
PROCESSES = 2


def run_pyprf(series, apertures, width, t_r):
    """Return (x, y, sigma) as (3, voxel) in degrees, pyprf's R2 (voxel,), and its seconds.

    ``series`` is (voxel, time) and ``apertures`` is (time, row, column): square, 0 or 1, with
    row 0 at the top. The seconds include pyprf's model set-up and its own reading and writing.
    """
    python = os.environ.get("PYPRF_PYTHON")
    if not python:
        raise RuntimeError("Set PYPRF_PYTHON as benchmarks/requirements-pyprf.txt describes.")
    series, apertures = np.asarray(series), np.asarray(apertures)
    frames, rows, columns = apertures.shape
    if frames != series.shape[1] or rows != columns or not np.isin(apertures, (0, 1)).all():
        raise ValueError("The apertures must be square, 0 or 1, and one for each volume.")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "job.npz"), series=series, apertures=apertures, width=width, t_r=t_r)
        subprocess.run(
            [python, "-I", __file__, folder],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        with np.load(Path(folder, "result.npz")) as result:
            return result["maps"][:3], result["maps"][3], float(result["seconds"])


def _fit(series, apertures, width, t_r):
    """Run under PYPRF_PYTHON, with the working directory for pyprf's files."""
    import nibabel
    from PIL import Image
    from pyprf.analysis.pyprf_main import pyprf

    # pyprf would import these in mid-run, on the clock.
    for module in ("find_prf_cpu", "find_prf_cpu_hdf5"):
        importlib.import_module(f"pyprf.analysis.{module}")

    # A NIfTI axis holds at most 32,767 voxels, so they fill a square whose surplus is masked out.
    count, side = len(series), int(np.ceil(np.sqrt(len(series))))
    bold = np.pad(series.astype("f4"), ((0, side**2 - count), (0, 0))).reshape(side, side, 1, -1)
    mask = (np.arange(side**2) < count).astype("u1").reshape(side, side, 1)
    nibabel.Nifti1Image(bold, np.eye(4)).to_filename("bold.nii")
    nibabel.Nifti1Image(mask, np.eye(4)).to_filename("mask.nii")
    for index, frame in enumerate(apertures):
        Image.fromarray(frame.astype("u1") * 255).save(f"frame{index}.png")

    settings = {
        **dict.fromkeys(("varNumX", "varNumY", "varNumPrfSizes"), STEPS),
        **dict.fromkeys(("varExtXmin", "varExtYmin"), -float(width) / 2),
        **dict.fromkeys(("varExtXmax", "varExtYmax"), float(width) / 2),
        # The apertures' own pixels: upsampling to its default of 200 would slow its set-up.
        **dict.fromkeys(("varVslSpcSzeX", "varVslSpcSzeY"), apertures.shape[-1]),
        **dict.fromkeys(("varSdSmthTmp", "varSdSmthSpt", "varStrtIdx", "varZfill"), 0),
        **dict.fromkeys(("lgcLinTrnd", "lgcHdf5"), False),
        "varPrfStdMin": SIGMAS[0],
        "varPrfStdMax": SIGMAS[1],
        "varTr": float(t_r),
        "varVoxRes": 1,
        "strVersion": "cython",
        "varPar": PROCESSES,
        "lgcCrteMdl": True,
        "lstPathPng": ["frame"],
        "lstPathNiiFunc": ["bold.nii"],
        "strPathNiiMask": "mask.nii",
        "strPathMdl": "models",
        "strPathOut": "fit",
    }
    config = Path("config.csv").resolve()
    config.write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))

    start = time.perf_counter()
    pyprf(str(config))
    seconds = time.perf_counter() - start
    images = (nibabel.load(f"fit_{name}.nii.gz") for name in ("x_pos", "y_pos", "SD", "R2"))
    return {"maps": [image.get_fdata().ravel()[:count] for image in images], "seconds": seconds}


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    np.savez("result.npz", **_fit(**np.load("job.npz")))
