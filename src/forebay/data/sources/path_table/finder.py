"""Recognise a table with a column of paths. Arrow is imported only once there is one."""

import contextlib
import os
from typing import TYPE_CHECKING, Any

from forebay._credentials import redacted
from forebay._system.remote import Location
from forebay.data.files.archives import locate_file, locate_in, unwrapped
from forebay.data.sources.listing import Source
from forebay.data.sources.options import VIDEO_OPTIONS, Options
from forebay.data.suffixes import PARQUET, TAR, TEXT_TABLE
from forebay.errors import DataError, UsageError

if TYPE_CHECKING:
    from forebay.data.tables.table import Table


def from_path_table(source: Any, options: Options, storage: Any) -> Source | None:
    root = options.root
    if root is None and not options.fields:
        return None
    if is_file := isinstance(source, str | os.PathLike):
        if root is None and not TEXT_TABLE.fullmatch(redacted(os.fspath(source))):
            return None
        if not _is_table(source := locate_file(source, storage, options.scratch)):
            return None
    elif not hasattr(source, "columns"):
        return None
    if not (isinstance(root, str | os.PathLike) or (root is None and is_file)):
        raise UsageError(
            f"root must be the folder that the table's paths start from, not {root!r}."
        )
    taken = "root", "target", "fields", "classes", "resize", "exif_rotate"
    options.allow("A table of paths", *taken, *VIDEO_OPTIONS)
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
    """A note for a table that is packed as numbers and categories, if it seems to list images."""
    from forebay.data.sources.path_table.columns import first_rows, mostly_pictures

    with contextlib.suppress(DataError):  # Packing the table will report the error.
        names, _ = table.names([str(target)])
        for name, cells in first_rows(table, names, names).items():
            if mostly_pictures(cells):
                return (
                    f"The column {name} of {table.name} holds names of images.\n"
                    "To pack the images, give their folder as root=."
                )
    return None
