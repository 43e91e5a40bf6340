"""Warps beside Pillow's `Image.transform`, for every role."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from making import flo, flow_field, picture, write_files
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.errors import UsageError
from forebay.media import warp
from forebay.media.taps import FILTERS, PILLOW_FILTERS
from forebay.media.warp_rgb import warp_colours
from forebay.transforms._crops import Cropping
from forebay.transforms._recorded import Fill

FILL = Fill((10, 200, 30), 255)
TURN, TILT = (0.9, 0.3, -3, -0.3, 0.9, 5, 0, 0), (1.2, 0.1, -4, 0.05, 1.3, -3, 0.004, 0.002)


@dataclass(frozen=True)
class Warped(Cropping):
    data: tuple
    filter: str = "bilinear"
    fill: Fill = FILL
    size: tuple | None = None

    def _result(self, shape):
        return shape._replace(size=self.size or shape.size)

    def _draw(self, draw):
        matrices = np.tile(np.reshape([*self.data, 1], (3, 3)), (len(draw), 1, 1))
        draw.warp(matrices, np.full(len(draw), FILTERS.index(self.filter)), self.fill, self.size)


def batch_of(sample, *steps, size=1):
    with fb.Loader([sample] * size, size, transform=steps, workers=0, output="numpy") as loader:
        return next(iter(loader))


def pillows(pixels, data, name, fill, size=None):
    method = Image.Transform.PERSPECTIVE if any(data[6:]) else Image.Transform.AFFINE
    image, kind = Image.fromarray(pixels), Image.Resampling[name.upper()]
    size = size[::-1] if size else image.size
    return np.array(image.transform(size, method, data, kind, fillcolor=fill))


sides = st.tuples(st.integers(1, 50), st.integers(1, 50))
slopes = st.integers(-150, 150).map(lambda number: number / 100)
shifts = st.integers(-200, 200).map(lambda number: number / 10)
tilts, zero, one = st.floats(-0.05, 0.05), st.just(0), st.just(1)
matrices = st.one_of(
    st.tuples(slopes, slopes.filter(bool), shifts, slopes, slopes, shifts, zero, zero),
    st.tuples(one, zero | slopes, shifts, zero, one, zero | shifts, zero, zero),
    st.tuples(one, zero, zero | shifts, slopes, one, shifts, zero, zero),
    st.tuples(one, slopes, shifts, slopes, one, shifts, tilts, tilts),
)


@settings(max_examples=300)
@given(sides, st.none() | sides, matrices, st.sampled_from(PILLOW_FILTERS))
def test_an_image_is_pillows_and_a_mask_is_its_nearest(size, result, data, name):
    pixels = picture(*size, noise=90)
    sample = {"x": fb.Image(pixels), "mask": fb.Mask(pixels[..., 0].copy())}
    batch = batch_of(sample, Warped(data, name, size=result))
    off = batch["x"][0].transpose(1, 2, 0) - pillows(pixels, data, name, FILL.image, result) * 1.0
    assert np.abs(off).max() <= (name != "nearest")
    assert np.array_equal(batch["mask"][0], pillows(pixels[..., 0], data, "nearest", 255, result))


@pytest.mark.parametrize("name", PILLOW_FILTERS[:2])
@pytest.mark.parametrize(
    "data",
    # With round numbers, many results would be whole, and Pillow's own errors would decide them.
    [
        (0.9063, 0.4226, -3, -0.4226, 0.9063, 25, 0, 0),
        TILT,
        (1, -0.3719, 9.2, 0, 1, -3, 0, 0),
        (1, 0, 4, 0.4131, 1, -20.7, 0, 0),
    ],
)
def test_rounded_weights_seldom_change_a_pixel(data, name):
    pixels = picture(70, 101, noise=1000)
    found = batch_of({"x": fb.Image(pixels)}, Warped(data, name))["x"][0].transpose(1, 2, 0)
    off = np.abs(found - pillows(pixels, data, name, FILL.image) * 1.0)
    assert off.max() <= 1
    assert off.mean() < 0.02


@pytest.mark.parametrize("name", PILLOW_FILTERS)
def test_grey_floats_and_wide_masks_are_pillows(name):
    grey, fill = picture(30, 41)[..., 0].copy(), Fill((7,), -1)
    sample = {"x": Image.fromarray(grey), "mask": fb.Mask(grey.astype(np.int32) * 1000)}
    batch = batch_of(sample, Warped(TILT, name, fill))
    assert np.abs(batch["x"][0, 0] - pillows(grey, TILT, name, 7).astype(int)).max() <= 1
    assert np.array_equal(batch["mask"][0], pillows(sample["mask"].source, TILT, "nearest", -1))
    floats = batch_of(sample, T.ToTensor(), Warped(TILT, name, Fill((0.5,))))["x"][0, 0]
    assert np.abs(floats - pillows(grey / np.float32(255), TILT, name, 0.5)).max() < 1e-5


@pytest.mark.parametrize("data", [TURN, (1, 0.3, 0, 0, 1, 0.3, 0, 0), (1, 0, 0, 0.3, 1, 0, 0, 0)])
@pytest.mark.parametrize("name", PILLOW_FILTERS[:2])
def test_a_flat_colour_keeps_its_level(data, name):
    sample = {"x": fb.Image(np.full((30, 40, 3), (255, 254, 77), np.uint8))}
    found = batch_of(sample, Warped(data, name, Fill((255, 254, 77))))["x"]
    assert (found.transpose(0, 2, 3, 1) == (255, 254, 77)).all()


wild = st.sampled_from([0.0, 0.0, 1.0, 1.0, -1.0, 0.3, 3e9, -3e9, 1e17, -5e16, np.inf, np.nan])


@settings(max_examples=300)
@given(st.lists(wild, min_size=9, max_size=9), st.booleans(), st.integers(0, 2))
def test_no_matrix_reaches_outside_the_source(matrix, slides, kind):
    if slides:
        matrix[0], matrix[3], matrix[6:] = 1, 0, (0, 0, 1)
    planes = np.full((9, 5, 6), 200, np.uint8)[3:6]
    planes[:] = 9
    for kernel in [warp.warp_nearest] if kind == 2 else [warp_colours, warp.warp_values]:
        work = [np.zeros(4 * 9 * 10, np.uint8)] if kernel is warp_colours else []
        out = np.zeros((3, 7, 40), np.uint8)
        kernel(planes, np.array([*matrix, *[0.0] * 9, kind, 9]), out, *work)
        assert (out == 9).all()


def test_the_frames_of_a_clip_share_one_draw(tmp_path):
    write_files(tmp_path / "flow", {f"a/{n}.flo": flo(flow_field(30, 40)) for n in range(3)})
    data = fb.pack(tmp_path / "flow", tmp_path / "pack")
    steps = [T.CenterClip(3), T.RandomRotation(90, "bilinear")]
    with fb.Loader(data, 2, transform=steps, epoch_size=2, output="numpy") as loader:
        found = next(iter(loader))[0]
    assert found.shape == (2, 3, 2, 30, 40)
    assert (found == found[:, :1]).all()
    assert (found[0] != found[1]).any()


@pytest.mark.parametrize("name", PILLOW_FILTERS)
@pytest.mark.parametrize("data", [TURN, TILT])
def test_flow_still_leads_from_a_pixel_to_where_it_went(data, name):
    flow = flow_field(30, 40)
    sample = {"x": fb.Image(picture(30, 40)), "flow": fb.Flow(flow)}
    found = batch_of(sample, Warped(data, name))["flow"][0]

    def source(points):
        moved = np.tensordot(np.reshape([*data, 1], (3, 3)), [*points, np.ones((30, 40))], 1)
        return moved[:2] / moved[2]

    starts = np.mgrid[:30, :40][::-1] + 0.5
    expected = [pillows(flow[..., at].copy(), data, name, 0) for at in range(2)]
    assert np.abs(source(starts + found) - source(starts) - expected).max() < 1e-3


@pytest.mark.parametrize("name", PILLOW_FILTERS)
def test_unknown_flow_is_not_smeared(name):
    flow = np.tile(np.float32([3, -2]), (30, 40, 1))
    flow[10:20, 10:20] = 1e10
    found = batch_of({"flow": fb.Flow(flow)}, Warped((0, 1, 5.3, -1, 0, 25.3, 0, 0), name, Fill()))
    vectors = found["flow"][0, :, :20, :20].reshape(2, -1).T
    unknown = (vectors > 1e9).all(axis=1)
    assert 90 <= unknown.sum() <= 100
    assert np.abs(vectors[~unknown] - (2, 3)).max() < 1e-4


@pytest.mark.parametrize("center", [None, (5, 9.5)])
@pytest.mark.parametrize("expand", [False, True])
def test_a_rotation_is_pillows(expand, center):
    image = Image.fromarray(picture(31, 40))
    for angle in (0, 17.5, 90, -90, 180, -123):
        step = T.RandomRotation((angle, angle), "bicubic", expand, center, 9)
        expected = image.rotate(angle, Image.Resampling.BICUBIC, expand, center, None, (9, 9, 9))
        found = batch_of((image, 0), step)[0][0].transpose(1, 2, 0)
        assert np.abs(found.astype(int) - np.array(expected)).max() <= 1


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (2, 2), (4, 4)])
def test_a_tiny_image_can_be_tilted(size):
    found = batch_of({"x": fb.Image(picture(*size))}, T.RandomPerspective(1, 1), size=50)
    assert found["x"].shape == (50, 3, *size)


def test_an_iou_crop_that_cannot_succeed_leaves_the_image_whole():
    for boxes in (np.zeros((0, 4)), [[1, 1, 2, 2]]):
        sample = {"x": fb.Image(picture(30, 40)), "boxes": fb.Boxes(boxes)}
        batch = batch_of(sample, T.RandomIoUCrop(sampler_options=[0.9]))
        assert batch["x"][0].shape == (3, 30, 40)
        assert np.array_equal(batch["boxes"][0], boxes)


def test_an_iou_crop_neither_follows_nor_revives_a_dropped_box():
    sample = {"x": fb.Image(picture(30, 40)), "boxes": fb.Boxes([[1, 1, 2, 2], [30, 20, 38, 28]])}
    steps = T.SanitizeBoundingBoxes(3), T.RandomIoUCrop(sampler_options=[0]), T.Resize((9, 9))
    for boxes in batch_of(sample, *steps, size=30)["boxes"]:
        assert boxes.shape == (1, 4)
        assert boxes.any()


@pytest.mark.parametrize(
    ("step", "arguments", "name"),
    [
        (T.RandomAffine, (-1,), "degrees"),
        (T.RandomAffine, (0, (2, 0)), "translate"),
        (T.RandomAffine, (0, None, (0, 1)), "scale"),
        (T.RandomAffine, (0, None, None, (1, 2, 3)), "shear"),
        (T.RandomRotation, (1, "lanczos"), "interpolation"),
        (T.RandomPerspective, (2,), "distortion_scale"),
        (T.Pad, (-1,), "padding"),
        (T.RandomZoomOut, (0, (0.5, 2)), "side_range"),
        (T.RandomResize, (8, 8), "max_size"),
        (T.RandomShortestSize, ([],), "min_size"),
        (T.RandomIoUCrop, (0.5, 0.4), "max_scale"),
    ],
)
def test_a_bad_argument_is_named(step, arguments, name):
    with pytest.raises(UsageError, match=f"{step.__name__}'s {name}"):
        step(*arguments)
