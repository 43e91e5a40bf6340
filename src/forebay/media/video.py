"""The frames of a video file, through PyAV."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from forebay._system.arrays import Bytes
from forebay._system.remote import Location
from forebay.errors import UsageError
from forebay.media import losses
from forebay.media.containers import Layout
from forebay.media.images import BadMediaError

# Containers that hold their own data. A playlist would make FFmpeg open other files and URLs.
_CONTAINERS = "mov,mp4,avi,matroska,webm,mpeg,mpegts,flv,ogg,asf"
_SPARE_FRAMES = 4


def require_pyav() -> Any:
    try:
        import av
    except ImportError:
        raise UsageError("Video files need PyAV. Install it with: pip install av") from None
    return av


def read_video(path: Location, rotate: bool, lose: Callable[[str], None]) -> Iterator[Bytes]:
    """Each frame, as H×W×3. `lose` is told of what they lack, as `losses` words it."""
    av, count = require_pyav(), 0
    try:
        with path.open("rb") as file:
            layout = Layout(file)
            if layout.is_cut():
                raise BadMediaError("is cut short: it ends before its container does")
            ends_blank = layout.ends_blank()
            file.seek(0)
            options = {"format_whitelist": _CONTAINERS}
            with av.open(file, options=options, metadata_errors="ignore") as container:
                for frame in _decoded(container, ends_blank):
                    if frame.is_corrupt:
                        lose(losses.PATCHED_VIDEO)
                    if any(part.bits > 8 for part in frame.format.components):
                        lose(losses.DEEP_VIDEO)
                    turns = round(frame.rotation / 90) if rotate else 0
                    yield np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), turns))
                    count += 1
    except (av.FFmpegError, OSError) as error:
        fault = (
            f"is damaged after frame {count:,}" if count else "is not a video that FFmpeg can read"
        )
        raise BadMediaError(f"{fault}: {error.strerror}") from None
    if not count:
        raise BadMediaError("has no frame that decodes")


def _decoded(container: Any, ends_blank: bool) -> Iterator[Any]:
    """The frames, and then an error for a cut that the file's layout does not show."""
    if not container.streams.video:
        raise BadMediaError("has no video stream")
    video = container.streams.video[0]
    seconds, broken = 0.0, False
    for packet in container.demux():
        # The header's duration is that of the longest stream, which may be the sound.
        if (time := packet.dts if packet.pts is None else packet.pts) is not None:
            seconds = max(seconds, float((time + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == video.index:
            frames = packet.decode()
            # Empty packets drain the decoder, so their frames are among the last.
            broken = packet.is_corrupt if packet.size else broken
            broken = broken or any(frame.is_corrupt for frame in frames)
            yield from frames
    if broken:
        raise BadMediaError("is cut short: its last frame is incomplete")
    # Sound files have loose durations too, so one counts only where there is reason for doubt.
    if ends_blank or container.format.name == "flv":
        declared = (container.duration or 0) / 1e6
        if seconds < declared - _SPARE_FRAMES / float(video.guessed_rate or 1):
            raise BadMediaError(f"is cut short: it ends after {seconds:.2f} s of {declared:.2f} s")
