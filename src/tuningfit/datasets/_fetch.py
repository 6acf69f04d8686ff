"""Find, download and check the files of the catalogue."""

import hashlib
import os
import textwrap
import tomllib
from functools import cache
from importlib import resources
from pathlib import Path, PurePosixPath
from typing import Any

from tuningfit._extras import require

_HOST = "https://raw.githubusercontent.com"


@cache
def _catalogue() -> dict[str, Any]:
    return tomllib.loads((resources.files(__package__) / "catalogue.toml").read_text("utf-8"))


def _entry(name: str) -> dict[str, Any]:
    if name not in _catalogue():
        raise ValueError(f"There is no data set {name!r}. Choose from {list(_catalogue())}.")
    return _catalogue()[name]


def describe(name: str | None = None) -> str:
    """Say what a data set holds, whom to credit, and under what licence it stands.

    Parameters
    ----------
    name : str, optional
        By default, every set.
    """
    if name is None:
        return "\n\n".join(map(describe, _catalogue()))
    entry = _entry(name)
    files = ", ".join(PurePosixPath(file["source"]).name for file in entry["files"])
    parts = {
        name: entry["about"],
        "Credit": entry["credit"],
        "Licence": entry["licence"],
        "Files": files,
    }
    return "\n".join(
        textwrap.fill(f"{k}: {v}", 88, subsequent_indent="  ") for k, v in parts.items()
    )


def fetch(name: str) -> Path:
    """Return the folder of a data set, once every file is there and matches its checksum.

    The folder is in ``TUNINGFIT_DATA`` if that environment variable is set, and otherwise in the
    user's cache. Only files that are missing are downloaded, which needs pooch.

    Parameters
    ----------
    name : str
        One of those that `describe` lists.
    """
    files = _entry(name)["files"]
    root = os.environ.get("TUNINGFIT_DATA") or require("pooch").os_cache("tuningfit")
    folder = Path(root).expanduser() / name
    for file in files:
        path, url = folder / PurePosixPath(file["source"]).name, f"{_HOST}/{file['source']}"
        if not path.exists():
            _download(url, file["sha256"], path)
        elif hashlib.sha256(path.read_bytes()).hexdigest() != file["sha256"]:
            raise ValueError(f"{path} is not the published file. Move it away to download that.")
    return folder


def _download(url: str, checksum: str, path: Path) -> None:
    try:
        require("pooch").retrieve(url, f"sha256:{checksum}", path.name, path.parent)
        path.chmod(path.parent.stat().st_mode & 0o666)  # pooch leaves it to its owner alone
    except OSError as error:
        raise OSError(
            f"Cannot download {url} to {path}: {error}\nPut the file there yourself, or set "
            "TUNINGFIT_DATA to a folder that has it or can be written to."
        ) from error
