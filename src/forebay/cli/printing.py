"""Print the results, warnings and errors of commands."""

import atexit
import contextlib
import gc
import json
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from forebay._system.terminal import plain
from forebay.errors import ForebayError, UsageError

_GC_THRESHOLD = 50_000
_KEYWORDS = {
    'on_error="skip"': "--on-error skip",
    'shuffle="blocks"': "--shuffle blocks",
    'shuffle="rank_blocks"': "--shuffle rank_blocks",
    "shuffle=True": "--shuffle random",
    "allow_gaps=True": "--allow-gaps",
    "copy=False": "--no-copy",
    "update=True": "--update",
    "frames=True": "--frames",
    "flow=True": "--flow",
    "flow=False": "--no-flow",
    "with target= or": "with --target or",
    " (label_map= in Python)": "",
    ", or use a smaller working_set_size": " with -m",
    'weights="balanced" needs a forebay Dataset': "--balanced needs data",
    " Pass an array with a weight for each sample.": "",
    "raise max_errors": "raise --max-errors",
    "max_errors goes": "--max-errors goes",
}


def as_flags(message: str) -> str:
    """Rewrite the keyword arguments in a library message as command-line flags."""
    if sys.argv[1:2] not in (["pack"], ["train"]):
        message = message.replace(', or pass on_error="skip" to leave it out', "")
    if sys.argv[1:2] in (["info"], ["verify"], ["unpack"]):
        message = re.sub(r"\broot=(?![\w'\"])", "--root", message)
    return re.sub("|".join(map(re.escape, _KEYWORDS)), lambda match: _KEYWORDS[match[0]], message)


def say(text: str) -> None:
    print(plain(text), flush=True)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"Warning: {as_flags(plain(str(message)))}", file=sys.stderr)


def _skip_last_collection() -> None:
    if "torch" not in sys.modules:  # Its extensions would report their objects as leaks.
        gc.freeze()


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Print a forebay error as one message, and exit with 2 for a usage error or 1 otherwise."""
    warnings.showwarning = _show_warning
    # Looking for cycles among the objects of numba and torch, as they load and again at the exit,
    # would take a quarter of a short command's time.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_last_collection)
    try:
        yield
    except ForebayError as error:
        print(f"Error: {as_flags(plain(str(error)))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
