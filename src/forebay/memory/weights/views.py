"""A tensor that has a place in a pooled storage, and no bytes of its own."""

import functools
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from forebay.memory.layouts import Strided
from forebay.memory.unbacked import StoredInBlocks, on_meta
from forebay.memory.weights.storage import Claim, Storage

Order: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...]]
"""A dense tensor's number of elements, its shape, and its long axes from the innermost outwards."""

_REMEMBERED_PLACES = 4096


class StorageView(StoredInBlocks):
    """The part of `tensor.Pooled` that the operators need."""

    claim: Claim
    stored: Storage
    place: Strided
    order: Order | None
    """`None` unless it has each element of its storage once, as that element is stored."""

    def __new__(cls, storage: Storage, place: Strided) -> Self:
        dtype, shape, strides, offset, is_conj, is_neg = place
        device = storage.weights.device
        self: Self = cls._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=device, storage_size=0
        )
        # C++ code that takes the address then raises, or finds no bytes behind it.
        torch._C._set_throw_on_mutable_data_ptr(self)
        if is_conj or is_neg:
            place.set_flags(self)
        order = dense_order(place)
        is_all = order and order[0] == storage.count and dtype == storage.dtype and not offset
        self.claim, self.stored, self.place = storage.claim(), storage, place
        self.order = order if is_all else None
        return self

    def with_new_storage(self, dtype: torch.dtype) -> Self:
        """Return a tensor of this dense tensor's layout, with no values yet."""
        old, place = self.stored, self.place
        storage = Storage(old.weights, old.count, dtype, old.kind, old)
        return type(self)(storage, place if dtype == place.dtype else place._replace(dtype=dtype))


@functools.lru_cache(_REMEMBERED_PLACES)
def dense_order(place: Strided) -> Order | None:
    """Two tensors with equal orders have each element at the same distance from their starts."""
    shape, strides, count = place.shape, place.strides, 1
    axes = sorted((axis for axis, side in enumerate(shape) if side != 1), key=strides.__getitem__)
    for axis in axes:
        if strides[axis] != count:
            return None
        count *= shape[axis]
    is_plain = count > 1 and not (place.is_conj or place.is_neg)
    return (count, tuple(shape), tuple(axes)) if is_plain else None


def elements(tensor: Tensor) -> Tensor:
    """Return a dense tensor's elements as a vector, in the order of its memory."""
    return tensor.as_strided((tensor.numel(),), (1,))


def is_alias(one: Tensor, other: Tensor) -> bool:
    """Return whether two ordinary tensors are views of the same memory."""
    return bool(torch._C._is_alias_of(one, other))  # type: ignore[attr-defined]


def run_view(func: Any, tensor: StorageView, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator that returns views of `tensor`. It needs no values."""
    if tensor.is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(tensor.is_inference()):
            return run_view(func, tensor, args, kwargs)
    storage, kind = tensor.stored, type(tensor)
    find = _places if args or kwargs else _remembered_places
    places = find(func, tensor.place, storage.nbytes, *args, **kwargs)
    if isinstance(places, Strided):
        return kind(storage, places)
    return [kind(storage, place) for place in places]


def _places(
    func: Any, place: Strided, storage_bytes: int, /, *args: Any, **kwargs: Any
) -> Strided | list[Strided]:
    views = func(on_meta(place, storage_bytes), *args, **kwargs)
    return Strided.of(views) if isinstance(views, Tensor) else list(map(Strided.of, views))


_remembered_places = functools.lru_cache(_REMEMBERED_PLACES)(_places)
