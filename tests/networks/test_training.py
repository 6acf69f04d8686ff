import copy
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn

from tuningfit.networks import (
    DivergenceError,
    RecurrentNet,
    _cohort,
    evaluate,
    split_movies,
    timing_movies,
    train,
)
from tuningfit.networks._seeding import seeded
from tuningfit.spaces import Timing

SPACE = Timing.grid(longest=0.25)
MOVIES = timing_movies(SPACE)  # 55 of them


def weights(*nets):
    return torch.cat([p.detach().flatten() for net in nets for p in net.parameters()])


def small(seed=0, cell="elman", **options):
    return RecurrentNet(cell, 2, 6, rng=seed, **options)


class Leaky(nn.Module):
    stackable = True

    def __init__(self, inputs, units, leak=0.5):
        super().__init__()
        self.linear, self.leak = nn.Linear(inputs, units), leak

    def forward(self, frame, state):
        return self.linear(frame) + (0 if state is None else self.leak * state)


class Plain(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        with seeded(0):
            self.rnn, self.out = nn.GRU(1, 6, batch_first=batch_first), nn.Linear(6, 1)

    def forward(self, frames):
        return self.out(nn.functional.dropout(self.rnn(frames)[0], 0.1, self.training))


@pytest.mark.parametrize("loss", ["mse", "cross_entropy"])
def test_steps_are_those_of_a_plain_adam_loop(loss):
    net = small(dropout=0, output="sigmoid").double()
    peer, frames = copy.deepcopy(net), torch.tensor(MOVIES.values[..., None]).double()
    history = train(net, MOVIES, 10, batch_size=55, learning_rate=0.01, loss=loss)
    adam, losses = torch.optim.Adam(peer.parameters(), 0.01), []
    criterion = nn.MSELoss() if loss == "mse" else nn.BCELoss()
    for _ in range(10):
        adam.zero_grad()
        losses.append(criterion(peer(frames[:, :-1]), frames[:, 1:]))
        losses[-1].backward()
        adam.step()
    np.testing.assert_allclose(history, torch.stack(losses).detach(), rtol=1e-5)
    torch.testing.assert_close(weights(net), weights(peer), atol=1e-5, rtol=0)


@pytest.mark.parametrize("cell", ["elman", "lstm", "gru", "indrnn", "conv", Leaky, nn.GRUCell])
def test_together_each_takes_the_first_50_steps_that_it_would_alone(cell):
    image = 2 if cell == "conv" else None
    movies = timing_movies(SPACE, image=image, positions=image and "random", rng=0)
    own = [movies[:50], movies[3:49], movies]
    together, alone = ([small(s, cell, image=image).double() for s in range(3)] for _ in "ab")
    history = train(together, own, 10, batch_size=11, rng=[4, 5, 6])
    for net, some, seed, losses in zip(alone, own, [4, 5, 6], history, strict=True):
        np.testing.assert_allclose(train(net, some, 10, batch_size=11, rng=seed), losses, rtol=1e-6)
    torch.testing.assert_close(weights(*together), weights(*alone), atol=1e-6, rtol=0)


def test_unlike_networks_and_one_timing_networks_train_in_one_call():
    def build():
        slow = small(2, lambda *sizes: Leaky(*sizes, leak=0.9))
        return [small(0), small(1), small(2, Leaky), slow, small(3, "lstm"), Plain()]

    own = [MOVIES.isel(movie=MOVIES.stimulus == stimulus) for stimulus in (1, 4, 3, 3, 2, 7)]
    together, alone = build(), build()
    train(together, own, 50, rng=0)
    for net, some in zip(alone, own, strict=True):
        train(net, some, 50, rng=0)
    torch.testing.assert_close(weights(*together), weights(*alone), atol=2e-4, rtol=0)


def test_hooks_stay_with_their_network():
    nets, plain = [small(), small(), small()], small()
    nets[0].layers[0].register_forward_hook(lambda module, inputs, output: 0 * output)
    nets[2].readout.weight.register_hook(lambda gradient: 0 * gradient)
    history = train(nets, MOVIES, 3, rng=np.zeros(3, int))
    np.testing.assert_allclose(history[1], train(plain, MOVIES, 3, rng=0), rtol=1e-5)
    assert torch.equal(weights(nets[0].layers[0]), weights(small().layers[0]))
    assert torch.equal(nets[2].readout.weight, small().readout.weight)


def test_training_is_seeded_and_leaves_torch_and_frozen_weights_alone():
    nets, state = [Plain(), Plain(), Plain()], torch.get_rng_state()
    nets[2].out.requires_grad_(False)
    with torch.no_grad():
        first, again, other = (
            train(n, MOVIES, 2, rng=s) for n, s in zip(nets, (0, 0, 1), strict=True)
        )
    xr.testing.assert_allclose(first, again)
    assert not first.equals(other)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(nets[2].out.weight, Plain().out.weight)


@pytest.mark.parametrize("cell", ["elman", "lstm"])
def test_a_trained_network_predicts_held_out_onsets_and_offsets(cell):
    seen, unseen = split_movies(timing_movies(SPACE, 24), rng=0)
    net = RecurrentNet(cell, 1, 48, rng=0)
    train(net, seen, 200, batch_size=15, learning_rate=0.005, rng=0)
    errors = evaluate(net, unseen).mean()
    assert errors.loss < 0.25 * errors.copy_loss
    assert max(errors.onset_loss, errors.offset_loss) < 0.25 * errors.copy_loss / 2


KILLED = """
import os, sys
from tests.networks.test_training import *
from tuningfit.networks import _cohort, _training
_training._SAVE_SECONDS, step = 0, _cohort.Cohort.losses
calls = iter(range(99))
_cohort.Cohort.losses = lambda self: os._exit(9) if next(calls) == 7 else step(self)
train([small(0), small(1), Plain()], MOVIES, 6, rng=0, checkpoint=sys.argv[1])
"""


def test_a_killed_run_resumes_to_the_same_result(tmp_path, pytestconfig):
    path = tmp_path / "run.npz"
    killed = subprocess.run([sys.executable, "-c", KILLED, path], cwd=pytestconfig.rootpath)
    assert killed.returncode == 9
    with np.load(path, allow_pickle=False) as stored:
        assert stored["history"].shape == (3, 3)
    whole, resumed = ([small(0), small(1), Plain()] for _ in "ab")
    expected = train(whole, MOVIES, 6, rng=0)
    xr.testing.assert_identical(train(resumed, MOVIES, 6, rng=0, checkpoint=path), expected)
    assert torch.equal(weights(*resumed), weights(*whole))


def test_an_interrupt_keeps_the_last_whole_epoch_and_the_same_network_goes_on(
    tmp_path, monkeypatch
):
    net, three, five, path = small(), small(), small(), tmp_path / "run"
    train(three, MOVIES, 3, rng=0), train(five, MOVIES, 5, rng=0)
    calls, losses = iter(range(99)), _cohort.Cohort.losses

    def interrupted(cohort):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return losses(cohort)

    monkeypatch.setattr(_cohort.Cohort, "losses", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(net, MOVIES, 5, rng=0, checkpoint=path)
    assert torch.equal(weights(net), weights(three))
    train(net, MOVIES, 5, checkpoint=path)
    assert torch.equal(weights(net), weights(five))


def test_a_checkpoint_of_version_1_opens(tmp_path):
    path = tmp_path / "run.npz"
    path.write_bytes(Path(__file__).with_name("checkpoint_1.npz").read_bytes())
    history = train(small(), MOVIES, 4, rng=0, checkpoint=path)
    # How the run that wrote it went on. A fresh one has other dropout under some versions of torch.
    np.testing.assert_allclose(history, [0.42243, 0.415463, 0.392438, 0.364096], rtol=1e-4)


def nudged():
    net = small()
    net.layers[1].cell.bias_hh.data[3] += 0.01
    return net


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"networks": nudged()}, "initial weights"),
        ({"networks": small(dropout=0.5)}, "networks"),
        ({"networks": small(1)}, "initial weights"),
        ({"networks": small(cell="gru")}, "networks"),
        ({"movies": MOVIES[1:]}, "movies"),
        ({"learning_rate": 0.1}, "learning_rate"),
        ({"rng": 1}, "rng"),
        ({"epochs": 1}, "past epochs=1"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(change, message, tmp_path):
    job = {"movies": MOVIES, "epochs": 2, "rng": 0, "checkpoint": tmp_path / "run.npz"}
    train(small(), **job)
    before = job["checkpoint"].read_bytes()
    with pytest.raises(ValueError, match=message):
        train(**{"networks": small()} | job | change)
    assert job["checkpoint"].read_bytes() == before


def test_a_checkpoint_tells_users_cells_apart(tmp_path):
    tanh, relu = (small(0, partial(nn.RNNCell, nonlinearity=kind)) for kind in ("tanh", "relu"))
    train(tanh, MOVIES, 1, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="networks"):
        train(relu, MOVIES, 1, checkpoint=tmp_path / "run")


def test_damaged_foreign_and_newer_checkpoints_are_named(tmp_path):
    path = tmp_path / "run.npz"
    train(small(), MOVIES, 1, checkpoint=path)
    for write, message in [
        (lambda: path.write_bytes(path.read_bytes()[:900]), "damaged"),
        (lambda: torch.save(small().state_dict(), path), "not a tuningfit"),
        (lambda: np.savez(path, about=np.array([{}])), "not a tuningfit"),
        (lambda: np.savez(path, about=json.dumps({"checkpoint_version": 99})), "Upgrade"),
    ]:
        write()
        with pytest.raises(ValueError, match=message):
            train(small(), MOVIES, 1, checkpoint=path)


def test_divergence_stops_with_finite_weights():
    nets = [small(0), small(1)]
    with pytest.raises(DivergenceError, match=r"epoch \d.*lower learning_rate"):
        train(nets, MOVIES, 20, learning_rate=1e4, rng=0)
    assert weights(*nets).isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([small()] * 2, MOVIES, 1), {}, "twice"),
        (([small(), small()], [MOVIES], 1), {}, "1 entries"),
        ((small(), MOVIES.values, 1), {}, "DataArray"),
        ((small(), MOVIES.where(MOVIES.window), 1), {}, "NaN"),
        ((small(), MOVIES, 0), {}, "epochs must"),
        ((small(), MOVIES, 1), {"loss": "cross_entropy"}, "sigmoid"),
        ((small(), MOVIES, 1), {"checkpoint": "no/such/run.npz"}, "no folder"),
        (
            (nn.Sequential(nn.Threshold(9, 2), nn.PReLU()), MOVIES, 1),
            {"loss": "cross_entropy"},
            "0 to 1",
        ),
        ((Plain(batch_first=False), MOVIES, 1), {}, "batch_first"),
        ((nn.GRU(1, 4, batch_first=True), MOVIES, 1), {}, "next frame for each"),
    ],
)
def test_bad_training_is_named(arguments, options, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        train(*arguments, **options)
