"""Shared code for sources whose fields are known from a schema, a header or `fields=`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay._system.terminal import some
from forebay.data import marks
from forebay.data.codecs.image import ImageCodec
from forebay.data.codecs.label import LabelCodec
from forebay.data.codecs.mask import MaskCodec
from forebay.data.codecs.record import Record
from forebay.data.inference import infer_spec, is_mask_name
from forebay.data.sources import timed_values
from forebay.data.sources.in_place import source_bytes
from forebay.data.sources.listing import Listing
from forebay.data.sources.options import VIDEO_OPTIONS, Options
from forebay.data.sources.record_builder import RecordBuilder
from forebay.data.sources.sample_values import value_of
from forebay.data.spec import Field, Role, Spec
from forebay.errors import UsageError
from forebay.media.images import BadMediaError, header_of


def picture_field(name: str) -> Field:
    """The field for a column or a tar member that is known to hold image files."""
    return (MaskCodec if is_mask_name(name) else ImageCodec).new_field(name)


def with_masks(fields: Sequence[Field], value_in: Callable[[Field], Any]) -> tuple[Field, ...]:
    """Turn into masks the picture fields that `infer_spec` does not take as images.

    `value_in` gives a field's value in the first sample. Colour pictures all stay images, and so
    does a JPEG, which cannot hold class numbers. Raises `BadMediaError`, or `UsageError` if all are
    grey and one of them could be a mask, which a name that begins with "image" or "img" rules out.
    """
    images = [field for field in fields if field.codec == ImageCodec.name]
    if len(images) < 2:
        return tuple(fields)
    values = [
        value.read() if isinstance(value, InFile) else value for value in map(value_in, images)
    ]
    headers = [header_of(value._file()) for value in values]
    try:
        spec = infer_spec({(f.name,): header for f, header in zip(images, headers, strict=True)})
    except UsageError:
        are_grey = all(len(header.getbands()) == 1 for header in headers)
        if are_grey and any(header.format != "JPEG" for header in headers[1:]):
            _check_named(
                [f.name for f, h in zip(images, headers, strict=True) if h.format != "JPEG"]
            )
        return tuple(fields)
    masks = [
        field
        for field, header, found in zip(images, headers, spec.fields, strict=True)
        if found.role is not Role.IMAGE and header.format != "JPEG"
    ]
    return tuple(MaskCodec.new_field(field.name) if field in masks else field for field in fields)


def _check_named(names: list[str]) -> None:
    """Refuse grey pictures whose names do not say that they are images."""
    if unclear := [name for name in names if not name.startswith(("image", "img"))]:
        raise UsageError(
            f"The pictures of the first sample are all grey, so {some(unclear)} could be a mask.\n"
            f'Say what each is by its name in fields=: "image_{unclear[-1]}" or any name that '
            f'begins with "image" is an image, and "{unclear[-1]}_mask" is a mask.'
        ) from None


def with_first_masks(
    fields: Sequence[Field], samples: int, value_in: Callable[[Field, int], Any]
) -> tuple[Field, ...]:
    """Apply `with_masks` to the first sample that can be read."""
    for index in range(samples):
        with contextlib.suppress(BadMediaError):
            return with_masks(fields, lambda field: value_in(field, index))  # noqa: B023
    return tuple(fields)


def picture_mark(field: Field) -> type[marks.PictureMark]:
    return marks.Mask if field.role is Role.MASK else marks.Image


def with_options(fields: Iterable[Field], options: Options) -> tuple[Field, ...]:
    """Apply each option to the fields that support it. Raises if no field does."""
    fields = list(fields)
    videos = [field for field in fields if field.timed and field.role is Role.IMAGE]
    for name in () if videos else VIDEO_OPTIONS:
        if options.is_given(name):
            raise UsageError(f"These samples cannot take {name}, unless they have an fb.Video.")
    fields = [timed_values.as_stored(f, options) if f in videos else f for f in fields]
    turned = [
        options.upright if field.codec == ImageCodec.name else field.exif_rotate for field in fields
    ]
    bounds = [options.max_error if field.role is Role.FLOW else None for field in fields]
    if options.exif_rotate and not any(turned) and all(f.role is not Role.MASK for f in fields):
        raise UsageError("exif_rotate turns fb.Image and fb.Mask, and these samples have none.")
    if options.max_error and not any(bounds):
        raise UsageError("These samples cannot take max_error, unless they have an fb.Flow.")
    if options.resize:
        _check_resizable(fields)
    return tuple(
        dataclasses.replace(field, exif_rotate=rotate, max_error=bound or 0.0)
        for field, rotate, bound in zip(fields, turned, bounds, strict=True)
    )


def _check_resizable(fields: list[Field]) -> None:
    """Refuse `resize=` where nothing has pixels, or an annotation has no image to follow."""
    roles = {field.role for field in fields if not field.timed} - {Role.PLAIN}
    has_frames, has_image = any(f.timed for f in fields), bool(roles & {Role.IMAGE, Role.RASTER})
    if not (has_frames or has_image):
        raise UsageError("resize is for samples with images, rasters or videos.\nLeave it out.")
    if has_frames and roles - {Role.IMAGE}:
        raise UsageError(
            f"resize cannot move the {min(roles - {Role.IMAGE})} of a sample with a video.\n"
            "Leave it out, and resize in the loader's transform, which moves every field."
        )


@dataclass(frozen=True)
class InFile:
    """A value that is read only as its record is built, perhaps on another machine."""

    convert: Any
    """Makes the value from the bytes, as `fb.Image` does. It must pickle."""
    path: Location
    offset: int = 0
    size: int | None = None

    def read(self, *, files: list[bytes] | None = None) -> Any:
        """Read the value. For a pack in place, its bytes and their origin are added to `files`."""
        data = source_bytes(self.path, self.offset, self.size, in_place=files is not None)
        if files is not None:
            files.append(data)
        return self.value_from(data)

    def value_from(self, data: bytes) -> Any:
        return self.convert(data)


class FieldSource:
    """A source that builds records from its subclass's `values`, which `place` describes."""

    _complete: Callable[[list[Any]], list[Any]] | None = None
    """For values that depend on each other: makes them from what was read. It must pickle."""

    def __init__(
        self, spec: Spec, listing: Listing, options: Options, video_bytes: int | None = None
    ) -> None:
        """`video_bytes` is the size of all video files, which a table or a tar does not know."""
        self.spec = dataclasses.replace(spec, fields=with_options(spec.fields, options))
        self.kind = "dicts" if spec.named else "sequence"
        self._options = options.of_pixels
        total = int(listing.sizes.sum())
        if video_bytes is None:
            video_bytes = total if any(field.timed for field in spec.fields) else 0
        growth = timed_values.growth(self.spec.fields, video_bytes, total)
        self.listing = dataclasses.replace(listing, growth=max(listing.growth, growth))

    def describe_sample(self, index: int) -> str:
        raise NotImplementedError

    def values(self, index: int) -> list[Any]:
        """For each field but the label: a mark, an array, a number, text, bytes or an `InFile`.

        Raises `BadMediaError`, and runs on many threads.
        """
        raise NotImplementedError

    def build(self, index: int, record: Record) -> None:
        builder = RecordBuilder(record, self._options)
        files: list[bytes] | None = [] if self.listing.in_place else None
        read = [it.read(files=files) if isinstance(it, InFile) else it for it in self.values(index)]
        values = iter(self._complete(read) if self._complete else read)
        for field in self.spec.fields:
            if field.is_label:
                LabelCodec.add(record, self.listing.labels[index])
                continue
            value = value_of(next(values))
            if value.codec.name != field.codec and not (field.timed and value.codec.timed):
                raise BadMediaError(
                    f"has {value.codec.name} as its {field.name}, where other samples have "
                    f"{field.codec}"
                )
            builder.add(field, value)
        builder.finish()
        # Text and arrays are decoded and encoded again, which mostly gives their files' own bytes.
        for file in filter(None, files or ()):
            record.pieces = [
                file if type(piece) is bytes and piece == file else piece for piece in record.pieces
            ]

    def only(self, samples: Array) -> "FieldSource":
        return _SendableSubset(self, samples)


class _SendableSubset(FieldSource):
    """A subset of a source whose values are already read, to be sent to another machine."""

    def __init__(self, source: FieldSource, samples: Array) -> None:
        self.spec, self.kind, self._options = source.spec, source.kind, source._options
        self.listing, self._complete = source.listing.only(samples), source._complete
        self._places = list(map(source.describe_sample, samples.tolist()))
        self._values = [_sendable(source, index) for index in samples.tolist()]

    def describe_sample(self, index: int) -> str:
        return self._places[index]

    def values(self, index: int) -> list[Any]:
        if isinstance(values := self._values[index], BadMediaError):
            raise values
        return values


def _sendable(source: FieldSource, index: int) -> list[Any] | BadMediaError:
    try:
        values = source.values(index)
    except BadMediaError as problem:
        return problem
    return [
        dataclasses.replace(value, path=value.path.absolute())
        if isinstance(value, InFile)
        else value
        for value in values
    ]
