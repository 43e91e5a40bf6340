"""Noise for pixels, and the kernel that adds it.

Noise is a pure function of a key and a count: a 32-bit hash, put through the inverse of the normal
distribution. It takes only arithmetic, so it is vectorised.
"""

import math

import numpy as np

from forebay._simd import holds_bytes
from forebay._system.addresses import flat
from forebay._system.arrays import Array
from forebay._system.jit import inline, kernel
from forebay.media.colour import put, white

BLOCK = 1024
FACTORS = 0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35
LOG_2 = np.float32(math.log(2))
# Abramowitz and Stegun's 26.2.23, which is within 0.00045.
NUMERATOR = tuple(map(np.float32, (2.515517, 0.802853, 0.010328)))
DENOMINATOR = tuple(map(np.float32, (1, 1.432788, 0.189269, 0.001308)))
ATANH = tuple(np.float32(2 / power) for power in (1, 3, 5, 7))


@inline
def random_bits(low: np.uint32, high: np.uint32, count: int) -> np.uint32:
    """MurmurHash3's finalizer. `high` keeps two keys' streams from being shifted copies."""
    bits = np.uint32(low + np.uint32(count) * np.uint32(FACTORS[0]))
    bits = np.uint32((bits ^ bits >> np.uint32(16)) * np.uint32(FACTORS[1]))
    bits = np.uint32((bits ^ bits >> np.uint32(13) ^ high) * np.uint32(FACTORS[2]))
    return np.uint32(bits ^ bits >> np.uint32(16))


@inline
def _log(value: np.float32) -> np.float32:
    bits = np.float32(value).view(np.int32)
    mantissa = np.int32(bits & 0x7FFFFF | 0x3F800000).view(np.float32)
    ratio = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    square = ratio * ratio
    series = ATANH[0] + square * (ATANH[1] + square * (ATANH[2] + square * ATANH[3]))
    return np.float32(np.int32((bits >> 23) - 127)) * LOG_2 + ratio * series


@inline
def _log_of_tail(bits: np.uint32) -> np.float32:
    tail = (np.float32(np.int32(bits >> np.uint32(1))) + np.float32(0.5)) * np.float32(2.0**-32)
    return _log(tail)


@inline
def _quantile(log_of_tail: np.float32, bits: np.uint32) -> np.float32:
    root = np.sqrt(np.float32(-2) * log_of_tail)
    numerator = NUMERATOR[0] + root * (NUMERATOR[1] + root * NUMERATOR[2])
    denominator = DENOMINATOR[0] + root * (
        DENOMINATOR[1] + root * (DENOMINATOR[2] + root * DENOMINATOR[3])
    )
    size = root - numerator / denominator
    return -size if bits & np.uint32(1) else size  # type: ignore[no-any-return]


@inline
def normal(bits: np.uint32) -> np.float32:
    """Map random bits to a normal value: bit 0 is the sign, the rest the tail probability."""
    return _quantile(_log_of_tail(bits), bits)


@inline
def fill_normal(low: np.uint32, high: np.uint32, first: int, bits: Array, values: Array) -> None:
    """`normal` for consecutive counts. The CPU overlaps the turns of short loops far better."""
    for at in range(len(values)):
        bits[at] = random_bits(low, high, first + at)
    for at in range(len(values)):
        values[at] = _log_of_tail(bits[at])
    for at in range(len(values)):
        values[at] = _quantile(values[at], bits[at])


def key_halves(keys: Array) -> Array:
    """uint64 keys as N×2 parameters of a kernel. A float64 holds half of a key exactly."""
    return np.transpose(np.divmod(keys, np.uint64(1 << 32)))


@kernel
def add_normal(planes: Array, parameters: Array, out: Array) -> None:
    """Add normal noise, which for uint8 loses its fractions.

    The parameters are its mean and deviation as fractions of white, whether each channel has noise
    of its own, and a key's two halves.
    """
    mean = np.float32(parameters[0]) * white(planes)
    deviation = np.float32(parameters[1]) * white(planes)
    low, high = np.uint32(parameters[3]), np.uint32(parameters[4])
    bits, values = np.empty(BLOCK, np.uint32), np.empty(BLOCK, np.float32)
    _add_blocks(planes, mean, deviation, parameters[2] != 0, (low, high), bits, values, out)


@inline
def _add_blocks(
    planes: Array,
    mean: np.float32,
    deviation: np.float32,
    per_channel: bool,
    key: tuple[np.uint32, np.uint32],
    bits: Array,
    values: Array,
    out: Array,
) -> None:
    area = planes.shape[1] * planes.shape[2]
    for first in range(0, area, BLOCK):
        for channel in range(len(planes)):
            if per_channel or not channel:
                fill_normal(key[0], key[1], channel * area + first, bits, values[: area - first])
            source, target = flat(planes[channel])[first:], flat(out[channel])[first:]
            for at in range(min(len(source), BLOCK)):
                amount = mean + deviation * values[at]
                amount = np.trunc(amount) if holds_bytes(planes) else amount
                put(target, at, np.float32(source[at]) + amount)
