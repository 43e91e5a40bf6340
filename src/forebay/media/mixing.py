"""Mix the rows of a batch with each other, in place."""

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import kernel

# This many values of every row are copied at a time, which keeps the copy in the CPU's cache.
_STRIP = 1024


@kernel
def blend(rows: Array, partners: Array, shares: Array) -> None:
    """Mix each row of N×count floats with its partner row, keeping `shares` of the row itself."""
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
                target[at] = partner[at] * rest + target[at] * share
