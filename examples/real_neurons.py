"""
Neurons: from spike times to direction tuning
=============================================

41 macaque V1 neurons saw gratings drift in 16 directions. The recording is from the Neural Data
Science course of Philipp Berens and Jan Lause.
"""

import matplotlib.pyplot as plt

import tuningfit as tfit

# %%
# Read
# ----
# One file has a row per spike, and the other a row per trial. Put your own paths and column names
# here. If you have counts or rates already, or an NWB file, see :doc:`../recordings`.

folder = tfit.datasets.fetch("v1_direction")
space, counts = tfit.io.read_spikes(
    folder / "nds_cl_4_spiketimes.csv",
    folder / "nds_cl_4_stimulus.csv",
    features={"direction": "Dir"},
    cycles={"direction": 360},
    unit="Neuron",
    time="SpikeTimes",
    start="StimOnset",
    window=(0, 2000),
    time_unit="ms",
)
print(space, dict(counts.sizes))

# %%
# Fit
# ---
# The counts know for how long they were collected, so amplitudes come out in spikes per second.
# A ``dispersion`` above 1 means more noise than Poisson's, and the standard errors allow for it.

model = tfit.models.DirectionTuning("direction")
result = tfit.fit(model, space, counts, likelihood="poisson")
print(tfit.summary(result))

# %%
best = result.sortby("r2").unit.values[-3:]
_, panels = plt.subplots(1, 3, figsize=(10, 3.8), subplot_kw={"polar": True}, layout="constrained")
for unit, ax in zip(best, panels, strict=True):
    tfit.plot.curve(model, space, counts, result, unit=unit, ax=ax)

# %%
# Which neurons are tuned, and to what?
# -------------------------------------
# Every neuron gets a preferred direction, even one that has none. `~tuningfit.classify` tells them
# apart, and `~tuningfit.bootstrap` gives intervals, for derived values too.

tuned = tfit.classify(space, counts, likelihood="poisson").label == "tuned"
intervals = tfit.bootstrap(model, space, counts, likelihood="poisson", rng=0)
directional = tuned & (intervals.direction_index_low > 0)
print(
    f"{tuned.sum().item()} are tuned, and {directional.sum().item()} of them prefer one direction"
)

figure = plt.figure(figsize=(8, 3.5), layout="constrained")
tfit.plot.distribution(
    result.where(tuned), "center", bins=12, ax=figure.add_subplot(121, polar=True)
)
tfit.plot.distribution(result.where(tuned), "fwhm", bins=12, ax=figure.add_subplot(122))

# %%
# Do the two lobes earn their keep? `~tuningfit.compare` scores models on trials that it held out.

rivals = {"one lobe": tfit.models.VonMises("direction"), "two lobes": model}
tfit.plot.comparison(tfit.compare(rivals, space, counts, likelihood="poisson"))

# %%
# The tidy table is ready for ``to_csv``, and ``tfit.save(result, "v1.nc")`` keeps the whole result.

tfit.table(intervals).head(8).round(2)
