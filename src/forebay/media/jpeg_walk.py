"""Walk the Huffman codes of a JPEG scan, and note where each MCU starts. No pixel is computed.

A decoder can start at any MCU if it knows the bit position and the DC value that each component
had last. The walker finds both, and as it reads every code it also proves the scan whole.
"""

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel
from forebay.media.bits import SLACK, read_bits, unstuff
from forebay.media.jpeg_header import LONGEST_CODE, Baseline

# The fields of a checkpoint.
POSITION = 0  # The MCU's first bit in the file.
SECOND_START, THIRD_START = 1, 2  # Bits from there to those components, without stuffing.
PREDICTORS = 3  # The DC value of each component before this MCU.
FIELDS = 6

_QUICK_BITS = 10
_LONGEST_BLOCK = 64 * 31 // 8  # In bytes: 64 codes of 16 bits, each with 15 bits of value.
_END_OF_IMAGE = 0xD9
# With DC values in this range, the difference of any two has a category.
_LOWEST_DC, _HIGHEST_DC = -1024, 1023


def walk(data: bytes, jpeg: Baseline) -> Array | None:
    """A checkpoint for each MCU and one for the end, or `None` if the scan is not sound."""
    mcus = jpeg.mcu_rows * jpeg.mcu_columns
    if mcus > 4 * len(data):  # A block takes at least two bits.
        return None
    tables = [table for part in jpeg.components for table in (part.dc, part.ac)]
    stored = b"".join(table.counts + table.symbols.ljust(256, b"\0") for table in tables)
    checkpoints = np.zeros((mcus + 1, FIELDS), np.int64)
    sound = _walk(
        np.frombuffer(data, np.uint8),
        jpeg.scan_start,
        np.frombuffer(stored, np.uint8).reshape(len(tables), -1),
        np.array([part.across * part.down for part in jpeg.components], np.int64),
        checkpoints,
    )
    return checkpoints if sound else None


@inline
def signed_value(bits: int, category: int) -> int:
    """The coefficient that JPEG writes as `category` bits."""
    return bits if 2 * bits >= 1 << category else bits - (1 << category) + 1


@inline
def _search(tables: Bytes, table: int, bits: int) -> int:
    """`length << 8 | symbol` for the code that starts these 16 bits, or 0 if none does."""
    first = seen = 0
    for length in range(1, LONGEST_CODE + 1):
        count = tables[table, length - 1]
        rank = (bits >> (LONGEST_CODE - length)) - first
        if rank < count:
            return length << 8 | tables[table, LONGEST_CODE + seen + rank]  # type: ignore[no-any-return]
        seen += count
        first = (first + count) << 1
    return 0


@inline
def _next_code(scan: Bytes, position: int, tables: Bytes, quick: Array, table: int) -> int:
    bits = read_bits(scan, position, LONGEST_CODE)
    found: int = quick[table, bits >> (LONGEST_CODE - _QUICK_BITS)]
    return found if found else _search(tables, table, bits)


@inline
def _scan_end(data: Bytes, at: int) -> int:
    """Where the first marker stands, or -1 if that is not the end of the image."""
    while at + 1 < len(data):
        if data[at] == 0xFF and data[at + 1] != 0:
            return at if data[at + 1] == _END_OF_IMAGE else -1
        at += 1
    return -1


@kernel
def _walk(data: Bytes, start: int, tables: Bytes, blocks: Array, checkpoints: Array) -> bool:
    stop = _scan_end(data, start)
    if stop < 0:
        return False
    scan = np.zeros(stop - start + _LONGEST_BLOCK + SLACK, np.uint8)
    end = 8 * unstuff(data, start, stop, scan)

    quick = np.zeros((len(tables), 1 << _QUICK_BITS), np.int32)
    for table in range(len(tables)):
        for bits in range(1 << _QUICK_BITS):
            found = _search(tables, table, bits << (LONGEST_CODE - _QUICK_BITS))
            if found >> 8 <= _QUICK_BITS:
                quick[table, bits] = found

    position = 0
    for mcu in range(len(checkpoints) - 1):
        for part in range(len(blocks)):
            if part:
                checkpoints[mcu, SECOND_START + part - 1] = position - checkpoints[mcu, POSITION]
            dc = checkpoints[mcu, PREDICTORS + part]
            for _ in range(blocks[part]):
                found = _next_code(scan, position, tables, quick, 2 * part)
                category = found & 15
                position += found >> 8
                dc += signed_value(read_bits(scan, position, category), category)
                position += category
                coefficient = 1
                while found and coefficient < 64:
                    found = _next_code(scan, position, tables, quick, 2 * part + 1)
                    position += (found >> 8) + (found & 15)
                    zeros = found >> 4 & 15
                    if found & 15 == 0 and zeros != 15:
                        break
                    coefficient += zeros + 1
                if not found or coefficient > 64 or position > end:
                    return False
                if not _LOWEST_DC <= dc <= _HIGHEST_DC:
                    return False
            checkpoints[mcu + 1, PREDICTORS + part] = dc
        checkpoints[mcu + 1, POSITION] = position

    # Positions so far count unstuffed bits. The splicer reads the file as it is.
    byte, in_file = 0, start
    for mcu in range(len(checkpoints)):
        position = checkpoints[mcu, POSITION]
        while byte < position >> 3:
            in_file += 2 if scan[byte] == 0xFF else 1
            byte += 1
        checkpoints[mcu, POSITION] = 8 * in_file + (position & 7)
    return True
