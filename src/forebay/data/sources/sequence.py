"""Any sequence of samples, made of arrays, numbers, bytes, text and marked pictures.

The sequence is read twice: once to learn the sizes and labels of its samples and to fingerprint
them, and once to store them in mixed order. Only one thread reads it at a time.
"""

import array
import contextlib
import copy
import numbers
import threading
from collections.abc import Mapping
from typing import Any, Self, TypeAlias

import numpy as np
import xxhash
from PIL import Image

from forebay._system.arrays import Array
from forebay._system.sizes import KIB, MIB
from forebay._system.terminal import Progress
from forebay.data.codecs.array import ArrayCodec, storable
from forebay.data.codecs.image import PictureCodec
from forebay.data.codecs.label import LABEL_NAMES, LabelCodec
from forebay.data.codecs.row import RowCodec
from forebay.data.codecs.stored import MemberCodec
from forebay.data.codecs.table import CODECS, codec_of
from forebay.data.codecs.text import BytesCodec, TextCodec
from forebay.data.format.manifest import FIELD_NAME
from forebay.data.format.record import Record
from forebay.data.format.strings import StringsBuilder
from forebay.data.sources.arrays import field_names
from forebay.data.sources.labels import UNLABELLED, as_classes
from forebay.data.sources.listing import Listing
from forebay.data.sources.options import Options
from forebay.data.spec import Field, Role, Spec
from forebay.errors import DataError, UsageError
from forebay.media import losses
from forebay.media.images import BadMediaError, pillow_array
from forebay.media.marked import Marked, turned_apart

_LARGEST_ROW = 64 * KIB
_FIRST_ON_ITS_SIDE = 5  # Of the EXIF orientations.
_CODECS: dict[type, type[MemberCodec]] = {np.ndarray: ArrayCodec, bytes: BytesCodec, str: TextCodec}
_SIGNATURES = {b"\xff\xd8": "jpg", b"\x89P": "png", b"RI": "webp", b"BM": "bmp"}

Value: TypeAlias = Array | bytes | str | Marked


def _plain(value: Any) -> Value:
    if isinstance(value, Marked):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Image.Image):
        value = pillow_array(value)
    try:
        converted = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError):
        converted = np.asarray(None)
    if not storable(converted.dtype):
        raise BadMediaError(f"holds a {type(value).__name__} that is not numbers, bytes or text")
    return converted.astype(converted.dtype.name, copy=False)


def _stamp(value: Value) -> tuple[bytes, int]:
    """Bytes that change when the value does, and its size. A file is not read for this."""
    if isinstance(value, Marked) and value._path:
        with contextlib.suppress(OSError):
            status = value._path.stat()
            stamp = b"%d %d %b" % (status.st_size, status.st_mtime_ns, bytes(value._path))
            return stamp, status.st_size
    data = value.tobytes() if isinstance(value, np.ndarray) else _content(value)
    return data, len(data)


def _content(value: Value) -> bytes:
    return value._file() if isinstance(value, Marked) else _CODECS[type(value)].encode(value)


def _add_picture(
    codec: type[PictureCodec], record: Record, field: Field, value: Any
) -> tuple[int, tuple[int, int]]:
    """Returns the picture's EXIF orientation, and its size as it will be loaded."""
    data = value._file(field.exif_rotate)
    try:
        stored = codec.prepare(field, data)
        orientation = value._orientation(data)
    except BadMediaError as problem:
        raise BadMediaError(
            f"has the {field.role} {value._path or field.name}, which {problem}"
        ) from None
    codec.add_file(record, field, _SIGNATURES.get(data[:2], "img"), stored, f"{field.name}.")
    return orientation, (stored.height, stored.width)


def _check_masks(record: Record, pictures: list[tuple[Field, int, tuple[int, int]]]) -> None:
    """Nothing says whether a mask was drawn on the upright view or on the pixels as stored."""
    if not turned_apart([(field.role, orientation) for field, orientation, _ in pictures]):
        return
    masks = {size for field, _, size in pictures if field.role is Role.MASK}
    for field, orientation, size in pictures:
        if orientation != 1 and not field.exif_rotate:
            record.losses.setdefault(losses.MASK_APART, field.name)
        elif orientation >= _FIRST_ON_ITS_SIDE and size not in masks and size[::-1] in masks:
            raise BadMediaError(
                f"has a mask that fits {field.name} as it is stored, and not as its EXIF "
                "orientation turns it; pack without exif_rotate"
            )


class Sequence:
    kind = "sequence"
    slice_bytes = 16 * MIB

    def __init__(self, samples: Any, options: Options) -> None:
        options.allow("A sequence of samples", "classes", "exif_rotate")
        self._samples, self.samples = samples, len(samples)
        self._lock: contextlib.AbstractContextManager[Any] = threading.Lock()
        self._numbers: Array | None = None
        if not self.samples:
            raise UsageError("The sequence is empty.")
        self._types: list[str] = []
        self._names: list[str] | None = None
        self._label_at, self._any_sound = 1, False
        keys, facts = StringsBuilder(), array.array("q")
        forms: set[tuple[tuple[str, tuple[int, ...]], ...] | None] = set()
        with Progress("Reading", self.samples, "samples") as progress:
            for index in range(self.samples):
                keys.append(str(index))
                form, found = self._look_at(index)
                facts.extend(found)
                forms.add(form if len(forms) < 2 else None)
                progress.advance()
        if not self._any_sound:
            self._fail(0)
        codecs = [CODECS[kind] for kind in self._types]
        if options.exif_rotate and not any(issubclass(codec, PictureCodec) for codec in codecs):
            raise UsageError("exif_rotate turns fb.Image and fb.Mask, and these samples have none.")
        sizes, stamps, is_integer, integers = np.frombuffer(facts, np.int64).reshape(-1, 4).T
        self.labels, self.classes = as_classes(
            integers if is_integer.all() else None, options.classes
        )
        names = self._names or field_names(len(self._types))
        self.kind = "dicts" if self._names else "sequence"
        fields = [
            codec.new_field(
                name, exif_rotate=options.exif_rotate and issubclass(codec, PictureCodec)
            )
            for name, codec in zip(names, codecs, strict=True)
        ]
        form = forms.pop()
        if form and not forms and sizes[0] <= _LARGEST_ROW:
            fields = [
                RowCodec.new_field(name, dtype=dtype, shape=shape)
                for name, (dtype, shape) in zip(names, form, strict=True)
            ]
        if self.labels is not None:
            fields[self._label_at] = LabelCodec.new_field(names[self._label_at], dtype="int64")
        self.spec = Spec(tuple(fields), named=bool(self._names))
        labels = np.full(self.samples, UNLABELLED) if self.labels is None else self.labels
        self.listing = Listing(keys.finish(), sizes, stamps, labels, self.classes)

    def _look_at(self, index: int) -> tuple[Any, tuple[int, int, bool, int]]:
        """The sample's dtypes and shapes; and its size, its hash, and its y if that is whole."""
        try:
            values = self._values(index)
            stamps = list(map(_stamp, values))
        except BadMediaError:  # Building it says so, at a point where it can be skipped.
            return None, (0, 0, True, UNLABELLED)
        self._any_sound = True
        arrays = [value for value in values if isinstance(value, np.ndarray)]
        form = tuple((value.dtype.name, value.shape) for value in arrays)
        state, size = xxhash.xxh3_64(str(form).encode()), sum(size for _, size in stamps)
        for data, _ in stamps:
            state.update(data)
        has_label = self._label_at < len(values) > 1 and bool(self._names or len(values) == 2)
        y: Any = values[self._label_at] if has_label else None
        whole = isinstance(y, np.ndarray) and not y.ndim and y.dtype.kind in "iu"
        label = max(min(int(y), 2**62), -(2**62)) if whole else 0
        facts = size, state.intdigest() >> 1, whole, label
        return form if len(arrays) == len(values) else None, facts

    def _values(self, index: int) -> list[Value]:
        try:
            with self._lock:
                sample = self._samples[index]
            if isinstance(sample, Exception):
                raise sample
        except MemoryError:
            raise
        except Exception as error:
            raise BadMediaError(f"raised {type(error).__name__}: {error}") from error
        if isinstance(sample, Mapping) or self._names:
            sample = self._in_order(sample)
        is_numbers = isinstance(sample, list) and all(
            isinstance(item, numbers.Number) for item in sample
        )
        is_fields = isinstance(sample, tuple | list) and not is_numbers
        values = list(map(_plain, sample if is_fields else [sample]))
        types = [
            value._kind if isinstance(value, Marked) else _CODECS[type(value)].name
            for value in values
        ]
        self._types = self._types or types
        if types != self._types or not types:
            raise BadMediaError(
                f"holds ({', '.join(types)}), "
                f"where the first sample holds ({', '.join(self._types)})"
            )
        return values

    def _in_order(self, sample: Any) -> tuple[Any, ...]:
        """A dict's values, in the order of the first sample's fields."""
        if not self._types:
            for name in sample:
                if not (isinstance(name, str) and FIELD_NAME.fullmatch(name)):
                    raise UsageError(f"Name the field {name!r} with letters, digits, _ and - only.")
            self._names = list(sample)
            places = (at for at, name in enumerate(sample) if name in LABEL_NAMES)
            self._label_at = next(places, len(sample))
        if not isinstance(sample, Mapping) or sample.keys() != set(self._names or ()):
            raise BadMediaError(f"does not have the fields of the first sample: {self._names}")
        return tuple(sample[name] for name in self._names or ())

    def _fail(self, index: int) -> None:
        try:
            list(map(_stamp, self._values(index)))
        except BadMediaError as problem:
            raise DataError(f"No sample can be packed. {self.place(index)} {problem}.") from problem

    def only(self, samples: Array) -> Self:
        part = copy.copy(self)
        part._samples = list(map(self._sendable, samples.tolist()))
        part._lock, part.listing = contextlib.nullcontext(), self.listing.only(samples)
        part._numbers = samples
        return part

    def _sendable(self, index: int) -> Any:
        try:
            return self._samples[index]
        except Exception as error:
            return error

    def place(self, index: int) -> str:
        return f"Sample {index if self._numbers is None else self._numbers[index]}"

    def build(self, index: int, record: Record) -> None:
        pictures = []
        for field, value in zip(self.spec.fields, self._values(index), strict=True):
            codec = codec_of(field)
            if issubclass(codec, PictureCodec):
                pictures.append((field, *_add_picture(codec, record, field, value)))
            elif issubclass(codec, MemberCodec):
                codec.add(record, field, value)
            else:
                LabelCodec.add(record, self.listing.labels[index])
        _check_masks(record, pictures)

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.listing.stamps.tobytes())

    def rows(self, indices: Array) -> list[Array]:
        columns = [
            np.empty((len(indices), *field.shape), field.dtype) for field in self.spec.fields
        ]
        for row, index in enumerate(indices.tolist()):
            try:
                for column, value in zip(columns, self._values(index), strict=True):
                    if getattr(value, "shape", None) != column.shape[1:]:
                        raise BadMediaError("has another shape each time that it is read")
                    column[row] = value
            except BadMediaError as problem:
                raise DataError(f"{self.place(index)} {problem}.") from problem
        return columns
