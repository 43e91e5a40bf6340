"""The geometry of one resampling stage, and the filter taps that follow from it.

A stage is described by a 2×6 integer array: a row for each axis (vertical first), with the columns
below. Along an axis, the stage takes a box of the source, resizes it, takes a window of the result
and may reverse that. Taps stop at the box, just as if it had been cropped first. A window that
reaches past the resized box is padded.

The filter is Pillow's antialiased bilinear: a triangle that widens with the reduction.
"""

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import inline, kernel

BOX_START, BOX_SIZE, RESIZED, WINDOW_START, WINDOW_SIZE, FLIP = range(6)
COLUMNS = 6

PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)


@inline
def _place(axis: Array, pixel: int, padding: int) -> int:
    """Which pixel of the resized box an output pixel shows, or -1 for the fill colour."""
    size: int = axis[RESIZED]
    at: int = axis[WINDOW_START] + (axis[WINDOW_SIZE] - 1 - pixel if axis[FLIP] else pixel)
    if 0 <= at < size:
        return at
    if padding == CONSTANT:
        return -1
    if padding == EDGE or size == 1:
        return min(max(at, 0), size - 1)
    repeated = 1 if padding == SYMMETRIC else 0
    period = 2 * (size - 1 + repeated)
    at %= period
    return at if at < size else period - repeated - at


@inline
def _reach(axis: Array, at: int) -> tuple[int, int]:
    """The pixels of the box that make up one pixel of the resized box."""
    if axis[BOX_SIZE] == axis[RESIZED]:
        return at, at + 1
    scale = axis[BOX_SIZE] / axis[RESIZED]
    radius = max(scale, 1.0)
    centre = (at + 0.5) * scale
    return max(int(centre - radius + 0.5), 0), min(int(centre + radius + 0.5), axis[BOX_SIZE])


@inline
def support(axis: Array, padding: int) -> tuple[int, int]:
    """The range of source pixels that the window needs. It is never empty."""
    first, last = axis[WINDOW_START], axis[WINDOW_START] + axis[WINDOW_SIZE] - 1
    final = axis[RESIZED] - 1
    if padding >= REFLECT and (first < 0 or last > final):
        first, last = 0, final
    start = _reach(axis, min(max(first, 0), final))[0]
    stop = _reach(axis, min(max(last, 0), final))[1]
    return axis[BOX_START] + start, axis[BOX_START] + stop


@kernel
def region(geometry: Array, padding: int) -> tuple[int, int, int, int]:
    """The top, left, bottom and right of the source that a geometry needs."""
    (top, bottom), (left, right) = support(geometry[0], padding), support(geometry[1], padding)
    return top, left, bottom, right


def is_inside(geometry: Array) -> bool:
    """Whether the window needs no padding."""
    start, size = geometry[:, WINDOW_START], geometry[:, WINDOW_SIZE]
    return bool(((start >= 0) & (start + size <= geometry[:, RESIZED])).all())


@kernel
def taps(axis: Array, padding: int) -> tuple[Array, Array, Array]:
    """For each output pixel: its first source pixel, how many it has, and their weights."""
    size = axis[WINDOW_SIZE]
    scale = axis[BOX_SIZE] / axis[RESIZED]
    radius = max(scale, 1.0)
    slope = 1 / radius
    starts, counts = np.empty(size, np.int64), np.zeros(size, np.int64)
    weights = np.zeros((size, int(2 * radius) + 2), np.float32)
    for pixel in range(size):
        at = _place(axis, pixel, padding)
        if at < 0:
            starts[pixel] = support(axis, padding)[0]
            continue
        start, stop = _reach(axis, at)
        starts[pixel], counts[pixel] = axis[BOX_START] + start, stop - start
        offset = start + 0.5 - (at + 0.5) * scale
        total = 0.0
        for tap in range(stop - start):
            total += max(1 - abs(offset + tap) * slope, 0.0)
        share = 1 / total
        for tap in range(stop - start):
            weights[pixel, tap] = max(1 - abs(offset + tap) * slope, 0.0) * share
    return starts, counts, weights
