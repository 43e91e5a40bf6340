"""Convert just a crop of a decoded frame to RGB, straight into its place.

swscale can only convert a whole frame, into a new one. For 8-bit 4:2:0, the kernel here has the
16-bit arithmetic that swscale uses on x86: each chroma sample serves 2×2 pixels, values are scaled
by 8, and each is multiplied by a factor with 13 fractional bits, of which the high half is kept.

Pixels must be those of a plain decode, and swscale's differ between builds and CPUs. So the kernel
is used only for a kind of frame on which it has matched swscale in a trial.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from forebay import _simd16 as simd
from forebay._keyed import derive
from forebay._simd import copy
from forebay._system.addresses import flat, pointer
from forebay._system.arrays import Bytes
from forebay._system.jit import kernel
from forebay.media.resample import deinterleave
from forebay.media.video.display import Display
from forebay.media.video.files import Converter, require_pyav

_FORMATS = "yuv420p", "yuvj420p"
# The shares of red and blue in luma: BT.601, BT.709 and BT.2020.
_MATRICES = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)
_FRACTION_BITS, _SCALE_BITS = 13, 3
_LANES, _RUN = 16, 32
"""A vector's lanes, and the pixels that one vector of chroma serves."""
_TRIAL_SIDE = 128
_AS_STORED = Display()


class _Factors(NamedTuple):
    """The level of black, and the factors from Y, Cb and Cr to red, green and blue."""

    black: int
    luma: int
    red_cr: int
    green_cb: int
    green_cr: int
    blue_cb: int

    @classmethod
    def of(cls, shares: tuple[float, float], is_full_range: bool) -> "_Factors":
        red, blue = shares
        black, luma, chroma = (0, 1.0, 1.0) if is_full_range else (16, 255 / 219, 255 / 224)
        red_cr, blue_cb = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma
        green = 1 - red - blue
        factors = luma, red_cr, -blue_cb * blue / green, -red_cr * red / green, blue_cb
        return cls(black, *(round(factor * (1 << _FRACTION_BITS)) for factor in factors))


class Cropper:
    """Writes crops of frames as RGB. One thread may use it at a time."""

    def __init__(self) -> None:
        self._converter = Converter()

    def to_planes(
        self, frame: Any, display: Display, top: int, left: int, mirror: bool, out: Bytes
    ) -> None:
        """Fill the contiguous 3×H×W `out` from this corner of the frame, as it is shown."""
        if not _try_kernel(frame, _factors_of(frame, display), top, left, out, True, mirror):
            pixels = self._converter(frame, display)[top:, left:]
            deinterleave(pixels[: out.shape[1], : out.shape[2]], mirror, out)

    def to_pixels(self, frame: Any, display: Display, top: int, left: int, out: Bytes) -> None:
        """As `to_planes`, for H×W×3."""
        if not _try_kernel(frame, _factors_of(frame, display), top, left, out, False, False):
            out[:] = self._converter(frame, display)[top:, left:][: out.shape[0], : out.shape[1]]


def _factors_of(frame: Any, display: Display) -> tuple[int, ...] | None:
    # swscale interpolates the chroma of odd sizes, and converts interlaced fields apart.
    if display != _AS_STORED or (frame.height | frame.width) & 1 or frame.interlaced_frame:
        return None
    return _matching_factors(frame.format.name, frame.colorspace, frame.color_range)


@functools.cache
def _matching_factors(name: str, colorspace: int, color_range: int) -> tuple[int, ...] | None:
    """The factors with which the kernel gives swscale's pixels for a frame of noise, if any."""
    if name not in _FORMATS:
        return None
    noise = derive(0, np.arange(_TRIAL_SIDE**2 * 3 // 16)).view(np.uint8).reshape(-1, _TRIAL_SIDE)
    frame = require_pyav().VideoFrame.from_ndarray(noise, name)
    frame.colorspace, frame.color_range = colorspace, color_range
    expected = Converter()(frame)
    found = np.empty(expected.shape, np.uint8)
    for shares, is_full_range in itertools.product(_MATRICES, (False, True)):
        factors = tuple(_Factors.of(shares, is_full_range))
        if _try_kernel(frame, factors, 0, 0, found, False, False) and (found == expected).all():
            return factors
    return None


def _try_kernel(
    frame: Any,
    factors: tuple[int, ...] | None,
    top: int,
    left: int,
    out: Bytes,
    is_planar: bool,
    mirror: bool,
) -> bool:
    if factors is None:
        return False
    y, cb, cr = frame.planes
    planes = y.buffer_ptr, cb.buffer_ptr, cr.buffer_ptr, y.line_size, cb.line_size, cr.line_size
    return _convert(planes, frame.height, factors, top, left, out, is_planar, mirror)


@kernel
def _convert(
    planes: tuple[int, int, int, int, int, int],
    frame_rows: int,
    factors: tuple[int, ...],
    top: int,
    left: int,
    out: Bytes,
    is_planar: bool,
    mirror: bool,
) -> bool:
    """Convert whole vectors of each row to a line, and copy the crop from there.

    `planes` has the addresses and then the strides of Y, Cb and Cr. Only planes can be mirrored.
    Returns false if the vectors would reach outside the frame's rows.
    """
    black, luma, red_cr, green_cb, green_cr, blue_cb = factors
    height, width = (out.shape[1], out.shape[2]) if is_planar else (out.shape[0], out.shape[1])
    span = -(-(width + (left & 1)) // _RUN) * _RUN
    first = min(left, planes[3] - span, 2 * min(planes[4], planes[5]) - span) & ~1
    if first < 0 or left + width > first + span or top < 0 or top + height > frame_rows:
        return False
    line, target, skipped = np.empty(3 * span, np.uint8), flat(out), left - first
    for row in range(height):
        down = top + row
        lumas = carray(pointer(planes[0] + down * planes[3]), (planes[3],), np.uint8)
        blues = carray(pointer(planes[1] + (down >> 1) * planes[4]), (planes[4],), np.uint8)
        reds = carray(pointer(planes[2] + (down >> 1) * planes[5]), (planes[5],), np.uint8)
        for x in range(0, span, _RUN):
            cb = (simd.load(blues, (first + x) >> 1, _LANES) - 128) << _SCALE_BITS
            cr = (simd.load(reds, (first + x) >> 1, _LANES) - 128) << _SCALE_BITS
            red, blue = simd.high_product(cr, red_cr), simd.high_product(cb, blue_cb)
            green = simd.high_product(cb, green_cb) + simd.high_product(cr, green_cr)
            even, odd = simd.load_alternate(lumas, first + x)
            even = simd.high_product((even - black) << _SCALE_BITS, luma)
            odd = simd.high_product((odd - black) << _SCALE_BITS, luma)
            evens, odds = (
                (even + red, even + green, even + blue),
                (odd + red, odd + green, odd + blue),
            )
            if is_planar:
                for channel in range(3):
                    simd.store_alternate(line, channel * span + x, evens[channel], odds[channel])
            else:
                simd.store_rgb(line, 3 * x, evens, odds)
        if not is_planar:
            copy(line, 3 * skipped, target, 3 * row * width, 3 * width)
            continue
        for channel in range(3):
            start, to = channel * span + skipped, (channel * height + row) * width
            if mirror:
                for x in range(width):
                    target[np.uintp(to + x)] = line[np.uintp(start + width - 1 - x)]
            else:
                copy(line, start, target, to, width)
    return True
