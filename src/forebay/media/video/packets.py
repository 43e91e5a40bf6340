"""A coded video as forebay stores it: packets, with all that is needed to start among them.

An *entry point* is a packet from which decoding gives the right frames. Each has the decoder's
setup before it. A frame needs the bytes from its entry point to its own packet, and of those only
the packets that other frames refer to. docs/formats.md has the layout.
"""

import itertools
import struct
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from forebay._system.arrays import Bytes
from forebay.errors import UsageError
from forebay.media.images import MOST_PIXELS, BadMediaError
from forebay.media.video.display import HLG, PQ, Display
from forebay.media.video.files import Packet, require_pyav

# A stored stream names its codec by its index here, so a new one goes at the end.
CODECS = (
    *("h264", "hevc", "vp9", "av1", "mpeg4", "vp8", "mpeg2video", "mpeg1video", "mjpeg"),
    *("ffv1", "flv1", "h263", "wmv1", "wmv2", "msmpeg4v2", "msmpeg4v3"),
)
_HDR = (0, PQ, HLG)
_DECODERS = {"av1": "libdav1d"}

_CHECKSUM = struct.Struct("<I")
_HEADER = struct.Struct("<IIHB")
_CHECKED_HEADER = struct.Struct(_CHECKSUM.format + _HEADER.format[1:])
_SETUP = struct.Struct("<B4sIIBBBB")
_IS_SETUP, _IS_KEY, _IS_DISPOSABLE = 1, 2, 4
_MOST_REPEATS = 0xFFFF
# No standard holds back more frames, and FFmpeg's H.264 decoder aborts the process if it must.
_MOST_REORDERED = 16


@dataclass(frozen=True)
class Setup:
    """What a container tells a decoder."""

    codec: str
    tag: str
    """The FourCC, by which the decoder of MPEG-4 knows the quirks of an encoder."""
    width: int
    height: int
    reorder_depth: int
    colorspace: int
    color_range: int
    display: Display
    extradata: bytes
    chroma_location: int = 0
    """FFmpeg's number, or 0 if it is left to the decoder."""

    def to_bytes(self) -> bytes:
        turns, mirrored, hdr = self.display
        last = turns | self.chroma_location << 2 | mirrored << 5 | _HDR.index(hdr) << 6
        numbers = self.width, self.height, self.reorder_depth, self.colorspace, self.color_range
        tag = self.tag.encode("latin-1")
        return _SETUP.pack(CODECS.index(self.codec), tag, *numbers, last) + bytes(self.extradata)

    @classmethod
    def of(cls, data: memoryview) -> "Setup":
        try:
            codec, tag, *numbers, last = _SETUP.unpack_from(data)
            display = Display(last & 3, bool(last >> 5 & 1), _HDR[last >> 6])
            rest: Any = *numbers, display, bytes(data[_SETUP.size :]), last >> 2 & 7
            return cls(CODECS[codec], tag.rstrip(b"\0").decode("ascii"), *rest)
        except (struct.error, IndexError, UnicodeError):
            raise BadMediaError("is damaged: its decoder's setup cannot be read") from None


@dataclass(frozen=True, eq=False)
class CodedVideo:
    """A video's packets, with the information needed to decode any one frame."""

    setup: Setup
    packets: list[Packet]
    shown: list[int]
    """For each frame, the number of its packet. Repeats of a frame are adjacent."""
    entries: list[int]
    """For each frame, its entry point."""
    disposable: Container[int]
    """The packets that no other frame needs."""
    size: tuple[int, int]
    """The height and width of the picture, before any turn. Coded frames may be larger."""
    decoder_bytes: int


class Decoder:
    """An FFmpeg decoder that is configured from a `Setup`, without a container."""

    def __init__(self, setup: Setup) -> None:
        self._av, self.setup = require_pyav(), setup
        try:
            context = self._av.CodecContext.create(_DECODERS.get(setup.codec, setup.codec), "r")
        except ValueError:
            raise UsageError(f"This build of PyAV cannot decode {setup.codec}.") from None
        if not 0 < setup.width * setup.height <= MOST_PIXELS:
            raise BadMediaError("is damaged: its frames have an impossible size")
        if setup.reorder_depth > _MOST_REORDERED:
            raise BadMediaError("is damaged: its frames are too far out of order")
        context.thread_count = 1
        # Decoders round each side up before they compare it with this limit.
        context.options = {"max_pixels": str((setup.width + 256) * (setup.height + 256))}
        if setup.chroma_location:
            context.options["chroma_sample_location"] = str(setup.chroma_location)
        context.width, context.height = setup.width, setup.height
        context.extradata, context.reorder_depth = setup.extradata or None, setup.reorder_depth
        context.colorspace, context.color_range = setup.colorspace, setup.color_range
        if len(setup.tag) == 4:
            context.codec_tag = setup.tag
        self.context = context

    def run(self, packets: Iterable[tuple[int, bytes | memoryview]]) -> Iterator[Any]:
        """Decode from an entry point. Each frame's `pts` is its packet's number."""
        context = self.context
        try:
            context.flush_buffers()
            for number, data in packets:
                packet = self._av.Packet(len(data))  # With the zeros that decoders read after it.
                packet.update(data)
                packet.pts = number
                yield from context.decode(packet)
            yield from context.decode(None)
        except self._av.FFmpegError as error:
            raise BadMediaError(f"is damaged: it does not decode: {error.strerror}") from None


def last_needed(video_packets: Sequence[Packet], has_frame: Container[int], number: int) -> int:
    """Return a frame's last packet. An interlaced frame's second field may have its own."""
    following = number + 1
    is_field = following < len(video_packets) and following not in has_frame
    return following if is_field and not video_packets[following].is_key else number


def _framed(data: bytes, first: int, count: int, flags: int) -> bytes:
    if count > _MOST_REPEATS:
        raise BadMediaError(f"shows one frame {count:,} times over; pack it with a lower fps")
    body = _HEADER.pack(len(data), first, count, flags) + data
    return _CHECKSUM.pack(xxhash.xxh3_64_intdigest(body) & 0xFFFFFFFF) + body


def lay_out(video: CodedVideo) -> tuple[list[bytes], list[int], list[int]]:
    """The stream in pieces, and for each frame the start and stop of the bytes that it needs."""
    frames, first = {}, 0
    for number, repeats in itertools.groupby(video.shown):
        frames[number] = first, len(list(repeats))
        first += frames[number][1]
    setup, entries = _framed(video.setup.to_bytes(), 0, 0, _IS_SETUP), {0, *video.entries}
    pieces, starts, stops, at = [], [], [], 0
    for number, packet in enumerate(video.packets):
        flags = _IS_KEY * packet.is_key | _IS_DISPOSABLE * (number in video.disposable)
        framed = _framed(packet.data, *frames.get(number, (0, 0)), flags)
        pieces.append(setup + framed if number in entries else framed)
        starts.append(at)
        stops.append(at := at + len(pieces[-1]))
    lasts = (last_needed(video.packets, frames, number) for number in video.shown)
    return pieces, [starts[entry] for entry in video.entries], [stops[last] for last in lasts]


class StoredPacket(NamedTuple):
    """A packet that was read from a pack, with the frames that show it."""

    data: memoryview
    frames: range
    is_key: bool
    is_disposable: bool


def parse(stream: Bytes, wanted: set[int] | None = None) -> tuple[Setup, list[StoredPacket]] | None:
    """Parse bytes from an entry point to a packet's end. Returns `None` on a bad checksum.

    If only some frames are `wanted`, the packets that these do not need are left out.
    """
    view, at, setup, packets = stream.data, 0, None, []
    end, unpack, digest = len(view), _CHECKED_HEADER.unpack_from, xxhash.xxh3_64_intdigest
    while at < end:
        if (start := at + _CHECKED_HEADER.size) > end:
            return None
        expected, size, first, count, flags = unpack(view, at)
        body, at = at + _CHECKSUM.size, start + size
        if at > end or digest(view[body:at]) & 0xFFFFFFFF != expected:
            return None
        frames, is_disposable = range(first, first + count), flags & _IS_DISPOSABLE != 0
        if flags & _IS_SETUP:
            setup = setup or Setup.of(view[start:at])
        elif size and not (is_disposable and wanted is not None and wanted.isdisjoint(frames)):
            is_key = flags & _IS_KEY != 0
            packets.append(StoredPacket(view[start:at], frames, is_key, is_disposable))
    return (setup, packets) if setup else None


def wanted_frames(
    decoder: Decoder, packets: list[StoredPacket], wanted: list[int]
) -> Iterator[Any]:
    """Decode the frames in `wanted`, which are sorted and share an entry point."""
    done = 0
    for frame in decoder.run(enumerate(packet.data for packet in packets)):
        frames = packets[frame.pts].frames if frame.pts in range(len(packets)) else ()
        while wanted[done] in frames:
            yield frame
            if (done := done + 1) == len(wanted):
                return
    raise BadMediaError(f"is damaged: its frame {wanted[done]:,} does not decode")
