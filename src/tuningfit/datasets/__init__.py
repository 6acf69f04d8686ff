"""Public recordings, downloaded when first asked for. They remain their authors' work."""

from tuningfit.datasets._fetch import describe, fetch
from tuningfit.datasets._loaders import retinotopy_7t, spatial_frequency_fmri

__all__ = ["describe", "fetch", "retinotopy_7t", "spatial_frequency_fmri"]
