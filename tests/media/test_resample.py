import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from making import picture
from PIL import Image

from forebay.media import geometry as kernels
from forebay.media import taps
from forebay.media.resample import deinterleave, resample_planes, resample_rgb
from forebay.media.work import Inputs

FIXED_POINT_ERROR = 0.15  # At worst two fractional bits lie between the passes.
WORK = np.empty(1 << 20, np.uint8)


@st.composite
def axes(draw):
    size = draw(st.integers(1, 400))
    start = draw(st.integers(0, size - 1))
    box, resized = draw(st.integers(1, size - start)), draw(st.integers(1, 150))
    window_start = draw(st.integers(0, resized - 1))
    window = draw(st.integers(1, resized - window_start))
    return size, [start, box, resized, window_start, window, draw(st.integers(0, 1))]


@settings(max_examples=900)
@given(axes(), axes(), st.sampled_from([0, 1000]), st.sampled_from([0, 1, 2]))
def test_a_resize_is_within_a_grey_level_of_pillows(vertical, horizontal, noise, kind):
    name, allowed = [("BILINEAR", 1), ("BICUBIC", 1), ("NEAREST", 0)][kind]
    (height, (top, rows, new_rows, y, h, upside_down)) = vertical
    (width, (left, columns, new_columns, x, w, mirrored)) = horizontal
    pixels = picture(height, width, noise=noise)
    box = Image.fromarray(pixels[top : top + rows, left : left + columns])
    expected = np.array(box.resize((new_columns, new_rows), Image.Resampling[name]), float)
    expected = expected[y : y + h, x : x + w][
        :: 1 - 2 * upside_down, :: 1 - 2 * mirrored
    ].transpose(2, 0, 1)

    geometry, out = (
        np.array([[*vertical[1], kind], [*horizontal[1], kind]]),
        np.empty((3, h, w), np.uint8),
    )
    assert resample_rgb(pixels, 0, 0, geometry, 0, out, WORK)
    assert np.abs(out - expected).max() <= allowed
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)
    resample_planes(planes, geometry, 0, plain := np.empty(out.shape, np.float32))
    assert name == "BICUBIC" or np.abs(out - plain).max() <= 0.5 + FIXED_POINT_ERROR


def test_an_image_that_lacks_needed_pixels_is_refused():
    geometry, out = np.array([[0, 20, 8, 0, 8, 0, 0]] * 2), np.zeros((3, 8, 8), np.uint8)
    assert not resample_rgb(picture(19, 20), 0, 0, geometry, 0, out, WORK)
    assert not out.any()


def weights_of(axis, padding, side):
    """The matrix that resamples an axis."""
    matrix = np.zeros((axis[taps.WINDOW_SIZE], side))
    for row, start, count, weights in zip(matrix, *taps.taps(axis, padding), strict=True):
        row[start : start + count] = weights[:count]
    return matrix


def plainly(image, geometry, padding):
    down, across = (weights_of(geometry[at], padding, image.shape[at]) for at in range(2))
    planes, (rows, columns) = image.transpose(2, 0, 1), geometry[:, 1] - geometry[:, 2]
    kind = geometry[0, taps.FILTER]
    if kind not in taps.CLIPPED_FILTERS:
        return (down @ planes @ across.T).clip(0, 255)
    if kind == taps.BICUBIC and rows > max(2 * columns, 0):
        return ((down @ planes).clip(0, 255) @ across.T).clip(0, 255)
    return (down @ (planes @ across.T).clip(0, 255)).clip(0, 255)


def test_every_filter_padding_and_flip_is_its_plain_product_inside_its_work_area():
    random = np.random.default_rng(0)
    kinds = [k for k in range(len(taps.FILTERS)) if k not in (taps.INTO_BLACK, taps.INTO_FILL)]
    for _ in range(1500):
        size, geometry = random.integers(1, (200, 90)), np.zeros((2, 7), np.int64)
        image = random.choice(np.uint8([0, 255, 77]), (*size, 3))
        kind, padding = random.choice([*kinds, *taps.CLIPPED_FILTERS * 3]), int(random.integers(4))
        for axis, side in zip(geometry, size, strict=True):
            start = random.integers(side)
            ranges = (1, side - start + 1), (1, 90), (-5, 9), (1, 90), (0, 2)
            axis[:] = start, *(random.integers(*each) for each in ranges), kind
        inputs = Inputs(np.append(geometry, [padding, 0.0])[None], np.zeros((1, 2)), 3, 1)
        needed = kernels.resample_any_interleaved.work_bytes(inputs)[0]
        work, out = np.full(needed + 4096, 99, np.uint8), np.ones((3, *geometry[:, 4]), np.uint8)
        assert resample_rgb(image, 0, 0, geometry, padding, out, work)
        assert np.abs(out - plainly(image, geometry, padding)).max() <= 0.5 + FIXED_POINT_ERROR
        assert (work[needed:] == 99).all()


@pytest.mark.parametrize("kind", [taps.BILINEAR, taps.BICUBIC])
@pytest.mark.parametrize("size", [(40_000, 3), (3, 40_000), (700, 900)])
def test_a_huge_reduction_is_pillows_and_keeps_a_flat_colour(size, kind):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    pixels[..., 1:] = 255, 77
    geometry, out = np.array([[0, n, 2, 0, 2, 0, kind] for n in size]), np.empty((3, 2, 2), "u1")
    assert resample_rgb(pixels, 0, 0, geometry, 0, out, np.empty(1 << 22, np.uint8))
    expected = Image.fromarray(pixels).resize((2, 2), Image.Resampling[taps.FILTERS[kind].upper()])
    assert np.abs(out[0] - np.array(expected, int)[..., 0]).max() <= 1
    assert (out[1:].T == (255, 77)).all()


@given(st.integers(1, 5), st.integers(1, 100), st.integers(0, 3), st.booleans())
def test_deinterleaving_any_view_gives_its_channels(height, width, turns, mirror):
    whole = np.random.default_rng(width).integers(0, 256, (height + 2, width + 5, 3), np.uint8)
    image = np.rot90(whole[1:-1, 2:-3], turns)
    deinterleave(image, mirror, out := np.zeros((3, *image.shape[:2]), np.uint8))
    assert np.array_equal(out, image[:, :: -1 if mirror else 1].transpose(2, 0, 1))
