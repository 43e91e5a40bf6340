"""From stored packets back to a file that plays."""

import io
import itertools
import json
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import zstandard

from forebay.media.images import BadMediaError
from forebay.media.video.files import Packet, require_pyav
from forebay.media.video.packets import Setup, StoredPacket

ENDINGS = {"mp4": ("mp4", "mov", "m4v"), "avi": ("avi",), "matroska": ("mkv", "webm")}
_BYTES_A_PACKET = 64


def write_times(container: str, time_base: Fraction, packets: Sequence[Packet]) -> bytes:
    """What only a player needs. `container` is FFmpeg's name for the source's format."""
    kind = next((name for name in ENDINGS if name in container.split(",")), "matroska")
    columns = [[packet.pts for packet in packets], [packet.dts for packet in packets]]
    facts = [kind, time_base.numerator, time_base.denominator, *map(_steps, columns)]
    return zstandard.compress(json.dumps(facts, separators=(",", ":")).encode())


def _steps(times: list[int | None]) -> list[int | None]:
    """Each time less the last one that is known, as those compress to almost nothing."""
    known = itertools.accumulate(times, lambda a, b: a if b is None else b, initial=0)
    return [
        None if t is None else t - (before or 0) for t, before in zip(times, known, strict=False)
    ]


def _times(steps: list[int | None]) -> list[int | None]:
    sums = itertools.accumulate(step or 0 for step in steps)
    return [None if step is None else total for step, total in zip(steps, sums, strict=True)]


def playable(setup: Setup, packets: list[StoredPacket], times: bytes) -> tuple[str, bytes]:
    """The format, as a key of `ENDINGS`, and the file."""
    av = require_pyav()
    try:
        with zstandard.ZstdDecompressor().stream_reader(times) as reader:
            text = reader.read(_BYTES_A_PACKET * (len(packets) + 2))
        kind, numerator, denominator, *columns = json.loads(text)
        rows = list(zip(packets, *map(_times, columns), strict=True))
        if kind not in ENDINGS:
            raise ValueError(kind)
        with av.open(file := io.BytesIO(), "w", format=kind) as container:
            stream = _stream(av, container, setup, Fraction(numerator, denominator))
            _mux(av, container, stream, rows, Fraction(numerator, denominator), kind == "avi")
    except (av.FFmpegError, zstandard.ZstdError, ArithmeticError, TypeError, ValueError) as error:
        raise BadMediaError(f"cannot be written as a video file: {error}") from None
    return kind, file.getvalue()


def _stream(av: Any, container: Any, setup: Setup, time_base: Fraction) -> Any:
    """PyAV opens an encoder for any stream that is not made from another, so one is made up."""
    with av.open(io.BytesIO(), "w", format="matroska") as other:
        stream = container.add_stream_from_template(other.add_stream(setup.codec), opaque=True)
    context = stream.codec_context
    context.width, context.height, context.extradata = (
        setup.width,
        setup.height,
        setup.extradata or None,
    )
    context.colorspace, context.color_range = setup.colorspace, setup.color_range
    stream.time_base = context.time_base = time_base
    if setup.tag and container.format.name == "avi":
        context.codec_tag = setup.tag
    if setup.turns:
        stream.set_display_rotation(90 * setup.turns)
    return stream


def _mux(
    av: Any, container: Any, stream: Any, rows: list[Any], time_base: Fraction, is_avi: bool
) -> None:
    last = 0
    for stored, pts, dts in rows:
        packet = av.Packet(bytes(stored.data))
        last = next(
            (time for time in (dts if is_avi else pts, dts, pts) if time is not None), last + 1
        )
        packet.pts, packet.dts, packet.time_base = last, dts, time_base
        packet.stream, packet.is_keyframe = stream, stored.is_key
        container.mux(packet)
