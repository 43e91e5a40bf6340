"""One frame of optical flow, coded as the frames of a video of flow are."""

from collections.abc import Iterator, Sequence

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.protocol import Region
from forebay.data.codecs.sized import SizedCodec
from forebay.data.codecs.stored import Exported, Files
from forebay.data.format.record import Record
from forebay.data.spec import Field, Role
from forebay.media.flow import codec
from forebay.media.flow.flo import write_flo

# For u and for v: the decompressed frame, its words, and the planes.
_BYTES_A_PIXEL = 32


class FlowCodec(SizedCodec):
    name, version, role, suffix = "flow_frame", 2, Role.FLOW, "fbflow"
    channels, interleaved = 2, False
    dtype: type = np.float32

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return (field.dtype, field.shape) == ("float32", (2,))

    @classmethod
    def describe(cls, field: Field) -> str:
        return "a frame of flow"

    @classmethod
    def add(cls, record: Record, field: Field, value: Array) -> None:
        data = codec.encode(value, field.max_error)
        row = record.add(f"{field.name}.{cls.suffix}", data), len(data), *value.shape[:2]
        record.columns.update(zip(cls.columns(field), row, strict=True))

    def value(self, index: int, record: Bytes) -> Array:
        size, data = self._size(index), self.member(index, record)
        return codec.decode(data, size, [0, 0, *size], self.channels, np.dtype(self.dtype))

    def scratch_bytes(self, indices: Array | slice, sizes: Array) -> Array:
        needs: Array = _BYTES_A_PIXEL * sizes.prod(axis=1)
        return needs

    def regions(
        self,
        index: int,
        record: Bytes,
        box: Sequence[int],
        scratch: Bytes,
        frames: Array | None = None,
        start: int = 0,
    ) -> Iterator[Region]:
        top, left, bottom, right = box
        planes: Array = np.ndarray((self.channels, bottom - top, right - left), self.dtype, scratch)
        codec.decode_box(self.member(index, record), self._size(index), top, left, False, planes)
        yield Region(planes, top, left)

    def speed(self) -> tuple[bool, str]:
        return True, "only the crop is decoded"

    def export(self, sample: Exported) -> Files:
        flow = self.value(sample.index, sample.record)
        yield f"{sample.key}.{self.field.name}.flo", write_flo(flow)
