"""Run an operator that needs its pooled operands whole.

An operand that the operator may write to is a copy. The blocks that it has changed are put into the
pool afterwards, and replace the old ones only when all of them are there. So an error, from the
operator or from the disk, leaves every pooled operand as it was.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from forebay.errors import UsageError
from forebay.memory.entry import Entry
from forebay.memory.layouts import Strided
from forebay.memory.weights.calls import Call, map_results
from forebay.memory.weights.deferred import flush, store_casts
from forebay.memory.weights.storage import Locks, Storage
from forebay.memory.weights.views import StorageView, is_alias

_COLLECTIVES = ("c10d", "_c10d_functional")


def run_whole(call: Call, written: Iterable[Tensor]) -> Any:
    schema = call.schema
    storages = {tensor.stored: not schema.is_trusted for tensor in call.pooled}
    for tensor in written:
        if isinstance(tensor, StorageView):
            storages[tensor.stored] = True
    nbytes = width = 0
    for storage, writes in storages.items():
        if writes:
            store_casts(storage, writes=True)
        flush(storage)
        nbytes += storage.nbytes
        width = max(width, storage.holder.dtype.itemsize)
    call.pooled[0].stored.weights.require(nbytes, width, f"{schema.name} on these weights")
    with Locks() as locks:
        values = {storage: _gather(storage, locks, writes) for storage, writes in storages.items()}
        real = {id(tensor): tensor.place.view(values[tensor.stored]) for tensor in call.pooled}
        if schema.is_trusted and not schema.written:
            return call.run(real)
        result = _run_to_its_end(call, real)
        if any(Strided.of(real[id(tensor)]) != tensor.place for tensor in call.pooled):
            raise shape_change_error(schema.name)
        _commit({storage: values[storage] for storage, writes in storages.items() if writes})
    return map_results(result, functools.partial(_back_in_pool, call.pooled, real))


def shape_change_error(operator: str) -> UsageError:
    return UsageError(
        f"{operator} would change the shape of a tensor that is in a pool.\n"
        "Use the form that returns a new tensor."
    )


def _gather(storage: Storage, locks: Locks, writes: bool) -> Tensor:
    if len(storage.blocks) == 1 and not (writes or storage.source):
        return locks.block(storage, 0)
    values = locks.scratch(storage)
    for block in range(len(storage.blocks)):
        with Locks() as lock:
            values[storage.part(block)] = lock.block(storage.holder, block)
    return values


def _run_to_its_end(call: Call, real: dict[int, Tensor]) -> Any:
    """A collective goes on in another thread or stream after it has returned, so wait for it."""
    if call.func.namespace not in _COLLECTIVES:
        return call.run(real)
    # To wait for a message to or from one rank could deadlock.
    if call.schema.name == "send":
        return call.run({key: tensor.clone() for key, tensor in real.items()})
    if call.schema.name.startswith(("recv", "irecv")):
        raise UsageError(
            "A message cannot be received into a tensor that is in a pool.\n"
            "Receive into an ordinary tensor, and copy_() that into this one."
        )
    map_results(result := call.run(real), _wait_for)
    return result


def _wait_for(result: Any) -> None:
    if isinstance(result, torch.ScriptObject):
        torch.distributed.Work.unbox(result).wait()
    elif isinstance(result, Tensor):
        torch.ops._c10d_functional.wait_tensor(result)


def _commit(copies: dict[Storage, Tensor]) -> None:
    """Blocks that have not changed stay as they are, so a frozen weight is not written to disk."""
    changed: dict[tuple[Storage, int], Entry] = {}
    try:
        for storage, values in copies.items():
            for block in range(len(storage.blocks)):
                new = values[storage.part(block)]
                with Locks() as lock:
                    old = lock.block(storage, block)
                    is_same = torch.equal(old.view(torch.uint8), new.view(torch.uint8))
                del old
                if not is_same:
                    changed[storage, block] = storage.new_entry(block, new)
    except BaseException:
        for (storage, _), entry in changed.items():
            with (core := storage.weights.core):
                core.free(entry)
        raise
    for (storage, block), entry in changed.items():
        storage.set_block(block, entry)
        storage.writes += 1


def _back_in_pool(operands: list[StorageView], real: dict[int, Tensor], result: Any) -> Any:
    """Replace a result that is an operand, or an alias of one, by a pooled tensor."""
    if type(result) is not Tensor or result.layout != torch.strided:
        return result
    if operand := [each for each in operands if real[id(each)] is result]:
        return operand[0]
    for each in operands:
        if is_alias(result, real[id(each)]):
            return type(each)(each.stored, Strided.of(result))
    return result
