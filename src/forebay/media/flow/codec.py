"""Compress one frame of numbers: exactly, or for float32 within an error bound.

docs/formats.md gives the layout. Frames do not depend on each other, so a clip can start anywhere,
and differences between frames of flow turned out larger than those between rows.
"""

import struct
import threading
from typing import Any

import numpy as np
import zstandard

from forebay._system.arrays import Array, Bytes
from forebay.media.flow.packing import BLOCK, WIDEST, pack_planes, quantise, unpack_box
from forebay.media.images import BadMediaError

_HEADER = struct.Struct("<fI")
_LEVEL = 1
# If values still take 16 bits each, they are mostly noise: level 1 doubles the time to gain 3%.
_NOISE_LEVEL = -5
# With more escapes than this, the frame is smaller stored exactly.
_MOST_ESCAPED = 1 / 4
_DAMAGED = "is damaged: a frame does not decode"


class _Zstd(threading.local):
    """The compressors and the decompressor of one thread."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(_LEVEL).compress
        self.compress_noise = zstandard.ZstdCompressor(_NOISE_LEVEL).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstd = _Zstd()


def _word(dtype: np.dtype) -> np.dtype:
    """Return the integer dtype that values are coded as. A value over 32 bits takes several."""
    return np.dtype(f"<{'i' if dtype.kind == 'i' else 'u'}{min(dtype.itemsize, 4)}")


def _blocks(channels: int, height: int, width: int) -> int:
    """The number of widths that a frame stores."""
    return channels * height * -(-width // BLOCK)


def encode(frame: Array, max_error: float = 0) -> bytes:
    """Compress H×W×C of any numeric dtype. Only float32 may have a `max_error`."""
    words = np.ascontiguousarray(frame).view(_word(frame.dtype))
    values = np.empty((words.shape[2], *words.shape[:2]), np.int32)
    for channel, plane in enumerate(values):
        plane[...] = words[..., channel]
    step, escapes, bits = 0.0, np.empty(0, np.int64), values[:0]
    if max_error:
        step = float(np.float32(np.clip(2 * max_error, 1e-30, 1e30)))
        steps, escaped = np.empty_like(values), np.empty(values.shape, bool)
        count = quantise(values.view(np.float32), np.float32(step), max_error, steps, escaped)
        if count > _MOST_ESCAPED * values.size:
            step = 0.0
        else:
            escapes = np.flatnonzero(escaped) if count else escapes
            values, bits = steps, values.ravel()[escapes]
    blocks = _blocks(*values.shape)
    widths, planes = np.empty(blocks, np.uint8), np.empty(blocks * WIDEST, "<u2")
    used = pack_planes(values, widths, planes)
    gaps = np.diff(escapes, prepend=0).astype("<u4") if len(escapes) else b""
    parts: list[Any] = [_HEADER.pack(step, len(escapes)), gaps, bits, planes[:used], widths]
    return (_zstd.compress_noise if used > values.size else _zstd.compress)(b"".join(parts))


def decode_box(
    data: Bytes, size: tuple[int, int], top: int, left: int, mirror: bool, out: Array
) -> None:
    """Fill `out` (C×h×w float32) from a frame of float32 with this height and width."""
    blocks = _blocks(len(out), *size)
    most = _HEADER.size + blocks * (1 + 2 * WIDEST + 8 * BLOCK)
    try:
        if not _HEADER.size + blocks <= zstandard.frame_content_size(data.data) <= most:
            raise BadMediaError(_DAMAGED)
        content = np.frombuffer(_zstd.decompress(data.data), np.uint8)
    except zstandard.ZstdError:
        raise BadMediaError(_DAMAGED) from None
    step, escapes = _HEADER.unpack_from(content.data)
    start, stop = _HEADER.size + 8 * escapes, len(content) - blocks
    if start > stop or (stop - start) % 2:
        raise BadMediaError(_DAMAGED)
    words = content[start:stop].view("<u2")
    if not unpack_box(content[stop:], words, size, top, left, np.float32(step), mirror, out):
        raise BadMediaError(_DAMAGED)
    if escapes:
        gaps, bits = content[_HEADER.size : start].view("<u4").reshape(2, -1)
        rest, x = np.divmod(np.cumsum(gaps, dtype=np.int64), size[1])
        channel, y = np.divmod(rest, size[0])
        y, x = y - top, left + out.shape[2] - 1 - x if mirror else x - left
        inside = (
            (channel < len(out)) & (y >= 0) & (y < out.shape[1]) & (x >= 0) & (x < out.shape[2])
        )
        out.view("<u4")[channel[inside], y[inside], x[inside]] = bits[inside]


def decode(
    data: Bytes, size: tuple[int, int], box: list[int], channels: int, dtype: np.dtype
) -> Array:
    """A box (top, left, bottom, right) of a frame of any dtype, as h×w×C."""
    top, left, bottom, right = box
    word = _word(dtype)
    count = channels * dtype.itemsize // word.itemsize
    planes = np.empty((count, bottom - top, right - left), np.int32)
    decode_box(data, size, top, left, False, planes.view(np.float32))
    frame = np.empty((*planes.shape[1:], len(planes)), word)
    for channel, plane in enumerate(planes):
        frame[..., channel] = plane
    return frame.view(dtype)
