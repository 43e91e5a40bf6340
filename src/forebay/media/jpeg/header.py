"""The header of a baseline JPEG: its size, and where in the file each component's tables are.

Only what the crop decoder can handle is accepted: one interleaved Huffman scan of 8-bit grey or
YCbCr, with chroma at full or half resolution. For anything else, damaged files included, `parse`
returns `None` and leaves the file to the whole-image decoder.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

LONGEST_CODE = 16

_SOF0, _SOF1, _DHT, _SOS, _DQT, _DRI = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD
_APP0, _ADOBE, _COMMENT = 0xE0, 0xEE, 0xFE
_START = b"\xff\xd8"
_LARGEST_DC_CATEGORY = 11
# libjpeg upsamples another way when a chroma plane is two samples wide, and stops at this width.
_NARROWEST, _LONGEST_SIDE = 5, 65_500


class _UnusualError(Exception):
    """The file is not a plain baseline JPEG."""


@dataclass(frozen=True)
class Baseline:
    """The parsed header of a baseline JPEG."""

    height: int
    width: int
    across: int
    down: int
    """The first component's 8×8 blocks in one minimum coded unit (MCU). The others have one."""
    tables: list[tuple[int, int, int]]
    """For each component, the offsets in the file of its quantisers and its DC and AC tables."""
    scan_start: int
    interval: int
    """The MCUs from one restart marker to the next, or 0 if there are none."""

    @property
    def mcu_rows(self) -> int:
        return -(-self.height // (8 * self.down))

    @property
    def mcu_columns(self) -> int:
        return -(-self.width // (8 * self.across))


def parse(data: bytes) -> Baseline | None:
    """The header of a JPEG that the crop decoder can read, or `None`."""
    try:
        return _parse(data)
    except (_UnusualError, LookupError, struct.error):
        return None


def _parse(data: bytes) -> Baseline:
    quantisers: dict[int, int] = {}
    huffman: dict[int, int] = {}
    frame, interval = b"", 0
    for marker, start, end in _segments(data):
        body = data[start:end]
        if marker == _SOS:
            return _baseline(frame, body, quantisers, huffman, end, interval)
        if marker in (_SOF0, _SOF1):
            _require(not frame)
            frame = body
        elif marker == _DQT:
            quantisers.update(_quantisers(data, start, end))
        elif marker == _DHT:
            huffman.update(_huffman_tables(data, start, end))
        elif marker == _DRI:
            (interval,) = struct.unpack(">H", body)
        elif marker == _ADOBE and body.startswith(b"Adobe"):
            _require(body[11] == 1)  # The other transforms mean RGB or CMYK.
        else:
            _require(_APP0 <= marker <= _APP0 + 15 or marker == _COMMENT)
    raise _UnusualError


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    _require(data.startswith(_START))
    at = len(_START)
    while True:
        lead, marker, length = struct.unpack_from(">BBH", data, at)
        end = at + 2 + length
        _require(lead == 0xFF and length >= 2 and end <= len(data))
        yield marker, at + 4, end
        at = end


def _quantisers(data: bytes, at: int, end: int) -> Iterator[tuple[int, int]]:
    while at < end:
        _require(data[at] < 4 and at + 65 <= end)  # Above that are tables of 16 bits.
        _require(0 not in data[at + 1 : at + 65])  # It would leave its coefficient unbounded.
        yield data[at], at + 1
        at += 65


def _huffman_tables(data: bytes, at: int, end: int) -> Iterator[tuple[int, int]]:
    while at < end:
        name, symbols = data[at], at + 1 + LONGEST_CODE
        counts = data[at + 1 : symbols]
        stop = symbols + sum(counts)
        _require(name & ~0x13 == 0 and stop <= min(end, symbols + 256))
        # The code of all ones is reserved.
        used = sum(count << (LONGEST_CODE - length) for length, count in enumerate(counts, 1))
        _require(used < 1 << LONGEST_CODE)
        _require(name >= 0x10 or max(data[symbols:stop], default=0) <= _LARGEST_DC_CATEGORY)
        yield name, at + 1
        at = stop


def _baseline(
    frame: bytes,
    scan: bytes,
    quantisers: dict[int, int],
    huffman: dict[int, int],
    scan_start: int,
    interval: int,
) -> Baseline:
    precision, height, width, count = struct.unpack_from(">BHHB", frame)
    names, samplings = frame[6::3], frame[7::3]
    _require(
        precision == 8 and 0 < height <= _LONGEST_SIDE and _NARROWEST <= width <= _LONGEST_SIDE
    )
    _require(count in (1, 3) and len(frame) == 6 + 3 * count and len(scan) == 4 + 2 * count)
    _require(scan[0] == count and scan[1:-3:2] == names and scan[-3:] == b"\x00\x3f\x00")
    _require(len(set(names)) == count and names != b"RGB")
    _require(samplings[0] in (0x11, 0x12, 0x21, 0x22) and set(samplings[1:]) <= {0x11})
    # A lone component is coded block by block, whatever its sampling factors say.
    across, down = divmod(samplings[0], 16) if count > 1 else (1, 1)
    tables = [
        (quantisers[slot], huffman[pair >> 4], huffman[0x10 | pair & 15])
        for slot, pair in zip(frame[8::3], scan[2:-3:2], strict=True)
    ]
    _require(all(pair & 0xCC == 0 for pair in scan[2:-3:2]))
    return Baseline(height, width, across, down, tables, scan_start, interval)


def _require(condition: bool) -> None:
    if not condition:
        raise _UnusualError
