"""Pack the files that a table's cells name, in the order of its rows.

A path may start with the root's own name, or differ from the file's in how accents are composed. A
word in a column of numbers raises an error, unless the field is `text`, `caption` or `*_text`.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay._system.terminal import some, warn
from forebay.data.codecs.array import ArrayCodec
from forebay.data.codecs.label import LabelCodec
from forebay.data.codecs.text import TextCodec
from forebay.data.inference import LABEL_NAMES, label_name
from forebay.data.labels import MOST_CLASSES, UNLABELLED, number
from forebay.data.sources.fields import (
    FieldSource,
    InFile,
    with_first_masks,
)
from forebay.data.sources.in_place import in_folder
from forebay.data.sources.listing import Listing
from forebay.data.sources.named_files import MISSING, NamedFiles, stamp_order
from forebay.data.sources.options import Options
from forebay.data.sources.path_table import values as path_values
from forebay.data.sources.path_table.columns import (
    PathColumns,
    TextColumn,
    as_fields,
    mostly_pictures,
)
from forebay.data.sources.path_table.file_kinds import file_field, kind_of, reader_of
from forebay.data.spec import Field, Spec
from forebay.data.split_names import split_in
from forebay.data.strings import Strings
from forebay.data.suffixes import suffix_of
from forebay.data.tables.cells import has_codes
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError

# The column of a Hugging Face metadata file that names each sample's file.
_FILE_NAME = "file_name"
_PICTURE_FIELDS = ("image", "img", "mask", "masks")
_NAME_FIELD = re.compile(r"(path|name|file|key|id)$")
_MAYBE_PICTURE = re.compile(r"image|img|mask")


@dataclass(frozen=True, eq=False)
class _Paths:
    """The files that one column names, with the size and stamp of each."""

    column: str
    keys: Strings
    facts: Array


@dataclass(frozen=True)
class _FieldColumns:
    """The columns of each field, in the sample's order."""

    columns: dict[str, list[str]]
    files: list[str]
    target: str | None


def _holds_class_numbers(column: TextColumn) -> bool:
    if not np.isfinite(numbers := column.numbers).all() or has_codes(column.text):
        return False
    return bool((numbers == np.rint(numbers).clip(UNLABELLED, MOST_CLASSES - 1)).all())


def _pair_layout(table: PathColumns, targets: list[str]) -> _FieldColumns:
    paths, others = table.the_paths(targets)
    if others and not targets:
        raise UsageError(
            f"{table.table.name} has paths in {paths}, and also {some(others, shown=20)}.\n"
            f"Name what to predict, as in target={others[-1]!r}, or pass {as_fields(image=paths)} "
            "for the images alone."
        )
    return _FieldColumns({"x": [paths], "y": targets}, ["x"], "y")


def _dict_layout(table: PathColumns, fields: dict[str, str], targets: list[str]) -> _FieldColumns:
    columns = {name: table.named(column) for name, column in fields.items()}
    labels = [name for name in columns if name in LABEL_NAMES]
    if len(labels) + bool(targets) > 1:
        raise UsageError("Give only one of target, a field called label and a field called y.")
    rest = {name: column for name, column in columns.items() if name not in labels}
    naming = table.naming_files(rest.values())
    files = {name: column for name, column in rest.items() if name in _PICTURE_FIELDS}
    if len(set(files.values())) < len(files):
        raise UsageError(f"{some(list(files))} each need a column of paths of their own.")
    # Of two fields with one column, such as audio and path, the path stays text.
    for name, column in sorted(rest.items(), key=lambda item: bool(_NAME_FIELD.search(item[0]))):
        cells = table.first.get(column, [])
        has_ids = column in naming and (_MAYBE_PICTURE.search(name) or not files)
        has_paths = column in naming and _has_endings(cells)
        are_media = mostly_pictures(cells) or kind_of(cells) == "audio"
        if column not in files.values() and (has_ids or has_paths or are_media):
            files[name] = column
    if not files:
        raise table.no_files(list(rest.values()) or table.names)
    return _FieldColumns(
        {name: [column] for name, column in columns.items()} | ({"y": targets} if targets else {}),
        [name for name in columns if name in files],
        "y" if targets else next(iter(labels), None),
    )


def _has_endings(cells: list[str]) -> bool:
    """Whether most cells are relative paths with an ending, and not ids or links."""
    paths = [cell for cell in cells if suffix_of(cell)[:1].isalpha() and "://" not in cell]
    return 2 * len(paths) > sum(map(bool, cells))


def _metadata_layout(table: PathColumns) -> _FieldColumns:
    """Every column of a Hugging Face metadata file, under the names that Hugging Face gives."""
    others = [name for name in table.names if name not in table.index]
    naming = table.naming_files(others)
    columns, files = dict[str, list[str]](), []
    for column in others:
        name = re.sub(r"[^\w-]", "_", column.removesuffix("_file_name"))[:64]
        if column == _FILE_NAME:
            name = kind_of(table.first.get(column, ()))
        while name in columns or (name != column and name in others):
            name += "_file" if column.endswith(_FILE_NAME) else "_"
        columns[name] = [column]
        is_other_file = column in naming and table.keys_in(column) != table.keys_in(_FILE_NAME)
        if column.endswith(_FILE_NAME) or (is_other_file and _has_endings(table.first[column])):
            files.append(name)
    if not files:
        raise table.no_files(others)
    return _FieldColumns(columns, files, next((it for it in columns if it in LABEL_NAMES), None))


class PathTable(FieldSource):
    """A source with a sample for each row of a table that has a column of paths."""

    def __init__(
        self, source: Any, root: Location, options: Options, is_metadata: bool = False
    ) -> None:
        """`is_metadata` means a Hugging Face metadata file, whose columns need not be named."""
        self._root, files = root, NamedFiles(root)
        known = [*map(str, options.target or ()), *(options.fields or {}).values()]
        known += [_FILE_NAME] if is_metadata and not known else []
        table = PathColumns(source, files, known, options.split)
        try:
            targets = list(map(table.named, options.target or ()))
            if options.fields:
                layout = _dict_layout(table, options.fields, targets)
            elif is_metadata and not targets:
                layout = _metadata_layout(table)
            else:
                layout = _pair_layout(table, targets)
            paths = [layout.columns[name][0] for name in layout.files]
            plain = [names for f, names in layout.columns.items() if f not in layout.files]
            read = table.read(paths, [name for names in plain for name in names])
        finally:
            table.table.close()
        self._places = read[paths[0]].places
        self._labels = np.full(len(self._places), UNLABELLED)
        self._classes = options.classes or []
        self._by_field: dict[str, _Paths | Strings | Array] = {}
        fields = []
        label = label_name(layout.columns) if layout.target is None else None
        for name, headings in layout.columns.items():
            columns = [read[column] for column in headings]
            if name in layout.files:
                keys = files.find_all(columns[0].strings(), self._places.__getitem__)
                self._by_field[name] = _Paths(columns[0].name, keys, facts := files.facts(keys))
                if (facts[:, 0] == MISSING).all():
                    raise table.no_files(headings)
                expects_pictures = name == "x" or bool(_MAYBE_PICTURE.search(name))
                fields.append(file_field(name, keys, expects_pictures))
            elif name == layout.target or (name == label and _holds_class_numbers(columns[0])):
                fields.append(self._add_target(name, columns, options.classes))
            else:
                is_text = headings[0] in table.text_columns
                fields.append(self._add_plain(name, columns[0], is_text))
        self._files = [data for data in self._by_field.values() if isinstance(data, _Paths)]
        if is_metadata and not options.fields and layout.target is None and label is None:
            fields += self._add_folder_classes(options.classes)
        if options.classes is not None and not any(field.is_label for field in fields):
            raise UsageError(
                "classes needs one column of classes, as target or as the field label."
            )
        if layout.target and len(fields) == len(self._files) + 1:
            self._check_repeats(self._by_field.get(layout.target, self._labels))
        found = with_first_masks(fields, len(self._places), self._value)
        is_named = bool(options.fields) or (is_metadata and not targets)
        listing = in_folder(self._list(), found, options, root, self._paths)
        super().__init__(Spec(found, is_named), listing, options)
        for note in table.table.notes:
            warn(note)

    def _add_target(self, name: str, columns: list[TextColumn], classes: list[str] | None) -> Field:
        if len(columns) > 1:
            self._by_field[name] = np.stack(list(map(path_values.as_floats, columns)), axis=1)
            self._classes = [column.name for column in columns]
        elif columns:
            values, self._classes = path_values.as_target(columns[0], classes)
            if values.dtype.kind == "f":
                self._by_field[name] = values
            else:
                self._labels = values
        return (ArrayCodec if name in self._by_field else LabelCodec).new_field(name)

    def _add_folder_classes(self, classes: list[str] | None) -> list[Field]:
        """The label field for files that are in class folders, or no field if they are not."""
        folders = [key.partition("/")[0] if "/" in key else "" for key in self._files[0].keys]
        if len(names := set(folders)) < 2 or "" in names or any(map(split_in, names)):
            return []
        self._labels, self._classes = number(folders, classes)
        return [LabelCodec.new_field("label")]

    def _add_plain(self, name: str, column: TextColumn, is_text: bool) -> Field:
        numbers = None if is_text else path_values.as_numbers(name, column)
        self._by_field[name] = Strings.of(column.strings()) if numbers is None else numbers
        return (TextCodec if numbers is None else ArrayCodec).new_field(name)

    def _check_repeats(self, targets: Any) -> None:
        """A row may come twice, as in oversampling, but not with another target."""
        firsts: dict[bytes, int] = {}
        for row in range(len(self._places)):
            paths = [files.keys.raw(row) for files in self._files]
            first = firsts.setdefault(b"\0".join(paths), row)
            if first != row and all(paths) and np.any(targets[first] != targets[row]):
                raise DataError(
                    f"{self._places[row]}: {self._files[0].keys[row]} has another target in "
                    f"{self._places[first]}.\nKeep one of them. For several labels of one image, "
                    "make a column of each class, and list them in target=."
                )

    def _list(self) -> Listing:
        rows = len(self._places)
        sizes, stamps = np.zeros(rows, np.int64), np.zeros(rows, np.int64)
        parts: list[Any] = []
        for cells in self._by_field.values():
            if isinstance(cells, _Paths):
                sizes += cells.facts[:, 0].clip(0)
                parts += cells.keys, cells.facts
            else:
                sizes += np.diff(cells.offsets) if isinstance(cells, Strings) else cells[0].nbytes
                parts.append(cells)
        for row in range(rows):
            digest = 0
            for part in parts:
                data = part.raw(row) if isinstance(part, Strings) else part[row].tobytes()
                digest = xxhash.xxh3_64_intdigest(data, digest)
            stamps[row] = digest >> 1
        stamp_order(stamps, self._files[0].keys)
        return Listing(self._files[0].keys, sizes, stamps, self._labels, self._classes)

    def _paths(self, index: int) -> list[str]:
        return [files.keys[index] for files in self._files]

    def describe_sample(self, index: int) -> str:
        if key := self.listing.keys[index]:
            return f"{self._root / key} ({self._places[index]})"
        return self._places[index]

    def values(self, index: int) -> list[Any]:
        return [self._value(field, index) for field in self.spec.fields if not field.is_label]

    def _value(self, field: Field, index: int) -> Any:
        if not isinstance(cells := self._by_field[field.name], _Paths):
            return cells[index]
        if not (key := cells.keys[index]):
            raise BadMediaError(f"has no path in the column {cells.column}")
        if cells.facts[index, 0] == MISSING:
            which = "" if cells is self._files[0] else f"has the {field.name} {key}, which "
            raise BadMediaError(f"{which}does not exist")
        return InFile(reader_of(field), self._root / key)
