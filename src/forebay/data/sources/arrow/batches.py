"""Read Parquet files and Hugging Face datasets as Arrow batches of a few megabytes."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet

from forebay._system.reading import Stream
from forebay._system.remote import Location, Url, open_file
from forebay._system.sizes import MIB
from forebay._system.terminal import some, warn
from forebay.data.sources.arrow.columns import LeafColumn, columns_of
from forebay.errors import DataError, ForebayError

_BATCH_BYTES, _MOST_ROWS = 4 * MIB, 128
_FIRST_ROWS = 8
_SPLIT = re.compile(r"(?<![a-z])(train|validation|valid|val|test)(?![a-z])")


class Batches(Protocol):
    """A reader of Arrow record batches."""

    title: str
    columns: list[LeafColumn]
    rows: int | None

    def may_read(self, path: Location) -> bool:
        """Whether a cell may refer to this path instead of holding the bytes."""

    def read(self, columns: list[LeafColumn]) -> Iterator[tuple[str, Any]]:
        """Batches with these columns, each with the name of its file."""


class ParquetFiles:
    """Batches from Parquet files that all have the chosen columns."""

    def __init__(self, paths: list[Location]) -> None:
        self._paths, self.title = paths, str(paths[0])
        self.rows: int | None = None
        with _opened(paths[0]) as file:
            self.columns = _columns(file)

    def may_read(self, path: Location) -> bool:
        """Allow only local paths in local files, so that data cannot redirect the reader."""
        return not (isinstance(self._paths[0], Url) or isinstance(path, Url))

    def read(self, columns: list[LeafColumn]) -> Iterator[tuple[str, Any]]:
        names = list(dict.fromkeys(column.path[0] for column in columns))
        for path in self._paths:
            with _opened(path) as file:
                if not file.metadata.num_rows:
                    continue
                present = self.columns if path is self._paths[0] else _columns(file)
                if missing := [column.name for column in columns if column not in present]:
                    raise DataError(
                        f"{path} lacks {some(missing)}, or gives it another type or other classes "
                        f"than {self.title} does.\nPack them apart, and join them with fb.concat."
                    )
                for number in range(file.num_row_groups):
                    group = file.metadata.row_group(number)
                    rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
                    rows = min(max(rows, 1), _MOST_ROWS)
                    for batch in file.iter_batches(rows, [number], names, use_threads=False):
                        yield str(path), batch


def _columns(file: Any) -> list[LeafColumn]:
    def first_rows(name: str) -> Any:
        batches = file.iter_batches(_FIRST_ROWS, None, [name], use_threads=False)
        return next(batches, file.schema_arrow.empty_table())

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


def check_one_split(paths: list[Location], source: Any) -> None:
    """Reject or warn of files of several splits, which a repository keeps in one folder."""
    levels = zip(*(str(path).split("/")[:-1] for path in paths), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    start = sum(len(names[0]) + 1 for names in shared)
    splits = sorted({match[1] for p in paths if (match := _SPLIT.search(str(p)[start:].lower()))})
    folders = sorted({str(path)[start:].rpartition("/")[0] or "." for path in paths})
    if isinstance(source, list):
        return
    if len(splits) < 2:
        if len(folders) > 1:
            warn(
                f"The files in {some(folders)} under {source} are packed as one, "
                "and the names of those folders are not kept."
            )
        return
    problem = f"{source} has the files of the splits {some(splits)}"
    if re.search(r"[*{]|\.parquet::", str(source)):
        warn(f"{problem}, and all of them are packed as one.")
        return
    first = next((name for name in map(str, paths) if "train" in name[start:]), str(paths[0]))
    pattern = first[:start] + re.sub(r"\d.*(?=\.parquet$)", "*", first[start:])
    raise DataError(f"{problem}.\nGive those of one, as in {pattern}.")


class HuggingFace:
    """Batches from a `datasets.Dataset` or `IterableDataset`, with no image decoded."""

    title = "The dataset"

    def __init__(self, data: Any) -> None:
        self._data = data
        self.rows = len(data) if hasattr(data, "__len__") else None
        schema = data.features.arrow_schema

        def first_rows(name: str) -> Any:
            batches = itertools.islice(self._batches([name], _FIRST_ROWS), 1)
            return next(batches, schema.empty_table())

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

    def read(self, columns: list[LeafColumn]) -> Iterator[tuple[str, Any]]:
        names = list(dict.fromkeys(column.path[0] for column in columns))
        return (("the dataset", batch) for batch in self._batches(names, _MOST_ROWS // 2))
