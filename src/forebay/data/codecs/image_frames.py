import functools
import re
from collections.abc import Iterator

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.frames import FrameRow, FramesCodec, prefix
from forebay.data.codecs.image import crop_speed, decoding_bytes, image_file
from forebay.data.codecs.pieces import Pieces
from forebay.data.codecs.preparing import prepare_image
from forebay.data.codecs.protocol import CropBox, Region
from forebay.data.codecs.record import CROP_SUFFIX, Record
from forebay.data.codecs.stored import Exported, Files
from forebay.data.files.frames import NamedFrames, add_each
from forebay.data.spec import Field, Role
from forebay.data.suffixes import suffix_of
from forebay.media import images
from forebay.media.images import BadMediaError, Resize


class ImageFramesCodec(FramesCodec):
    """A video whose frames are image files, each with a crop index if it is a plain JPEG."""

    name, role = "pictures", Role.IMAGE
    interleaved, dtype_and_shape = True, ("uint8", (3,))

    @classmethod
    def add_frames(cls, record: Record, field: Field, frames: NamedFrames, resize: Resize) -> None:
        rows: list[FrameRow] = []

        def add(name: str, frame: Array | bytes) -> tuple[int, int]:
            if isinstance(frame, bytes):
                image = prepare_image(frame, resize, field.exif_rotate)
                suffix = image.suffix or suffix_of(name)
            else:
                data = images.as_jpeg(frame, images.resized_size(frame.shape[:2], resize))
                image, suffix = prepare_image(data, None, False), "jpg"
            first_piece, number, crop = len(record.pieces) + 1, len(rows), image.crop_index
            start = record.add(f"{prefix(field)}{number:06d}.{suffix}", image.data)
            stop = start + len(image.data)
            if crop:
                stop = record.add(f"{prefix(field)}{number:06d}.{CROP_SUFFIX}", crop) + len(crop)
            checksum = record.checksum_of(*record.pieces[first_piece:-1])
            rows.append(FrameRow(start, stop, len(image.data), len(crop), checksum))
            return image.height, image.width

        cls._set_columns(record, field, add_each(frames, add), rows)

    @functools.cached_property
    def _longest_unindexed(self) -> Array:
        """For each video, the longest file that has no crop index, or 0."""
        lengths, crops = self._column["frame_size"], self._column["frame_crop"]
        return np.maximum.reduceat(lengths * (crops == 0), self._firsts[:-1])

    def scratch_bytes(self, indices: Array | slice, sizes: Array) -> Array:
        lengths = self._longest_unindexed[indices].astype(np.int64)
        cropped = decoding_bytes(sizes, lengths, True)
        needs: Array = np.maximum(cropped, decoding_bytes(sizes, lengths, lengths == 0))
        return needs

    def _decode(self, index: int, data: Bytes, scratch: Bytes | None = None) -> Array:
        pixels = images.decode(data, self.field.exif_rotate, scratch)
        if pixels.shape[:2] != self._size(index):
            raise BadMediaError("is damaged: a frame does not have the size that the index gives")
        return pixels

    def clip(
        self, index: int, record: Bytes | Pieces, box: CropBox, scratch: Bytes, frames: Array | None
    ) -> Iterator[Region]:
        for data, crop in self._members(index, record, frames, check=True):
            if len(crop):
                yield Region(images.decode_box(data, crop, list(box), scratch), box[0], box[1])
            else:
                yield Region(self._decode(index, data, scratch), 0, 0)

    def speed(self) -> tuple[bool, str]:
        return crop_speed(self._column["frame_crop"], "frames")

    def export(self, sample: Exported) -> Files:
        if sample.had_files:
            named = self._named(sample, "jpg")
            yield from (image_file(sample, name, data) for name, data in named)
            return
        frame_name = re.compile(re.escape(prefix(self.field)) + r"([0-9]{6,}\.[^.]*)")
        for ending, data in sample.members:
            if match := frame_name.fullmatch(ending):
                yield f"{sample.key}.{self.field.name}/{match[1]}", data.tobytes()
