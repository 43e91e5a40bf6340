"""`manifest.json`: what a pack holds. docs/formats.md describes each field.

A manifest may come from a stranger. Every value is checked here before anything else sees it. Only
that of a pack in place points outside its folder, and what is read there must match its checksums.
"""

import dataclasses
import functools
import json
import re
import typing
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from forebay._system.reading import File
from forebay._system.remote import Location, RemoteFile, open_file
from forebay._system.sizes import MIB, format_size
from forebay.data.codecs.array import DTYPES
from forebay.data.codecs.catalogue import CODECS, codec_of, has_rows
from forebay.data.codecs.tokens import is_tokenized, token_spec
from forebay.data.spec import Field, Role, Spec
from forebay.errors import DataError

NAME = "manifest.json"
INDEX_NAME = "index.arrow"
SKIPPED_NAME = "skipped.jsonl"
FORMAT = "forebay-pack"
VERSION = 3
"""The version that is written. Every version up to it can be read."""

FIELD_NAME = re.compile(r"[\w-]{1,64}")
DEEPEST = 8
"""The most names that dots may join into the name of a field in nested dicts."""
MOST_BYTES = 64 * MIB
SHARD_NAMES = re.compile(r"shard-(\d{5,})\.tar")
INDEX_NAMES = re.compile(r"index(-\d{5,})?\.arrow")


def shard_name(number: int) -> str:
    return f"shard-{number:05d}.tar"


def index_name(generation: int) -> str:
    return f"index-{generation:05d}.arrow" if generation else INDEX_NAME


def digest(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


@dataclass(frozen=True)
class Extent:
    """Where the values of one column lie in the index file."""

    type: str
    offset: int
    count: int
    checksum: str


@dataclass(frozen=True)
class FieldEntry:
    """A field as the manifest has it."""

    name: str
    type: str
    dtype: str = "uint8"
    shape: list[int] = dataclasses.field(default_factory=list)
    max_error: float = 0.0
    exif_rotate: bool = False
    box_format: str = "xyxy"
    flip_pairs: list[list[list[int]]] = dataclasses.field(default_factory=list)
    vocabulary: str = ""
    pad_id: int = 0
    tiled: bool = False

    @classmethod
    def of(cls, field: Field) -> "FieldEntry":
        details = field.max_error, field.exif_rotate, field.box_format
        pairs = [list(map(list, pair_list)) for pair_list in field.flip_pairs]
        rest = field.vocabulary, field.pad_id, field.tiled
        return cls(field.name, field.codec, field.dtype, list(field.shape), *details, pairs, *rest)

    def to_field(self) -> Field:
        return CODECS[self.type].new_field(
            self.name,
            dtype=self.dtype,
            shape=tuple(self.shape),
            max_error=self.max_error,
            exif_rotate=self.exif_rotate,
            box_format=self.box_format,
            flip_pairs=tuple(tuple(map(tuple, pair_list)) for pair_list in self.flip_pairs),
            vocabulary=self.vocabulary,
            pad_id=self.pad_id,
            tiled=self.tiled,
        )


def entries_of(spec: Spec) -> list[dict[str, Any]]:
    """Return the fields as JSON. A new key here would change every older pack's fingerprint."""
    entries = [dataclasses.asdict(FieldEntry.of(field)) for field in spec.fields]
    for entry, field in zip(entries, spec.fields, strict=True):
        if field.role is not Role.BOXES:
            del entry["box_format"]
        if not field.flip_pairs:
            del entry["flip_pairs"]
        if not field.tiled:
            del entry["tiled"]
        if not field.vocabulary:
            del entry["vocabulary"], entry["pad_id"]
    return entries


@dataclass(frozen=True)
class PackOrigin:
    """What a pack was made from."""

    kind: str
    fingerprint: str
    bytes: int
    resize: list[int]
    fps: float = dataclasses.field(default=0.0, compare=False)
    quality: float = dataclasses.field(default=0.0, compare=False)
    """These two are 0 if they were not given, and before version 3. The fingerprint covers them."""


@dataclass(frozen=True)
class Manifest:
    """The content of `manifest.json`."""

    samples: int
    fields: list[FieldEntry]
    classes: list[str]
    shard_bytes: list[int]
    shard_rows: int
    block_records: int
    window_blocks: int
    run_blocks: int
    columns: dict[str, Extent]
    index_bytes: int
    index_checksum: str
    skipped: int
    source: PackOrigin
    named: bool
    """Whether a sample is a dict."""
    table: list[str]
    """For a table, the content of its schema, its metadata and its features."""
    version: int = VERSION
    root: str = ""
    """For a pack in place, the address of the folder that holds the source's files."""
    generation: int = 0
    """How many updates the pack has had. They leave 0 in `shard_bytes` for a shard that is gone."""
    next_record: int = 0
    """After an update, the first record number that has never been used."""

    @property
    def index_name(self) -> str:
        return index_name(self.generation)

    @functools.cached_property
    def spec(self) -> Spec:
        return Spec(tuple(entry.to_field() for entry in self.fields), self.named)

    def to_bytes(self) -> bytes:
        content = {"format": FORMAT, "version": self.version, **dataclasses.asdict(self)}
        content["fields"] = entries_of(self.spec)
        for name in ("root", "generation", "next_record"):
            if not content[name]:
                del content[name]
        for name in ("fps", "quality"):
            if not content["source"][name]:
                del content["source"][name]
        return json.dumps({**content, "checksum": _checksum(content)}, indent=1).encode() + b"\n"


def _checksum(content: dict[str, Any]) -> str:
    return digest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def damaged(path: Location, problem: str) -> DataError:
    fix = "Copy the pack again, or delete it and pack its source anew."
    return DataError(f"{path} is damaged: {problem}.\n{fix}")


def open_member(path: Location) -> File | RemoteFile:
    """One of a pack's own files. A link could lead outside the pack, and is refused."""
    try:
        return open_file(path, follow_links=False)
    except OSError as error:
        raise DataError(
            f"Could not open {path}: {error.strerror}.\n"
            "A pack is a folder of plain files. Check that all of them were copied, and no links."
        ) from None


def read_manifest(folder: Location) -> Manifest:
    return checked(folder / NAME, read_json(folder / NAME))


def read_json(path: Location) -> Any:
    file = open_member(path)
    if file.size > MOST_BYTES:
        raise damaged(path, f"it has {format_size(file.size)}, and the limit is 64 MiB")
    data = np.empty(file.size, np.uint8)
    try:
        return json.loads(data[: file.read(0, data.data)].tobytes())
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(path, f"it is not readable JSON ({error})") from None


def checked(path: Location, content: Any) -> Manifest:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise DataError(f"{path} is not the manifest of a forebay pack.")
    if content.get("version") not in range(1, VERSION + 1):
        raise DataError(
            f"{path} has format version {content.get('version')!r:.20}, and this forebay reads "
            f"versions 1 to {VERSION}.\nUpgrade forebay to open this pack."
        )
    try:
        if content.pop("checksum", None) != _checksum(content):
            raise ValueError("it does not match its checksum")
        manifest: Manifest = _typed(Manifest, content, "the manifest")
    except (ValueError, RecursionError) as error:
        raise damaged(path, str(error)) from None
    sizes = manifest.samples, manifest.block_records, manifest.window_blocks, manifest.run_blocks
    if min(sizes) < 1:
        raise damaged(path, "samples and the sizes of blocks must be positive")
    if not (all(entry.type in CODECS for entry in manifest.fields) and _is_known(manifest.spec)):
        raise damaged(path, "its fields are of no kind that this forebay knows")
    return manifest


def _is_known(spec: Spec) -> bool:
    """Whether the fields are a combination that forebay writes."""
    fields = spec.fields
    values = [field for field in fields if not field.is_label]
    if not values or len(values) + 1 < len(fields) or not _form_a_tree(fields):
        return False
    if not all(
        field.dtype in DTYPES and len(field.shape) <= 32 and codec_of(field).accepts(field)
        for field in fields
    ):
        return False
    if any(field.tiled != codec_of(field).has_tiles for field in fields):
        return False
    if is_tokenized(spec):
        return spec == token_spec(fields[0].dtype, fields[0].vocabulary, fields[0].pad_id)
    if any(field.timed for field in fields):
        return not has_rows(spec)
    return not has_rows(spec) or all(codec_of(field).in_rows for field in values)


def _form_a_tree(fields: tuple[Field, ...]) -> bool:
    """Whether each name is sound, and none is that of another field or of a dict that holds one."""
    paths = {tuple(field.name.split(".")) for field in fields}
    return len(paths) == len(fields) and all(
        len(path) <= DEEPEST
        and all(map(FIELD_NAME.fullmatch, path))
        and not any(path[:length] in paths for length in range(len(path)))
        for path in paths
    )


def _typed(kind: Any, value: Any, name: str) -> Any:
    """Convert JSON to the annotation `kind`, or raise a `ValueError` that names the bad value."""
    container, arguments = typing.get_origin(kind), typing.get_args(kind)
    is_class = dataclasses.is_dataclass(kind)
    if kind is FieldEntry and isinstance(value, dict):
        value = {"flip_pairs": [], **value}
    wanted: Any = dict if is_class else container or kind
    if value.__class__ is not wanted:
        raise ValueError(f"{name} is missing or has the wrong type")
    if is_class:
        fields = dataclasses.fields(kind)
        entries = ((field, value.get(field.name, field.default)) for field in fields)
        return kind(**{field.name: _typed(field.type, item, field.name) for field, item in entries})
    if container is list:
        return [_typed(arguments[0], item, name) for item in value]
    if container is dict:
        return {key: _typed(arguments[1], item, name) for key, item in value.items()}
    if kind is int and not 0 <= value < 1 << 56:
        raise ValueError(f"{name} is out of range")
    return value
