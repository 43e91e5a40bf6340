"""Bit strings, most significant bit first, and JPEG's byte stuffing.

Inside a JPEG scan every 0xFF byte is followed by a 0x00 that is not data. Bits are moved eight
bytes at a time, so each array needs `SLACK` bytes after the last one that counts. The caller
checks that; nothing here does.
"""

import numpy as np

from forebay._simd import copy, load_word, store_word
from forebay._simd16 import find_byte
from forebay._system.arrays import Bytes
from forebay._system.jit import inline, leaf

SLACK = 16
_SEARCHED = 32  # The bytes that `find_byte` looks at.


@inline
def peek(data: Bytes, position: int) -> np.uint64:
    """Return a word that starts with the 57 bits from bit `position` on."""
    return load_word(data, position >> 3) << np.uint64(position & 7)  # type: ignore[no-any-return]


@inline
def read_bits(data: Bytes, position: int, count: int) -> int:
    """The `count` bits (0 to 56) from bit `position` on."""
    word = peek(data, position)
    # Two shifts, because one shift by 64 is undefined.
    return np.int64((word >> np.uint64(1)) >> np.uint64(63 - count))  # type: ignore[return-value]


@inline
def write_bits(data: Bytes, position: int, value: int, count: int) -> int:
    """Append the low `count` bits (0 to 56) of `value`. Returns the position after them."""
    used = position & 7
    kept = np.uint64(data[position >> 3] >> (8 - used) << (8 - used)) << np.uint64(56)
    added = (np.uint64(value) << np.uint64(1)) << np.uint64(63 - count) >> np.uint64(used)
    store_word(data, position >> 3, kept | added)
    return position + count


@leaf
def unstuff(source: Bytes, start: int, stop: int, target: Bytes, size: int) -> int:
    """Append bytes at `target[size:]`, without the one after each 0xFF. Returns their end."""
    while start + _SEARCHED <= stop:
        copy(source, start, target, size, _SEARCHED)
        found = find_byte(source, start, 0xFF)
        if found == _SEARCHED:
            start, size = start + _SEARCHED, size + _SEARCHED
        else:
            start, size = start + found + 2, size + found + 1
    while start < stop:
        byte = target[np.uintp(size)] = source[np.uintp(start)]
        start, size = start + 1 + (byte == 0xFF), size + 1
    return size
