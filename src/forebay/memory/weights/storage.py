"""The bytes of a pooled tensor, in blocks that are entries of the pool."""

import contextlib
import functools
import itertools
import math
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from forebay._system.reading import PAGE
from forebay._system.sizes import KIB, format_size
from forebay.errors import BudgetError
from forebay.memory.entry import Entry, Origin
from forebay.memory.layouts import Strided, storage_bytes
from forebay.memory.pool import Pool

# A block of float32 is a sixteenth of the budget, so Adam's operands fit beside those of the next.
_BUDGET_BYTES_AN_ELEMENT = 64
_ALIGNED_ELEMENTS = KIB
_LEAST_BUDGET = _BUDGET_BYTES_AN_ELEMENT * _ALIGNED_ELEMENTS
_SMALL_SHARE, _MOST_SMALL_BYTES = 1024, 64 * KIB


class Weights:
    """What the pooled tensors of one pool share. `lock` is held for each operator."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self.core, self._lock = pool, pool._core, threading.RLock()
        self.device, budget = self.core.tiers.device, self.core.budget.nbytes
        self.block_elements = max(budget // _LEAST_BUDGET, 1) * _ALIGNED_ELEMENTS
        self.least_bytes = min(max(budget // _SMALL_SHARE, PAGE), _MOST_SMALL_BYTES)
        """A smaller tensor, such as a bias, would cost more to look after than it takes."""
        self._roots = itertools.count()
        self._living: weakref.WeakValueDictionary[Any, Storage] = weakref.WeakValueDictionary()

    @property
    def lock(self) -> contextlib.AbstractContextManager[bool]:
        self.core.refuse_child()
        return self._lock

    def name(self, storage: "Storage", parent: "Storage | None") -> tuple[int, int]:
        """What is made from a weight in each step gets the same name, so uses are predicted."""
        root = next(self._roots) if parent is None else parent.name[0]
        name = next((root, n) for n in itertools.count() if (root, n) not in self._living)
        self._living[name] = storage
        return name

    def require(self, sizes: Iterable[tuple[int, int]], what: str) -> None:
        """Raise unless an operator can have tensors of these numbers of elements and widths."""
        sizes, budget = list(sizes), self.core.budget.nbytes
        # Beside them, a block is on its way into one of them.
        rest = 1 - max(width for _, width in sizes) / _BUDGET_BYTES_AN_ELEMENT
        least = max(math.ceil(sum(count * width for count, width in sizes) / rest), _LEAST_BUDGET)
        if least > budget:
            enough = format_size(least, upwards=True)
            raise BudgetError(
                f"A memory budget of {format_size(budget)} is too small for {what}. It needs at "
                f"least {enough}, since an operator has its tensors in memory whole.\n"
                f"Raise the pool's memory= to {enough} or more."
            )


class Storage:
    """`count` elements. A block that has never been written is `None`."""

    def __init__(
        self,
        weights: Weights,
        count: int,
        dtype: torch.dtype,
        kind: str,
        parent: "Storage | None" = None,
    ) -> None:
        self.weights, self.count, self.dtype, self.kind = weights, count, dtype, kind
        self.blocks: list[Entry | None] = [None] * -(-count // weights.block_elements)
        self.name = weights.name(self, parent)
        self.pending: Any = None
        """The `deferred.Queue` that has operators on it."""
        self._claim: Any = lambda: None

    def claim(self) -> "Claim":
        if (claim := self._claim()) is None:
            self._claim = weakref.ref(claim := Claim(self))
        return claim  # type: ignore[no-any-return]

    @property
    def is_claimed(self) -> bool:
        """If not, only operators that were put off can still use it."""
        return self._claim() is not None

    def part(self, block: int) -> slice:
        start = block * self.weights.block_elements
        return slice(start, min(start + self.weights.block_elements, self.count))

    def _nbytes(self, block: int) -> int:
        return int((part := self.part(block)).stop - part.start) * self.dtype.itemsize

    def flat(self, buffer: Tensor) -> Tensor:
        return Strided(self.dtype, (len(buffer) // self.dtype.itemsize,), (1,), 0).view(buffer)

    def read_from(self, origin: Origin) -> None:
        """Stand for these bytes of a file."""
        core = self.weights.core
        with core.guard():
            for block in range(len(self.blocks)):
                self.discard(block)
                own = functools.partial(
                    _shifted, origin, self.part(block).start * self.dtype.itemsize
                )
                name = *self.name, block
                self.blocks[block] = core.add_stored(self._nbytes(block), own, name, self.kind)

    def discard(self, block: int) -> None:
        entry, self.blocks[block] = self.blocks[block], None
        if entry:
            self.weights.core.abandon(entry)

    def put(self, block: int, values: Tensor | None = None, *, is_own: bool = False) -> Entry:
        """Replace a block. If nothing else uses `values`, their memory may be taken over."""
        core, nbytes = self.weights.core, self._nbytes(block)

        def make() -> Tensor:
            if values is not None and is_own and not core.tiers.unified:
                fits = values.untyped_storage().nbytes() == nbytes
                if fits and values.device == core.tiers.device:
                    return storage_bytes(values)
            buffer = core.tiers.allocate(nbytes)
            if values is not None:
                self.flat(buffer).copy_(values)
            return buffer

        self.discard(block)
        with core.guard():
            entry = self.blocks[block] = core.add(nbytes, make, (*self.name, block), self.kind)
            core.policy.used(entry)
            core.policy.offer(entry)
            core.follow_forecast()
        return entry

    @contextlib.contextmanager
    def locked(self, block: int, *, writes: bool) -> Iterator[Tensor]:
        """A block's elements."""
        core, entry = self.weights.core, self.blocks[block] or self.put(block)
        with core.guard():
            buffer = core.lock(entry, writes=writes)
        try:
            with core.guard():
                core.policy.used(entry)
                core.follow_forecast()
            yield self.flat(buffer)
        finally:
            with core.guard():
                core.unlock(entry)

    @contextlib.contextmanager
    def whole(self, *, writes: bool) -> Iterator[Tensor]:
        """All its elements. Several blocks are copied together, within the budget."""
        if len(self.blocks) == 1:
            with self.locked(0, writes=writes) as values:
                yield values
            return
        core, nbytes = self.weights.core, self.count * self.dtype.itemsize
        with core.guard():
            entry = core.add(nbytes, lambda: core.tiers.allocate(nbytes), is_locked=True)
        try:
            assert entry.buffer is not None
            values = self.flat(entry.buffer)
            for block in range(len(self.blocks)):
                with self.locked(block, writes=False) as own:
                    values[self.part(block)] = own
            yield values
            for block in range(len(self.blocks) if writes else 0):
                self.put(block, values[self.part(block)])
        finally:
            with core.guard():
                core.free(entry)
                core.unlock(entry)

    def relabel(self, kind: str) -> None:
        stats = self.weights.core.tiers.stats
        for entry in filter(None, self.blocks if kind != self.kind else ()):
            stats._count(entry.kind, "bytes", -entry.nbytes)
            stats._count(kind, "bytes", entry.nbytes)
            entry.kind = kind
        self.kind = kind

    def __del__(self) -> None:
        for block in range(len(self.blocks)):
            self.discard(block)


class Claim:
    """Every tensor on a storage holds this."""

    __slots__ = ("__weakref__", "storage")

    def __init__(self, storage: Storage) -> None:
        self.storage = storage


def _shifted(origin: Origin, shift: int, start: int, out: Any) -> None:
    origin(shift + start, out)
