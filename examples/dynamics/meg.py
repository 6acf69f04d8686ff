"""Score networks on human MEG, with images and subjects both held out."""

from pathlib import Path

import numpy as np
import xarray as xr
from torch.utils.data import TensorDataset

from tuningfit import networks, rsa

from .recordings import objects92
from .students import Jittered, Preset, School, architectures, by_model

MAPS, STEPS, STEP_DURATION = (8, 16, 24), 5, 35  # ms, which puts the windows at steps 2 and 4


def among(rdms: xr.DataArray, stimuli) -> xr.DataArray:
    return rdms.sel(stimulus_a=stimuli, stimulus_b=stimuli)


def category_means(targets: xr.DataArray, categories: np.ndarray, stimuli) -> xr.DataArray:
    """Predict a distance as the mean of the training pairs from the same two categories."""
    sides = {
        side: xr.DataArray(categories[targets[side]], dims=side, name=side + "_kind")
        for side in targets.dims[-2:]
    }
    others = targets.where(targets.stimulus_a != targets.stimulus_b)
    for kind in sides.values():
        others = others.groupby(kind).mean()
    own = categories[stimuli]
    means = others.transpose("region", "time", ...).values[..., own, :][..., own]
    return rsa.from_array(
        means, ["region", "time"], stimuli, region=targets.region, time=targets.time
    )


def run(preset: Preset, data: Path, folder: Path) -> xr.Dataset:
    """Return each held-out subject's scores and the category accuracies, by fold of images."""
    images, categories, rdms = objects92(data, preset.side)
    readout = rsa.readout({"whole head": "layers.2"}, rdms.time, STEP_DURATION)
    folds = []
    for fold in range(preset.image_folds):
        held_out = np.arange(len(images)) % preset.image_folds == fold  # sorted by category
        seen, unseen = np.flatnonzero(~held_out), np.flatnonzero(held_out)
        school = School(
            Jittered(images[seen], categories[seen]), None, preset.updates, folder / f"meg {fold}"
        )

        def untrained(fold=fold):
            return architectures(MAPS, STEPS, 6, rng=fold)

        classifiers = {
            name: school.teach_categories(name, net) for name, net in untrained().items()
        }
        test = TensorDataset(images[unseen], categories[unseen])
        accuracy = {name: networks.accuracy(net, test)[-1] for name, net in classifiers.items()}
        frozen = {f"{name} categories": net for name, net in classifiers.items()}
        frozen["BLT random"] = untrained()["BLT"]
        scores = []
        for half in (0, 1):
            targets = among(rdms[half::2].mean("subject"), seen)
            read = {
                f"{name} distances": (
                    school.teach_distances(f"{name} {half}", net, targets, readout),
                    readout,
                )
                for name, net in untrained().items()
            }
            read |= {
                n: (net, rsa.fit_readout(net, images[seen], targets)) for n, net in frozen.items()
            }
            movies = {
                n: rsa.network_rdms(net, images[unseen], at, unseen)
                for n, (net, at) in read.items()
            }
            movies["category means"] = category_means(targets, categories.numpy(), unseen)
            scores.append(rsa.compare(by_model(movies), among(rdms[1 - half :: 2], unseen)))
        found = rsa.noise_ceiling(among(rdms, unseen)).assign(
            score=xr.concat(scores, "subject").sortby("subject"),
            accuracy=by_model(accuracy).rename(model="network"),
        )
        folds.append(found.squeeze("region", drop=True))
    return xr.concat(folds, "fold")
