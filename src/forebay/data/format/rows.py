"""Packs of fixed-size rows, which need no index: a sample's position follows from its number.

Sample i lies at position `permute(0, i)` of the shards, so that any stretch of them is mixed. A row
is its fields' bytes and an 8-byte checksum, and each shard is one tar member of whole rows.
"""

import tarfile
from dataclasses import dataclass

import numpy as np

from forebay import _simd as simd
from forebay._keyed import permute, unpermute
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, leaf
from forebay.data.codecs.record import END_OF_SHARD, tar_header
from forebay.data.spec import Field
from forebay.media.checksums import xxh64

_CHECKSUM_BYTES = 8


@dataclass(frozen=True)
class RowLayout:
    """Where each row and field lies in a pack of rows."""

    fields: tuple[Field, ...]
    samples: int
    shard_rows: int

    @property
    def starts(self) -> list[int]:
        """Where each field starts in a row, and where the checksum does."""
        return np.cumsum([0, *(field.nbytes for field in self.fields)], dtype=object).tolist()  # type: ignore[no-any-return]

    @property
    def stride(self) -> int:
        return row_bytes(self.fields)

    @property
    def shards(self) -> int:
        return -(-self.samples // self.shard_rows)

    def rows_in(self, shard: int) -> int:
        return min(self.shard_rows, self.samples - shard * self.shard_rows)

    def frame(self, shard: int) -> tuple[bytes, bytes]:
        """Return the tar bytes before a shard's rows, and those after them."""
        size = self.rows_in(shard) * self.stride
        return tar_header(shard, "rows", size), bytes(-size % tarfile.BLOCKSIZE) + END_OF_SHARD

    def shard_bytes(self, shard: int) -> int:
        return sum(map(len, self.frame(shard))) + self.rows_in(shard) * self.stride

    def stored(self, positions: Array) -> Array:
        return unpermute(0, positions, self.samples)

    def locate(self, indices: Array) -> tuple[Array, Array]:
        """Each sample's shard, and its offset there."""
        shards, rows = np.divmod(permute(0, indices, self.samples), self.shard_rows)
        return shards, tarfile.BLOCKSIZE + rows * self.stride


def row_bytes(fields: tuple[Field, ...]) -> int:
    return sum(field.nbytes for field in fields) + _CHECKSUM_BYTES


@inline
def _checksum(memory: Bytes, start: int, stride: int, index: int) -> np.uint64:
    """Hash a row with its sample's index, so that an intact but misplaced row is noticed."""
    return xxh64(memory[start : start + stride - _CHECKSUM_BYTES]) ^ np.uint64(index)


@leaf
def seal_rows(memory: Bytes, stride: int, indices: Array) -> None:
    for row in range(len(indices)):
        checksum = _checksum(memory, row * stride, stride, indices[row])
        simd.store_word(memory, (row + 1) * stride - _CHECKSUM_BYTES, checksum)


@leaf
def check_rows(memory: Bytes, starts: Array, stride: int, indices: Array, intact: Array) -> None:
    for row in range(len(starts)):
        stored = simd.load_word(memory, starts[row] + stride - _CHECKSUM_BYTES)
        intact[row] = stored == _checksum(memory, starts[row], stride, indices[row])


@leaf
def gather(memory: Bytes, starts: Array, offset: int, out: Bytes) -> None:
    """Fill each row of `out`, given flat, from `offset` bytes after its start in `memory`."""
    size = len(out) // max(len(starts), 1)
    for row in range(len(starts) if size else 0):
        simd.copy(memory, starts[row] + offset, out, row * size, size)
