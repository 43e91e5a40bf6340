"""Bit strings, most significant bit first, and JPEG's byte stuffing.

Inside a JPEG scan every 0xFF byte is followed by a 0x00 that is not data. All functions move eight
bytes at a time, so each array needs `SLACK` bytes after the last one that counts. The caller
checks that; nothing here does.
"""

import numpy as np

from forebay._simd import load_word, store_word
from forebay._system.arrays import Bytes
from forebay._system.jit import inline, kernel

SLACK = 16

_LOW_BITS = np.uint64(0x0101010101010101)
_HIGH_BITS = np.uint64(0x8080808080808080)


@inline
def read_bits(data: Bytes, position: int, count: int) -> int:
    """The `count` bits (0 to 56) from bit `position` on."""
    word = load_word(data, position >> 3) << np.uint64(position & 7)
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


@inline
def copy_bits(source: Bytes, start: int, stop: int, target: Bytes, position: int) -> int:
    """Append bits `start` to `stop` of `source`. Returns the position after them."""
    lead = min(-position & 7, stop - start)
    write_bits(target, position, read_bits(source, start, lead), lead)
    byte = (position + lead) >> 3
    shift = np.uint64((start + lead) & 7)
    at = (start + lead) >> 3
    for _ in range((stop - start - lead + 55) // 56):
        store_word(target, byte, load_word(source, at) << shift)
        byte += 7
        at += 7
    return position + stop - start


@inline
def _holds_ff(word: np.uint64) -> bool:
    return bool((~word - _LOW_BITS) & word & _HIGH_BITS)


@kernel
def unstuff(source: Bytes, start: int, stop: int, target: Bytes) -> int:
    """Copy bytes `start` to `stop` without the byte after each 0xFF. Returns how many remain."""
    size = 0
    while start < stop:
        if start + 8 <= stop:
            word = load_word(source, start)
            if not _holds_ff(word):
                store_word(target, size, word)
                start += 8
                size += 8
                continue
        while start < stop:
            byte = source[start]
            target[size] = byte
            size += 1
            start += 1
            if byte == 0xFF:
                start += 1
                break
    return size


@kernel
def stuff(source: Bytes, count: int, target: Bytes, size: int) -> int:
    """Append `count` bytes at `target[size:]`, with a 0x00 after each 0xFF. Returns the end."""
    at = 0
    while at < count:
        if at + 8 <= count:
            word = load_word(source, at)
            if not _holds_ff(word):
                store_word(target, size, word)
                at += 8
                size += 8
                continue
        while at < count:
            byte = source[at]
            target[size] = byte
            size += 1
            at += 1
            if byte == 0xFF:
                target[size] = 0
                size += 1
                break
    return size
