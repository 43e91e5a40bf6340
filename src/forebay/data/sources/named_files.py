"""Match the file names in a table or an annotation file to the files under a folder."""

import functools
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import xxhash

from forebay._credentials import redacted
from forebay._system.arrays import Array
from forebay._system.remote import REQUESTS_AT_ONCE, Location, Url
from forebay._system.terminal import some
from forebay.data.files.folders import is_clutter
from forebay.data.labels import folded
from forebay.data.strings import Strings, StringsBuilder
from forebay.data.suffixes import (
    IMAGE_SUFFIXES,
    RARE_IMAGE_SUFFIXES,
    SOUND_SUFFIXES,
    SUFFIXES,
    suffix_of,
)
from forebay.errors import DataError

MISSING = -1
"""The size of a file that is not there."""

_PICTURES = IMAGE_SUFFIXES | RARE_IMAGE_SUFFIXES
_RECORDINGS = SOUND_SUFFIXES | SUFFIXES["video"]
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|[A-Za-z][\w+.-]+://|~/")


class PathError(Exception):
    """A name is ambiguous or outside the root. The message is written to follow the name."""


def is_picture(name: str) -> bool:
    return suffix_of(name) in _PICTURES


def stamp_order(stamps: Array, keys: Strings) -> None:
    """Mix the samples' order into the first stamp: a pack depends on it, though shards do not.

    Only one stamp changes, so that deleting a bad sample still leaves most shards as they were.
    """
    stamps[0] ^= xxhash.xxh3_64_intdigest(keys.data.data) >> 1


class _FolderListing:
    """The listing of one folder, searchable by exact or approximate name."""

    def __init__(self, path: Location) -> None:
        self.files: dict[str, Url | None] = {}
        """A listed URL knows its size, which saves a request."""
        self.folders: set[str] = set()
        try:
            for entry in path.iterdir() if isinstance(path, Url) else os.scandir(path):
                if entry.is_dir():
                    self.folders.add(entry.name)
                else:
                    self.files[entry.name] = entry if isinstance(entry, Url) else None
        except OSError as error:
            raise DataError(f"Could not list {path}: {error.strerror}.") from None

    @functools.cached_property
    def _stems(self) -> dict[str, list[str]]:
        """The files by their names without an extension. A picture outweighs a sound or video."""
        pictures = filter(is_picture, self.files)
        recordings = (name for name in self.files if suffix_of(name) in _RECORDINGS)
        return _by_stem(recordings) | _by_stem(pictures)

    @functools.cached_property
    def _folded_files(self) -> dict[str, list[str]]:
        stems = ((stem, name) for stem, names in self._stems.items() for name in names)
        pairs = *((name, name) for name in self.files), *stems
        return _grouped((folded(spelling), name) for spelling, name in pairs)

    @functools.cached_property
    def _folded_folders(self) -> dict[str, list[str]]:
        return _grouped((folded(name), name) for name in self.folders)

    def files_like(self, name: str) -> list[str]:
        if name in self.files:
            return [name]
        return self._stems.get(name) or self._folded_files.get(folded(name), [])

    def folders_like(self, name: str) -> list[str]:
        return [name] if name in self.folders else self._folded_folders.get(folded(name), [])


def _by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    return _grouped((name.rpartition(".")[0], name) for name in names)


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


class NamedFiles:
    """Finds files under a root folder, listing only the folders that the names mention.

    A name may have backslashes, lack a media file's extension, differ in letter case or in how
    accents are composed, or start with the root's path. On a web server, names must be exact.
    """

    def __init__(self, root: Location) -> None:
        self.root, self.is_web = root, isinstance(root, Url) and root.is_web
        if not (self.is_web or root.is_dir()):
            raise DataError(
                f"{root} {'is not a folder' if root.exists() else 'does not exist'}.\n"
                "Give the folder that holds the images."
            )
        self._listed: dict[str, _FolderListing] = {}
        spellings = [str(root)]
        if isinstance(root, Path):
            spellings = [Path(os.path.abspath(root)).as_posix(), root.resolve().as_posix()]
        self._prefixes = [path.rstrip("/") + "/" for path in spellings]
        parts = self._prefixes[0].split("/")
        self._root_tails = ["/".join(parts[at:]) for at in range(1, len(parts) - 1)]

    def _folder(self, key: str) -> _FolderListing:
        if key not in self._listed:
            self._listed[key] = _FolderListing(self.root / key.rstrip("/") if key else self.root)
        return self._listed[key]

    def _relative(self, name: str) -> str:
        name = name.replace("\\", "/")
        if not _ABSOLUTE.match(name):
            name = posixpath.normpath(name)
            if name.partition("/")[0] != "..":
                return name
            name = self._prefixes[0] + name
        if "://" not in name:
            name = posixpath.normpath(os.path.expanduser(name))
        for prefix in self._prefixes:
            if name.startswith(prefix) and ".." not in name[len(prefix) :].split("/"):
                return name[len(prefix) :].lstrip("/")
        raise PathError(
            f"leads out of {self.root}.\nWrite the paths relative to that folder, or give a "
            "folder that holds them all."
        )

    def _matches(self, name: str) -> list[str]:
        *above, last = name.split("/")
        keys = [""]
        for part in above:
            keys = [f"{key}{it}/" for key in keys for it in self._folder(key).folders_like(part)]
        return [key + file for key in keys for file in self._folder(key).files_like(last)]

    @functools.cached_property
    def _wrapper(self) -> str:
        """The only folder in the root, as unpacking an archive often leaves."""
        top = self._folder("")
        folders = [name for name in top.folders if not is_clutter(name)]
        return folders[0] if len(folders) == 1 and not any(map(is_picture, top.files)) else ""

    def find(self, name: str) -> tuple[str, bool]:
        """The path from the root, and whether a file may be there. Raises `PathError`."""
        if not name:
            return "", False
        name = self._relative(name)
        if self.is_web:
            return name, is_picture(name) or suffix_of(name) in _RECORDINGS
        keys = self._matches(name)
        for tail in () if keys else self._root_tails:
            if name.startswith(tail) and (keys := self._matches(name[len(tail) :])):
                break
        if not keys and self._wrapper:
            keys = self._matches(f"{self._wrapper}/{name}")
        if len(keys) > 1:
            raise PathError(
                f"could be any of {some(sorted(keys))} in {self.root}.\n"
                "Write the file's whole name, or move the others away."
            )
        return (keys[0], True) if keys else (name, False)

    def find_all(self, names: Iterable[str], describe: Callable[[int], str]) -> Strings:
        """The path from the root for each name. `describe` locates a name's index in an error."""
        keys = StringsBuilder()
        for index, name in enumerate(names):
            try:
                keys.append(self.find(name)[0])
            except PathError as error:
                raise DataError(f"{describe(index)}: {redacted(name)!r:.200} {error}") from None
        return keys.finish()

    def facts(self, keys: Strings) -> Array:
        """N×2: each file's size, or `MISSING`, and a number that changes when the file does."""
        row = np.dtype((np.int64, 2))
        if not self.is_web:
            return np.fromiter(map(self._size_and_stamp, keys), row, len(keys))
        names = iter(keys)
        batches = iter(lambda: list(itertools.islice(names, 32 * REQUESTS_AT_ONCE)), [])
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            facts = (fact for batch in batches for fact in pool.map(self._size_and_stamp, batch))
            return np.fromiter(facts, row, len(keys))

    def _size_and_stamp(self, key: str) -> tuple[int, int]:
        above, slash, name = key.rpartition("/")
        try:
            if self.is_web and key:
                status = (self.root / key).stat()
            elif url := self._listed[above + slash].files[name]:
                status = url.stat()
            else:
                status = os.stat(f"{self.root}/{key}")
        except (KeyError, OSError):
            return MISSING, 0
        return status.st_size, status.st_mtime_ns

    def contents(self) -> str:
        """A sentence on what the root holds, for when none of the names is found."""
        if self.is_web:
            return "A web server's files must be named exactly, with their extensions."
        top = self._folder("")
        names = [*(f"{name}/" for name in sorted(top.folders)), *sorted(top.files)]
        return f"{self.root} holds {some(names, shown=5) or 'nothing'}."
