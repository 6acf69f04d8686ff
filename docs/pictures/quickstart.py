"""The quickstart's own figure."""

import doctest
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

examples = doctest.DocTestParser().get_examples(Path("../quickstart.md").read_text("utf-8"))
with TemporaryDirectory() as folder, chdir(folder):
    exec("".join(example.source for example in examples), {"print": str})
