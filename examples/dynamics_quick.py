"""
Representational dynamics in miniature
======================================

The simulation of :doc:`../dynamics`, with its ``quick`` preset: images of 12 pixels, and a dozen
updates for each network. That shows each step at work, but is too little training to judge by.
"""

import tempfile
from pathlib import Path

from dynamics import report, teachers
from dynamics.students import PRESETS

with tempfile.TemporaryDirectory() as folder:
    found = teachers.run(PRESETS["quick"], Path(folder))
print(found.frames.mean(["session", "subject", "region"]).to_pandas().round(2))

# %%
figures = report.simulation_figures(found)
