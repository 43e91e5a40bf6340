import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.pieces import Pieces
from forebay.data.codecs.protocol import TimedCodec
from forebay.data.codecs.record import Record, checksum, mismatch
from forebay.data.codecs.stored import Bounds, Exported, Refetch, Rows
from forebay.data.files.frames import NamedFrames
from forebay.data.spec import Field
from forebay.media.images import BadMediaError, Resize

NAMES_SUFFIX = "names.json"


class FrameRow(NamedTuple):
    """The bytes to read, with the frame's data at their start and its crop index at their end."""

    start: int
    stop: int
    size: int
    crop: int
    checksum: int


class FramesCodec(TimedCodec):
    """A video whose frames lie side by side in the record, each with a checksum."""

    parts = ("frames", "height", "width")
    frame_parts = tuple(f"frame_{part}" for part in FrameRow._fields)

    def __init__(self, field: Field, columns: dict[str, Array], refetch: Refetch) -> None:
        super().__init__(field, columns, refetch)
        self.channels = field.shape[0]
        self.dtype = np.uint8 if field.dtype == "uint8" else np.float32

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield field.column("frames"), 1, rows("length")
        yield from super().bounds(field, rows)

    @classmethod
    def add_frames(cls, record: Record, field: Field, frames: NamedFrames, resize: Resize) -> None:
        raise NotImplementedError

    @classmethod
    def _set_columns(
        cls, record: Record, field: Field, size: tuple[int, ...], rows: list[FrameRow]
    ) -> None:
        record.columns.update(zip(cls.columns(field), (len(rows), *size), strict=True))
        names = map(field.column, cls.frame_parts)
        record.lists.update(zip(names, zip(*rows, strict=True), strict=True))

    def value(self, index: int, record: Bytes) -> Array:
        frames = self._members(index, record)
        first = self._decode(index, next(frames)[0])
        video = np.empty((self._column["frames"].item(index), *first.shape), first.dtype)
        video[0] = first
        for number, (data, _) in enumerate(frames, start=1):
            video[number] = self._decode(index, data)
        return video

    def _decode(self, index: int, data: Bytes) -> Array:
        """A whole frame, as H×W×C."""
        raise NotImplementedError

    def _members(
        self,
        index: int,
        record: Bytes | Pieces,
        frames: Array | None = None,
        *,
        check: bool = False,
    ) -> Iterator[tuple[Bytes, Bytes]]:
        """Each frame's data and its crop index."""
        first, end = self._firsts[index : index + 2].tolist()
        rows = slice(first, end) if frames is None else first + frames
        table = [self._column[part][rows].tolist() for part in self.frame_parts]
        for start, stop, size, crop, expected in zip(*table, strict=True):
            data = record[start:stop]
            if check and checksum(data.data) != expected:
                self._refetch(index, start, data)
                if checksum(data.data) != expected:
                    raise mismatch()
            yield data[:size], data[len(data) - crop :]

    def _named(self, sample: Exported, ending: str) -> Iterator[tuple[str, Bytes]]:
        """Each frame's path and data. Frames that had no names get numbers and this ending."""
        frames = [data for data, _ in self._members(sample.index, sample.record)]
        folder = sample.key if sample.had_files else f"{sample.key}.{self.field.name}"
        if sample.source == "video" or not sample.had_files:
            names = [f"{number:06d}.{ending}" for number in range(len(frames))]
        else:
            try:
                names = list(map(str, json.loads(dict(sample.members)[NAMES_SUFFIX].tobytes())))
            except (KeyError, TypeError, ValueError, RecursionError):
                names = []
        if len(names) != len(frames):
            raise BadMediaError("is damaged: its frames have no names")
        for name, data in zip(names, frames, strict=True):
            yield name if folder == "." else f"{folder}/{name}", data


def prefix(field: Field) -> str:
    """Return what a field's member suffixes start with. The `x` of a pair has no prefix."""
    return "" if field.name == "x" else f"{field.name}."
