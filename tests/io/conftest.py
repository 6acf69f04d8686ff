import pytest


@pytest.fixture
def file(tmp_path):
    """Save text, with its own line endings."""

    def write(text):
        (tmp_path / "table.tsv").write_bytes(text.encode())
        return tmp_path / "table.tsv"

    return write
