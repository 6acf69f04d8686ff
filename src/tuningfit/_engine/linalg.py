"""Many tiny quadratic problems at once. Matrices are (n, n, problem), vectors (n, problem)."""

import torch
from torch import Tensor

# After this many passes that switch every wrong variable, switch one at a time (Murty's rule),
# which cannot cycle.
_BLOCK_PASSES = 3


def diagonal(matrix: Tensor) -> Tensor:
    """Return a writable view of the diagonals, as (n, problem)."""
    return matrix.diagonal().T


def multiply(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector).sum(1)


def decrease(curvature: Tensor, descent: Tensor, step: Tensor) -> Tensor:
    """Return how far a step lowers ``step' curvature step - 2 descent' step``."""
    return (step * (2 * descent - multiply(curvature, step))).sum(0)


def solve(matrix: Tensor, right: Tensor, free: Tensor) -> Tensor:
    """Solve positive definite systems for ``right`` (n, columns, problem).

    ``free`` (n, problem) is 1, or 0 for a variable that is left out and comes back as zero.
    """
    size = len(matrix)
    work = torch.cat([matrix, right], dim=1)
    pivots = diagonal(work[:, :size])
    pivots += pivots == 0  # a variable without effect stays at zero
    for after, (gate, pivot) in enumerate(zip(free, pivots, strict=True), start=1):
        row = work[after - 1, after:].mul_(gate / pivot)
        if after < size:
            work[after:, after:].addcmul_(work[after:, after - 1 : after], row, value=-1)
    solution = work[:, size:]
    for index in range(size - 1, 0, -1):
        solution[:index].addcmul_(work[:index, index : index + 1], solution[index], value=-1)
    return solution


def bounded_step(
    curvature: Tensor, descent: Tensor, lower: Tensor, upper: Tensor, passes: int = 40
) -> Tensor:
    """Maximise `decrease` over ``lower <= step <= upper``, which includes zero, by pivoting.

    With few ``passes`` the step is always within bounds, but may fall short of the best.
    """
    if len(descent) == 1:
        return (descent / curvature[0]).nan_to_num_(0.0, 0.0, 0.0).clamp_(lower, upper)
    # Masks are 0 or 1 in floating point, which CPUs handle ten times faster than booleans.
    free = torch.minimum(-lower, upper).sign_()  # what is on a bound tends to stay there
    step = solve(curvature, descent[:, None], free)[:, 0].nan_to_num(0.0, 0.0, 0.0)
    best = inside = step.clamp(lower, upper)
    pending = torch.arange(descent.shape[-1], device=descent.device)
    for count in range(1, passes):
        pull = (descent - multiply(curvature, step)).clamp_(lower - inside, upper - inside)
        wrong = torch.addcmul(step - inside, pull, 1 - free).abs_().sign_()
        again = wrong.sum(0).nonzero()[:, 0]
        if not len(again):
            break
        curvature, descent, lower, upper, free, wrong, inside, pending = take(
            again, curvature, descent, lower, upper, free, wrong, inside, pending
        )
        if count > _BLOCK_PASSES:
            wrong *= wrong.cumsum(0) == 1
        free = (free - wrong).abs_()
        pinned = inside * (1 - free)
        remaining = descent - multiply(curvature, pinned)
        step = pinned + solve(curvature, remaining[:, None], free)[:, 0].nan_to_num(0.0, 0.0, 0.0)
        inside = step.clamp(lower, upper)
        best.scatter_(1, pending.expand_as(inside), inside)
    return best


def all_equal(weights: Tensor) -> bool:
    """Tell whether weights (unit, stimulus) are one shared row of one value."""
    return len(weights) == 1 and bool((weights == weights[0, 0]).all())


def weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    """Sum all axes but the first, of which ``weights`` may have one, without a temporary."""
    values, weights = values.flatten(1), weights.flatten(1)
    if len(weights) == 1:
        return values @ weights[0]
    return torch.bmm(values[:, None], weights[..., None])[:, 0, 0]


def weighted_squares(values: Tensor, weights: Tensor) -> Tensor:
    """Return the `weighted_sum` of the squares of (unit, stimulus)."""
    if all_equal(weights):
        return torch.linalg.vector_norm(values, dim=1).square() * weights[0, 0]
    return weighted_sum(values.square(), weights)


def take(index: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Select problems from the last axis of each tensor."""
    return [tensor.gather(-1, index.expand(*tensor.shape[:-1], -1)) for tensor in tensors]
