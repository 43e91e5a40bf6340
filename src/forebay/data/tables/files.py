"""The files of a table: in a folder, in partitions such as region=north, in a zip, or at a URL."""

import contextlib
import functools
import glob
import io
import itertools
import lzma
import re
import tempfile
import urllib.parse
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import fsspec.compression
import fsspec.utils
import pyarrow as pa

from forebay._system.reading import Stream
from forebay._system.remote import Location, RemoteFile, Url, matches
from forebay.data.sources.listing import is_clutter
from forebay.errors import DataError, ForebayError

_TABLE = re.compile(r"\.(csv|tsv|parquet)$", re.IGNORECASE)
_PARTITION = re.compile(r"([^=]+)=.*")
_UNREADABLE = (OSError, EOFError, pa.ArrowException, lzma.LZMAError, zipfile.BadZipFile, zlib.error)

Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True, eq=False)
class Part:
    """A file, or a member of a zip. `open` gives its bytes, decompressed."""

    name: str
    open: Opener
    is_parquet: bool
    partition: dict[str, str | None]
    """The cells that the names of the folders above it hold."""
    columns: list[str]
    """Those of `partition` that lie inside the source, and so may differ among its parts."""


class Files:
    """A table is read several times, so a remote file is copied to a local one that has no name."""

    def __init__(self, source: Location, piece_bytes: int, notes: dict[str, None]) -> None:
        self._piece_bytes, self._notes = piece_bytes, notes
        self._copies: dict[str, tuple[IO[bytes], int, int]] = {}
        self._stack = contextlib.ExitStack()
        weakref.finalize(self, self._stack.close)
        if source.is_file():
            self._paths = [source]
        else:
            named = source.iterdir() if source.is_dir() else matches(source)
            self._paths = sorted(self._walk(named), key=str)
        if not self._paths:
            raise DataError(f"{source} does not exist, and matches no file.")
        fixed = itertools.takewhile(lambda name: not glob.has_magic(name), _segments(source))
        self._depth = len(list(fixed))

    def close(self) -> None:
        self._copies.clear()
        self._stack.close()

    def _walk(self, paths: Iterable[Location]) -> Iterator[Location]:
        for path in paths:
            if _is_aside(path.name):
                continue
            if path.is_file():
                yield path
            elif _PARTITION.fullmatch(path.name) or _TABLE.search(path.name):
                yield from self._walk(path.iterdir())

    def contents(self) -> Iterator[bytes]:
        """All that is stored, in pieces."""
        for path in self._paths:
            if cells := _partition(_segments(path)[self._depth : -1]):
                yield repr(cells).encode()
            with self._opened(path) as file:
                while data := file.read(self._piece_bytes):
                    yield data

    def parts(self) -> Iterator[Part]:
        for path in self._paths:
            # pandas calls a file t.parquet.gz when only its pages are compressed.
            plain = _is_parquet(functools.partial(self._opened, path))
            compression = None if plain else fsspec.utils.infer_compression(path.name)
            members = self._members(path) if compression == "zip" else [""]
            for member in members:
                opener = functools.partial(self._opened, path, compression, member)
                name = f"{path}/{member}" if len(members) > 1 else str(path)
                outside, inside = _segments(path)[:-1], member.split("/")[:-1]
                columns = list(_partition(outside[self._depth :] + inside))
                yield Part(name, opener, _is_parquet(opener), _partition(outside + inside), columns)

    def _members(self, path: Location) -> list[str]:
        with self._opened(path) as file, zipfile.ZipFile(file) as archive:
            names = [member.filename for member in archive.infolist() if not member.is_dir()]
        names = sorted(name for name in names if not any(map(_is_aside, name.split("/"))))
        if not (tables := list(filter(_TABLE.search, names)) or names):
            raise DataError(f"{path} holds no table.")
        for name in sorted(set(names) - set(tables)):
            self._notes[f"{path}/{name} is not named as a table, and is passed over."] = None
        return tables

    @contextlib.contextmanager
    def _opened(
        self, path: Location, compression: str | None = None, member: str = ""
    ) -> Iterator[IO[bytes]]:
        try:
            with contextlib.ExitStack() as stack:
                raw = self._copy(path) if isinstance(path, Url) else path.open("rb")
                file: Any = stack.enter_context(raw)
                if compression == "zstd":
                    file = pa.CompressedInputStream(file, compression)
                elif compression == "zip":
                    file = stack.enter_context(_member(path, zipfile.ZipFile(file), member))
                elif compression:
                    decompress = fsspec.compression.compr[compression]
                    file = stack.enter_context(decompress(file, mode="r"))
                yield file
        except ForebayError:
            raise
        except _UNREADABLE as error:
            raise DataError(
                f"Could not read {path}: {getattr(error, 'strerror', '') or error}"
            ) from None

    def _copy(self, url: Url) -> IO[bytes]:
        if str(url) not in self._copies:
            # All share one file, as a table may have more parts than a process may hold open.
            file = next((file for file, _, _ in self._copies.values()), None)
            file = file or self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            start = file.seek(0, io.SEEK_END)
            if (size := url.stat().st_size or 0) <= self._piece_bytes:
                file.write(url.read_bytes())
            else:
                remote, piece = RemoteFile(url, size), memoryview(bytearray(self._piece_bytes))
                for offset in range(0, size, len(piece)):
                    file.write(piece[: remote.read(offset, piece)])
            self._copies[str(url)] = file, start, file.tell() - start
        file, start, size = self._copies[str(url)]
        return io.BufferedReader(Stream(functools.partial(_read_at, file, start), size))


def _read_at(file: Any, start: int, offset: int, out: memoryview) -> int:
    file.seek(start + offset)
    return int(file.readinto(out))


def _member(path: Location, archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    try:
        return archive.open(name)
    except RuntimeError as error:  # A password, or a method that Python lacks.
        raise DataError(f"Could not read {path}: {error}.\nUnpack it first.") from None


def _is_aside(name: str) -> bool:
    """Spark and Hadoop leave files such as _SUCCESS beside a table's parts."""
    return is_clutter(name) or (name.startswith("_") and not _PARTITION.fullmatch(name))


def _is_parquet(opener: Opener) -> bool:
    with opener() as file:
        return file.read(5) in (b"PAR1\x15", b"PAR1\x00")


def _segments(path: Location) -> list[str]:
    return str(path).split("/") if isinstance(path, Url) else list(path.absolute().parts)


def _partition(folders: list[str]) -> dict[str, str | None]:
    named = {found[1]: found[0] for found in map(_PARTITION.fullmatch, folders) if found}
    if not named:
        return {}
    from pyarrow import dataset

    names = list(map(urllib.parse.unquote, named))
    hive = dataset.HivePartitioning(pa.schema([(name, pa.string()) for name in names]))
    try:
        cells = dataset.get_partition_keys(hive.parse("/".join([*named.values(), ""])))
    except pa.ArrowException as error:
        raise DataError(f"The partition {'/'.join(folders)}: {error}.\nRename it.") from None
    return {name: cells.get(name) for name in names}
