"""The blending warp of `warp`, made fast for three planes of bytes.

Shifts and shears along one axis give all pixels of a row, or of a column, the same weights. Those
are blended a run at a time, in fixed point. Any other warp gathers the taps of eight pixels at a
time, blends them across in fixed point, and then down in floats.
"""

from typing import Any

import numpy as np
from numba import carray

from forebay import _simd as simd
from forebay._simd_pixels import RUN, dot, gather_pixels, merge_sums, pair_lanes
from forebay._system.addresses import flat, pointer
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel, leaf
from forebay.media.passes import SUMS, add_rows
from forebay.media.taps import BICUBIC
from forebay.media.transposing import transpose
from forebay.media.warp import (
    BORDER,
    FILTER,
    NUDGE,
    OUTSIDE,
    TAPS,
    along_row,
    cubic_weights,
    fill_of,
    finish_edges,
    inside_span,
    is_affine,
    locate,
    row_buffers,
    row_terms,
    tap_index,
    tap_weights,
)
from forebay.media.work import takes_work

_WEIGHT_BITS = 14
_UNIT = 1 << _WEIGHT_BITS
_LANES = 8  # The pixels that `gather_pixels` takes.
_ROUNDER = np.float32(1.5 * 2**23)  # Adding and then subtracting this rounds a float32.


@takes_work(lambda inputs: 4 * (inputs.sizes + 2 * BORDER).prod(axis=1))
@kernel
def warp_colours(planes: Bytes, parameters: Array, out: Bytes, work: Bytes) -> None:
    """Blend three planes of bytes. `work` holds a word for each pixel, with a border."""
    height, width = planes.shape[1] + 2 * BORDER, planes.shape[2] + 2 * BORDER
    turned = parameters.copy()  # The same warp, for the transposed picture.
    turned[0], turned[1], turned[2] = parameters[4], parameters[3], parameters[5]
    turned[3], turned[4], turned[5] = parameters[1], parameters[0], parameters[2]
    if _slides_rows(parameters):
        _slide_rows(planes, parameters, out)
    elif _slides_rows(turned) and planes.shape == out.shape:
        shape = len(planes), planes.shape[2], planes.shape[1]
        columns = carray(pointer(out.ctypes.data), shape, np.uint8)
        moved = carray(pointer(work.ctypes.data), shape, np.uint8)
        transpose(planes, parameters, columns)
        _slide_rows(columns, turned, moved)
        transpose(moved, parameters, out)
    else:
        words = carray(pointer(work.ctypes.data), (height, width), np.uint32)
        pack_pixels(planes, words)
        _blend_pixels(work, height, width, parameters, out)
    finish_edges(planes, parameters, out)


@inline
def _slides_rows(matrix: Array) -> bool:
    """Whether each row of the result is one row of the source, moved sideways."""
    keeps_rows = matrix[3] == 0 and matrix[4] == 1 and matrix[5] == np.floor(matrix[5])
    return bool(is_affine(matrix) and matrix[0] == 1 and keeps_rows)


@inline
def _fixed(weight: Any) -> Any:
    """A float32 weight, or a vector of them, in whole multiples of one over `_UNIT`."""
    return weight * np.float32(_UNIT) + _ROUNDER - _ROUNDER


@inline
def _remainder(others: Any) -> Any:
    """The weight that makes a sum of one with the others, so that a flat colour keeps its level."""
    return others * np.float32(-1) + np.float32(_UNIT)


@inline
def _fills(parameters: Array) -> tuple[np.uint8, ...]:
    return (
        np.uint8(fill_of(parameters, 0)),
        np.uint8(fill_of(parameters, 1)),
        np.uint8(fill_of(parameters, 2)),
    )


@inline
def _fill_range(target: Bytes, start: int, stop: int, value: np.uint8) -> None:
    for at in range(start, stop):
        target[np.uintp(at)] = value


@kernel
def _slide_rows(planes: Bytes, parameters: Array, out: Bytes) -> None:
    channels, height, width = planes.shape
    source, target, count = flat(planes), flat(out), out.shape[2]
    padded, blended = np.zeros(width + 2 * BORDER + RUN, np.uint8), np.zeros(count + RUN, np.uint8)
    shorts, fills = np.zeros(TAPS, np.int16), _fills(parameters)
    pairs = carray(pointer(shorts.ctypes.data), (2,), np.int32)
    nudge = simd.splat(simd.load_integers(padded, 0, SUMS), int(NUDGE * _UNIT))
    for y in range(out.shape[1]):
        start, stop = inside_span(parameters, y, height, width, count)
        down = along_row(row_terms(parameters, 0, y), start + 0.5)
        across = along_row(row_terms(parameters, 1, y), start + 0.5) + 0.5
        down, across = (down, across) if start < stop else (0.0, 0.0)
        row, column = int(down), int(across)
        stop = min(stop, start + width + 1 - column)
        taps = tap_weights(parameters[FILTER] == BICUBIC, np.float32(across - column))
        shorts[0], shorts[2], shorts[3] = _fixed(taps[0]), _fixed(taps[2]), _fixed(taps[3])
        shorts[1] = _UNIT - shorts[0] - shorts[2] - shorts[3]
        near, far = pairs[0], pairs[1]
        for channel in range(channels):
            first, goal = (channel * height + row) * width, (channel * out.shape[1] + y) * count
            _fill_range(target, goal, goal + start, fills[channel])
            _fill_range(target, goal + stop, goal + count, fills[channel])
            if start == stop:
                continue
            simd.copy(source, first, padded, BORDER, width)
            for at in range(BORDER):
                padded[at], padded[BORDER + width + at] = source[first], source[first + width - 1]
            for at in range(column, column + stop - start, RUN):
                sums = add_rows((nudge, nudge, nudge, nudge), padded, at, at + 1, near)
                a, b, c, d = add_rows(sums, padded, at + 2, at + 3, far)
                sums = a >> _WEIGHT_BITS, b >> _WEIGHT_BITS, c >> _WEIGHT_BITS, d >> _WEIGHT_BITS
                simd.store(blended, at - column, merge_sums(sums))
            simd.copy(blended, 0, target, goal + start, stop - start)


@leaf
def pack_pixels(planes: Bytes, words: Array) -> None:
    """Pack each pixel into a word, so that one load gets a row's taps, and repeat the edges."""
    _, height, width = planes.shape
    for y in range(len(words)):
        row, line = tap_index(y, 0, height), words[y]
        red, green, blue, middle = planes[0, row], planes[1, row], planes[2, row], line[BORDER:]
        for x in range(width):
            middle[x] = red[x] | green[x] << 8 | blue[x] << 16
        line[:BORDER], line[BORDER + width :] = middle[0], middle[width - 1]


@kernel
def _blend_pixels(source: Bytes, height: int, width: int, parameters: Array, out: Bytes) -> None:
    """Blend the words of `pack_pixels`. The height and the width include their border."""
    count, cubic, fills = out.shape[2], parameters[FILTER] == BICUBIC, _fills(parameters)
    size, target = -(-count // _LANES) * _LANES, flat(out)
    cells, parts = row_buffers(size)
    rows, columns = cells[0], cells[1]
    places, lines = np.zeros(size, np.uint32), np.zeros(3 * size, np.uint8)
    for y in range(out.shape[1]):
        locate(parameters, y, height - 2 * BORDER, width - 2 * BORDER, cells, parts)
        for x in range(size):
            place = rows[x] * width + columns[x]
            places[x] = 0 if rows[x] == OUTSIDE else place
        _blend_row(source, 4 * width, places, flat(parts), cubic, lines)
        for channel in range(3):
            first, fill = (channel * out.shape[1] + y) * count, fills[channel]
            for x in range(count):
                value = lines[np.uintp(channel * size + x)]
                target[np.uintp(first + x)] = fill if rows[x] == OUTSIDE else value


@inline
def _add_weighted(totals: Any, red: Any, green: Any, blue: Any, weights: Any) -> Any:
    return (
        simd.as_floats(red) * weights + totals[0],
        simd.as_floats(green) * weights + totals[1],
        simd.as_floats(blue) * weights + totals[2],
    )


@inline
def _add_cubic(
    totals: Any, source: Bytes, places: Array, x: int, offset: int, near: Any, far: Any, down: Any
) -> Any:
    """Add one row of taps. `near` and `far` are the weights of its two pairs."""
    pairs = gather_pixels(source, places, x, offset)
    red = dot(pairs[0], near) + dot(pairs[3], far)
    green = dot(pairs[1], near) + dot(pairs[4], far)
    blue = dot(pairs[2], near) + dot(pairs[5], far)
    return _add_weighted(totals, red, green, blue, down)


@inline
def _blend_row(
    source: Bytes, stride: int, places: Array, parts: Array, cubic: bool, lines: Bytes
) -> None:
    size, unit = len(places), np.float32(1 / _UNIT)
    bias = simd.zeros(_LANES) + (NUDGE - np.float32(0.5))  # A store rounds to the nearest.
    for x in range(0, size, _LANES):
        down, across = simd.load_floats(parts, x, _LANES), simd.load_floats(parts, size + x, _LANES)
        totals = bias, bias, bias
        if cubic:
            a, _, c, d = cubic_weights(across)
            a, c, d = _fixed(a), _fixed(c), _fixed(d)
            near, far = pair_lanes(a, _remainder(a + c + d)), pair_lanes(c, d)
            a, b, c, d = cubic_weights(down)
            totals = _add_cubic(totals, source, places, x, 0 * stride, near, far, a * unit)
            totals = _add_cubic(totals, source, places, x, 1 * stride, near, far, b * unit)
            totals = _add_cubic(totals, source, places, x, 2 * stride, near, far, c * unit)
            totals = _add_cubic(totals, source, places, x, 3 * stride, near, far, d * unit)
        else:
            near = pair_lanes(_remainder(_fixed(across)), _fixed(across))
            sides = down * -unit + unit, down * unit
            for tap in range(2):  # Only the two middle taps of the four count.
                pairs = gather_pixels(source, places, x, (tap + 1) * stride + 4)
                red, green, blue = dot(pairs[0], near), dot(pairs[1], near), dot(pairs[2], near)
                totals = _add_weighted(totals, red, green, blue, sides[tap])
        simd.store(lines, x, totals[0])
        simd.store(lines, size + x, totals[1])
        simd.store(lines, 2 * size + x, totals[2])
