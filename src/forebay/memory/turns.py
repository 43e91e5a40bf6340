"""Memory for rare large jobs, which wait for each other where there is too little for all."""

import threading


class Turns:
    """Threads hold parts of `nbytes`. One that wants more lets go first, so none waits for ever.

    A thread that wants more than `nbytes` waits until no other thread holds any.
    """

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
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
            while self._held and sum(self._held.values()) + nbytes > self.nbytes:
                self._changed.wait()
            self._held[threading.get_ident()] = nbytes

    def let_go(self) -> None:
        if (thread := threading.get_ident()) in self._held:
            with self._changed:
                del self._held[thread]
                self._changed.notify_all()
