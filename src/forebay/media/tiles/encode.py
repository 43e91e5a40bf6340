"""Compress a picture tile by tile, holding no more than one row of tiles.

Each value has the one above it subtracted, which the decoder undoes with one vector addition a row.
In RGB, red and blue first have green subtracted. Differences of more than one byte are folded, so
that small ones of either sign are small, and split into byte planes. Everything wraps around, so
the coding is exact for any bits. A tile is then one zstd frame with a checksum.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import zstandard

from forebay._system.arrays import Array
from forebay.media.images import BadMediaError
from forebay.media.tiles.grid import Grid

_LEVEL = 1
# Shorter matches in a photo are chance. They save nothing, and slow the decoder down.
_SHORTEST_MATCH = 7


def encode(grid: Grid, strips: Iterable[Array]) -> Iterator[bytes]:
    """Yield the tiles, row by row. `strips` are h×W×C or h×W, of any heights, from the top down."""
    settings = zstandard.ZstdCompressionParameters.from_level(
        _LEVEL, source_size=grid.side**2 * grid.pixel_bytes, min_match=_SHORTEST_MATCH,
        write_checksum=True,
    )  # fmt: skip
    compressor = zstandard.ZstdCompressor(compression_params=settings)
    for row in _rows_of_tiles(grid, strips):
        for left in range(0, grid.width, grid.side):
            planes = _byte_planes(grid, row[:, left : left + grid.side])
            frame, parts = compressor.compressobj(planes.size), list[bytes]()
            for plane in planes[:-1]:  # Each gets a block, and so a Huffman code, of its own.
                parts += frame.compress(plane.data), frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
            yield b"".join([*parts, frame.compress(planes[-1].data), frame.flush()])


def _rows_of_tiles(grid: Grid, strips: Iterable[Array]) -> Iterator[Array]:
    """Cut or join the strips into ones of a tile's height."""
    joined = np.empty((min(grid.side, grid.height), grid.width, grid.bands), grid.dtype)
    top = filled = 0
    for strip in map(np.atleast_3d, strips):
        if strip.shape[1:] != joined.shape[1:] or top + filled + len(strip) > grid.height:
            raise BadMediaError("is damaged: its pixels do not have the size that it states")
        while len(strip):
            rows = min(grid.side, grid.height - top)
            part, strip = strip[: rows - filled], strip[rows - filled :]
            if len(part) < rows:
                joined[filled : filled + len(part)] = part
            if (filled := filled + len(part)) == rows:
                yield part if len(part) == rows else joined[:rows]
                top, filled = top + rows, 0
    if top < grid.height:
        raise BadMediaError(f"is cut short: its pixels end at row {top + filled} of {grid.height}")


def _byte_planes(grid: Grid, tile: Array) -> Array:
    """A row for each byte of the differences, from the lowest byte up."""
    size = grid.dtype.itemsize
    values = np.array(tile.transpose(2, 0, 1), grid.dtype, order="C").view(f"i{size}")
    if grid.subtracts_green:
        values[::2] -= values[1]
    differences = values.copy()
    differences[:, 1:] -= values[:, :-1]
    if size > 1:
        differences = (differences << 1) ^ (differences >> (8 * size - 1))
    in_order = differences.astype(f"<i{size}", copy=False)
    return np.ascontiguousarray(in_order.view(np.uint8).reshape(-1, size).T)
