"""The records of a pack in place, presented as one file that does not exist.

The records lie in that file in their stored order. A read takes the kept bytes of each record that
it touches, and then all that they refer to, so that neighbours in the source are read together.

One read may cover many samples, and one bad file must not spoil the rest. So what cannot be read
comes back as zeros, which fail their checksum. `read_again` then finds the cause for that sample.
"""

import bisect
import contextlib
import functools
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.reading import PAGE, File
from forebay.data.codecs.record import mismatch
from forebay.data.codecs.references import HEADER, KEPT, ROW, Reference, short_checksum
from forebay.data.files.origin import may_leave
from forebay.data.stores.protocol import Readable, cut_short, unreadable
from forebay.data.stores.sharded import ShardFiles
from forebay.data.stores.source_files import (
    BUFFER_BYTES,
    ChangedError,
    SourceFiles,
    SourceRoot,
    Wanted,
    most_open,
    read_part,
    thread_pages,
)
from forebay.data.stores.whole_records import FEW_KEPT_BYTES, HeldFiles, splice_many
from forebay.media.images import BadMediaError

# What a damaged table of references raises.
_UNREADABLE = (OSError, BadMediaError, ValueError, struct.error)

ReadMany = Callable[[int, int, Array, Bytes, Array], tuple[int, int, bool]]
"""`splice_many`, from its argument `file` on."""


class SourceFileError(BadMediaError):
    """A sample cannot be read because of its source file, and the pack itself is sound."""

    def __init__(self, file: str, problem: str, remedy: str) -> None:
        super().__init__(f"needs the file {file}, which {problem}")
        self.file, self.remedy = file, remedy


@dataclass(frozen=True, eq=False)
class Layout:
    """Where each record is. Codecs hold this and not their store, to avoid a reference cycle."""

    shards: ShardFiles
    root: SourceRoot
    columns: dict[str, Array]
    starts: Array
    """Where each record starts in the spliced file, in stored order, and then that file's size."""


def _open_shard(shards: ShardFiles, held: HeldFiles | None, number: int) -> Readable:
    (file := shards.open(number)).stop_read_ahead()
    if held and isinstance(file, File):
        held.offer(number, file)
    return file


def _read_kept(file: Readable, offset: int, length: int, cached: bool) -> memoryview:
    if offset + length > file.size:
        raise cut_short()
    return read_part(file, offset, length, cached)


@dataclass(frozen=True)
class _InShard:
    """Bytes of a shard that are read when they are sliced."""

    file: Readable
    offset: int
    cached: bool

    def __getitem__(self, part: slice) -> memoryview:
        offset, length = self.offset + part.start, part.stop - part.start
        return memoryview(bytes(_read_kept(self.file, offset, length, self.cached)))


def _name_and_detail(reference: Reference, table: memoryview) -> tuple[str, bytes]:
    middle = reference.name_start + reference.name_length
    name = str(table[reference.name_start : middle], "utf-8", "surrogateescape")
    if "\0" in name or may_leave(name) or reference.offset >= 1 << 62:  # A checksum can be forged.
        raise mismatch()
    return name, bytes(table[middle : middle + reference.detail_length])


def _splice(kept: memoryview | _InShard, start: int, out: memoryview) -> list[Wanted]:
    """Copy the kept bytes of a record from `start` on. Return what the source must add to them."""
    _, count, table_bytes = HEADER.unpack(kept[0 : HEADER.size])
    table, stop, first = kept[0:table_bytes], start + len(out), 0
    if start:
        rows = range(HEADER.size, HEADER.size + count * ROW.size, ROW.size)
        after = bisect.bisect_right(rows, start, key=lambda row: ROW.unpack_from(table, row)[0])
        first = max(after - 1, 0)
    # `shift` leads from a place in the record to the same byte among the kept ones.
    wanted, at, shift = [], start, table_bytes
    for row in range(first, count):
        reference = Reference._make(ROW.unpack_from(table, HEADER.size + row * ROW.size))
        begin, end = reference.start, reference.start + reference.length
        if begin >= stop:
            break
        if at < begin:
            out[at - start : begin - start] = kept[at + shift : begin + shift]
            at = begin
        if at < end:
            name, detail = _name_and_detail(reference, table)
            wanted.append(
                Wanted(name, reference, detail, out[at - start : end - start], at - begin)
            )
            at = end
        shift = table_bytes + reference.kept_before - end
    if at < stop:
        out[at - start :] = kept[at + shift : stop + shift]
    return wanted


def _checked(kept: memoryview) -> memoryview:
    if short_checksum(kept[4:]) != HEADER.unpack_from(kept)[0]:
        raise mismatch()
    return kept


def _as_bytes(column: Array) -> Bytes:
    data = np.ascontiguousarray(column).view(np.uint8)
    data.flags.writeable = False  # The kernel takes a tuple of one type.
    return data


def _clear(out: memoryview) -> None:
    np.frombuffer(out, np.uint8).fill(0)


class SplicedFile:
    """All records of a pack in place, with the methods of a `File`."""

    def __init__(self, layout: Layout) -> None:
        self._starts, self.size = layout.starts.data, layout.starts.item(-1)
        self._columns = [layout.columns[name] for name in ("shard", "offset", KEPT, "length")]
        self._layout, self._stored = layout, layout.columns["stored"]
        self._open_files(None, None)

    def _open_files(self, shards: HeldFiles | None, sources: HeldFiles | None) -> None:
        opener = functools.partial(_open_shard, self._layout.shards, shards)
        self._shard = functools.lru_cache(most_open())(opener)
        self._source = SourceFiles(self._layout.root, sources)

    def many_reader(self) -> ReadMany | None:
        """Return `splice_many` for this file, if it is local. The result holds its files open."""
        layout, folder = self._layout, self._layout.root.folder
        if not (isinstance(folder, Path) and isinstance(layout.shards.folder, Path)):
            return None
        held = HeldFiles(most_open()), HeldFiles(most_open())
        self._open_files(*held)
        columns = tuple(map(_as_bytes, [self._stored, *self._columns]))
        root = np.frombuffer(os.fsencode(f"{folder}/"), np.uint8)
        return lambda *arguments: splice_many(
            layout.starts, columns, held[0].table, held[1].table, root, thread_pages(), *arguments
        )

    def _records(self, start: int, stop: int) -> Iterator[tuple[int, int, int, int, int]]:
        """Yield the start, shard, offset, kept bytes and length of each record in a range."""
        (shards, offsets, kept, lengths), starts = self._columns, self._starts
        position, stop = bisect.bisect_right(starts, start) - 1, min(stop, self.size)
        while (first := starts[position]) < stop:
            index, position = self._stored.item(position), position + 1
            if first + (length := lengths.item(index)) > start:
                yield first, shards.item(index), offsets.item(index), kept.item(index), length

    def _read(self, offset: int, out: memoryview, cached: bool) -> int:
        records, wanted = list(self._records(offset, offset + len(out))), []
        held, held_shard, held_at = out[:0], -1, 0
        for number, (first, shard, at, nbytes, length) in enumerate(records):
            skip = offset - first if first < offset else 0
            part = out[first + skip - offset : first + length - offset]
            try:
                if len(part) < length and nbytes > FEW_KEPT_BYTES:  # Read just what it needs.
                    held_shard = -1  # The buffer of `held` is used again.
                    wanted += _splice(_InShard(self._shard(shard), at, cached), skip, part)
                    continue
                if shard != held_shard or not held_at <= at <= held_at + len(held) - nbytes:
                    file, together, held_shard = self._shard(shard), nbytes, -1
                    if number + 1 < len(records):
                        together = max(min(_kept_together(records, number), file.size - at), nbytes)
                    held, held_shard, held_at = _read_kept(file, at, together, cached), shard, at
                wanted += _splice(_checked(held[at - held_at : at - held_at + nbytes]), skip, part)
            except _UNREADABLE:
                _clear(part)
        for item, _ in self._source.fill(wanted, cached=cached):
            _clear(item.out)
        return max(min(len(out), self.size - offset), 0)

    def read(self, offset: int, out: memoryview) -> int:
        return self._read(offset, out, True)

    def read_uncached(self, offset: int, length: int, pages: memoryview) -> int:
        return self._read(offset, pages[offset % PAGE : offset % PAGE + length], False)

    def read_again(self, index: int, start: int, out: memoryview) -> None:
        """Read part of a record that failed its checksum, and raise what is wrong with it."""
        shard, at, nbytes, _ = (column.item(index) for column in self._columns)
        try:
            kept = _checked(_InShard(self._shard(shard), at, False)[0:nbytes])
            wanted = _splice(kept, start, out)
        except OSError as error:
            raise unreadable(error) from None
        except (ValueError, struct.error):
            raise mismatch() from None
        failures = self._source.fill(wanted, cached=False)
        for item in wanted:
            is_whole = len(item.out) == item.reference.length
            if is_whole and short_checksum(item.out) != item.reference.checksum:
                failures.append((item, ChangedError()))
        if failures:
            raise self._blame(failures[0][0].name, failures[0][1])

    def _blame(self, name: str, error: Exception) -> SourceFileError:
        file = str(self._source.root.file(name))
        update = "pack it again with update=True"
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            remedy = f"If the source has moved, open the pack with root=. Otherwise {update}"
            return SourceFileError(file, "does not exist", remedy)
        if isinstance(error, OSError):
            remedy = "Check that you may read the file"
            return SourceFileError(file, f"cannot be read: {error.strerror}", remedy)
        remedy = f"Put the source back as it was, or {update}"
        return SourceFileError(file, "has changed since it was packed", remedy)

    def stop_read_ahead(self) -> None:
        """The shards and the source's shared files are opened with no read-ahead."""

    def drop(self, start: int, stop: int) -> None:
        for _, shard, at, nbytes, _ in self._records(start, stop):
            with contextlib.suppress(*_UNREADABLE):  # The next read of the record reports it.
                kept = _InShard(self._shard(shard), at, True)
                _, count, table_bytes = HEADER.unpack(kept[0 : HEADER.size])
                table = kept[0 : min(table_bytes, nbytes)]
                kept.file.drop(at, at + nbytes)
                for row in ROW.iter_unpack(table[HEADER.size :][: count * ROW.size]):
                    reference = Reference._make(row)
                    self._source.drop(_name_and_detail(reference, table)[0], reference)


def _kept_together(records: list[tuple[int, int, int, int, int]], first: int) -> int:
    """How many bytes to read for the records from `first` on that are adjacent in their shard."""
    _, shard, start, total, _ = records[first]
    for number in range(first + 1, len(records)):
        _, other, at, nbytes, _ = records[number]
        if (other, at) != (shard, start + total) or total + nbytes > BUFFER_BYTES:
            break
        total += nbytes
    return total
