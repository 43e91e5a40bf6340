"""Check the content of marks, and that the marks of one sample agree with each other."""

from collections.abc import Iterable
from typing import Any

from forebay._system.arrays import Array
from forebay._system.terminal import count
from forebay.data.marks import Boxes, Keypoints, Packed, PictureMark, dotted
from forebay.data.spec import Field, Role
from forebay.media import annotations
from forebay.media.annotations import as_numbers
from forebay.media.images import BadMediaError, channels_first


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


def turned_apart(orientations: list[tuple[Role, int]]) -> bool:
    """Whether an image and a mask have different EXIF orientations."""
    of_images, of_masks = ({n for k, n in orientations if k == role} for role in ("image", "mask"))
    return any(image != mask for image in of_images for mask in of_masks)
