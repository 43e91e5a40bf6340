"""Add a sample's values to its record: turned, resized, and checked against each other."""

from typing import Any

from forebay.data import mark_checks, timed_marks
from forebay.data.codecs.array import ArrayCodec
from forebay.data.codecs.catalogue import add_picture
from forebay.data.codecs.image import PictureCodec
from forebay.data.codecs.raster import RasterCodec
from forebay.data.codecs.record import Record
from forebay.data.codecs.stored import MemberCodec
from forebay.data.sources import raster_values, timed_values
from forebay.data.sources.options import Options
from forebay.data.sources.resizing import Resizer
from forebay.data.sources.sample_values import AnnotatedImage, Value, prepare
from forebay.data.spec import Field, Role
from forebay.media import images, losses, orientation
from forebay.media.images import BadMediaError, StoredImage


class RecordBuilder:
    """Adds a sample's values to its record, and then checks that they fit each other.

    Values are added in `finish`, because a mask is turned by what the whole sample shows. Values
    with a time axis come last, so that the rest can be fetched in one read with any clip.
    """

    def __init__(self, record: Record, options: Options) -> None:
        self._record, self._options = record, options
        self._timed: list[tuple[Field, timed_marks.TimedMark]] = []
        self._untimed: list[tuple[Field, Value]] = []
        self._given: list[Any] = []

    def add(self, field: Field, value: Value) -> None:
        self._given.append(value.given)
        if field.timed:
            self._timed.append((field, value.content))
        else:
            self._untimed.append((field, value))

    def _add_untimed(self) -> list[tuple[int, int]]:
        """Add the values that have no time axis, and return the sizes that the images had."""
        files = {
            field.name: value.content._file()
            for field, value in self._untimed
            if issubclass(value.codec, PictureCodec)
        }
        stored = {
            field.name: value.stored
            or prepare(field, value, files[field.name], self._options.resize)
            for field, value in self._untimed
            if field.name in files
        }
        turns, resize = self._mask_turns(files), self._options.resize
        sizes = self._image_sizes(files, stored)
        resizer = Resizer(resize, sizes)
        for field, value in self._untimed:
            codec, content, turn = value.codec, value.content, turns.get(field.name)
            if codec is RasterCodec:
                raster_values.add(self._record, field, content, resize)
                continue
            assert issubclass(codec, MemberCodec)
            if issubclass(codec, PictureCodec):
                picture = stored[field.name]
                if field.role is Role.MASK:
                    file = files[field.name]
                    file = resizer.mask_file(
                        field, images.turned_mask(file, turn) if turn else file
                    )
                    if file is not files[field.name]:
                        picture = prepare(field, value, file, None)
                suffix = timed_values.SIGNATURES.get(picture.data[:2], "img")
                add_picture(self._record, field, suffix, picture, f"{field.name}.")
                continue
            if isinstance(content, timed_marks.Flow):
                content, is_rounded = content._frame()
                if is_rounded:
                    self._record.losses.setdefault(losses.DOUBLE_FLOW, field.name)
            content = orientation.turned_array(content, turn) if turn else content
            codec.add(self._record, field, resizer.array(field, content, value.given))
        return sizes

    def _image_sizes(
        self, files: dict[str, bytes], stored: dict[str, StoredImage]
    ) -> list[tuple[int, int]]:
        """The sizes of the images and rasters as they would load with no `resize`."""
        sizes = []
        for field, value in self._untimed:
            if value.codec is RasterCodec:
                sizes.append(raster_values.size_of(value.content))
            elif field.role is Role.IMAGE and self._options.resize:
                sizes.append(images.measure(images.as_array(files[field.name]), field.exif_rotate))
            elif field.role is Role.IMAGE:
                sizes.append((stored[field.name].height, stored[field.name].width))
        return sizes

    def _mask_turns(self, files: dict[str, bytes]) -> dict[str, int]:
        """The orientation to apply to each mask that cannot be stored as it is.

        Masks are stored upright, so that the loader never has to look for their orientation.
        """
        annotated = [(f, v) for f, v in self._untimed if f.role not in (Role.PLAIN, Role.IMAGE)]
        arrays = {f.name: v.content.shape for f, v in self._untimed if v.codec is ArrayCodec}
        if not (self._options.upright and (annotated or any(arrays.values()))):
            return {}
        if all(images.orientation(file) == 1 for file in files.values()):
            return {}
        pictures = {
            field.name: mark_checks.oriented(field.role, files[field.name])
            if field.name in files
            else mark_checks.Oriented(field.role, 1, value.content.shape[1:])
            for field, value in self._untimed
            if field.name in files or (field.instances and len(value.content))
        }
        has_points = any(
            field.role in (Role.FLOW, Role.RASTER) or mark_checks.has_points(field, value.content)
            for field, value in annotated
        )
        has_canvas = any(
            isinstance(given, AnnotatedImage) or getattr(given, "canvas_size", None)
            for given in self._given
        )
        is_settled = bool(self._options.exif_rotate)
        photos = [p for p in pictures.values() if p.role is Role.IMAGE and p.orientation != 1]
        if not is_settled and any(
            mark_checks.looks_drawn_on(photo, *array)
            for photo in photos
            for array in arrays.items()
        ):
            raise BadMediaError(mark_checks.EITHER_VIEW)
        turns = mark_checks.mask_turns(list(pictures.values()), has_points, has_canvas, is_settled)
        return {
            name: turn
            for (name, picture), turn in zip(pictures.items(), turns, strict=True)
            if picture.role is Role.MASK and (turn, picture.orientation) != (1, 1)
        }

    def finish(self) -> None:
        record, lengths, sizes = self._record, [], self._add_untimed()
        if 0 < len(self._timed) < len(self._given):
            record.end_head()
        roles = {field.role for field, _ in (*self._timed, *self._untimed)}
        is_annotated = bool(roles - {Role.IMAGE, Role.PLAIN})
        for field, mark in self._timed:
            frames = timed_values.add(record, field, mark, self._options, is_annotated=is_annotated)
            lengths.append((field.name, field.role, frames))
            if field.role is Role.IMAGE:
                height, width = (record.columns[field.column(s)] for s in ("height", "width"))
                sizes.append((height, width))
        mark_checks.common_frames(lengths)
        mark_checks.check_canvases(self._given, list(sizes))
