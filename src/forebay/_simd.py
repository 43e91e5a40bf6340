"""Portable vectors for numba kernels.

A vector is any number of float32, float64 or int32 lanes. LLVM splits it into the registers that
the CPU has, so the same kernel becomes AVX2, AVX-512 or NEON code. `+`, `-` and `*` work on two
vectors or on a vector and a number, and so do `/` for floats and `^`, `<<` and `>>` for integers.

Arrays are one-dimensional and contiguous, and need no alignment. As with numba's own indexing,
accesses are checked only under `NUMBA_BOUNDSCHECK=1`, which is how the fuzzer runs.

numba's cache does not notice a change to this file: delete the `__pycache__` folders after one.
"""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

_FLOAT = ir.FloatType()
_BYTE = ir.IntType(8)
_INT = ir.IntType(32)
_WORD = ir.IntType(64)
_LANE_TYPES = {
    types.float32: _FLOAT,
    types.float64: ir.DoubleType(),
    types.int32: _INT,
    types.int16: ir.IntType(16),
}

TILE = 16
"""The side of the square of bytes that `transpose_tile` moves."""


class Vector(types.Type):  # type: ignore[misc]
    """The numba type of a SIMD vector."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.is_float = isinstance(dtype, types.Float)
        self.llvm = ir.VectorType(_LANE_TYPES[dtype], lanes)
        super().__init__(name=f"{dtype}x{lanes}")


@extending.register_model(Vector)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    """Tells numba to represent a `Vector` as an LLVM vector."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], extending.intrinsic(prefer_literal=True)(definition))


def address(
    context: Any, builder: Any, array_type: Any, array: Any, start: Any, count: Any, pointee: Any
) -> Any:
    """A pointer, typed as `pointee`, to `count` elements of an array."""
    assert array_type.ndim == 1
    assert array_type.layout == "C"
    fields = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        stop = builder.add(start, start.type(count) if isinstance(count, int) else count)
        for index in (start, builder.sub(stop, start.type(1))):
            cgutils.do_boundscheck(context, builder, index, fields.nitems)
    return builder.bitcast(builder.gep(fields.data, [start]), pointee.as_pointer())


def write(
    context: Any, builder: Any, array_type: Any, array: Any, start: Any, count: int, value: Any
) -> None:
    """Store `value` over `count` elements of an array."""
    pointer = address(context, builder, array_type, array, start, count, value.type)
    builder.store(value, pointer, align=1)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(lanes))(lanes))


def broadcast(builder: Any, vector: Vector, scalar: Any) -> Any:
    first_lane = builder.insert_element(vector.llvm(None), scalar, _INT(0))
    return shuffle(builder, first_lane, first_lane, [0] * vector.lanes)


def saturate(builder: Any, values: Any, lane_type: Any, least: int, most: int) -> Any:
    """Clip integer lanes to a range, and truncate them to a narrower type."""
    for beyond, limit in (("<", least), (">", most)):
        bound = values.type([limit] * values.type.count)
        values = builder.select(builder.icmp_signed(beyond, values, bound), bound, values)
    return builder.trunc(values, ir.VectorType(lane_type, values.type.count))


def _in_order(builder: Any, word: Any, order: str) -> Any:
    return word if sys.byteorder == order else builder.bswap(word)


def _define(operation: Any, for_integers: str, for_floats: str | None) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            first, second = arguments
            if right != left:
                second = broadcast(builder, left, second)
            if left.is_float and for_floats:
                # Lets a product and the sum that follows it become one instruction.
                return getattr(builder, for_floats)(first, second, flags=("contract",))
            return getattr(builder, for_integers)(first, second)

        return left(left, left if right == left else left.dtype), build

    @extending.overload(operation, jit_options={"forceinline": True})
    def for_vectors(left, right):  # type: ignore[no-untyped-def]
        return (lambda left, right: apply(left, right)) if isinstance(left, Vector) else None


_define(operator.add, "add", "fadd")
_define(operator.sub, "sub", "fsub")
_define(operator.mul, "mul", "fmul")
_define(operator.truediv, "sdiv", "fdiv")
_define(operator.lshift, "shl", None)
_define(operator.rshift, "ashr", None)
_define(operator.xor, "xor", None)


@intrinsic
def zeros(typing: Any, lanes: Any) -> Any:
    """A vector of float zeros. Here and below, `lanes` is a constant."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(types.float32, lanes.literal_value)
    return vector(lanes), lambda *_: vector.llvm(None)


def build_load(array: Any, lanes: Any, dtype: Any) -> Any:
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(dtype, lanes.literal_value)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored = ir.VectorType(context.get_data_type(array.dtype), vector.lanes)
        pointer = address(context, builder, array, arguments[0], arguments[1], vector.lanes, stored)
        values = builder.load(pointer, typ=stored, align=1)
        if array.dtype == dtype:
            return values
        widen = builder.sext if array.dtype.signed else builder.zext
        if not vector.is_float:
            return widen(values, vector.llvm)
        return builder.sitofp(widen(values, ir.VectorType(_INT, vector.lanes)), vector.llvm)

    return vector(array, types.intp, lanes), build


@intrinsic
def load_floats(typing: Any, array: Any, start: Any, lanes: Any) -> Any:
    """`array[start : start + lanes]`, of float32 or of narrow integers, as floats."""
    return build_load(array, lanes, types.float32)


@intrinsic
def load(typing: Any, array: Any, start: Any, lanes: Any) -> Any:
    """`array[start : start + lanes]`, of float32 or float64, in that type."""
    return build_load(array, lanes, array.dtype)


@intrinsic
def splat(typing: Any, like: Any, number: Any) -> Any:
    """A vector of the type of `like`, with `number` in every lane."""
    return like(like, like.dtype), lambda _, builder, __, values: broadcast(
        builder, like, values[1]
    )


@intrinsic
def widen(typing: Any, vector: Any) -> Any:
    """Convert float lanes to float64."""
    wide = Vector(types.float64, vector.lanes)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return arguments[0] if vector == wide else builder.fpext(arguments[0], wide.llvm)

    return wide(vector), build


@intrinsic
def as_floats(typing: Any, vector: Any) -> Any:
    """Convert integer lanes to float32."""
    floats = Vector(types.float32, vector.lanes)
    return floats(vector), lambda _, builder, __, values: builder.sitofp(values[0], floats.llvm)


@intrinsic
def lane(typing: Any, vector: Any, number: Any) -> Any:
    """`vector[number]`."""
    return vector.dtype(vector, types.intp), lambda _, builder, __, values: builder.extract_element(
        *values
    )


@intrinsic
def if_greater(typing: Any, left: Any, right: Any, chosen: Any, otherwise: Any) -> Any:
    """Lane by lane, `chosen if left > right else otherwise`, for vectors of one float type."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments[:2]), *arguments[2:])

    return left(left, left, left, left), build


# A minimax fit of 2**x from -0.5 to 0.5, within 2e-7; and for float64, the Taylor series.
_EXP2 = {
    32: [1.0, 0.6931469776, 0.2402224209, 0.0555073374, 0.0096715126, 0.0013264727],
    64: [math.log(2) ** power / math.factorial(power) for power in range(13)],
}


@intrinsic
def exp2(typing: Any, vector: Any) -> Any:
    """2**x for lanes up to 100. Very low x is clamped, because denormal numbers are slow."""
    bits = vector.dtype.bitwidth
    mantissa, lowest = (23, -60.0) if bits == 32 else (52, -500.0)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def every(number: float) -> Any:
            return vector.llvm([number] * vector.lanes)

        integers = ir.VectorType(ir.IntType(bits), vector.lanes)
        x = arguments[0]
        x = builder.select(builder.fcmp_ordered(">", x, every(lowest)), x, every(lowest))
        # Adding this rounds x to a whole number, which is then in the lowest bits.
        rounded = builder.fadd(x, magic := every(1.5 * 2**mantissa))
        fraction = builder.fsub(x, builder.fsub(rounded, magic))
        power = every(_EXP2[bits][-1])
        for coefficient in _EXP2[bits][-2::-1]:
            power = builder.fmul(power, fraction, flags=("contract",))
            power = builder.fadd(power, every(coefficient), flags=("contract",))
        exponent = builder.shl(
            builder.bitcast(rounded, integers), integers([mantissa] * vector.lanes)
        )
        return builder.bitcast(builder.add(builder.bitcast(power, integers), exponent), vector.llvm)

    return vector(vector), build


@intrinsic
def load_integers(typing: Any, array: Any, start: Any, lanes: Any) -> Any:
    """`array[start : start + lanes]`, of integers up to 32 bits."""
    return build_load(array, lanes, types.int32)


@intrinsic
def store(typing: Any, array: Any, start: Any, vector: Any) -> Any:
    """Write a vector at `array[start:]`. For a uint8 array, round it and clip it to 0..255."""
    assert array.dtype in (types.uint8, vector.dtype)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = arguments[2]
        if array.dtype == types.uint8:
            if vector.is_float:
                raised = builder.fadd(values, vector.llvm([0.5] * vector.lanes))
                values = builder.fptosi(raised, ir.VectorType(_INT, vector.lanes))
            values = saturate(builder, values, _BYTE, 0, 255)
        write(context, builder, array, arguments[0], arguments[1], vector.lanes, values)

    return types.none(array, types.intp, vector), build


@intrinsic
def low_bits(typing: Any, vector: Any) -> Any:
    """The lowest bit of each integer lane, as a number whose bit 0 is the first lane's."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.trunc(arguments[0], ir.VectorType(ir.IntType(1), vector.lanes))
        return builder.zext(builder.bitcast(bits, ir.IntType(vector.lanes)), _WORD)

    return types.int64(vector), build


@intrinsic
def spread_bits(typing: Any, number: Any, lanes: Any) -> Any:
    """The reverse of `low_bits`: integer lanes of 0 and 1."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(types.int32, lanes.literal_value)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shifted = builder.lshr(
            broadcast(builder, vector, arguments[0]), vector.llvm(list(range(vector.lanes)))
        )
        return builder.and_(shifted, vector.llvm([1] * vector.lanes))

    return vector(types.int32, lanes), build


@intrinsic
def bit_length(typing: Any, vector: Any) -> Any:
    """The bits that the largest integer lane needs, taken as unsigned."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.vector.reduce.or.v{vector.lanes}i32"
        kind = ir.FunctionType(_INT, [vector.llvm])
        used = builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)
        return builder.zext(builder.sub(_INT(32), builder.ctlz(used, ir.IntType(1)(0))), _WORD)

    return types.int64(vector), build


@intrinsic
def join(typing: Any, first: Any, second: Any) -> Any:
    """Concatenate two vectors of equal length."""
    count = 2 * first.lanes

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return shuffle(builder, arguments[0], arguments[1], list(range(count)))

    return Vector(first.dtype, count)(first, first), build


@intrinsic
def halves(typing: Any, vector: Any) -> Any:
    """Split a vector into its two halves."""
    count = vector.lanes // 2
    pair = types.UniTuple(Vector(vector.dtype, count), 2)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = (list(range(start, start + count)) for start in (0, count))
        parts = [shuffle(builder, arguments[0], arguments[0], half) for half in lanes]
        return context.make_tuple(builder, pair, parts)

    return pair(vector), build


@intrinsic
def transpose(typing: Any, square: Any) -> Any:
    """The transpose of a tuple of n vectors with n lanes, where n is a power of two."""
    side = square.count

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, arguments[0])
        # Each round swaps one bit of the row's number with the same bit of the lane's.
        for bit in (1 << power for power in range(side.bit_length() - 1)):
            upper = [side + lane - bit if lane & bit else lane for lane in range(side)]
            lower = [lane + bit for lane in upper]
            rows = [
                shuffle(builder, rows[row & ~bit], rows[row | bit], lower if row & bit else upper)
                for row in range(side)
            ]
        return context.make_tuple(builder, square, rows)

    return square(square), build


@intrinsic
def transpose_tile(
    typing: Any, source: Any, start: Any, pitch: Any, target: Any, first: Any, stride: Any
) -> Any:
    """Transpose 16×16 bytes at `source[start:]`, whose rows are `pitch` apart.

    Row r of the result goes to `target[first + r * stride:]`.
    """
    row_type = ir.VectorType(_BYTE, TILE)
    half = TILE // 2

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows = []
        for row in range(TILE):
            at = builder.add(arguments[1], builder.mul(arguments[2], arguments[2].type(row)))
            pointer = address(context, builder, source, arguments[0], at, TILE, row_type)
            rows.append(builder.load(pointer, typ=row_type, align=1))
        # Interleaving the two halves rotates the bits of (row, column) by one; four times swaps.
        low = [lane + side for lane in range(half) for side in (0, TILE)]
        high = [lane + half for lane in low]
        for _ in range(4):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [shuffle(builder, a, b, lanes) for a, b in pairs for lanes in (low, high)]
        for row, values in enumerate(rows):
            at = builder.add(arguments[4], builder.mul(arguments[5], arguments[5].type(row)))
            write(context, builder, target, arguments[3], at, TILE, values)

    return types.none(source, types.intp, types.intp, target, types.intp, types.intp), build


@intrinsic
def copy(typing: Any, source: Any, start: Any, target: Any, first: Any, count: Any) -> Any:
    """`target[first : first + count] = source[start : start + count]` for bytes, as a memcpy."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        size = arguments[4]
        origin = address(context, builder, source, arguments[0], arguments[1], size, _BYTE)
        goal = address(context, builder, target, arguments[2], arguments[3], size, _BYTE)
        cgutils.raw_memcpy(builder, goal, origin, size, 1)

    return types.none(source, types.intp, target, types.intp, types.intp), build


@intrinsic
def prefetch(typing: Any, array: Any, start: Any) -> Any:
    """Prefetch the cache line of an element of a contiguous array. Any index is safe."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        pointer = builder.bitcast(builder.gep(data, [arguments[1]]), _BYTE.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, _INT(0), _INT(3), _INT(1)])  # To read data, and keep it.

    return types.none(array, types.intp), build


@intrinsic
def unlikely(typing: Any, condition: Any) -> Any:
    """The condition, with a hint to lay the code out for its being false."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bit = arguments[0].type
        expect = builder.module.declare_intrinsic(
            "llvm.expect", [bit], ir.FunctionType(bit, [bit, bit])
        )
        return builder.call(expect, [arguments[0], bit(0)])

    return types.boolean(types.boolean), build


def _load_word(array: Any, order: str) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = address(context, builder, array, arguments[0], arguments[1], 8, _WORD)
        return _in_order(builder, builder.load(pointer, typ=_WORD, align=1), order)

    return types.uint64(array, types.intp), build


@intrinsic
def load_word(typing: Any, array: Any, start: Any) -> Any:
    """Eight bytes of a uint8 array, as a big-endian uint64."""
    return _load_word(array, "big")


@intrinsic
def load_little(typing: Any, array: Any, start: Any) -> Any:
    """Eight bytes of a uint8 array, as a little-endian uint64."""
    return _load_word(array, "little")


@intrinsic
def store_word(typing: Any, array: Any, start: Any, word: Any) -> Any:
    """Write a uint64 as eight big-endian bytes."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = address(context, builder, array, arguments[0], arguments[1], 8, _WORD)
        builder.store(_in_order(builder, arguments[2], "big"), pointer, align=1)

    return types.none(array, types.intp, types.uint64), build


@intrinsic
def holds_bytes(typing: Any, array: Any) -> Any:
    """Whether an array is of uint8. Unlike its `itemsize`, this is a constant to the compiler."""
    answer = array.dtype == types.uint8
    return types.boolean(array), lambda context, *_: context.get_constant(types.boolean, answer)


@intrinsic
def load_as(typing: Any, array: Any, start: Any, dtype: Any) -> Any:
    """Read an unsigned number of this dtype at a byte offset of a uint8 array, as an int."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, size = ir.IntType(dtype.dtype.bitwidth), dtype.dtype.bitwidth // 8
        pointer = address(context, builder, array, arguments[0], arguments[1], size, kind)
        return builder.zext(builder.load(pointer, typ=kind, align=1), _WORD)

    return types.int64(array, types.intp, dtype), build


@intrinsic
def store_number(typing: Any, array: Any, start: Any, number: Any) -> Any:
    """Write a number, in its own dtype, at a byte of a uint8 array."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        size = number.bitwidth // 8
        write(context, builder, array, arguments[0], arguments[1], size, arguments[2])

    return types.none(array, types.intp, number), build
