"""Inflate a DEFLATE stream (RFC 1951) inside a kernel, where zlib cannot be called.

It is made for masks, which are mostly long runs. Any bytes are safe: every code, distance and
length is checked before it is used.
"""

import numpy as np

from forebay import _simd as simd
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel, leaf

SLACK = 32
"""Readable bytes that must follow a stream."""

_STORED, _FIXED, _DYNAMIC = range(3)
_LONGEST_CODE, _END_OF_BLOCK, _LETTERS, _DISTANCES = 15, 256, 288, 32
_LENGTH_ORDER = np.array([16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15])


@inline
def _peek(stream: Bytes, position: int) -> int:
    """Return at least 48 bits from `position` on, with the first one lowest."""
    word = simd.load_little(stream, position >> 3) >> np.uint64(position & 7)
    return int(np.int64(word & np.uint64((1 << 56) - 1)))


@inline
def _find(lookup: Array, bits: int) -> int:
    return int(np.int64(lookup[bits]))


@leaf
def _make_lookup(lengths: Bytes, lookup: Array) -> int:
    """Fill `lookup` with 16 × symbol + length, or 0 for no code. Returns its index mask."""
    size, code = 1, 0
    for length in lengths:
        size = max(size, 1 << length)
    lookup[:size] = 0
    for length in range(1, _LONGEST_CODE + 1):
        for symbol in range(len(lengths) if 1 << length <= size else 0):
            if lengths[symbol] == length:
                reverse = 0
                for bit in range(length):
                    reverse |= (code >> bit & 1) << (length - 1 - bit)
                for at in range(reverse, size, 1 << length):
                    lookup[at] = 16 * symbol + length
                code += 1
        code <<= 1
    return size - 1


@leaf
def _read_lengths(stream: Bytes, position: int, end: int, lengths: Bytes, lookup: Array) -> int:
    """The code lengths of a dynamic block. Returns the position after them, or -1."""
    word = _peek(stream, position)
    letters, distances, count = (word & 31) + 257, (word >> 5 & 31) + 1, (word >> 10 & 15) + 4
    position += 14
    lengths[:] = 0
    for at in range(count):
        lengths[_LENGTH_ORDER[at]] = _peek(stream, position) & 7
        position += 3
    mask = _make_lookup(lengths[: len(_LENGTH_ORDER)], lookup)
    lengths[:] = 0
    at = last = 0
    while at < letters + distances:
        if position > end:
            return -1
        word = _peek(stream, position)
        entry = _find(lookup, word & mask)
        if not entry:
            return -1
        symbol, word = entry >> 4, word >> (entry & 15)
        times, bits = 1, 0
        if symbol >= 16:
            bits = 7 if symbol == 18 else symbol - 14
            times = (11 if symbol == 18 else 3) + (word & (1 << bits) - 1)
        last = symbol if symbol < 16 else last if symbol == 16 else 0
        position += (entry & 15) + bits
        for _ in range(min(times, letters + distances - at)):
            lengths[at if at < letters else _LETTERS + at - letters] = last
            at += 1
    return position


@inline
def _extended(symbol: int, group_bits: int, word: int) -> tuple[int, int]:
    """Decode a length or distance above its minimum. Also returns the extra bits it took."""
    bits = max((symbol >> group_bits) - 1, 0)
    first = symbol if not bits else ((1 << group_bits) + (symbol & (1 << group_bits) - 1)) << bits
    return first + (word & (1 << bits) - 1), bits


@leaf
def _read_block(
    stream: Bytes, position: int, end: int, lengths: Bytes, lookups: Array, out: Bytes, size: int
) -> tuple[int, int]:
    """Decode one block. Returns the position after it, or -1, and the size of the output."""
    letters, distances = lookups[0], lookups[1]
    letter_mask = _make_lookup(lengths[:_LETTERS], letters)
    distance_mask = _make_lookup(lengths[_LETTERS:], distances)
    while size < len(out):
        if position > end:
            return -1, size
        word = _peek(stream, position)
        entry = _find(letters, word & letter_mask)
        if not entry:
            return -1, size
        symbol, word, position = entry >> 4, word >> (entry & 15), position + (entry & 15)
        if symbol == _END_OF_BLOCK:
            break
        if symbol < _END_OF_BLOCK:
            out[size] = symbol
            size += 1
            continue
        length, bits = (255, 0) if symbol == 285 else _extended(symbol - 257, 2, word)
        entry = _find(distances, word >> bits & distance_mask)
        distance, more = _extended(entry >> 4, 1, word >> (bits + (entry & 15)))
        if not entry or distance >= size:
            return -1, size
        position += bits + (entry & 15) + more
        source, stop = size - distance - 1, min(size + length + 3, len(out))
        if distance == 0:
            out[size:stop] = out[source]
        while distance and size < stop:  # A run that overlaps itself is copied in growing parts.
            part = min(size - source, stop - size)
            simd.copy(out, source, out, size, part)
            size += part
        size = stop
    return position, size


@kernel
def inflate(stream: Bytes, out: Bytes) -> bool:
    """Fill `out` with the first bytes of the stream. False if it is damaged or has fewer."""
    lengths = np.empty(_LETTERS + _DISTANCES, np.uint8)
    lookups = np.empty((2, 1 << _LONGEST_CODE), np.uint16)
    position, size, end, is_last = 0, 0, 8 * (len(stream) - SLACK), False
    while size < len(out) and 0 <= position <= end and not is_last:
        word = _peek(stream, position)
        is_last, kind, position = word & 1 == 1, word >> 1 & 3, position + 3
        if kind == _STORED:
            start = (position + 7) // 8 + 4
            count = _peek(stream, 8 * (start - 4)) & 0xFFFF
            position, count = 8 * (start + count), min(count, len(out) - size)
            if position > end:
                return False
            if count:
                simd.copy(stream, start, out, size, count)
            size += count
            continue
        if kind == _FIXED:
            lengths[:], lengths[144:256], lengths[256:280], lengths[_LETTERS:] = 8, 9, 7, 5
        elif kind == _DYNAMIC:
            position = _read_lengths(stream, position, end, lengths, lookups[0])
        if kind > _DYNAMIC or position < 0:
            return False
        position, size = _read_block(stream, position, end, lengths, lookups, out, size)
    return size == len(out) and position <= end
