"""Present the files in an archive as paths, so that code for folders also reads archives."""

import bisect
import errno
import os
import posixpath
import re
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from forebay._system.arrays import Array
from forebay._system.remote import Location, Reader, Url
from forebay._system.sizes import GIB, MIB, format_size
from forebay.data.files.origin import Coding, Origin
from forebay.data.files.refusal import not_in_place
from forebay.data.strings import StringsBuilder, encode
from forebay.errors import DataError

MOST_RATIO, ANY_RATIO_BYTES, MOST_MEMBER_BYTES = 250, 256 * MIB, 64 * GIB
_DEEPEST = 100

_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_SLASH = re.compile(r"[/\\]")


def checked_name(archive: Location, name: str) -> str:
    """A member's path from the top of its archive, which is "" for the top itself."""
    if _ABSOLUTE.match(name) or "\0" in name or (".." in name and ".." in _SLASH.split(name)):
        raise DataError(
            f"{archive} holds the name {name!r}, which leads out of it.\n"
            "Make the archive again from inside the folder, with relative names."
        )
    if (name := posixpath.normpath(name)).count("/") > _DEEPEST:
        raise DataError(f"{archive} has folders nested over {_DEEPEST} deep. Flatten them.")
    return "" if name == "." else name


def check_expansion(
    subject: object, packed: int, expanded: int, remedy: str = "unpack it and give the folder"
) -> None:
    if expanded > max(ANY_RATIO_BYTES, MOST_RATIO * packed):
        raise DataError(
            f"{subject} expands from {format_size(packed)} to {format_size(expanded)} or more, and "
            f"the limit is {MOST_RATIO} times its size.\n"
            f"If you trust it, {remedy}."
        )


def check_member_size(archive: Location, name: str, size: int) -> None:
    if size > MOST_MEMBER_BYTES:
        raise DataError(
            f"{name} in {archive} expands to {format_size(size)}, and the limit for a member is "
            f"{MOST_MEMBER_BYTES // GIB} GiB.\nIf you trust it, unpack it and give the folder."
        )


class ArchiveNames:
    """An archive's names in sorted order, where a folder's ends in a slash.

    Each has a row of numbers: its size, its stamp, and what its kind of archive needs to read it.
    """

    def __init__(self, archive: Location, names: list[str], rows: Array) -> None:
        order = sorted(range(len(names)), key=names.__getitem__)
        builder, last, folders = StringsBuilder(), "", set()
        for name in map(names.__getitem__, order):
            if name == last and not name.endswith("/"):
                raise DataError(f"{archive} holds {name} twice.\nGive each file its own name.")
            builder.append(last := name)
            while (name := name.rpartition("/")[0]) and name not in folders:
                folders.add(name)
        self.names, self.rows = builder.finish(), rows[order]
        raw = map(self.names.raw, range(len(names)))
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, raw), np.uint64).view(np.int64)
        self._by_hash = np.argsort(hashes)
        self._hashes = hashes[self._by_hash]
        if both := [name for name in folders if self.find(name) is not None]:
            raise DataError(f"{archive} holds {min(both)} as a file and as a folder. Rename one.")

    def find(self, name: str) -> int | None:
        """The index of the file with this name, or `None`."""
        wanted = int.from_bytes(xxhash.xxh3_64_digest(raw := encode(name)), signed=True)
        at = int(self._hashes.searchsorted(wanted))
        while at < len(self._hashes) and self._hashes[at] == wanted:
            if self.names.raw(number := int(self._by_hash[at])) == raw:
                return number
            at += 1
        return None

    def under(self, folder: str) -> range:
        """The indices of everything in a folder, at any depth."""
        if not folder:
            return range(len(self.names))
        # "0" is the character after the slash.
        return range(*(bisect.bisect_left(self.names, folder + end) for end in "/0"))


class Archive:
    """A zip or a tar. Nothing is read until `members` is first used."""

    position_column: int
    """The column of a member's row that grows with its place in the archive."""

    def __init__(self, path: Location, scratch: Location | None) -> None:
        self.path, self.scratch = path, scratch

    @property
    def members(self) -> ArchiveNames:
        raise NotImplementedError

    def reader(self, number: int) -> Reader:
        """A thread-safe reader of one member, which raises `OSError` if that is damaged."""
        raise NotImplementedError

    def is_in_place(self, number: int) -> bool:
        """Whether any part of a member can be read without all that comes before it."""
        return True

    @property
    def stretch(self) -> tuple[Location, int]:
        """The real file that holds the archive's bytes unchanged, and where they start in it."""
        return stretch_of(self.path)

    def extent(self, number: int) -> tuple[int, int]:
        """Where a member's data starts in the archive, and how many bytes it takes there."""
        raise NotImplementedError


class InArchive(Url):
    """A file or folder in an archive, or its root. It is read by ranges, like a URL."""

    def __init__(self, archive: Archive, inner: str = "", number: int | None = None) -> None:
        super().__init__(None, inner, f"{archive.path}/{inner}")
        self.archive, self.inner, self._number = archive, inner, number

    def __truediv__(self, name: str) -> "InArchive":
        inner = posixpath.normpath(f"./{self.inner}/{name}")
        return InArchive(self.archive, "" if inner == "." else inner)

    @property
    def name(self) -> str:
        return self.inner.rpartition("/")[2] or self.archive.path.name

    @property
    def parent(self) -> Any:
        return self / ".." if self.inner else self.archive.path.parent

    @property
    def is_in_place(self) -> bool:
        return self.archive.is_in_place(self._file())

    @property
    def number(self) -> int | None:
        """The file's index among the archive's members, or `None` if this is not a file."""
        if self._number is None:
            self._number = self.archive.members.find(self.inner)
        return self._number

    def _file(self) -> int:
        if (number := self.number) is None:
            code = errno.EISDIR if self.is_dir() else errno.ENOENT
            raise OSError(code, os.strerror(code))
        return number

    def is_file(self) -> bool:
        return self.number is not None

    def is_dir(self) -> bool:
        return not self.inner or (
            not self.is_file() and bool(self.archive.members.under(self.inner))
        )

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self) -> Any:
        size, stamp = self.archive.members.rows[self._file(), :2].tolist()
        return types.SimpleNamespace(st_size=size, st_mtime_ns=stamp)

    def iterdir(self) -> Iterator["InArchive"]:
        members, start = self.archive.members, len(self.inner) + bool(self.inner)
        at, stop = (span := members.under(self.inner)).start, span.stop
        while at < stop:
            name = members.names[at]
            if (slash := name.find("/", start)) >= 0:
                yield InArchive(self.archive, name[:slash])
                at = members.under(name[:slash]).stop
                continue
            if len(name) > start:
                yield InArchive(self.archive, name, at)
            at += 1

    def matches(self) -> list[Url]:
        from fsspec.utils import glob_translate

        pattern = re.compile(glob_translate(self.inner))
        names = (name for name in self.archive.members.names if not name.endswith("/"))
        return [InArchive(self.archive, name) for name in names if pattern.match(name)]

    def reader(self, size: int) -> Reader:
        return self.archive.reader(self._file())

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()


def stretch_of(path: Location) -> tuple[Location, int]:
    """The real file that holds a file's bytes unchanged, and where they start in it.

    For a folder in an archive, the result is that of the archive. Raises `NotInPlaceError`.
    """
    if not isinstance(path, InArchive):
        return getattr(path, "stretch", (path, 0))  # A spooled tar raises.
    file, start = path.archive.stretch
    if not path.inner or path.number is None:
        return file, start
    if not path.is_in_place:
        raise not_in_place(f"{path} is compressed in its zip", "unzip it first")
    return file, start + path.archive.extent(path.number)[0]


def origin_of(path: Location, offset: int, size: int, *, is_whole: bool) -> Origin:
    """Where `size` bytes at `offset` in a file lie, if that file may be in an archive."""
    if not isinstance(path, InArchive):
        return Origin(path, offset, size, Coding.WHOLE if is_whole else Coding.PLAIN)
    if is_whole and not path.is_in_place:
        (file, start), (at, nbytes) = path.archive.stretch, path.archive.extent(path._file())
        return Origin(file, start + at, nbytes, Coding.DEFLATED)
    file, start = stretch_of(path)
    return Origin(file, start + offset, size)


def unreadable(path: Location, error: OSError) -> DataError:
    return DataError(f"Could not read {path}: {error.strerror or error}.")
