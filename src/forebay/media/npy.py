"""Arrays of numbers in numpy's `.npy` format, read with no pickle and no trust in the header."""

import io
import math
import tokenize

import numpy as np
from numpy.lib import format as npy

from forebay._system.arrays import Array, Bytes
from forebay.media.images import BadMediaError

NUMERIC = "biufc"

_LONGEST_HEADER = 1 << 14


def read_npy(data: bytes | memoryview | Bytes) -> Array:
    """The array, as a view of `data`."""
    file = io.BytesIO(bytes(data[:_LONGEST_HEADER]))
    try:
        read_header = (
            npy.read_array_header_1_0
            if npy.read_magic(file) == (1, 0)
            else npy.read_array_header_2_0
        )
        shape, by_columns, dtype = read_header(file)
        if dtype.kind not in NUMERIC:
            raise BadMediaError(f"holds {dtype}, not numbers")
        expected = file.tell() + math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or expected != len(data):
            raise BadMediaError(f"is cut short or too long for its shape {shape}")
        return np.ndarray(shape, dtype, data, file.tell(), order="F" if by_columns else "C")
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
        raise BadMediaError("is not a .npy file" if len(data) else "is empty") from None


def write_npy(array: Array) -> bytes:
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)
    return buffer.getvalue()
