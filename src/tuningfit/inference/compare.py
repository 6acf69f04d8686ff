"""Compare models on held-out data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from tuningfit._engine.targets import Observations, Status
from tuningfit.fitting.fitter import Fitter
from tuningfit.fitting.measurements import Likelihood, Measurements
from tuningfit.fitting.options import Options, progress_bar, require_share
from tuningfit.fitting.results import describe_fit, report_status, stamped
from tuningfit.fitting.stimuli import require_pair
from tuningfit.inference.folds import Design, Fold
from tuningfit.inference.scores import Scorer
from tuningfit.models import Model
from tuningfit.spaces import Space

VERDICTS = ("constant", "undecided")
_MOST_SEEDS = 3  # how many folds' fits are tried as starts for the fit to all data
_COPIES = 8  # of a batch's observations while scoring, besides one for each model


def compare(
    models: Mapping[str, Model],
    space: Space,
    responses: Any,
    *,
    cv: Any = None,
    groups: Any = None,
    rescale: bool = False,
    alpha: float = 0.05,
    likelihood: Likelihood = "gaussian",
    exposure: Any = None,
    weights: Any = None,
    **options: Any,
) -> xr.Dataset:
    """Fit models on the same folds, and score them on the observations that were held out.

    Parameters
    ----------
    models : mapping of str to Model
        The models, by name.
    space, responses, likelihood, exposure, weights
        As in `fit`.
    cv : splitter, optional
        One from `tuningfit.cv`, one of scikit-learn's, or pairs of (train, test) indices along
        ``stimulus``. By default `~cv.Halves` if stimuli repeat, and otherwise `~cv.KFold`.
    groups : str or array_like, optional
        For scikit-learn's group splitters: a label per stimulus, or the name of a coordinate.
    rescale : bool
        Refit each prediction's gain and offset on the test fold, which scores its shape alone.
    alpha : float
        The significance level of a lead, for ``best``.
    **options
        `fit`'s ``refine``, ``starts``, ``max_iterations``, ``device``, ``max_memory`` and
        ``progress``.

    Returns
    -------
    xarray.Dataset
        Over ``(model, *units)``: the held-out ``r2`` (deviance explained, for counts), ``aic``,
        ``bic`` and ``status``. Over the units: ``floor``, the held-out score of a constant;
        ``ceiling``, what the true response would score; and ``best``, which is a model's name,
        ``"constant"`` or ``"undecided"``.
    """
    require_models(models, space)
    require_share("alpha", alpha)
    settings = Options(**options)
    measurements = Measurements(space, responses, likelihood, weights, exposure)
    features = list(dict.fromkeys(name for model in models.values() for name in model.features))
    design = Design(measurements, features or space.names)
    cv = design.default_splitter() if cv is None else cv
    folds = design.folds(cv, groups)
    if rescale and min(len({*design.stimulus[fold.test.any(0)]}) for fold in folds) < 3:
        raise ValueError("rescale=True needs at least 3 distinct stimuli in every test fold.")
    units, count = measurements.units, len(models)
    fitters = [
        Fitter(model, measurements, settings, copies=_COPIES + count, models=count)
        for model in models.values()
    ]

    scores: dict[str, Any] = {n: np.empty((count, units.size)) for n in ("r2", "aic", "bic")}
    scores |= {name: np.empty(units.size) for name in ("floor", "ceiling")}
    scores |= {"best": np.empty(units.size, int), "status": np.empty((count, units.size), int)}
    units.require_free([*scores, "model"])
    with progress_bar(units.size, settings.progress) as bar:
        for batch in units.batches(min(fitter.batch_size for fitter in fitters)):
            for name, found in _score(fitters, design, folds, batch, rescale, alpha).items():
                scores[name][..., batch] = found.cpu().numpy()
            bar.update(len(batch))
    scores["best"] = np.array([*models, *VERDICTS], dtype=object)[scores["best"]]
    scores["status"] = report_status(scores["status"])
    provenance = {
        "models": {name: describe_fit(f) for name, f in zip(models, fitters, strict=True)},
        "cv": repr(cv) if hasattr(cv, "deal") or hasattr(cv, "split") else "given folds",
        "rescale": bool(rescale),
        "alpha": float(alpha),
    }
    return stamped(units.dataset(scores, model=list(models)), provenance)


def require_models(models: object, space: Space) -> None:
    if not (isinstance(models, Mapping) and models and all(isinstance(n, str) for n in models)):
        raise TypeError('Give the models by name, as in {"tuned": tuned, "monotonic": monotonic}.')
    for name, model in models.items():
        require_pair(model, space)
        if name in VERDICTS and (name == "undecided" or model.weights):
            raise ValueError(f"{name!r} is one of the verdicts. Give that model another name.")


def _score(
    fitters: Sequence[Fitter],
    design: Design,
    folds: Sequence[Fold],
    batch: np.ndarray,
    rescale: bool,
    alpha: float,
) -> dict[str, Tensor]:
    device = fitters[0].device
    values, weights = design.measurements.take(batch, device)
    observed = [Observations(values, weights, fitter.stimulus) for fitter in fitters]
    scorer = Scorer(observed[0], len(fitters), fitters[0].poisson)
    status = torch.zeros(len(fitters), len(batch), dtype=torch.long, device=device)
    seeds: list[list[Tensor]] = []
    for fold in folds:
        found = [
            fitter.fit(fold.training(observations), batch, quick=True)
            for fitter, observations in zip(fitters, observed, strict=True)
        ]
        codes = torch.stack([estimates.status for estimates in found])
        constant = codes == Status.CONSTANT  # then every model predicts that constant
        status = torch.maximum(status, codes.masked_fill(constant, Status.OK))
        predictions = [f.predict(e.values) for f, e in zip(fitters, found, strict=True)]
        scorer.add(fold, predictions, constant, rescale)
        seeds = [*seeds, [estimates.position for estimates in found]][:_MOST_SEEDS]

    wholes = [
        fitter.fit(observations, batch, quick=True, seeds=torch.stack(starts).nan_to_num(0.5))
        for fitter, observations, *starts in zip(fitters, observed, *seeds, strict=True)
    ]
    own = torch.stack([whole.status for whole in wholes])
    status = torch.where(own > Status.NOT_CONVERGED, own, torch.maximum(status, own))
    failed = status > Status.NOT_CONVERGED
    parameters = torch.stack([fitter.free_parameters(batch) for fitter in fitters])
    aic, bic = scorer.criteria(torch.stack([whole.r2 for whole in wholes]), parameters)
    r2 = scorer.r2().masked_fill_((own == Status.INFINITE).any(0), torch.nan)
    r2[:-1].masked_fill_(failed, torch.nan)
    best = scorer.best(r2, torch.cat([parameters, torch.ones_like(parameters[:1])]), alpha)
    stimulus = torch.tensor(design.stimulus, device=device)
    return {
        "r2": r2[:-1],
        "aic": aic.masked_fill(failed, torch.nan),
        "bic": bic.masked_fill(failed, torch.nan),
        "floor": r2[-1],
        "ceiling": scorer.ceiling(stimulus, len(design.observations)) + 0 * r2[-1],
        "best": best.masked_fill((own == Status.CONSTANT).all(0), len(fitters)),
        "status": status,
    }
