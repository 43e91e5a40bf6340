"""Store one video in the way that `video=` asks for."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from fractions import Fraction

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay.data.codecs.catalogue import codec_of
from forebay.data.codecs.coded_frames import CodedFramesCodec
from forebay.data.codecs.frames import FramesCodec
from forebay.data.codecs.image_frames import ImageFramesCodec
from forebay.data.codecs.packets import H264Codec, PacketsCodec
from forebay.data.codecs.record import Record
from forebay.data.files.frames import NamedFrames
from forebay.data.sources.options import Options, default_video
from forebay.data.spec import Field
from forebay.errors import UsageError
from forebay.media import images
from forebay.media.images import BadMediaError
from forebay.media.video import h264
from forebay.media.video.files import (
    TIME_BASE,
    USUAL_RATE,
    as_pixels,
    at_rate,
    open_video,
    require_pyav,
)
from forebay.media.video.keyframes import CannotCopyError, copy_video
from forebay.media.video.lossless import encode_lossless
from forebay.media.video.packets import CodedVideo
from forebay.media.video.remux import Playback

DECODED_GROWTH = 100
"""Roughly how many times larger a video file's frames are than the file."""
STORAGE_OF_PACKETS = {PacketsCodec.name: "copy", H264Codec.name: "h264"}
"""The codecs that store compressed video, and the `video=` that chooses each."""

_AS_MP4 = Playback("mp4", TIME_BASE)


def storage(name: str, options: Options, *, is_file: bool) -> str:
    """The `video=` of one field: the user's, or else a finished pack's, or else the default."""
    if options.video:
        return options.video
    for field in options.finished_fields:
        if field.name == name and field.timed and (is_file or field.codec == H264Codec.name):
            return STORAGE_OF_PACKETS.get(field.codec, "frames")
    if not is_file and options.quality:
        raise UsageError('quality goes with video="h264".')
    return default_video(options.resize, options.fps) if is_file else "frames"


def video_field(name: str, options: Options, *, is_file: bool) -> Field:
    """The field for RGB video, which comes from a video file or from separate images."""
    chosen = storage(name, options, is_file=is_file)
    if not is_file and (chosen == "copy" or options.fps):
        option = "fps" if options.fps else 'video="copy"'
        raise UsageError(f"{option} is for video files, and these videos are separate frames.")
    if is_file or chosen != "frames":
        require_pyav()
    if chosen == "h264":
        h264.require_encoder()
    stays_exact = is_file and options.resize is None
    frames = CodedFramesCodec if stays_exact else ImageFramesCodec
    codec = {"frames": frames, "copy": PacketsCodec, "h264": H264Codec}[chosen]
    return codec.new_field(name, shape=(3,), exif_rotate=options.upright)


def are_compressed(fields: Iterable[Field]) -> bool:
    """Whether these fields store video files at about their own size, and not as frames."""
    return any(field.codec in STORAGE_OF_PACKETS for field in fields)


def add_file(
    record: Record,
    field: Field,
    source: Location | bytes,
    options: Options,
    most: int | None = None,
    *,
    refuse_turned: bool = False,
) -> float:
    """Add a video file, or only its first `most` frames. Returns the fraction that was added."""
    if field.codec == PacketsCodec.name:
        with contextlib.suppress(CannotCopyError), open_video(source, refuse_turned) as video:
            playback = Playback(
                video.container.format.name, video.stream.time_base, video.pixel_aspect
            )
            PacketsCodec.add(record, field, copy_video(video, options.fps, most), playback)
            return video.share_of(most)
    if field.codec == H264Codec.name:
        return _add_file_as_h264(record, field, source, options, most, refuse_turned)
    with open_video(source, refuse_turned) as video:
        frames = at_rate(itertools.islice(video.frames(), most), options.fps)
        if field.codec == PacketsCodec.name:
            playback = Playback("matroska", TIME_BASE, video.pixel_aspect)
            PacketsCodec.add(record, field, encode_lossless(frames), playback)
        else:
            pixels = enumerate(as_pixels(frames, field.exif_rotate))
            add_frames(record, field, ((f"frame {n}", rgb) for n, rgb in pixels), options)
        return video.share_of(most)


def add_frames(record: Record, field: Field, frames: NamedFrames, options: Options) -> None:
    codec = codec_of(field)
    if issubclass(codec, FramesCodec):
        codec.add_frames(record, field, frames, options.resize)
    else:
        shown = h264.as_shown(_decoded(frames, field.exif_rotate), USUAL_RATE)
        settings = options.resize, field.exif_rotate, options.quality or h264.USUAL_QUALITY
        video, error = h264.encode_video(shown, USUAL_RATE, *settings, Fraction(1))
        H264Codec.add(record, field, video, _AS_MP4, error)


def _decoded(frames: NamedFrames, rotate: bool) -> Iterator[Array]:
    for name, frame in frames:
        try:
            if isinstance(frame, bytes):
                frame = images.decode_source(images.as_array(frame), rotate)
        except BadMediaError as problem:
            raise BadMediaError(str(problem), name) from None
        yield frame


def _add_file_as_h264(
    record: Record,
    field: Field,
    source: Location | bytes,
    options: Options,
    most: int | None,
    refuse_turned: bool,
) -> float:
    share = 1.0

    def encode(quality: float) -> tuple[CodedVideo, float]:
        nonlocal share
        with open_video(source, refuse_turned) as video:
            frames = at_rate(itertools.islice(video.frames(), most), options.fps)
            settings = options.resize, field.exif_rotate, quality, video.pixel_aspect
            share = video.share_of(most)
            return h264.encode_video(frames, options.fps or video.rate, *settings)

    video, error = encode(options.quality) if options.quality else h264.encode_well(encode)
    H264Codec.add(record, field, video, _AS_MP4, error)
    return share
