"""Rows of an RBF kernel from the differences between points, which no distance makes imprecise.

This is many times slower than the products of `_rows`, so it serves only where those cancel.
"""

from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import leaf

_NO_COLUMN = 1 << 40


@leaf
def rbf_rows(
    first: int, last: int, points: Any, gamma: float, batch: Any, out: Array, slots: Array
) -> None:
    """These rows of a sparse batch against all of the sparse points, into `out[slots[r]]`."""
    (starts, columns, numbers, offsets), (indptr, indices, values, _) = points, batch
    for row in range(first, last):
        line = out[slots[row]]
        for point in range(len(offsets)):
            at, other, distance = indptr[row], starts[point], 0.0
            while at < indptr[row + 1] or other < starts[point + 1]:
                left = indices[at] if at < indptr[row + 1] else _NO_COLUMN
                right = columns[other] if other < starts[point + 1] else _NO_COLUMN
                difference = 0.0
                if left <= right:
                    difference, at = values[at], at + 1
                if right <= left:
                    difference, other = difference - numbers[other], other + 1
                distance += difference * difference
            line[point] = np.exp(-gamma * distance)
