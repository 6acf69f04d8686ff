"""Play movies to any torch module, and catch what its layers put out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from tuningfit.networks._movies import as_frames, require_movies

OUTPUT = ""  # torch's name for the module itself
_BATCH_ELEMENTS = {"cpu": 2**21, "cuda": 2**26}


def first_tensor(output: Any) -> Tensor:
    """Return a module's output, which torch's recurrent ones follow with their state."""
    while isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise TypeError(f"A layer must return a tensor, or a tuple of them, not {type(output)}.")
    return output


def working_dtype(net: nn.Module) -> torch.dtype:
    return next((p.dtype for p in net.parameters() if p.is_floating_point()), torch.float32)


class Playback:
    """Iterates over spans of movies, with each layer's activity as (movie, frame, unit)."""

    def __init__(
        self, net: nn.Module, movies: xr.DataArray, layers: Sequence[str], device: torch.device
    ) -> None:
        if not isinstance(net, nn.Module):
            raise TypeError(f"Expected one torch module, not {type(net).__name__}.")
        require_movies(movies)
        modules = dict(net.named_modules(remove_duplicate=False))
        for name in layers:
            if name not in modules:
                raise ValueError(f"The network has no layer {name!r}, only {list(modules)[1:]}.")
        self.net, self.device, self._frames = net, device, as_frames(movies)
        self._layers = {name: modules[name] for name in layers}

    def frames(self, span: slice) -> Tensor:
        return torch.tensor(self._frames[span], device=self.device).to(working_dtype(self.net))

    def check(self) -> int:
        """Refuse a network that mixes movies up, and return how many numbers a movie makes."""
        first = self.frames(slice(1))
        other = torch.linspace(1, 2, first.numel()).to(first).view_as(first)
        with self._evaluating():
            alone = self._activity(first)
            among = self._activity(torch.cat([other, other, first]))
        for name, one, three in zip(self._layers, alone, among, strict=True):
            if (one[0] - three[2]).abs().max() > 0.02 * one.abs().max() + 1e-6:
                raise ValueError(
                    f"What {name or 'the network'!r} does for one movie depends on the others, or "
                    "on chance. It gets (movie, frame, ...), so torch's RNNs need batch_first=True."
                )
        return sum(part.numel() for part in alone)

    def __iter__(self) -> Iterator[tuple[slice, list[Tensor]]]:
        widest = max((len(weight) for weight in self.net.parameters() if weight.ndim), default=1)
        each = max(self.check(), self._frames[0].size * widest)
        size = max(1, _BATCH_ELEMENTS[self.device.type] // each)
        with self._evaluating():
            for start in range(0, len(self._frames), size):
                span = slice(start, start + size)
                yield span, self._activity(self.frames(span))

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self.net.modules()}
        home = next((weight.device for weight in self.net.parameters()), self.device)
        self.net.to(self.device).eval()
        try:
            yield
        finally:
            self.net.to(home)
            for module, training in modes.items():
                module.training = training

    @torch.no_grad()
    def _activity(self, frames: Tensor) -> list[Tensor]:
        count, length = frames.shape[:2]
        if count == length:  # which would hide the order of a layer's axes
            return [part[:-1] for part in self._activity(torch.cat([frames, frames[:1]]))]
        calls: dict[str, list[Tensor]] = {name: [] for name in self._layers}
        with ExitStack() as hooks:
            for name, layer in self._layers.items():

                def keep(*hooked: Any, into: list[Tensor] = calls[name]) -> None:
                    into.append(first_tensor(hooked[-1]).clone())  # a later step may overwrite it

                hooks.enter_context(layer.register_forward_hook(keep))
            self.net(frames)
        return [_arranged(name, outputs, count, length) for name, outputs in calls.items()]


def _arranged(name: str, outputs: list[Tensor], count: int, length: int) -> Tensor:
    """Return (movie, frame, unit), whether a layer ran on whole movies or frame by frame."""
    shapes = {tuple(output.shape) for output in outputs}
    if len(outputs) == length and len(shapes) == 1 and outputs[0].shape[:1] == (count,):
        return torch.stack(outputs, 1).reshape(count, length, -1)
    if len(outputs) == 1:
        output = outputs[0]
        if output.shape[:2] == (count, length) or output.shape[:1] == (count * length,):
            return output.reshape(count, length, -1)
        if output.shape[:2] == (length, count):
            return output.transpose(0, 1).reshape(count, length, -1)
    raise ValueError(
        f"{name or 'The network'!r} ran {len(outputs)} times, with outputs shaped {shapes or ()}, "
        f"on {count} movies of {length} frames. A layer has to run once for each frame, or once "
        "with movies and frames as its first two axes."
    )
