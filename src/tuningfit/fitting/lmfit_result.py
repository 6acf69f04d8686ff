"""One unit as an ordinary lmfit fit, in the model's own parameters."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tuningfit.fitting.bounds import Bounds
from tuningfit.fitting.fit import fit
from tuningfit.fitting.responses import Units, labelled, observation_weights
from tuningfit.fitting.stimuli import feature_values, make_curve, require_pair
from tuningfit.models import Model
from tuningfit.spaces import Space

if TYPE_CHECKING:
    import lmfit


def as_lmfit(
    model: Model,
    space: Space,
    responses: Any,
    *,
    weights: Any = None,
    constraints: Mapping[str, str] | None = None,
) -> "lmfit.model.ModelResult":
    """Fit one unit with lmfit, starting from the optimum that `fit` finds.

    Parameters
    ----------
    model, space, responses, weights
        As in `fit`, for a single unit.
    constraints : mapping of str to str, optional
        lmfit expressions that tie parameters to others, such as
        ``{"sigma_minor": "sigma_major / 2"}``. A new name adds a derived value.

    Returns
    -------
    lmfit.model.ModelResult
        With ``fit_report()``, ``conf_interval()`` and the rest. The independent variables are the
        model's features.
    """
    import lmfit

    require_pair(model, space)
    data = labelled(responses, space)
    units = Units(data)
    if units.size != 1:
        raise ValueError(
            f"as_lmfit takes one unit, not {units.size}. Select one, or use "
            "fit(..., refine='lmfit') for all."
        )
    start = fit(model, space, responses, weights=weights, progress=False)
    if np.isnan(start.r2.item()):
        raise ValueError(f"This unit cannot be fitted: its status is {start.status.item()!r}.")

    bounds, parameters = Bounds(model, space, units), lmfit.Parameters()
    for name, pair in bounds.pairs.items():
        lower, upper = (bound.item() for bound in pair)
        parameters.add(name, start[name].item(), vary=lower < upper)
        if lower < upper and not bounds.wraps(name):
            parameters[name].set(min=lower, max=upper)
    for name, expression in (constraints or {}).items():
        if name not in parameters:
            parameters.add(name, 0.0)
        parameters[name].set(expr=expression)

    values = units.take(data.values, slice(0, 1))[0]
    weights = observation_weights(weights, responses, data)
    precision = np.ones_like(values) if weights is None else units.take(weights, slice(0, 1))[0]
    seen = ~np.isnan(values) & (precision > 0)
    shown = [feature[np.nonzero(seen)[1]] for feature in feature_values(model, space)]
    result = lmfit.Model(_function(model, space), independent_vars=list(model.features)).fit(
        values[seen],
        parameters,
        weights=np.sqrt(precision[seen]),
        method="least_squares",
        fit_kws={"x_scale": "jac", "gtol": None},  # so that no unit of measurement matters
        **dict(zip(model.features, shown, strict=True)),
    )
    result.kws.clear()  # conf_interval would hand them to another solver
    return result


def _function(model: Model, space: Space) -> Callable[..., np.ndarray]:
    """Return the model as a NumPy function of named features and parameters."""

    def function(**named: Any) -> np.ndarray:
        features = [np.array(named[name], float, ndmin=1) for name in model.features]
        values = torch.tensor([[float(named[n])] for n in model.parameters], dtype=torch.float64)
        count = len(model.nonlinear)
        curve = make_curve(model, space, features, values[:count, 0])
        response = curve.response(values[:count], values[count:])[0].numpy()
        return response if features else response[:1]

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    arguments = [inspect.Parameter(name, kind) for name in (*model.features, *model.parameters)]
    function.__signature__ = inspect.Signature(arguments)  # type: ignore[attr-defined]
    function.__name__ = model.name
    return function
