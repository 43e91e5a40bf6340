"""Crop, resize, pad and flip in one pass, from decoded pixels straight into a batch.

`resample_rgb` works on four output rows at a time, so that all it touches stays in the L1 cache:

1. The vertical pass blends source rows into four float32 rows. It goes first because it needs no
   shuffling, whatever the number of channels.
2. The horizontal pass blends pixels. One vector holds the same pixel of all four rows, four lanes
   each, so that a weight is loaded once for twelve values.
3. Those sixteen lanes, rounded to bytes, are transposed into rows of single channels.

Pillow rounds to bytes between its two passes and this kernel does not, so the two differ by at
most one grey level. Without a resize, every weight is one and the pixels are exact.

A bicubic filter overshoots, and Pillow clips that between its passes. At sharp edges that is worth
many grey levels, so bicubic takes one axis at a time, in the order that `taps.clipped_axis` gives.
Bytes are cheap to transpose, so there one vector holds the same value of sixteen rows.
The second pass would enlarge a rounding error of the first, so both use the integer arithmetic of
Pillow and torch, and give their pixels exactly.
"""

from typing import TypeAlias

import numpy as np
from numba import carray

from forebay import _simd as simd
from forebay._system.addresses import flat, pointer
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel, leaf
from forebay.media.taps import WEIGHT_BITS, WINDOW_SIZE, clipped_axis, integer_taps, region, taps

Taps: TypeAlias = tuple[Array, Array, Array]

_TILE = simd.TILE
_ROWS = 4
_PIXEL_LANES = 4
_LANES = _ROWS * _PIXEL_LANES
_ONE, _TWO = np.uintp(1), np.uintp(2)  # numba tests a signed index for being negative.
_RUN = 32  # Values that the vertical pass blends at once.
_HALF = 1 << (WEIGHT_BITS - 1)


@inline
def _blend_rows(
    source: Bytes, at: int, stride: int, weights: Array, count: int, row: Array
) -> None:
    size = len(row)
    for run in range((size + _RUN - 1) // _RUN):
        value = min(run * _RUN, size - _RUN)  # The last run overlaps, to stay inside the row.
        total = simd.zeros(_RUN)
        for tap in range(count):
            line = simd.load_floats(source, at + tap * stride + value, _RUN)
            total = line * weights[tap] + total
        simd.store(row, value, total)


@inline
def _blend_pixels(
    rows: Array, pitch: int, starts: Array, weights: Array, count: int, pixels: Bytes
) -> None:
    for pixel in range(len(starts)):
        at = starts[pixel]
        total = simd.zeros(_LANES)
        for tap in range(count):
            upper = simd.join(
                simd.load_floats(rows, at, _PIXEL_LANES),
                simd.load_floats(rows, at + pitch, _PIXEL_LANES),
            )
            lower = simd.join(
                simd.load_floats(rows, at + 2 * pitch, _PIXEL_LANES),
                simd.load_floats(rows, at + 3 * pitch, _PIXEL_LANES),
            )
            total = simd.join(upper, lower) * weights[pixel, tap] + total
            at += 3
        simd.store(pixels, pixel * _LANES, total)


# In both passes a constant tap count lets the compiler unroll the innermost loop.


@inline
def _vertical(source: Bytes, at: int, stride: int, weights: Array, count: int, row: Array) -> None:
    if len(row) < _RUN:
        for value in range(len(row)):
            row[value] = 0
            for tap in range(count):
                row[value] += weights[tap] * np.float32(source[at + tap * stride + value])
    elif count == 1:
        _blend_rows(source, at, stride, weights, 1, row)
    elif count == 2:
        _blend_rows(source, at, stride, weights, 2, row)
    elif count == 3:
        _blend_rows(source, at, stride, weights, 3, row)
    elif count == 4:
        _blend_rows(source, at, stride, weights, 4, row)
    else:
        _blend_rows(source, at, stride, weights, count, row)


@inline
def _horizontal(
    rows: Array, pitch: int, starts: Array, weights: Array, count: int, pixels: Bytes
) -> None:
    if count == 1:
        _blend_pixels(rows, pitch, starts, weights, 1, pixels)
    elif count == 2:
        _blend_pixels(rows, pitch, starts, weights, 2, pixels)
    elif count == 3:
        _blend_pixels(rows, pitch, starts, weights, 3, pixels)
    elif count == 4:
        _blend_pixels(rows, pitch, starts, weights, 4, pixels)
    else:
        _blend_pixels(rows, pitch, starts, weights, count, pixels)


@kernel
def halfway_size(geometry: Array, padding: int) -> tuple[int, int]:
    """The size of the image between two passes that clip, or zeros if nothing is clipped."""
    top, left, bottom, right = region(geometry, padding)
    first_axis = clipped_axis(geometry)
    if first_axis == 0:
        return geometry[0, WINDOW_SIZE], right - left
    return (bottom - top, geometry[1, WINDOW_SIZE]) if first_axis == 1 else (0, 0)


@kernel
def resample_rgb(
    image: Bytes, top: int, left: int, geometry: Array, padding: int, out: Bytes, work: Bytes
) -> bool:
    """Fill `out` (3×H×W) from `image` (h×w×3), which is the source from (`top`, `left`) on.

    `work` has room for three planes of `halfway_size`. Constant padding is left black. Returns
    false, with nothing written, if `image` lacks pixels that the geometry needs.
    """
    height, width = geometry[0, WINDOW_SIZE], geometry[1, WINDOW_SIZE]
    first_row, first_column, last_row, last_column = region(geometry, padding)
    if not (
        top <= first_row < last_row <= top + image.shape[0]
        and left <= first_column < last_column <= left + image.shape[1]
        and image.shape[2] == 3
        and out.shape == (3, height, width)
    ):
        return False
    first_axis = clipped_axis(geometry)
    if first_axis < 0:
        _both_passes(image, top, left, geometry, padding, out)
        return True
    source, stride = image.reshape(image.size), 3 * image.shape[1]
    corner = (first_row - top) * stride + 3 * (first_column - left)
    rows, columns = last_row - first_row, last_column - first_column
    down, across = integer_taps(geometry[0], padding), integer_taps(geometry[1], padding)
    if first_axis == 0:
        shorter = work[: height * 3 * columns].reshape(1, height, 3 * columns)
        _down(source[corner:], stride, first_row, down, shorter)
        layout, target = (3 * columns, height, first_column, columns), out.reshape(out.size)
        _across(work, layout, across, target, height * width, width)
    else:
        layout = stride, rows, first_column, columns
        _across(source[corner:], layout, across, work, width, 3 * width)
        _down(work, 3 * width, first_row, down, out)
    return True


@leaf
def _down(source: Bytes, stride: int, first: int, down: Taps, out: Bytes) -> None:
    """Blend rows of bytes, which start at row `first`. Each holds a row of every plane of `out`."""
    starts, counts, weights = down
    planes, height, width = out.shape
    for y in range(height):
        for plane in range(planes):
            at = (starts[y] - first) * stride + plane * width
            _sum_rows(source, at, stride, weights[y], counts[y], out[plane, y])


@inline
def _sum_rows(source: Bytes, at: int, stride: int, weights: Array, count: int, row: Bytes) -> None:
    size = len(row)
    if size < _RUN:
        for value in range(size):
            number = _HALF
            for tap in range(count):
                number += weights[tap] * source[at + tap * stride + value]
            row[value] = min(max(number >> WEIGHT_BITS, 0), 255)
        return
    for run in range((size + _RUN - 1) // _RUN):
        value = min(run * _RUN, size - _RUN)
        total = simd.load_integers(source, at + value, _RUN) * weights[0] + _HALF
        for tap in range(1, count):
            line = simd.load_integers(source, at + tap * stride + value, _RUN)
            total = line * weights[tap] + total
        simd.store(row, value, total >> WEIGHT_BITS)


@kernel
def _across(
    source: Bytes,
    layout: tuple[int, int, int, int],
    across: Taps,
    target: Bytes,
    channel_step: int,
    row_step: int,
) -> None:
    """Blend RGB pixels along their rows, into rows of single channels.

    `layout` is the source's stride, its rows, the number of its first column, and its columns.
    """
    stride, height, first, columns = layout
    starts, counts, weights = across
    width = len(starts)
    size, pitch = -(-3 * columns // _TILE) * _TILE, -(-width // _TILE) * _TILE
    rows, tile = np.zeros(_TILE * max(size, pitch), np.uint8), np.empty(_TILE * _TILE, np.uint8)
    values, pixels = np.empty(_TILE * size, np.int32), np.zeros(3 * _TILE * pitch, np.uint8)
    half = simd.splat(simd.load_integers(rows, 0, _TILE), _HALF)
    for top in range(0, height, _TILE):
        filled = min(_TILE, height - top)
        for row in range(filled):
            simd.copy(source, (top + row) * stride, rows, row * size, 3 * columns)
        for start in range(0, size, _TILE):
            simd.transpose_tile(rows, start, size, tile, 0, _TILE)
            for at in range(0, _TILE * _TILE, _RUN):
                simd.store(values, start * _TILE + at, simd.load_integers(tile, at, _RUN))
        for x in range(width):
            at = 3 * _TILE * (starts[x] - first)
            red = green = blue = half
            for tap in range(counts[x]):
                weight = weights[x, tap]
                red = simd.load_integers(values, at, _TILE) * weight + red
                green = simd.load_integers(values, at + _TILE, _TILE) * weight + green
                blue = simd.load_integers(values, at + 2 * _TILE, _TILE) * weight + blue
                at += 3 * _TILE
            simd.store(pixels, _TILE * x, red >> WEIGHT_BITS)
            simd.store(pixels, _TILE * (pitch + x), green >> WEIGHT_BITS)
            simd.store(pixels, _TILE * (2 * pitch + x), blue >> WEIGHT_BITS)
        for channel in range(3):
            for x in range(0, pitch, _TILE):
                simd.transpose_tile(pixels, _TILE * (channel * pitch + x), _TILE, rows, x, pitch)
            for row in range(filled):
                simd.copy(
                    rows,
                    row * pitch,
                    target,
                    channel * channel_step + (top + row) * row_step,
                    width,
                )


@inline
def _to_byte(value: np.float32) -> np.float32:
    """Clip a value, and add a half so that storing it as a byte rounds it."""
    return min(max(value + np.float32(0.5), np.float32(0)), np.float32(255))


@kernel
def _both_passes(
    image: Bytes, top: int, left: int, geometry: Array, padding: int, out: Bytes
) -> None:
    height, width = geometry[0, WINDOW_SIZE], geometry[1, WINDOW_SIZE]
    _, first_column, _, last_column = region(geometry, padding)
    row_starts, row_counts, row_weights = taps(geometry[0], padding)
    starts, counts, weights = taps(geometry[1], padding)
    count = 0
    for pixel in range(width):
        starts[pixel] = 3 * (starts[pixel] - first_column)
        count = max(count, counts[pixel])

    source, target = image.reshape(image.size), out.reshape(out.size)
    stride = 3 * image.shape[1]
    size = 3 * (last_column - first_column)
    # Every pixel takes `count` taps, the spare ones with a weight of zero, so rows end in zeros.
    pitch = (size + 3 * count + _PIXEL_LANES + _RUN) // _RUN * _RUN
    rows = np.zeros(_ROWS * pitch, np.float32)
    tiles = (width + _TILE - 1) // _TILE
    line_pitch = tiles * _TILE
    pixels = np.zeros(line_pitch * _TILE, np.uint8)
    lines = np.empty(_TILE * line_pitch, np.uint8)

    for first in range(0, height, _ROWS):
        filled = min(_ROWS, height - first)
        for row in range(filled):
            y = first + row
            at = (row_starts[y] - top) * stride + 3 * (first_column - left)
            blended = rows[row * pitch : row * pitch + size]
            _vertical(source, at, stride, row_weights[y], row_counts[y], blended)
        _horizontal(rows, pitch, starts, weights, count, pixels)
        for tile in range(tiles):
            simd.transpose_tile(pixels, tile * _TILE**2, _TILE, lines, tile * _TILE, line_pitch)
        for row in range(filled):
            for channel in range(3):
                line = (row * _PIXEL_LANES + channel) * line_pitch
                simd.copy(lines, line, target, (channel * height + first + row) * width, width)


@leaf
def interleave(planes: Bytes, top: int, left: int, image: Bytes) -> None:
    """Fill h×w×3 from 3×H×W, starting at (`top`, `left`). numpy is several times slower."""
    for y in range(len(image)):
        row, at = flat(image[y]), top + y
        red, green, blue = planes[0, at][left:], planes[1, at][left:], planes[2, at][left:]
        for x in range(image.shape[1]):
            to = np.uintp(3 * x)
            row[to], row[to + _ONE], row[to + _TWO] = red[x], green[x], blue[x]


@kernel
def deinterleave(image: Bytes, mirror: bool, out: Bytes) -> None:
    """Fill 3×H×W from H×W×3 with any strides. Rows that are contiguous go at the memory's speed."""
    height, width, _ = image.shape
    for y in range(height):
        red, green, blue = out[0, y], out[1, y], out[2, y]
        if image.strides[1] == 3 and image.strides[2] == 1:
            start = np.int64(image.ctypes.data) + y * image.strides[0]
            row = carray(pointer(start), (3 * width,), np.uint8)
            if mirror:
                for x in range(width):
                    at, to = np.uintp(3 * x), np.uintp(width - 1 - x)
                    red[to], green[to], blue[to] = row[at], row[at + _ONE], row[at + _TWO]
            else:
                for x in range(width):
                    at = np.uintp(3 * x)
                    red[x], green[x], blue[x] = row[at], row[at + _ONE], row[at + _TWO]
        else:
            for x in range(width):
                pixel = image[y, width - 1 - x if mirror else x]
                red[x], green[x], blue[x] = pixel[0], pixel[1], pixel[2]


@inline
def blend_across(row: Array, starts: Array, counts: Array, weights: Array, out: Array) -> None:
    """The horizontal pass for one row of floats."""
    for x in range(len(out)):
        total = np.float32(0)
        for tap in range(counts[x]):
            if out.itemsize == 1 or weights[x, tap] != 0:  # Zero times NaN would spread it.
                total += weights[x, tap] * row[np.uintp(starts[x] + tap)]
        out[x] = _to_byte(total) if out.itemsize == 1 else total


@kernel
def resample_planes(planes: Array, geometry: Array, padding: int, out: Array) -> None:
    """Resample like `resample_rgb`, but plainly, for any number of byte or float planes."""
    row_starts, row_counts, row_weights = taps(geometry[0], padding)
    starts, counts, weights = taps(geometry[1], padding)
    row = np.empty(planes.shape[2], np.float32)
    for channel in range(len(planes)):
        for y in range(len(row_starts)):
            row[:] = 0
            for tap in range(row_counts[y]):
                line, weight = planes[channel, row_starts[y] + tap], row_weights[y, tap]
                if weight == 0:
                    continue
                for x in range(len(row)):
                    row[x] += weight * np.float32(line[x])
            blend_across(row, starts, counts, weights, out[channel, y])
