"""Decode a box from the tiles that it touches.

Tiles are taken in groups that fit the CPU's cache. A group costs two calls, and neither holds the
GIL: one in which zstd inflates and checks all of its tiles, and one to a kernel that sums their
differences straight into the box.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import zstandard
from numba import carray

from forebay._system.addresses import flat, pointer
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel, leaf
from forebay.media.images import BadMediaError
from forebay.media.tiles.grid import Grid

Read: TypeAlias = Callable[[int, int], Bytes]
"""Gives the bytes from a start to a stop."""

_GROUP_BYTES = 512 << 10
_DECOMPRESSOR_BYTES = 192 << 10


class _Zstd(threading.local):
    """The decompressor of one thread."""

    def __init__(self) -> None:
        self.inflate_all = zstandard.ZstdDecompressor().multi_decompress_to_buffer


_zstd = _Zstd()


def working_bytes(tile_bytes: Array, picture_bytes: Array) -> Array:
    """The most that `decode_box` takes beside `out`: a group as it is read and as it is inflated,
    for which zstd asks in powers of two."""
    group = np.minimum(np.maximum(tile_bytes, _GROUP_BYTES), picture_bytes)
    needs: Array = 3 * group + _DECOMPRESSOR_BYTES
    return needs


def decode_box(grid: Grid, edges: Array, read: Read, top: int, left: int, out: Array) -> None:
    """Fill `out`, which is C×h×w of the grid's dtype. Tile n lies from `edges[n]` to the next."""
    bottom, right = top + out.shape[1], left + out.shape[2]
    assert (len(out), out.dtype, out.flags.c_contiguous) == (grid.bands, grid.dtype, True)
    if min(top, left) < 0 or bottom > grid.height or right > grid.width:
        raise BadMediaError("is damaged: it does not have the size that the index gives")
    count, words = max(_GROUP_BYTES // (grid.side**2 * grid.pixel_bytes), 1), out.view(grid.word)
    tiles = _tiles(grid, edges, read, (top, left, bottom, right), count)
    while group := list(itertools.islice(tiles, count)):
        frames, places = zip(*group, strict=True)
        sizes = [height * width * grid.pixel_bytes for _, _, height, width in places]
        try:
            inflated: Any = _zstd.inflate_all(list(frames), np.array(sizes, np.uint64).tobytes())
        except (zstandard.ZstdError, ValueError):
            raise BadMediaError("is damaged: a tile does not match its checksum") from None
        contents = [np.frombuffer(inflated[at], np.uint8, size) for at, size in enumerate(sizes)]
        addresses = np.array([content.ctypes.data for content in contents], np.int64)
        _restore(addresses, np.array(places, np.int64), grid.subtracts_green, words)
        del inflated, contents  # The next group then reuses their memory.


def _tiles(
    grid: Grid, edges: Array, read: Read, box: Sequence[int], count: int
) -> Iterator[tuple[memoryview, tuple[int, int, int, int]]]:
    """Yield each tile's frame, with its top and left in the box, its height and its width."""
    (rows, columns), side = grid.touched(box), grid.side
    for row, first in itertools.product(rows, columns[::count]):
        run = range(first, min(first + count, columns.stop))
        offsets = edges[row * grid.across + first :][: len(run) + 1].tolist()
        data, height = read(offsets[0], offsets[-1]).data, min(side, grid.height - row * side)
        for column, start, stop in zip(run, offsets, offsets[1:], strict=False):
            width = min(side, grid.width - column * side)
            place = row * side - box[0], column * side - box[1], height, width
            yield data[start - offsets[0] : stop - offsets[0]], place


@kernel
def _restore(addresses: Array, places: Array, adds_green: bool, out: Array) -> None:
    running = np.empty(places[:, 3].max(), out.dtype)
    for number in range(len(places)):
        top, left, height, width = places[number]
        nbytes = len(out) * height * width * out.itemsize
        content = carray(pointer(addresses[number]), (nbytes,), np.uint8)
        _restore_tile(content, top, left, height, running[:width], adds_green, out)


@leaf
def _restore_tile(
    content: Bytes, top: int, left: int, height: int, running: Array, adds_green: bool, out: Array
) -> None:
    """`running` is one row of the tile. Unsigned indices let the loops be vectorised."""
    (bands, rows, columns), width = out.shape, np.uintp(len(running))
    first, target = max(-left, 0), flat(out)
    shown, area = np.uintp(min(len(running), columns - left) - first), height * len(running)
    for band in range(bands):
        running[:] = 0
        for y in range(min(height, rows - top)):
            at = np.uintp(band * area + y * len(running))
            if out.itemsize > 1:
                _add_folded(content, at, np.uintp(bands * area), running)
            elif adds_green and band != 1:
                green = np.uintp(area + y * len(running))
                for x in range(width):
                    running[x] += content[at + x] + content[green + x]
            else:
                for x in range(width):
                    running[x] += content[at + x]
            if top + y >= 0:
                start = np.uintp((band * rows + top + y) * columns + left + first)
                for x in range(shown):
                    target[start + x] = running[np.uintp(first) + x]


@inline
def _add_folded(content: Bytes, at: np.uintp, plane: np.uintp, running: Array) -> None:
    second = at + plane
    if running.itemsize == 2:
        for x in range(np.uintp(len(running))):
            folded = np.int64(content[at + x]) | np.int64(content[second + x]) << 8
            running[x] += (folded >> 1) ^ -(folded & 1)
        return
    third, fourth = second + plane, second + plane + plane
    for x in range(np.uintp(len(running))):
        folded = np.int64(content[at + x]) | np.int64(content[second + x]) << 8
        folded |= np.int64(content[third + x]) << 16 | np.int64(content[fourth + x]) << 24
        running[x] += (folded >> 1) ^ -(folded & 1)


@leaf
def interleave(planes: Array, out: Array) -> None:
    """Write 3×h×w or 1×h×w uint8 as h×w×3, several times as fast as numpy."""
    red, green, blue = flat(planes[0]), flat(planes[len(planes) // 2]), flat(planes[-1])
    target = flat(out)
    for at in range(len(red)):
        target[3 * at], target[3 * at + 1], target[3 * at + 2] = red[at], green[at], blue[at]
