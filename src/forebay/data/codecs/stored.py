import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias, cast

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.record import CROP_SUFFIX, TILES_SUFFIX, Record, members_of
from forebay.data.spec import Field, Role

Rows: TypeAlias = Callable[[str], Array]
"""Gives some rows of the column with this name, as int64."""
Bounds: TypeAlias = Iterator[tuple[str, int, int | Array]]
"""Columns, with their least and most values. A later one may rely on the earlier ones."""
Refetch: TypeAlias = Callable[[int, int, Bytes], None]
"""Takes a sample's index, an offset in its record and a buffer, and reads past any disk cache."""
Files: TypeAlias = Iterator[tuple[str, bytes | Iterable[bytes]]]
"""Names, each with its content or, for a large file, the parts of its content."""


@dataclass(frozen=True, eq=False)
class Exported:
    """A sample that is being unpacked, and the kind of source that it was packed from."""

    index: int
    key: str
    record: Bytes
    source: str
    resized: bool
    in_place: bool = False
    tiles: Bytes | None = None
    """If `record` is only the head of a large record, what reads any slice of the whole."""

    @property
    def with_tiles(self) -> Bytes:
        return self.record if self.tiles is None else self.tiles

    @property
    def had_files(self) -> bool:
        """Whether its key is the name of a file or folder in the source."""
        return self.source not in ("sequence", "dicts")

    @functools.cached_property
    def members(self) -> list[tuple[str, Bytes]]:
        """The ending and the content of each member of the record but crop indices and tiles."""
        if not len(self.record):
            return []
        return [
            (ending, self.record[start : start + size])
            for ending, start, size in members_of(self.record.data, in_place=self.in_place)
            if ending.rpartition(".")[2] not in (CROP_SUFFIX, TILES_SUFFIX)
        ]


class StoredCodec:
    """A way to store a value. An instance reads one field of one store.

    `index` is a sample's number in the store, and `record` is its bytes. All methods that take a
    record raise `BadMediaError`, and run on many threads.
    """

    name: ClassVar[str]
    """The field's `type` in the manifest."""
    description: ClassVar[str] = ""
    """What people are shown in place of `name`."""
    dtype_and_shape: ClassVar[tuple[str, tuple[int, ...]] | None] = None
    role: ClassVar[Role] = Role.PLAIN
    timed: ClassVar[bool] = False
    is_label: ClassVar[bool] = False
    in_rows: ClassVar[bool] = False
    """Whether it makes the pack one of rows."""
    parts: ClassVar[tuple[str, ...]] = ()
    """Its columns with a row for each sample."""
    frame_parts: ClassVar[tuple[str, ...]] = ()
    """Those with a list for each sample: that of sample 0, then of sample 1, and so on. The part
    `frames` has the lengths of `frame_start` and its like, and `edges` those of `edge_offset`."""
    has_tiles = False

    def __init__(
        self, field: Field, columns: dict[str, Array], refetch: Refetch | None = None
    ) -> None:
        self.field, self._store_columns, self._refetch = field, columns, cast(Refetch, refetch)
        self._column = {part: columns[field.column(part)] for part in self.parts + self.frame_parts}

    @classmethod
    def new_field(cls, name: str, **details: Any) -> Field:
        return Field(name, cls.name, cls.role, cls.timed, is_label=cls.is_label, **details)

    @classmethod
    def accepts(cls, field: Field) -> bool:
        """Whether a manifest's dtype and shape are ones that this codec writes."""
        return cls.dtype_and_shape in (None, (field.dtype, field.shape))

    @classmethod
    def describe(cls, field: Field) -> str:
        return cls.description or cls.name

    @classmethod
    def columns(cls, field: Field) -> list[str]:
        return [field.column(part) for part in cls.parts]

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield from ()

    @classmethod
    def lists_fit(cls, field: Field, columns: dict[str, Array]) -> bool:
        """Whether all that the `frame_parts` point to lies within its record."""
        return True

    @classmethod
    def growing_bytes(cls, field: Field, record: Record) -> int:
        """How much of a record would double if its video were twice as long."""
        return record.length

    def value(self, index: int, record: Bytes) -> Any:
        """The field as `data[index]` gives it, sharing no memory with the record."""
        raise NotImplementedError

    def export(self, sample: Exported) -> Files:
        """The names and contents of the files that `unpack` writes."""
        for ending, data in sample.members:
            if ending.startswith(f"{self.field.name}."):
                yield f"{sample.key}.{ending}", data.tobytes()


class MemberCodec(StoredCodec):
    """A value that is one member of the record. A subclass gives `suffix`, `encode` and `value`."""

    parts: ClassVar[tuple[str, ...]] = ("start", "size")
    suffix: ClassVar[str]

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield from within_record(field.column("start"), field.column("size"), rows)
        yield from super().bounds(field, rows)

    @classmethod
    def encode(cls, value: Any) -> bytes:
        raise NotImplementedError

    @classmethod
    def add(cls, record: Record, field: Field, value: Any) -> None:
        cls._add_member(record, field, cls.encode(value))

    @classmethod
    def _add_member(cls, record: Record, field: Field, data: bytes, *rest: int) -> None:
        """`rest` are the values of the parts after the start and the size."""
        row = record.add(f"{field.name}.{cls.suffix}", data), len(data), *rest
        record.columns.update(zip(cls.columns(field), row, strict=True))

    def member(self, index: int, record: Bytes) -> Bytes:
        start = self._column["start"].item(index)
        return record[start : start + self._column["size"].item(index)]


def within_record(start: str, size: str, rows: Rows) -> Bounds:
    yield start, 0, rows("length")
    yield size, 0, rows("length") - rows(start)
