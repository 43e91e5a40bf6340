import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay import _keyed
from forebay._system.arrays import Array
from forebay._system.jit import inline, leaf
from forebay._system.options import check_int, real
from forebay.errors import UsageError
from forebay.transforms._crops import Cropping
from forebay.transforms._draw import Draw
from forebay.transforms._step import Shape, Step, settle, title


@dataclass(frozen=True)
class SanitizeBoundingBoxes(Step):
    """Remove boxes that are too small after a crop, or that extend outside the image.

    The matching instance masks and keypoints are removed too, as are the matching entries of
    `iscrowd`, `area` and `labels` (or else of a field with "label" in its name). For other fields,
    pass a `labels_getter` that takes the sample and returns them. With `None`, labels are kept.
    """

    min_size: float = 1.0
    min_area: float = 1.0
    labels_getter: Any = "default"

    _leaves_pixels = True

    def __post_init__(self) -> None:
        for name in ("min_size", "min_area"):
            settle(self, **{name: real(title(self, name), getattr(self, name), 1)})
        if not (self.labels_getter in ("default", None) or callable(self.labels_getter)):
            raise UsageError(
                f'{title(self, "labels_getter")} must be "default", a function or None, '
                f"not {self.labels_getter!r}."
            )

    def _draw(self, draw: Draw) -> None:
        draw.change_boxes(self, functools.partial(_drop, self.min_size, self.min_area))


# Far below float32's precision, so that a box which touches an edge is not lost to rounding.
_SLACK = 1e-7


@leaf
def _drop(min_size: float, min_area: float, boxes: Array, bounds: Array, sizes: Array) -> None:
    for sample in range(len(bounds)):
        for box in boxes[bounds[sample, 0] : bounds[sample, 1]]:
            width, height = box[2] - box[0] + _SLACK, box[3] - box[1] + _SLACK
            beyond = max(-box[0], -box[1], box[2] - sizes[sample, 1], box[3] - sizes[sample, 0])
            if min(width, height) < min_size or width * height < min_area or beyond > _SLACK:
                box[:] = np.nan


@dataclass(frozen=True)
class RandomIoUCrop(Cropping):
    """Take SSD's random crop, which contains a box's centre and overlaps that box enough.

    The minimum intersection over union is drawn from `sampler_options`, by default 0, 0.1, 0.3,
    0.5, 0.7, 0.9 and 1. Up to `trials` crops within the scale and aspect ratio limits are tried
    before another minimum is drawn. The image is left uncropped if 1 is drawn, if it has no boxes,
    or after 1,000 failed draws.

    Boxes whose centres are outside the crop become zeros, so add `SanitizeBoundingBoxes` after it.
    """

    min_scale: float = 0.3
    max_scale: float = 1.0
    min_aspect_ratio: float = 0.5
    max_aspect_ratio: float = 2.0
    sampler_options: Sequence[float] | None = None
    trials: int = 40

    _reads_boxes = True

    def __post_init__(self) -> None:
        for kind, most in (("scale", 1), ("aspect_ratio", np.inf)):
            least = 0.0
            for name in (f"min_{kind}", f"max_{kind}"):
                least = real(title(self, name), getattr(self, name), least, most)
                settle(self, **{name: least})
        name = title(self, "sampler_options")
        given = _OVERLAPS if self.sampler_options is None else self.sampler_options
        if not isinstance(given, Sequence) or not given:
            raise UsageError(f"{name} must be a list of one or more numbers, not {given!r}.")
        settle(self, sampler_options=tuple(real(name, overlap) for overlap in given))
        settle(self, trials=check_int(title(self, "trials"), self.trials, 1, 10_000))

    def _result(self, shape: Shape) -> Shape:
        return shape._replace(size=None)

    def _draw(self, draw: Draw) -> None:
        limits = self.min_scale, self.max_scale, self.min_aspect_ratio, self.max_aspect_ratio
        overlaps, crops = np.array(self.sampler_options), np.zeros((len(draw), 4), np.int64)
        _choose(*draw.boxes(self), draw.sizes, draw.keys, limits, overlaps, self.trials, crops)
        has_crop = crops[:, 2] > 0
        draw.where(has_crop).crop(crops[has_crop, :2], crops[has_crop, 2:])


_OVERLAPS = 0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0
_ROUNDS = 1000


@inline
def _uniform(key: np.uint64, number: int) -> float:
    return float(_keyed.step(key, np.uint64(number)) >> np.uint64(11)) * 2.0**-53


@inline
def _holds(box: Array, top: int, left: int, height: int, width: int) -> bool:
    """Whether the box's centre is inside the crop. This is never true of a dropped box."""
    across, down = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    return bool(left < across < left + width and top < down < top + height)


@inline
def _overlap(box: Array, top: int, left: int, height: int, width: int) -> float:
    across = max(min(box[2], left + width) - max(box[0], left), 0)
    shared = across * max(min(box[3], top + height) - max(box[1], top), 0)
    return float(shared / ((box[2] - box[0]) * (box[3] - box[1]) + height * width - shared))


@inline
def _search(
    boxes: Array,
    size: Array,
    key: np.uint64,
    limits: tuple[float, float, float, float],
    overlaps: Array,
    trials: int,
) -> tuple[int, int, int, int]:
    """The top, left, height and width of a crop, or zeros for none."""
    smallest, largest, narrowest, widest = limits
    can_succeed = False
    for box in boxes:
        can_succeed |= _holds(box, 0, 0, size[0], size[1])
    for turn in range(_ROUNDS if can_succeed else 0):
        turn_key = _keyed.step(key, np.uint64(turn))
        least = overlaps[int(_uniform(turn_key, 0) * len(overlaps))]
        if least >= 1:
            break
        for at in range(1, 4 * trials, 4):
            height = int(size[0] * (smallest + (largest - smallest) * _uniform(turn_key, at)))
            width = int(size[1] * (smallest + (largest - smallest) * _uniform(turn_key, at + 1)))
            if not (height and narrowest <= width / height <= widest):
                continue
            top = int((size[0] - height) * _uniform(turn_key, at + 2))
            crop = top, int((size[1] - width) * _uniform(turn_key, at + 3)), height, width
            for box in boxes:
                if _holds(box, *crop) and _overlap(box, *crop) >= least:
                    return crop
    return 0, 0, 0, 0


@leaf
def _choose(
    boxes: Array,
    bounds: Array,
    sizes: Array,
    keys: Array,
    limits: tuple[float, float, float, float],
    overlaps: Array,
    trials: int,
    crops: Array,
) -> None:
    """Find each sample's crop, and empty the boxes that it leaves out."""
    for at in range(len(bounds)):
        sample_boxes = boxes[bounds[at, 0] : bounds[at, 1]]
        crop = _search(sample_boxes, sizes[at], keys[at], limits, overlaps, trials)
        crops[at, 0], crops[at, 1], crops[at, 2], crops[at, 3] = crop
        for box in sample_boxes:
            if crop[2] and not (_holds(box, *crop) or np.isnan(box[0])):
                box[:] = 0
