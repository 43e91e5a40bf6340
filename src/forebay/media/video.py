"""The frames of a video file, through PyAV."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from forebay._system.arrays import Bytes
from forebay._system.remote import Location
from forebay.errors import UsageError
from forebay.media.images import BadMediaError

# Containers that hold their own data. A playlist would make FFmpeg open other files and URLs.
_CONTAINERS = "mov,mp4,avi,matroska,webm,mpeg,mpegts,flv,ogg,asf"


def require_pyav() -> Any:
    try:
        import av
    except ImportError:
        raise UsageError("Video files need PyAV. Install it with: pip install av") from None
    return av


def read_video(path: Location, rotate: bool) -> Iterator[Bytes]:
    """Each frame that decodes, as H×W×3. The count in the file's header is not used."""
    av, count = require_pyav(), 0
    try:
        options = {"format_whitelist": _CONTAINERS}
        with (
            path.open("rb") as file,
            av.open(file, options=options, metadata_errors="ignore") as container,
        ):
            if not container.streams.video:
                raise BadMediaError("has no video stream")
            for frame in container.decode(video=0):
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
