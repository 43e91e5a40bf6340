import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.protocol import CropBox, PixelCodec, Region
from forebay.data.codecs.record import Record
from forebay.data.codecs.stored import Exported, Files, MemberCodec
from forebay.data.spec import Field, Role
from forebay.media.flow import codec
from forebay.media.flow.flo import write_flo

# For u and for v: the decompressed frame, its words, and the planes.
_BYTES_A_PIXEL = 32


class FlowCodec(MemberCodec, PixelCodec):
    """One frame of optical flow, coded as the frames of a video of flow are."""

    name, role, suffix = "flow_frame", Role.FLOW, "fbflow"
    parts = ("start", "size", "height", "width")
    channels, dtype = 2, np.float32
    description, dtype_and_shape = "a frame of flow", ("float32", (2,))

    @classmethod
    def add(cls, record: Record, field: Field, value: Array) -> None:
        cls._add_member(record, field, codec.encode(value, field.max_error), *value.shape[:2])

    def value(self, index: int, record: Bytes) -> Array:
        size, data = self._size(index), self.member(index, record)
        return codec.decode(data, size, [0, 0, *size], self.channels, np.dtype(self.dtype))

    def scratch_bytes(self, indices: Array | slice, sizes: Array) -> Array:
        needs: Array = _BYTES_A_PIXEL * sizes.prod(axis=1)
        return needs

    def _region(self, index: int, record: Bytes, box: CropBox, scratch: Bytes) -> Region:
        top, left, bottom, right = box
        planes: Array = np.ndarray((self.channels, bottom - top, right - left), self.dtype, scratch)
        codec.decode_box(self.member(index, record), self._size(index), top, left, False, planes)
        return Region(planes, top, left)

    def export(self, sample: Exported) -> Files:
        flow = self.value(sample.index, sample.record)
        yield f"{sample.key}.{self.field.name}.flo", write_flo(flow)
