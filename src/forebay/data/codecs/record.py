import io
import struct
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import xxhash

from forebay._system.remote import Location
from forebay._system.sizes import GIB, format_size
from forebay.data.codecs.references import kept_pieces
from forebay.data.codecs.spilled import Spilled, streamed
from forebay.data.strings import encode
from forebay.media.images import BadMediaError

MOST_FILE_BYTES = 2 * GIB
MOST_RECORD_BYTES = 16 * GIB
CROP_SUFFIX, TILES_SUFFIX = "fbcrop", "fbtiles"
HEAD_LENGTH, HEAD_CHECKSUM = "head.length", "head.checksum"
END_OF_SHARD = bytes(2 * tarfile.BLOCKSIZE)

_NAME_BYTES = 100
_BLANK = tarfile.TarInfo().tobuf(tarfile.GNU_FORMAT)
_BLANK_SUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])
_SHORT_HEADER = struct.Struct("<QH")
"""In a pack in place, a member starts with its size and that of its suffix, then the suffix."""

checksum = xxhash.xxh64_intdigest


def mismatch() -> BadMediaError:
    return BadMediaError("is damaged: it does not match its checksum")


def check_size(nbytes: int, most: int = MOST_RECORD_BYTES) -> None:
    if nbytes > most:
        raise BadMediaError(
            f"is too large: {format_size(nbytes)}, and the limit is {most // GIB} GiB"
        )


def tar_header(number: int, suffix: str, size: int) -> bytes:
    """Members are named by number, as dots in names confuse WebDataset."""
    name = f"{number:09d}.{suffix}"
    if len(encoded := name.encode("utf-8", "surrogateescape")) > _NAME_BYTES or size >= 8**11:
        member = tarfile.TarInfo(name)
        member.size = size
        return member.tobuf(tarfile.GNU_FORMAT, "utf-8")
    # tarfile takes ten times as long for the same bytes, with the GIL held.
    digits = b"%011o" % size
    total = _BLANK_SUM + sum(encoded) + sum(digits)
    middle = b"%b%b%b%06o" % (_BLANK[100:124], digits, _BLANK[135:148], total)
    return encoded.ljust(_NAME_BYTES, b"\0") + middle + _BLANK[154:]


def members_of(record: memoryview, *, in_place: bool) -> Iterator[tuple[str, int, int]]:
    """Yield the suffix, the start and the size of each member of a record."""
    try:
        if not in_place:
            with tarfile.open(fileobj=io.BytesIO(record), mode="r:", encoding="utf-8") as tar:
                yield from ((m.name.partition(".")[2], m.offset_data, m.size) for m in tar)
            return
        at = 0
        while at < len(record):
            size, suffix_size = _SHORT_HEADER.unpack_from(record, at)
            start = at + _SHORT_HEADER.size + suffix_size
            yield str(record[start - suffix_size : start], "utf-8", "surrogateescape"), start, size
            at = start + size
    except (tarfile.TarError, ValueError, struct.error):
        raise BadMediaError("is damaged: its tar headers cannot be read") from None


def bare_frame(shard: int, nbytes: int, *, in_place: bool = False) -> tuple[bytes, bytes]:
    """What comes before and after `nbytes` of records with no headers, to make them a tar."""
    suffix = "fbplaces" if in_place else "fbtokens"
    return tar_header(shard, suffix, nbytes), bytes(-nbytes % tarfile.BLOCKSIZE) + END_OF_SHARD


class Record:
    """A record under construction: the tar members of one sample, and its row of the index.

    With a `root`, the record is for a pack in place. Its members have short headers and no padding,
    and the pack keeps only a reference to each piece that is `Sourced`. Large members wait in the
    folder `scratch`.
    """

    def __init__(
        self, number: int, root: Location | None = None, scratch: Path | None = None
    ) -> None:
        self._number, self._root, self._scratch = number, root, scratch
        self.pieces: list[Any] = []
        """Each is bytes, or `Spilled`."""
        self._last: list[tuple[str, Spilled, str]] = []
        self.suits_tiles = False
        """Whether it has an image that would load much faster from tiles."""
        self.length = 0
        self.columns: dict[str, int] = {}
        self.lists: dict[str, Sequence[int]] = {}
        """The columns that have a row for each frame or tile."""
        self.losses: dict[str, str] = {}
        """What the sample loses, as `media.losses` words it, and the first part that does."""

    def add(self, suffix: str, *data: bytes | Spilled) -> int:
        """Append a member. Returns where its data starts in the record."""
        size = sum(map(len, data))
        if self._root is None:
            header, padding = tar_header(self._number, suffix, size), -size % tarfile.BLOCKSIZE
        else:
            header, padding = _SHORT_HEADER.pack(size, len(name := encode(suffix))) + name, 0
        start = self.length + len(header)
        self.pieces += header, *data, bytes(padding)
        self.length = start + size + padding
        check_size(self.length)
        return start

    def add_last(self, suffix: str, parts: Iterable[bytes], column: str) -> list[int]:
        """Keep a member for `finish`, which puts its start in `column`. Returns `edges`."""
        self._last.append((suffix, spilled := Spilled(parts, self._scratch), column))
        return spilled.edges

    def finish(self, has_head: bool) -> None:
        """Append the members that go last, after the head."""
        if has_head and HEAD_LENGTH not in self.columns:
            self.end_head()
        for suffix, spilled, column in self._last:
            self.columns[column] = self.add(suffix, spilled)

    def add_bare(self, data: bytes) -> None:
        """Append bytes with no tar header, for a shard that is one member."""
        self.pieces.append(data)
        self.length += len(data)
        check_size(self.length)

    def end_head(self) -> None:
        """Mark the end of what is read whole, apart from the videos and tiles."""
        self.columns |= {HEAD_LENGTH: self.length, HEAD_CHECKSUM: self.checksum_of(*self.pieces)}

    def kept(self) -> list[bytes]:
        """The pieces that go into the shard."""
        return self.pieces if self._root is None else kept_pieces(self.pieces, self._root)

    @staticmethod
    def checksum_of(*pieces: bytes | Spilled) -> int:
        state = xxhash.xxh64()
        for piece in streamed(pieces):
            state.update(piece)
        return state.intdigest()
