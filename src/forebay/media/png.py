"""Decode a box of a PNG file's stored numbers, without the GIL.

zlib inflates the rows down to the box's bottom. A kernel undoes their filters, from the last row
above the box that does not refer to the one before, and only as far right as the box reaches.
Every chunk is checked against its CRC, which costs far less than zlib's checksum of the inflated
rows. A file that is interlaced, animated, unusual or damaged is left to Pillow.

`class_box` does all of that in one kernel, for the masks of a pack, which have a checksum already.
"""

import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forebay._simd import load_word
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, kernel
from forebay.media import images, inflate

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_START = SIGNATURE + b"\0\0\0\x0dIHDR"
_HEADER = struct.Struct(">IIBB3s")
_CHUNK = struct.Struct(">I4s")
_CRC = struct.Struct(">I")
# Larger files are left to Pillow, which checks for decompression bombs.
_MOST_PIXELS = 1 << 26
_GREY, _RGB, _PALETTE, _GREY_ALPHA, _RGBA = 0, 2, 3, 4, 6
_CHANNELS = {
    **{(_GREY, depth): 1 for depth in (1, 8, 16)},
    **{(_PALETTE, depth): 1 for depth in (1, 2, 4, 8)},
    **{(_RGB, depth): 3 for depth in (8, 16)},
    **{(_GREY_ALPHA, depth): 2 for depth in (8, 16)},
    **{(_RGBA, depth): 4 for depth in (8, 16)},
}
_OF_ANIMATIONS = (b"acTL", b"fcTL", b"fdAT")
_MAY_HOLD_ORIENTATION = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)
_WORD = 8
_FIRST_CHUNK = len(_START) + _HEADER.size + _CRC.size
_SIGNATURE_WORD, _IDAT = np.uint64(int.from_bytes(SIGNATURE)), int.from_bytes(b"IDAT")
_EVERY_BYTE = np.uint64(0x0101010101010101)


class Png(NamedTuple):
    """A parsed PNG file whose rows are still compressed."""

    height: int
    width: int
    channels: int
    depth: int
    """Bits for each value."""
    stream: bytes
    """The rows, in zlib's format."""


def parse(data: Bytes | bytes, rotate: bool = False) -> Png | None:
    """Parse a PNG. Returns `None` if it is damaged or unusual, or if `rotate` might turn it."""
    view = memoryview(data if isinstance(data, bytes) else data.data)
    if len(view) < len(_START) + _HEADER.size or view[: len(_START)] != _START:
        return None
    width, height, depth, colours, methods = _HEADER.unpack_from(view, len(_START))
    channels = _CHANNELS.get((colours, depth))
    if not channels or any(methods) or not 0 < height * width <= _MOST_PIXELS:
        return None
    at, before = len(SIGNATURE), b""
    parts: list[memoryview] = []
    while at + _CHUNK.size <= len(view):
        size, kind = _CHUNK.unpack_from(view, at)
        stop = at + _CHUNK.size + size
        if stop + _CRC.size > len(view):
            return None
        if zlib.crc32(view[at + 4 : stop]) != _CRC.unpack_from(view, stop)[0]:
            return None
        if kind == b"IEND":
            return Png(height, width, channels, depth, b"".join(parts))
        if kind == b"IDAT" and (before == kind or not parts):
            parts.append(view[at + _CHUNK.size : stop])
        elif before and kind != b"PLTE" and (not kind[:1].islower() or kind in _OF_ANIMATIONS):
            return None
        if rotate and kind in _MAY_HOLD_ORIENTATION:
            return None
        at, before = stop + _CRC.size, kind
    return None


def decode(png: Png, box: Sequence[int]) -> Array | None:
    """A box (top, left, bottom, right) as h×w×C uint8 or uint16. `None` if the rows are damaged."""
    top, left, bottom, right = map(int, box)
    if not (0 <= top < bottom <= png.height and 0 <= left < right <= png.width):
        return None
    bits = png.channels * png.depth
    stride = 1 + (png.width * bits + 7) // 8
    rows = _inflate(png.stream, bottom * stride)
    if len(rows) < bottom * stride:
        return None
    out = np.empty((bottom - top, (right - left) * max(bits // 8, 1)), np.uint8)
    if not _unfilter(np.frombuffer(rows, np.uint8), stride, bits, top, left, right, out):
        return None
    values = out.view(">u2") if png.depth == 16 else out
    return values.reshape(bottom - top, right - left, png.channels)


def mask_box(png: Png, box: Sequence[int]) -> Array | None:
    """`decode`, with the shape, dtype and values of `images.decode_mask`."""
    is_made_rgba = (png.channels, png.depth) == (2, 16)  # Pillow has no other mode for those.
    if is_made_rgba or (values := decode(png, box)) is None:
        return None
    if png.channels == 1:
        return values[..., 0].astype(np.int32) if png.depth == 16 else values[..., 0]
    return (values >> 8).astype(np.uint8) if png.depth == 16 else values


@inline
def _two_numbers(data: Bytes, at: int) -> tuple[int, int]:
    word = load_word(data, at)
    return int(np.int64(word >> np.uint64(32))), int(np.int64(word & np.uint64(0xFFFFFFFF)))


@kernel
def class_box(data: Bytes, top: int, left: int, bottom: int, right: int, scratch: Bytes) -> bool:
    """`mask_box` at the start of `scratch`, if the file has one channel of at most eight bits."""
    if len(data) < _FIRST_CHUNK or load_word(data, 0) != _SIGNATURE_WORD:
        return False
    width, height = _two_numbers(data, len(_START))
    depth, colours, compression, filtering, interlace = data[_FIRST_CHUNK - 9 : _FIRST_CHUNK - 4]
    bits = int(np.int64(depth))
    is_plain = (colours == _GREY and bits in (1, 8)) or (
        colours == _PALETTE and bits in (1, 2, 4, 8)
    )
    if not is_plain or compression or filtering or interlace or width > _MOST_PIXELS:
        return False
    stride, pixels = 1 + (width * bits + 7) // 8, (bottom - top) * (right - left)
    if not (0 <= top < bottom <= height and 0 <= left < right <= width):
        return False
    if pixels + bottom * stride + len(data) + inflate.SLACK > len(scratch):
        return False
    rows, stream = scratch[pixels : pixels + bottom * stride], scratch[pixels + bottom * stride :]
    at, size = _FIRST_CHUNK, 0
    while at + _WORD <= len(data):
        length, kind = _two_numbers(data, at)
        if kind == _IDAT:
            for byte in data[at + _WORD : at + _WORD + length]:
                stream[size] = byte
                size += 1
        at += _WORD + length + 4
    # The first two bytes are zlib's header.
    if size < 2 or not inflate.inflate(stream[2 : size + inflate.SLACK], rows):
        return False
    out = scratch[:pixels].reshape(bottom - top, right - left)
    return _unfilter(rows, stride, bits, top, left, right, out)


def decode_mask(data: Bytes, rotate: bool = False) -> Array:
    """What `images.decode_mask` gives, for a file of any format."""
    png = parse(data, rotate)
    values = mask_box(png, (0, 0, png.height, png.width)) if png else None
    return images.decode_mask(data, rotate) if values is None else values


def _inflate(stream: bytes, size: int) -> bytes:
    """Decompress at most `size` bytes, or none if the stream is damaged."""
    try:
        zlib.decompressobj().decompress(stream[:2])
        if len(stream) < 2 or stream[1] & 0x20:  # It needs a dictionary.
            return b""
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(memoryview(stream)[2:], size)
    except zlib.error:
        return b""


@inline
def _paeth(left: int, above: int, corner: int) -> int:
    to_left, to_above = abs(above - corner), abs(left - corner)
    to_corner = abs(left + above - 2 * corner)
    if to_left <= to_above and to_left <= to_corner:
        return left
    return above if to_above <= to_corner else corner


@inline
def _undo_bytes(method: int, row: Bytes, row_words: Array, above: Bytes, words: Array) -> None:
    """Undo Sub or Paeth for one-byte pixels. In a mask most residuals are zero, and a word of
    zeros repeats the pixel to its left, or under Paeth the word above if the corner agrees."""
    left = corner = 0
    for word in range(1, len(row_words)):
        if row_words[word] == 0 and method == _SUB:
            row_words[word] = np.uint64(left) * _EVERY_BYTE
        elif row_words[word] == 0 and left == corner:
            row_words[word] = words[word]
            left = corner = np.int64(above[_WORD * word + _WORD - 1])  # type: ignore[assignment]
        else:
            for at in range(_WORD * word, _WORD * word + _WORD):
                over: int = np.int64(above[at])  # type: ignore[assignment]
                left = (row[at] + (left if method == _SUB else _paeth(left, over, corner))) & 255
                row[at], corner = left, over


@inline
def _undo(method: int, step: int, row: Bytes, above: Bytes) -> None:
    """Undo any filter that refers to the pixel on the left, which is `step` bytes away."""
    for at in range(_WORD, len(row)):
        left, over = np.int64(row[at - step]), np.int64(above[at])
        if method == _SUB:
            row[at] += left
        elif method == _AVERAGE:
            row[at] += (left + over) >> 1
        else:
            row[at] += _paeth(left, over, np.int64(above[at - step]))  # type: ignore[arg-type]


@kernel
def _unfilter(
    rows: Bytes, stride: int, bits: int, top: int, left: int, right: int, out: Bytes
) -> bool:
    """Fill `out` from `rows`, each a filter's number and `stride - 1` bytes of `bits` a pixel."""
    bottom, first = top + len(out), 0
    for y in range(bottom):
        if rows[y * stride] > _PAETH:
            return False
        if y <= top and rows[y * stride] <= _SUB:
            first = y
    step, count = max(bits // 8, 1), (right * bits + 7) // 8
    # Two row buffers alternate. Each starts with a word of zeros, for the pixel left of the first.
    words = np.zeros((2, 1 + (count + _WORD - 1) // _WORD), np.uint64)
    lines = words.view(np.uint8)
    for y in range(first, bottom):
        current, last, method = y & 1, 1 - (y & 1), rows[y * stride]
        source, row = rows[y * stride + 1 : y * stride + 1 + count], lines[current, _WORD:]
        if method == _UP:
            above = lines[last, _WORD:]
            for at in range(count):
                row[at] = source[at] + above[at]
        else:
            for at in range(count):
                row[at] = source[at]
            if step == 1 and method in (_SUB, _PAETH):
                _undo_bytes(method, lines[current], words[current], lines[last], words[last])
            elif method != _NONE:
                _undo(method, step, lines[current], lines[last])
        if y < top:
            continue
        target = out[y - top]
        if bits >= 8:
            wanted = row[left * step :]
            for at in range(len(target)):
                target[at] = wanted[at]
        else:
            for at in range(len(target)):
                bit = np.uint64((left + at) * bits)
                shift = np.uint64(8 - bits) - (bit & np.uint64(7))
                target[at] = (row[bit >> np.uint64(3)] >> shift) & np.uint64((1 << bits) - 1)
    return True
