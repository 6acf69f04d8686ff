"""Recurrent cells. Parameters are named and ordered as in `torch.nn.RNNCell`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from tuningfit.networks._scans import ElmanScan, LSTMScan, NormalisedScan

CellMaker = Callable[[int, int], nn.Module]


def _he(*shape: int) -> nn.Parameter:
    return nn.Parameter(nn.init.kaiming_normal_(torch.empty(shape), nonlinearity="relu"))


def _bias(size: int, units: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(size).uniform_(-(units**-0.5), units**-0.5))


class _Dense(nn.Module):
    stackable = True
    gates = 1

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        rows = self.gates * units
        self.weight_ih, self.weight_hh = _he(rows, inputs), _he(rows, units)
        self.bias_ih, self.bias_hh = _bias(rows, units), _bias(rows, units)

    def drive(self, inputs: Tensor) -> Tensor:
        # Flattened, or `torch.vmap` would make a product for every frame.
        drive = (inputs.flatten(0, 1) @ self.weight_ih.T).add_(self.bias_ih + self.bias_hh)
        return drive.unflatten(0, inputs.shape[:2])


class Elman(_Dense):
    scans = True

    def forward(self, inputs: Tensor) -> Tensor:
        return ElmanScan.run(self.drive(inputs), self.weight_hh)


class LSTM(_Dense):
    scans = True
    gates = 4

    def forward(self, inputs: Tensor) -> Tensor:
        return LSTMScan.run(self.drive(inputs), self.weight_hh)


class GRU(_Dense):
    gates = 3

    def forward(self, frame: Tensor, state: Tensor | None) -> Tensor:
        fed = functional.linear(frame, self.weight_ih, self.bias_ih).chunk(3, -1)
        state = torch.zeros_like(fed[0]) if state is None else state
        fed_back = functional.linear(state, self.weight_hh, self.bias_hh).chunk(3, -1)
        reset, keep = (torch.sigmoid(fed[gate] + fed_back[gate]) for gate in (0, 1))
        candidate = torch.tanh(fed[2] + reset * fed_back[2])
        return candidate + keep * (state - candidate)


class IndRNN(nn.Module):
    """Each unit feeds back to itself alone. Normalisation and ReLU are inside the recurrence."""

    stackable = scans = rectifies = True

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.weight_ih, self.weight_hh = _he(units, inputs), nn.Parameter(torch.rand(units))
        self.bias_ih = _bias(units, units)
        self.gain, self.shift = nn.Parameter(torch.ones(units)), nn.Parameter(torch.zeros(units))

    def forward(self, inputs: Tensor) -> Tensor:
        # LayerNorm's subtraction of the mean is linear, so the weights can take it on.
        linear = self.weight_ih, torch.diag_embed(self.weight_hh), self.bias_ih
        centred = (part - part.mean(0) for part in linear)
        return NormalisedScan.run(inputs, *centred, self.gain * len(self.gain) ** 0.5, self.shift)


class Convolutional(nn.Module):
    """An Elman cell whose products are 3 x 3 convolutions. Units are maps, on the last axis."""

    stackable = spatial = True

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.weight_ih, self.weight_hh = _he(units, inputs, 3, 3), _he(units, units, 3, 3)
        self.bias_ih = _bias(units, units)

    def forward(self, frame: Tensor, state: Tensor | None) -> Tensor:
        total = functional.conv2d(frame.movedim(-1, 1), self.weight_ih, self.bias_ih, padding=1)
        if state is not None:
            total = total + functional.conv2d(state.movedim(-1, 1), self.weight_hh, padding=1)
        return total.relu().movedim(1, -1)


CELLS: dict[str, CellMaker] = {
    "elman": Elman,
    "lstm": LSTM,
    "gru": GRU,
    "indrnn": IndRNN,
    "conv": Convolutional,
}


def through_time(cell: nn.Module, inputs: Tensor) -> Tensor:
    """Run a cell over (frame, movie, ...), from an empty state."""
    if getattr(cell, "scans", False):
        return cell(inputs)
    state, outputs = None, []
    for frame in inputs.unbind():
        state = cell(frame, state)
        outputs.append(state if isinstance(state, Tensor) else state[0])
    return torch.stack(outputs)
