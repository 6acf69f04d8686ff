"""Networks of one architecture that take their steps together, each as it would alone."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tuningfit.networks._cohort import Alone, Cohort, own_attributes, tensors_of
from tuningfit.networks._hooks import BATCH_ELEMENTS
from tuningfit.networks._task import Learner, Task

_WARM_UP_STEPS = 2  # before a CUDA graph is captured


def cohorts(
    learners: Sequence[Learner],
    task: Task,
    batch_size: int,
    learning_rate: float,
    device: torch.device,
) -> Iterator[tuple[list[int], Cohort]]:
    """Yield the places of learners that can step together, and their cohort."""
    how = task, batch_size, learning_rate, device
    alike: dict[Any, list[int]] = {}
    for place, (net, examples, _) in enumerate(learners):
        if task.stacks and getattr(net, "stackable", False) and not _hooked(net):
            steps = math.ceil(len(examples) / batch_size)
            alike.setdefault((_signature(net), steps), []).append(place)
        else:
            yield [place], Alone([learners[place]], *how)
    for places in alike.values():
        places.sort(key=lambda place: len(learners[place].examples))  # so that few are padded
        net, examples, _ = learners[places[-1]]
        size = len(places) * min(batch_size, len(examples)) * task.activity(net)
        count = min(len(places), math.ceil(size / BATCH_ELEMENTS[device.type]))
        for group in np.array_split(places, count):
            yield group.tolist(), _Stack([learners[place] for place in group], *how)


def _hooked(net: nn.Module) -> bool:
    hooks = [v for m in net.modules() for k, v in vars(m).items() if k.endswith("_hooks")]
    return any(hooks) or any(weight._backward_hooks for weight in net.parameters())


def _signature(net: nn.Module) -> Any:
    """Return all that a network computes with, but for the values of its tensors."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(plain, value))
        return value if isinstance(value, int | float | str | None) else id(value)

    modules = [(n, type(m), plain([*own_attributes(m).items()])) for n, m in net.named_modules()]
    return *modules, *((n, t.shape, t.dtype, t.requires_grad) for n, t in tensors_of(net).items())


class _Stack(Cohort):
    """Networks as one, under `torch.vmap`. On a GPU it has a stream, and steps by a CUDA graph."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._examples = torch.zeros_like(self._shares, dtype=torch.long)
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._taken = 0

    def _working_tensors(self) -> dict[str, Tensor]:
        each = [tensors_of(learner.net) for learner in self.learners]
        stacks = {
            n: torch.stack([own[n].detach().to(self.device) for own in each]) for n in each[0]
        }
        return {n: stack.requires_grad_(each[0][n].requires_grad) for n, stack in stacks.items()}

    def epoch(self, number: int) -> Iterator[None]:
        steps, _, width = self._examples.shape
        orders = [np.resize(order, (steps, width)) for order in self._shuffled(number)[0]]
        self._examples.copy_(torch.from_numpy(np.stack(orders, 1)))
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
        for _ in range(steps):
            with torch.cuda.stream(self._stream):
                self._replay() if self._stream else self._step()
            yield

    def losses(self) -> np.ndarray:
        if self._stream:
            torch.cuda.current_stream(self.device).wait_stream(self._stream)
        return super().losses()

    def _replay(self) -> None:
        """Step by a graph, since launching thousands of tiny kernels would be most of the work."""
        if self._taken == _WARM_UP_STEPS:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(
                self._graph, stream=self._stream, capture_error_mode="thread_local"
            ):
                self._step()
        self._graph.replay() if self._graph else self._step()
        self._taken += 1

    @torch.enable_grad()
    def _step(self) -> None:
        examples, shares = (
            table.index_select(0, self._turn)[0] for table in (self._examples, self._shares)
        )
        if len(self.learners) == 1:
            own = {name: tensor.squeeze(0) for name, tensor in self._tensors.items()}
            self._descend(self._loss(own, examples[0], shares[0]))
        else:
            self._descend(torch.vmap(self._loss)(self._tensors, examples, shares))

    def _loss(self, tensors: dict[str, Tensor], examples: Tensor, shares: Tensor) -> Tensor:
        def net(*inputs: Tensor) -> Any:
            return torch.func.functional_call(self._template, tensors, inputs)

        return self.task.loss(net, examples, shares, 0.0)
