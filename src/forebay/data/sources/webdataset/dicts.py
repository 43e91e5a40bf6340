import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay._system.terminal import some
from forebay.data import labels, timed_marks
from forebay.data.codecs.array import ArrayCodec
from forebay.data.codecs.flow import FlowCodec
from forebay.data.codecs.label import LabelCodec
from forebay.data.codecs.text import BytesCodec, TextCodec
from forebay.data.inference import LABEL_NAMES, label_name
from forebay.data.sources import timed_values
from forebay.data.sources.fields import (
    FieldSource,
    InFile,
    picture_field,
    picture_mark,
    with_first_masks,
)
from forebay.data.sources.in_place import check_fields, in_tars
from forebay.data.sources.listing import Listing
from forebay.data.sources.options import VIDEO_OPTIONS, Options
from forebay.data.sources.webdataset.samples import Chosen, TarMember, TarSamples, split_name
from forebay.data.spec import Field, Spec
from forebay.data.suffixes import IMAGE_SUFFIXES, SUFFIXES
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError
from forebay.media.npy import read_npy

_KINDS = {
    **dict.fromkeys(IMAGE_SUFFIXES, "a picture"),
    **dict.fromkeys(("txt", "text", "transcript", "json", "jsn"), "text"),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), "an integer"),
    "npy": "an array",
    "flo": "flow",
    **dict.fromkeys(SUFFIXES["video"], "a video"),
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,19}")


class _Wanted(NamedTuple):
    """A field, with the endings of the tar members that can supply it."""

    field: Field
    convert: Callable[[bytes], Any] | None
    """`None` for a picture, whose mark follows from its field."""
    endings: list[str]
    """The first of them that a sample has is taken."""

    @property
    def spelled(self) -> str:
        return " or ".join(f".{ending}" for ending in self.endings)


class WebDatasetFields(FieldSource):
    """WebDataset tars as dict samples. `fields=` gives the ending of each field's member."""

    def __init__(self, paths: Iterable[Location], options: Options) -> None:
        assert options.fields is not None
        label = label_name(options.fields)
        self._wanted = [_wanted(name, given, label) for name, given in options.fields.items()]
        spec = Spec(tuple(wanted.field for wanted in self._wanted), named=True)
        if sum(field.is_label for field in spec.fields) > 1:
            raise UsageError("fields has both label and y, and a sample has one class. Rename one.")
        if spec.label and len(spec.fields) == 1:
            raise UsageError("fields has only a label. Add the field that it is the label of.")
        taken = "fields", "resize", "max_error", "exif_rotate", *VIDEO_OPTIONS
        options.allow("WebDataset tars with these fields", *taken, "classes" if spec.label else "")
        check_fields(spec.fields, options)
        self._samples = samples = TarSamples(paths := list(paths), self._choose)
        for wanted in self._wanted:
            if not any(samples.endings[ending] for ending in wanted.endings):
                raise DataError(
                    f"No sample in {some(paths)} has a {wanted.spelled} member for the field "
                    f"{wanted.field.name}. The members: {samples.endings_found()}.\n"
                    f"Choose among them, as in {samples.fields_for_all()}."
                )
        numbered = labels.number(samples.take_labels(), options.classes)
        # Other endings under the same names make another pack.
        chosen = xxhash.xxh3_64_intdigest(repr([w.endings for w in self._wanted]).encode()) >> 1
        listing = Listing(samples.keys(), samples.sizes, samples.stamps ^ chosen, *numbered)
        stored = [field for field in spec.fields if not field.is_label]
        fields = with_first_masks(
            spec.fields, len(samples.sizes), lambda f, index: self.values(index)[stored.index(f)]
        )
        self._wanted = [w._replace(field=f) for w, f in zip(self._wanted, fields, strict=True)]
        listing = in_tars(listing, fields, options, paths, samples.places)
        super().__init__(Spec(fields, spec.named), listing, options)

    def _choose(self, path: Location, group: list[TarMember]) -> Chosen:
        by_suffix: dict[str, TarMember] = {}
        for member in group:
            if (first := by_suffix.setdefault(member.suffix.lower(), member)) is not member:
                raise DataError(
                    f"{path} holds {first.name} and {member.name}, whose endings differ only in "
                    "letter case.\nRename one."
                )
        matches = [(wanted, _first_of(wanted, by_suffix)) for wanted in self._wanted]
        label = next((member for wanted, member in matches if wanted.field.is_label), None)
        members = dict.fromkeys(member for _, member in matches if member)
        return Chosen(split_name(group[0].name)[0], list(members), label)

    def describe_sample(self, index: int) -> str:
        return self._samples.describe_sample(index)

    def values(self, index: int) -> list[Any]:
        by_suffix = {suffix.lower(): span for suffix, *span in self._samples.members(index)}
        values = []
        for wanted in self._wanted:
            if (span := _first_of(wanted, by_suffix)) is None:
                raise BadMediaError(f"has no {wanted.spelled} member for its {wanted.field.name}")
            if not wanted.field.is_label:
                values.append(InFile(wanted.convert or picture_mark(wanted.field), *span))
        return values


def _first_of(wanted: _Wanted, by_suffix: dict[str, Any]) -> Any:
    return next((by_suffix[ending] for ending in wanted.endings if ending in by_suffix), None)


def _wanted(name: str, given: str, label: str | None) -> _Wanted:
    endings = [ending.strip().lstrip(".").lower() for ending in given.split(";")]
    kinds = {_KINDS.get(ending.rpartition(".")[2], "bytes"): ending for ending in endings}
    if len(kinds) > 1:
        described = some([f".{ending} is {kind}" for kind, ending in kinds.items()])
        raise UsageError(f"The endings for the field {name} must be of one kind, and {described}.")
    convert: Callable[[bytes], Any] | None
    match next(iter(kinds)):
        case "a picture":
            field, convert = picture_field(name), None
        case "text":
            field, convert = TextCodec.new_field(name), functools.partial(_text, name)
        case "an integer":
            codec = LabelCodec if name in (label, *LABEL_NAMES) else ArrayCodec
            field, convert = codec.new_field(name), functools.partial(_integer, name)
        case "an array":
            field, convert = ArrayCodec.new_field(name), functools.partial(_array, name)
        case "flow":
            field, convert = (
                FlowCodec.new_field(name, dtype="float32", shape=(2,)),
                timed_marks.Flow,
            )
        case "a video":
            field, convert = timed_values.file_field(name), timed_marks.Video
        case _:
            field, convert = BytesCodec.new_field(name), bytes
    return _Wanted(field, convert, endings)


def _text(name: str, data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadMediaError(f"has a {name} that is not UTF-8, at byte {error.start:,}") from None


def _integer(name: str, data: bytes) -> np.int64:
    text = _text(name, data).strip()
    if not _INTEGER.fullmatch(text) or not -(1 << 63) <= int(text) < 1 << 63:
        raise BadMediaError(
            f"has {text[:40]!r} as its {name}, which is not an integer of 64 bits; for the names "
            "of classes, call the field label"
        )
    return np.int64(text)


def _array(name: str, data: bytes) -> Array:
    try:
        return read_npy(data)
    except BadMediaError as problem:
        raise BadMediaError(f"has the array {name}, which {problem}") from None
