"""Make Ctrl-C, and other signals with Python handlers, wait until the end of a short block.

Python runs a handler in the main thread between any two bytecodes, so no `try` can protect a
change that takes several statements. Blocking the signal does not help either, because another
thread then receives it. So the handlers are replaced for the length of the block.
"""

import _signal  # type: ignore[import-not-found]  # signal's wrappers are ten times as slow.
import ctypes
import os
import signal
import threading
from types import FrameType
from typing import Any

_NAMES = "INT TERM HUP QUIT ALRM VTALRM PROF USR1 USR2 CHLD XCPU XFSZ"
_SIGNALS = [int(signal.Signals[f"SIG{name}"]) for name in _NAMES.split()]
_ACTION_BYTES = 256  # More than a `struct sigaction` takes on any system.


class _HeldSignals:
    """A context manager that may be nested. In other threads than the main one it does nothing."""

    def __init__(self) -> None:
        self._depth = 0
        self._thread = 0
        self._handlers: dict[int, Any] = {}
        """The program's handlers, for the signals that have one."""
        self._installed: list[Any] = []
        self._actions = {number: ctypes.create_string_buffer(_ACTION_BYTES) for number in _SIGNALS}
        """What the system does for each, which faulthandler or asyncio may have changed."""
        self._sigaction = ctypes.PyDLL(None).sigaction
        self._received: dict[int, FrameType | None] = {}
        self._replacement = self._receive
        os.register_at_fork(after_in_child=self._after_fork)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._depth:
            self._received[number] = frame
        else:  # The block has not quite begun, or has just ended.
            self._handlers[number](number, frame)

    def __enter__(self) -> None:
        thread = threading.get_ident()
        if self._depth:
            if thread == self._thread:
                self._depth += 1
        elif thread == threading.main_thread().ident:
            if (installed := list(map(_signal.getsignal, _SIGNALS))) != self._installed:
                self._note_handlers(installed)
            for number in self._handlers:
                self._sigaction(number, None, self._actions[number])
                _signal.signal(number, self._replacement)
            self._thread, self._depth = thread, 1

    def _note_handlers(self, installed: list[Any]) -> None:
        """Note the handlers. Ours is still installed if a signal interrupted `__exit__`."""
        self._handlers = {
            number: self._handlers[number] if handler is self._replacement else handler
            for number, handler in zip(_SIGNALS, installed, strict=True)
            if callable(handler)
        }
        self._installed = installed

    def __exit__(self, *error: object) -> None:
        if not self._depth or threading.get_ident() != self._thread:
            return
        self._depth -= 1
        if self._depth:
            return
        try:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) is self._replacement:
                    _signal.signal(number, handler)
                    self._sigaction(number, self._actions[number], None)
        finally:
            if self._received:
                self._deliver()

    def _deliver(self) -> None:
        number, frame = self._received.popitem()
        try:
            self._handlers[number](number, frame)
        finally:
            if self._received:
                self._deliver()

    def _after_fork(self) -> None:
        """End the block in a forked child, where the thread that began it does not exist."""
        if self._depth and threading.get_ident() != self._thread:
            self._depth, self._received = 0, {}


held_signals = _HeldSignals()
