import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from forebay.media import images, inflate, png
from forebay.media.flow.files import read_flow

# Colour type, bits and channels.
KINDS = [
    *[(0, bits, 1) for bits in (1, 8, 16)],
    *[(3, bits, 1) for bits in (1, 2, 4, 8)],
    *[(2, 8, 3), (2, 16, 3), (4, 8, 2), (6, 8, 4)],
]


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def filtered(rows, step, methods):
    rows = np.pad(rows.astype(int), ((1, 0), (step, 0)))
    own, left, above = rows[1:, step:], rows[1:, :-step], rows[:-1, step:]
    near = np.stack([left, above, rows[:-1, :-step]])
    paeth = np.choose(np.abs(left + above - near[2] - near).argmin(0), near)
    guesses = np.stack([0 * own, left, above, (left + above) // 2, paeth])
    residuals = own - guesses[methods, np.arange(len(own))]
    return np.column_stack([methods, residuals]).astype(np.uint8).tobytes()


def wrapped(rows, height, width, colours, bits, extra=b""):
    stream = zlib.compress(rows)
    header = chunk(b"IHDR", struct.pack(">IIBB3x", width, height, bits, colours))
    palette = chunk(b"PLTE", bytes(3 << bits)) if colours == 3 else b""
    data = chunk(b"IDAT", stream[:7]) + chunk(b"IDAT", stream[7:])
    return png.SIGNATURE + header + palette + extra + data + chunk(b"IEND", b"")


def written(values, colours, bits, methods, extra=b""):
    height, width, channels = values.shape
    digits = values.reshape(height, -1, 1) >> np.arange(bits)[::-1] & 1
    rows = np.packbits(digits.reshape(height, -1), axis=1)
    content = filtered(rows, max(channels * bits // 8, 1), methods)
    return wrapped(content, height, width, colours, bits, extra)


def patches(random, height, width, channels, bits, side):
    coarse = random.integers(1 << bits, size=(height // side + 1, width // side + 1, channels))
    return coarse.repeat(side, 0).repeat(side, 1)[:height, :width]


@settings(deadline=None, max_examples=400)
@given(st.sampled_from(KINDS), st.sampled_from([1, 3, 19]), st.integers(0, 2**32))
def test_a_box_has_pillows_values(kind, side, seed):
    (colours, bits, channels), random = kind, np.random.default_rng(seed)
    height, width = random.integers(1, 70, 2)
    methods = random.choice(random.integers(5, size=3), height)
    file = written(patches(random, height, width, channels, bits, side), colours, bits, methods)
    top, bottom = np.sort(random.choice(height + 1, 2, replace=False))
    left, right = np.sort(random.choice(width + 1, 2, replace=False))
    box, data = (top, left, bottom, right), images.as_array(file)
    expected = images.decode_mask(data)
    np.testing.assert_array_equal(png.decode_mask(data), expected, strict=True)
    found = png.mask_box(png.parse(data), box)
    np.testing.assert_array_equal(found, expected[top:bottom, left:right], strict=True)
    scratch = np.empty(1 << 16, np.uint8)
    is_read = png.class_box(data.copy(), *map(int, box), scratch)
    assert is_read == (channels == 1 and bits <= 8)
    assert not is_read or scratch[: found.size].tolist() == found.ravel().tolist()


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.binary(max_size=40), st.integers(1, 900)), max_size=12),
    st.integers(0, 9),
    st.sampled_from([zlib.Z_DEFAULT_STRATEGY, zlib.Z_FIXED, zlib.Z_RLE, zlib.Z_HUFFMAN_ONLY]),
    st.floats(0, 1),
)
def test_inflating_in_a_kernel_gives_what_zlib_was_given(runs, level, strategy, share):
    parts = [text * times for text, times in runs] * 2
    coder = zlib.compressobj(level, wbits=-15, memLevel=1 + level % 9, strategy=strategy)
    stream = b"".join(map(coder.compress, parts)) + coder.flush()
    stream, whole = np.array(bytearray(stream + bytes(inflate.SLACK))), b"".join(parts)
    for size in (len(whole), int(share * len(whole))):
        assert inflate.inflate(stream, out := np.empty(size, np.uint8))
        assert out.tobytes() == whole[:size]
    assert not inflate.inflate(stream, np.empty(len(whole) + 1, np.uint8))


@pytest.mark.parametrize("kind", ["grey of 4 bits", "BMP", "animated"])
def test_other_files_go_to_pillow(kind):
    values = patches(np.random.default_rng(0), 9, 11, 1, 4, 2)
    image, buffer = Image.fromarray(values[..., 0].astype(np.uint8)), io.BytesIO()
    if kind == "BMP":
        image.save(buffer, "BMP")
    elif kind == "animated":
        image.save(buffer, "PNG", save_all=True, append_images=[image.rotate(90)])
    else:
        buffer.write(written(values, 0, 4, np.zeros(9, int)))
    assert png.parse(data := images.as_array(buffer.getvalue())) is None
    assert np.array_equal(png.decode_mask(data), np.array(Image.open(buffer)))


def test_an_orientation_is_applied_if_asked():
    values, exif = np.arange(6, dtype=np.uint8).reshape(2, 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(values).save(buffer := io.BytesIO(), "PNG", exif=exif)
    data = images.as_array(buffer.getvalue())
    assert np.array_equal(png.decode_mask(data), values)
    assert np.array_equal(png.decode_mask(data, rotate=True), np.rot90(values, -1))


@pytest.mark.parametrize(
    "file",
    [
        wrapped(bytes(20), 4, 4, 0, 8)[:50],
        wrapped(bytes(12), 4, 4, 0, 8),
        wrapped(b"\x05" * 20, 4, 4, 0, 8),
        wrapped(bytes(20), 8000, 8000, 0, 8),
    ],
    ids=["cut", "few rows", "unknown filter", "large header"],
)
def test_damage_is_left_to_pillow(file):
    found = png.parse(file)
    assert found is None or png.decode(found, (0, 0, found.height, found.width)) is None


def test_kittis_flow_keeps_16_bits():
    values = np.array([[[32768 + 64, 32768 - 1, 1], [0, 65535, 1], [5, 5, 0]]])
    flow = read_flow(written(values, 2, 16, np.array([4])))
    expected = np.float32([[[1, -1 / 64], [-512, 32767 / 64], [1e10, 1e10]]])
    np.testing.assert_array_equal(flow, expected, strict=True)


def test_a_picture_of_flow_is_refused():
    with pytest.raises(images.BadMediaError, match="3 channels of 8 bits"):
        read_flow(written(np.zeros((2, 2, 3), int), 2, 8, np.zeros(2, int)))
