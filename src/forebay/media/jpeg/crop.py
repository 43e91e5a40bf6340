"""Decode a box of a JPEG, starting from the checkpoints of its crop index.

For each MCU row that the box touches, the codes between the two checkpoints around it are decoded.
Only the blocks under the box are then transformed, and only its pixels converted to RGB.

Neither the file nor its index is trusted. Every number of the index is bounded before it is used,
and a row must end at just the bit that the next checkpoint names.
"""

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel, leaf
from forebay.media.bits import SLACK, read_bits, unstuff
from forebay.media.jpeg import entropy
from forebay.media.jpeg import index as layout
from forebay.media.jpeg.dct import inverse_dct
from forebay.media.jpeg.entropy import BLOCK_BYTES, LANES, MACHINE_BYTES
from forebay.media.jpeg.huffman import LONGEST_BLOCK, TABLE_BYTES
from forebay.media.jpeg.pixels import RUN, convert_row, upsample_across, upsample_down
from forebay.media.jpeg.walk import FIELDS, POSITION, PREDICTORS, past_marker

_WIDEST_FIELD = 40
_LONGEST_SIDE = 1 << 16
_IDLE = -1
# The columns of a window: the MCUs that are turned into samples.
_FIRST_ROW, _ROWS, _FIRST_COLUMN, _COLUMNS = range(4)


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
    image_bytes = 3 * ((bottom - top) * (right - left) + RUN)
    if image_bytes + 64 * rows * columns * (across * down + 2) + RUN > len(scratch):
        return False
    planes = scratch[image_bytes:]
    if not _decode_planes(data, index, numbers, window, planes):
        return False
    _convert(planes, numbers, window, (top, left, bottom, right), scratch)
    return True


@kernel
def _decode_planes(
    data: Bytes, index: Bytes, numbers: Array, window: tuple[int, int, int, int], planes: Bytes
) -> bool:
    parts, step = numbers[layout.PARTS], numbers[layout.STEP]
    luma_blocks = numbers[layout.ACROSS] * numbers[layout.DOWN]
    tables = numbers[layout.TABLES : layout.TABLES + 3 * parts].reshape(parts, 3)
    quantisers = np.empty(64 * parts, np.int16)
    for number in range(64 * parts):
        offset = (number & ~63) + entropy.PLACES[number & 63]
        quantisers[offset] = data[tables[number >> 6, 0] + (number & 63)]

    first_span, skipped = divmod(window[_FIRST_COLUMN], step)
    last_span = -(-(window[_FIRST_COLUMN] + window[_COLUMNS]) // step)
    all_columns = -(-numbers[layout.WIDTH] // (8 * numbers[layout.ACROSS]))
    blocks = (min(last_span * step, all_columns) - first_span * step) * (luma_blocks + parts - 1)
    # Stuffing can double a row's bytes.
    lane_bytes = 2 * blocks * LONGEST_BLOCK + SLACK
    row_bytes, mcu_bytes = BLOCK_BYTES * blocks, BLOCK_BYTES * (luma_blocks + parts - 1)
    codes_start = MACHINE_BYTES + LANES * row_bytes
    memory = np.empty(codes_start + LANES * lane_bytes, np.uint8)
    entropy.prepare(data, tables, luma_blocks, memory[:MACHINE_BYTES].view(np.uint32))
    coefficients = memory[MACHINE_BYTES:codes_start].view(np.int16)
    coefficients[:] = 0
    lanes, rows = np.zeros((LANES, 4), np.int64), np.full(LANES, _IDLE)
    starts, stop = np.zeros((LANES, FIELDS), np.int64), np.zeros(FIELDS, np.int64)
    # For each lane: the bit at which its row ends, and the file's number for its row's first MCU.
    ends, firsts = rows.copy(), rows.copy()
    interval = _interval(numbers)
    all_mcus = all_columns * -(-numbers[layout.HEIGHT] // (8 * numbers[layout.DOWN]))

    next_row = 0
    while True:
        busy = _IDLE
        for lane in range(LANES):
            state, base = lanes[lane], MACHINE_BYTES + lane * row_bytes
            row_end = base + row_bytes
            if rows[lane] != _IDLE and state[entropy.MCU] == state[entropy.END]:
                reached = firsts[lane] + (state[entropy.MCU] - base) // mcu_bytes
                if interval and reached % interval == 0 and reached < all_mcus:
                    state[entropy.POSITION] = past_marker(state[entropy.POSITION])
                state[entropy.END] = min(state[entropy.END] + interval * mcu_bytes, row_end)
            if rows[lane] != _IDLE and state[entropy.MCU] == row_end:
                if state[entropy.POSITION] != ends[lane]:
                    return False
                decoded = coefficients[lane * 64 * blocks : (lane + 1) * 64 * blocks]
                _accumulate_dc(
                    decoded, starts[lane], firsts[lane], skipped + window[_COLUMNS], numbers
                )
                _transform_row(
                    decoded[skipped * mcu_bytes // 2 :],
                    quantisers,
                    numbers,
                    window,
                    rows[lane],
                    planes,
                )
                decoded[:] = 0
                rows[lane] = _IDLE
            if rows[lane] == _IDLE and next_row < window[_ROWS]:
                row = window[_FIRST_ROW] + next_row
                _read_checkpoint(index, numbers, row, first_span, starts[lane])
                _read_checkpoint(index, numbers, row, last_span, stop)
                first, last = starts[lane, POSITION] >> 3, stop[POSITION] >> 3
                if not first <= last < min(len(data), first + lane_bytes - SLACK):
                    return False
                codes = codes_start + lane * lane_bytes
                size = unstuff(data, first, last + 1, memory, codes)
                ends[lane] = 8 * (size - 1) + (stop[POSITION] & 7)
                firsts[lane] = row * all_columns + first_span * step
                state[entropy.POSITION] = 8 * codes + (starts[lane, POSITION] & 7)
                state[entropy.STATE], state[entropy.MCU], state[entropy.END] = 0, base, row_end
                if interval:
                    to_marker = interval - firsts[lane] % interval
                    state[entropy.END] = min(base + to_marker * mcu_bytes, row_end)
                rows[lane], next_row = next_row, next_row + 1
            if rows[lane] != _IDLE:
                busy = lane
        if busy == _IDLE:
            return True
        # Near the end, a lane with no row shadows one that has, and writes the same values again.
        for lane in range(LANES):
            for column in range(4 * (rows[lane] == _IDLE)):
                lanes[lane, column] = lanes[busy, column]
        entropy.run_lanes(lanes, memory)


@leaf
def _accumulate_dc(
    coefficients: Array, checkpoint: Array, first: int, mcus: int, numbers: Array
) -> None:
    """Sum the DC values, which the file holds as differences from the component's last, or 0."""
    luma_blocks, interval = numbers[layout.ACROSS] * numbers[layout.DOWN], _interval(numbers)
    blocks = luma_blocks + numbers[layout.PARTS] - 1
    for mcu in range(mcus):
        if interval and (first + mcu) % interval == 0:
            checkpoint[PREDICTORS:] = 0
        for block in range(blocks):
            part = PREDICTORS + max(block - luma_blocks + 1, 0)
            checkpoint[part] += coefficients[64 * (mcu * blocks + block)]
            coefficients[64 * (mcu * blocks + block)] = checkpoint[part]


@leaf
def _transform_row(
    coefficients: Array,
    quantisers: Array,
    numbers: Array,
    window: tuple[int, int, int, int],
    row: int,
    planes: Bytes,
) -> None:
    """Turn the coefficients of the window's MCUs in one row into samples."""
    across, down = numbers[layout.ACROSS], numbers[layout.DOWN]
    luma_blocks, columns = across * down, window[_COLUMNS]
    blocks = luma_blocks + numbers[layout.PARTS] - 1
    for block in range(blocks):
        part = max(block - luma_blocks + 1, 0)
        pitch = 8 if part else 8 * across
        stride = pitch * columns
        if part:
            corner = 64 * block * window[_ROWS] * columns + 8 * row * stride
        else:
            corner = 8 * (row * down + block // across) * stride + 8 * (block % across)
        for mcu in range(columns):
            at = 64 * (mcu * blocks + block)
            inverse_dct(
                coefficients, at, quantisers, 64 * part, planes, corner + mcu * pitch, stride
            )


@kernel
def _convert(
    planes: Bytes,
    numbers: Array,
    window: tuple[int, int, int, int],
    box: tuple[int, int, int, int],
    image: Bytes,
) -> None:
    length = 8 * window[_COLUMNS] + RUN
    upsampled = np.full((2, 2 * length), 128, np.uint8)
    pairs, sums = upsampled.view(np.int16), np.zeros(length, np.int16)
    _convert_rows(planes, numbers, window, box, image, upsampled, pairs, sums)


@leaf
def _convert_rows(
    planes: Bytes,
    numbers: Array,
    window: tuple[int, int, int, int],
    box: tuple[int, int, int, int],
    image: Bytes,
    upsampled: Bytes,
    pairs: Array,
    sums: Array,
) -> None:
    """`upsampled` is a row of Cb and one of Cr, and `pairs` the same bytes, two at a time."""
    top, left, bottom, right = box
    across, down = numbers[layout.ACROSS], numbers[layout.DOWN]
    stride, plane_bytes = 8 * window[_COLUMNS], 64 * window[_ROWS] * window[_COLUMNS]
    origin_y, origin_x = 8 * down * window[_FIRST_ROW], 8 * across * window[_FIRST_COLUMN]
    # Past the image's edge, the blocks hold padding. There the last true sample is repeated.
    chroma_rows = min(-(-(numbers[layout.HEIGHT] - origin_y) // down), 8 * window[_ROWS])
    chroma_columns = min(-(-(numbers[layout.WIDTH] - origin_x) // across), stride)
    x, width = left - origin_x, right - left
    for y in range(top - origin_y, bottom - origin_y):
        blue, red = upsampled[0, x:], upsampled[1, x:]
        if across * down > 1:
            near, lower = divmod(y, down)
            far = min(max(near + (2 * lower - 1) * (down - 1), 0), chroma_rows - 1)
            for part in range(2):
                plane = planes[(across * down + part) * plane_bytes :]
                near_row, far_row = plane[near * stride :], plane[far * stride :]
                if across == 1:
                    upsample_down(near_row, far_row, chroma_columns, lower, upsampled[part])
                else:
                    upsample_across(near_row, far_row, chroma_columns, down, sums, pairs[part])
        elif numbers[layout.PARTS] == 3:
            blue, red = (
                planes[plane_bytes + y * stride + x :],
                planes[2 * plane_bytes + y * stride + x :],
            )
        luma = planes[y * across * stride + x :]
        convert_row(luma, blue, red, width, image, 3 * width * (y + origin_y - top))
