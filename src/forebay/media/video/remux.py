"""Write stored packets back to a playable video file."""

import contextlib
import io
import itertools
import json
import statistics
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import zstandard

from forebay.media.images import BadMediaError
from forebay.media.video.files import USUAL_RATE, Packet, require_pyav
from forebay.media.video.packets import Setup, StoredPacket

ENDINGS = {
    "mp4": ("mp4", "mov", "m4v"),
    "avi": ("avi",),
    "matroska": ("mkv", "webm"),
    "mov": ("mov",),
    "flv": ("flv",),
    "asf": ("wmv",),
}
_GENERAL_CONTAINERS = "mp4", "avi", "matroska"
# Where a codec that MP4 cannot hold is written, unless it came from AVI.
_CONTAINER_OF = {
    **{"ffv1": "matroska", "h263": "mov", "flv1": "flv"},
    **dict.fromkeys(("wmv1", "wmv2", "msmpeg4v2", "msmpeg4v3"), "asf"),
}
_BYTES_A_PACKET = 64
_BT2020 = 9


class Playback(NamedTuple):
    """What only a player needs to know of a video."""

    container: str
    """FFmpeg's name for the format."""
    time_base: Fraction
    pixel_aspect: Fraction = Fraction(1)


def write_times(playback: Playback, packets: Sequence[Packet]) -> bytes:
    """Serialise `playback` and the packets' timestamps."""
    container, time_base, pixel_aspect = playback
    kind = next((name for name in _GENERAL_CONTAINERS if name in container.split(",")), "matroska")
    columns = [[packet.pts for packet in packets], [packet.dts for packet in packets]]
    fields = [kind, time_base.numerator, time_base.denominator, *map(_steps, columns)]
    fields += pixel_aspect.as_integer_ratio() if pixel_aspect != 1 else ()
    return zstandard.compress(json.dumps(fields, separators=(",", ":")).encode())


def _steps(times: list[int | None]) -> list[int | None]:
    """Return the differences between known times, which compress to almost nothing."""
    known = itertools.accumulate(times, lambda a, b: a if b is None else b, initial=0)
    return [
        None if t is None else t - (before or 0) for t, before in zip(times, known, strict=False)
    ]


def _times(steps: list[int | None]) -> list[int | None]:
    sums = itertools.accumulate(step or 0 for step in steps)
    return [None if step is None else total for step, total in zip(steps, sums, strict=True)]


def _read_times(text: bytes) -> tuple[Playback, list[int | None], list[int | None]]:
    with contextlib.suppress(RecursionError):
        kind, numerator, denominator, shown, decoded, *aspect = json.loads(text)
        if kind in _GENERAL_CONTAINERS and all(
            isinstance(step, int | None) for step in (*shown, *decoded)
        ):
            playback = Playback(kind, Fraction(numerator, denominator), Fraction(*aspect or [1]))
            return playback, _times(shown), _times(decoded)
    raise ValueError("its times are damaged")


def playable(setup: Setup, packets: list[StoredPacket], times: bytes) -> tuple[str, bytes]:
    """Return the format, as a key of `ENDINGS`, and the bytes of a playable file."""
    av = require_pyav()
    try:
        with zstandard.ZstdDecompressor().stream_reader(times) as reader:
            text = reader.read(_BYTES_A_PACKET * (len(packets) + 2))
        (kind, time_base, pixel_aspect), shown, decoded = _read_times(text)
        pts, dts = _in_order(shown, decoded, kind == "avi")
        if kind != "avi":
            kind = _CONTAINER_OF.get(setup.codec, kind)
        step = _usual_step(pts, time_base)
        with av.open(file := io.BytesIO(), "w", format=kind) as container:
            stream = _stream(av, container, setup, time_base, 1 / (step * time_base))
            if pixel_aspect != 1:
                stream.codec_context.sample_aspect_ratio = pixel_aspect
            for stored, *when in zip(packets, pts, dts, strict=True):
                packet = av.Packet(bytes(stored.data))
                (packet.pts, packet.dts), packet.duration = when, step
                packet.time_base = time_base
                packet.stream, packet.is_keyframe = stream, stored.is_key
                container.mux(packet)
    except (av.FFmpegError, zstandard.ZstdError, ArithmeticError, TypeError, ValueError) as error:
        raise BadMediaError(f"cannot be written as a video file: {error}") from None
    return kind, file.getvalue()


def _stream(av: Any, container: Any, setup: Setup, time_base: Fraction, rate: Fraction) -> Any:
    """Add a stream from a dummy template, because PyAV opens an encoder for any other stream."""
    with av.open(io.BytesIO(), "w", format=container.format.name) as dummy:
        template = dummy.add_stream(setup.codec, rate)
        stream = container.add_stream_from_template(template, opaque=True)
    context = stream.codec_context
    context.framerate = rate
    context.width, context.height = setup.width, setup.height
    context.extradata = setup.extradata or None
    context.colorspace, context.color_range = setup.colorspace, setup.color_range
    stream.time_base = context.time_base = time_base
    if setup.tag and container.format.name == "avi":
        context.codec_tag = setup.tag
    if setup.display.is_turned:
        stream.set_display_rotation(90 * setup.display.turns, hflip=setup.display.mirrored)
    if setup.display.hdr:
        context.color_trc, context.color_primaries = setup.display.hdr, _BT2020
    return stream


def _in_order(
    shown: list[int | None], decoded: list[int | None], is_avi: bool
) -> tuple[list[int], list[int]]:
    """Fill in every packet's pts and dts. A muxer needs each dts to rise and not to follow its
    pts, but Matroska has no dts for the first packets, and AVI has no pts."""
    pts: list[int] = []
    for shown_at, decoded_at in zip(shown, decoded, strict=True):
        choices = (decoded_at, shown_at) if is_avi else (shown_at, decoded_at)
        known = (time for time in choices if time is not None)
        pts.append(next(known, pts[-1] + 1 if pts else 0))
    latest = [a if b is None else min(a, b) for a, b in zip(pts, decoded, strict=True)]
    dts = itertools.accumulate(reversed(latest), lambda after, time: min(time, after - 1))
    return pts, list(dts)[::-1]


def _usual_step(pts: list[int], time_base: Fraction) -> int:
    steps = [b - a for a, b in itertools.pairwise(sorted(set(pts)))]
    return statistics.median_low(steps) if steps else max(round(1 / time_base / USUAL_RATE), 1)
