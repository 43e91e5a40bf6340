"""Walk the Huffman codes of a JPEG scan, and note where each MCU starts. No pixel is computed.

A decoder can start at any MCU if it knows the bit position and the DC value that each component
had last. The walker finds both. As it reads every code, it also checks that the scan is complete,
and its coefficients small enough that every correct decoder gives the same pixels.

A restart marker follows a whole byte, and sets the DC values back to 0. Unstuffing leaves one byte
of it, which the walker and the decoder step over.
"""

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel
from forebay.media.bits import SLACK, peek, unstuff
from forebay.media.jpeg import huffman
from forebay.media.jpeg.header import Baseline

# A checkpoint is the MCU's first bit in the file, then each component's DC value before the MCU.
POSITION, PREDICTORS = 0, 1
FIELDS = 4

_FIRST_RESTART, _END_OF_IMAGE = 0xD0, 0xD9
# The DCT keeps lengths, so 64 samples of ±128 give coefficients of length 1024, and quantising can
# at most double that. Past it, libjpeg's 16-bit arithmetic overflows in ways of its own.
_MOST_ENERGY = 2048**2


def walk(data: bytes, jpeg: Baseline) -> Array | None:
    """Return a checkpoint for each MCU and one for the end, or `None` if the scan is invalid."""
    mcus = jpeg.mcu_rows * jpeg.mcu_columns
    # A block takes at least two bits, and any table can be read to its greatest length.
    if mcus > 4 * len(data) or jpeg.scan_start + huffman.TABLE_BYTES > len(data):
        return None
    checkpoints = np.zeros((mcus + 1, FIELDS), np.int64)
    content, tables = np.frombuffer(bytearray(data), np.uint8), np.array(jpeg.tables)
    valid = _walk(
        content, jpeg.scan_start, tables, jpeg.across * jpeg.down, jpeg.interval, checkpoints
    )
    return checkpoints if valid else None


@inline
def past_marker(position: int) -> int:
    """The first bit after the restart marker that follows an MCU which ends here."""
    return (position + 15) & ~7


@inline
def _scan_end(data: Bytes, at: int, restarts: int) -> int:
    """Find the end-of-image marker, or return -1 unless exactly `restarts` restarts precede it."""
    seen = 0
    while at + 1 < len(data):
        if data[at] == 0xFF and data[at + 1] != 0:
            if seen == restarts or data[at + 1] != _FIRST_RESTART + seen % 8:
                return at if seen == restarts and data[at + 1] == _END_OF_IMAGE else -1
            seen += 1
        at += 1
    return -1


@kernel
def _walk(
    data: Bytes, start: int, tables: Array, luma_blocks: int, interval: int, checkpoints: Array
) -> bool:
    mcus = len(checkpoints) - 1
    stop = _scan_end(data, start, (mcus - 1) // interval if interval else 0)
    if stop < 0:
        return False
    scan = np.zeros(stop - start + huffman.LONGEST_BLOCK + SLACK, np.uint8)
    end = 8 * unstuff(data, start, stop, scan, 0)
    entries = np.empty(2 * len(tables) * huffman.MOST_ENTRIES, np.int64)
    lookups = np.zeros(2 * len(tables) + 1, np.int64)
    for number in range(2 * len(tables)):
        table, is_dc = tables[number // 2, 1 + number % 2], number % 2 == 0
        lookups[number + 1] = huffman.add_lookup(data, table, is_dc, entries, lookups[number])

    position = 0
    for mcu in range(mcus):
        for part in range(len(tables)):
            dc, quantisers = checkpoints[mcu, PREDICTORS + part], tables[part, 0]
            for _ in range(1 if part else luma_blocks):
                number = energy = 0
                while number < 64:
                    word = peek(scan, position)
                    entry = huffman.find(entries, lookups[2 * part + (number > 0)], word)
                    if entry == huffman.NO_CODE:
                        return False
                    position += entry & 0xFF
                    zeros, value = entry >> 8 & 0xFF, np.int64(huffman.coefficient(word, entry))
                    if zeros == huffman.END_OF_BLOCK:
                        break
                    if number == 0:
                        value = dc = dc + value
                    number += zeros + 1
                    value *= data[np.uintp(quantisers + min(number, 64) - 1)]
                    energy += value * value
                if number > 64 or position > end or energy > _MOST_ENERGY or abs(dc) > 2048:
                    return False
            checkpoints[mcu + 1, PREDICTORS + part] = dc
        if interval and (mcu + 1) % interval == 0 and mcu + 1 < mcus:
            position = past_marker(position)
            checkpoints[mcu + 1] = 0
            if position > end:
                return False
        checkpoints[mcu + 1, POSITION] = position

    # Positions so far count unstuffed bits. The decoder reads the file as it is.
    byte, in_file = 0, start
    for mcu in range(len(checkpoints)):
        position = checkpoints[mcu, POSITION]
        while byte < position >> 3:
            in_file += 2 if scan[byte] == 0xFF else 1
            byte += 1
        checkpoints[mcu, POSITION] = 8 * in_file + (position & 7)
        # With as many markers as restarts, this also shows that none lies within an MCU.
        restarts = interval and mcu % interval == 0 and 0 < mcu < mcus
        if restarts and (data[in_file - 2] != 0xFF or data[in_file - 1] == 0):
            return False
    return True
