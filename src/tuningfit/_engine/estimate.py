"""Fit one batch of observations, and express the outcome in natural units."""

from typing import NamedTuple

import torch
from torch import Tensor

from tuningfit._engine.box import Box, Located
from tuningfit._engine.linalg import diagonal, solve, take
from tuningfit._engine.objective import Objective
from tuningfit._engine.problem import Problem
from tuningfit._engine.refine import Refined
from tuningfit._engine.search import Strategy, search
from tuningfit._engine.targets import Observations, Status, summarise

_CONTACT = 1e-6  # this near to a bound, as a share of the range or of the responses' SD
_SINGULAR = 1e-13  # a variable that the others mimic this closely has no standard error
# A 95% interval of four standard errors that spans half of the allowed range says little.
_VAGUE = 1 / 8


class Estimates(NamedTuple):
    """Each is (parameter, unit), nonlinear parameters first, or (unit,)."""

    values: Tensor
    stderr: Tensor
    at_bound: Tensor
    unidentified: Tensor
    r2: Tensor
    status: Tensor


def estimate(
    problem: Problem,
    observations: Observations,
    box: Box,
    linear_lower: Tensor,
    linear_upper: Tensor,
    strategy: Strategy,
) -> Estimates:
    """Fit every unit. Linear bounds are (linear, unit), or (linear, 1) when shared."""
    size = len(observations.values)
    lower = torch.cat([bound.expand(-1, size) for bound in (box.lower, linear_lower)])
    upper = torch.cat([bound.expand(-1, size) for bound in (box.upper, linear_upper)])
    free = lower < upper
    targets, status, usual = summarise(observations, problem.curve.stimuli, free.sum(0))
    status[(status == Status.OK) & (lower.isnan() | upper.isnan()).any(0)] = Status.NO_BOUNDS
    blank, unmarked = torch.full_like(lower, torch.nan), torch.zeros_like(free)
    estimates = Estimates(
        blank, blank.clone(), unmarked, unmarked.clone(), blank[0].clone(), status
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
        found = _describe(objective, search(objective, grid, strategy), movable)
        found.values.clamp_(min=torch.where(_wraps(box, low), -torch.inf, low))
        found.values.clamp_(max=torch.where(_wraps(box, low), torch.inf, high))
        for whole, part in zip(estimates, found, strict=True):
            whole[..., units] = part
    return estimates


def _wraps(box: Box, like: Tensor) -> Tensor:
    flags = [*box.periodic, *[False] * (len(like) - len(box.periodic))]
    return like.new_tensor(flags, dtype=torch.bool)[:, None]


def _describe(objective: Objective, best: Refined, free: Tensor) -> Estimates:
    box, targets, count = objective.box, objective.targets, objective.nonlinear
    rows = [*box.free, *range(len(box.lower), len(free))]
    located = box.locate(best.point[:count])
    values = torch.cat([located.parameters, targets.natural(best.point[count:])])

    unexplained = best.cost + targets.scatter
    variance = unexplained / (targets.count - free.sum(0))
    covariance, singular = _invert(best.model[:-1, :-1], free[rows])
    covariance *= variance
    vague = singular.clone()
    vague[:count] |= diagonal(covariance)[:count] > _VAGUE**2
    stderr = torch.zeros_like(values)
    stderr[rows] = _natural_errors(covariance, located, targets.scale, box.ordered)
    stderr[rows] = stderr[rows].masked_fill(singular, torch.inf)

    lower, upper = objective.limits(torch.arange(free.shape[1], device=free.device))
    at_bound, unidentified = torch.zeros_like(free), torch.zeros_like(free)
    at_bound[rows] = (best.point - lower <= _CONTACT) | (upper - best.point <= _CONTACT)
    unidentified[rows] = vague

    failed = best.cost.isinf()
    status = torch.where(best.converged, Status.OK, Status.NOT_CONVERGED)
    return Estimates(
        values.masked_fill(failed, torch.nan),
        stderr.masked_fill(failed, torch.nan),
        at_bound & free & ~failed,
        unidentified & free & ~failed,
        (1 - unexplained / targets.total).masked_fill(failed, torch.nan),
        status.masked_fill(failed, Status.MODEL_NOT_FINITE),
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
