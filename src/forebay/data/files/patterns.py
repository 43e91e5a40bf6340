"""Expand `::` lists, braces such as {000..146} or {a,b}, and wildcards into files."""

import os
from collections.abc import Callable
from typing import Any

from braceexpand import braceexpand

from forebay._system.remote import Location, Url, locate, matches, split_list
from forebay.data.files.archives import locate_file
from forebay.errors import DataError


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


def _expanded(text: str, storage: Any) -> list[str]:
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
