"""Keeps a record of every round within the budget: packed, and on disk once there are many."""

import os
import struct
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any, BinaryIO

from forebay._system.atomic import writing
from forebay._system.scratch_file import default_folder

Record = dict[str, Any]
Page = bytes | tuple[int, int]
"""Packed records, or their offset and length in a file."""

_FIELDS = {
    "round": "q",
    "inner_steps": "q",
    "gap": "d",
    "dual": "d",
    "primal": "d",
    "hinge_loss": "d",
    "working_set_size": "q",
    "rows_computed": "q",
    "rows_reused": "q",
    "kernel_seconds": "d",
    "bytes_to_device": "q",
    "bytes_from_device": "q",
    "seconds": "d",
}
_PACKED = struct.Struct("".join(_FIELDS.values()))
_PAGE_BYTES = 256 * _PACKED.size


class RecordStore:
    """The pages of one fit's histories. Those past `memory` bytes go to a file with no name."""

    def __init__(self, memory: int) -> None:
        self._room, self._lock = memory, threading.Lock()
        self._file: BinaryIO | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A problem that joblib solves in another process gets an empty store there."""
        return RecordStore, (self._room,)

    def add(self, page: bytes) -> Page:
        with self._lock:
            if len(page) <= self._room:
                self._room -= len(page)
                return page
            if self._file is None:
                self._folder = default_folder()
            with writing(self._folder):
                if self._file is None:
                    self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                offset = self._file.tell()
                self._file.write(page)
                self._file.flush()
            return offset, len(page)

    def read(self, page: Page) -> bytes:
        if isinstance(page, bytes):
            return page
        assert self._file is not None
        offset, length = page
        return os.pread(self._file.fileno(), length, offset)


class History:
    """One problem's records, in order. With no `store`, it keeps only the last."""

    __slots__ = ("_last", "_open_page", "_pages", "_rounds", "_store", "margin")

    def __init__(self, store: RecordStore | None = None) -> None:
        self._store, self._pages = store, list[Page]()
        self._open_page, self._last, self._rounds = bytearray(), b"", 0
        self.margin = 1.0
        """What a ν classifier's decisions were divided by, which scales its objectives."""

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """A copy carries its pages, because the store's file stays in this process."""
        slots = {name: getattr(self, name) for name in self.__slots__}
        pages = list(map(self._store.read, self._pages)) if self._store else []
        return None, slots | {"_pages": pages}

    def append(self, record: Record) -> None:
        if self._store:
            self._open_page += self._last
            if len(self._open_page) >= _PAGE_BYTES:
                self.end_page()
        self._last, self._rounds = _PACKED.pack(*map(record.get, _FIELDS)), self._rounds + 1

    def end_page(self) -> None:
        """Hand the latest records but the last to the store, which counts their memory."""
        if self._store and self._open_page:
            self._pages.append(self._store.add(bytes(self._open_page)))
            self._open_page = bytearray()

    @property
    def last(self) -> Record:
        return next(self._unpacked(self._last))

    def __iter__(self) -> Iterator[Record]:
        for page in map(self._store.read, self._pages) if self._store else ():
            yield from self._unpacked(page)
        yield from self._unpacked(bytes(self._open_page) + self._last)

    def __len__(self) -> int:
        return self._rounds

    def _unpacked(self, page: bytes) -> Iterator[Record]:
        for values in _PACKED.iter_unpack(page):
            record = dict(zip(_FIELDS, values, strict=True))
            record["dual"] /= self.margin**2
            record["primal"] /= self.margin**2
            record["hinge_loss"] /= self.margin
            yield record
