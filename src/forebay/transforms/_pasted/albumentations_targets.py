"""Apply the rules of albumentations' `BboxParams` and `KeypointParams` to marked fields.

Within a `Compose`, boxes and keypoints stay in pixels, and those that a rule removes become NaN.
`Finish` drops those rows with their labels, and gives the boxes the format that was asked for.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import leaf
from forebay.data.spec import Path, Role
from forebay.errors import UsageError
from forebay.media.images import BadMediaError
from forebay.media.points import Points
from forebay.transforms._draw import Draw
from forebay.transforms._enclosing import Closing, Opening
from forebay.transforms._forms import as_numpy, laid_out
from forebay.transforms._mirroring import visibility_of
from forebay.transforms._pasted.albumentations_copies import is_a
from forebay.transforms._sample import Sample, at_path, leaves, replaced
from forebay.transforms._step import Step
from forebay.transforms._unmarked import title

_FORMATS = {"pascal_voc": "xyxy", "coco": "xywh", "albumentations": "xyxy", "yolo": "cxcywh"}
_IN_SHARES = ("albumentations", "yolo")
# The library compares in float32, so a box that just meets a limit must not be lost to rounding.
_SLACK = 1e-6


def has_rules(step: Any) -> bool:
    """Whether it is an outermost `Compose` with `bbox_params` or `keypoint_params`."""
    return is_a(step, "Compose") and step.main_compose and bool(step.processors)


def _params(processors: Iterable[Any]) -> tuple[Any, Any]:
    by_name = {processor.default_data_name: processor.params for processor in processors}
    return by_name.get("bboxes"), by_name.get("keypoints")


@leaf
def _filter_boxes(
    boxes: Array, bounds: Array, samples: Array, sizes: Array, limits: tuple[float, ...]
) -> None:
    least_area, least_share, least_width, least_height, most_ratio = limits
    for at in range(len(samples)):
        for box in boxes[bounds[samples[at]] : bounds[samples[at] + 1]]:
            whole = (box[2] - box[0]) * (box[3] - box[1])
            for side in range(4):
                box[side] = min(max(box[side], 0), sizes[at, 1 - side % 2])
            width, height = box[2] - box[0], box[3] - box[1]
            is_large = width + _SLACK >= least_width and height + _SLACK >= least_height
            area, shorter = width * height * (1 + _SLACK), min(width, height)
            is_visible = shorter > _SLACK and area >= least_area and area >= least_share * whole
            if not (is_large and is_visible and max(width, height) <= most_ratio * shorter):
                box[:] = np.nan


@leaf
def _filter_keypoints(points: Array, bounds: Array, samples: Array, sizes: Array) -> None:
    for at in range(len(samples)):
        for point in points[bounds[samples[at]] : bounds[samples[at] + 1]]:
            if not (0 <= point[0] < sizes[at, 1] and 0 <= point[1] < sizes[at, 0]):
                point[:] = np.nan


@dataclass(frozen=True)
class Filter(Step):
    """Cut boxes to the image, and remove the boxes and keypoints that break a limit."""

    limits: tuple[float, ...] = ()
    """The least area, visible share, width and height of a box, and its largest ratio of sides."""
    removes_keypoints: bool = False

    _shown_as = ""
    _leaves_pixels = True

    @classmethod
    def of(cls, processors: Iterable[Any]) -> Self:
        boxes, keypoints = _params(processors)
        limits: tuple[float, ...] = ()
        if boxes:
            least = boxes.min_area, boxes.min_visibility, boxes.min_width, boxes.min_height
            limits = tuple(map(float, (*least, boxes.max_accept_ratio or np.inf)))
        return cls(limits, bool(keypoints and keypoints.remove_invisible))

    def _draw(self, draw: Draw) -> None:
        sizes = draw.sizes

        def move(located: Sequence[Points], samples: Array, part: slice) -> None:
            for field in located:
                if field.box_format and self.limits:
                    _filter_boxes(field.values, field.bounds, samples, sizes[part], self.limits)
                elif not field.box_format and self.removes_keypoints:
                    _filter_keypoints(field.values, field.bounds, samples, sizes[part])

        draw.change_points(move)


@dataclass(frozen=True)
class Start(Filter, Opening):
    """Cut the boxes to the image before any transform, if `BboxParams` asks for that."""

    @classmethod
    def of(cls, processors: Iterable[Any]) -> Self:
        boxes, _ = _params(processors)
        cuts = boxes and (boxes.clip or boxes.filter_invalid_bboxes)
        return cls((0.0, 0.0, 0.0, 0.0, np.inf) if cuts else ())


@dataclass(frozen=True)
class Finish(Closing):
    """Drop the removed rows with their labels, and convert to the formats of the `Compose`."""

    box_format: str = ""
    box_labels: tuple[str, ...] = ()
    keypoint_format: str = ""
    keypoint_labels: tuple[str, ...] = ()

    @classmethod
    def of(cls, processors: Iterable[Any]) -> Self:
        given = [
            (p.format, tuple(p.label_fields or ())) if p else ("", ()) for p in _params(processors)
        ]
        (box_format, box_labels), (keypoint_format, keypoint_labels) = given
        if box_format and box_format not in _FORMATS:
            raise UsageError(
                f"BboxParams' format must be one of {list(_FORMATS)}, not {box_format!r}."
            )
        return cls(box_format, box_labels, keypoint_format, keypoint_labels)

    @property
    def is_in_shares(self) -> bool:
        """Whether boxes are given as shares of the image's sides."""
        return self.box_format in _IN_SHARES

    @property
    def _leaves_pixel_units(self) -> bool:
        return not self.is_in_shares and self.keypoint_format != "yx"

    def _draw(self, draw: Draw) -> None:
        sides = np.tile(draw.sizes[:, ::-1], 2)

        def move(located: Sequence[Points], samples: Array, part: slice) -> None:
            # This step is never inside a choice, so `samples` are all that `located` has.
            for field in located:
                if field.box_format:
                    field.values[:] /= sides[part][field.owners()]

        if self.is_in_shares:
            draw.change_points(move)

    def _finish(self, sample: Sample) -> None:
        for path in sample.paths(Role.KEYPOINTS) if self.keypoint_format else ():
            if self.keypoint_format not in ("xy", "yx"):
                raise UsageError(
                    f"KeypointParams has the format {self.keypoint_format!r}, and fb.Keypoints "
                    "holds only x and y.\nUse 'xy', or give the points unmarked as 'keypoints'."
                )
            if not keeps_places(sample, path):
                take_rows(sample, path, _known_rows(sample, path), self.keypoint_labels)
            if self.keypoint_format == "yx":
                sample.values[path] = laid_out(sample.values[path])[..., ::-1].copy()
        for path in sample.paths(Role.BOXES) if self.box_format else ():
            take_rows(sample, path, _known_rows(sample, path), self.box_labels)
            field, wanted = sample.fields[path], _FORMATS[self.box_format]
            if field.box_format != wanted:
                corners = Points.of([sample.values[path]], field.box_format)
                (sample.values[path],) = dataclasses.replace(corners, box_format=wanted).as_given()
                sample.fields = sample.fields | {
                    path: dataclasses.replace(field, box_format=wanted)
                }


def _known_rows(sample: Sample, path: Path) -> Array:
    return np.flatnonzero(~np.isnan(laid_out(sample.values[path])[:, 0]))


def keeps_places(sample: Sample, path: Path) -> bool:
    """Whether a keypoint's place says which it is, so that a removed one must stay, as NaN."""
    return np.ndim(laid_out(sample.values[path])) > 2 or any(sample.fields[path].flip_pairs)


def take_rows(sample: Sample, path: Path, rows: Array, label_names: Sequence[str]) -> None:
    """Keep some rows of a field of boxes or keypoints, and of all that has an entry for each."""
    count, fields = len(laid_out(sample.values[path])), [path]
    plain, unmarked = [], sample.unmarked()
    if sample.fields[path].role is Role.BOXES:
        fields += sample.of_each_object()
        plain += sample.labels_of(path)
    for field in fields:
        if sample.fields[field].role is Role.KEYPOINTS:
            plain += visibility_of(field, np.shape(laid_out(sample.values[field])), unmarked)
    for field in fields:
        if len(value := as_numpy(laid_out(sample.values[field]))) == count:
            sample.values[field] = value[rows]
    plain = [other for other in plain if len(at_path(sample.tree, other)) == count]
    take_labels(sample, [*plain, *label_paths(sample, path, count, label_names)], rows)


def label_paths(sample: Sample, path: Path, count: int, names: Sequence[str]) -> list[Path]:
    """Find the `label_fields` of the `count` boxes or keypoints at `path`."""
    if not isinstance(at_path(sample.tree, path[:-1]), Mapping):
        return []  # The items of a tuple have no names.
    values, paths = dict(leaves(sample.tree)) if names else {}, []
    for name in names:
        if (found := next((p for p in ((*path[:-1], name), (name,)) if p in values), None)) is None:
            raise UsageError(
                f"label_fields has {name!r}, and the sample has no such field.\nName the one that "
                f"holds the labels of {title(path)}, among {', '.join(map(title, values))}."
            )
        if (entries := np.shape(values[found])[:1]) != (count,):
            raise BadMediaError(
                f"has {count} rows in {title(path)}, and {sum(entries)} labels in {name!r}",
                of_transform=True,
            )
        paths.append(found)
    return paths


def take_labels(sample: Sample, paths: Sequence[Path], rows: Array) -> None:
    shorter = {}
    for path in paths:
        is_list = isinstance(value := at_path(sample.tree, path), list | tuple)
        shorter[path] = [value[row] for row in rows.tolist()] if is_list else as_numpy(value)[rows]
    sample.tree = replaced(sample.tree, shorter)
    sample.sanitized = tuple(dict.fromkeys((*sample.sanitized, *paths)))
