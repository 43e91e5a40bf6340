"""Read and write numeric `.npy` arrays, without pickle and without trusting the header."""

import functools
import io
import math
import tokenize
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy

from forebay._system.arrays import Array, Bytes
from forebay.media.images import BadMediaError

NUMERIC = "biufc"
SIGNATURE = b"\x93NUMPY"
LONGEST_HEADER = 1 << 14

# No bytes back the shape of an empty array, so the size of its file does not limit its sides.
_MOST_EMPTY_ROWS = 1 << 24


class Header(NamedTuple):
    """What the start of a file says about the array, and how long that start is."""

    shape: tuple[int, ...]
    dtype: np.dtype
    order: Literal["C", "F"]
    nbytes: int


def read_npy(data: bytes | memoryview | Bytes) -> Array:
    """The array, as a view of `data`."""
    shape, dtype, order, start = read_header(data, len(data))
    try:
        return np.ndarray(shape, dtype, data, start, order=order)
    except (ValueError, TypeError):
        raise BadMediaError("is not a .npy file") from None


def read_header(data: bytes | memoryview | Bytes, file_bytes: int) -> Header:
    """Parse the start of a file, and check it against the size of the whole."""
    start = bytes(data[:12])
    stop = 10 if start[6:7] == b"\x01" else 12  # Where the length of the header ends.
    length = min(stop + int.from_bytes(start[8:stop], "little"), LONGEST_HEADER)
    return _parse(bytes(data[:length]), file_bytes)


@functools.lru_cache(1024)
def _parse(header: bytes, file_bytes: int) -> Header:
    """Parse and check a header. This is cached, as it takes longer than copying a small array."""
    file = io.BytesIO(header)
    try:
        is_first = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, by_columns, dtype = read(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
        raise BadMediaError("is not a .npy file" if file_bytes else "is empty") from None
    if dtype.kind not in NUMERIC:
        raise BadMediaError(f"holds {dtype}, not numbers")
    if min(shape, default=0) < 0 or len(header) + math.prod(shape) * dtype.itemsize != file_bytes:
        raise BadMediaError(f"is cut short or too long for its shape {shape}")
    if 0 in shape and math.prod(filter(None, shape)) > _MOST_EMPTY_ROWS:
        raise BadMediaError(
            f"has the shape {shape}, which is over the limit of {_MOST_EMPTY_ROWS:,} empty rows"
        )
    return Header(shape, dtype, "F" if by_columns else "C", len(header))


def write_npy(array: Array) -> bytes:
    by_columns = array.flags.f_contiguous and not array.flags.c_contiguous
    return _header(array.shape, by_columns, array.dtype.str) + array.tobytes("A")


@functools.lru_cache(1024)
def _header(shape: tuple[int, ...], by_columns: bool, dtype: str) -> bytes:
    fields = {"descr": dtype, "fortran_order": by_columns, "shape": shape}
    npy.write_array_header_1_0(buffer := io.BytesIO(), fields)
    return buffer.getvalue()
