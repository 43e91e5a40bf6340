"""The frames of a video file, through PyAV, with their times and their packets."""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from forebay._system.arrays import Bytes
from forebay._system.remote import Location
from forebay.errors import UsageError
from forebay.media import losses
from forebay.media.images import MOST_PIXELS, BadMediaError
from forebay.media.video.containers import ContainerCheck

# Containers that hold their own data. A playlist would make FFmpeg open other files and URLs.
_CONTAINERS = "mov,mp4,avi,matroska,webm,mpeg,mpegts,flv,ogg,asf"
_SPARE_FRAMES = 4
USUAL_RATE = 25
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

    def __call__(self, frame: Any, turns: int = 0) -> Bytes:
        """Return H×W×3, maybe not contiguous, rotated anticlockwise by `turns` quarters."""
        plane = self._reformatter.reformat(frame, format="rgb24", threads=1).planes[0]
        shape, strides = (plane.height, plane.width, 3), (plane.line_size, 3, 1)
        pixels: Bytes = np.ndarray(shape, np.uint8, plane, 0, strides)
        return np.rot90(pixels, turns) if turns else pixels


def turns_of(frame: Any) -> int:
    """Return the frame's display rotation, in anticlockwise quarter turns."""
    return int(round(frame.rotation / 90) % 4)


class VideoFile:
    """An open video file. `lose` is called with a message from `losses` for each loss."""

    def __init__(self, container: Any, ends_blank: bool, lose: Callable[[str], None]) -> None:
        if not container.streams.video or not container.streams.video[0].codec_context:
            raise BadMediaError("has no video stream that FFmpeg can decode")
        self.container, self.stream = container, container.streams.video[0]
        self.rate = float(self.stream.guessed_rate or USUAL_RATE)
        self._ends_blank, self._lose = ends_blank, lose
        self.stream.codec_context.thread_count = 1  # Each of the packer's threads has a video.
        self.stream.codec_context.options["max_pixels"] = str(MOST_PIXELS)
        self.decoded = 0

    def frames(self, packets: list[Packet] | None = None) -> Iterator[Shown]:
        """Decode every frame from the start. The stream's packets are appended to `packets`."""
        seconds, size = None, None
        for frame, number, time in self._decoded(packets):
            if frame.is_corrupt:
                self._lose(losses.PATCHED_VIDEO)
            if any(part.bits > 8 for part in frame.format.components):
                self._lose(losses.DEEP_VIDEO)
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
            yield Shown(frame, seconds, float(duration * base) or 1 / self.rate, number)
            self.decoded += 1
        if not self.decoded:
            raise BadMediaError("has no frame that decodes")

    def _decoded(self, kept: list[Packet] | None) -> Iterator[tuple[Any, int, int | None]]:
        """Yield each frame with its packet number and time. Raises at the end if truncated."""
        container, numbers = self.container, itertools.count()
        # AVI has only the times of decoding, from which FFmpeg guesses the others.
        has_times = container.format.name != "avi"
        times: dict[int, int | None] = {}
        seconds, broken = 0.0, False
        for packet in container.demux():
            # The header's duration is that of the longest stream, which may be the sound.
            if (time := packet.dts if packet.pts is None else packet.pts) is not None:
                seconds = max(seconds, float((time + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != self.stream.index:
                continue
            if packet.size:
                if kept is not None:
                    kept.append(Packet(bytes(packet), packet.pts, packet.dts, packet.is_keyframe))
                # A decoder hands a packet's pts on to its frame, and has no other use for it.
                times[number := next(numbers)] = packet.pts if has_times else None
                packet.pts = number
            frames = packet.decode()
            # Empty packets drain the decoder, so their frames are among the last.
            broken = packet.is_corrupt if packet.size else broken
            broken = broken or any(frame.is_corrupt for frame in frames)
            for frame in frames:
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

    @property
    def declared_frames(self) -> float:
        """The number of frames according to the header, which is only an estimate."""
        return float(self.stream.frames or (self.container.duration or 0) / 1e6 * self.rate)


@contextlib.contextmanager
def open_video(source: Location | bytes, lose: Callable[[str], None]) -> Iterator[VideoFile]:
    """Open a video, and turn FFmpeg's errors inside the block into `BadMediaError`."""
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
                yield (video := VideoFile(container, ends_blank, lose))
    except (av.FFmpegError, OSError) as error:
        problem = "is not a video that FFmpeg can read"
        if video and video.decoded:
            problem = f"is damaged after frame {video.decoded:,}"
        raise BadMediaError(f"{problem}: {error.strerror}") from None


def read_video(
    source: Location | bytes, rotate: bool, lose: Callable[[str], None]
) -> Iterator[Bytes]:
    """Yield each frame as H×W×3 pixels."""
    with open_video(source, lose) as video:
        yield from as_pixels(video.frames(), rotate)


def as_pixels(frames: Iterable[Shown], rotate: bool) -> Iterator[Bytes]:
    convert = Converter()
    for shown in frames:
        yield np.ascontiguousarray(convert(shown.frame, turns_of(shown.frame) * rotate))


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
