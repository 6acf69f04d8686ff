import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn

import tuningfit as tfit
from tuningfit.networks import (
    RecurrentNet,
    evaluate,
    predict_frames,
    record,
    timing_movies,
    timing_sequence,
)
from tuningfit.networks._seeding import seeded
from tuningfit.spaces import Timing

SPACE = Timing([0.1, 0.05, 0.05], [0.15, 0.05, 0.2])
MOVIES = timing_movies(SPACE, frames=12)


class Probe(nn.Module):
    """Its units are the pixel, a constant and the frame's number. It guesses no change."""

    def __init__(self):
        super().__init__()
        self.units = nn.Identity()

    def forward(self, frames):
        ones = torch.ones_like(frames)
        return self.units(torch.cat([frames, ones, ones.cumsum(1) - 1], 2))[..., :1]


def test_responses_per_event_second_and_movie_by_hand():
    event, second, movie = (
        record(Probe(), MOVIES, "units", per=per)[0] for per in ("event", "second", "movie")
    )
    assert event.dims == ("unit", "repeat", "stimulus")
    np.testing.assert_allclose(event[:2], [[[2, 1, 1]] * 2, [[3, 1, 4]] * 2], rtol=1e-6)
    # At a period of 3, shifts 0, 1 and 2 have the windows 3-8, 4-9 and 5-10, of two events each.
    np.testing.assert_allclose(event[2, :, 0], [(33 + 45) / 4, 39 / 2], rtol=1e-6)
    np.testing.assert_allclose(event[2, :, 1], 5.5, rtol=1e-6)  # one shift serves both halves
    np.testing.assert_allclose(second[1], 20, rtol=1e-6)
    np.testing.assert_allclose(movie[:, 0], [[2 / 3, 1, 1 / 4], [1] * 3, [5.5] * 3], rtol=1e-6)


def test_a_users_window_may_be_whole_numbers_or_the_same_for_all_movies():
    numbers = MOVIES.assign_coords(window=MOVIES.window.astype(int).T)
    xr.testing.assert_allclose(*(record(Probe(), m, "units") for m in (numbers, MOVIES)))
    late = MOVIES.assign_coords(window=MOVIES.time > 0.32)
    np.testing.assert_allclose(
        record(Probe(), late, "units", per="second")[0, 2], 9 * 20, rtol=1e-6
    )
    np.testing.assert_allclose(evaluate(Probe(), late).copy_loss, [2, 0, 2], rtol=1e-6)


def test_an_overflow_is_an_error():
    net = RecurrentNet(units=4, rng=0)
    net.layers[0].cell.weight_hh.data.fill_(1e4)
    with pytest.raises(ValueError, match="not finite from frame"):
        record(net, MOVIES)


def test_the_readout_can_be_recorded():
    net = RecurrentNet(units=12, rng=0)
    course = record(net, MOVIES, ["readout", "layers.0"], per="frame")[0, 0]
    np.testing.assert_allclose(course, predict_frames(net, MOVIES))


class ChannelsFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = nn.Conv1d(1, 12, 1)

    def forward(self, frames):
        return self.filters(frames.mT)


def test_a_half_without_movies_is_missing():
    some = MOVIES.isel(movie=[0, 2, 5])
    assert record(Probe(), some, "units")[0, 0].isnull().values.tolist() == [[0, 1], [1, 0]]


def test_a_sequence_carries_the_state_over():
    movie = timing_sequence(Timing([0.05, np.nan, 0.1], [0.1, np.nan, 0.2]), seconds=0.2)
    responses = record(Probe(), movie, "units")[0, :, 0]
    expected = [[1, np.nan, 2], [2, np.nan, 4], [6 / 2, np.nan, 8 + 9 + 10 + 11]]
    np.testing.assert_allclose(responses, expected, rtol=1e-6)


def test_errors_by_hand():
    class Dark(nn.Module):
        def forward(self, frames):
            return 0.5 * frames

    errors = evaluate(Dark(), MOVIES)
    np.testing.assert_allclose(errors.copy_loss, [2, 0, 2], rtol=1e-6)
    np.testing.assert_allclose(errors.onset_loss, [1, 0, 1], rtol=1e-6)
    np.testing.assert_allclose(errors.offset_loss, [0.25, 0, 0.25], rtol=1e-6)
    np.testing.assert_allclose(errors.loss, [1.5, 0.25, 1.25], rtol=1e-6)
    xr.testing.assert_allclose(predict_frames(Dark(), MOVIES), 0.5 * MOVIES)


class Layouts(nn.Module):
    """One function, called in each way that a module may be."""

    def __init__(self):
        super().__init__()
        self.ways = nn.ModuleDict(
            {way: nn.Identity() for way in ("whole", "turned", "flat", "each")}
        )
        self.rnn, self.unused = nn.GRU(1, 3, batch_first=True), nn.Identity()

    def forward(self, frames):
        values = self.rnn(frames)[0]
        self.ways["turned"](values.transpose(0, 1))
        self.ways["flat"](values.flatten(0, 1))
        for frame in values.unbind(1):
            self.ways["each"](frame)
        return self.ways["whole"](values).relu_()


@pytest.mark.parametrize("count", [1, 8, 12])
def test_any_module_records_by_layer_name(count):
    with seeded(0):
        net = Layouts()
    movies = MOVIES.isel(movie=np.arange(count) % 8)
    courses = record(net, movies, ["rnn", *(f"ways.{way}" for way in net.ways)], per="frame")
    expected = net.rnn(torch.tensor(movies.values[..., None]).float())[0].detach()
    assert courses.dims == ("layer", "unit", "movie", "frame")
    np.testing.assert_allclose(courses, expected.movedim(2, 0).expand(5, -1, -1, -1), atol=1e-3)


def test_recording_has_dropout_off_and_leaves_the_network_as_it_was():
    net = RecurrentNet(units=[5, 3], rng=0)
    net.readout.eval()
    before = [module.training for module in net.modules()], net.dropout.key.item()
    first = record(net, MOVIES)
    xr.testing.assert_allclose(first, record(net, MOVIES))
    assert ([module.training for module in net.modules()], net.dropout.key.item()) == before
    assert first.layer.values.tolist() == [1, 2]
    assert first.notnull().all(["repeat", "stimulus"]).sum("unit").values.tolist() == [5, 3]


def test_recordings_go_to_fit():
    space = Timing.grid(longest=0.4)
    responses = record(Probe(), timing_movies(space), "units").isel(unit=[0, 1])
    result = tfit.fit(tfit.models.MonotonicTiming(), space, responses)
    np.testing.assert_allclose(result.duration_weight[0, 0], 20, rtol=1e-3)
    np.testing.assert_allclose(result.period_weight[0, 1], 20, rtol=1e-3)


@pytest.mark.parametrize(
    ("net", "arguments", "message"),
    [
        (Layouts(), (MOVIES,), "layers= with some of its names"),
        (ChannelsFirst(), (MOVIES, "filters"), "first two axes"),
        (RecurrentNet(), (MOVIES, 1), "its names"),
        (Layouts(), (MOVIES, "gru"), "no layer 'gru'"),
        (Layouts(), (MOVIES, "unused"), "ran 0 times"),
        (nn.Sequential(nn.LSTM(1, 8)), (MOVIES, "0"), "batch_first=True"),
        (RecurrentNet(image=3), (MOVIES,), "same image="),
        (RecurrentNet(), (MOVIES[0],), "keep its dim"),
        (RecurrentNet(), (MOVIES.drop_vars("window"),), "window"),
    ],
)
def test_bad_recordings_are_named(net, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        record(net, *arguments)
