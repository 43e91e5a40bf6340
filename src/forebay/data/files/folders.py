"""List the files under a folder in the order of torchvision's `ImageFolder`."""

import os
import re
from collections.abc import Iterator
from typing import TypeAlias

from forebay._system.remote import Location, Url
from forebay.errors import DataError

FolderEntry: TypeAlias = os.DirEntry[str] | Url

_CLUTTER = frozenset(
    {"__macosx", "@eadir", "__pycache__", "lost+found", "$recycle.bin", "thumbs.db", "desktop.ini"}
)
_DOCUMENTATION = re.compile(r"(?i)(readme|licen[cs]e)(\.(txt|rst))?|.*\.md")


def is_clutter(name: str) -> bool:
    """Whether a file or folder is one that an operating system or a tool leaves behind."""
    return name.startswith(".") or name.lower() in _CLUTTER


def is_documentation(name: str) -> bool:
    """Whether a file is a README or a licence, which is published beside a dataset."""
    return bool(_DOCUMENTATION.fullmatch(name))


def has_clutter(path: str) -> bool:
    """Whether a member of an archive is clutter, or lies in a folder that is."""
    return any(is_clutter(part) for part in path.split("/") if part != "..")


def entries(folder: Location) -> list[FolderEntry]:
    """A folder's entries, sorted by name and without clutter."""
    try:
        listing = folder.iterdir() if isinstance(folder, Url) else os.scandir(folder)
        children: list[FolderEntry] = list(listing)
        return sorted((e for e in children if not is_clutter(e.name)), key=lambda e: e.name)
    except OSError as error:
        raise DataError(f"Could not list {folder}: {error.strerror}.") from None


def size_and_stamp(file: FolderEntry | Location) -> tuple[int, int]:
    try:
        status = file.stat()
    except OSError:  # A broken link. It is reported when read, at which point it can be skipped.
        return 0, 0
    return status.st_size, status.st_mtime_ns


def walk(root: Location) -> Iterator[tuple[str, list[FolderEntry]]]:
    """Each folder's path from `root` ("" for `root`, else ending in "/"), and its files."""
    yield "", [entry for entry in entries(root) if not _is_folder(entry)]
    for top in entries(root):
        if _is_folder(top):
            for name in sorted(_folders(root, top.name, (os.path.realpath(str(root)),))):
                yield name + "/", [entry for entry in entries(root / name) if not _is_folder(entry)]


def _is_folder(entry: FolderEntry) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _folders(root: Location, name: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(str(root / name))
    if real in ancestors:
        raise DataError(f"{root / name} is a link to a folder that holds it. Remove the link.")
    yield name
    for entry in entries(root / name):
        if _is_folder(entry):
            yield from _folders(root, f"{name}/{entry.name}", (*ancestors, real))
