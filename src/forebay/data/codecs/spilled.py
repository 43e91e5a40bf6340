"""A part of a record that is too large to keep in memory until its shard is written."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

from forebay._system.atomic import writing
from forebay._system.sizes import MIB

_MOST_IN_MEMORY, _READ_BYTES = 8 * MIB, MIB


class Spilled:
    """Bytes that move to a file with no name in `folder`, once there are many of them."""

    def __init__(self, parts: Iterable[bytes], folder: Path | None) -> None:
        place = folder or Path(tempfile.gettempdir())
        self._file = file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY, dir=str(place))  # noqa: SIM115
        weakref.finalize(self, file.close)
        self.edges = [0]
        """Where each part starts, and where the last one stops."""
        for part in parts:
            with writing(place):
                self.edges.append(self.edges[-1] + file.write(part))

    def __len__(self) -> int:
        return self.edges[-1]

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        while part := self._file.read(_READ_BYTES):
            yield part


def streamed(pieces: Iterable[bytes | Spilled]) -> Iterator[bytes]:
    for piece in pieces:
        yield from piece if isinstance(piece, Spilled) else (piece,)
