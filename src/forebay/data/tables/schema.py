"""How a table becomes features: a schema, metadata and a list of features, in TensorFX's files."""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from forebay._system.local_paths import local_path
from forebay._system.terminal import some
from forebay._system.text import read_whole
from forebay.errors import DataError

FILES = ("schema.yaml", "metadata.json", "features.yaml")
MOST_WIDTH = 1 << 20
MOST_ONE_HOT, DENSE_BUCKETS = 500, 256
"""The most categories, and the most buckets of words, for a model without embeddings."""
NEEDS = {"one-hot": ["entries"], "embedding": ["entries"], "scale": ["min", "max"]}
"""What a type of feature takes from the metadata."""
OF_NAMES = ("one-hot", "embedding", "tokens")
OF_DATES = ("cycle", "calendar")
ORDERS = ("day-first", "month-first")
"""The ways to read a date such as 03/04/2021."""
KNOTS = {"year": 24, "month": 31, "week": 7, "day": 24}
"""For each cycle, the evenly spaced points in it that each get a feature."""
CALENDAR_ENTRIES = 12 * 31 + 12 * 5 * 7

_MOST_BYTES = 32_000_000
_MOST_FEATURES = 200_000
_MOST_TOKENS, _MOST_BUCKETS = 256, 1 << 22
_COLUMN_TYPES = dict.fromkeys(("numeric", "integer", "real"), "numeric")
_COLUMN_TYPES |= {"discrete": "discrete", "date": "date"}
_SETTINGS = {
    **dict.fromkeys(("identity", "log", "one-hot", "embedding", "missing", "target", "concat"), ()),
    "calendar": (),
    "cycle": ("period",),
    "tokens": ("count", "buckets"),
    "scale": ("min", "max"),
    "bucketize": ("boundaries",),
    "piecewise": ("boundaries",),
}


@dataclass(frozen=True)
class Feature:
    """One input feature: its type, the column that it is made from, and its settings."""

    type: str
    column: str
    numbers: list[float] = field(default_factory=list)
    """The boundaries, the range to scale to, or the count of tokens and their buckets."""
    period: str = ""

    @property
    def stored_width(self) -> int:
        return int(self.numbers[0]) if self.type == "tokens" else 1 + (self.type == "calendar")


@dataclass(frozen=True)
class Features:
    """The input features, the target column, and the column that identifies each row."""

    inputs: list[Feature]
    target: str
    key: str | None = None


@dataclass(frozen=True)
class Given:
    """The parts of a `TableSpec` that the user gave. The rest is inferred."""

    schema: dict[str, str] | None = None
    metadata: dict[str, dict[str, Any]] = field(default_factory=dict)
    features: Features | None = None


@dataclass(frozen=True)
class TableSpec:
    """A table's column types, column statistics and features."""

    schema: dict[str, str]
    metadata: dict[str, dict[str, Any]]
    features: Features

    @property
    def classes(self) -> list[str]:
        """The class names. The list is empty for regression."""
        return list(self.metadata.get(self.features.target, {}).get("entries", []))

    def width(self, feature: Feature) -> int:
        if feature.type == "one-hot":
            return len(self.metadata[feature.column]["entries"]) + 1
        if feature.type == "embedding":
            return min(len(self.metadata[feature.column]["entries"]), MOST_ONE_HOT) + 1
        if feature.type == "tokens":
            return min(int(feature.numbers[1]), DENSE_BUCKETS)
        if feature.type == "calendar":
            return CALENDAR_ENTRIES
        if feature.type == "cycle":
            return KNOTS[feature.period] + 2
        change = {"bucketize": 1, "piecewise": -1}.get(feature.type)
        return 1 if change is None else len(feature.numbers) + change

    def embedded(self, feature: Feature) -> int:
        """The number of rows in a feature's embedding, or 0 if it has none."""
        if feature.type == "embedding":
            return len(self.metadata[feature.column]["entries"]) + 1
        if feature.type == "calendar":
            return CALENDAR_ENTRIES + 1
        return int(feature.numbers[1]) + 1 if feature.type == "tokens" else 0

    def texts(self) -> list[str]:
        """The content of each of `FILES`."""
        fields = [{"name": name, "type": kind} for name, kind in self.schema.items()]
        features: list[dict[str, Any]] = [
            {"name": "X", "type": "concat", "features": list(map(_as_yaml, self.features.inputs))},
            {"name": "Y", "type": "target", "fields": [self.features.target]},
        ]
        if self.features.key:
            features.append({"name": "key", "type": "identity", "fields": [self.features.key]})
        schema, listed = (
            yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
            for content in ({"fields": fields}, {"features": features})
        )
        return [schema, json.dumps(self.metadata, indent=1, ensure_ascii=False) + "\n", listed]


def _as_yaml(feature: Feature) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": feature.column, "type": feature.type}
    if feature.type == "scale":
        entry["transform"] = dict(zip(("min", "max"), feature.numbers, strict=True))
    elif feature.type == "tokens":
        entry["transform"] = dict(zip(_SETTINGS["tokens"], map(int, feature.numbers), strict=True))
    elif feature.period:
        entry["transform"] = {"period": feature.period}
    elif feature.numbers:
        numbers = (repr(number).removesuffix(".0") for number in feature.numbers)
        entry["transform"] = {"boundaries": ",".join(numbers)}
    return entry


def read_given(*paths: str | Path | None) -> Given:
    """Read a path, or `None`, for each of `FILES`."""
    texts = [
        None if path is None else read_whole(local_path(path, name), _MOST_BYTES)
        for name, path in zip(FILES, paths, strict=True)
    ]
    return parse_given(texts, list(map(str, paths)))


def parse_given(texts: list[Any], names: list[str]) -> Given:
    parts: list[Any] = []
    for text, name, parse in zip(texts, names, (_schema, _metadata, _features), strict=True):
        try:
            parts.append(None if text is None else parse(text))
        except (ValueError, yaml.YAMLError, RecursionError) as error:
            raise DataError(f"{name}: {error}".replace('in "<unicode string>", ', "at ")) from None
    return Given(parts[0], parts[1] or {}, parts[2])


def _yaml_list(text: str, key: str) -> list[Any]:
    # Every value stays text, or a column named `no` would be False.
    return _list(_mapping(yaml.load(text, yaml.BaseLoader), "the file").get(key), key)


def _list(value: Any, what: str) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise ValueError(f"it needs a list of {what}.")
    return value


def _mapping(value: Any, what: str, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a mapping of names to values.")
    entries = {key.strip().lower(): item for key, item in value.items()}
    if keys is not None and (unknown := sorted(entries.keys() - set(keys))):
        raise ValueError(f"{what} has {unknown[0]!r}, and takes {', '.join(keys) or 'nothing'}.")
    return entries


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{what} is missing, or is not text.")
    return value.strip()


def _number(value: Any, what: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    shown = f"a {type(value).__name__}" if isinstance(value, list | dict) else f"{value!r:.40}"
    raise ValueError(f"{what} must be a number such as 1.5, not {shown}.")


def _kind(entry: dict[str, Any], name: str, kinds: Any, default: str | None = None) -> str:
    kind = _text(entry.get("type", default), f"the type of {name}").lower().replace("_", "-")
    if kind not in kinds:
        raise ValueError(f"{name} has the type {kind!r}. Use one of {', '.join(kinds)}.")
    return kind


def _one_of(value: Any, what: str, choices: Any) -> str:
    if (text := _text(value, what).lower()) not in choices:
        raise ValueError(f"{what} is {text!r}. Use one of {', '.join(choices)}.")
    return text


def _schema(text: str) -> dict[str, str]:
    schema: dict[str, str] = {}
    for number, item in enumerate(_yaml_list(text, "fields"), start=1):
        entry = _mapping(item, f"field {number}")
        if (name := _text(entry.get("name"), f"the name of field {number}")) in schema:
            raise ValueError(f"the field {name} is listed twice.")
        schema[name] = _COLUMN_TYPES[_kind(entry, name, _COLUMN_TYPES)]
    return schema


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"{key!r} is given twice.")
        entries[key] = value
    return entries


def _metadata(text: str) -> dict[str, dict[str, Any]]:
    _mapping(content := json.loads(text, object_pairs_hook=_unique_keys), "the file")
    metadata = {}
    for name, item in content.items():
        entry = _mapping(item, name)
        facts: dict[str, Any] = {
            key: _number(entry[key], f"{key} of {name}")
            for key in ("min", "max", "mean", "std")
            if key in entry
        }
        if "order" in entry:
            facts["order"] = _one_of(entry["order"], f"the order of {name}", ORDERS)
        nested = _mapping(entry.get("vocab", {}), f"vocab of {name}")
        entries = entry.get("entries", entry.get("vocab.entries", nested.get("entries")))
        if entries is not None:
            if not isinstance(entries, list) or any(isinstance(e, list | dict) for e in entries):
                raise ValueError(f"the entries of {name} must be a list of names.")
            facts["entries"] = list(_unique_keys([(str(entry).strip(), None) for entry in entries]))
        metadata[name.strip()] = facts
    return metadata


def _features(text: str) -> Features:
    parts: dict[str, list[Feature]] = {}
    for item in _yaml_list(text, "features"):
        name = _text(_mapping(item, "a feature").get("name"), "a feature's name")
        flat = list(itertools.islice(_flatten(item), _MOST_FEATURES + 1))
        role = "y" if flat[0].type == "target" else name.lower()
        if role not in ("x", "y", "key") or role in parts:
            raise ValueError(f"{name} has no use: the features are one X, one Y and perhaps a key.")
        if len(flat) > (_MOST_FEATURES if role == "x" else 1):
            raise ValueError(f"{name} is made of too many fields.")
        parts[role] = flat
    if lacking := [role.upper() for role in ("x", "y") if role not in parts]:
        raise ValueError(f"it lacks the feature {some(lacking)}.")
    if any(feature.type == "target" for feature in parts["x"]):
        raise ValueError("X holds a feature of the type target.")
    if parts["y"][0].type not in ("target", "identity"):
        raise ValueError("Y must have the type target.")
    key = parts["key"][0].column if "key" in parts else None
    return Features(parts["x"], parts["y"][0].column, key)


def _flatten(item: Any) -> Iterator[Feature]:
    name = _text(_mapping(item, "a feature").get("name"), "a feature's name")
    entry = _mapping(item, name, ("name", "type", "fields", "features", "transform"))
    kind = _kind(entry, name, _SETTINGS, "identity")
    transform = _mapping(entry.get("transform") or {}, f"the transform of {name}", _SETTINGS[kind])
    if kind == "concat":
        for part in _list(entry.get("features"), f"features in {name}"):
            yield from _flatten(part)
        return
    numbers, period = [], ""
    if kind == "cycle":
        period = _one_of(transform.get("period"), f"the period of {name}", KNOTS)
    elif kind == "tokens":
        for key, most in (("count", _MOST_TOKENS), ("buckets", _MOST_BUCKETS)):
            numbers.append(number := _number(transform.get(key), f"{key} of {name}"))
            if not (1 <= number <= most and number.is_integer()):
                raise ValueError(f"{key} of {name} must be a whole number from 1 to {most:,}.")
    elif kind == "scale":
        ends = {"min": 0, "max": 1} | transform
        numbers = [_number(value, f"{end} of {name}") for end, value in ends.items()]
    elif _SETTINGS[kind]:
        boundaries = _items(transform.get("boundaries"), f"boundaries for {name}")
        numbers = [_number(value, f"a boundary of {name}") for value in boundaries]
        if sorted(set(numbers)) != numbers or len(numbers) < 1 + (kind == "piecewise"):
            raise ValueError(f"the boundaries of {name} must rise from each to the next.")
    for column in _items(entry.get("fields", [name]), f"fields in {name}"):
        yield Feature(kind, _text(column, f"a field of {name}"), numbers, period)


def _items(value: Any, what: str) -> list[Any]:
    return value.split(",") if isinstance(value, str) else _list(value, what)


def check_spec(spec: TableSpec) -> TableSpec:
    """Check that the schema, metadata and features agree, and return `spec`."""
    check_columns(spec.schema, spec.features)
    for feature in spec.features.inputs:
        needs = NEEDS.get(feature.type, [])
        if lacking := [key for key in needs if key not in spec.metadata.get(feature.column, {})]:
            raise DataError(f"The metadata lacks {' and '.join(lacking)} for {feature.column}.")
    if (width := sum(map(spec.width, spec.features.inputs))) > MOST_WIDTH:
        raise DataError(f"The features would be {width:,} wide, and the limit is {MOST_WIDTH:,}.")
    return spec


def check_columns(schema: dict[str, str], features: Features) -> None:
    used = [*(feature.column for feature in features.inputs), features.target, features.key]
    if unknown := [name for name in used if name and name not in schema]:
        raise DataError(
            f"The features use {some(unknown)}, which the schema lacks: it has "
            f"{some(list(schema), shown=20)}."
        )
    if schema[features.target] == "date":
        raise DataError(f"The target {features.target} must be numeric or discrete, and no date.")
    for feature in features.inputs:
        needed = "discrete" if feature.type in OF_NAMES else "numeric"
        if feature.type in OF_DATES or (schema[feature.column], needed) == ("date", "numeric"):
            needed = "date"
        if feature.column == features.target:
            raise DataError(f"{feature.column} is the target, and so cannot be a feature too.")
        if schema[feature.column] != needed:
            raise DataError(
                f"The feature type {feature.type} needs a {needed} field, and {feature.column} is "
                f"{schema[feature.column]}.\nChange its type in the schema or in the features."
            )


def read_spec(folder: Path) -> TableSpec:
    """Read a folder that has all of `FILES`."""
    return _complete(read_given(*(folder / name for name in FILES)))


def spec_from(texts: list[Any], names: list[str]) -> TableSpec:
    """Parse a complete spec from the content of each of `FILES`."""
    return _complete(parse_given(texts, names))


def _complete(given: Given) -> TableSpec:
    assert given.schema is not None
    assert given.features is not None
    return check_spec(TableSpec(given.schema, given.metadata, given.features))
