"""Parse YOLO's label files, and tell the forms apart that share their syntax.

A line has a class and then fractions of the image: a box as its centre and size, a polygon, the
four corners of an oriented box, or a box and its keypoints.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay.data import marks
from forebay.data.sources.coco.pixels import Canvas, Masks
from forebay.errors import DataError
from forebay.media import images
from forebay.media.images import BadMediaError

USUAL_FIELDS = ("image", "boxes", "labels")

_BOX, _CORNERS = 4, 8
# Rounding takes numbers a little outside the image, and the corners of a turned box go further.
_MARGIN, _CORNER_MARGIN = 0.01, 0.5
_NEARLY_ALL = 0.9


def parse(data: bytes) -> list[tuple[int, Array]]:
    """The line number and the numbers of each object. The error's message follows "line N"."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadMediaError("has a label file that is not UTF-8 text") from None
    rows = []
    for line, content in enumerate(text.splitlines(), 1):
        if words := content.partition("#")[0].split():
            try:
                rows.append((line, np.array(words, np.float64)))
            except ValueError:
                raise _bad(
                    line,
                    f"{content!r:.60}; write a class number and fractions such as 0.25, with "
                    "spaces between them",
                ) from None
    return rows


def _bad(line: int, what: str) -> BadMediaError:
    return BadMediaError(f"has, in line {line:,} of its labels, {what}")


@dataclass(frozen=True, eq=False)
class LabelReader:
    """Makes a sample's values from its image and the bytes of its label file."""

    kinds: list[str]
    labels: Array
    """The label for each of the file's class numbers."""
    keypoint_shape: tuple[int, int] | None
    upright: bool

    def __call__(self, values: list[Any]) -> list[Any]:
        photo, rows = values[0], parse(values[1])
        height, width = images.measure(images.as_array(photo.source), self.upright)
        for line, row in rows:
            self._check(line, row)
        shapes = [row[1:] for _, row in rows]
        boxes = np.array(list(map(self._box, shapes))).reshape(-1, 2, 2) * (width, height)
        made = {
            "image": photo,
            "boxes": marks.Boxes(boxes.reshape(-1, 4).astype(np.float32)),
            "labels": self.labels[[int(row[0]) for _, row in rows]],
        }
        if "keypoints" in self.kinds:
            points = self.keypoint_shape[0] if self.keypoint_shape else _CORNERS // 2
            found = np.array(list(map(self._points, shapes))).reshape(-1, points, 2)
            made["keypoints"] = marks.Keypoints(found * (width, height))
        if "masks" in self.kinds:
            outlines = [
                (
                    f"the object in line {line:,}",
                    (_vertices(row[1:]) * (width, height)).ravel().tolist(),
                )
                for line, row in rows
            ]
            canvas = Canvas(None, self.upright, bool(rows))
            made["masks"] = Masks((outlines, canvas), photo._path).value_from(photo.source)
        return [made[kind] for kind in self.kinds]

    def _check(self, line: int, row: Array) -> None:
        if not (0 <= row[0] < len(self.labels) and row[0].is_integer()):
            raise _bad(line, f"the class {row[0]:g}, and names: has 0 to {len(self.labels) - 1}")
        fractions, margin = row[1:], _MARGIN
        if problem := self._length_problem(len(fractions)):
            raise _bad(line, f"a class and {len(fractions)} numbers; {problem}")
        if self.keypoint_shape:
            points = self._points(fractions)
            fractions = np.append(fractions[:_BOX], points[~np.isnan(points)])
        elif len(fractions) == _CORNERS and _is_parallelogram(fractions):
            margin = _CORNER_MARGIN
        if len(outside := fractions[~(np.abs(fractions - 0.5) <= 0.5 + margin)]):
            raise _bad(
                line,
                f"the number {outside[0]:g}; positions and sizes must be fractions of the image's "
                "width and height, from 0 to 1",
            )

    def _length_problem(self, numbers: int) -> str:
        if self.keypoint_shape:
            wanted = _BOX + self.keypoint_shape[0] * self.keypoint_shape[1]
            return f"kpt_shape: needs {wanted}" * (numbers != wanted)
        if "keypoints" in self.kinds and numbers != _CORNERS:
            return "without kpt_shape:, keypoints are the 8 numbers of an oriented box"
        if numbers < _BOX or numbers % 2:
            return (
                "a box has 4 and a polygon an even number, so remove any score or track id, or "
                "give kpt_shape: for keypoints"
            )
        is_box = "masks" in self.kinds and numbers == _BOX
        return "that is a box, and the field masks needs a polygon" * is_box

    def _box(self, shape: Array) -> Array:
        """The top left and the bottom right corner."""
        if self.keypoint_shape or len(shape) == _BOX:
            return np.array([shape[:2] - shape[2:4] / 2, shape[:2] + shape[2:4] / 2])
        return np.array([_vertices(shape).min(axis=0), _vertices(shape).max(axis=0)])

    def _points(self, shape: Array) -> Array:
        """K×2, with NaN for a point that is not labelled."""
        if not self.keypoint_shape:
            return _vertices(shape)
        points = shape[_BOX:].reshape(self.keypoint_shape)
        is_given = points[:, 2] > 0 if points.shape[1] == 3 else points.max(axis=1) > 0
        return np.where(is_given[:, None], points[:, :2], np.nan)


def _vertices(shape: Array) -> Array:
    return shape.reshape(-1, 2)


def _is_parallelogram(shape: Array) -> bool:
    """As a rectangle is, once its corners are fractions of two different sides."""
    first, second, third, fourth = _vertices(shape)
    return bool(np.abs(first + third - second - fourth).max() < 0.002)


def check_form(file: object, shapes: list[Array], is_settled: bool) -> None:
    """Refuse labels without `kpt_shape` that would pass as boxes or polygons, and seem not to be.

    `shapes` has the numbers after the class, from a sample of the files. `is_settled` says that the
    user has named the fields.
    """
    shapes = [shape for shape in shapes if (np.abs(shape) <= 2).all()]
    _check_boxes(file, np.array([shape for shape in shapes if len(shape) == _BOX]).reshape(-1, 4))
    # Only polygons come in several lengths, or among plain boxes.
    if is_settled or len(set(map(len, shapes))) != 1 or len(shapes[0]) <= _BOX + 1:
        return
    rows, as_usual = np.array(shapes), f"pass fields={list(USUAL_FIELDS)}".replace("'", '"')
    if rows.shape[1] == _CORNERS and np.mean(list(map(_is_parallelogram, rows))) >= _NEARLY_ALL:
        first_sides = np.abs(rows[:, 2:4] - rows[:, :2])
        if (first_sides.min(axis=1) > 0.001).any():
            raise DataError(
                f"The labels of {file} are oriented boxes, and boxes in a pack are upright.\nPass "
                'fields=["keypoints"] to keep their four corners too, or for only the upright '
                f"boxes around them, {as_usual}."
            )
        return
    for numbers in (3, 2):
        points, rest = divmod(rows.shape[1] - _BOX, numbers)
        if not rest and _are_poses(rows, points, numbers):
            raise DataError(
                f"Each label of {file} seems to be a box and its keypoints, but the file has no "
                f"kpt_shape.\nAdd kpt_shape: [{points}, {numbers}] to it. If the labels are "
                f"polygons, {as_usual}."
            )


def _are_poses(rows: Array, count: int, numbers: int) -> bool:
    """Whether rows read as boxes inside the image, each with its points on it or left out."""
    points = rows[:, _BOX:].reshape(-1, count, numbers)
    if numbers == 3:
        return bool(np.isin(points[..., 2], (0, 1, 2)).all())
    centres, halves = rows[:, None, :2], rows[:, None, 2:4] / 2
    is_in_image = (np.abs(centres - 0.5) + halves <= 0.5 + 2 * _MARGIN).all(axis=(1, 2))
    is_on_box = (np.abs(points - centres) <= 1.2 * halves).all(axis=2) | (points <= 0).all(axis=2)
    return bool(min(is_in_image.mean(), is_on_box.mean()) >= _NEARLY_ALL)


def _check_boxes(file: object, boxes: Array) -> None:
    """Converters often divide COCO's or Pascal's boxes by the image's size, and do no more."""
    first, second = boxes[:, :2], boxes[:, 2:]
    outside = int((np.abs(first - 0.5) + second / 2 > 0.5 + 2 * _MARGIN).any(axis=1).sum())
    if outside < 3 or 5 * outside <= len(boxes):
        return
    readings = {"two corners": first < second, "a corner and a size": first + second <= 1 + _MARGIN}
    for reading, fits in readings.items():
        if fits.all():
            raise DataError(
                f"Of {len(boxes):,} boxes of {file}, {outside:,} reach outside their image, and "
                f"all would fit as {reading}.\nConvert them to YOLO's centre and size, or if they "
                "are right, clip them to the image."
            )
