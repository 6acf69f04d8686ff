"""Run the study. Run it again after an interruption, and it goes on from there."""

import argparse
import os
from pathlib import Path

from . import meg, recordings, report, teachers
from .students import PRESETS

parser = argparse.ArgumentParser("python -m examples.dynamics", description=__doc__)
parser.add_argument("preset", choices=PRESETS)
parser.add_argument("folder", type=Path, help="for the checkpoints and the report")
parser.add_argument(
    "--data",
    type=Path,
    default=os.environ.get("TUNINGFIT_DATA"),
    help="public recordings; by default TUNINGFIT_DATA",
)
arguments = parser.parse_args()
preset, output = PRESETS[arguments.preset], arguments.folder / "report"
checkpoints = arguments.folder / arguments.preset
for folder in (output, checkpoints):
    folder.mkdir(parents=True, exist_ok=True)

tables, figures = {}, {}
if arguments.data and (arguments.data / "it_dynamics").is_dir():
    figures |= report.it_figures(recordings.it_movies(arguments.data))
if arguments.data and (arguments.data / "objects92").is_dir():
    tables |= report.meg_tables(meg.run(preset, arguments.data, checkpoints))
else:
    print("--data has no objects92, which datasets.fetch downloads, so the MEG is left out.")
simulated = teachers.run(preset, checkpoints)
for name, table in (tables | report.simulation_tables(simulated)).items():
    table.to_csv(output / f"{name}.csv", index=False, float_format="%.3g")
for name, figure in (figures | report.simulation_figures(simulated)).items():
    figure.savefig(output / f"{name}.png", dpi=80)
print(f"The tables and figures are in {output}.")
