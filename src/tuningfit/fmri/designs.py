"""Ready experiments. Each returns a space with one entry per volume, and its `Bold`."""

from typing import Any

import numpy as np

from tuningfit.fmri._bold import Bold
from tuningfit.spaces import Features, Timing, VisualField

__all__ = ["bars", "numerosity", "timing"]


def timing(runs: int = 1, **options: Any) -> tuple[Timing, Bold]:
    """The timing experiment of Harvey et al. (2020): four blocks of 56 volumes at a TR of 2.1 s.

    Duration and period step by 50 ms, together, at a constant duration, at a constant period, and
    through the gaps that those leave. Events rest at a period of 2.1 s between sweeps.

    Parameters
    ----------
    runs : int
        How many runs of 224 volumes.
    **options
        Passed to `Bold`.
    """
    steps = np.arange(1, 21) / 20
    long_rest, short_rest = [(2.0, 2.1)], [(0.05, 2.1)]

    def there_and_back(durations: Any, periods: Any, rest: list[Any]) -> list[Any]:
        sweep = list(np.broadcast(durations, periods))
        return sweep + 8 * rest + sweep[::-1] + 8 * rest

    a, b = (list(zip(steps[:10], p, strict=True)) for p in (steps[18:8:-1], steps[10:]))
    volumes = there_and_back(steps, steps, long_rest) + there_and_back(0.05, steps, short_rest)
    volumes += there_and_back(steps, 1.0, long_rest)
    for sweep, rests in ((a, 3), (b, 3), (b[::-1], 3), (a[::-1], 7)):
        volumes += sweep + rests * short_rest
    duration, period = np.tile(np.transpose(volumes), runs)
    return Timing(duration, period), Bold(2.1, runs=[len(volumes)] * runs, **options)


def numerosity(runs: int = 1, cycles: int = 4, **options: Any) -> tuple[Features, Bold]:
    """Dot patterns of 1 to 7, then 20, then 7 to 1, then 20 again, at a TR of 1.5 s.

    Each small ``numerosity`` lasts 3 volumes and 20 lasts 12, so a cycle has 66.

    Parameters
    ----------
    runs, cycles : int
        How many runs, and how many cycles in each.
    **options
        Passed to `Bold`.
    """
    rising, rest = np.repeat(np.arange(1, 8), 3), np.full(12, 20)
    run = np.tile(np.concatenate([rising, rest, rising[::-1], rest]), cycles)
    return Features(numerosity=np.tile(run, runs)), Bold(1.5, runs=[len(run)] * runs, **options)


def bars(
    runs: int = 1, width: float = 20.0, pixels: int = 100, t_r: float = 1.5, **options: Any
) -> tuple[VisualField, Bold]:
    """A bar that crosses a round field in 8 directions, in 300 volumes.

    The bar is an eighth of the field wide. A sweep takes 30 volumes, and every second one is
    followed by 15 blank ones.

    Parameters
    ----------
    runs : int
        How many runs.
    width : float
        The field's diameter, in degrees.
    pixels : int
        Across the field.
    t_r : float
        Seconds per volume.
    **options
        Passed to `Bold`.
    """
    x = (np.arange(pixels) + 0.5) / pixels * 2 - 1
    y = -x[:, None]
    places = ((np.arange(30) + 0.5) / 15 - 1)[:, None, None]
    sweeps = [
        (abs(x * np.cos(angle) + y * np.sin(angle) - places) < 1 / 8) & (x**2 + y**2 < 1)
        for angle in np.radians([0, 135, 270, 45])
    ]
    sweeps += [sweep[::-1] for sweep in sweeps]
    blank = np.zeros((15, pixels, pixels), dtype=bool)
    run = np.concatenate([part for at in range(0, 8, 2) for part in (*sweeps[at : at + 2], blank)])
    space = VisualField(np.tile(run, (runs, 1, 1)), width=width)
    return space, Bold(t_r, runs=[len(run)] * runs, **options)
