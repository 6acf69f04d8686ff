"""Train a network to have the distances that a brain has, region by region and step by step."""

import hashlib
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor, nn

from tuningfit.networks._categories import category_loss
from tuningfit.networks._hooks import caught
from tuningfit.networks._images import Batch, Images, ImageTask
from tuningfit.networks._training import Settings, run
from tuningfit.rsa._distances import distances
from tuningfit.rsa._pairs import reordered
from tuningfit.rsa._readout import FRAME_DIMS, Sites
from tuningfit.rsa._targets import Targets, movie


class _Distances(ImageTask):
    def __init__(
        self, sites: Sites, targets: Targets, category_weight: float, half_life: float
    ) -> None:
        super().__init__(sites.viewing.images, sites.viewing.like)
        self.sites, self.targets = sites, targets
        self.category_weight, self.half_life = category_weight, half_life
        self.frames = np.flatnonzero((sites.places.ravel() >= 0) & targets.known)
        if not len(self.frames):
            raise ValueError("The targets are missing at every frame that the read-out uses.")

    def loss(self, net: Any, batch: Batch, shares: Tensor, elapsed: float) -> Tensor:
        output, activity = caught(net, batch.images, self.sites.viewing.layers)
        pairs, *by_frame = self.targets.between(batch.examples)
        found = torch.stack([distances(p.flatten(0, 1)) for p in self.sites.patterns(activity)], 2)
        found = found[pairs[0], pairs[1]][:, self.sites.places.ravel()[self.frames]]
        wanted, weights = (part[:, self.frames].to(found.dtype) for part in by_frame)
        loss = ((found - wanted).square() * weights).sum() / (weights > 0).sum().clamp(min=1)
        if self.category_weight:
            if output is None:
                raise ValueError("The network returns no logits. Set category_weight=0.")
            weight = self.category_weight * 0.5 ** (elapsed / self.half_life)
            loss = loss + weight * category_loss(output, batch)
        return loss


def train_distances(
    net: nn.Module,
    images: Any,
    targets: xr.DataArray,
    readout: xr.Dataset,
    epochs: int,
    *,
    conditions: ArrayLike | None = None,
    category_weight: float | None = None,
    half_life: float = 10.0,
    variance_floor: float = 0.01,
    workers: int = 0,
    **options: Any,
) -> xr.DataArray:
    """Train a network, in place, so that its correlation distances follow measured RDM movies.

    The loss is the mean, over regions, times and the pairs of images in a batch, of the squared
    error of the distance over the variance of that target frame. A decaying category loss is added.

    Parameters
    ----------
    net : torch.nn.Module
        A `~tuningfit.networks.RecurrentConvNet`, or any module whose layers run once for each step.
    images : Dataset or Tensor
        Each item is an image, or an (image, category) pair. They are loaded batch by batch.
    targets : xarray.DataArray
        Correlation distances over (region, time, stimulus_a, stimulus_b). NaN is masked.
    readout : xarray.Dataset
        From `readout`, for the targets' regions and times.
    epochs : int
        Passes through the images, counting those in a checkpoint.
    conditions : array_like, optional
        For each image, the stimulus whose distances it inherits. Pairs within one are masked. By
        default the images are the stimuli, in the targets' order.
    category_weight : float, optional
        The category loss' first weight. By default 1 if the images have categories, or else 0.
    half_life : float
        The epochs in which that weight halves.
    variance_floor : float
        The least variance of a frame, as a share of the mean over frames.
    workers : int
        Processes that load images, as in `torch.utils.data.DataLoader`.
    **options
        `~tuningfit.networks.train`'s ``batch_size``, ``learning_rate``, ``rng``, ``checkpoint``,
        ``device`` and ``progress``.

    Returns
    -------
    xarray.DataArray
        The mean training loss over (epoch).
    """
    settings, dataset, rdms = (
        Settings.given(epochs, options),
        Images(images, workers),
        movie(targets),
    )
    if not half_life > 0:
        raise ValueError(f"half_life must be above 0, not {half_life!r}.")
    weight = float(dataset.labelled if category_weight is None else category_weight)
    if not 0 <= weight < np.inf:
        raise ValueError(f"category_weight must be 0 or more, not {category_weight!r}.")
    if settings.batch_size < 2:
        raise ValueError("batch_size must be at least 2, since distances are between pairs.")
    sites = Sites(readout, net, dataset, settings.device)
    if "weight" in readout:
        raise ValueError(
            "A fitted read-out has weights, which training does not use. Use rsa.readout."
        )
    for dim in FRAME_DIMS:
        rdms = reordered(rdms, dim, readout.get_index(dim), "The read-out and the targets")
    if rdms.min() < -1e-6 or rdms.max() > 2 + 1e-6:
        raise ValueError(
            "Targets must be correlation distances, from 0 to 2, but run from "
            f"{float(rdms.min()):g} to {float(rdms.max()):g}. Rescale them, all frames alike."
        )
    wanted = Targets(rdms, conditions, len(dataset), variance_floor, settings.device)
    identity = {
        "images": dataset.identity,
        "conditions": hashlib.sha1(wanted.conditions.numpy().tobytes()).hexdigest(),
        "targets": hashlib.sha1(rdms.values.astype("f4").tobytes()).hexdigest(),
        "readout": [[list(site) for site in sites.sites], sites.places.tolist()],
        "loss": [weight, float(half_life), float(variance_floor)],
    }
    task = _Distances(sites, wanted, weight, half_life)
    return run(net, task, [np.arange(len(dataset))], identity, settings)
