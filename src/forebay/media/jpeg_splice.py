"""Cut a small JPEG that covers a box out of a large one, without decoding either.

For each MCU row that the box touches, the bits between two checkpoints are copied as they are. A
block's DC value is coded as the difference from the block before it, so in each row the first DC
value of each component is coded again, against the end of the row above. Every coefficient stays
what it was, and so the decoded pixels are those of the whole image, bit for bit.

Neither the file nor its index is trusted: every offset is bounded before it is used, and an index
that does not fit its file gives a size of 0.
"""

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel
from forebay.media import jpeg_header as header
from forebay.media import jpeg_index as layout
from forebay.media.bits import SLACK, copy_bits, read_bits, stuff, unstuff, write_bits
from forebay.media.jpeg_walk import FIELDS, POSITION, PREDICTORS, SECOND_START, signed_value

# Upsampled chroma blends with its neighbours, so the box needs true pixels around it.
_CHROMA_MARGIN = 2
# libjpeg upsamples another way when a chroma plane is two samples wide or less.
_NARROWEST = 5
# libjpeg-turbo leaves its fast Huffman decoder when less than this much input remains.
_DECODER_SLACK = 4096
_LONGEST_HEADER = 2048
_ROW_GROWTH = 12  # Bytes that three newly coded DC values can add to a row.
_FAILED = (0, 0, 0)


def workspace_bytes(file_bytes: int, height: int) -> int:
    """The scratch memory that `splice` needs. Stuffing can double the joined bits."""
    joined = file_bytes + _ROW_GROWTH * (height // 8 + 2) + SLACK
    return 3 * joined + _LONGEST_HEADER + _DECODER_SLACK + SLACK


@inline
def _short(index: Bytes, at: int) -> int:
    return read_bits(index, 8 * at, 16)


@inline
def _read_checkpoint(index: Bytes, position: int, checkpoint: Array) -> None:
    for field in range(FIELDS):
        width = index[layout.WIDTHS_AT + field]
        value = read_bits(index, position, width)
        if field >= PREDICTORS and 2 * value >= 1 << width:
            value -= 1 << width
        checkpoint[field] = value
        position += width


@inline
def _dc_code(index: Bytes, part: int, category: int) -> tuple[int, int]:
    at = layout.DC_CODES_AT + layout.DC_CODE_SIZE * (part * header.DC_CATEGORIES + category)
    return _short(index, at), min(index[at + 2], header.LONGEST_CODE)


@inline
def _read_dc(index: Bytes, part: int, row: Bytes, position: int) -> tuple[int, int]:
    """The DC difference at `position` and the position after it, which is -1 for a bad code."""
    for category in range(header.DC_CATEGORIES):
        code, length = _dc_code(index, part, category)
        if read_bits(row, position, length) == code:
            bits = read_bits(row, position + length, category)
            return signed_value(bits, category), position + length + category
    return 0, -1


@inline
def _write_dc(index: Bytes, part: int, difference: int, joined: Bytes, position: int) -> int:
    category = 0
    while abs(difference) >> category and category < header.DC_CATEGORIES - 1:
        category += 1
    code, length = _dc_code(index, part, category)
    bits = (difference - (difference < 0)) & ((1 << category) - 1)
    return write_bits(joined, position, code << category | bits, length + category)


@kernel
def splice(
    data: Bytes, index: Bytes, top: int, left: int, bottom: int, right: int, workspace: Bytes
) -> tuple[int, int, int]:
    """Write a JPEG that covers the box at the start of `workspace`.

    Returns its size in bytes, and the row and column of its first pixel in the whole image.
    """
    if len(index) < layout.HEADER_AT + header.LUMA_SAMPLING_AT + SLACK:
        return _FAILED
    step = _short(index, layout.STEP_AT)
    header_size = _short(index, layout.HEADER_SIZE_AT)
    height = _short(index, layout.HEADER_AT + header.HEIGHT_AT)
    width = _short(index, layout.HEADER_AT + header.WIDTH_AT)
    parts = read_bits(index, 8 * (layout.HEADER_AT + header.COMPONENTS_AT), 8)
    sampling = read_bits(index, 8 * (layout.HEADER_AT + header.LUMA_SAMPLING_AT), 8)
    mcu_width, mcu_height = 8 * (sampling >> 4), 8 * (sampling & 15)
    stride = widest = 0
    for field in range(FIELDS):
        stride += index[layout.WIDTHS_AT + field]
        widest = max(widest, index[layout.WIDTHS_AT + field])
    if not (
        _short(index, layout.VERSION_AT) == layout.VERSION
        and min(step, mcu_width, mcu_height) > 0
        and header.LUMA_SAMPLING_AT < header_size <= _LONGEST_HEADER
        and parts <= 3
        and widest <= 40
        and 0 <= top < bottom <= height
        and 0 <= left < right <= width
    ):
        return _FAILED
    span = step * mcu_width
    per_row = (width + span - 1) // span
    table = 8 * (layout.HEADER_AT + header_size)
    table_end = table + stride * ((height + mcu_height - 1) // mcu_height * per_row + 1)
    capacity = (len(workspace) - _LONGEST_HEADER - _DECODER_SLACK - SLACK) // 3
    if table_end > 8 * (len(index) - SLACK) or capacity < len(data) + SLACK:
        return _FAILED

    if mcu_height > 8:
        top, bottom = max(top - _CHROMA_MARGIN, 0), min(bottom + _CHROMA_MARGIN, height)
    if mcu_width > 8:
        left = max(min(left - _CHROMA_MARGIN, width - _NARROWEST), 0)
        right = min(right + _CHROMA_MARGIN, width)
    first_row, first_span, last_span = top // mcu_height, left // span, (right + span - 1) // span

    # The front of the workspace holds one unstuffed row at a time, until the result is written.
    row = workspace
    joined = workspace[len(workspace) - capacity :]
    start, stop = np.zeros(FIELDS, np.int64), np.zeros(FIELDS, np.int64)
    previous = np.zeros(FIELDS, np.int64)
    position = 0
    for mcu_row in range(first_row, (bottom + mcu_height - 1) // mcu_height):
        _read_checkpoint(index, table + stride * (mcu_row * per_row + first_span), start)
        _read_checkpoint(index, table + stride * (mcu_row * per_row + last_span), stop)
        if not start[POSITION] < stop[POSITION] < 8 * len(data):
            return _FAILED
        size = unstuff(data, start[POSITION] >> 3, (stop[POSITION] >> 3) + 1, row)
        if (position >> 3) + size + _ROW_GROWTH + SLACK > capacity:
            return _FAILED
        lead = start[POSITION] & 7
        row_end = 8 * (size - 1) + (stop[POSITION] & 7)
        at = lead
        for part in range(parts):
            until = lead + start[SECOND_START + part] if part + 1 < parts else row_end
            difference, at = _read_dc(index, part, row, at)
            if not 0 <= at <= until <= row_end:
                return _FAILED
            difference += start[PREDICTORS + part] - previous[PREDICTORS + part]
            position = _write_dc(index, part, difference, joined, position)
            position = copy_bits(row, at, until, joined, position)
            at = until
        previous, stop = stop, previous
    position = write_bits(joined, position, 0xFF, -position & 7)

    top, left = first_row * mcu_height, first_span * span
    for at in range(header_size):
        workspace[at] = index[layout.HEADER_AT + at]
    right = min(last_span * span, width)
    for at, value in ((header.HEIGHT_AT, bottom - top), (header.WIDTH_AT, right - left)):
        workspace[at], workspace[at + 1] = value >> 8, value & 0xFF
    size = stuff(joined, position >> 3, workspace, header_size)
    workspace[size], workspace[size + 1] = 0xFF, 0xD9
    return size + _DECODER_SLACK, top, left
