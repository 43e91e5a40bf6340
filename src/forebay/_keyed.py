"""Counter-based randomness: every draw is a pure function of a key and a number.

Orders and augmentations are made from these three functions alone, so they do not depend on
threads, on what was drawn before, or on numpy's generators. docs/formats.md specifies them, and a
change to any of them needs a new `VERSION`.
"""

import numpy as np
from numpy.typing import ArrayLike

from forebay._system.arrays import Array
from forebay._system.jit import inline, kernel

VERSION = 1

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ONE = np.uint64(1)
_ROUNDS = 8
# A Feistel network over fewer bits reaches some orders of a tiny set more often than others.
_FEWEST_HALF_BITS = 4


def _step(key: Array, number: Array) -> Array:
    """Output `number` of the SplitMix64 generator whose state is `key`."""
    bits: Array = key + _GOLDEN * (number + _ONE)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits  # type: ignore[no-any-return]


_compiled_step = inline(_step)


def derive(key: ArrayLike, *numbers: ArrayLike) -> Array:
    """The uint64 key that follows from `key` and each number in turn. Arrays broadcast."""
    derived = np.atleast_1d(np.asarray(key, np.uint64))
    for number in numbers:
        derived = _step(derived, np.atleast_1d(np.asarray(number, np.uint64)))
    return derived


def uniform(keys: Array, count: int) -> Array:
    """`count` float64 numbers in [0, 1) for each key, as len(keys)×count."""
    return (derive(keys[:, None], np.arange(count)) >> np.uint64(11)) * 2.0**-53


def permute(keys: ArrayLike, positions: Array, size: int) -> Array:
    """Where each position goes under its key's permutation of `range(size)`."""
    spread = np.broadcast_to(np.asarray(keys, np.uint64), positions.shape).copy()
    half_bits = max(((size - 1).bit_length() + 1) // 2, _FEWEST_HALF_BITS)
    return _permute(spread, positions.astype(np.uint64), size, half_bits)


@kernel
def _permute(keys: Array, positions: Array, size: int, half_bits: int) -> Array:
    shift = np.uint64(half_bits)
    mask = (_ONE << shift) - _ONE
    images = np.empty(len(positions), np.int64)
    for at in range(len(positions)):
        value = positions[at]
        # The network permutes a range of 4**half_bits. Going on until the value is back inside
        # `range(size)` leaves a permutation of that.
        while True:
            high, low = value >> shift, value & mask
            for turn in range(_ROUNDS):
                scramble = _compiled_step(keys[at], low * np.uint64(_ROUNDS) + np.uint64(turn))
                high, low = low, high ^ scramble & mask
            value = high << shift | low
            if value < np.uint64(size):
                break
        images[at] = value
    return images
