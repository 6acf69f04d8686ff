"""Trial tables, spikes, scanner files and stimulus images in, and parameter maps out."""

from tuningfit.io._apertures import read_apertures
from tuningfit.io._confounds import read_confounds
from tuningfit.io._events import read_events
from tuningfit.io._nwb import read_nwb
from tuningfit.io._pynapple import from_pynapple
from tuningfit.io._read import read_bold, read_map
from tuningfit.io._spikes import read_spikes
from tuningfit.io._trials import read_trials
from tuningfit.io._write import write_maps

__all__ = [
    "from_pynapple",
    "read_apertures",
    "read_bold",
    "read_confounds",
    "read_events",
    "read_map",
    "read_nwb",
    "read_spikes",
    "read_trials",
    "write_maps",
]
