import itertools

import fuzzing_tiles
import numpy as np
import pytest
import zstandard

from forebay.media.images import BadMediaError
from forebay.media.tiles.decode import decode_box
from forebay.media.tiles.encode import encode
from forebay.media.tiles.grid import DTYPES, Grid


def decoded(grid, tiles, top, left, height, width):
    data, edges = np.frombuffer(b"".join(tiles), np.uint8), np.cumsum([0, *map(len, tiles)])
    out = np.empty((grid.bands, height, width), grid.dtype)
    decode_box(grid, edges, lambda start, stop: data[start:stop], top, left, out)
    return out.transpose(1, 2, 0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_box_of_any_bits_comes_back(dtype):
    random = np.random.default_rng(0)
    for bands in (1, 2, 3, 3, 13, 70):
        height, width = random.integers(1, 300 if bands < 70 else 90, 2).tolist()
        nbytes = height * width * bands * dtype.itemsize
        pixels = np.frombuffer(random.bytes(nbytes), dtype).reshape(height, width, bands)
        grid = Grid.of(height, width, bands, dtype)
        strips = np.split(pixels, np.sort(random.integers(height, size=3)))
        tiles = list(encode(grid, strips))
        assert tiles == list(encode(grid, [pixels.astype(dtype.newbyteorder())]))
        assert decoded(grid, tiles, 0, 0, height, width).tobytes() == pixels.tobytes()
        for _ in range(8):
            top, bottom = np.sort(random.choice(height + 1, 2, replace=False)).tolist()
            left, right = np.sort(random.choice(width + 1, 2, replace=False)).tolist()
            box = decoded(grid, tiles, top, left, bottom - top, right - left)
            assert box.tobytes() == pixels[top:bottom, left:right].tobytes()


@pytest.mark.parametrize(
    ("pixels", "content"),
    [
        (np.array([[[10, 7, 5]], [[12, 8, 5]]], "u1"), [3, 1, 7, 1, 254, 255]),
        (np.array([[[300], [1]], [[299], [3]]], "u2"), [88, 2, 1, 4, 2, 0, 0, 0]),
    ],
)
def test_a_tile_holds_the_bytes_that_the_format_states(pixels, content):
    (tile,) = encode(Grid.of(*pixels.shape, pixels.dtype), [pixels])
    assert list(zstandard.decompress(tile)) == content


def test_no_changed_byte_gives_other_pixels():
    pixels = np.random.default_rng(0).integers(9, size=(12, 12, 1), dtype=np.uint8)
    (tile,) = encode(grid := Grid.of(*pixels.shape, pixels.dtype), [pixels])
    refused = 0
    for at in range(len(tile)):
        changed = tile[:at] + bytes([tile[at] ^ 4]) + tile[at + 1 :]
        try:
            assert np.array_equal(decoded(grid, [changed], 0, 0, 12, 12), pixels)
        except BadMediaError:
            refused += 1
    assert refused > len(tile) // 2


@pytest.mark.parametrize(
    ("rows", "problem"), [(3, "end at row 3 of 4"), (5, "size that it states")]
)
def test_strips_must_make_the_whole_picture(rows, problem):
    with pytest.raises(BadMediaError, match=problem):
        list(encode(Grid.of(4, 4, 1, np.dtype("u1")), [np.zeros((rows, 4), "u1")]))


def test_a_sample_of_mutated_tiles_is_read_or_refused():
    outcomes = fuzzing_tiles.tile_decoder(np.random.default_rng(0), None)
    assert set(itertools.islice(outcomes, 200)) == {False, True}
