"""Fit one batch of observations, and express the outcome in natural units."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tuningfit._engine.box import Box, Located
from tuningfit._engine.linalg import diagonal, solve, take
from tuningfit._engine.objective import Objective
from tuningfit._engine.problem import Problem
from tuningfit._engine.refine import Refined
from tuningfit._engine.search import Strategy, search
from tuningfit._engine.targets import Observations, Status
from tuningfit._engine.terms import improve_by_terms

_CONTACT = 1e-6  # this near to a bound, as a share of the range or of the responses' SD
_SINGULAR = 1e-13  # a variable that the others mimic this closely has no standard error
# A 95% interval of four standard errors that spans half of the allowed range says little.
_VAGUE = 1 / 8
_BOUNDS_PRECISION = 12  # of a position that is anywhere from 0 to 1


class Estimates(NamedTuple):
    """Each is (parameter, unit), nonlinear parameters first, or (unit,)."""

    values: Tensor
    stderr: Tensor
    at_bound: Tensor
    unidentified: Tensor
    r2: Tensor
    dispersion: Tensor
    status: Tensor
    position: Tensor  # (free, unit), as a seed for another search


def estimate(
    problem: Problem,
    observations: Observations,
    box: Box,
    linear_lower: Tensor,
    linear_upper: Tensor,
    strategy: Strategy,
    seeds: Tensor | None = None,
) -> Estimates:
    """Fit every unit. Linear bounds are (linear, unit), or (linear, 1) when shared."""
    size = len(observations.values)
    lower = torch.cat([bound.expand(-1, size) for bound in (box.lower, linear_lower)])
    upper = torch.cat([bound.expand(-1, size) for bound in (box.upper, linear_upper)])
    free = lower < upper
    targets, status, usual = problem.kind.summarise(
        observations, problem.curve.stimuli, free.sum(0)
    )
    status[(status == Status.OK) & (lower.isnan() | upper.isnan()).any(0)] = Status.NO_BOUNDS
    blank = partial(lower.new_full, fill_value=torch.nan)
    estimates = Estimates(
        values=blank(lower.shape),
        stderr=blank(lower.shape),
        at_bound=torch.zeros_like(free),
        unidentified=torch.zeros_like(free),
        r2=blank((size,)),
        dispersion=blank((size,)),
        status=status,
        position=blank((len(box.free), size)),
    )

    # Units with gaps go apart, so that they neither slow the others nor change their path.
    grid = problem.grid(box)
    for shared in (True, False):
        units = ((status == Status.OK) & (usual == shared)).nonzero()[:, 0]
        if not len(units):
            continue
        low, high, movable = take(units, lower, upper, free)
        linear = slice(len(box.lower), None)
        objective = problem.objective(
            box.select(units), targets.select(units, shared), low[linear], high[linear]
        )
        objective = replace(objective, slack=strategy.slack)
        best = search(objective, grid, strategy, None if seeds is None else seeds[..., units])
        if problem.terms and seeds is None:
            improve_by_terms(objective, grid, problem.terms, best, strategy)
        found = _describe(objective, best, movable, problem.heights, strategy.quick)
        low[: len(box.lower)].masked_fill_(objective.box.periodic, -torch.inf)
        high[: len(box.lower)].masked_fill_(objective.box.periodic, torch.inf)
        found.values.clamp_(low, high)
        for whole, part in zip(estimates, found, strict=True):
            whole[..., units] = part
    return estimates


def _describe(
    objective: Objective, best: Refined, free: Tensor, heights: Tensor, quick: bool
) -> Estimates:
    box, targets, count = objective.box, objective.targets, objective.nonlinear
    rows = [*box.free, *range(len(box.lower), len(free))]
    located = box.locate(best.point[:count])
    values = torch.cat([located.parameters, targets.natural(best.point[count:])])
    misfit = objective.misfit(best.point, best.cost, free.sum(0))

    stderr = torch.zeros_like(values)
    at_bound, unidentified = torch.zeros_like(free), torch.zeros_like(free)
    if not quick:
        covariance, singular = _invert(best.gram[:-1, :-1], free[rows])
        covariance *= misfit.variance
        errors = _natural_errors(covariance, located, targets.scale, box.ordered)
        stderr[rows] = errors.masked_fill(singular, torch.inf)
        lower, upper = objective.limits(torch.arange(free.shape[1], device=free.device))
        at_bound[rows] = (best.point - lower <= _CONTACT) | (upper - best.point <= _CONTACT)
        unidentified[rows] = singular | _vague(
            objective, best, misfit.variance, free[rows], heights
        )

    failed = best.cost.isinf()
    status = torch.where(best.converged, Status.OK, Status.NOT_CONVERGED)
    return Estimates(
        values.masked_fill(failed, torch.nan),
        stderr.masked_fill(failed, torch.nan),
        at_bound & free & ~failed,
        unidentified & free & ~failed,
        (1 - misfit.unexplained / targets.total).masked_fill(failed, torch.nan),
        misfit.dispersion.masked_fill(failed, torch.nan),
        status.masked_fill(failed, Status.MODEL_NOT_FINITE),
        best.point[:count],
    )


def _vague(
    objective: Objective, best: Refined, variance: Tensor, free: Tensor, heights: Tensor
) -> Tensor:
    """Flag variables whose 95% interval is wide, for their bounds or for the responses."""
    # A parameter that the data leave open still cannot drag others further than its bounds allow.
    count, curvature = objective.nonlinear, best.gram[:-1, :-1].clone()
    diagonal(curvature)[:count] += _BOUNDS_PRECISION * variance
    errors = (diagonal(_invert(curvature, free)[0]) * variance).sqrt()
    sizes = (diagonal(best.gram)[count:-1] / best.gram[-2, -2]).sqrt()
    sizes[:-1].clamp_(min=heights[:, None])
    lowest, highest = objective.targets.values.aminmax(dim=1)
    return torch.cat(
        [
            errors[:count] ** -2 < _VAGUE**-2 + _BOUNDS_PRECISION,
            2 * errors[count:] * sizes > highest - lowest,
        ]
    )


def _invert(curvature: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
    """Return the inverse among the free variables, and which of them it cannot tell apart."""
    size = diagonal(curvature).sqrt()
    effective = free & (size > 0)
    scale = torch.where(effective, 1 / size, 0.0)
    identity = torch.eye(len(size), dtype=size.dtype, device=size.device)[..., None]
    correlation = curvature * scale * scale[:, None] + _SINGULAR / 100 * identity
    inverse = solve(correlation, identity.expand_as(correlation), effective)
    inflation = diagonal(inverse)
    singular = free & ~((inflation > 0) & (inflation < 1 / _SINGULAR))
    return inverse * scale * scale[:, None], singular


def _natural_errors(
    covariance: Tensor, located: Located, scale: Tensor, ordered: tuple[int, int] | None
) -> Tensor:
    stretch = torch.cat([located.stretch, scale.expand(len(covariance) - len(located.stretch), -1)])
    errors = diagonal(covariance).sqrt() * stretch
    if ordered and located.drag is not None:
        larger, smaller = ordered
        shared = covariance[larger, smaller] * stretch[larger] * stretch[smaller]
        dragged = (located.drag * errors[larger]) ** 2 + 2 * located.drag * shared
        errors[smaller] = (errors[smaller] ** 2 + dragged).clamp(min=0).sqrt()
    return errors
