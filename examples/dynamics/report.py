"""The study's tables and figures."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr

from tuningfit import plot, rsa, stats

REFERENCE = "BLT distances"


def _frame(values: xr.Dataset) -> pd.DataFrame:
    return values.reset_coords(drop=True).to_dataframe().reset_index()


def _lead(scores: xr.DataArray, dim: str) -> xr.DataArray:
    return scores.sel({dim: REFERENCE}, drop=True) - scores.drop_sel({dim: REFERENCE})


def simulation_tables(found: xr.Dataset) -> dict[str, pd.DataFrame]:
    scores = found[["frames", "trajectory", "ceiling"]]
    lead = _lead(scores.drop_vars("ceiling").to_dataarray("score"), "student")
    return {
        "simulation": _frame(scores.mean(["session", "subject"]).transpose("teacher", ...)),
        "simulation_by_seed": _frame(scores.mean(["region", "subject"])),
        "simulation_tests": stats.wilcoxon(
            lead, by=["teacher", "score", "student", "region"], unit="subject"
        ),
    }


def meg_tables(found: xr.Dataset) -> dict[str, pd.DataFrame]:
    means, lead = found.mean(["fold", "subject"]), _lead(found.score, "model")
    table = means.score.to_dataset("model").assign(means[["lower", "upper"]])
    table["categories / distances"] = table["BLT categories"] / table[REFERENCE]
    return {
        "meg": _frame(table),
        "meg_tests": stats.wilcoxon(lead, by=["time", "model"], unit="subject"),
        "meg_tests_by_fold": stats.paired(lead, None, by=["time", "model"], unit="fold"),
        "meg_accuracy": _frame(means[["accuracy"]]),
    }


def _strip(rows: dict[str, xr.DataArray], title: str) -> plt.Figure:
    """Draw RDM movies as rows of frames, each frame on a scale of its own."""
    columns = len(next(iter(rows.values())))
    size = 1.2 * columns + 0.6, 1.25 * len(rows) + 0.6
    figure, axes = plt.subplots(
        len(rows), columns, figsize=size, layout="constrained", squeeze=False
    )
    for panels, (name, movie) in zip(axes, rows.items(), strict=True):
        movie = movie.assign_coords(time=movie.time.round().assign_attrs(units="ms"))
        plot.rdms(movie, shared=False, axes=panels)[0].set_ylabel(name, fontsize="small")
    for panel in axes[1:].flat:
        panel.set_title("")
    figure.suptitle(title)
    return figure


def simulation_figures(found: xr.Dataset) -> dict[str, plt.Figure]:
    found = found.isel(session=0)
    shown = found.sel(teacher="BLT", region="middle").isel(time=slice(1, None, 2))
    rows = {"measured": shown.measured} | {
        s: shown.movie.sel(student=s) for s in found.student.values
    }
    figure, axes = plt.subplots(2, 3, figsize=(10, 5), sharex=True, layout="constrained")
    for (row, column), panel in np.ndenumerate(axes):
        own = found.isel(teacher=row, region=column)
        panel.plot(own.time, rsa.mean_distance(own.measured), "k", linewidth=3, label="measured")
        panel.plot(own.time, rsa.mean_distance(own.movie).T, label=own.student.values)
        panel.set_title(
            f"{own.teacher.item()} teacher, {own.region.item()} region", fontsize="medium"
        )
    figure.supxlabel("time (ms)", fontsize="medium")
    figure.supylabel("mean distance", fontsize="medium")
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside right center", frameon=False
    )
    return {"movies": _strip(rows, "BLT teacher, middle region"), "trajectories": figure}


def it_figures(halves: xr.DataArray) -> dict[str, plt.Figure]:
    figure, panel = plt.subplots(figsize=(6, 2.6), layout="constrained")
    panel.axhline(0, color="0.7", linewidth=0.8)
    panel.plot(halves.time, rsa.compare(halves[0], halves[1]), "o-")
    panel.set(xlabel="time from onset (ms)", ylabel="odd against even trials (r)")
    shown = halves.sel(time=slice(0, 350))
    rows = {"even trials": shown[0], "odd trials": shown[1]}
    return {
        "it_reliability": figure,
        "it_movie": _strip(rows, "Macaque IT: 7 objects at 3 positions"),
    }
