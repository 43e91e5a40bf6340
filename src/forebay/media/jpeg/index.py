"""Build the crop index of a JPEG: enough checkpoints to start decoding near any pixel.

docs/formats.md gives the layout. Closer checkpoints waste less decoding beside a crop and cost
more bytes, so each image gets the closest spacing that keeps its index within `_SHARE` of the file.
"""

import struct

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import kernel
from forebay.media.bits import SLACK, write_bits
from forebay.media.jpeg.header import Baseline
from forebay.media.jpeg.walk import FIELDS, PREDICTORS, walk

VERSION, VERSION_WITH_RESTARTS = 1, 2
INTERVAL_SHIFT = 16
"""The first number holds the version, and above it the MCUs between two restart markers."""

# An index starts with these big-endian 32-bit numbers. The checkpoints follow, packed as bits.
VERSION_AT, HEIGHT, WIDTH, PARTS, ACROSS, DOWN, STEP, WIDTHS = range(8)
TABLES = WIDTHS + FIELDS
NUMBERS = TABLES + 3 * 3

_SMALLEST_FILE = 4096
_SHARE = 0.05
_CLOSEST_PIXELS = 24


def build_index(data: bytes, jpeg: Baseline) -> bytes | None:
    """Build the crop index, or return `None` if the image is too small or its scan is invalid."""
    if len(data) < _SMALLEST_FILE or (checkpoints := walk(data, jpeg)) is None:
        return None
    widths = _field_widths(checkpoints)
    room = int(_SHARE * len(data)) - 4 * NUMBERS - SLACK
    per_row = (8 * room // int(widths.sum()) - 1) // jpeg.mcu_rows
    if per_row < 1:
        return None
    step = max(-(-jpeg.mcu_columns // per_row), -(-_CLOSEST_PIXELS // (8 * jpeg.across)))
    version = (
        VERSION_WITH_RESTARTS + (jpeg.interval << INTERVAL_SHIFT) if jpeg.interval else VERSION
    )
    numbers = [version, jpeg.height, jpeg.width, len(jpeg.tables), jpeg.across, jpeg.down, step]
    numbers += [*widths.tolist(), *(offset for offsets in jpeg.tables for offset in offsets)]
    front = struct.pack(f">{len(numbers)}I", *numbers).ljust(4 * NUMBERS, b"\0")
    return front + _pack(checkpoints, jpeg.mcu_columns, step, widths).tobytes()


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
