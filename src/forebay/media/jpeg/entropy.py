"""Decode the Huffman codes of several MCU rows at once, into coefficients in the file's order.

One stream is slow to decode: each code's length decides where the next starts, and the end of a
block is a branch that no CPU can predict. Checkpoints make the rows independent, so `LANES` of them
advance in turn and fill each other's waits. Nor is there a branch on the data. A lane is only two
numbers, its bit of the codes and its *place* among the coefficients, and a *schedule* says which
lookup serves each place of a row. Most steps decode two coefficients. Near a block's end, where
the first might be its last, the schedule names a lookup that gives only one.

x86 has only 15 registers. So the lookups, the coefficients and the codes lie in one array, in that
order, and are read as little-endian. The lanes' rows are a power of two apart, so that the low bits
of a place index the schedule.

Whatever the bits are, each step moves a lane on, and no further than to the next block. So bounds
hold if each lane has room for its blocks and `SPARE_PLACES`, and `LONGEST_BLOCK` readable bytes
for each block.
"""

import numpy as np

from forebay._simd import load_as, store_number, unlikely
from forebay._simd16 import widen_bytes
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, leaf
from forebay.media.bits import peek
from forebay.media.jpeg.huffman import (
    EARLY_PLACES,
    LATER_BITS,
    MOST_ENTRIES,
    QUICK_BITS,
    add_lookup,
    add_pairs,
)

LANES = 4
SPARE_PLACES = EARLY_PLACES

# The columns of a lane.
POSITION, PLACE, END = range(3)
_DC, _AC = 1, 2
_UNIT = 4  # The schedule counts entries in fours, so that a lookup's start fits 16 bits.

LOOKUP_BYTES = 3 * 8 * (2 * MOST_ENTRIES + (1 << QUICK_BITS))
"""The room for the lookups. Place 0 comes next."""


@leaf
def prepare(
    data: Bytes, tables: Array, parts: int, luma_blocks: int, entries: Array, schedule: Array
) -> None:
    """Write the lookups to the int64 `entries`, and fill the schedule of a row of whole MCUs.

    `tables` has three offsets in `data` for each component, as in the index. `schedule` is uint16.
    """
    blocks = luma_blocks + parts - 1
    dc = ac = pairs = end = 0
    for block in range(blocks):
        part = max(block - luma_blocks + 1, 0)
        dc_table, ac_table = tables[3 * part + _DC], tables[3 * part + _AC]
        # The two chroma components nearly always share their tables, and the cache is small.
        shared = part == 2 and dc_table == tables[3 + _DC] and ac_table == tables[3 + _AC]
        if block == 0 or (part and not shared):
            # `np.bool_` keeps numba from compiling `add_lookup` once for each constant.
            dc, ac = end, add_lookup(data, dc_table, np.bool_(True), entries, end)
            pairs = add_lookup(data, ac_table, np.bool_(False), entries, ac)
            end = add_pairs(entries, ac, pairs)
        for place in range(64):
            lookup = pairs if place + EARLY_PLACES < 64 else ac
            schedule[np.uintp(64 * block + place)] = (lookup if place else dc) // _UNIT
    for start in range(64 * blocks, len(schedule), 64 * blocks):
        for place in range(64 * blocks):
            schedule[np.uintp(start + place)] = schedule[np.uintp(place)]


@inline
def _step(lane: tuple[int, int], memory: Bytes, schedule: Array, mask: int) -> tuple[int, int]:
    """Decode a lane's next entry."""
    position, place = lane
    word = peek(memory, position)
    lookup = _UNIT * np.int64(schedule[np.uintp(place & mask)])
    at = 8 * (lookup + np.int64(word >> np.uint64(64 - QUICK_BITS)))
    entry = load_as(memory, at, np.uint32)
    if unlikely(entry & 0xFF == 0):
        later = np.int64(word << np.uint64(QUICK_BITS) >> np.uint64(64 - LATER_BITS))
        entry = load_as(memory, 8 * ((entry >> 8) + later), np.uint32)
    else:
        widen_bytes(memory, at + 4, LOOKUP_BYTES + 2 * place)
    # The end of a block writes a zero to its last place, which it has not reached.
    place = min(place + (entry >> 8 & 0xFF), place | 63)
    value = np.int64(word >> np.uint64(-entry & 63)) - (entry >> 16)
    store_number(memory, LOOKUP_BYTES + 2 * place, np.int16(value))
    return position + (entry & 0xFF), place + 1


@leaf
def run_lanes(lanes: Array, memory: Bytes, schedule: Array, pitch: int) -> None:
    """Advance all lanes until one reaches its end. What they have yet to write must be zeros.

    The lanes' rows are `pitch` places apart.
    """
    a, b = (lanes[0, POSITION], lanes[0, PLACE]), (lanes[1, POSITION], lanes[1, PLACE])
    c, d = (lanes[2, POSITION], lanes[2, PLACE]), (lanes[3, POSITION], lanes[3, PLACE])
    ends, mask = (lanes[0, END], lanes[1, END], lanes[2, END], lanes[3, END]), pitch - 1
    while a[PLACE] < ends[0] and b[PLACE] < ends[1] and c[PLACE] < ends[2] and d[PLACE] < ends[3]:
        a = _step(a, memory, schedule, mask)
        b = _step(b, memory, schedule, mask)
        c = _step(c, memory, schedule, mask)
        d = _step(d, memory, schedule, mask)
    lanes[0, POSITION], lanes[0, PLACE] = a
    lanes[1, POSITION], lanes[1, PLACE] = b
    lanes[2, POSITION], lanes[2, PLACE] = c
    lanes[3, POSITION], lanes[3, PLACE] = d
