"""The warning about fits that need a look."""


class FitWarning(UserWarning):
    """Some units have no proper fit, and their ``status`` says why; or the HRF's delay has none."""
