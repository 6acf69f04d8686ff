"""Tell whether a checkpoint belongs to the run that is about to resume from it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tuningfit.networks._checkpoint import Checkpoint
from tuningfit.networks._cohort import MOMENTS, own_attributes, tensors_of

_PROJECTIONS = 4


def described(net: nn.Module) -> dict[str, Any]:
    """Describe an architecture as JSON."""
    shapes = {name: list(tensor.shape) for name, tensor in net.state_dict().items()}
    frozen = [name for name, weight in net.named_parameters() if not weight.requires_grad]
    settings: dict[str, Any] = {}
    for name, module in net.named_modules():
        if not type(module).__module__.startswith("tuningfit."):  # ours may be renamed
            settings[name] = type(module).__name__
        for key, value in own_attributes(module).items():
            if isinstance(value, int | float | str) and not key.startswith("_"):
                settings[f"{name}:{key}"] = value
    return {"shapes": shapes, "frozen": frozen, "settings": settings}


def sketch(net: nn.Module) -> np.ndarray:
    """Return a few numbers that depend on every weight, but hardly on its rounding."""
    return _projected(sorted(tensors_of(net).values(), key=lambda t: not t.requires_grad))


def _projected(tensors: Iterable[Tensor]) -> np.ndarray:
    flat = torch.cat(
        [t.detach().flatten().cpu().double() for t in tensors if t.is_floating_point()]
    )
    places = torch.arange(len(flat), dtype=flat.dtype)
    return np.array([flat @ torch.cos(places * pace) for pace in range(1, 1 + _PROJECTIONS)])


def require_same(
    saved: Checkpoint,
    path: object,
    job: dict[str, Any],
    first: np.ndarray,
    seeds: list[int] | None,
    epochs: int,
) -> None:
    """Networks may have the weights that the run began with, or those that it has reached."""
    differing = [n for n, value in job.items() if n != "networks" and saved.job.get(n) != value]
    then, now = saved.job["networks"], job["networks"]
    if len(then) != len(now) or not all(map(_alike, then, now)):
        differing.append("networks")
    else:
        latest = [
            _projected(torch.from_numpy(v) for name, v in state.items() if name not in MOMENTS)
            for state in saved.states
        ]
        if not any(np.allclose(first, known, 0, 1e-4) for known in (saved.first, latest)):
            differing.append("initial weights (build the networks with the same rng)")
        if seeds is not None and seeds != saved.seeds:
            differing.append("rng")
    if differing:
        raise ValueError(
            f"{path} is the checkpoint of another run, which differs in "
            f"{' and '.join(differing)}. Repeat that call, or give another path."
        )
    if saved.history.shape[1] > epochs:
        raise ValueError(
            f"{path} is at epoch {saved.history.shape[1]}, past epochs={epochs}. "
            "Ask for at least as many, or give another path."
        )


def _alike(then: dict[str, Any], now: dict[str, Any]) -> bool:
    # A new version of torch may give its modules more settings, or fewer.
    shared = then["settings"].keys() & now["settings"].keys()
    same = all(then["settings"][key] == now["settings"][key] for key in shared)
    return same and all(then[part] == now[part] for part in ("shapes", "frozen"))
