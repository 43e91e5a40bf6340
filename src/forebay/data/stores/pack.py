import functools
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import leaf
from forebay.data.codecs.catalogue import codec_of
from forebay.data.codecs.record import HEAD_CHECKSUM, HEAD_LENGTH, checksum, mismatch
from forebay.data.format.index import Index
from forebay.data.format.manifest import Manifest, damaged
from forebay.data.stores.protocol import Extents, Readable, unreadable
from forebay.data.stores.sharded import Sharded, ShardFiles
from forebay.media.checksums import xxh64
from forebay.media.images import BadMediaError

_EXTENT_COLUMNS = ("shard", "offset", "length")
_PART_BYTES = 16 << 20


class Pack(Sharded):
    """A pack of records of any length, which its index locates."""

    def __init__(self, files: ShardFiles, manifest: Manifest, index: Index) -> None:
        super().__init__(files, manifest, index)
        self.columns = columns = index.columns
        refetch = functools.partial(_refetch, files, columns)
        self.codecs = [codec_of(field)(field, columns, refetch) for field in self.spec.fields]
        self.index_bytes = sum(values.nbytes for values in columns.values())  # Keys stay on disk.
        self.longest_record = int(columns["length"].max())
        self.has_heads = self.spec.has_head

    def key(self, index: int) -> str:
        self.index.check_keys()
        return self.index.keys[index]

    def _unchecked_key(self, index: int) -> str:
        return self.index.unchecked_key(index)

    def take(self, name: str, indices: Array | slice) -> Array:
        return self.columns[name][indices].astype(np.int64)

    def stored(self, positions: Array) -> Array:
        return self.take("stored", positions)

    def extents(self, indices: Array) -> Extents:
        return Extents(*(self.take(name, indices) for name in _EXTENT_COLUMNS))

    def _extent(self, index: int) -> Iterable[int]:
        """As `extents`, but much faster for one sample."""
        return (self.columns[name].item(index) for name in _EXTENT_COLUMNS)

    def _is_intact(self, index: int, record: Bytes) -> bool:
        return bool(checksum(record.data) == self.columns["checksum"].item(index))

    def match_checksums(self, memory: Bytes, starts: Array, indices: Array) -> Array:
        intact = np.empty(len(indices), bool)
        checksums = self.columns["checksum"][indices].astype(np.uint64, copy=False)
        _check_records(memory, starts, self.take("length", indices), checksums, intact)
        return intact

    def head_lengths(self, indices: Array) -> Array:
        return self.take(HEAD_LENGTH, indices)

    def check_head(self, index: int, head: Bytes) -> bool:
        if checksum(head.data) == (expected := self.columns[HEAD_CHECKSUM].item(index)):
            return True
        self._refetch(index, 0, head)
        if checksum(head.data) != expected:
            raise mismatch()
        return False

    def scan_records(self, *, keeps: bool = True) -> Iterator[tuple[int, Bytes | BadMediaError]]:
        """Yield each sample's index with its checked record or its error, in shard order.

        Unless the caller `keeps` them, large records are checked in parts and yielded as empty.
        """
        self.index.check_keys()
        stored = self.take("stored", slice(None))
        if not (np.bincount(stored, minlength=len(self)) == 1).all():
            raise damaged(self.path / self.manifest.index_name, "it lists a record twice")
        open_file = functools.lru_cache(1)(self.open_file)
        for index in map(int, stored):
            shard, offset, length = self._extent(index)
            try:
                if keeps or length <= _PART_BYTES or self.manifest.root:
                    self.check(index, record := self.fetch(shard, offset, length, open_file(shard)))
                else:
                    self._check_in_parts(index, open_file(shard))
                    record = np.empty(0, np.uint8)
                yield index, record
            except OSError as error:
                yield index, unreadable(error)
            except BadMediaError as problem:
                yield index, problem

    def _check_in_parts(self, index: int, file: Readable) -> None:
        (shard, offset, length), state = self._extent(index), xxhash.xxh64()
        for at in range(0, length, _PART_BYTES):
            state.update(self.fetch(shard, offset + at, min(_PART_BYTES, length - at), file).data)
        if state.intdigest() != self.columns["checksum"].item(index):
            raise mismatch()


def _refetch(
    files: ShardFiles, columns: dict[str, Array], index: int, start: int, data: Bytes
) -> None:
    files.renew(columns["shard"].item(index), columns["offset"].item(index) + start, data)


@leaf
def _check_records(
    memory: Bytes, starts: Array, lengths: Array, checksums: Array, intact: Array
) -> None:
    for row in range(len(starts)):
        intact[row] = xxh64(memory[starts[row] : starts[row] + lengths[row]]) == checksums[row]
