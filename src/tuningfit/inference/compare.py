"""Compare models on held-out data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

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
# Multiples of the tolerance: 0.002 of chi-square in a fold, and 0.02 for AIC and BIC.
_FOLD_SLACK, _WHOLE_SLACK = 10, 100
_SCORED_ELEMENTS = 2**17  # observations to score at once, so that they stay in cache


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
    stored = len(folds) * sum(3 * len(model.parameters) + 8 for model in models.values())
    copies = 1 + stored / measurements.observations
    fitters = [
        Fitter(model, measurements, settings, copies=copies, models=count + 1)
        for model in models.values()
    ]
    device = fitters[0].device
    stimulus = torch.tensor(design.stimulus, device=device) if design.lists_repeats else None
    block = max(1, min(_SCORED_ELEMENTS, fitters[0].problem.elements) // measurements.observations)

    scores: dict[str, Any] = {n: np.empty((count, units.size)) for n in ("r2", "aic", "bic")}
    scores |= {name: np.empty(units.size) for name in ("floor", "ceiling")}
    scores |= {"best": np.empty(units.size, int), "status": np.empty((count, units.size), int)}
    units.require_free([*scores, "model"])
    with progress_bar(units.size, settings.progress) as bar:
        for batch in units.batches(min(fitter.batch_size for fitter in fitters)):
            observations = Observations(*measurements.take(batch, device), stimulus)
            fits = [_fit_folds(fitter, observations, folds, batch) for fitter in fitters]
            for part in (slice(first, first + block) for first in range(0, len(batch), block)):
                some = [_Fits(*(tensor[..., part] for tensor in whole)) for whole in fits]
                found = _score(fitters, some, observations.select(part), folds, rescale, alpha)
                for name, score in found.items():
                    scores[name][..., batch[part]] = score.cpu().numpy()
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


class _Fits(NamedTuple):
    """One model's fits to a batch. Units are on the last axis."""

    values: Tensor  # (fold, parameter, unit)
    constant: Tensor  # (fold, unit): whether all training observations were equal
    r2: Tensor  # of the fit to all observations
    parameters: Tensor  # how many are free
    status: Tensor


def _fit_folds(
    fitter: Fitter, observations: Observations, folds: Sequence[Fold], batch: np.ndarray
) -> _Fits:
    observations = replace(observations, stimulus=fitter.stimulus)
    found = [
        fitter.fit(fold.training(observations), batch, quick=True, slack=_FOLD_SLACK)
        for fold in folds
    ]
    seeds = torch.stack([estimates.position for estimates in found[:_MOST_SEEDS]])
    whole = fitter.fit(
        observations, batch, quick=True, slack=_WHOLE_SLACK, seeds=seeds.nan_to_num(0.5)
    )
    codes = torch.stack([estimates.status for estimates in found])
    constant = codes == Status.CONSTANT  # no failure: the model then predicts that constant
    worst = torch.maximum(codes.masked_fill(constant, Status.OK).amax(0), whole.status)
    return _Fits(
        torch.stack([estimates.values for estimates in found]),
        constant,
        whole.r2,
        fitter.free_parameters(batch),
        torch.where(whole.status > Status.NOT_CONVERGED, whole.status, worst),
    )


def _score(
    fitters: Sequence[Fitter],
    fits: Sequence[_Fits],
    observations: Observations,
    folds: Sequence[Fold],
    rescale: bool,
    alpha: float,
) -> dict[str, Tensor]:
    values, *rest = zip(*fits, strict=True)
    constant, whole_r2, parameters, status = (torch.stack(parts) for parts in rest)
    scorer = Scorer(observations, len(fitters), fitters[0].poisson)
    for index, fold in enumerate(folds):
        predictions = [f.predict(v[index]) for f, v in zip(fitters, values, strict=True)]
        scorer.add(fold, predictions, constant[:, index], rescale)

    failed = status > Status.NOT_CONVERGED
    aic, bic = scorer.criteria(whole_r2.masked_fill(failed, torch.nan), parameters)
    senseless = ((status == Status.INFINITE) | (status == Status.CONSTANT)).any(0)
    r2 = scorer.r2().masked_fill_(senseless, torch.nan)
    r2[:-1].masked_fill_(failed, torch.nan)
    best = scorer.best(r2, torch.cat([parameters, torch.ones_like(parameters[:1])]), alpha)
    return {
        "r2": r2[:-1],
        "aic": aic,
        "bic": bic,
        "floor": r2[-1],
        "ceiling": scorer.ceiling().masked_fill(senseless, torch.nan),
        "best": best.masked_fill((status == Status.CONSTANT).any(0), len(fitters)),
        "status": status,
    }
