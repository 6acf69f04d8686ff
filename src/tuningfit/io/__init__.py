"""Scanner files, BIDS tables and stimulus images in, and parameter maps out."""

from tuningfit.io._apertures import read_apertures
from tuningfit.io._confounds import read_confounds
from tuningfit.io._events import read_events
from tuningfit.io._read import read_bold, read_map
from tuningfit.io._write import write_maps

__all__ = ["read_apertures", "read_bold", "read_confounds", "read_events", "read_map", "write_maps"]
