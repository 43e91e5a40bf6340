"""Portable vectors for numba kernels. This is the only file that writes LLVM IR.

A vector is any number of float32 lanes. LLVM splits it into the registers that the CPU has, so
the same kernel becomes AVX2, AVX-512 or NEON code. Arrays are one-dimensional and contiguous, and
need no alignment. As with numba's own indexing, accesses are checked only under
`NUMBA_BOUNDSCHECK=1`, which is how the fuzzer runs.

numba's cache does not notice a change to this file: delete the `__pycache__` folders after one.
"""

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

TILE = 16
"""The side of the square of bytes that `transpose_tile` moves."""


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@extending.register_model(_Vector)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def _intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], extending.intrinsic(prefer_literal=True)(definition))


def _address(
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


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(lanes))(lanes))


def _constant(element: Any, lanes: int, value: float) -> Any:
    return ir.VectorType(element, lanes)([value] * lanes)


def _big_endian(builder: Any, word: Any) -> Any:
    return builder.bswap(word) if sys.byteorder == "little" else word


@_intrinsic
def zeros(typing: Any, lanes: Any) -> Any:
    """A vector of zeros. `lanes` is a constant."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _constant(_FLOAT, lanes.literal_value, 0.0)

    return _Vector(lanes.literal_value)(lanes), build


@_intrinsic
def load(typing: Any, array: Any, start: Any, lanes: Any) -> Any:
    """`array[start : start + lanes]` of a uint8 or float32 array, as a vector."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    count = lanes.literal_value

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored = ir.VectorType(context.get_data_type(array.dtype), count)
        pointer = _address(context, builder, array, arguments[0], arguments[1], count, stored)
        values = builder.load(pointer, typ=stored, align=1)
        if array.dtype == types.float32:
            return values
        widened = builder.zext(values, ir.VectorType(_INT, count))
        return builder.sitofp(widened, ir.VectorType(_FLOAT, count))

    return _Vector(count)(array, types.intp, lanes), build


@_intrinsic
def store(typing: Any, array: Any, start: Any, vector: Any) -> Any:
    """Write a vector at `array[start:]`. For a uint8 array, round it and clip it to 0..255."""
    count = vector.lanes

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = arguments[2]
        if array.dtype == types.uint8:
            values = builder.fadd(values, _constant(_FLOAT, count, 0.5))
            values = builder.fptosi(values, ir.VectorType(_INT, count))
            for beyond, limit in (("<", 0), (">", 255)):
                bound = _constant(_INT, count, limit)
                values = builder.select(builder.icmp_signed(beyond, values, bound), bound, values)
            values = builder.trunc(values, ir.VectorType(_BYTE, count))
        pointer = _address(context, builder, array, arguments[0], arguments[1], count, values.type)
        builder.store(values, pointer, align=1)

    return types.none(array, types.intp, vector), build


@_intrinsic
def multiply_add(typing: Any, vector: Any, factor: Any, total: Any) -> Any:
    """`vector * factor + total`, where `factor` is one number."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, scalar, addend = arguments
        first_lane = builder.insert_element(values, scalar, _INT(0))
        factors = _shuffle(builder, first_lane, first_lane, [0] * vector.lanes)
        product = builder.fmul(values, factors, flags=("contract",))
        return builder.fadd(product, addend, flags=("contract",))

    return vector(vector, types.float32, vector), build


@_intrinsic
def join(typing: Any, first: Any, second: Any) -> Any:
    """The lanes of two equally long vectors, one after the other."""
    count = 2 * first.lanes

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _shuffle(builder, arguments[0], arguments[1], list(range(count)))

    return _Vector(count)(first, first), build


@_intrinsic
def transpose_tile(
    typing: Any, source: Any, start: Any, target: Any, first: Any, stride: Any
) -> Any:
    """Transpose 16×16 bytes at `source[start:]`. Row r goes to `target[first + r * stride:]`."""
    row_type = ir.VectorType(_BYTE, TILE)
    half = TILE // 2

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows = []
        for row in range(TILE):
            at = builder.add(arguments[1], arguments[1].type(row * TILE))
            pointer = _address(context, builder, source, arguments[0], at, TILE, row_type)
            rows.append(builder.load(pointer, typ=row_type, align=1))
        # Interleaving the two halves rotates the bits of (row, column) by one; four times swaps.
        low = [lane + side for lane in range(half) for side in (0, TILE)]
        high = [lane + half for lane in low]
        for _ in range(4):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [_shuffle(builder, a, b, lanes) for a, b in pairs for lanes in (low, high)]
        for row, values in enumerate(rows):
            at = builder.add(arguments[3], builder.mul(arguments[4], arguments[4].type(row)))
            pointer = _address(context, builder, target, arguments[2], at, TILE, row_type)
            builder.store(values, pointer, align=1)

    return types.none(source, types.intp, target, types.intp, types.intp), build


@_intrinsic
def copy(typing: Any, source: Any, start: Any, target: Any, first: Any, count: Any) -> Any:
    """`target[first : first + count] = source[start : start + count]` for bytes, as a memcpy."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        size = arguments[4]
        origin = _address(context, builder, source, arguments[0], arguments[1], size, _BYTE)
        goal = _address(context, builder, target, arguments[2], arguments[3], size, _BYTE)
        cgutils.raw_memcpy(builder, goal, origin, size, 1)

    return types.none(source, types.intp, target, types.intp, types.intp), build


@_intrinsic
def load_word(typing: Any, array: Any, start: Any) -> Any:
    """Eight bytes of a uint8 array, as a big-endian uint64."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _address(context, builder, array, arguments[0], arguments[1], 8, _WORD)
        return _big_endian(builder, builder.load(pointer, typ=_WORD, align=1))

    return types.uint64(array, types.intp), build


@_intrinsic
def store_word(typing: Any, array: Any, start: Any, word: Any) -> Any:
    """Write a uint64 as eight big-endian bytes."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _address(context, builder, array, arguments[0], arguments[1], 8, _WORD)
        builder.store(_big_endian(builder, arguments[2]), pointer, align=1)

    return types.none(array, types.intp, types.uint64), build
