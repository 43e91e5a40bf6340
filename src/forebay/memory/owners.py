"""Free a pool's entries once the objects that own them are gone, without a finalizer.

Python discards an exception that is raised in a finalizer, and the first Python code to run after a
long operator is often the finalizer of one of its tensors. Ctrl-C would be lost there, or would
leave an entry half freed. So a death only appends to a queue, in C. The pool empties the queue
whenever it is used, and a thread does so for a pool that is idle.
"""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from forebay.memory.entry import Entry

_SWEEP_SECONDS = 0.2


class Owners:
    """Tracks entries' owners. `sweep` frees the orphans, and says whether the pool is open."""

    def __init__(self, sweep: Callable[[], bool]) -> None:
        self.dead: deque[weakref.ref[Any]] = deque()
        self._entries: dict[weakref.ref[Any], Sequence[Entry | None]] = {}
        self._sweep: weakref.WeakMethod[Callable[[], bool]] | None = weakref.WeakMethod(sweep)

    def add(self, owner: object, entries: Sequence[Entry | None]) -> None:
        """Make orphans of whatever is in the list `entries` when `owner` dies."""
        self._entries[weakref.ref(owner, self.dead.append)] = entries
        if self._sweep:
            thread = threading.Thread(target=_keep_sweeping, args=[self._sweep], daemon=False)
            thread.name, self._sweep = "forebay-pool-sweeper", None
            with contextlib.suppress(RuntimeError):  # No thread starts while Python exits.
                thread.start()

    def orphans(self) -> Iterator[Entry]:
        while self.dead:
            yield from filter(None, self._entries.pop(self.dead.popleft()))


def _keep_sweeping(method: weakref.WeakMethod[Callable[[], bool]]) -> None:
    """Sweep until the main thread ends. A daemon that frees a tensor at exit aborts the process."""
    main = threading.main_thread()
    while main.is_alive() and (sweep := method()) and sweep():
        del sweep
        main.join(_SWEEP_SECONDS)
