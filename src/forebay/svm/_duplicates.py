"""Equal rows with equal targets are solved as one, with their weights added."""

import numpy as np

from forebay._keyed import step
from forebay._system.arrays import Array
from forebay._system.jit import kernel


@kernel
def merge(hashes: Array, y: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The first of each set of equal rows, each set's weight, and each row's set."""
    size = 2
    while size < 2 * len(y):
        size *= 2
    table, count = np.full(size, -1), 0
    firsts = np.empty(len(y), np.int64)
    owners = np.empty(len(y), np.int64)
    merged = np.zeros(len(y))
    for row in range(len(y)):
        key = step(hashes[row], np.float64(y[row] + 0.0).view(np.uint64))
        place = np.int64(key & np.uint64(size - 1))
        while table[place] >= 0:
            first = firsts[table[place]]
            if hashes[first] == hashes[row] and y[first] == y[row]:
                break
            place = (place + 1) % size
        if table[place] < 0:
            table[place], firsts[count] = count, row
            count += 1
        owners[row] = table[place]
        merged[table[place]] += weights[row]
    return firsts[:count], merged[:count], owners


@kernel
def share_out(points: Array, beta: Array, owners: Array, limits: Array) -> tuple[Array, Array, int]:
    """The rows that have a coefficient, those, and how many are at their limits.

    Each of a set of equal rows takes all that it may, and the next the rest.
    """
    left, is_begun = np.zeros(len(owners)), np.zeros(len(owners), np.bool_)
    for at in range(len(beta)):
        left[points[at]] += beta[at]
    used, coefficients = np.empty(len(owners), np.int64), np.empty(len(owners))
    count = bounded = 0
    for row in range(len(owners)):
        own, limit = owners[row], limits[row]
        if abs(left[own]) > 1e-9 * limit * is_begun[own]:
            used[count], coefficients[count] = row, min(max(left[own], -limit), limit)
            bounded += abs(left[own]) >= limit * (1 - 1e-9)
            left[own] -= coefficients[count]
            count += 1
        is_begun[own] = True
    return used[:count].copy(), coefficients[:count].copy(), bounded
