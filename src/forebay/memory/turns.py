"""Memory for rare large jobs, which wait for each other where there is too little for all."""

import threading
from collections.abc import Callable


class Turns:
    """Threads hold parts of `nbytes`. One that wants more lets go first, so none waits for ever.

    `grow(more, must)` asks for further bytes, and says whether it got them. With `must`, no other
    thread holds any.
    """

    def __init__(self, nbytes: int, grow: Callable[[int, bool], bool]) -> None:
        self.nbytes, self._grow = nbytes, grow
        self._held: dict[int, int] = {}
        self._changed = threading.Condition()

    @property
    def held(self) -> int:
        """By this thread."""
        return self._held.get(threading.get_ident(), 0)

    def hold(self, nbytes: int) -> None:
        """Have this thread hold at least so much, until it lets go."""
        if nbytes <= self.held:
            return
        with self._changed:
            self.let_go()
            while (lacking := sum(self._held.values()) + nbytes - self.nbytes) > 0:
                if self._grow(lacking, not self._held):
                    self.nbytes += lacking
                elif self._held:
                    self._changed.wait()
                else:
                    break
            self._held[threading.get_ident()] = nbytes

    def let_go(self) -> None:
        if (thread := threading.get_ident()) in self._held:
            with self._changed:
                del self._held[thread]
                self._changed.notify_all()
