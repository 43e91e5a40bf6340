"""Recognise a table with a column of paths. Arrow is imported only once there is one."""

import os
import re
from typing import TYPE_CHECKING, Any

from forebay._credentials import redacted
from forebay._system.remote import Location
from forebay.data.files.archives import locate_file, locate_in, unwrapped
from forebay.data.sources.listing import Source
from forebay.data.sources.options import VIDEO_OPTIONS, Options
from forebay.data.suffixes import PARQUET, TAR, TEXT_TABLE, suffix_of
from forebay.errors import DataError, UsageError

if TYPE_CHECKING:
    from forebay.data.tables.table import Table

_METADATA_FILES = ("metadata.jsonl", "metadata.csv")
_FILE_NAME_COLUMN = re.compile(rb'file_name"?\s*([:,;\t]|$)')
_TAKEN = "target", "fields", "classes", "resize", "exif_rotate", "split", *VIDEO_OPTIONS


def from_metadata(folder: Location, options: Options) -> Source | None:
    """Recognise a folder in Hugging Face's layout, where a metadata file describes each file."""
    if options.labels is not None or options.frames:
        return None
    tables = [path for name in _METADATA_FILES if _names_files(path := folder / name)]
    if not tables:
        return None
    if len(tables) > 1:
        raise DataError(
            f"{folder} has both metadata.jsonl and metadata.csv.\n"
            "Pack the one that you mean, with fields= to name its columns."
        )
    options.allow(f"A folder with a {tables[0].name}", *_TAKEN)
    from forebay.data.sources.path_table.source import PathTable

    return PathTable(tables[0], folder, options, is_metadata=True)


def _names_files(path: Location) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        first_line = file.read(1 << 20).lstrip().partition(b"\n")[0]
    return bool(_FILE_NAME_COLUMN.search(first_line))


def from_path_table(source: Any, options: Options, storage: Any) -> Source | None:
    root = options.root
    if root is None and not options.fields:
        return None
    if is_file := isinstance(source, str | os.PathLike):
        name = redacted(os.fspath(source))
        if root is None and not (TEXT_TABLE.fullmatch(name) or suffix_of(name) == "jsonl"):
            return None
        if not _is_table(source := locate_file(source, storage, options.scratch)):
            return None
    elif not hasattr(source, "columns"):
        return None
    if not (isinstance(root, str | os.PathLike) or (root is None and is_file)):
        raise UsageError(
            f"root must be the folder that the table's paths start from, not {root!r}."
        )
    options.allow("A table of paths", "root", *_TAKEN)
    from forebay.data.sources.path_table.source import PathTable

    if root is None:
        return PathTable(source, source.parent, options)
    return PathTable(source, unwrapped(locate_in(root, storage, options.scratch)), options)


def _is_table(path: Location) -> bool:
    if path.is_dir():
        return any(
            TEXT_TABLE.fullmatch(e.name) or PARQUET.fullmatch(e.name) for e in path.iterdir()
        )
    return not TAR.fullmatch(path.name)


def hint_if_paths(table: "Table", target: object) -> str | None:
    """Check a table that is about to be packed as features for a column that names media files.

    Raises if the files are beside the table, or if the table has no other feature. Otherwise the
    names are probably just the ids of the rows, and the result is a note.
    """
    from forebay.data.sources.path_table.columns import first_rows
    from forebay.data.sources.path_table.file_kinds import kind_of

    try:
        names, index = table.names([str(target)])
        columns = first_rows(table, names, [name for name in names if name != target])
    except DataError:  # Packing the table will report the error.
        return None
    for name, cells in columns.items():
        kind = kind_of(cells)
        if kind not in ("image", "video", "audio"):
            continue
        fact = f"The column {name} of {table.name} holds names of {kind} files"
        beside = (os.path.join(os.path.dirname(table.name), cell) for cell in cells)
        if len(set(names) - {*index, name}) <= 1 or any(map(os.path.isfile, beside)):
            raise UsageError(
                f"{fact}, which would be packed as text.\nTo pack the files, give their folder as "
                "root=. To pack only the other columns, drop this one."
            )
        return f"{fact}.\nTo pack the files, give their folder as root=."
    return None
