"""Validate boxes, keypoints and flow. Each check returns float32, and copies only if it must."""

from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay.media.images import MOST_PIXELS, BadMediaError

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")

FRACTIONS = (
    "boxes with no number over 1, which seem to be fractions of the image; fb.Boxes takes pixels, "
    "so multiply them by the image's width and height"
)

_REAL = "iuf"
_LARGEST_FRACTION = 1.01


def as_numbers(value: Any) -> Array:
    """Convert an array, a tensor or lists to an array. Anything else gets the dtype object."""
    try:
        if not hasattr(value, "detach"):
            return np.asarray(value)
        # torchvision's subclasses run Python code in every method.
        plain = next(kind for kind in type(value).__mro__ if kind.__name__ == "Tensor")
        value = plain.as_subclass(value, plain)  # type: ignore[attr-defined]
        is_bfloat = str(value.dtype) == "torch.bfloat16"
        return (value.float() if is_bfloat else value).numpy(force=True)  # type: ignore[no-any-return]
    except (TypeError, ValueError, RuntimeError, StopIteration):
        return np.asarray(None)


def checked_boxes(values: Array, box_format: str) -> Array:
    boxes = _floats(values.reshape(0, 4) if values.shape == (0,) else values, "boxes")
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise BadMediaError(f"has boxes of shape {boxes.shape}; give N×4, even for one box")
    finite = np.isfinite(boxes)
    if not finite.all():
        raise BadMediaError(f"{_bad_box(boxes, ~finite)} is not finite; correct it or leave it out")
    negative = boxes[:, 2:] < (boxes[:, :2] if box_format == "xyxy" else 0)
    if negative.any():
        raise BadMediaError(
            f"{_bad_box(boxes, negative)} has a negative size as {box_format}; correct it, "
            "or give the format that the boxes are in"
        )
    return boxes


def are_fractions(boxes: Array) -> bool:
    """Whether boxes are fractions of the image, as YOLO's are. As pixels, all would be empty."""
    return bool(boxes.size and boxes.max() <= _LARGEST_FRACTION and (boxes % 1).any())


def check_pixels(boxes: Array) -> None:
    if are_fractions(boxes):
        raise BadMediaError(f"has {FRACTIONS}")


def are_pairs(pairs: Any) -> bool:
    """Whether these are pairs of keypoint indices, with no keypoint in two pairs."""
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        return False
    points = [point for pair in pairs for point in pair]
    return all(type(n) is int and n >= 0 for n in points) and len(set(points)) == len(points)


def checked_keypoints(values: Array) -> Array:
    points = _floats(values.reshape(0, 2) if values.shape == (0,) else values, "keypoints")
    if points.ndim not in (2, 3) or points.shape[-1] != 2:
        raise BadMediaError(
            f"has keypoints of shape {points.shape}; give N×2 or N×K×2, and keep their visibility "
            "in a field of its own"
        )
    if np.isinf(points).any():
        raise BadMediaError("has a keypoint that is infinite; give NaN for a missing point")
    return points


def checked_flow(values: Array) -> tuple[Array, bool]:
    """Validate H×W×2 flow, and return `narrowed_flow` of it."""
    is_frame = values.ndim == 3 and values.shape[2] == 2 and 0 < values.size <= 2 * MOST_PIXELS
    if not is_frame or values.dtype.kind not in _REAL:
        raise BadMediaError(
            f"is {values.dtype} of shape {values.shape}; give H×W×2 numbers, with u and v last"
        )
    return narrowed_flow(values)


def narrowed_flow(values: Array) -> tuple[Array, bool]:
    """Return the flow as float32, and whether any value was rounded."""
    flow = _floats(values, "flow")
    return flow, flow is not values and not np.array_equal(flow, values, equal_nan=True)


def _floats(values: Array, what: str) -> Array:
    if values.dtype == np.float32:
        return values
    if values.dtype.kind not in _REAL:
        raise BadMediaError(f"has {what} that are not an array of numbers; give rows of one length")
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _bad_box(boxes: Array, is_bad: Array) -> str:
    """Name the first bad box, as the start of an error message."""
    at = int(is_bad.any(axis=1).argmax())
    return f"has the box [{', '.join(f'{value:g}' for value in boxes[at])}] in row {at}, which"
