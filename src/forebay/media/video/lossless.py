"""Encode a video's pixels without loss, where its own packets cannot be kept."""

import itertools
from collections.abc import Iterable

import numpy as np

from forebay.media.video.files import TIME_BASE, Converter, Packet, Shown, require_pyav
from forebay.media.video.keyframes import decoder_bytes
from forebay.media.video.packets import CodedVideo, Setup


def encode_lossless(frames: Iterable[Shown]) -> CodedVideo:
    """Encode the RGB of each frame as a keyframe of FFV1."""
    av, convert, frames = require_pyav(), Converter(), iter(frames)
    first = next(frames)
    size = first.frame.height, first.frame.width
    encoder = av.CodecContext.create("ffv1", "w")
    encoder.height, encoder.width = size
    encoder.pix_fmt, encoder.time_base = "bgr0", TIME_BASE
    encoder.gop_size = encoder.thread_count = 1
    coded, time = [], -1
    for shown in itertools.chain([first], frames):
        pixels = convert(shown.frame, shown.display.applied(rotate=False))
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
        frame = frame.reformat(format="bgr0", threads=1)
        time = max(round((shown.seconds - first.seconds) / TIME_BASE), time + 1)
        frame.pts, frame.time_base = time, TIME_BASE
        coded += encoder.encode(frame)
    coded += encoder.encode(None)
    packets = [Packet(bytes(packet), packet.pts, packet.pts, True) for packet in coded]
    display = first.display._replace(hdr=0)
    setup = Setup("ffv1", "", *size[::-1], 0, 0, 0, display, encoder.extradata or b"")
    numbers = list(range(len(packets)))
    return CodedVideo(setup, packets, numbers, numbers, (), size, decoder_bytes(frame, 2))
