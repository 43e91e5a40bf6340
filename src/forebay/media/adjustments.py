"""Kernels that change colours as albumentations does, in the form that a program calls.

They differ from those of `colour` in where they round, which decides a result's last grey level,
and in passing hue and saturation through 8-bit HSV, as OpenCV does. Whole numbers are held in
float32, which is exact below 2**24, so that every loop but the look-up of `gamma` is vectorised.
"""

import numpy as np

from forebay._simd import holds_bytes
from forebay._system.addresses import flat
from forebay._system.arrays import Array
from forebay._system.jit import inline, kernel, leaf
from forebay.media.colour import colours, copy, grey, hue, mean_grey, put, white

GREY_METHODS = ("average", "max", "desaturation")
"""What the parameter of `unweighted_grey` stands for."""

_ZERO, _HALF, _ONE, _TOP = map(np.float32, (0, 0.5, 1, 255))
_GREY = tuple(np.float32(weight / 2**15) for weight in (9798, 19235, 3735))
# In 8-bit HSV the colour wheel has 180 steps, and a quotient has 12 bits after the point.
_WHEEL, _SIXTH, _UNIT = map(np.float32, (180, 30, 1 << 12))


@inline
def _scale_and_shift(source: Array, gain: float, offset: float, target: Array) -> None:
    factor, amount = np.float32(gain), np.float32(offset)
    for at in range(len(source)):
        put(target, at, np.float32(source[at]) * factor + amount)


@leaf
def brightness_contrast(planes: Array, parameters: Array, out: Array) -> None:
    """`planes * gain + offset`, where the offset is a fraction of white.

    Two flags follow those parameters. The first makes the offset a fraction of the mean value. The
    second limits gain and offset, so that no result has to be clipped.
    """
    gain, values, top = parameters[0], flat(planes), np.float64(white(planes))
    offset = parameters[1] * (
        mean_grey(planes, _GREY, values, values, values) if parameters[2] else top
    )
    if parameters[3] and gain > 0:
        offset = min(max(offset, 0.0), top)
        gain = min(gain, (top - offset) / top)
    elif parameters[3]:
        offset = min(offset, top)
        gain = max(gain, -offset / top)
    _scale_and_shift(values, gain, offset, flat(out))


@leaf
def contrast(planes: Array, parameters: Array, out: Array) -> None:
    """Move each value away from the mean grey by a factor. The mean is not rounded."""
    reds, greens, blues = colours(planes)
    factor, mean = parameters[0], mean_grey(planes, _GREY, reds, greens, blues)
    if holds_bytes(planes) and not factor:
        mean += 0.5
    _scale_and_shift(flat(planes), factor, mean * (1 - factor), flat(out))


@leaf
def shift_channels(planes: Array, parameters: Array, out: Array) -> None:
    """Add a fraction of white to each channel. For uint8, the amounts lose their fractions."""
    for channel in range(len(planes)):
        amount = parameters[channel] * white(planes)
        amount = np.trunc(amount) if holds_bytes(planes) else amount
        _scale_and_shift(flat(planes[channel]), 1.0, amount, flat(out[channel]))


@kernel
def gamma(planes: Array, parameters: Array, out: Array) -> None:
    """Raise each value, as a fraction of white, to a power."""
    source, target = flat(planes), flat(out)
    if not holds_bytes(planes):
        for at in range(len(source)):
            target[at] = np.float32(source[at]) ** np.float32(parameters[0])
        return
    table = np.empty(256, np.uint8)
    for level in range(len(table)):
        table[level] = np.int32((level * (1 / 255)) ** parameters[0] * 255)
    for at in range(len(source)):
        target[at] = table[np.uint8(source[at])]


@inline
def _put_rounded(line: Array, at: int, value: np.float32) -> None:
    put(line, at, np.rint(value) if holds_bytes(line) else value)


@leaf
def saturation(planes: Array, parameters: Array, out: Array) -> None:
    """Move each pixel away from its own grey by a factor. uint8 results are rounded."""
    if len(planes) == 1:
        copy(flat(planes), flat(out), planes.size)
        return
    factor, rest = np.float32(parameters[0]), np.float32(1 - parameters[0])
    (reds, greens, blues), (new_reds, new_greens, new_blues) = colours(planes), colours(out)
    for at in range(len(reds)):
        red, green, blue = np.float32(reds[at]), np.float32(greens[at]), np.float32(blues[at])
        base = rest * grey(planes, _GREY, red, green, blue)
        _put_rounded(new_reds, at, factor * red + base)
        _put_rounded(new_greens, at, factor * green + base)
        _put_rounded(new_blues, at, factor * blue + base)


@inline
def _clipped(level: np.float32) -> np.float32:
    return min(max(level, _ZERO), _TOP)


@inline
def _get_level(line: Array, at: int) -> np.float32:
    """A value as a whole grey level, to which floats are rounded."""
    value = np.float32(line[at])
    return value if holds_bytes(line) else _clipped(np.rint(value * _TOP))


@inline
def _put_level(line: Array, at: int, level: np.float32) -> None:
    """Store a number from 0 to 255 without its fraction."""
    if holds_bytes(line):
        line[at] = np.int32(level)
    else:
        line[at] = np.floor(level) / _TOP


@inline
def _scaled_ratio(part: np.float32, whole: np.float32, scale: np.float32) -> np.float32:
    """`scale * part / whole` as a whole number, by way of a rounded reciprocal."""
    reciprocal = np.rint(scale * _UNIT / max(whole, _ONE))
    return np.floor(part * reciprocal * (_ONE / _UNIT) + _HALF)  # type: ignore[no-any-return]


@inline
def _wrapped(angle: np.float32) -> np.float32:
    """Bring an angle of less than two turns onto the wheel."""
    return angle - _WHEEL if angle >= _WHEEL else angle


@inline
def _channel(distance: np.float32, value: np.float32, purity: np.float32) -> np.float32:
    """A channel's level, given how far the hue is from its own, and two fractions of 1.

    Working in fractions leaves many whole results a hair too low. OpenCV's vector code then cuts
    them to the level below, and so does this.
    """
    fade = min(max(distance * (_ONE / _SIXTH) - _ONE, _ZERO), _ONE)
    return value * (_ONE - purity * fade) * _TOP


@inline
def _shift_hsv(planes: Array, turn: float, more_colour: float, light: float, out: Array) -> None:
    steps = np.float32(np.floor(turn) % _WHEEL)
    colour_shift, value_shift = np.float32(np.trunc(more_colour)), np.float32(np.trunc(light))
    (reds, greens, blues), (new_reds, new_greens, new_blues) = colours(planes), colours(out)
    if len(planes) == 1:
        for at in range(len(reds)):
            _put_level(new_reds, at, _clipped(_get_level(reds, at) + value_shift))
        return
    two, three, four = np.float32(2), np.float32(3), np.float32(4)
    for at in range(len(reds)):
        red, green, blue = _get_level(reds, at), _get_level(greens, at), _get_level(blues, at)
        value = max(red, green, blue)
        chroma = value - min(red, green, blue)
        lean = blue - red + two * chroma if value == green else red - green + four * chroma
        angle = _scaled_ratio(green - blue if value == red else lean, chroma, _SIXTH)
        angle = _wrapped((angle + _WHEEL if angle < _ZERO else angle) + steps)
        purity = _scaled_ratio(chroma, value, _TOP)
        purity = _clipped(purity + colour_shift) if purity > _ZERO else _ZERO
        value, purity = _clipped(value + value_shift) * (_ONE / _TOP), purity * (_ONE / _TOP)
        # Beyond a third of the wheel a channel is at its lowest, so only red's distance wraps.
        from_red = three * _SIXTH - abs(angle - three * _SIXTH)
        _put_level(new_reds, at, _channel(from_red, value, purity))
        _put_level(new_greens, at, _channel(abs(angle - two * _SIXTH), value, purity))
        _put_level(new_blues, at, _channel(abs(angle - four * _SIXTH), value, purity))


@leaf
def shift_hsv(planes: Array, parameters: Array, out: Array) -> None:
    """Add to the hue, saturation and value, in the units of 8-bit HSV. Grey pixels stay grey."""
    _shift_hsv(planes, parameters[0], parameters[1], parameters[2], out)


@leaf
def turn_hue(planes: Array, parameters: Array, out: Array) -> None:
    """Turn each pixel by a fraction of the colour wheel. Only uint8 passes through 8-bit HSV."""
    if holds_bytes(planes):
        _shift_hsv(planes, parameters[0] * _WHEEL, 0.0, 0.0, out)
    else:
        hue(planes, parameters, out)


@leaf
def unweighted_grey(planes: Array, parameters: Array, out: Array) -> None:
    """Write a grey that treats red, green and blue alike to every channel of `out`."""
    (reds, greens, blues), greys, method = colours(planes), flat(out[0]), int(parameters[0])
    for at in range(len(reds)):
        red, green, blue = np.float32(reds[at]), np.float32(greens[at]), np.float32(blues[at])
        most, mean = max(red, green, blue), (red + green + blue) / np.float32(3)
        middle = (most + min(red, green, blue)) * _HALF
        put(greys, at, mean if method == 0 else most if method == 1 else middle)
    for channel in range(1, len(out)):
        copy(greys, flat(out[channel]), len(greys))
