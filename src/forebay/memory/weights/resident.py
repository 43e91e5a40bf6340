"""Run an operator at once on its operands' memory, while everything has always fitted in the pool.

Queues, locks and forecasts exist to save transfers. Without transfers they would more than double
the time that Python takes for each operator. One call of a kernel needs no protection either: a
signal cannot interrupt it, and an element-wise kernel raises before it writes.
"""

from typing import Any

from torch import Tensor

from forebay._system.held_signals import held_signals
from forebay.memory.entry import Entry
from forebay.memory.layouts import Strided
from forebay.memory.weights.calls import Call
from forebay.memory.weights.views import StorageView


def run_resident(call: Call, written: list[Any], *, is_elementwise: bool) -> Any:
    """Run an operator that could be deferred or that only reads, or return `NotImplemented`."""
    first = call.pooled[0]
    weights = first.stored.weights
    if not (core := weights.core).has_room_to_spare or core.is_inherited:
        return NotImplemented
    real: dict[int, Tensor] = {}
    with weights.lock, core.mutex:
        for tensor in call.pooled:
            storage = tensor.stored
            if (fresh := storage.fresh) is not None:
                real[id(tensor)] = tensor.place.view(fresh)
                continue
            entry = storage.blocks[0] if len(storage.blocks) == 1 else None
            if not entry or storage.pending or storage.weights is not weights:
                return NotImplemented
            if (buffer := core.peek(entry)) is None:
                return NotImplemented
            real[id(tensor)] = _view(entry, buffer, tensor.place)
        if written:
            return _write(call, written, real)
    result = call.run(real)
    if not is_elementwise:
        return result
    values = result[0] if call.schema.takes_lists else result
    pooled = first.with_new_storage(values.dtype)
    with weights:
        pooled.stored.take_result(values)
    return call.shaped_result(pooled)


def _view(entry: Entry, buffer: Tensor, place: Strided) -> Tensor:
    if entry.view and entry.view[0] == place:
        return entry.view[1]
    view = place.view(buffer)
    if not view.is_inference():
        entry.view = place, view
    return view


def _write(call: Call, written: list[StorageView], real: dict[int, Tensor]) -> Any:
    """The caller holds the pool's lock, so no other thread copies a block out meanwhile."""
    for target in written:
        entry = target.stored.blocks[0]
        if target.stored.casts or (entry and entry.is_clean):
            return NotImplemented
    if (tiers := written[0].stored.weights.core.tiers).streams:
        with held_signals:  # A later copy from the GPU must wait for the kernel.
            call.run(real)
            for entry in filter(None, (target.stored.blocks[0] for target in written)):
                tiers.mark(entry)
    else:
        call.run(real)
    return call.shaped_result(written[0])
