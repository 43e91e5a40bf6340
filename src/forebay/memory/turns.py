import threading


class Turns:
    """Shares `nbytes` among threads that run rare large jobs, which wait if they do not all fit.

    A thread that wants more lets go first, to avoid deadlock. One that wants more than `nbytes`
    waits until no other thread holds any.
    """

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._held: dict[int, int] = {}
        self._changed = threading.Condition()

    @property
    def held(self) -> int:
        """The bytes that this thread holds."""
        return self._held.get(threading.get_ident(), 0)

    def hold(self, nbytes: int) -> None:
        """Wait until this thread holds at least `nbytes`, which it keeps until `let_go`."""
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
