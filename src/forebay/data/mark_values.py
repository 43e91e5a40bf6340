"""Read and decode all the marks of one sample, and check that they agree with each other."""

from typing import Any

import numpy as np
import PIL.Image

from forebay._system.arrays import Array
from forebay._system.terminal import warn
from forebay.data.mark_checks import (
    EITHER_VIEW,
    Oriented,
    array_of,
    check_canvases,
    common_frames,
    has_points,
    looks_drawn_on,
    mask_turns,
    oriented,
)
from forebay.data.marks import Mark, Mask, PictureMark, Raster, dotted, field_of
from forebay.data.spec import Role
from forebay.data.timed_marks import Flow, TimedMark
from forebay.media import images, losses, orientation, png


def values_of(
    marks: dict[Any, Any],
    plain: dict[Any, Any] | None = None,
    nodata: dict[Any, float] | None = None,
) -> dict[Any, Array]:
    """The content of one sample's marks, with channels first. Raises `BadMediaError`.

    `plain` has the sample's other values, which a turned photo must not leave behind. `nodata`
    gets the value for "no data" of each raster that has such pixels.

    The arrays may share memory with the marks, and may be read-only. Warnings name folders, so
    that Python shows each once, and not once for every file.
    """
    fields: dict[Any, Any] = {key: field_of(mark) for key, mark in marks.items()}
    stacks = [
        mark.source.shape
        for key, mark in marks.items()
        if isinstance(mark, Mask) and fields[key].instances
    ]
    files = {
        key: mark._file()
        for key, mark in marks.items()
        if isinstance(mark, PictureMark) and not isinstance(mark.source, np.ndarray)
    }
    is_annotated = any(field.role not in (Role.IMAGE, Role.PLAIN) for field in fields.values())
    values = {}
    for key, mark in marks.items():
        role = fields[key].role
        if isinstance(mark, TimedMark) and fields[key].timed:
            lost: set[str] = set()
            with mark._reading(dotted(key)):
                values[key] = mark._stacked(lost.add, is_annotated)
            for loss in lost:
                warn(losses.message(_describe(key, mark), loss))
        elif isinstance(mark, Flow):
            frame, is_rounded = mark._frame()
            if is_rounded:
                warn(losses.message(_describe(key, mark), losses.DOUBLE_FLOW))
            values[key] = frame.transpose(2, 0, 1)
        elif isinstance(mark, Raster):
            bands, gap = mark._read()
            values[key] = bands.transpose(2, 0, 1)
            if nodata is not None and gap is not None:
                nodata[key] = gap
        elif key in files:
            values[key] = _decode(mark, files[key])
        elif role is Role.IMAGE and isinstance(mark, PictureMark) and mark.source.shape in stacks:
            values[key] = mark.source  # A volume keeps the axes of its volume of labels.
        else:
            values[key] = array_of(mark, fields[key])
    shapes = {
        dotted(key): shape for key, value in (plain or {}).items() if (shape := _shape(value))
    }
    # A mask beside an unmarked image stays as it is stored, as that image does.
    if (len(marks) > 1 or shapes) and any(field.role is Role.IMAGE for field in fields.values()):
        _turn_masks(marks, files, values, shapes)
    roles = Role.IMAGE, Role.RASTER
    sizes = [values[key].shape[-2:] for key, field in fields.items() if field.role in roles]
    check_canvases(marks.values(), sizes)
    if any(isinstance(mark, TimedMark) for mark in marks.values()):
        common_frames([(key, f.role, len(values[key])) for key, f in fields.items() if f.timed])
    return values


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, PIL.Image.Image):
        return value.height, value.width
    return (len(value),) if isinstance(value, list) else tuple(getattr(value, "shape", ()))


def _turn_masks(
    marks: dict[Any, Any],
    files: dict[Any, bytes],
    values: dict[Any, Array],
    plain_shapes: dict[str, tuple[int, ...]],
) -> None:
    """Turn the masks in `values`, which are as stored, to cover their upright image."""
    turns = {key: images.orientation(file) for key, file in files.items()}
    if set(turns.values()) <= {1}:
        return
    fields: dict[Any, Any] = {key: field_of(mark) for key, mark in marks.items()}
    pictures = {
        key: oriented(field.role, files[key])
        if key in files
        else Oriented(field.role, 1, values[key].shape[-2:])
        for key, field in fields.items()
        if field.role in (Role.IMAGE, Role.MASK) and not field.timed
    }
    photos = [p for p in pictures.values() if p.role is Role.IMAGE and p.orientation != 1]
    if any(looks_drawn_on(photo, *array) for photo in photos for array in plain_shapes.items()):
        raise images.BadMediaError(EITHER_VIEW)
    points = any(has_points(fields[key], value) for key, value in values.items())
    has_canvas = any(getattr(mark, "canvas_size", None) for mark in marks.values())
    wanted = mask_turns(list(pictures.values()), points, has_canvas, False)
    for (key, picture), turn in zip(pictures.items(), wanted, strict=True):
        if picture.role is Role.MASK:
            values[key] = orientation.turned_array(values[key], turn)


def _decode(picture: PictureMark, file: bytes) -> Array:
    data = images.as_array(file)
    if isinstance(picture, Mask):
        images.check_mask(data)
        pixels = png.decode_mask(data)
    else:
        pixels = images.decode_source(data, True)
    return pixels.transpose(2, 0, 1) if pixels.ndim == 3 else pixels


def _describe(key: Any, mark: Mark) -> str:
    if mark._path:
        return f"A file in {mark._path.parent}"
    return f"The field {dotted(key)!r}"
