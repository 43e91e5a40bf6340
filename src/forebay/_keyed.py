"""Counter-based randomness: every draw is a pure function of a key and a number.

Orders and augmentations are made from these three functions alone, so they do not depend on
threads, on what was drawn before, or on numpy's generators. docs/formats.md specifies them, and a
change to any of them needs a new `VERSION`.
"""

import numpy as np
from numpy.typing import ArrayLike

from forebay._system.addresses import expect
from forebay._system.arrays import Array
from forebay._system.jit import inline, kernel

VERSION = 1

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ONE = np.uint64(1)
_ROUNDS = 8
# A Feistel network over fewer bits reaches some orders of a tiny set more often than others.
_FEWEST_HALF_BITS = 4


@inline
def step(key: np.uint64, number: np.uint64) -> np.uint64:
    """Output `number` of the SplitMix64 generator whose state is `key`."""
    bits = key + _GOLDEN * (number + _ONE)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def derive(key: ArrayLike, *numbers: ArrayLike) -> Array:
    """Derive uint64 keys from `key` and each number in turn. Each has 1 or N elements."""
    derived = np.atleast_1d(np.asarray(key, np.uint64))
    for number in numbers:
        derived = _derive(derived, np.atleast_1d(np.asarray(number, np.uint64)))
    return derived


@kernel
def _derive(keys: Array, numbers: Array) -> Array:
    derived = np.empty(len(numbers) if len(keys) == 1 else len(keys), np.uint64)
    for at in range(len(derived)):
        derived[at] = step(keys[min(at, len(keys) - 1)], numbers[min(at, len(numbers) - 1)])
    return derived


@kernel
def uniform(keys: Array, count: int) -> Array:
    """`count` float64 numbers in [0, 1) for each key, as len(keys)×count."""
    draws = np.empty((len(keys), count))
    for at in range(len(keys)):
        for number in range(count):
            draws[at, number] = (step(keys[at], np.uint64(number)) >> np.uint64(11)) * 2.0**-53
    return draws


def permute(keys: ArrayLike, positions: Array, size: ArrayLike) -> Array:
    """Map positions through each key's permutation of `range(size)`, for 1 or N keys and sizes."""
    return _permuted(keys, positions, size, backwards=False)


def unpermute(keys: ArrayLike, images: Array, size: int) -> Array:
    """The inverse of `permute`."""
    return _permuted(keys, images, size, backwards=True)


def expect_permutations() -> None:
    """Say that `permute` will be needed, so that it can be compiled meanwhile."""
    expect(_permute, (np.uint64, 1), (np.uint64, 1), (np.int64, 1), (np.bool_, 0))


def _permuted(keys: ArrayLike, given: Array, size: ArrayLike, *, backwards: bool) -> Array:
    values = given.astype(np.uint64)
    _permute(derive(keys), values, np.array(size, np.int64, ndmin=1), backwards)
    return values.view(np.int64)


@kernel
def _permute(keys: Array, values: Array, sizes: Array, backwards: bool) -> None:
    shifts = np.empty(len(sizes), np.uint64)
    for at, size in enumerate(sizes):
        half_bits = _FEWEST_HALF_BITS
        while size - 1 >> 2 * half_bits > 0:
            half_bits += 1
        shifts[at] = half_bits
    # The network permutes a range of 4**half_bits. Going on until a value is back inside
    # `range(size)` leaves a permutation of that. Values advance together, a round at a time,
    # because each one's rounds wait on each other.
    count = len(values)
    pending, live_keys = np.empty(count, np.int64), np.empty(count, np.uint64)
    highs, lows = np.empty(count, np.uint64), np.empty(count, np.uint64)
    masks = np.empty(count, np.uint64)
    for at in range(count):
        pending[at] = at
    while count:
        for at in range(count):
            live_keys[at] = keys[min(pending[at], len(keys) - 1)]
            shift = shifts[min(pending[at], len(sizes) - 1)]
            masks[at] = (_ONE << shift) - _ONE
            highs[at], lows[at] = values[pending[at]] >> shift, values[pending[at]] & masks[at]
        source, target = (highs, lows) if backwards else (lows, highs)
        for turn in range(_ROUNDS):
            number = np.uint64(_ROUNDS - 1 - turn if backwards else turn)
            for at in range(count):
                bits = step(live_keys[at], source[at] * np.uint64(_ROUNDS) + number)
                target[at] ^= bits & masks[at]
            source, target = target, source
        left = 0
        for at in range(count):
            which = min(pending[at], len(sizes) - 1)
            values[pending[at]] = value = highs[at] << shifts[which] | lows[at]
            pending[left] = pending[at]
            left += value >= np.uint64(sizes[which])
        count = left
