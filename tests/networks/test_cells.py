import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tuningfit.networks import RecurrentNet
from tuningfit.networks._cells import CELLS, through_time
from tuningfit.networks._seeding import Dropout, seeded


def random(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape))


def assert_same_function(ours, theirs, inputs, our_weights, their_weights):
    found = []
    for function, weights in ((ours, our_weights), (theirs, their_weights)):
        output = function(inputs.requires_grad_())
        total = (output * random(*output.shape, seed=1)).sum()
        found.append([output, *torch.autograd.grad(total, [inputs, *weights])])
    torch.testing.assert_close(*found, atol=1e-9, rtol=1e-7)


@pytest.mark.parametrize("frames", [1, 9])
@pytest.mark.parametrize(
    ("name", "peer"),
    [("elman", lambda *n: nn.RNN(*n, nonlinearity="relu")), ("lstm", nn.LSTM), ("gru", nn.GRU)],
)
def test_cells_equal_torchs_in_outputs_and_gradients(name, peer, frames):
    with seeded(0):
        cell, peer = CELLS[name](3, 5).double(), peer(3, 5).double()
    peer.load_state_dict({f"{key}_l0": value for key, value in cell.state_dict().items()})
    functions = lambda x: through_time(cell, x), lambda x: peer(x)[0]
    assert_same_function(*functions, random(frames, 4, 3), cell.parameters(), peer.parameters())


def test_indrnn_follows_its_formula():
    with seeded(0):
        cell = CELLS["indrnn"](3, 5).double()
    cell.gain.data, cell.shift.data = 1 + random(5, seed=2) / 3, random(5) / 3

    def formula(inputs):
        states = [0.0]
        for frame in inputs:
            total = frame @ cell.weight_ih.T + cell.weight_hh * states[-1] + cell.bias_ih
            states.append(functional.layer_norm(total, [5], cell.gain, cell.shift).relu())
        return torch.stack(states[1:])

    assert_same_function(cell, formula, random(9, 4, 3), cell.parameters(), cell.parameters())


def test_on_one_pixel_the_convolutional_cell_is_an_elman_cell():
    with seeded(0):
        cell, peer = CELLS["conv"](3, 5).double(), nn.RNN(3, 5, nonlinearity="relu").double()
    peer.weight_ih_l0.data, peer.weight_hh_l0.data = (
        weight.data[..., 1, 1].contiguous() for weight in (cell.weight_ih, cell.weight_hh)
    )
    peer.bias_ih_l0.data, peer.bias_hh_l0.data = cell.bias_ih.data, 0 * cell.bias_ih.data
    inputs = random(6, 4, 3)
    output = through_time(cell, inputs[:, :, None, None])
    torch.testing.assert_close(output[:, :, 0, 0], peer(inputs)[0])


def test_a_convolutional_network_moves_with_the_dot():
    net = RecurrentNet("conv", 2, 4, image=(15, 16), rng=0).eval()
    frames = torch.zeros(2, 2, 15, 16)
    frames[0, 0, 7, 7] = frames[1, 0, 7, 8] = 1
    first, second = net(frames)
    torch.testing.assert_close(first[:, 5:10, 5:10], second[:, 5:10, 6:11])


def test_the_stack_is_cell_norm_relu_and_a_linear_readout():
    net, frames = RecurrentNet("gru", units=[6, 4], rng=0).eval(), random(3, 7, 1).float()
    values = frames
    for layer, sizes in zip(net.layers, [(1, 6), (6, 4)], strict=True):
        peer = nn.GRU(*sizes, batch_first=True)
        peer.load_state_dict({f"{k}_l0": v for k, v in layer.cell.state_dict().items()})
        values = functional.layer_norm(peer(values)[0], sizes[1:]).relu()
    torch.testing.assert_close(net(frames), net.readout(values))


def test_a_users_cell_plugs_in():
    own, built_in = RecurrentNet(nn.LSTMCell, 2, 5, rng=0), RecurrentNet("lstm", 2, 5, rng=1)
    built_in.load_state_dict(own.state_dict())
    frames = random(3, 7, 1).float()
    torch.testing.assert_close(own(frames), built_in(frames))


def test_weights_are_seeded_and_hes_and_leave_torchs_generator_alone():
    state = torch.get_rng_state()
    first, again, other = (RecurrentNet(units=128, rng=s).layers[0].cell for s in (0, 0, 1))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first.weight_hh, again.weight_hh)
    assert not torch.equal(first.weight_hh, other.weight_hh)
    assert first.weight_hh.std().item() == pytest.approx((2 / 128) ** 0.5, rel=0.03)


def test_dropout_is_independent_over_places_and_steps():
    with seeded(0):
        dropout = Dropout(0.2)
    masks = torch.stack([dropout(torch.ones(10, 8, 25)) for _ in range(400)]).flatten(1).numpy()
    assert set(np.unique(masks)) == {0, 1.25}
    assert masks.mean() == pytest.approx(1, abs=0.005)
    for samples in (masks, masks.T[:400]):
        between = np.corrcoef(samples)[np.triu_indices(400, 1)]
        assert between.std() == pytest.approx(samples.shape[1] ** -0.5, rel=0.1)
    assert dropout.eval()(torch.ones(2, 2)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cell": "transformer"}, "cell must be one of"),
        ({"cell": nn.GRUCell(1, 1)}, "not an instance"),
        ({"layers": 0}, "layers must"),
        ({"layers": 3, "units": [4, 4]}, "2 widths"),
        ({"units": 2.5}, "units must"),
        ({"cell": "conv"}, "needs image"),
        ({"dropout": 1}, "dropout must"),
    ],
)
def test_bad_architectures_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        RecurrentNet(**options)
