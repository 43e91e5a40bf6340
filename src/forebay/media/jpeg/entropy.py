"""Decode the Huffman codes of several MCU rows at once, into coefficients.

One stream is slow to decode: each code's length decides where the next starts, and the end of a
block is a branch that no CPU can predict. Checkpoints make the rows independent, so `LANES` of them
advance in turn and fill each other's waits. Nor is there a branch on the data. A lane's *state* is
its block within the MCU and its coefficient within that, and a table of transitions says where a
coefficient goes, which state follows, and which lookup that state uses.

Whatever the bits are, a lane writes only inside its current MCU, and each step moves it on. So
bounds hold if each lane has room for its MCUs, and `LONGEST_BLOCK` readable bytes for each block.
"""

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel, leaf
from forebay.media.bits import peek
from forebay.media.jpeg import dct
from forebay.media.jpeg.huffman import MOST_ENTRIES, add_lookup, coefficient, find

LANES = 3

# The columns of a lane.
POSITION, STATE, MCU, END = range(4)
# The columns of a transition. LOOKUP belongs to the state itself, the others to a write there.
_PLACE, _NEXT, _ADVANCE, _LOOKUP = range(4)
_COLUMNS = 4
_STATES = 128
_DC, _AC = 1, 2


def _zigzag() -> Array:
    """For each coefficient in the order of the file, its place among those of its block."""
    rows, columns = np.divmod(np.arange(64), 8)
    diagonals = rows + columns
    return dct.PLACES[np.lexsort((np.where(diagonals % 2, rows, columns), diagonals))]


PLACES = _zigzag()


@kernel
def prepare(data: Bytes, tables: Array, luma_blocks: int) -> Array:
    """The transitions of all states, followed by the lookups. One array spares a register."""
    parts = len(tables)
    blocks = luma_blocks + parts - 1
    end = _COLUMNS * _STATES * blocks
    machine = np.empty(end + 2 * parts * MOST_ENTRIES, np.uint32)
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
            machine[at + _PLACE] = 64 * block + PLACES[min(number, 63)]
            machine[at + _NEXT] = _COLUMNS * _STATES * following if ends else at + _COLUMNS
            machine[at + _ADVANCE] = 64 * blocks if ends and following == 0 else 0
            machine[at + _LOOKUP] = ac if number else dc
    return machine


@inline
def _step(
    lane: tuple[int, int, int], scan: Bytes, machine: Array, out: Array
) -> tuple[int, int, int]:
    position, state, mcu = lane
    word = peek(scan, position)
    entry = find(machine, machine[np.uintp(state + _LOOKUP)], word)
    state += _COLUMNS * (entry >> 8 & 0xFF)
    out[np.uintp(mcu + machine[np.uintp(state + _PLACE)])] = coefficient(word, entry)
    return (
        position + (entry & 0xFF),
        np.int64(machine[np.uintp(state + _NEXT)]),  # type: ignore[return-value]
        mcu + machine[np.uintp(state + _ADVANCE)],
    )


@leaf
def run_lanes(lanes: Array, scan: Bytes, machine: Array, out: Array) -> None:
    """Advance all lanes until one reaches its end. What they have yet to write must be zeros."""
    a = lanes[0, POSITION], lanes[0, STATE], lanes[0, MCU]
    b = lanes[1, POSITION], lanes[1, STATE], lanes[1, MCU]
    c = lanes[2, POSITION], lanes[2, STATE], lanes[2, MCU]
    ends = lanes[0, END], lanes[1, END], lanes[2, END]
    while a[MCU] < ends[0] and b[MCU] < ends[1] and c[MCU] < ends[2]:
        a = _step(a, scan, machine, out)
        b = _step(b, scan, machine, out)
        c = _step(c, scan, machine, out)
    lanes[0, POSITION], lanes[0, STATE], lanes[0, MCU] = a
    lanes[1, POSITION], lanes[1, STATE], lanes[1, MCU] = b
    lanes[2, POSITION], lanes[2, STATE], lanes[2, MCU] = c
