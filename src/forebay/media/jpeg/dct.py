"""The inverse DCT of a row of MCUs, with the arithmetic of libjpeg's accurate integer method.

It is the factorisation of Loeffler, Ligtenberg and Moschytz (1989) in fixed point: columns first,
keeping two extra bits, then rows. Equal pixels need just these constants and these two roundings.

The index proves that all values fit 16 bits. So the factorisation's products are multiplied out
here, and each instruction takes a pair of values times a pair of constants. Two blocks that lie
side by side are transformed at once, one in each half of a vector.
"""

import math
from typing import Any

from forebay import _simd16 as simd
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, leaf
from forebay.media.jpeg.pixels import Shape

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


def _order() -> list[int]:
    """The place in the file's zigzag of each coefficient, in the order of the first pass.

    A transform takes its values in the pairs (0, 4), (2, 6), (1, 3) and (5, 7). So a vector has a
    pair of rows, and four columns.
    """
    cells = [(row, column) for row in range(8) for column in range(8)]
    zigzag = sorted(cells, key=lambda cell: (sum(cell), cell[1 - sum(cell) % 2]))
    return [
        zigzag.index((row, column))
        for columns in ((0, 4, 2, 6), (1, 3, 5, 7))
        for rows in ((0, 4), (2, 6), (1, 3), (5, 7))
        for column in columns
        for row in rows
    ]


_unzigzag = simd.permuter(_order())
_interleave_pairs, _interleave_fours = simd.interleaver(2), simd.interleaver(4)


@inline
def _odd(x: Any, factors: tuple[int, int, int, int]) -> Any:
    return simd.dot_pairs(x[2], factors[0], factors[1]) + simd.dot_pairs(
        x[3], factors[2], factors[3]
    )


@inline
def _transform(x: Any, bias: int, shift: int) -> Any:
    """Four one-dimensional transforms in each half, from a vector for each pair of their values."""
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
def _eight(coefficients: Array, at: int, beside: int, quantisers: Array, table: int) -> Any:
    """Eight dequantised coefficients of each of two blocks, which are `beside` places apart."""
    factors = simd.load_halves(quantisers, table, table)
    return simd.load_halves(coefficients, at, at + beside) * factors


@inline
def _columns(coefficients: Array, at: int, beside: int, quantisers: Array, table: int) -> Any:
    """The first pass over two blocks. Returns their rows."""
    x = _unzigzag(
        (
            _eight(coefficients, at, beside, quantisers, table),
            _eight(coefficients, at + 8, beside, quantisers, table + 8),
            _eight(coefficients, at + 16, beside, quantisers, table + 16),
            _eight(coefficients, at + 24, beside, quantisers, table + 24),
            _eight(coefficients, at + 32, beside, quantisers, table + 32),
            _eight(coefficients, at + 40, beside, quantisers, table + 40),
            _eight(coefficients, at + 48, beside, quantisers, table + 48),
            _eight(coefficients, at + 56, beside, quantisers, table + 56),
        )
    )
    return _side_by_side(
        _transform((x[0], x[1], x[2], x[3]), _FIRST_BIAS, _FIRST_SHIFT),
        _transform((x[4], x[5], x[6], x[7]), _FIRST_BIAS, _FIRST_SHIFT),
    )


@inline
def _rows(a: Any, b: Any, c: Any, d: Any) -> Any:
    """The transforms of four rows, each of which is its four pairs."""
    upper, lower = _interleave_pairs(a, b), _interleave_pairs(c, d)
    x = _interleave_fours(upper[0], lower[0]) + _interleave_fours(upper[1], lower[1])
    return _transform(x, _SECOND_BIAS, _SECOND_SHIFT)


@leaf
def transform_row(
    coefficients: Array,
    start: int,
    quantisers: Array,
    shape: Shape,
    row: int,
    planes: Bytes,
) -> None:
    """Turn the MCUs from `coefficients[start]` on into a row of MCUs of the planes.

    The planes are as wide as an even number of MCUs, and that many are read.
    """
    parts, across, down, chroma_stride, plane_bytes = shape
    luma_blocks = across * down
    mcu_size = 64 * (luma_blocks + parts - 1)
    # A strip is a row of blocks in one plane.
    for strip in range(down + parts - 1):
        part = max(strip - down + 1, 0)
        if part:
            block, stride = luma_blocks + part - 1, chroma_stride
            corner = block * plane_bytes + 8 * row * stride
        else:
            block, stride = strip * across, across * chroma_stride
            corner = 8 * (row * down + strip) * stride
        # The block to the right is the next in the same MCU, or the same in the next MCU.
        beside, step = (64, mcu_size) if stride > chroma_stride else (mcu_size, 2 * mcu_size)
        left, table = start + 64 * block, 64 * part
        for x in range(0, stride, 16):
            rows = _columns(coefficients, left, beside, quantisers, table)
            upper = _rows(rows[0], rows[1], rows[2], rows[3])
            lower = _rows(rows[4], rows[5], rows[6], rows[7])
            simd.store_columns(planes, corner + x, stride, _side_by_side(upper, lower))
            left += step
