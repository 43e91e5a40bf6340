"""Memory pages that come straight from the system, and are reused once nothing refers to them.

Fresh memory costs a page fault for every 4 kB, and pinning it for a GPU costs far more.
"""

import mmap
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from forebay._system.arrays import Bytes, map_pages


@dataclass(eq=False)
class _Block:
    """A run of mapped pages, which is unpinned when it is deleted."""

    pages: mmap.mmap
    unpin: Callable[[], Any] | None
    process: int = field(default_factory=os.getpid)
    """A forked child must touch neither the GPU nor a lock that a thread may have held."""

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        if self.unpin and self.process == getpid():
            self.unpin()


class Blocks:
    """Lends blocks of pages. Free ones are cached while they and the lent ones fit in `limit`."""

    def __init__(self, pin: Callable[[mmap.mmap], Any] | None = None) -> None:
        self.limit = self.lent = self.cached = 0
        self._pin = pin
        self._free: list[_Block] = []
        self._lock = threading.RLock()  # Blocks come back from finalizers.

    def take(self, nbytes: int, most: float | None = None) -> tuple[Bytes, bool]:
        """Return page-aligned bytes, and whether they reuse a free block of up to `most` bytes."""
        with self._lock:
            fitting = [b for b in self._free if nbytes <= len(b.pages) <= (most or nbytes)]
            if fitting:
                self._free.remove(block := min(fitting, key=lambda block: len(block.pages)))
                self.cached -= len(block.pages)
            elif resized := self._resized(nbytes):
                fitting = [block := resized]
            self.lent += (size := len(block.pages) if fitting else nbytes)
            self.trim()
        if not fitting:
            try:
                pages = map_pages(nbytes)
                block = _Block(pages, self._pin(pages) if self._pin else None)
            except BaseException:
                with self._lock:
                    self.lent -= size
                raise
        # Every view and tensor that is made of this array keeps it alive.
        root = np.frombuffer(block.pages, np.uint8, nbytes)
        weakref.finalize(root, self._give_back, block, size).atexit = False
        return root, bool(fitting)

    def _resized(self, nbytes: int) -> _Block | None:
        """Resize a free block that would be dropped anyway, which keeps its touched pages."""
        if not self._free or self.lent + self.cached + nbytes <= self.limit or self._pin:
            return None
        block = min(self._free, key=lambda block: abs(len(block.pages) - nbytes))
        self._free.remove(block)
        self.cached -= len(block.pages)
        try:
            block.pages.resize(nbytes)
        except (BufferError, OSError, SystemError):  # Needs Linux, and no view of the pages.
            return None
        return block

    def _give_back(self, block: _Block, size: int) -> None:
        if block.process != os.getpid():
            return
        with self._lock:
            self._free.append(block)
            self.lent, self.cached = self.lent - size, self.cached + size
            self.trim()

    def trim(self, limit: int | None = None) -> None:
        with self._lock:
            self.limit = self.limit if limit is None else limit
            while self._free and self.lent + self.cached > self.limit:
                self.cached -= len(self._free.pop(0).pages)
