"""A model bound to a space, ready to fit batch after batch."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuningfit._engine.budget import plan
from tuningfit._engine.curve import Curve
from tuningfit._engine.estimate import Estimates, estimate
from tuningfit._engine.heights import peak_heights
from tuningfit._engine.objective import Objective
from tuningfit._engine.poisson import PoissonObjective
from tuningfit._engine.problem import Problem, Term
from tuningfit._engine.refine import refine
from tuningfit._engine.search import Strategy
from tuningfit._engine.targets import Observations
from tuningfit.fitting.bounds import Bounds
from tuningfit.fitting.lmfit_refiner import refine_with_lmfit
from tuningfit.fitting.measurements import Measurements
from tuningfit.fitting.options import Options, parse_memory, resolve_device
from tuningfit.fitting.stimuli import pooled_curve
from tuningfit.fitting.symmetry import canonical
from tuningfit.models import Model
from tuningfit.models._parameters import number_in

_REFINERS: dict[str | None, Any] = {"batched": refine, "lmfit": refine_with_lmfit, None: None}
_LMFIT_BATCH = 64  # small enough for the progress bar to move
_COPIES = {"gaussian": 5, "poisson": 10}  # of a batch's observations, while they are summarised


class Fitter:
    """Everything that folds, resamples and batches share, the grid above all.

    The caller keeps ``copies`` more arrays like a batch's observations, and this many ``models``.
    """

    def __init__(
        self,
        model: Model,
        measurements: Measurements,
        options: Options,
        *,
        copies: float = 0,
        models: int = 1,
    ) -> None:
        self.model, self.measurements, self.options = model, measurements, options
        space, units = measurements.space, measurements.units
        self.device = resolve_device(options.device)
        self.poisson = measurements.likelihood == "poisson"
        self.bounds = Bounds(model, space, units, rates=self.poisson)
        envelope = self.bounds.envelope(self.device)
        curve, self.stimulus = pooled_curve(model, space, envelope)
        sizes = plan(
            parse_memory(options.max_memory),
            self.device,
            measurements.observations,
            curve.stimuli,
            len(model.parameters),
            _COPIES[measurements.likelihood] + copies,
            models + len(model.terms),
        )
        self.batch_size = min(
            sizes.units, _LMFIT_BATCH if options.refine == "lmfit" else sizes.units
        )
        # Heights come from the declared bounds, since the user's may hold no whole peak.
        declared = Bounds(replace(model, limits={}), space, units).envelope(self.device)
        given = [w.height and number_in(space, w.height) for w in model.weights.values()]
        kind = PoissonObjective if self.poisson else Objective
        self.problem = Problem(
            curve, envelope, peak_heights(curve, declared, given), sizes.elements, kind
        )
        self.problem.terms = self._terms()
        if not self.problem.usable:
            raise ValueError(
                f"{model.name} is NaN, infinite or zero throughout its bounds in this space. "
                "tuningfit.testing.check_model shows where."
            )
        self._strategy = Strategy(
            _REFINERS[options.refine], options.max_iterations, options.starts, sizes.problems
        )

    def observations(self, batch: np.ndarray) -> Observations:
        return Observations(*self.measurements.take(batch, self.device), self.stimulus)

    @torch.no_grad()
    def fit(
        self,
        observations: Observations,
        batch: np.ndarray,
        *,
        quick: bool = False,
        slack: float = 1.0,
        seeds: Tensor | None = None,
    ) -> Estimates:
        """Fit observations under the bounds of the units in ``batch``."""
        lower, upper = self.bounds.batch(batch, self.device)
        box = self.problem.box if self.bounds.shared_box else self.bounds.box(lower, upper)
        linear = slice(len(box.lower), None)
        strategy = replace(self._strategy, quick=quick, slack=slack)
        found = estimate(
            self.problem, observations, box, lower[linear], upper[linear], strategy, seeds
        )
        canonical(found, self.bounds, lower, upper)
        return found

    @torch.no_grad()
    def predict(self, values: Tensor) -> Tensor:
        """Return (unit, presentation) for parameters (parameter, unit)."""
        count = len(self.model.nonlinear)
        response = self.problem.curve.response(values[:count], values[count:])
        if self.poisson:
            response.clamp_(min=0)
        return response if self.stimulus is None else response.index_select(1, self.stimulus)

    def free_parameters(self, batch: np.ndarray) -> Tensor:
        """Return how many parameters each unit estimates."""
        lower, upper = self.bounds.batch(batch, self.device)
        return (lower < upper).sum(0).expand(len(batch))

    def _terms(self) -> list[Term]:
        whole, terms = self.problem, []
        features = dict(zip(self.model.features, whole.curve.features, strict=True))
        rows = columns = slice(0, 0)
        for model in self.model.terms:
            rows = slice(rows.stop, rows.stop + len(model.nonlinear))
            columns = slice(columns.stop, columns.stop + len(model.weights))
            box = whole.box.part(rows)
            curve = Curve(
                model.bind(self.measurements.space),
                [features[name] for name in model.features],
                whole.curve.stimuli,
                whole.curve.example[rows],
                box.free,
            )
            problem = Problem(curve, box, whole.heights[columns], whole.elements)
            terms.append(Term(problem, rows, columns))
        return terms
