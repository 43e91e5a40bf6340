"""Read one file of delimited text as chunks."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from forebay._system.arrays import Array
from forebay._system.sizes import KIB
from forebay._system.terminal import count, some
from forebay.data.tables import cells
from forebay.data.tables.bad_rows import OR_SKIP, Skipped
from forebay.data.tables.chunk import Chunk
from forebay.data.tables.files import TableFile
from forebay.data.tables.heading import Heading, by_name, check_width, column_key, read_heading
from forebay.data.tables.records import MOST_RECORD_BYTES, RecordBlock, blocks, unclosed_quote
from forebay.data.tables.rows import SEPARATORS, split_rows
from forebay.errors import DataError

_HEAD_BYTES, _HEAD_LINES = 128 * KIB, 8
# Arrow's own allocator keeps several megabytes for each size of block.
_POOL = pa.system_memory_pool()
# Files that are joined end to end bring their byte order marks along.
_AROUND_A_NAME = '\ufeff" \t'
_QUOTED = re.compile(rb'(?<![^,;|\t\r\n"])"[^"]*"?')


class Delimited:
    """Reads one text file. `known` are expected column names. Ignored lines go in `notes`."""

    def __init__(
        self,
        part: TableFile,
        known: Sequence[str],
        chunk_bytes: int,
        notes: dict[str, None],
        skipped: Skipped,
    ) -> None:
        self._skipped, self._skipped_lines = skipped, set[int]()
        self._part, self._name, self._chunk_bytes, self._notes = part, part.name, chunk_bytes, notes
        self.heading = _heading(part, known)
        self._marks, self._guessed = self.heading.marks, self.heading.guessed
        self._noted: set[str] = set()
        for line, row in self.heading.titles:
            note = f"{part.name}, line {line} is not a row, and is ignored: {row[0]!r:.60}"
            notes[note] = None

    def positions(
        self, schema: list[str], wanted: list[str], optional: Sequence[str]
    ) -> dict[str, int]:
        """Locate the `wanted` columns: by name if there is a header, or else as in `schema`."""
        heading, outside = self.heading, list(self._part.partition)
        schema = [name for name in schema if name not in outside]
        unnamed = schema == [f"column{at + 1}" for at in range(len(schema))]
        if heading.header and not unnamed:
            return by_name(self._name, heading.header, wanted, [*optional, *outside])
        for order in (schema, [name for name in schema if name not in optional[:1]]):
            if heading.filled <= len(order) <= heading.width:
                return {name: order.index(name) for name in wanted if name in order}
        raise DataError(
            f"{self._name} has {count(heading.width, 'column')} and no header, where "
            f"{len(schema)} are expected: {some(schema, shown=8)}.\n"
            "Check its separator, or add a header."
        )

    def chunks(self, positions: dict[str, int], *, every_row: bool) -> Iterator[Chunk]:
        """With `every_row`, keep rows of empty cells, so that results line up with the input.

        Empty rows at the end of the file are a spreadsheet's padding, and are always dropped.
        """
        next_line, waiting = self.heading.first_line, list[Array]()
        for block, lines, columns in self._read(sorted({*positions.values()} or {0})):
            guessed = self._guessed.intersection(columns)
            if any(cells.may_need_other_mark(columns[at], self._marks[at]) for at in guessed):
                self._settle_marks()
            chunk = Chunk(
                {name: columns[at] for name, at in positions.items()},
                {name: self._marks[at] for name, at in positions.items()},
                f"{self._name}, line",
                lines,
                functools.partial(self._cells, block),
            )
            if self.heading.width == 1:
                chunk, next_line = _with_empty_rows(chunk, block, next_line)
            else:
                chunk = self._without_headers(chunk)
                if every_row:
                    empty = block.empty[block.empty >= self.heading.below]
                    if len(chunk):
                        yield from (_at_lines(chunk, lines) for lines in waiting if len(lines))
                        inside, waiting = empty < chunk.places[-1], []
                        chunk = _at_lines(chunk, np.union1d(chunk.places, empty[inside]))
                        empty = empty[~inside]
                    waiting.append(empty)
            if len(chunk):
                yield chunk

    def _note(self, line: int, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._notes[f"{self._name}, line {line:,} {text}"] = None

    def _cells(self, block: RecordBlock, line: int) -> list[str]:
        text = block.text(int(np.searchsorted(block.lines, line))).lstrip("\ufeff")
        return next((row for _, row in split_rows(text, self.heading.separator)), [])

    def _read(self, positions: list[int]) -> Iterator[tuple[RecordBlock, Array, dict[int, Any]]]:
        heading = self.heading
        positions = sorted({*positions, *range(heading.named, heading.width)})
        numbered = [str(at) for at in range(heading.width)]
        options = {
            "memory_pool": _POOL,
            "read_options": pa.csv.ReadOptions(
                column_names=numbered, use_threads=False, block_size=1 << 30
            ),
            # Only titles, headers and skipped rows get here with another number of cells.
            "parse_options": pa.csv.ParseOptions(
                delimiter=heading.separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "skip",
            ),
            "convert_options": pa.csv.ConvertOptions(
                column_types=dict.fromkeys(numbered, pa.string()),
                include_columns=[numbered[at] for at in positions],
            ),
        }
        with self._part.open() as file:
            for block in blocks(file, self._name, heading.separator, self._chunk_bytes):
                columns = [pa.array([], pa.string())] * len(positions)
                if len(lines := self._data_lines(block)):
                    read = pa.csv.read_csv(pa.py_buffer(block.data), **options)
                    columns = [c.combine_chunks(_POOL)[-len(lines) :] for c in read.columns]
                for at in range(len(positions) - (heading.width - heading.named), len(positions)):
                    if not (kept := self._are_empty(columns[at], lines)).all():
                        lines, columns = lines[kept], [column.filter(kept) for column in columns]
                yield block, lines, dict(zip(positions, columns, strict=True))

    def _are_empty(self, column: Any, lines: Array) -> Array:
        empty: Array = pc.equal(cells.as_text(column), "").to_numpy(zero_copy_only=False)
        for line in lines[~empty].tolist():
            self._skip(
                line,
                f"has more cells than the header's {self.heading.named}.\n"
                "Fix the line, or add the name that the header lacks.",
            )
        return empty

    def _data_lines(self, block: RecordBlock) -> Array:
        if len(block.lines):
            _decoded(block.data.data, self._name, int(block.lines[0]))
        for row in np.flatnonzero(block.joined).tolist():
            self._check_joined(block.text(row), int(block.lines[row]))
        heading, is_data = self.heading, block.lines >= self.heading.first_line
        ragged = is_data & (block.widths != heading.width)
        for line, width in zip(block.lines[ragged], block.widths[ragged], strict=True):
            self._skip(
                int(line),
                f"has {count(int(width), 'cell')}, and other rows have {heading.width}.\n"
                f"Fix or delete the line. A cell that holds {heading.separator!r} needs quotation "
                "marks.",
            )
        lines: Array = block.lines[is_data & ~ragged]
        return lines

    def _skip(self, line: int, problem: str) -> None:
        location = f"{self._name}, line {line:,}"
        if not self._skipped.is_allowed:
            raise DataError(f"{location} {problem} {OR_SKIP}")
        if line not in self._skipped_lines:  # A search for decimal marks reads the lines again.
            self._skipped_lines.add(line)
            self._skipped.add(location, DataError(f"{location} {problem}"))

    def _check_joined(self, text: str, line: int) -> None:
        """Raise or add a note where quotation marks join lines that could each be a full row.

        A postal address can look like that, but its lines do not have numbers in the same columns.
        """
        separator = self.heading.separator
        rows = [row.split(separator) for row in text.replace("\r", "\n").split("\n") if row.strip()]
        alike = False
        for column in zip(*rows, strict=False):
            values = cells.as_numbers(pa.array(column), cells.decimal_mark(list(column)))
            if np.isfinite(values).any() and not any('"' in cell for cell in column):
                if np.isinf(values).any() and separator != "\t":
                    return
                alike = True
        if len(rows[0]) > 1 and (alike or len(rows) > 3 or separator == "\t"):
            raise DataError(
                f"{self._name}, line {line:,}: a quotation mark joins {len(rows):,} lines into one "
                'row, though each is a whole row.\nPut the cell in quotation marks, with " as "". '
                "If the lines are one cell, save the table as Parquet."
            )
        self._note(line, "has a quotation mark that joins lines which could each be a row.")

    def _without_headers(self, chunk: Chunk) -> Chunk:
        """Drop repeats of the header, which concatenated files have."""
        header = self.heading.header or []
        if not any(name and not name.isdecimal() for name in header) or not chunk.columns:
            return chunk
        names, rows = pc.utf8_lower(pa.array(header)), np.arange(len(chunk))
        for column in chunk.columns.values():
            column = column if len(rows) == len(chunk) else column.take(rows)
            is_name = pc.is_in(pc.utf8_lower(pc.utf8_trim(column, _AROUND_A_NAME)), names)
            if not len(rows := rows[is_name.to_numpy(zero_copy_only=False)]):
                return chunk
        keys, kept = list(map(column_key, header)), np.ones(len(chunk), bool)
        for row in rows.tolist():
            if (row_keys := list(map(column_key, chunk.row(row)))) == keys:
                kept[row] = False
                self._note(chunk.places[row], "repeats the header. Such lines are ignored.")
            elif sorted(row_keys) == sorted(keys):
                raise DataError(
                    f"{chunk.describe_row(row)} is the header again, in another order.\n"
                    "Save the rows from there on as a file of their own, and give both by pattern."
                )
        return chunk.only(kept)

    def _settle_marks(self) -> None:
        """Look through all rows for the decimal marks that the first rows did not show."""
        shown: dict[int, set[str]] = {at: set() for at in sorted(self._guessed)}
        for _, _, columns in self._read(list(shown)):
            for at, marks in shown.items():
                marks |= cells.shown_marks(columns[at])
        overall = set(itertools.chain(*shown.values())) if len(shown) == len(self._marks) else set()
        self._marks, self._guessed = list(self._marks), frozenset()
        for at, marks in shown.items():
            if len(marks := marks or overall) == 1:
                (self._marks[at],) = marks


def _with_empty_rows(chunk: Chunk, block: RecordBlock, next_line: int) -> tuple[Chunk, int]:
    """With one column, an empty line before a row is a row whose cell is empty."""
    last = max(block.last_lines.max(initial=0), block.empty.max(initial=0), next_line - 1)
    is_row = np.ones(last + 1 - next_line, bool)
    long = (block.last_lines > block.lines) & (block.lines >= next_line)
    for start, end in zip(block.lines[long], block.last_lines[long], strict=True):
        is_row[start + 1 - next_line : end + 1 - next_line] = False
    return _at_lines(chunk, next_line + np.flatnonzero(is_row)), int(last) + 1


def _at_lines(chunk: Chunk, lines: Array) -> Chunk:
    """A row for each of `lines`, which is empty where the chunk has none."""
    rows = pa.array(np.searchsorted(chunk.places, lines), mask=~np.isin(lines, chunk.places))
    columns = {name: column.take(rows) for name, column in chunk.columns.items()}
    read = chunk.line

    def cells_of(line: int) -> list[str]:
        return read(line) if read and line in chunk.places else []

    return replace(chunk, columns=columns, places=lines, line=cells_of)


def _heading(part: TableFile, known: Sequence[str]) -> Heading:
    with part.open() as file:
        head = more = file.read(_HEAD_BYTES)
        while more and _count_lines(head) < _HEAD_LINES and len(head) < 2 * MOST_RECORD_BYTES:
            head += (more := file.read(len(head)))
        more = file.read(1)
    earlier = len(head) - MOST_RECORD_BYTES
    if earlier > 0 and _count_lines(head[:earlier]) == (lines := _count_lines(head)):
        _check_first_line(head, part.name)
        raise unclosed_quote(part.name, lines + 1)
    if more:
        head = head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1] or head
    _check_first_line(head, part.name)
    return read_heading(_decoded(head, part.name, 1), part.name, known)


def _check_first_line(head: bytes, name: str) -> None:
    """Count its separators, since splitting a line of millions of cells would take gigabytes."""
    first = _unquoted(head).lstrip().partition(b"\n")[0].partition(b"\r")[0]
    check_width(name, 1 + max(first.count(mark.encode()) for mark in SEPARATORS))


def _unquoted(head: bytes) -> bytes:
    return _QUOTED.sub(b"", head.replace(b'""', b""))


def _count_lines(head: bytes) -> int:
    """Count the line breaks that are not in a quoted cell."""
    outside = _unquoted(head)
    return max(outside.count(b"\n"), outside.count(b"\r"))


def _decoded(data: Any, name: str, line: int) -> str:
    try:
        text = str(data, "utf-8-sig")
        bad = text.find("\0")
    except UnicodeDecodeError as error:
        text, bad = str(data, "latin-1"), error.start
    if bad >= 0:
        line += text.lstrip("\n").count("\n", 0, bad)
        raise DataError(f'{name}, line {line:,} is not UTF-8 text.\nSave it as "CSV UTF-8".')
    return text
