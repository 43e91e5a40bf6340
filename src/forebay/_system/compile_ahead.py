"""Compile kernels that will soon be needed in other processes, on CPUs that would be idle.

Most of numba's work is in Python, so threads would not help. A *helper* is a new interpreter that
imports only the kernels' modules, and leaves what it compiles in the cache. Nothing depends on it:
whoever needs a kernel that no helper has begun, or whose helper has died, compiles it as usual.
"""

import contextlib
import gc
import os
import pickle
import queue
import subprocess
import sys
import threading
from typing import Any, NamedTuple

from forebay._system.fingerprint import code_size
from forebay._system.limits import available_memory, cpu_share

MOST_HELPERS = 4
# In the units of `code_size`, about as much code as is compiled in the time that a helper needs to
# start.
_WORTH_A_HELPER = 4000
_HELPER_BYTES = 300_000_000
_IDLE_SECONDS = 3.0
# A parent's end goes unnoticed while a child that it forked keeps the helper's pipe open.
_ABANDONED_SECONDS = 30.0
# Unlike multiprocessing's spawn, this never imports the user's script.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class _Job(NamedTuple):
    kernel: Any
    signature: tuple[Any, ...]


class Backlog:
    """The kernels that are expected, and the helpers that take them, the largest first."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start afresh. A forked child lacks the threads that feed helpers or hold the lock."""
        self._sizes: dict[_Job, int] = {}
        self._helpers = 0
        self._changed = threading.Condition()

    def expect(self, kernel: Any, signature: tuple[Any, ...]) -> None:
        """Note that a kernel will be needed, and return at once."""
        # A user's module may do anything when it is imported.
        is_ours = str(kernel.__module__).startswith("forebay.") and "<" not in kernel.__qualname__
        if not is_ours or kernel.is_ready(signature) or not kernel._cache.destination(signature):
            return
        with self._changed:
            self._sizes[_Job(kernel, signature)] = code_size(kernel)
            self._changed.notify()
            if self._needs_helper():
                self._helpers += 1
                threading.Thread(target=self._feed, name="forebay_compile", daemon=True).start()

    def compile(self, kernel: Any, signature: tuple[Any, ...]) -> None:
        """Load or compile a kernel now. While another process has it, compile what is expected."""
        with self._changed:
            self._sizes.pop(_Job(kernel, signature), None)
        while not kernel.compile(signature, wait=False) and (job := self._take(0)):
            job.kernel.compile(job.signature, wait=False)
        kernel.compile(signature)

    def _needs_helper(self) -> bool:
        worthwhile = min(sum(self._sizes.values()) // _WORTH_A_HELPER, len(self._sizes))
        return (
            self._helpers < min(worthwhile, cpu_share() - 1, MOST_HELPERS)
            and available_memory() > 2 * _HELPER_BYTES * (self._helpers + 1)
            and bool(sys.executable)
            and not hasattr(sys, "frozen")  # Its executable would start the user's program again.
        )

    def _take(self, seconds: float) -> _Job | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._sizes, seconds):
                return None
            job = max(self._sizes, key=self._sizes.__getitem__)
            del self._sizes[job]
            return job

    def _feed(self) -> None:
        """Start a helper, and hand it one job after another until none comes."""
        try:
            with contextlib.suppress(OSError), _start_helper() as helper:
                assert helper.stdin
                assert helper.stdout
                try:
                    while helper.stdout.read(1) and (job := self._take(_IDLE_SECONDS)):
                        helper.stdin.write(pickle.dumps(tuple(job)))
                finally:
                    helper.kill()
        finally:
            with self._changed:
                self._helpers -= 1


def _start_helper() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-Pc", _PROGRAM, *map(str, sys.path)],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # The process that needs the kernel will meet the same error.
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
    )


def serve() -> None:
    """A helper's program. It writes a byte whenever it is free, and ends when its parent does."""
    gc.disable()
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                jobs.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    try:
        while os.write(sys.stdout.fileno(), b"."):
            kernel, signature = jobs.get(timeout=_ABANDONED_SECONDS)
            kernel.compile(signature, wait=False)
    finally:
        os._exit(0)  # Python's own exit aborts, and dumps core, while a thread is reading stdin.


backlog = Backlog()
os.register_at_fork(after_in_child=backlog.reset)
