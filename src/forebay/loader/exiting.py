"""End the pipelines' threads before the interpreter ends.

They are daemons, so that a stuck one cannot keep the process alive. But one that still works makes
finalizers while `weakref` walks through them at exit, which raises, and one that comes back from
torch's C++ into an interpreter that is ending aborts the process.
"""

import atexit
import ctypes
import functools
import os
import threading
import time
import weakref
from typing import Protocol

_POLL_SECONDS, _MOST_SECONDS = 0.2, 30.0
# Below this share of one CPU, the threads that are left are blocked, and harmless.
_IDLE_SHARE = 0.02


class Running(Protocol):
    def stop(self) -> list[threading.Thread]: ...

    @property
    def runs_user_code(self) -> bool: ...


# A pipeline's threads keep it here for as long as any of them lives. The value is its process.
_started: weakref.WeakKeyDictionary[Running, int] = weakref.WeakKeyDictionary()


def stop_at_exit(pipeline: Running) -> None:
    _started[pipeline] = os.getpid()
    _register()


@functools.cache
def _register() -> None:
    """Handlers run last to first, and the loader's finalizer has registered `weakref`'s by now."""
    atexit.register(_stop_all)


def _stop_all() -> None:
    left = []
    for pipeline in [reference() for reference in _started.keyrefs()]:
        if pipeline is None or _started[pipeline] != os.getpid():
            continue
        for thread in pipeline.stop():
            left.append(thread)
            if pipeline.runs_user_code:  # Raised in the thread at its next line of Python.
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
                )
    deadline = time.monotonic() + _MOST_SECONDS
    for thread in left:
        while thread.is_alive() and time.monotonic() < deadline:
            before = time.process_time()
            thread.join(_POLL_SECONDS)
            if time.process_time() - before < _IDLE_SHARE * _POLL_SECONDS:
                break
