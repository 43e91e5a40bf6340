"""The kernels that rotate, shear, shift and tilt a picture, in the form that a program calls.

Their parameters are a 3×3 matrix from the result to the source, its inverse, a filter, and the
colour of what lies outside: one number, or one for each channel. All is as in Pillow's
`Image.transform`. Pixel centres are at +0.5. A pixel whose centre comes from outside the source has
the fill, unblended, and the taps of the others stop at the edge. Nothing is antialiased, the cubic
is sharper than a resize's, and bytes are rounded down.

Each row of the result is first located in the source. An index is made only from a coordinate that
has been found to be inside, or lies between two such, so no matrix can cause a stray read.
"""

from typing import Any

import numpy as np

from forebay._system.addresses import flat
from forebay._system.arrays import Array
from forebay._system.jit import inline, kernel, leaf
from forebay.media.flow.flo import UNKNOWN, UNKNOWN_ABOVE
from forebay.media.taps import BICUBIC, INTO_BLACK, INTO_FILL, NEAREST
from forebay.media.warp_edges import soften

INVERSE, FILTER, FILL = 9, 18, 19

OUTSIDE = -1
TAPS, BORDER = 4, 2
# Without it, float32's errors would round a flat colour down to the level below.
NUDGE = np.float32(1e-3)
_ZERO, _ONE, _WHITE = np.float32(0), np.float32(1), np.float32(255)


def for_nearest(matrices: Array) -> Array:
    """N×3×3 matrices, rounded as Pillow rounds them when it turns or shears with this filter."""
    is_fixed = (matrices[:, 2] == (0, 0, 1)).all(axis=1) & matrices[:, (0, 1), (1, 0)].any(axis=1)
    rounded, rows = matrices.copy(), matrices[is_fixed, :2]
    with np.errstate(all="ignore"):
        rows[..., 2] = rows[..., 2] + rows[..., 0] / 2 + rows[..., 1] / 2
        rows = np.floor(rows * 2**16 + 0.5) / 2**16
        rows[..., 2] -= (rows[..., 0] + rows[..., 1]) / 2
    rounded[is_fixed, :2] = rows
    return rounded


@inline
def is_affine(matrix: Array) -> bool:
    return bool(matrix[6] == 0 and matrix[7] == 0 and matrix[8] == 1)


@inline
def _project(matrix: Array, x: float, y: float) -> tuple[float, float]:
    depth = matrix[6] * x + matrix[7] * y + matrix[8]
    across = matrix[0] * x + matrix[1] * y + matrix[2]
    return across / depth, (matrix[3] * x + matrix[4] * y + matrix[5]) / depth


@inline
def fill_of(parameters: Array, channel: int) -> float:
    return parameters[FILL + channel % (len(parameters) - FILL)]  # type: ignore[no-any-return]


@inline
def cubic_weights(part: Any) -> tuple[Any, ...]:
    """Weights of four pixels in a line, for a point that is `part` past the second.

    `part` is a float32, or a vector of them.
    """
    rest = part * -_ONE + _ONE
    both = part * rest
    return both * rest * -_ONE, rest + both * rest, part + both * part, both * part * -_ONE


@inline
def tap_weights(cubic: bool, part: np.float32) -> tuple[np.float32, ...]:
    return cubic_weights(part) if cubic else (_ZERO, _ONE - part, part, _ZERO)


@inline
def _level(value: np.float32) -> np.int32:
    return np.int32(min(max(value + NUDGE, _ZERO), _WHITE))


@inline
def row_terms(matrix: Array, axis: int, y: int) -> tuple[float, float, float]:
    """The terms of a coordinate along a row. They stay apart, to round as Pillow's do."""
    first = 0 if axis else 3
    return matrix[first], matrix[first + 1] * (y + 0.5), matrix[first + 2]


@inline
def along_row(line: tuple[float, float, float], centre: float) -> float:
    return line[0] * centre + line[1] + line[2]


@inline
def _roughly_inside(
    line: tuple[float, float, float], size: int, start: int, stop: int
) -> tuple[int, int]:
    """Narrow a range of a row, by most of the pixels whose coordinate is not from 0 to `size`."""
    offset = line[1] + line[2]
    margin = 1e-9 * (abs(line[1]) + abs(line[2]) + size)  # Far more than any rounding error.
    first, last = (-margin - offset) / line[0], (size + margin - offset) / line[0]
    if line[0] < 0:
        first, last = last, first
    elif line[0] == 0:
        return start, stop if 0 <= offset < size else start
    if first - 1 > start:
        start = int(min(first - 1, stop))
    if last + 1 < stop:
        stop = int(max(last + 1, start))
    return start, stop


@inline
def inside_span(matrix: Array, y: int, height: int, width: int, count: int) -> tuple[int, int]:
    """The pixels of a row that an affine matrix takes from inside the source.

    Rounding keeps coordinates in order, so all that lies between two such pixels is inside too.
    """
    down, across = row_terms(matrix, 0, y), row_terms(matrix, 1, y)
    start, stop = _roughly_inside(down, height, np.int64(0), count)  # type: ignore[arg-type]
    start, stop = _roughly_inside(across, width, start, stop)
    while start < stop:
        first, last = start + 0.5, stop - 0.5
        if not (0 <= along_row(down, first) < height and 0 <= along_row(across, first) < width):
            start += 1
        elif not (0 <= along_row(down, last) < height and 0 <= along_row(across, last) < width):
            stop -= 1
        else:
            break
    return start, stop


@leaf
def locate(parameters: Array, y: int, height: int, width: int, cells: Array, parts: Array) -> None:
    """Fill two arrays of 2×W, vertical first, for a row of the result.

    `cells` gets the nearest pixel, or for a blend the first whose centre is beyond the point.
    `parts` gets the point's distance from the centre before that one.
    """
    shift = 0.0 if parameters[FILTER] == NEAREST else 0.5
    if is_affine(parameters):
        start, stop = inside_span(parameters, y, height, width, cells.shape[1])
        cells[0, :start] = cells[0, stop:] = OUTSIDE
        for axis in range(2):
            line = row_terms(parameters, axis, y)
            indices, rests = cells[axis][start:stop], parts[axis][start:stop]
            for x in range(len(indices)):
                point = along_row(line, start + 0.5 + np.int32(x)) + shift
                indices[x], rests[x] = np.int32(point), point - np.trunc(point)
        return
    rows, columns, downs, acrosses = cells[0], cells[1], parts[0], parts[1]
    vertical, sideways = row_terms(parameters, 0, y), row_terms(parameters, 1, y)
    depths = parameters[6], parameters[7] * (y + 0.5), parameters[8]
    for x in range(len(rows)):
        centre = np.int32(x) + 0.5
        depth = along_row(depths, centre)
        across, down = along_row(sideways, centre) / depth, along_row(vertical, centre) / depth
        inside = (across >= 0) & (across < width) & (down >= 0) & (down < height)
        across, down = across + shift if inside else 0.0, down + shift if inside else OUTSIDE
        rows[x], columns[x] = np.int32(down), np.int32(across)
        downs[x], acrosses[x] = down - np.trunc(down), across - np.trunc(across)


@kernel
def warp_nearest(planes: Array, parameters: Array, out: Array) -> None:
    """Warp any number of planes without blending."""
    _pick(planes, parameters, *row_buffers(out.shape[2]), out)


@kernel
def row_buffers(width: int) -> tuple[Array, Array]:
    return np.zeros((2, width), np.int32), np.zeros((2, width), np.float32)


@leaf
def _pick(planes: Array, parameters: Array, cells: Array, parts: Array, out: Array) -> None:
    channels, height, width = planes.shape
    rows, columns = cells[0], cells[1]
    for y in range(out.shape[1]):
        locate(parameters, y, height, width, cells, parts)
        for channel in range(channels):
            source, line, fill = (
                flat(planes[channel]),
                out[channel, y],
                fill_of(parameters, channel),
            )
            for x in range(len(line)):
                if rows[x] == OUTSIDE:
                    line[x] = fill
                else:
                    line[x] = source[np.uintp(rows[x] * width + columns[x])]


@inline
def tap_index(cell: int, tap: int, size: int) -> int:
    return min(max(cell + tap - BORDER, 0), size - 1)


@inline
def finish_edges(planes: Array, parameters: Array, out: Array) -> None:
    if parameters[FILTER] == INTO_BLACK or parameters[FILTER] == INTO_FILL:
        soften(planes, parameters, parameters[FILL:], parameters[FILTER] == INTO_FILL, out)


@kernel
def warp_values(planes: Array, parameters: Array, out: Array) -> None:
    """Blend any number of planes of bytes or floats."""
    _blend(planes, parameters, *row_buffers(out.shape[2]), out)
    finish_edges(planes, parameters, out)


@leaf
def _blend(planes: Array, parameters: Array, cells: Array, parts: Array, out: Array) -> None:
    channels, height, width = planes.shape
    cubic = parameters[FILTER] == BICUBIC
    first, stop = (0, TAPS) if cubic else (1, TAPS - 1)
    for y in range(out.shape[1]):
        locate(parameters, y, height, width, cells, parts)
        for channel in range(channels):
            plane, line, fill = planes[channel], out[channel, y], fill_of(parameters, channel)
            for x in range(len(line)):
                if cells[0, x] == OUTSIDE:
                    line[x] = fill
                    continue
                down, across = tap_weights(cubic, parts[0, x]), tap_weights(cubic, parts[1, x])
                value = _ZERO
                for row in range(first, stop):
                    source = plane[np.uintp(tap_index(cells[0, x], row, height))]
                    for tap in range(first, stop):
                        at = np.uintp(tap_index(cells[1, x], tap, width))
                        value += down[row] * across[tap] * source[at]
                line[x] = _level(value) if out.itemsize == 1 else value


@kernel
def warp_flow(planes: Array, parameters: Array, out: Array) -> None:
    """Warp planes that alternate between u and v. Both ends of each vector are warped.

    As in a resize, a vector is the mean of its known sources, and is unknown if those have less
    than half of the weight.
    """
    _blend_flow(planes, parameters, *row_buffers(out.shape[2]), out)


@leaf
def _blend_flow(planes: Array, parameters: Array, cells: Array, parts: Array, out: Array) -> None:
    channels, height, width = planes.shape
    for y in range(out.shape[1]):
        locate(parameters, y, height, width, cells, parts)
        for u in range(0, channels - 1, 2):
            for x in range(out.shape[2]):
                if cells[0, x] == OUTSIDE:
                    across, down = fill_of(parameters, u), fill_of(parameters, u + 1)
                else:
                    across, down = _vector(planes[u : u + 2], parameters, cells, parts, x)
                    left, top = _project(parameters, x + 0.5, y + 0.5)
                    start = _project(parameters[INVERSE:], left, top)
                    end = _project(parameters[INVERSE:], left + across, top + down)
                    across, down = end[0] - start[0], end[1] - start[1]
                if not _is_known(across, down):
                    across = down = UNKNOWN
                out[u, y, x], out[u + 1, y, x] = across, down


@inline
def _is_known(across: float, down: float) -> bool:
    return abs(across) <= UNKNOWN_ABOVE and abs(down) <= UNKNOWN_ABOVE


@inline
def _vector(
    pair: Array, parameters: Array, cells: Array, parts: Array, x: int
) -> tuple[float, float]:
    """The flow at a point of the source, or NaN."""
    cubic = parameters[FILTER] == BICUBIC
    downs, acrosses = tap_weights(cubic, parts[0, x]), tap_weights(cubic, parts[1, x])
    first, stop = (0, TAPS) if cubic else (1, TAPS - 1)
    if parameters[FILTER] == NEAREST:
        first, downs, acrosses = BORDER, tap_weights(False, _ONE), tap_weights(False, _ONE)
    across = down = known = 0.0
    for row in range(first, stop):
        top = tap_index(cells[0, x], row, pair.shape[1])
        for tap in range(first, stop):
            left = tap_index(cells[1, x], tap, pair.shape[2])
            weight = float(downs[row] * acrosses[tap])
            u, v = pair[0, top, left], pair[1, top, left]
            if _is_known(u, v):
                across, down, known = across + weight * u, down + weight * v, known + weight
    return (across / known, down / known) if known >= 0.5 else (np.nan, np.nan)
