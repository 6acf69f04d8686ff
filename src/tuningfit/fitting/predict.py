"""From parameters to responses."""

import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr

from tuningfit.fitting.measurements import Likelihood, require_likelihood
from tuningfit.fitting.options import require_count
from tuningfit.fitting.responses import REPEAT, STIMULUS, as_numpy, broadcast, unit_dims
from tuningfit.fitting.stimuli import feature_values, make_curve, require_pair
from tuningfit.models import Model, Setting
from tuningfit.spaces import Space

Rng = int | np.random.Generator | None


def predict(model: Model, space: Space, params: Mapping[Any, Any]) -> xr.DataArray:
    """Return the model's responses to the stimuli of any space that has its features.

    Parameters
    ----------
    model : Model
        How a unit responds.
    space : Space
        The stimuli, which need not be those that were fitted.
    params : Dataset or mapping
        A result of `fit`, or a number or array for each parameter. Those that the model fixes may
        be left out, and so may ``baseline``, which is then 0.

    Returns
    -------
    xarray.DataArray
        With dims ``(*units, stimulus)``, and the features as coordinates. Units with NaN parameters
        are NaN. A Poisson fit predicts rates, which are never negative.
    """
    require_pair(model, space)
    fitted = json.loads(getattr(params, "attrs", {}).get("provenance", "{}"))
    if "model" in fitted:
        model = _as_fitted(model, space, fitted)
    table = parameter_table(model, params)
    values = torch.tensor(table.values.reshape(len(table), -1))
    curve = make_curve(model, space, feature_values(model.features, space), values.new_zeros(0))
    with torch.no_grad():
        output = curve.response(values[: len(model.nonlinear)], values[len(model.nonlinear) :])
    if fitted.get("likelihood") == "poisson":
        output.clamp_(min=0)
    template = table.isel(parameter=0, drop=True)
    predicted = xr.DataArray(
        output.numpy().reshape(*template.shape, len(space)),
        dims=(*template.dims, STIMULUS),
        coords=template.coords,
    )
    names = [
        n for n in space.names if space[n].ndim == 1 and n not in (*template.dims, *template.coords)
    ]
    return predicted.assign_coords({name: (STIMULUS, space[name]) for name in names})


def simulate(
    model: Model,
    space: Space,
    params: Mapping[Any, Any],
    *,
    noise: Any = 0.0,
    likelihood: Likelihood = "gaussian",
    exposure: Any = None,
    repeats: int | None = None,
    rng: Rng = None,
) -> xr.DataArray:
    """Return `predict`'s responses with Gaussian noise, or as Poisson counts.

    Parameters
    ----------
    model, space, params
        As in `predict`.
    noise : float or DataArray
        The noise's standard deviation, in the responses' unit. A DataArray may vary by unit or
        stimulus.
    likelihood : {"gaussian", "poisson"}
        With ``"poisson"``, draw counts with the predicted rates. These take no ``noise``.
    exposure : float or DataArray, optional
        For how long each count is collected. By default 1.
    repeats : int, optional
        The length of a ``repeat`` dim to add, with independent noise.
    rng : int or numpy.random.Generator, optional
        The source of randomness.

    Returns
    -------
    xarray.DataArray
        With dims ``(*units, stimulus)``, or ``(*units, repeat, stimulus)``.
    """
    require_likelihood(likelihood, exposure)
    clean = predict(model, space, params)
    if repeats is not None:
        require_count("repeats", repeats)
        clean = clean.expand_dims({REPEAT: repeats}, axis=-2)
    if not np.all(np.asarray(noise) >= 0):
        raise ValueError("noise is a standard deviation, and cannot be negative or NaN.")
    if likelihood == "poisson":
        if np.any(noise):
            raise ValueError("Poisson counts have their own noise, so leave noise= out.")
        means = clean.values * broadcast("exposure", 1 if exposure is None else exposure, clean)
        if (means < 0).any():
            raise ValueError("Rates and exposures cannot be negative. Raise the baseline.")
        counts = np.random.default_rng(rng).poisson(np.nan_to_num(means))
        return clean.copy(data=np.where(np.isnan(means), np.nan, counts))
    values = np.random.default_rng(rng).standard_normal(clean.shape)
    values *= broadcast("noise", noise, clean)
    values += clean.values
    return clean.copy(data=values)


def parameter_table(model: Model, params: Mapping[Any, Any]) -> xr.DataArray:
    """Return float64 parameters with dims (parameter, *units)."""
    if not hasattr(params, "keys"):
        raise TypeError(f"params must be a result or a mapping, not {type(params).__name__}.")
    given = {"baseline": 0.0, **model.fixed, **{name: params[name] for name in params}}
    missing = [name for name in model.parameters if name not in given]
    if missing:
        raise ValueError(f"{model.name} needs values for {missing}, which params lacks.")
    unknown = [name for name in params if name not in (*model.parameters, *model.derived)]
    if unknown and "r2" not in params and not isinstance(params, xr.Dataset):
        raise ValueError(f"{model.name} has no {unknown}. It has {list(model.parameters)}.")

    arrays = {n: given[n] for n in model.parameters if isinstance(given[n], xr.DataArray)}
    plain = {n: as_numpy(given[n]) for n in model.parameters if n not in arrays}
    try:
        like = xr.broadcast(*xr.align(*arrays.values(), join="exact"))[0] if arrays else None
        if like is None or not like.ndim:
            shape = np.broadcast_shapes(*(value.shape for value in plain.values()))
            coords = None if like is None else like.coords
            like = xr.DataArray(np.empty(shape), dims=unit_dims(len(shape)), coords=coords)
    except ValueError as error:
        raise ValueError(f"The parameters do not describe the same units: {error}") from None
    rows = [broadcast(name, {**arrays, **plain}[name], like) for name in model.parameters]
    return xr.DataArray(np.array(rows, float), dims=("parameter", *like.dims), coords=like.coords)


def _as_fitted(model: Model, space: Space, fitted: Mapping[str, Any]) -> Model:
    """Check a model against a result's provenance, and give it the settings that were used."""
    if fitted["model"] != model.name:
        message = f"These parameters were fitted with {fitted['model']}, not {model.name}."
        warnings.warn(message, stacklevel=3)
        return model
    if list(fitted["bounds"]) != list(model.parameters):
        raise ValueError(
            f"This result has the parameters {list(fitted['bounds'])}, but the model has "
            f"{list(model.parameters)}. Make the model as it was made for the fit."
        )
    if fitted["features"] != list(model.features):
        message = f"These parameters were fitted to {fitted['features']}, not {model.features}."
        warnings.warn(message, stacklevel=3)
    cycles = [space.cycle(name) for name in model.features]
    if fitted["cycles"] != cycles:
        raise ValueError(
            f"These parameters were fitted with cycles of {fitted['cycles']}, but this space has "
            f"{cycles}. Give the features in the unit that was fitted."
        )
    settings = fitted["settings"]
    return replace(model, settings={n: Setting(_always(settings[n])) for n in model.settings})


def _always(value: float) -> Callable[[Space], float]:
    return lambda _: value
