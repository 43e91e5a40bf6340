"""A tar file's members. A compressed tar is read once, and spooled as a plain one."""

import array
import bz2
import contextlib
import functools
import gzip
import io
import lzma
import os
import tarfile
import types
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NoReturn

import numpy as np
import xxhash
import zstandard

from forebay._system.reading import File, Stream
from forebay._system.remote import Location, Reader, RemoteFile, Url, open_file
from forebay._system.sizes import MIB, format_size
from forebay._system.terminal import Progress
from forebay.data.files import archive_paths
from forebay.data.files.archive_paths import Archive, ArchiveNames, InArchive
from forebay.data.files.folders import has_clutter
from forebay.data.files.refusal import not_in_place
from forebay.data.files.room import check_room
from forebay.data.files.spool import Spool
from forebay.errors import DataError, ForebayError, UsageError

_PIECE_BYTES = MIB
_LONGEST_HEADER = 16 * MIB
_LARGEST_RECORD = 4 * MIB
_LARGEST_WINDOW = 1 << 31  # That of `zstd --long=31`, the largest that zstd writes.
# What tarfile raises for a header whose checksum is right and whose numbers are not.
_BAD_HEADER = (tarfile.TarError, ValueError, OverflowError, IndexError, MemoryError, RecursionError)
_BAD_STREAM = (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError)


def _zstd(file: IO[bytes]) -> Any:
    decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
    return decompressor.stream_reader(file, read_across_frames=True)


_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
    b"\x28\xb5\x2f\xfd": _zstd,
    b"\x50\x2a\x4d\x18": _zstd,  # pzstd begins with a frame that is to be skipped.
}


@contextlib.contextmanager
def reading(path: Location) -> Iterator[None]:
    try:
        yield
    except ForebayError:
        raise
    except _BAD_HEADER as error:
        fault = error if isinstance(error, tarfile.TarError) else "a header is damaged"
        raise DataError(f"{path} is not a whole tar file: {fault}.\nFetch it again.") from None
    except OSError as error:
        raise archive_paths.unreadable(path, error) from None


def _headers(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
        # With a negative size, tarfile would go back to an earlier header for ever.
        if member.size < 0 or tar.offset < member.offset_data:
            raise tarfile.ReadError(f"the header at byte {member.offset:,} is damaged")
        yield member


def members_of(path: Location, file: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Yield a plain tar's members, and check that it is complete. Call it within `reading`."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
        for member in _headers(tar):
            if tar.offset > size:
                raise tarfile.ReadError(f"it breaks off in {member.name}, at byte {size:,}")
            yield member
        _check_end(path, file, tar.offset, size)


def _check_end(path: Location, file: IO[bytes], end: int, size: int) -> None:
    """tarfile stops quietly at a header that is missing, damaged or wiped to zeros."""
    file.seek(end)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"the header at byte {end:,} is damaged or missing")
    if file.read(min(size - end, 2 * _LARGEST_RECORD)).strip(b"\0"):
        raise DataError(
            f"{path} goes on after the zeros at byte {end:,}, which would end a tar file.\n"
            "If it is damaged, fetch it again. If it is several tars joined by cat, give them "
            "one by one."
        )
    if not _is_padding(end, size):
        raise _too_many_zeros(path, size - end)


def _is_padding(end: int, size: int) -> bool:
    """Whether the zeros after the last member only fill the tar's last record."""
    padding = size - end - 2 * tarfile.BLOCKSIZE
    if padding <= tarfile.RECORDSIZE:
        return True
    # `tar -b` writes larger records, as a rule of a power of two bytes.
    return size % tarfile.RECORDSIZE != 0 and padding < min(size & -size, _LARGEST_RECORD)


def _too_many_zeros(path: Location, zeros: int) -> DataError:
    return DataError(
        f"{path} has {format_size(zeros)} or more of zeros where its data should be, as a "
        "download that did not finish has.\n"
        "Fetch it again. If you know that it is complete, unpack it and make the tar again."
    )


def _without_long_zeros(path: Location, file: Any, size: int) -> IO[bytes]:
    """Stop at a long run of zeros in compressed data, which gzip would skip one byte at a time."""

    def read(offset: int, out: memoryview) -> int:
        done: int = file.readinto(out)
        if done >= _PIECE_BYTES // 2 and not np.frombuffer(out[:done], np.uint8).any():
            raise _too_many_zeros(path, done)
        return done

    return io.BufferedReader(Stream(read, size), _PIECE_BYTES)


def check_plain_file(path: Location, member: tarfile.TarInfo) -> None:
    if not member.isreg() or member.issparse():
        raise DataError(
            f"{member.name} in {path} is a link or a sparse file.\n"
            "Make the tar again with --dereference --hard-dereference, and without --sparse."
        )


def _decompressor(path: Location) -> Callable[[IO[bytes]], Any] | None:
    with reading(path):
        open_file(path).read(0, memoryview(head := bytearray(tarfile.BLOCKSIZE)))
    openers = (opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic))
    if head[257:262] != b"ustar" and (opener := next(openers, None)):
        return opener
    is_inflated = isinstance(path, InArchive) and not path.is_in_place
    return contextlib.nullcontext if is_inflated else None


class Tar(Archive):
    """A tar, perhaps compressed. A member's row is its size, stamp and offset."""

    position_column = 2

    def __init__(self, path: Location, scratch: Location | None, spool: Spool | None = None):
        super().__init__(path, scratch)
        self._spool = spool
        self._members: ArchiveNames | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = {"path": self.path, "plain": self.plain.absolute(), "_members": self.members}
        return state | {"_decompress": None}

    @functools.cached_property
    def _decompress(self) -> Callable[[IO[bytes]], Any] | None:
        return _decompressor(self.path)

    @functools.cached_property
    def plain(self) -> Location:
        """The tar as a file that can be read in any order."""
        if (decompress := self._decompress) is None:
            return self.path
        check_room(self.scratch, self.path.stat().st_size)
        spooled = _Spooled(self.path, self._spool or Spool(self.scratch))
        self._members = spooled.fill(decompress)
        return spooled

    @property
    def is_compressed(self) -> bool:
        return isinstance(self.plain, _Spooled)

    @property
    def members(self) -> ArchiveNames:
        if not self.is_compressed and self._members is None:
            with reading(self.path), self.path.open("rb") as file:
                self._members = _listed(self.path, members_of(self.path, file))
        assert self._members is not None
        return self._members

    @property
    def stretch(self) -> tuple[Location, int]:
        if self._decompress is not None:
            raise _compressed(self.path)
        return archive_paths.stretch_of(self.plain)

    def extent(self, number: int) -> tuple[int, int]:
        size, _, start = self.members.rows[number].tolist()
        return start, size

    @functools.cached_property
    def _file(self) -> File | RemoteFile:
        return open_file(self.plain)

    def reader(self, number: int) -> Reader:
        size, _, start = self.members.rows[number].tolist()
        file = self._file
        return lambda offset, out: file.read(start + offset, out[: max(size - offset, 0)])


def _compressed(path: Location) -> UsageError:
    return not_in_place(f"{path} is compressed as one stream", "decompress it to a .tar first")


def _listed(path: Location, members: Iterator[tarfile.TarInfo]) -> ArchiveNames:
    names, rows, stamp = [], array.array("q"), path.stat().st_mtime_ns
    for member in members:
        name = archive_paths.checked_name(path, member.name)
        if name and not has_clutter(name):
            if not member.isdir():
                check_plain_file(path, member)
            names.append(f"{name}/" if member.isdir() else name)
            # Members' own times are often all set to one value.
            combined = xxhash.xxh3_64_intdigest(f"{stamp} {member.mtime}".encode()) >> 1
            rows.extend((member.size, combined, member.offset_data))
    return ArchiveNames(path, names, np.frombuffer(rows, np.int64).reshape(-1, 3))


class _Spooled(Url):
    """The decompressed bytes of a tar, kept in a spool in pieces of equal size."""

    def __init__(self, path: Location, spool: Spool) -> None:
        super().__init__(None, path.name, str(path))
        self._origin, self._spool, self._status = path, spool, path.stat()
        self._entries, self._size = array.array("q"), 0

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            f"{self} is compressed, and what was read from it cannot be sent to an executor.\n"
            "Leave executor out, or unpack it first."
        )

    @property
    def stretch(self) -> NoReturn:
        raise _compressed(self)

    def stat(self) -> Any:
        return types.SimpleNamespace(st_size=self._size, st_mtime_ns=self._status.st_mtime_ns)

    def reader(self, size: int) -> Reader:
        return self._read

    def _read(self, offset: int, out: memoryview) -> int:
        out, done = out[: max(self._size - offset, 0)], 0
        while done < len(out):
            piece, within = divmod(offset + done, _PIECE_BYTES)
            done += self._spool.read(self._entries[piece], within, out[done:])
        return done

    def fill(self, decompress: Callable[[IO[bytes]], Any]) -> ArchiveNames:
        """Decompress the tar, checking each header before its member is expanded."""
        with (
            reading(self),
            self._origin.open("rb") as file,
            self._opened(file, decompress) as stream,
            Progress(f"Reading {self.name}", None, "MiB") as progress,
        ):

            def read(offset: int, out: memoryview) -> int:
                if len(out) > _LONGEST_HEADER:
                    raise tarfile.ReadError("a header is damaged")
                while self._size < offset + len(out) and self._add(stream):
                    progress.advance()
                return self._read(offset, out)

            return _listed(self._origin, self._checked(read, stream))

    def _opened(self, file: IO[bytes], decompress: Callable[[IO[bytes]], Any]) -> Any:
        if decompress is not contextlib.nullcontext:
            file = _without_long_zeros(self, file, self._status.st_size)
        return decompress(file)

    def _checked(self, read: Reader, stream: IO[bytes]) -> Iterator[tarfile.TarInfo]:
        file = io.BufferedReader(Stream(read, 1 << 62))
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
            for member in _headers(tar):
                archive_paths.check_member_size(self, member.name, member.size)
                archive_paths.check_expansion(self, self._status.st_size, tar.offset)
                yield member
            # The stream's checksum is at its end, which is near unless `_check_end` will raise.
            while self._size < tar.offset + 2 * _LARGEST_RECORD and self._add(stream):
                pass
            _check_end(self, file, tar.offset, self._size)

    def _add(self, stream: IO[bytes]) -> bool:
        piece = b""
        try:
            while len(piece) < _PIECE_BYTES and (more := stream.read(_PIECE_BYTES - len(piece))):
                piece += more
        except ForebayError:
            raise
        except _BAD_STREAM as error:
            if isinstance(error, zstandard.ZstdError) and "memory" in str(error):
                raise DataError(
                    f"There is not enough memory for the window that {self} was compressed with.\n"
                    "Decompress it with `zstd -d --long=31`, and give the plain tar."
                ) from None
            raise tarfile.ReadError(str(error).rstrip(".")) from None
        if piece:
            archive_paths.check_expansion(self, self._status.st_size, self._size + len(piece))
            self._entries.append(self._spool.add(f"{self} {self._size}", [piece]))
            self._size += len(piece)
        return bool(piece)
