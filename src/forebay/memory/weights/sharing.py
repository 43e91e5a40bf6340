"""Aliases between pooled and ordinary tensors, which `a.data = b` and `a.set_(b)` make.

A write to either tensor must reach the other, and forebay cannot see writes to the ordinary one.
So the storage uses the ordinary tensor's memory, outside the budget, and moves into the pool when
the last ordinary alias has gone. After `weight.data = new_values`, that is usually at once.
"""

import weakref

import torch
from torch import Tensor

from forebay.memory.layouts import Strided, count_owners
from forebay.memory.weights.deferred import flush, in_blocks, store_casts
from forebay.memory.weights.storage import Storage
from forebay.memory.weights.views import StorageView, is_alias


def storage_shared_with(tensor: Tensor, parent: Storage) -> Storage:
    """Return a storage that is an ordinary tensor's memory, from its first element to its last."""
    weights = parent.weights
    for reference in list(weights.recently_shared):  # A loop may be replacing every weight.
        if earlier := reference():
            stop_sharing(earlier)
    place = Strided.of(tensor)
    storage = Storage(weights, place.span, tensor.dtype, parent.kind, parent)
    _share(storage, Strided(tensor.dtype, (place.span,), (1,), place.offset).view(tensor))
    if place.span == tensor.numel():  # In the pool, a tensor with gaps could only be used whole.
        _allow_return(storage)
    return storage


def _share(storage: Storage, values: Tensor) -> None:
    storage.shared = values
    for block in range(len(storage.blocks)):
        storage.set_block(block, None)


def _allow_return(storage: Storage) -> None:
    """Only if torch owns the memory. A numpy array's may have aliases that torch cannot see."""
    assert storage.shared is not None
    if (memory := storage.shared.untyped_storage()).resizable():
        weights, reference = storage.weights, weakref.ref(storage)
        weights.sharers[memory._cdata] = [*map(weakref.ref, _sharers(storage)), reference]
        weights.recently_shared.append(reference)


def _sharers(storage: Storage) -> list[Storage]:
    """Return the storages that share parts of the same memory, and may move into the pool."""
    values = storage.shared
    assert values is not None
    alive = (ref() for ref in storage.weights.sharers.get(values.untyped_storage()._cdata, ()))
    return [it for it in alive if it and it.shared is not None and is_alias(it.shared, values)]


def stop_sharing(storage: Storage) -> bool:
    """Move a storage into the pool if nothing else is an alias. Returns whether it is there."""
    if (values := storage.shared) is None:
        return True
    sharers = _sharers(storage)
    if storage not in sharers or count_owners(values) > len(sharers):
        return False
    start, stop = values.data_ptr(), values.data_ptr() + storage.nbytes
    for other in sharers:
        assert other.shared is not None
        if other is not storage and start - other.nbytes < other.shared.data_ptr() < stop:
            return False
    storage.fill(values, adopt=True)
    storage.shared = None
    if len(sharers) == 1:
        del storage.weights.sharers[values.untyped_storage()._cdata]
    return True


def ordinary_alias(tensor: StorageView) -> Tensor:
    """Return an ordinary tensor that shares its memory with a pooled one."""
    storage = tensor.stored
    with storage.weights:
        if storage.shared is None:
            store_casts(storage, writes=True)
            flush(storage)
            values = torch.empty(storage.count, dtype=storage.dtype, device=tensor.device)
            for block, part in enumerate(in_blocks(storage)):
                values[storage.part(block)] = part
            _share(storage, values)
            _allow_return(storage)
        assert storage.shared is not None
        start = (
            int(storage.shared.storage_offset()) * storage.dtype.itemsize // tensor.dtype.itemsize
        )
        return tensor.place._replace(offset=start + tensor.place.offset).view(storage.shared)


def is_part_of_flat_buffer(tensor: Tensor) -> bool:
    """Return whether an ordinary tensor is a slice of a larger one, and not of a mapped file."""
    memory = tensor.untyped_storage()
    return memory.resizable() and memory.nbytes() > tensor.nbytes and not tensor.is_meta
