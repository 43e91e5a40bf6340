"""Mix the rows of a batch with each other, in place."""

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import kernel

# So many values of every row are set aside at a time, which keeps the copy in the CPU's cache.
_STRIP = 1024


@kernel
def blend(rows: Array, partners: Array, shares: Array) -> None:
    """Keep its share of each row of N×count floats, and take the rest from its partner's."""
    before = np.empty((len(rows), _STRIP), rows.dtype)
    for start in range(0, rows.shape[1], _STRIP):
        size = min(_STRIP, rows.shape[1] - start)
        for row in range(len(rows)):
            source, copy = rows[row, start : start + size], before[row]
            for at in range(size):
                copy[at] = source[at]
        for row in range(len(rows)):
            target, other = rows[row, start : start + size], before[partners[row]]
            own, rest = np.float32(shares[row]), np.float32(1 - shares[row])
            for at in range(size if rest else 0):
                target[at] = other[at] * rest + target[at] * own
