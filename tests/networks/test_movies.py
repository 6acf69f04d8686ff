import numpy as np
import pytest

from tuningfit.networks import split_movies, timing_movies, timing_sequence
from tuningfit.spaces import Features, Timing

GRID = Timing.grid()


def text(rows):
    return ["".join(str(int(value)) for value in row) for row in np.atleast_2d(rows)]


def test_frames_and_windows_by_hand():
    movies = timing_movies(Timing([0.1], [0.15]), frames=11)
    assert text(movies) == ["11011011011", "01101101101", "10110110110"]
    assert text(movies.window) == ["00011111100", "00001111110", "00000111000"]


def test_the_thesis_has_2870_movies_and_each_an_event_to_predict():
    movies = timing_movies(GRID, frames=60)
    assert movies.shape == (2870, 60)
    events = movies.window.sum("frame") * 0.05 / movies.period
    np.testing.assert_allclose(events, events.round())
    assert events.min() == pytest.approx(1)
    np.testing.assert_allclose(
        movies.where(movies.window).mean("frame"), movies.duration / movies.period
    )


def test_a_dot_is_drawn_at_each_position():
    movies = timing_movies(Timing([0.05], [0.1]), image=(3, 5), dot=2, positions=[(1, 1), (0, 4)])
    assert movies.dims == ("movie", "frame", "row", "column")
    assert text(movies[0, 0]) == ["01000", "11100", "01000"]
    assert text(movies[3, 1]) == ["00011", "00001", "00000"]
    assert not movies[3, 0].any()
    assert movies.dot_column.values.tolist() == [1, 1, 4, 4]


def test_random_dots_are_seeded_and_whole():
    first, again = (timing_movies(GRID, image=7, dot=3, positions="random", rng=0) for _ in "ab")
    assert first.identical(again)
    assert set(first.max("frame").sum(["row", "column"]).values) == {9}
    assert set(first.dot_row.values) == {1, 2, 3, 4, 5}


def test_a_sequence_has_whole_events_and_keeps_to_the_clock():
    space = Timing([0.05, 0.1, np.nan, 0.05], [0.1, 0.2, np.nan, 0.15])
    movie = timing_sequence(space, seconds=0.32)
    assert text(movie) == ["101010" + "11001100" + "00000" + "100100" + "0"]
    assert text(movie.stimulus) == ["000000" + "11111111" + "22222" + "333333" + "3"]


def test_splits_are_seeded_disjoint_and_can_keep_timings_whole():
    movies = timing_movies(GRID)
    seen, unseen = split_movies(movies, rng=0)
    assert (len(seen), len(unseen)) == (2296, 574)
    assert seen.identical(split_movies(movies, rng=0)[0])
    assert not set((100 * seen.stimulus + seen["shift"]).values) & set(
        (100 * unseen.stimulus + unseen["shift"]).values
    )
    seen, unseen = (set(m.stimulus.values) for m in split_movies(movies, by="stimulus", rng=0))
    assert (len(seen), len(unseen), len(seen & unseen)) == (168, 42, 0)
    twice = timing_movies(Timing([0.05] * 8, [0.1, 0.2, 0.3, 0.4] * 2))
    seen, unseen = split_movies(twice, 0.5, by="stimulus", rng=0)
    assert not set(seen.period.values) & set(unseen.period.values)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (Timing([0.03], [0.1]), {}, "frame_duration"),
        (GRID, {"frames": 59}, "needs 60"),
        (Timing([50], [1000]), {}, "in seconds"),
        (Timing([0.05, np.nan], [0.1, np.nan]), {}, "blank"),
        (Features(x=[1]), {}, "spaces.Timing"),
        (GRID, {"positions": "random"}, "needs image"),
        (GRID, {"image": 4, "positions": [(4, 0)]}, r"to \(3, 3\)"),
        (GRID, {"image": 4, "dot": 5}, "dot must"),
    ],
)
def test_bad_movies_are_named(space, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        timing_movies(space, **options)
