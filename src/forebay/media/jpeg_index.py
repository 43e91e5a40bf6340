"""Build the crop index of a JPEG: enough checkpoints to start decoding near any pixel.

docs/formats.md gives the layout. Closer checkpoints waste less decoding beside a crop and cost
more bytes, so each image gets the closest spacing that keeps its index within `_SHARE` of the file.
"""

import struct

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import kernel
from forebay.media.bits import SLACK, write_bits
from forebay.media.jpeg_header import DC_CATEGORIES, Baseline
from forebay.media.jpeg_walk import FIELDS, PREDICTORS, walk

VERSION = 1

# Byte offsets in an index. The JPEG header is followed by the checkpoints.
VERSION_AT = 0
STEP_AT = 2
HEADER_SIZE_AT = 4
WIDTHS_AT = 6
DC_CODES_AT = WIDTHS_AT + FIELDS
DC_CODE_SIZE = 3
HEADER_AT = DC_CODES_AT + 3 * DC_CATEGORIES * DC_CODE_SIZE

_SHARE = 0.07
_CLOSEST_PIXELS = 24


def build_index(data: bytes, jpeg: Baseline) -> bytes | None:
    """The crop index, or `None` if the image is too small to repay one or its scan is unsound."""
    header = jpeg.header()
    room = int(_SHARE * len(data)) - HEADER_AT - len(header) - SLACK
    if room <= 0 or (checkpoints := walk(data, jpeg)) is None:
        return None
    widths = _field_widths(checkpoints)
    rows, columns = jpeg.mcu_rows, jpeg.mcu_columns
    per_row = (8 * room // int(widths.sum()) - 1) // rows
    if per_row < 1:
        return None
    step = max(-(-columns // per_row), -(-_CLOSEST_PIXELS // jpeg.mcu_width))

    dc_codes = b"".join(
        struct.pack(">HB", *code)
        for part in jpeg.components
        for _, code in sorted(part.dc.codes().items())
    )
    front = struct.pack(">HHH", VERSION, step, len(header)) + bytes(widths.tolist()) + dc_codes
    packed = _pack(checkpoints, columns, step, widths)
    return front.ljust(HEADER_AT, b"\0") + header + packed.tobytes()


@kernel
def _field_widths(checkpoints: Array) -> Array:
    """The bits that each field needs. Predictors are stored in two's complement."""
    widths = np.zeros(FIELDS, np.int64)
    for field in range(FIELDS):
        used = 0
        for value in checkpoints[:, field]:
            used |= value if field < PREDICTORS else (value << 1) ^ (value >> 63)
        while used >> widths[field]:
            widths[field] += 1
    return widths


@kernel
def _pack(checkpoints: Array, columns: int, step: int, widths: Array) -> Bytes:
    rows = len(checkpoints) // columns + 1
    packed = np.zeros(rows * (columns // step + 1) * widths.sum() // 8 + 1 + SLACK, np.uint8)
    position = 0
    for mcu in range(len(checkpoints)):
        if mcu % columns % step == 0:
            for field in range(FIELDS):
                position = write_bits(packed, position, checkpoints[mcu, field], widths[field])
    return packed[: (position + 7) // 8 + SLACK]
