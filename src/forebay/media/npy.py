"""Read and write numeric `.npy` arrays, without pickle and without trusting the header."""

import functools
import io
import math
import tokenize

import numpy as np
from numpy.lib import format as npy

from forebay._system.arrays import Array, Bytes
from forebay.media.images import BadMediaError

NUMERIC = "biufc"

_LONGEST_HEADER = 1 << 14
# No bytes back the shape of an empty array, so the size of its file does not limit its sides.
_MOST_EMPTY_ROWS = 1 << 24


def read_npy(data: bytes | memoryview | Bytes) -> Array:
    """The array, as a view of `data`."""
    start = bytes(data[:12])
    stop = 10 if start[6:7] == b"\x01" else 12  # Where the length of the header ends.
    header = bytes(data[: min(stop + int.from_bytes(start[8:stop], "little"), _LONGEST_HEADER)])
    try:
        shape, by_columns, dtype = _parse(header)
        if dtype.kind not in NUMERIC:
            raise BadMediaError(f"holds {dtype}, not numbers")
        expected = len(header) + math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or expected != len(data):
            raise BadMediaError(f"is cut short or too long for its shape {shape}")
        if 0 in shape and math.prod(filter(None, shape)) > _MOST_EMPTY_ROWS:
            raise BadMediaError(
                f"has the shape {shape}, which is over the limit of {_MOST_EMPTY_ROWS:,} empty rows"
            )
        return np.ndarray(shape, dtype, data, len(header), order="F" if by_columns else "C")
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
        raise BadMediaError("is not a .npy file" if len(data) else "is empty") from None


@functools.lru_cache(1024)
def _parse(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Parse a header. This is cached, as it takes far longer than copying a small array."""
    file = io.BytesIO(header)
    is_first = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)


def write_npy(array: Array) -> bytes:
    by_columns = array.flags.f_contiguous and not array.flags.c_contiguous
    return _header(array.shape, by_columns, array.dtype.str) + array.tobytes("A")


@functools.lru_cache(1024)
def _header(shape: tuple[int, ...], by_columns: bool, dtype: str) -> bytes:
    fields = {"descr": dtype, "fortran_order": by_columns, "shape": shape}
    npy.write_array_header_1_0(buffer := io.BytesIO(), fields)
    return buffer.getvalue()
