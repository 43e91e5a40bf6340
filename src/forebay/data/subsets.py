"""Which samples a subset has: by number, by mask, by key, or from a list file."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.local_paths import local_path
from forebay._system.terminal import count, some
from forebay._system.text import read_whole
from forebay.data.inference import TARGET_NAMES
from forebay.data.labels import key_finder, keys_like
from forebay.data.tables.label_file import KEY_HEADINGS, MOST_LIST_BYTES, Find, keyed_rows
from forebay.data.tables.rows import SEPARATORS, split_rows
from forebay.errors import DataError, UsageError

# What may follow a key on its line: a label, after any of the usual separators.
_AFTER_KEY = re.compile(r"\s*[\s,;|]")
_CELL = re.compile(r'[^\s,;|"]+')
_WHOLE_CELL = re.compile(r'"((?:[^"]|"")*)"|([^\t,;|"]+)')
_COMMENT = re.compile(r"\s#.*")
_EXTENSION = re.compile(r"\.[A-Za-z]\w{1,4}$")
# How the name of a file, and of a copy of one, may go on after a space or a comma.
_REST_OF_NAME = re.compile(r"[ ,;|][^\t,;|]*(/|\\|\.[A-Za-z]\w{1,4}\b)")
_COPY = re.compile(r" (\(\d+\)|(- )?[Cc]opy)(\.|$| )")


def _finder(names: Iterable[str], keys: Iterable[str], describe: Callable[[int], str]) -> Find:
    """Return a function that finds samples by these names, without holding the other keys.

    The parts of a concatenation may give one key to different samples.
    """
    likely = keys_like(names, keys)
    samples, find, twins = list(likely), key_finder(likely.values()), dict[str, list[int]]()
    for sample, key in likely.items():
        twins.setdefault(key, []).append(sample)

    def find_one(name: str) -> int | None:
        if (at := find(name)) is None:
            return None
        for twin in twins[likely[first := samples[at]]][1:]:
            if describe(twin) != describe(first):
                raise DataError(
                    f"The key {name!r} names both {describe(first)} and {describe(twin)}.\n"
                    "Take a subset of each part before fb.concat, or give indices."
                )
        return first

    return find_one


def choose(which: Any, size: int, keys: Iterable[str], describe: Callable[[int], str]) -> Array:
    if isinstance(which, str | os.PathLike):
        return _from_file(local_path(which, "subset"), keys, describe)
    try:
        items = np.asarray(which if hasattr(which, "__array__") else list(which))
    except (TypeError, ValueError):
        raise UsageError("A subset needs indices, keys, a mask or a list file.") from None
    if items.ndim != 1 or not len(items) or (items.dtype == bool and not items.any()):
        raise UsageError("A subset needs a flat list with at least one sample.")
    if items.dtype.kind in "UO" and all(isinstance(item, str | os.PathLike) for item in items):
        find = _finder(map(os.fspath, items), keys, describe)
        rows = [find(os.fspath(item)) for item in items]
        if missing := [repr(str(key)) for key, at in zip(items, rows, strict=True) if at is None]:
            raise DataError(f"No sample has the key {some(missing)}. See data.key(0) for one.")
        return np.array(rows, np.int64)
    if items.dtype == bool and len(items) == size:
        return np.flatnonzero(items)
    if items.dtype.kind not in "iu":
        raise UsageError(f"A subset needs whole numbers, keys, or a mask of {size:,} booleans.")
    if len(items) == size > 2 and items.min() == 0 and items.max() == 1:
        raise UsageError("These are all 0 or 1. If they are a mask, make them booleans.")
    if (outside := (items >= size) | (items.astype(np.int64) < -size)).any():
        raise UsageError(f"There is no sample {items[outside][0]} among {size:,}.")
    return items.astype(np.int64) % size


def _from_file(path: Path, keys: Iterable[str], describe: Callable[[int], str]) -> Array:
    if not (text := read_whole(path, MOST_LIST_BYTES)).strip():
        raise DataError(f"{path} is empty.\nWrite one key on each line.")
    lines = [_unquoted(line.strip()) for line in text.split("\n")]
    find = _finder(_names_in(lines), keys, describe)
    try:
        return _from_lines(path, lines, find)
    except DataError:
        # The file may be a table with titles, or with its keys in a later column.
        with contextlib.suppress(DataError):
            lines = _with_keys_first(path, text, lines, find)
    return _from_lines(path, lines, find)


def _with_keys_first(path: Path, text: str, lines: list[str], find: Find) -> list[str]:
    """Read a file as `labels=` does. Return its lines without titles, each starting with its key.

    A row that could name a missing sample is kept, so that it is reported.
    """
    table = keyed_rows(path, text, find)
    at, first = table.key_column, table.named[min(table.named)]
    headings = {*KEY_HEADINGS, *TARGET_NAMES}
    headers = [
        line
        for line, cells in table.above
        if len(cells) > 1
        and cells[at:]
        and not _EXTENSION.search(cells[at])
        and headings & set(map(str.lower, cells))
    ]
    if at and table.separator == " " and not (headers or first[0].isdecimal()):
        return lines  # The words before the key could be the start of another file's name.
    moved = lines.copy()
    for line, cells in table.rows if at else ():
        if cells[at:] and not cells[0].startswith("#"):
            moved[line - 1] = "\t".join([cells[at], *cells[:at], *cells[at + 1 :]])
    for line, cells in table.above:
        is_title = _EXTENSION.search(first[at]) and not any(map(_EXTENSION.search, cells))
        if is_title or line <= max(headers, default=0):
            moved[line - 1] = ""
    return moved


def _unquoted(line: str) -> str:
    """A line whose key is in quotation marks, as its cells with tabs between them."""
    if not line.startswith('"'):
        return line
    rows = (cells for separator in SEPARATORS + " " for _, cells in split_rows(line, separator))
    # Under any other separator than the line's own, the first cell runs on past the key.
    return "\t".join(min(rows, key=lambda cells: len(cells[0]), default=[]))


def _ends(line: str) -> list[int]:
    """The offsets at which the key on a line may end, from last to first."""
    return [len(line), *reversed([match.start() for match in _AFTER_KEY.finditer(line)])]


def _names_in(lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield from (line[:end] for end in _ends(line))
        yield from _CELL.findall(line)
        for quoted, bare in _WHOLE_CELL.findall(line):
            yield quoted.replace('""', '"') or bare.strip()


def _split(line: str, find: Find) -> tuple[int | None, str, str]:
    """The sample that the longest start of a line names, that start, and what follows it."""
    for end in _ends(line):
        key, rest = line[:end], line[end:]
        goes_on = _COPY.match(rest) or (_REST_OF_NAME.match(rest) and not _EXTENSION.search(key))
        if key and not goes_on and (sample := find(key)) is not None:
            return sample, key, rest
    return None, key, rest


def _from_lines(path: Path, lines: list[str], find: Find) -> Array:
    samples: list[int] = []
    missing = []
    has_bare_key, doubt = False, None
    for number, line in enumerate(lines, start=1):
        sample, key, rest = _split(line, find)
        is_heading = not samples and key.lower() in KEY_HEADINGS
        if sample is None:
            if line.strip(',;|\t "') and not (line.startswith("#") or is_heading):
                missing.append(f"line {number} ({line!r:.80})")
            continue
        for cell in _CELL.findall(_COMMENT.sub("", rest)):
            if (_EXTENSION.search(cell) or "/" in cell) and find(cell) not in (None, sample):
                raise DataError(
                    f"{path}, line {number} names both {key} and {cell}.\n"
                    "Give each sample a line of its own."
                )
        if is_heading:
            raise DataError(
                f"{path}, line {number}: {key!r} could be a heading or a sample.\n"
                "Put # before a heading, or ./ before a sample."
            )
        has_bare_key |= not rest
        if rest.startswith(" ") and not _EXTENSION.search(key) and rest.lstrip()[0] not in "#,;|":
            doubt = doubt or f"line {number}: no sample is called {line!r:.80}, but one is {key!r}"
        samples.append(sample)
    if not missing and not samples:
        raise DataError(f"{path} lists no samples.\nWrite one key on each line.")
    if missing:
        raise DataError(
            f"{path} has {count(len(missing), 'line')} that name no sample of the data, and "
            f"{len(samples):,} that do: {some(missing)}.\n"
            "Start each line with a path relative to the source, or with # to pass it over. "
            "If a label looks like a path, put a tab before it."
        )
    # Where other lines have no label, what follows a space may as well be part of a name.
    if doubt and has_bare_key:
        raise DataError(f"{path}, {doubt}.\nRemove the line, or put a comma before its label.")
    return np.array(samples, np.int64)
