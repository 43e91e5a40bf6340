"""List the files under a folder in the order of torchvision's `ImageFolder`."""

import os
import re
from collections.abc import Iterator
from typing import TypeAlias

from forebay._system.remote import Location, Url
from forebay.data import suffixes
from forebay.errors import DataError

FolderEntry: TypeAlias = os.DirEntry[str] | Url

_CLUTTER = frozenset(
    {"__macosx", "@eadir", "__pycache__", "lost+found", "$recycle.bin", "thumbs.db", "desktop.ini"}
)
_FILE_SUFFIXES = suffixes.MEDIA_SUFFIXES.union(
    suffixes.UNLISTED_IMAGE_SUFFIXES, suffixes.SOUND_SUFFIXES, ("txt", "xml", "yaml", "zip")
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
    """Raises for what cannot be reached and may be a folder, whose samples would be left out.

    One that is named as a file is listed, so that it is reported as a bad sample if it is one.
    """
    try:
        if entry.is_dir():
            return True
        if entry.is_symlink() and not _is_named_as_file(entry.name):
            entry.stat()
    except OSError as error:
        if not _is_named_as_file(entry.name):
            raise DataError(
                f"Could not reach {getattr(entry, 'path', entry)}, which may be a link to a folder "
                f"of samples: {error.strerror}.\nMount or restore what it leads to, or remove it."
            ) from None
    return False


def _is_named_as_file(name: str) -> bool:
    """A dot is no proof, since classes have names such as "001.Albatross"."""
    patterns = suffixes.TAR, suffixes.COMPRESSED_OR_PLAIN_TABLE, suffixes.JSON_LINES, _DOCUMENTATION
    return suffixes.suffix_of(name) in _FILE_SUFFIXES or any(p.fullmatch(name) for p in patterns)


def _folders(root: Location, name: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(str(root / name))
    if real in ancestors:
        raise DataError(f"{root / name} is a link to a folder that holds it. Remove the link.")
    yield name
    for entry in entries(root / name):
        if _is_folder(entry):
            yield from _folders(root, f"{name}/{entry.name}", (*ancestors, real))
