import re

import numpy as np
import pytest
import simplejpeg
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from making import encoded, picture, pillow

from forebay.media import images
from forebay.media.bits import unstuff
from forebay.media.checksums import xxh64
from forebay.media.jpeg import crop, header, index
from forebay.media.jpeg.pixels import RUN, convert


@pytest.fixture(autouse=True, scope="module")
def index_every_image():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "_SMALLEST_FILE", 0)
        patch.setattr(index, "_SHARE", 1.0)
        yield


def decode_box(data, box):
    jpeg = header.parse(data)
    built = index.build_index(data, jpeg)
    scratch = np.empty(crop.scratch_bytes(jpeg.height, jpeg.width), np.uint8)
    return images.decode_box(*(np.array(bytearray(part)) for part in (data, built)), box, scratch)


def interval(size):
    ends = st.sampled_from([0, size]) | st.integers(0, size)
    return st.tuples(ends, ends).filter(lambda pair: pair[0] != pair[1]).map(sorted)


@settings(max_examples=600)
@given(
    st.integers(1, 150),
    st.integers(5, 150),
    st.sampled_from(["444", "422", "420", "440", "grey"]),
    st.integers(1, 100),
    st.sampled_from([0, 20, 1000]),
    st.booleans(),
    st.sampled_from([{}, {}, {"restart_marker_rows": 1}])
    | st.fixed_dictionaries({"restart_marker_blocks": st.integers(1, 30)}),
    st.data(),
)
def test_a_box_equals_pillows_pixels(
    height, width, sampling, quality, noise, optimize, restarts, data
):
    pixels = picture(height, width, quality, noise)
    if sampling == "440":
        file = simplejpeg.encode_jpeg(pixels, quality, colorsubsampling="440")
    elif sampling == "grey":
        file = encoded(
            pixels[..., 0], quality=quality, optimize=optimize and noise < 1000, **restarts
        )
    else:
        subsampling = ":".join(sampling)
        file = encoded(
            pixels,
            quality=quality,
            subsampling=subsampling,
            optimize=optimize and noise < 1000,
            **restarts,
        )
    file += bytes(2000)  # Cameras leave bytes after the end too. These make room for an index.
    (top, bottom), (left, right) = data.draw(interval(height)), data.draw(interval(width))
    found = decode_box(file, [top, left, bottom, right])
    assert np.array_equal(found, pillow(file)[top:bottom, left:right])


def test_boxes_of_real_photographs_equal_pillows_pixels(public_data):
    random = np.random.default_rng(0)
    for path in sorted((public_data / "photos").iterdir()):
        (top, left), (bottom, right) = (
            random.integers(0, 256, 2).tolist(),
            random.integers(257, 513, 2).tolist(),
        )
        found = decode_box(path.read_bytes(), [top, left, bottom, right])
        assert np.array_equal(found, pillow(path)[top:bottom, left:right]), path


def test_every_chroma_converts_as_in_libjpeg():
    cb, cr = np.mgrid[-128:128, -128:128]
    shares = 1.402 * cr, -0.34414 * cb - 0.71414 * cr, 1.772 * cb
    fixed = np.stack([91881 * cr, -22554 * cb - 46802 * cr, 116130 * cb], -1)
    assert np.allclose(fixed / 2**16, np.stack(shares, -1), atol=0.01)
    # Between them, these lumas leave every difference unclipped.
    for luma in (0, 255):
        planes = np.stack([np.full_like(cb, luma), cb + 128, cr + 128]).astype(np.uint8)
        image, shape = np.empty(planes.size + 3 * RUN, np.uint8), (3, 1, 1, 256, cb.size)
        convert(np.pad(planes.ravel(), (0, RUN)), shape, cb.shape, (0, 0, *cb.shape), image)
        expected = (luma + ((fixed + 2**15) >> 16)).clip(0, 255)
        assert np.array_equal(image[: planes.size], expected.ravel())


@pytest.mark.parametrize("optimize", [False, True])
def test_blocks_may_end_at_any_coefficient(optimize):
    """A block that fills its last place has no end code, so the next code is a DC value's."""
    random = np.random.default_rng(0)
    frequency, sample = np.mgrid[:8, :8]
    basis = np.cos((2 * sample + 1) * frequency * np.pi / 16) / np.where(frequency, 2, 8**0.5)
    is_late = frequency + sample >= 11
    coefficients = random.integers(-1, 2, (24, 24, 8, 8)) * is_late * 20
    blocks = basis.T @ coefficients @ basis + random.integers(100, 156, (24, 24, 1, 1))
    grey = blocks.swapaxes(1, 2).reshape(192, 192).round().astype(np.uint8)
    file = encoded(grey, qtables=[[20] * 64], optimize=optimize)
    assert np.array_equal(decode_box(file, [0, 0, 192, 192]), pillow(file))


@given(st.lists(st.binary(max_size=70), max_size=6), st.integers(0, 40))
def test_unstuffing_drops_the_byte_after_each_ff(runs, start):
    data = b"\xff\0".join(runs)
    source, target = np.array(bytearray(bytes(start) + data)), np.zeros(len(data) + 3, np.uint8)
    end = unstuff(source, start, len(source), target, 3)
    assert target[3:end].tobytes() == re.sub(b"\xff.", b"\xff", data, flags=re.DOTALL)


@pytest.mark.parametrize("options", [{"progressive": True}, {"keep_rgb": True}])
def test_unusual_files_get_no_index(options):
    assert header.parse(encoded(picture(64, 64), **options)) is None


@pytest.mark.parametrize("other", [b"", b"\xff\xd3", b"\xff\xff\xd1", b"\0\xff\xd1", b"\xff\0"])
def test_a_restart_marker_out_of_place_leaves_the_file_with_no_index(other):
    data = encoded(picture(64, 64), quality=95, restart_marker_blocks=3)
    assert index.build_index(data, header.parse(data))
    before, _, after = data.rpartition(b"\xff\xd1")
    assert index.build_index(before + other + after, header.parse(data)) is None


def test_a_scan_that_is_cut_short_gets_no_index():
    data = encoded(picture(64, 64), quality=95)
    cut = data[:-300] + b"\xff\xd9"
    assert index.build_index(data, header.parse(data))
    assert index.build_index(cut, header.parse(cut)) is None


@given(st.binary(max_size=200))
def test_the_kernels_checksum_is_xxh64(data):
    assert xxh64(np.array(bytearray(data))) == xxhash.xxh64_intdigest(data)
