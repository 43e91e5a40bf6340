"""Keep a file's packets, and find out by trial where decoding can start and what it can leave out.

A container's keyframes cannot be trusted: some files flag every packet, an open GOP has frames that
refer to the one before, and a decoder may need what only the first packet says. So the frames from
each keyframe on are compared with those of a plain decode. One that fails is no entry point, and
its frames are decoded from further back.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import xxhash

from forebay._system.sizes import MIB
from forebay.media.images import BadMediaError
from forebay.media.video.files import Converter, Packet, Shown, VideoFile, at_rate
from forebay.media.video.packets import CODECS, CodedVideo, Decoder, Setup, last_needed

_HVCC_LAYERS_AT = 21
_CHROMA_LOCATIONS = 7
_DECODER_BYTES = 2 * MIB


class CannotCopyError(Exception):
    """The packets of a valid video cannot give its frames outside their file."""


def copy_video(video: VideoFile, fps: float | None, most: int | None = None) -> CodedVideo:
    """Keep a video's packets without re-encoding. `most` limits the number of frames."""
    context = video.stream.codec_context
    if (codec := context.codec.canonical_name) not in CODECS:
        raise CannotCopyError
    plain = _PlainDecode()
    frames = plain.watch(itertools.islice(video.frames(plain.packets), most))
    shown = [frame.packet for frame in at_rate(frames, fps)]
    first = plain.first
    # An MPEG program stream may give times to only some packets, and an unpacked file needs all.
    if any(plain.packets[number].pts is None for number in plain.seconds):
        for number, seconds in plain.seconds.items():
            pts = round(seconds / video.stream.time_base)
            plain.packets[number] = dataclasses.replace(plain.packets[number], pts=pts)
    tag = context.codec_tag if codec == "mpeg4" else ""
    setup = Setup(
        *(codec, tag if tag.isalnum() else "", first.width, first.height, context.reorder_depth),
        *(int(first.colorspace), int(first.color_range), video.display, context.extradata or b""),
    )
    # A container may say where the colour samples lie. That changes the RGB of odd sizes and of
    # deep frames, and PyAV does not tell it.
    for location in range(_CHROMA_LOCATIONS):
        setup = dataclasses.replace(setup, chroma_location=location)
        if groups := plain.groups(setup):
            break
    else:
        raise CannotCopyError
    disposable = plain.disposable(setup)
    if disposable and not all(plain.matches(setup, *group, disposable) for group in groups):
        disposable = set()
    entries = {number: entry for entry, numbers in groups for number in numbers}
    size, memory = (first.height, first.width), decoder_bytes(first, len(plain.buffers))
    if video.display.hdr:  # Tone mapping holds a frame of 16-bit RGB, and a band of floats.
        memory += 6 * (first.height + 32) * (first.width + 32) + 2 * MIB
    starts = [entries[number] for number in shown]
    return CodedVideo(setup, plain.packets, shown, starts, disposable, size, memory)


def decoder_bytes(frame: Any, buffers: int) -> int:
    """Estimate a decoder's memory from its number of frame buffers, each with motion tables."""
    one = sum(plane.line_size * (plane.height + 64) for plane in frame.planes)
    return int(_DECODER_BYTES + (buffers + 2) * one * 3 // 2)


class _PlainDecode:
    """The hashes of the frames of a decode from the start, to compare other decodes with."""

    def __init__(self) -> None:
        self.packets: list[Packet] = []
        self.first: Any = None
        self.buffers: set[int] = set()
        self.seconds: dict[int, float] = {}
        self._digests: dict[int, int] = {}
        """By packet, in the order in which the frames are shown."""
        self._convert = Converter()

    def _digest(self, frame: Any) -> int:
        return xxhash.xxh3_64_intdigest(np.ascontiguousarray(self._convert(frame)).data)

    def watch(self, frames: Iterator[Shown]) -> Iterator[Shown]:
        before = None
        for shown in frames:
            self.first = self.first or shown.frame
            self.buffers.add(shown.frame.planes[0].buffer_ptr)
            digest, is_repeat = self._digest(shown.frame), shown.packet in self._digests
            if shown.packet is None or (is_repeat and before != (shown.packet, digest)):
                raise CannotCopyError
            self._digests[shown.packet], before = digest, (shown.packet, digest)
            self.seconds.setdefault(shown.packet, shown.seconds)
            yield shown

    def groups(self, setup: Setup) -> list[tuple[int, list[int]]]:
        """Return each entry point, with the packets of the frames that are decoded from it. The
        list is empty if even a decode from the start gives different frames."""
        order = list(self._digests)
        positions = {number: at for at, number in enumerate(order)}
        earliest_after = list(itertools.accumulate(reversed(order), min))[::-1]
        groups, stop = [], len(order)
        for key in reversed([n for n, packet in enumerate(self.packets) if packet.is_key and n]):
            start = max(bisect.bisect_left(earliest_after, key), positions.get(key, 0))
            if start < stop and self.matches(setup, key, order[start:stop], ()):
                groups.append((key, order[start:stop]))
                stop = start
        if stop and not self.matches(setup, 0, order[:stop], ()):
            return []
        return [*groups, (0, order[:stop])] if stop else groups

    def matches(self, setup: Setup, entry: int, numbers: list[int], skip: Container[int]) -> bool:
        """Whether a new decoder gives these packets' frames, without the packets in `skip`."""
        last = last_needed(self.packets, self._digests, max(numbers))
        fed = ((n, self.packets[n].data) for n in range(entry, last + 1) if n not in skip)
        expected = [number for number in numbers if number not in skip]
        wanted, done = set(expected), 0
        try:
            for frame in Decoder(setup).run(fed):
                if frame.pts not in wanted:
                    continue
                if frame.pts != expected[done] or self._digest(frame) != self._digests[frame.pts]:
                    return False
                wanted.remove(frame.pts)
                done += 1
        except BadMediaError:
            return False
        return not wanted

    def disposable(self, setup: Setup) -> set[int]:
        """The packets that the decoder passes over when it is told to keep only references."""
        if setup.codec not in ("h264", "mpeg4", "mpeg2video", "mpeg1video", "hevc"):
            return set()
        # In HEVC, such a frame may still be a reference for a higher temporal layer.
        layers = setup.extradata[_HVCC_LAYERS_AT:][:1] if setup.extradata[:1] == b"\1" else b""
        if setup.codec == "hevc" and not (layers and layers[0] >> 3 & 7 == 1):
            return set()
        decoder = Decoder(setup)
        decoder.context.skip_frame = "NONREF"
        try:
            fed = enumerate(packet.data for packet in self.packets)
            return self._digests.keys() - {frame.pts for frame in decoder.run(fed)}
        except BadMediaError:
            return set()
