"""Resolve a path or URL that may lead into a zip or a tar, such as data.zip/train."""

import glob
from collections.abc import Collection
from typing import Any

from forebay._system.remote import Location, Url, locate
from forebay.data.files.archive_paths import InArchive, stretch_of
from forebay.data.files.folders import entries
from forebay.data.files.tars import Tar
from forebay.data.files.zips import Zip
from forebay.data.suffixes import MEDIA_SUFFIXES, READABLE_TAR, TAR, suffix_of


def locate_in(given: Any, storage: Any = None, scratch: Location | None = None) -> Location:
    """As `locate`, but an archive is a folder. What must be spooled goes to `scratch`'s disk.

    The result is read with `/`, `exists`, `is_dir`, `is_file`, `iterdir`, `stat`, `open`,
    `read_bytes`, `open_file` and `read_source`. It pickles, unless it is in a compressed tar.
    """
    return as_folder(locate_file(given, storage, scratch), scratch)


def locate_file(given: Any, storage: Any = None, scratch: Location | None = None) -> Location:
    """As `locate_in`, but an archive at the path's end stays a file."""
    path = locate(given, storage)
    if isinstance(path, InArchive):
        return path
    inside: Location | None = None
    for ancestor in _lineage(path)[:-1]:
        here = as_folder(ancestor if inside is None else inside / ancestor.name, scratch)
        inside = here if isinstance(here, InArchive) else None
    return path if inside is None else inside / path.name


def check_not_compressed(given: Any, storage: Any) -> None:
    """Refuse a path that is or leads into a compressed tar, before that tar is spooled."""
    for path in _lineage(locate(given, storage)):
        if glob.has_magic(path.name) or "{" in path.name:
            return
        if READABLE_TAR.fullmatch(path.name):
            stretch_of(as_folder(path, None))


def _lineage(path: Location) -> list[Location]:
    """The folders that lead to a path, from the top, and then the path itself."""
    paths = []
    while path.name and not _is_host(path):
        paths.append(path)
        path = path.parent
    return paths[::-1]


def _is_host(path: Location) -> bool:
    return isinstance(path, Url) and path.is_web and not path.parent.is_web


def as_folder(path: Location, scratch: Location | None) -> Location:
    """The top of an archive, or else the path as it is."""
    kind = Zip if suffix_of(path.name) == "zip" else Tar
    is_archive = kind is Zip or READABLE_TAR.fullmatch(path.name)
    return InArchive(kind(path, scratch)) if is_archive and path.is_file() else path


def unwrapped(path: Location, classes: Collection[str] = ()) -> Location:
    """Descend from an archive's root to the folder that was archived, if no sample is beside it.

    Below that one, a lone folder of files is a class, unless it repeats its parent's name.
    """
    if not isinstance(path, InArchive) or path.inner:
        return path
    folder = path
    while True:
        children = [entry for entry in entries(folder) if entry.is_dir() or _is_sample(entry.name)]
        if len(children) != 1 or not children[0].is_dir() or children[0].name in classes:
            return folder
        inner = folder / children[0].name
        is_wrapper = folder is path or inner.name == folder.name
        if not (is_wrapper or any(entry.is_dir() for entry in entries(inner))):
            return folder
        folder = inner


def _is_sample(name: str) -> bool:
    return bool(TAR.fullmatch(name)) or suffix_of(name) in MEDIA_SUFFIXES
