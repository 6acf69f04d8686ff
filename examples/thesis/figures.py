"""Every kind of figure in the thesis, and two that it lacks."""

import matplotlib.pyplot as plt
import numpy as np

import tuningfit as tfit

from .analysis import FRAME, recorded, response_models
from .study import Study
from .tables import advantage, indrnn_measures

TIMING_AXES = "duration (s)", "period (s)"


def all_figures(study: Study) -> dict[str, plt.Figure]:
    figures = {
        "losses": losses(study),
        "loss_by_timing": loss_by_timing(study),
        "trace": trace(study),
        "units": triptychs(study),
        "angles": angles(study["per event"]),
        "verdicts": verdicts(study),
        "indrnn": indrnn(study),
    }
    for per in ("event", "movie"):
        figures[f"fits_per_{per}"] = fits_against_each_other(study[f"per {per}"])
        figures[f"preferred_per_{per}"] = preferred(study[f"per {per}"], study.preset.longest)
    return figures


def _panels(values, xlabel, ylabel):
    """Return a figure with a panel for each network, and the panels with their values."""
    columns = min(4, len(values.network))
    rows = -(-len(values.network) // columns)
    size = 2.4 * columns + 1, 2.3 * rows + 0.4
    figure, axes = plt.subplots(
        rows, columns, figsize=size, sharex=True, sharey=True, squeeze=False, layout="constrained"
    )
    figure.supxlabel(xlabel, fontsize="medium")
    figure.supylabel(ylabel, fontsize="medium")
    panels = []
    for panel, name in zip(axes.flat, values.network.values, strict=False):
        panel.set_title(name, fontsize="medium")
        panels.append((panel, values.sel(network=name)))
    return figure, panels


def _legend(figure):
    handles, labels = max(
        (a.get_legend_handles_labels() for a in figure.axes), key=lambda found: len(found[0])
    )
    figure.legend(handles, labels, loc="outside right center", frameon=False, fontsize="small")
    return figure


def _by_layer(panel, x, y):
    for layer in x.layer.values:
        if x.sel(layer=layer).notnull().any():
            panel.scatter(x.sel(layer=layer), y.sel(layer=layer), 8, label=f"layer {layer}")


def _timing_map(panel, space, values, **options):
    levels = np.unique(space["period"])
    image = np.full((len(levels), len(levels)), np.nan)
    rows, columns = (np.searchsorted(levels, space[name]) for name in ("period", "duration"))
    image[rows, columns] = values
    return panel.pcolormesh(levels, levels, image, **options)


def losses(study):
    figure, panels = _panels(study["history"].loss, "epoch", "training loss, for each seed")
    for panel, loss in panels:
        panel.loglog(loss.epoch, loss.T, linewidth=0.7)
    return figure


def loss_by_timing(study):
    loss = study["errors"].loss.mean("seed").reindex(stimulus=range(len(study.preset.space)))
    figure, panels = _panels(loss, *TIMING_AXES)
    for panel, values in panels:
        mesh = _timing_map(panel, study.preset.space, values, norm="log", vmin=1e-3, vmax=2)
    figure.colorbar(mesh, ax=figure.axes, label="held-out loss per event (copying: 2)")
    return figure


def trace(study):
    net = next(subject.net for subject in study.subjects if subject.name == "elman 2")
    period = round(0.8 * study.preset.longest / FRAME) * FRAME
    frames = study.subjects[0].seen.sizes["frame"]
    movies = tfit.networks.timing_movies(tfit.spaces.Timing([0.1], [period]), frames)
    movie = movies.isel(movie=[len(movies) // 2])
    guess, time = tfit.networks.predict_frames(net, movie)[0], movie.time
    figure, panel = plt.subplots(figsize=(8, 2.4), layout="constrained")
    panel.fill_between(time + FRAME, -0.2, 1.2, where=movie.window[0], color="0.93", label="window")
    panel.step(time, movie[0], "k", where="mid", linewidth=1, label="movie")
    panel.plot(time[1:], guess[:-1], "o", markersize=4, label="predicted")
    panel.set(xlabel="time (s)", ylabel="pixel", title=f"elman 2: 0.1 s every {period:g} s")
    return _legend(figure)


def fits_against_each_other(fits):
    figure, panels = _panels(fits.r2.squeeze("seed"), "monotonic R2", "tuned R2")
    for panel, r2 in panels:
        panel.axline((0, 0), slope=1, color="0.7", linewidth=0.8)
        _by_layer(panel, r2.sel(model="monotonic"), r2.sel(model="tuned"))
        panel.set(xlim=(-0.05, 1.05), ylim=(-0.05, 1.05))
    return _legend(figure)


def preferred(fits, longest):
    figure, panels = _panels(fits.where(advantage(fits) > 0).squeeze("seed"), *TIMING_AXES)
    for panel, tuned in panels:
        panel.axline((0, 0), slope=1, color="0.7", linewidth=0.8)
        _by_layer(panel, tuned.center_duration, tuned.center_period)
        panel.set(xlim=(0, longest), ylim=(0, longest))
    return _legend(figure)


def angles(fits):
    angle = fits.angle.where(advantage(fits) > 0)
    figure, panels = _panels(angle, "major axis (0: along period, 90: along duration)", "units")
    for panel, values in panels:
        panel.hist(values.values[values.notnull()], np.arange(0, 181, 15))
        panel.set_xticks([0, 45, 90, 135, 180])
    return figure


def triptychs(study):
    """Show the first network's most monotonic and most tuned units, and the least well fitted."""
    space, subject = study.preset.space, study.subjects[0]
    which = {"network": subject.name, "seed": subject.seed, "layer": 1}
    fits = study["per event"].sel(which)
    responses = recorded([subject], space).sel(which).mean("repeat")
    choices = fits.r2.sel(model="monotonic"), advantage(fits), -fits.r2.max("model")
    figure, axes = plt.subplots(
        3, 3, figsize=(7.5, 6.6), sharex=True, sharey=True, layout="constrained"
    )
    for row, choice in zip(axes, choices, strict=True):
        unit = int(choice.idxmax("unit"))
        fit, response = fits.sel(unit=unit), responses.sel(unit=unit)
        limits = {"vmin": response.min(), "vmax": response.max()}
        figure.colorbar(_timing_map(row[1], space, response, **limits), ax=row)
        row[1].set_title(f"{subject.name}, unit {unit}", fontsize="medium")
        for panel, (name, model) in zip(row[::2], response_models(space).items(), strict=True):
            parameters = fit.drop_dims("model").rename({f"{name}_baseline": "baseline"})
            _timing_map(panel, space, tfit.predict(model, space, parameters), **limits)
            panel.set_title(f"{name}, R2 {fit.r2.sel(model=name):.2f}", fontsize="medium")
    figure.supxlabel(TIMING_AXES[0], fontsize="medium")
    figure.supylabel(TIMING_AXES[1], fontsize="medium")
    return figure


def _over_layers(panel, values, colour, label=None):
    """Draw the mean over seeds and its standard error: solid if trained, and dotted if not."""
    for state, style in (("trained", "o-"), ("untrained", "x:")):
        some = values.sel(state=state).dropna("layer", how="all")
        error = some.std("seed") / np.sqrt((some.count("seed") - 1).clip(min=1))
        text = label and f"{label}, {state}"
        panel.errorbar(
            some.layer, some.mean("seed"), error, fmt=style, color=colour, label=text, ms=4
        )
    panel.set_xticks(values.layer)


def verdicts(study):
    figure, panels = _panels(study["verdicts"].tuned, "layer", "share that classify calls tuned")
    for panel, shares in panels:
        for per, colour in (("event", "C0"), ("second", "C1")):
            _over_layers(panel, shares.sel(per=per), colour, f"per {per}")
    return _legend(figure)


def indrnn(study):
    measures = indrnn_measures(study)
    figure, axes = plt.subplots(1, len(measures), figsize=(12, 3), layout="constrained")
    for panel, (title, values) in zip(axes, measures.items(), strict=True):
        for place, name in enumerate(values.network.values):
            _over_layers(panel, values.sel(network=name), f"C{place}", name)
        panel.set(xlabel="layer", ylabel=title)
    return _legend(figure)
