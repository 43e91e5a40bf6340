"""Element-wise operators, deferred until one of their tensors is needed.

An optimizer runs a dozen of them on each parameter, or with `foreach` each on all parameters in
turn. Run at once, every one would be a pass over the disk. So operators that share a tensor join a
queue, which is run a block at a time: each block is read and written once, and a temporary that
nothing refers to any more is never stored. Since the next forward pass is what needs the
parameter, the update's reading and writing are also hidden behind that pass's arithmetic.

The operators and their order are those that were asked for, so the results are too. All functions
need `with weights:`, except `in_blocks`.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from forebay.memory.weights.calls import replace_arguments
from forebay.memory.weights.storage import Locks, Storage

_LONGEST_QUEUE = 64
# The sum of the element sizes of the blocks that are locked together: six of float32.
_MOST_LOCKED_WIDTH = 24
# A CPU runs all operators on one piece of a block, which stays in its cache, and then on the next.
_PIECE_ELEMENTS = 1 << 18


@dataclass(eq=False, slots=True)
class Ordinary:
    """The elements of an operand that is not pooled."""

    elements: Tensor


@dataclass(eq=False, slots=True)
class Operator:
    """A call whose tensor arguments have been replaced by storages and by `Ordinary`."""

    func: Any
    args: list[Any]
    kwargs: dict[str, Any]
    storages: dict[Storage, bool]
    """Its operands and its result, with whether each is written."""
    result: Storage | None = None
    overwritten: Storage | None = None
    """The result, or an operand whose old values are not read."""
    ordinary: list[Ordinary] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class _Group:
    """Consecutive operators whose blocks are locked together."""

    operators: list[Operator] = field(default_factory=list)
    locked: dict[Storage, bool] = field(default_factory=dict)
    """With whether each is written. Temporaries are not among them."""
    overwritten: list[Storage] = field(default_factory=list)

    def add(self, operator: Operator, temporaries: set[Storage | None]) -> None:
        self.operators.append(operator)
        for storage, writes in operator.storages.items():
            if storage in temporaries:
                continue
            if storage is operator.overwritten and storage not in self.locked:
                self.overwritten.append(storage)
            self.locked[storage] = writes or self.locked.get(storage, False)


def _is_too_wide(storages: dict[Storage, bool]) -> bool:
    return sum(storage.dtype.itemsize for storage in storages) > _MOST_LOCKED_WIDTH


def _grouped(operators: list[Operator]) -> list[_Group]:
    temporaries = {each.result for each in operators if each.result and not each.result.is_claimed}
    groups = [_Group()]
    for operator in operators:
        groups[0].add(operator, temporaries)  # type: ignore[arg-type]
    if not _is_too_wide(groups[0].locked):
        return groups
    # A temporary may then be used by several groups, so it gets blocks like any other storage.
    groups = [_Group()]
    for operator in operators:
        if groups[-1].operators and _is_too_wide(groups[-1].locked | operator.storages):
            groups.append(_Group())
        groups[-1].add(operator, set())
    return groups


class Queue:
    """Operators on storages with the same number of elements.

    A transfer can only fail while a group's blocks are being locked, before any is changed. After
    that, or after an allocation has failed, the next `run` goes on at the operator that is due.
    """

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self._groups: list[_Group] = []
        self._block = self._group = self._start = self._done = 0
        self._values: dict[int, Tensor] = {}
        """The current piece of each operand and temporary, by the `id` of its argument."""

    @property
    def is_begun(self) -> bool:
        return bool(self._groups)

    def run(self) -> None:
        if torch.is_inference_mode_enabled():  # A temporary may outlast this call, after an error.
            with torch.inference_mode(False):
                self.run()
            return
        groups = self._groups = self._groups or _grouped(self.operators)
        last_uses = {storage: each for each in self.operators for storage in each.storages}
        first = next(iter(last_uses))
        with torch._C._DisableAutocast():
            while self._block < len(first.blocks):
                for group in groups[self._group :]:
                    self._run_group(group, first, last_uses)
                    self._group += 1
                self._block, self._group = self._block + 1, 0
        for storage in last_uses:
            storage.pending = None
        self.operators = []

    def _run_group(self, group: _Group, first: Storage, last_uses: dict[Storage, Operator]) -> None:
        block, part = self._block, first.part(self._block)
        size = part.stop - part.start
        for storage in () if self._start or self._done else group.overwritten:
            if (entry := storage.blocks[block]) and not entry.is_resident:
                storage.set_block(block, None)
        is_cut = len(group.operators) > 1 and first.weights.device.type == "cpu"
        step = _PIECE_ELEMENTS if is_cut else size
        with Locks() as locks:
            blocks = {
                id(storage): locks.block(storage, block, writes=writes)
                for storage, writes in group.locked.items()
            }
            for operator in group.operators:
                for operand in operator.ordinary:
                    blocks[id(operand)] = operand.elements[part]
            while self._start < size:
                start, stop = self._start, self._start + step
                for key, values in blocks.items():
                    self._values[key] = values if step >= size else values[start:stop]
                self._run_piece(group, last_uses)
                self._start, self._done, self._values = stop, 0, {}
        self._start = 0
        for storage in group.locked:
            if not storage.is_claimed and last_uses[storage] in group.operators:
                storage.set_block(block, None)

    def _run_piece(self, group: _Group, last_uses: dict[Storage, Operator]) -> None:
        values = self._values
        for operator in group.operators[self._done :]:
            args, kwargs = replace_arguments(operator.args, operator.kwargs, values)
            result = operator.func(*args, **kwargs)
            if operator.result:
                result = result[0] if type(result) is list else result
                if operator.result in group.locked:
                    values[id(operator.result)].copy_(result)
                else:
                    values[id(operator.result)] = result
            self._done += 1
            for storage in operator.storages:
                if last_uses[storage] is operator:
                    del values[id(storage)]


def defer(operator: Operator) -> Queue:
    """Queue an operator. If this raises, the operator has not been queued."""
    for storage, writes in operator.storages.items():
        if storage.source or (writes and storage.casts):
            store_casts(storage, writes=writes)
    for storage in operator.storages:
        make_room_in_queue(storage)
    joined, joining = None, [operator]
    for storage in operator.storages:
        queue = storage.pending
        if joined is None:
            joined = queue
        elif queue and queue is not joined and queue.operators:
            joining, queue.operators = queue.operators + joining, []
    joined = joined or Queue()
    joined.operators += joining
    for each in joining:
        for storage in each.storages:
            storage.pending = joined
    return joined


def make_room_in_queue(storage: Storage, operators: int = 1) -> None:
    """Run a storage's queue unless it can take so many more operators as it is."""
    queue = storage.pending
    if queue and (queue.is_begun or len(queue.operators) + operators > _LONGEST_QUEUE):
        queue.run()


def store_casts(storage: Storage, *, writes: bool) -> None:
    """Give blocks to a storage that is a cast and, before it is written, to those of its casts."""
    for cast in [storage, *(ref() for ref in (storage.casts if writes else ()))]:
        if cast and (
            claim := cast.source
        ):  # The claim keeps the source's blocks until it is queued.
            cast.source, source = None, claim.storage
            call = torch.ops.aten._to_copy.default, [source], {"dtype": cast.dtype}
            try:
                defer(Operator(*call, {source: False, cast: True}, result=cast, overwritten=cast))
            except BaseException:
                cast.source = claim
                raise
    if writes:
        storage.casts = []


def flush(storage: Storage) -> None:
    """Run the operators that this storage's values wait for."""
    storage.enter_pool()
    if queue := storage.holder.pending:
        queue.run()


def in_blocks(
    storage: Storage, blocks: range | None = None, unfinished: Container[int] = ()
) -> Iterator[Tensor]:
    """Yield a storage's elements in pieces. Each is valid until the storage is next changed.

    The `unfinished` blocks will soon be needed again.
    """
    for block in range(len(storage.blocks)) if blocks is None else blocks:
        with storage.weights, Locks() as locks:
            flush(storage)
            if storage.shared is None:
                values = locks.block(storage.holder, block, comes_again=block in unfinished)
            else:
                values = storage.shared[storage.part(block)]
        yield values.to(storage.dtype)
