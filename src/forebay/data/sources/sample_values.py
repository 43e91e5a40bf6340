"""Convert one sample to the values of its fields."""

import contextlib
import functools
import json
import numbers
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image, JpegImagePlugin

from forebay.data import mark_checks, marks, timed_marks
from forebay.data.codecs.array import ArrayCodec, dtype_name, storable
from forebay.data.codecs.flow import FlowCodec
from forebay.data.codecs.image import ImageCodec, PictureCodec
from forebay.data.codecs.instances import InstancesCodec
from forebay.data.codecs.mask import MaskCodec
from forebay.data.codecs.points import BoxesCodec, KeypointsCodec
from forebay.data.codecs.raster import RasterCodec
from forebay.data.codecs.stored import MemberCodec, StoredCodec
from forebay.data.codecs.text import BytesCodec, TextCodec
from forebay.data.format.manifest import DEEPEST, FIELD_NAME
from forebay.data.inference import IMAGE_PLACES, infer_spec, is_uint8
from forebay.data.sources import raster_values, timed_values
from forebay.data.sources.arrays import field_names
from forebay.data.spec import Field, Role
from forebay.media import annotations
from forebay.media.images import BadMediaError, Resize, StoredImage, pillow_numbers


class AnnotatedImage(marks.Image):
    """An image whose size, as it loads, is the size that its annotations state."""


class Value(NamedTuple):
    """One value of a sample, with the codec that will store it."""

    codec: type[StoredCodec]
    content: Any
    """What the codec adds, or for a picture, flow or video its mark, which is not yet read."""
    given: Any
    box_format: str = "xyxy"
    stored: StoredImage | None = None
    """A picture that has been checked and indexed already."""

    def field(self, name: str) -> Field:
        if self.codec.timed:
            kind = self.content._field
            return self.codec.new_field(name, dtype=kind.dtype, shape=kind.shape)
        if self.codec is RasterCodec:
            return raster_values.field_of(name, self.content)
        if self.codec is KeypointsCodec and (marked := marks.field_of(self.given)):
            return self.codec.new_field(name, flip_pairs=marked.flip_pairs)
        return _field(cast(Hashable, self.codec), name, self.box_format)


@functools.lru_cache(1024)
def _field(codec: type[StoredCodec], name: str, box_format: str) -> Field:
    if codec is FlowCodec:
        return codec.new_field(name, dtype="float32", shape=(2,))
    return codec.new_field(name, box_format=box_format)


class Flat(NamedTuple):
    """A sample's fields by name. Those in a nested dict have dotted names."""

    fields: dict[str, Any]
    named: bool


class BadNameError(BadMediaError):
    """A dict has a key that no field can be named after. The message is the key."""


def flatten(sample: Any) -> Flat:
    """The sample's fields, with a mark on each image or mask that an image file can hold."""
    items = [sample]
    if not (named := isinstance(sample, Mapping)):
        is_numbers = isinstance(sample, list) and all(isinstance(v, numbers.Number) for v in sample)
        items = list(sample) if isinstance(sample, tuple | list) and not is_numbers else items
        sample = dict(zip(field_names(len(items)), items, strict=True))
    fields = dict(_leaves(sample, ""))
    paths = [(0,) if name == "x" and not named else tuple(name.split(".")) for name in fields]
    marked = sum(marks.field_of(value) is not None for value in fields.values())
    if marked or any(isinstance(value, Image.Image) for value in fields.values()):
        spec = infer_spec(dict(zip(paths, fields.values(), strict=True)))
        for name, path, field in zip(list(fields), paths, spec.fields, strict=True):
            if field.role is not Role.PLAIN and not field.timed:
                fields[name] = _as_stored(fields[name], field.role, path in IMAGE_PLACES, marked)
    return Flat(fields, named)


def _as_stored(value: Any, role: Role, is_image_position: bool, marked: int) -> Any:
    """Wrap the value in a mark, or keep it as an array if an image file would change it.

    The loader recognises such an array if it `is_image_position`. `marked` is the number of marks.
    """
    if isinstance(value, Image.Image):
        if role is Role.MASK:
            return marks.Mask(value)
        return value if value.mode.startswith(("I", "F")) else as_image(value)
    if isinstance(value, marks.Mark) or role is not Role.IMAGE:
        return value
    pixels = value.permute(1, 2, 0) if value.ndim == 3 and hasattr(value, "permute") else value
    if is_uint8(value) and tuple(pixels.shape[2:]) == (3,):
        return value if marks.field_of(value) else marks.Image(pixels)
    if is_image_position or marked == 1 or not marks.field_of(value):
        return _plain(value)
    if tuple(pixels.shape[2:]) not in ((), (1,), (3,)):
        raise BadMediaError(
            f"has an image of {pixels.shape[2]} channels, which an image file would change; make "
            'it the first item of a tuple, or name it "image", to keep its values'
        )
    return value


def _leaves(holder: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in holder.items():
        if not (isinstance(key, str) and FIELD_NAME.fullmatch(key)):
            raise BadNameError(repr(key))
        if not (isinstance(value, Mapping) and value):
            yield prefix + key, value
        elif prefix.count(".") + 1 < DEEPEST:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            raise BadMediaError(f"has dicts nested over {DEEPEST} deep in {prefix}{key}")


def as_image(image: Image.Image) -> marks.Image:
    """Mark a Pillow image. A JPEG that was opened but never decoded keeps its file's bytes."""
    is_jpeg = type(image) is JpegImagePlugin.JpegImageFile
    source: Any = image
    if is_jpeg and source.tile and source.fp and not source.decoderconfig:
        with contextlib.suppress(OSError, ValueError):
            source.fp.seek(0)
            source = source.fp.read()
    return marks.Image(source)


@functools.lru_cache(64)
def _codec_of(field: Field) -> type[MemberCodec]:
    codecs = ImageCodec, InstancesCodec if field.instances else MaskCodec, FlowCodec
    return next(c for c in (*codecs, BoxesCodec, KeypointsCodec) if c.role is field.role)


def value_of(given: Any) -> Value:
    if isinstance(given, Value):
        return given
    field = marks.field_of(given)
    if field is None:
        return _plain(given)
    if isinstance(given, marks.Raster):
        return Value(RasterCodec, given, None)
    if isinstance(given, timed_marks.TimedMark) and given._path:
        with given._reading():  # A missing file must not decide the field's codec.
            given._path.stat()
    if field.timed:
        if not isinstance(mark := given, timed_marks.TimedMark):
            mark = timed_marks.Video(mark_checks.array_of(given, field).transpose(0, 2, 3, 1))
        return Value(timed_values.codec_for(mark), mark, None)
    codec, content = _codec_of(field), given
    if field.role.has_points or field.instances:
        content = mark_checks.array_of(given, field)
        if field.role is Role.BOXES:
            annotations.check_pixels(content)
    elif not isinstance(given, marks.Mark):
        pixels = mark_checks.array_of(given, field)
        is_mask = field.role is Role.MASK
        content = marks.Mask(pixels) if is_mask else marks.Image(pixels.transpose(1, 2, 0))
    return Value(codec, content, given, field.box_format)


def _plain(given: Any) -> Value:
    if isinstance(given, str):
        return Value(TextCodec, str(given), None)
    if isinstance(given, bytes | bytearray | memoryview):
        return Value(BytesCodec, bytes(given), None)
    if (
        isinstance(given, list | tuple)
        and given
        and all(isinstance(v, str | Mapping) for v in given)
    ):
        with contextlib.suppress(TypeError, ValueError):
            return Value(TextCodec, json.dumps(given, ensure_ascii=False), None)
    value: Any = pillow_numbers(given) if isinstance(given, Image.Image) else given
    try:
        converted = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError):
        converted = np.asarray(None)
    if not storable(converted.dtype):
        raise BadMediaError(f"holds a {type(value).__name__} that is not numbers, bytes or text")
    return Value(ArrayCodec, converted.astype(dtype_name(converted.dtype), copy=False), None)


def stamp(value: Value) -> tuple[bytes, int]:
    """Bytes that change when the value does, and its size. A file is not read for this."""
    content = value.content
    if value.codec.timed:
        return timed_values.stamp(content)
    if value.codec is RasterCodec:
        return raster_values.stamp(content)
    assert issubclass(value.codec, MemberCodec)
    if isinstance(content, marks.Mark) and content._path:
        with contextlib.suppress(OSError):
            status = content._path.stat()
            data = b"%d %d %b" % (status.st_size, status.st_mtime_ns, bytes(content._path))
            return data, status.st_size
    if isinstance(content, marks.PictureMark):
        data = content._file()
    elif isinstance(content, timed_marks.Flow):
        data = ArrayCodec.encode(np.ascontiguousarray(content._frame()[0]))
    elif value.codec is KeypointsCodec:
        data = ArrayCodec.encode(np.ascontiguousarray(content))
    else:
        data = content.tobytes() if value.codec is ArrayCodec else value.codec.encode(content)
    return data, len(data)


def prepare(field: Field, value: Value, file: bytes, resize: Resize) -> StoredImage:
    assert issubclass(value.codec, PictureCodec)
    try:
        return value.codec.prepare(field, file, resize)
    except BadMediaError as problem:
        name = value.content._path or field.name
        raise BadMediaError(f"has the {field.role} {name}, which {problem}") from None
