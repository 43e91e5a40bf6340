"""Read a table from files or a DataFrame, as chunks of named columns in bounded memory."""

import functools
import re
from collections.abc import Iterator, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import xxhash

from forebay._credentials import redacted
from forebay._system.arrays import return_freed_memory
from forebay._system.remote import locate
from forebay._system.sizes import KIB, MIB
from forebay.data import split_names
from forebay.data.tables import cells
from forebay.data.tables.bad_rows import Skipped
from forebay.data.tables.chunk import Chunk
from forebay.data.tables.delimited import Delimited
from forebay.data.tables.files import TableFile, TableFiles
from forebay.data.tables.heading import by_name, column_key, column_names
from forebay.errors import DataError

# A chunk is held as bytes, as Arrow columns and as numbers, and allocators keep some of each.
_CHUNKS_IN_BUDGET = 64
_MEASURED_ROWS = 64
_MOST_SPLITS = 20
# What pandas and R call an index that they saved without a name, and then read as a column.
_SAVED_INDEX = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__|\.\.\.1")


def release_memory() -> None:
    """Return freed memory to the system, since Arrow's allocator and glibc's both keep it."""
    pa.default_memory_pool().release_unused()
    return_freed_memory()


def is_frame(source: Any) -> bool:
    return hasattr(source, "columns") and hasattr(source, "__arrow_c_stream__")


class Table:
    """Files that a path or a pattern names, or a DataFrame. `memory` sizes the chunks."""

    def __init__(
        self,
        source: Any,
        memory: int,
        storage: Any = None,
        skipped: Skipped | None = None,
        *,
        split: str | None = None,
    ) -> None:
        self.split = split
        self._split_column: str | None = None
        self._split_cells: list[str] = []
        self.skipped = skipped or Skipped()
        self.chunk_bytes = min(max(memory // _CHUNKS_IN_BUDGET, 64 * KIB), 8 * MIB)
        self.notes: dict[str, None] = {}
        """Messages about ignored lines and files, for the caller to report."""
        self._frame: Any = _from_frame(source) if is_frame(source) else None
        self._files: TableFiles | None = None
        if self._frame is None:
            self._files = TableFiles(
                locate(source, storage), 4 * self.chunk_bytes, self.notes, split
            )
        self.name = "The DataFrame" if is_frame(source) else redacted(str(source))

    def fingerprint(self) -> str:
        """A digest of the content, so that a copy is the same table."""
        state = xxhash.xxh3_128()
        if self._frame is not None:
            for batch in self._frame.to_batches(1 << 16):
                state.update(f"{batch.schema.names}".encode() + batch.serialize().to_pybytes())
        for data in self._files.contents() if self._files else ():
            state.update(data)
        return state.hexdigest()

    def close(self) -> None:
        """Free the copies of remote files."""
        if self._files:
            self._files.close()

    def choose_rows(self, known: Sequence[str]) -> None:
        """Keep only the rows of `split`, if a column says which split each row is in.

        `known` are the columns that the user named. None of them is taken for such a column.
        """
        of_files = self._files.splits if self._files else set[str]()
        if len(of_files - {""}) > 1:
            return
        names, _ = self.names(known)
        taken = set(map(column_key, known))
        for number, column in enumerate(names, 1):
            if not split_names.is_split_column(column) or taken & {column_key(column), str(number)}:
                continue
            if splits := split_names.of_cells(self._distinct(names, column)):
                title = f"The column {column} of {self.name}"
                kept = split_names.choose(splits.values(), self.split, title)
                self._split_cells = [cell for cell, name in splits.items() if name in kept]
                self._split_column = column
                return
        split_names.choose(of_files, self.split, self.name)

    def _distinct(self, schema: list[str], column: str) -> set[str]:
        """A column's different cells, or none if there are too many for names of splits."""
        found: set[str] = set()
        for chunk in self._all_chunks(schema, [column], ()):
            found.update(cells.as_text(chunk.columns[column]).unique().to_pylist())
            if len(found) > _MOST_SPLITS:
                return set()
        return found

    def names(self, known: Sequence[str]) -> tuple[list[str], list[str]]:
        """The first file's columns, and those of them that are an index or the split.

        Without a header, they are column1, column2 and so on.
        """
        part = next(self._files.parts()) if self._files else None
        if part is None:
            header, index = _typed_header(self._frame.schema)
        elif part.is_parquet:
            with part.open() as file:
                header, index = _typed_header(pa.parquet.read_schema(file))
        else:
            known = [name for name in known if name not in part.partition]
            heading = Delimited(part, known, self.chunk_bytes, self.notes, self.skipped).heading
            header = heading.header or [""] * heading.width
            index = list(range(next((at for at, name in enumerate(header) if name), 0)))
        names = column_names(header)
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise DataError(f"{self.name} has two columns named {twice!r}. Rename one.")
        names += [name for name in (part.columns if part else ()) if name not in names]
        index += [at for at, name in enumerate(names) if name == self._split_column]
        return names, [*(names[at] for at in index), *filter(_SAVED_INDEX.fullmatch, names)]

    def chunks(
        self, schema: list[str], wanted: list[str], optional: Sequence[str] = ()
    ) -> Iterator[Chunk]:
        """Yield the `wanted` columns: by name under a header, or else by position in `schema`.

        For predictions, a file may lack the `optional` ones. Without a header, it may lack only
        the first of those.
        """
        if (column := self._split_column) is None:
            yield from self._all_chunks(schema, wanted, optional)
            return
        for chunk in self._all_chunks(schema, list(dict.fromkeys([*wanted, column])), optional):
            splits = np.array(cells.as_text(chunk.columns[column]))
            if len(chunk := chunk.only(np.isin(splits, self._split_cells))):
                columns = {name: it for name, it in chunk.columns.items() if name in wanted}
                yield replace(chunk, columns=columns)

    def _all_chunks(
        self, schema: list[str], wanted: list[str], optional: Sequence[str]
    ) -> Iterator[Chunk]:
        self.skipped.restart()
        if self._frame is not None:
            positions = by_name(self.name, self._frame.column_names, wanted, optional)
            chosen = self._frame.select(list(positions.values()))
            batches = chosen.to_batches(self._rows(positions, _row_bytes(chosen)))
            yield from _typed_chunks(self.name, list(positions), batches)
        for part in self._files.parts() if self._files else ():
            release_memory()
            if part.is_parquet:
                chunks = self._parquet_chunks(part, wanted, optional)
            else:
                known = [name for name in schema if name not in part.partition]
                text = Delimited(part, known, self.chunk_bytes, self.notes, self.skipped)
                positions = text.positions(schema, wanted, optional)
                chunks = text.chunks(positions, every_row=bool(optional))
            for chunk in chunks:
                outside = {
                    name: pa.repeat(pa.scalar(cell, pa.string()), len(chunk))
                    for name, cell in part.partition.items()
                    if name in wanted
                }
                yield replace(chunk, columns=outside | chunk.columns)

    def _parquet_chunks(
        self, part: TableFile, wanted: list[str], optional: Sequence[str]
    ) -> Iterator[Chunk]:
        with part.open() as file:
            parquet = pa.parquet.ParquetFile(file, buffer_size=64 * KIB, pre_buffer=False)
            header = parquet.schema_arrow.names
            positions = by_name(part.name, header, wanted, [*optional, *part.partition])
            columns = [header[at] for at in positions.values()]
            yield from _typed_chunks(part.name, list(positions), self._batches(parquet, columns))

    def _batches(self, parquet: Any, columns: list[str]) -> Iterator[Any]:
        """A row group's size counts a repeated value once, so its first rows are measured too."""
        for number in range(parquet.num_row_groups):
            if not (group := parquet.metadata.row_group(number)).num_rows:
                continue
            read = functools.partial(
                parquet.iter_batches, row_groups=[number], columns=columns, use_threads=False
            )
            row_bytes = max(
                group.total_byte_size / group.num_rows, _row_bytes(next(read(_MEASURED_ROWS)))
            )
            yield from read(self._rows(columns, row_bytes))

    def _rows(self, columns: Sized, row_bytes: float) -> int:
        return max(int(self.chunk_bytes // max(8 * len(columns), row_bytes, 8)), 1)


def _row_bytes(batch: Any) -> float:
    """Estimate the bytes in a row, once its categories are expanded to text."""
    values = (
        array.dictionary if hasattr(array, "dictionary") else array for array in batch.columns
    )
    return float(sum(array.nbytes / max(len(array), 1) for array in values))


def _typed_header(schema: Any) -> tuple[list[str], list[int]]:
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    return schema.names, [at for at, name in enumerate(schema.names) if name in index]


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
