"""Read the rows of JSON Lines, Parquet, a Hugging Face dataset or any iterable, one at a time."""

import codecs
import io
import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from forebay._system.remote import Location
from forebay._system.sizes import MIB
from forebay._system.terminal import some
from forebay.data import split_names
from forebay.data.files.folders import walk
from forebay.data.files.patterns import files_named
from forebay.data.sources.arrow.finder import load_saved, saved_path
from forebay.data.suffixes import JSON_LINES, PARQUET
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError

Row: TypeAlias = Mapping[str, Any] | BadMediaError


class RowFile(NamedTuple):
    """The rows of one file or object."""

    place: str
    """Names a row in an error, once its number has been put for `%d`."""
    rows: Iterable[tuple[int, Row]]


def read_rows(
    source: Any, wanted: Collection[str] | None, split: str | None, storage: Any
) -> Iterator[RowFile]:
    """Where columns are stored apart, those that are not `wanted` are not read, and are `None`."""
    if saved := saved_path(source, storage):
        split_names.chosen_files([saved.name], split, saved)
        source, split = load_saved(saved), None
    names = source if isinstance(source, list) else [source]
    if not (names and all(isinstance(name, str | os.PathLike) for name in names)):
        if split is not None:
            split_names.choose((), split, f"The {type(source).__name__}")
        yield RowFile("Sample %d", enumerate(_in_memory(source, wanted)))
        return
    from forebay.data.sources.arrow.batches import parquet_rows
    from forebay.data.tables.files import TableFiles

    named = [path for name in names for path in files_named(os.fspath(name), storage)]
    paths = [file for path in named for file in (_in_folder(path) if path.is_dir() else [path])]
    for at in split_names.chosen_files(paths, split, source):
        if PARQUET.fullmatch((path := paths[at]).name):
            rows = map(_without_nulls, parquet_rows(path, wanted))
            yield RowFile(f"Row %d (from 0) of {_escaped(path)}", enumerate(rows))
            continue
        for file in TableFiles(path, MIB, {}).parts():
            yield RowFile(f"Line %d of {_escaped(file.name)}", _json_lines(file))


def _escaped(name: object) -> str:
    return str(name).replace("%", "%%")


def _in_folder(root: Location) -> list[Location]:
    names = [folder + file.name for folder, files in walk(root) for file in files]
    tables = list(filter(PARQUET.fullmatch, names))
    lines = list(filter(JSON_LINES.fullmatch, names))
    # Beside other files of rows, a plain .json file is a description of them.
    lines = [name for name in lines if not name.lower().endswith(".json")] or (
        [] if tables else lines
    )
    if tables and lines:
        raise UsageError(
            f"{root} has both Parquet and JSON Lines: {some([tables[0], lines[0]])}.\n"
            "Give a pattern for the files to pack."
        )
    if not (tables or lines):
        raise DataError(f"{root} holds no JSON Lines or Parquet files, which tokenizer= takes.")
    return [root / name for name in tables or lines]


def _json_lines(file: Any) -> Iterator[tuple[int, Row]]:
    with file.open() as stream, io.BufferedReader(stream, MIB) as buffered:
        is_first = True
        for number, read in enumerate(_lines_in_utf8(buffered, file.name), start=1):
            if not (line := read.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            if is_first and (line == b"{" or line.startswith(b"[")):
                raise DataError(
                    f"{file.name} is not JSON Lines, which has one whole object on each line.\n"
                    "If it is one list of rows, pack json.load(open(path))."
                )
            is_first = False
            try:
                yield number, _as_row(json.loads(line.decode()))
            except (ValueError, RecursionError) as error:
                yield number, BadMediaError(f"is not JSON in UTF-8: {error}")


def _lines_in_utf8(stream: io.BufferedReader, name: str) -> Iterator[bytes]:
    """The lines with any ending. Windows PowerShell writes them in UTF-16, after its mark."""
    is_wide = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Latin-1 keeps the bytes as they are, so that a bad one spoils only its own line.
    read_as, written_as = ("utf-16", "utf-8") if is_wide else ("latin-1", "latin-1")
    try:
        with io.TextIOWrapper(stream, read_as) as lines:
            yield from (line.encode(written_as) for line in lines)
    except UnicodeDecodeError as error:
        raise DataError(f"{name} is damaged UTF-16: {error.reason}.\nReplace the file.") from None


def _as_row(row: Any) -> Row:
    if isinstance(row, Mapping):
        return row
    return BadMediaError(f'is a {type(row).__name__}, and not a dict such as {{"text": ...}}')


def _in_memory(source: Any, wanted: Collection[str] | None) -> Iterator[Row]:
    datasets = sys.modules.get("datasets")
    kinds = [getattr(datasets, name, ()) for name in ("Dataset", "IterableDataset")]
    if any(isinstance(source, kind) for kind in kinds):
        names = source.column_names or []
        is_computed = getattr(source, "format", {}).get("type") == "custom"
        if not is_computed:
            source = source.with_format(None)
            if used := [name for name in names if name in (wanted or ())]:
                source = source.select_columns(used)
        return (dict.fromkeys(names) | _without_nulls(row) for row in source)
    if hasattr(source, "columns") and hasattr(source, "itertuples"):
        rows = source.itertuples(index=False, name=None)
        return (_without_nulls(dict(zip(source.columns, row, strict=True))) for row in rows)
    if hasattr(source, "__getitem__") and not hasattr(source, "__iter__"):
        return (_as_row(source[index]) for index in range(len(source)))
    if isinstance(source, Mapping | set | frozenset) or not isinstance(source, Iterable):
        raise UsageError(
            f"Cannot tokenize a {type(source).__name__}. Give JSON Lines or Parquet files, a "
            "Hugging Face dataset, or a list of dicts."
        )
    return map(_as_row, source)


def _without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every object in a column the keys of all others, which a template would show."""
    return {name: _cell_without_nulls(cell) for name, cell in row.items()}


def _cell_without_nulls(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {key: _cell_without_nulls(item) for key, item in cell.items() if item is not None}
    if isinstance(cell, list) and cell and isinstance(cell[0], dict | list):
        return list(map(_cell_without_nulls, cell))
    return cell
