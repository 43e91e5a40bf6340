"""Solve equal rows with equal targets as one row, with their weights added."""

import numpy as np

from forebay._keyed import step
from forebay._system.arrays import Array
from forebay._system.jit import kernel


@kernel
def merge(hashes: Array, y: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Group equal rows. Return each group's first row and total weight, and each row's group."""
    size = 2
    while size < 2 * len(y):
        size *= 2
    table, count = np.full(size, -1), 0
    firsts = np.empty(len(y), np.int64)
    owners = np.empty(len(y), np.int64)
    merged = np.zeros(len(y))
    for row in range(len(y)):
        key = step(hashes[row], np.float64(y[row] + 0.0).view(np.uint64))
        bucket = np.int64(key & np.uint64(size - 1))
        while table[bucket] >= 0:
            first = firsts[table[bucket]]
            if hashes[first] == hashes[row] and y[first] == y[row]:
                break
            bucket = (bucket + 1) % size
        if table[bucket] < 0:
            table[bucket], firsts[count] = count, row
            count += 1
        owners[row] = table[bucket]
        merged[table[bucket]] += weights[row]
    return firsts[:count], merged[:count], owners


@kernel
def share_out(points: Array, beta: Array, owners: Array, limits: Array) -> tuple[Array, Array, int]:
    """Split coefficients among equal rows, filling each row to its limit before the next.

    Returns the rows that get a coefficient, the coefficients, and how many are at their limit.
    """
    left, is_begun = np.zeros(len(owners)), np.zeros(len(owners), np.bool_)
    for at in range(len(beta)):
        left[points[at]] += beta[at]
    used, coefficients = np.empty(len(owners), np.int64), np.empty(len(owners))
    count = bounded = 0
    for row in range(len(owners)):
        group, limit = owners[row], limits[row]
        if abs(left[group]) > 1e-9 * limit * is_begun[group]:
            used[count], coefficients[count] = row, min(max(left[group], -limit), limit)
            bounded += abs(left[group]) >= limit * (1 - 1e-9)
            left[group] -= coefficients[count]
            count += 1
        is_begun[group] = True
    return used[:count].copy(), coefficients[:count].copy(), bounded
