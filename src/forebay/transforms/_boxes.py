"""Steps that look at a sample's boxes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import leaf
from forebay._system.options import real
from forebay.errors import UsageError
from forebay.transforms._draw import Draw
from forebay.transforms._step import Step, settle, title


@dataclass(frozen=True)
class SanitizeBoundingBoxes(Step):
    """Drop the boxes that a crop has emptied, or that reach outside the image.

    Their instance masks and keypoints go with them, and so do the fields beside the boxes that are
    called `labels` (or else have "label" in their name), `iscrowd` and `area`. For other fields,
    give a `labels_getter` that takes the sample and returns one or several. With `None`, no label
    is dropped.
    """

    min_size: float = 1.0
    min_area: float = 1.0
    labels_getter: Any = "default"

    def __post_init__(self) -> None:
        for name in ("min_size", "min_area"):
            settle(self, **{name: real(title(self, name), getattr(self, name), 1)})
        if not (self.labels_getter in ("default", None) or callable(self.labels_getter)):
            raise UsageError(
                f'{title(self, "labels_getter")} must be "default", a function or None, '
                f"not {self.labels_getter!r}."
            )

    def _draw(self, draw: Draw) -> None:
        _drop(*draw.boxes(self), draw.sizes, self.min_size, self.min_area)


# Far below float32's steps, so that a box which touches an edge is not lost to rounding.
_SLACK = 1e-7


@leaf
def _drop(boxes: Array, bounds: Array, sizes: Array, min_size: float, min_area: float) -> None:
    for sample in range(len(bounds)):
        for box in boxes[bounds[sample, 0] : bounds[sample, 1]]:
            width, height = box[2] - box[0] + _SLACK, box[3] - box[1] + _SLACK
            beyond = max(-box[0], -box[1], box[2] - sizes[sample, 1], box[3] - sizes[sample, 0])
            if min(width, height) < min_size or width * height < min_area or beyond > _SLACK:
                box[:] = np.nan
