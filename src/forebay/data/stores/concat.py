"""Several stores, or subsets of them, one after another; or one of them with a further field.

Nothing is copied. The files are those of the *holders*: the packs, folders and token sets under the
parts, each counted once however many parts it serves.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.reading import PAGE
from forebay._system.sizes import KIB, round_up
from forebay._system.terminal import count
from forebay.data.codecs.attached import AttachedCodec
from forebay.data.codecs.joined import (
    JoinedAttachedCodec,
    JoinedCodec,
    JoinedPixelCodec,
    JoinedTimedCodec,
    Numbering,
)
from forebay.data.codecs.stored import StoredCodec
from forebay.data.format.manifest import digest
from forebay.data.spec import Field, Role, Spec
from forebay.data.stores.protocol import Extents, Readable, Store
from forebay.data.stores.rows import Rows, as_rows, table_of
from forebay.errors import DataError
from forebay.media.images import BadMediaError

# A part's rows wait in the processor's cache to be dealt to their places in the batch.
_DEALT_BYTES = 256 * KIB
_SLICE = 1 << 16


class Part(NamedTuple):
    """The samples of a store, or just `rows` of them."""

    store: Store
    rows: Array | None

    @property
    def size(self) -> int:
        return len(self.store if self.rows is None else self.rows)

    @property
    def identity(self) -> str:
        return self.store.identity + ("" if self.rows is None else f"/{digest(self.rows)}")

    @property
    def nbytes(self) -> int:
        if self.rows is None:
            return self.store.nbytes
        return int(self.store.extents(self.rows).lengths.sum())

    @property
    def labels(self) -> Array:
        return self.store.labels[slice(None) if self.rows is None else self.rows]

    def origins(self) -> Iterator[tuple[Store, Array, Array]]:
        """Yield each holder with the positions of its samples in this part, and their rows."""
        rows = np.arange(self.size) if self.rows is None else self.rows
        if not isinstance(self.store, Concat):
            yield self.store, np.arange(self.size), rows
            return
        found: dict[int, list[Array]] = {}
        for number, _, positions, held in self.store._in_holders(rows):
            found.setdefault(number, []).append(np.stack([positions, held]))
        for number, pieces in found.items():
            positions, held = np.concatenate(pieces, axis=1)
            yield self.store.holders[number], positions, held


def join(parts: Sequence[Part], attached: AttachedCodec | None = None) -> "Concat":
    """The parts must have like fields."""
    return (RowConcat if all(as_rows(part.store) for part in parts) else Concat)(parts, attached)


class Concat(Store):
    def __init__(self, parts: Sequence[Part], attached: AttachedCodec | None) -> None:
        self.parts, self.attached = parts, attached
        self._stores = stores = [part.store for part in parts]
        self.numbering = Numbering([part.size for part in parts], [part.rows for part in parts])
        self.classes, self._renumbered = _merged([store.classes for store in stores])
        self.path, self.spec, self.table = stores[0].path, stores[0].spec, table_of(stores[0])
        self.codecs = list(map(self._codec, self.spec.fields))
        facts = [part.identity for part in parts]
        if len(parts) > 1:  # How they are merged decides the labels.
            facts += [json.dumps(store.classes) for store in stores]
        if attached:
            self.spec = Spec((*self.spec.fields, attached.field), named=True)
            self.codecs = [*self.codecs, attached]
            facts.append(attached.identity)
        self.identity = digest(json.dumps(facts).encode())
        self.nbytes = sum(part.nbytes for part in parts)
        self.longest_record = max(store.longest_record for store in stores)
        self.has_heads = stores[0].has_heads
        self.is_sparse = any(part.rows is not None or part.store.is_sparse for part in parts)
        self._take_files()

    def _take_files(self) -> None:
        """The hot set is the first of the files. So those on this machine come first, and the
        smaller first, since a mix passes over a small part more often than over a large one."""
        found = {_place(store): store for store in self._below() if not isinstance(store, Concat)}
        self.holders = holders = sorted(
            found.values(), key=lambda s: (s.is_remote, not s.disk_cache_bytes, s.nbytes)
        )
        numbers = {_place(holder): number for number, holder in enumerate(holders)}
        self._holder_numbers = {
            id(store): numbers[_place(store)]
            for store in self._below()
            if not isinstance(store, Concat)
        }
        self.file_sizes = np.concatenate([holder.file_sizes for holder in holders])
        self._first_files = np.cumsum([0, *(len(holder.file_sizes) for holder in holders)])
        self.is_packed = all(holder.is_packed for holder in holders)
        if self.is_remote:
            self.disk_cache_bytes = sum(
                holder.disk_cache_bytes if holder.is_remote else holder.nbytes for holder in holders
            )
        self.index_bytes = sum(
            store._own_bytes if isinstance(store, Concat) else store.index_bytes
            for store in {id(store): store for store in (self, *self._below())}.values()
        )

    @property
    def _own_bytes(self) -> int:
        rows = sum(part.rows.nbytes for part in self.parts if part.rows is not None)
        has_labels = self.spec.label and not (self._is_whole_store or as_rows(self))
        attached = self.attached.memory_bytes if self.attached else 0
        return rows + attached + (8 * len(self) if has_labels else 0)

    @property
    def _is_whole_store(self) -> bool:
        return len(self.parts) == 1 and self.parts[0].rows is None

    def _below(self) -> Iterator[Store]:
        for store in self._stores:
            yield store
            yield from store._below() if isinstance(store, Concat) else ()

    def _codec(self, field: Field) -> StoredCodec:
        codecs = [store.codecs[_names(store).index(field.name)] for store in self._stores]
        if self._is_whole_store:
            return codecs[0]
        if field.role.has_pixels:
            kind = JoinedTimedCodec if field.timed else JoinedPixelCodec
            return kind(field, self.numbering, codecs)
        if field.codec == AttachedCodec.name:
            return JoinedAttachedCodec(field, self.numbering, codecs)
        is_numbered = field is class_numbers(self._stores[0])
        return JoinedCodec(field, self.numbering, codecs, self._renumbered * is_numbered)

    def __len__(self) -> int:
        return self.numbering.starts[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return join, (self.parts, self.attached)

    @property
    def is_remote(self) -> bool:
        return any(holder.is_remote for holder in self.holders)

    @property
    def origin(self) -> str:
        if self.attached:
            return f"{self._stores[0].origin}, with {self.attached.field.name}"
        return f"from {count(len(self.parts), 'part')}"

    @property
    def labels(self) -> Array:
        if self._is_whole_store:
            return self._stores[0].labels
        if self.spec.label or self.classes:
            return self._labels
        return np.broadcast_to(np.int64(-1), (len(self),))

    @functools.cached_property
    def _labels(self) -> Array:
        pairs = zip(self.parts, self._renumbered, strict=True)
        return np.concatenate([numbers[part.labels] for part, numbers in pairs])

    def _one(self, index: int) -> tuple[Store, int]:
        part, own = self.numbering.one(index)
        return self._stores[part], own

    def key(self, index: int) -> str:
        store, own = self._one(index)
        return store.key(own)

    def place(self, index: int) -> str:
        store, own = self._one(index)
        return store.place(own)

    def check(self, index: int, record: Bytes) -> None:
        store, own = self._one(index)
        store.check(own, record)

    def bad(self, index: int, problem: BadMediaError) -> DataError:
        store, own = self._one(index)
        return store.bad(own, problem)

    def _in_holders(self, indices: Array) -> Iterator[tuple[int, Store, Array, Array]]:
        """As `Numbering.many`, but down to each holder, which comes with its number."""
        for part, places, own in self.numbering.many(indices):
            if not isinstance(store := self._stores[part], Concat):
                yield self._holder_numbers[id(store)], store, places, own
                continue
            for _, holder, inner, held in store._in_holders(own):
                yield self._holder_numbers[id(holder)], holder, places[inner], held

    def extents(self, indices: Array) -> Extents:
        found = np.empty((3, len(indices)), np.int64)
        for number, holder, places, own in self._in_holders(indices):
            files, offsets, lengths = holder.extents(own)
            found[:, places] = files + self._first_files[number], offsets, lengths
        return Extents(*found)

    def open_file(self, number: int) -> Readable:
        at = int(self._first_files.searchsorted(number, "right")) - 1
        file = self.holders[at].open_file(number - self._first_files.item(at))
        if self.holders[at].is_packed and not self.is_packed:
            file.stop_read_ahead()  # A loader does this only where all of the files are shards.
        return file

    def match_checksums(self, memory: Bytes, starts: Array, indices: Array) -> Array:
        whole = np.empty(len(indices), bool)
        for _, holder, places, own in self._in_holders(indices):
            whole[places] = holder.match_checksums(memory, starts[places], own)
        return whole

    def head_lengths(self, indices: Array) -> Array:
        return self.numbering.collect(indices, lambda n, _, own: self._stores[n].head_lengths(own))

    def check_head(self, index: int, head: Bytes) -> bool:
        store, own = self._one(index)
        return store.check_head(own, head)


class RowConcat(Concat, Rows):
    """Of parts that all have fixed-size records, which may differ in length from part to part."""

    @functools.cached_property
    def batch_fields(self) -> tuple[Field, ...]:
        fields = cast(Rows, self._stores[0]).batch_fields
        return (*fields, self.attached.field) if self.attached else fields

    @functools.cached_property
    def _held_firsts(self) -> list[int]:
        sizes = (round_up(cast(Rows, holder).held_bytes, PAGE) for holder in self.holders)
        return cast(list[int], np.cumsum([0, *sizes]).tolist())

    @property
    def held_bytes(self) -> int:
        return self._held_firsts[-1] * all(cast(Rows, each).held_bytes for each in self.holders)

    def read_all(self, held: Bytes) -> Iterator[tuple[int, Array]]:
        # A timeout names a sample, so find one of each holder.
        tried = np.union1d(
            self.numbering.starts[:-1], np.arange(0, len(self), len(self) // 1024 + 1)
        )
        named = {number: tried.item(places[0]) for number, _, places, _ in self._in_holders(tried)}
        for number, holder in enumerate(cast(list[Rows], self.holders)):
            damaged = []
            for _, bad in holder.read_all(held[self._held_firsts[number] :][: holder.held_bytes]):
                damaged.append(bad)
                yield named.get(number, 0), bad[:0]
            if len(rows := np.concatenate(damaged)):
                yield named.get(number, 0), self._samples_of(number, rows)

    def _samples_of(self, holder: int, rows: Array) -> Array:
        found = [rows[:0]]
        for start in range(0, len(self), _SLICE):
            indices = np.arange(start, min(start + _SLICE, len(self)))
            for number, _, places, own in self._in_holders(indices):
                if number == holder:
                    found.append(indices[places[np.isin(own, rows)]])
        return np.concatenate(found)

    def held_starts(self, indices: Array) -> Array:
        starts = np.empty(len(indices), np.int64)
        for number, holder, places, own in self._in_holders(indices):
            starts[places] = self._held_firsts[number] + cast(Rows, holder).held_starts(own)
        return starts

    def fill(
        self, memory: Bytes, starts: Array, indices: Array, out: list[Array], whole: Array
    ) -> None:
        if self.attached:
            out[-1][:] = self.attached.take(indices)
        by_name = dict(zip(_names(self), out, strict=True))
        at_once = max(_DEALT_BYTES // max(sum(array[:1].nbytes for array in out), 1), 1)
        for part, places, own in self.numbering.many(indices):
            store = cast(Rows, self._stores[part])
            arrays = [by_name[name] for name in _names(store)]
            if len(places) == len(indices):
                store.fill(memory, starts, own, arrays, whole)
            else:
                waiting = [np.empty_like(array[:at_once]) for array in arrays]
                for first in range(0, len(places), at_once):
                    some = places[first : first + at_once]
                    filled = [array[: len(some)] for array in waiting]
                    store.fill(memory, starts[some], own[first:][:at_once], filled, whole[some])
                    for array, rows in zip(arrays, filled, strict=True):
                        array[some] = rows
            if self.spec.label:
                labels = by_name[self.spec.label.name]
                labels[places] = self._renumbered[part][np.where(whole[places], labels[places], -1)]


def class_numbers(store: Store) -> Field | None:
    """The field that indexes the store's classes: a sample's label, or those of COCO's boxes."""
    fields = store.spec.fields
    if store.spec.label or not store.classes:
        return store.spec.label
    has_objects = any(field.role not in (Role.IMAGE, Role.PLAIN) for field in fields)
    return next((field for field in fields if field.name == "labels" and has_objects), None)


def _names(store: Store) -> list[str]:
    return [field.name for field in store.spec.fields]


def _place(store: Store) -> tuple[str, str, int]:
    """Equal for a pack that was opened twice."""
    return str(store.path), store.identity, store.disk_cache_bytes


def _merged(lists: list[list[str]]) -> tuple[list[str], list[Array]]:
    """The names as they first come, and for each list its classes' numbers followed by -1.

    Two classes of one list that share a name, as ImageNet's cranes do, stay two.
    """
    numbers: dict[tuple[str, int], int] = {}
    renumbered = []
    for names in lists:
        seen: dict[str, int] = {}
        own = []
        for name in names:
            seen[name] = seen.get(name, 0) + 1
            own.append(numbers.setdefault((name, seen[name]), len(numbers)))
        renumbered.append(np.array([*own, -1], np.int64))
    return [name for name, _ in numbers], renumbered
