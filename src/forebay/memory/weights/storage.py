"""The bytes of a pooled tensor, in blocks that are entries of the pool."""

import functools
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from forebay._system.held_signals import held_signals
from forebay._system.reading import PAGE
from forebay._system.sizes import KIB, format_size
from forebay.errors import BudgetError
from forebay.memory.core import PoolCore
from forebay.memory.entry import Entry, Origin
from forebay.memory.layouts import storage_bytes
from forebay.memory.policies import NEVER
from forebay.memory.pool import Pool
from forebay.memory.quota import block_elements, least_budget

_SMALL_SHARE, _MOST_SMALL_BYTES = 1024, 64 * KIB
_MOST_FRESH = 3
_MOST_EXCESS, _RECENTLY_SHARED = 1.5, 4


class Weights:
    """What the pooled tensors of one pool share.

    `with weights:` surrounds each operator. It keeps other threads out, and makes signals wait.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool, self.core, self.lock = pool, pool._core, threading.RLock()
        self.device, budget = self.core.tiers.device, self.core.budget.nbytes
        self.block_elements = block_elements(budget)
        self.least_bytes = min(max(budget // _SMALL_SHARE, PAGE), _MOST_SMALL_BYTES)
        """A smaller tensor, such as a bias, would cost more to look after than it takes."""
        self.family_numbers = itertools.count()
        self.stalled: weakref.ref[Storage] | None = None
        """A storage whose queue failed while it held copies of ordinary tensors."""
        self.fresh: deque[weakref.ref[Storage]] = deque(maxlen=_MOST_FRESH)
        self.sharers: dict[int, list[weakref.ref[Storage]]] = {}
        """For the memory of each ordinary tensor, the storages that share a part of it."""
        self.recently_shared: deque[weakref.ref[Storage]] = deque(maxlen=_RECENTLY_SHARED)

    def __enter__(self) -> None:
        self.core.refuse_child()
        held_signals.__enter__()
        self.lock.acquire()

    def __exit__(self, *error: object) -> None:
        self.lock.release()
        held_signals.__exit__()

    def can_hold(self, storages: Iterable["Storage"]) -> bool:
        """Return whether an operator can have all of these whole."""
        sizes = [(storage.nbytes, storage.holder.dtype.itemsize) for storage in storages]
        nbytes, widths = zip(*sizes, strict=True)
        return least_budget(sum(nbytes), max(widths)) <= self.core.budget.nbytes

    def require(self, nbytes: int, width: int, what: str) -> None:
        """Raise unless an operator can have `nbytes` of tensors, with elements of up to `width`."""
        least = least_budget(nbytes, width)
        if least > (budget := self.core.budget.nbytes):
            enough = format_size(least, upwards=True)
            raise BudgetError(
                f"A memory budget of {format_size(budget)} is too small for {what}. It needs at "
                f"least {enough}, since an operator has its tensors in memory whole.\n"
                f"Raise the pool's memory= to {enough} or more."
            )


class _Family:
    """A weight and what is made from it, such as its gradient and its optimizer state.

    A member takes the name of one that has died. So the gradient has the same name in each step,
    and the pool can predict its uses.
    """

    def __init__(self, number: int) -> None:
        self._number = number
        self._members: dict[int, weakref.ref[Storage]] = {}

    def name(self, storage: "Storage") -> tuple[int, int]:
        members = self._members
        place = next((place for place, ref in members.items() if ref() is None), len(members))
        members[place] = weakref.ref(storage)
        return self._number, place


class Storage:
    """`count` elements, which are in one of four places.

    - In `blocks`, where a block that has never been written is `None`.
    - Nowhere, if they are those of its `source` in another dtype. They are converted for
      each use, so autocast's copies of the weights are never written to disk.
    - In `fresh`, if they are one of the latest few small results. Most of those are temporaries,
      which are dropped before they would have to enter the pool.
    - In `shared`, a part of an ordinary tensor's memory, for as long as that tensor is an alias.

    All methods need `with weights:`.
    """

    def __init__(
        self,
        weights: Weights,
        count: int,
        dtype: torch.dtype,
        kind: str,
        parent: "Storage | None" = None,
    ) -> None:
        self.weights, self.count, self.dtype, self.kind = weights, count, dtype, kind
        # Several blocks must be copied together for most operators, so a small excess is not cut.
        is_one = count <= _MOST_EXCESS * weights.block_elements
        self._block_elements = max(count, 1) if is_one else weights.block_elements
        self.blocks: list[Entry | None] = [None] * -(-count // self._block_elements)
        self.pending: Any = None
        """The `deferred.Queue` that has operators on it."""
        self.source: Claim | None = None
        """If it is a cast, its claim on the storage that has the values."""
        self.casts: list[weakref.ref[Storage]] = []
        self.writes = 0
        """How many operators have written to it."""
        self.fresh: Tensor | None = None
        self.shared: Tensor | None = None
        self._family: _Family = parent._family if parent else _Family(next(weights.family_numbers))
        self._name: tuple[int, int] | None = None
        self._claim: weakref.ref[Claim] | None = None

    def claim(self) -> "Claim":
        if not (claim := self._claim and self._claim()):
            self._claim = weakref.ref(claim := Claim(self))
        return claim

    @property
    def is_claimed(self) -> bool:
        """Whether a tensor needs it. If none does, only queued operators can still use it."""
        return bool(self._claim and self._claim())

    @property
    def holder(self) -> "Storage":
        """The storage whose blocks have the values: this one, or the source of a cast."""
        return self.source.storage if self.source else self

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def part(self, block: int) -> slice:
        start = block * self._block_elements
        return slice(start, min(start + self._block_elements, self.count))

    def blocks_in(self, start: int, stop: int) -> range:
        """Return the blocks that hold the elements from `start` to `stop`."""
        return range(start // self._block_elements, -(-stop // self._block_elements))

    def _block_bytes(self, block: int) -> int:
        return int((part := self.part(block)).stop - part.start) * self.dtype.itemsize

    def _block_name(self, block: int) -> tuple[int, ...]:
        """Most temporaries never get a block, so a storage is named only with its first."""
        if self._name is None:
            self._name = self._family.name(self)
            self.weights.core.owners.add(self, self.blocks)
        return (*self._name, block)

    def read_from(self, origin: Origin) -> None:
        """Make a new storage stand for bytes of a file."""
        with (core := self.weights.core):
            for block in range(len(self.blocks)):
                start, nbytes = self.part(block).start, self._block_bytes(block)
                shifted = functools.partial(_shifted, origin, start * self.dtype.itemsize)
                name = self._block_name(block)
                self.blocks[block] = core.add_stored(nbytes, shifted, name, self.kind)

    def new_entry(self, block: int, values: Tensor | None = None, *, adopt: bool = False) -> Entry:
        """Add an entry to the pool that can become a block. With `adopt`, it may take over the
        memory of `values`, which nothing else uses."""
        core, nbytes = self.weights.core, self._block_bytes(block)

        def make() -> Tensor:
            if values is not None and adopt and core.prefers_adopting:
                fits = values.untyped_storage().nbytes() == nbytes
                if fits and values.device == core.tiers.device:
                    return storage_bytes(values)
            buffer = core.tiers.allocate(nbytes)
            if values is not None:
                buffer.view(self.dtype).copy_(values)
            return buffer

        with core:
            entry = core.add(nbytes, make, self._block_name(block), self.kind)
            try:
                core.note_use(entry)
            except BaseException:
                core.free(entry)
                raise
        return entry

    def add_locked_block(self, block: int) -> Entry:
        """Give it a block that has no values yet. The lock keeps the pool from saving that."""
        core, nbytes = self.weights.core, self._block_bytes(block)
        make = functools.partial(core.tiers.allocate, nbytes)
        entry = core.add(nbytes, make, self._block_name(block), self.kind, is_locked=True)
        self.blocks[block] = entry
        return entry

    def set_block(self, block: int, entry: Entry | None) -> None:
        """Replace a block, and free the old one. This cannot fail."""
        old, self.blocks[block] = self.blocks[block], entry
        if old:
            with (core := self.weights.core):
                core.free(old)

    def fill(self, values: Tensor, *, adopt: bool = False) -> None:
        """Give a storage without blocks its elements."""
        for block in range(len(self.blocks)):
            self.set_block(block, self.new_entry(block, values[self.part(block)], adopt=adopt))

    def take_result(self, values: Tensor) -> None:
        """Give a new storage the memory of an operator's dense result."""
        weights, self.fresh = self.weights, values
        if self.nbytes > weights.block_elements:  # That is a 64th of the budget.
            self.enter_pool()
            return
        if len(weights.fresh) == _MOST_FRESH and (oldest := weights.fresh[0]()):
            oldest.enter_pool()
        weights.fresh.append(weakref.ref(self))

    def enter_pool(self) -> None:
        if self.fresh is not None:
            self.fill(self.fresh.as_strided((self.count,), (1,)), adopt=True)
            self.fresh = None

    def relabel(self, kind: str) -> None:
        stats = self.weights.core.tiers.stats
        for entry in filter(None, self.blocks if kind != self.kind else ()):
            stats._count(entry.kind, "bytes", -entry.nbytes)
            stats._count(kind, "bytes", entry.nbytes)
            entry.kind = kind
        self.kind = kind


class Claim:
    """Every tensor on a storage holds this."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage


class Locks:
    """A context manager that holds blocks and scratch memory in the top tier until it ends."""

    def __init__(self) -> None:
        self._held: dict[PoolCore, list[Entry]] = {}

    def __enter__(self) -> "Locks":
        return self

    def __exit__(self, *error: object) -> None:
        for core, entries in self._held.items():
            with core:
                for entry in entries:
                    core.unlock(entry)

    def block(
        self, storage: Storage, block: int, *, writes: bool = False, comes_again: bool = False
    ) -> Tensor:
        """Return a block's elements. If it `comes_again` soon, it stays and is not forecast."""
        with (core := storage.weights.core):
            if not (entry := storage.blocks[block]):
                (entry := storage.add_locked_block(block)).holders.clear()
            buffer = core.lock(entry, writes=writes)
            self._held.setdefault(core, []).append(entry)
            if comes_again:
                entry.next_use = -NEVER
            else:
                core.note_use(entry)
        return buffer.view(storage.dtype)

    def scratch(self, like: Storage) -> Tensor:
        """Return room for all of a storage's elements, within the budget."""
        with (core := like.weights.core):
            entry = core.add(like.nbytes, lambda: core.tiers.allocate(like.nbytes), is_locked=True)
            self._held.setdefault(core, []).append(entry)
            core.free(entry)  # That takes effect when it is unlocked.
        assert entry.buffer is not None
        return entry.buffer.view(like.dtype)


def _shifted(origin: Origin, shift: int, start: int, out: Any) -> None:
    origin(shift + start, out)
