"""The geometry of one resampling stage, and the filter taps that follow from it.

A stage is described by a 2×7 integer array: a row for each axis (vertical first), with the columns
below. Along an axis, the stage takes a box of the source, resizes it, takes a window of the result
and may reverse that. Taps stop at the box, just as if it had been cropped first. A window that
reaches past the resized box is padded.

The filters are Pillow's. Its bilinear and bicubic widen with the reduction, and so antialias.
"""

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import inline, kernel

BOX_START, BOX_SIZE, RESIZED, WINDOW_START, WINDOW_SIZE, FLIP, FILTER = range(7)
COLUMNS = 7

FILTERS = ("bilinear", "bicubic", "nearest")
BILINEAR, BICUBIC, NEAREST = range(3)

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
def _radius(axis: Array) -> float:
    if axis[FILTER] == NEAREST:
        return 1.0
    return max(axis[BOX_SIZE] / axis[RESIZED], 1.0) * (2 if axis[FILTER] == BICUBIC else 1)


@inline
def _weight(axis: Array, distance: float) -> float:
    if axis[FILTER] != BICUBIC:
        return max(1 - distance, 0.0)
    if distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    return -0.5 * (((distance - 5) * distance + 8) * distance - 4) if distance < 2 else 0.0


@inline
def _reach(axis: Array, at: int) -> tuple[int, int]:
    """The pixels of the box that make up one pixel of the resized box."""
    if axis[BOX_SIZE] == axis[RESIZED]:
        return at, at + 1
    scale = axis[BOX_SIZE] / axis[RESIZED]
    radius = _radius(axis)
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


@kernel
def taps(axis: Array, padding: int) -> tuple[Array, Array, Array]:
    """For each output pixel: its first source pixel, how many it has, and their weights."""
    size = axis[WINDOW_SIZE]
    scale = axis[BOX_SIZE] / axis[RESIZED]
    radius, slope = _radius(axis), 1 / max(scale, 1.0)
    # Pillow adds the scale up from pixel to pixel, and its rounding decides which is the nearest.
    nearest = np.empty(axis[RESIZED] if axis[FILTER] == NEAREST else 0, np.int64)
    centre = scale / 2
    for at in range(len(nearest)):
        nearest[at], centre = min(int(centre), axis[BOX_SIZE] - 1), centre + scale
    starts, counts = np.empty(size, np.int64), np.zeros(size, np.int64)
    weights = np.zeros((size, int(2 * radius) + 2), np.float32)
    exact = np.empty(weights.shape[1])
    for pixel in range(size):
        at = _place(axis, pixel, padding)
        if at < 0:
            starts[pixel] = support(axis, padding)[0]
            continue
        start, stop = (nearest[at], nearest[at] + 1) if len(nearest) else _reach(axis, at)
        starts[pixel], counts[pixel] = axis[BOX_START] + start, stop - start
        if stop - start == 1:
            weights[pixel, 0] = 1
            continue
        offset = start + 0.5 - (at + 0.5) * scale
        total = 0.0
        for tap in range(stop - start):
            exact[tap] = _weight(axis, abs(offset + tap) * slope)
            total += exact[tap]
        share = 1 / total
        for tap in range(stop - start):
            weights[pixel, tap] = exact[tap] * share
    return starts, counts, weights
