"""What the tensors that have a shape and no memory have in common: pooled and tiled ones."""

import functools
from collections.abc import Hashable
from typing import Any, Protocol

import torch
from torch import Tensor

from forebay.memory.layouts import Strided


class Unbacked(Tensor):
    """A tensor whose values are not at its address."""

    def ordinary_alias(self) -> Tensor:
        """Return an ordinary tensor with these values, and share its memory from now on."""
        raise NotImplementedError


class GradientSum(Protocol):
    """A gradient that is added up a part at a time."""

    def add(self, index: tuple[Any, ...], values: Tensor) -> None: ...

    def result(self) -> Tensor: ...


class StoredInBlocks(Unbacked):
    """What tiles need of a tensor in a pool."""

    def read_part(self, rows: slice, columns: slice) -> Tensor:
        """Return an ordinary copy of a part of a matrix."""
        raise NotImplementedError

    def new_gradient(self) -> GradientSum:
        """Start a matrix's gradient in its pool."""
        raise NotImplementedError

    def revision(self) -> Hashable:
        """Return a value that is different after any write to the tensor."""
        raise NotImplementedError


def on_meta(place: Strided, storage_bytes: int) -> Tensor:
    memory = torch.empty(storage_bytes // place.dtype.itemsize, dtype=place.dtype, device="meta")
    place.set_flags(view := memory.as_strided(place.shape, place.strides, place.offset))
    return view


@functools.cache
def watch_data_assignments() -> torch.library.Library:
    """Make `ordinary.data = unbacked` work. The result must stay alive, which the cache sees to.

    torch copies the null address without calling `__torch_dispatch__`. It first asks one operator
    whether the two tensors are compatible, and there the unbacked one gets real memory. The kernel
    is reached only by tensor subclasses.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(target: Tensor, source: Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            if isinstance(source, Unbacked) and not isinstance(target, Unbacked):
                alias = source.ordinary_alias()
                with torch._C._DisableTorchDispatch():
                    Tensor.data.__set__(source, alias)  # type: ignore[attr-defined]
            return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, is_compatible, "PythonTLSSnapshot")
    return library
