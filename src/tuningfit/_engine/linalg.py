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

    Variables that are not ``free`` (n, problem) are left out, and come back as zero.
    """
    size = len(matrix)
    work = torch.cat([matrix.expand(-1, -1, right.shape[-1]), right], dim=1)
    rows, gates = work.unbind(), free.to(work.dtype).unbind()
    for index, (row, gate) in enumerate(zip(rows, gates, strict=True)):
        after = index + 1
        # A pivot of zero belongs to a variable without effect, which stays at zero.
        row = row[after:].mul_((gate / row[index]).nan_to_num_(0.0, 0.0, 0.0))
        if after < size:
            work[after:, after:].addcmul_(work[after:, index:after], row, value=-1)
    solution = work[:, size:]
    for index in range(size - 1, 0, -1):
        solution[:index].addcmul_(work[:index, index : index + 1], solution[index], value=-1)
    return solution


def bounded_step(
    curvature: Tensor, descent: Tensor, lower: Tensor, upper: Tensor, passes: int = 40
) -> Tensor:
    """Maximise `decrease` over ``lower <= step <= upper``, by principal pivoting.

    With few ``passes`` the step is always within bounds, but may fall short of the best.
    """
    if len(descent) == 1:
        return (descent / curvature[0]).nan_to_num_(0.0, 0.0, 0.0).clamp_(lower, upper)
    curvature = curvature.expand(-1, -1, descent.shape[-1])
    lower, upper = lower.expand_as(descent), upper.expand_as(descent)
    low = (lower >= 0) & (descent <= 0)
    high = (upper <= 0) & (descent > 0)
    best = torch.empty_like(descent)
    pending = torch.arange(descent.shape[-1], device=descent.device)
    for count in range(1, passes + 1):
        free = ~(low | high)
        pinned = torch.where(low, lower, torch.where(high, upper, 0.0))
        remaining = descent - multiply(curvature, pinned)
        step = pinned + solve(curvature, remaining[:, None], free)[:, 0]
        best.index_copy_(1, pending, step.clamp(lower, upper))
        if count == passes:
            break
        pull = descent - multiply(curvature, step)
        below, above = step < lower, step > upper
        wrong = below | above | (((low & (pull > 0)) | (high & (pull < 0))) & (lower < upper))
        if count > _BLOCK_PASSES:
            wrong &= wrong.cumsum(0) == 1
        low, high = torch.where(wrong, below, low), torch.where(wrong, above, high)
        again = wrong.any(0).nonzero()[:, 0]
        if not len(again):
            break
        curvature, descent, lower, upper, low, high, pending = take(
            again, curvature, descent, lower, upper, low, high, pending
        )
    return best


def take(index: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Select problems from the last axis of each tensor."""
    return [tensor.gather(-1, index.expand(*tensor.shape[:-1], -1)) for tensor in tensors]
