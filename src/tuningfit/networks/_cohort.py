"""Networks of one architecture that take their steps together, each as it would alone."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from tuningfit.networks._seeding import seeded

_WARM_UP_STEPS = 2  # before a CUDA graph is captured
_MOST_CPU_ELEMENTS = 2**21  # of one layer's activity in a cohort; more would be no faster
_MOST_CUDA_ELEMENTS = 2**26
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Task(Protocol):
    """What networks learn."""

    def loss(self, net: Any, examples: Tensor, shares: Tensor) -> Tensor:
        """Return one network's loss. The ``shares`` of the examples sum to 1, and pads have 0."""

    def activity(self, net: nn.Module) -> int:
        """Return about how many numbers one example makes in the network's largest layer."""


class Learner(NamedTuple):
    net: nn.Module
    examples: np.ndarray  # the task's indices
    seed: int


def cohorts(
    learners: Sequence[Learner], task: Task, batch_size: int, device: torch.device
) -> list[list[int]]:
    """Return the places of learners that can step together."""
    alike: dict[Any, list[int]] = {}
    for place, (net, examples, _) in enumerate(learners):
        steps = math.ceil(len(examples) / batch_size)
        alike.setdefault((_signature(net), steps) if _stackable(net) else place, []).append(place)
    most, groups = _MOST_CUDA_ELEMENTS if device.type == "cuda" else _MOST_CPU_ELEMENTS, []
    for places in alike.values():
        places.sort(key=lambda place: len(learners[place].examples))  # so that few are padded
        net, examples, _ = learners[places[-1]]
        size = len(places) * min(batch_size, len(examples)) * task.activity(net)
        groups += np.array_split(places, min(len(places), math.ceil(size / most)))
    return [group.tolist() for group in groups]


def _stackable(net: nn.Module) -> bool:
    return getattr(net, "stackable", False)


def _signature(net: nn.Module) -> Any:
    """Return all that a network computes with, but for the values of its tensors."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(plain, value))
        return value if isinstance(value, int | float | str | None) else id(value)

    ignored = {*vars(nn.Module()), "_numbers"}
    modules = [
        (name, type(module), *((k, plain(v)) for k, v in vars(module).items() if k not in ignored))
        for name, module in net.named_modules()
    ]
    return *modules, *((n, t.shape, t.dtype, t.requires_grad) for n, t in _tensors(net).items())


def _tensors(net: nn.Module) -> dict[str, Tensor]:
    return dict(net.named_parameters()) | dict(net.named_buffers())


class Cohort:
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
        self._stacked = _stackable(self._template)
        self._tensors = _tensors(self._template)
        if self._stacked:
            each = [_tensors(learner.net) for learner in learners]
            for name, first in each[0].items():
                stack = torch.stack([tensors[name].detach().to(device) for tensors in each])
                self._tensors[name] = stack.requires_grad_(first.requires_grad)
        self._trained = {n: t for n, t in self._tensors.items() if t.requires_grad}
        on_gpu = device.type == "cuda"
        self._adam = torch.optim.Adam(
            self._trained.values(), learning_rate, fused=True, capturable=on_gpu
        )
        for tensor in self._trained.values():
            moments = {moment: torch.zeros_like(tensor) for moment in _MOMENTS}
            self._adam.state[tensor] = {"step": torch.zeros((), device=device), **moments}

        most = max(len(learner.examples) for learner in learners)
        shape = math.ceil(most / batch_size), len(learners), min(batch_size, most)
        self._examples = torch.zeros(shape, dtype=torch.long, device=device)
        counts = torch.tensor([len(learner.examples) for learner in learners])
        real = torch.arange(shape[0] * shape[2]).view(-1, 1, shape[2]) < counts[:, None]
        self._shares = (real / real.sum(2, keepdim=True)).to(device)
        self._portions = (real.sum(2) / counts).to(device)  # of the epoch, in each batch
        self._sizes = real[:, 0].sum(1).tolist()
        self._losses = torch.zeros_like(self._portions)
        self._turn = torch.zeros(1, dtype=torch.long, device=device)
        self._stream = torch.cuda.Stream(device) if on_gpu and self._stacked else None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._taken = 0

    def epoch(self, number: int) -> Iterator[None]:
        """Take an epoch's steps, pausing after each so that a GPU can overlap cohorts."""
        steps, _, width = self._examples.shape
        generators = [np.random.default_rng([learner.seed, number]) for learner in self.learners]
        orders = [
            np.resize(generator.permutation(learner.examples), (steps, width))
            for generator, learner in zip(generators, self.learners, strict=True)
        ]
        self._examples.copy_(torch.from_numpy(np.stack(orders, 1)))
        self._turn.zero_()
        if not self._stacked:  # it may draw from torch's generators, and must see no pads
            with seeded(int(generators[0].integers(2**63)), self.device):
                for size in self._sizes:
                    self._step(size)
            return
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
        for _ in range(steps):
            with torch.cuda.stream(self._stream):
                self._replay() if self._stream else self._step()
            yield

    def losses(self) -> np.ndarray:
        """Return each learner's mean loss in the last epoch, or NaN if its weights are ruined."""
        if self._stream:
            torch.cuda.current_stream(self.device).wait_stream(self._stream)
        ruin = 0 * self._flat(list(self._trained.values())).sum(1)
        return ((self._losses * self._portions).sum(0) + ruin).cpu().numpy()

    def state(self) -> dict[str, Tensor]:
        """Return a copy of all that training changes, each as (learner, number)."""
        return {name: self._flat(tensors) for name, tensors in self._parts().items()}

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor], epochs: int) -> None:
        """Go back to a `state` that was taken after this many epochs."""
        if self._stream:
            self._stream.synchronize()
        for name, tensors in self._parts().items():
            sizes = [tensor.numel() // len(self.learners) for tensor in tensors]
            for tensor, values in zip(tensors, state[name].split(sizes, 1), strict=True):
                tensor.copy_(values.reshape(tensor.shape))
        for moments in self._adam.state.values():
            moments["step"].fill_(epochs * len(self._examples))

    @torch.no_grad()
    def publish(self) -> None:
        for place, learner in enumerate(self.learners):
            for name, tensor in _tensors(learner.net).items():
                tensor.copy_(self._tensors[name][place] if self._stacked else self._tensors[name])

    def _parts(self) -> dict[str, list[Tensor]]:
        trained = list(self._trained.values())
        moments = {moment: [self._adam.state[t][moment] for t in trained] for moment in _MOMENTS}
        others = {f"other.{n}": [t] for n, t in self._tensors.items() if n not in self._trained}
        return {"weights": trained, **moments, **others}

    def _flat(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat([tensor.detach().reshape(len(self.learners), -1) for tensor in tensors], 1)

    def _replay(self) -> None:
        """Step by a CUDA graph, since launching thousands of tiny kernels is most of the work."""
        if self._taken == _WARM_UP_STEPS:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(
                self._graph, stream=self._stream, capture_error_mode="thread_local"
            ):
                self._step()
        self._graph.replay() if self._graph else self._step()
        self._taken += 1

    @torch.enable_grad()
    def _step(self, size: int | None = None) -> None:
        examples, shares = (
            table.index_select(0, self._turn)[0] for table in (self._examples, self._shares)
        )
        if not self._stacked:
            losses = self.task.loss(self._template, examples[0, :size], shares[0, :size])[None]
        elif len(self.learners) == 1:
            own = {name: tensor.squeeze(0) for name, tensor in self._tensors.items()}
            losses = self._loss(own, examples[0], shares[0])[None]
        else:
            losses = torch.vmap(self._loss)(self._tensors, examples, shares)
        self._adam.zero_grad()
        losses.sum().backward()
        self._adam.step()
        self._losses.index_copy_(0, self._turn, losses.detach()[None].to(self._losses.dtype))
        self._turn += 1

    def _loss(self, tensors: dict[str, Tensor], examples: Tensor, shares: Tensor) -> Tensor:
        def net(*inputs: Tensor) -> Any:
            return torch.func.functional_call(self._template, tensors, inputs)

        return self.task.loss(net, examples, shares)
