"""The kernels that warp as OpenCV's `warpAffine` and `warpPerspective` do.

Their parameters are a 3×3 matrix from the result to the source, with pixel centres at whole
numbers, a padding mode, and the colour of constant padding: one number, or one for each channel.
Unlike Pillow, OpenCV pads the source before it blends, so the edge fades into the fill, and it
rounds bytes to the nearest.

Each row of the result is first located in the source. Coordinates are folded back into the source,
and then clamped to one pixel beyond it, so no matrix can cause a stray read.
"""

from typing import Any

import numpy as np

from forebay import _simd as simd
from forebay._system.addresses import flat
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel, leaf
from forebay.media.taps import CONSTANT, REFLECT, SYMMETRIC
from forebay.media.warp import BORDER, row_buffers
from forebay.media.warp_rgb import pack_pixels
from forebay.media.work import takes_work

PADDING, FILL = 9, 10

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


def parameters_of(matrices: Array, padding: int, fill: Array) -> Array:
    """The rows of parameters for N×3×3 matrices that have pixel centres at +0.5."""
    shift = np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])
    table = np.empty((len(matrices), FILL + len(fill)))
    table[:, :PADDING] = ((np.eye(3) - shift) @ matrices @ (np.eye(3) + shift)).reshape(-1, 9)
    table[:, PADDING], table[:, FILL:] = padding, fill
    return table


@inline
def _fill(parameters: Array, channel: int) -> float:
    return parameters[FILL + channel % (len(parameters) - FILL)]  # type: ignore[no-any-return]


@inline
def _project(matrix: Array, y: int, axis: int, points: Array) -> None:
    """One coordinate of the source for each pixel of a row, in float32 as OpenCV has it."""
    first = 0 if axis else 3
    slope, start = np.float32(matrix[first]), np.float32(matrix[first + 1] * y + matrix[first + 2])
    for x in range(len(points)):
        points[x] = slope * np.float32(np.int32(x)) + start
    slope, start = np.float32(matrix[6]), np.float32(matrix[7] * y + matrix[8])
    if slope != 0 or start != 1:
        for x in range(len(points)):
            points[x] /= slope * np.float32(np.int32(x)) + start


@inline
def _reflect(points: Array, size: int, margin: np.float32) -> None:
    """Fold coordinates between two mirrors, which stand `margin` beyond the outer centres."""
    span = max(np.float32(size - 1) + margin + margin, _ONE)
    share = _HALF / span
    for x in range(len(points)):
        point = points[x] + margin
        points[x] = abs(point - (span + span) * np.rint(point * share)) - margin


@leaf
def _locate(
    parameters: Array, y: int, size: tuple[int, int], rounds: bool, cells: Array, parts: Array
) -> None:
    """Fill two arrays of 2×W, vertical first, with whole pixels and the fractions beyond them.

    Pixels lie inside the source, or with constant padding from -1 to its size.
    """
    padding = parameters[PADDING]
    beyond = _ONE if padding == CONSTANT else _ZERO
    for axis in range(2):
        indices, points = cells[axis], parts[axis]
        _project(parameters, y, axis, points)
        if rounds:
            for x in range(len(points)):
                points[x] = np.rint(points[x])
        if padding >= REFLECT:
            _reflect(points, size[axis], _HALF if padding == SYMMETRIC else _ZERO)
        least, most = -beyond, np.float32(size[axis] - 1) + beyond
        for x in range(len(points)):
            point = points[x] if points[x] > least else least  # NaN takes this way too.
            point = point if point < most else most
            whole = np.floor(point)
            indices[x], points[x] = np.int32(whole), point - whole


@inline
def _value(plane: Array, row: int, column: int, fill: float) -> float:
    if np.uintp(row) < np.uintp(plane.shape[0]) and np.uintp(column) < np.uintp(plane.shape[1]):
        return plane[np.uintp(row), np.uintp(column)]  # type: ignore[no-any-return]
    return fill


@kernel
def warp_nearest(planes: Array, parameters: Array, out: Array) -> None:
    """Warp any number of planes without blending."""
    _pick(planes, parameters, *row_buffers(out.shape[2]), out)


@leaf
def _pick(planes: Array, parameters: Array, cells: Array, parts: Array, out: Array) -> None:
    height, width = np.uint32(planes.shape[1]), np.uint32(planes.shape[2])
    # Each row of `cells` is read as coordinates, and then reused for what follows from them.
    rows = places = cells[0].view(np.uint32)
    columns = is_outside = cells[1].view(np.uint32)
    for y in range(out.shape[1]):
        _locate(parameters, y, planes.shape[1:], True, cells, parts)
        # With the tests in loops of their own, which are vectorised, a look-up has no branch.
        for x in range(len(places)):
            row, column = rows[x], columns[x]
            outside = (row >= height) | (column >= width)
            places[x], is_outside[x] = 0 if outside else row * width + column, outside
        for channel in range(len(planes)):
            source, line = flat(planes[channel]), out[channel, y]
            fill = out.dtype.type(_fill(parameters, channel))
            for x in range(len(line)):
                line[x] = source[places[x]]
            for x in range(len(line)):
                value = line[x]
                line[x] = fill if is_outside[x] else value


@kernel
def warp_values(planes: Array, parameters: Array, out: Array) -> None:
    """Blend any number of planes of bytes or floats."""
    _blend(planes, parameters, *row_buffers(out.shape[2]), out)


@inline
def _between(first: float, second: float, part: float) -> float:
    # Without the test, a NaN with no weight would spread.
    return first + (second - first) * part if part else first


@leaf
def _blend(planes: Array, parameters: Array, cells: Array, parts: Array, out: Array) -> None:
    for y in range(out.shape[1]):
        _locate(parameters, y, planes.shape[1:], False, cells, parts)
        for channel in range(len(planes)):
            plane, line, fill = planes[channel], out[channel, y], _fill(parameters, channel)
            for x in range(len(line)):
                top, left, across = cells[0, x], cells[1, x], parts[1, x]
                a, b = _value(plane, top, left, fill), _value(plane, top, left + 1, fill)
                c, d = _value(plane, top + 1, left, fill), _value(plane, top + 1, left + 1, fill)
                value = _between(_between(a, b, across), _between(c, d, across), parts[0, x])
                line[x] = np.rint(value) if out.itemsize == 1 else value


@takes_work(lambda inputs: 4 * (inputs.sizes + 2 * BORDER).prod(axis=1))
@kernel
def warp_colours(planes: Bytes, parameters: Array, out: Bytes, work: Bytes) -> None:
    """Blend three planes of bytes. `work` holds a word for each pixel, with a border."""
    height, width = planes.shape[1] + 2 * BORDER, planes.shape[2] + 2 * BORDER
    words = work[: 4 * height * width].view(np.uint32).reshape(height, width)
    pack_pixels(planes, words)
    cells, parts = row_buffers(out.shape[2])
    _blend_colours(words, parameters, cells, parts, np.empty((2, out.shape[2]), np.uint64), out)


@inline
def _fill_border(words: Array, parameters: Array) -> None:
    colour = 0
    for channel in range(3):
        colour |= int(_fill(parameters, channel)) << 8 * channel
    for y in range(len(words)):
        line = words[y]
        line[: BORDER if BORDER <= y < len(words) - BORDER else len(line)] = colour
        line[len(line) - BORDER :] = colour


@inline
def _level(word: np.uint32, channel: int) -> np.float32:
    return np.float32(np.int32(word >> np.uint32(8 * channel) & np.uint32(255)))


@inline
def _blend_channel(taps: Any, channel: int, down: np.float32, across: np.float32) -> np.int32:
    a, b = _level(taps[0], channel), _level(taps[1], channel)
    left = a + (_level(taps[2], channel) - a) * down
    right = b + (_level(taps[3], channel) - b) * down
    return np.int32(left + (right - left) * across + _HALF)


@leaf
def _blend_colours(
    words: Array, parameters: Array, cells: Array, parts: Array, pairs: Array, out: Bytes
) -> None:
    """Each row's taps are first gathered into `pairs`, so that blending them is vectorised."""
    if parameters[PADDING] == CONSTANT:
        _fill_border(words, parameters)
    size = words.shape[0] - 2 * BORDER, words.shape[1] - 2 * BORDER
    source, pitch = flat(words).view(np.uint8), np.int32(words.shape[1])
    rows, columns, downs, acrosses = cells[0], cells[1], parts[0], parts[1]
    starts, uppers, lowers = rows.view(np.uint32), pairs[0], pairs[1]
    above, below = uppers.view(np.uint32), lowers.view(np.uint32)
    for y in range(out.shape[1]):
        _locate(parameters, y, size, False, cells, parts)
        for x in range(len(rows)):
            rows[x] = (rows[x] + BORDER) * pitch + columns[x] + BORDER
        for x in range(len(rows)):
            uppers[x] = simd.load_little(source, 4 * starts[x])
            lowers[x] = simd.load_little(source, 4 * starts[x] + 4 * pitch)
        for x in range(len(rows)):
            taps = above[2 * x], above[2 * x + 1], below[2 * x], below[2 * x + 1]
            red = _blend_channel(taps, 0, downs[x], acrosses[x])
            green = _blend_channel(taps, 1, downs[x], acrosses[x])
            rows[x] = red | green << 8 | _blend_channel(taps, 2, downs[x], acrosses[x]) << 16
        for channel in range(3):
            plane = out[channel, y]
            for x in range(len(rows)):
                plane[x] = starts[x] >> np.uint32(8 * channel)
