"""Hold a source that can be read only in order, so that packing can read it in mixed order.

The files have no names, so a kill leaves nothing. Samples are packed in the order of the hashes of
their keys, and each file takes one range of hashes. A file is closed once all of its entries have
been taken, so the spool shrinks as the pack grows, and the two together stay near the pack's size.
"""

import array
import os
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import xxhash

from forebay._system.atomic import writing
from forebay._system.remote import Location
from forebay._system.scratch_file import default_folder
from forebay.data.strings import encode

_FILE_BITS = 5


def scratch_folder(dest: Location | None) -> Path:
    """A local folder that exists, on the pack's own disk if the pack is local."""
    if not isinstance(dest, Path):
        return default_folder()
    return next(folder for folder in (dest, *dest.absolute().parents) if folder.is_dir())


class Spool:
    """Numbered entries in temporary files. One thread adds them all, and then any may read."""

    def __init__(self, dest: Location | None) -> None:
        self._files: dict[int, IO[bytes]] = {}
        self._folder = scratch_folder(dest)
        self._entries = array.array("q")  # For each: its file, its offset and its size.
        self._left = [0] * (1 << _FILE_BITS)
        self._ends = [0] * (1 << _FILE_BITS)
        self._lock = threading.Lock()

    def add(self, key: str, pieces: Iterable[bytes | memoryview]) -> int:
        number = xxhash.xxh3_64_intdigest(encode(key)) >> (64 - _FILE_BITS)
        if number not in self._files:
            with writing(self._folder):
                self._files[number] = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        file = self._files[number]
        start = self._ends[number]
        for data in pieces:
            piece = memoryview(data)
            self._ends[number] += piece.nbytes
            with writing(self._folder):
                while piece:
                    piece = piece[file.write(piece) :]
        self._entries.extend((number, start, self._ends[number] - start))
        self._left[number] += 1
        return len(self._entries) // 3 - 1

    def read(self, entry: int, offset: int, out: memoryview) -> int:
        """Fill `out` from this far into an entry. Returns the bytes read: fewer at its end."""
        number, start, size = self._entries[3 * entry : 3 * entry + 3]
        out, done = out[: max(size - offset, 0)], 0
        while done < len(out):
            done += os.preadv(self._files[number].fileno(), [out[done:]], start + offset + done)
        return done

    def peek(self, entry: int) -> bytearray:
        """Read all of an entry, and keep it."""
        self.read(entry, 0, memoryview(data := bytearray(self._entries[3 * entry + 2])))
        return data

    def take(self, entry: int) -> bytearray:
        """Read an entry for the last time."""
        number, data = self._entries[3 * entry], self.peek(entry)
        with self._lock:
            self._left[number] -= 1
            if not self._left[number]:
                self._files.pop(number).close()
        return data

    def __del__(self) -> None:
        for file in self._files.values():
            file.close()
