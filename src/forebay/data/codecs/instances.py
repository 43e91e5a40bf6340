"""A mask for each of a sample's N objects, as N×H×W with the dtype that was given."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.protocol import Region
from forebay.data.codecs.sized import SizedCodec
from forebay.data.codecs.stored import Bounds, Exported, Files, Refetch, Rows
from forebay.data.format.record import Record
from forebay.data.spec import Field, Role
from forebay.media import instances
from forebay.media.npy import write_npy

# The runs are seldom more than this many times as large as they are compressed.
_EXPANSION = 32


class InstancesCodec(SizedCodec):
    name, version, role, suffix = "instances", 2, Role.MASK, "fbmasks"
    parts: ClassVar[tuple[str, ...]] = (*SizedCodec.parts, "decoded_size")
    channels, interleaved = 0, False
    dtype: type = np.uint8

    def __init__(self, field: Field, columns: dict[str, Array], refetch: Refetch) -> None:
        super().__init__(field, columns, refetch)
        self._decoded = columns[field.column("decoded_size")]

    @classmethod
    def new_field(cls, name: str, **details: Any) -> Field:
        return super().new_field(name, **details, instances=True)

    @classmethod
    def describe(cls, field: Field) -> str:
        return "instance masks"

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield from super().bounds(field, rows)
        yield field.column("decoded_size"), 0, instances.MOST_BYTES

    @classmethod
    def encode(cls, value: Array) -> bytes:
        return instances.encode(value)

    @classmethod
    def add(cls, record: Record, field: Field, value: Array) -> None:
        super().add(record, field, value)
        row = *value.shape[1:], value.nbytes
        record.columns.update(zip(map(field.column, cls.parts[2:]), row, strict=True))

    def _decode(self, index: int, record: Bytes, box: Sequence[int]) -> Array:
        data = self.member(index, record)
        return instances.decode(data, self._size(index), self._decoded.item(index), box)

    def value(self, index: int, record: Bytes) -> Array:
        return self._decode(index, record, (0, 0, *self._size(index)))

    def scratch_bytes(self, indices: Array | slice, sizes: Array) -> Array:
        runs = _EXPANSION * self._lengths[indices].astype(np.int64)
        return self._decoded[indices].astype(np.int64) + runs

    def regions(
        self,
        index: int,
        record: Bytes,
        box: Sequence[int],
        scratch: Bytes,
        frames: Array | None = None,
        start: int = 0,
    ) -> Iterator[Region]:
        yield Region(self._decode(index, record, box), box[0], box[1])

    def speed(self) -> tuple[bool, str]:
        return True, "only the crop is decoded"

    def export(self, sample: Exported) -> Files:
        masks = self.value(sample.index, sample.record)
        yield f"{sample.key}.{self.field.name}.npy", write_npy(masks)
