"""What training needs to know of a job."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn


class Task(ABC):
    """What networks learn. One that ``stacks`` takes the examples' indices as its batch."""

    stacks = False

    @abstractmethod
    def loss(self, net: Any, batch: Any, shares: Tensor, elapsed: float) -> Tensor:
        """Return one network's loss. The ``shares`` of the examples sum to 1, and pads have 0.

        ``elapsed`` counts the epochs so far, unless networks are stacked.
        """

    def batches(self, examples: Sequence[Tensor]) -> Iterable[Any]:
        """Return what `loss` takes, for each of an epoch's sets of indices."""
        return examples

    def activity(self, net: nn.Module) -> int:
        """Return about how many numbers one example makes in a stacked network's largest layer."""
        return 1


class Learner(NamedTuple):
    net: nn.Module
    examples: np.ndarray  # the task's indices
    seed: int
