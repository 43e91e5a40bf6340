"""From planes of Y, Cb and Cr to RGB, with libjpeg's smooth upsampling and its fixed point.

A chroma sample at half resolution gives three quarters of each pixel beside it, and its neighbour
the last quarter. The roundings alternate, as libjpeg's do, so that they add no bias.
"""

from typing import Any

import numpy as np

from forebay import _simd16 as simd
from forebay._simd import store
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, leaf

RUN = 32
"""Planes and the image need this many pixels to spare at their ends, for the last vector."""

_BITS = 16
_RED_CR, _GREEN_CB, _GREEN_CR, _BLUE_CB = (
    round(factor * (1 << _BITS)) for factor in (1.402, 0.34414, 0.71414, 1.772)
)
_ONE = 1 << _BITS
_LANES = 16


@inline
def _times(values: Any, factor: int) -> Any:
    """`values * factor / 2**16`, rounded, for a factor of 16 bits."""
    return (simd.high_product(values + values, factor) + 1) >> 1


@leaf
def convert_row(luma: Bytes, blue: Bytes, red: Bytes, width: int, image: Bytes, start: int) -> None:
    """Convert a row to RGB. Whole multiples of Cb and Cr are split off, so factors fit 16 bits."""
    for x in range(0, width, _LANES):
        y = simd.load(luma, x, _LANES)
        cb, cr = simd.load(blue, x, _LANES) - 128, simd.load(red, x, _LANES) - 128
        simd.store_rgb(
            image,
            start + 3 * x,
            y + cr + _times(cr, _RED_CR - _ONE),
            y - cr + simd.high_dot(cb, -_GREEN_CB, cr, _ONE - _GREEN_CR),
            y + cb + cb + _times(cb, _BLUE_CB - 2 * _ONE),
        )


@leaf
def upsample_down(near: Bytes, far: Bytes, count: int, lower: int, out: Bytes) -> None:
    """A row of chroma, from `count` samples of the two nearest rows.

    `lower` is 1 for the lower of the two pixel rows that share `near`.
    """
    for x in range(count):
        out[x] = np.uint16(3 * near[x] + far[x] + 1 + lower) >> 2


@leaf
def upsample_across(
    near: Bytes, far: Bytes, count: int, down: int, sums: Array, pairs: Array
) -> None:
    """Like `upsample_down`, at twice the width. Each of `pairs` is two bytes, the first lower."""
    for x in range(0, count, _LANES):
        centre = simd.load(near, x, _LANES)
        store(sums, x + 1, centre + centre + centre + simd.load(far, x, _LANES))
    sums[0], sums[count + 1] = sums[1], sums[count]
    left_bias, right_bias = (8, 7) if down == 2 else (4, 8)
    for x in range(0, count, _LANES):
        centre = simd.load(sums, x + 1, _LANES) * 3
        left = (centre + simd.load(sums, x, _LANES) + left_bias) >> 4
        right = (centre + simd.load(sums, x + 2, _LANES) + right_bias) >> 4
        store(pairs, x, left + (right << 8))
