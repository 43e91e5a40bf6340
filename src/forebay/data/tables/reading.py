"""A table, wherever it is, as chunks of named columns in bounded memory."""

import contextlib
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import fsspec.compression
import fsspec.utils
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import xxhash

from forebay._system.arrays import Array, return_freed_memory
from forebay._system.remote import Location, locate, matches, redacted
from forebay._system.sizes import KIB, MIB
from forebay._system.terminal import count, some
from forebay.data.sources.listing import is_clutter
from forebay.data.tables import cells
from forebay.data.tables.heading import Heading, column_key, read_heading
from forebay.data.tables.records import MOST_RECORD_BYTES, Block, blocks
from forebay.errors import DataError, ForebayError

MOST_COLUMNS = 100_000

_HEAD_BYTES, _HEAD_LINES = 128 * KIB, 8
# A chunk is held as bytes, as Arrow columns and as numbers, and allocators keep some of each.
_CHUNKS_IN_BUDGET = 64
# Arrow's own allocator keeps several megabytes for each size of block.
_POOL = pa.system_memory_pool()
_UNREADABLE = (OSError, EOFError, pa.ArrowException, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True, eq=False)
class Chunk:
    columns: dict[str, Any]
    marks: dict[str, str | None]
    source: str
    places: Array
    """Each row's line in a text file, and otherwise its number."""

    def __len__(self) -> int:
        return len(self.places)

    def place(self, row: int) -> str:
        return f"{self.source} {self.places[row]:,}"

    def cell(self, name: str, row: int) -> str:
        """A cell and its place, as a message gives them."""
        text = cells.as_text(self.columns[name][row : row + 1])[0].as_py()
        return f"{self.place(row)}, column {name}: {text!r:.60}"

    def numbers(self, name: str) -> Array:
        return cells.as_numbers(self.columns[name], self.marks.get(name))


def release_memory() -> None:
    """Arrow's allocator and glibc's both keep what reading has freed."""
    pa.default_memory_pool().release_unused()
    return_freed_memory()


def is_frame(source: Any) -> bool:
    return hasattr(source, "columns") and hasattr(source, "__arrow_c_stream__")


class Table:
    """Files that a path or a pattern names, or a DataFrame. `memory` sizes the chunks."""

    def __init__(self, source: Any, memory: int, storage: Any = None) -> None:
        self.chunk_bytes = min(max(memory // _CHUNKS_IN_BUDGET, 64 * KIB), 8 * MIB)
        self.notes: dict[str, None] = {}
        """What was passed over, for the caller to tell."""
        self._frame = _from_frame(source) if is_frame(source) else None
        self._paths = [] if is_frame(source) else find_files(locate(source, storage))
        self.name = "The DataFrame" if is_frame(source) else redacted(os.fspath(source))

    def fingerprint(self) -> str:
        """A digest of the content, so that a copy is the same table."""
        state = xxhash.xxh3_128()
        if self._frame is not None:
            for batch in self._frame.to_batches(1 << 16):
                state.update(f"{batch.schema.names}".encode() + batch.serialize().to_pybytes())
        for path in self._paths:
            with _opened(path, decompress=False) as file:
                while data := file.read(self.chunk_bytes):
                    state.update(data)
        return state.hexdigest()

    def names(self, known: Sequence[str]) -> list[str]:
        """The first file's columns. Without a header, they are column1, column2 and so on."""
        if self._frame is not None:
            header = self._frame.column_names
        elif _is_parquet(path := self._paths[0]):
            with _opened(path) as file:
                header = pa.parquet.read_schema(file).names
        else:
            heading = self._heading(path, known)
            header = heading.header or [""] * heading.width
        names = [cells.name_of(name) or f"column{at + 1}" for at, name in enumerate(header)]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise DataError(f"{self.name} has two columns named {twice!r}. Rename one.")
        return names

    def chunks(
        self, schema: list[str], wanted: list[str], optional: Sequence[str] = ()
    ) -> Iterator[Chunk]:
        """The `wanted` columns: by name under a header, and else by their place in `schema`.

        A file may lack the `optional` ones. Without a header, it may lack only the first of those.
        """
        if self._frame is not None:
            places = _by_name(self.name, self._frame.column_names, wanted, optional)
            batches = self._frame.select(list(places.values())).to_batches(self._rows(places))
            yield from _typed_chunks(self.name, list(places), batches)
        for path in self._paths:
            release_memory()
            if not _is_parquet(path):
                yield from self._text_chunks(path, schema, wanted, optional)
                continue
            with _opened(path) as file:
                parquet = pa.parquet.ParquetFile(file, buffer_size=64 * KIB, pre_buffer=False)
                header = parquet.schema_arrow.names
                places = _by_name(str(path), header, wanted, optional)
                columns = [header[at] for at in places.values()]
                batches = parquet.iter_batches(self._rows(places), None, columns, use_threads=False)
                yield from _typed_chunks(str(path), list(places), batches)

    def _rows(self, columns: dict[str, int]) -> int:
        return max(self.chunk_bytes // (8 * len(columns)), 1)

    def _heading(self, path: Location, known: Sequence[str]) -> Heading:
        with _opened(path) as file:
            head = more = file.read(_HEAD_BYTES)
            while more and head.count(b"\n") < _HEAD_LINES and len(head) < MOST_RECORD_BYTES:
                head += (more := file.read(len(head)))
            more = file.read(1)
        if more:
            head = head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1] or head
        heading = read_heading(_decoded(head, path, 1), str(path), known)
        if heading.width > MOST_COLUMNS:
            raise DataError(f"{path} has more than the limit of {MOST_COLUMNS:,} columns.")
        for line, row in heading.titles:
            note = f"{path}, line {line} is not a row, and is passed over: {row[0]!r:.60}"
            self.notes[note] = None
        return heading

    def _text_chunks(
        self, path: Location, schema: list[str], wanted: list[str], optional: Sequence[str]
    ) -> Iterator[Chunk]:
        heading = self._heading(path, schema)
        places = _in_text(path, heading, schema, wanted, optional)
        marks = {name: heading.marks[at] for name, at in places.items()}
        numbered = [str(at) for at in range(heading.width)]
        options = {
            "memory_pool": _POOL,
            "read_options": pa.csv.ReadOptions(
                column_names=numbered, use_threads=False, block_size=1 << 30
            ),
            # Only titles get here with another number of cells.
            "parse_options": pa.csv.ParseOptions(
                delimiter=heading.separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "skip",
            ),
            "convert_options": pa.csv.ConvertOptions(
                column_types=dict.fromkeys(numbered, pa.string()),
                include_columns=[numbered[at] for at in places.values()],
            ),
        }
        with _opened(path) as file:
            for block in blocks(file, str(path), heading.separator, self.chunk_bytes):
                _decoded(block.data.data, path, int(block.lines[0]))
                lines = _data_lines(path, block, heading)
                if len(lines):
                    read = pa.csv.read_csv(pa.py_buffer(block.data), **options)
                    columns = (
                        c.combine_chunks(_POOL)[len(read) - len(lines) :] for c in read.columns
                    )
                    named = dict(zip(places, columns, strict=True))
                    yield Chunk(named, marks, f"{path}, line", lines)


def find_files(path: Location) -> list[Location]:
    if path.is_file():
        return [path]
    named: Iterable[Location] = path.iterdir() if path.is_dir() else matches(path)
    # Spark and Hadoop leave files such as _SUCCESS beside a table's parts.
    found = [p for p in named if p.is_file() and not (is_clutter(p.name) or p.name[0] == "_")]
    if not found:
        raise DataError(f"{path} does not exist, and matches no file.")
    return sorted(found, key=str)


@contextlib.contextmanager
def _opened(path: Location, *, decompress: bool = True) -> Iterator[IO[bytes]]:
    compression = fsspec.utils.infer_compression(path.name) if decompress else None
    try:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if compression == "zstd":
                file = pa.CompressedInputStream(file, compression)
            elif compression:
                file = stack.enter_context(fsspec.compression.compr[compression](file, mode="r"))
            yield file
    except ForebayError:
        raise
    except _UNREADABLE as error:
        raise DataError(
            f"Could not read {path}: {getattr(error, 'strerror', '') or error}"
        ) from None


def _is_parquet(path: Location) -> bool:
    with _opened(path, decompress=False) as file:
        return file.read(5) in (b"PAR1\x15", b"PAR1\x00")


def _decoded(data: Any, path: Location, line: int) -> str:
    try:
        text = str(data, "utf-8-sig")
        bad = text.find("\0")
    except UnicodeDecodeError as error:
        text, bad = str(data, "latin-1"), error.start
    if bad >= 0:
        line += text.lstrip("\n").count("\n", 0, bad)
        raise DataError(f'{path}, line {line:,} is not UTF-8 text.\nSave it as "CSV UTF-8".')
    return text


def _data_lines(path: Location, block: Block, heading: Heading) -> Array:
    is_data = block.lines >= heading.first_line
    if (ragged := is_data & (block.widths != heading.width)).any():
        row = int(ragged.argmax())
        raise DataError(
            f"{path}, line {block.lines[row]:,} has {count(int(block.widths[row]), 'cell')}, and "
            f"other rows have {heading.width}.\nMend or delete the line. A cell that holds "
            f"{heading.separator!r} needs quotation marks."
        )
    return block.lines[is_data]


def _in_text(
    path: Location, heading: Heading, schema: list[str], wanted: list[str], optional: Sequence[str]
) -> dict[str, int]:
    unnamed = schema == [f"column{at + 1}" for at in range(len(schema))]
    if heading.header and not unnamed:
        return _by_name(str(path), heading.header, wanted, optional)
    for order in (schema, [name for name in schema if name not in optional[:1]]):
        if heading.filled <= len(order) <= heading.width:
            return {name: order.index(name) for name in wanted if name in order}
    raise DataError(
        f"{path} has {count(heading.width, 'column')} and no header, where {len(schema)} are "
        f"expected: {some(schema, shown=8)}.\nCheck its separator, or add a header."
    )


def _by_name(
    source: str, header: list[str], wanted: list[str], optional: Sequence[str]
) -> dict[str, int]:
    names = [cells.name_of(name) or f"column{at + 1}" for at, name in enumerate(header)]
    places: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        places.setdefault(name, []).append(at)
        places.setdefault(f"\0{column_key(name)}", []).append(at)
    found = {name: places.get(name) or places.get(f"\0{column_key(name)}") for name in wanted}
    if lacking := [name for name, at in found.items() if not at and name not in optional]:
        raise DataError(
            f"{source} lacks the column {some(lacking)}. Its header has {some(names, shown=20)}.\n"
            "Name the columns as in training."
        )
    if twice := [name for name, at in found.items() if at and len(at) > 1]:
        raise DataError(f"{source} has two columns named {twice[0]!r}. Rename one.")
    return {name: at[0] for name, at in found.items() if at}


def _from_frame(frame: Any) -> Any:
    try:
        if type(frame).__module__.startswith("pandas"):
            return pa.Table.from_pandas(frame.rename(columns=str), preserve_index=False)
        return pa.table(frame)
    except (pa.ArrowException, ValueError) as error:
        raise DataError(f"The DataFrame cannot be read: {error}") from None


def _typed_chunks(source: str, names: list[str], batches: Any) -> Iterator[Chunk]:
    row = 1
    for batch in batches:
        columns = dict(zip(names, batch.columns, strict=True))
        for name, column in columns.items():
            try:
                columns[name] = column if cells.is_typed(column) else column.cast(pa.string())
            except pa.ArrowException:
                raise DataError(
                    f"{source}: the column {name} holds {column.type}, and not numbers or text.\n"
                    "Drop it, or split it into plain columns."
                ) from None
        if len(batch):
            yield Chunk(columns, {}, f"{source}, row", np.arange(row, row + len(batch)))
        row += len(batch)
