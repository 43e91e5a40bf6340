"""The kernels that crop, resize, pad and flip, in the form that a program calls.

Their parameters are a geometry (see `taps`), the padding mode, and the colour of constant padding:
one number, or one for each channel.
"""

import numpy as np

from forebay._system.addresses import flat
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel, leaf
from forebay.media import taps
from forebay.media.flow.flo import UNKNOWN, UNKNOWN_ABOVE
from forebay.media.resample import (
    blend_across,
    down_first,
    interleave,
    resample_planes,
    resample_rgb,
    rgb_work_bytes,
)
from forebay.media.taps import BOX_SIZE, BOX_START, FLIP, RESIZED, WINDOW_SIZE, WINDOW_START
from forebay.media.work import Inputs, takes_work

PADDING = 2 * taps.COLUMNS
FILL = PADDING + 1


@kernel
def _unpack(parameters: Array) -> tuple[Array, int]:
    geometry = np.empty((2, taps.COLUMNS), np.int64)
    for at in range(PADDING):
        geometry[at // taps.COLUMNS, at % taps.COLUMNS] = parameters[at]
    return geometry, int(parameters[PADDING])


@inline
def _inside(axis: Array) -> tuple[int, int]:
    """Return the range of output pixels that are not padding."""
    size = axis[WINDOW_SIZE]
    start = min(max(-axis[WINDOW_START], 0), size)
    stop = max(min(axis[RESIZED] - axis[WINDOW_START], size), start)
    return (size - stop, size - start) if axis[FLIP] else (start, stop)


@inline
def _only_crops(geometry: Array) -> bool:
    for axis in geometry:
        start, stop = _inside(axis)
        if axis[BOX_SIZE] != axis[RESIZED] or stop - start < axis[WINDOW_SIZE]:
            return False
    return True


@leaf
def _fill_padding(geometry: Array, parameters: Array, out: Array) -> None:
    """Fill constant padding with its colour, unless that is black, which it already is."""
    colour = parameters[FILL:]
    has_colour = False
    for value in colour:
        has_colour |= value != 0
    if parameters[PADDING] != taps.CONSTANT or not has_colour:
        return
    (top, bottom), (left, right) = _inside(geometry[0]), _inside(geometry[1])
    for channel in range(len(out)):
        value = colour[channel % len(colour)]
        for y in range(out.shape[1]):
            row = out[channel, y]
            row[: left if top <= y < bottom else len(row)] = value
            row[right:] = value


@kernel
def _gather(planes: Array, geometry: Array, padding: int, out: Array) -> None:
    """Copy pixels, for a geometry in which each output pixel is one source pixel."""
    rows, has_row, _ = taps.taps(geometry[0], padding)
    columns = taps.taps(geometry[1], padding)[0].view(np.uintp)
    width = len(columns)
    left, right = _inside(geometry[1]) if padding == taps.CONSTANT else (0, width)
    count = right - left
    is_run = geometry[1, BOX_SIZE] == geometry[1, RESIZED] and padding == taps.CONSTANT
    first = int(np.intp(min(columns[left], columns[right - 1]))) if count else 0
    _copy_rows(planes, rows, has_row, columns[left:right], is_run, first, left, out)


@leaf
def _copy_rows(
    planes: Array,
    rows: Array,
    has_row: Array,
    columns: Array,
    is_run: bool,
    first: int,
    left: int,
    out: Array,
) -> None:
    count = len(columns)
    for channel in range(len(out)):
        for y in range(len(rows)):
            row = out[channel, y]
            row[: left if has_row[y] else len(row)] = 0
            row[left + count :] = 0
            if not (has_row[y] and count):
                continue
            line, part = planes[channel, rows[y]], row[left : left + count]
            run = line[first : first + count]
            if not is_run:
                for x in range(count):
                    part[x] = line[columns[x]]
            elif columns[0] <= columns[-1]:
                for x in range(count):
                    part[x] = run[x]
            else:
                for x in range(count):
                    part[x] = run[np.uintp(count - 1 - x)]


@kernel
def take_nearest(planes: Array, parameters: Array, out: Array) -> None:
    """Resample without blending: the filter is the nearest, or nothing is resized."""
    geometry, padding = _unpack(parameters)
    _gather(planes, geometry, padding, out)
    _fill_padding(geometry, parameters, out)


@inline
def _halfway_size(geometry: Array, padding: int) -> tuple[int, int]:
    """The size of the image between two passes that clip, or zeros if nothing is clipped."""
    top, left, bottom, right = taps.region(geometry, padding)
    first_axis = taps.clipped_axis(geometry)
    if first_axis == 0:
        return geometry[0, WINDOW_SIZE], right - left
    return (bottom - top, geometry[1, WINDOW_SIZE]) if first_axis == 1 else (0, 0)


@kernel
def _halfway_pixels(parameters: Array) -> Array:
    pixels = np.empty(len(parameters), np.int64)
    for row in range(len(parameters)):
        height, width = _halfway_size(*_unpack(parameters[row]))
        pixels[row] = height * width
    return pixels


def _halfway_bytes(inputs: Inputs) -> Array:
    """Bytes are clipped between two bicubic passes, so the first pass's result is kept."""
    return _halfway_pixels(inputs.parameters) * (inputs.channels if inputs.value_bytes == 1 else 0)


@kernel
def resample_interleaved(image: Bytes, parameters: Array, out: Bytes) -> None:
    """Resample H×W×3 pixels, the layout that decoders produce, by a filter that does not clip."""
    geometry, padding = _unpack(parameters)
    down_first(image, 0, 0, geometry, padding, out)
    _fill_padding(geometry, parameters, out)


@kernel
def _rgb_work_bytes(parameters: Array) -> Array:
    nbytes = np.empty(len(parameters), np.int64)
    for row in range(len(parameters)):
        nbytes[row] = rgb_work_bytes(*_unpack(parameters[row]))
    return nbytes


@takes_work(lambda inputs: _rgb_work_bytes(inputs.parameters))
@kernel
def resample_any_interleaved(image: Bytes, parameters: Array, out: Bytes, work: Bytes) -> None:
    """`resample_interleaved` for any filter. This takes longer to compile."""
    geometry, padding = _unpack(parameters)
    resample_rgb(image, 0, 0, geometry, padding, out, work)
    _fill_padding(geometry, parameters, out)


def _region_and_work_bytes(inputs: Inputs) -> Array:
    top, left, bottom, right = regions(inputs.parameters).T
    return _rgb_work_bytes(inputs.parameters) + 3 * (bottom - top) * (right - left)  # type: ignore[no-any-return]


@takes_work(_region_and_work_bytes)
@kernel
def resample_colours(planes: Bytes, parameters: Array, out: Bytes, work: Bytes) -> None:
    """Resample three planes of bytes, by first interleaving the needed region."""
    geometry, padding = _unpack(parameters)
    top, left, bottom, right = taps.region(geometry, padding)
    height, width = min(bottom, planes.shape[1]) - top, min(right, planes.shape[2]) - left
    start = rgb_work_bytes(geometry, padding)
    image = work[start : start + 3 * height * width].reshape(height, width, 3)
    interleave(planes, top, left, image)
    resample_rgb(image, top, left, geometry, padding, out, work)
    _fill_padding(geometry, parameters, out)


@kernel
def _resample_with_clipping(
    planes: Array, geometry: Array, padding: int, out: Array, work: Bytes
) -> None:
    """Resample one axis at a time, and round to bytes between the passes, as Pillow does."""
    early = taps.clipped_axis(geometry)
    late = 1 - early
    first, second = geometry.copy(), geometry.copy()
    start, stop = taps.support(geometry[late], padding)
    _only_copy(first[late], start, stop - start)
    _only_copy(second[early], 0, geometry[early, WINDOW_SIZE])
    second[late, BOX_START] -= start
    height, width = _halfway_size(geometry, padding)
    halfway = work[: len(planes) * height * width].view(planes.dtype).reshape(-1, height, width)
    resample_planes(planes, first, padding, halfway)
    resample_planes(halfway, second, padding, out)


@inline
def _only_copy(axis: Array, start: int, size: int) -> None:
    axis[BOX_START], axis[WINDOW_START], axis[FLIP] = start, 0, 0
    axis[BOX_SIZE] = axis[RESIZED] = axis[WINDOW_SIZE] = size


@takes_work(_halfway_bytes)
@kernel
def resample_values(planes: Array, parameters: Array, out: Array, work: Bytes) -> None:
    """Resample any number of planes of bytes or floats. Bytes clip as in `resample_rgb`."""
    geometry, padding = _unpack(parameters)
    if _only_crops(geometry):
        _gather(planes, geometry, padding, out)
    elif out.itemsize == 1 and taps.clipped_axis(geometry) >= 0:
        _resample_with_clipping(planes, geometry, padding, out, work)
    else:
        resample_planes(planes, geometry, padding, out)
    _fill_padding(geometry, parameters, out)


@inline
def _is_known(value: np.float32) -> bool:
    return bool(abs(value) <= np.float32(UNKNOWN_ABOVE))


@leaf
def negate(plane: Array) -> None:
    """Negate a component of mirrored flow. Unknown and non-finite values are kept."""
    values = flat(plane)
    for at in range(len(values)):
        values[at] = -values[at] if _is_known(values[at]) else values[at]


@kernel
def resample_flow(planes: Array, parameters: Array, out: Array) -> None:
    """Resample planes that alternate between u and v, and scale them to output pixels.

    Unknown values are not blended into known ones. A result is the mean of its known sources, and
    is unknown if those have less than half of the weight.
    """
    geometry, padding = _unpack(parameters)
    if (
        geometry[0, BOX_SIZE] == geometry[0, RESIZED]
        and geometry[1, BOX_SIZE] == geometry[1, RESIZED]
    ):
        _gather(planes, geometry, padding, out)
    else:
        _resize_flow(planes, geometry, padding, out)
    for channel in range(len(out)):
        if geometry[1 - channel % 2, FLIP]:
            negate(out[channel])
    _fill_padding(geometry, parameters, out)


@kernel
def _resize_flow(planes: Array, geometry: Array, padding: int, out: Array) -> None:
    row_starts, row_counts, row_weights = taps.taps(geometry[0], padding)
    starts, counts, weights = taps.taps(geometry[1], padding)
    known, holes = np.empty(planes.shape[2], np.float32), np.empty(planes.shape[2], np.float32)
    missing, zero = np.empty(len(starts), np.float32), np.float32(0)
    for channel in range(len(out)):
        axis = geometry[1 - channel % 2]
        scale = np.float32(axis[RESIZED] / axis[BOX_SIZE])
        for y in range(len(row_starts)):
            known[:] = holes[:] = missing[:] = unknown = 0
            for tap in range(row_counts[y]):
                line, weight = planes[channel, row_starts[y] + tap], row_weights[y, tap]
                for x in range(len(line)):
                    is_known = _is_known(line[x])
                    known[x] += weight * (line[x] if is_known else zero)
                    holes[x] += zero if is_known else weight
                    unknown |= not is_known
            target = out[channel, y]
            blend_across(known, starts, counts, weights, target)
            if unknown:
                blend_across(holes, starts, counts, weights, missing)
            for x in range(len(target)):
                share = np.float32(1) - missing[x]
                target[x] = target[x] * scale / share if share >= 0.5 else np.float32(UNKNOWN)


@kernel
def regions(parameters: Array) -> Array:
    """Return the source box (top, left, bottom, right) that each row of parameters reads."""
    boxes = np.empty((len(parameters), 4), np.int64)
    for row in range(len(parameters)):
        geometry, padding = _unpack(parameters[row])
        boxes[row, 0], boxes[row, 2] = taps.support(geometry[0], padding)
        boxes[row, 1], boxes[row, 3] = taps.support(geometry[1], padding)
    return boxes


def resized(planes: Array, size: tuple[int, int], is_flow: bool) -> Array:
    """Resize contiguous C×H×W float32 planes."""
    geometry = np.zeros((2, taps.COLUMNS))
    geometry[:, BOX_SIZE] = planes.shape[1:]
    geometry[:, RESIZED] = geometry[:, WINDOW_SIZE] = size
    out = np.empty((len(planes), *size), np.float32)
    parameters = np.append(geometry, [taps.CONSTANT, 0])
    if is_flow:
        resample_flow(planes, parameters, out)
    else:
        resample_values(planes, parameters, out, np.empty(0, np.uint8))  # Floats need no work.
    return out
