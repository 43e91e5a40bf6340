"""Read the bytes that a pack in place refers to, from the source's own files.

A file that is one value is opened for each read. Files that hold many values stay open, up to a
limit, and neighbouring values in them are read together. Nothing here opens a file for writing.
"""

import functools
import os
import re
import threading
import urllib.parse
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from forebay._system.arrays import Bytes, allocate
from forebay._system.limits import open_file_limit
from forebay._system.reading import PAGE, File
from forebay._system.remote import Location, RemoteFile, UnreachableError, Url, locate, open_file
from forebay._system.sizes import KIB, MIB
from forebay.data.codecs.references import Reference
from forebay.data.files.origin import Coding
from forebay.data.stores.protocol import Readable
from forebay.data.stores.row_groups import RowGroupCache
from forebay.data.stores.whole_records import HeldFiles, name_key
from forebay.data.strings import encode
from forebay.data.suffixes import suffix_of
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError

BUFFER_BYTES = 256 * KIB
"""The most that one reader holds while it reads a local file past the page cache."""

_LOCAL_GAP, _REMOTE_GAP, _REQUEST_BYTES = 2 * PAGE, 64 * KIB, 8 * MIB
_MOST_OPEN, _MOST_REMOTE = 512, 1 << 14
_HOLDERS = "tar", "zip", "parquet", "arrow"
_SERVER = re.compile(r"(?:\w*cache::)?([A-Za-z][\w+.-]+://)([^/]*)")
# An enum's members are slow to look up, and these are compared for each sample.
_WHOLE, _DEFLATED, _ROW_GROUP = map(int, (Coding.WHOLE, Coding.DEFLATED, Coding.ROW_GROUP))
_thread = threading.local()


class ChangedError(Exception):
    """A source file no longer holds what was packed."""


class Wanted(NamedTuple):
    """A reference's bytes from `skip` on, as many as fill `out`."""

    name: str
    reference: Reference
    detail: bytes
    out: memoryview
    skip: int = 0


Failure = tuple[Wanted, OSError | ChangedError]


def _server(address: str) -> str:
    """What two addresses must share for one's credentials to be sent to the other."""
    if not (match := _SERVER.match(address)):
        return ""
    return match[1] + (match[2] if match[1].startswith("http") else "")


def _locate_stored(address: str, storage: Mapping[str, Any] | None) -> Location:
    """Locate an address from a pack. A chain in fsspec could do much more than read a file."""
    match = _SERVER.match(address)
    if match and "::" not in address[match.start(1) :] and match[1] != "reference://":
        return locate(address, storage)
    if not address.startswith("/"):
        raise DataError(
            f"The pack's source is at {address:.500}, which forebay opens only when told to.\n"
            "Pass that address as root=."
        )
    return Path(address)


@dataclass(frozen=True, eq=False)
class SourceRoot:
    """The folder under which a pack in place names its source's files."""

    folder: Location
    storage: Mapping[str, Any] | None
    row_groups: RowGroupCache = field(default_factory=RowGroupCache)
    """Shared by all readers of the pack."""
    quotes_names: bool = False
    """Whether the files have moved to a web server, where ?, # and % in a name must be escaped."""

    @classmethod
    def of(
        cls, pack: Location, stored: str, given: Any, storage: Mapping[str, Any] | None
    ) -> "SourceRoot":
        """The folder that the user has `given`, or else the one that the pack has `stored`."""
        if given is None and isinstance(pack, Url) and _server(str(pack)) != _server(stored):
            storage = None  # These options are for the pack's own server.
        folder = _locate_stored(stored, storage) if given is None else locate(given, storage)
        if given is not None and suffix_of(folder.name) in _HOLDERS and folder.is_file():
            folder = folder.parent  # The user named the one file that was packed.
        if storage and isinstance(pack, Path) and isinstance(folder, Path):
            raise UsageError(f"storage_options go with a URL, and the source is in {folder}.")
        is_web = isinstance(folder, Url) and folder.is_web
        was_web = _server(stored).startswith("http")
        return cls(folder.absolute(), storage, quotes_names=is_web and not was_web)

    def file(self, name: str) -> Location:
        return self.folder / (urllib.parse.quote(encode(name)) if self.quotes_names else name)


def most_open() -> int:
    """How many shards, and how many source files, stay open. Each may take two descriptors."""
    return min(open_file_limit() // 32, _MOST_OPEN)


def thread_pages() -> Bytes:
    """This thread's buffer, which holds `BUFFER_BYTES` from any offset in a page."""
    if not hasattr(_thread, "pages"):
        _thread.pages = allocate(BUFFER_BYTES + 2 * PAGE)
    return cast(Bytes, _thread.pages)


def read_part(file: Readable, offset: int, length: int, cached: bool) -> memoryview:
    """Read to a buffer that this thread's next call may reuse. It is short if the file is."""
    if cached:
        data = memoryview(bytearray(length))
        return data[: file.read(offset, data)]
    pages = (allocate(length + 2 * PAGE) if length > BUFFER_BYTES else thread_pages()).data
    lead = offset % PAGE
    return pages[lead : lead + file.read_uncached(offset, length, pages)]


def _has_exactly(path: str, out: memoryview) -> bool:
    """Read a whole file, and return whether it had the size of `out`. A `File` takes longer."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.preadv(descriptor, [out, bytearray(1)], 0) == len(out)
    finally:
        os.close(descriptor)


def _open_local(root: SourceRoot, held: HeldFiles | None, name: str) -> File:
    (file := File(str(root.file(name)))).stop_read_ahead()
    if held:
        held.offer(name_key(np.frombuffer(bytearray(encode(name)), np.uint8)), file)
    return file


def _remote_size(root: SourceRoot, name: str) -> int:
    return int(root.file(name).stat().st_size)


class SourceFiles:
    """The source's files, as one reader of the pack has them open. Any thread may use it."""

    def __init__(self, root: SourceRoot, held: HeldFiles | None) -> None:
        self.root = root
        self._prefix = f"{root.folder}/" if isinstance(root.folder, Path) else None
        self._local = functools.lru_cache(most_open())(functools.partial(_open_local, root, held))
        self._size = functools.lru_cache(_MOST_REMOTE)(functools.partial(_remote_size, root))

    def _local_path(self, name: str) -> str:
        """A local file's path, or "". It is text, as a `Path` is as slow to make as to open."""
        return self._prefix + name if self._prefix else ""

    def fill(self, wanted: list[Wanted], *, cached: bool) -> list[Failure]:
        """Read all that is wanted, through the page cache or past it. Return what failed."""
        failures: list[Failure] = []
        by_file: dict[str, list[Wanted]] = {}
        is_alone = cached or len(wanted) == 1  # Joining reads saves only the disk's time.
        for item in wanted:
            try:
                if (coding := item.reference.coding) == _ROW_GROUP:
                    self._fill_inflated(item, cached)
                elif (is_alone or coding == _WHOLE) and (path := self._local_path(item.name)):
                    self._fill_alone(path, item, cached)
                else:
                    by_file.setdefault(item.name, []).append(item)
            except (OSError, ChangedError) as error:
                failures.append((item, error.with_traceback(None)))
        for name, items in by_file.items():
            try:
                if path := self._local_path(name):
                    failures += self._fill_neighbours(path, items)
                else:
                    failures += self._fill_remote(cast(Url, self.root.file(name)), items)
            except (OSError, ChangedError) as error:
                failures += [(item, error.with_traceback(None)) for item in items]
        return failures

    def _fill_inflated(self, item: Wanted, cached: bool) -> None:
        opener = functools.partial(self._open_whole, item.name)
        try:
            values = self.root.row_groups.values(item.name, item.detail, opener, cached=cached)
        except BadMediaError:
            raise ChangedError from None
        if any(_deliver([item], 0, values)):
            raise ChangedError

    def _open_whole(self, name: str) -> File | RemoteFile:
        return open_file(self.root.file(name))

    def _fill_alone(self, path: str, item: Wanted, cached: bool) -> None:
        name, reference, _, out, skip = item
        if reference.coding != _WHOLE:
            file = self._local(name)
        elif cached and len(out) == reference.nbytes and _has_exactly(path, out):
            return
        elif (file := File(path)).size != reference.nbytes:
            raise ChangedError
        start = reference.offset
        if reference.coding == _DEFLATED:
            data = read_part(file, start, min(reference.nbytes, file.size), cached)
            if any(_deliver([item], start, data)):
                raise ChangedError
        elif cached:
            if file.read(start + skip, out) < len(out):
                raise ChangedError
        else:
            for at in range(0, len(out), BUFFER_BYTES):
                part = out[at : at + BUFFER_BYTES]
                if len(data := read_part(file, start + skip + at, len(part), False)) < len(part):
                    raise ChangedError
                part[:] = data

    def _fill_neighbours(self, path: str, items: list[Wanted]) -> Iterator[Failure]:
        """Read parts of one local file past the page cache."""
        file = self._local(items[0].name)
        for start, stop, group in _neighbours(items, _LOCAL_GAP, BUFFER_BYTES):
            if stop - start <= BUFFER_BYTES:
                yield from _deliver(group, start, read_part(file, start, stop - start, False))
                continue
            try:
                self._fill_alone(path, group[0], False)
            except ChangedError as error:
                yield group[0], error.with_traceback(None)

    def _fill_remote(self, url: Url, items: list[Wanted]) -> Iterator[Failure]:
        first = items[0]
        if first.reference.coding == _WHOLE and len(first.out) == first.reference.nbytes:
            # One request gives both the bytes and the size.
            if len(data := url.read_bytes()) != first.reference.nbytes:
                raise ChangedError
            yield from _deliver(items, 0, memoryview(data))
            return
        size = self._size(first.name)
        if first.reference.coding == _WHOLE and size != first.reference.nbytes:
            raise ChangedError
        for start, stop, group in _neighbours(items, _REMOTE_GAP, _REQUEST_BYTES):
            try:
                data = b"".join(url.pieces(size, start, stop))
            except UnreachableError:
                if url.stat().st_size == size:
                    raise
                raise ChangedError from None
            yield from _deliver(group, start, memoryview(data))

    def drop(self, name: str, reference: Reference) -> None:
        """Take a reference's bytes out of the page cache."""
        if path := self._local_path(name):
            file = File(path) if reference.coding == _WHOLE else self._local(name)
            if reference.coding == _ROW_GROUP:  # Its offset is not one in the file.
                file.drop(0, file.size)
            else:
                file.drop(reference.offset, reference.offset + reference.nbytes)


def _extent(item: Wanted) -> tuple[int, int]:
    """The part of the file that must be read."""
    if (reference := item.reference).coding == _DEFLATED:
        return reference.offset, reference.offset + reference.nbytes
    return reference.offset + item.skip, reference.offset + item.skip + len(item.out)


def _neighbours(items: list[Wanted], gap: int, most: int) -> list[tuple[int, int, list[Wanted]]]:
    """Group the items that are at most `gap` apart into reads of at most `most` bytes."""
    groups: list[tuple[int, int, list[Wanted]]] = []
    for item in sorted(items, key=_extent) if len(items) > 1 else items:
        start, stop = _extent(item)
        if groups and start <= groups[-1][1] + gap and stop - groups[-1][0] <= most:
            first, last, group = groups[-1]
            group.append(item)
            groups[-1] = first, max(last, stop), group
        else:
            groups.append((start, stop, [item]))
    return groups


def _deliver(items: list[Wanted], offset: int, data: memoryview) -> Iterator[Failure]:
    """Fill the items from `data`, which was read at `offset`."""
    for item in items:
        start, stop = _extent(item)
        value = data[start - offset : stop - offset]
        if item.reference.coding == _DEFLATED:
            try:
                inflater = zlib.decompressobj(-zlib.MAX_WBITS)
                whole = inflater.decompress(value, item.skip + len(item.out))
                value = memoryview(whole)[item.skip :]
            except zlib.error:
                value = value[:0]
        if len(value) == len(item.out):
            item.out[:] = value
        else:
            yield item, ChangedError()
