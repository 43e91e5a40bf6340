"""Shuffles that put pixels side by side in pairs, for the multiply-adds of `_simd16.dot_packed`.

x86 shuffles are fast only inside each 128 bits of a register, so these keep to such groups. They
give the same results on any CPU.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from forebay._simd import Vector, address, broadcast, intrinsic, shuffle
from forebay._simd16 import build_interleave, build_pack, build_pair_sums

RUN = 32
"""The bytes that `pair_rows` takes from each row."""

_BYTE, _INT = ir.IntType(8), ir.IntType(32)
_SHORTS = Vector(types.int16, 16)


def _read(context: Any, builder: Any, kind: Any, array: Any, start: Any, count: int) -> Any:
    vector = ir.VectorType(context.get_data_type(kind.dtype), count)
    pointer = address(context, builder, kind, array, start, count, vector)
    return builder.load(pointer, typ=vector, align=1)


def _widen(builder: Any, values: Any, lanes: list[int]) -> Any:
    """Some lanes of a vector of bytes, as int16. As one shuffle, this is one instruction."""
    step = 1 if sys.byteorder == "little" else -1
    order = [index for lane in lanes for index in (lane, values.type.count + lane)[::step]]
    return builder.bitcast(shuffle(builder, values, values.type(None), order), _SHORTS.llvm)


def _strip_rows(builder: Any, first: Any, pitch: Any) -> list[Any]:
    """The starts of rows 0 to 3 and 8 to 11.

    With the same from row 4 on, that makes sixteen rows, in the order that `narrow` undoes.
    """
    return [
        builder.add(first, builder.mul(pitch, pitch.type(row)))
        for row in (0, 1, 2, 3, 8, 9, 10, 11)
    ]


def _transposed(
    context: Any, builder: Any, kind: Any, array: Any, starts: list[Any], order: Sequence[int]
) -> list[Any]:
    """Read 16 bytes at each of eight starts, reorder them, and give their four columns of words."""
    loads = (_read(context, builder, kind, array, at, 128 // kind.dtype.bitwidth) for at in starts)
    rows = [builder.bitcast(row, ir.VectorType(_BYTE, 16)) for row in loads]
    lanes = [side + lane for side in (0, 16) for lane in order]
    a, b, c, d = (
        builder.bitcast(shuffle(builder, *rows[row::4], lanes), ir.VectorType(_INT, 8))  # type: ignore[call-arg]
        for row in range(4)
    )
    halves = zip(
        build_interleave(builder, a, b, 1), build_interleave(builder, c, d, 1), strict=True
    )
    return [column for half in halves for column in build_interleave(builder, *half, 2)]


def _four_pixels(
    context: Any, builder: Any, kind: Any, array: Any, starts: list[Any], size: int
) -> list[Any]:
    """At each of eight starts, pair the channels of two pixels of `size` bytes, and of two more."""
    order = [*(size * pixel + channel for channel in range(3) for pixel in range(4)), *[12] * 4]
    columns = _transposed(context, builder, kind, array, starts, order)[:3]
    channels = [builder.bitcast(column, ir.VectorType(_BYTE, 32)) for column in columns]
    pairs = [[4 * row + first + n for row in range(8) for n in range(2)] for first in (0, 2)]
    return [_widen(builder, channel, lanes) for lanes in pairs for channel in channels]


def _gives_vectors(count: int, build: Callable[..., list[Any]], *arrays: Any) -> Any:
    """The definition of an intrinsic that takes arrays and two indices."""
    result = types.UniTuple(_SHORTS, count)

    def build_tuple(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = [builder.bitcast(part, _SHORTS.llvm) for part in build(context, builder, arguments)]
        return context.make_tuple(builder, result, parts)

    return result(*arrays, types.intp, types.intp), build_tuple


@intrinsic
def pair_rows(typing: Any, array: Any, upper: Any, lower: Any) -> Any:
    """Pair `RUN` bytes at `upper` with those at `lower`, as four vectors.

    The pairs are out of order, and `merge_sums` puts their sums back in order.
    """
    halves = [[group + half + n for group in (0, 16) for n in range(8)] for half in (0, 8)]

    def build(context: Any, builder: Any, arguments: Any) -> list[Any]:
        rows = (_read(context, builder, array, arguments[0], at, RUN) for at in arguments[1:])
        return [
            _widen(builder, pairs, half)
            for pairs in build_interleave(builder, *rows, 1)  # type: ignore[call-arg]
            for half in halves
        ]

    return _gives_vectors(4, build, array)


@intrinsic
def merge_sums(typing: Any, sums: Any) -> Any:
    """Make one vector of int16 from the four of int32 that were summed from `pair_rows`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = [builder.extract_value(arguments[0], at) for at in range(4)]
        halves = (build_pack(context, builder, *parts[at : at + 2]) for at in (0, 2))
        return shuffle(builder, *halves, [start + n for start in (0, 16, 8, 24) for n in range(8)])  # type: ignore[call-arg]

    return Vector(types.int16, RUN)(sums), build


@intrinsic
def pair_short_pixels(typing: Any, array: Any, start: Any, pitch: Any) -> Any:
    """Take two RGB pixels of int16 from each of eight rows, and give a vector for each channel.

    A vector has the two values of the first row, then those of the second, and so on. Eight values
    are read from each row.
    """
    by_channel = [*(2 * value + byte for value in (0, 3, 1, 4, 2, 5) for byte in (0, 1)), *[12] * 4]

    def build(context: Any, builder: Any, arguments: Any) -> list[Any]:
        starts = _strip_rows(builder, *arguments[1:])
        return _transposed(context, builder, array, arguments[0], starts, by_channel)[:3]

    return _gives_vectors(3, build, array)


@intrinsic
def pair_byte_pixels(typing: Any, array: Any, start: Any, pitch: Any) -> Any:
    """`pair_short_pixels` for four pixels of bytes, which make six vectors. It reads 16 bytes."""

    def build(context: Any, builder: Any, arguments: Any) -> list[Any]:
        starts = _strip_rows(builder, *arguments[1:])
        return _four_pixels(context, builder, array, arguments[0], starts, 3)

    return _gives_vectors(6, build, array)


@intrinsic
def gather_pixels(typing: Any, array: Any, places: Any, first: Any, offset: Any) -> Any:
    """`pair_byte_pixels` for pixels of four bytes, which are counted from byte `offset`.

    The uint32 `places[first : first + 8]` give the first pixel of each of the eight.
    """

    def build(context: Any, builder: Any, arguments: Any) -> list[Any]:
        starts = []
        for lane in range(8):
            at = builder.add(arguments[2], arguments[2].type(lane))
            pointer = address(context, builder, places, arguments[1], at, 1, _INT)
            place = builder.zext(builder.load(pointer, typ=_INT), at.type)
            starts.append(builder.add(builder.mul(place, at.type(4)), arguments[3]))
        return _four_pixels(context, builder, array, arguments[0], starts, 4)

    assert places.dtype == types.uint32
    return _gives_vectors(6, build, array, places)


@intrinsic
def transpose_pairs(typing: Any, array: Any, start: Any, pitch: Any) -> Any:
    """Take four pairs of int16 from each of eight rows, and give a vector for each of the four."""

    def build(context: Any, builder: Any, arguments: Any) -> list[Any]:
        starts = _strip_rows(builder, *arguments[1:])
        return _transposed(context, builder, array, arguments[0], starts, range(16))

    return _gives_vectors(4, build, array)


@intrinsic
def narrow(typing: Any, sums: Any) -> Any:
    """Clip sixteen int32, which are in the order of `_strip_rows`, to int16 in their own order."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        halves = (shuffle(builder, *arguments * 2, list(range(at, at + 8))) for at in (0, 8))  # type: ignore[call-arg]
        return build_pack(context, builder, *halves)

    return _SHORTS(sums), build


@intrinsic
def pair_lanes(typing: Any, first: Any, second: Any) -> Any:
    """Alternate the lanes of two vectors of eight floats, which are whole numbers, as int16."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        whole = (builder.fptosi(each, ir.VectorType(_INT, 8)) for each in arguments)
        low = 0 if sys.byteorder == "little" else 1
        lanes = [side + at + low for at in range(0, 16, 2) for side in (0, 16)]
        return shuffle(builder, *(builder.bitcast(each, _SHORTS.llvm) for each in whole), lanes)  # type: ignore[call-arg]

    return _SHORTS(first, first), build


@intrinsic
def dot(typing: Any, pairs: Any, weights: Any) -> Any:
    """Multiply two vectors of int16, and add each two neighbouring products in 32 bits."""
    result = Vector(types.int32, pairs.lanes // 2)
    return result(pairs, pairs), lambda _, builder, __, values: build_pair_sums(builder, *values)


@intrinsic
def clip(typing: Any, vector: Any, most: Any) -> Any:
    """Clip integer lanes to the range from zero to `most`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = arguments[0]
        for beyond, bound in (
            ("<", vector.llvm(None)),
            (">", broadcast(builder, vector, arguments[1])),
        ):
            values = builder.select(builder.icmp_signed(beyond, values, bound), bound, values)
        return values

    return vector(vector, vector.dtype), build
