"""Read Parquet files and Hugging Face datasets as Arrow batches of a few megabytes."""

import contextlib
import functools
import itertools
import re
import urllib.parse
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.parquet

from forebay._system.reading import Stream
from forebay._system.remote import Location, Url, open_file
from forebay._system.sizes import MIB
from forebay._system.terminal import some
from forebay.data.files.archive_paths import check_expansion
from forebay.data.files.folders import size_and_stamp
from forebay.data.sources.arrow.columns import Kind, LeafColumn, as_json, columns_of, whole_column
from forebay.data.sources.arrow.places import (
    Find,
    RowGroupSearch,
    chunks_of,
    in_buffers,
    outermost,
)
from forebay.errors import DataError, ForebayError

FOLDER = "folder"
"""The column that names the folder of each Parquet file, where they lie in several."""
_BATCH_BYTES, _MOST_ROWS = 4 * MIB, 128
_FIRST_ROWS = 8
_TRUSTED = "load it with datasets.Dataset.from_parquet and pack that"
_PARTITION = re.compile(r"([^=]+)=(.*)")
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class Batch(NamedTuple):
    """An Arrow record batch or table, and where it is from."""

    file: str
    rows: Any
    find: Find
    row_group: tuple[Location, int] | None = None
    """For Parquet, the file and the number of the row group in it."""


class Batches(Protocol):
    """A reader of Arrow record batches."""

    title: str
    columns: list[LeafColumn]
    rows: int | None

    def may_read(self, path: Location) -> bool:
        """Whether a cell may refer to this path instead of holding the bytes."""

    def least_bytes(self, columns: list[LeafColumn]) -> int:
        """A lower bound on the size of the files in these columns."""

    def read(self, columns: list[LeafColumn]) -> Iterator[Batch]:
        """Batches with these columns."""


class ParquetFiles:
    """Batches from Parquet files that all have the chosen columns."""

    def __init__(self, paths: list[Location]) -> None:
        self._paths, self.title = paths, str(paths[0])
        self.rows: int | None = None
        with _opened(paths[0]) as file:
            self._stored = _columns(file)
        stored = {column.path[0] for column in self._stored}
        self._of_folders = {n: v for n, v in _folder_columns(paths).items() if n not in stored}
        self.columns = self._stored + [
            LeafColumn((name,), Kind.NUMBER, "int64")
            if pa.types.is_integer(values.type)
            else LeafColumn((name,), Kind.TEXT)
            for name, values in self._of_folders.items()
        ]

    def may_read(self, path: Location) -> bool:
        """Allow only local paths in local files, so that data cannot redirect the reader."""
        return not (isinstance(self._paths[0], Url) or isinstance(path, Url))

    def least_bytes(self, columns: list[LeafColumn]) -> int:
        total = 0
        for path in self._paths:
            with _opened(path) as file:
                for group in map(file.metadata.row_group, range(file.num_row_groups)):
                    chunks = (chunk for column in columns for chunk in chunks_of(group, column))
                    total += sum(chunk.total_compressed_size for chunk in chunks)
        return total

    def read(self, columns: list[LeafColumn]) -> Iterator[Batch]:
        columns = [column for column in columns if column.path[0] not in self._of_folders]
        names = list(dict.fromkeys(column.path[0] for column in columns))
        for at, path in enumerate(self._paths):
            with _opened(path) as file:
                if not file.metadata.num_rows:
                    continue
                present = _columns(file) if at else self._stored
                if missing := [
                    column.name
                    for column in columns
                    if column not in present and column != whole_column(present, column.name)
                ]:
                    raise DataError(
                        f"{path} lacks {some(missing)}, or gives it another type or other classes "
                        f"than {self.title} does.\nPack them apart, and join them with fb.concat."
                    )
                search, searched = None, -1
                for number, batch in _batches(path, file, names):
                    if search is None or number != searched:
                        search = RowGroupSearch(path, file.metadata.row_group(searched := number))
                    whole = batch
                    for name, values in self._of_folders.items():
                        whole = whole.append_column(name, pa.repeat(values[at], len(batch)))
                    yield Batch(str(path), whole, search, (path, number))


def parquet_rows(path: Location, wanted: Collection[str] | None) -> Iterator[dict[str, Any]]:
    """A file's rows as Python values. Columns that are not `wanted` are `None`."""
    with _opened(path) as file:
        empty = dict.fromkeys(file.schema_arrow.names)
        names = [name for name in empty if wanted is None or name in wanted] or list(empty)[:1]
        for _, batch in _batches(path, file, names):
            columns = []
            for values in map(batch.column, names):
                cells, kind = values.to_pylist(), values.type
                is_encoded = "json" in str(kind) or "map<" in str(kind)
                columns.append([as_json(cell, kind) for cell in cells] if is_encoded else cells)
            for row in zip(*columns, strict=True):
                yield empty | dict(zip(names, row, strict=True))


def _folder_columns(paths: list[Location]) -> dict[str, Any]:
    """Columns with a value for each file: those of folders such as label=cat, or else `FOLDER`."""
    folders = [str(path).partition("?")[0].split("/")[:-1] for path in paths]
    partitions = [
        {
            found[1]: urllib.parse.unquote(found[2])
            for found in map(_PARTITION.fullmatch, names)
            if found
        }
        for names in folders
    ]
    columns: dict[str, Any] = {}
    for name in partitions[0]:
        values = [partition.get(name, _NO_PARTITION) for partition in partitions]
        # A folder that all files share and that is not their own may be named so by chance.
        if len(set(values)) > 1 or _PARTITION.fullmatch(folders[0][-1]):
            cells = [None if value == _NO_PARTITION else value for value in values]
            is_whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", cell or "0") for cell in cells)
            columns[name] = pa.array(cells, pa.string()).cast("int64" if is_whole else "string")
    levels = zip(*folders, strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    inner = ["/".join(names[shared:]) or "." for names in folders]
    return columns or ({FOLDER: pa.array(inner)} if len(set(inner)) > 1 else {})


def _batches(path: Location, file: Any, names: list[str]) -> Iterator[tuple[int, Any]]:
    """Yield each batch after its row group's number. Stop past the limit for archives."""
    groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
    size = sum(chunk.total_compressed_size for group in groups for chunk in _chunks(group))
    check_expansion(path, size, sum(group.total_byte_size for group in groups), _TRUSTED)
    expanded = 0
    for number, group in enumerate(groups):
        for batch in file.iter_batches(_rows_at_once(group), [number], names, use_threads=False):
            for values in batch.columns:
                is_coded = pa.types.is_dictionary(values.type)
                expanded += (values.dictionary_decode() if is_coded else values).nbytes
            check_expansion(path, size, expanded, _TRUSTED)
            yield number, batch


def _chunks(group: Any) -> Iterator[Any]:
    return map(group.column, range(group.num_columns))


def _rows_at_once(group: Any) -> int:
    """How many rows make a batch. Each row may repeat the largest value of a dictionary."""
    rows: int = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
    for chunk in _chunks(group):
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
            dictionary = chunk.data_page_offset - chunk.dictionary_page_offset
            if 2 * dictionary > chunk.total_compressed_size:
                rows = min(rows, 32 * _BATCH_BYTES // max(chunk.total_uncompressed_size, 1))
    return min(max(rows, 1), _MOST_ROWS)


def _columns(file: Any) -> list[LeafColumn]:
    def first_rows(name: str) -> Any:
        groups = map(file.metadata.row_group, range(min(file.num_row_groups, _FIRST_ROWS)))
        rows = min([_FIRST_ROWS, *(_rows_at_once(group) for group in groups if group.num_rows)])
        batches = file.iter_batches(rows, None, [name], use_threads=False)
        # The first cells may be empty, so a batch of fewer rows is followed by more.
        first = itertools.islice(batches, _FIRST_ROWS // rows)
        filled = (batch for batch in first if batch.column(0).null_count < len(batch))
        return next(filled, None)

    return columns_of(file.schema_arrow, first_rows)


@contextlib.contextmanager
def _opened(path: Location) -> Iterator[Any]:
    """Open a Parquet file with a buffer, so that Arrow holds pages and not a whole row group."""
    try:
        file = open_file(path)
        yield pa.parquet.ParquetFile(
            Stream(file.read, file.size),
            buffer_size=8 * MIB if isinstance(path, Url) else MIB,
            pre_buffer=False,
            page_checksum_verification=True,
        )
    except ForebayError:
        raise
    except (OSError, UnicodeError, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
        raise DataError(
            f"Could not read {path} as Parquet: {reason}.\nFetch it again. If it is a few lines "
            "of text, it is a pointer of Git LFS, and `git lfs pull` brings the file."
        ) from None


class HuggingFace:
    """Batches from a `datasets.Dataset` or `IterableDataset`, with no image decoded."""

    title = "The dataset"

    def __init__(self, data: Any) -> None:
        self._data = data
        self.rows = len(data) if hasattr(data, "__len__") else None
        schema = data.features.arrow_schema

        def first_rows(name: str) -> Any:
            batches = itertools.islice(self._batches([name], _FIRST_ROWS), 1)
            return next(batches, None)

        shown = data.format["columns"] if self.rows is not None else None
        self.columns = [
            column
            for column in columns_of(schema, first_rows)
            if not shown or column.path[0] in shown or data.format["output_all_columns"]
        ]

    def may_read(self, path: Location) -> bool:
        return True

    def _batches(self, names: list[str], rows: int) -> Any:
        return self._data.with_format("arrow").select_columns(names).iter(rows)

    def least_bytes(self, columns: list[LeafColumn]) -> int:
        if self.rows is None or self.rows != self._data.data.num_rows:
            return 0
        names = {column.name for column in columns if len(column.path) == 1}
        return sum(self._data.data.column(name).nbytes for name in names)

    def read(self, columns: list[LeafColumn]) -> Iterator[Batch]:
        names = list(dict.fromkeys(column.path[0] for column in columns))
        for rows in self._batches(names, _MOST_ROWS // 2):
            yield Batch("the dataset", rows, functools.partial(in_buffers, rows, self._file_of))

    def _file_of(self, buffer: Any) -> tuple[Location, int] | None:
        return (path, 0) if (path := self._mapped.get(buffer.address)) else None

    @functools.cached_property
    def _mapped(self) -> dict[int, Path]:
        """The dataset's Arrow files, by the addresses at which they are mapped."""
        table, mapped = self._data.data, dict[int, Path]()
        for block in itertools.chain.from_iterable(getattr(table, "blocks", [[table]])):
            if not (path := getattr(block, "path", None)):
                continue
            size = size_and_stamp(Path(path))[0]
            chunks = (chunk for column in block.table.columns for chunk in column.chunks[:1])
            buffers = (outermost(part) for chunk in chunks for part in chunk.buffers() if part)
            mapped |= {buffer.address: Path(path) for buffer in buffers if buffer.size == size}
        return mapped
