"""Distances between patterns, as tensors."""

from typing import Literal, get_args

import torch
from torch import Tensor

from tuningfit._checks import require_choice

Metric = Literal["correlation", "cosine", "euclidean"]


def distances(patterns: Tensor, metric: Metric = "correlation") -> Tensor:
    """Return the distances between patterns, as a tensor that gradients flow through.

    Parameters
    ----------
    patterns : Tensor
        Over (..., unit, stimulus).
    metric : {"correlation", "cosine", "euclidean"}
        As in `scipy.spatial.distance.pdist`. A pattern that is constant (or zero, for cosine) has
        no direction, and is at distance 1 from all others, so that training can go on.

    Returns
    -------
    Tensor
        Over (..., stimulus, stimulus).
    """
    require_choice("metric", metric, get_args(Metric))
    if metric == "euclidean":
        squares = squared_distances(patterns)
        return torch.where(
            squares > 0, squares.clamp(min=torch.finfo(squares.dtype).tiny).sqrt(), 0
        )
    scaled = directions(patterns, centred=metric == "correlation")
    return (1 - scaled.mT @ scaled).clamp(0, 2) * _off_diagonal(patterns)


def directions(patterns: Tensor, centred: bool = True) -> Tensor:
    """Scale each column to length 1, or to 0 if it has no direction."""
    if centred:
        patterns = patterns - patterns[..., :1, :]  # which leaves exact zeros of a constant
        patterns = patterns - patterns.mean(-2, keepdim=True)
    squares = patterns.square().sum(-2, keepdim=True)
    return patterns * torch.where(squares > 0, squares, torch.inf).rsqrt()


def squared_distances(patterns: Tensor) -> Tensor:
    patterns = patterns - patterns.mean(-1, keepdim=True)  # or a common offset would cost digits
    products = patterns.mT @ patterns
    own = products.diagonal(dim1=-2, dim2=-1)
    return (own[..., None] + own[..., None, :] - 2 * products).clamp(min=0)


def _off_diagonal(patterns: Tensor) -> Tensor:
    return 1 - torch.eye(patterns.shape[-1], dtype=patterns.dtype, device=patterns.device)
