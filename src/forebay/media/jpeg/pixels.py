"""From planes of Y, Cb and Cr to RGB, with libjpeg's smooth upsampling and its fixed point.

A chroma sample at half resolution gives three quarters of each pixel beside it, and its neighbour
the last quarter. The roundings alternate, as libjpeg's do, so that they add no bias.

A run of pixels is converted as a vector of the even ones and a vector of the odd ones. Chroma at
half the width lines up with both, so upsampling it moves no value between lanes.
"""

from typing import Any, TypeAlias

import numpy as np

from forebay import _simd16 as simd
from forebay._simd import store
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel

Shape: TypeAlias = tuple[int, int, int, int, int]
"""The number of planes, the luma samples across and down for each of chroma, and a chroma plane's
stride and bytes. The planes follow each other."""

RUN = 32
"""Planes and the image need this many pixels to spare at their ends, for the last vector."""

_LANES = RUN // 2
_NEUTRAL = 128
# libjpeg's factors have 16 bits of fraction. With 15, every Cb and Cr gives the same result.
_ONE = 1 << 15
_RED_CR, _GREEN_CB, _GREEN_CR, _BLUE_CB = (
    round(factor * _ONE) for factor in (1.402, 0.34414, 0.71414, 1.772)
)

_interleave = simd.interleaver(1)


@inline
def _to_rgb(y: Any, cb: Any, cr: Any) -> Any:
    """Convert Y, and Cb and Cr from -128 to 127. Whole multiples are split off large factors."""
    lower, upper = _interleave(cb, cr)
    twice_green = simd.narrow(
        simd.dot_pairs(lower, -_GREEN_CB, -_GREEN_CR) >> 14,
        simd.dot_pairs(upper, -_GREEN_CB, -_GREEN_CR) >> 14,
    )
    return (
        y + cr + simd.rounded_product(cr, _RED_CR - _ONE),
        y + simd.rounded_product(twice_green, _ONE // 2),
        y + cb + simd.rounded_product(cb, _BLUE_CB - _ONE),
    )


@inline
def _blend_down(planes: Bytes, near: int, far: int) -> Any:
    """Four times the chroma between two rows."""
    return simd.load(planes, near, _LANES) * 3 + simd.load(planes, far, _LANES) - 4 * _NEUTRAL


@inline
def _blend_across(sums: Array, at: int, side: int, bias: int) -> Any:
    """The chroma of the pixels to the left (`side` is -1) or right (1) of some `sums`."""
    return (simd.load(sums, at, _LANES) * 3 + simd.load(sums, at + side, _LANES) + bias) >> 4


@kernel
def convert(
    planes: Bytes,
    shape: Shape,
    chroma_size: tuple[int, int],
    box: tuple[int, int, int, int],
    image: Bytes,
) -> None:
    """Write a box of the planes as RGB, at the start of `image`.

    Chroma samples past the height and width `chroma_size` are padding, and are not used.
    """
    parts, across, down, stride, plane_bytes = shape
    (chroma_rows, chroma_columns), (top, left, bottom, right) = chroma_size, box
    blue_plane = across * down * plane_bytes
    pitch, width = stride + 2 * RUN, right - left
    sums = np.empty(2 * pitch, np.int16)  # A row of Cb and a row of Cr.
    left_bias, right_bias = (8, 7) if down == 2 else (4, 8)
    # A run's even pixels lie left of their chroma sample, unless the box starts at an odd column.
    side = 1 if left & 1 else -1
    even_bias, odd_bias = (right_bias, left_bias) if left & 1 else (left_bias, right_bias)
    for y in range(top, bottom):
        luma, out = y * across * stride + left, 3 * width * (y - top)
        row, is_lower = y >> (down - 1), y & (down - 1)
        other = min(max(row + (2 * is_lower - 1) * (down - 1), 0), chroma_rows - 1)
        near, far = blue_plane + row * stride, blue_plane + other * stride
        if across == 2:
            x = 0
            while x < chroma_columns:
                store(sums, _LANES + x, _blend_down(planes, near + x, far + x))
                red = _blend_down(planes, plane_bytes + near + x, plane_bytes + far + x)
                store(sums, pitch + _LANES + x, red)
                x += _LANES
            for part in range(2):
                first = part * pitch + _LANES
                last = first + chroma_columns - 1
                sums[first - 1], sums[last + 1] = sums[first], sums[last]
            even, odd = _LANES + (left >> 1), _LANES + ((left + 1) >> 1)
            for run in range((width + RUN - 1) // RUN):
                at = run * _LANES
                y_even, y_odd = simd.load_alternate(planes, luma + run * RUN)
                cb_even = _blend_across(sums, even + at, side, even_bias)
                cr_even = _blend_across(sums, even + at + pitch, side, even_bias)
                cb_odd = _blend_across(sums, odd + at, -side, odd_bias)
                cr_odd = _blend_across(sums, odd + at + pitch, -side, odd_bias)
                evens, odds = _to_rgb(y_even, cb_even, cr_even), _to_rgb(y_odd, cb_odd, cr_odd)
                simd.store_rgb(image, out + 3 * RUN * run, evens, odds)
            continue
        for run in range((width + RUN - 1) // RUN):
            y_even, y_odd = simd.load_alternate(planes, luma + run * RUN)
            evens, odds = (y_even, y_even, y_even), (y_odd, y_odd, y_odd)
            if parts == 3:
                at = left + run * RUN
                cb = _full_width(planes, near + at, far + at, is_lower)
                cr = _full_width(planes, plane_bytes + near + at, plane_bytes + far + at, is_lower)
                evens, odds = _to_rgb(y_even, cb[0], cr[0]), _to_rgb(y_odd, cb[1], cr[1])
            simd.store_rgb(image, out + 3 * RUN * run, evens, odds)


@inline
def _full_width(planes: Bytes, near: int, far: int, is_lower: int) -> Any:
    """The chroma of a run's even and odd pixels, from a plane that has a column for each."""
    even, odd = simd.load_alternate(planes, near)
    if far != near:
        far_even, far_odd = simd.load_alternate(planes, far)
        even = (even * 3 + far_even + (1 + is_lower)) >> 2
        odd = (odd * 3 + far_odd + (1 + is_lower)) >> 2
    return even - _NEUTRAL, odd - _NEUTRAL
