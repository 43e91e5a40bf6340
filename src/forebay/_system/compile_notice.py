"""Tell the user that a wait is the compiler's."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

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


@contextlib.contextmanager
def showing(name: str) -> Iterator[None]:
    """Show one line that stays, and on a terminal another that names the present kernel."""
    global _seconds, _has_told
    if _seconds >= QUIET_SECONDS and not _has_told and sys.stderr is not None:
        _has_told = True
        _write(_NOTICE + "\n")
    _names.add(name)
    if is_live := _has_told and _is_free_terminal():
        _write(f"{_ERASE_LINE}Kernel {len(_names)}, after {_seconds:.0f} s: {name.lstrip('_')}")
    started = time.monotonic()
    try:
        yield
    finally:
        _seconds += time.monotonic() - started
        if is_live:
            _write(_ERASE_LINE)
