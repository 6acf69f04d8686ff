"""Still images from any torch dataset, and what a network's layers do with them."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

from tuningfit.networks._hooks import (
    BATCH_ELEMENTS,
    caught,
    evaluating,
    require_layers,
    working_dtype,
)
from tuningfit.networks._seeding import seeded
from tuningfit.networks._task import Task

_SAMPLED = 64  # items, by whose categories a dataset is recognised
_MOST_IMAGES = 128  # at once, since the layers that are not caught take memory too
_ROUNDING = 1e-5


class Batch(NamedTuple):
    examples: Tensor  # on the CPU
    images: Tensor
    categories: Tensor | None


class Images:
    """A dataset whose items are images, or (image, category) pairs."""

    def __init__(self, dataset: Any, workers: int = 0) -> None:
        indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if not indexed or isinstance(dataset, IterableDataset | str | tuple):
            raise TypeError(
                f"Images are a tensor or a Dataset with a length, not {type(dataset).__name__}. "
                "To give categories, use torch.utils.data.TensorDataset(images, categories)."
            )
        if not len(dataset):
            raise ValueError("There are no images.")
        self.dataset, self.workers = dataset, workers
        places = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLED).astype(int))
        with seeded(0):
            sample, categories = _collated([dataset[place] for place in places.tolist()])
        self.labelled = categories is not None
        known = None if categories is None else categories.tolist()
        self.identity = [len(dataset), list(sample.shape[1:]), known]

    def __len__(self) -> int:
        return len(self.dataset)

    def batches(self, examples: Sequence[Tensor], like: Tensor) -> Iterator[Batch]:
        """Load these sets of indices, on the device and in the dtype of ``like``."""
        lists = [indices.tolist() for indices in examples]
        # A loader seeds its workers from torch's generator, and must not move it otherwise.
        generator = None if self.workers else torch.Generator()
        how: dict[str, Any] = {"num_workers": self.workers, "generator": generator}
        loader = DataLoader(self.dataset, batch_sampler=lists, collate_fn=_collated, **how)
        for indices, (images, categories) in zip(examples, loader, strict=True):
            categories = None if categories is None else categories.to(like.device)
            yield Batch(indices, images.to(like), categories)


def _collated(items: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    """Return a batch's images, and any categories. A text is a name, not a category."""
    rows = [item if isinstance(item, tuple | list) else [item] for item in items]
    kinds = {str(getattr(row[0], "dtype", type(row[0]).__name__)) for row in rows}
    if not all("float" in kind for kind in kinds):
        raise TypeError(
            f"Images must be arrays of floats, as torchvision's ToTensor makes, not {kinds}."
        )
    if len(shapes := {tuple(row[0].shape) for row in rows}) > 1:
        raise ValueError(
            f"Images must have one shape, so resize them. These have {list(shapes)[:3]}."
        )
    images = default_collate([row[0] for row in rows])
    if not images.sum().isfinite():
        raise ValueError("An image holds NaN or infinity.")
    if len(rows[0]) < 2 or isinstance(rows[0][1], str | os.PathLike):
        return images, None
    categories = default_collate([row[1] for row in rows])
    if not isinstance(categories, Tensor) or categories.ndim > 1 or categories.is_floating_point():
        raise TypeError("An image's category must be one whole number, counted from 0.")
    return images, categories.long()


class ImageTask(Task):
    def __init__(self, images: Images, like: Tensor) -> None:
        self.images, self.like = images, like

    def batches(self, examples: Sequence[Tensor]) -> Iterator[Batch]:
        return self.images.batches(examples, self.like)


class Viewing:
    """Iterates over batches, with each layer's output at each of its steps."""

    def __init__(
        self, net: nn.Module, images: Images, layers: Sequence[str], device: torch.device
    ) -> None:
        require_layers(net, layers)
        self.net, self.images, self.layers = net, images, layers
        self.like = torch.zeros((), dtype=working_dtype(net), device=device)
        spread = torch.linspace(0, len(images) - 1, min(len(images), 3)).long()
        with seeded(0):
            ((_, probe),) = self._shown([spread])
        each = sum(step[0].numel() for steps in probe.values() for step in steps)
        self._size = int(np.clip(BATCH_ELEMENTS[device.type] // each, 8, _MOST_IMAGES))

    def driven(self) -> dict[str, list[int]]:
        """Return the steps at which each layer depends on the image."""
        with seeded(0):
            (batch,) = self.images.batches([torch.zeros(1, dtype=torch.long)], self.like)
        noise = np.random.default_rng(0).random((2, *batch.images.shape[1:]))
        with evaluating(self.net, self.like.device):
            activity = self._activity(torch.cat([batch.images, self.like.new_tensor(noise)]))
        return {
            name: [
                n
                for n, step in enumerate(steps)
                if step.std(0).max() > _ROUNDING * step.abs().max()
            ]
            for name, steps in activity.items()
        }

    def __iter__(self) -> Iterator[tuple[Batch, dict[str, list[Tensor]]]]:
        return self._shown(torch.arange(len(self.images)).split(self._size))

    def gathered(self, examples: Tensor) -> dict[str, list[Tensor]]:
        """Return the activity for all these images at once."""
        parts = [activity for _, activity in self._shown(examples.split(self._size))]
        return {
            name: [torch.cat(step) for step in zip(*(part[name] for part in parts), strict=True)]
            for name in self.layers
        }

    def _shown(self, examples: Sequence[Tensor]) -> Iterator[tuple[Batch, dict[str, list[Tensor]]]]:
        with evaluating(self.net, self.like.device):
            for batch in self.images.batches(examples, self.like):
                yield batch, self._activity(batch.images)

    @torch.no_grad()
    def _activity(self, images: Tensor) -> dict[str, list[Tensor]]:
        activity = caught(self.net, images, self.layers)[1]
        for name, steps in activity.items():
            shapes = {tuple(step.shape) for step in steps}
            if len(shapes) != 1 or steps[0].ndim < 2 or len(steps[0]) != len(images):
                raise ValueError(
                    f"{name!r} ran {len(steps)} times on {len(images)} images, with outputs shaped "
                    f"{shapes or ()}. A layer has to return (image, feature, ...) at each step."
                )
            if not math.isfinite(sum(step.sum() for step in steps)):
                raise ValueError(f"The activity of {name or 'the network'!r} is not finite.")
        return activity
