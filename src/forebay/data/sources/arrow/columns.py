"""Map the columns of an Arrow schema to fields, by their types and Hugging Face features."""

import enum
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from forebay._system.terminal import some
from forebay.data.inference import label_name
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
    depth: int = 0
    """The number of lists around a value."""
    is_turned: bool = False
    """Whether Hugging Face would apply the images' EXIF orientation."""

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def cells(self, batch: Any) -> list[Any]:
        """The column's values in a batch. An image is bytes or a path, and a null is `None`."""
        values = _plain(batch.column(self.path[0]))
        if self.kind is Kind.ARRAY and len(self.path) == 1 and _is_flat_list(values):
            numbers = values.flatten().to_numpy(zero_copy_only=False)
            return np.split(numbers, np.cumsum(values.value_lengths().to_numpy())[:-1])
        cells = [_inside(cell, self.path[1:]) for cell in values.to_pylist()]
        if self.kind in (Kind.PICTURE, Kind.BYTES):
            return [(c["bytes"] or c["path"]) if isinstance(c, dict) else c for c in cells]
        if self.kind is Kind.OTHER:
            return [json.dumps(cell, ensure_ascii=False, default=str) for cell in cells]
        return cells


def _plain(values: Any) -> Any:
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    return values.storage if isinstance(values, pa.ExtensionArray) else values


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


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
        for column in _leaves((field.name,), field.type, features.get(field.name), 0):
            if column.kind is Kind.BYTES and any(
                map(_is_picture, column.cells(first_rows(field.name)))
            ):
                column = LeafColumn(column.path, Kind.PICTURE)
            columns.append(column)
    return columns


def _is_picture(cell: Any) -> bool:
    if not isinstance(cell, bytes):
        return False
    is_bitmap = cell[:6] == b"BM" + len(cell).to_bytes(4, "little")
    return cell.startswith(_SIGNATURES) or cell[8:12] == b"WEBP" or is_bitmap


def _leaves(path: tuple[str, ...], kind: Any, feature: Any, depth: int) -> Iterator[LeafColumn]:
    feature = feature[0] if isinstance(feature, list) else feature or {}
    kind = getattr(kind, "storage_type", kind)
    named = feature.get("_type")
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    # A list is either a feature with a "feature" inside, or just brackets around one.
    inner = feature.get("feature", feature) if isinstance(named, str) else feature
    if _is_list(kind):
        yield from _leaves(path, kind.value_type, inner, depth + 1)
    elif pa.types.is_struct(kind) and {field.name for field in kind} != {"bytes", "path"}:
        for field in kind:
            yield from _leaves((*path, field.name), field.type, inner.get(field.name), depth)
    elif named == "ClassLabel" and depth < 2:
        names = tuple(map(str, feature.get("names") or range(feature.get("num_classes", 0))))
        yield LeafColumn(path, Kind.CLASSES if depth else Kind.CLASS, "int64", names, depth)
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        dtype = np.dtype(kind.to_pandas_dtype()).name
        yield LeafColumn(path, Kind.ARRAY if depth else Kind.NUMBER, dtype, depth=depth)
    elif depth:
        yield LeafColumn(path, Kind.FILES if "binary" in str(kind) else Kind.OTHER)
    elif named == "Image":
        yield LeafColumn(path, Kind.PICTURE, is_turned=True)
    elif "binary" in str(kind):
        yield LeafColumn(path, Kind.BYTES)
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
        raise refuse(f"has no column {name!r}", "Name one of those.")

    if fields and target:
        raise UsageError('Give fields or target, not both. The field called "label" is the class.')
    if fields:
        chosen = {name: find(column) for name, column in fields.items()}
        if lists := [column.name for column in chosen.values() if column.kind is Kind.FILES]:
            remedy = "Give each a row of its own, or yield samples from a generator."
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
