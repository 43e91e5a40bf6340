"""Passes over all variables: how far they are from optimal, and which should be worked on next."""

from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import inline, kernel


@kernel
def survey(problem: Any, f: Array) -> tuple[Array, Array, float, float, Array]:
    """Measure how far each variable is from optimal.

    Returns the 2×N scores for rising and falling, their maxima by group, the gap, the duality gap,
    and the middle of each group's gradients.
    """
    points, targets, low, high, groups, beta, group_count = problem
    scores, ends = np.empty((2, len(beta))), np.empty((group_count, 2))
    for at in range(len(beta)):
        gradient = f[np.uint64(points[at])] - targets[at]
        scores[0, at] = -gradient if beta[at] < high[at] else -np.inf
        scores[1, at] = gradient if beta[at] > low[at] else -np.inf
    gap, slack, middles = 0.0, 0.0, np.zeros(group_count)
    for group in range(group_count):
        rise = fall = -np.inf
        for at in range(len(beta)):
            if groups[at] == group:
                rise, fall = max(rise, scores[0, at]), max(fall, scores[1, at])
        ends[group, 0], ends[group, 1] = rise, fall
        gap, middle = max(gap, rise + fall), (fall - rise) / 2
        middles[group] = middle if rise + fall > -np.inf else 0.0
        for at in range(len(beta) if rise + fall > 0 else 0):
            rising = (high[at] - beta[at]) * max(scores[0, at] + middle, 0.0)
            falling = (beta[at] - low[at]) * max(scores[1, at] - middle, 0.0)
            slack += rising + falling if groups[at] == group else 0.0
    return scores, ends, gap, slack, middles


@inline
def _sift(values: Array, items: Array, size: int, value: float, item: int) -> None:
    """Replace the lowest value of a min-heap."""
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += child + 1 < size and values[child + 1] < values[child]
        if values[child] >= value:
            break
        values[at], items[at], at = values[child], items[child], child
    values[at], items[at] = value, item


@kernel
def _highest(scores: Array, groups: Array, group: int, taken: Array, count: int) -> Array:
    """The variables with the highest scores, best first, and then -1."""
    values, items = np.full(count, -np.inf), np.full(count, -1)
    for at in range(len(scores)):
        if scores[at] > values[0] and groups[at] == group and not taken[at]:
            _sift(values, items, count, scores[at], at)
    for size in range(count - 1, 0, -1):
        lowest = items[0]
        _sift(values, items, size, values[size], items[size])
        items[size] = lowest
    return items


@kernel
def choose(scores: Array, ends: Array, groups: Array, kept: Array, count: int) -> Array:
    """`count` variables besides those that are kept: the worst violators from both ends in turn."""
    taken = np.zeros(scores.shape[1], np.bool_)
    for member in kept:
        taken[member] = True
    chosen, filled = np.empty(count, np.int64), 0
    worst = int(len(ends) > 1 and ends[1, 0] + ends[1, 1] > ends[0, 0] + ends[0, 1])
    lists = 2 * len(ends)
    while filled < count:
        before, depth = filled, (count - filled) // lists + 1
        ranked = np.empty((lists, depth), np.int64)
        for number in range(lists):
            best = _highest(scores[number % 2], groups, number // 2 ^ worst, taken, depth)
            for rank in range(depth):
                ranked[number, rank] = best[rank]
        for rank in range(depth):
            for number in range(lists):
                member = ranked[number, rank]
                if member >= 0 and not taken[member] and filled < count:
                    chosen[filled], taken[member], filled = member, True, filled + 1
        if filled == before:
            break
    return chosen[:filled]
