import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interruption:
    """Defers Ctrl-C and SIGTERM, so that the training loop can stop at the end of a step."""

    def __init__(self) -> None:
        self.signal = 0

    def _note(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGINT:  # A second Ctrl-C stops at once.
            raise KeyboardInterrupt
        self.signal = number

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if (before := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                        stack.callback(signal.signal, number, before)
                        signal.signal(number, self._note)
            yield

    def error(self) -> BaseException:
        if self.signal == signal.SIGINT:
            return KeyboardInterrupt()
        return SystemExit(128 + signal.SIGTERM)
