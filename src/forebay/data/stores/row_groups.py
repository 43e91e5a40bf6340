"""Values in compressed Parquet pages, which can be read only by inflating their whole row group.

A reference to such a value gives its offset among the row group's inflated values, laid end to end,
row by row. The loader arranges its order so that few row groups are in use at a time, and lends the
cache the memory for those.
"""

import contextlib
import json
import mmap
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from forebay._system.reading import File, Stream
from forebay._system.remote import RemoteFile
from forebay._system.sizes import MIB
from forebay.errors import ForebayError
from forebay.media.images import BadMediaError

INFLATING_COPIES = 4
"""While a row group is inflated, Arrow may hold it as read, as a page, as a dictionary and as a
batch."""
_ROWS_AT_ONCE = 16
# Without a loader, samples are mostly read in order, by threads that are slightly apart.
_KEPT_WITHOUT_A_LOADER = 2


class RowGroup(NamedTuple):
    """Which values of a Parquet file are inflated together."""

    number: int
    nbytes: int
    columns: tuple[tuple[str, ...], ...]
    """For each column, its name and those of the struct fields that lead to its bytes."""

    def detail(self) -> bytes:
        """The form in which a reference holds this."""
        return json.dumps(self, separators=(",", ":")).encode()


@dataclass(eq=False)
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    values: mmap.mmap | None = None
    problem: str = ""


class RowGroupCache:
    """Keeps the row groups that were used last. Threads that want the same one inflate it once."""

    def __init__(self) -> None:
        self._lent = self._most_inflating = 0
        self._begin()

    def _begin(self) -> None:
        self._entries = OrderedDict[tuple[str, bytes], _Entry]()
        self._changed, self._inflating, self._process = threading.Condition(), 0, os.getpid()

    @property
    def _lock(self) -> threading.Condition:
        if self._process != os.getpid():  # A forked child lacks the threads that held the locks.
            self._begin()
        return self._changed

    def __reduce__(self) -> tuple[Any, ...]:
        return RowGroupCache, ()

    @contextlib.contextmanager
    def lent(self, groups: int, inflating: int) -> Iterator[None]:
        """Keep so many more row groups, and inflate so many more at a time."""
        with self._lock:
            self._lent += groups
            self._most_inflating += inflating
        try:
            yield
        finally:
            with self._lock:
                self._lent -= groups
                self._most_inflating -= inflating
                self._entries.clear()

    def values(
        self, name: str, detail: bytes, open_file: Callable[[], File | RemoteFile], *, cached: bool
    ) -> memoryview:
        """The values of a row group of the file `name`. Raises `BadMediaError` or `OSError`.

        Unless `cached`, the file leaves nothing in the page cache.
        """
        with self._lock:
            entry = self._entries.setdefault((name, detail), _Entry())
            self._entries.move_to_end((name, detail))
            while len(self._entries) > (self._lent or _KEPT_WITHOUT_A_LOADER):
                self._entries.popitem(last=False)
        with entry.lock:
            if entry.values is None and not entry.problem:
                try:
                    with self._turn():
                        entry.values = _inflate(file := open_file(), detail)
                    if not cached:
                        file.drop(0, file.size)
                except BadMediaError as problem:
                    entry.problem = str(problem)  # Each of its other rows would fail as slowly.
            if entry.values is None:
                raise BadMediaError(entry.problem)
            return memoryview(entry.values)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._inflating < max(self._most_inflating, 1))
            self._inflating += 1
        try:
            yield
        finally:
            with self._changed:
                self._inflating -= 1
                self._changed.notify()


def _inflate(file: File | RemoteFile, detail: bytes) -> mmap.mmap:
    """The memory is mapped, as malloc would keep a row group's worth for each reading thread."""
    import pyarrow as pa

    try:
        group = RowGroup(*json.loads(detail))
        values = mmap.mmap(-1, max(group.nbytes, 1), mmap.MAP_PRIVATE)
        for value in _values_of(file, group):
            values.write(value)
    except (ValueError, TypeError, LookupError, OverflowError, OSError, pa.ArrowException) as error:
        # The storage has failed, and not the file. Arrow's own errors have no number.
        if isinstance(error, ForebayError) or getattr(error, "errno", None):
            raise
        reason = str(error).partition("\n")[0].rstrip(".")
        raise BadMediaError(f"its row group cannot be read ({reason})") from None
    finally:
        pa.default_memory_pool().release_unused()
    return values


def _values_of(file: File | RemoteFile, group: RowGroup) -> Iterator[Any]:
    import pyarrow.parquet

    parquet = pyarrow.parquet.ParquetFile(
        Stream(file.read, file.size),
        buffer_size=max(min(group.nbytes, 8 * MIB), 1),
        pre_buffer=False,
    )
    names = list(dict.fromkeys(path[0] for path in group.columns))
    for batch in parquet.iter_batches(_ROWS_AT_ONCE, [group.number], names, use_threads=False):
        columns = [binary_values(batch.column(path[0]), path[1:]) for path in group.columns]
        for row in zip(*columns, strict=True):
            yield from (cell.as_buffer() for cell in row if cell.is_valid)


def binary_values(values: Any, inner: tuple[str, ...]) -> Any:
    """The Arrow array that holds the bytes of a column, or of the struct field `inner` in it."""
    import pyarrow as pa

    values = getattr(values, "storage", values)
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if not pa.types.is_struct(values.type):
        return values
    at = values.type.get_field_index(inner[0] if inner else "bytes")
    return binary_values(values.flatten()[at], inner[1:])
