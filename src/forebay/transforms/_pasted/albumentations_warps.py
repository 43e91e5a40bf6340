"""Translate albumentations' affine and projective warps.

The library's matrices map the source to the result, with pixel centres at whole numbers. They move
pixels and keypoints. An affine warp moves boxes by the same matrix with centres at +0.5.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.media.points import inverted
from forebay.transforms._crops import Cropping, below
from forebay.transforms._draw import Draw
from forebay.transforms._pasted.albumentations_crops import filter_of, padding_of
from forebay.transforms._recorded import Padding
from forebay.transforms._step import Shape, Step, lerp
from forebay.transforms._warps import from_square

Range: TypeAlias = tuple[float, float]
Ranges: TypeAlias = tuple[Range, Range]
"""A range along x, and one along y."""

_NONE: Ranges = (0, 0), (0, 0)
_HALF_PIXEL = np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])
# No corner of a perspective moves inward by more than this share of a side.
_MOST_INWARD = 0.32


def _with_centres_at_half(matrices: Array) -> Array:
    shifted: Array = (np.eye(3) + _HALF_PIXEL) @ matrices @ (np.eye(3) - _HALF_PIXEL)
    return shifted


@dataclass(frozen=True)
class _Warp(Cropping):
    interpolation: str
    padding: Padding

    def _warp(self, draw: Draw, forward: Array, for_boxes: Array, sizes: Array) -> None:
        backward = inverted(_with_centres_at_half(forward))
        with np.errstate(all="ignore"):
            backward /= backward[:, 2:, 2:]
        options: Any = {"padding_mode": self.padding.mode, "for_points": (for_boxes, forward)}
        draw.warp(backward, self.interpolation, self.padding.fill, sizes, **options)


@dataclass(frozen=True)
class Affine(_Warp):
    """Scale, turn, shear and shift the image about its middle, in that order."""

    degrees: Range
    scale: Ranges = (1, 1), (1, 1)
    shear: Ranges = _NONE
    shift: Ranges = _NONE
    shifts_by_pixels: bool = False
    """If false, `shift` is in shares of the sides."""
    keeps_ratio: bool = False
    is_balanced: bool = False
    """Whether the image is as likely to shrink as to grow."""

    def _scales(self, draws: Array, grows: Array) -> Array:
        low, high = np.transpose(self.scale)
        if self.is_balanced:
            grows = (high > 1) & (grows | (low >= 1))
            low, high = np.where(grows, 1, np.minimum(low, 1)), np.where(grows, high, 1)
        scales = lerp((low, high), draws)
        return scales[:, (0, 0)] if self.keeps_ratio else scales

    def _shifts(self, draws: Array, sides: Array) -> Array:
        low, high = np.transpose(self.shift)
        if self.shifts_by_pixels:
            return np.asarray(low + below(draws, high - low + 1))
        return np.asarray(np.trunc(lerp((low, high), draws) * sides))

    def _draw(self, draw: Draw) -> None:
        sides, draws = draw.sizes[:, ::-1], draw.uniform(9)
        angles = np.radians(lerp(self.degrees, draws[:, 0]))
        cosines, sines = np.cos(angles), np.sin(angles)
        turns = np.array([[cosines, sines], [-sines, cosines]]).transpose(2, 0, 1)
        shears = np.ones_like(turns)
        shears[:, (0, 1), (1, 0)] = -np.tan(
            np.radians(lerp(np.transpose(self.shear), draws[:, 1:3]))
        )
        linear = shears @ turns * self._scales(draws[:, 3:5], draws[:, 5:7] < 0.5)[:, None]
        middles, forward = (sides - 1) / 2, np.tile(np.eye(3), (len(draw), 1, 1))
        forward[:, :2, :2] = linear
        forward[:, :2, 2] = middles - (linear * middles[:, None]).sum(axis=2)
        forward[:, :2, 2] += self._shifts(draws[:, 7:], sides)
        self._warp(draw, forward, _with_centres_at_half(forward), draw.sizes)


@dataclass(frozen=True)
class Perspective(_Warp):
    """Stretch a random quadrilateral, whose corners are near the image's, over the result."""

    scale: Range
    keeps_size: bool

    def _result(self, shape: Shape) -> Shape:
        return shape if self.keeps_size else shape._replace(size=None)

    def _draw(self, draw: Draw) -> None:
        sides, draws = draw.sizes[:, ::-1], draw.uniform(17)
        # Normal numbers by the Box-Muller method.
        normal = np.sqrt(-2 * np.log1p(-draws[:, 1:9])) * np.cos(2 * np.pi * draws[:, 9:])
        inward = np.abs(normal * lerp(self.scale, draws[:, :1])) % _MOST_INWARD
        far = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
        corners = (far + (1 - 2 * far) * inward.reshape(-1, 4, 2)) * sides[:, None]
        edges = np.linalg.norm(corners[:, (1, 2, 3, 0)] - corners, axis=2)
        longest = np.maximum(np.maximum(edges[:, :2], edges[:, 2:]), 2).astype(np.int64)
        forward = inverted(from_square(corners))
        forward[:, :2] *= (sides * sides / longest if self.keeps_size else sides)[..., None]
        self._warp(draw, forward, forward, draw.sizes if self.keeps_size else longest[:, ::-1])


def _sampling(step: Any) -> tuple[str, Padding]:
    for option in ("fit_output", "crop_border"):
        if getattr(step, option, False):
            raise UsageError(f"{option} has no translation")
    if (interpolation := filter_of(step)) == "opencv bicubic":
        raise UsageError("a warp with INTER_CUBIC has no translation")
    if getattr(step, "rotate_method", "") == "ellipse" and "bboxes" in step.processors:
        raise UsageError("it turns boxes as ellipses")
    return interpolation, padding_of(step)


def _ranges(by_axis: Any) -> Ranges:
    x, y = (np.broadcast_to(by_axis[axis], 2).tolist() for axis in "xy")
    return (x[0], x[1]), (y[0], y[1])


def _affine(step: Any) -> Step:
    by_pixels = step.translate_px is not None
    shift = step.translate_px if by_pixels else step.translate_percent
    ranges = _ranges(step.scale), _ranges(step.shear), _ranges(shift) if shift else _NONE
    flags = by_pixels, step.keep_ratio, step.balanced_scale
    return Affine(*_sampling(step), tuple(step.rotate), *ranges, *flags)


def _perspective(step: Any) -> Step:
    interpolation, padding = _sampling(step)
    if len(padding.fill.image) == 1 and padding.fill.image[0]:
        raise UsageError(
            "OpenCV may give a single fill to the first channel only; give one for each"
        )
    return Perspective(interpolation, padding, tuple(step.scale), step.keep_size)


TRANSLATIONS: dict[str, Callable[[Any], Step]] = {
    "Affine": _affine,
    "Perspective": _perspective,
    "Rotate": lambda step: Affine(*_sampling(step), tuple(step.limit)),
    "ShiftScaleRotate": _affine,
}
