"""The host tier: copies of tensors, carved from slabs that are kept until the pool closes.

Pinning is slow, so a GPU's slabs are large and are pinned once. A shadow takes one free piece if
any is large enough, and otherwise several, so no part of the budget is lost between shadows.
"""

import threading
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from forebay._system.arrays import Bytes
from forebay._system.reading import PAGE
from forebay._system.sizes import MIB, round_up
from forebay.memory.blocks import Blocks
from forebay.memory.budget import Reservation, unreserved

_SLAB_SHARE, _MOST_SLAB_BYTES = 8, 64 * MIB


@dataclass(frozen=True, eq=False)
class Shadow:
    """One tensor's copy on the host tier."""

    pieces: list[tuple[int, int, int]]
    """Slabs, starts and stops, in whole pages."""
    parts: list[Tensor]
    """The tensor's bytes, in order."""


class Shadows:
    """Allocates shadows from slabs, and merges the free pieces."""

    def __init__(self, reservation: Reservation, blocks: Blocks, *, is_pinned: bool) -> None:
        self.used, self._reservation, self._blocks = 0, reservation, blocks
        share = min(reservation.budget.nbytes // _SLAB_SHARE, _MOST_SLAB_BYTES)
        self._slab_bytes = round_up(share, PAGE) if is_pinned else 0
        self._slabs: list[Bytes] = []
        self._capacity = 0
        self._stops: dict[tuple[int, int], int] = {}
        self._starts: dict[tuple[int, int], int] = {}
        """The free pieces, by their slabs with their starts, and with their stops."""
        # A finalizer may release a shadow in the middle of `take`, so its pieces wait here.
        self._released: deque[tuple[int, int, int]] = deque()
        self._lock = threading.RLock()

    def has_room(self, nbytes: int) -> bool:
        growth = unreserved(self._reservation.budget)
        return self.used + round_up(nbytes, PAGE) <= self._capacity + growth

    def take(self, nbytes: int) -> Shadow | None:
        """Allocate a shadow, or return `None` if the budget has no room."""
        size = round_up(max(nbytes, 1), PAGE)
        with self._lock:
            lacking = self.used + size - self._capacity
            if lacking > 0 and not self._grow(lacking):
                return None
            while self._released:
                self._join(*self._released.popleft())
            self.used += size
            pieces, parts = [], []
            while size:
                slab, start, stop = piece = self._carve(size)
                pieces.append(piece)
                parts.append(torch.from_numpy(self._slabs[slab][start:stop][:nbytes]))
                size, nbytes = size - (stop - start), nbytes - len(parts[-1])
            return Shadow(pieces, parts)

    def _grow(self, lacking: int) -> bool:
        left = unreserved(self._reservation.budget) // PAGE * PAGE
        size = max(lacking, min(self._slab_bytes, left))
        if not self._reservation.try_grow(size):
            return False
        try:
            self._slabs.append(self._blocks.take(size)[0])
        except BaseException:
            self._reservation.try_grow(-size)
            raise
        self._capacity += size
        self._join(len(self._slabs) - 1, 0, size)
        return True

    def _carve(self, size: int) -> tuple[int, int, int]:
        """Cut `size` from the smallest free piece that is enough, or else take the largest."""

        def misfit(piece: tuple[int, int]) -> tuple[bool, int]:
            spare = self._stops[piece] - piece[1] - size
            return spare < 0, abs(spare)

        slab, start = min(self._stops, key=misfit)
        del self._starts[slab, (stop := self._stops.pop((slab, start)))]
        if start + size < stop:
            self._join(slab, start + size, stop)
        return slab, start, min(start + size, stop)

    def _join(self, slab: int, start: int, stop: int) -> None:
        if (slab, start) in self._starts:
            del self._stops[slab, (start := self._starts.pop((slab, start)))]
        if (slab, stop) in self._stops:
            del self._starts[slab, (stop := self._stops.pop((slab, stop)))]
        self._stops[slab, start], self._starts[slab, stop] = stop, start

    def release(self, shadow: Shadow) -> None:
        with self._lock:
            self._released.extend(shadow.pieces)
            self.used -= sum(stop - start for _, start, stop in shadow.pieces)

    def close(self) -> None:
        self._slabs.clear()
