"""Detect stalled worker threads, and stop the threads before the interpreter exits.

Threads are daemons, so that a stuck one cannot keep the process alive. But one that still works
makes finalizers while `weakref` walks through them at exit, which raises, and one that comes back
from torch's C++ into an interpreter that is ending aborts the process. So they are ended first.
"""

import atexit
import ctypes
import functools
import os
import sys
import threading
import time
import traceback
import weakref
from typing import Any, Protocol

from forebay.errors import StallError
from forebay.loader.producers.protocol import Producer, Worker

_POLL_SECONDS, _MOST_SECONDS = 0.2, 30.0
# Below this share of one CPU, the threads that are left are blocked, and harmless.
_IDLE_SHARE = 0.02
_UNCOUNTED_SHARE, _MOST_UNCOUNTED_SECONDS = 0.05, 1.0


class Stoppable(Protocol):
    """What the exit handler needs of a pipeline."""

    def stop(self) -> list[threading.Thread]: ...

    @property
    def runs_user_code(self) -> bool: ...


# A pipeline's threads keep it here for as long as any of them lives. The value is its process.
_started: weakref.WeakKeyDictionary[Stoppable, int] = weakref.WeakKeyDictionary()


def stop_at_exit(pipeline: Stoppable) -> None:
    _started[pipeline] = os.getpid()
    _register()


@functools.cache
def _register() -> None:
    """Register once. Handlers run in reverse order, so this one runs before `weakref`'s."""
    atexit.register(_stop_all)


def _stop_all() -> None:
    running = []
    for pipeline in [reference() for reference in _started.keyrefs()]:
        if pipeline is None or _started[pipeline] != os.getpid():
            continue
        for thread in pipeline.stop():
            running.append(thread)
            if pipeline.runs_user_code:  # Raised in the thread at its next line of Python.
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
                )
    deadline = time.monotonic() + _MOST_SECONDS
    for thread in running:
        while thread.is_alive() and time.monotonic() < deadline:
            before = time.process_time()
            thread.join(_POLL_SECONDS)
            if time.process_time() - before < _IDLE_SHARE * _POLL_SECONDS:
                break


def check_for_stall(workers: list[Worker], producer: Producer, timeout: float) -> None:
    for worker in sorted(workers, key=lambda worker: worker.since):
        stage, index, seconds = worker.stage, worker.index, time.monotonic() - worker.since
        if stage is None or seconds < timeout or worker.thread is None:
            continue
        frame = sys._current_frames().get(worker.thread.ident or 0)
        stack = list(traceback.walk_stack(frame)) if frame else []
        if any(frame.f_globals.get("__name__", "").startswith("numba.") for frame, _ in stack):
            worker.since = time.monotonic()  # Compiling a kernel for its first use is not a stall.
            continue
        calls = (
            f"{frame.f_code.co_name} at {frame.f_code.co_filename}:{line}" for frame, line in stack
        )
        location = next((call for call in calls if "threading.py:" not in call), "a thread")
        raise StallError(
            f"Sample {index} ({producer.describe_sample(index)}) has been stuck in the "
            f"{stage} stage for "
            f"{seconds:.1f} s, in {location}.\nIf it is only slow, pass a larger timeout=."
        )


@functools.cache
def _openmp() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="openmp")


def use_one_torch_thread() -> None:
    """Keep torch's operations on this thread from starting a pool of their own.

    OpenMP's setting belongs to the calling thread. `torch.set_num_threads` would change the
    training thread's too.
    """
    if torch := sys.modules.get("torch"):
        torch.get_num_threads()  # torch sets a thread up at its first call, over any setting.
        _openmp().limit(limits=1)


class CpuClock:
    """Counts the CPU time of the thread that made it, and reads the clock ever more rarely.

    Reading it is a system call under the GIL, at which Linux also takes the CPU from a thread whose
    turn is over. All other threads would then wait for the GIL until that thread's next turn.
    """

    def __init__(self) -> None:
        self._started = self._due = time.monotonic()
        self._used = time.thread_time()

    def newly_used(self) -> float:
        """Return the CPU seconds since the last reading, or 0 if the next one is not yet due."""
        if (now := time.monotonic()) < self._due:
            return 0.0
        self._due = now + min((now - self._started) * _UNCOUNTED_SHARE, _MOST_UNCOUNTED_SECONDS)
        before, self._used = self._used, time.thread_time()
        return self._used - before
