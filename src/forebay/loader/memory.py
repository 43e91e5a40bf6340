"""The memory that a loader holds: its batches, scratch for decoding, and what it reads ahead."""

import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from forebay._system.arrays import Array, Bytes, allocate, return_freed_thread_memory
from forebay._system.sizes import KIB, MIB
from forebay.memory.blocks import Blocks
from forebay.memory.budget import Reservation, unreserved
from forebay.memory.turns import Turns

Allocate: TypeAlias = Callable[[tuple[int, ...], Any], Array]

FEWEST_BATCHES = 2
"""One under way, and the one that the caller has just been given."""

_SMALLEST_BLOCK, _TRIMMED_BYTES = 128 * KIB, 16 * MIB
# In a `for` loop, the last batch is let go only after the next has been handed over.
_WITH_THE_CALLER = 2


def with_waiting(fixed: int, stacked: int) -> int:
    """A batch's bytes, with half as much again for the samples that wait to be stacked."""
    return fixed + stacked + stacked // 2


class BatchMemory:
    """The caller owns each batch, and a block is reused once nothing refers to it.

    `reserved` bytes for batches are in the reservation already. `pin` locks pages for a GPU.
    """

    def __init__(
        self, reservation: Reservation, reserved: int, wanted_depth: int, pin: Any
    ) -> None:
        self.depth = 1
        """How many batches may be under way."""
        self._reservation, self._reserved, self._wanted_depth = reservation, reserved, wanted_depth
        self._batch_bytes = 0
        self._lock = threading.RLock()
        self._blocks = Blocks(pin)

    @property
    def extra(self) -> int:
        """The part of its reservation that it could do without."""
        return self._reserved - FEWEST_BATCHES * self._batch_bytes

    @property
    def is_with_the_caller(self) -> bool:
        """Whether it has room for only two batches, and the caller has not yet let the older go."""
        is_least = self._reserved < (1 + _WITH_THE_CALLER) * self._batch_bytes
        return is_least and self._blocks.lent + self._batch_bytes > self._reserved

    def settle(self, nbytes: int) -> None:
        """A whole batch has been measured."""
        self._reservation.unmeasured = 0
        self.fit(nbytes)

    def fit(self, nbytes: int, expected: int = 0) -> None:
        """Reserve for batches of this size, with as many under way as the budget can spare.

        A batch that is not yet whole may be `expected` to grow. That is reserved if it can be, and
        is what an error names.
        """
        if nbytes <= self._batch_bytes:
            return
        with self._lock:
            reservation = self._reservation
            size = max(nbytes, expected, self._batch_bytes)
            if not self._try_for(size):
                least = max(nbytes, self._batch_bytes)
                # Whatever is refused next must name a size that holds the whole batch.
                reservation.unmeasured = max(reservation.unmeasured, self._lacking(size))
                reservation.ask_others(self._lacking(least) - unreserved(reservation.budget))
                size = least if self._try_for(least) else self._insist_on(size)
            self._batch_bytes, depth = size, 1
            room = unreserved(reservation.budget)
            for tried, share in ((self._wanted_depth, 1 / 32), (2, 3 / 4), (1, 1)):
                extra = max((tried + _WITH_THE_CALLER) * size - self._reserved, 0)
                if extra <= share * room and reservation.try_grow(extra):
                    self._reserved, depth = self._reserved + extra, tried
                    break
            self.depth = depth
            reservation.growth = max((2 + _WITH_THE_CALLER) * size - self._reserved, 0)

    def _lacking(self, nbytes: int) -> int:
        return max(FEWEST_BATCHES * nbytes - self._reserved, 0)

    def _try_for(self, nbytes: int) -> bool:
        granted = self._reservation.try_grow(lacking := self._lacking(nbytes))
        self._reserved += lacking * granted
        return granted

    def _insist_on(self, nbytes: int) -> int:
        reservation = self._reservation
        reservation.growth = 0
        reservation.unmeasured = max(reservation.unmeasured - FEWEST_BATCHES * nbytes, 0)
        reservation.grow({"batches": (lacking := self._lacking(nbytes))})
        self._reserved += lacking
        return nbytes

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """An array with arbitrary contents."""
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if nbytes < _SMALLEST_BLOCK:
            return np.empty(shape, dtype)
        self._blocks.limit = self._reserved
        return self._blocks.take(nbytes, math.inf)[0].view(dtype).reshape(shape)

    def close(self) -> None:
        self._reserved = 0
        self._blocks.trim(0)


class Scratch:
    """Each thread keeps a little, and the rare large image borrows more.

    `kept` bytes for each thread and `shared` bytes for large images are reserved already.
    """

    def __init__(self, reservation: Reservation, kept: int, shared: int) -> None:
        self.kept = kept
        self._reservation, self._threads = reservation, threading.local()
        self._turns = Turns(shared, self._grow)

    def _grow(self, nbytes: int, must: bool) -> bool:
        """Where the budget is tight, large images take turns."""
        if must:
            self._reservation.grow({"working on a large sample": nbytes})
            return True
        is_roomy = self._turns.nbytes + nbytes <= unreserved(self._reservation.budget) // 8
        return is_roomy and self._reservation.try_grow(nbytes)

    def own(self) -> Bytes:
        """The calling thread's, which goes when that ends."""
        if (own := getattr(self._threads, "own", None)) is None:
            own = self._threads.own = allocate(self.kept)
        return own

    def reserve(self, nbytes: int) -> None:
        """Before this thread takes so much for one sample, and until `release`."""
        if nbytes > self.kept:
            self._turns.hold(nbytes)

    def release(self) -> None:
        # Each thread has a heap of its own, which would keep what the next one's turn needs.
        if self._turns.held >= _TRIMMED_BYTES:
            return_freed_thread_memory(self._turns.held)
        self._turns.let_go()

    def take(self, nbytes: int) -> Bytes:
        """`reserve`, and the bytes."""
        self.reserve(nbytes)
        return self.own() if nbytes <= self.kept else allocate(nbytes)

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
