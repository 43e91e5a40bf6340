"""How commands print their results."""

import json
import re
from typing import Any

from forebay._system.terminal import plain

_KEYWORDS = {
    'on_error="skip"': "--on-error skip",
    'shuffle="blocks"': "--shuffle blocks",
    "shuffle=True": "--shuffle random",
    "allow_gaps=True": "--allow-gaps",
    "frames=True": "--frames",
    "with target= or": "with --target or",
    " (label_map= in Python)": "",
    "raise max_errors": "raise --max-errors",
    "max_errors goes": "--max-errors goes",
}


def as_flags(message: str) -> str:
    """A message of the library's, with its keyword arguments spelled as flags."""
    return re.sub("|".join(map(re.escape, _KEYWORDS)), lambda match: _KEYWORDS[match[0]], message)


def say(text: str = "") -> None:
    print(plain(text), flush=True)


def say_rows(rows: dict[str, object]) -> None:
    width = max(map(len, rows))
    for name, value in rows.items():
        say(f"{name:<{width}}  {value}")


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
