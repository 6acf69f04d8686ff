"""Time RDM movies, their comparison and their ceilings against rsatoolbox."""

import numpy as np
import rsatoolbox
import xarray as xr

from benchmarks.harness import RUNS, timed
from tuningfit import rsa


def race(name, ours, theirs, agree):
    runs = [(timed(ours), timed(theirs)) for _ in range(RUNS)]
    seconds = np.median([[a[1], b[1]] for a, b in runs], axis=0)
    np.testing.assert_allclose(*agree(runs[0][0][0], runs[0][1][0]), atol=1e-9)
    print(f"{name:28}{seconds[0]:8.4f} s; rsatoolbox {seconds[1] / seconds[0]:.1f} x that")


def movie(stimuli, channels, frames):
    values = np.random.default_rng(0).normal(size=(stimuli, channels, frames))
    responses = xr.DataArray(values, dims=["stimulus", "unit", "time"])
    dataset = rsatoolbox.data.TemporalDataset(values, time_descriptors={"time": np.arange(frames)})
    race(
        f"{stimuli} x {channels} x {frames} movie",
        lambda: rsa.rdm(responses, device="cpu"),
        lambda: rsatoolbox.rdm.calc_rdm_movie(dataset, "correlation"),
        lambda ours, theirs: (ours, theirs.get_matrices()),
    )


def ceilings():
    values = np.random.default_rng(0).random((100, 15, 92 * 91 // 2))
    rdms, frames = rsa.from_array(values, ["time", "subject"]), [*map(rsatoolbox.rdm.RDMs, values)]
    race(
        "ceilings, 15 x 100 frames",
        lambda: rsa.noise_ceiling(rdms),
        lambda: [rsatoolbox.inference.boot_noise_ceiling(frame, "corr") for frame in frames],
        lambda ours, theirs: (ours.mean("subject").to_dataarray().T, theirs),
    )
    race(
        "scores, 15 x 100 frames",
        lambda: rsa.compare(rdms.isel(subject=0), rdms),
        lambda: [rsatoolbox.rdm.compare(frame[0], frame, "corr")[0] for frame in frames],
        lambda ours, theirs: (ours, theirs),
    )


if __name__ == "__main__":
    for size in ((92, 306, 300), (12, 30, 20), (1000, 2000, 10)):
        movie(*size)
    ceilings()
