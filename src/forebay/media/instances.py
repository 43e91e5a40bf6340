"""A mask for each of N objects, stored as the runs of equal values that are not zero.

docs/formats.md gives the layout. No run crosses the end of a row, so a box is decoded by clipping
the runs to it, in a time that follows the box's area.
"""

import struct
from collections.abc import Sequence

import numpy as np
import zstandard

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import leaf
from forebay.media.images import MOST_PIXELS, BadMediaError

MOST_BYTES = 1 << 33
"""The limit on the decoded size of one sample's masks."""

_HEADER = struct.Struct("<III2s")
_DTYPES = {np.dtype(code).str[1:].encode(): np.dtype(code) for code in "?bBhHiIqQefd"}
_MOST_RUNS = 1 << 26
_RUN_BYTES = 16
_DAMAGED = "is damaged: its instance masks do not decode"


def encode(masks: Array) -> bytes:
    """Compress N×H×W whole numbers of any dtype."""
    count, height, width = masks.shape
    code = masks.dtype.str[1:].encode()
    fits = 0 < height * width <= MOST_PIXELS and count * height < 1 << 31
    if not fits or masks.nbytes > MOST_BYTES or code not in _DTYPES:
        raise BadMediaError(
            f"has instance masks of {masks.dtype} with shape {masks.shape}; give N×H×W with the "
            "image's height and width, even if N is 0, and at most 8 GiB"
        )
    runs = np.concatenate(
        [np.empty((4, 0), "<i4"), *(_runs(mask, n * height) for n, mask in enumerate(masks))], 1
    )
    if runs.shape[1] > _MOST_RUNS:
        raise BadMediaError("has instance masks that are mostly noise; give them as a plain array")
    runs[:3] = np.diff(runs[:3], prepend=0)
    return _HEADER.pack(count, height, width, code) + zstandard.compress(runs.tobytes())


def _runs(mask: Array, first_row: int) -> Array:
    """The row, left, right and value of each run, as 4×R."""
    used = np.flatnonzero(mask.any(axis=1))
    padded = np.pad(mask[used], ((0, 0), (1, 1)))
    rows, edges = np.divmod(np.flatnonzero(padded[:, 1:] != padded[:, :-1]), mask.shape[1] + 1)
    values = padded[rows, edges + 1]
    starts = np.flatnonzero(values)
    with np.errstate(invalid="ignore"):
        integers = values[starts].astype("<i4")
    if (integers != values[starts]).any():
        raise BadMediaError(
            "has instance masks that are not whole numbers of 32 bits; round or threshold them"
        )
    runs = first_row + used[rows[starts]], edges[starts], edges[starts + 1], integers
    return np.stack(runs).astype("<i4")


def decode(data: Bytes, size: tuple[int, int], nbytes: int, box: Sequence[int]) -> Array:
    """Decode a box (top, left, bottom, right) of masks of height and width `size` and `nbytes`."""
    try:
        count, height, width, code = _HEADER.unpack_from(data.data)
        dtype, frame = _DTYPES[code], data[_HEADER.size :].data
        values = count * height * width
        if (height, width) != size or values * dtype.itemsize != nbytes:
            raise BadMediaError(_DAMAGED)
        if not 0 <= zstandard.frame_content_size(frame) <= _RUN_BYTES * min(values, _MOST_RUNS):
            raise BadMediaError(_DAMAGED)
        runs = np.frombuffer(zstandard.decompress(frame), "<i4").reshape(4, -1)
    except (struct.error, KeyError, ValueError, zstandard.ZstdError):
        raise BadMediaError(_DAMAGED) from None
    top, left, bottom, right = map(int, box)
    out, word = np.zeros((count, bottom - top, right - left), dtype), f"u{dtype.itemsize}"
    with np.errstate(over="ignore"):
        paints = runs[3].astype(dtype).view(word)
    if not _paint(runs, paints, height, width, top, left, out.view(word)):
        raise BadMediaError(_DAMAGED)
    return out


@leaf
def _paint(
    runs: Array, paints: Array, height: int, width: int, top: int, left: int, out: Array
) -> bool:
    """Fill in the runs. Returns false unless they are in order and do not overlap."""
    row = start = stop = 0
    for run in range(len(paints)):
        earliest = 0 if runs[0, run] else stop
        row, start, stop = row + runs[0, run], start + runs[1, run], stop + runs[2, run]
        if runs[0, run] < 0 or row >= len(out) * height or not earliest <= start < stop <= width:
            return False
        y = row % height - top
        if 0 <= y < out.shape[1]:
            out[row // height, y, max(start - left, 0) : max(stop - left, 0)] = paints[run]
    return True
