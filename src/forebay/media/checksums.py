"""XXH64 for kernels, so that they can check what they are about to decode without the GIL.

Python code uses the xxhash package, which gives the same numbers.
"""

import numpy as np

from forebay._simd import load_little
from forebay._system.arrays import Bytes
from forebay._system.jit import inline, leaf

_PRIME_1 = np.uint64(0x9E3779B185EBCA87)
_PRIME_2 = np.uint64(0xC2B2AE3D27D4EB4F)
_PRIME_3 = np.uint64(0x165667B19E3779F9)
_PRIME_4 = np.uint64(0x85EBCA77C2B2AE63)
_PRIME_5 = np.uint64(0x27D4EB2F165667C5)
_ZERO = np.uint64(0)
_STRIPE = 32


@inline
def _rotate(word: np.uint64, bits: int) -> np.uint64:
    return word << np.uint64(bits) | word >> np.uint64(64 - bits)


@inline
def _absorb(state: np.uint64, word: np.uint64) -> np.uint64:
    return _rotate(state + word * _PRIME_2, 31) * _PRIME_1


@leaf
def xxh64(data: Bytes) -> np.uint64:
    size, at, state = len(data), 0, _PRIME_5
    if size >= _STRIPE:
        a, b, c, d = _PRIME_1 + _PRIME_2, _PRIME_2, _ZERO, _ZERO - _PRIME_1
        while at + _STRIPE <= size:
            a, b = _absorb(a, load_little(data, at)), _absorb(b, load_little(data, at + 8))
            c, d = _absorb(c, load_little(data, at + 16)), _absorb(d, load_little(data, at + 24))
            at += _STRIPE
        state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _absorb(_ZERO, lane)) * _PRIME_1 + _PRIME_4
    state += np.uint64(size)
    while at + 8 <= size:
        state = _rotate(state ^ _absorb(_ZERO, load_little(data, at)), 27) * _PRIME_1 + _PRIME_4
        at += 8
    if at + 4 <= size:
        half = _ZERO
        for byte in range(4):
            half |= np.uint64(data[at + byte]) << np.uint64(8 * byte)
        state = _rotate(state ^ half * _PRIME_1, 23) * _PRIME_2 + _PRIME_3
        at += 4
    for rest in range(at, size):
        state = _rotate(state ^ np.uint64(data[rest]) * _PRIME_5, 11) * _PRIME_1
    state = (state ^ state >> np.uint64(33)) * _PRIME_2
    state = (state ^ state >> np.uint64(29)) * _PRIME_3
    return state ^ state >> np.uint64(32)
