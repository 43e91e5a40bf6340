"""The frames of a video file, through PyAV, with their times and their packets."""

import contextlib
import io
import itertools
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from forebay._system.arrays import Bytes
from forebay._system.remote import Location
from forebay.errors import UsageError
from forebay.media.images import MOST_PIXELS, BadMediaError
from forebay.media.video.containers import ContainerCheck
from forebay.media.video.display import Display, tone_mapped

# Containers that hold their own data. A playlist would make FFmpeg open other files and URLs.
_CONTAINERS = "mov,mp4,avi,matroska,webm,mpeg,mpegts,flv,ogg,asf,mxf"
_SPARE_FRAMES = 4
USUAL_RATE = 25
TIME_BASE = Fraction(1, 90_000)
"""The unit of time in videos that are encoded again."""
ORIENTATION_IN_DOUBT = (
    "is shown turned or mirrored, and nothing says which view its sample's masks, boxes, keypoints "
    "or flow belong to; pack with exif_rotate=True for the upright view, or with "
    "exif_rotate=False for the stored pixels"
)
_MOST_COLOUR_BITS = 12
_AS_STORED = Display()
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
# Matroska rounds times to milliseconds.
_ROUNDING_SECONDS = 0.0011
_SAME_TIME_SECONDS = 1e-6
_LONGEST_PAUSE_SECONDS = 600


def require_pyav() -> Any:
    try:
        import av
    except ImportError:
        raise UsageError("Video files need PyAV. Install it with: pip install av") from None
    return av


class Shown(NamedTuple):
    """One of PyAV's frames, as a player shows it."""

    frame: Any
    seconds: float
    duration: float
    packet: int = -1
    """The number of the packet that it came from."""
    display: Display = _AS_STORED


@dataclass(frozen=True, slots=True)
class Packet:
    """A compressed packet of a video stream, with its timestamps."""

    data: bytes
    pts: int | None
    dts: int | None
    is_key: bool


class Converter:
    """Converts frames to RGB by their own matrix and range, reusing swscale's tables."""

    def __init__(self) -> None:
        self._reformatter = require_pyav().video.reformatter.VideoReformatter()

    def __call__(self, frame: Any, display: Display = _AS_STORED) -> Bytes:
        """Return H×W×3 pixels as `display` shows them, which may not be contiguous."""
        name, dtype = ("rgb48le", np.dtype("<u2")) if display.hdr else ("rgb24", np.dtype("u1"))
        plane = self._reformatter.reformat(frame, format=name, threads=1).planes[0]
        strides = plane.line_size, 3 * dtype.itemsize, dtype.itemsize
        pixels: Bytes = np.ndarray((plane.height, plane.width, 3), dtype, plane, 0, strides)
        return display.upright(tone_mapped(pixels, display.hdr) if display.hdr else pixels)


def _main_stream(container: Any) -> Any:
    """Return the video stream that a player would choose. A cover picture is not one."""
    cover = require_pyav().stream.Disposition.attached_pic
    for stream in container.streams.best("video"), *container.streams.video:
        if stream is not None and stream.codec_context and not stream.disposition & cover:
            return stream
    raise BadMediaError("has no video stream that FFmpeg can decode")


def _check_depth(frame: Any) -> None:
    """Refuse depth maps and other measurements. Cameras' 10 and 12 bits of colour are scaled."""
    parts = [part for part in frame.format.components if not part.is_alpha]
    bits, is_grey = max(part.bits for part in parts), len(parts) == 1
    if bits > (8 if is_grey else _MOST_COLOUR_BITS):
        raise BadMediaError(
            f"has {bits}-bit {'grey' if is_grey else 'colour'} values, and video files load with "
            "8 bits; to keep the values, give fb.Video the frames as an array or save them as "
            ".npy files, or else convert the video to 8 bits"
        )


def _has_valid_crc(ffv1_packet: bytes) -> bool:
    """Whether the slices end in their CRC-32, which is zlib's with the bits in the other order."""
    return zlib.crc32(ffv1_packet.translate(_REVERSED_BITS), 0xFFFFFFFF) == 0xFFFFFFFF


class VideoFile:
    """An open video file."""

    def __init__(self, container: Any, ends_blank: bool, refuse_turned: bool) -> None:
        self.container, self.stream = container, _main_stream(container)
        self.pixel_aspect = Fraction(self.stream.sample_aspect_ratio or 1)
        """A pixel's width over its height."""
        self.display = _AS_STORED
        """What the first frame says, once that is decoded. Later frames need not repeat it."""
        self.rate = float(self.stream.guessed_rate or USUAL_RATE)
        self._ends_blank, self._refuse_turned = ends_blank, refuse_turned
        self.stream.codec_context.thread_count = 1  # Each of the packer's threads has a video.
        self.stream.codec_context.options["max_pixels"] = str(MOST_PIXELS)
        if self.stream.codec_context.name == "mjpeg":  # Otherwise its decoder only logs damage.
            self.stream.codec_context.options["err_detect"] = "explode"
        self.decoded = 0

    def frames(self, packets: list[Packet] | None = None) -> Iterator[Shown]:
        """Decode every frame from the start. The stream's packets are appended to `packets`."""
        seconds, size = None, None
        for frame, number, time in self._decoded(packets):
            if frame.is_corrupt:
                raise BadMediaError(f"is damaged: part of frame {self.decoded:,} does not decode")
            if not self.decoded:
                _check_depth(frame)
                self.display = Display.of(frame)
                if self._refuse_turned and self.display.is_turned:
                    raise BadMediaError(ORIENTATION_IN_DOUBT)
            if (size := size or (frame.height, frame.width)) != (frame.height, frame.width):
                raise BadMediaError(
                    f"has frames of different sizes: frame 0 is {size}, and frame "
                    f"{self.decoded} is {frame.height, frame.width}"
                )
            base = self.stream.time_base
            if time is not None and (seconds is None or time * base > seconds + _SAME_TIME_SECONDS):
                seconds = float(time * base)
            else:
                seconds = 0.0 if seconds is None else seconds + 1 / self.rate
            # Where frames are reordered, MP4 gives the time to the next packet, not the next frame.
            duration = 0 if self.stream.codec_context.reorder_depth else frame.duration
            yield Shown(
                frame, seconds, float(duration * base) or 1 / self.rate, number, self.display
            )
            self.decoded += 1
        if not self.decoded:
            raise BadMediaError("has no frame that decodes")

    def _decoded(self, kept: list[Packet] | None) -> Iterator[tuple[Any, int, int | None]]:
        """Yield each frame with its packet number and time. Raises at the end if truncated."""
        container, numbers = self.container, itertools.count()
        # AVI has only the times of decoding, from which FFmpeg guesses the others.
        has_times = container.format.name != "avi"
        times: dict[int, int | None] = {}
        seconds, broken, crcs = 0.0, False, set()
        for packet in container.demux():
            # The header's duration is that of the longest stream, which may be the sound.
            if (time := packet.dts if packet.pts is None else packet.pts) is not None:
                seconds = max(seconds, float((time + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != self.stream.index:
                continue
            if packet.size:
                # FFmpeg only logs a wrong CRC. A file has them in all its packets or in none.
                if self.stream.codec_context.name == "ffv1":
                    crcs.add(_has_valid_crc(bytes(packet)))
                    if len(crcs) > 1:
                        raise BadMediaError("is damaged: a frame does not match its checksum")
                if kept is not None:
                    kept.append(Packet(bytes(packet), packet.pts, packet.dts, packet.is_keyframe))
                # A decoder hands a packet's pts on to its frame, and has no other use for it.
                times[number := next(numbers)] = packet.pts if has_times else None
                packet.pts = number
            broken = packet.is_corrupt if packet.size else broken
            for frame in packet.decode():
                pts = times.pop(frame.pts, None)
                yield frame, frame.pts, frame.dts if pts is None else pts
        if broken:
            raise BadMediaError("is cut short: its last frame is incomplete")
        # Valid files have inexact durations too, so the duration is checked only in suspect files.
        if self._ends_blank or container.format.name == "flv":
            declared = (container.duration or 0) / 1e6
            if seconds < declared - _SPARE_FRAMES / self.rate:
                raise BadMediaError(
                    f"is cut short: it ends after {seconds:.2f} s of {declared:.2f} s"
                )

    def share_of(self, frames: int | None) -> float:
        """Estimate from the header what fraction of the video `frames` are. `None` means all."""
        declared = float(self.stream.frames or (self.container.duration or 0) / 1e6 * self.rate)
        return min(frames / max(declared, 1), 1.0) if frames else 1.0


@contextlib.contextmanager
def open_video(source: Location | bytes, refuse_turned: bool = False) -> Iterator[VideoFile]:
    """Open a video, and turn FFmpeg's errors inside the block into `BadMediaError`.

    `refuse_turned` is for a video with annotations that could belong to either orientation.
    """
    av, video = require_pyav(), None
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            layout = ContainerCheck(file)
            if layout.is_cut():
                raise BadMediaError("is cut short: it ends before its container does")
            ends_blank = layout.ends_blank()
            if not ends_blank and (hole := layout.hole()):
                raise BadMediaError(f"is damaged at byte {hole:,}: frames there would be missing")
            file.seek(0)
            options = {"format_whitelist": _CONTAINERS}
            with av.open(file, options=options, metadata_errors="ignore") as container:
                yield (video := VideoFile(container, ends_blank, refuse_turned))
    except (av.FFmpegError, OSError) as error:
        problem = "is not a video that FFmpeg can read"
        if video and video.decoded:
            problem = f"is damaged after frame {video.decoded:,}"
        raise BadMediaError(f"{problem}: {error.strerror}") from None


def read_video(
    source: Location | bytes, rotate: bool, refuse_turned: bool = False
) -> Iterator[Bytes]:
    """Yield each frame as H×W×3 pixels."""
    with open_video(source, refuse_turned) as video:
        yield from as_pixels(video.frames(), rotate)


def as_pixels(frames: Iterable[Shown], rotate: bool) -> Iterator[Bytes]:
    convert = Converter()
    for shown in frames:
        yield np.ascontiguousarray(convert(shown.frame, shown.display.applied(rotate)))


def at_rate(frames: Iterable[Shown], fps: float | None) -> Iterator[Shown]:
    """Resample to `fps`: yield the frame on screen at evenly spaced times from the first one."""
    if fps is None:
        yield from frames
        return
    count, start = 0, None
    for shown, following in itertools.pairwise(itertools.chain(frames, [None])):
        assert shown is not None
        start = shown.seconds if start is None else start
        end = following.seconds if following else shown.seconds + shown.duration
        if end - shown.seconds > _LONGEST_PAUSE_SECONDS:
            raise BadMediaError(
                f"has times that jump from {shown.seconds:,.1f} s to {end:,.1f} s; pack it "
                "without fps"
            )
        while not count or start + count / fps < end - _ROUNDING_SECONDS:
            yield shown._replace(seconds=count / fps, duration=1 / fps)
            count += 1
