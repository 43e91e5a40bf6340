"""Vectors of 16-bit integers, which extend those of `_simd`.

Twice as many fit in a register as of 32 bits, and they multiply at least twice as fast. On x86 it
is slow to move a value from one 128-bit *half* of a register to the other. So the functions that
reorder lanes take vectors of 256 bits, and treat each half by itself.

Every function has portable IR. LLVM does not always find the single AVX2 instruction that such IR
stands for, so where the CPU has AVX2 the instruction is named.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from forebay._simd import (
    Vector,
    address,
    broadcast,
    build_load,
    intrinsic,
    saturate,
    shuffle,
    write,
)

_BYTE, _SHORT, _INT = ir.IntType(8), ir.IntType(16), ir.IntType(32)
_SHORTS, _INTS = Vector(types.int16, 16), Vector(types.int32, 8)
_BYTES = ir.VectorType(_BYTE, 32)


def _has_avx2(context: Any) -> bool:
    """Whether the CPU that numba compiles for, which need not be this one, has AVX2."""
    return "+avx2" in context.codegen().magic_tuple()[2].split(",")


def _avx2(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.avx2.{name}")
    return builder.call(function, arguments)


def build_interleave(builder: Any, first: Any, second: Any, size: int) -> list[Any]:
    """In each half, alternate runs of `size` lanes from two vectors. That fills two vectors."""
    count = first.type.count
    lower = [
        side + half + run + at
        for half in (0, count // 2)
        for run in range(0, count // 4, size)
        for side in (0, count)
        for at in range(size)
    ]
    upper = [lane + count // 4 for lane in lower]
    return [shuffle(builder, first, second, lanes) for lanes in (lower, upper)]


def build_pack(context: Any, builder: Any, first: Any, second: Any) -> Any:
    """In each half, the lanes of one vector and then of another, clipped to int16 or to uint8."""
    count = first.type.count
    name, lane_type, least, most = (
        ("packssdw", _SHORT, -32768, 32767) if count == 8 else ("packuswb", _BYTE, 0, 255)
    )
    if _has_avx2(context):
        return _avx2(builder, name, ir.VectorType(lane_type, 2 * count), first, second)
    lanes = sorted(range(2 * count), key=lambda lane: lane & count // 2)
    return saturate(builder, shuffle(builder, first, second, lanes), lane_type, least, most)


def _placed(context: Any, builder: Any, even: Any, odd: Any, order: Sequence[int]) -> Any:
    """Clip even and odd values to bytes, and put the 16 of each half in this order."""
    values = build_pack(context, builder, even, odd)
    lanes = [half + number // 2 + number % 2 * 8 for half in (0, 16) for number in order]
    return shuffle(builder, values, values, lanes)


def build_pair_sums(builder: Any, pairs: Any, factors: Any) -> Any:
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
def load_halves(typing: Any, array: Any, first: Any, second: Any) -> Any:
    """Eight int16 from each of two places in an array."""
    half = ir.VectorType(_SHORT, 8)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        places = (
            address(context, builder, array, arguments[0], at, 8, half) for at in arguments[1:]
        )
        lower, upper = (builder.load(place, typ=half, align=1) for place in places)
        return shuffle(builder, lower, upper, list(range(16)))

    return _SHORTS(array, types.intp, types.intp), build


@intrinsic
def load_alternate(typing: Any, array: Any, start: Any) -> Any:
    """32 bytes as two vectors: the even ones and the odd ones. The CPU must be little-endian."""
    both, kind = types.UniTuple(_SHORTS, 2), _SHORTS.llvm

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = address(context, builder, array, arguments[0], arguments[1], 32, kind)
        pairs = builder.load(place, typ=kind, align=1)
        even, odd = builder.and_(pairs, kind([255] * 16)), builder.lshr(pairs, kind([8] * 16))
        return context.make_tuple(builder, both, [even, odd])

    return both(array, types.intp), build


@intrinsic
def store_alternate(typing: Any, array: Any, start: Any, even: Any, odd: Any) -> Any:
    """The reverse of `load_alternate`. Values are clipped to 0..255."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = _placed(context, builder, arguments[2], arguments[3], range(16))
        write(context, builder, array, arguments[0], arguments[1], 32, values)

    return types.none(array, types.intp, _SHORTS, _SHORTS), build


@intrinsic
def dot_pairs(typing: Any, pairs: Any, first: Any, second: Any) -> Any:
    """Each even lane times one number, plus the next lane times another, in 32 bits."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        two = ir.VectorType(_SHORT, 2)(None)
        for at, number in enumerate(arguments[1:]):
            two = builder.insert_element(two, number, _INT(at))
        factors = shuffle(builder, two, two, [0, 1] * 8)
        if _has_avx2(context):
            return _avx2(builder, "pmadd.wd", _INTS.llvm, arguments[0], factors)
        return build_pair_sums(builder, arguments[0], factors)

    return _INTS(_SHORTS, types.int16, types.int16), build


@intrinsic
def dot_packed(typing: Any, pairs: Any, both: Any) -> Any:
    """`dot_pairs` for any number of lanes, and two numbers that lie side by side in an int32."""
    result = Vector(types.int32, pairs.lanes // 2)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        factors = builder.bitcast(broadcast(builder, result, arguments[1]), pairs.llvm)
        return build_pair_sums(builder, arguments[0], factors)

    return result(pairs, types.int32), build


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
def rounded_product(typing: Any, vector: Any, factor: Any) -> Any:
    """`vector * factor + 2**14 >> 15`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        factors = broadcast(builder, _SHORTS, arguments[1])
        if _has_avx2(context):
            return _avx2(builder, "pmul.hr.sw", _SHORTS.llvm, arguments[0], factors)
        wide = ir.VectorType(_INT, 16)
        products = builder.mul(builder.sext(arguments[0], wide), builder.sext(factors, wide))
        raised = builder.add(products, wide([1 << 14] * 16))
        return builder.trunc(builder.ashr(raised, wide([15] * 16)), _SHORTS.llvm)

    return _SHORTS(_SHORTS, types.int16), build


@intrinsic
def narrow(typing: Any, first: Any, second: Any) -> Any:
    """In each half, four 32-bit lanes of one vector and four of another, clipped to 16 bits."""
    return _SHORTS(_INTS, _INTS), lambda context, builder, _, both: build_pack(
        context, builder, *both
    )


def interleaver(size: int) -> Callable[..., Any]:
    """Makes `interleave(a, b)`: two vectors whose halves hold `size` lanes of a and b in turn."""

    @intrinsic
    def interleave(typing: Any, first: Any, second: Any) -> Any:
        both = types.UniTuple(_SHORTS, 2)

        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vectors = build_interleave(builder, arguments[0], arguments[1], size)
            return context.make_tuple(builder, both, vectors)

        return both(_SHORTS, _SHORTS), build

    return interleave


def permuter(order: Sequence[int]) -> Callable[..., Any]:
    """Makes `permute(vectors)`, which moves values among a tuple of vectors, in each half alike.

    Counting through the halves of the tuple, value n of the result is value `order[n]` before.
    A blend is cheaper than a shuffle, so values from different lanes are blended before they move.
    """

    def blend(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
        return shuffle(builder, first, second, [at + 16 * (at % 8 in lanes) for at in range(16)])

    def gather(builder: Any, vectors: Any, wanted: dict[int, int]) -> Any:
        """A vector that has, in each lane of `wanted`, the value with that number."""
        # Take one value from each lane, and leave those that collide to another round.
        taken = {value % 8: (lane, value) for lane, value in wanted.items()}
        moves = dict(taken.values())
        first, *others = sorted({value // 8 for value in moves.values()})
        mixed = vectors[first]
        for source in others:
            lanes = {value % 8 for value in moves.values() if value // 8 == source}
            mixed = blend(builder, mixed, vectors[source], lanes)
        moved = shuffle(
            builder, mixed, mixed, [(at & 8) + moves.get(at % 8, at) % 8 for at in range(16)]
        )
        rest = {lane: value for lane, value in wanted.items() if lane not in moves}
        return blend(builder, moved, gather(builder, vectors, rest), rest) if rest else moved

    @intrinsic
    def permute(typing: Any, vectors: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            given = cgutils.unpack_tuple(builder, arguments[0])
            wanted = (dict(enumerate(order[at : at + 8])) for at in range(0, len(order), 8))
            return context.make_tuple(builder, vectors, [gather(builder, given, w) for w in wanted])

        return vectors(vectors), build

    return permute


@intrinsic
def widen_bytes(typing: Any, array: Any, start: Any, target: Any) -> Any:
    """Copy four int8 to four int16, within a uint8 array."""
    small, wide = ir.VectorType(_BYTE, 4), ir.VectorType(_SHORT, 4)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = address(context, builder, array, arguments[0], arguments[1], 4, small)
        values = builder.sext(builder.load(place, typ=small, align=1), wide)
        write(context, builder, array, arguments[0], arguments[2], 8, values)

    return types.none(array, types.intp, types.intp), build


@intrinsic
def store_columns(typing: Any, plane: Any, corner: Any, stride: Any, columns: Any) -> Any:
    """Write two squares of 8×8 bytes side by side, clipped to 0..255.

    `columns` is eight vectors. Each has a column of the left square, then one of the right.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        given = cgutils.unpack_tuple(builder, arguments[3])
        a, b, c, d = (build_pack(context, builder, given[at], given[at + 4]) for at in range(4))
        twos = zip(
            build_interleave(builder, a, b, 1), build_interleave(builder, c, d, 1), strict=True
        )
        left, right = (build_interleave(builder, ab, cd, 2) for ab, cd in twos)
        fours = zip(left, right, strict=True)
        two_rows = [
            rows for one, other in fours for rows in build_interleave(builder, one, other, 4)
        ]
        for row in range(8):
            lanes = [half + 8 * (row % 2) + at for half in (0, 16) for at in range(8)]
            values = shuffle(builder, two_rows[row // 2], two_rows[row // 2], lanes)
            at = builder.add(arguments[1], builder.mul(arguments[2], arguments[2].type(row)))
            write(context, builder, plane, arguments[0], at, 16, values)

    return types.none(plane, types.intp, types.intp, columns), build


@intrinsic
def store_rgb(typing: Any, array: Any, start: Any, even: Any, odd: Any) -> Any:
    """Write 32 RGB pixels, clipped to 0..255, from three vectors of the even and of the odd ones.

    A half's 16 pixels fill three runs of 16 bytes. As 3 and 16 are coprime, the bytes of a channel
    all have different places in their runs. One shuffle takes them there, and blends do the rest.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        evens, odds = (cgutils.unpack_tuple(builder, pixels) for pixels in arguments[2:])
        placed = []
        for channel in range(3):
            pixels = sorted(range(16), key=lambda pixel: (3 * pixel + channel) % 16)
            placed.append(_placed(context, builder, evens[channel], odds[channel], pixels))
        for run in range(3):
            values = placed[0]
            for channel in (1, 2):
                lanes = [at + 32 * ((16 * run + at % 16) % 3 == channel) for at in range(32)]
                values = shuffle(builder, values, placed[channel], lanes)
            for half in range(2):
                part = shuffle(builder, values, values, [16 * half + at for at in range(16)])
                at = builder.add(arguments[1], arguments[1].type(48 * half + 16 * run))
                write(context, builder, array, arguments[0], at, 16, part)

    return types.none(array, types.intp, even, odd), build


@intrinsic
def find_byte(typing: Any, array: Any, start: Any, byte: Any) -> Any:
    """The place of the first such byte among the 32 from `start` on, or 32 if there is none."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = address(context, builder, array, arguments[0], arguments[1], 32, _BYTES)
        one = builder.insert_element(_BYTES(None), arguments[2], _INT(0))
        wanted = shuffle(builder, one, one, [0] * 32)
        equal = builder.icmp_unsigned("==", builder.load(place, typ=_BYTES, align=1), wanted)
        first = builder.cttz(builder.bitcast(equal, _INT), ir.IntType(1)(0))
        return builder.zext(first, ir.IntType(64))

    return types.int64(array, types.intp, types.uint8), build
