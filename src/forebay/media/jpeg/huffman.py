"""Huffman tables as lookups that give one or two whole coefficients in one step.

JPEG writes a coefficient as a code for (zeros before it, bits in its value) and then those bits. An
*entry* is found by the next `QUICK_BITS` bits, and has these fields:

    bits 0 to 7     how many bits the code and the value take together
    bits 8 to 15    how many zeros to pass over; `END_OF_BLOCK` for all that remain
    bits 16 to 31   what to subtract from those bits, modulo 2**16, to get the coefficient
    bits 32 to 63   the next four places, as int8, if an earlier coefficient lies among them

The third depends on the code and on the value's first bit, which is its sign, so it takes one bit
more than the code to find an entry. Where the quick bits are too few, the first field is 0 and the
rest is the offset of a small second table, for the bits that follow. In an entry for two
coefficients, the earlier one counts as part of the later one's code, and as one of its zeros.
"""

import numpy as np

from forebay._simd import unlikely
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, leaf
from forebay.media.jpeg.header import LONGEST_CODE

QUICK_BITS = 10
LATER_BITS = LONGEST_CODE + 1 - QUICK_BITS

END_OF_BLOCK = 64
EARLY_PLACES = 4
TABLE_BYTES = LONGEST_CODE + 256
"""The most that a table takes in a file: how many codes have each length, then their symbols."""
MOST_ENTRIES = (1 << QUICK_BITS) + (256 << LATER_BITS)
LONGEST_BLOCK = 64 * 31 // 8
"""In bytes: 64 codes of 16 bits, each with 15 bits of value."""
NO_CODE = 1 | END_OF_BLOCK << 8 | 0x8001 << 16
"""For bits that start no code. It ends the block, so that decoding still comes to an end."""


@inline
def _entry(code: int, length: int, symbol: int, positive: int, is_dc: bool | np.bool_) -> int:
    zeros, size = divmod(symbol, 16)
    if is_dc:
        zeros = 0
    elif size == 0 and zeros != 15:
        zeros = END_OF_BLOCK
    subtrahend = (code << size) + (0 if positive else (1 << size) - 1)
    return length + size | zeros << 8 | (subtrahend & 0xFFFF) << 16


@inline
def _fill(entries: Array, start: int, count: int, entry: int) -> None:
    for at in range(count):
        entries[np.uintp(start + at)] = entry


@leaf
def add_lookup(data: Bytes, table: int, is_dc: bool | np.bool_, entries: Array, lookup: int) -> int:
    """Write the lookup of the table at `data[table:]` from `entries[lookup]` on; return its end.

    It takes at most `MOST_ENTRIES`, and any bytes give entries that are safe to follow.
    """
    _fill(entries, lookup, 1 << QUICK_BITS, NO_CODE)
    end = lookup + (1 << QUICK_BITS)
    code = seen = 0
    for length in range(1, LONGEST_CODE + 1):
        for _ in range(min(data[table + length - 1], (1 << length) - code, 256 - seen)):
            spare = QUICK_BITS - length - 1
            if spare >= 0:
                start = lookup + (2 * code << spare)
            else:
                prefix = lookup + (2 * code >> -spare)
                if entries[prefix] & 0xFF:
                    entries[prefix] = end << 8
                    _fill(entries, end, 1 << LATER_BITS, NO_CODE)
                    end += 1 << LATER_BITS
                spare += LATER_BITS
                start = end - (1 << LATER_BITS) + (2 * code << spare) % (1 << LATER_BITS)
            for positive in range(2):
                entry = _entry(code, length, data[table + LONGEST_CODE + seen], positive, is_dc)
                _fill(entries, start + (positive << spare), 1 << spare, entry)
            code += 1
            seen += 1
        code <<= 1
    return end


@leaf
def add_pairs(entries: Array, lookup: int, paired: int) -> int:
    """Copy the quick entries of an AC lookup to `paired`, with two coefficients where two fit.

    Returns the end of the copy, which shares the lookup's second tables.
    """
    bits = 0
    while bits < 1 << QUICK_BITS:
        first = entries[np.uintp(lookup + bits)]
        length, zeros = first & 0xFF, first >> 8 & 0xFF
        spare = max(QUICK_BITS - length, 0)
        known = bits >> spare
        if not (length and spare and zeros < EARLY_PLACES):
            entries[np.uintp(paired + bits)] = first
            bits += 1
            continue
        # Two codes take at least three bits, so the value of one that is paired has at most seven.
        early = (known - (first >> 16) & 0xFF) << 32 + 8 * zeros
        for rest in range(1 << spare):
            start = lookup + (rest << length)
            last = entries[np.uintp(start)]
            both = last + length + (zeros + 1 << 8) + (known << 16 << (last & 63))
            # The spare bits settle an entry if it is the same whatever bits follow them.
            fits = last == entries[np.uintp(start + (1 << length) - 1)]
            entries[np.uintp(paired + bits + rest)] = both & 0xFFFFFFFF | early if fits else first
        bits += 1 << spare
    return paired + (1 << QUICK_BITS)


@inline
def find(entries: Array, lookup: int, word: np.uint64) -> int:
    """The entry for the code that `word` starts with."""
    entry = np.int64(entries[np.uintp(lookup) + (word >> np.uint64(64 - QUICK_BITS))])
    if unlikely(entry & 0xFF == 0):
        later = word << np.uint64(QUICK_BITS) >> np.uint64(64 - LATER_BITS)
        entry = np.int64(entries[np.uintp(entry >> 8) + later])
    return entry  # type: ignore[return-value]


@inline
def coefficient(word: np.uint64, entry: int) -> np.int16:
    return np.int16((word >> np.uint64(-entry & 63)) - np.uint64(entry >> 16))
