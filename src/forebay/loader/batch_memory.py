"""The memory of batches. The caller owns each; a block is reused once nothing refers to it."""

import math
import threading
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from forebay._system.arrays import Array
from forebay._system.sizes import KIB
from forebay.memory.blocks import Blocks
from forebay.memory.budget import Reservation, unreserved

FEWEST_BATCHES = 2
"""One under way, and the one that the caller has just been given."""

_SMALLEST_BLOCK = 128 * KIB
# In a `for` loop, the last batch is let go only after the next has been handed over.
_WITH_THE_CALLER = 2


class BatchMemory:
    """`reserved` bytes for batches are in the reservation already. `pin` locks pages for a GPU."""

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
