"""Decode a box of a JPEG, starting from the checkpoints of its crop index.

For each MCU row that the box touches, the codes between the two checkpoints around it are decoded.
Only the blocks under the box are then transformed, and only its pixels converted to RGB.

Neither the file nor its index is trusted. Every number of the index is bounded before it is used,
and a row must end at just the bit that the next checkpoint names.
"""

import numpy as np
from numba import carray

from forebay._system.addresses import pointer
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel, leaf
from forebay.media.bits import SLACK, read_bits, unstuff
from forebay.media.jpeg import entropy
from forebay.media.jpeg import index as layout
from forebay.media.jpeg.dct import transform_row
from forebay.media.jpeg.entropy import END, LANES, LOOKUP_BYTES, PLACE
from forebay.media.jpeg.huffman import LONGEST_BLOCK, TABLE_BYTES
from forebay.media.jpeg.pixels import RUN, Shape, convert
from forebay.media.jpeg.walk import FIELDS, POSITION, PREDICTORS, past_marker

_WIDEST_FIELD = 40
_LONGEST_SIDE = 1 << 16
_IDLE = -1
# The columns of a window: the MCUs that are turned into samples.
_FIRST_ROW, _ROWS, _FIRST_COLUMN, _COLUMNS = range(4)
# A lane's columns after those of `entropy`: its row of the window, the bit at which that row ends,
# the file's number for the row's first MCU, and the checkpoint there.
_ROW, _LAST_BIT, _FIRST_MCU, _CHECKPOINT = range(3, 7)


def scratch_bytes(height: int, width: int) -> int:
    """What `decode` needs at most: RGB and three planes, in whole MCUs. Also for arrays."""
    return 6 * (height + 16) * (width + 16) + 16 * RUN


@inline
def _interval(numbers: Array) -> int:
    return numbers[layout.VERSION_AT] >> layout.INTERVAL_SHIFT  # type: ignore[no-any-return]


@inline
def _is_valid(numbers: Array, data: Bytes, index: Bytes) -> bool:
    parts, across, down = numbers[layout.PARTS], numbers[layout.ACROSS], numbers[layout.DOWN]
    version = numbers[layout.VERSION_AT] % (1 << layout.INTERVAL_SHIFT)
    if not (
        version == (layout.VERSION_WITH_RESTARTS if _interval(numbers) else layout.VERSION)
        and 0 < numbers[layout.HEIGHT] < _LONGEST_SIDE
        and 0 < numbers[layout.WIDTH] < _LONGEST_SIDE
        and 0 < numbers[layout.STEP] < _LONGEST_SIDE
        and 1 <= across <= 2
        and 1 <= down <= 2
        and (parts == 3 or parts * across * down == 1)
    ):
        return False
    for number in range(layout.WIDTHS, layout.NUMBERS):
        if numbers[number] > (_WIDEST_FIELD if number < layout.TABLES else len(data) - TABLE_BYTES):
            return False
    rows = -(-numbers[layout.HEIGHT] // (8 * down))
    return bool(_checkpoint_at(numbers, rows, 1) <= 8 * (len(index) - SLACK))


@inline
def _checkpoint_at(numbers: Array, row: int, span: int) -> int:
    """The first bit of a checkpoint. The one after a row's last is the next row's first."""
    per_row = -(-numbers[layout.WIDTH] // (8 * numbers[layout.ACROSS] * numbers[layout.STEP]))
    bits = 0
    for field in range(FIELDS):
        bits += numbers[layout.WIDTHS + field]
    return 32 * layout.NUMBERS + bits * (row * per_row + span)  # type: ignore[no-any-return]


@inline
def _read_checkpoint(index: Bytes, numbers: Array, row: int, span: int, checkpoint: Array) -> None:
    position = _checkpoint_at(numbers, row, span)
    for field in range(FIELDS):
        width = numbers[layout.WIDTHS + field]
        value = read_bits(index, position, width)
        if field >= PREDICTORS and 2 * value >= 1 << width:
            value -= 1 << width
        checkpoint[field] = value
        position += width


@kernel
def decode(
    data: Bytes, index: Bytes, top: int, left: int, bottom: int, right: int, scratch: Bytes
) -> bool:
    """Write the box's RGB pixels at the start of `scratch`. False if the index does not fit."""
    if len(index) < 4 * layout.NUMBERS + SLACK:
        return False
    numbers = np.empty(layout.NUMBERS, np.int64)
    for number in range(layout.NUMBERS):
        numbers[number] = read_bits(index, 32 * number, 32)
    height, width = numbers[layout.HEIGHT], numbers[layout.WIDTH]
    if not (
        _is_valid(numbers, data, index)
        and 0 <= top < bottom <= height
        and 0 <= left < right <= width
    ):
        return False

    # Upsampled chroma blends with its neighbours, so the box needs a true pixel more on each side.
    across, down = numbers[layout.ACROSS], numbers[layout.DOWN]
    first_row = max(top - down + 1, 0) // (8 * down)
    first_column = max(left - across + 1, 0) // (8 * across)
    rows = -(-min(bottom + down - 1, height) // (8 * down)) - first_row
    columns = -(-min(right + across - 1, width) // (8 * across)) - first_column
    window = first_row, rows, first_column, columns
    # Blocks are transformed two at a time, so the planes are as wide as an even number of MCUs.
    stride = 8 * (columns + (columns & 1))
    shape = numbers[layout.PARTS], across, down, stride, 8 * rows * stride
    image_bytes = 3 * ((bottom - top) * (right - left) + RUN)
    if image_bytes + 8 * rows * stride * (across * down + 2) + RUN > len(scratch):
        return False
    planes = scratch[image_bytes:]
    if not _decode_planes(data, index, numbers, window, shape, planes):
        return False
    y, x = 8 * down * first_row, 8 * across * first_column
    chroma_size = min(-((y - height) // down), 8 * rows), min(-((x - width) // across), 8 * columns)
    convert(planes, shape, chroma_size, (top - y, left - x, bottom - y, right - x), scratch)
    return True


@kernel
def _decode_planes(
    data: Bytes,
    index: Bytes,
    numbers: Array,
    window: tuple[int, int, int, int],
    shape: Shape,
    planes: Bytes,
) -> bool:
    parts, step = numbers[layout.PARTS], numbers[layout.STEP]
    luma_blocks = numbers[layout.ACROSS] * numbers[layout.DOWN]
    tables = numbers[layout.TABLES :]
    quantisers = np.empty(64 * parts, np.int16)
    for number in range(64 * parts):
        quantisers[number] = data[tables[3 * (number >> 6)] + (number & 63)]

    first_span, skipped = divmod(window[_FIRST_COLUMN], step)
    last_span = -(-(window[_FIRST_COLUMN] + window[_COLUMNS]) // step)
    all_columns = -(-numbers[layout.WIDTH] // (8 * numbers[layout.ACROSS]))
    blocks = (min(last_span * step, all_columns) - first_span * step) * (luma_blocks + parts - 1)
    # Stuffing can double a row's bytes.
    lane_bytes = 2 * blocks * LONGEST_BLOCK + SLACK
    row_places, mcu_places, pitch = 64 * blocks, 64 * (luma_blocks + parts - 1), 64
    while pitch < row_places + entropy.SPARE_PLACES:
        pitch *= 2
    codes_start = LOOKUP_BYTES + 2 * LANES * pitch
    memory = np.empty(codes_start + LANES * lane_bytes, np.uint8)
    # `view` takes far longer to compile. These do not keep `memory` alive, but the loop does.
    address, schedule = np.int64(memory.ctypes.data), np.empty(row_places, np.uint16)
    entries = carray(pointer(address), (LOOKUP_BYTES // 8,), np.int64)
    coefficients = carray(
        pointer(address + LOOKUP_BYTES), ((len(memory) - LOOKUP_BYTES) // 2,), np.int16
    )
    entropy.prepare(data, tables, parts, luma_blocks, entries, schedule)
    lanes = np.empty((LANES, _CHECKPOINT + FIELDS), np.int64)
    stop = np.empty(FIELDS, np.int64)
    for lane in range(LANES):
        lanes[lane, _ROW] = _IDLE
    interval = _interval(numbers)
    all_mcus = all_columns * -(-numbers[layout.HEIGHT] // (8 * numbers[layout.DOWN]))

    next_row = 0
    while True:
        busy = _IDLE
        for lane in range(LANES):
            state, base = lanes[lane], lane * pitch
            start, row_end = state[_CHECKPOINT:], base + row_places
            if state[_ROW] != _IDLE and state[PLACE] == state[END]:
                reached = state[_FIRST_MCU] + (state[PLACE] - base) // mcu_places
                if interval and reached % interval == 0 and reached < all_mcus:
                    state[entropy.POSITION] = past_marker(state[entropy.POSITION])
                state[END] = min(state[END] + interval * mcu_places, row_end)
            if state[_ROW] != _IDLE and state[PLACE] == row_end:
                if state[entropy.POSITION] != state[_LAST_BIT]:
                    return False
                mcus = skipped + window[_COLUMNS]
                _accumulate_dc(coefficients, base, start, state[_FIRST_MCU], mcus, numbers)
                inside = base + skipped * mcu_places
                transform_row(coefficients, inside, quantisers, shape, state[_ROW], planes)
                state[_ROW] = _IDLE
            if state[_ROW] == _IDLE and next_row < window[_ROWS]:
                row = window[_FIRST_ROW] + next_row
                _read_checkpoint(index, numbers, row, first_span, start)
                _read_checkpoint(index, numbers, row, last_span, stop)
                first, last = start[POSITION] >> 3, stop[POSITION] >> 3
                if not first <= last < min(len(data), first + lane_bytes - SLACK):
                    return False
                for at in range(row_places):
                    coefficients[np.uintp(base + at)] = 0
                codes = codes_start + lane * lane_bytes
                size = unstuff(data, first, last + 1, memory, codes)
                state[_LAST_BIT] = 8 * (size - 1) + (stop[POSITION] & 7)
                state[_FIRST_MCU] = row * all_columns + first_span * step
                state[entropy.POSITION] = 8 * codes + (start[POSITION] & 7)
                state[PLACE], state[END] = base, row_end
                if interval:
                    to_marker = interval - state[_FIRST_MCU] % interval
                    state[END] = min(base + to_marker * mcu_places, row_end)
                state[_ROW], next_row = next_row, next_row + 1
            if state[_ROW] != _IDLE:
                busy = lane
        if busy == _IDLE:
            return True
        # Near the end, a lane with no row shadows one that has, and writes the same values again.
        for lane in range(LANES):
            for column in range(_ROW * (lanes[lane, _ROW] == _IDLE)):
                lanes[lane, column] = lanes[busy, column]
        entropy.run_lanes(lanes, memory, schedule, pitch)


@leaf
def _accumulate_dc(
    coefficients: Array, start: int, checkpoint: Array, first: int, mcus: int, numbers: Array
) -> None:
    """Sum the DC values, which the file holds as differences from the component's last, or 0."""
    luma_blocks, interval = numbers[layout.ACROSS] * numbers[layout.DOWN], _interval(numbers)
    luma, blue, red = checkpoint[PREDICTORS], checkpoint[PREDICTORS + 1], checkpoint[PREDICTORS + 2]
    has_chroma, at, block = numbers[layout.PARTS] == 3, np.uintp(start), np.uintp(64)
    for mcu in range(first, first + mcus):
        if interval and mcu % interval == 0:
            luma = blue = red = 0
        for _ in range(luma_blocks):
            luma = coefficients[at] = luma + coefficients[at]
            at += block
        if has_chroma:
            blue = coefficients[at] = blue + coefficients[at]
            red = coefficients[at + block] = red + coefficients[at + block]
            at += block + block
