"""The memory of batches. The caller owns each; a block is reused once nothing refers to it.

Fresh memory costs a page fault for every 4 kB, which for large batches is more than filling them.
"""

import math
import mmap
import threading
import weakref

import numpy as np
from numpy.typing import DTypeLike

from forebay._system.arrays import Array, map_pages
from forebay._system.sizes import KIB
from forebay.memory.budget import Reservation, unreserved

FEWEST_BATCHES = 2
"""One under way, and the one that the caller has just been given."""

_SMALLEST_BLOCK = 128 * KIB
# In a `for` loop, the last batch is let go only after the next has been handed over.
_WITH_THE_CALLER = 2


class BatchMemory:
    """`reserved` bytes for batches are in the reservation already."""

    def __init__(self, reservation: Reservation, reserved: int, wanted_depth: int) -> None:
        self.depth = 1
        """How many batches may be under way."""
        self._reservation, self._reserved, self._wanted_depth = reservation, reserved, wanted_depth
        self._batch_bytes = 0
        self._lock = threading.RLock()
        self._free: list[mmap.mmap] = []
        self._mapped = 0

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
        count = math.prod(shape)
        nbytes = count * np.dtype(dtype).itemsize
        if nbytes < _SMALLEST_BLOCK:
            return np.empty(shape, dtype)
        with self._lock:
            fitting = [block for block in self._free if nbytes <= len(block)]
            if fitting:
                self._free.remove(block := min(fitting, key=len))
            else:
                self._mapped += len(block := map_pages(nbytes))
                self._trim()
        # Every view and tensor that is made of this array keeps it alive.
        root = np.frombuffer(block, dtype, count)
        weakref.finalize(root, self._give_back, block).atexit = False
        return root.reshape(shape)

    def _give_back(self, block: mmap.mmap) -> None:
        with self._lock:
            self._free.append(block)
            self._trim()

    def _trim(self) -> None:
        while self._free and self._mapped > self._reserved:
            self._mapped -= len(self._free.pop(0))

    def close(self) -> None:
        with self._lock:
            self._reserved = 0
            self._trim()
