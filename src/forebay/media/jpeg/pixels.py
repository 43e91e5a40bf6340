"""From planes of Y, Cb and Cr to RGB, with libjpeg's smooth upsampling and its fixed point.

A chroma sample at half resolution gives three quarters of each pixel beside it, and its neighbour
the last quarter. The roundings alternate, as libjpeg's do, so that they add no bias.
"""

from typing import Any

import numpy as np

from forebay import _simd16 as simd
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, leaf

RUN = 32
"""Planes and the image need this many pixels to spare at their ends, for the last vector."""

_BITS = 16
_HALF = 1 << (_BITS - 1)
_RED_CR, _GREEN_CB, _GREEN_CR, _BLUE_CB = (
    round(factor * (1 << _BITS)) for factor in (1.402, 0.34414, 0.71414, 1.772)
)
_ONE = 1 << _BITS
_LANES = 16

_interleave = simd.interleaver(1)


@inline
def _times(values: Any, factor: int) -> Any:
    """`values * factor + _HALF >> _BITS`, for a factor of 16 bits."""
    return (simd.high_product(values + values, factor) + 1) >> 1


@inline
def _green(pairs: Any) -> Any:
    return (simd.dot_pairs(pairs, -_GREEN_CB, _ONE - _GREEN_CR) + _HALF) >> _BITS


@leaf
def convert_row(luma: Bytes, blue: Bytes, red: Bytes, width: int, image: Bytes, start: int) -> None:
    """Whole multiples of Cb and Cr are added apart, so that the other factors fit 16 bits."""
    for x in range(0, width, _LANES):
        y = simd.load(luma, x, _LANES)
        cb, cr = simd.load(blue, x, _LANES) - 128, simd.load(red, x, _LANES) - 128
        pairs = _interleave(cb, cr)
        simd.store_rgb(
            image,
            start + 3 * x,
            y + cr + _times(cr, _RED_CR - _ONE),
            y - cr + simd.narrow(_green(pairs[0]), _green(pairs[1])),
            y + cb + cb + _times(cb, _BLUE_CB - 2 * _ONE),
        )


@inline
def _narrow(value: int) -> np.uint16:
    """Tells the compiler that 16 bits are enough, so that it uses more lanes."""
    return np.uint16(value)


@leaf
def upsample_row(
    near: Bytes, far: Bytes, count: int, across: int, down: int, lower: int, sums: Array, out: Bytes
) -> None:
    """A row of chroma at full resolution, from `count` samples of the two nearest rows.

    `lower` is 1 for the lower of the two pixel rows that share `near`.
    """
    if across == 1:
        for x in range(count):
            out[x] = _narrow(3 * near[x] + far[x] + 1 + lower) >> 2
        return
    for x in range(count):
        sums[x + 1] = 3 * near[x] + far[x]
    sums[0], sums[count + 1] = sums[1], sums[count]
    left_bias, right_bias = (8, 7) if down == 2 else (4, 8)
    for x in range(count):
        out[2 * x] = _narrow(3 * sums[x + 1] + sums[x] + left_bias) >> 4
        out[2 * x + 1] = _narrow(3 * sums[x + 1] + sums[x + 2] + right_bias) >> 4
