"""Kernels that fill rectangles of C×H×W pixels, in the form that a program calls.

A rectangle is its top, left, height and width. Values are in the pixels' own units. For
uint8 they lose their fractions and wrap around, as they do in torch.
"""

import numpy as np

from forebay._simd import holds_bytes
from forebay._system.addresses import flat
from forebay._system.arrays import Array
from forebay._system.jit import inline, kernel, leaf
from forebay.media.colour import copy
from forebay.media.noise import BLOCK, fill_normal, normal, random_bits

_SIDES = 4


@inline
def _set(line: Array, at: int, value: np.float32) -> None:
    if holds_bytes(line):
        line[at] = np.int32(value)
    else:
        line[at] = value


@inline
def rectangle_at(numbers: Array, at: int) -> tuple[int, int, int, int]:
    return int(numbers[at]), int(numbers[at + 1]), int(numbers[at + 2]), int(numbers[at + 3])


@inline
def _prepare(planes: Array, parameters: Array, out: Array) -> tuple[int, int, int, int]:
    """Copy the pixels, and give the rectangle."""
    copy(flat(planes), flat(out), planes.size)
    return rectangle_at(parameters, 0)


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
        _fill(out[channel], rectangle, normal(random_bits(low, high, channel)))


@kernel
def with_noise(planes: Array, parameters: Array, out: Array) -> None:
    """Fill with normal noise. A key's two halves follow the rectangle."""
    top, left, height, width = _prepare(planes, parameters, out)
    low, high = np.uint32(parameters[_SIDES]), np.uint32(parameters[_SIDES + 1])
    # Whole rows are drawn together, since short loops would spend their time on their ends.
    rows = max(BLOCK // max(width, 1), 1)
    bits, values = np.empty(rows * width, np.uint32), np.empty(rows * width, np.float32)
    target = flat(out)
    for channel in range(len(out)):
        for first in range(0, height, rows):
            filled = min(rows, height - first)
            fill_normal(
                low, high, (channel * height + first) * width, bits, values[: filled * width]
            )
            for row in range(filled):
                start = (channel * out.shape[1] + top + first + row) * out.shape[2] + left
                for at in range(width):
                    _set(target, np.uintp(start + at), values[np.uintp(row * width + at)])  # type: ignore[arg-type]


@leaf
def holes_with_values(planes: Array, parameters: Array, out: Array) -> None:
    """Fill several rectangles with constants.

    The parameters are their number, a value and the rectangles, once or for each channel.
    """
    copy(flat(planes), flat(out), planes.size)
    length = 2 + _SIDES * int(parameters[0])
    for channel in range(len(out)):
        value = np.float32(parameters[length * channel % len(parameters) + 1])
        for at in range(2, length, _SIDES):
            _fill(out[channel], rectangle_at(parameters, at), value)


@inline
def _uniform_value(planes: Array, bits: np.uint32) -> np.float32:
    """Map random bits to a value from black to white."""
    fraction = np.float32(np.int32(bits >> np.uint32(8))) * np.float32(2.0**-24)
    return fraction * np.float32(256) if holds_bytes(planes) else fraction


@leaf
def holes_with_noise(planes: Array, parameters: Array, out: Array) -> None:
    """Fill several rectangles with uniform values from black to white.

    The parameters are a key's two halves, 1 for a value in each pixel or 0 for a colour in each
    rectangle, and the rectangles.
    """
    copy(flat(planes), flat(out), planes.size)
    low, high, stride = np.uint32(parameters[0]), np.uint32(parameters[1]), int(parameters[2])
    count = 0
    for channel in range(len(out)):
        for first in range(3, len(parameters), _SIDES):
            top, left, height, width = rectangle_at(parameters, first)
            for row in range(top, top + height):
                line = out[channel, row, left:]
                for at in range(width):
                    bits = random_bits(low, high, count + stride * at)
                    _set(line, at, _uniform_value(planes, bits))
                count += stride * width
            count += 1
