"""Parse label maps, which rename labels, and build the error that suggests one."""

import difflib
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from forebay._system.terminal import some
from forebay.errors import DataError, UsageError

# Labels such as <=50K contain an equals sign.
_EQUALS = re.compile(r"(?<![<>!=])=(?!=)")
_MOST_SUGGESTIONS = 20


def read_label_map(given: Any) -> dict[str, str]:
    """Read a mapping, or strings that are each JSON, a JSON file's path, or OLD=NEW pairs."""
    if isinstance(given, Mapping):
        return {str(old).strip(): str(new).strip() for old, new in given.items()}
    texts = [given] if isinstance(given, str | os.PathLike) else given or []
    return {old: new for text in texts for old, new in _pairs(os.fspath(text)).items()}


def _pairs(text: str) -> dict[str, str]:
    if (is_file := os.path.isfile(text)) or text.lstrip().startswith("{"):
        try:
            content = json.loads(Path(text).read_bytes() if is_file else text)
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(f"The label map {text:.200} is not a JSON object: {error}.") from None
        if isinstance(content, dict):
            return read_label_map(content)
    for pieces in ([text], text.split(",")):
        pairs = [_EQUALS.split(piece) for piece in pieces]
        if all(len(pair) == 2 for pair in pairs):
            return read_label_map(dict(pairs))
    raise UsageError(
        f'The label map {text!r:.200} is not OLD=NEW, JSON such as {{"OLD": "NEW"}}, or a JSON '
        "file."
    )


def unseen_labels(location: str, unseen: Sequence[str], classes: Sequence[str]) -> DataError:
    known = {name.casefold(): name for name in classes}
    guesses = {
        label: known[close]
        for label in unseen[:_MOST_SUGGESTIONS]
        for close in difflib.get_close_matches(label.casefold(), known, 1)
    }
    if guesses:
        flag = shlex.quote(json.dumps(guesses, ensure_ascii=False))
        remedy = f"If they are the same classes, pass --label-map {flag} (label_map= in Python)."
    else:
        remedy = "Remove these samples, or rename their labels with --label-map OLD=NEW."
    return DataError(
        f"{location}: training never saw the label {some(list(map(repr, unseen)), shown=6)}. "
        f"Its classes are {some(list(map(repr, classes)), shown=10)}.\n{remedy}"
    )
