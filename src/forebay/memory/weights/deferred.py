"""Operators that work element by element, put off until one of their tensors is needed.

An optimiser runs a dozen of them on each parameter, or with `foreach` each on all parameters in
turn. Run at once, every one would be a pass over the disk. So operators that share a tensor join a
queue, which is run a block at a time: each block is read and written once, and a temporary that
nothing refers to any more takes one block. As the next forward pass is what needs the parameter,
that also hides the update's reading and writing behind its arithmetic.

The operators and their order are those that were asked for, so the results are too.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from forebay.memory.weights.storage import Storage

_LONGEST_QUEUE, _MOST_LOCKED = 64, 6


@dataclass(frozen=True, eq=False)
class Operator:
    run: Callable[[dict[Storage, Tensor], slice], Tensor]
    """Takes a block of each operand, and its place among the elements."""
    operands: dict[Storage, bool]
    """With whether each is written."""
    result: Storage | None = None
    overwritten: Storage | None = None
    """An operand whose values are not read."""

    @property
    def storages(self) -> list[Storage]:
        return [*self.operands, *filter(None, [self.result])]


class Queue:
    """Its storages have the same number of elements. After an error, it goes on where it was."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self._block = self._done = 0
        self._values: dict[Storage, Tensor] = {}
        """The current block of each temporary, and of each storage that is locked."""
        self._locks: dict[Storage, contextlib.ExitStack] = {}

    @property
    def is_begun(self) -> bool:
        return bool(self._block or self._done)

    def run(self) -> None:
        last_uses = {each: operator for operator in self.operators for each in operator.storages}
        written = {s for each in self.operators for s, writes in each.operands.items() if writes}
        first = next(iter(last_uses))
        try:
            with torch.no_grad(), torch.autocast(first.weights.device.type, enabled=False):
                while self._block < len(first.blocks):
                    for operator in self.operators[self._done :]:
                        self._run(operator, first.part(self._block), written)
                        self._done += 1
                        for storage in (s for s in operator.storages if last_uses[s] is operator):
                            self._release(storage)
                            if not storage.is_claimed:
                                storage.discard(self._block)
                    self._block, self._done = self._block + 1, 0
        finally:
            for storage in list(self._locks):
                self._release(storage)
        for storage in last_uses:
            storage.pending = None
        self.operators = []

    def _release(self, storage: Storage) -> None:
        self._values.pop(storage, None)
        if storage in self._locks:
            self._locks.pop(storage).close()

    def _run(self, operator: Operator, part: slice, written: set[Storage]) -> None:
        """A block stays locked until its last use, or it might be written to disk in between."""
        others = [storage for storage in self._locks if storage not in operator.operands]
        for storage in others[: max(len(others) + len(operator.operands) - _MOST_LOCKED, 0)]:
            self._release(storage)
        for storage in (each for each in operator.operands if each not in self._values):
            if storage is operator.overwritten:
                storage.discard(self._block)
            lock = self._locks[storage] = contextlib.ExitStack()
            block = storage.locked(self._block, writes=storage in written)
            self._values[storage] = lock.enter_context(block)
        values = operator.run(self._values, part)
        if operator.result and operator.result.is_claimed:
            operator.result.put(self._block, values, is_own=True)
        elif operator.result:
            self._values[operator.result] = values


def put_off(operator: Operator) -> None:
    for storage in operator.storages:
        if storage.pending and storage.pending.is_begun:
            storage.pending.run()
    queue, *others = dict.fromkeys(s.pending for s in operator.storages if s.pending) or [Queue()]
    joining = [*(each for other in others for each in other.operators), operator]
    queue.operators += joining
    for storage in (storage for each in joining for storage in each.storages):
        storage.pending = queue
    if len(queue.operators) >= _LONGEST_QUEUE:
        queue.run()


def catch_up(storage: Storage) -> None:
    if storage.pending:
        storage.pending.run()


def in_blocks(storage: Storage) -> Iterator[Tensor]:
    """Its elements, in pieces that each last until the next is asked for."""
    for block in range(len(storage.blocks)):
        with storage.weights.lock:
            catch_up(storage)
            with storage.locked(block, writes=False) as values:
                yield values
