"""The loop over epochs, with its progress, checkpoints and guard against divergence."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from tuningfit._files import destination
from tuningfit.fitting.options import progress_bar, require_count, require_share
from tuningfit.fitting.simulate import Rng
from tuningfit.networks._checkpoint import Checkpoint
from tuningfit.networks._cohort import Cohort, Learner, Task, cohorts
from tuningfit.networks._recurrent import RecurrentNet
from tuningfit.networks._seeding import draw_seed

_SAVE_SECONDS = 20
_SKETCH = 32  # weights by which to recognise a network
_RUNAWAY = 1e6  # times the first epoch's loss
Networks = nn.Module | Sequence[nn.Module]


class DivergenceError(FloatingPointError):
    """A loss ran away. The networks keep their weights from the epoch before."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    epochs: int
    batch_size: int
    learning_rate: float
    rng: Rng | Sequence[Rng]
    checkpoint: str | os.PathLike[str] | None
    device: torch.device
    progress: bool | None

    def __post_init__(self) -> None:
        require_count("epochs", self.epochs)
        require_count("batch_size", self.batch_size)
        require_share("learning_rate", self.learning_rate, np.inf)


def as_list(networks: Networks) -> list[nn.Module]:
    nets: list[Any] = list(networks) if _several(networks) else [networks]  # type: ignore[arg-type]
    if not nets or not all(isinstance(net, nn.Module) for net in nets):
        raise TypeError(f"Expected a torch module or a list of them, not {networks!r:.80}.")
    if len(set(nets)) < len(nets):
        raise ValueError("One network is in the list twice. Build each with its own rng.")
    return nets


def per_network(name: str, value: Any, count: int) -> list[Any]:
    """Return a value for each network, from one for all or a list."""
    if not _several(value):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries, but there are {count} networks.")
    return list(value)


def _several(value: Any) -> bool:
    return isinstance(value, list | tuple | range | nn.ModuleList)


def run(
    networks: Networks,
    task: Task,
    examples: Sequence[np.ndarray],
    identity: dict[str, Any],
    settings: Settings,
) -> xr.DataArray:
    """Train each network on its examples. ``identity`` tells this task from others, as JSON."""
    training = _Training(as_list(networks), task, examples, identity, settings)
    bar = progress_bar(settings.epochs, settings.progress, "epoch", len(training.history))
    try:
        with bar:
            while len(training.history) < settings.epochs:
                training.advance()
                bar.set_postfix(loss=f"{training.history[-1].mean():.4g}", refresh=False)
                bar.update()
    finally:
        training.finish()
    coords = {"epoch": np.arange(1, settings.epochs + 1)}
    history = xr.DataArray(np.transpose(training.history), coords, ["network", "epoch"], "loss")
    return history if _several(networks) else history[0]


class _Training:
    def __init__(
        self,
        nets: list[nn.Module],
        task: Task,
        examples: Sequence[np.ndarray],
        identity: dict[str, Any],
        settings: Settings,
    ) -> None:
        self.path = None if settings.checkpoint is None else destination(settings.checkpoint)
        self.job = identity | {
            "networks": [_described(net) for net in nets],
            "batch_size": int(settings.batch_size),
            "learning_rate": float(settings.learning_rate),
        }
        rng = settings.rng
        seeds = list(map(draw_seed, rng)) if _several(rng) else draw_seed(rng)  # type: ignore[arg-type]
        self.seeds = per_network("rng", seeds, len(nets))
        self.first = np.array([_sketch(_weights(net)) for net in nets])
        saved = Checkpoint.load(self.path) if self.path and self.path.exists() else None
        if saved:
            self._require_same(saved, settings)
            self.seeds, self.first = saved.seeds, saved.first
        self.history: list[np.ndarray] = list(saved.history.T) if saved else []
        learners = list(map(Learner, nets, examples, self.seeds))
        how = settings.batch_size, settings.learning_rate, settings.device
        self.groups = cohorts(learners, task, settings.batch_size, settings.device)
        self.cohorts = [Cohort([learners[p] for p in group], task, *how) for group in self.groups]
        for cohort, group in zip(self.cohorts, self.groups, strict=True) if saved else ():
            states = [saved.states[place] for place in group]  # type: ignore[union-attr]
            state = {n: torch.from_numpy(np.stack([s[n] for s in states])) for n in states[0]}
            cohort.restore(state, len(self.history))
        self._keep(self.history)
        self._saved = len(self.history), time.monotonic()

    def advance(self) -> None:
        """Train for one more epoch."""
        epoch = len(self.history) + 1
        steppers = [cohort.epoch(epoch) for cohort in self.cohorts]
        # A GPU overlaps the cohorts' steps, while a CPU's cache prefers one cohort at a time.
        overlap = self.cohorts[0].device.type == "cuda"
        for _ in zip_longest(*steppers) if overlap else map(list, steppers):
            pass
        losses = np.empty(len(self.seeds))
        for cohort, group in zip(self.cohorts, self.groups, strict=True):
            losses[group] = cohort.losses()
        start = self.history[0] if self.history else losses
        diverged = np.flatnonzero(~(losses <= _RUNAWAY * np.maximum(start, 1)) | np.isinf(losses))
        if diverged.size:
            raise DivergenceError(
                f"Training diverged in epoch {epoch}: the loss of network {diverged[0]} is "
                f"{losses[diverged[0]]:g}. All keep their weights from before that epoch. "
                "Try a lower learning_rate."
            )
        self._keep([*self.history, losses])
        if time.monotonic() - self._saved[1] > _SAVE_SECONDS:
            self._save()

    def finish(self) -> None:
        """Hand the last whole epoch to the networks and the checkpoint, however training ended."""
        history, states = self._kept
        for cohort, state in zip(self.cohorts, states, strict=True):
            cohort.restore(state, len(history))
            cohort.publish()
        self._save()

    def _keep(self, history: list[np.ndarray]) -> None:
        self._kept = history, [cohort.state() for cohort in self.cohorts]
        self.history = history

    def _save(self) -> None:
        history, states = self._kept
        if self.path is None or len(history) == self._saved[0]:
            return
        each: list[dict[str, np.ndarray]] = [{} for _ in self.seeds]
        for group, state in zip(self.groups, states, strict=True):
            for name, table in state.items():
                for place, row in zip(group, table.cpu().numpy(), strict=True):
                    each[place][name] = row
        Checkpoint(self.job, self.seeds, self.first, np.transpose(history), each).save(self.path)
        self._saved = len(history), time.monotonic()

    def _require_same(self, saved: Checkpoint, settings: Settings) -> None:
        differing = [name for name, value in self.job.items() if saved.job.get(name) != value]
        if not differing:
            latest = [_sketch(torch.from_numpy(state["weights"])) for state in saved.states]
            if not any(
                np.allclose(self.first, known, atol=1e-5) for known in (saved.first, latest)
            ):
                differing.append("initial weights (build the networks with the same rng)")
            if settings.rng is not None and self.seeds != saved.seeds:
                differing.append("rng")
        if differing:
            raise ValueError(
                f"{self.path} is the checkpoint of another run, which differs in "
                f"{' and '.join(differing)}. Repeat that call, or give another path."
            )
        if saved.history.shape[1] > settings.epochs:
            raise ValueError(
                f"{self.path} is at epoch {saved.history.shape[1]}, past epochs={settings.epochs}. "
                "Ask for at least as many, or give another path."
            )


def _described(net: nn.Module) -> dict[str, Any]:
    """Describe an architecture as JSON, in terms that no new version of torch changes."""
    shapes = {name: list(tensor.shape) for name, tensor in net.state_dict().items()}
    frozen = [name for name, weight in net.named_parameters() if not weight.requires_grad]
    settings = net.settings if isinstance(net, RecurrentNet) else None
    return {"shapes": shapes, "frozen": frozen, "settings": settings}


def _weights(net: nn.Module) -> Tensor:
    trained = [p.detach().flatten().cpu() for p in net.parameters() if p.requires_grad]
    if not trained:
        raise ValueError("This network has no parameter that requires a gradient.")
    return torch.cat(trained)


def _sketch(weights: Tensor) -> np.ndarray:
    return weights[np.linspace(0, len(weights) - 1, _SKETCH).astype(int)].double().numpy()
