import copy

import numpy as np
import pytest
import torch
import xarray as xr
from scipy import optimize
from scipy.spatial.distance import pdist, squareform
from torch import nn
from torch.utils.data import TensorDataset

from tuningfit import rsa
from tuningfit.networks import RecurrentConvNet, record_images

RNG = np.random.default_rng(0)
IMAGES = torch.tensor(RNG.random((12, 3, 4, 4)).repeat(2, 2).repeat(2, 3))
TIMES = np.arange(5, 100, 10)
READOUT = rsa.readout({"V1": "layers.0", "IT": "layers.1"}, TIMES, 20)


def network(seed=0):
    return RecurrentConvNet("BLT", [4, 6], steps=4, categories=3, rng=seed).double()


def targets(count=12):
    values = np.random.default_rng(1).uniform(0.2, 1, (2, 10, count * (count - 1) // 2))
    return rsa.from_array(values, ["region", "time"], region=["V1", "IT"], time=TIMES)


def test_a_networks_movie_has_its_steps_and_masks_the_rest():
    rdms, recorded = rsa.network_rdms(network(), IMAGES, READOUT), record_images(network(), IMAGES)
    shown = rdms.notnull().all(["stimulus_a", "stimulus_b"]).values.astype(int).tolist()
    assert shown == [[1] * 8 + [0] * 2, [0] * 2 + [1] * 6 + [0] * 2]
    expected = squareform(pdist(recorded[1, :, 2].dropna("unit").T, "correlation"))
    np.testing.assert_allclose(rdms.sel(region="IT", time=55), expected, atol=1e-9)


def test_the_loss_by_hand():
    net, wanted, conditions = network(), targets(5), np.arange(12) % 5
    wanted[0, 1] = wanted[0, 1] * 1e-3  # its variance is floored
    wanted[1, 4, 0, 1] = wanted[1, 4, 1, 0] = wanted[0, 2] = np.nan
    variance = (
        np.ma.masked_invalid(wanted.values[..., *np.triu_indices(5, 1)]).var(2).filled(np.nan)
    )
    variance = np.maximum(variance, 0.01 * np.nanmean(variance))[..., None, None]
    errors = (
        rsa.network_rdms(net, IMAGES, READOUT).values
        - wanted.values[..., conditions, :][..., conditions]
    ) ** 2 / variance
    distance_loss = np.nanmean(errors[..., conditions[:, None] != conditions])
    categories = torch.arange(12) % 3
    category_loss = nn.CrossEntropyLoss()(net(IMAGES).mT, categories[:, None].expand(-1, 3)).item()
    shuffled = wanted.isel(region=[1, 0], stimulus_a=[4, 3, 2, 1, 0]).T
    how = {"conditions": conditions, "category_weight": 8, "half_life": 2, "learning_rate": 1e-12}
    history = rsa.train_distances(
        net, TensorDataset(IMAGES, categories), shuffled, READOUT, 3, **how
    )
    expected = distance_loss + category_loss * np.array([8, 8 / 2**0.5, 4])
    np.testing.assert_allclose(history, expected, rtol=1e-5)


def test_a_student_learns_a_teachers_movie_and_resumes(tmp_path):
    wanted, net = rsa.network_rdms(network(1), IMAGES, READOUT), network()
    resumed, how = copy.deepcopy(net), {"learning_rate": 0.02, "rng": 0, "batch_size": 11}
    before = rsa.compare(rsa.network_rdms(net, IMAGES, READOUT), wanted).mean()
    history = rsa.train_distances(net, IMAGES, wanted, READOUT, 200, **how)
    assert before < 0.6 < 0.85 < rsa.compare(rsa.network_rdms(net, IMAGES, READOUT), wanted).mean()
    for epochs in (2, 5):
        again = rsa.train_distances(
            resumed, IMAGES, wanted, READOUT, epochs, checkpoint=tmp_path / "run", **how
        )
    xr.testing.assert_allclose(again, history[:5])
    with pytest.raises(ValueError, match="differs in targets"):
        rsa.train_distances(
            resumed, IMAGES, wanted / 2, READOUT, 5, checkpoint=tmp_path / "run", **how
        )


def parts(net, layer, step):
    """Each map's share of the correlation distances, as (pair, map)."""
    patterns = record_images(net, IMAGES, layer)[0, :, step].values
    patterns = (patterns - patterns.mean(0)) / patterns.std(0) / len(patterns) ** 0.5
    maps = np.split(patterns, net.get_submodule(layer).norm.num_channels)
    return np.column_stack([pdist(one.T, "sqeuclidean") / 2 for one in maps])


def test_a_fitted_readout_recovers_layer_timing_and_weights():
    net, steps, weights = network(), [1, 1, 1, 2, 2, 3, 3, 3, 3, 3], [2, 0, 1, 0.5, 0, 3]
    values = [[parts(net, "layers.1", step) @ weights + 0.1 for step in steps]]
    wanted = rsa.from_array(values, ["region", "time"], region=["IT"], time=TIMES)
    fitted = rsa.fit_readout(net, IMAGES, wanted)
    assert (fitted.layer.item(), fitted.step.values.tolist()) == ("layers.1", [steps])
    np.testing.assert_allclose(fitted.weight[0], weights, atol=1e-4)
    np.testing.assert_allclose(rsa.network_rdms(net, IMAGES, fitted), wanted, atol=1e-5)


def test_fitted_weights_are_scipys_bounded_least_squares_with_gaps():
    net, wanted = network(), targets().isel(region=[0], time=[0, 5, 9])
    wanted[0, 1, 0, 1:5] = wanted[0, 1, 1:5, 0] = np.nan
    fitted = rsa.fit_readout(net, IMAGES, wanted, ["layers.1"]).isel(region=0)
    y = wanted.values[0][:, *np.triu_indices(12, 1)]
    x = np.array([np.c_[parts(net, "layers.1", step), np.ones(66)] for step in fitted.step.values])
    spread, known = np.nanstd(y, 1, keepdims=True), ~np.isnan(y)
    limits = [0] * 6 + [-np.inf], np.inf
    best = optimize.lsq_linear((x / spread[..., None])[known], (y / spread)[known], limits, "bvls")
    np.testing.assert_allclose([*fitted.weight, fitted.offset], best.x, atol=1e-4)
    np.testing.assert_allclose(fitted.loss, np.mean(best.fun**2), rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": targets(5)}, "conditions="),
        ({"targets": targets(5), "conditions": range(12)}, "Image 5 has the condition 5"),
        ({"conditions": [0] * 12}, "No two"),
        ({"targets": 100 * targets()}, "from 0 to 2"),
        ({"targets": targets().expand_dims("subject")}, "Average over subjects"),
        ({"targets": targets()[:, 1:]}, "differ in 'time'"),
        ({"readout": rsa.readout({"V1": "layers.0", "IT": "layers.1"}, TIMES, 0.02)}, "unit"),
        ({"readout": rsa.readout({"V1": "layers.0", "IT": "layer2"}, TIMES, 20)}, "no layer"),
        ({"category_weight": 1}, "pairs"),
        ({"lr": 1}, "no keyword 'lr'"),
    ],
)
def test_bad_distance_learning_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rsa.train_distances(
            **{
                "net": network(),
                "images": IMAGES,
                "targets": targets(),
                "readout": READOUT,
                "epochs": 1,
            }
            | change
        )
