import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from tuningfit.networks import (
    RecurrentConvNet,
    accuracy,
    match_parameters,
    record_images,
    train_categories,
)
from tuningfit.networks._seeding import seeded

IMAGES = torch.tensor(np.random.default_rng(0).random((5, 3, 8, 8)), dtype=torch.float32)


def size(net):
    return sum(weight.numel() for weight in net.parameters())


def by_the_formula(net, lateral=1.0, top_down=1.0):
    """Return each step's states, from zeros and with no term left out."""
    history = [[torch.zeros(5, maps, 8 >> n, 8 >> n) for n, maps in enumerate(net.maps)]]
    for _ in range(net.steps):
        last, now = history[-1], []
        for n, layer in enumerate(net.layers):
            z = layer.bottom_up(functional.max_pool2d(last[n - 1], 2) if n else IMAGES)
            if "L" in net.connections:
                z = z + lateral * layer.lateral(last[n])
            if "T" in net.connections and n + 1 < len(last):
                z = z + top_down * layer.top_down(
                    torch.kron(last[n + 1].contiguous(), torch.ones(2, 2))
                )
            if net.connections == "ramping":
                z = z + layer.log_ramp.exp() * last[n]
            now.append(layer.norm(z).relu())
        history.append(now)
    return history[1:]


def assert_follows(net, **gains):
    recorded, expected = record_images(net, IMAGES), by_the_formula(net, **gains)
    for layer in range(3):
        states = torch.stack([step[layer].flatten(1) for step in expected]).movedim(2, 0)
        np.testing.assert_allclose(recorded[layer].dropna("unit"), states.detach(), atol=1e-2)


@pytest.mark.parametrize("connections", ["B", "BL", "BT", "BLT", "ramping"])
def test_activity_follows_the_formula(connections):
    net = RecurrentConvNet(connections, [4, 6, 16], steps=5, rng=0)
    assert_follows(net)
    change = abs(record_images(net, IMAGES).isel(layer=0).diff("step")).max()
    assert (change > 1e-3) == (connections != "B")


def test_inputs_can_be_turned_down_for_a_while():
    net = RecurrentConvNet("BLT", [4, 6, 16], rng=0)
    with net.turned_down(lateral=0.5, top_down=0):
        assert_follows(net, lateral=0.5, top_down=0)
    assert_follows(net)
    with pytest.raises(ValueError, match="no top_down"), RecurrentConvNet("BL").turned_down(1, 0):
        pass


def test_the_papers_networks_match_in_size_and_take_a_step():
    blt, nine, eleven = (RecurrentConvNet.paper(name, rng=0) for name in ("BLT", "B_K9", "B_K11"))
    assert size(blt.layers) == pytest.approx(3.9e6, rel=0.005)
    assert size(nine) == pytest.approx(size(blt), rel=0.005)
    assert size(eleven) == pytest.approx(1.5 * size(blt), rel=0.02)
    assert match_parameters(blt, "ramping").kernel == 9
    images = TensorDataset(functional.interpolate(IMAGES[:1], 96), torch.tensor([564]))
    for net in (blt, nine, eleven):
        before = net.layers[0].bottom_up.weight.clone()
        assert train_categories(net, images, 1).item() == pytest.approx(np.log(565), rel=0.2)
        assert not torch.equal(net.layers[0].bottom_up.weight, before)


def test_maps_match_parameters_finely():
    net = RecurrentConvNet("BLT", [16, 32, 48], steps=7)
    other = match_parameters(net, "BL", vary="maps")
    assert size(other) == pytest.approx(size(net), rel=0.03)
    assert (other.kernel, other.steps) == (3, 7)


class Tinted(torch.utils.data.Dataset):
    """Noise that is drawn on loading, and brighter in the channel of its category."""

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return torch.rand(3, 8, 8) + 0.5 * torch.eye(3)[index % 3, :, None, None], index % 3


@pytest.mark.filterwarnings("ignore:This DataLoader will create|.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_categories_are_learned_from_any_dataset_and_resume(workers, tmp_path):
    whole, resumed = (RecurrentConvNet("BL", [8, 8], categories=3, rng=0) for _ in "ab")
    how, state = {"learning_rate": 0.02, "rng": 0, "workers": workers}, torch.get_rng_state()
    expected = train_categories(whole, Tinted(), 12, **how)
    for epochs in (5, 12):
        history = train_categories(resumed, Tinted(), epochs, checkpoint=tmp_path / "run", **how)
    np.testing.assert_allclose(history, expected, rtol=1e-3)
    assert torch.equal(torch.get_rng_state(), state)
    with seeded(0):
        assert (accuracy(resumed, Tinted()) > 0.9).all()


def test_a_feed_forward_module_has_one_step():
    net = nn.Sequential(nn.Flatten(), nn.Linear(192, 4))
    recorded = record_images(net, IMAGES, "1")
    np.testing.assert_allclose(recorded[0, :, 0], net(IMAGES).T.detach(), atol=1e-5)
    guesses = net(IMAGES).argmax(1)
    guesses[0] = (guesses[0] + 1) % 4
    assert accuracy(net, TensorDataset(IMAGES, guesses)).values.tolist() == [0.8]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (IMAGES, "pairs"),
        ([(image, "cat.png") for image in IMAGES], "whole numbers"),
        ([IMAGES[0], IMAGES[1, :, 1:]], "resize"),
        ((IMAGES, torch.arange(5)), "TensorDataset"),
        (TensorDataset(IMAGES, torch.arange(5)), "enough categories"),
        (TensorDataset(IMAGES.byte(), torch.arange(5)), "floats"),
        (TensorDataset(IMAGES, torch.zeros(5)), "whole number"),
        (TensorDataset(IMAGES.movedim(1, 3), torch.arange(5)), "3 channels"),
    ],
)
def test_bad_images_are_named(images, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train_categories(RecurrentConvNet(categories=2), images, 1)
