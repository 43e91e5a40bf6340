from typing import Any

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.protocol import CropBox, PixelCodec, Region
from forebay.data.codecs.record import Record
from forebay.data.codecs.stored import Bounds, Exported, Files, MemberCodec, Rows
from forebay.data.spec import Field, Role
from forebay.media import instances
from forebay.media.npy import write_npy

# The runs are seldom more than this many times as large as they are compressed.
_EXPANSION = 32


class InstancesCodec(MemberCodec, PixelCodec):
    """A mask for each of a sample's N objects, as N×H×W with the dtype that was given."""

    name, role, suffix = "instances", Role.MASK, "fbmasks"
    parts = ("start", "size", "height", "width", "decoded_size")
    description = "instance masks"

    @classmethod
    def new_field(cls, name: str, **details: Any) -> Field:
        return super().new_field(name, **details, instances=True)

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield from super().bounds(field, rows)
        yield field.column("decoded_size"), 0, instances.MOST_BYTES

    @classmethod
    def encode(cls, value: Array) -> bytes:
        return instances.encode(value)

    @classmethod
    def add(cls, record: Record, field: Field, value: Array) -> None:
        cls._add_member(record, field, cls.encode(value), *value.shape[1:], value.nbytes)

    def _decode(self, index: int, record: Bytes, box: CropBox) -> Array:
        nbytes = self._column["decoded_size"].item(index)
        return instances.decode(self.member(index, record), self._size(index), nbytes, box)

    def value(self, index: int, record: Bytes) -> Array:
        return self._decode(index, record, (0, 0, *self._size(index)))

    def scratch_bytes(self, indices: Array | slice, sizes: Array) -> Array:
        decoded, stored = self._take(indices, "decoded_size", "size").T
        needs: Array = decoded + _EXPANSION * stored
        return needs

    def _region(self, index: int, record: Bytes, box: CropBox, scratch: Bytes) -> Region:
        return Region(self._decode(index, record, box), box[0], box[1])

    def export(self, sample: Exported) -> Files:
        masks = self.value(sample.index, sample.record)
        yield f"{sample.key}.{self.field.name}.npy", write_npy(masks)
