"""Recognise torchvision's `tv_tensors` through `sys.modules`, without importing torchvision."""

import functools
import sys
from typing import Any

from forebay.data.spec import Field, Role
from forebay.errors import UsageError
from forebay.media.annotations import BOX_FORMATS

BOX_FIELDS = {name: Field("", "", Role.BOXES, box_format=name) for name in BOX_FORMATS}
INSTANCES = Field("", "", Role.MASK, instances=True)

_FIELDS = {
    "Image": Field("", "", Role.IMAGE),
    "Video": Field("", "", Role.IMAGE, timed=True),
    "Mask": Field("", "", Role.MASK),
    "BoundingBoxes": BOX_FIELDS["xyxy"],
    # torchvision has no pairs of keypoints, and its flips swap none.
    "KeyPoints": Field("", "", Role.KEYPOINTS, flip_pairs=((),)),
}


@functools.lru_cache(256)
def _of_type(kind: type) -> Field | None:
    module = sys.modules.get("torchvision.tv_tensors")
    for name, field in _FIELDS.items():
        if issubclass(kind, getattr(module, name, ())):
            return field
    return None


def field_of(value: Any) -> Field | None:
    field = _of_type(value.__class__)
    if field is None:
        return None
    if field.role is Role.MASK and value.ndim == 3:
        return INSTANCES
    return _of_boxes(value) if field.role is Role.BOXES else field


def _of_boxes(boxes: Any) -> Field:
    if (name := boxes.format.name.lower()) not in BOX_FIELDS:
        raise UsageError(
            f"These BoundingBoxes are rotated ({boxes.format.name}), and forebay moves only "
            "upright boxes: XYXY, XYWH or CXCYWH. Give their corners as N×4×2 KeyPoints."
        )
    if getattr(boxes, "clamping_mode", "soft") is None:
        raise UsageError(
            "These BoundingBoxes have clamping_mode=None, and forebay always clamps boxes to the "
            "image. Leave clamping_mode out, or give their corners as N×2×2 KeyPoints."
        )
    return BOX_FIELDS[name]
