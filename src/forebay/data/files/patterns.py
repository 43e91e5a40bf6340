"""Expand `::` lists, braces such as {000..146} or {a,b}, and wildcards into files."""

import os
import re
from collections.abc import Callable
from typing import Any

from braceexpand import braceexpand

from forebay._system.remote import Location, Url, locate, matches, split_list
from forebay.data.files.archives import locate_file
from forebay.errors import DataError, UsageError

_MOST_NAMES = 1_000_000
_RANGE = re.compile(r"(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?")


def files_named(
    text: str, storage: Any, wanted: Callable[[str], object] = bool, scratch: Location | None = None
) -> list[Location]:
    """List the paths in `text`, in order. Each exists, and may be a folder or in an archive.

    Of what a wildcard matches, only the names that are `wanted` count.
    """
    return [
        file
        for entry in listed(text)
        for name in _expanded(entry, storage)
        for file in _matching(locate_file(name, storage, scratch), wanted)
    ]


def listed(text: str) -> list[str]:
    return [text] if os.path.exists(text) else split_list(text)


def _count_names(text: str) -> int:
    """How many names the braces stand for. `braceexpand` would hold whole ranges in memory."""
    # For each open brace: the names in its finished alternatives, and those in the current one.
    groups = [[0, 1]]
    for part in re.split(r"([{},])", text):
        if part == "{":
            groups.append([0, 1])
        elif len(groups) == 1:
            continue
        elif part == ",":
            groups[-1] = [sum(groups[-1]), 1]
        elif part == "}":
            names = sum(groups.pop())
            groups[-1][1] *= names
        elif span := _RANGE.fullmatch(part):
            first, last = (ord(end) if end.isalpha() else int(end) for end in span.group(1, 2))
            groups[-1][1] *= abs(last - first) // (int(span[3] or 1) or 1) + 1
    return groups[0][1]


def _expanded(text: str, storage: Any) -> list[str]:
    if (total := _count_names(text)) > _MOST_NAMES:
        raise UsageError(
            f"The braces in {text} stand for {total:,} names, and the limit is {_MOST_NAMES:,}.\n"
            "Check the range, or use a wildcard."
        )
    try:
        names = list(braceexpand(text, escape=False))
    except ValueError:  # A brace with no partner is part of a name.
        return [text]
    if names == [text] or _is_web(path := locate(text, storage)):
        return names
    return [text] if path.exists() else names


def _is_web(path: Location) -> bool:
    return isinstance(path, Url) and path.is_web


def _matching(path: Location, wanted: Callable[[str], object]) -> list[Location]:
    if _is_web(path) and "." not in path.name and "*" not in path.name:
        raise DataError(
            f"{path} names no file, and a web server's folders are not searched.\n"
            "Name the tars or other files, as in train-{000..146}.tar, or download the folder."
        )
    if path.exists():
        return [path]
    if paths := [match for match in matches(path) if wanted(match.name)]:
        return paths
    raise DataError(f"{path} does not exist.")
