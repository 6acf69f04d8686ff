"""The stacked architecture that every cell plugs into."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tuningfit._checks import Rng, require_choice, require_count
from tuningfit.networks._cells import CELLS, CellMaker, through_time
from tuningfit.networks._movies import image_shape
from tuningfit.networks._seeding import Dropout, draw_seed, seeded


class Layer(nn.Module):
    """A cell, LayerNorm and ReLU, over (frame, movie, ..., unit)."""

    def __init__(self, cell: nn.Module, units: int) -> None:
        super().__init__()
        self.cell = cell
        self.norm = None if getattr(cell, "rectifies", False) else nn.LayerNorm(units)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = through_time(self.cell, inputs)
        return outputs if self.norm is None else self.norm(outputs).relu()


class Readout(nn.Linear):
    def forward(self, values: Tensor) -> Tensor:
        # Flattened, or `torch.vmap` would make a product for every frame.
        return super().forward(values.flatten(0, -2)).unflatten(0, values.shape[:-1])


class RecurrentNet(nn.Module):
    """Stacked recurrent layers that turn each frame of a movie into a guess of the next.

    Each layer is a cell, LayerNorm and ReLU, and all but the last end in dropout. The network takes
    and returns (movie, frame, 1), or (movie, frame, row, column) if it has an ``image``.

    Parameters
    ----------
    cell : {"elman", "lstm", "gru", "indrnn", "conv"} or callable
        Your own is called as ``cell(inputs, units)`` and works like `torch.nn.GRUCell`.
    layers : int, optional
        How many there are. By default 1, or one for each entry of ``units``.
    units : int or sequence of int
        The width of every layer, or of each. For ``"conv"`` these are maps.
    image : int or (int, int), optional
        The rows and columns of a frame, if it is more than one pixel.
    dropout : float
        The share of a layer's outputs that is dropped in training.
    output : {"linear", "sigmoid"}
        What follows the read-out's weights.
    rng : int or numpy.random.Generator, optional
        Seeds the weights and the dropout.

    Examples
    --------
    >>> net = RecurrentNet(cell="elman", layers=2, units=64, rng=0)
    >>> net(torch.zeros(30, 60, 1)).shape
    torch.Size([30, 60, 1])
    """

    def __init__(
        self,
        cell: str | CellMaker = "elman",
        layers: int | None = None,
        units: int | Sequence[int] = 64,
        *,
        image: int | tuple[int, int] | None = None,
        dropout: float = 0.2,
        output: str = "linear",
        rng: Rng = None,
    ) -> None:
        super().__init__()
        make, widths = _maker(cell), _widths(layers, units)
        require_choice("output", output, ["linear", "sigmoid"])
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {dropout!r}.")
        self.output, self.spatial = output, bool(getattr(make, "spatial", False))
        self.frame_shape = (1,) if image is None else image_shape(image)
        if self.spatial and image is None:
            raise ValueError("A convolutional cell needs image=, the rows and columns of a frame.")
        pixels = 1 if self.spatial else math.prod(self.frame_shape)
        with seeded(draw_seed(rng)):
            sizes = zip([pixels, *widths], widths, strict=False)
            self.layers = nn.ModuleList(Layer(make(*size), size[1]) for size in sizes)
            self.readout = Readout(widths[-1], pixels)
            self.dropout = Dropout(dropout) if dropout else nn.Identity()
        self.stackable = all(getattr(layer.cell, "stackable", False) for layer in self.layers)

    def forward(self, frames: Tensor) -> Tensor:
        if frames.shape[2:] != self.frame_shape:
            raise ValueError(
                f"This network takes frames of shape {self.frame_shape}, as (movie, frame, ...), "
                f"but got {tuple(frames.shape)}. Give it and the movies the same image=."
            )
        values = frames.transpose(0, 1)
        values = values[..., None] if self.spatial else values.flatten(2)
        for depth, layer in enumerate(self.layers):
            values = layer(self.dropout(values) if depth else values)
        guess = self.readout(values).transpose(0, 1).reshape(frames.shape)
        return torch.sigmoid(guess) if self.output == "sigmoid" else guess


def _maker(cell: str | CellMaker) -> CellMaker:
    if isinstance(cell, nn.Module):
        raise TypeError("Pass the cell's class, not an instance: each layer makes its own.")
    if cell in (nn.RNN, nn.LSTM, nn.GRU):
        raise TypeError("A cell takes one frame at a time. Use RNNCell, LSTMCell or GRUCell.")
    if callable(cell):
        return cell
    require_choice("cell", str(cell).lower(), list(CELLS))
    return CELLS[cell.lower()]


def _widths(layers: int | None, units: int | Sequence[int]) -> list[int]:
    given = list(units) if isinstance(units, Sequence | np.ndarray) else None
    layers = (len(given) if given else 1) if layers is None else layers
    require_count("layers", layers)
    widths: list = [units] * layers if given is None else given
    if len(widths) != layers:
        raise ValueError(f"units has {len(widths)} widths, but there are {layers} layers.")
    for width in widths:
        require_count("units", width)
    return [int(width) for width in widths]
