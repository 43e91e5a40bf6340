"""Kernels that map each value of a channel to another, in the form that a program calls.

uint8 results are Pillow's, and floats are torchvision's. Every map but that of `equalize` is
arithmetic, which is vectorised where a look-up in a table is not.
"""

import numpy as np

from forebay._simd import holds_bytes, if_greater, load_floats, splat, store, zeros
from forebay._system.addresses import flat
from forebay._system.arrays import Array
from forebay._system.jit import inline, kernel, leaf
from forebay.errors import UsageError
from forebay.media.colour import put, white

_LEVELS = 256
_LANES = 32
# Neighbours often share a level, so with one histogram each increment would wait for the last.
_HISTOGRAMS = 4


@inline
def _from_fraction(planes: Array, fraction: float) -> float:
    """A fraction of white in the pixels' own units, where k/255 is exactly the grey level k."""
    return np.rint(fraction * 255e6) / 1e6 if holds_bytes(planes) else fraction


@leaf
def invert(planes: Array, parameters: Array, out: Array) -> None:
    """Subtract each value from white."""
    source, target = flat(planes), flat(out)
    for at in range(len(source)):
        if holds_bytes(planes):
            target[at] = ~np.uint8(source[at])
        else:
            target[at] = np.float32(1) - source[at]


@inline
def _invert_from(threshold: float, planes: Array, out: Array) -> None:
    source, target = flat(planes), flat(out)
    if not holds_bytes(planes):
        least = np.float32(threshold)
        for at in range(len(source)):
            value = np.float32(source[at])
            target[at] = np.float32(1) - value if value >= least else value
        return
    first = np.uint8(min(max(np.ceil(threshold), 0), 255))
    bits = np.uint8(255 if threshold <= 255 else 0)
    for at in range(len(source)):
        level = np.uint8(source[at])
        target[at] = np.uint8(level ^ bits) if level >= first else level


@leaf
def solarize(planes: Array, parameters: Array, out: Array) -> None:
    """Invert the values at or above a threshold, which is a fraction of white."""
    _invert_from(_from_fraction(planes, parameters[0]), planes, out)


@leaf
def solarize_from_value(planes: Array, parameters: Array, out: Array) -> None:
    """`solarize`, with a threshold in the pixels' own units."""
    if not holds_bytes(planes) and parameters[0] > 1:
        raise UsageError(
            "RandomSolarize has a threshold over 1, and got floats, whose white is 1.\n"
            "Divide the threshold by 255, or put the transform before ToTensor."
        )
    _invert_from(parameters[0], planes, out)


@leaf
def solarize_add(planes: Array, parameters: Array, out: Array) -> None:
    """Add an amount to the values below a threshold. Both are fractions of white."""
    amount = np.float32(_from_fraction(planes, parameters[0]))
    threshold = np.float32(_from_fraction(planes, parameters[1]))
    source, target = flat(planes), flat(out)
    for at in range(len(source)):
        value = np.float32(source[at])
        put(target, at, value + (amount if value < threshold else np.float32(0)))


@leaf
def posterize(planes: Array, parameters: Array, out: Array) -> None:
    """Keep a given number of each value's highest bits, from 0 to 8."""
    bits = int(parameters[0])
    mask, count = np.uint8(0xFF00 >> bits & 0xFF), np.float32(1 << bits)
    last, spacing = count - np.float32(1), np.float32(1) / count
    source, target = flat(planes), flat(out)
    for at in range(len(source)):
        if holds_bytes(planes):
            target[at] = np.uint8(source[at]) & mask
        else:
            target[at] = min(max(np.floor(source[at] * count), np.float32(0)), last) * spacing


@inline
def _extremes(line: Array, lanes: Array) -> tuple[float, float]:
    """The least value and the greatest. `lanes` is scratch for two vectors."""
    low = high = line[0]
    done = 0
    if not holds_bytes(line):  # LLVM vectorises this search for integers, but not for floats.
        done = len(line) - len(line) % _LANES
        lows = highs = splat(zeros(_LANES), low)
        for at in range(0, done, _LANES):
            values = load_floats(line, at, _LANES)
            lows = if_greater(lows, values, values, lows)
            highs = if_greater(values, highs, values, highs)
        store(lanes, 0, lows)
        store(lanes, _LANES, highs)
        for at in range(_LANES):
            low, high = min(low, lanes[at]), max(high, lanes[_LANES + at])
    rest = line[done:]
    for at in range(len(rest)):
        low, high = min(low, rest[at]), max(high, rest[at])
    return np.float64(low), np.float64(high)


@kernel
def autocontrast(planes: Array, parameters: Array, out: Array) -> None:
    """Stretch each channel, so that its least value is black and its greatest white."""
    lanes = np.empty(2 * _LANES, planes.dtype)
    for channel in range(len(planes)):
        source, target = flat(planes[channel]), flat(out[channel])
        low, high = _extremes(source, lanes)
        scale = white(planes) / (high - low) if high > low else 1.0
        offset = -low * scale if high > low else 0.0
        # In float64, so that a result is cut to the same whole number as in Pillow.
        for at in range(len(source)):
            value = np.float64(source[at]) * scale + offset
            if holds_bytes(planes):
                target[at] = np.int32(value)
            else:
                put(target, at, np.float32(value))


@inline
def _level(line: Array, at: int) -> np.uint8:
    if holds_bytes(line):
        return np.uint8(line[at])
    return np.uint8(min(max(np.float32(0), line[at] * np.float32(255.999)), np.float32(255)))


@inline
def _count_levels(line: Array, counts: Array) -> None:
    """Leave the histogram in the first row of `counts`."""
    flat(counts)[:] = 0
    rounds = len(line) // _HISTOGRAMS
    for turn in range(rounds):
        for lane in range(_HISTOGRAMS):
            counts[lane, _level(line, np.uintp(_HISTOGRAMS * turn + lane))] += 1  # type: ignore[arg-type, index]
    for at in range(_HISTOGRAMS * rounds, len(line)):
        counts[0, _level(line, at)] += 1
    for lane in range(1, _HISTOGRAMS):
        for level in range(_LEVELS):
            counts[0, level] += counts[lane, level]


@kernel
def equalize(planes: Array, parameters: Array, out: Array) -> None:
    """Flatten each channel's histogram. Floats are first cut to 256 levels."""
    counts, table = np.empty((_HISTOGRAMS, _LEVELS), np.uint32), np.empty(_LEVELS, planes.dtype)
    for channel in range(len(planes)):
        source, target = flat(planes[channel]), flat(out[channel])
        _count_levels(source, counts)
        brightest = _LEVELS - 1
        while brightest and not counts[0, brightest]:
            brightest -= 1
        share = (len(source) - counts[0, brightest]) // 255
        below = share // 2
        for level in range(_LEVELS):
            new = min(below // share, 255) if share else level
            table[level] = new if holds_bytes(planes) else np.float32(new) / np.float32(255)
            below += counts[0, level]
        for at in range(len(source)):
            target[at] = table[_level(source, at)]
