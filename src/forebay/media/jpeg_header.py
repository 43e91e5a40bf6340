"""The header of a baseline JPEG: read from a file, and written again for its crops.

Only what the splicer can handle is accepted: one interleaved Huffman scan of 8-bit grey or YCbCr,
with no restart markers and chroma at full or half resolution. For anything else, damaged files
included, `parse` returns `None` and leaves the verdict to the whole-image decoder.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

DC_CATEGORIES = 12
"""The difference of two DC values of 8-bit samples takes 0 to 11 bits."""

LONGEST_CODE = 16

# Places in the header that `Baseline.header` writes.
HEIGHT_AT = 7
WIDTH_AT = 9
COMPONENTS_AT = 11
LUMA_SAMPLING_AT = 13

_SOF0, _SOF1, _DHT, _SOS, _DQT, _DRI = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD
_APP0, _ADOBE, _COMMENT = 0xE0, 0xEE, 0xFE
_START = b"\xff\xd8"


class _UnusualError(Exception):
    """The file is not a plain baseline JPEG."""


@dataclass(frozen=True)
class Huffman:
    """A table as JPEG stores it: how many codes have each length, and their symbols in order."""

    counts: bytes
    symbols: bytes

    def free_codes(self) -> int:
        """How many more 16-bit codes fit. The code of all ones is reserved."""
        used = sum(count << (LONGEST_CODE - 1 - at) for at, count in enumerate(self.counts))
        return (1 << LONGEST_CODE) - 1 - used

    def codes(self) -> dict[int, tuple[int, int]]:
        """The code and its length for each symbol."""
        codes = {}
        code = 0
        symbols = iter(self.symbols)
        for length, count in enumerate(self.counts, start=1):
            for _ in range(count):
                codes[next(symbols)] = (code, length)
                code += 1
            code <<= 1
        return codes

    def with_every_category(self) -> "Huffman":
        """This DC table with the categories that an optimising encoder left out.

        Codes of the greatest length sort last, so that no existing code changes.
        """
        missing = bytes(sorted(set(range(DC_CATEGORIES)) - set(self.symbols)))
        if len(self.symbols) + len(missing) != DC_CATEGORIES or self.free_codes() < len(missing):
            raise _UnusualError
        counts = self.counts[:-1] + bytes([self.counts[-1] + len(missing)])
        return Huffman(counts, self.symbols + missing)


@dataclass(frozen=True)
class Component:
    across: int
    down: int
    """The component's 8×8 blocks in one minimum coded unit (MCU)."""
    precision: int
    quantisers: bytes
    dc: Huffman
    ac: Huffman


@dataclass(frozen=True)
class Baseline:
    height: int
    width: int
    components: tuple[Component, ...]
    scan_start: int

    @property
    def mcu_width(self) -> int:
        return 8 * self.components[0].across

    @property
    def mcu_rows(self) -> int:
        return -(-self.height // (8 * self.components[0].down))

    @property
    def mcu_columns(self) -> int:
        return -(-self.width // self.mcu_width)

    def header(self) -> bytes:
        """The least that a decoder needs before the scan, with the size at a fixed place."""
        quantisers = list(dict.fromkeys((c.precision, c.quantisers) for c in self.components))
        tables = list(dict.fromkeys((c.dc, c.ac) for c in self.components))
        frame = struct.pack(">BHHB", 8, self.height, self.width, len(self.components))
        scan = bytes([len(self.components)])
        for number, part in enumerate(self.components, start=1):
            slot = quantisers.index((part.precision, part.quantisers))
            frame += bytes([number, part.across << 4 | part.down, slot])
            scan += bytes([number, 0x11 * tables.index((part.dc, part.ac))])
        dqt = b"".join(
            bytes([precision << 4 | slot]) + values
            for slot, (precision, values) in enumerate(quantisers)
        )
        dht = b"".join(
            bytes([kind << 4 | slot]) + table.counts + table.symbols
            for slot, pair in enumerate(tables)
            for kind, table in enumerate(pair)
        )
        # SOF1 differs from SOF0 only in allowing a third pair of tables and 16-bit quantisers.
        segments = ((_SOF1, frame), (_DQT, dqt), (_DHT, dht), (_SOS, scan + b"\x00\x3f\x00"))
        return _START + b"".join(
            struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body for marker, body in segments
        )


def parse(data: bytes) -> Baseline | None:
    """The header of a JPEG whose crops can be spliced, or `None`."""
    try:
        return _parse(data)
    except (_UnusualError, LookupError, struct.error):
        return None


def _parse(data: bytes) -> Baseline:
    quantisers: dict[int, tuple[int, bytes]] = {}
    tables: dict[int, Huffman] = {}
    frame = b""
    for marker, body, end in _segments(data):
        if marker == _SOS:
            precision, height, width = struct.unpack_from(">BHH", frame)
            _require(precision == 8 and height > 0 and width > 0)
            return Baseline(height, width, _components(frame, body, quantisers, tables), end)
        if marker in (_SOF0, _SOF1):
            _require(not frame)
            frame = body
        elif marker == _DQT:
            quantisers.update(_quantisers(body))
        elif marker == _DHT:
            tables.update(_tables(body))
        elif marker == _DRI:
            _require(body == b"\0\0")
        elif marker == _ADOBE and body.startswith(b"Adobe"):
            _require(body[11] == 1)  # The other transforms mean RGB or CMYK.
        else:
            _require(_APP0 <= marker <= _APP0 + 15 or marker == _COMMENT)
    raise _UnusualError


def _segments(data: bytes) -> Iterator[tuple[int, bytes, int]]:
    _require(data.startswith(_START))
    at = len(_START)
    while True:
        lead, marker, length = struct.unpack_from(">BBH", data, at)
        end = at + 2 + length
        _require(lead == 0xFF and length >= 2 and end <= len(data))
        yield marker, data[at + 4 : end], end
        at = end


def _quantisers(body: bytes) -> Iterator[tuple[int, tuple[int, bytes]]]:
    while body:
        precision, slot = divmod(body[0], 16)
        end = 1 + 64 * (precision + 1)
        _require(precision <= 1 and slot < 4 and end <= len(body))
        yield slot, (precision, body[1:end])
        body = body[end:]


def _tables(body: bytes) -> Iterator[tuple[int, Huffman]]:
    while body:
        start = 1 + LONGEST_CODE
        end = start + sum(body[1:start])
        _require(body[0] & ~0x13 == 0 and end <= min(len(body), start + 256))
        table = Huffman(body[1:start], body[start:end])
        _require(table.free_codes() >= 0)
        yield body[0], table
        body = body[end:]


def _components(
    frame: bytes, scan: bytes, quantisers: dict[int, tuple[int, bytes]], tables: dict[int, Huffman]
) -> tuple[Component, ...]:
    count = frame[5]
    names = frame[6::3]
    _require(count in (1, 3) and len(frame) == 6 + 3 * count and len(scan) == 4 + 2 * count)
    _require(scan[0] == count and scan[1:-3:2] == names and scan[-3:] == b"\x00\x3f\x00")
    _require(len(set(names)) == count and names != b"RGB")
    components: list[Component] = []
    for sampling, slot, pair in zip(frame[7::3], frame[8::3], scan[2:-3:2], strict=True):
        _require(sampling in ((0x11,) if components else (0x11, 0x12, 0x21, 0x22)))
        # A lone component is coded block by block, whatever its sampling factors say.
        across, down = divmod(sampling, 16) if count > 1 else (1, 1)
        dc, ac = tables[pair >> 4].with_every_category(), tables[0x10 | pair & 15]
        components.append(Component(across, down, *quantisers[slot], dc, ac))
    return tuple(components)


def _require(condition: bool) -> None:
    if not condition:
        raise _UnusualError
