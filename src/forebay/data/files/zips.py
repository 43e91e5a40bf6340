"""A zip file, whose members are read in place.

`zipfile` reads the directory. Members are inflated here, as it would make all threads share one
position in the file, and would keep an object for each member.

Names are read as UTF-8, or else as code page 437. Backslashes separate folders.
"""

import array
import errno
import functools
import os
import stat
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from forebay._system.arrays import Array
from forebay._system.reading import File
from forebay._system.remote import Location, Reader, RemoteFile, open_file
from forebay._system.sizes import MIB
from forebay.data.files import archive_paths
from forebay.data.files.archive_paths import Archive, ArchiveNames
from forebay.data.files.folders import has_clutter
from forebay.data.files.spool import Spool
from forebay.errors import DataError

_PIECE_BYTES = 4 * MIB
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_UNICODE_PATH = 0x7075
_DAMAGE = (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error)

# The zip that this process was last sent, so that its directory is not read for every task.
_last_sent: dict[int, ArchiveNames] = {}


class Zip(Archive):
    """A zip file. A member's row is its size, CRC, method, packed size, start and end."""

    position_column = 4

    def __init__(
        self, path: Location, scratch: Location | None, piece_bytes: int = _PIECE_BYTES
    ) -> None:
        super().__init__(path, scratch)
        self.piece_bytes = min(piece_bytes, _PIECE_BYTES)
        self._members: ArchiveNames | None = None
        self._sent_digest: int | None = None
        self._lock = threading.Lock()
        self.checked: set[int] = set()
        """The uncompressed members whose CRC has been checked, which allows random reads."""

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"_sent_digest": self._digest, "checked": self.checked}
        return Zip, (self.path.absolute(), None), state

    @functools.cached_property
    def _digest(self) -> int:
        return _digest_of(self.members)

    @functools.cached_property
    def file(self) -> File | RemoteFile:
        return open_file(self.path)

    @property
    def members(self) -> ArchiveNames:
        with self._lock:
            if self._members is None:
                sent = self._sent_digest
                self._members = _members(self.path) if sent is None else _as_sent(self.path, sent)
            return self._members

    def reader(self, number: int) -> Reader:
        return _MemberReader(self, number).read

    def is_in_place(self, number: int) -> bool:
        return bool(self.members.rows[number, 2] == zipfile.ZIP_STORED)

    @functools.cached_property
    def data_starts(self) -> Array:
        """Where each member's data starts, or 0 until its own header, which says so, is read."""
        return np.zeros(len(self.members.rows), np.int64)

    def extent(self, number: int) -> tuple[int, int]:
        start = self.data_starts.item(number) or _MemberReader(self, number).find_data()
        return start, self.members.rows.item(number, 3)


def _digest_of(members: ArchiveNames) -> int:
    return xxhash.xxh3_64_intdigest(members.names.data.tobytes() + members.rows.tobytes())


def _as_sent(path: Location, digest: int) -> ArchiveNames:
    if (members := _last_sent.get(digest)) is None:
        if _digest_of(members := _members(path)) != digest:
            raise DataError(f"{path} has changed since it was listed.\nRun the pack again.")
        _last_sent.clear()
        _last_sent[digest] = members
    return members


def _members(path: Location) -> ArchiveNames:
    names, kept, numbers = [], array.array("q"), array.array("q")
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            size, directory = file.seek(0, os.SEEK_END), archive.start_dir
            for at, info in enumerate(archive.infolist()):
                numbers.extend((info.file_size, info.CRC, info.compress_type, info.compress_size))
                numbers.extend((info.header_offset, directory))
                # Some programs name the top itself "/".
                if (given := _name(info)) == "/":
                    continue
                name = archive_paths.checked_name(path, given)
                if not name or has_clutter(name):
                    continue
                if given.endswith("/") or (info.external_attr & 0x10 and not info.file_size):
                    name += "/"
                else:
                    _check_member(path, name, info)
                names.append(name)
                kept.append(at)
        del archive
    except DataError:
        raise
    except _DAMAGE as error:
        raise DataError(
            f"{path} is not a whole zip file: {error}.\n"
            "Fetch it again. If it is one of several parts, unzip them and give the folder."
        ) from None
    except OSError as error:
        raise archive_paths.unreadable(path, error) from None
    rows = np.frombuffer(numbers, np.int64).reshape(-1, 6)
    _set_ends(path, rows, directory)
    archive_paths.check_expansion(path, size, int(rows[:, 0].sum(dtype=float)))
    return ArchiveNames(path, names, rows[np.frombuffer(kept, np.int64)])


def _name(info: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 and do not say so. Windows' older tools write backslashes."""
    name = info.orig_filename
    if not (info.flag_bits & _UTF8_NAME or name.isascii()):
        raw = name.encode("cp437")
        try:
            name = (_unicode_path(info.extra, raw) or raw).decode()
        except UnicodeDecodeError:
            if "/" in name:  # In East Asian code pages, a backslash may be half of a character.
                return name
    return name.replace("\\", "/")


def _unicode_path(extra: bytes, raw_name: bytes) -> bytes | None:
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<HH", extra)
        if kind == _UNICODE_PATH and extra[4:9] == struct.pack("<BI", 1, zlib.crc32(raw_name)):
            return extra[9 : 4 + size]
        extra = extra[4 + size :]
    return None


def _check_member(path: Location, name: str, info: zipfile.ZipInfo) -> None:
    if info.flag_bits & _ENCRYPTED:
        raise DataError(f"{name} in {path} is encrypted.\nUnzip it, and give the folder.")
    if stat.S_ISLNK(info.external_attr >> 16):
        raise DataError(f"{name} in {path} is a link.\nMake the zip again without --symlinks.")
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        names: dict[int, str] = getattr(zipfile, "compressor_names", {})
        raise DataError(
            f"{name} in {path} is compressed with {names.get(info.compress_type, 'a rare method')}"
            ", and forebay reads stored and deflated members.\nUnzip it, and give the folder."
        )
    if info.file_size > archive_paths.ANY_RATIO_BYTES:
        archive_paths.check_expansion(f"{name} in {path}", info.compress_size, info.file_size)
    archive_paths.check_member_size(path, name, info.file_size)


def _set_ends(path: Location, rows: Array, directory: int) -> None:
    """A member must end where the next begins, or the same bytes could be inflated many times."""
    order = np.argsort(rows[:, 4])
    rows[order[:-1], 5] = rows[order[1:], 4]
    packed, starts, ends = rows[:, 3:].T
    if ((starts < 0) | (ends > directory) | (ends - starts - _LOCAL_HEADER.size < packed)).any():
        raise DataError(
            f"{path} has members that overlap or lie outside it.\nIf it is damaged, fetch it again."
        )


def _damaged(fault: str) -> OSError:
    return OSError(errno.EIO, f"it is damaged in the zip, as {fault}")


class _MemberReader:
    """Reads one member: as a stream while reads are in order, and after that from a spool."""

    def __init__(self, archive: Zip, number: int) -> None:
        self._archive, self._number, self._piece_bytes = archive, number, archive.piece_bytes
        row = archive.members.rows[number].tolist()
        self._size, self._crc, self._method, self._packed_size, self._start, self._end = row
        self._lock = threading.Lock()
        self._position, self._left = 0, memoryview(b"")
        self._stream: Iterator[bytes | memoryview] | None = None
        self._random_reader: Reader | None = None

    def read(self, offset: int, out: memoryview) -> int:
        out = out[: max(self._size - offset, 0)]
        if not out and self._size:
            return 0
        with self._lock:
            if self._random_reader is None:
                if offset == self._position:
                    return self._read_next(out)
                self._random_reader = self._open_random_reader()
        return self._random_reader(offset, out)

    def _read_next(self, out: memoryview) -> int:
        # A failure leaves the position at -1, so that a later read raises the error again.
        coming, self._stream = self._stream or self._pieces(), None
        position, self._position, done = self._position + len(out), -1, 0
        while done < len(out):
            piece = self._left or memoryview(next(coming))
            taken = min(len(piece), len(out) - done)
            out[done : done + taken], self._left = piece[:taken], piece[taken:]
            done += taken
        if position == self._size:
            next(coming, None)  # This checks the CRC.
        else:
            self._stream = coming
        self._position = position
        return done

    def _open_random_reader(self) -> Reader:
        self._stream, self._position = None, -1
        if self._method != zipfile.ZIP_STORED:
            spool = Spool(self._archive.scratch)
            return functools.partial(spool.read, spool.add("", self._pieces()))
        if self._number not in self._archive.checked:
            for _ in self._pieces():
                pass
            self._archive.checked.add(self._number)
        file, start = self._archive.file, self.find_data()
        return lambda offset, out: file.read(start + offset, out)

    def find_data(self) -> int:
        return self._data_start(self._fetch(self._start, 1024))

    def _fetch(self, start: int, most: int) -> memoryview:
        data = np.empty(min(most, self._end - start), np.uint8).data
        if self._archive.file.read(start, data) < len(data):
            raise _damaged("the zip has shrunk since it was listed")
        return data

    def _data_start(self, head: memoryview) -> int:
        signature, name_size, extra_size = _LOCAL_HEADER.unpack_from(head)
        start: int = self._start + _LOCAL_HEADER.size + name_size + extra_size
        if signature != b"PK\3\4" or start + self._packed_size > self._end:
            raise _damaged("its header is wrong")
        self._archive.data_starts[self._number] = start
        return start

    def _packed(self) -> Iterator[memoryview]:
        """The header comes with the first piece, so that most members take one request."""
        head = self._fetch(self._start, self._piece_bytes)
        stop = (start := self._data_start(head)) + self._packed_size
        yield head[start - self._start : stop - self._start]
        for at in range(self._start + len(head), stop, self._piece_bytes):
            yield self._fetch(at, min(self._piece_bytes, stop - at))

    def _inflated(self) -> Iterator[bytes]:
        inflater, most = zlib.decompressobj(-zlib.MAX_WBITS), min(self._size + 1, self._piece_bytes)
        try:
            for packed in self._packed():
                piece = inflater.decompress(packed, most)
                while piece:
                    yield piece
                    if inflater.eof:
                        return
                    piece = inflater.decompress(inflater.unconsumed_tail, most)
        except zlib.error:
            raise _damaged("it does not inflate") from None

    def _pieces(self) -> Iterator[bytes | memoryview]:
        size = crc = 0
        pieces: Iterator[Any]
        pieces = self._packed() if self._method == zipfile.ZIP_STORED else self._inflated()
        for piece in (piece for piece in pieces if piece):
            if (size := size + len(piece)) > self._size:
                raise _damaged(f"it expands past the {self._size:,} bytes that it declares")
            crc = zlib.crc32(piece, crc)
            yield piece
        if size < self._size:
            raise _damaged(f"it has {size:,} of the {self._size:,} bytes that it declares")
        if crc != self._crc:
            raise _damaged("it does not match its CRC")
