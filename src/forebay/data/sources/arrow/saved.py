"""Read Arrow files at a URL, which Hugging Face's `datasets` would have to download first."""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from forebay._system.reading import Stream
from forebay._system.remote import Location, Url, open_file
from forebay.data.sources.arrow.batches import Batch
from forebay.data.sources.arrow.columns import LeafColumn, columns_of
from forebay.data.sources.arrow.places import in_buffers
from forebay.errors import DataError, ForebayError


class RemoteArrowFiles:
    """Batches from one Arrow file, or from those of a folder that `save_to_disk` wrote."""

    def __init__(self, path: Url) -> None:
        self.title = str(path)
        self.rows: int | None = None
        self._paths, shown = [path], None
        if not path.is_file():
            with _reading(path):
                state = json.loads((path / "state.json").read_bytes())
                self._paths = [path / entry["filename"] for entry in state["_data_files"]]
                shown = None if state["_output_all_columns"] else state["_format_columns"]
        with _reading(path):
            reader, _ = _open(self._paths[0])
            first = functools.cache(lambda: next((b.slice(0, 8) for b in reader), None))
            self._schema = reader.schema
            columns = columns_of(reader.schema, lambda name: first())
        self.columns = [column for column in columns if not shown or column.path[0] in shown]

    def may_read(self, path: Location) -> bool:
        return False

    def least_bytes(self, columns: list[LeafColumn]) -> int:
        return 0

    def read(self, columns: list[LeafColumn]) -> Iterator[Batch]:
        for path in self._paths:
            with _reading(path):
                reader, stream = _open(path)
                if reader.schema != self._schema:
                    raise ValueError(f"its columns are not those of {self._paths[0]}")
                for rows in reader:
                    file_of = functools.partial(_ending_at, path, stream.tell())
                    yield Batch(str(path), rows, functools.partial(in_buffers, rows, file_of))


def _open(path: Url) -> tuple[Any, Stream]:
    file = open_file(path)
    return pa.ipc.open_stream(stream := Stream(file.read, file.size)), stream


def _ending_at(path: Url, end: int, buffer: Any) -> tuple[Location, int] | None:
    """A batch's buffers are parts of one that holds the last bytes to have been read."""
    return (path, end - buffer.size) if buffer.size <= end else None


@contextlib.contextmanager
def _reading(path: Url) -> Iterator[None]:
    try:
        yield
    except ForebayError:
        raise
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
        raise DataError(
            f"Could not read {path} as Hugging Face's Arrow data: {reason}.\n"
            "Save or upload it again."
        ) from None
