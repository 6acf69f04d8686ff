import os
from pathlib import Path

import hypothesis
import numpy as np
import pytest

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=12, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data():
    if "TUNINGFIT_DATA" not in os.environ:
        pytest.skip("TUNINGFIT_DATA does not name a folder of public recordings")
    return Path(os.environ["TUNINGFIT_DATA"])
