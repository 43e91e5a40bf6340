"""Vectors of 16-bit integers, which extend those of `_simd`.

Twice as many fit in a register as of 32 bits, and they multiply at least twice as fast. The IR here
is portable, and is written in the forms from which LLVM makes single instructions.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from forebay._simd import Vector, broadcast, build_load, intrinsic, saturate, shuffle, write

_BYTE, _SHORT, _INT = ir.IntType(8), ir.IntType(16), ir.IntType(32)


def _joined(builder: Any, parts: Sequence[Any]) -> Any:
    while len(parts) > 1:
        lanes = list(range(2 * parts[0].type.count))
        parts = [
            shuffle(builder, a, b, lanes) for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def _interleaved(builder: Any, first: Any, second: Any, size: int) -> list[Any]:
    """Alternate runs of `size` lanes from two vectors. Returns the lower and upper halves."""
    count = first.type.count
    lanes = [
        s + run + at for run in range(0, count, size) for s in (0, count) for at in range(size)
    ]
    return [shuffle(builder, first, second, half) for half in (lanes[:count], lanes[count:])]


def _dot_pairs(builder: Any, pairs: Any, *numbers: Any) -> Any:
    two = ir.VectorType(_SHORT, 2)(None)
    for at, number in enumerate(numbers):
        two = builder.insert_element(two, number, _INT(at))
    return _pair_sums(builder, pairs, shuffle(builder, two, two, [0, 1] * (pairs.type.count // 2)))


def _pair_sums(builder: Any, pairs: Any, factors: Any) -> Any:
    count = pairs.type.count
    wide = ir.VectorType(_INT, count)
    products = builder.mul(builder.sext(pairs, wide), builder.sext(factors, wide))
    even, odd = (list(range(at, count, 2)) for at in range(2))
    return builder.add(*(shuffle(builder, products, products, lanes) for lanes in (even, odd)))


@intrinsic
def load(typing: Any, array: Any, start: Any, lanes: Any) -> Any:
    """`array[start : start + lanes]`, of int16 or uint8."""
    return build_load(array, lanes, types.int16)


@intrinsic
def dot_pairs(typing: Any, pairs: Any, first: Any, second: Any) -> Any:
    """Each even lane times one number, plus the next lane times another, in 32 bits."""
    result = Vector(types.int32, pairs.lanes // 2)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _dot_pairs(builder, *arguments)

    return result(pairs, types.int16, types.int16), build


@intrinsic
def dot_packed(typing: Any, pairs: Any, both: Any) -> Any:
    """`dot_pairs` for two numbers that lie side by side in an int32."""
    result = Vector(types.int32, pairs.lanes // 2)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        factors = builder.bitcast(broadcast(builder, result, arguments[1]), pairs.llvm)
        return _pair_sums(builder, arguments[0], factors)

    return result(pairs, types.int32), build


@intrinsic
def high_dot(typing: Any, first: Any, a: Any, second: Any, b: Any) -> Any:
    """`first * a + second * b + 2**15 >> 16`, lane by lane."""
    lanes = first.lanes

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # In this order no value crosses a 128-bit boundary, which is slow on x86.
        order = sorted(range(lanes), key=lambda lane: lane & 4)
        pairs = [lane + side for lane in order for side in (0, lanes)]
        halves = []
        for half in (pairs[:lanes], pairs[lanes:]):
            sums = _dot_pairs(
                builder, shuffle(builder, arguments[0], arguments[2], half), *arguments[1::2]
            )
            sums = builder.add(sums, sums.type([1 << 15] * (lanes // 2)))
            halves.append(builder.ashr(sums, sums.type([16] * (lanes // 2))))
        in_order = shuffle(builder, halves[0], halves[1], list(map(order.index, range(lanes))))
        return builder.trunc(in_order, first.llvm)

    return first(first, types.int16, first, types.int16), build


@intrinsic
def high_product(typing: Any, vector: Any, factor: Any) -> Any:
    """`vector * factor >> 16`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = ir.VectorType(_INT, vector.lanes)
        factors = broadcast(builder, vector, arguments[1])
        products = builder.mul(builder.sext(arguments[0], wide), builder.sext(factors, wide))
        return builder.trunc(builder.lshr(products, wide([16] * vector.lanes)), vector.llvm)

    return vector(vector, types.int16), build


@intrinsic
def narrow(typing: Any, first: Any, second: Any) -> Any:
    """Concatenate two vectors of 32-bit integers, and clip them to 16 bits."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return saturate(builder, _joined(builder, arguments), _SHORT, -32768, 32767)

    return Vector(types.int16, 2 * first.lanes)(first, first), build


def interleaver(size: int) -> Callable[..., Any]:
    """Makes `interleave(a, b)`: two vectors, with runs of `size` lanes of a and of b in turn."""

    @intrinsic
    def interleave(typing: Any, first: Any, second: Any) -> Any:
        both = types.UniTuple(first, 2)

        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return context.make_tuple(builder, both, _interleaved(builder, *arguments, size))  # type: ignore[call-arg]

        return both(first, first), build

    return interleave


@intrinsic
def store_columns(typing: Any, plane: Any, corner: Any, stride: Any, columns: Any) -> Any:
    """Write 8×8 bytes, clipped to 0..255, from a tuple of their eight columns."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        given = [builder.extract_value(arguments[3], at) for at in range(8)]
        pairs = (_joined(builder, [given[at], given[at + 4]]) for at in range(4))
        a, b, c, d = (saturate(builder, pair, _BYTE, 0, 255) for pair in pairs)
        twos = zip(_interleaved(builder, a, b, 1), _interleaved(builder, c, d, 1), strict=True)
        left, right = (_interleaved(builder, ab, cd, 2) for ab, cd in twos)
        rows = [
            r for pair in zip(left, right, strict=True) for r in _interleaved(builder, *pair, 4)
        ]
        for row in range(8):
            values = shuffle(
                builder, rows[row // 2], rows[row // 2], [8 * (row % 2) + n for n in range(8)]
            )
            at = builder.add(arguments[1], builder.mul(arguments[2], arguments[2].type(row)))
            write(context, builder, plane, arguments[0], at, 8, values)

    return types.none(plane, types.intp, types.intp, columns), build


@intrinsic
def store_rgb(typing: Any, array: Any, start: Any, red: Any, green: Any, blue: Any) -> Any:
    """Write three vectors as bytes, clipped to 0..255, one lane of each in turn."""
    lanes = red.lanes

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        reds, greens, blues = (saturate(builder, plane, _BYTE, 0, 255) for plane in arguments[2:])
        halves = _joined(builder, [reds, greens]), _joined(builder, [blues, blues])
        order = [lane + channel * lanes for lane in range(lanes) for channel in range(3)]
        values = shuffle(builder, *halves, order)
        write(context, builder, array, arguments[0], arguments[1], 3 * lanes, values)

    return types.none(array, types.intp, red, red, red), build
