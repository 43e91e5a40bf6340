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
from forebay.data.class_names import merge_classes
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

# A part's rows are staged in blocks that fit the CPU's cache, then scattered into the batch.
_STAGED_BYTES = 256 * KIB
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
        by_holder: dict[int, list[Array]] = {}
        for number, _, positions, holder_rows in self.store._in_holders(rows):
            by_holder.setdefault(number, []).append(np.stack([positions, holder_rows]))
        for number, pieces in by_holder.items():
            positions, holder_rows = np.concatenate(pieces, axis=1)
            yield self.store.holders[number], positions, holder_rows


def join(parts: Sequence[Part], attached: AttachedCodec | None = None) -> "Concat":
    """Concatenate parts that have matching fields."""
    return (RowConcat if all(as_rows(part.store) for part in parts) else Concat)(parts, attached)


class Concat(Store):
    """The samples of several parts, one part after another."""

    def __init__(self, parts: Sequence[Part], attached: AttachedCodec | None) -> None:
        self.parts, self.attached = parts, attached
        self._stores = stores = [part.store for part in parts]
        self.numbering = Numbering([part.size for part in parts], [part.rows for part in parts])
        self.classes, self._renumbered = merge_classes([store.classes for store in stores])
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
        self.has_heads = any(store.has_heads for store in stores)
        self.is_sparse = any(part.rows is not None or part.store.is_sparse for part in parts)
        self._number_files()

    def _number_files(self) -> None:
        """Number the holders' files, of which the first become the hot set. Local holders come
        first, and the smaller first, since a mix repeats a small part more often than a large
        one."""
        leaves = [store for store in self._below() if not isinstance(store, Concat)]
        distinct = {_holder_key(store): store for store in leaves}
        self.holders = holders = sorted(
            distinct.values(), key=lambda s: (s.is_remote, not s.disk_cache_bytes, s.nbytes)
        )
        numbers = {_holder_key(holder): number for number, holder in enumerate(holders)}
        self._holder_numbers = {id(store): numbers[_holder_key(store)] for store in leaves}
        self.file_sizes = np.concatenate([holder.file_sizes for holder in holders])
        self._first_files = np.cumsum([0, *(len(holder.file_sizes) for holder in holders)])
        self.is_packed = all(holder.is_packed for holder in holders)
        if self.is_remote:
            self.disk_cache_bytes = sum(
                holder.disk_cache_bytes if holder.is_remote else holder.nbytes for holder in holders
            )
        self.index_bytes = sum(
            store._added_bytes if isinstance(store, Concat) else store.index_bytes
            for store in {id(store): store for store in (self, *self._below())}.values()
        )

    @property
    def _added_bytes(self) -> int:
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
        renumbered = self._renumbered if field is class_numbers(self._stores[0]) else []
        return JoinedCodec(field, self.numbering, codecs, renumbered)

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
        return self._labels if self.spec.label or self.classes else super().labels

    @functools.cached_property
    def _labels(self) -> Array:
        pairs = zip(self.parts, self._renumbered, strict=True)
        return np.concatenate([numbers[part.labels] for part, numbers in pairs])

    def _locate(self, index: int) -> tuple[Store, int]:
        part, local = self.numbering.one(index)
        return self._stores[part], local

    def key(self, index: int) -> str:
        store, local = self._locate(index)
        return store.key(local)

    def describe_sample(self, index: int) -> str:
        store, local = self._locate(index)
        return store.describe_sample(local)

    def check(self, index: int, record: Bytes) -> None:
        store, local = self._locate(index)
        store.check(local, record)

    def bad(self, index: int, problem: BadMediaError) -> DataError:
        store, local = self._locate(index)
        return store.bad(local, problem)

    def _in_holders(self, indices: Array) -> Iterator[tuple[int, Store, Array, Array]]:
        """Yield each holder's number, the holder, its samples' slots in `indices`, and its rows."""
        for part, slots, local in self.numbering.many(indices):
            if not isinstance(store := self._stores[part], Concat):
                yield self._holder_numbers[id(store)], store, slots, local
                continue
            for _, holder, inner, holder_rows in store._in_holders(local):
                yield self._holder_numbers[id(holder)], holder, slots[inner], holder_rows

    def extents(self, indices: Array) -> Extents:
        columns = np.empty((3, len(indices)), np.int64)
        for number, holder, slots, local in self._in_holders(indices):
            files, offsets, lengths = holder.extents(local)
            columns[:, slots] = files + self._first_files[number], offsets, lengths
        return Extents(*columns)

    def open_file(self, number: int) -> Readable:
        at = int(self._first_files.searchsorted(number, "right")) - 1
        file = self.holders[at].open_file(number - self._first_files.item(at))
        if self.holders[at].is_packed and not self.is_packed:
            file.stop_read_ahead()  # A loader does this only where all of the files are shards.
        return file

    def match_checksums(self, memory: Bytes, starts: Array, indices: Array) -> Array:
        intact = np.empty(len(indices), bool)
        for _, holder, slots, local in self._in_holders(indices):
            intact[slots] = holder.match_checksums(memory, starts[slots], local)
        return intact

    def head_lengths(self, indices: Array) -> Array:
        def ask(part: int, _: Array, local: Array) -> Array:
            store = self._stores[part]  # Beside a part with tiles, one without them is all head.
            return store.head_lengths(local) if store.has_heads else store.extents(local).lengths

        return self.numbering.collect(indices, ask)

    def check_head(self, index: int, head: Bytes) -> bool:
        store, local = self._locate(index)
        if store.has_heads:
            return store.check_head(local, head)
        if store.match_checksums(head, np.zeros(1, np.int64), np.array([local]))[0]:
            return True
        store.check(local, head)
        return False


class RowConcat(Concat, Rows):
    """A concatenation of parts with fixed-size records, whose size may differ between parts."""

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
        can_hold = all(cast(Rows, holder).held_bytes for holder in self.holders)
        return self._held_firsts[-1] if can_hold else 0

    def read_all(self, memory: Bytes) -> Iterator[tuple[int, Array]]:
        # A timeout names a sample, so find one of each holder.
        spaced = np.arange(0, len(self), len(self) // 1024 + 1)
        tried = np.union1d(self.numbering.starts[:-1], spaced)
        named = {number: tried.item(slots[0]) for number, _, slots, _ in self._in_holders(tried)}
        for number, holder in enumerate(cast(list[Rows], self.holders)):
            damaged = []
            for _, bad in holder.read_all(memory[self._held_firsts[number] :][: holder.held_bytes]):
                damaged.append(bad)
                yield named.get(number, 0), bad[:0]
            if len(rows := np.concatenate(damaged)):
                yield named.get(number, 0), self._samples_of(number, rows)

    def _samples_of(self, holder: int, rows: Array) -> Array:
        samples = [rows[:0]]
        for start in range(0, len(self), _SLICE):
            indices = np.arange(start, min(start + _SLICE, len(self)))
            for number, _, slots, local in self._in_holders(indices):
                if number == holder:
                    samples.append(indices[slots[np.isin(local, rows)]])
        return np.concatenate(samples)

    def held_starts(self, indices: Array) -> Array:
        starts = np.empty(len(indices), np.int64)
        for number, holder, slots, local in self._in_holders(indices):
            starts[slots] = self._held_firsts[number] + cast(Rows, holder).held_starts(local)
        return starts

    def fill(
        self, memory: Bytes, starts: Array, indices: Array, out: list[Array], intact: Array
    ) -> None:
        if self.attached:
            out[-1][:] = self.attached.take(indices)
        by_name = dict(zip(_names(self), out, strict=True))
        at_once = max(_STAGED_BYTES // max(sum(array[:1].nbytes for array in out), 1), 1)
        for part, slots, local in self.numbering.many(indices):
            store = cast(Rows, self._stores[part])
            arrays = [by_name[name] for name in _names(store)]
            if len(slots) == len(indices):
                store.fill(memory, starts, local, arrays, intact)
            else:
                staged = [np.empty_like(array[:at_once]) for array in arrays]
                for first in range(0, len(slots), at_once):
                    block = slots[first : first + at_once]
                    filled = [array[: len(block)] for array in staged]
                    store.fill(
                        memory, starts[block], local[first:][:at_once], filled, intact[block]
                    )
                    for array, rows in zip(arrays, filled, strict=True):
                        array[block] = rows
            if self.spec.label:
                labels = by_name[self.spec.label.name]
                labels[slots] = self._renumbered[part][np.where(intact[slots], labels[slots], -1)]


def class_numbers(store: Store) -> Field | None:
    """The field that indexes the store's classes: a sample's label, or those of COCO's boxes."""
    fields = store.spec.fields
    if store.spec.label or not store.classes:
        return store.spec.label
    has_objects = any(field.role not in (Role.IMAGE, Role.RASTER, Role.PLAIN) for field in fields)
    return next((field for field in fields if field.name == "labels" and has_objects), None)


def _names(store: Store) -> list[str]:
    return [field.name for field in store.spec.fields]


def _holder_key(store: Store) -> tuple[str, str, int]:
    """Return a key that is equal for a pack that was opened twice."""
    return str(store.path), store.identity, store.disk_cache_bytes
