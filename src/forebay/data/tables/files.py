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
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import fsspec.compression
import fsspec.utils
import pyarrow as pa

from forebay._system.reading import Stream
from forebay._system.remote import Location, Reader, RemoteFile, Url, matches
from forebay.data import split_names
from forebay.data.files.archive_paths import InArchive
from forebay.data.files.folders import is_clutter, is_documentation
from forebay.data.files.zips import Zip
from forebay.data.suffixes import COMPRESSED_OR_PLAIN_TABLE, TABLE, suffix_of
from forebay.errors import DataError, ForebayError

_PARTITION = re.compile(r"([^=]+)=.*")
_DIGITS = re.compile(r"\d+")
_UNREADABLE = (OSError, EOFError, pa.ArrowException, lzma.LZMAError, zlib.error)

Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True, eq=False)
class TableFile:
    """A file, or a member of a zip. `open` gives its bytes, decompressed."""

    name: str
    open: Opener
    is_parquet: bool
    partition: dict[str, str | None]
    """The values given by the names of the file's parent folders, such as region=north."""
    columns: list[str]
    """The keys of `partition` from folders inside the source, which may differ between files."""


class _LocalCopy(Url):
    """A remote file's bytes in a part of a local file, under the remote file's name."""

    def __init__(self, url: Url, file: Any, start: int, size: int) -> None:
        super().__init__(None, "", str(url))
        self.file, self._start, self._facts = file, start, {"size": size}

    def reader(self, size: int) -> Reader:
        def read(offset: int, out: memoryview) -> int:
            self.file.seek(self._start + offset)
            return int(self.file.readinto(out[: max(size - offset, 0)]))

        return read


class TableFiles:
    """The files of one table. Remote files are copied locally, as a table is read repeatedly."""

    def __init__(
        self, source: Location, piece_bytes: int, notes: dict[str, None], split: str | None = None
    ) -> None:
        self._piece_bytes, self._notes = piece_bytes, notes
        self._copies: dict[str, _LocalCopy] = {}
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
        self._left_out: set[str] = set()
        self.splits = self._keep(split, source)
        """The splits that the files' names stand for, including those that are left out."""

    def _keep(self, split: str | None, source: Location) -> set[str]:
        """Leave out the files of other splits, including those in zips."""
        inside = {
            str(path): self._members(path) if suffix_of(path.name) == "zip" else [path]
            for path in self._paths
        }
        files = [str(file) for members in inside.values() for file in members]
        names = split_names.of_files([name.partition("?")[0] for name in files])
        # A lone train.csv may have a column of splits, which `Table.choose_rows` looks for.
        if len(set(names)) > 1:
            kept = split_names.choose(names, split, source)
            self._left_out = {it for it, name in zip(files, names, strict=True) if name not in kept}
            self._paths = [
                path
                for path in self._paths
                if not self._left_out.issuperset(map(str, inside[str(path)]))
            ]
        return set(names)

    def close(self) -> None:
        self._copies.clear()
        self._stack.close()

    def _walk(self, paths: Iterable[Location]) -> Iterator[Location]:
        for path in paths:
            if _is_ignored(path.name) or is_documentation(path.name):
                continue
            if path.is_file():
                yield path
            elif (
                _PARTITION.fullmatch(path.name)
                or TABLE.fullmatch(path.name)
                or split_names.of_folders([path.name], lone=True)
            ):
                yield from self._walk(path.iterdir())

    def contents(self) -> Iterator[bytes]:
        """Yield the stored bytes and partition values of all the files, in pieces."""
        for path in self._paths:
            if cells := _partition(_segments(path)[self._depth : -1]):
                yield repr(cells).encode()
            with self._opened(path) as file:
                while data := file.read(self._piece_bytes):
                    yield data

    def parts(self) -> Iterator[TableFile]:
        for path in self._paths:
            # pandas calls a file t.parquet.gz when only its pages are compressed.
            plain = _is_parquet(functools.partial(self._opened, path))
            compression = None if plain else fsspec.utils.infer_compression(path.name)
            members: Sequence[InArchive | None]
            members = self._members(path) if compression == "zip" else [None]
            for member in members:
                if str(member) in self._left_out:
                    continue
                opener = functools.partial(self._opened, path, compression, member)
                inner = member.inner if member else ""
                name = f"{path}/{inner}" if len(members) > 1 else str(path)
                outside, inside = _segments(path)[:-1], inner.split("/")[:-1]
                columns = list(_partition(outside[self._depth :] + inside))
                yield TableFile(
                    name, opener, _is_parquet(opener), _partition(outside + inside), columns
                )

    def _members(self, path: Location) -> list[InArchive]:
        archive = Zip(self._copy(path) if isinstance(path, Url) else path, None, self._piece_bytes)
        files = (name for name in archive.members.names if not name.endswith("/"))
        names = [name for name in files if not any(map(_is_ignored, name.split("/")))]
        if not (tables := list(filter(TABLE.fullmatch, names)) or names):
            raise DataError(f"{path} holds no table.")
        for name in sorted(set(names) - set(tables)):
            if _is_another_part(name, tables):
                raise DataError(
                    f"{path}/{name} seems to be a part of the table, and cannot be read from the "
                    "zip under that name.\nUnpack the zip, and give a pattern for its parts."
                )
            self._notes[f"{path}/{name} is not named as a table, and is ignored."] = None
        return [InArchive(archive, name) for name in tables]

    @contextlib.contextmanager
    def _opened(
        self, path: Location, compression: str | None = None, member: InArchive | None = None
    ) -> Iterator[IO[bytes]]:
        try:
            with contextlib.ExitStack() as stack:
                stored = member or (self._copy(path) if isinstance(path, Url) else path)
                file: Any = stack.enter_context(_open(stored))
                if compression == "zstd":
                    file = pa.CompressedInputStream(file, compression)
                elif compression and not member:
                    decompress = fsspec.compression.compr[compression]
                    file = stack.enter_context(decompress(file, mode="r"))
                yield file
        except ForebayError:
            raise
        except _UNREADABLE as error:
            raise DataError(
                f"Could not read {path}: {getattr(error, 'strerror', '') or error}"
            ) from None

    def _copy(self, url: Url) -> _LocalCopy:
        if str(url) not in self._copies:
            # All share one file, as a table may have more parts than a process may hold open.
            file = next((copy.file for copy in self._copies.values()), None)
            file = file or self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            start = file.seek(0, io.SEEK_END)
            if (size := url.stat().st_size or 0) <= self._piece_bytes:
                file.write(url.read_bytes())
            else:
                remote, piece = RemoteFile(url, size), memoryview(bytearray(self._piece_bytes))
                for offset in range(0, size, len(piece)):
                    file.write(piece[: remote.read(offset, piece)])
            self._copies[str(url)] = _LocalCopy(url, file, start, file.tell() - start)
        return self._copies[str(url)]


def _open(path: Location) -> IO[bytes]:
    """Open a file with a small buffer. `Url.open` uses a large one, which suits a network."""
    if not isinstance(path, Url):
        return path.open("rb")
    file = RemoteFile(path)
    return io.BufferedReader(Stream(file.read, file.size))


def _is_ignored(name: str) -> bool:
    """Spark and Hadoop leave files such as _SUCCESS beside a table's parts."""
    return is_clutter(name) or (name.startswith("_") and not _PARTITION.fullmatch(name))


def _is_another_part(name: str, tables: list[str]) -> bool:
    """Whether a member is a compressed table, or is numbered as the tables are, like part2.txt."""
    stem, stems = name.partition(".")[0], {table.partition(".")[0] for table in tables}
    if stem in stems:  # A copy in another format, or a description such as adult.names.
        return False
    is_numbered = _DIGITS.sub("", stem) in {_DIGITS.sub("", other) for other in stems}
    return is_numbered or bool(COMPRESSED_OR_PLAIN_TABLE.fullmatch(name))


def _is_parquet(opener: Opener) -> bool:
    with opener() as file:
        return file.read(5) in (b"PAR1\x15", b"PAR1\x00")


def _segments(path: Location) -> list[str]:
    return str(path).split("/") if isinstance(path, Url) else list(path.absolute().parts)


def _partition(folders: list[str]) -> dict[str, str | None]:
    named = {match[1]: match[0] for match in map(_PARTITION.fullmatch, folders) if match}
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
