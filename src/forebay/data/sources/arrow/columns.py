"""Map the columns of an Arrow schema to fields, by their types and Hugging Face features."""

import contextlib
import dataclasses
import enum
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from forebay._system.terminal import some
from forebay.data.inference import LABEL_NAMES, label_name
from forebay.errors import UsageError

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*", b"GIF8")


class Kind(enum.StrEnum):
    """What the cells of a column hold."""

    PICTURE = "picture"
    CLASS = "class"
    CLASSES = "list of classes"
    TEXT = "text"
    BYTES = "bytes"
    NUMBER = "number"
    ARRAY = "array"
    FILES = "list of files"
    OTHER = "other"


@dataclass(frozen=True)
class LeafColumn:
    """One leaf column of an Arrow schema."""

    path: tuple[str, ...]
    """The top-level column's name, followed by the names of any nested struct fields."""
    kind: Kind
    dtype: str = ""
    classes: tuple[str, ...] = ()
    mode: str | None = None
    """The Pillow mode that Hugging Face would convert the images to."""
    is_file: bool = False
    """Whether the cells are files that Hugging Face would decode, such as sounds."""
    lengths: tuple[int, ...] = ()
    """The length of each list around a value, or 0 where the type does not fix it."""
    tensor: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """The shape that the innermost list is stored in, and the order of its axes."""

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def cells(self, batch: Any) -> list[Any]:
        """The column's values in a batch. An image is bytes or a path, and a null is `None`."""
        values = _plain(batch.column(self.path[0]))
        if self.kind is Kind.ARRAY and len(self.path) == 1 and _is_flat_list(values):
            numbers = values.flatten().to_numpy(zero_copy_only=False)
            return np.split(numbers, np.cumsum(values.value_lengths().to_numpy())[:-1])
        cells = values.to_pylist()
        if self.kind is Kind.OTHER:
            cells = [as_json(cell, values.type) for cell in cells]
        cells = [_inside(cell, self.path[1:]) for cell in cells]
        if self.kind in (Kind.PICTURE, Kind.BYTES):
            return [(c["bytes"] or c["path"]) if isinstance(c, dict) else c for c in cells]
        if self.kind is Kind.OTHER:
            return [json.dumps(cell, ensure_ascii=False, default=str) for cell in cells]
        return cells


def _plain(values: Any) -> Any:
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    return values.storage if isinstance(values, pa.ExtensionArray) else values


def _is_list(kind: Any) -> bool:
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and not pa.types.is_map(kind)


def as_json(cell: Any, kind: Any) -> Any:
    """A cell with its maps as dicts, and with any JSON text inside it parsed."""
    if cell is None:
        return None
    if getattr(kind, "extension_name", "") == "arrow.json":
        with contextlib.suppress(ValueError):
            return json.loads(cell)
    if pa.types.is_map(kind):
        entries = {str(key): as_json(value, kind.item_type) for key, value in cell}
        return entries if len(entries) == len(cell) else cell
    if _is_list(kind):
        return [as_json(item, kind.value_type) for item in cell]
    if pa.types.is_struct(kind):
        return {field.name: as_json(cell[field.name], field.type) for field in kind}
    return cell


def _is_flat_list(values: Any) -> bool:
    return not (_is_list(values.type.value_type) or values.null_count or values.values.null_count)


def _inside(cell: Any, path: tuple[str, ...]) -> Any:
    if cell is None or not path:
        return cell
    if isinstance(cell, list):
        return [_inside(item, path) for item in cell]
    return _inside(cell[path[0]], path[1:])


def columns_of(schema: Any, first_rows: Any) -> list[LeafColumn]:
    """List the leaf columns. `first_rows(name)` is sampled to tell images from other bytes."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        features = {}
    columns = []
    for field in schema:
        for column in _leaves((field.name,), field.type, features.get(field.name), ()):
            rows = first_rows(field.name) if column.kind is Kind.BYTES else None
            if rows is not None and any(map(_is_picture, column.cells(rows))):
                column = LeafColumn(column.path, Kind.PICTURE)
            columns.append(column)
    return columns


def _is_picture(cell: Any) -> bool:
    if not isinstance(cell, bytes):
        return False
    is_bitmap = cell[:6] == b"BM" + len(cell).to_bytes(4, "little")
    return cell.startswith(_SIGNATURES) or cell[8:12] == b"WEBP" or is_bitmap


def _leaves(
    path: tuple[str, ...], kind: Any, feature: Any, lengths: tuple[int, ...]
) -> Iterator[LeafColumn]:
    feature, depth = feature[0] if isinstance(feature, list) else feature or {}, len(lengths)
    if isinstance(kind, pa.FixedShapeTensorType):
        tensor = tuple(kind.shape), tuple(kind.permutation or range(len(kind.shape)))
        for column in _leaves(path, kind.storage_type, None, lengths):
            yield dataclasses.replace(column, tensor=tensor)
        return
    kind = getattr(kind, "storage_type", kind)
    named = feature.get("_type")
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    # A list is either a feature with a "feature" inside, or just brackets around one.
    inner = feature.get("feature", feature) if isinstance(named, str) else feature
    if _is_list(kind):
        # Hugging Face's Array2D and its like have their shape in the feature.
        first, *rest = (isinstance(named, str) and feature.get("shape")) or [0]
        inner = inner | {"shape": rest} if rest else inner
        length = getattr(kind, "list_size", first or 0)
        yield from _leaves(path, kind.value_type, inner, (*lengths, length))
    elif pa.types.is_map(kind):
        yield LeafColumn(path, Kind.FILES if "binary" in str(kind) else Kind.OTHER)
    elif pa.types.is_struct(kind) and {field.name for field in kind} != {"bytes", "path"}:
        for field in kind:
            yield from _leaves((*path, field.name), field.type, inner.get(field.name), lengths)
    elif named == "ClassLabel" and depth < 2:
        names = tuple(map(str, feature.get("names") or range(feature.get("num_classes", 0))))
        yield LeafColumn(
            path, Kind.CLASSES if depth else Kind.CLASS, "int64", names, lengths=lengths
        )
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        dtype = np.dtype(kind.to_pandas_dtype()).name
        yield LeafColumn(path, Kind.ARRAY if depth else Kind.NUMBER, dtype, lengths=lengths)
    elif depth:
        yield LeafColumn(path, Kind.FILES if "binary" in str(kind) else Kind.OTHER, lengths=lengths)
    elif named == "Image":
        yield LeafColumn(path, Kind.PICTURE, mode=feature.get("mode"))
    elif "binary" in str(kind):
        yield LeafColumn(path, Kind.BYTES, is_file=pa.types.is_struct(kind))
    else:
        yield LeafColumn(path, Kind.TEXT if "string" in str(kind) else Kind.OTHER)


@dataclass(frozen=True)
class Choice:
    """The columns that make a sample."""

    fields: dict[str, LeafColumn]
    targets: list[LeafColumn]
    """Without `fields=`, the columns that make `y`."""
    is_pair: bool


def choose(
    title: str,
    columns: list[LeafColumn],
    fields: dict[str, str] | None,
    target: tuple[str | int, ...] | None,
) -> Choice:
    def refuse(problem: str, remedy: str) -> UsageError:
        listed = some([f"{column.name} ({column.kind})" for column in columns], shown=30)
        return UsageError(f"{title} {problem}. Its columns are {listed}.\n{remedy}")

    def find(name: str | int) -> LeafColumn:
        by_name = {str(number): column for number, column in enumerate(columns, 1)}
        if column := (by_name | {column.name: column for column in columns}).get(str(name)):
            return column
        if whole := whole_column(columns, str(name)):
            return whole
        raise refuse(f"has no column {name!r}", "Name one of those.")

    if fields and target:
        raise UsageError('Give fields or target, not both. The field called "label" is the class.')
    if fields:
        chosen = {name: find(column) for name, column in fields.items()}
        if lists := [column.name for column in chosen.values() if column.kind is Kind.FILES]:
            remedy = "Name one entry of a struct, give each file a row, or pack from a generator."
            raise refuse(f"has several files in each cell of {some(lists)}", remedy)
        return Choice(chosen, [], False)
    pictures = [column for column in columns if column.kind is Kind.PICTURE]
    if len(pictures) != 1:
        problem = f"has {len(pictures)} columns of pictures" if pictures else "has no pictures"
        remedy = f"Say what a sample holds, as in fields={suggestion(columns)}."
        if pictures:
            raise refuse(problem, f'{remedy} A picture called "mask" is taken as one.')
        raise refuse(problem, f"{remedy} A table needs its target, and a column of paths its root.")
    targets = list(map(find, target)) if target else _labels(columns)
    if len(targets) > 1 and not target:
        raise refuse("has several labels", f"Choose one, as in target={targets[0].name!r}.")
    usable = [Kind.NUMBER] if len(targets) > 1 else [*_CLASS_KINDS, Kind.NUMBER, Kind.ARRAY]
    if unfit := [column.name for column in targets if column.kind not in usable]:
        raise refuse(
            f"cannot have {some(unfit)} as a target",
            "Give one column of classes or of numbers, or several of numbers.",
        )
    return Choice({"x": pictures[0]}, targets, True)


def whole_column(columns: list[LeafColumn], name: str) -> LeafColumn | None:
    """A struct or a list of structs, such as a chat's messages, as one column of JSON text."""
    inside = [column for column in columns if column.name.startswith(f"{name}.")]
    for column in inside[:1]:
        for depth in range(1, len(column.path)):
            if ".".join(column.path[:depth]) == name:
                has_files = any(c.kind in (Kind.PICTURE, Kind.BYTES, Kind.FILES) for c in inside)
                return LeafColumn(column.path[:depth], Kind.FILES if has_files else Kind.OTHER)
    return None


def every_field(columns: list[LeafColumn], target: tuple[str | int, ...] | None) -> dict[str, str]:
    """A `fields=` that takes all columns. A lone `target` is the field called label."""
    names = dict.fromkeys(column.path[0] for column in columns)
    fields = {re.sub(r"[^\w-]", "_", name, flags=re.ASCII): name for name in names}
    if target is None:
        return fields
    others = {field: name for field, name in fields.items() if name != target[0]}
    return {f: name for f, name in others.items() if f not in LABEL_NAMES} | {
        "label": str(target[0])
    }


_CLASS_KINDS = (Kind.CLASS, Kind.CLASSES, Kind.TEXT)


def _labels(columns: list[LeafColumn]) -> list[LeafColumn]:
    """Find label columns. Classes nested in a struct label objects, so they do not count."""
    outer = [column for column in columns if len(column.path) == 1]
    plain = [column for column in outer if column.kind in (Kind.TEXT, Kind.NUMBER)]
    named = [column for column in plain if label_name([column.name.lower()])]
    return [c for c in outer if c in named or c.kind in (Kind.CLASS, Kind.CLASSES)]


def suggestion(columns: list[LeafColumn]) -> str:
    """A `fields=` that takes the first few columns."""
    names = {re.sub(r"\W", "_", column.name): column.name for column in columns[:8]}
    return json.dumps(names, ensure_ascii=False)
