"""Decode the Huffman codes of several MCU rows at once, into coefficients.

One stream is slow to decode: each code's length decides where the next starts, and the end of a
block is a branch that no CPU can predict. Checkpoints make the rows independent, so `LANES` of them
advance in turn and fill each other's waits. Nor is there a branch on the data. A lane's *state* is
its block within the MCU and its coefficient within that, and a table of transitions says where a
coefficient goes, which state follows, and which lookup that state uses.

Nine numbers are live throughout, and x86 has 15 registers. So the table, the codes and the
coefficients lie in one array, a lane's numbers count its bytes, and each field of an entry is
loaded by itself, which takes them to be little-endian.

Whatever the bits are, a lane writes only inside its current MCU, and each step moves it on. So
bounds hold if each lane has room for its MCUs, and `LONGEST_BLOCK` readable bytes for each block.
"""

import numpy as np

from forebay._simd import load_as, store_number, unlikely
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, leaf
from forebay.media.bits import peek
from forebay.media.jpeg import dct
from forebay.media.jpeg.huffman import LATER_BITS, MOST_ENTRIES, QUICK_BITS, add_lookup

LANES = 3

# The columns of a lane.
POSITION, STATE, MCU, END = range(4)
# The columns of a transition. LOOKUP belongs to the state itself, the others to a write there.
_OFFSET, _NEXT, _ADVANCE, _LOOKUP = range(4)
_COLUMNS = 4
_STATES = 128
_DC, _AC = 1, 2
_STATE_BYTES = 4 * _COLUMNS

BLOCK_BYTES = 2 * 64
MACHINE_BYTES = 6 * (_STATE_BYTES * _STATES + 4 * MOST_ENTRIES)
"""The most that `prepare` writes."""


def _zigzag() -> Array:
    """Return each coefficient's position in its block, in the order of the file."""
    rows, columns = np.divmod(np.arange(64), 8)
    diagonals = rows + columns
    return dct.PLACES[np.lexsort((np.where(diagonals % 2, rows, columns), diagonals))]


PLACES = _zigzag()


@leaf
def prepare(data: Bytes, tables: Array, luma_blocks: int, machine: Array) -> None:
    """Write the transitions of all states to the uint32 `machine`, followed by the lookups."""
    parts = len(tables)
    blocks = luma_blocks + parts - 1
    end = _COLUMNS * _STATES * blocks
    dc = ac = 0
    for block in range(blocks):
        part = max(block - luma_blocks + 1, 0)
        # The two chroma components nearly always share their tables, and the cache is small.
        shared = part == 2 and tables[1, _DC] == tables[2, _DC] and tables[1, _AC] == tables[2, _AC]
        if block == 0 or (part and not shared):
            dc, ac = end, add_lookup(data, tables[part, _DC], True, machine, end)
            end = add_lookup(data, tables[part, _AC], False, machine, ac)
        following = (block + 1) % blocks
        for number in range(_STATES):
            at, ends = _COLUMNS * (_STATES * block + number), number >= 63
            # The end of a block writes a zero to its last coefficient, which it has not reached.
            machine[at + _OFFSET] = BLOCK_BYTES * block + 2 * PLACES[min(number, 63)]
            machine[at + _NEXT] = _STATE_BYTES * (
                _STATES * (following if ends else block) + (0 if ends else number + 1)
            )
            machine[at + _ADVANCE] = BLOCK_BYTES * blocks if ends and following == 0 else 0
            machine[at + _LOOKUP] = ac if number else dc


@inline
def _step(
    lane: tuple[int, int, int], word: np.uint64, memory: Bytes
) -> tuple[tuple[int, int, int], np.uint64]:
    """Decode the coefficient that `word` starts with. Returns the lane and the rest of the word."""
    position, state, mcu = lane
    lookup = load_as(memory, state + 4 * _LOOKUP, np.uint32)
    entry = 4 * (lookup + np.int64(word >> np.uint64(64 - QUICK_BITS)))
    length = load_as(memory, entry, np.uint8)
    if unlikely(length == 0):
        later = np.int64(word << np.uint64(QUICK_BITS) >> np.uint64(64 - LATER_BITS))
        entry = 4 * ((load_as(memory, entry, np.uint32) >> 8) + later)
        length = load_as(memory, entry, np.uint8)
    state += _STATE_BYTES * load_as(memory, entry + 1, np.uint8)
    value = np.int64(word >> np.uint64(-length & 63)) - load_as(memory, entry + 2, np.uint16)
    store_number(memory, mcu + load_as(memory, state + 4 * _OFFSET, np.uint32), np.int16(value))
    mcu += load_as(memory, state + 4 * _ADVANCE, np.uint32)
    state = load_as(memory, state + 4 * _NEXT, np.uint32)
    return (position + length, state, mcu), word << np.uint64(length & 63)


@inline
def _two_steps(lane: tuple[int, int, int], end: int, memory: Bytes) -> tuple[int, int, int]:
    """Decode two coefficients. One peek has enough bits for any two that `walk` accepts."""
    lane, word = _step(lane, peek(memory, lane[POSITION]), memory)
    return lane if unlikely(lane[MCU] >= end) else _step(lane, word, memory)[0]


@leaf
def run_lanes(lanes: Array, memory: Bytes) -> None:
    """Advance all lanes until one reaches its end. What they have yet to write must be zeros."""
    a = lanes[0, POSITION], lanes[0, STATE], lanes[0, MCU]
    b = lanes[1, POSITION], lanes[1, STATE], lanes[1, MCU]
    c = lanes[2, POSITION], lanes[2, STATE], lanes[2, MCU]
    ends = lanes[0, END], lanes[1, END], lanes[2, END]
    while a[MCU] < ends[0] and b[MCU] < ends[1] and c[MCU] < ends[2]:
        a = _two_steps(a, ends[0], memory)
        b = _two_steps(b, ends[1], memory)
        c = _two_steps(c, ends[2], memory)
    lanes[0, POSITION], lanes[0, STATE], lanes[0, MCU] = a
    lanes[1, POSITION], lanes[1, STATE], lanes[1, MCU] = b
    lanes[2, POSITION], lanes[2, STATE], lanes[2, MCU] = c
