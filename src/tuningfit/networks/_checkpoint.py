"""The state of a training run on disk: NumPy's npz, with no pickle in it."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tuningfit._files import replacing

CHECKPOINT_VERSION = 1


class Checkpoint(NamedTuple):
    job: dict[str, Any]  # what has to be the same on resuming
    seeds: list[int]  # of each network's batches
    first: np.ndarray  # (network, number): a sketch of the weights that training began with
    history: np.ndarray  # (network, epoch)
    states: list[dict[str, np.ndarray]]

    def save(self, path: Path) -> None:
        about = {"checkpoint_version": CHECKPOINT_VERSION, "job": self.job, "seeds": self.seeds}
        arrays: dict[str, Any] = {"first": self.first, "history": self.history}
        for place, state in enumerate(self.states):
            arrays |= {f"{place}/{name}": values for name, values in state.items()}
        with replacing(path) as draft, draft.open("wb") as file:
            np.savez(file, about=json.dumps(about).encode(), **arrays)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
                if stored.zip is None or stored.zip.testzip():
                    raise ValueError("a checksum fails")
                about = json.loads(stored["about"].item())
                if (version := about["checkpoint_version"]) <= CHECKPOINT_VERSION:
                    return cls._unpack(about, stored)
        except (
            ValueError,
            KeyError,
            TypeError,
            EOFError,
            RuntimeError,
            zipfile.BadZipFile,
        ) as error:
            raise ValueError(
                f"{path} is damaged, or is not a tuningfit checkpoint ({error}). "
                "It is untouched: move it away, or give another path."
            ) from None
        raise ValueError(
            f"{path} has checkpoint version {version}, but this tuningfit reads up to "
            f"{CHECKPOINT_VERSION}. Upgrade tuningfit."
        )

    @classmethod
    def _unpack(cls, about: dict[str, Any], stored: Mapping[str, np.ndarray]) -> "Checkpoint":
        states: list[dict[str, np.ndarray]] = [{} for _ in about["seeds"]]
        for key in stored:
            place, _, name = key.partition("/")
            if name:
                states[int(place)][name] = stored[key]
        return cls(about["job"], about["seeds"], stored["first"], stored["history"], states)
