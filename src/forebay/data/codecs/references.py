"""What a pack in place keeps of a record: a table of references, then the record's other bytes.

Each record names its own source files. So a pack holds no list of them in memory, however many
there are, and the kept bytes mean the same wherever they are moved to. See docs/formats.md.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

import xxhash

from forebay._system.remote import Location
from forebay.data.files.origin import Coding, Joined, Sourced, name_under
from forebay.data.strings import encode

KEPT = "kept"
"""The column that says how many bytes of its shard a record takes."""
ROW_GROUP_ID, ROW_GROUP_BYTES = "row_group.id", "row_group.bytes"
"""For Parquet: a number for each sample's row group, and the bytes to inflate, if any."""

HEADER = struct.Struct("<III")
"""The checksum of all that follows it, the number of references, and the size of the table."""
ROW = struct.Struct("<QQQIIIIHHB")

# A reference to fewer bytes would be longer than they are.
_SHORTEST = 64


class Reference(NamedTuple):
    """One row of the table: `length` bytes at `start` in the record, which a source file holds."""

    start: int
    kept_before: int
    """How many of the record's bytes before `start` are in the shard."""
    offset: int
    length: int
    nbytes: int
    """The size in the file, which differs from `length` if the bytes are compressed there."""
    checksum: int
    name_start: int
    name_length: int
    detail_length: int
    coding: int


def short_checksum(data: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data) & 0xFFFFFFFF


def _stays(piece: Sourced) -> bool:
    return len(piece) >= _SHORTEST or piece.origin.coding is Coding.WHOLE


def _pieces_of(data: bytes) -> list[bytes]:
    return data.pieces if isinstance(data, Joined) else [data]


def kept_pieces(pieces: Iterable[bytes], root: Location) -> list[bytes]:
    """Replace the pieces that lie in source files with a table that says where."""
    kept: list[bytes] = []
    found: list[tuple[int, int, Sourced]] = []
    start = kept_bytes = 0
    for piece in (p for whole in pieces for p in _pieces_of(whole)):
        if isinstance(piece, Sourced) and _stays(piece):
            found.append((start, kept_bytes, piece))
        else:
            kept.append(piece)
            kept_bytes += len(piece)
        start += len(piece)

    rows, names, size = [], dict[bytes, int](), HEADER.size + len(found) * ROW.size
    for start, kept_before, piece in found:
        origin = piece.origin
        name = encode(name_under(root, origin.file))
        if (text := name + origin.detail) not in names:
            names[text], size = size, size + len(text)
        place = start, kept_before, origin.offset, len(piece), origin.nbytes
        naming = names[text], len(name), len(origin.detail)
        rows.append(ROW.pack(*place, short_checksum(piece), *naming, origin.coding))
    content = b"".join([HEADER.pack(0, len(rows), size)[4:], *rows, *names, *kept])
    return [short_checksum(content).to_bytes(4, "little"), content]
