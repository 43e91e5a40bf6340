import numpy as np
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from making import picture
from PIL import Image

from forebay.media.resample import deinterleave, resample_planes, resample_rgb

WORK = np.empty(3 * 400 * 150, np.uint8)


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
    name, allowed = [("BILINEAR", 1), ("BICUBIC", 0), ("NEAREST", 0)][kind]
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
    assert name == "BICUBIC" or np.abs(out - plain).max() <= 0.501


def test_an_image_that_lacks_needed_pixels_is_refused():
    geometry, out = np.array([[0, 20, 8, 0, 8, 0, 0]] * 2), np.zeros((3, 8, 8), np.uint8)
    assert not resample_rgb(picture(19, 20), 0, 0, geometry, 0, out, WORK)
    assert not out.any()


def test_bicubic_gives_its_pinned_bytes_in_either_order_of_its_passes():
    random, state = np.random.default_rng(0), xxhash.xxh64()
    for _ in range(3000):
        size, geometry = random.integers(1, 90, 2), np.zeros((2, 7), np.int64)
        image = random.integers(0, 256, (*size, 3), dtype=np.uint8)
        for axis, side in zip(geometry, size, strict=True):
            start = random.integers(side)
            ranges = (1, side - start + 1), (1, 70), (-5, 9), (1, 70), (0, 2)
            axis[:] = start, *(random.integers(*each) for each in ranges), 1
        out = np.zeros((3, *geometry[:, 4]), np.uint8)
        assert resample_rgb(image, 0, 0, geometry, int(random.integers(4)), out, WORK)
        state.update(out)
    assert state.hexdigest() == "a18156a33b09f95c"


@given(st.integers(1, 5), st.integers(1, 100), st.integers(0, 3), st.booleans())
def test_deinterleaving_any_view_gives_its_channels(height, width, turns, mirror):
    whole = np.random.default_rng(width).integers(0, 256, (height + 2, width + 5, 3), np.uint8)
    image = np.rot90(whole[1:-1, 2:-3], turns)
    deinterleave(image, mirror, out := np.zeros((3, *image.shape[:2]), np.uint8))
    assert np.array_equal(out, image[:, :: -1 if mirror else 1].transpose(2, 0, 1))
