"""Kernels that change the colours of C×H×W pixels, in the form that a program calls.

The formulas are torchvision's. White is 255 for uint8, whose results are cut to whole numbers as
Pillow cuts them, and 1 for floats. Each loop runs over whole planes, so that it is vectorised.
"""

from typing import TypeAlias

import numpy as np

from forebay._simd import holds_bytes
from forebay._system.addresses import flat
from forebay._system.arrays import Array
from forebay._system.jit import inline, leaf
from forebay.media.flow.flo import UNKNOWN_ABOVE

Weights: TypeAlias = tuple[np.float32, ...]
"""The shares of red, green and blue in grey."""

_HALF = np.float32(0.5)
_GREY = tuple(map(np.float32, (0.299, 0.587, 0.114)))
_PILLOW_GREY = tuple(np.float32(weight / 2**16) for weight in (19595, 38470, 7471))
_TORCH_GREY = tuple(map(np.float32, (0.2989, 0.587, 0.114)))
# One over 255, as a part whose product with a grey level is exact in float32, and the rest.
_LEVEL, _LEVEL_REST = np.float32(0x010101 / 2**24), np.float32(1 / 255 - 0x010101 / 2**24)


@inline
def white(planes: Array) -> np.float32:
    return np.float32(255 if holds_bytes(planes) else 1)


@inline
def put(line: Array, at: int, value: np.float32) -> None:
    """Store a value, clipped to the range from black to white."""
    clipped = min(max(value, np.float32(0)), white(line))
    if holds_bytes(line):
        line[at] = np.int32(clipped)
    else:
        line[at] = clipped


@inline
def grey(
    planes: Array, weights: Weights, red: np.float32, green: np.float32, blue: np.float32
) -> np.float32:
    value = weights[0] * red + weights[1] * green + weights[2] * blue
    return np.floor(value + _HALF) if holds_bytes(planes) else value


@inline
def mean_grey(planes: Array, weights: Weights, reds: Array, greens: Array, blues: Array) -> float:
    total, levels = np.float64(0), np.int64(0)
    for at in range(len(reds)):
        red, green, blue = np.float32(reds[at]), np.float32(greens[at]), np.float32(blues[at])
        value = grey(planes, weights, red, green, blue)
        if holds_bytes(planes):
            levels += np.int32(value)  # Unlike a sum of floats, this one can be vectorised.
        else:
            total += value
    return float((total + levels) / len(reds))


@inline
def colours(planes: Array) -> tuple[Array, Array, Array]:
    """Return the red, green and blue planes. A single channel serves as all three."""
    return flat(planes[0]), flat(planes[len(planes) // 2]), flat(planes[len(planes) - 1])


@inline
def copy(source: Array, target: Array, count: int) -> None:
    for at in range(count):
        target[at] = source[at]


@inline
def _over_white(planes: Array, value: np.float32) -> np.float32:
    """`value / white` to the last bit, without the time that a division takes."""
    return value * _LEVEL + value * _LEVEL_REST if holds_bytes(planes) else value


@leaf
def normalise(planes: Array, parameters: Array, out: Array) -> None:
    """`(planes / white - mean) / deviation`. The parameters are one such pair, or one a channel."""
    for channel in range(len(planes)):
        source, target = flat(planes[channel]), flat(out[channel])
        first = 2 * channel % len(parameters)
        mean, deviation = np.float32(parameters[first]), np.float32(parameters[first + 1])
        for at in range(len(source)):
            target[at] = (_over_white(planes, np.float32(source[at])) - mean) / deviation


@leaf
def normalise_flow(planes: Array, parameters: Array, out: Array) -> None:
    """`normalise`, with unknown values left as they are."""
    normalise(planes, parameters, out)
    source, target = flat(planes), flat(out)
    for at in range(len(source)):
        target[at] = source[at] if abs(source[at]) > np.float32(UNKNOWN_ABOVE) else target[at]


@inline
def _move_from(base: np.float32, factor: np.float32, planes: Array, out: Array) -> None:
    source, target = flat(planes), flat(out)
    for at in range(len(source)):
        put(target, at, base + factor * (np.float32(source[at]) - base))


@leaf
def brightness(planes: Array, parameters: Array, out: Array) -> None:
    """Move each value away from black by a factor."""
    _move_from(np.float32(0), np.float32(parameters[0]), planes, out)


@leaf
def contrast(planes: Array, parameters: Array, out: Array) -> None:
    """Move each value away from the mean grey by a factor."""
    reds, greens, blues = colours(planes)
    mean = mean_grey(planes, _GREY, reds, greens, blues)
    mean = np.floor(mean + 0.5) if holds_bytes(planes) else mean
    _move_from(np.float32(mean), np.float32(parameters[0]), planes, out)


@leaf
def saturation(planes: Array, parameters: Array, out: Array) -> None:
    """Move each pixel away from its own grey by a factor."""
    if len(planes) == 1:
        copy(flat(planes), flat(out), planes.size)
        return
    factor = np.float32(parameters[0])
    (reds, greens, blues), (new_reds, new_greens, new_blues) = colours(planes), colours(out)
    for at in range(len(reds)):
        red, green, blue = np.float32(reds[at]), np.float32(greens[at]), np.float32(blues[at])
        base = grey(planes, _GREY, red, green, blue)
        put(new_reds, at, base + factor * (red - base))
        put(new_greens, at, base + factor * (green - base))
        put(new_blues, at, base + factor * (blue - base))


@inline
def _fade(angle: np.float32) -> np.float32:
    """How far a channel is below the brightest, at a hue given in sixths of the colour wheel."""
    # From -6 to 13, which holds every angle here, this product has the floor of the quotient.
    angle -= np.float32(6) * np.floor(angle * np.float32(1 / 6))
    return max(min(angle, np.float32(4) - angle, np.float32(1)), np.float32(0))


@inline
def _put_faded(
    line: Array, at: int, value: np.float32, chroma: np.float32, fade: np.float32
) -> None:
    if holds_bytes(line):
        put(line, at, value - chroma * fade + _HALF)
    elif fade > 0:
        put(line, at, value - chroma * fade)
    else:
        line[at] = value  # torchvision does not clip the brightest channel.


@leaf
def hue(planes: Array, parameters: Array, out: Array) -> None:
    """Turn each pixel by a fraction of the colour wheel, with no trip through 8-bit HSV."""
    if len(planes) == 1:
        copy(flat(planes), flat(out), planes.size)
        return
    turn = np.float32(6) * np.float32(parameters[0])
    (reds, greens, blues), (new_reds, new_greens, new_blues) = colours(planes), colours(out)
    for at in range(len(reds)):
        red, green, blue = np.float32(reds[at]), np.float32(greens[at]), np.float32(blues[at])
        value = max(red, green, blue)
        chroma = value - min(red, green, blue)
        lean = green - blue if value == red else blue - red if value == green else red - green
        sixth = (
            np.float32(0) if value == red else np.float32(2) if value == green else np.float32(4)
        )
        angle = sixth + lean / max(chroma, np.float32(1e-12)) + turn
        _put_faded(new_reds, at, value, chroma, _fade(angle + np.float32(5)))
        _put_faded(new_greens, at, value, chroma, _fade(angle + np.float32(3)))
        _put_faded(new_blues, at, value, chroma, _fade(angle + np.float32(1)))


@leaf
def to_grey(planes: Array, parameters: Array, out: Array) -> None:
    """Write each pixel's grey to every channel of `out`. A single channel is copied."""
    (reds, greens, blues), greys = colours(planes), flat(out[0])
    if len(planes) == 1:
        copy(reds, greys, len(greys))
    else:
        # Pillow's weights are whole numbers over 2**16, and float32 holds their sums exactly.
        weights = _PILLOW_GREY if holds_bytes(planes) else _TORCH_GREY
        for at in range(len(reds)):
            red, green, blue = np.float32(reds[at]), np.float32(greens[at]), np.float32(blues[at])
            value = weights[0] * red + weights[1] * green + weights[2] * blue
            if holds_bytes(planes):
                greys[at] = np.int32(value + _HALF)
            else:
                greys[at] = value
    for channel in range(1, len(out)):
        copy(greys, flat(out[channel]), len(greys))


@leaf
def permute(planes: Array, parameters: Array, out: Array) -> None:
    """Reorder three channels by the indices in the parameters. A single channel is copied."""
    for channel in range(len(out)):
        source = flat(planes[int(parameters[channel]) % len(planes)])
        copy(source, flat(out[channel]), len(source))
