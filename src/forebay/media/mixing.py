"""Mix the rows of a batch with each other, in place."""

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import kernel

# This many values of every row are copied at a time, which keeps the copy in the CPU's cache.
_STRIP = 1024


@kernel
def blend(rows: Array, partners: Array, shares: Array) -> None:
    """Mix each row of N×count values with its partner row, keeping `shares` of the row itself.

    The values are floats, or whole numbers of 16 bits, which are rounded.
    """
    before = np.empty((len(rows), _STRIP), rows.dtype)
    for start in range(0, rows.shape[1], _STRIP):
        size = min(_STRIP, rows.shape[1] - start)
        for row in range(len(rows)):
            source, copy = rows[row, start : start + size], before[row]
            for at in range(size):
                copy[at] = source[at]
        for row in range(len(rows)):
            target, partner = rows[row, start : start + size], before[partners[row]]
            share, rest = np.float32(shares[row]), np.float32(1 - shares[row])
            for at in range(size if rest else 0):
                value = partner[at] * rest + target[at] * share
                target[at] = np.rint(value) if rows.itemsize == 2 else value
