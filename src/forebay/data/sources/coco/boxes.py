"""Read COCO boxes that are rotated, and detect boxes that are not in COCO's format."""

import math
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.terminal import count
from forebay.errors import DataError

_FORMAT = "COCO's bbox is [x, y, width, height] in pixels, from the top left corner."


def rotated_box(entry: dict[str, Any], box: tuple[float, ...]) -> tuple[float, ...] | None:
    """The upright box around a rotated one, or `None` if the annotation is not rotated.

    CVAT writes the box as it was before it was rotated about its centre, and the angle in degrees
    as an attribute. Raises `ValueError` for a rotation whose unit and centre are not known.
    """
    if isinstance(entry.get("rotation"), int | float) and entry["rotation"]:
        raise ValueError
    attributes = entry.get("attributes")
    try:
        degrees = float(attributes["rotation"]) if isinstance(attributes, dict) else 0.0
    except (KeyError, TypeError, ValueError):  # Users may define attributes of any name.
        return None
    # The box of an outline or a mask already encloses the object as it lies.
    if not degrees % 360 or entry.get("segmentation") not in (None, [], [[]]):
        return None
    if not math.isfinite(degrees):
        raise ValueError
    left, top, width, height = box
    cos, sin = (round(abs(ratio(math.radians(degrees))), 12) for ratio in (math.cos, math.sin))
    across, down = width * cos + height * sin, width * sin + height * cos
    return left + (width - across) / 2, top + (height - down) / 2, across, down


def check_format(file: str, boxes: Array, areas: Array, sizes: Array) -> None:
    """Refuse boxes in another format, which converters often leave.

    `sizes` has the width and height of each box's image. Some boxes may reach outside the image, as
    those of partly visible objects do.
    """
    if not boxes.any():
        return
    if boxes.max() <= 1.01:
        raise DataError(
            f"In {file}, no number of any bbox is over 1, so they seem to be fractions of the "
            f"image.\nConvert them. {_FORMAT}"
        )
    first, second = boxes[:, :2], boxes[:, 2:]

    def fit(starts: Array, ends: Array) -> Array:
        margin = 0.02 * sizes + 1
        is_inside = (starts >= -margin) & (starts <= ends) & (ends <= sizes + margin)
        return np.asarray(is_inside.all(axis=1))

    has_area_of_corners = np.isclose(areas, (second - first).prod(axis=1), rtol=1e-3)
    differs = ~np.isclose(areas, second.prod(axis=1), rtol=0.01)
    if (has_area_of_corners & (first < second).all(axis=1)).all() and differs.any():
        raise DataError(
            f"In {file}, each area shows that its bbox is two corners.\nConvert them. {_FORMAT}"
        )
    outside = int((first + second > 1.02 * sizes + 1).any(axis=1).sum())
    if 5 * outside <= len(boxes):
        return
    fact = f"In {file}, {outside:,} of {count(len(boxes), 'box', 'boxes')} reach outside the image"
    readings = {"as two corners": fit(first, second)}
    if outside > 1:
        readings["as a centre and a size"] = fit(first - second / 2, first + second / 2)
        readings["with x and y exchanged"] = fit(first[:, ::-1], (first + second)[:, ::-1])
    for reading, fits in readings.items():
        if fits.mean() >= 0.9:
            raise DataError(
                f"{fact}, and they would fit {reading}.\nConvert them, or if they are right, clip "
                f"them to the image. {_FORMAT}"
            )
    if outside > 1 and 2 * outside > len(boxes):
        raise DataError(
            f"{fact}.\nConvert or scale them, or if they are right, clip them to the image. "
            f"{_FORMAT}"
        )
