"""Manage a pool's top tier: eviction, locks and prefetching.

One lock guards every entry, and is released around each transfer, during which the entry is `busy`.
A transfer that someone waits for runs on that thread, so its error reaches them. A background one
that fails changes nothing, and is tried again when it is really needed. Signals wait while a thread
is in the pool, so the only exceptions are those of transfers and allocations.
"""

import contextlib
import functools
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from forebay._system import pools
from forebay._system.arrays import prefer_huge_pages, return_freed_memory
from forebay._system.held_signals import held_signals
from forebay._system.sizes import MIB
from forebay.errors import BudgetError, UsageError
from forebay.memory.budget import Budget
from forebay.memory.entry import Entry, Origin
from forebay.memory.owners import Owners
from forebay.memory.policies import NEVER, Policy
from forebay.memory.quota import Quota
from forebay.memory.spill import DiskLimitError
from forebay.memory.tiers import Tiers

LOCK_TIMEOUT_SECONDS = 10.0
"""How long to wait for a lock that another thread holds."""

_PREFETCH_SHARE, _MOST_PREFETCH_BYTES = 3, 256 * MIB


@functools.cache
def _living_cores() -> "weakref.WeakSet[PoolCore]":
    cores = weakref.WeakSet[PoolCore]()

    def mark_inherited() -> None:
        for core in cores:
            core.is_inherited = True

    os.register_at_fork(after_in_child=mark_inherited)
    return cores


class PoolCore:
    """What a `Pool`, its handles and its tensors share.

    Most methods need the lock, which `with core:` takes.
    """

    def __init__(self, budget: Budget, tiers: Tiers, policy: Policy) -> None:
        self.tiers, self.policy, self.budget = tiers, policy, budget
        tiers.stats._process.budget = budget.nbytes
        self._quota = Quota(budget, tiers, self._give_way)
        self.mutex = threading.Lock()
        self._changed = threading.Condition(self.mutex)
        # Separate threads, so that an urgent read does not queue behind writes.
        self._readers, self._writers = (ThreadPoolExecutor(2, "forebay-pool") for _ in "rw")
        self._entries: dict[int, Entry] = {}
        self.owners = Owners(self.sweep)
        self._numbers = itertools.count()
        self._transfers = self._making_room = self._cleaning_bytes = 0
        self.is_inherited = False
        """A forked child shares the spill file, has no workers, and may find any lock taken."""
        _living_cores().add(self)
        self._waiting_threads: set[int] = set()
        """The threads that wait for room."""
        self.addresses: set[int] = set()
        """The buffers' addresses, so that no storage is adopted twice."""
        self.is_closed = self._has_evicted = False

    def refuse_child(self) -> None:
        """Raise in a forked child. Call this before taking any lock."""
        if self.is_inherited:
            raise UsageError(
                "This pool was made before a fork, and only the parent process can use it.\n"
                "Make the Pool or fb.offload in the child, or give the child ordinary tensors."
            )

    def __enter__(self) -> None:
        self.refuse_child()
        held_signals.__enter__()
        self.mutex.acquire()
        if self.owners.dead:
            self._free_orphans()

    def __exit__(self, *error: object) -> None:
        self.mutex.release()
        held_signals.__exit__()

    def _free_orphans(self) -> None:
        for entry in self.owners.orphans():
            self.free(entry)

    def sweep(self) -> bool:
        """Free the entries whose owners are gone. Returns whether the pool is still open."""
        if self.owners.dead and not self.is_inherited:
            with self:
                pass
        return not self.is_closed

    def finish_freeing(self) -> None:
        """Wait until each freed entry has left the pool, which a background transfer delays."""
        with self:
            freed = [entry for entry in self._entries.values() if entry.is_freed]
            self._changed.wait_for(lambda: not any(entry.busy for entry in freed))

    @contextlib.contextmanager
    def _transferring(self, entry: Entry) -> Iterator[None]:
        """Release the lock while a busy entry is transferred, and then clear `busy`."""
        self.mutex.release()
        try:
            yield
        finally:
            self.mutex.acquire()
            entry.busy, self._transfers = False, self._transfers - 1
            self._changed.notify_all()

    def _make_busy(self, entry: Entry) -> None:
        entry.busy, self._transfers = True, self._transfers + 1

    @contextlib.contextmanager
    def _waiting(self, nbytes: int) -> Iterator[None]:
        started, self._making_room = time.perf_counter(), self._making_room + 1
        try:
            yield
        finally:
            self._making_room -= 1
        self.tiers.stats._add("wait", nbytes, seconds := time.perf_counter() - started)
        pools.add_wait(seconds)

    def free(self, entry: Entry) -> None:
        """Free an entry. If it is busy or locked, whoever ends that state calls this again."""
        entry.is_freed = True
        if not (entry.busy or entry.holders) and entry.number in self._entries:
            del self._entries[entry.number]
            self.policy.predicted.pop(entry, None)
            if self.policy.named.get(entry.name) is entry:
                del self.policy.named[entry.name]
            self.tiers.stats._count(entry.kind, "bytes", -entry.nbytes)
            if entry.buffer is not None:
                self._drop(entry)
            self.tiers.forget(entry)

    def _drop(self, entry: Entry) -> None:
        self.policy.withdraw(entry)
        self._quota.charge(-entry.nbytes)
        assert entry.buffer is not None
        self.addresses.discard(entry.buffer.data_ptr())
        entry.buffer, entry.view, entry.is_prefetched = None, None, False
        self._changed.notify_all()

    def _evict(self, entry: Entry) -> None:
        if entry.buffer is not None and not self.tiers.streams:
            prefer_huge_pages(entry.buffer.data_ptr(), entry.nbytes)
        self._drop(entry)
        self._quota.has_spilled = self._has_evicted = True
        self.tiers.stats._add("evict", entry.nbytes)
        self._quota.trim_heap(entry.nbytes)

    @property
    def prefers_adopting(self) -> bool:
        """Whether to take a tensor's memory over, and not copy it.

        An evicted block of the heap has to be trimmed, and its pages cost more to get back than a
        copy does. A copy's block is used again, and so is the heap's.
        """
        return not self.tiers.unified and bool(self.tiers.streams or not self._has_evicted)

    @property
    def has_room_to_spare(self) -> bool:
        """Whether nothing has been evicted, and a part of the budget is still free."""
        return not self._has_evicted and self._quota.has_room_to_spare

    def can_hold(self, nbytes: int) -> bool:
        return self._quota.can_hold(nbytes)

    def _make_room(self, nbytes: int) -> bool:
        """Evict until `nbytes` more fit. Returns whether the pool's state may have changed."""
        if not self._quota.lacking(nbytes):
            return False
        deadline, asked, has_changed = time.monotonic() + LOCK_TIMEOUT_SECONDS, False, False
        with self._waiting(nbytes):
            while lacking := self._quota.lacking(nbytes):
                victim = next(self.policy.victims(lacking), None) if self.can_hold(nbytes) else None
                if victim is not None:
                    self._push_out(victim)
                elif not (lacking := self._quota.lacking(nbytes, for_operator=False)):
                    break
                elif not asked:
                    asked = True
                    self._quota.reservation.ask_others(lacking)
                elif self._transfers or (self._is_held_by_others() and time.monotonic() < deadline):
                    self._waiting_threads.add(threading.get_ident())
                    self._changed.wait(0.1)
                    self._waiting_threads.discard(threading.get_ident())
                else:
                    locks = " Or release some locks." if self.can_hold(nbytes) else ""
                    raise self._out_of_memory(nbytes, f"Raise memory=.{locks}")
                has_changed = True
        return has_changed

    def leave_free(self, nbytes: int) -> None:
        """Keep so many bytes of the budget for the running operator. This needs no lock."""
        self._quota.leave_free(nbytes)

    def make_room_for_operator(self) -> None:
        """Evict now what `leave_free` would have evicted at the pool's next use, and keep the
        heap from growing with the operator's freed tensors."""
        if not self.is_closed:
            with self:
                self._make_room(0)
                self._quota.charge(0)
                self._quota.trim_heap(MIB)

    def _push_out(self, victim: Entry) -> None:
        """Take one step towards evicting `victim`. Any state may change during the call."""
        if victim.busy:
            self._changed.wait()
        elif victim.is_clean:
            self._evict(victim)
        else:
            self._make_busy(victim)
            self._clean(victim, needed=True)

    def _is_held_by_others(self) -> bool:
        holders = {thread for entry in self._entries.values() for thread in entry.holders}
        return bool(holders - self._waiting_threads - {threading.get_ident()})

    def _clean(self, entry: Entry, *, needed: bool = False, buffer: Tensor | None = None) -> None:
        source = entry.buffer if buffer is None else buffer
        assert source is not None
        self._cleaning_bytes += entry.nbytes
        self.tiers.drop_spare_shadows(self._cleaning_bytes)
        try:
            with self._transferring(entry):
                copies = self.tiers.save(entry, source)
            entry.shadow, entry.spilled = copies
        except DiskLimitError as error:
            spare = [e for e in self._entries.values() if e.spilled and e.holders and not e.busy]
            spare += [e for e in self.policy.victims(0) if e.spilled and not e.busy]
            if needed and not spare and not self._transfers:
                remedy = f"The spill file is full too: {error}. Raise disk= or memory=."
                raise self._out_of_memory(entry.nbytes, remedy) from None
            for resident in spare if needed else ():
                self.tiers.forget(resident)
        finally:
            self._cleaning_bytes -= entry.nbytes
            if entry.is_freed:
                self.free(entry)

    def _out_of_memory(self, nbytes: int, remedy: str) -> BudgetError:
        return self._quota.out_of_memory(nbytes, remedy, self._entries.values())

    def _give_way(self, nbytes: int) -> None:
        """Hand memory back for another part of the budget that cannot do without it."""
        with held_signals:
            if self.is_inherited or not self.mutex.acquire(timeout=1):
                return
            try:
                self._free_orphans()
                while self._quota.spare < nbytes and (
                    victim := next(self.policy.victims(nbytes), None)
                ):
                    self._push_out(victim)
                self._quota.shrink(nbytes)
            finally:
                self.mutex.release()

    def check(self, entry: Entry | None = None) -> None:
        self.refuse_child()
        if self.is_closed or (entry and entry.is_freed):
            raise UsageError("This pool is closed." if self.is_closed else "This tensor was freed.")

    def _new_entry(self, nbytes: int, name: Hashable, kind: str) -> Entry:
        self.check()
        number = next(self._numbers)
        return Entry(number, nbytes, number if name is None else name, kind)

    def _keep(self, entry: Entry) -> Entry:
        self._entries[entry.number] = self.policy.named[entry.name] = entry
        self.tiers.stats._count(entry.kind, "bytes", entry.nbytes)
        return entry

    def add_stored(self, nbytes: int, origin: Origin, name: Hashable, kind: str) -> Entry:
        """Add an entry whose bytes are in a file. They are spilled only once they change."""
        entry = self._new_entry(nbytes, name, kind)
        entry.origin, self._quota.has_spilled = origin, True
        return self._keep(entry)

    def add(
        self,
        nbytes: int,
        make: Callable[[], Tensor],
        name: Hashable = None,
        kind: str = "other",
        *,
        saved_at: int = 0,
        is_locked: bool = False,
        fill: Callable[[Tensor], None] | None = None,
    ) -> Entry:
        """Add an entry. `make` is called for its bytes once there is room.

        `fill` then writes to them without the lock, since a copy may wait for a GPU's queue.
        `saved_at` counts autograd's saves. Those are needed in reverse, and may be of any size.
        """
        entry = self._new_entry(nbytes, name, kind)
        self.tiers.warn_if_full()  # A filter may turn the warning into an exception.
        if saved_at and not self.can_hold(nbytes):
            assert fill is None
            buffer = make()
            self.tiers.mark(entry)
            with self._waiting(nbytes):
                while not entry.is_clean:
                    self._make_busy(entry)
                    self._clean(entry, needed=True, buffer=buffer)
            self._quota.trim_heap(nbytes)
        else:
            was_full = self._make_room(nbytes)
            entry.buffer = make()
            self.addresses.add(entry.buffer.data_ptr())
            self._quota.charge(nbytes)
            if fill:
                self._fill(entry, fill)
            self.tiers.mark(entry)
            self.policy.arrived(entry)
            entry.next_use = -saved_at or entry.next_use
            if is_locked:
                entry.holders.append(threading.get_ident())
            else:
                self.policy.offer(entry)
            self._quota.trim_heap(nbytes)
            if was_full and saved_at:  # All but the last few of a forward pass will have to go.
                self._write_ahead(nbytes, min(4 * nbytes, self._quota.reservation.nbytes * 2 // 3))
            elif was_full:
                self._write_ahead(nbytes, min(2 * nbytes, self._quota.reservation.nbytes // 4))
        return self._keep(entry)

    def _fill(self, entry: Entry, fill: Callable[[Tensor], None]) -> None:
        assert entry.buffer is not None
        self._make_busy(entry)
        try:
            with self._transferring(entry):
                fill(entry.buffer)
        except BaseException:
            self._drop(entry)
            raise

    def _write_ahead(self, nbytes: int, wanted: int) -> None:
        """Save `wanted` bytes of likely victims, since more entries of `nbytes` may come."""
        for victim in self.policy.victims(nbytes):
            if (wanted := wanted - victim.nbytes) < 0:
                return
            self._clean_later(victim)

    def _clean_later(self, entry: Entry) -> None:
        if not (entry.busy or entry.is_clean):
            self._make_busy(entry)
            self._start(self._writers, self._clean, entry)

    def _start(
        self, threads: ThreadPoolExecutor, work: Callable[[Entry], None], entry: Entry
    ) -> None:
        """Run a transfer in the background or, in an exit handler, where no thread starts, here."""
        if threading.main_thread().is_alive():
            threads.submit(self._in_background, work, entry)
        else:
            with contextlib.suppress(Exception):
                work(entry)

    def _in_background(self, work: Callable[[Entry], None], entry: Entry) -> None:
        with contextlib.suppress(Exception), self:
            work(entry)
            self._fetch_predicted()

    def _begin_fetch(self, entry: Entry) -> None:
        entry.buffer, entry.is_fetching = self.tiers.buffer_for(entry), True
        self.addresses.add(entry.buffer.data_ptr())
        self._quota.charge(entry.nbytes)
        self._make_busy(entry)
        self._quota.trim_heap(entry.nbytes)

    def _fetch(self, entry: Entry) -> None:
        assert entry.buffer is not None
        try:
            with self._transferring(entry):
                self.tiers.load(entry, entry.buffer)
                shadow = self.tiers.spare_shadow(entry, entry.buffer)
            self.tiers.keep_spare_shadow(entry, shadow)
        except BaseException:
            self._drop(entry)
            raise
        finally:
            entry.is_fetching = False
            if entry.is_freed:
                self.free(entry)

    def fetch_ahead(self, entry: Entry, may_go: Callable[[Entry], bool]) -> bool:
        """Start a fetch if there is room, or if clean victims that `may_go` can make it."""
        if entry.buffer is not None or entry.is_freed:
            return True
        lacking, going = self._quota.lacking(entry.nbytes), []
        for victim in self.policy.victims(lacking):
            if lacking <= 0 or not may_go(victim):
                break
            if victim not in going:
                going.append(victim)
                lacking -= victim.nbytes
        if lacking > 0:
            return False
        if not all(victim.is_clean and not victim.busy for victim in going):
            for victim in going:
                self._clean_later(victim)
            return False
        for victim in going:
            self._evict(victim)
        if self._quota.lacking(entry.nbytes):
            return False
        self._begin_fetch(entry)
        entry.is_prefetched = True
        self.policy.offer(entry)
        self._start(self._readers, self._fetch, entry)
        return True

    def prefetch(self, entry: Entry) -> None:
        """Fetch in the background, evicting anything except other prefetched entries."""

        def insist(entry: Entry) -> None:
            while not self.is_closed and not self.fetch_ahead(entry, is_spare):
                if not self._transfers or not self._changed.wait(LOCK_TIMEOUT_SECONDS):
                    return

        def is_spare(victim: Entry) -> bool:
            return not victim.is_prefetched

        self.check(entry)
        if not self.fetch_ahead(entry, is_spare) and self._transfers:
            threading.Thread(target=self._in_background, args=(insist, entry), daemon=True).start()

    def lock(self, entry: Entry, *, writes: bool) -> Tensor:
        deadline, thread = time.monotonic() + LOCK_TIMEOUT_SECONDS, threading.get_ident()
        while True:
            self.check(entry)
            if entry.holders and (writes or entry.is_written):
                if thread in entry.holders or time.monotonic() > deadline:
                    mode = "write" if entry.is_written else "read"
                    raise UsageError(f"This tensor is locked to {mode}. Leave that block first.")
                self._changed.wait(0.1)
            elif entry.busy and (writes or entry.is_fetching):
                with self._waiting(entry.nbytes):
                    self._changed.wait_for(lambda: not entry.busy)
            elif entry.buffer is not None:
                break
            elif not self._make_room(entry.nbytes):
                self._begin_fetch(entry)
                with self._waiting(entry.nbytes):
                    self._fetch(entry)
        self._quota.trim_heap(entry.nbytes)
        self.policy.withdraw(entry)
        entry.holders.append(thread)
        entry.is_written, entry.is_prefetched = writes, False
        if writes:
            self.tiers.forget(entry)
        if self.tiers.streams:
            self.tiers.streams.use(entry.buffer, entry.event)
        return entry.buffer

    def peek(self, entry: Entry) -> Tensor | None:
        """Return an entry's bytes if they are resident and at rest, without locking them."""
        if entry.busy or entry.buffer is None:
            return None
        if self.tiers.streams:
            self.tiers.streams.use(entry.buffer, entry.event)
        return entry.buffer

    def unlock(self, entry: Entry) -> None:
        entry.holders.remove(threading.get_ident())
        entry.is_written = False
        self.tiers.mark(entry)
        if entry.is_freed:
            self.free(entry)
        elif not entry.holders:
            self.policy.offer(entry)
        self._changed.notify_all()

    def read_outside(self, entry: Entry) -> Tensor:
        """Read an entry that is larger than the budget into memory that the caller owns.

        Its operator is likely to set the peak, so everything else is evicted first.
        """
        with self._waiting(entry.nbytes):
            while victim := next(self.policy.victims(entry.nbytes), None):
                self._push_out(victim)
        self.tiers.top.trim(0)
        if not self.tiers.streams:
            return_freed_memory()
        buffer = self.tiers.buffer_for(entry)
        self._make_busy(entry)
        with self._waiting(entry.nbytes), self._transferring(entry):
            self.tiers.load(entry, buffer)
        return buffer

    def follow_plan(self, current: Entry) -> None:
        def is_later(time: float, victim: Entry) -> bool:
            return self.policy.is_planned and victim.next_use > time

        for entry, after in self.policy.coming(current):
            if not self.fetch_ahead(entry, functools.partial(is_later, after)):
                return

    @property
    def prefetch_bytes(self) -> int:
        return min(
            (self.budget.nbytes - self._quota.left_free) // _PREFETCH_SHARE, _MOST_PREFETCH_BYTES
        )

    def note_use(self, entry: Entry) -> None:
        """Record a use, prefetch the predicted entries, and save the likely victims."""
        if not self._quota.has_spilled and self._quota.has_room_to_spare:
            entry.next_use = abs(entry.next_use)  # It may have been marked as in use.
            return
        self.policy.used(entry)
        if entry.key is not None:
            self.policy.offer(entry)
        if self._quota.has_spilled:
            self.policy.predict(self.prefetch_bytes)
            self._fetch_predicted()
            if self._quota.lacking(self.prefetch_bytes // 2):
                self._write_ahead(self.prefetch_bytes, self.prefetch_bytes * 3 // 4)

    def _fetch_predicted(self) -> None:
        def is_spare(victim: Entry) -> bool:
            return not (victim.is_prefetched or victim in predicted or victim.next_use <= -NEVER)

        # A thread that is making room has priority over prefetching.
        predicted = {} if self._making_room or self.is_closed else self.policy.predicted
        for entry in list(predicted):
            if not self.fetch_ahead(entry, is_spare):
                return

    def close(self) -> None:
        if self.is_inherited:
            return
        with self:
            self.is_closed = True
            self._changed.wait_for(lambda: not self._transfers)
            for entry in list(self._entries.values()):
                self.free(entry)
            self.policy.announce([])
            self.tiers.close()
            self._quota.reservation.release()
        self._readers.shutdown(wait=False)
        self._writers.shutdown(wait=False)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not (is_finalizing() or self.is_inherited):
            self.tiers.close()
            self._quota.reservation.release()
