import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.record import Record
from forebay.data.codecs.stored import Bounds, Exported, Files, MemberCodec, Rows
from forebay.data.spec import Field, Role
from forebay.media.annotations import BOX_FORMATS, are_pairs
from forebay.media.images import BadMediaError
from forebay.media.npy import write_npy

_FLOAT = np.dtype("<f4")
_BOX_BYTES, _POINT_BYTES = 16, 8
_MOST = (1 << 30) - 1


class _PointsCodec(MemberCodec):
    """Coordinates, as little-endian float32 with no header."""

    suffix = "f32"

    @classmethod
    def encode(cls, value: Array) -> bytes:
        return value.astype(_FLOAT, copy=False).tobytes()

    def export(self, sample: Exported) -> Files:
        points = self.value(sample.index, sample.record)
        yield f"{sample.key}.{self.field.name}.npy", write_npy(points)


class BoxesCodec(_PointsCodec):
    """N×4 boxes."""

    name, role = "boxes", Role.BOXES

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return field.box_format in BOX_FORMATS

    @classmethod
    def describe(cls, field: Field) -> str:
        return f"{field.box_format} boxes"

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield from super().bounds(field, rows)
        yield field.column("size"), 0, rows(field.column("size")) // _BOX_BYTES * _BOX_BYTES

    def value(self, index: int, record: Bytes) -> Array:
        shape = self._column["size"].item(index) // _BOX_BYTES, 4
        return np.ndarray(shape, _FLOAT, record, self._column["start"].item(index)).copy()


class KeypointsCodec(_PointsCodec):
    """N×2 or N×K×2 keypoints."""

    name, role = "keypoints", Role.KEYPOINTS
    parts = ("start", "size", "axes", "count", "points")

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return all(map(are_pairs, field.flip_pairs))

    @classmethod
    def describe(cls, field: Field) -> str:
        if len(field.flip_pairs) == 1:
            return f"keypoints with flip_pairs={list(field.flip_pairs[0])}"
        return cls.name

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield from super().bounds(field, rows)
        axes, count, points = map(field.column, cls.parts[2:])
        yield axes, 2, 3
        yield count, 0, _MOST
        yield points, 0, _MOST

    @classmethod
    def add(cls, record: Record, field: Field, value: Array) -> None:
        points = value.shape[1] if value.ndim == 3 else 1
        cls._add_member(record, field, cls.encode(value), value.ndim, len(value), points)

    def value(self, index: int, record: Bytes) -> Array:
        start, size, axes, count, points = (column.item(index) for column in self._column.values())
        shape = (count, points, 2) if axes == 3 else (count * points, 2)
        if count * points * _POINT_BYTES != size:
            raise BadMediaError("is damaged: it does not have the keypoints that the index gives")
        return np.ndarray(shape, _FLOAT, record, start).copy()
