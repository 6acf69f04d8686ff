"""Convolutional networks with bottom-up, lateral and top-down connections, or with ramping."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, takewhile
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tuningfit._checks import Rng, require_choice, require_count
from tuningfit.networks._seeding import draw_seed, seeded

Connections = Literal["B", "BL", "BT", "BLT", "ramping"]
_PAPER_MAPS = (64, 64, 96, 96, 128, 128)
_PAPER = {n: (n, 5) for n in ("B", "BL", "BT", "BLT")} | {
    "B_K9": ("ramping", 9),
    "B_K11": ("ramping", 11),
}
_MAPS_IN_A_GROUP = 8


class ConvLayer(nn.Module):
    """One step of one layer. It takes the bottom-up drive, and the last step's states."""

    def __init__(self, below: int, maps: int, above: int, kernel: int, connections: str) -> None:
        super().__init__()

        def convolution(inputs: int, bias: bool = False) -> nn.Conv2d:
            made = nn.Conv2d(inputs, maps, kernel, padding=kernel // 2, bias=bias)
            nn.init.kaiming_normal_(made.weight, nonlinearity="relu" if bias else "linear")
            return made

        self.bottom_up = convolution(below, bias=True)
        self.lateral = convolution(maps) if "L" in connections else None
        self.top_down = convolution(above) if "T" in connections and above else None
        self.log_ramp = nn.Parameter(torch.zeros(())) if connections == "ramping" else None
        groups = max(n for n in range(1, max(1, maps // _MAPS_IN_A_GROUP) + 1) if maps % n == 0)
        self.norm = nn.GroupNorm(groups, maps)
        self.lateral_gain = self.top_down_gain = 1.0

    def forward(self, total: Tensor, own: Tensor | None, above: Tensor | None) -> Tensor:
        if own is not None and self.lateral is not None:
            total = total.add(self.lateral(own), alpha=self.lateral_gain)
        if own is not None and self.log_ramp is not None:
            total = total.addcmul(self.log_ramp.exp(), own)
        if above is not None and self.top_down is not None:
            enlarged = functional.interpolate(above, total.shape[2:])
            total = total.add(self.top_down(enlarged), alpha=self.top_down_gain)
        return self.norm(total).relu()


class RecurrentConvNet(nn.Module):
    """Convolutional layers that look at a still image for some steps.

    Each connection takes a step, so the image reaches ``layers.n`` at step ``n``. The network takes
    (image, channel, row, column). It returns logits over (image, step, category), from the step at
    which the image reaches the last layer.

    Parameters
    ----------
    connections : {"B", "BL", "BT", "BLT", "ramping"}
        Bottom-up, with lateral or top-down ones or both; or bottom-up, with units that add a
        learned share of their own last activity.
    maps : sequence of int
        Of each layer. Each has half of the rows and columns of the one below.
    kernel : int
        The side of every convolution, which is odd.
    steps : int, optional
        By default twice the number of layers.
    categories, channels : int
        Of the output and of the images.
    rng : int or numpy.random.Generator, optional
        Seeds the weights.

    Examples
    --------
    >>> net = RecurrentConvNet("BLT", maps=[8, 16, 24], steps=5, categories=6, rng=0)
    >>> net(torch.zeros(2, 3, 32, 32)).shape
    torch.Size([2, 3, 6])
    """

    def __init__(
        self,
        connections: Connections = "BLT",
        maps: Sequence[int] = (8, 16, 24),
        *,
        kernel: int = 3,
        steps: int | None = None,
        categories: int = 1,
        channels: int = 3,
        rng: Rng = None,
    ) -> None:
        super().__init__()
        require_choice("connections", connections, get_args(Connections))
        if np.ndim(maps) != 1 or not len(maps):
            raise ValueError(f"maps needs a number for each layer, as in [8, 16], not {maps!r}.")
        steps = 2 * len(maps) if steps is None else steps
        sizes = {"kernel": kernel, "steps": steps, "categories": categories, "channels": channels}
        for name, value in [*sizes.items(), *(("maps", width) for width in maps)]:
            require_count(name, value)
        if kernel % 2 == 0:
            raise ValueError(f"kernel must be odd, to keep maps aligned, not {kernel}.")
        if steps < len(maps):
            raise ValueError(
                f"The image needs {len(maps)} steps to reach the last layer, not {steps}."
            )
        self.connections, self.maps = connections, tuple(map(int, maps))
        self.kernel, self.steps, self.categories, self.channels = map(int, sizes.values())
        widths = [self.channels, *self.maps, 0]
        with seeded(draw_seed(rng)):
            around = zip(widths, widths[1:], widths[2:], strict=False)
            self.layers = nn.ModuleList(
                ConvLayer(*three, self.kernel, connections) for three in around
            )
            self.readout = nn.Linear(self.maps[-1], self.categories)

    @classmethod
    def paper(cls, name: str = "BLT", **options: Any) -> "RecurrentConvNet":
        """Return ``"B"``, ``"BL"``, ``"BT"``, ``"BLT"``, ``"B_K9"`` or ``"B_K11"`` at full size.

        That is six layers for images of 96 pixels, and 565 categories. ``options`` override it.
        """
        require_choice("name", name, list(_PAPER))
        preset: dict[str, Any] = dict(zip(("connections", "kernel"), _PAPER[name], strict=True))
        preset |= {"maps": _PAPER_MAPS, "categories": 565, **options}
        return cls(**preset)

    @contextmanager
    def turned_down(
        self, lateral: float = 1.0, top_down: float = 1.0, layers: Sequence[str] | None = None
    ) -> Iterator[None]:
        """Scale the lateral or top-down input to some layers, by default all, within a ``with``.

        ``layers`` are names, such as ``"layers.0"``.
        """
        named: dict[str, Any] = {f"layers.{n}": layer for n, layer in enumerate(self.layers)}
        for name in (names := list(named) if layers is None else np.atleast_1d(layers).tolist()):
            require_choice("A layer", name, list(named))
        chosen = [named[name] for name in names]
        for name, gain in (("lateral", lateral), ("top_down", top_down)):
            if not 0 <= gain < math.inf:
                raise ValueError(f"{name} is a gain of 0 or more, not {gain!r}.")
            if gain != 1 and all(getattr(layer, name) is None for layer in chosen):
                raise ValueError(
                    f"In this {self.connections} network, {names} have no {name} input."
                )
        before = [(layer.lateral_gain, layer.top_down_gain) for layer in chosen]
        for layer in chosen:
            layer.lateral_gain, layer.top_down_gain = lateral, top_down
        try:
            yield
        finally:
            for layer, gains in zip(chosen, before, strict=True):
                layer.lateral_gain, layer.top_down_gain = gains

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or images.shape[1] != self.channels:
            raise ValueError(
                f"This network takes (image, {self.channels} channels, row, column), "
                f"but got {tuple(images.shape)}."
            )
        layers: list[Any] = list(self.layers)
        drives = [layers[0].bottom_up(images.contiguous(memory_format=torch.channels_last))]
        for layer in layers[1:]:  # at first the states below are zero, which leaves the bias
            size = [math.ceil(side / 2) for side in drives[-1].shape[2:]]
            drives.append(layer.bottom_up.bias[:, None, None].expand(len(images), -1, *size))
        states: list[Any] = [None] * len(layers)
        outputs = []
        for step in range(self.steps):
            for place in range(1, len(layers)) if step else ():
                pooled = functional.max_pool2d(states[place - 1], 2, ceil_mode=True)
                drives[place] = layers[place].bottom_up(pooled)
            inputs = zip(layers, drives, states, [*states[1:], None], strict=True)
            states = [layer(*given) for layer, *given in inputs]
            if step >= len(layers) - 1:
                outputs.append(states[-1].mean((2, 3)))
        return self.readout(torch.stack(outputs, 1))


def match_parameters(
    net: RecurrentConvNet,
    connections: Connections,
    vary: Literal["kernel", "maps"] = "kernel",
    *,
    rng: Rng = None,
) -> RecurrentConvNet:
    """Return a new network with other connections, and as nearly as many parameters as can be.

    Parameters
    ----------
    net : RecurrentConvNet
        The one to match.
    connections : {"B", "BL", "BT", "BLT", "ramping"}
        Of the new one.
    vary : {"kernel", "maps"}
        Change the kernel, as the paper does, or all layers' maps in proportion, which is finer.
    rng : int or numpy.random.Generator, optional
        Seeds the weights.
    """
    if not isinstance(net, RecurrentConvNet):
        raise TypeError(f"Expected a RecurrentConvNet, not {type(net).__name__}.")
    require_choice("vary", vary, ["kernel", "maps"])
    kept = {
        name: getattr(net, name) for name in ("maps", "kernel", "steps", "categories", "channels")
    }

    def build(size: int, rng: Rng = 0) -> RecurrentConvNet:
        maps = [max(1, round(width * size / max(net.maps))) for width in net.maps]
        change = {"kernel": 2 * size - 1} if vary == "kernel" else {"maps": maps}
        return RecurrentConvNet(connections, **kept | change, rng=rng)

    def excess(size: int) -> int:
        with torch.device("meta"):
            return _parameters(build(size)) - _parameters(net)

    below = max(takewhile(lambda size: excess(size) < 0, count(1)), default=1)
    return build(min(below, below + 1, key=lambda size: abs(excess(size))), rng)


def _parameters(net: nn.Module) -> int:
    return sum(weight.numel() for weight in net.parameters())
