"""Any sequence of samples, made of arrays, numbers, bytes, text and marks.

The samples are needed twice: once to learn their sizes and labels and to fingerprint them, and once
to store them in mixed order. A list holds them already. Those of a dataset or of an iterable (which
comes as a `ReadOnce`) wait in a spool.
"""

import array
import threading
from typing import Any

import numpy as np
import xxhash

from forebay._system.arrays import Array
from forebay._system.sizes import KIB, MIB
from forebay._system.terminal import Progress
from forebay.data.codecs.array import ArrayCodec, dtype_name
from forebay.data.codecs.catalogue import codec_of
from forebay.data.codecs.image_frames import ImageFramesCodec
from forebay.data.codecs.label import LabelCodec
from forebay.data.codecs.packets import PacketsCodec
from forebay.data.codecs.row import RowCodec
from forebay.data.codecs.text import BytesCodec, TextCodec
from forebay.data.files.refusal import not_in_place
from forebay.data.format import manifest
from forebay.data.inference import label_name
from forebay.data.labels import UNLABELLED, as_classes
from forebay.data.skip_policy import bad_sample
from forebay.data.sources.fields import FieldSource, with_options
from forebay.data.sources.listing import Listing
from forebay.data.sources.options import VIDEO_OPTIONS, Options
from forebay.data.sources.sample_values import BadNameError, Flat, Value, stamp, value_of
from forebay.data.sources.sequence.indexed import SpooledDataset, read_sample
from forebay.data.sources.sequence.iterable import ReadOnce
from forebay.data.spec import Field, Spec
from forebay.data.strings import StringsBuilder
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError

_LARGEST_ROW = 64 * KIB
# The fingerprints of packs in older formats do not cover the lengths of text and bytes.
_FIRST_VERSION_WITH_LENGTHS = 3
_VIDEO_KINDS = {PacketsCodec.name: "a video file", ImageFramesCodec.name: "a video of image files"}


def _label_at(sample: Flat) -> int | None:
    """The index of the field that is the label if it holds integers, or else `None`."""
    names = list(sample.fields)
    is_pair = len({name.partition(".")[0] for name in names}) == 2
    if len(names) < 2 or not (sample.named or is_pair):
        return None
    return names.index(name) if (name := label_name(names)) else None


def _pack_version(options: Options) -> int:
    """The format version of the finished pack at the destination, or else that of a new pack."""
    if options.only_listing and options.finished_fields and options.scratch is not None:
        return manifest.read_manifest(options.scratch).version
    return manifest.VERSION


def _is_empty_list(value: Value) -> bool:
    return value.codec is ArrayCodec and value.content.shape == (0,)


def _kinds(fields: list[Field]) -> str:
    return ", ".join(_VIDEO_KINDS.get(f.codec) or codec_of(f).describe(f) for f in fields)


class Sequence(FieldSource):
    """A source whose fields are those of its first sample. It is also a `RowSource`."""

    slice_bytes = 16 * MIB

    def __init__(self, samples: Any, options: Options) -> None:
        taken = "classes", "exif_rotate", "max_error", "resize"
        options.allow("A sequence of samples", *taken, *VIDEO_OPTIONS)
        if options.in_place:
            raise not_in_place(
                "The values of a sequence or an iterable are made in Python",
                "list their files in a table of paths and pack that",
            )
        self._video_file_bytes = 0
        self._hashes_lengths = _pack_version(options) >= _FIRST_VERSION_WITH_LENGTHS
        is_iterable = isinstance(samples, ReadOnce)
        length = None if is_iterable else len(samples)
        if not is_iterable and type(samples) not in (list, tuple):
            samples = SpooledDataset(samples, options)
        self._samples = samples
        once = samples if isinstance(samples, ReadOnce | SpooledDataset) else None
        self._stops_early = is_iterable and not options.skips
        self._lock = threading.Lock()
        self._fields: list[Field] = []
        self._always_empty: set[int] = set()
        self._named = self._any_valid = False
        self._label_at: int | None = None
        keys, facts = StringsBuilder(), array.array("q")
        forms: set[tuple[tuple[str, tuple[int, ...]], ...] | None] = set()
        with Progress("Reading", length, "samples") as progress:
            for index in once or range(len(samples)):
                keys.append(str(index))
                form, sample_facts = self._inspect(index)
                facts.extend(sample_facts)
                forms.add(form if len(forms) < 2 else None)
                progress.advance()
                if not index and self._any_valid:
                    with_options(self._fields, options)  # Reject bad options early.
        self.samples = len(facts) // 4
        if not self.samples:
            hint = " A generator can be read only once, so make a new one." if is_iterable else ""
            raise UsageError(f"The sequence is empty.{hint}")
        if not self._any_valid:
            try:
                list(map(stamp, self._values(0)))
            except BadMediaError as problem:
                raise DataError(
                    f"No sample can be packed. {self.describe_sample(0)} {problem}."
                ) from problem
        fields = list(self._fields)
        sizes, stamps, is_integer, integers = np.frombuffer(facts, np.int64).reshape(-1, 4).T
        self.labels, self.classes = as_classes(
            integers if is_integer.all() else None, options.classes
        )
        form, is_nested = forms.pop(), any("." in field.name for field in fields)
        if form and not forms and sizes[0] <= _LARGEST_ROW and not is_nested:
            fields = [
                RowCodec.new_field(field.name, dtype=dtype, shape=shape)
                for field, (dtype, shape) in zip(fields, form, strict=True)
            ]
        if self.labels is not None and (at := self._label_at) is not None:
            fields[at] = LabelCodec.new_field(fields[at].name, dtype="int64")
        labels = np.full(self.samples, UNLABELLED) if self.labels is None else self.labels
        self.at_hand = once.kept.at_hand if once else None
        listing = Listing(keys.finish(), sizes, stamps, labels, self.classes, is_positional=True)
        super().__init__(Spec(tuple(fields), self._named), listing, options, self._video_file_bytes)

    def _inspect(self, index: int) -> tuple[Any, tuple[int, int, bool, int]]:
        """The sample's dtypes and shapes, then its size, hash, and integer label if any."""
        try:
            values = self._values(index)
            stamps = list(map(stamp, values))
        except BadMediaError as problem:  # Reported at build time, when it can be skipped.
            if self._stops_early:
                raise bad_sample(self.describe_sample(index), problem, "Fix the source") from None
            return None, (0, 0, True, UNLABELLED)
        self._any_valid = True
        arrays = [value.content for value in values if value.codec is ArrayCodec]
        form = tuple((dtype_name(value.dtype), value.shape) for value in arrays)
        state, size = xxhash.xxh3_64(str(form).encode()), sum(size for _, size in stamps)
        for value, (data, nbytes) in zip(values, stamps, strict=True):
            state.update(data)
            self._video_file_bytes += nbytes if value.codec is PacketsCodec else 0
        # Text and bytes do not say where they end, so content could move between them unnoticed.
        pairs = zip(values, stamps, strict=True)
        lengths = [n for value, (_, n) in pairs if value.codec in (TextCodec, BytesCodec)]
        if len(lengths) > 1 and self._hashes_lengths:
            state.update(str(lengths).encode())
        y: Any = None if self._label_at is None else values[self._label_at].content
        is_integer = isinstance(y, np.ndarray) and not y.ndim and y.dtype.kind in "iu"
        label = max(min(int(y), 2**62), -(2**62)) if is_integer else 0
        facts = size, state.intdigest() >> 1, is_integer, label
        return form if len(arrays) == len(values) else None, facts

    def _read(self, index: int) -> Flat:
        with self._lock:
            return read_sample(self._samples, index)

    def _values(self, index: int) -> list[Value]:
        """The sample's values, in the order of the first sample's fields."""
        try:
            flat = self._read(index)
        except BadNameError as problem:
            if self._fields:
                raise self._other_fields() from None
            raise UsageError(
                f"Name the field {problem.args[0]} with letters, digits, _ and - only."
            ) from None
        names = [field.name for field in self._fields]
        if not names or flat.fields.keys() != set(names) or flat.named != self._named:
            if names and (flat.named or self._named or "." in "".join([*names, *flat.fields])):
                raise self._other_fields()
            names = list(flat.fields)
        values = [value_of(flat.fields[name]) for name in names]
        # A list of messages or tags is stored as JSON text, and so is an empty list in its place.
        for at, field in enumerate(self._fields[: len(values)]):
            if field.codec == TextCodec.name and _is_empty_list(values[at]):
                values[at] = value_of("[]")
        fields = [value.field(name) for name, value in zip(names, values, strict=True)]
        if not self._fields:
            self._fields, self._named, self._label_at = fields, flat.named, _label_at(flat)
            self._always_empty = {at for at, value in enumerate(values) if _is_empty_list(value)}
        # A field that has held only empty lists takes its kind from its first list of messages.
        for at in [at for at in self._always_empty if at < len(values)]:
            if not _is_empty_list(value := values[at]):
                self._always_empty.discard(at)
                if value.codec is TextCodec and value.content.startswith("["):
                    self._fields[at] = fields[at]
        if fields != self._fields or not fields:
            raise BadMediaError(
                f"holds ({_kinds(fields)}), where the first sample holds ({_kinds(self._fields)})"
            )
        return values

    def _other_fields(self) -> BadMediaError:
        names = [field.name for field in self._fields]
        return BadMediaError(f"does not have the fields of the first sample: {names}")

    def describe_sample(self, index: int) -> str:
        return f"Sample {index}"

    def values(self, index: int) -> list[Any]:
        pairs = zip(self.spec.fields, self._values(index), strict=True)
        return [value for field, value in pairs if not field.is_label]

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.listing.stamps.tobytes())

    def rows(self, indices: Array) -> list[Array]:
        columns = [
            np.empty((len(indices), *field.shape), field.dtype) for field in self.spec.fields
        ]
        for row, index in enumerate(indices.tolist()):
            try:
                for column, value in zip(columns, self._values(index), strict=True):
                    if getattr(value.content, "shape", None) != column.shape[1:]:
                        raise BadMediaError("has changed while it was being packed")
                    column[row] = value.content
            except BadMediaError as problem:
                raise DataError(f"{self.describe_sample(index)} {problem}.") from problem
        if self.labels is not None and self._label_at is not None:
            columns[self._label_at] = self.labels[indices]  # classes= may have renumbered them.
        return columns
