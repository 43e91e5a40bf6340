"""The fuzzer's target for the decoder of tiles."""

import numpy as np
import zstandard
from fuzzing_changes import mutate, pick

from forebay.media.images import BadMediaError
from forebay.media.tiles.decode import decode_box
from forebay.media.tiles.encode import encode
from forebay.media.tiles.grid import DTYPES, Grid


def tile_decoder(random, _):
    """Changes a frame, or what a frame holds, which then has a right checksum, or the grid."""
    cases = []
    for dtype in DTYPES:
        for bands in (1, 3):
            grid = Grid(40, 37, bands, dtype, 16)
            pixels = random.integers(9, size=grid[:3]).cumsum(axis=0).astype(dtype)
            cases.append((grid, list(encode(grid, [pixels]))))
    while True:
        grid, tiles = pick(cases, random)
        tiles, at, kind = list(tiles), random.integers(len(tiles)), random.integers(3)
        if kind == 0:
            tiles[at] = mutate(tiles[at], random)
        elif kind == 1:
            tiles[at] = zstandard.compress(mutate(zstandard.decompress(tiles[at]), random))
        else:  # The index's bounds leave the number of tiles as it is.
            height, width, bands = map(int, random.integers((33, 33, 1), (49, 49, 4)))
            grid = Grid(height, width, bands, pick(DTYPES, random), 16)
        data, edges = np.frombuffer(b"".join(tiles), np.uint8), np.cumsum([0, *map(len, tiles)])
        top, left = map(int, random.integers(grid[:2]))
        out = np.empty((grid.bands, *random.integers(1, 40, 2)), grid.dtype)
        try:
            decode_box(grid, edges, lambda a, b, data=data: data[a:b], top, left, out)
        except BadMediaError:
            yield False
        else:
            yield True


TARGETS = (tile_decoder,)
