import numpy as np
import pytest
import simplejpeg
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from making import encoded, picture, pillow

from forebay.media import images
from forebay.media.checksums import xxh64
from forebay.media.jpeg import crop, header, index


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
