"""The inverse DCT of one block, with the arithmetic of libjpeg's accurate integer method.

It is the factorisation of Loeffler, Ligtenberg and Moschytz (1989) in fixed point: columns first,
keeping two extra bits, then rows. Equal pixels need just these constants and these two roundings.

The index proves that all values fit 16 bits. So the factorisation's products are multiplied out
here, and each instruction takes a pair of values times a pair of constants. The entropy decoder
writes coefficients straight into such pairs.
"""

import math
from typing import Any

import numpy as np

from forebay import _simd16 as simd
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline

_FRACTION_BITS = 13
_KEPT_BITS = 2
_FIRST_SHIFT = _FRACTION_BITS - _KEPT_BITS
_SECOND_SHIFT = _FRACTION_BITS + _KEPT_BITS + 3
_FIRST_BIAS = 1 << (_FIRST_SHIFT - 1)
_SECOND_BIAS = (1 << (_SECOND_SHIFT - 1)) + (128 << _SECOND_SHIFT)


def _fixed(*terms: int) -> int:
    """√2 times a sum of cos(kπ/16), where a negative k subtracts its term."""
    total = sum(math.copysign(math.cos(k * math.pi / 16), k) for k in terms)
    return round(math.sqrt(2) * total * (1 << _FRACTION_BITS))


_EVEN, _EVEN_2, _EVEN_6 = _fixed(6), _fixed(2, -6), _fixed(2, 6)
_ODD = _fixed(3)
_ODD_1, _ODD_3 = _fixed(1, 3, -5, -7), _fixed(1, 3, 5, -7)
_ODD_5, _ODD_7 = _fixed(1, 3, -5, 7), _fixed(-1, 3, 5, -7)
_ODD_17, _ODD_35 = _fixed(7, -3), _fixed(-1, -3)
_ODD_37, _ODD_15 = _fixed(-3, -5), _fixed(5, -3)


_ONE = 1 << _FRACTION_BITS
# For each of the first four results, the factors of the values 1, 3, 5 and 7.
_ODDS = (
    (_ODD + _ODD_1 + _ODD_17 + _ODD_15, _ODD, _ODD + _ODD_15, _ODD + _ODD_17),
    (_ODD, _ODD + _ODD_3 + _ODD_35 + _ODD_37, _ODD + _ODD_35, _ODD + _ODD_37),
    (_ODD + _ODD_15, _ODD + _ODD_35, _ODD + _ODD_5 + _ODD_35 + _ODD_15, _ODD),
    (_ODD + _ODD_17, _ODD + _ODD_37, _ODD, _ODD + _ODD_7 + _ODD_17 + _ODD_37),
)

# A transform takes its values in the pairs (0, 4), (2, 6), (1, 3) and (5, 7).
_RANKS = np.argsort([0, 4, 2, 6, 1, 3, 5, 7])
PLACES = (16 * (_RANKS[:, None] // 2) + 2 * _RANKS + _RANKS[:, None] % 2).ravel()
"""Where each coefficient of an 8×8 block belongs: by pair of rows, then column, then row."""

_interleave_pairs, _interleave_fours = simd.interleaver(2), simd.interleaver(4)


@inline
def _odd(x: Any, factors: tuple[int, int, int, int]) -> Any:
    return simd.dot_pairs(x[2], factors[0], factors[1]) + simd.dot_pairs(
        x[3], factors[2], factors[3]
    )


@inline
def _transform(x: Any, bias: int, shift: int) -> Any:
    """Four one-dimensional transforms, from a vector for each pair of their values."""
    outer = simd.dot_pairs(x[1], _EVEN + _EVEN_2, _EVEN)
    inner = simd.dot_pairs(x[1], _EVEN, _EVEN - _EVEN_6)
    total = simd.dot_pairs(x[0], _ONE, _ONE) + bias
    difference = simd.dot_pairs(x[0], _ONE, -_ONE) + bias
    even = total + outer, difference + inner, difference - inner, total - outer
    odd = _odd(x, _ODDS[0]), _odd(x, _ODDS[1]), _odd(x, _ODDS[2]), _odd(x, _ODDS[3])
    return (
        (even[0] + odd[0]) >> shift,
        (even[1] + odd[1]) >> shift,
        (even[2] + odd[2]) >> shift,
        (even[3] + odd[3]) >> shift,
        (even[3] - odd[3]) >> shift,
        (even[2] - odd[2]) >> shift,
        (even[1] - odd[1]) >> shift,
        (even[0] - odd[0]) >> shift,
    )


@inline
def _side_by_side(a: Any, b: Any) -> Any:
    return (
        simd.narrow(a[0], b[0]),
        simd.narrow(a[1], b[1]),
        simd.narrow(a[2], b[2]),
        simd.narrow(a[3], b[3]),
        simd.narrow(a[4], b[4]),
        simd.narrow(a[5], b[5]),
        simd.narrow(a[6], b[6]),
        simd.narrow(a[7], b[7]),
    )


@inline
def _columns(coefficients: Array, at: int, quantisers: Array, table: int) -> Any:
    """The transforms of four columns."""
    x = (
        simd.load(coefficients, at, 8) * simd.load(quantisers, table, 8),
        simd.load(coefficients, at + 16, 8) * simd.load(quantisers, table + 16, 8),
        simd.load(coefficients, at + 32, 8) * simd.load(quantisers, table + 32, 8),
        simd.load(coefficients, at + 48, 8) * simd.load(quantisers, table + 48, 8),
    )
    return _transform(x, _FIRST_BIAS, _FIRST_SHIFT)


@inline
def _rows(a: Any, b: Any, c: Any, d: Any) -> Any:
    """The transforms of four rows, each of which is its four pairs."""
    upper, lower = _interleave_pairs(a, b), _interleave_pairs(c, d)
    x = _interleave_fours(upper[0], lower[0]) + _interleave_fours(upper[1], lower[1])
    return _transform(x, _SECOND_BIAS, _SECOND_SHIFT)


@inline
def inverse_dct(
    coefficients: Array,
    at: int,
    quantisers: Array,
    table: int,
    plane: Bytes,
    corner: int,
    stride: int,
) -> None:
    """Turn the 64 coefficients from `at` into 8×8 samples, from `corner` of a plane."""
    rows = _side_by_side(
        _columns(coefficients, at, quantisers, table),
        _columns(coefficients, at + 8, quantisers, table + 8),
    )
    upper, lower = (
        _rows(rows[0], rows[1], rows[2], rows[3]),
        _rows(rows[4], rows[5], rows[6], rows[7]),
    )
    simd.store_columns(plane, corner, stride, _side_by_side(upper, lower))
