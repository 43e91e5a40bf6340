"""Splice many whole records of a local pack in place in one call, without the GIL.

From Python, a record's two reads cost several times as much as their bytes do. The kernel takes the
usual case: a span that is exactly one record, whose references are plain bytes of local files. It
raises nothing. Whatever is unusual or fails is left to `SplicedFile.read`, which is also the
reference for its tests.

The table of references is not compared with its own checksum here. Every number in it is checked
against the buffers, and the record that comes out has a checksum too.
"""

import contextlib
import os
import sys
import threading

import numpy as np
from numba import types

from forebay._simd import load_little
from forebay._system.arrays import Array, Bytes
from forebay._system.jit import inline, leaf
from forebay._system.many_reads import pread
from forebay._system.reading import DIRECT, PAGE, File
from forebay._system.sizes import KIB
from forebay.data.codecs.references import HEADER, ROW
from forebay.data.files.origin import Coding
from forebay.media.checksums import xxh64

FEW_KEPT_BYTES = 64 * KIB
"""The most kept bytes of one record that are read at once."""

# What became of a record. One with a reference that must be inflated is `_ENCODED`.
_LEFT, _DONE, _ENCODED = range(3)
_PLAIN, _WHOLE = int(Coding.PLAIN), int(Coding.WHOLE)
_HEADER_BYTES, _ROW_BYTES = HEADER.size, ROW.size
_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
_NO_READ_AHEAD = os.POSIX_FADV_RANDOM if sys.platform == "linux" else 0
_SEEK_END, _SLASH, _DOT = os.SEEK_END, *b"/."

_open = types.ExternalFunction("open", types.intc(types.uintp, types.intc))
_close = types.ExternalFunction("close", types.intc(types.intc))
_lseek = types.ExternalFunction("lseek", types.int64(types.intc, types.int64, types.intc))
_memcpy = types.ExternalFunction("memcpy", types.uintp(types.uintp, types.uintp, types.uintp))
_advise = types.ExternalFunction(
    "posix_fadvise", types.intc(types.intc, types.int64, types.int64, types.intc)
)


class HeldFiles:
    """The first files that a reader opens. None is ever replaced, so the kernel needs no lock."""

    def __init__(self, most: int) -> None:
        self.table = np.full((max(most, 1), 3), -1, np.int64)
        """A row has a key, a descriptor, and one for direct reads. Unused rows have the key -1."""
        self._files: dict[int, File] = {}
        self._lock = threading.Lock()

    def offer(self, key: int, file: File) -> None:
        with self._lock:
            if key not in self._files and (row := len(self._files)) < len(self.table):
                self._files[key], self.table[row, 1] = file, file.descriptor
                with contextlib.suppress(OSError):  # Not every file system has direct reads.
                    self.table[row, 2] = file.direct_descriptor() if DIRECT else -1
                self.table[row, 0] = key  # The key comes last, since it makes the row valid.


@leaf
def name_key(name: Bytes) -> int:
    return np.int64(xxh64(name) >> np.uint64(1))  # type: ignore[return-value]


@inline
def _address(data: Bytes) -> int:
    """The address as a signed integer, since numba adds mixed integers as floats."""
    return np.int64(data.ctypes.data)  # type: ignore[return-value]


@inline
def _number(data: Bytes, at: int, width: int) -> int:
    """The little-endian integer of `width` bytes at `at`. Eight bytes must follow `at`."""
    return np.int64(load_little(data, at) & ~np.uint64(0) >> np.uint64(64 - 8 * width))  # type: ignore[return-value]


@inline
def _item(column: Bytes, samples: int, index: int) -> int:
    """An item of a column that is given as bytes, so that one kernel serves all dtypes."""
    width, value = len(column) // samples, 0
    for byte in range(width):
        value |= np.int64(column[index * width + byte]) << 8 * byte  # type: ignore[assignment]
    return value


@inline
def _held(table: Array, key: int, is_direct: bool) -> int:
    for row in range(len(table)):
        if table[row, 0] == key:
            return table[row, 1 + is_direct]  # type: ignore[no-any-return]
    return -1


@leaf
def _read(descriptor: int, offset: int, length: int, to: int, pages: Bytes) -> bool:
    """Read to the address `to`. If there are `pages`, the read is direct and goes through them."""
    if not len(pages):
        return pread(descriptor, to, length, offset) == length  # type: ignore[no-any-return]
    while length:
        lead, address = offset % PAGE, _address(pages)
        count = min(length, len(pages) - lead)
        whole_pages = -(-(lead + count) // PAGE) * PAGE
        if pread(descriptor, address, whole_pages, offset - lead) < lead + count:
            return False
        _memcpy(to, address + lead, count)
        offset, length, to = offset + count, length - count, to + count
    return True


@inline
def _open_under(root: Bytes, name: Bytes, path: Bytes, is_direct: bool) -> int:
    """Open a file, unless its name has anything that might lead out of the root."""
    if not len(name) or name[0] == _SLASH or len(root) + len(name) >= len(path):
        return -1
    for at in range(len(name)):
        if not name[at] or (at and name[at] == _DOT and name[at - 1] == _DOT):
            return -1
        path[len(root) + at] = name[at]
    _memcpy(path.ctypes.data, root.ctypes.data, len(root))
    path[len(root) + len(name)] = 0
    return _open(path.ctypes.data, _FLAGS | DIRECT * is_direct)  # type: ignore[no-any-return]


@inline
def _splice(
    kept: Bytes, nbytes: int, out: Bytes, sources: Array, root: Bytes, path: Bytes, pages: Bytes
) -> int:
    """Make a record from the first `nbytes` of `kept` and from the files that they name."""
    count, table_bytes, is_direct = _number(kept, 4, 4), _number(kept, 8, 4), len(pages) > 0
    if not _HEADER_BYTES + count * _ROW_BYTES <= table_bytes <= nbytes:
        return _LEFT
    at, taken, to = 0, table_bytes, _address(out)
    for row in range(_HEADER_BYTES, _HEADER_BYTES + count * _ROW_BYTES, _ROW_BYTES):
        # These are the fields of a `Reference`, at their offsets in `ROW`.
        start, offset = _number(kept, row, 8), _number(kept, row + 16, 8)
        length, name_start = _number(kept, row + 24, 4), _number(kept, row + 36, 4)
        name_stop, coding = name_start + _number(kept, row + 40, 2), kept[row + 44]
        if coding != _PLAIN and coding != _WHOLE:
            return _ENCODED
        if not at <= start <= len(out) - length or taken + start - at > nbytes:
            return _LEFT
        if name_stop > table_bytes or not 0 <= offset < 1 << 62:
            return _LEFT
        _memcpy(to + at, _address(kept) + taken, start - at)
        at, taken, name = start + length, taken + start - at, kept[name_start:name_stop]
        descriptor = -1 if coding == _WHOLE else _held(sources, name_key(name), is_direct)
        # A file of many values is opened for one read only if no more files can be held.
        is_opened = descriptor < 0 and (coding == _WHOLE or sources[-1, 0] >= 0)
        if is_opened:
            descriptor = _open_under(root, name, path, is_direct)
        if descriptor < 0:
            return _LEFT
        if _NO_READ_AHEAD and is_opened and coding == _PLAIN:
            _advise(descriptor, 0, 0, _NO_READ_AHEAD)
        is_sound = coding == _PLAIN or _lseek(descriptor, 0, _SEEK_END) == length
        is_sound = is_sound and _read(descriptor, offset, length, to + start, pages)
        if is_opened:
            _close(descriptor)
        if not is_sound:
            return _LEFT
    if nbytes - taken != len(out) - at:
        return _LEFT
    _memcpy(to + at, _address(kept) + taken, nbytes - taken)
    return _DONE


@leaf
def splice_many(
    starts: Array,
    columns: tuple[Bytes, ...],
    shards: Array,
    sources: Array,
    root: Bytes,
    buffer: Bytes,
    file: int,
    hot_bytes: int,
    spans: Array,
    memory: Bytes,
    done: Array,
) -> tuple[int, int, bool]:
    """Read the spans of `file`, which are rows as for `read_many`, and mark them as `done`.

    `columns` are the index's stored, shard, offset, kept and length. `shards` and `sources` are
    tables of `HeldFiles`, and `buffer` is whole pages. Returns the bytes that were read through
    the page cache and past it, and whether any record has a reference to inflate.
    """
    stored, numbers, offsets, kept_bytes, lengths = columns
    samples, cached, uncached, is_encoded = len(starts) - 1, 0, 0, False
    # The path follows the kept bytes, so that `_number` may look past their end.
    kept, path = buffer[: FEW_KEPT_BYTES + PAGE], buffer[FEW_KEPT_BYTES : FEW_KEPT_BYTES + PAGE]
    for at in range(len(spans)):
        offset, length = spans[at, 1], spans[at, 2]
        position, after = 0, samples
        while position + 1 < after:
            middle = (position + after) // 2
            position, after = (middle, after) if starts[middle] <= offset else (position, middle)
        index, is_direct = _item(stored, samples, position), offset + length > hot_bytes
        if spans[at, 0] != file or offset != starts[position] or not 0 <= index < samples:
            continue
        out, nbytes = memory[spans[at, 3] :][:length], _item(kept_bytes, samples, index)
        if len(out) != _item(lengths, samples, index) or not 0 < nbytes <= FEW_KEPT_BYTES:
            continue
        pages = buffer[FEW_KEPT_BYTES + PAGE : len(buffer) * is_direct]
        shard = _held(shards, _item(numbers, samples, index), is_direct)
        to = _address(kept)
        if shard >= 0 and _read(shard, _item(offsets, samples, index), nbytes, to, pages):
            outcome = _splice(kept, nbytes, out, sources, root, path, pages)
            is_encoded |= outcome == _ENCODED
            if outcome == _DONE:
                done[at] = True
                cached, uncached = cached + length * (not is_direct), uncached + length * is_direct
    return cached, uncached, is_encoded
