"""Kernels that change the values of C×H×W pixels and leave them in place.

The formulas are torchvision's. `peak` is the value of white: 255 for uint8, whose results are cut
to whole numbers after each step as Pillow cuts them, and 1 for floats.
"""

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import inline, kernel

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


@kernel
def normalise(planes: Array, peak: float, mean: Array, deviation: Array, out: Array) -> None:
    """`out = (planes / peak - mean) / deviation` in float32, with one mean for each channel."""
    size = planes.shape[1] * planes.shape[2]
    white = np.float32(peak)
    for channel in range(len(planes)):
        source, target = planes[channel].reshape(size), out[channel].reshape(size)
        centre, spread = mean[channel], deviation[channel]
        for at in range(size):
            target[at] = (np.float32(source[at]) / white - centre) / spread


@inline
def _cut(value: np.float32, peak: np.float32) -> np.float32:
    clipped = min(max(value, np.float32(0)), peak)
    return np.floor(clipped) if peak > 1 else clipped


@inline
def _grey(rgb: Array, at: int, peak: np.float32) -> np.float32:
    red, green, blue = rgb[0, at], rgb[len(rgb) // 2, at], rgb[len(rgb) - 1, at]
    grey = np.float32(0.299) * red + np.float32(0.587) * green + np.float32(0.114) * blue
    return np.floor(grey + np.float32(0.5)) if peak > 1 else grey  # type: ignore[no-any-return]


@inline
def _turn_hue(rgb: Array, turn: np.float32, peak: np.float32) -> None:
    zero, one, two, four = np.float32(0), np.float32(1), np.float32(2), np.float32(4)
    five, six = np.float32(5), np.float32(6)
    rounding = np.float32(0.5 if peak > 1 else 0)
    reds, greens, blues = rgb[0], rgb[1], rgb[2]
    for at in range(len(reds)):
        red, green, blue = reds[at], greens[at], blues[at]
        value = max(red, green, blue)
        chroma = value - min(red, green, blue)
        lean = green - blue if value == red else blue - red if value == green else red - green
        sixth = zero if value == red else two if value == green else four
        hue = sixth + lean / max(chroma, np.float32(1e-12)) + six * turn
        for channel, phase in ((reds, five), (greens, four - one), (blues, one)):
            angle = hue + phase
            angle -= six * np.floor(angle / six)
            fade = max(min(angle, four - angle, one), zero)
            channel[at] = _cut(value - chroma * fade + rounding, peak)


@kernel
def jitter(rgb: Array, peak: float, order: Array, factors: Array) -> None:
    """Adjust float32 pixels (1 or 3 × count) in place, by `factors[kind]` for each kind."""
    white = np.float32(peak)
    size = rgb.shape[1]
    base = np.empty(size, np.float32)
    for kind in order:
        factor = np.float32(factors[kind])
        if kind == HUE:
            if len(rgb) == 3 and factor != 0:
                _turn_hue(rgb, factor, white)
            continue
        if factor == 1:
            continue
        # The other three move each pixel away from black, the mean grey or its own grey.
        if kind == BRIGHTNESS:
            base[:] = 0
        else:
            for at in range(size):
                base[at] = _grey(rgb, at, white)
        if kind == CONTRAST:
            total = 0.0
            for at in range(size):
                total += base[at]
            base[:] = np.floor(total / size + 0.5) if peak > 1 else total / size
        for channel in range(len(rgb)):
            line = rgb[channel]
            for at in range(size):
                line[at] = _cut(base[at] + factor * (line[at] - base[at]), white)
