"""Swap the left and right keypoints of a sample that was mirrored.

In a mirror image, whether horizontal or vertical, a left eye looks like a right eye. Two flips make
a rotation, in which nothing swaps.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay.data.spec import Field, FlipPairs, Path
from forebay.errors import UsageError
from forebay.media.images import BadMediaError

_VISIBILITY = re.compile(r"visib|(^|_)vis($|_)", re.IGNORECASE)


class Mirrored(np.ndarray[Any, Any]):
    """Keypoints whose coordinates have been mirrored, and whose sides are yet to be swapped."""


def has_sides(field: Field, points: Any) -> bool:
    """Whether the points may have to swap. Without pairs, any two points of one object might.

    N×2 points may be those of one object.
    """
    if field.flip_pairs:
        return any(field.flip_pairs)
    return len(shape := np.shape(points)) > 1 and shape[-2] > 1 and shape[0] > 0


def swap_sides(
    path: Path, field: Field, points: Array, others: Mapping[Path, Any]
) -> dict[Path, Any]:
    """The keypoints at `path`, and their visibility if `others` has it, with the sides swapped."""
    points = np.asarray(points)
    if not (points.size and has_sides(field, points)):
        return {path: points}
    orders = _orders(field, points, others.get((*path[:-1], "labels")))
    objects = np.arange(len(orders))[:, None]
    swapped = {path: points.reshape(*orders.shape, 2)[objects, orders].reshape(points.shape)}
    for sibling in visibility_of(path, points.shape, others):
        flags = np.asarray(others[sibling])
        swapped[sibling] = flags.reshape(*orders.shape, -1)[objects, orders].reshape(flags.shape)
    return swapped


def visibility_of(path: Path, shape: tuple[int, ...], others: Mapping[Path, Any]) -> list[Path]:
    """The values beside keypoints of this shape that, by their names, say which are visible."""
    beside = (other for other in others if other and other != path and other[:-1] == path[:-1])
    named = (other for other in beside if _VISIBILITY.search(str(other[-1])))
    return [other for other in named if np.shape(others[other])[: len(shape) - 1] == shape[:-1]]


def _orders(field: Field, points: Array, labels: Any) -> Array:
    """Return, for each object and each of its points, the index of the point to swap in."""
    objects, count = points.shape[:2] if points.ndim == 3 else (1, len(points))
    if not field.flip_pairs:
        raise UsageError(
            f"A flip must swap left and right keypoints, and {field.name or 'the sample'} does not "
            "say which they are.\nGive them as fb.Keypoints(points, flip_pairs=[(1, 2), ...]), "
            "with flip_pairs=[] if there are none. If they are in a pack, delete it and pack it "
            "again. A COCO file must name them in its categories, such as left_eye and right_eye, "
            "and its pack must keep the field labels."
        )
    if len(field.flip_pairs) == 1:
        return np.broadcast_to(_order(field.flip_pairs[0], count), (objects, count))
    classes: Any = np.asarray(labels).tolist() if np.shape(labels) == (objects,) else [None]
    if not all(type(label) is int and 0 <= label < len(field.flip_pairs) for label in classes):
        raise UsageError(
            f"The classes in {field.name} have different keypoints, so a flip needs each object's "
            "class number in the field labels.\nPut the flip before the transform that changes it."
        )
    return np.stack([_order(field.flip_pairs[label], count) for label in classes])


@functools.lru_cache(256)
def _order(pairs: FlipPairs, count: int) -> Array:
    order = np.arange(count)
    for left, right in pairs:
        if max(left, right) >= count:
            raise BadMediaError(
                f"has {count} keypoints for each object, and flip_pairs has {(left, right)}; "
                "number the points from 0",
                of_transform=True,
            )
        order[left], order[right] = right, left
    return order
