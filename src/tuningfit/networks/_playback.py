"""Play movies to any torch module, and arrange what its layers do by movie and frame."""

from collections.abc import Iterator, Sequence

import torch
import xarray as xr
from torch import Tensor, nn

from tuningfit.networks._hooks import (
    BATCH_ELEMENTS,
    caught,
    evaluating,
    require_layers,
    widest,
    working_dtype,
)
from tuningfit.networks._movies import as_frames, require_movies

OUTPUT = ""  # torch's name for the module itself


class Playback:
    """Iterates over spans of movies, with each layer's activity as (movie, frame, unit)."""

    def __init__(
        self, net: nn.Module, movies: xr.DataArray, layers: Sequence[str], device: torch.device
    ) -> None:
        require_layers(net, layers)
        require_movies(movies)
        self.net, self.device, self._layers, self._frames = net, device, layers, as_frames(movies)

    def frames(self, span: slice) -> Tensor:
        return torch.tensor(self._frames[span], device=self.device).to(working_dtype(self.net))

    def check(self) -> list[Tensor]:
        """Refuse a network whose axes would be misread, and return its activity in one movie."""
        first = self.frames(slice(1))
        other = torch.linspace(0, 1, first.numel()).to(first).view_as(first)
        with evaluating(self.net, self.device):
            alone = self._activity(first)
            among = self._activity(torch.cat([other, 1 - other, first]))
            if any(layer.shape[1] == layer.shape[2] for layer in alone):
                self._activity(first[:, 1:])  # which tells frames from units
        for name, one, three in zip(self._layers, alone, among, strict=True):
            if (one[0] - three[2]).abs().max() > 0.02 * one.abs().max() + 1e-6:
                raise ValueError(
                    f"What {name or 'the network'!r} does for one movie depends on the others, or "
                    "on chance. It gets (movie, frame, ...), so torch's RNNs need batch_first=True."
                )
        return alone

    def __iter__(self) -> Iterator[tuple[slice, list[Tensor]]]:
        each = max(
            sum(layer.numel() for layer in self.check()), self._frames[0].size * widest(self.net)
        )
        size = max(1, BATCH_ELEMENTS[self.device.type] // each)
        with evaluating(self.net, self.device):
            for start in range(0, len(self._frames), size):
                span = slice(start, start + size)
                activity = self._activity(self.frames(span))
                for name, layer in zip(self._layers, activity, strict=True):
                    _require_finite(name, layer)
                yield span, activity

    @torch.no_grad()
    def _activity(self, frames: Tensor) -> list[Tensor]:
        count, length = frames.shape[:2]
        if count == length:  # which would hide the order of a layer's axes
            return [part[:-1] for part in self._activity(torch.cat([frames, frames[:1]]))]
        calls = caught(self.net, frames, self._layers)[1]
        return [_arranged(name, outputs, count, length) for name, outputs in calls.items()]


def _require_finite(name: str, activity: Tensor) -> None:
    if not activity.sum().isfinite():
        frame = (~activity.sum((0, 2)).isfinite()).int().argmax()
        raise ValueError(
            f"The activity of {name or 'the network'!r} is not finite from frame {frame} on. An "
            "Elman cell's state can grow until it overflows: use shorter movies, or another cell."
        )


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
