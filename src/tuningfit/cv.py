"""Ways to hold observations out, for `compare`.

Each splitter groups observations by ``over``, which is one of:

- ``"repeat"``: the ``repeat`` dim or, without one, the n-th presentation of each stimulus;
- ``"stimulus"``: all presentations of a distinct stimulus;
- the name of a feature, or of a coordinate along ``stimulus`` or ``repeat``, such as ``"run"``.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral

import numpy as np

__all__ = ["Halves", "KFold", "LeaveOneOut", "Splitter"]


class Splitter(ABC):
    """Deals groups of observations into folds. Subclass it for another way to deal."""

    over: str

    @abstractmethod
    def deal(self, groups: int) -> np.ndarray:
        """Return the fold in which each of this many groups is held out."""


@dataclass(frozen=True)
class LeaveOneOut(Splitter):
    """Hold out each repeat, run or stimulus in turn.

    Parameters
    ----------
    over : str
        What to hold out.
    """

    over: str = "repeat"

    def deal(self, groups: int) -> np.ndarray:
        return np.arange(groups)


@dataclass(frozen=True)
class Halves(Splitter):
    """Hold out the odd repeats and then the even ones, which balances stimuli and slow drift.

    Parameters
    ----------
    over : str
        What to alternate.
    """

    over: str = "repeat"

    def deal(self, groups: int) -> np.ndarray:
        return np.arange(groups) % 2


@dataclass(frozen=True)
class KFold(Splitter):
    """Deal stimuli at random into equal folds, to ask how well a model predicts unseen ones.

    Parameters
    ----------
    folds : int
        How many folds.
    over : str
        What to deal.
    rng : int or numpy.random.Generator
        The source of randomness.
    """

    folds: int = 5
    over: str = "stimulus"
    rng: int | np.random.Generator | None = 0

    def __post_init__(self) -> None:
        if not isinstance(self.folds, Integral) or self.folds < 2:
            raise ValueError(f"folds must be a whole number of at least 2, not {self.folds!r}.")

    def deal(self, groups: int) -> np.ndarray:
        if groups < self.folds:
            raise ValueError(
                f"{self.folds} folds need at least {self.folds} values of {self.over!r}, "
                f"but there are {groups}."
            )
        return np.random.default_rng(self.rng).permutation(groups) % self.folds
