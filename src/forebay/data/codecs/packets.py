import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.pieces import Pieces
from forebay.data.codecs.protocol import CropBox, Region, TimedCodec
from forebay.data.codecs.record import MOST_RECORD_BYTES, Record, mismatch
from forebay.data.codecs.stored import Bounds, Exported, Files, Rows, within_record
from forebay.data.spec import Field, Role
from forebay.media.program import PlainCrop
from forebay.media.video import packets, remux
from forebay.media.video.colours import Cropper
from forebay.media.video.display import Display
from forebay.media.video.packets import CodedVideo, Decoder, Setup, StoredPacket

_STREAM, _TIMES = "fbvideo", "fbtimes"
_ERROR_UNIT = 1e-3
_per_thread = threading.local()


def _decoder(setup: Setup) -> Decoder:
    """Reuse this thread's last decoder, since a new one must allocate and touch all its frames."""
    decoder: Decoder | None = getattr(_per_thread, "decoder", None)
    if decoder is None or decoder.setup != setup:
        _per_thread.decoder = decoder = None  # The budget has room for only one.
        _per_thread.decoder = decoder = Decoder(setup)
    return decoder


def _cropper() -> Cropper:
    cropper: Cropper = getattr(_per_thread, "cropper", None) or Cropper()
    _per_thread.cropper = cropper
    return cropper


class PacketsCodec(TimedCodec):
    """A video that stays compressed, as the packets of its source."""

    name, role = "packets", Role.IMAGE
    parts = ("frames", "height", "width", "start", "size", "decoder_bytes", "error")
    frame_parts = ("frame_start", "frame_stop")
    channels, interleaved = 3, True
    description, dtype_and_shape = "video, with its source's packets", ("uint8", (3,))

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield field.column("frames"), 1, (1 << 32) - 1
        yield from super().bounds(field, rows)
        yield from within_record(field.column("start"), field.column("size"), rows)
        yield field.column("decoder_bytes"), 0, 4 * MOST_RECORD_BYTES

    @classmethod
    def add(
        cls,
        record: Record,
        field: Field,
        video: CodedVideo,
        playback: remux.Playback,
        error: float = 0.0,
    ) -> None:
        pieces, starts, stops = packets.lay_out(video)
        start = record.add(f"{field.name}.{_STREAM}", *pieces)
        record.add(f"{field.name}.{_TIMES}", remux.write_times(playback, video.packets))
        size = video.size[:: -1 if field.exif_rotate and video.setup.display.turns % 2 else 1]
        row = len(starts), *size, start, sum(map(len, pieces)), video.decoder_bytes
        stored_error = math.ceil(error / _ERROR_UNIT)
        record.columns.update(zip(cls.columns(field), (*row, stored_error), strict=True))
        for part, offsets in zip(cls.frame_parts, (starts, stops), strict=True):
            record.lists[field.column(part)] = [start + at for at in offsets]

    def extents(self, indices: Array, frames: Array | None) -> tuple[Array, Array]:
        if frames is not None:
            return super().extents(indices, frames)
        # The frame that is shown last need not be in the last packet.
        starts, sizes = self._take(indices, "start", "size").T
        return starts[:, None], (starts + sizes)[:, None]

    def scratch_bytes(self, indices: Array | slice, sizes: Array) -> Array:
        """Beside the decoder: the crop, and two frames of RGB with swscale's padding."""
        needs: Array = self._take(indices, "decoder_bytes")[:, 0] + 9 * (sizes + 32).prod(axis=1)
        return needs

    def _parsed(
        self,
        index: int,
        record: Bytes | Pieces,
        start: int,
        stop: int,
        wanted: set[int] | None = None,
    ) -> tuple[Setup, list[StoredPacket]]:
        data = record[start:stop]
        if not (parsed := packets.parse(data, wanted)):
            self._refetch(index, start, data)
            if not (parsed := packets.parse(data, wanted)):
                raise mismatch()
        return parsed

    def _frames(
        self, index: int, record: Bytes | Pieces, frames: Array | None
    ) -> Iterator[tuple[Any, Display]]:
        """Each frame and how it is shown. One decoder goes to each entry point in turn."""
        first, end = self._firsts[index : index + 2].tolist()
        numbers = np.arange(end - first) if frames is None else frames
        starts, stops = (self._column[part][first + numbers] for part in self.frame_parts)
        begins = 1 + np.flatnonzero((starts[1:] != starts[:-1]) | (numbers[1:] < numbers[:-1]))
        height, width = self._size(index)
        for begin, stop in itertools.pairwise([0, *begins.tolist(), len(numbers)]):
            extent = starts.item(begin), int(stops[begin:stop].max())
            wanted = numbers[begin:stop].tolist()
            setup, stored = self._parsed(index, record, *extent, set(wanted))
            display = setup.display.applied(self.field.exif_rotate)
            for frame in packets.wanted_frames(_decoder(setup), stored, wanted):
                rows, columns = (frame.height, frame.width)[:: -1 if display.turns % 2 else 1]
                if rows < height or columns < width:  # A coded frame may only be larger.
                    self._check_size(index, (rows, columns))
                yield frame, display

    def value(self, index: int, record: Bytes) -> Array:
        video = np.empty((self._column["frames"].item(index), *self._size(index), 3), np.uint8)
        cropper = _cropper()
        for pixels, (frame, display) in zip(video, self._frames(index, record, None), strict=True):
            cropper.to_pixels(frame, display, 0, 0, pixels)
        return video

    def clip(
        self, index: int, record: Bytes | Pieces, box: CropBox, scratch: Bytes, frames: Array | None
    ) -> Iterator[Region]:
        (top, left, bottom, right), cropper = box, _cropper()
        crop: Array = np.ndarray((bottom - top, right - left, 3), np.uint8, scratch)
        for frame, display in self._frames(index, record, frames):
            cropper.to_pixels(frame, display, top, left, crop)
            yield Region(crop, top, left)

    def crop_into(
        self, index: int, record: Bytes | Pieces, crop: PlainCrop, out: Array, frames: Array | None
    ) -> bool:
        if out.dtype != np.uint8:
            return False
        cropper = _cropper()
        for (frame, display), planes in zip(self._frames(index, record, frames), out, strict=True):
            cropper.to_planes(frame, display, crop.top, crop.left, crop.mirror, planes)
        return True

    def speed(self) -> tuple[bool, str]:
        return False, 'decoded from the keyframe before each clip; video="h264" is faster'

    def export(self, sample: Exported) -> Files:
        start, size = (self._column[part].item(sample.index) for part in ("start", "size"))
        times = dict(sample.members).get(f"{self.field.name}.{_TIMES}", sample.record[:0])
        stream = self._parsed(sample.index, sample.record, start, start + size)
        kind, data = remux.playable(*stream, times.tobytes())
        name = sample.key if sample.had_files else f"{sample.key}.{self.field.name}"
        has_ending = name.lower().rpartition(".")[2] in remux.ENDINGS[kind]
        yield name if has_ending else f"{name}.{remux.ENDINGS[kind][0]}", data


class H264Codec(PacketsCodec):
    """A video that was encoded again as H.264, for fast random clips."""

    name, description = "h264", "video, as H.264"

    def speed(self) -> tuple[bool, str]:
        return True, "only a clip's frames and their references are decoded"

    def psnr(self) -> tuple[float, float]:
        """Return the PSNR in decibels of all frames together, and that of the worst video."""
        errors = np.maximum(self._column["error"], 1) * _ERROR_UNIT
        mean = np.average(errors, weights=self._column["frames"])
        return 10 * math.log10(255**2 / mean), 10 * math.log10(255**2 / errors.max())
