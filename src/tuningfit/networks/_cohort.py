"""Working copies of networks under Adam, whose state can be kept and restored."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tuningfit.networks._seeding import seeded
from tuningfit.networks._task import Learner, Task

_NOT_OWN = {*vars(nn.Module()), "_numbers"}
MOMENTS = ("exp_avg", "exp_avg_sq")


def own_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _NOT_OWN}


def tensors_of(net: nn.Module) -> dict[str, Tensor]:
    return dict(net.named_parameters()) | dict(net.named_buffers())


class Cohort(ABC):
    """Trains copies of the learners' networks, which `publish` writes back."""

    def __init__(
        self,
        learners: Sequence[Learner],
        task: Task,
        batch_size: int,
        learning_rate: float,
        device: torch.device,
    ) -> None:
        self.learners, self.task, self.device = learners, task, device
        self._template = copy.deepcopy(learners[0].net).to(device).train()
        self._tensors = self._working_tensors()
        self._trained = {n: t for n, t in self._tensors.items() if t.requires_grad}
        self._adam = torch.optim.Adam(
            self._trained.values(), learning_rate, fused=True, capturable=device.type == "cuda"
        )
        for tensor in self._trained.values():
            moments = {moment: torch.zeros_like(tensor) for moment in MOMENTS}
            self._adam.state[tensor] = {"step": torch.zeros((), device=device), **moments}

        counts = torch.tensor([len(learner.examples) for learner in learners])
        steps, width = math.ceil(counts.max() / batch_size), min(batch_size, int(counts.max()))
        real = torch.arange(steps * width).view(steps, 1, width) < counts[:, None]
        self._shares = (real / real.sum(2, keepdim=True)).to(device)
        self._portions = (real.sum(2) / counts).to(device)  # of the epoch, in each batch
        self._losses = torch.zeros_like(self._portions)
        self._turn = torch.zeros(1, dtype=torch.long, device=device)

    @abstractmethod
    def epoch(self, number: int) -> Iterator[None]:
        """Take an epoch's steps, pausing wherever another cohort may take one."""

    @abstractmethod
    def _working_tensors(self) -> dict[str, Tensor]: ...

    def _shuffled(self, epoch: int) -> tuple[list[np.ndarray], np.random.Generator]:
        """Begin an epoch: return each learner's order, and the first one's generator."""
        self._turn.zero_()
        generators = [np.random.default_rng([learner.seed, epoch]) for learner in self.learners]
        pairs = zip(generators, self.learners, strict=True)
        return [rng.permutation(learner.examples) for rng, learner in pairs], generators[0]

    def _descend(self, losses: Tensor) -> None:
        self._adam.zero_grad()
        losses.sum().backward()
        self._adam.step()
        self._losses.index_copy_(0, self._turn, losses.detach().view(1, -1).to(self._losses.dtype))
        self._turn += 1

    def losses(self) -> np.ndarray:
        """Return each learner's mean loss in the last epoch, or NaN if its weights are ruined."""
        ruin = 0 * self._flat(list(self._trained.values())).sum(1)
        return ((self._losses * self._portions).sum(0) + ruin).cpu().numpy()

    def state(self) -> dict[str, Tensor]:
        """Return a copy of all that training changes, each as (learner, number)."""
        return {name: self._flat(tensors) for name, tensors in self._parts().items()}

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor], epochs: int) -> None:
        """Go back to a `state` that was taken after this many epochs."""
        if self.device.type == "cuda":  # an interrupt may have left steps under way
            torch.cuda.synchronize(self.device)
        for name, tensors in self._parts().items():
            sizes = [tensor.numel() // len(self.learners) for tensor in tensors]
            for tensor, values in zip(tensors, state[name].split(sizes, 1), strict=True):
                tensor.copy_(values.reshape(tensor.shape))
        for moments in self._adam.state.values():
            moments["step"].fill_(epochs * len(self._losses))

    @torch.no_grad()
    def publish(self) -> None:
        for place, learner in enumerate(self.learners):
            for name, tensor in tensors_of(learner.net).items():
                rows = self._tensors[name].reshape(len(self.learners), *tensor.shape)
                tensor.copy_(rows[place])

    def _parts(self) -> dict[str, list[Tensor]]:
        trained = list(self._trained.values())
        moments = {moment: [self._adam.state[t][moment] for t in trained] for moment in MOMENTS}
        others = {f"other.{n}": [t] for n, t in self._tensors.items() if n not in self._trained}
        return {"weights": trained, **moments, **others}

    def _flat(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat([tensor.detach().reshape(len(self.learners), -1) for tensor in tensors], 1)


class Alone(Cohort):
    """Any one network. It may draw from torch's generators, and sees no pads."""

    def _working_tensors(self) -> dict[str, Tensor]:
        copies = tensors_of(self._template)
        for name, weight in self.learners[0].net.named_parameters():
            for hook in (weight._backward_hooks or {}).values():  # which a copy loses
                copies[name].register_hook(hook)
        return copies

    def epoch(self, number: int) -> Iterator[None]:
        (order,), generator = self._shuffled(number)
        examples = torch.from_numpy(order).split(self._shares.shape[2])
        with seeded(int(generator.integers(2**63)), self.device), torch.enable_grad():
            for turn, batch in enumerate(self.task.batches(examples)):
                shares = self._shares[turn, 0, : len(examples[turn])]
                elapsed = number - 1 + turn / len(examples)
                self._descend(self.task.loss(self._template, batch, shares, elapsed))
        yield
