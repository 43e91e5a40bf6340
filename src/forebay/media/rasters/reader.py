"""What the readers of rasters share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay.media.images import BadMediaError

DTYPES = ("uint8", "uint16", "int16", "float32")

_STRIP_BYTES = 4 << 20


@dataclass(frozen=True)
class RasterReader:
    """An open raster, whose pixels are read only when they are asked for."""

    shape: tuple[int, int, int]
    """The height, the width and the number of bands."""
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]
    """As `rows`, in any byte order."""
    nodata: float | None = None
    """The value that the file declares to mean "no data"."""

    def __post_init__(self) -> None:
        if self.dtype.name not in DTYPES:
            raise BadMediaError(
                f"holds {self.dtype.name}, and a raster holds uint8, uint16, int16 or float32; "
                "convert it to one of those that fits its values"
            )
        if min(self.shape) < 1:
            raise BadMediaError(f"has no pixels: its shape is {self.shape}")
        object.__setattr__(self, "dtype", np.dtype(self.dtype.name))

    def rows(self, top: int, bottom: int) -> Array:
        """These rows as h×W×C, with any strides. They may be read-only."""
        return self.read(top, min(bottom, self.shape[0])).astype(self.dtype, copy=False)

    def has_gaps(self, values: Array) -> bool:
        """Whether any of these values is the one for "no data". NaN does not count."""
        return self.nodata is not None and bool((values == self.nodata).any())

    def strips(self) -> Iterator[Array]:
        """All rows from the top, a few megabytes at a time."""
        height, width, bands = self.shape
        step = max(_STRIP_BYTES // (width * bands * self.dtype.itemsize), 1)
        return (self.rows(top, top + step) for top in range(0, height, step))
