"""Read a table of paths by columns, and find the columns that name files."""

import bisect
import contextlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from forebay._system.arrays import Array
from forebay._system.remote import Url
from forebay._system.sizes import MIB
from forebay._system.terminal import some
from forebay.data.sources.named_files import NamedFiles, PathError, is_picture
from forebay.data.sources.path_table.json_lines import read_json_lines
from forebay.data.suffixes import suffix_of
from forebay.data.tables import cells
from forebay.data.tables.heading import column_key
from forebay.data.tables.table import Table
from forebay.errors import DataError, UsageError

_MEMORY = 64 * MIB
_FIRST_ROWS = 1000
_HEADING = re.compile(r"(?i)(\D*(id|path|file|image|img|name|photo|picture)s?|key|x)")


class Places:
    """The file and line of each row, for error messages."""

    def __init__(self) -> None:
        self._firsts, self._chunks = [0], list[tuple[str, Array]]()

    def __len__(self) -> int:
        return self._firsts[-1]

    def extend(self, source: str, places: Array) -> None:
        self._chunks.append((source, places))
        self._firsts.append(len(self) + len(places))

    def __getitem__(self, row: int) -> str:
        at = bisect.bisect_right(self._firsts, row) - 1
        source, places = self._chunks[at]
        return f"{source} {places[row - self._firsts[at]]:,}"


@dataclass(frozen=True, eq=False)
class TextColumn:
    """All cells of one column, as text and as numbers."""

    name: str
    text: Any
    """An Arrow array, with "" for an empty cell."""
    numbers: Array
    """NaN for a missing number, and infinity for a cell that is not a number. Empty for paths."""
    places: Places

    def cell(self, row: int) -> str:
        return f"{self.places[row]}, column {self.name}: {self.text[row].as_py()!r:.60}"

    def strings(self) -> Iterable[str]:
        for start in range(0, len(self.text), _FIRST_ROWS):
            yield from self.text[start : start + _FIRST_ROWS].to_pylist()


def first_rows(table: Table, schema: list[str], wanted: list[str]) -> dict[str, list[str]]:
    with contextlib.closing(table.chunks(schema, wanted)) as chunks:  # type: ignore[type-var]
        if (chunk := next(chunks, None)) is None:
            raise DataError(f"{table.name} has no rows.")
    return {name: cells.as_text(chunk.columns[name][:_FIRST_ROWS]).to_pylist() for name in wanted}


def mostly_pictures(column: list[str]) -> bool:
    return 2 * sum(map(is_picture, column)) > sum(map(bool, column))


def _with_plain_paths(frame: Any) -> Any:
    """pandas users keep `Path` objects in a column, or the names in the index."""
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    frame = frame.copy(deep=False)
    for at in np.flatnonzero(frame.dtypes == "object").tolist():
        paths = frame.iloc[:, at].map(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)
        frame.isetitem(at, paths)
    return frame


class PathColumns:
    """A table whose columns may name files. `known` are the columns that the user named."""

    def __init__(
        self, source: Any, files: NamedFiles, known: Sequence[str], split: str | None = None
    ) -> None:
        if type(source).__module__.startswith("pandas"):
            source = _with_plain_paths(source)
        self.text_columns: set[str] = set()
        """The columns that the file itself types as text."""
        if isinstance(source, os.PathLike | Url) and suffix_of(str(source)) == "jsonl":
            rows, self.text_columns = read_json_lines(source)  # type: ignore[arg-type]
            self.table = Table(rows, _MEMORY, split=split)
            self.table.name = str(source)
        else:
            self.table = Table(source, _MEMORY, split=split)
        self.table.choose_rows(known)
        self._files, self._known = files, known
        self._read_first_rows(known)
        # The reader detects a header by numbers and repeats, and a table of paths may have neither.
        if self.names == [f"column{at + 1}" for at in range(len(self.names))]:
            top = [column[0] for column in self.first.values()]
            if any(map(_HEADING.fullmatch, top)) and not any(map(self._key_of, top)):
                self._read_first_rows(top)

    def _read_first_rows(self, known: Sequence[str]) -> None:
        self.names, self.index = self.table.names(known)
        self.first: dict[str, list[str]] = {}
        try:
            self.first = first_rows(self.table, self.names, self.names)
        except DataError:  # A column of lists does no harm unless it is asked for.
            for name in self.names[:_FIRST_ROWS]:
                with contextlib.suppress(DataError):
                    self.first |= first_rows(self.table, self.names, [name])
            if not self.first:
                raise

    @property
    def listed(self) -> str:
        return f"Its columns are {some(list(map(repr, self.names)), shown=20)}."

    def named(self, column: str | int) -> str:
        """A column by its name, or by its number from 1."""
        if (text := str(column)) in self.names:
            return text
        if len(alike := [name for name in self.names if column_key(name) == column_key(text)]) == 1:
            return alike[0]
        if text.isdecimal() and 1 <= int(text) <= len(self.names):
            return self.names[int(text) - 1]
        raise UsageError(f"{self.table.name} has no column {column!r}.\n{self.listed}")

    def _key_of(self, cell: str) -> str:
        try:
            key, is_there = self._files.find(cell)
        except PathError:  # Reported later, with its line, when all rows are read.
            return cell if is_picture(cell) or len(cell.split()) == 1 else ""
        return key if is_there else ""

    def keys_in(self, column: str) -> list[str]:
        """The files that a column's first cells name, with "" where a cell names none."""
        return list(map(self._key_of, self.first.get(column, ())))

    def naming_files(self, among: Iterable[str]) -> list[str]:
        """The columns that name many files. A class column may match a few numbered files."""
        keys_of = {name: self.keys_in(name) for name in among}
        # A column of links or of paths on another machine counts only if there is no other.
        inside = {name: keys for name, keys in keys_of.items() if any(map(self._is_inside, keys))}
        counts = {name: len(set(keys) - {""}) for name, keys in (inside or keys_of).items()}
        most = max(counts.values(), default=0)
        return [name for name, files in counts.items() if 2 * files > most]

    def _is_inside(self, key: str) -> bool:
        with contextlib.suppress(PathError):
            return self._files.find(key)[1]
        return False

    def the_paths(self, targets: list[str]) -> tuple[str, list[str]]:
        """The only column of paths, and the other columns that are not targets."""
        others = [name for name in self.names if name not in targets]
        plain = [name for name in others if name not in self.index]
        if not (paths := self.naming_files(plain) or self.naming_files(others)):
            raise self.no_files(others or self.names)
        if len({tuple(self.keys_in(name)) for name in paths}) > 1:
            label = {"label": targets[0]} if len(targets) == 1 else {}
            raise UsageError(
                f"In {self.table.name}, the columns {some(paths)} each name files in "
                f"{self._files.root}.\nSay which to take, as in "
                f"{as_fields(image=paths[0], **label)}, or "
                f"{as_fields(image=paths[0], mask=paths[1])}."
            )
        return paths[0], [name for name in plain if name not in paths]

    def no_files(self, among: list[str]) -> DataError:
        shown = [f"{name} has {self.first[name][0]!r:.60}" for name in among if name in self.first]
        remedy = "Give root= the folder that the paths start from."
        if len(self.names) == 1 and any(map(is_picture, " ".join(self.first[among[0]]).split())):
            remedy += " For a list of paths and classes with spaces between, use labels=."
        fact = f"No column of {self.table.name} names files"
        if len(among) == 1:
            fact = f"The column {among[0]} of {self.table.name} names no files"
        return DataError(
            f"{fact} in {self._files.root}: {some(shown, shown=5)}. {self.listed} "
            f"{self._files.contents()}\n{remedy}"
        )

    def read(self, paths: list[str], values: list[str]) -> dict[str, TextColumn]:
        for name in paths:
            if name not in self._known and not _HEADING.fullmatch(name) and self._is_inside(name):
                raise DataError(
                    f"The first line of {self.table.name} looks like a header, but {name!r} is a "
                    "file.\nAdd a header, such as path,label."
                )
        wanted, places = list(dict.fromkeys([*paths, *values])), Places()
        texts: dict[str, list[Any]] = {name: [] for name in wanted}
        numbers = {name: [np.empty(0)] for name in wanted}
        for chunk in self.table.chunks(self.names, wanted):
            if len(self.names) == 1:  # A blank line is no row here.
                chunk = chunk.only(np.array(cells.as_text(chunk.columns[wanted[0]])) != "")
            places.extend(chunk.source, chunk.places)
            for name in wanted:
                texts[name].append(cells.as_text(chunk.columns[name]).cast(pa.large_string()))
                numbers[name] += [chunk.numbers(name)] if name in values else []
        return {
            name: TextColumn(
                name, pa.concat_arrays(texts.pop(name)), np.concatenate(numbers.pop(name)), places
            )
            for name in wanted
        }


def as_fields(**fields: str) -> str:
    return f"fields={json.dumps(fields, ensure_ascii=False)}"
