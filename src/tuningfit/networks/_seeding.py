"""Randomness that belongs to one network, whatever else is running."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from tuningfit._checks import Rng

_MULTIPLIER = 741_103_597  # is 5 modulo 8, so an odd key goes through 2 ** 30 values


def draw_seed(rng: Rng) -> int:
    return int(np.random.default_rng(rng).integers(2**63))


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's generators for code that uses them, and then put them back as they were."""
    gpus = [device] if device and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


class Dropout(nn.Module):
    """Dropout of (frame, movie, ...), whose masks follow from a key in the module's own state.

    A mask is where fixed random numbers times the key, modulo 2 ** 32, pass a threshold. So it is
    the same on any device, beside any other network, and after resuming.
    """

    key: Tensor

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share
        self.register_buffer("key", torch.randint(2**31, (), dtype=torch.int32) | 1)

    def extra_repr(self) -> str:
        return str(self.share)

    def forward(self, values: Tensor) -> Tensor:
        if not self.training:
            return values
        self._numbers = _odd_numbers(values.shape, values.device)  # a CUDA graph needs them alive
        draws = (self._numbers * self.key.mul_(_MULTIPLIER)).to(values.dtype)
        kept = draws.sub_((self.share - 0.5) * 2**32).sign_().relu_()
        return values * kept.mul_(1 / (1 - self.share))


@lru_cache(maxsize=8)
def _odd_numbers(shape: torch.Size, device: torch.device) -> Tensor:
    """Return random int32s. Those of a movie do not depend on how many movies follow it."""
    by_movie = shape[1], shape[0], *shape[2:]
    numbers = np.random.default_rng(0).integers(-(2**31), 2**31, by_movie, dtype=np.int32) | 1
    return torch.from_numpy(numbers.swapaxes(0, 1).copy()).to(device)
