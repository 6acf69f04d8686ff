import numpy as np
import pytest
from PIL import Image

from tuningfit import io

BARS = np.zeros((12, 12, 18), np.uint8)
for step in range(12):
    BARS[step, :7, step : step + 3] = 1
CHECKS = (np.indices((12, 18)).sum(axis=0) % 2 * 255).astype(np.uint8)


def write(folder, frames, suffix=".png"):
    paths = [folder / f"frame{number}{suffix}" for number in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        Image.fromarray(frame).save(path)
    return paths


MASKS = {
    "grey": BARS * 255,
    "zero_one": BARS,
    "bits": BARS > 0,
    "sixteen": BARS.astype(np.uint16) * 40000,
    "float": BARS.astype(np.float32),
    "red": np.stack([BARS * 255, BARS * 0, BARS * 0], axis=-1),
    "opaque": np.stack([BARS * 255] * 3 + [BARS * 0 + 255], axis=-1),
    "alpha": np.stack([BARS * 0 + CHECKS, BARS * 255], axis=-1),
}


@pytest.mark.parametrize("kind", MASKS)
def test_masks_are_read_upright_in_natural_order(tmp_path, kind):
    write(tmp_path, MASKS[kind], ".tif" if kind == "float" else ".png")
    (tmp_path / "notes.txt").touch()
    (tmp_path / "._frame0.png").touch()
    for source in (tmp_path, str(tmp_path / "frame*")):
        apertures = io.read_apertures(source)
        assert apertures.dtype == np.float32
        np.testing.assert_allclose(apertures, BARS, atol=1e-6)


def test_a_list_keeps_its_order(tmp_path):
    paths = write(tmp_path, BARS * 255)
    np.testing.assert_array_equal(io.read_apertures([paths[3], paths[1]] * 2), BARS[[3, 1, 3, 1]])
    with pytest.warns(UserWarning, match="alphabetically"):
        io.read_apertures(sorted(paths))
    with pytest.raises(TypeError, match="frame order"):
        io.read_apertures(tmp_path.glob("*"))


@pytest.mark.parametrize("name", ["bars.tif", "bars.gif", "bars.png"])
def test_a_file_can_hold_every_frame(tmp_path, name):
    first, *rest = map(Image.fromarray, BARS * 255)
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=100)
    np.testing.assert_array_equal(io.read_apertures(tmp_path / name), BARS)


def test_an_animation_with_merged_frames_is_refused(tmp_path):
    first, *rest = map(Image.fromarray, BARS[[0, 0, 1]] * 255)
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=100)
    with pytest.raises(ValueError, match="duration"):
        io.read_apertures(tmp_path)


def test_reduction_averages_areas(tmp_path):
    write(tmp_path, BARS * 255)
    doubled = BARS.repeat(2, axis=1).repeat(2, axis=2)
    expected = doubled.reshape(12, 8, 3, 12, 3).mean(axis=(2, 4))
    np.testing.assert_allclose(io.read_apertures(tmp_path, size=12), expected, atol=1e-6)
    assert io.read_apertures(tmp_path, size=100).shape == BARS.shape


@pytest.mark.parametrize(
    ("frames", "background", "expected"),
    [
        (np.where(BARS, CHECKS, 128), 128, BARS),
        (255 - BARS * 255, 255, BARS),
        (
            BARS * np.arange(12)[:, None, None] * 20,
            0,
            BARS * np.arange(12)[:, None, None] * 20 / 255,
        ),
    ],
)
def test_other_images_need_their_background(tmp_path, frames, background, expected):
    write(tmp_path, frames.astype(np.uint8))
    with pytest.raises(ValueError, match=f"background={background}"):
        io.read_apertures(tmp_path)
    apertures = io.read_apertures(tmp_path, background=background)
    np.testing.assert_allclose(apertures, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("frames", "options", "message"),
    [
        (BARS * 0, {}, "blank"),
        ([BARS[0], BARS[0, 1:]], {}, "frame1.png differs in size"),
        ([MASKS["alpha"][0], BARS[0]], {}, "transparency"),
        (BARS, {"background": 0.5}, "0 to 255"),
        (BARS, {"background": 128}, "No part"),
        (BARS, {"size": 0}, "positive"),
    ],
)
def test_unusable_images_are_refused(tmp_path, frames, options, message):
    write(tmp_path, frames)
    with pytest.raises(ValueError, match=message):
        io.read_apertures(tmp_path, **options)


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no image files"):
        io.read_apertures(tmp_path / "*.png")
    (tmp_path / "a.png").write_text("text")
    with pytest.raises(ValueError, match=r"a\.png is damaged"):
        io.read_apertures(tmp_path)


def test_public_apertures_round_trip(data, tmp_path):
    with np.load(data / "retinotopy_nifti/derived_aperture_100px.npz") as file:
        frames = file["aperture"][0]
    write(tmp_path, frames)
    np.testing.assert_array_equal(io.read_apertures(tmp_path), frames / 255)
