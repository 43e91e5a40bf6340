"""Machine code on disk, in one file for each kernel, signature and kind of CPU.

A file holds the kernel's fingerprint, a checksum, and what numba pickles. One that is out of date
or damaged counts as missing, and is replaced. Whoever compiles a kernel holds a lock on it, so that
the other processes of a machine wait for the result. The system frees the lock if its holder dies.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import pickle
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numba import config, types
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from forebay._system.atomic import write_bytes
from forebay._system.fingerprint import fingerprint

# No kernel takes this long, so a holder that does has been suspended.
_PATIENCE_SECONDS = 120
_POLL_SECONDS = 0.02


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _spelled(kind: Any) -> Any:
    """Types as plain values. A named tuple's type name leaves out the order of its fields."""
    if not isinstance(kind, tuple | types.BaseTuple):
        return str(kind)
    named = getattr(kind, "instance_class", None)
    return named and (named.__module__, named.__qualname__, named._fields), [*map(_spelled, kind)]


def is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK | os.X_OK)


def folders(source: Path) -> list[Path]:
    """Where the kernels of a source file are looked for. New ones go in the first writable one."""
    beside = source.parent / "__pycache__"
    own = f"forebay/{source.parent.name}-{_digest(str(source.parent))}"
    if config.CACHE_DIR:
        is_read_only = not os.access(beside, os.W_OK)
        return [Path(config.CACHE_DIR, own), *[beside] * is_read_only]
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return [beside, home / own] if home.is_absolute() else [beside]


class KernelCache(NullCache):  # type: ignore[misc]
    """The files of one kernel, behind the methods that numba calls."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._function, self._context = kernel, kernel.py_func, kernel.targetctx

    @functools.cached_property
    def _fingerprint(self) -> bytes:
        return fingerprint(self._kernel)

    def _paths(self, signature: Any) -> list[Path]:
        source, name = Path(self._function.__code__.co_filename), self._function.__qualname__
        if not source.is_file():  # The function was typed at a prompt.
            return []
        settings = config.BOUNDSCHECK, int(config.OPT), config.LOOP_VECTORIZE, config.SLP_VECTORIZE
        target = self._context.codegen().magic_tuple(), sys.implementation.cache_tag, settings
        # Closures share a name, and differ only in their fingerprints.
        closure = self._function.__closure__ and self._fingerprint
        module = self._function.__module__
        key = _digest(repr((module, name, _spelled(signature), target, closure)))
        file = f"{source.stem}.{self._function.__name__}-{key}.nbc"
        return [folder / file for folder in folders(source.absolute())]

    def destination(self, signature: Any) -> Path | None:
        """The file in which this signature would be kept, if any folder is writable."""
        return next((path for path in self._paths(signature) if is_writable(path.parent)), None)

    def _header(self, payload: bytes) -> bytes:
        return self._fingerprint + hashlib.sha256(payload).digest()

    def read(self, signature: Any) -> bytes | None:
        """The pickled machine code, if some folder has it up to date."""
        size = len(self._header(b""))
        for path in self._paths(signature):
            with contextlib.suppress(OSError):
                content = path.read_bytes()
                if content[:size] == self._header(content[size:]):
                    return content[size:]
        return None

    def load_overload(self, signature: Any, context: Any) -> Any:
        if (payload := self.read(signature)) is None:
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        # A dynamic global is an address that holds only in this process.
        if not compiled.library.has_dynamic_globals and (path := self.destination(signature)):
            payload = serialize.dumps(compiled._reduce())
            with contextlib.suppress(OSError):  # A full disk costs only the cache.
                write_bytes(path, self._header(payload) + payload)

    @contextlib.contextmanager
    def claim(self, signature: Any, *, wait: bool) -> Iterator[bool]:
        """Take the turn to compile a signature. Yields false if another process has it still."""
        with contextlib.ExitStack() as stack:
            is_mine = True
            # Where files cannot be made or locked, each process compiles for itself.
            with contextlib.suppress(OSError):
                if path := self.destination(signature):
                    lock = path.with_suffix(".lock")
                    descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
                    stack.callback(os.close, descriptor)
                    is_mine = _lock(descriptor, _PATIENCE_SECONDS if wait else 0)
                    if is_mine:
                        stack.callback(_unlock, descriptor, lock)
            yield is_mine


def _lock(descriptor: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)


def _unlock(descriptor: int, lock: Path) -> None:
    # Whoever waits on the deleted file looks in the cache next, and finds the kernel there.
    with contextlib.suppress(OSError):
        lock.unlink()
    # Closing would not be enough if the user's program has forked meanwhile.
    fcntl.flock(descriptor, fcntl.LOCK_UN)
