"""
Receptive fields, with an unknown HRF
=====================================

Simulate voxels whose HRF is 1.5 s early. A fit that assumes the canonical HRF overestimates their
sizes, and the default fit, which estimates the delay, does not.
"""

import matplotlib.pyplot as plt
import numpy as np

import tuningfit as tfit

space, bold = tfit.fmri.designs.bars(width=20.0, pixels=60)
model, rng, voxels = tfit.models.GaussianPRF(), np.random.default_rng(0), 300
eccentricity, angle = rng.uniform(0.5, 8, voxels), rng.uniform(0, 2 * np.pi, voxels)
truth = {
    "center_x": eccentricity * np.cos(angle),
    "center_y": eccentricity * np.sin(angle),
    "sigma": 0.4 + 0.15 * eccentricity,
    "amplitude": 2,
    "hrf_delay": -1.5,
}
series = tfit.simulate(model, space, truth, observation=bold, noise=0.3, autocorrelation=0.3, rng=1)
fits = {
    "canonical HRF": tfit.fit(model, space, series, observation=tfit.fmri.Bold(1.5, hrf_delay=0)),
    "estimated delay": tfit.fit(model, space, series, observation=bold),
}

figure, (sizes, course) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
course.plot(series.time, series[0], ".", color="0.7")
for name, result in fits.items():
    print(f"{name}: delay {result.hrf_delay[0]:.2f} s, median R2 {result.r2.median():.2f}")
    sizes.plot(result.eccentricity, result.sigma, ".", markersize=4, label=name)
    course.plot(series.time, tfit.predict(model, space, result, observation=bold)[0])
sizes.plot(eccentricity, truth["sigma"], "k", label="truth")
sizes.set(xlabel="eccentricity (degrees)", ylabel="sigma (degrees)")
sizes.legend()
course.set(xlabel="time (s)", ylabel="signal of one voxel", xlim=(0, 220))
