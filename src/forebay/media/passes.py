"""The passes of a resize of RGB bytes, in fixed point. `resample` puts them in order.

Each multiplies pairs of 16-bit values by a pair of 16-bit weights, and adds the two products in 32
bits, which is one instruction for many pairs. So two neighbours must lie side by side.

A *block* has `ROWS` such pairs for each channel in turn. To blend across, a *strip* of `ROWS` rows
is transposed into a block for every two columns. To blend down after that, the results are
transposed into *lines*, which hold two rows as a block for every `ROWS` columns.

Between the passes, values are int16 with `fraction` fractional bits.
"""

from typing import Any

import numpy as np

from forebay import _simd as simd
from forebay import _simd16 as simd16
from forebay import _simd_pixels as shuffles
from forebay._simd_pixels import RUN
from forebay._system.addresses import flat
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, leaf
from forebay.media.taps import PairedTaps

ROWS = simd.TILE
_CHANNEL = 2 * ROWS
BLOCK = 3 * _CHANNEL
_COLUMN = 3 * ROWS  # The results for one column of a strip.
_HALVES = 0, 4  # The first rows of the two shuffles that transpose a strip.
SUMS = RUN // 4
"""The lanes of each vector of `add_rows`."""


@inline
def add_rows(sums: Any, source: Bytes, upper: int, lower: int, weights: np.int32) -> Any:
    """Add two weighted runs of bytes to four vectors of sums, for `merge_sums`."""
    pairs = shuffles.pair_rows(source, upper, lower)
    return (
        sums[0] + simd16.dot_packed(pairs[0], weights),
        sums[1] + simd16.dot_packed(pairs[1], weights),
        sums[2] + simd16.dot_packed(pairs[2], weights),
        sums[3] + simd16.dot_packed(pairs[3], weights),
    )


@inline
def _blend_runs(
    source: Bytes,
    stride: int,
    start: int,
    weights: Array,
    count: int,
    shift: int,
    most: int,
    row: Array,
) -> None:
    half = simd.splat(simd.load_integers(source, 0, SUMS), 1 << shift >> 1)
    upper, lower, first, second = (
        max(start, 0) * stride,
        (start + 1) * stride,
        weights[0],
        weights[1],
    )
    x, last = 0, len(row) - RUN
    while True:
        sums = add_rows((half, half, half, half), source, upper + x, lower + x, first)
        at = lower + x
        if count == 2:
            sums = add_rows(sums, source, at + stride, at + 2 * stride, second)
        else:
            for pair in range(1, count):
                sums = add_rows(sums, source, at + stride, at + 2 * stride, weights[np.uintp(pair)])
                at += 2 * stride
        values = shuffles.merge_sums(
            (sums[0] >> shift, sums[1] >> shift, sums[2] >> shift, sums[3] >> shift)
        )
        simd.store(row, x, shuffles.clip(values, most) if most else values)
        if x == last:
            return
        x = min(x + RUN, last)  # The last run overlaps, to stay inside the row.


@leaf
def blend_rows(
    source: Bytes, stride: int, taps: PairedTaps, y: int, fraction: int, most: int, row: Array
) -> None:
    """Blend rows of bytes into row `y` of the result. Unless `most` is zero, clip it to that.

    `row` has at least `RUN` values.
    """
    start, count, weights, shift = (
        taps.starts[y],
        taps.counts[y],
        taps.weights[y],
        taps.bits - fraction,
    )
    if count <= 2 and not most:
        # The most common case gets a loop of its own, in which nothing else is left to decide.
        if count == 1:
            _blend_runs(source, stride, start, weights, np.int64(1), shift, np.int64(0), row)  # type: ignore[arg-type]
        else:
            _blend_runs(source, stride, start, weights, np.int64(2), shift, np.int64(0), row)  # type: ignore[arg-type]
    else:
        _blend_runs(source, stride, start, weights, count, shift, most, row)


@inline
def _store_block(blocks: Array, at: int, red: Any, green: Any, blue: Any) -> None:
    simd.store(blocks, at, red)
    simd.store(blocks, at + _CHANNEL, green)
    simd.store(blocks, at + 2 * _CHANNEL, blue)


@inline
def transpose_shorts(strip: Array, pitch: int, blocks: Array) -> None:
    """Fill `blocks` from a strip of int16, whose rows have two values to spare."""
    for row in _HALVES:
        for block in range(len(blocks) // BLOCK):
            red, green, blue = shuffles.pair_short_pixels(strip, row * pitch + 6 * block, pitch)
            _store_block(blocks, block * BLOCK + 4 * row, red, green, blue)


@inline
def transpose_bytes(strip: Bytes, pitch: int, blocks: Array) -> None:
    """Fill an even number of `blocks` from a strip of bytes, whose rows have four to spare."""
    for row in _HALVES:
        for two in range(len(blocks) // (2 * BLOCK)):
            parts = shuffles.pair_byte_pixels(strip, row * pitch + 12 * two, pitch)
            at = 2 * two * BLOCK + 4 * row
            _store_block(blocks, at, parts[0], parts[1], parts[2])
            _store_block(blocks, at + BLOCK, parts[3], parts[4], parts[5])


@inline
def _add_block(sums: Any, blocks: Array, at: int, weights: np.int32) -> Any:
    return (
        sums[0] + simd16.dot_packed(simd16.load(blocks, at, _CHANNEL), weights),
        sums[1] + simd16.dot_packed(simd16.load(blocks, at + _CHANNEL, _CHANNEL), weights),
        sums[2] + simd16.dot_packed(simd16.load(blocks, at + 2 * _CHANNEL, _CHANNEL), weights),
    )


@inline
def _blend_blocks(
    blocks: Array, at: int, step: int, taps: PairedTaps, pixel: int, shift: int
) -> Any:
    """Blend blocks that lie `step` apart into int16 for each channel, less `shift` bits."""
    weights, first = flat(taps.weights), pixel * taps.weights.shape[1]
    half = simd.splat(simd.load_integers(blocks, 0, ROWS), 1 << shift >> 1)
    sums = _add_block((half, half, half), blocks, at, weights[np.uintp(first)])
    pair, stop = first + 1, first + taps.counts[np.uintp(pixel)]
    while pair < stop:
        at += step
        sums = _add_block(sums, blocks, at, weights[np.uintp(pair)])
        pair += 1
    red, green, blue = sums[0] >> shift, sums[1] >> shift, sums[2] >> shift
    return shuffles.narrow(red), shuffles.narrow(green), shuffles.narrow(blue)


@inline
def pixel_bytes(width: int) -> int:
    """The size of `pixels` below. It has room for a whole tile of columns, and for a spare tile."""
    return _COLUMN * max(width, ROWS) + ROWS * ROWS


@leaf
def blend_to_pixels(blocks: Array, taps: PairedTaps, fraction: int, pixels: Bytes) -> None:
    """As the second pass, blend a strip's blocks into columns of bytes."""
    for x in range(len(taps.starts)):
        at = taps.starts[x] * (BLOCK // 2)
        red, green, blue = _blend_blocks(blocks, at, np.int64(BLOCK), taps, x, taps.bits + fraction)  # type: ignore[arg-type]
        simd.store(pixels, _COLUMN * x, simd.join(red, green))
        simd.store(pixels, _COLUMN * x + 2 * ROWS, blue)


@leaf
def write_pixels(pixels: Bytes, top: int, rows: int, out: Bytes) -> None:
    """Transpose the columns of `blend_to_pixels` into some rows of `out`."""
    height, width, target = out.shape[1], out.shape[2], flat(out)
    spare, is_whole = len(pixels) - ROWS * ROWS, rows == ROWS and width >= ROWS
    goal, pitch = target if is_whole else pixels, width if is_whole else ROWS
    for channel in range(3):
        for left in range(0, width, ROWS):
            x = max(min(left, width - ROWS), 0)  # The last tile overlaps, to stay inside the row.
            first, corner = _COLUMN * x + ROWS * channel, (channel * height + top) * width + x
            simd.transpose_tile(pixels, first, _COLUMN, goal, corner if is_whole else spare, pitch)
            for row in range(0 if is_whole else rows):
                simd.copy(
                    pixels, spare + ROWS * row, target, corner + row * width, min(width, ROWS)
                )


@leaf
def blend_to_shorts(blocks: Array, taps: PairedTaps, fraction: int, shorts: Array) -> None:
    """As the first pass, blend a strip's blocks into columns of int16, from black to white."""
    for x in range(len(taps.starts)):
        at = taps.starts[x] * (BLOCK // 2)
        sums = _blend_blocks(blocks, at, np.int64(BLOCK), taps, x, taps.bits - fraction)  # type: ignore[arg-type]
        for channel in range(3):
            values = shuffles.clip(sums[channel], 255 << fraction)
            simd.store(shorts, _COLUMN * x + ROWS * channel, values)


@leaf
def write_lines(shorts: Array, lines: Array, start: int) -> None:
    """Transpose the columns of `blend_to_shorts` into lines, from `lines[start]` on."""
    size = len(shorts) // (ROWS // 2)
    for part in range(size // _CHANNEL):
        corner = ROWS * (_COLUMN * (part // 3) + part % 3)
        for row in (0, ROWS // 2):
            for x in _HALVES:
                pairs = shuffles.transpose_pairs(shorts, corner + _COLUMN * x + row, _COLUMN)
                at = start + row // 2 * size + part * _CHANNEL + 4 * x
                for line in range(len(pairs)):
                    simd.store(lines, at + line * size, pairs[line])


@leaf
def blend_lines(
    lines: Array,
    at: int,
    size: int,
    taps: PairedTaps,
    y: int,
    fraction: int,
    tail: Bytes,
    out: Bytes,
) -> None:
    """Blend lines of `size` from `lines[at]` on into row `y` of `out`. `tail` is for one column."""
    height, width, target = out.shape[1], out.shape[2], flat(out)
    first, plane = y * width, height * width
    for x in range(0, width, ROWS):
        red, green, blue = _blend_blocks(lines, at, size, taps, y, taps.bits + fraction)
        goal, start, step = target, first + x, plane
        if x + ROWS > width:
            goal, start, step = tail, 0, ROWS
        simd.store(goal, start, red)
        simd.store(goal, start + step, green)
        simd.store(goal, start + 2 * step, blue)
        at += BLOCK
    rest = width % ROWS
    for channel in range(3 if rest else 0):
        simd.copy(tail, channel * ROWS, target, channel * plane + first + width - rest, rest)
