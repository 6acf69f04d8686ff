"""Movies of a dot that comes and goes, as labelled arrays."""

import math
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from tuningfit._checks import Rng, require_count, require_share
from tuningfit.spaces import Space, Timing

_MOST_BYTES = 4 * 10**9
_LABEL_BYTES = 40  # of a frame's coordinates, and of the temporaries that make them
Image = int | tuple[int, int] | None


def timing_movies(
    space: Timing,
    frames: int | None = None,
    *,
    frame_duration: float = 0.05,
    image: Image = None,
    dot: float = 1,
    positions: ArrayLike | str | None = None,
    rng: Rng = None,
) -> xr.DataArray:
    """Return a movie for every timing and every shift of its phase.

    Frame ``t`` is on when ``(t - shift) % period < duration``, all counted in frames.

    Parameters
    ----------
    space : Timing
        Durations and periods, in whole frames.
    frames : int, optional
        The length of each movie: at least, and by default, three of the longest period.
    frame_duration : float
        In seconds.
    image : int or (int, int), optional
        The rows and columns of a frame. By default it is one pixel.
    dot : float
        The dot's diameter, in pixels.
    positions : array_like or "random", optional
        Centres as (row, column), at each of which every movie is made, or one random centre for
        each movie. By default the middle pixel.
    rng : int or numpy.random.Generator, optional
        For random positions.

    Returns
    -------
    xarray.DataArray
        Zeros and ones over (movie, frame), or (movie, frame, row, column). A movie has the
        coordinates ``stimulus`` (its place in the space), ``duration``, ``period`` and ``shift``.
        ``window`` marks the whole periods after the first that have a next frame to predict.

    Examples
    --------
    >>> movies = timing_movies(Timing(duration=[0.05], period=[0.15]))
    >>> movies.values[1], movies.window.values[1].astype(int)
    (array([0, 1, 0, 0, 1, 0, 0, 1, 0], dtype=uint8), array([0, 0, 0, 0, 1, 1, 1, 0, 0]))
    """
    durations, periods = _in_frames(space, frame_duration)
    if not periods.all():
        raise ValueError(
            f"Stimulus {periods.argmin()} is a blank (NaN), which has no events to show. "
            "Leave it out, or use timing_sequence."
        )
    least = 3 * int(periods.max())
    frames = least if frames is None else frames
    require_count("frames", frames)
    if frames < least:
        raise ValueError(
            f"frames is {frames}, but the longest period needs {least}: one period to reach the "
            "first onset, one to see, and one to predict."
        )
    places = _places(image, positions)
    _require_size(periods.sum() * (1 if places is None else len(places)) * frames, image)
    stimulus = np.repeat(np.arange(len(space)), periods)
    shift = np.arange(len(stimulus)) - (periods.cumsum() - periods)[stimulus]
    duration, period = durations[stimulus, None], periods[stimulus, None]
    since = np.arange(frames) - shift[:, None]
    window = (since >= period) & (since < (frames - 1 - shift[:, None]) // period * period)
    movies = xr.DataArray(
        (since % period < duration).astype(np.uint8),
        dims=["movie", "frame"],
        coords={
            "stimulus": ("movie", stimulus),
            **{name: ("movie", space[name][stimulus]) for name in ("duration", "period")},
            "shift": ("movie", shift),
            "window": (("movie", "frame"), window),
        },
    )
    return _drawn(movies, frame_duration, image, dot, places, rng)


def timing_sequence(
    space: Timing,
    seconds: float = 2.1,
    *,
    frame_duration: float = 0.05,
    image: Image = None,
    dot: float = 1,
    positions: ArrayLike | str | None = None,
    rng: Rng = None,
) -> xr.DataArray:
    """Return one long movie of the timings in order, so that a network's state carries over.

    Each timing is shown for as many whole periods, at least one, as end nearest to when its
    ``seconds`` are due to end. A blank (NaN) stays dark. The other parameters are those of
    `timing_movies`.

    Parameters
    ----------
    space : Timing
        The timings in the order shown, such as one for each volume of a scan.
    seconds : float
        The time allotted to each.

    Returns
    -------
    xarray.DataArray
        Like `timing_movies`, but ``stimulus``, ``duration`` and ``period`` run along ``frame``.
        The window holds all but one last, dark frame.
    """
    durations, periods = _in_frames(space, frame_duration)
    require_share("seconds", seconds, np.inf)
    places, each = _places(image, positions), seconds / frame_duration
    _require_size((periods + each).sum() * (1 if places is None else len(places)), image)
    periods, ends = periods.clip(min=1), [0]
    for count, period in enumerate(periods.tolist(), start=1):
        ends.append(ends[-1] + period * max(1, round((count * each - ends[-1]) / period)))
    stimulus = np.append(np.repeat(np.arange(len(space)), np.diff(ends)), len(space) - 1)
    frame = np.arange(len(stimulus))
    shown = (frame - np.take(ends, stimulus)) % periods[stimulus] < durations[stimulus]
    movies = xr.DataArray(
        (shown & (frame < ends[-1])).astype(np.uint8)[None],
        dims=["movie", "frame"],
        coords={
            "stimulus": ("frame", stimulus),
            **{name: ("frame", space[name][stimulus]) for name in ("duration", "period")},
            "window": (("movie", "frame"), frame[None] < ends[-1]),
        },
    )
    return _drawn(movies, frame_duration, image, dot, places, rng)


def split_movies(
    movies: xr.DataArray, share: float = 0.8, *, by: str | None = None, rng: Rng = None
) -> tuple[xr.DataArray, xr.DataArray]:
    """Split movies at random into those to train on and those to hold out.

    Parameters
    ----------
    movies : xarray.DataArray
        From `timing_movies`.
    share : float
        How much to train on.
    by : str, optional
        A coordinate, such as ``"stimulus"``, whose values are held out whole.
    rng : int or numpy.random.Generator, optional
        Seeds the split.
    """
    require_movies(movies)
    require_share("share", share)
    labels = [str(name) for name, label in movies.coords.items() if label.dims == ("movie",)]
    if by is not None and by not in labels:
        raise ValueError(f"by must be one of the movies' coordinates {labels}, not {by!r}.")
    keys = ["duration", "period"] if by == "stimulus" and "period" in labels else [by or "movie"]
    rows = np.column_stack([movies[key] for key in keys])  # a space may repeat a timing
    values, group = np.unique(rows, return_inverse=True, axis=0)
    count = round(share * len(values))
    if not 0 < count < len(values):
        raise ValueError(f"A share of {share} of {len(values)} leaves one side empty.")
    chosen = np.random.default_rng(rng).permutation(len(values))[group.ravel()] < count
    return movies.isel(movie=chosen), movies.isel(movie=~chosen)


def require_movies(movies: Any, *labels: str) -> None:
    """Check for an array of movies that has these coordinates."""
    if not isinstance(movies, xr.DataArray) or movies.dims[:2] != ("movie", "frame"):
        given = f"dims {movies.dims}" if hasattr(movies, "dims") else type(movies).__name__
        raise TypeError(
            f"Movies are a DataArray over (movie, frame, ...), as from timing_movies, not {given}. "
            "To take one, keep its dim: movies.isel(movie=[0])."
        )
    if not len(movies) or movies.sizes["frame"] < 2:
        raise ValueError(f"These movies are empty, or have no next frame: {dict(movies.sizes)}.")
    if movies.dtype.kind not in "biuf" or not np.isfinite(movies.values.sum()):
        raise ValueError("Movies must hold real numbers, and no NaN or infinity.")
    if missing := [label for label in labels if label not in movies.coords]:
        raise ValueError(f"These movies lack the coordinates {missing} that timing_movies gives.")


def as_frames(movies: xr.DataArray) -> np.ndarray:
    """Return the values as networks take them, where a lone pixel has an axis too."""
    return np.ascontiguousarray(movies.values if movies.ndim > 2 else movies.values[..., None])


def image_shape(image: Any) -> tuple[int, int]:
    sides = tuple(image) if np.ndim(image) else (image, image)
    if len(sides) != 2:
        raise ValueError(f"image must be a side or (rows, columns), not {image!r}.")
    for side in sides:
        require_count("A side of image", side)
    return int(sides[0]), int(sides[1])


def _in_frames(space: Space, frame_duration: float) -> np.ndarray:
    """Return durations and periods as counts of frames, which are 0 for a blank."""
    if not isinstance(space, Timing):
        raise TypeError(f"Movies need a spaces.Timing, not {type(space).__name__}.")
    require_share("frame_duration", frame_duration, np.inf)
    seconds = np.array([space["duration"], space["period"]])
    exact = np.where(np.isnan(seconds).any(0), 0, seconds / frame_duration)
    uneven = (np.abs(exact - exact.round()) > 1e-6 * exact).any(0)
    if uneven.any():
        duration, period = seconds[:, uneven.argmax()]
        raise ValueError(
            f"Stimulus {uneven.argmax()} (duration {duration:g}, period {period:g}) is not in "
            f"whole frames of {frame_duration:g} s. Set frame_duration= to a common divisor."
        )
    return exact.round().astype(int)


def _require_size(frames: float, image: Image) -> None:
    size = float(frames) * (_LABEL_BYTES + math.prod(image_shape(1 if image is None else image)))
    if size > _MOST_BYTES:
        raise ValueError(
            f"These movies would take {size / 1e9:.0f} GB, and the limit is 4. "
            "Check that the timings are in seconds, or use fewer of them or a smaller image."
        )


def _places(image: Image, positions: ArrayLike | str | None) -> np.ndarray | None:
    """Return the centres (place, 2) at which every movie is made, or None for random ones."""
    if image is None and positions is not None:
        raise ValueError("positions needs image=, since one pixel has only one position.")
    last = np.subtract(image_shape(1 if image is None else image), 1)
    if isinstance(positions, str) and positions == "random":
        return None
    places = np.atleast_2d(last // 2 if positions is None else positions)
    pairs = places.dtype.kind in "iuf" and places.shape[1:] == (2,) and len(places)
    if not (pairs and ((places >= 0) & (places <= last)).all()):
        raise ValueError(
            f"positions must be 'random', or (row, column) pairs from (0, 0) to "
            f"{tuple(last.tolist())}, not {positions!r}."
        )
    return places


def _drawn(
    movies: xr.DataArray,
    frame_duration: float,
    image: Image,
    dot: float,
    places: np.ndarray | None,
    rng: Rng,
) -> xr.DataArray:
    """Give one-pixel movies their times, and their dot if there is an image."""
    movies = movies.assign_coords(time=("frame", frame_duration * np.arange(movies.shape[1])))
    shape = image_shape(1 if image is None else image)
    if not 1 <= dot <= min(shape):
        raise ValueError(
            f"dot must be from 1 to {min(shape)} pixels, the side of image=, not {dot!r}."
        )
    if image is None:
        return movies
    if places is None:
        margin = min(int(dot / 2), (min(shape) - 1) // 2)
        ends = np.subtract(shape, margin)
        places = np.random.default_rng(rng).integers(margin, ends, (len(movies), 2))
    else:
        count = len(movies)
        movies = movies.isel(movie=np.tile(np.arange(count), len(places)))
        places = places.repeat(count, axis=0)
    distance = np.hypot(*(np.indices(shape)[:, None] - places.T[..., None, None]))
    # A small dot between pixels lights the nearest ones.
    dots = distance <= distance.min((1, 2), keepdims=True).clip(min=dot / 2)
    movies = movies * xr.DataArray(dots.astype(np.uint8), dims=["movie", "row", "column"])
    return movies.assign_coords(dot_row=("movie", places[:, 0]), dot_column=("movie", places[:, 1]))
