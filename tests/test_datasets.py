import hashlib
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pandas as pd
import pytest

from tuningfit import datasets
from tuningfit.datasets import _fetch

CONTENT = b"onset,speed\n1,2\n"


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Serve one small set on loopback, and return its file there."""
    file = tmp_path / "server" / "lab" / "trials.csv"
    file.parent.mkdir(parents=True)
    file.write_bytes(CONTENT)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "server")
    files = [{"source": "lab/trials.csv", "sha256": hashlib.sha256(CONTENT).hexdigest()}]
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(_fetch, "_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(_fetch, "_catalogue", lambda: {"small": {"files": files}})
        monkeypatch.setenv("TUNINGFIT_DATA", str(tmp_path / "data"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield file
        server.shutdown()


def test_a_set_is_downloaded_once_and_then_needs_no_pooch(published, tmp_path, monkeypatch):
    assert (datasets.fetch("small") / "trials.csv").read_bytes() == CONTENT
    monkeypatch.setitem(sys.modules, "pooch", None)
    assert datasets.fetch("small") == tmp_path / "data" / "small"
    (tmp_path / "data" / "small" / "trials.csv").unlink()
    with pytest.raises(ImportError, match=r"pip install pooch.*\[datasets\]"):
        datasets.fetch("small")


def test_the_default_folder_is_the_users_cache(published, tmp_path, monkeypatch):
    monkeypatch.delenv("TUNINGFIT_DATA")
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache" / name)
    assert (datasets.fetch("small")) == tmp_path / "cache" / "tuningfit" / "small"


@pytest.mark.parametrize(
    ("fault", "message"), [("changed", "does not match"), ("gone", "Cannot download")]
)
def test_a_bad_download_leaves_nothing(fault, message, published, tmp_path):
    published.write_text("other") if fault == "changed" else published.unlink()
    with pytest.raises((ValueError, OSError), match=message):
        datasets.fetch("small")
    assert not list((tmp_path / "data" / "small").iterdir())


def test_a_file_that_the_user_changed_is_kept(published):
    path = datasets.fetch("small") / "trials.csv"
    path.write_text("my edits")
    with pytest.raises(ValueError, match="not the published file"):
        datasets.fetch("small")
    assert path.read_text() == "my edits"


def test_every_set_has_its_credit_and_licence():
    text = " ".join(datasets.describe().split())
    for entry in _fetch._catalogue().values():
        assert all(len(entry[part]) > 9 and entry[part] in text for part in ("credit", "licence"))
    with pytest.raises(ValueError, match=r"Choose from .*v1_direction"):
        datasets.fetch("V1")


def test_the_catalogue_is_that_of_the_collection(data):
    rows = pd.read_csv(data / "origins.tsv", sep="\t").itertuples()
    listed = {(r.file.split("/")[0], f"{r.repository}/{r.commit}/{r.path}", r.sha256) for r in rows}
    sets = _fetch._catalogue().items()
    assert listed == {(n, f["source"], f["sha256"]) for n, entry in sets for f in entry["files"]}
