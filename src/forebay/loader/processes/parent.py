"""Run the user's code in other processes, for `processes=`. `child` is their side of it.

A worker thread fills a chunk as usual, but sends its samples off where the user's code would start,
and has two messages under way at a time. Each process has a thread here, which starts it, receives
its answers, watches its time and ends it. Linux kills a process when the thread that started it
has gone, so that must be this thread, and not the caller's.
"""

import contextlib
import copy
import functools
import hashlib
import os
import re
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import IO, Any

from forebay._system import jit
from forebay._system.sizes import MIB
from forebay.errors import ForebayError, StallError, UsageError
from forebay.loader.bytecode import module_attribute
from forebay.loader.containers import batch_bytes
from forebay.loader.memory import LoaderMemory
from forebay.loader.processes import messages
from forebay.loader.processes.child import (
    DUMP_SIGNAL,
    PROGRESS,
    STAGES,
    ProcessJob,
    ProcessSettings,
    Request,
    SampleResult,
)
from forebay.loader.producers.protocol import BatchChunk
from forebay.loader.sizing import MESSAGES_A_THREAD, Measured

_MESSAGE_SECONDS = 0.05
_POLL_SECONDS, _DUMP_SECONDS, _END_SECONDS = 0.05, 0.2, 5.0
# Importing torch from a slow disk is not a stall, however short the timeout for samples is.
_LEAST_START_SECONDS = 600.0
_SOCKET_BYTES = 4 * MIB
_THREAD_VARIABLES = [f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS", "NUMEXPR")]
_ONE_THREAD = dict.fromkeys([*_THREAD_VARIABLES, "OPENCV_FOR_THREADS_NUM"], "1")
# Unlike multiprocessing's spawn, this never imports the user's script.
_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[4:]; "
    "from forebay.loader.processes.child import main; main(*map(int, sys.argv[1:4]))"
)

_Answer = Future[list[memoryview]]


class Processes:
    """The child processes, from the first loop until `close`. `describe` names a sample."""

    def __init__(
        self, count: int, job: ProcessJob, describe: Callable[[int], str], timeout: float
    ) -> None:
        self.count, self._job, self._describe, self._timeout = count, job, describe, timeout
        self._children: list[_Child] = []
        self._owner, self._lock = os.getpid(), threading.Lock()
        self.samples_a_message = 1
        self.registries: dict[str, dict[Any, Any]] = {}
        """For each file, the warnings that have been shown."""
        self._packed_job()
        self._digest = b""

    def _packed_job(self) -> list[memoryview]:
        try:
            return messages.pack(self._job)
        except Exception as error:
            raise UsageError(
                f"processes= needs to pickle {_unpicklable(self._job)}, and cannot: {error}.\n"
                "Open files, locks and connections at their first use, or leave processes= out."
            ) from error

    def count_against(self, memory: LoaderMemory) -> None:
        self._memory, self.message_bytes = memory, memory.plan.buffers.message

    def reserve(self, nbytes: int) -> None:
        """Make room for each thread's messages to be of this size."""
        self._memory.fit(Measured(message=nbytes))

    def _running(self) -> list["_Child"]:
        if self._owner != os.getpid():  # A forked copy needs its own.
            self._children, self._owner, self._lock = [], os.getpid(), threading.Lock()
        return [child for child in self._children if not child.failure]

    def set_job(self, job: ProcessJob, describe: Callable[[int], str]) -> None:
        """Before a loop: give the processes new copies, if the user has changed anything."""
        self._job, self._describe = job, describe
        parts, digest = self._packed_job(), hashlib.sha256()
        for part in parts:
            digest.update(part)
        if self._digest == digest.digest():
            return
        self._digest, running = digest.digest(), self._running()
        self._children = []
        for child in running:
            if child.take_job(parts, describe):
                self._children.append(child)
            else:
                child.end()
                child.join()

    def start(self) -> None:
        """Start the missing processes: all of them at first, and later any that has died."""
        if len(children := self._running()) < self.count:
            first = messages.pack(ProcessSettings.here()), self._packed_job()
            while len(children) < self.count:
                children.append(_Child(list(first), self._describe, self._timeout))
                self._children = children

    def fill(self, chunk: BatchChunk) -> None:
        remote = _RemoteChunk(self, chunk)
        chunk.send = remote.add
        try:
            chunk.producer.fill(chunk)
            remote.finish()
        finally:
            chunk.send = None

    def submit(self, parts: list[memoryview], stopped: threading.Event) -> _Answer:
        """Send a message to the least busy process, as soon as one has started."""
        while not stopped.is_set():
            with self._lock:
                ready = [child for child in self._children if child.is_ready or child.failure]
                if child := min(ready, key=lambda child: child.load, default=None):
                    child.submitted += 1
            if child:
                return child.submit(parts)
            stopped.wait(_POLL_SECONDS)
        return Future()

    def close(self) -> None:
        children, self._children = self._children, []
        if self._owner == os.getpid():
            for child in children:
                child.end()
            for child in children:
                child.join()


def _unpicklable(job: ProcessJob) -> str:
    suspects = [(f"the dataset {type(job.dataset).__name__}", job.dataset)]
    for name, value in [*suspects, *((f"the transform {e.name}", e) for e in job.entries)]:
        try:
            messages.pack(value)
        except Exception:
            return name
    return "the transform"


class _RemoteChunk:
    """The samples of one chunk, on their way through the processes."""

    def __init__(self, processes: Processes, chunk: BatchChunk) -> None:
        self._processes, self._chunk = processes, chunk
        self._waiting: dict[int, Request] = {}
        self._waiting_bytes = 0
        self._under_way: deque[tuple[list[int], _Answer]] = deque()

    def add(self, row: int, data: Any, is_started: bool) -> None:
        processes, chunk = self._processes, self._chunk
        self._waiting[row] = Request(int(chunk.indices[row]), data, is_started)
        self._waiting_bytes += batch_bytes([view.values for view in data] if is_started else data)
        most = min(processes.samples_a_message, -(-len(chunk) // MESSAGES_A_THREAD))
        if len(self._waiting) >= most or self._waiting_bytes >= processes.message_bytes:
            self._send()

    def finish(self) -> None:
        if self._waiting:
            self._send()
        while self._under_way:
            self._collect()

    def _send(self) -> None:
        chunk, rows, requests = self._chunk, list(self._waiting), list(self._waiting.values())
        self._waiting, self._waiting_bytes = {}, 0
        if len(self._under_way) == MESSAGES_A_THREAD:
            self._collect()
        # The process keeps the time from here on, so waiting for a turn is not a stall.
        chunk.worker.begin(None)
        try:
            parts = messages.pack((requests, chunk.keys[rows]))
            self._processes.reserve(messages.size(parts))
            self._under_way.append((rows, self._processes.submit(parts, chunk.stopped)))
        except Exception as error:
            chunk.failures.update(dict.fromkeys(rows, error))

    def _collect(self) -> None:
        processes, chunk, (rows, answer) = self._processes, self._chunk, self._under_way.popleft()
        chunk.worker.begin(None)
        while not answer.done():
            if chunk.stopped.is_set():
                return
            wait([answer], _POLL_SECONDS)
        try:
            processes.reserve(nbytes := messages.size(parts := answer.result()))
            outcomes, seconds = messages.unpack(parts)
        except Exception as error:
            chunk.failures.update(dict.fromkeys(rows, error))
            return
        fitting = processes.message_bytes / nbytes
        in_time = _MESSAGE_SECONDS / max(seconds.get("transform", 0) + seconds.get("read", 0), 1e-9)
        processes.samples_a_message = max(int(len(rows) * min(fitting, in_time)), 1)
        for stage, spent in seconds.items():
            chunk.worker.seconds[stage] += spent
        by_row = dict(zip(rows, outcomes, strict=True))
        chunk.for_rows(rows, "transform", lambda row: self._take(row, by_row[row]))

    def _take(self, row: int, outcome: SampleResult) -> None:
        for text, category, file, line in outcome.warned:
            registry = self._processes.registries.setdefault(file, {})
            warnings.warn_explicit(text, category, file, line, _module_of(file), registry)
        self._chunk.keep(row, outcome.result())


@functools.cache
def _module_of(file: str) -> str:
    """Return the name of a file's module, which warning filters match on."""
    for name, module in list(sys.modules.items()):
        if module_attribute(module, "__file__") == file:
            return name
    return file.removesuffix(".py")


class _Child:
    """One process. It is sent the `first` messages, and answers the later ones in order."""

    def __init__(
        self, first: list[list[memoryview]], describe: Callable[[int], str], timeout: float
    ) -> None:
        self._first, self._describe, self._timeout = first, describe, timeout
        self.is_ready = self._is_ending = False
        self.failure: Exception | None = None
        """Only copies are raised: a traceback kept here would keep a dropped loader alive."""
        self.submitted = self._answered = 0
        self._awaited: deque[_Answer] = deque()
        self._sending = threading.Lock()
        self._last_compiling = time.monotonic()
        self._process: subprocess.Popen[bytes] | None = None
        self._connection, self._child_socket = socket.socketpair()
        self._connection.setblocking(True)
        for end in (self._connection, self._child_socket):
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        self._thread = threading.Thread(target=self._run, name="forebay_process", daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        """The number of unanswered messages, or -1 if the process died, so that its error is
        seen."""
        return -1 if self.failure else self.submitted - self._answered

    def submit(self, parts: list[memoryview]) -> _Answer:
        answer: _Answer = Future()
        with self._sending:
            if self.failure:
                raise copy.copy(self.failure)
            self._awaited.append(answer)
            with contextlib.suppress(OSError):  # Its thread will say why it has gone.
                messages.send(self._connection, parts)
        return answer

    def take_job(self, parts: list[memoryview], describe: Callable[[int], str]) -> bool:
        """Replace its job, unless it is still starting or has died."""
        if not self.is_ready or self.failure:
            return False
        self.submitted, self._describe = self.submitted + 1, describe
        self.submit(parts)
        return True

    def end(self) -> None:
        self._is_ending = True
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(_END_SECONDS)

    def _run(self) -> None:
        failure: Exception = UsageError("The loader was closed while a batch was awaited.")
        try:
            with self._child_socket, _unnamed_file() as notes:
                self._notes = notes.fileno()
                notes.write(bytes(PROGRESS.size))
                process = self._process = self._spawn()
                try:
                    self._serve(process)
                except (EOFError, ConnectionError):
                    if not self._is_ending:
                        failure = self._exit_error(process)
        except Exception as error:
            failure = error
        self.failure, self._first = failure, []
        self.end()
        if self._process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # And whatever it has started.
            self._process.wait()
        with self._sending:
            self._connection.close()
            while self._awaited:
                self._awaited.popleft().set_exception(copy.copy(failure))

    def _spawn(self) -> "subprocess.Popen[bytes]":
        shared = self._child_socket.fileno(), self._notes
        with self._child_socket:
            return subprocess.Popen(
                [sys.executable, "-uPc", _PROGRAM, *map(str, (os.getpid(), *shared, *sys.path))],
                stdin=subprocess.DEVNULL,
                env=os.environ | _ONE_THREAD,
                pass_fds=shared,
                start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
            )

    def _serve(self, process: "subprocess.Popen[bytes]") -> None:
        while self._first:
            messages.send(self._connection, self._first.pop(0))
        with selectors.PollSelector() as selector:
            selector.register(self._connection, selectors.EVENT_READ)
            while True:
                if not selector.select(min(1, (self._timeout or 4) / 4)):
                    if process.poll() is not None:  # A fork of it may hold the socket open.
                        raise EOFError
                    self._check_for_stall(process)
                elif self.is_ready:
                    self._take_answer()
                elif trace := messages.unpack(messages.receive(self._connection)):
                    raise UsageError(
                        f"A process could not load the dataset or the transform:\n{trace}Keep "
                        "them in your script or in a module on sys.path, or leave processes= out."
                    )
                else:
                    self.is_ready = True

    def _take_answer(self) -> None:
        parts = messages.receive(self._connection)
        self._answered += 1
        self._awaited.popleft().set_result(parts)

    def _progress(self) -> tuple[str | None, int, float]:
        stage, index, since = PROGRESS.unpack(os.pread(self._notes, PROGRESS.size, 0))
        return STAGES[stage], index, since

    def _stack(self, start: int) -> list[str]:
        """The calls that the process has dumped, from the innermost."""
        text = os.pread(self._notes, MIB, start).decode(errors="replace")
        calls = re.findall(r'File "(.*)", line (\d+) in (.*)', text)
        return [f"{name} at {file}:{line}" for file, line, name in calls]

    def _check_for_stall(self, process: "subprocess.Popen[bytes]") -> None:
        stage, index, since = before = self._progress()
        seconds = time.monotonic() - max(since, self._last_compiling)
        if not self._timeout or seconds < self._timeout:
            return
        if not self.is_ready and seconds > _LEAST_START_SECONDS:
            raise StallError(
                f"A process has been loading the dataset and the transform for {seconds:.0f} s.\n"
                "If that is only slow, pass a larger timeout=."
            )
        if stage is None:
            return
        start = os.fstat(self._notes).st_size
        process.send_signal(DUMP_SIGNAL)
        time.sleep(_DUMP_SECONDS)
        stack = self._stack(start)
        # Compiling a kernel for its first use is not a stall, nor is waiting for another to do so.
        if any(f"{os.sep}numba{os.sep}" in call or f"{jit.__file__}:" in call for call in stack):
            self._last_compiling = time.monotonic()
        elif self._progress() == before:
            raise StallError(
                f"Sample {index} ({self._describe(index)}) has been stuck in the {stage} stage for "
                f"{seconds:.1f} s, in {next(iter(stack), 'a process')}. Its process was ended.\n"
                "If it is only slow, pass a larger timeout=."
            )

    def _exit_error(self, process: "subprocess.Popen[bytes]") -> Exception:
        try:
            status = process.wait(_END_SECONDS / 2)
        except subprocess.TimeoutExpired:
            status = None
        how = "closed its connection" if status is None else f"exited with status {status}"
        if status and status < 0:
            how = f"was killed by {next((s.name for s in signal.Signals if s == -status), -status)}"
        stage, index, _ = self._progress()
        when = "between samples" if self.is_ready else "as it started"
        if stage:
            when = f"in the {stage} stage of sample {index} ({self._describe(index)})"
        fatal = os.pread(self._notes, MIB, 0).rfind(b"Fatal Python error")
        line = "".join(f", in {call}" for call in self._stack(fatal)[:1]) if fatal >= 0 else ""
        remedy = "Fix the sample or the code. With processes=0, a debugger can follow it."
        if status == -signal.SIGKILL:
            remedy = "If memory ran out, use fewer processes, or a smaller memory= budget."
        return ForebayError(f"A process of the loader {how} {when}{line}.\n{remedy}")


def _unnamed_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # It needs no folder that can be written to.
        return open(os.memfd_create("forebay"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
