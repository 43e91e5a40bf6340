"""For `copy=False`, put references in place of the files in the cells of Arrow batches."""

import array
import bisect
import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from forebay._system.arrays import Array
from forebay._system.remote import Location, open_file
from forebay._system.sizes import MIB, format_size
from forebay._system.terminal import tell
from forebay.data.codecs.record import Record
from forebay.data.codecs.references import ROW_GROUP_BYTES, ROW_GROUP_ID
from forebay.data.files.origin import Coding, Origin, address, joined, name_under, sourced
from forebay.data.files.refusal import not_in_place
from forebay.data.sources.arrow.batches import Batch
from forebay.data.sources.arrow.columns import Kind, LeafColumn
from forebay.data.sources.arrow.places import Place
from forebay.data.sources.fields import FieldSource, InFile, _SendableSubset
from forebay.data.sources.in_place import common_folder
from forebay.data.sources.listing import Listing, read_source
from forebay.data.stores.row_groups import RowGroup, RowGroupCache
from forebay.data.strings import encode
from forebay.media.images import BadMediaError
from forebay.memory.budget import as_budget

# A row group is inflated for loading unless this share of its first values lies there as it is.
_LEAST_FOUND = 0.9
# Once this much has been seen, a source whose files would mostly be copied is refused.
_TRIAL_BYTES = 64 * MIB
# A loader keeps at least four row groups, and inflating one more takes as much again.
_ROW_GROUPS_A_BUDGET = 10
_OFFSET_BITS = 44


@dataclass(frozen=True)
class InCell(InFile):
    """A cell's bytes, as pieces that are either kept or an offset and a size in the file."""

    pieces: tuple[bytes | tuple[int, int], ...] = ()
    digest: int = 0

    def stamp(self) -> bytes:
        return repr(
            (self.digest, self.offset, [p for p in self.pieces if type(p) is tuple])
        ).encode()

    def read(self, *, files: list[bytes] | None = None) -> Any:
        """Read the value, whose bytes carry their origin themselves."""
        if xxhash.xxh3_64_intdigest(data := self._bytes()) != self.digest:
            raise BadMediaError(f"has changed in {self.path} since it was listed")
        return self.convert(data)

    def _bytes(self) -> bytes:
        places = [piece for piece in self.pieces if isinstance(piece, tuple)]
        first = min(offset for offset, _ in places)
        data = read_source(self.path, first, max(map(sum, places)) - first)
        return joined(
            sourced(data[piece[0] - first :][: piece[1]], Origin(self.path, *piece))
            if isinstance(piece, tuple)
            else piece
            for piece in self.pieces
        )


@dataclass(frozen=True)
class InRowGroup(InCell):
    """A cell's bytes, at `offset` among the inflated values of a row group."""

    detail: bytes = b""
    cache: RowGroupCache | None = None

    def _bytes(self) -> bytes:
        assert self.cache is not None
        assert self.size is not None
        try:
            opener = functools.partial(open_file, self.path)
            values = self.cache.values(str(self.path), self.detail, opener, cached=True)
        except OSError as error:
            raise BadMediaError(f"cannot be read: {error.strerror}") from None
        except BadMediaError as problem:
            raise BadMediaError(f"has changed since it was listed: {problem}") from None
        origin = Origin(self.path, self.offset, self.size, Coding.ROW_GROUP, self.detail)
        return sourced(values[self.offset : self.offset + self.size], origin)


class WithColumns(_SendableSubset):
    """A subset that adds some columns to each sample's row of the index."""

    def __init__(self, source: FieldSource, samples: Array, columns: list[dict[str, int]]) -> None:
        super().__init__(source, samples)
        self._columns = columns

    def build(self, index: int, record: Record) -> None:
        super().build(index, record)
        record.columns |= self._columns[index]


@dataclass(eq=False)
class _Group:
    """A row group of the source. `nbytes` counts its values, if it must be inflated."""

    path: Location
    number: int
    is_inflated: bool
    nbytes: int = 0


@dataclass(eq=False)
class _Files:
    """Numbers the files in the order in which they are first used."""

    paths: list[Location] = field(default_factory=list)
    _numbers: dict[str, int] = field(default_factory=dict)

    def number(self, path: Location) -> int:
        if (number := self._numbers.setdefault(str(path), len(self.paths))) == len(self.paths):
            self.paths.append(path)
        return number


class Referrer:
    """Follows the rows as they are listed, and replaces each file's bytes with its place."""

    def __init__(self, title: str, columns: list[LeafColumn]) -> None:
        """`columns` are those of a row's values."""
        self._title = title
        self._columns = {
            at: c for at, c in enumerate(columns) if c.kind in (Kind.PICTURE, Kind.BYTES)
        }
        if not self._columns:
            raise not_in_place(
                f"{title} has only numbers and text, which a pack stores in its own form"
            )
        self._outermost: list[Location] = []
        """Of the paths in cells, the first and the last by name, whose folder holds them all."""
        self._files, self._places = _Files(), array.array("q")
        self._groups: list[_Group] = []
        self._first_rows: list[int] = []
        self._cells: dict[int, list[InCell | None]] = {}
        self._seen_bytes = self._copied_bytes = 0
        self._cache = RowGroupCache()

    def begin(self, batch: Batch, cells: list[list[Any]]) -> None:
        """Find the places of a batch's cells, which are given for each column."""
        group = self._groups[-1] if self._groups else None
        is_new = batch.row_group is not None and not (
            group and group.path is batch.row_group[0] and group.number == batch.row_group[1]
        )
        if is_new or not (group and group.is_inflated):
            places = {at: batch.find(column, cells[at]) for at, column in self._columns.items()}
            self._cells = {at: list(map(_in_cell, cells[at], places[at])) for at in places}
        if is_new and batch.row_group:
            total = sum(len(c) for at in places for c in cells[at] if isinstance(c, bytes))
            found = sum(s.size for at in places for p in places[at] if p for s in p.stretches)
            self._groups.append(group := _Group(*batch.row_group, found < _LEAST_FOUND * total))
            self._first_rows.append(len(self._places))
        if group and group.is_inflated:
            self._lay_end_to_end(group, cells)

    def _lay_end_to_end(self, group: _Group, cells: list[list[Any]]) -> None:
        self._cells = {at: [] for at in self._columns}
        for row in zip(*(cells[at] for at in self._columns), strict=True):
            for placed, cell in zip(self._cells.values(), row, strict=True):
                if not (isinstance(cell, bytes) and cell):
                    placed.append(None)
                    continue
                digest = xxhash.xxh3_64_intdigest(cell)
                placed.append(InRowGroup(bytes, group.path, group.nbytes, len(cell), (), digest))
                group.nbytes += len(cell)
        budget = as_budget(None).nbytes
        if group.nbytes > (most := budget // _ROW_GROUPS_A_BUDGET):
            raise not_in_place(
                f"Row group {group.number} of {group.path} is compressed and holds over "
                f"{format_size(most)}, which is too much to inflate in a memory budget of "
                f"{format_size(budget)}",
                'write the file with a smaller row_group_size or with compression="none"',
            )

    def refer(self, row: int, cells: tuple[Any, ...], values: list[Any] | BadMediaError) -> None:
        """Replace those `values` of the batch's `row` that are still the bytes of their cells."""
        place = -1
        for at, placed in self._cells.items() if isinstance(values, list) else ():
            assert isinstance(values, list)
            if isinstance(value := values[at], InFile):
                paths = sorted([*self._outermost, value.path], key=address)
                self._outermost = [paths[0], paths[-1]]
                continue
            data = value if isinstance(value, bytes) else value.source
            kept = len(data)
            if (cell := placed[row]) and data is cells[at]:
                values[at] = dataclasses.replace(cell, convert=type(value))
                kept = sum(len(piece) for piece in cell.pieces if isinstance(piece, bytes))
                if place < 0:
                    place = self._files.number(cell.path) << _OFFSET_BITS | cell.offset
            self._seen_bytes += len(data)
            self._copied_bytes += kept
        self._places.append(place)
        if self._seen_bytes > _TRIAL_BYTES:
            self._check_little_is_copied()

    def _check_little_is_copied(self) -> None:
        if 2 * self._copied_bytes > self._seen_bytes:
            raise not_in_place(
                f"{self._title} has most of its files in memory or in a compressed Arrow file, or "
                "converts them to the mode of its datasets.Image",
                "save a dataset that is in memory with save_to_disk and pack that folder",
            )

    def finish(self, listing: Listing) -> Listing:
        """Give the listing its root, its order, and stamps that change if a cell moves."""
        self._check_little_is_copied()
        if not (files := [*self._files.paths, *self._outermost]):
            raise not_in_place(f"{self._title} has no row with a picture or another file")
        root = common_folder(files)
        # A cell's path is stamped whole, and is stored from the root on.
        top = address(root) if self._outermost else ""
        names = [*(name_under(root, path) for path in self._files.paths), ""]
        places = np.frombuffer(self._places, np.int64)
        stamps = listing.stamps ^ _digests(top + name for name in names)[places >> _OFFSET_BITS]
        if self._groups:
            self._ids = _digests(f"{name_under(root, g.path)} {g.number}" for g in self._groups)
            facts = _digests(f"{group.number} {group.nbytes}" for group in self._groups)
            stamps ^= facts.repeat(np.diff([*self._first_rows, len(places)]))
            places = np.arange(len(places))
        if inflated := sum(group.is_inflated for group in self._groups):
            tell(
                f"{inflated:,} of the {len(self._groups):,} row groups are compressed, and will be "
                'read whole. To shuffle this pack, pass shuffle="blocks".'
            )
        order = places if self._files.paths else None
        return dataclasses.replace(listing, stamps=stamps, root=root, places=order)

    def _group_of(self, index: int) -> int:
        return bisect.bisect_right(self._first_rows, index) - 1

    def complete(self, index: int, value: Any) -> Any:
        """Add to a value what is known only once its whole row group has been listed."""
        if not isinstance(value, InRowGroup):
            return value
        group = self._groups[self._group_of(index)]
        columns = tuple(column.path for column in self._columns.values())
        detail = RowGroup(group.number, group.nbytes, columns).detail()
        return dataclasses.replace(value, detail=detail, cache=self._cache)

    def index_columns(self, index: int) -> dict[str, int]:
        if not self._groups:
            return {}
        at = self._group_of(index)
        return {ROW_GROUP_ID: int(self._ids[at]), ROW_GROUP_BYTES: self._groups[at].nbytes}


def _digests(texts: Iterable[str]) -> Array:
    return np.array([xxhash.xxh3_64_intdigest(encode(text)) >> 1 for text in texts], np.int64)


def _in_cell(cell: Any, place: Place | None) -> InCell | None:
    if place is None:
        return None
    pieces: list[bytes | tuple[int, int]] = []
    done = 0
    for start, offset, size in place.stretches:
        pieces += cell[done:start], (offset, size)
        done = start + size
    kept = tuple(filter(None, (*pieces, cell[done:])))
    first = place.stretches[0].offset
    return InCell(bytes, place.file, first, len(cell), kept, xxhash.xxh3_64_intdigest(cell))
