"""Read and decode all the marks of one sample, and check that they agree with each other."""

from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.terminal import warn
from forebay.data.mark_checks import array_of, check_canvases, common_frames, turned_apart
from forebay.data.marks import Flow, Mark, Mask, PictureMark, TimedMark, dotted, field_of
from forebay.data.spec import Role
from forebay.media import images, losses, png


def values_of(marks: dict[Any, Any]) -> dict[Any, Array]:
    """The content of one sample's marks, with channels first. Raises `BadMediaError`.

    The arrays may share memory with the marks, and may be read-only. Warnings name folders, so
    that Python shows each once, and not once for every file.
    """
    fields: dict[Any, Any] = {key: field_of(mark) for key, mark in marks.items()}
    has_mask = any(field.role is Role.MASK for field in fields.values())
    stacks = [
        mark.source.shape
        for key, mark in marks.items()
        if isinstance(mark, Mask) and fields[key].instances
    ]
    values, orientations, turned = {}, [], ""
    for key, mark in marks.items():
        role, orientation = fields[key].role, 1
        if isinstance(mark, TimedMark) and fields[key].timed:
            lost: set[str] = set()
            with mark._reading(dotted(key)):
                values[key] = mark._stacked(lost.add)
            for loss in lost:
                warn(losses.message(_describe(key, mark), loss))
        elif isinstance(mark, Flow):
            frame, is_rounded = mark._frame()
            if is_rounded:
                warn(losses.message(_describe(key, mark), losses.DOUBLE_FLOW))
            values[key] = frame.transpose(2, 0, 1)
        elif isinstance(mark, PictureMark) and not isinstance(mark.source, np.ndarray):
            values[key] = _decode(key, mark, file := mark._file())
            if has_mask and (orientation := mark._orientation(file)) != 1:
                turned = _describe(key, mark)
        elif role is Role.IMAGE and isinstance(mark, PictureMark) and mark.source.shape in stacks:
            values[key] = mark.source  # A volume keeps the axes of its volume of labels.
        else:
            values[key] = array_of(mark, fields[key])
        orientations.append((role, orientation))
    if turned and turned_apart(orientations):
        warn(losses.message(turned, losses.MASK_APART))
    sizes = [values[key].shape[-2:] for key, field in fields.items() if field.role is Role.IMAGE]
    check_canvases(marks.values(), sizes)
    if any(isinstance(mark, TimedMark) for mark in marks.values()):
        common_frames([(key, f.role, len(values[key])) for key, f in fields.items() if f.timed])
    return values


def _decode(key: Any, picture: PictureMark, file: bytes) -> Array:
    data = images.as_array(file)
    if isinstance(picture, Mask):
        images.check_mask(data)
        pixels = png.decode_mask(data)
    else:
        if lost := images.loss(data):
            warn(losses.message(_describe(key, picture), lost))
        pixels = images.decode(data)
    return pixels.transpose(2, 0, 1) if pixels.ndim == 3 else pixels


def _describe(key: Any, mark: Mark) -> str:
    if mark._path:
        return f"A file in {mark._path.parent}"
    return f"The field {dotted(key)!r}"
