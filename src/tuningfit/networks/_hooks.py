"""Run any torch module, and catch what its layers put out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

BATCH_ELEMENTS = {"cpu": 2**21, "cuda": 2**26}  # of activity at once; more is no faster


def first_tensor(output: Any) -> Tensor:
    """Return a module's output, which torch's recurrent ones follow with their state."""
    while isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise TypeError(f"A layer must return a tensor, or a tuple of them, not {type(output)}.")
    return output


def working_dtype(net: nn.Module) -> torch.dtype:
    return next((p.dtype for p in net.parameters() if p.is_floating_point()), torch.float32)


def widest(net: nn.Module) -> int:
    """Return about how many units the largest layer has."""
    return max((len(weight) for weight in net.parameters() if weight.ndim), default=1)


def require_layers(net: Any, layers: Sequence[str]) -> None:
    if not isinstance(net, nn.Module):
        raise TypeError(f"Expected one torch module, not {type(net).__name__}.")
    names = [name for name, _ in net.named_modules(remove_duplicate=False)]
    for name in layers:
        if name not in names:
            raise ValueError(f"The network has no layer {name!r}, only {names[1:]}.")


def caught(
    net: nn.Module, inputs: Tensor, layers: Sequence[str]
) -> tuple[Any, dict[str, list[Tensor]]]:
    """Return the network's output, and that of each time that these layers ran."""
    calls: dict[str, list[Tensor]] = {name: [] for name in layers}
    with ExitStack() as hooks:
        for name, outputs in calls.items():

            def keep(*hooked: Any, into: list[Tensor] = outputs) -> None:
                into.append(first_tensor(hooked[-1]).clone())  # a later step may overwrite it

            hooks.enter_context(net.get_submodule(name).register_forward_hook(keep))
        return net(inputs), calls


@contextmanager
def evaluating(net: nn.Module, device: torch.device) -> Iterator[None]:
    """Have the network on a device with dropout off, and then put it back as it was."""
    modes = {module: module.training for module in net.modules()}
    home = next((weight.device for weight in net.parameters()), device)
    net.to(device).eval()
    try:
        yield
    finally:
        net.to(home)
        for module, training in modes.items():
            module.training = training
