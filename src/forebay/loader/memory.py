"""The memory that a loader holds: its batches, scratch for decoding, and what it reads ahead."""

import functools
import math
import mmap
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike

from forebay._system.arrays import Array, Bytes, allocate, return_freed_thread_memory
from forebay._system.sizes import KIB, MIB
from forebay.errors import BudgetError
from forebay.loader.sizing import (
    Buffers,
    LoaderNeeds,
    Measured,
    least_budget,
    plan_memory,
    staging_bytes,
)
from forebay.memory.blocks import Blocks
from forebay.memory.budget import Reservation, unreserved
from forebay.memory.turns import Turns

Allocate: TypeAlias = Callable[[tuple[int, ...], Any], Array]

_SMALLEST_BLOCK, _TRIMMED_BYTES = 128 * KIB, 16 * MIB


class LoaderMemory:
    """Keeps a reservation equal to a loader's plan, and lends out the memory of batches.

    The caller owns each batch, and a block is reused once nothing refers to it. `pin` locks pages
    for a GPU.
    """

    def __init__(self, reservation: Reservation, needs: LoaderNeeds, pin: Any) -> None:
        self._reservation, self._lock = reservation, threading.RLock()
        self._pinned: dict[int, int] = {}
        pin = pin and functools.partial(_pin_and_note, pin, self._pinned)
        self._blocks, self._staging, self._staging_bytes = Blocks(pin), Blocks(pin), 0
        self._buffers: Buffers | None = None
        self._expected_batch, self._has_measured_batch, self._is_closed = 0, False, False
        self._reserve(needs)
        reservation.size_in = lambda budget: getattr(plan_memory(self.needs, budget), "nbytes", 0)

    @property
    def is_with_the_caller(self) -> bool:
        """Whether there is room for only two batches, and the caller still holds the older one."""
        return self.plan.batches == 2 and self._blocks.lent > self.plan.batch

    def fit(self, measured: Measured, expected_batch: int = 0) -> None:
        """Plan again if a size is the largest so far.

        `expected_batch` estimates the final size of an unfinished batch. It is reserved if it fits.
        """
        if self.needs.measured.covers(measured):
            return
        with self._lock:
            if not self._is_closed:
                self._expected_batch = expected_batch or self._expected_batch
                self._reserve(replace(self.needs, measured=self.needs.measured | measured))

    def fit_whole_batch(self, nbytes: int) -> None:
        self._has_measured_batch, self._expected_batch = True, 0
        self.fit(Measured(batch=nbytes))

    def _reserve(self, needs: LoaderNeeds) -> None:
        reservation = self._reservation
        expected = replace(needs, measured=needs.measured | Measured(batch=self._expected_batch))
        if not (self._try_plan(expected) or self._try_plan(needs)):
            least = least_budget(needs, self._buffers)
            reservation.make_room(least - reservation.nbytes)
            if not self._try_plan(needs):
                raise self._refusal(expected)
        self.needs = needs

    def _try_plan(self, needs: LoaderNeeds) -> bool:
        reserved = self._reservation.nbytes
        plan = plan_memory(needs, reserved + unreserved(self._reservation.budget), self._buffers)
        if plan is None or not self._reservation.try_grow(plan.nbytes - reserved):
            return False
        self.plan, self._buffers = plan, plan.buffers
        self._limit_free_blocks()
        return True

    def _limit_free_blocks(self) -> None:
        self._blocks.trim(self.plan.batches * (self.plan.batch - self._staging_bytes))
        self._staging.trim(self.plan.batches * self._staging_bytes)

    def _refusal(self, needs: LoaderNeeds) -> BudgetError:
        """The error that names the least budget, with guesses for what is not yet measured."""
        known = least_budget(needs)
        plan = plan_memory(needs, known)
        assert plan is not None
        guessed = needs if self._has_measured_batch else needs.with_guesses()
        least = least_budget(guessed.with_guess_of_staging())
        further = {
            "buffers that grow with the budget": known - sum(plan.required.values()),
            "samples that are not yet measured, at a guess": least - known,
        }
        return self._reservation.refusal(plan.required | further)

    def take(self, shape: tuple[int, ...], dtype: DTypeLike, capacity: int = 0) -> Array:
        """Return an uninitialised array, in a block that can later hold `capacity` bytes."""
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if max(nbytes, capacity) < _SMALLEST_BLOCK or not nbytes:
            return np.empty(shape, dtype)
        block, _ = self._blocks.take(max(nbytes, capacity), math.inf)
        return block[:nbytes].view(dtype).reshape(shape)

    def is_pinned(self, address: int) -> bool:
        return any(start <= address < stop for start, stop in self._pinned.copy().items())

    def take_staging(self, nbytes: int, fixed: int) -> Bytes | None:
        """Pinned room for a copy of a batch's other arrays, or `None` if they are too small.

        All such blocks have one size, which seldom grows, so that few are ever pinned.
        """
        if nbytes < _SMALLEST_BLOCK:
            return None
        with self._lock:
            capacity = self._staging_bytes
            if nbytes > capacity and not self._is_closed:
                capacity = staging_bytes(nbytes, capacity)
                self._staging.trim(0)
                self.fit(Measured(batch=fixed + nbytes, staging=capacity))
                self._staging_bytes = capacity
                self._limit_free_blocks()
        return self._staging.take(max(capacity, nbytes))[0][:nbytes]

    def close(self) -> None:
        self._is_closed = True
        self._blocks.trim(0)
        self._staging.trim(0)


def _pin_and_note(pin: Any, pinned: dict[int, int], pages: mmap.mmap) -> Callable[[], None]:
    """Pin pages, and keep their first address and their end in `pinned` until that is undone."""
    start, unpin = np.frombuffer(pages, np.uint8).ctypes.data, pin(pages)
    pinned[start] = start + len(pages)

    def undo() -> None:
        del pinned[start]
        unpin()

    return undo


class Scratch:
    """Working memory: a small buffer for each thread, and a shared quota for large samples."""

    def __init__(self, memory: LoaderMemory) -> None:
        self.kept = memory.plan.buffers.scratch
        self._memory, self._threads = memory, threading.local()
        self._turns = Turns(0)

    def thread_buffer(self) -> Bytes:
        """Return the calling thread's buffer, which is freed when the thread ends."""
        if not hasattr(self._threads, "buffer"):
            self._threads.buffer = allocate(self.kept)
        return cast(Bytes, self._threads.buffer)

    def reserve(self, nbytes: int) -> None:
        """Reserve `nbytes` for the calling thread's current sample, until `release`."""
        if nbytes > self.kept:
            self._memory.fit(Measured(scratch=nbytes))
            self._turns.nbytes = self._memory.plan.shared_scratch
            self._turns.hold(nbytes)

    def release(self) -> None:
        # Each thread's malloc heap would keep freed memory that the next thread needs.
        if held := self._turns.held:
            if held >= _TRIMMED_BYTES:
                return_freed_thread_memory(held)
            self._turns.let_go()

    def take(self, nbytes: int) -> Bytes:
        """Reserve `nbytes`, and return a buffer of at least that size."""
        self.reserve(nbytes)
        return self.thread_buffer() if nbytes <= self.kept else allocate(nbytes)

    def close(self) -> None:
        self._threads = threading.local()


class Ring:
    """The read-ahead buffer: a fixed number of bytes, lent out and taken back in order."""

    def __init__(self, nbytes: int) -> None:
        self._memory = allocate(nbytes)
        self._lent: deque[tuple[int, int]] = deque()

    def take(self, nbytes: int) -> Bytes | None:
        """The next `nbytes`, or `None` until older ones have come back."""
        start, room = 0, len(self._memory)
        if self._lent:
            oldest, (newest, start) = self._lent[0][0], self._lent[-1]
            if newest < oldest:
                room = oldest
            elif start + nbytes > room:
                start, room = 0, oldest
        if start + nbytes > room:
            return None
        self._lent.append((start, start + nbytes))
        return self._memory[start : start + nbytes]

    def give_back_oldest(self) -> None:
        self._lent.popleft()
