"""Memory for decoding. Each thread keeps a little, and the rare large image borrows more."""

import contextlib
import threading
from collections.abc import Iterator

from forebay._system.arrays import Bytes, allocate
from forebay.loader.recipe import Worker
from forebay.memory.budget import Reservation, unreserved


class Scratch:
    """`kept` bytes for each thread and `shared` bytes for large images are reserved already."""

    def __init__(self, reservation: Reservation, kept: int, shared: int) -> None:
        self.kept = kept
        self._reservation, self._shared = reservation, shared
        self._lent = 0
        self._changed = threading.Condition()

    def own(self, worker: Worker) -> Bytes:
        if worker.scratch is None:
            worker.scratch = allocate(self.kept)
        return worker.scratch

    def lend(self, worker: Worker, nbytes: int) -> contextlib.AbstractContextManager[Bytes]:
        return (
            contextlib.nullcontext(self.own(worker))
            if nbytes <= self.kept
            else self._borrow(nbytes)
        )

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
