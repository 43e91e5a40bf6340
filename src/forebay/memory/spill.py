"""The disk tier: pieces of one file with no name, each tensor's with a checksum.

Direct I/O needs whole pages, and a tensor starts anywhere. So its whole pages are written in
place, and its two partial ends are copied to a page or two. It is read back to the same offset in
a page, its *lead*.
"""

import math
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash

from forebay._system.arrays import Bytes, allocate
from forebay._system.reading import PAGE
from forebay._system.scratch_file import ScratchFile, default_folder, is_in_memory
from forebay._system.sizes import KIB, format_size, round_up
from forebay._system.terminal import warn
from forebay.errors import BudgetError, DataError, StorageError

COPIED_BYTES = 128 * KIB
"""Less than this goes through a copy, and so has no lead to keep."""


@dataclass(frozen=True)
class Spilled:
    """Where some bytes are in the spill file, and their checksum."""

    pieces: list[tuple[int, int]]
    """Offsets and lengths."""
    lead: int
    checksum: int


class DiskLimitError(BudgetError):
    """The spill file would pass `disk=`."""


class Spill:
    """Writes bytes to the spill file and reads them back, reusing freed pieces."""

    def __init__(self, folder: Path | None, limit: int | None) -> None:
        self.limit, self.used, self._folder = limit, 0, folder
        self._file: ScratchFile | None = None
        self._lock = threading.RLock()
        # A finalizer may release pieces in the middle of a claim, so they wait here.
        self._released: deque[tuple[int, int]] = deque()
        self._end = 0
        self._stops: dict[int, int] = {}
        self._starts: dict[int, int] = {}
        """The free pieces, by their starts and by their stops."""

    def _claim(self, nbytes: int) -> list[tuple[int, int]]:
        with self._lock:
            if self.used + nbytes > (math.inf if self.limit is None else self.limit):
                raise DiskLimitError(f"disk= allows {format_size(self.limit or 0)}")
            if self._file is None:
                self._folder = folder = self._folder or default_folder()
                if is_in_memory(folder):
                    warn(f"{folder} is in RAM, so spilling there saves none. Pass spill_dir=.")
                self._file = ScratchFile(folder)
            self.used += nbytes
            self._join_released()
            pieces = []
            while nbytes and self._stops:
                start, stop = self._stops.popitem()
                del self._starts[stop]
                pieces.append((start, taken := min(stop - start, nbytes)))
                nbytes -= taken
                if start + taken < stop:
                    self._stops[start + taken], self._starts[stop] = stop, start + taken
            if nbytes:
                pieces.append((self._end, nbytes))
                self._end += nbytes
            return pieces

    def release(self, pieces: list[tuple[int, int]]) -> None:
        with self._lock:
            self._released.extend(pieces)
            self.used -= sum(length for _, length in pieces)

    def _join_released(self) -> None:
        while self._released:
            start, length = self._released.popleft()
            stop = start + length
            if start in self._starts:
                del self._stops[start := self._starts.pop(start)]
            if stop in self._stops:
                del self._starts[stop := self._stops.pop(stop)]
            self._stops[start], self._starts[stop] = stop, start

    def write(self, data: Bytes) -> Spilled:
        lead, pieces = data.ctypes.data % PAGE if len(data) >= COPIED_BYTES else 0, []
        head, middle, tail, ends = _cut(data, lead)
        ends[: len(head)], ends[len(head) : len(head) + len(tail)] = head, tail
        try:
            pieces = self._claim(len(middle) + len(ends))
            self._transfer(pieces, [middle, ends], writes=True)
        except BaseException as error:
            self.release(pieces)
            if not isinstance(error, OSError):
                raise
            raise StorageError(
                f"Could not spill {format_size(len(data))} to {self._folder}: {error.strerror}. "
                "No tensor was lost.\nMake room there, or pass another spill_dir=."
            ) from error
        return Spilled(pieces, lead, xxhash.xxh3_64_intdigest(data.data))

    def read(self, spilled: Spilled, out: Bytes) -> None:
        """Read into `out`, which must have the same lead as the data that was written."""
        head, middle, tail, ends = _cut(out, spilled.lead)
        try:
            self._transfer(spilled.pieces, [middle, ends], writes=False)
        except OSError as error:
            raise DataError(
                f"Could not read a tensor back from {self._folder}: {error}."
            ) from error
        head[:], tail[:] = ends[: len(head)], ends[len(head) : len(head) + len(tail)]
        if xxhash.xxh3_64_intdigest(out.data) != spilled.checksum:
            raise DataError(
                f"A tensor came back changed from {self._folder}: it does not match its checksum.\n"
                "That disk is failing. Pass another spill_dir=."
            )

    def _transfer(
        self, pieces: list[tuple[int, int]], arrays: list[Bytes], *, writes: bool
    ) -> None:
        assert self._file is not None
        for offset, part in _matched(pieces, arrays):
            self._file.transfer(offset, part, writes=writes)

    def close(self) -> None:
        self._file = None


def _cut(data: Bytes, lead: int) -> tuple[Bytes, Bytes, Bytes, Bytes]:
    """The head, the whole pages, the tail, and fresh pages for the head and the tail."""
    start = -lead % PAGE if len(data) >= COPIED_BYTES else len(data)
    stop = start + (len(data) - start) // PAGE * PAGE
    ends = allocate(round_up(len(data) - (stop - start), PAGE))
    return data[:start], data[start:stop], data[stop:], ends


def _matched(pieces: list[tuple[int, int]], arrays: list[Bytes]) -> Iterator[tuple[int, Bytes]]:
    coming, offset, room = iter(pieces), 0, 0
    for array in arrays:
        while len(array):
            offset, room = (offset, room) if room else next(coming)
            yield offset, (part := array[:room])
            array, offset, room = array[len(part) :], offset + len(part), room - len(part)
