"""Kernels that fill a rectangle of C×H×W pixels, in the form that a program calls.

Parameters start with its top, left, height and width. Values are in the pixels' own units. For
uint8 they lose their fractions and wrap around, as they do in torch.

Noise is a pure function of a key and a count: a 32-bit hash, put through the inverse of the normal
distribution. It takes only arithmetic, so it is vectorised.
"""

import math

import numpy as np

from forebay._simd import holds_bytes
from forebay._system.addresses import flat
from forebay._system.arrays import Array
from forebay._system.jit import inline, leaf
from forebay.media.colour import copy

_SIDES = 4
_LOG_2 = np.float32(math.log(2))
# Abramowitz and Stegun's 26.2.23, which is within 0.00045.
_NUMERATOR = tuple(map(np.float32, (2.515517, 0.802853, 0.010328)))
_DENOMINATOR = tuple(map(np.float32, (1, 1.432788, 0.189269, 0.001308)))
_ATANH = tuple(np.float32(2 / power) for power in (1, 3, 5, 7))


@inline
def _hash(low: np.uint32, high: np.uint32, count: int) -> np.uint32:
    """MurmurHash3's finalizer. `high` keeps two keys' streams from being shifted copies."""
    bits = np.uint32(low + np.uint32(count) * np.uint32(0x9E3779B9))
    bits = np.uint32((bits ^ bits >> np.uint32(16)) * np.uint32(0x85EBCA6B))
    bits = np.uint32((bits ^ bits >> np.uint32(13) ^ high) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ bits >> np.uint32(16))


@inline
def _log(value: np.float32) -> np.float32:
    bits = np.float32(value).view(np.int32)
    mantissa = np.int32(bits & 0x7FFFFF | 0x3F800000).view(np.float32)
    ratio = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    square = ratio * ratio
    series = _ATANH[0] + square * (_ATANH[1] + square * (_ATANH[2] + square * _ATANH[3]))
    return np.float32(np.int32((bits >> 23) - 127)) * _LOG_2 + ratio * series


@inline
def _normal(bits: np.uint32) -> np.float32:
    """Map random bits to a normal value: bit 0 is the sign, the rest the tail probability."""
    tail = (np.float32(np.int32(bits >> np.uint32(1))) + np.float32(0.5)) * np.float32(2.0**-32)
    root = np.sqrt(np.float32(-2) * _log(tail))
    numerator = _NUMERATOR[0] + root * (_NUMERATOR[1] + root * _NUMERATOR[2])
    denominator = _DENOMINATOR[0] + root * (
        _DENOMINATOR[1] + root * (_DENOMINATOR[2] + root * _DENOMINATOR[3])
    )
    size = root - numerator / denominator
    return -size if bits & np.uint32(1) else size  # type: ignore[no-any-return]


@inline
def _set(line: Array, at: int, value: np.float32) -> None:
    if holds_bytes(line):
        line[at] = np.int32(value)
    else:
        line[at] = value


@inline
def _prepare(planes: Array, parameters: Array, out: Array) -> tuple[int, int, int, int]:
    """Copy the pixels, and give the rectangle."""
    copy(flat(planes), flat(out), planes.size)
    return int(parameters[0]), int(parameters[1]), int(parameters[2]), int(parameters[3])


@inline
def _fill(plane: Array, rectangle: tuple[int, int, int, int], value: np.float32) -> None:
    top, left, height, width = rectangle
    for row in range(top, top + height):
        line = plane[row, left:]
        for at in range(width):
            _set(line, at, value)


@leaf
def with_values(planes: Array, parameters: Array, out: Array) -> None:
    """Fill with constants. The parameters are a rectangle and a value, once or per channel."""
    rectangle = _prepare(planes, parameters, out)
    for channel in range(len(out)):
        value = parameters[(_SIDES + 1) * channel % len(parameters) + _SIDES]
        _fill(out[channel], rectangle, np.float32(value))


@leaf
def with_colour(planes: Array, parameters: Array, out: Array) -> None:
    """Fill each channel with one normal value. A key's two halves follow the rectangle."""
    rectangle = _prepare(planes, parameters, out)
    low, high = np.uint32(parameters[_SIDES]), np.uint32(parameters[_SIDES + 1])
    for channel in range(len(out)):
        _fill(out[channel], rectangle, _normal(_hash(low, high, channel)))


@leaf
def with_noise(planes: Array, parameters: Array, out: Array) -> None:
    """Fill with normal noise. A key's two halves follow the rectangle."""
    top, left, height, width = _prepare(planes, parameters, out)
    low, high = np.uint32(parameters[_SIDES]), np.uint32(parameters[_SIDES + 1])
    for channel in range(len(out)):
        for row in range(height):
            line, count = out[channel, top + row, left:], (channel * height + row) * width
            for at in range(width):
                _set(line, at, _normal(_hash(low, high, count + at)))
