from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from forebay._system.sizes import round_up
from forebay.errors import UsageError

_ALIGNMENT = 64


def storage_bytes(tensor: Tensor) -> Tensor:
    """All of a tensor's storage, with a version counter of its own."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return storage_bytes(tensor)
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return empty.set_(tensor.untyped_storage())


def count_owners(tensor: Tensor) -> int:
    """Return how many tensors share this tensor's memory, itself included."""
    storage = tensor.untyped_storage()  # This object is an owner too.
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


class Strided(NamedTuple):
    """Where a view lies in a storage, and whether torch conjugates or negates it on reading."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Strided":
        geometry = tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return cls(*geometry, tensor.is_conj(), tensor.is_neg())

    @property
    def span(self) -> int:
        """The number of elements from the view's first to its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((side - 1) * step for side, step in steps) if all(self.shape) else 0

    def view(self, buffer: Tensor) -> Tensor:
        view = torch.empty(0, dtype=self.dtype, device=buffer.device)
        view.set_(buffer.untyped_storage(), self.offset, self.shape, self.strides)
        if self.is_conj or self.is_neg:
            self.set_flags(view)
        return view

    def set_flags(self, tensor: Tensor) -> None:
        torch._C._set_conj(tensor, self.is_conj)
        torch._C._set_neg(tensor, self.is_neg)


class Layout:
    """Converts a dense or CSR tensor to one run of bytes, and back."""

    def __init__(self, tensor: Tensor, narrows: bool) -> None:
        if not isinstance(tensor, Tensor):
            raise UsageError(f"A pool holds torch tensors, not a {type(tensor).__name__}.")
        if (
            tensor.layout not in (torch.strided, torch.sparse_csr)
            or tensor.is_quantized
            or tensor.is_meta
            or tensor.is_nested
        ):
            raise UsageError("A pool holds dense and CSR tensors. Convert this one to either.")
        self.shape, self.is_sparse = tensor.shape, tensor.layout == torch.sparse_csr
        self.converts = narrows and tensor.dtype == torch.float64
        self._parts, self.nbytes = [], 0
        for part in self._parts_of(tensor):
            dtype = torch.float32 if self.converts and part.is_floating_point() else part.dtype
            strides = torch.empty_like(part, device="meta").stride()
            start = round_up(self.nbytes, _ALIGNMENT)
            self._parts.append(Strided(dtype, part.shape, strides, start // dtype.itemsize))
            self.nbytes = start + part.numel() * dtype.itemsize

    def _parts_of(self, tensor: Tensor) -> list[Tensor]:
        if not self.is_sparse:
            return [tensor.detach()]
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]

    def is_as_it_lies(self, tensor: Tensor) -> bool:
        """Whether the tensor's storage already has exactly this layout."""
        if self.is_sparse:
            return False
        return [
            Strided.of(tensor)
        ] == self._parts and tensor.untyped_storage().nbytes() == self.nbytes

    def copied(self, tensor: Tensor, allocate: Callable[[int], Tensor]) -> Tensor:
        buffer = allocate(self.nbytes)
        for strided, part in zip(self._parts, self._parts_of(tensor), strict=True):
            strided.view(buffer).copy_(part)
        return buffer

    def take_back(self, tensor: Tensor, buffer: Tensor) -> None:
        """Keep what was written to a view of the buffer, or to a sparse tensor's copy."""
        pairs = list(zip(self._parts, self._parts_of(tensor), strict=True))
        if self.is_sparse and all(strided.shape == part.shape for strided, part in pairs):
            for strided, part in pairs:
                strided.view(buffer).copy_(part)
        elif self.is_sparse or [Strided.of(tensor)] != self._parts:
            raise UsageError(
                "write() cannot change a tensor's shape, strides or number of stored values.\n"
                "Put the result as a new tensor."
            )

    def view(self, buffer: Tensor) -> Tensor:
        parts = [strided.view(buffer) for strided in self._parts]
        if not self.is_sparse:
            return parts[0]
        return torch.sparse_csr_tensor(
            parts[0], parts[1], parts[2], self.shape, check_invariants=False
        )
