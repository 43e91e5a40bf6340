"""Boxes and keypoints of many samples, and the kernel that moves them with their pictures."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import inline, leaf


@dataclass(frozen=True, eq=False)
class Points:
    """The boxes or keypoints of many samples. Sample i has rows `bounds[i]` to `bounds[i + 1]`.

    A row of `values` is a box as x1, y1, x2 and y2, or a keypoint as x and y. A box that has been
    dropped is NaN.
    """

    values: Array
    bounds: Array
    box_format: str
    """The format that the boxes were given in. It is empty for keypoints."""

    @classmethod
    def of(cls, samples: Sequence[Array], box_format: str) -> Self:
        rows = [sample.reshape(-1, 4 if box_format else 2) for sample in samples]
        values = np.concatenate(rows, dtype=np.float64)
        if box_format == "cxcywh":
            values[:, :2] -= values[:, 2:] / 2
        if box_format in ("xywh", "cxcywh"):
            values[:, 2:] += values[:, :2]
        return cls(values, np.cumsum([0, *map(len, rows)]), box_format)

    def copy(self) -> "Points":
        return Points(self.values.copy(), self.bounds, self.box_format)

    def part(self, first: int, count: int) -> "Points":
        """Return `count` consecutive samples, from `first` on."""
        bounds = self.bounds[first : first + count + 1]
        return Points(self.values[bounds[0] : bounds[-1]], bounds - bounds[0], self.box_format)

    def as_given(self) -> list[Array]:
        """Return each sample's rows, as float32 in their original format."""
        values = self.values.copy()
        if self.box_format in ("xywh", "cxcywh"):
            values[:, 2:] -= values[:, :2]
        if self.box_format == "cxcywh":
            values[:, :2] += values[:, 2:] / 2
        narrow, bounds = values.astype(np.float32), self.bounds.tolist()
        return [narrow[start:stop] for start, stop in itertools.pairwise(bounds)]

    def owners(self) -> Array:
        """Return the index of the sample that each row belongs to."""
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))


def inverted(matrices: Array) -> Array:
    """Invert N×3×3 projections, each up to a factor. A singular one raises no error."""
    columns = matrices.transpose(0, 2, 1)
    first, second = columns[:, (1, 2, 0)], columns[:, (2, 0, 1)]
    with np.errstate(all="ignore"):
        ahead = first[..., (1, 2, 0)] * second[..., (2, 0, 1)]
        return np.ascontiguousarray(ahead - first[..., (2, 0, 1)] * second[..., (1, 2, 0)])


@inline
def _project(matrix: Array, x: float, y: float) -> tuple[float, float]:
    depth = matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2]
    across = matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2]
    return across / depth, (matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2]) / depth


@leaf
def move(values: Array, bounds: Array, samples: Array, matrices: Array, limits: Array) -> None:
    """Apply a 3×3 matrix to the rows of each of some samples.

    A box becomes the smallest that holds its four corners. If there are `limits`, a height and a
    width for each of the samples, it is then cut to those.
    """
    for at in range(len(samples)):
        matrix = matrices[at]
        for row in values[bounds[samples[at]] : bounds[samples[at] + 1]]:
            x, y = _project(matrix, row[0], row[1])
            if len(row) == 2 or np.isnan(x):
                row[0], row[1] = x, y
                continue
            left, top, right, bottom = x, y, x, y
            for corner in ((row[2], row[1]), (row[0], row[3]), (row[2], row[3])):
                x, y = _project(matrix, corner[0], corner[1])
                left, top, right, bottom = min(left, x), min(top, y), max(right, x), max(bottom, y)
            row[0], row[1], row[2], row[3] = left, top, right, bottom
            for side in range(4 if len(limits) else 0):
                row[side] = min(max(row[side], 0), limits[at, 1 - side % 2])
