"""Re-encode a video, so that a random clip takes little decoding.

A keyframe comes every 35 frames, and no frame refers to the 32 B-frames between two of them. So any
frame needs at most three others. `fastdecode` leaves out CABAC and the loop filter, and
whole macroblocks with their own vectors are quicker to predict than partitions or direct ones.
x264's tuning for the eye is off, since it spends bits on texture that is not the source's, and
bits take time to decode.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from forebay._system.arrays import Bytes
from forebay.errors import UsageError
from forebay.media.images import BadMediaError, Resize, resized_size
from forebay.media.video.display import Display
from forebay.media.video.files import TIME_BASE, Converter, Packet, Shown, require_pyav
from forebay.media.video.keyframes import decoder_bytes
from forebay.media.video.packets import CodedVideo, Decoder, Setup

USUAL_QUALITY = 26
_LEAST_DECIBELS = 33.3
"""What a file is to have by default. It is a little over 33, as only some frames are measured."""
_BEST_QUALITY = 10
# One step of CRF gains between these, or less if the error comes from halving the chroma.
_LEAST_GAIN_DECIBELS, _MOST_GAIN_DECIBELS = 0.25, 1.0

# Without cpu-independent, x264's AVX-512 code gives other bytes from one run to the next.
_PARAMETERS = (
    "keyint=35:scenecut=0:bframes=16:b-adapt=0:b-pyramid=none:ref=1:partitions=none:force-cfr=1"
    ":psy=0:aq-mode=0:subme=4:direct=none:cpu-independent=1"
)
# It shares no factor with the length of a GOP, so all kinds of frame are measured alike.
_MEASURED_EVERY = 6
_LONGEST_SIDE = 16_384


def require_encoder() -> None:
    if "libx264" not in require_pyav().codecs_available:
        raise UsageError('video="h264" needs a build of PyAV that has x264, as its wheels do.')


def as_shown(pictures: Iterable[Bytes], rate: float) -> Iterable[Shown]:
    """Wrap H×W×3 pictures as frames at a constant rate."""
    new = require_pyav().VideoFrame.from_ndarray
    return (Shown(new(rgb, format="rgb24"), n / rate, 1 / rate) for n, rgb in enumerate(pictures))


def encode_video(
    frames: Iterable[Shown],
    rate: float,
    resize: Resize,
    rotate: bool,
    quality: float,
    pixel_aspect: Fraction,
) -> tuple[CodedVideo, float]:
    """Return the encoded video, and its mean squared RGB error against the resized frames."""
    frames = iter(frames)
    encoder = _H264Encoder(first := next(frames), rate, resize, rotate, quality, pixel_aspect)
    for shown in itertools.chain([first], frames):
        encoder.add(shown)
    return encoder.finish()


def encode_well(encode: Callable[[float], tuple[CodedVideo, float]]) -> tuple[CodedVideo, float]:
    """Call `encode` with the usual quality, and again with better ones while the PSNR is low."""
    quality = USUAL_QUALITY
    video, error = encode(quality)
    while (missing := _LEAST_DECIBELS - _decibels(error)) > 0 and quality > _BEST_QUALITY:
        steps = min(math.ceil(missing / _MOST_GAIN_DECIBELS), quality - _BEST_QUALITY)
        better, less = encode(quality := quality - steps)
        is_worthwhile = _decibels(less) - _decibels(error) >= steps * _LEAST_GAIN_DECIBELS
        if not is_worthwhile and _decibels(less) < _LEAST_DECIBELS:
            break
        video, error = better, less
    return video, error


def _decibels(error: float) -> float:
    return 10 * math.log10(255**2 / error) if error else math.inf


class _H264Encoder:
    """Encodes frames with x264, and decodes the packets again to measure the error."""

    def __init__(
        self,
        first: Shown,
        rate: float,
        resize: Resize,
        rotate: bool,
        crf: float,
        pixel_aspect: Fraction,
    ) -> None:
        self._av, frame = require_pyav(), first.frame
        self._start, self._source_size = first.seconds, (frame.height, frame.width)
        orientation, self._hdr = first.display._replace(hdr=0), first.display.hdr
        self._applied = orientation.applied(rotate)
        flip = -1 if self._applied.turns % 2 else 1
        self._size = resized_size(self._source_size[::flip], resize)
        self._unturned = self._size[::flip]
        if max(self._size) > _LONGEST_SIDE:
            raise BadMediaError(f"has a side of over {_LONGEST_SIDE:,}, which H.264 cannot hold")
        self._resizer, self._to_yuv = (self._av.video.reformatter.VideoReformatter() for _ in "ab")
        self._convert_source, self._convert = Converter(), Converter()
        resized = self._resized(frame)
        self._matrix = "ITU601" if resized.format.is_rgb or not resized.colorspace else None

        self._encoder = encoder = self._av.CodecContext.create("libx264", "w")
        encoder.height, encoder.width = (side + side % 2 for side in self._size)
        encoder.pix_fmt, encoder.time_base, encoder.thread_count = "yuv420p", TIME_BASE, 1
        encoder.framerate = Fraction(rate).limit_denominator(1001)
        if pixel_aspect != 1:
            encoder.sample_aspect_ratio = pixel_aspect**flip
        sample = self._yuv(resized)
        encoder.colorspace, encoder.color_range = sample.colorspace, sample.color_range
        encoder.flags |= self._av.codec.context.Flags.global_header
        settings = {"preset": "veryfast", "tune": "fastdecode", "crf": str(crf)}
        encoder.options = {**settings, "x264-params": _PARAMETERS}
        encoder.open()
        self._setup = Setup(
            *("h264", "", encoder.width, encoder.height, 1),
            *(int(encoder.colorspace), int(encoder.color_range)),
            *(Display() if rotate else orientation, encoder.extradata),
        )
        self._decoder = Decoder(self._setup).context
        self._packets: list[Packet] = []
        self._times: list[int] = []
        self._originals: dict[int, Bytes] = {}
        """By pts, the frames that are to be measured and have not yet come out of the encoder."""
        self._errors: list[float] = []
        self._disposable_times: set[int] = set()
        self._buffers: set[int] = set()
        self._last: Any = None

    def _resized(self, frame: Any) -> Any:
        if (size := (frame.height, frame.width)) != self._source_size:
            raise BadMediaError(f"has frames of different sizes: {self._source_size} and {size}")
        height, width = self._unturned
        frame = self._resizer.reformat(frame, width, height, interpolation="BICUBIC", threads=1)
        if self._hdr:
            pixels = self._convert_source(frame, Display(hdr=self._hdr))
            return self._av.VideoFrame.from_ndarray(pixels, format="rgb24")
        return frame

    def _yuv(self, frame: Any) -> Any:
        colours = {"dst_colorspace": self._matrix, "dst_color_range": "MPEG"}
        return self._to_yuv.reformat(frame, format="yuv420p", threads=1, **colours)

    def _upright_and_even(self, frame: Any) -> Any:
        """4:2:0 needs even sides, so an odd one repeats its last pixels."""
        made = self._av.VideoFrame(self._encoder.width, self._encoder.height, "yuv420p")
        for planes in zip(frame.planes, made.planes, strict=True):
            source, target = map(_as_array, planes)
            height, width = (source := self._applied.upright(source)).shape
            target[:height, :width] = source
            target[:height, width:] = source[:, -1:]
            target[height:] = target[height - 1]
        return made

    def add(self, shown: Shown) -> None:
        resized = self._resized(shown.frame)
        frame = self._upright_and_even(self._yuv(resized))
        time = round((shown.seconds - self._start) / TIME_BASE)
        frame.pts = max(time, self._times[-1] + 1) if self._times else 0
        frame.time_base = TIME_BASE
        if not len(self._times) % _MEASURED_EVERY:
            self._originals[frame.pts] = self._convert_source(resized, self._applied)
        self._times.append(frame.pts)
        self._keep(self._encoder.encode(frame))

    def _keep(self, packets: list[Any]) -> None:
        for packet in packets:
            self._packets.append(Packet(bytes(packet), packet.pts, packet.dts, packet.is_keyframe))
            self._measure(self._decoder.decode(packet))

    def _measure(self, frames: list[Any]) -> None:
        for frame in frames:
            self._last = frame
            self._buffers.add(frame.planes[0].buffer_ptr)
            if frame.pict_type == self._av.video.frame.PictureType.B:
                self._disposable_times.add(frame.pts)
            if (original := self._originals.pop(frame.pts, None)) is not None:
                pixels = self._convert(frame)[: self._size[0], : self._size[1]]
                errors = np.subtract(pixels, original, dtype=np.float32).ravel()
                self._errors.append(float(np.einsum("i,i", errors, errors)) / len(errors))

    def finish(self) -> tuple[CodedVideo, float]:
        self._keep(self._encoder.encode(None))
        self._measure(self._decoder.decode(None))
        packets = self._packets
        numbers = {packet.pts: number for number, packet in enumerate(packets)}
        shown = [numbers[time] for time in self._times]
        keys = (number * packet.is_key for number, packet in enumerate(packets))
        entry_of = list(itertools.accumulate(keys, max))
        video = CodedVideo(
            *(self._setup, packets, shown, [entry_of[number] for number in shown]),
            {numbers[time] for time in self._disposable_times},
            *(self._size, decoder_bytes(self._last, len(self._buffers))),
        )
        return video, float(np.mean(self._errors))


def _as_array(plane: Any) -> Bytes:
    return np.ndarray((plane.height, plane.width), np.uint8, plane, 0, (plane.line_size, 1))
