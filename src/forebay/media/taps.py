"""The geometry of one resampling stage, and the filter taps that follow from it.

A stage is described by a 2×7 integer array: a row for each axis (vertical first), with the columns
below. Along an axis, the stage takes a box of the source, resizes it, takes a window of the result
and may reverse that. Taps stop at the box, just as if it had been cropped first. A window that
reaches past the resized box is padded.

The first three filters are Pillow's. Its bilinear and bicubic widen with the reduction, and so
antialias. Then come the variants that torchvision applies to tensors, and OpenCV's, which do not
antialias.
"""

from typing import NamedTuple

import numpy as np
from numba import carray

from forebay._system.addresses import flat, pointer
from forebay._system.arrays import Array
from forebay._system.jit import inline, kernel

BOX_START, BOX_SIZE, RESIZED, WINDOW_START, WINDOW_SIZE, FLIP, FILTER = range(7)
COLUMNS = 7
_MOST_WEIGHT_BITS = 20

PILLOW_FILTERS = ("bilinear", "bicubic", "nearest")
FILTERS = (
    *PILLOW_FILTERS,
    "torch nearest",  # Takes the pixel under the top left corner, and not under the centre.
    "torch nearest-exact",  # Takes the pixel under the centre, calculated in float32.
    "unclipped bicubic",  # Does not clip bytes between the two passes.
    "bicubic across first",  # Always resizes the width before the height.
    "bilinear into black",  # For warps only, as is the next: see `warp_edges`.
    "bilinear into fill",
    "opencv bilinear",
    "opencv bicubic",  # Is sharper than Pillow's, and repeats the pixels at the edge.
    "opencv nearest",  # In a resize it is "torch nearest", calculated in float64.
)
BILINEAR, BICUBIC, NEAREST, TORCH_NEAREST, TORCH_NEAREST_EXACT = range(5)
UNCLIPPED_BICUBIC, BICUBIC_ACROSS_FIRST, INTO_BLACK, INTO_FILL = range(5, 9)
OPENCV_BILINEAR, OPENCV_BICUBIC, OPENCV_NEAREST = range(9, 12)
# Added to a nearest filter if the box was flipped before the resize, which then takes other pixels.
MIRRORED = 16
CLIPPED_FILTERS = BICUBIC, BICUBIC_ACROSS_FIRST
_NEAREST_FILTERS = NEAREST, TORCH_NEAREST, TORCH_NEAREST_EXACT, OPENCV_NEAREST

PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)


@inline
def _padded_index(axis: Array, pixel: int, padding: int) -> int:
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


def after_flips(filters: Array | int, flips: Array) -> Array:
    """Add `MIRRORED` to the nearest filters of axes that were flipped before the resize."""
    is_nearest = (filters >= NEAREST) & (filters <= TORCH_NEAREST_EXACT)
    marked: Array = filters + MIRRORED * flips * (is_nearest | (filters == OPENCV_NEAREST))
    return marked


@inline
def _is_cubic(axis: Array) -> bool:
    return axis[FILTER] in (BICUBIC, UNCLIPPED_BICUBIC, BICUBIC_ACROSS_FIRST)


@inline
def _is_nearest(axis: Array) -> bool:
    return axis[FILTER] % MIRRORED in _NEAREST_FILTERS


@inline
def clips(geometry: Array) -> bool:
    """Whether the filter is one whose library rounds and clips to bytes between its passes."""
    return geometry[0, FILTER] in CLIPPED_FILTERS


@inline
def clipped_axis(geometry: Array) -> int:
    """The axis that is resized first, if bytes are clipped between the two passes, or else -1.

    A bicubic filter overshoots, so the order changes sharp edges by many grey levels. Pillow 13
    goes across first, unless the height shrinks by over twice as many pixels as the width.
    """
    down = geometry[0, BOX_SIZE] - geometry[0, RESIZED]
    across = geometry[1, BOX_SIZE] - geometry[1, RESIZED]
    if not clips(geometry) or down == 0 or across == 0:
        return -1
    return 0 if geometry[0, FILTER] == BICUBIC and down > max(2 * across, 0) else 1


@inline
def _radius(axis: Array) -> float:
    scale: float = axis[BOX_SIZE] / axis[RESIZED]
    if axis[FILTER] % MIRRORED in (TORCH_NEAREST, OPENCV_NEAREST):
        return 1 + scale / 2
    if _is_nearest(axis) or axis[FILTER] == OPENCV_BILINEAR:
        return 1.0
    if axis[FILTER] == OPENCV_BICUBIC:
        return 2.0
    return max(scale, 1.0) * (2 if _is_cubic(axis) else 1)


@inline
def _weight(is_cubic: bool, distance: float) -> float:
    if not is_cubic:
        return max(1 - distance, 0.0)
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    return near if distance < 1 else far if distance < 2 else 0.0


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


@inline
def _find_nearest(axis: Array, nearest: Array) -> None:
    """For each pixel of the resized box, find the pixel of the box that it shows."""
    kind, last = axis[FILTER] % MIRRORED, axis[BOX_SIZE] - 1
    scale = axis[BOX_SIZE] / axis[RESIZED]
    # Pillow adds the scale up from pixel to pixel, and its rounding decides which is the nearest.
    centre = scale / 2
    for at in range(len(nearest)):
        pixel = int(centre)
        if kind == OPENCV_NEAREST:
            pixel = int(at * (1 / (axis[RESIZED] / axis[BOX_SIZE])))
        elif kind != NEAREST:
            position = np.float32(at if kind == TORCH_NEAREST else at + 0.5)
            pixel = int(position * np.float32(scale))
        if axis[FILTER] >= MIRRORED:
            nearest[len(nearest) - 1 - at] = last - min(pixel, last)
        else:
            nearest[at] = min(pixel, last)
        centre += scale


@inline
def _weigh_opencv_cubic(offset: float, count: int, weights: Array) -> None:
    """`offset` is the place of the first pixel. Taps beyond the box add to the pixel at its end."""
    first = int(np.floor(-offset)) - 1
    for tap in range(count):
        weights[tap] = 0
    for tap in range(first, first + 4):
        distance = abs(offset + tap)
        near = (1.25 * distance - 2.25) * distance * distance + 1
        far = -0.75 * (((distance - 5) * distance + 8) * distance - 4)
        weights[min(max(tap, 0), count - 1)] += near if distance < 1 else far


@inline
def _weigh(axis: Array, at: int, start: int, stop: int, weights: Array) -> None:
    """The weights of the pixels from `start` to `stop` in one pixel of the resized box."""
    if stop - start == 1:
        weights[0] = 1
        return
    scale = axis[BOX_SIZE] / axis[RESIZED]
    slope, offset = 1 / max(scale, 1.0), start + 0.5 - (at + 0.5) * scale
    if axis[FILTER] == OPENCV_BICUBIC:
        _weigh_opencv_cubic(offset, stop - start, weights)
        return
    slope, total = 1.0 if axis[FILTER] == OPENCV_BILINEAR else slope, 0.0
    is_cubic = _is_cubic(axis)
    for tap in range(stop - start):
        weights[tap] = _weight(is_cubic, abs(offset + tap) * slope)
        total += weights[tap]
    share = 1 / total
    for tap in range(stop - start):
        weights[tap] *= share


@kernel
def _exact_taps(axis: Array, padding: int) -> tuple[Array, Array, Array]:
    size = axis[WINDOW_SIZE]
    nearest = np.empty(axis[RESIZED] if _is_nearest(axis) else 0, np.int64)
    _find_nearest(axis, nearest)
    starts, counts = np.empty(size, np.int64), np.zeros(size, np.int64)
    weights = np.zeros((size, int(2 * _radius(axis)) + 2))
    for pixel in range(size):
        at = _padded_index(axis, pixel, padding)
        if at < 0:
            starts[pixel] = support(axis, padding)[0]
            continue
        start, stop = (nearest[at], nearest[at] + 1) if len(nearest) else _reach(axis, at)
        starts[pixel], counts[pixel] = axis[BOX_START] + start, stop - start
        _weigh(axis, at, start, stop, weights[pixel])
    return starts, counts, weights


@kernel
def taps(axis: Array, padding: int) -> tuple[Array, Array, Array]:
    """For each output pixel: its first source pixel, how many it has, and their weights."""
    starts, counts, weights = _exact_taps(axis, padding)
    return starts, counts, weights.astype(np.float32)


class PairedTaps(NamedTuple):
    """The taps of an axis in fixed point, two neighbours at a time."""

    starts: Array
    """For each output pixel, its first source, counted from the first that any pixel needs."""
    counts: Array
    """The number of pairs, which is at least one."""
    weights: Array
    """Pixels×`most_pairs` of int32, each of which holds two int16."""
    bits: int
    """The weights' fractional bits."""


@inline
def most_pairs(axis: Array) -> int:
    """No pixel has more pairs of taps than this."""
    return int(_radius(axis)) + 2


@kernel
def paired_taps(axis: Array, padding: int, even_starts: np.bool_) -> PairedTaps:
    """`taps` with as many fractional bits as let the largest weight fit an int16.

    Weights of zero fill the pairs. With `even_starts`, one goes before an odd start. Otherwise one
    goes before an odd number of taps, so that a start may be -1, but no pair ends past the source.
    """
    starts, counts, exact = _exact_taps(axis, padding)
    largest, bits = 0.0, _MOST_WEIGHT_BITS
    for weight in flat(exact):
        largest = max(largest, weight)
    while largest * (1 << bits) >= (1 << 15) - 2:
        bits -= 1
    weights = np.zeros((len(starts), most_pairs(axis)), np.int32)
    shorts = carray(pointer(weights.ctypes.data), (2 * weights.size,), np.int16)
    origin, unit = support(axis, padding)[0], float(1 << bits)
    for pixel in range(len(starts)):
        start, count = starts[pixel] - origin, max(counts[pixel], 1)
        skipped = (start if even_starts else count) & 1
        starts[pixel], counts[pixel] = start - skipped, (skipped + count + 1) >> 1
        # Rounding the running sum makes the weights add up to one, so a flat colour stays as it is.
        first, total, given = 2 * weights.shape[1] * pixel + skipped, 0.5 + unit, int(unit)
        for tap in range(count):
            total += exact[pixel, tap] * unit  # It starts above one, so that `int` rounds it down.
            shorts[np.uintp(first + tap)], given = int(total) - given, int(total)
    return PairedTaps(starts, counts, weights, bits)
