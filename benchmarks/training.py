"""Time training against plain torch loops that take the networks in turn."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.harness import RUNS, run, timed
from benchmarks.workloads import SPACE
from tuningfit import networks
from tuningfit.networks import RecurrentNet, train


class PlainNet(nn.Module):
    """The same architecture from torch's own layers."""

    def __init__(self, cell, layers, units):
        super().__init__()
        self.cells = nn.ModuleList(cell(units if depth else 1, units) for depth in range(layers))
        self.norms = nn.ModuleList(nn.LayerNorm(units) for _ in range(layers))
        self.readout = nn.Linear(units, 1)

    def forward(self, values):
        for depth, (cell, norm) in enumerate(zip(self.cells, self.norms, strict=True)):
            values = norm(cell(functional.dropout(values, 0.2) if depth else values)[0]).relu()
        return self.readout(values)


class PlainIndRNN(nn.Module):
    def __init__(self, layers, units):
        super().__init__()
        self.inputs = nn.ModuleList(nn.Linear(units if n else 1, units) for n in range(layers))
        self.norms = nn.ModuleList(nn.LayerNorm(units) for _ in range(layers))
        self.feedback = nn.Parameter(torch.rand(layers, units))
        self.readout = nn.Linear(units, 1)

    def forward(self, values):
        for linear, norm, feedback in zip(self.inputs, self.norms, self.feedback, strict=True):
            states = [0.0]
            for drive in linear(values).unbind():
                states.append(norm(drive + feedback * states[-1]).relu())
            values = torch.stack(states[1:])
        return self.readout(values).sigmoid()


def plain_loop(nets, movies, batch_size, loss):
    frames = torch.tensor(movies.values.T[..., None], dtype=torch.float32)
    for net in nets:
        adam = torch.optim.Adam(net.parameters())
        for batch in torch.randperm(len(movies)).split(batch_size):
            adam.zero_grad()
            loss(net(frames[:-1, batch]), frames[1:, batch]).backward()
            adam.step()


def race(title, contenders, steps):
    """Print each contender's time for an epoch of its networks, per step and network."""
    runs = [[timed(job)[1] / count for job, count in contenders.values()] for _ in range(RUNS + 1)]
    each = 1e3 * np.median(runs[1:], axis=0) / steps
    for name, milliseconds in zip(contenders, each, strict=True):
        print(f"{title:16}{name:22}{milliseconds:6.2f} ms{milliseconds / each[0]:6.1f} x")


def dense_cells():
    movies = networks.split_movies(networks.timing_movies(SPACE), rng=0)[0]
    peers = {"elman": lambda *sizes: nn.RNN(*sizes, nonlinearity="relu")}
    for cell, peer in (peers | {"lstm": nn.LSTM, "gru": nn.GRU}).items():
        nets = [RecurrentNet(cell, 3, 64, rng=seed) for seed in range(8 if cell in peers else 4)]
        plain = [PlainNet(peer, 3, 64)]
        contenders = {
            f"{len(nets)} at once": (lambda n=nets: train(n, movies, 1, device="cpu"), len(nets)),
            "one at a time": (lambda n=nets: train(n[0], movies, 1, device="cpu"), 1),
            "plain loop": (lambda p=plain: plain_loop(p, movies, 30, functional.mse_loss), 1),
        }
        race(f"{cell} 3 x 64", contenders, 77)


def indrnn():
    movies = networks.split_movies(networks.timing_movies(SPACE, 80), rng=0)[0]
    nets = [RecurrentNet("indrnn", 3, 12, dropout=0, output="sigmoid", rng=s) for s in range(32)]
    how = {"batch_size": 50, "loss": "cross_entropy", "device": "cpu"}
    plain = [PlainIndRNN(3, 12)]
    contenders = {
        "32 at once": (lambda: train(nets, movies, 1, **how), 32),
        "one at a time": (lambda: train(nets[0], movies, 1, **how), 1),
        "plain loop": (lambda: plain_loop(plain, movies, 50, functional.binary_cross_entropy), 1),
    }
    race("indrnn 3 x 12", contenders, 46)


if __name__ == "__main__":
    run(dense_cells, indrnn)
