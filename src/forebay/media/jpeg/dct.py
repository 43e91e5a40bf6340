"""The inverse DCT of one block, with the arithmetic of libjpeg's accurate integer method.

It is the factorisation of Loeffler, Ligtenberg and Moschytz (1989) in fixed point: columns first,
keeping two extra bits, then rows. Equal pixels need just these constants and these two roundings.
"""

import math
from typing import Any

from forebay import _simd as simd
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


@inline
def _transform(x: Any, bias: int, shift: int) -> Any:
    """Eight one-dimensional transforms, one in each lane."""
    rotated = (x[2] + x[6]) * _EVEN
    outer, inner = rotated + x[2] * _EVEN_2, rotated - x[6] * _EVEN_6
    total = ((x[0] + x[4]) << _FRACTION_BITS) + bias
    difference = ((x[0] - x[4]) << _FRACTION_BITS) + bias
    even = total + outer, difference + inner, difference - inner, total - outer

    common = (x[1] + x[3] + x[5] + x[7]) * _ODD
    pair_17, pair_35 = (x[1] + x[7]) * _ODD_17, (x[3] + x[5]) * _ODD_35
    pair_37, pair_15 = (x[3] + x[7]) * _ODD_37 + common, (x[1] + x[5]) * _ODD_15 + common
    odd = (
        x[1] * _ODD_1 + pair_17 + pair_15,
        x[3] * _ODD_3 + pair_35 + pair_37,
        x[5] * _ODD_5 + pair_35 + pair_15,
        x[7] * _ODD_7 + pair_17 + pair_37,
    )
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
def _row(coefficients: Array, at: int, quantisers: Array, table: int, row: int) -> Any:
    values = simd.load_integers(coefficients, at + 8 * row, 8)
    return values * simd.load_integers(quantisers, table + 8 * row, 8)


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
    rows = (
        _row(coefficients, at, quantisers, table, 0),
        _row(coefficients, at, quantisers, table, 1),
        _row(coefficients, at, quantisers, table, 2),
        _row(coefficients, at, quantisers, table, 3),
        _row(coefficients, at, quantisers, table, 4),
        _row(coefficients, at, quantisers, table, 5),
        _row(coefficients, at, quantisers, table, 6),
        _row(coefficients, at, quantisers, table, 7),
    )
    columns = simd.transpose(_transform(rows, _FIRST_BIAS, _FIRST_SHIFT))
    samples = simd.transpose(_transform(columns, _SECOND_BIAS, _SECOND_SHIFT))
    for row in range(8):
        simd.store(plane, corner + row * stride, samples[row])
