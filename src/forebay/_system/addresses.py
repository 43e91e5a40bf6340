"""Call a kernel, or reach an array, by its address.

numba links a copy of each function into every kernel that calls it, and compiles it there again.
A kernel that could run any transform would take minutes to compile, and its cache would go stale
with every one of them. Called by address, a transform is compiled once, and only if it is used.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import numpy as np
from numba import extending, from_dtype, types
from numba.core import cgutils

from forebay._system.compile_ahead import backlog

Argument: TypeAlias = tuple[type, int]
"""The dtype and the number of axes of a contiguous array. With no axes, it is a number."""


def _signature(arguments: tuple[Argument, ...]) -> tuple[Any, ...]:
    kinds = ((from_dtype(np.dtype(dtype)), axes) for dtype, axes in arguments)
    return tuple(types.Array(kind, axes, "C") if axes else kind for kind, axes in kinds)


@functools.cache
def expect(kernel: Any, *arguments: Argument) -> None:
    """Say that a kernel will be needed, so that another process can compile it meanwhile."""
    backlog.expect(kernel, _signature(arguments))


@functools.cache
def address_of(kernel: Any, *arrays: Argument) -> int:
    """Compile a kernel that returns nothing for these arrays."""
    kinds = _signature(arrays)
    backlog.compile(kernel, kinds)
    compiled = kernel.overloads[kinds]
    assert compiled.signature.return_type == types.none
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def _intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], extending.intrinsic(definition))


@_intrinsic
def call(typing: Any, address: Any, arrays: Any) -> Any:
    """Call what `address_of` compiled for just the types of this tuple of arrays."""
    kinds = tuple(arrays)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        convention = context.call_conv
        kind = convention.get_function_type(types.none, kinds)
        function = builder.inttoptr(arguments[0], kind.as_pointer())
        values = cgutils.unpack_tuple(builder, arguments[1])
        status, _ = convention.call_function(builder, function, types.none, kinds, values)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)

    return types.none(types.int64, arrays), build


@_intrinsic
def pointer(typing: Any, address: Any) -> Any:
    """An address as `numba.carray` takes it."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), build


@_intrinsic
def flat(typing: Any, values: Any) -> Any:
    """View a contiguous array as 1-D. Unlike `ravel`, this needs no reference counting."""
    assert values.layout == "C"
    line = values.copy(ndim=1)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = context.make_array(values)(context, builder, arguments[0])
        made = context.make_array(line)(context, builder)
        size = given.itemsize
        context.populate_array(
            made, data=given.data, shape=[given.nitems], strides=[size], itemsize=size, meminfo=None
        )
        return made._getvalue()

    return line(values), build
