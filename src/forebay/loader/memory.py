"""The memory that a loader holds: its batches, scratch for decoding, and what it reads ahead."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from forebay._system.arrays import Array, Bytes, allocate
from forebay._system.sizes import KIB
from forebay.memory.blocks import Blocks
from forebay.memory.budget import Reservation, unreserved

Allocate: TypeAlias = Callable[[tuple[int, ...], Any], Array]

FEWEST_BATCHES = 2
"""One under way, and the one that the caller has just been given."""

_SMALLEST_BLOCK = 128 * KIB
# In a `for` loop, the last batch is let go only after the next has been handed over.
_WITH_THE_CALLER = 2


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

    def fit(self, nbytes: int) -> None:
        """Reserve for batches of this size, with as many under way as the budget can spare."""
        with self._lock:
            if nbytes <= self._batch_bytes:
                return
            if (lacking := FEWEST_BATCHES * nbytes - self._reserved) > 0:
                self._reservation.grow({"batches": lacking})
                self._reserved += lacking
            self._batch_bytes, self.depth = nbytes, 1
            room = unreserved(self._reservation.budget)
            for depth, share in ((self._wanted_depth, 1 / 32), (2, 3 / 4), (1, 1)):
                extra = max((depth + _WITH_THE_CALLER) * nbytes - self._reserved, 0)
                if extra <= share * room and self._reservation.try_grow(extra):
                    self._reserved, self.depth = self._reserved + extra, depth
                    return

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
        self._reservation, self._shared = reservation, shared
        self._lent, self._threads = 0, threading.local()
        self._changed = threading.Condition()

    def own(self) -> Bytes:
        """The calling thread's, which goes when that ends."""
        if (own := getattr(self._threads, "own", None)) is None:
            own = self._threads.own = allocate(self.kept)
        return own

    def lend(self, nbytes: int) -> contextlib.AbstractContextManager[Bytes]:
        return contextlib.nullcontext(self.own()) if nbytes <= self.kept else self._borrow(nbytes)

    def close(self) -> None:
        self._threads = threading.local()

    @contextlib.contextmanager
    def _borrow(self, nbytes: int) -> Iterator[Bytes]:
        """Where the budget is tight, large images take turns."""
        with self._changed:
            while (lacking := self._lent + nbytes - self._shared) > 0:
                roomy = self._shared + lacking <= unreserved(self._reservation.budget) // 8
                if not self._lent:
                    self._reservation.grow({"decoding a large image": lacking})
                elif not (roomy and self._reservation.try_grow(lacking)):
                    self._changed.wait()
                    continue
                self._shared += lacking
            self._lent += nbytes
        try:
            yield allocate(nbytes)
        finally:
            with self._changed:
                self._lent -= nbytes
                self._changed.notify_all()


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
