"""How a picture is cut into tiles. docs/formats.md describes what a tile holds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

VERSION = 1
DTYPES = tuple(map(np.dtype, ("uint8", "uint16", "int16", "float32", "int32")))
"""A pack's index stores positions in this list, so its order is part of the format."""
SMALLEST_SIDE, LARGEST_SIDE = 16, 128
MOST_BANDS = 4096
# Larger tiles compress no better, and more of them lies outside a crop.
_TILE_BYTES = 128 << 10


class Grid(NamedTuple):
    """A picture's shape, and the side of its tiles. Those at the right and bottom are cut short."""

    height: int
    width: int
    bands: int
    dtype: np.dtype
    side: int

    @classmethod
    def of(cls, height: int, width: int, bands: int, dtype: np.dtype) -> "Grid":
        side = LARGEST_SIDE
        while side > SMALLEST_SIDE and side * side * bands * dtype.itemsize > _TILE_BYTES:
            side //= 2
        return cls(height, width, bands, dtype, side)

    @property
    def across(self) -> int:
        return -(-self.width // self.side)

    @property
    def pixel_bytes(self) -> int:
        return self.bands * self.dtype.itemsize

    @property
    def word(self) -> np.dtype:
        """The unsigned dtype that values are coded as, so that any bits come back unchanged."""
        return np.dtype(f"u{self.dtype.itemsize}")

    @property
    def subtracts_green(self) -> bool:
        return (self.bands, self.dtype.itemsize) == (3, 1)

    def touched(self, box: Sequence[int]) -> tuple[range, range]:
        """The rows and columns of the tiles in a box of top, left, bottom and right."""
        (top, left, bottom, right), side = box, self.side
        return range(top // side, -(-bottom // side)), range(left // side, -(-right // side))
