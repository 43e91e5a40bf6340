"""Crop, resize, pad and flip in one go, from decoded pixels straight into a batch.

`resample_rgb` works on a strip of rows at a time, which stays in the CPU's cache, with the
fixed-point passes of `passes`. Pillow and torch round to bytes between their two passes, where this
keeps some fractional bits. The second pass enlarges that half of a grey level by less than a third,
so the results differ by at most one. Without a resize, the pixels are exact.

The vertical pass goes first if it may, since it leaves fewer rows to transpose. But a bicubic
filter overshoots, and those libraries clip that between their passes. At sharp edges that is worth
many grey levels, so bicubic clips too, and takes the axes in the order of `taps.clipped_axis`.

`resample_planes` does the same plainly in floats, for other dtypes and numbers of channels.
"""

import numpy as np
from numba import carray

from forebay import _simd as simd
from forebay._simd_pixels import RUN
from forebay._system.addresses import flat, pointer
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel, leaf
from forebay.media import passes
from forebay.media.passes import BLOCK, ROWS
from forebay.media.taps import (
    WINDOW_SIZE,
    PairedTaps,
    clipped_axis,
    clips,
    most_pairs,
    paired_taps,
    region,
    taps,
)

_ONE, _TWO = np.uintp(1), np.uintp(2)  # numba tests a signed index for being negative.
# numba would compile `paired_taps` once for each of Python's True and False, but not for these.
_EVEN_STARTS, _ANY_STARTS = np.bool_(True), np.bool_(False)
_STRIP_LINES = ROWS // 2  # Between the passes, a line holds a pair of rows.
_SUM_BITS = 22  # A grey level with this many fractional bits fits an int32, even if it overshoots.
_FRACTION_BITS = 6  # The same for an int16.


@inline
def _fraction_bits(second: PairedTaps) -> int:
    """The fractional bits of the values between the passes."""
    return min(_FRACTION_BITS, _SUM_BITS - second.bits)


@inline
def _line_size(width: int) -> int:
    return -(-width // ROWS) * BLOCK


@inline
def rgb_work_bytes(geometry: Array, padding: int) -> int:
    """The size of the `work` of `resample_rgb`: the lines that `_across_first` keeps."""
    if clipped_axis(geometry) != 1:
        return 0
    top, _, bottom, _ = region(geometry, padding)
    every_line = -((top - bottom) // ROWS) * _STRIP_LINES
    lines = min(2 * (most_pairs(geometry[0]) + _STRIP_LINES), every_line)
    return 2 * lines * _line_size(geometry[1, WINDOW_SIZE])


@inline
def _needed(
    image: Bytes, top: int, left: int, geometry: Array, padding: int, out: Bytes
) -> tuple[Bytes, int, int]:
    """The image from the first pixel that is needed, and the needed rows and columns, or zeros."""
    first_row, first_column, last_row, last_column = region(geometry, padding)
    if not (
        top <= first_row < last_row <= top + image.shape[0]
        and left <= first_column < last_column <= left + image.shape[1]
        and image.shape[2] == 3
        and out.shape == (3, geometry[0, WINDOW_SIZE], geometry[1, WINDOW_SIZE])
    ):
        return flat(image), 0, 0
    corner = 3 * ((first_row - top) * image.shape[1] + first_column - left)
    return flat(image)[corner:], last_row - first_row, last_column - first_column


@kernel
def resample_rgb(
    image: Bytes, top: int, left: int, geometry: Array, padding: int, out: Bytes, work: Bytes
) -> bool:
    """Fill `out` (3×H×W) from `image` (h×w×3), which is the source from (`top`, `left`) on.

    `work` has at least `rgb_work_bytes`. Constant padding is left black. Returns false, with
    nothing written, if `image` lacks pixels that the geometry needs.
    """
    if clipped_axis(geometry) != 1:
        return down_first(image, top, left, geometry, padding, out)
    size = rgb_work_bytes(geometry, padding)
    return _across_first(image, top, left, geometry, padding, out, work[:size])


@kernel
def down_first(
    image: Bytes, top: int, left: int, geometry: Array, padding: int, out: Bytes
) -> bool:
    """`resample_rgb` for a geometry whose `clipped_axis` is not the horizontal one."""
    source, rows, columns = _needed(image, top, left, geometry, padding, out)
    if not rows:
        return False
    down = paired_taps(geometry[0], padding, _ANY_STARTS)
    across = paired_taps(geometry[1], padding, _EVEN_STARTS)
    height, width, stride, size = out.shape[1], out.shape[2], 3 * image.shape[1], 3 * columns
    if size < RUN:
        widened = np.zeros(rows * RUN, np.uint8)
        for row in range(rows):
            simd.copy(source, row * stride, widened, row * RUN, size)
        source, stride, size = widened, RUN, RUN
    count, fraction = (columns + 1) // 2, _fraction_bits(across)
    pitch, most = max(6 * count + 2, RUN), 255 << fraction if clips(geometry) else 0
    strip, blocks = np.zeros(ROWS * pitch, np.int16), np.empty(count * BLOCK, np.int16)
    pixels = np.zeros(passes.pixel_bytes(width), np.uint8)
    for first in range(0, height, ROWS):
        filled = min(ROWS, height - first)
        for row in range(filled):
            blended = strip[row * pitch : row * pitch + size]
            passes.blend_rows(source, stride, down, first + row, fraction, most, blended)
        passes.transpose_shorts(strip, pitch, blocks)
        passes.blend_to_pixels(blocks, across, fraction, pixels)
        passes.write_pixels(pixels, first, filled, out)
    return True


@kernel
def _across_first(
    image: Bytes, top: int, left: int, geometry: Array, padding: int, out: Bytes, work: Bytes
) -> bool:
    """Write each row of `out` as soon as the last strip that it needs has been blended across.

    `work` holds the latest lines. When it is full, those still needed move to its start.
    """
    source, rows, columns = _needed(image, top, left, geometry, padding, out)
    if not rows:
        return False
    down = paired_taps(geometry[0], padding, _EVEN_STARTS)
    across = paired_taps(geometry[1], padding, _EVEN_STARTS)
    height, width, stride = out.shape[1], out.shape[2], 3 * image.shape[1]
    lines = carray(pointer(work.ctypes.data), (len(work) // 2,), np.int16)
    count, fraction, size = (columns + 3) // 4, _fraction_bits(down), _line_size(width)
    pitch, kept = 12 * count + 4, down.weights.shape[1]
    strip, blocks = np.zeros(ROWS * pitch, np.uint8), np.empty(2 * count * BLOCK, np.int16)
    shorts, tail = np.zeros(size * _STRIP_LINES, np.int16), np.zeros(3 * ROWS, np.uint8)
    # Flips and padding put the rows in any order, so each strip gets a linked list of its rows.
    heads, links = np.zeros(-(-rows // ROWS), np.int64), np.empty(height, np.int64)
    for y in range(height):
        last = (down.starts[y] + 2 * down.counts[y] - 1) // ROWS
        heads[last], links[y] = y + 1, heads[last]
    dropped = 0  # The number of lines before the first that is still in `lines`.
    for number in range(len(heads)):
        rest = source[number * ROWS * stride :]
        # Reading whole vectors could overrun the source at its end, so there the rows are copied.
        is_safe = (ROWS - 1) * stride + pitch <= len(rest)
        for row in range(0 if is_safe else min(ROWS, rows - number * ROWS)):
            simd.copy(rest, row * stride, strip, row * pitch, 3 * columns)
        passes.transpose_bytes(rest if is_safe else strip, stride if is_safe else pitch, blocks)
        passes.blend_to_shorts(blocks, across, fraction, shorts)
        used = number * _STRIP_LINES - dropped
        if (used + _STRIP_LINES) * size > len(lines):
            simd.copy(work, 2 * (used - kept) * size, work, 0, 2 * kept * size)
            dropped, used = dropped + used - kept, kept
        passes.write_lines(shorts, lines, used * size)
        y = heads[number] - 1
        while y >= 0:
            at = ((down.starts[y] >> 1) - dropped) * size
            passes.blend_lines(lines, at, size, down, y, fraction, tail, out)
            y = links[y] - 1
    return True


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
def _to_byte(value: np.float32) -> np.float32:
    """Clip a value, and add a half so that storing it as a byte rounds it."""
    return min(max(value + np.float32(0.5), np.float32(0)), np.float32(255))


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
