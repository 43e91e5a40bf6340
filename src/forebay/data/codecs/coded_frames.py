from collections.abc import Callable, Iterator

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.frames import FrameRow, FramesCodec, prefix
from forebay.data.codecs.pieces import Pieces
from forebay.data.codecs.protocol import CropBox, Region
from forebay.data.codecs.record import Record, check_size
from forebay.data.codecs.stored import Exported, Files
from forebay.data.files.frames import NamedFrames, add_each
from forebay.data.spec import Field, Role
from forebay.media import geometry, images, losses
from forebay.media.annotations import narrowed_flow
from forebay.media.flow import codec
from forebay.media.flow.flo import write_flo
from forebay.media.images import BadMediaError, Resize
from forebay.media.npy import write_npy
from forebay.media.program import PlainCrop

MOST_CHANNELS = 1 << 16

# The decompressed frame, its words, its values and their planes.
_BYTES_A_WORD = 16
_WRITERS: dict[str, Callable[[Array], bytes]] = {
    "flo": write_flo,
    "npy": write_npy,
    "png": images.as_png,
}


class CodedFramesCodec(FramesCodec):
    """A video of numbers, with each frame compressed alone."""

    name, role = "frames", Role.IMAGE

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return len(field.shape) == 1 and 1 <= field.shape[0] <= MOST_CHANNELS

    @classmethod
    def describe(cls, field: Field) -> str:
        return f"frames of {field.shape[0]} {field.dtype} channels"

    @classmethod
    def most_pixels(cls, field: Field) -> int:
        return images.MOST_PIXELS // field.shape[0]

    @classmethod
    def growing_bytes(cls, field: Field, record: Record) -> int:
        return sum(record.lists[field.column("frame_size")])

    @classmethod
    def add_frames(cls, record: Record, field: Field, frames: NamedFrames, resize: Resize) -> None:
        coded: list[bytes] = []
        nbytes = 0

        def add(name: str, frame: Array) -> tuple[int, ...]:
            nonlocal nbytes
            frame = resized_frame(
                _checked(field, cls._converted(record, name, frame)), field, resize
            )
            coded.append(codec.encode(frame, field.max_error))
            check_size(nbytes := nbytes + len(coded[-1]))
            return frame.shape[:2]

        size, rows = add_each(frames, add), []
        start = record.add(f"{prefix(field)}fbframes", *coded)
        for data in coded:
            rows.append(FrameRow(start, start + len(data), len(data), 0, record.checksum_of(data)))
            start += len(data)
        cls._set_columns(record, field, size, rows)

    @classmethod
    def _converted(cls, record: Record, name: str, frame: Array) -> Array:
        return frame

    def scratch_bytes(self, indices: Array | slice, sizes: Array) -> Array:
        words = max(self.field.nbytes // 4, self.channels)
        needs: Array = _BYTES_A_WORD * words * sizes.prod(axis=1)
        return needs

    def _decode(self, index: int, data: Bytes) -> Array:
        size = self._size(index)
        return codec.decode(data, size, [0, 0, *size], self.channels, np.dtype(self.field.dtype))

    def clip(
        self, index: int, record: Bytes | Pieces, box: CropBox, scratch: Bytes, frames: Array | None
    ) -> Iterator[Region]:
        if (stored := np.dtype(self.field.dtype)).kind == "c":
            raise BadMediaError(
                "holds complex numbers, and frames are loaded as float32; pack the real and "
                "imaginary parts as channels of their own",
                of_transform=True,
            )
        top, left, bottom, right = box
        size = self._size(index)
        planes: Array = np.ndarray((self.channels, bottom - top, right - left), self.dtype, scratch)
        for data, _ in self._members(index, record, frames, check=True):
            if stored == np.float32:
                codec.decode_box(data, size, top, left, False, planes)
            else:
                frame = codec.decode(data, size, list(box), self.channels, stored)
                planes[...] = frame.transpose(2, 0, 1)
            yield Region(planes, top, left)

    def crop_into(
        self, index: int, record: Bytes | Pieces, crop: PlainCrop, out: Array, frames: Array | None
    ) -> bool:
        if self.field.dtype != "float32":
            return False
        size, members = self._size(index), self._members(index, record, frames, check=True)
        for (data, _), planes in zip(members, out, strict=True):
            codec.decode_box(data, size, *crop, planes)
            if crop.mirror and self.role is Role.FLOW:
                geometry.negate(planes[0])
        return True

    def speed(self) -> tuple[bool, str]:
        return True, "only the crop of each frame is decoded"

    def export(self, sample: Exported) -> Files:
        ending = sample.source
        if ending not in _WRITERS:
            is_rgb = (self.field.dtype, self.channels) == ("uint8", 3)
            ending = "flo" if self.role is Role.FLOW else "png" if is_rgb else "npy"
        for name, data in self._named(sample, ending):
            yield name, _WRITERS[ending](self._decode(sample.index, data))


class FlowFramesCodec(CodedFramesCodec):
    """A video of optical flow."""

    name, role = "flow", Role.FLOW

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return (field.dtype, field.shape) == ("float32", (2,))

    @classmethod
    def describe(cls, field: Field) -> str:
        return cls.name

    @classmethod
    def _converted(cls, record: Record, name: str, frame: Array) -> Array:
        if frame.shape[2] != 2 or frame.dtype.kind not in "fi":
            raise BadMediaError(
                f"is {frame.dtype} of shape {frame.shape}, "
                "and flow is H×W×2 signed numbers, u and v"
            )
        flow, is_rounded = narrowed_flow(frame)
        if is_rounded:
            record.losses.setdefault(losses.DOUBLE_FLOW, name)
        return flow


def _checked(field: Field, frame: Array) -> Array:
    if (frame.dtype.name, frame.shape[2:]) != (field.dtype, field.shape):
        raise BadMediaError(
            f"has {frame.shape[2]} channels of {frame.dtype}, where the first video has "
            f"{field.shape[0]} of {field.dtype}"
        )
    if frame.size > images.MOST_PIXELS:
        raise BadMediaError(f"is too large: it has over {images.MOST_PIXELS:,} values")
    return frame


def resized_frame(frame: Array, field: Field, resize: Resize) -> Array:
    before = frame.shape[:2]
    if (after := images.resized_size(before, resize)) == before:
        return frame
    if frame.dtype.kind not in "fiu":
        raise BadMediaError(f"holds {frame.dtype}, which cannot be resized")
    planes = np.array(frame.transpose(2, 0, 1), np.float32, order="C")
    planes = geometry.resized(planes, after, field.role is Role.FLOW)
    rounded = planes if frame.dtype.kind == "f" else np.rint(planes)
    return rounded.astype(frame.dtype).transpose(1, 2, 0)
