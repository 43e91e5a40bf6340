"""Tell the user that a wait is the compiler's."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

_NOTICE = "forebay is compiling its kernels for this CPU. Later runs will load them from disk."
_ERASE_LINE = "\r\x1b[K"
# A wait that is shorter than this needs no explanation.
QUIET_SECONDS = 1.0

_seconds = 0.0
_names: set[str] = set()
_has_told = False


def _write(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(text, end="", file=sys.stderr, flush=True)


def _is_free_terminal() -> bool:
    # A live progress bar replaces `sys.stderr`, and owns the terminal's last line.
    return sys.stderr is sys.__stderr__ and os.isatty(2)


def _announce() -> None:
    global _has_told
    if not _has_told and sys.stderr is not None:
        _has_told = True
        _write(_NOTICE + "\n")


@contextlib.contextmanager
def _calling_after(seconds: float, function: Callable[[], None]) -> Iterator[None]:
    """Call a function once the block has taken this long, and never after the block has ended."""
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), function)
    timer.daemon = True
    if seconds <= 0:
        function()
    else:
        with contextlib.suppress(RuntimeError):  # A lack of threads must not stop the compiler.
            timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()


@contextlib.contextmanager
def showing(name: str) -> Iterator[None]:
    """Show one line that stays, and on a terminal another that names the present kernel."""
    global _seconds
    _names.add(name)
    started, is_live = time.monotonic(), False

    def show() -> None:
        nonlocal is_live
        _announce()
        if is_live := _has_told and _is_free_terminal():
            seconds = _seconds + time.monotonic() - started
            _write(f"{_ERASE_LINE}Kernel {len(_names)}, after {seconds:.0f} s: {name.lstrip('_')}")

    try:
        with _calling_after(QUIET_SECONDS - _seconds, show):
            yield
    finally:
        _seconds += time.monotonic() - started
        if is_live:
            _write(_ERASE_LINE)
