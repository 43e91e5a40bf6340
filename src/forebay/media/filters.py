"""Kernels that blend each pixel with its neighbours, in the form that a program calls.

The blurs work on `_LANES` neighbours at a time. Scratch has that many spare
values at its end. A vector may run past the end of a row, as the next row then overwrites it.
"""

import math
from typing import Any

import numpy as np

from forebay._simd import holds_bytes, load_floats, store, widen, zeros
from forebay._system.addresses import flat
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel, leaf
from forebay.media.colour import copy, put
from forebay.media.work import Inputs, takes_work

_LANES = 32
# The share of a Gaussian's weight that may be dropped along each axis. For uint8, both axes
# together then move a result by less than half a grey level.
_SPARE_FOR_BYTES, _SPARE_FOR_FLOATS = 2.0**-10, 2.0**-22
_ROUNDER = 1.5 * 2**23
"""Adding and then subtracting this rounds a float32 to a whole number, with ties to even."""
_BOX_PASSES = 3
_BOX_UNIT = 1 << 24
"""Pillow's weights are whole multiples of one over this."""


@leaf
def sharpness(planes: Array, parameters: Array, out: Array) -> None:
    """Move each value away from a smoothed picture by a factor. The border is not smoothed."""
    factor = np.float32(parameters[0])
    channels, height, width = planes.shape
    if min(height, width) < 3:
        copy(flat(planes), flat(out), planes.size)
        return
    for channel in range(channels):
        source, target = flat(planes[channel]), flat(out[channel])
        # One loop runs through all inner rows. Their first and last pixels are replaced below.
        above, middle, below, inner = source, source[width:], source[2 * width :], target[width:]
        for at in range(len(below) - 2):
            left, centre, right = np.uintp(at), np.uintp(at + 1), np.uintp(at + 2)
            total = above[left] + above[centre] + above[right] + middle[left] + middle[right]
            total += below[left] + below[centre] + below[right]
            value = np.float32(middle[centre])
            around = np.float32(np.int32(total)) if holds_bytes(planes) else np.float32(total)
            smooth = (around + np.float32(5) * value) * np.float32(1 / 13)
            if holds_bytes(planes):
                smooth = np.rint(smooth)
            put(inner, centre, smooth + factor * (value - smooth))  # type: ignore[arg-type]
        for row in range(height):
            stride = width - 1 if 0 < row < height - 1 else 1
            for at in range(row * width, (row + 1) * width, stride):
                put(target, at, np.float32(source[at]))


@inline
def _reflected(at: int, size: int) -> int:
    """Reflect an index into `range(size)`, about the first pixel and the last."""
    if 0 <= at < size:
        return at
    period = max(2 * size - 2, 1)
    at = abs(at) % period
    return min(at, period - at)


@kernel
def _gaussian_weights(size: int, sigma: float, spare: float) -> Array:
    """Weights from the centre outwards, without a tail that weighs less than `spare`."""
    weights = np.empty(size // 2 + 1, np.float32)
    total = -1.0
    for tap in range(len(weights)):
        weights[tap] = math.exp(-0.5 * (tap / sigma) ** 2)
        total += 2.0 * weights[tap]
    reach, dropped = len(weights) - 1, 0.0
    while reach and dropped + 2.0 * weights[reach] < spare * total:
        dropped += 2.0 * weights[reach]
        reach -= 1
    for tap in range(reach + 1):
        weights[tap] /= total - dropped
    return weights[: reach + 1]


@inline
def _blend_across(line: Array, centre: int, weights: Array) -> Any:
    total = load_floats(line, centre, _LANES) * weights[0]
    for tap in range(1, len(weights)):
        pair = load_floats(line, centre - tap, _LANES) + load_floats(line, centre + tap, _LANES)
        total = total + pair * weights[np.uintp(tap)]
    return total


@inline
def _blend_down(ring: Array, starts: Array, centre: int, column: int, weights: Array) -> Any:
    total = load_floats(ring, starts[np.uintp(centre)] + column, _LANES) * weights[0]
    for tap in range(1, len(weights)):
        above = load_floats(ring, starts[np.uintp(centre - tap)] + column, _LANES)
        below = load_floats(ring, starts[np.uintp(centre + tap)] + column, _LANES)
        total = total + (above + below) * weights[np.uintp(tap)]
    return total


@inline
def _blur_row(
    source: Array, first: int, width: int, line: Array, weights: Array, target: Array
) -> None:
    """Blur the row at `source[first:]` sideways, by way of `line`, which adds its margins."""
    reach = len(weights) - 1
    if first + width + _LANES <= len(source):
        for column in range(0, width, _LANES):
            store(line, reach + column, load_floats(source, first + column, _LANES))
    else:
        copy(source[first:], line[reach:], width)
    for tap in range(1, reach + 1):
        inwards = tap if tap < width else _reflected(tap, width)
        line[np.uintp(reach - tap)] = source[np.uintp(first + inwards)]
        line[np.uintp(reach + width - 1 + tap)] = source[np.uintp(first + width - 1 - inwards)]
    for column in range(0, width, _LANES):
        store(target, column, _blend_across(line, reach + column, weights))


@kernel
def gaussian_blur(planes: Array, parameters: Array, out: Array) -> None:
    """torchvision's blur, with reflected edges. It takes an odd width and height, and a sigma.

    An infinite sigma gives a box blur. Rows are blurred sideways into a ring, which holds just
    those that a row of results needs.
    """
    _, height, width = planes.shape
    spare = _SPARE_FOR_BYTES if holds_bytes(planes) else _SPARE_FOR_FLOATS
    across = _gaussian_weights(int(parameters[0]), parameters[2], spare)
    down = _gaussian_weights(int(parameters[1]), parameters[2], spare)
    source, target = flat(planes), flat(out)
    if len(across) == len(down) == 1:
        copy(source, target, len(source))
        return
    reach, pitch = len(down) - 1, -(-width // _LANES) * _LANES
    rows = min(2 * reach + 1, height)
    ring, line = np.empty(rows * pitch, np.float32), np.zeros(pitch + 2 * len(across), np.float32)
    starts, last = np.empty(height + 2 * reach, np.intp), np.empty(_LANES, planes.dtype)
    for at in range(len(starts)):
        starts[at] = _reflected(at - reach, height) % rows * pitch
    _blur_planes(planes, across, down, ring, starts, line, last, target)


@inline
def _store_inside(target: Array, at: int, values: Any, last: Array) -> None:
    """Store as much of a vector as fits. `last` is scratch for one vector."""
    if at + _LANES <= len(target):
        store(target, at, values)
    else:
        store(last, 0, values)
        copy(last, target[at:], len(target) - at)


@inline
def _blur_planes(
    planes: Array,
    across: Array,
    down: Array,
    ring: Array,
    starts: Array,
    line: Array,
    last: Array,
    target: Array,
) -> None:
    """Blur every plane. `starts` has each row's ring offset, from the first reflected row on."""
    channels, height, width = planes.shape
    source, reach = flat(planes), len(down) - 1
    for channel in range(channels):
        for row in range(-reach, height):
            first = (channel * height + row) * width
            if row + reach < height:
                slot = ring[starts[row + 2 * reach] :]
                _blur_row(source, first + reach * width, width, line, across, slot)
            for column in range(0, width if row >= 0 else 0, _LANES):
                values, at = _blend_down(ring, starts, row + reach, column, down), first + column
                _store_inside(target, at, values, last)


@inline
def _box(sigma: float) -> tuple[int, np.float32, np.float32]:
    """The box whose three passes have this deviation (Gwosdek et al., 2011).

    Gives how far its whole pixels reach, their weight, and that of the next on either side.
    """
    variance = np.float32(sigma) * np.float32(sigma) / np.float32(_BOX_PASSES)
    reach = int((math.sqrt(12 * variance + 1) - 1) / 2)
    part = np.float32(2 * reach + 1) * (np.float32(reach * (reach + 1)) - np.float32(3) * variance)
    part /= np.float32(6) * (variance - np.float32((reach + 1) ** 2))
    side = np.float32(2) * (np.float32(reach) + part) + np.float32(1)
    inner = int(np.float32(_BOX_UNIT) / side)
    outer = (_BOX_UNIT - (2 * reach + 1) * inner) // 2
    return reach, np.float32(inner / _BOX_UNIT), np.float32(outer / _BOX_UNIT)


@inline
def _repeat_edges(padded: Array, height: int, width: int, margin: int, sideways: bool) -> None:
    pitch = width + 2 * margin
    if sideways:
        for row in range(margin, margin + height):
            line = padded[row * pitch :]
            for at in range(margin):
                line[at], line[margin + width + at] = line[margin], line[margin + width - 1]
    else:
        bottom = margin + height - 1
        for row in range(margin):
            copy(padded[margin * pitch :], padded[row * pitch :], pitch)
            copy(padded[bottom * pitch :], padded[(bottom + 1 + row) * pitch :], pitch)


@inline
def _box_pass(
    source: Array, first: int, stop: int, stride: int, box: Any, target: Array, as_bytes: Array
) -> None:
    """`as_bytes` is `target` viewed as uint8, so that both branches compile for either dtype."""
    reach, inner, outer = box
    for at in range(first, stop, _LANES):
        total = load_floats(source, at - reach * stride, _LANES)
        for tap in range(1 - reach, reach + 1):
            total = total + load_floats(source, at + tap * stride, _LANES)
        ends = load_floats(source, at - (reach + 1) * stride, _LANES)
        ends = ends + load_floats(source, at + (reach + 1) * stride, _LANES)
        if holds_bytes(source):
            # Many results lie next to a half, and only an exact sum rounds them as Pillow does.
            store(as_bytes, at, widen(total) * inner + widen(ends) * outer)
        else:
            store(target, at, total * inner + ends * outer)


def _two_padded_planes(inputs: Inputs) -> Array:
    margins = np.abs(inputs.parameters[:, :1]).astype(np.int64) + 1  # A box reaches under a sigma.
    values: Array = (inputs.sizes + 2 * margins).prod(axis=1) + _LANES
    return 2 * inputs.value_bytes * values


@takes_work(_two_padded_planes)
@kernel
def pillow_blur(planes: Array, parameters: Array, out: Array, work: Bytes) -> None:
    """Pillow's `GaussianBlur` of a radius: three box blurs along each axis, with repeated edges.

    A plane is given margins, so that each pass is one loop. As in Pillow, each rounds uint8.
    """
    channels, height, width = planes.shape
    box = _box(parameters[0])
    margin = box[0] + 1
    pitch = width + 2 * margin
    size = (height + 2 * margin) * pitch + _LANES
    both = work[: 2 * size * planes.itemsize].view(planes.dtype)
    both[:] = 0
    source, target = both[:size], both[size:]
    first = margin * pitch + margin
    stop = first + (height - 1) * pitch + width
    for channel in range(channels):
        for row in range(height):
            copy(planes[channel, row], source[first + row * pitch :], width)
        for turn in range(2 * _BOX_PASSES):
            _repeat_edges(source, height, width, margin, turn < _BOX_PASSES)
            stride = 1 if turn < _BOX_PASSES else pitch
            _box_pass(source, first, stop, stride, box, target, target.view(np.uint8))
            source, target = target, source
        for row in range(height):
            copy(source[first + row * pitch :], out[channel, row], width)


@inline
def _clip_floats(out: Array) -> None:
    values = flat(out)
    for at in range(0 if holds_bytes(out) else len(values)):
        put(values, at, np.float32(values[at]))


@kernel
def clipped_gaussian_blur(planes: Array, parameters: Array, out: Array) -> None:
    """`gaussian_blur`, after which floats are clipped to the range from 0 to 1."""
    gaussian_blur(planes, parameters, out)
    _clip_floats(out)


def _plane_with_margins(inputs: Inputs) -> Array:
    reaches = np.abs(inputs.parameters[:, 1:]).max(axis=1, keepdims=True).astype(np.int64)
    values: Array = (inputs.sizes + 2 * reaches).prod(axis=1) + 2 * _LANES
    return inputs.value_bytes * values


@inline
def _add_margins(plane: Array, reach: int, padded: Array) -> None:
    height, width = plane.shape
    for row in range(height + 2 * reach):
        source, line = plane[_reflected(row - reach, height)], padded[row * (width + 2 * reach) :]
        copy(source, line[reach:], width)
        for tap in range(1, reach + 1):
            line[reach - tap] = source[_reflected(-tap, width)]
            line[reach + width - 1 + tap] = source[_reflected(width - 1 + tap, width)]


@takes_work(_plane_with_margins)
@kernel
def mean_of_neighbours(planes: Array, parameters: Array, out: Array, work: Bytes) -> None:
    """Replace each value with the mean of some neighbours, with reflected edges.

    The parameters are the number of neighbours, and then how far down and to the right each lies.
    Floats are clipped to the range from 0 to 1.
    """
    channels, height, width = planes.shape
    steps, reach = np.empty(int(parameters[0]), np.intp), 0
    for at in range(1, 2 * len(steps) + 1):
        reach = max(reach, abs(int(parameters[at])))
    pitch = width + 2 * reach
    for at in range(len(steps)):
        steps[at] = (parameters[2 * at + 1] + reach) * pitch + parameters[2 * at + 2] + reach
    size, weight = (height + 2 * reach) * pitch, np.float32(1 / len(steps))
    padded = work[: (size + 2 * _LANES) * planes.itemsize].view(planes.dtype)
    padded[size:] = 0
    target, last = flat(out), padded[size + _LANES :]
    for channel in range(channels):
        _add_margins(planes[channel], reach, padded)
        for row in range(height):
            for column in range(0, width, _LANES):
                total, at = zeros(_LANES), (channel * height + row) * width + column
                for step in steps:
                    total = total + load_floats(padded, row * pitch + column + step, _LANES)
                mean = total * weight
                if holds_bytes(planes):
                    mean = mean + _ROUNDER - _ROUNDER
                _store_inside(target, at, mean, last)
    _clip_floats(out)
