"""Move or refuse the values that belong to a sample's image although they have no mark.

The rules are in `data/inference.py`.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from PIL import Image

from forebay._system.arrays import Array
from forebay.data.inference import POINT_NAMES, is_like_flow, is_like_mask
from forebay.data.marks import dotted
from forebay.data.spec import Path, Role
from forebay.errors import UsageError
from forebay.media.annotations import as_numbers
from forebay.media.images import pillow_numbers


def has_size(shape: tuple[int, ...], size: tuple[int, ...]) -> bool:
    """Whether an array has this height and width, with its channels first or last."""
    return len(size) == 2 and size in (shape[-2:], shape[-3:-1])


def of_size(values: Iterable[tuple[Path, Any]], size: tuple[int, ...]) -> Iterator[Path]:
    """The paths of the values that have this height and width."""
    for path, value in values:
        shape = value.size[::-1] if isinstance(value, Image.Image) else getattr(value, "shape", ())
        if has_size(tuple(shape), size):
            yield path


def title(path: Path) -> str:
    return f"item {path[0]}" if len(path) == 1 and type(path[0]) is int else repr(dotted(path))


def refuse_unmarked_points(values: Iterable[tuple[Path, Any]], step: object) -> None:
    """Raise if a value is named as boxes or keypoints and holds pixel coordinates."""
    for path, value in values:
        while len(path) > 1 and type(path[-1]) is int:  # This is one row of nested lists.
            path, value = path[:-1], [value]
        if not (role := POINT_NAMES.get(path[-1] if path else "")):
            continue
        points, is_boxes = as_numbers(value), role is Role.BOXES
        fits = points.shape[-1:] == (4,) if is_boxes else points.shape[1:][-1:] in ((2,), (3,))
        if fits and points.dtype.kind in "iuf" and (points > 1).any():
            raise UsageError(
                f"{step} moves the image, and would leave {title(path)} behind.\nGive that field "
                f"as fb.{'Boxes' if is_boxes else 'Keypoints'}(...). If it must stay as it is, "
                "give it another name."
            )


def move_as_mask(
    path: Path,
    value: Any,
    size: tuple[int, ...],
    image: tuple[int, Any],
    move: Callable[[Array], list[Array]],
) -> list[Array]:
    """Move an unmarked value as a mask, and return each view with its axes in their order.

    `image` is the number of channels and the dtype of the sample's image.
    """
    is_pillow = isinstance(value, Image.Image)
    plane = pillow_numbers(value) if is_pillow else as_numbers(value)
    if not is_like_mask(plane, size, image):
        raise UsageError(
            f"The transform moves the image, and {title(path)} of the sample has the same height "
            "and width but no mark that says how to move it.\nGive it as fb.Mask(...) if it holds "
            "labels or depths, or as fb.Flow(...). If it is a second image, give both as "
            "fb.Image(...)."
        )
    if plane.shape[-2:] == size:
        return move(plane)
    return [view[..., None] for view in move(plane[..., 0])]


def refuse_unmarked_flow(planes: Array) -> None:
    """Raise if an unmarked image that is about to be mirrored looks like optical flow."""
    if is_like_flow(planes):
        raise UsageError(
            "The sample's first item has two channels of floats. If it is optical flow, a flip "
            "must negate u or v.\nGive it as fb.Flow(...) if it is, and as fb.Image(...) if not."
        )
