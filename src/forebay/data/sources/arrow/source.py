"""Make a sample of each row of a Parquet file or a Hugging Face dataset.

A sample's key is the number of its row.
"""

import array
import bisect
import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
import xxhash

from forebay._system.arrays import Array
from forebay._system.remote import locate
from forebay._system.terminal import Progress, some, tell
from forebay.data import labels
from forebay.data.class_names import Spellings
from forebay.data.codecs.array import ArrayCodec
from forebay.data.codecs.label import LabelCodec
from forebay.data.codecs.record import Record
from forebay.data.codecs.text import BytesCodec, TextCodec
from forebay.data.files.folders import size_and_stamp
from forebay.data.files.room import check_room
from forebay.data.inference import LABEL_NAMES, is_mask_name, label_name
from forebay.data.sources.arrow.batches import FOLDER, Batches
from forebay.data.sources.arrow.columns import Choice, Kind, LeafColumn, choose, suggestion
from forebay.data.sources.arrow.in_place import InCell, Referrer, WithColumns
from forebay.data.sources.arrow.numeric import as_array, as_target, checked_class
from forebay.data.sources.fields import (
    FieldSource,
    InFile,
    picture_field,
    picture_mark,
    with_masks,
    with_options,
)
from forebay.data.sources.listing import Listing
from forebay.data.sources.options import Options
from forebay.data.sources.sample_values import stamp, value_of
from forebay.data.sources.spooled_samples import Samples
from forebay.data.spec import Field, Role, Spec
from forebay.data.strings import Strings
from forebay.data.suffixes import SUFFIXES, suffix_of
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError, header_of

# Columns that describe an image's file, and so cannot be what a model is to learn.
_ABOUT_THE_FILE = re.compile(
    r"(.*[_.])?(id|idx|index|key|uid|uuid|path|url|file|file_?name|width|height)|__.*__", re.I
)


class ArrowRows(FieldSource):
    """A source with a sample for each row of Arrow batches, which are read once into a spool."""

    def __init__(self, batches: Batches, options: Options, storage: Any) -> None:
        options.allow(batches.title, "fields", "target", "classes", "resize", "exif_rotate")
        self._batches, self._storage = batches, storage
        self._is_upright = options.upright
        choice = choose(batches.title, batches.columns, options.fields, options.target)
        self._label = _label_column(choice)
        self._targets = [] if self._label else choice.targets
        spec = Spec(tuple(_fields(choice, self._label)), named=bool(options.fields))
        with_options(spec.fields, options)  # Reject bad options before reading any row.
        if options.classes and not self._label:
            raise UsageError("classes needs one class for each sample, and these have none.")
        self._stored = [
            (field, choice.fields[field.name])
            for field in spec.fields
            if field.name in choice.fields and not field.is_label
        ]
        if not options.fields:
            _report_unused_columns(batches, choice)
        columns = [column for _, column in self._stored]
        self._referrer = Referrer(batches.title, columns) if options.in_place else None
        if not (options.in_place or options.only_listing):
            files = [column for column in columns if column.kind in (Kind.PICTURE, Kind.BYTES)]
            least = batches.least_bytes(files) if files else 0
            check_room(options.scratch, least, could_stay_in_place=not options.resize)
        self._kept = Samples(options)
        self._spellings = Spellings(classes=options.classes)
        self._target_shape: tuple[int, ...] | None = None
        self._firsts: list[int] = []
        self._files: list[str] = []
        self._has_roles = False
        self._row_shapes: dict[int, set[tuple[int, ...]]] = {}
        listing = self._list(options)
        listing = self._referrer.finish(listing) if self._referrer else listing
        found = {field.name: field for field, _ in self._stored}
        fields = tuple(found.get(field.name, field) for field in spec.fields)
        super().__init__(Spec(fields, spec.named), listing, options)
        self.at_hand = self._kept.at_hand

    def _list(self, options: Options) -> Listing:
        facts = array.array("q")

        def read() -> Iterator[labels.Label]:
            for values, label in self._rows():
                facts.extend(_size_and_stamp(values))
                self._kept.append(values)
                progress.advance()
                yield label

        with Progress("Reading", self._batches.rows, "samples") as progress:
            if self._label and self._label.classes:
                numbers = np.fromiter(read(), np.int64)
                numbers, classes = _renumbered(numbers, list(self._label.classes), options.classes)
            else:
                numbers, classes = labels.number(read(), options.classes)
        if not facts:
            raise DataError(f"{self._batches.title} has no rows.")
        sizes, stamps = np.frombuffer(facts, np.int64).reshape(-1, 2).T
        if self._targets:
            several = [column.name for column in self._targets] if len(self._targets) > 1 else []
            classes = several or list(self._targets[0].classes)
        elif not self._label:
            named = {column.classes for _, column in self._stored if column.classes}
            classes = list(named.pop()) if len(named) == 1 else []
        keys = Strings.of(map(str, range(len(sizes))))
        return Listing(keys, sizes, stamps, numbers, classes, is_positional=True)

    def _rows(self) -> Iterator[tuple[list[Any] | BadMediaError, labels.Label]]:
        columns = [column for _, column in self._stored] + self._targets
        columns += [self._label] if self._label else []
        index = 0
        for batch in self._batches.read(columns):
            if self._files[-1:] != [batch.file]:
                self._files.append(batch.file)
                self._firsts.append(index)
            by_column = [column.cells(batch.rows) for column in columns]
            if self._referrer:
                self._referrer.begin(batch, by_column)
            for row, cells in enumerate(zip(*by_column, strict=True)):
                if not index:
                    _check_not_paths(self._stored, cells)
                values: list[Any] | BadMediaError
                try:
                    values, label = self._values(cells), self._class_of(cells[-1], index)
                except BadMediaError as problem:
                    values, label = problem, labels.UNLABELLED
                if self._referrer:
                    self._referrer.refer(row, cells, values)
                yield values, label
                index += 1

    def _class_of(self, cell: Any, index: int) -> labels.Label:
        if self._label is None or cell is None or cell == "":
            return labels.UNLABELLED
        if isinstance(cell, str):
            return self._spellings.label(cell.strip(), self.describe_sample(index))
        if self._label.kind is Kind.CLASS and cell != labels.UNLABELLED:
            checked_class(self._label, cell)
        return int(cell)

    def _find_masks(self, cells: tuple[Any, ...]) -> None:
        row = {f: (column, cell) for (f, column), cell in zip(self._stored, cells, strict=False)}
        fields = with_masks(list(row), lambda field: self._value(field, *row[field]))
        self._stored = [(f, column) for f, (column, _) in zip(fields, row.values(), strict=True)]
        self._has_roles = True

    def _values(self, cells: tuple[Any, ...]) -> list[Any]:
        if not self._has_roles:
            self._find_masks(cells)
        values = [self._value(*pair, cell) for pair, cell in zip(self._stored, cells, strict=False)]
        for place, value in enumerate(values):
            if isinstance(value, np.ndarray) and value.ndim > 1 and len(value):
                shapes = self._row_shapes.setdefault(place, set())
                if len(shapes) < 2:
                    shapes.add(value.shape[1:])
        if self._targets:
            values.append(y := as_target(self._targets, cells[len(values) :]))
            if self._target_shape is None:
                self._target_shape = y.shape
            if y.shape != self._target_shape:
                raise BadMediaError(
                    f"has a target of shape {y.shape}, and the first row one of "
                    f"{self._target_shape}; if they list classes, cast them to ClassLabel"
                )
        return values

    def _value(self, field: Field, column: LeafColumn, cell: Any) -> Any:
        if cell is None:
            raise BadMediaError(f"has no {column.name}")
        if column.kind is Kind.CLASSES and field.name in LABEL_NAMES:
            return as_target([column], (cell,))
        if column.kind not in (Kind.PICTURE, Kind.BYTES):
            return as_array(column, cell, column.dtype) if column.dtype else cell
        convert = picture_mark(field) if column.kind is Kind.PICTURE else bytes
        if not isinstance(cell, bytes):
            path = locate(cell, self._storage)
            if not self._batches.may_read(path):
                raise BadMediaError(f"has no bytes in {column.name}, but only the path {path}")
            if not column.mode:
                return InFile(convert, path)
            cell = InFile(bytes, path).read()
            if self._referrer and self._in_mode(field, column.mode, cell) is cell:
                return InFile(convert, path)
        return convert(self._in_mode(field, column.mode, cell) if column.mode else cell)

    def _in_mode(self, field: Field, mode: str, file: bytes) -> bytes:
        """An image file with the pixels that `datasets.Image(mode=mode)` gives."""
        stored = header_of(file).mode
        # A grey image loads as RGB anyway. Until roles are known, it must not pass for a mask.
        is_image = self._has_roles and field.role is Role.IMAGE
        if stored == mode or (is_image and (stored, mode) == ("L", "RGB")):
            return file
        try:
            picture: PIL.Image.Image = PIL.Image.open(io.BytesIO(file))
            # Dithering depends on the orientation, and a picture of numbers cannot keep its EXIF.
            if self._is_upright and mode in ("1", "P", "I", "F"):
                picture = PIL.ImageOps.exif_transpose(picture)
            converted = picture.convert(mode)
            converted.info.clear()
            if mode in ("I", "F"):
                return picture_mark(field)(converted)._file()
            converted.save(buffer := io.BytesIO(), "PNG", exif=picture.getexif())
            return buffer.getvalue()
        except (OSError, ValueError, SyntaxError) as error:
            raise BadMediaError(f"has a {field.name} that cannot become {mode}: {error}") from None

    def describe_sample(self, index: int) -> str:
        file = bisect.bisect_right(self._firsts, index) - 1
        return f"Row {index - self._firsts[file]} (from 0) of {self._files[file]}"

    def values(self, index: int) -> list[Any]:
        values: list[Any] | BadMediaError = self._kept.take(index)
        if isinstance(values, BadMediaError):
            raise values
        # An empty list, as of boxes, has rows of the shape that those of all other samples have.
        for place, shapes in self._row_shapes.items():
            if len(shapes) == 1 and not len(values[place]):
                values[place] = values[place].reshape(0, *min(shapes))
        return [self._referrer.complete(index, v) for v in values] if self._referrer else values

    def build(self, index: int, record: Record) -> None:
        super().build(index, record)
        if self._referrer:
            record.columns |= self._referrer.index_columns(index)

    def only(self, samples: Array) -> FieldSource:
        if not self._referrer:
            return super().only(samples)
        return WithColumns(self, samples, list(map(self._referrer.index_columns, samples.tolist())))


def _label_column(choice: Choice) -> LeafColumn | None:
    """The column that gives class numbers. Fractions and lists are values like any other."""
    name = label_name(choice.fields)
    if len(candidates := choice.targets or ([choice.fields[name]] if name else [])) != 1:
        return None
    column = candidates[0]
    if not choice.targets and name not in LABEL_NAMES and column.kind is Kind.TEXT:
        return None
    is_integer = column.kind is Kind.NUMBER and np.dtype(column.dtype).kind in "biu"
    return column if is_integer or column.kind in (Kind.CLASS, Kind.TEXT) else None


def _fields(choice: Choice, label: LeafColumn | None) -> Iterator[Field]:
    for name, column in choice.fields.items():
        if column is label and name == label_name(choice.fields):
            label = None
            yield LabelCodec.new_field(name)
        elif column.kind is Kind.PICTURE:
            yield picture_field(name)
        else:
            codec = BytesCodec if column.kind is Kind.BYTES else TextCodec
            yield (ArrayCodec if column.dtype else codec).new_field(name)
    if choice.is_pair:
        yield (ArrayCodec if choice.targets and not label else LabelCodec).new_field("y")


def _renumbered(numbers: Array, old: list[str], new: list[str] | None) -> tuple[Array, list[str]]:
    """Without `classes=`, the source's numbers stay, even where two classes have one name."""
    if new is None:
        return numbers, old
    return labels.number((old[n] if n >= 0 else labels.UNLABELLED for n in numbers), new)


def _size_and_stamp(values: list[Any] | BadMediaError) -> tuple[int, int]:
    state, total = xxhash.xxh3_64(), 0
    for value in values if isinstance(values, list) else ():
        if isinstance(value, InCell):
            data, size = value.stamp(), value.size or 0
        elif isinstance(value, InFile):
            size, changed = size_and_stamp(value.path)
            data = f"{value.path} {changed}".encode(errors="replace")
        else:
            data, size = stamp(value_of(value))
        state.update(data)
        state.update(b"%d" % size)
        total += size
    return total, state.intdigest() >> 1


def _report_unused_columns(batches: Batches, choice: Choice) -> None:
    """Name the unused columns. Without a label one of them may be it, which is an error."""
    used = [*choice.fields.values(), *choice.targets]
    if not (others := [column.name for column in batches.columns if column not in used]):
        return
    remedy = f"fields={suggestion(batches.columns)}"
    unclear = [name for name in others if not _ABOUT_THE_FILE.fullmatch(name)]
    if unclear and not choice.targets:
        meaning = f' The column "{FOLDER}" names the folder of each file.' * (FOLDER in unclear)
        raise UsageError(
            f"{batches.title} has no label, and {some(unclear)} would be left out.{meaning}\n"
            f"Choose the label, as in target={unclear[-1]!r}, or say what a sample holds, as in "
            f"{remedy}."
        )
    tell(f"Samples are (x, y), without {some(others)}. To keep any, pass {remedy}.")


def _check_not_paths(stored: list[tuple[Field, LeafColumn]], cells: tuple[Any, ...]) -> None:
    """Refuse the paths of images where the images themselves must have been meant."""
    for (field, column), cell in zip(stored, cells, strict=False):
        if column.kind is not Kind.TEXT or suffix_of(cell or "") not in SUFFIXES["images"]:
            continue
        is_alone = len(stored) == 1 and field.name != "text"
        if is_alone or field.name in ("image", "img") or is_mask_name(field.name):
            raise UsageError(
                f"The column {column.name} holds paths such as {cell!r}, and no pictures.\n"
                "To pack the files, pass root= with a Parquet file, or cast a dataset's column to "
                'datasets.Image(). To pack the paths, name the field "text".'
            )
