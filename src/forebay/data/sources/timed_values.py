"""Add values with a time axis (`fb.Video`, or `fb.Flow` of several frames) to a record.

Until options are applied, a field's codec says only what kind of source it has: a video file, image
files, an array or flow. All samples must have the same kind.
"""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from forebay.data import timed_marks
from forebay.data.codecs.coded_frames import CodedFramesCodec, FlowFramesCodec
from forebay.data.codecs.image_frames import ImageFramesCodec
from forebay.data.codecs.packets import PacketsCodec
from forebay.data.codecs.protocol import TimedCodec
from forebay.data.codecs.record import Record
from forebay.data.files.frames import NamedFrames
from forebay.data.sources import videos
from forebay.data.sources.listing import read_source
from forebay.data.sources.options import Options
from forebay.data.spec import Field
from forebay.data.suffixes import suffix_of
from forebay.errors import UsageError
from forebay.media import images
from forebay.media.video.files import ORIENTATION_IN_DOUBT, open_video

SIGNATURES = {b"\xff\xd8": "jpg", b"\x89P": "png", b"RI": "webp", b"BM": "bmp"}


def codec_for(mark: timed_marks.TimedMark) -> type[TimedCodec]:
    if not isinstance(mark, timed_marks.Video):
        return FlowFramesCodec
    if mark._is_file:
        return PacketsCodec
    return ImageFramesCodec if mark._has_files else CodedFramesCodec


def file_field(name: str) -> Field:
    """The field for a video file, before options are applied."""
    return PacketsCodec.new_field(name, shape=(3,))


def as_stored(field: Field, options: Options) -> Field:
    """A video's field, with the codec that the options choose."""
    is_array = field.codec == CodedFramesCodec.name
    chosen = videos.video_field(field.name, options, is_file=field.codec == PacketsCodec.name)
    if is_array and not videos.are_compressed([chosen]):
        return field
    if (field.dtype, field.shape) != ("uint8", (3,)):
        raise UsageError(
            f'video="h264" is for uint8 RGB, and {field.name} has '
            f"{CodedFramesCodec.describe(field)}. Leave it out."
        )
    return chosen


def growth(fields: tuple[Field, ...], file_bytes: int, all_bytes: int) -> int:
    """Estimate `Listing.growth` for a source in which `file_bytes` belong to video files."""
    factor = 0 if videos.are_compressed(fields) else videos.DECODED_GROWTH
    return 1 + factor * file_bytes // max(all_bytes, 1)


def stamp(mark: timed_marks.TimedMark) -> tuple[bytes, int]:
    """Bytes that change when the mark's content does, and its size. No file is read for this."""
    state, size = xxhash.xxh3_128(), 0
    with mark._reading():
        items = mark._items() if mark._has_files else [mark._path or mark.source]
    for item in items:
        data: Any = item
        if isinstance(item, Path):
            data = bytes(item)
            with contextlib.suppress(OSError):  # Building the record reports the missing file.
                status = item.stat()
                data += b" %d %d" % (status.st_size, status.st_mtime_ns)
                size += status.st_size
        else:
            if not isinstance(item, bytes):
                values = np.ascontiguousarray(item)
                state.update(f"{values.dtype} {values.shape}".encode())
                data = values.reshape(-1).view(np.uint8).data
            size += len(data)
        state.update(data)
    return state.digest(), size


def copied(mark: timed_marks.TimedMark) -> timed_marks.TimedMark:
    """Copy the mark's content into memory. A truncated video file is detected here."""
    source: Any
    with mark._reading():
        if isinstance(mark.source, np.ndarray):
            source = mark.source.copy()
        elif mark._has_files:
            source = [frame for _, frame in mark._frames()]
        else:
            source = bytes(read_source(mark._path)) if mark._path else mark.source
            with open_video(source):
                pass
    return dataclasses.replace(mark, source=source)


def add(
    record: Record,
    field: Field,
    mark: timed_marks.TimedMark,
    options: Options,
    *,
    is_annotated: bool = False,
) -> int:
    """Add the mark to the record, and return the number of frames that were stored.

    `is_annotated` says that the sample has a mask, boxes, keypoints or flow.
    """
    in_doubt = is_annotated and options.exif_rotate is None
    with mark._reading(field.name):
        if isinstance(mark, timed_marks.Video) and mark._is_file:
            source = mark._path or mark.source
            videos.add_file(record, field, source, options, refuse_turned=in_doubt)
        else:
            frames = ((_with_ending(name, frame), frame) for name, frame in mark._frames())
            videos.add_frames(record, field, _unturned(frames) if in_doubt else frames, options)
    return record.columns[field.column("frames")]


def _unturned(frames: NamedFrames) -> NamedFrames:
    """Pass the frames on, and refuse an image file that has an EXIF orientation."""
    for name, frame in frames:
        if isinstance(frame, bytes) and images.orientation(frame) != 1:
            raise images.BadMediaError(ORIENTATION_IN_DOUBT, name)
        yield name, frame


def _with_ending(name: str, frame: Any) -> str:
    """Give a frame's name a suffix if it has none, because its tar member needs one."""
    if suffix_of(name) or not isinstance(frame, bytes):
        return name
    return f"{name}.{SIGNATURES.get(frame[:2], 'img')}"
