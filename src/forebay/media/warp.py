"""The kernels that rotate, shear, shift and tilt a picture, in the form that a program calls.

Their parameters are a 3×3 matrix from the result to the source, its inverse, a filter, and the
colour of what lies outside: one number, or one for each channel. All is as in Pillow's
`Image.transform`. Pixel centres are at +0.5. A pixel whose centre comes from outside the source has
the fill, unblended, and the taps of the others stop at the edge. Nothing is antialiased, the cubic
is sharper than a resize's, and bytes are rounded down.

Each row of the result is first located in the source. An index is made only from a coordinate that
has been found to be inside, or lies between two such, so no matrix can cause a stray read.
"""

import numpy as np

from forebay import _simd as simd
from forebay._system.addresses import flat
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel, leaf
from forebay.media.flow.flo import UNKNOWN, UNKNOWN_ABOVE
from forebay.media.taps import BICUBIC, INTO_BLACK, INTO_FILL, NEAREST
from forebay.media.warp_edges import soften
from forebay.media.work import takes_work

INVERSE, FILTER, FILL = 9, 18, 19

_OUTSIDE = -1
_TAPS, BORDER = 4, 2
# Without it, float32's errors would round a flat colour down to the level below.
_NUDGE = np.float32(1e-3)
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
def _is_affine(matrix: Array) -> bool:
    return bool(matrix[6] == 0 and matrix[7] == 0 and matrix[8] == 1)


@inline
def _project(matrix: Array, x: float, y: float) -> tuple[float, float]:
    depth = matrix[6] * x + matrix[7] * y + matrix[8]
    across = matrix[0] * x + matrix[1] * y + matrix[2]
    return across / depth, (matrix[3] * x + matrix[4] * y + matrix[5]) / depth


@inline
def _fill(parameters: Array, channel: int) -> float:
    return parameters[FILL + channel % (len(parameters) - FILL)]  # type: ignore[no-any-return]


@inline
def _weights(cubic: bool, part: np.float32) -> tuple[np.float32, ...]:
    """Weights of four pixels in a line, for a point that is `part` past the second."""
    rest = _ONE - part
    if not cubic:
        return _ZERO, rest, part, _ZERO
    both = part * rest
    return -both * rest, rest + both * rest, part + both * part, -both * part


@inline
def _level(value: np.float32) -> np.int32:
    return np.int32(min(max(value + _NUDGE, _ZERO), _WHITE))


@inline
def _line(matrix: Array, axis: int, y: int) -> tuple[float, float, float]:
    """The terms of a coordinate along a row. They stay apart, to round as Pillow's do."""
    first = 0 if axis else 3
    return matrix[first], matrix[first + 1] * (y + 0.5), matrix[first + 2]


@inline
def _along(line: tuple[float, float, float], centre: float) -> float:
    return line[0] * centre + line[1] + line[2]


@inline
def _span(matrix: Array, y: int, height: int, width: int, count: int) -> tuple[int, int]:
    """The pixels of a row that an affine matrix takes from inside the source.

    Rounding keeps coordinates in order, so all that lies between two such pixels is inside too.
    """
    down, across, start, stop = _line(matrix, 0, y), _line(matrix, 1, y), 0, count
    while start < stop:
        first, last = start + 0.5, stop - 0.5
        if not (0 <= _along(down, first) < height and 0 <= _along(across, first) < width):
            start += 1
        elif not (0 <= _along(down, last) < height and 0 <= _along(across, last) < width):
            stop -= 1
        else:
            break
    return start, stop


@leaf
def _locate(parameters: Array, y: int, height: int, width: int, cells: Array, parts: Array) -> None:
    """Fill two arrays of 2×W, vertical first, for a row of the result.

    `cells` gets the nearest pixel, or for a blend the first whose centre is beyond the point.
    `parts` gets the point's distance from the centre before that one.
    """
    shift = 0.0 if parameters[FILTER] == NEAREST else 0.5
    if _is_affine(parameters):
        start, stop = _span(parameters, y, height, width, cells.shape[1])
        cells[0, :start] = cells[0, stop:] = _OUTSIDE
        for axis in range(2):
            line = _line(parameters, axis, y)
            indices, rests = cells[axis][start:stop], parts[axis][start:stop]
            for x in range(len(indices)):
                point = _along(line, start + 0.5 + np.int32(x)) + shift
                indices[x], rests[x] = np.int32(point), point - np.trunc(point)
        return
    rows, columns, downs, acrosses = cells[0], cells[1], parts[0], parts[1]
    vertical, sideways = _line(parameters, 0, y), _line(parameters, 1, y)
    depths = parameters[6], parameters[7] * (y + 0.5), parameters[8]
    for x in range(len(rows)):
        centre = np.int32(x) + 0.5
        depth = _along(depths, centre)
        across, down = _along(sideways, centre) / depth, _along(vertical, centre) / depth
        inside = (across >= 0) & (across < width) & (down >= 0) & (down < height)
        across, down = across + shift if inside else 0.0, down + shift if inside else _OUTSIDE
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
        _locate(parameters, y, height, width, cells, parts)
        for channel in range(channels):
            source, line, fill = flat(planes[channel]), out[channel, y], _fill(parameters, channel)
            for x in range(len(line)):
                if rows[x] == _OUTSIDE:
                    line[x] = fill
                else:
                    line[x] = source[np.uintp(rows[x] * width + columns[x])]


@inline
def _tap(cell: int, tap: int, size: int) -> int:
    return min(max(cell + tap - BORDER, 0), size - 1)


@inline
def _finish_edges(planes: Array, parameters: Array, out: Array) -> None:
    if parameters[FILTER] == INTO_BLACK or parameters[FILTER] == INTO_FILL:
        soften(planes, parameters, parameters[FILL:], parameters[FILTER] == INTO_FILL, out)


@kernel
def warp_values(planes: Array, parameters: Array, out: Array) -> None:
    """Blend any number of planes of bytes or floats."""
    _blend(planes, parameters, *row_buffers(out.shape[2]), out)
    _finish_edges(planes, parameters, out)


@leaf
def _blend(planes: Array, parameters: Array, cells: Array, parts: Array, out: Array) -> None:
    channels, height, width = planes.shape
    cubic = parameters[FILTER] == BICUBIC
    first, stop = (0, _TAPS) if cubic else (1, _TAPS - 1)
    for y in range(out.shape[1]):
        _locate(parameters, y, height, width, cells, parts)
        for channel in range(channels):
            plane, line, fill = planes[channel], out[channel, y], _fill(parameters, channel)
            for x in range(len(line)):
                if cells[0, x] == _OUTSIDE:
                    line[x] = fill
                    continue
                down, across = _weights(cubic, parts[0, x]), _weights(cubic, parts[1, x])
                value = _ZERO
                for row in range(first, stop):
                    source = plane[np.uintp(_tap(cells[0, x], row, height))]
                    for tap in range(first, stop):
                        at = np.uintp(_tap(cells[1, x], tap, width))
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
        _locate(parameters, y, height, width, cells, parts)
        for u in range(0, channels - 1, 2):
            for x in range(out.shape[2]):
                if cells[0, x] == _OUTSIDE:
                    across, down = _fill(parameters, u), _fill(parameters, u + 1)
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
    downs, acrosses = _weights(cubic, parts[0, x]), _weights(cubic, parts[1, x])
    first, stop = (0, _TAPS) if cubic else (1, _TAPS - 1)
    if parameters[FILTER] == NEAREST:
        first, downs, acrosses = BORDER, _weights(False, _ONE), _weights(False, _ONE)
    across = down = known = 0.0
    for row in range(first, stop):
        top = _tap(cells[0, x], row, pair.shape[1])
        for tap in range(first, stop):
            left = _tap(cells[1, x], tap, pair.shape[2])
            weight = float(downs[row] * acrosses[tap])
            u, v = pair[0, top, left], pair[1, top, left]
            if _is_known(u, v):
                across, down, known = across + weight * u, down + weight * v, known + weight
    return (across / known, down / known) if known >= 0.5 else (np.nan, np.nan)


@takes_work(lambda inputs: 4 * (inputs.sizes + 2 * BORDER).prod(axis=1))
@kernel
def warp_colours(planes: Bytes, parameters: Array, out: Bytes, work: Bytes) -> None:
    """Blend three planes of bytes. `work` holds a word for each pixel, with a border."""
    height, width = planes.shape[1] + 2 * BORDER, planes.shape[2] + 2 * BORDER
    if _is_affine(parameters) and parameters[0] == 1 and parameters[3] == 0:
        _slide_rows(planes, parameters, np.empty(width, np.float32), out)
    else:
        words = work[: 4 * height * width].view(np.uint32).reshape(height, width)
        pack_pixels(planes, words)
        cells, parts = row_buffers(out.shape[2])
        weights = np.empty((2 * _TAPS, out.shape[2]), np.float32)
        line = np.empty(out.shape[2], np.uint32)
        _blend_colours(words, parameters, cells, parts, weights, line, out)
    _finish_edges(planes, parameters, out)


@leaf
def _slide_rows(planes: Bytes, parameters: Array, blended: Array, out: Bytes) -> None:
    """Apply a shift or a sideways shear, in which all pixels of a row have the same weights."""
    channels, height, width = planes.shape
    cubic, middle = parameters[FILTER] == BICUBIC, blended[BORDER : BORDER + width]
    for y in range(out.shape[1]):
        start, stop = _span(parameters, y, height, width, out.shape[2])
        down = _along(_line(parameters, 0, y), start + 0.5)
        across = _along(_line(parameters, 1, y), start + 0.5)
        down, across = (down + 0.5, across + 0.5) if start < stop else (0.0, 0.0)
        row, column = int(down), int(across)
        stop = min(stop, start + width + 1 - column)
        downs = _weights(cubic, np.float32(down - row))
        acrosses = _weights(cubic, np.float32(across - column))
        for channel in range(channels):
            plane, line = planes[channel], out[channel, y]
            line[:start] = line[stop:] = np.uint8(_fill(parameters, channel))
            if start == stop:
                continue
            a, b = plane[_tap(row, 0, height)], plane[_tap(row, 1, height)]
            c, d = plane[_tap(row, 2, height)], plane[_tap(row, 3, height)]
            if down == row:
                for x in range(width):
                    middle[x] = b[x]
            else:
                for x in range(width):
                    middle[x] = _dot(downs, a[x], b[x], c[x], d[x])
            blended[:BORDER], blended[BORDER + width :] = middle[0], middle[-1]
            run, part = blended[column:], line[start:stop]
            for x in range(len(part)):
                part[x] = _level(_dot(acrosses, run[x], run[x + 1], run[x + 2], run[x + 3]))


@inline
def _dot(weights: tuple[np.float32, ...], a: float, b: float, c: float, d: float) -> np.float32:
    return (weights[0] * a + weights[1] * b) + (weights[2] * c + weights[3] * d)


@leaf
def pack_pixels(planes: Bytes, words: Array) -> None:
    """Pack each pixel into a word, so that one load gets a row's taps, and repeat the edges."""
    _, height, width = planes.shape
    for y in range(len(words)):
        row, line = _tap(y, 0, height), words[y]
        red, green, blue, middle = planes[0, row], planes[1, row], planes[2, row], line[BORDER:]
        for x in range(width):
            middle[x] = red[x] | green[x] << 8 | blue[x] << 16
        line[:BORDER], line[BORDER + width :] = middle[0], middle[width - 1]


@leaf
def _blend_colours(
    words: Array,
    parameters: Array,
    cells: Array,
    parts: Array,
    weights: Array,
    line: Array,
    out: Bytes,
) -> None:
    height, width = words.shape[0] - 2 * BORDER, words.shape[1] - 2 * BORDER
    source, target, stride = flat(words).view(np.uint8), line.view(np.uint8), 4 * words.shape[1]
    cubic = parameters[FILTER] == BICUBIC
    rows, columns, fill = cells[0], cells[1], 0
    for channel in range(3):
        fill |= int(_fill(parameters, channel)) << 8 * channel
    keeps_columns = _is_affine(parameters) and parameters[0] == 1
    keeps_columns &= parameters[1] == 0 and parameters[2] == 0
    # A store rounds to the nearest.
    bias = simd.zeros(4) + (_NUDGE - np.float32(0.5))
    for y in range(out.shape[1]):
        _locate(parameters, y, height, width, cells, parts)
        if cubic:
            for axis in range(1 if keeps_columns else 2):
                _cubic_weights(parts[axis], weights[_TAPS * axis :])
        for x in range(len(line)):
            at = rows[x] * stride + 4 * columns[x]
            if rows[x] == _OUTSIDE:
                line[x] = fill
            elif not cubic:
                upper = simd.load_floats(source, at + stride + 4, 8)
                lower = simd.load_floats(source, at + 2 * stride + 4, 8)
                left, right = simd.halves(upper + (lower - upper) * parts[0, x])
                simd.store(target, 4 * x, left + bias + (right - left) * parts[1, x])
            elif keeps_columns:
                pixel = bias
                for tap in range(_TAPS):
                    pixel = (
                        pixel + simd.load_floats(source, at + tap * stride + 4, 4) * weights[tap, x]
                    )
                simd.store(target, 4 * x, pixel)
            else:
                taps = simd.load_floats(source, at, 16) * weights[0, x]
                for tap in range(1, _TAPS):
                    taps = taps + simd.load_floats(source, at + tap * stride, 16) * weights[tap, x]
                near, far = simd.halves(taps)
                a, b = simd.splat(bias, weights[4, x]), simd.splat(bias, weights[5, x])
                c, d = simd.splat(bias, weights[6, x]), simd.splat(bias, weights[7, x])
                even, odd = simd.halves(near * simd.join(a, b) + far * simd.join(c, d))
                simd.store(target, 4 * x, even + odd + bias)
        for channel in range(3):
            plane = out[channel, y]
            for x in range(len(line)):
                plane[x] = line[x] >> 8 * channel


@inline
def _cubic_weights(parts: Array, weights: Array) -> None:
    a, b, c, d = weights[0], weights[1], weights[2], weights[3]
    for x in range(len(parts)):
        a[x], b[x], c[x], d[x] = _weights(True, parts[x])
