"""Check the content of marks, and that the marks of one sample agree with each other."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from forebay._system.arrays import Array
from forebay._system.terminal import count
from forebay.data.marks import Boxes, Keypoints, Packed, PictureMark, dotted
from forebay.data.spec import Field, Role
from forebay.media import annotations, images
from forebay.media.annotations import as_numbers
from forebay.media.images import BadMediaError, channels_first
from forebay.media.orientation import FIRST_SIDEWAYS

_POINT_NAMES = re.compile(r"(^|[._])(b?box(es)?|keypoints|landmarks|polygons?)$", re.IGNORECASE)
EITHER_VIEW = (
    "has a picture that its EXIF orientation turns, and annotations that may have been drawn "
    "before or after that turn. Pack with exif_rotate=True if they describe the upright view, or "
    "with exif_rotate=False if they describe the stored pixels"
)


def common_frames(timed: list[tuple[Any, Role, int]]) -> int:
    """Return the frame count that all fields share. Each entry is a key, a role and a length."""
    timed = sorted(timed, key=lambda entry: entry[1] is Role.FLOW)
    for key, role, length in timed[1:]:
        first, first_role, most = timed[0]
        if length not in (most, most - (role is not first_role)):
            rule = "as many, or for flow one fewer than its video"
            raise BadMediaError(
                f"has {count(most, 'frame')} in {dotted(first)} and {length:,} in {dotted(key)}; "
                f"fields with a time axis must have {rule}"
            )
    return min((length for _, _, length in timed), default=0)


def array_of(mark: Any, field: Field) -> Array:
    """The checked content of a mark that holds an array, with channels first."""
    if field.role.has_points:
        points = as_numbers(mark.array if isinstance(mark, Boxes | Keypoints | Packed) else mark)
        if field.role is Role.BOXES:
            return annotations.checked_boxes(points, field.box_format)
        return annotations.checked_keypoints(points)
    pixels = mark.source if isinstance(mark, PictureMark) else as_numbers(mark)
    if pixels.dtype.kind not in "biuf" or pixels.ndim not in ((4,) if field.timed else (2, 3)):
        wanted = "F×C×H×W" if field.timed else "H×W or have three axes"
        raise BadMediaError(
            f"has {'an image' if field.role is Role.IMAGE else 'a mask'} of {pixels.dtype} with "
            f"shape {pixels.shape}; it must hold numbers and be {wanted}"
        )
    if field.role is Role.IMAGE and pixels.ndim == 2:
        return pixels[None]
    if not isinstance(mark, PictureMark) or field.instances or pixels.ndim == 2:
        return pixels
    return pixels.transpose(2, 0, 1) if field.role is Role.MASK else channels_first(pixels)


def check_canvases(marks: Iterable[Any], sizes: list[tuple[int, ...]]) -> None:
    """torchvision's boxes and points must be drawn on one of the sample's images, if it has any."""
    for mark in marks if sizes else ():
        canvas = getattr(mark, "canvas_size", None)
        if canvas is not None and tuple(map(int, canvas)) not in sizes:
            raise BadMediaError(
                f"has {type(mark).__name__} with canvas_size={tuple(map(int, canvas))}, and an "
                f"image whose height and width are {sizes[0]}; give the image's, height first"
            )


class Oriented(NamedTuple):
    """An image or a mask of a sample, with its EXIF orientation."""

    role: Role
    orientation: int
    size: tuple[int, ...]
    """Height and width as stored."""

    @property
    def upright_size(self) -> tuple[int, ...]:
        return self.size[::-1] if self.orientation >= FIRST_SIDEWAYS else self.size


def oriented(role: Role, file: bytes) -> Oriented:
    return Oriented(role, images.orientation(file), images.measure(images.as_array(file)))


def has_points(field: Field, values: Array) -> bool:
    """Whether these are boxes, keypoints, flow or a raster, which no orientation is applied to."""
    return (field.role.has_points or field.role in (Role.FLOW, Role.RASTER)) and bool(values.size)


def looks_drawn_on(photo: Oriented, name: str, shape: tuple[int, ...]) -> bool:
    """Whether a plain array seems to annotate the photo, and may describe its stored pixels."""
    has_its_size = photo.size in (shape[:2], shape[-2:])
    return has_its_size or bool(shape and all(shape) and _POINT_NAMES.search(name))


def mask_turns(
    pictures: list[Oriented], has_points: bool, has_canvas: bool, is_settled: bool
) -> list[int]:
    """Return the orientation to apply to each picture, so that masks cover the upright image.

    `has_points` says that the sample has boxes, keypoints or flow, and `has_canvas` that they state
    the image's size. `is_settled` says that the user passed `exif_rotate=True`. Raises
    `BadMediaError` if an annotation could describe either view.
    """
    turns = [picture.orientation for picture in pictures]
    photos = [picture for picture in pictures if picture.role is Role.IMAGE]
    if not photos:
        return turns
    photo = next((photo for photo in photos if photo.orientation != 1), photos[0])
    is_shown_by_size = photo.upright_size != photo.size
    is_upright_known = is_settled or photo.orientation == 1 or (has_canvas and is_shown_by_size)
    is_stored_known = is_ambiguous = False
    for at, mask in enumerate(pictures):
        if mask.role is not Role.MASK or mask.orientation == photo.orientation:
            continue
        if is_shown_by_size and mask.upright_size == photo.upright_size:
            is_upright_known = True
        elif is_shown_by_size and mask.orientation == 1 and mask.size == photo.size:
            turns[at], is_stored_known = photo.orientation, True
        elif photo.orientation == 1 and mask.upright_size != mask.size:
            turns[at] = 1 if mask.size == photo.size else mask.orientation
        elif not is_settled and not any(p.orientation == mask.orientation != 1 for p in photos):
            is_ambiguous = True
    if is_ambiguous or (has_points and (is_stored_known or not is_upright_known)):
        raise BadMediaError(EITHER_VIEW)
    return turns
