"""Let `torch.save` write pooled tensors as ordinary ones, with only one of them in RAM at a time.

It pickles every tensor first, and then writes their storages in turn, calling `cpu()` on each that
is elsewhere. So it gets a storage with no bytes, whose `cpu()` reads them from the pool. One that
is large for the budget goes through a temporary file.
"""

import functools
import mmap
import tempfile
import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from forebay._system.atomic import writing
from forebay._system.scratch_file import default_folder
from forebay.memory.layouts import Strided
from forebay.memory.weights.deferred import in_blocks
from forebay.memory.weights.storage import Claim, Storage

_FIRST_PRIORITY = 1
_COPIED_SHARE = 4
_of_claims: weakref.WeakValueDictionary[Claim, "_Unread"] = weakref.WeakValueDictionary()


class _Unread(torch.UntypedStorage):
    """A storage without bytes, which reads them from the pool when it is written."""

    claim: Claim

    def cpu(self) -> torch.UntypedStorage:
        storage = self.claim.storage
        if storage.nbytes > storage.weights.core.budget.nbytes // _COPIED_SHARE:
            return _mapped_copy(storage).untyped_storage()
        values = torch.empty(storage.count, dtype=storage.dtype, device="cpu")
        for block, part in enumerate(in_blocks(storage)):
            values[storage.part(block)] = part
        return values.untyped_storage()

    def _write_file(self, *args: Any) -> None:
        """For `pickle`, which takes torch's older format."""
        self.cpu()._write_file(*args)


def _mapped_copy(storage: Storage) -> Tensor:
    """Return the bytes at one address, in pages that the system can drop when memory is short."""
    folder = storage.weights.core.tiers.spill._folder or default_folder()
    with writing(folder), tempfile.TemporaryFile(dir=folder) as file:
        for part in in_blocks(storage):
            file.write(part.cpu().view(torch.uint8).numpy().data)
        file.flush()
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=torch.uint8)


@functools.cache
def _register() -> None:
    torch.serialization.register_package(
        _FIRST_PRIORITY,
        lambda saved: "cpu" if isinstance(saved, _Unread) else None,
        lambda *_: None,
    )


def reduced(tensor: Tensor, claim: Claim) -> tuple[Any, ...]:
    """As `__reduce_ex__` gives it. Tensors that share a storage share it in the file too."""
    _register()
    if (unread := _of_claims.get(claim)) is None:
        nbytes = claim.storage.count * claim.storage.dtype.itemsize
        unread = _of_claims[claim] = _Unread(nbytes, device="meta")  # type: ignore[no-untyped-call]
        unread.claim = claim
    place = Strided.of(tensor)
    typed = torch.TypedStorage(wrap_storage=unread, dtype=place.dtype, _internal=True)
    layout = place.offset, tuple(place.shape), place.strides
    return torch._utils._rebuild_tensor_v2, (typed, *layout, tensor.requires_grad, OrderedDict())
