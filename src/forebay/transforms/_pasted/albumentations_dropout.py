"""The translation of albumentations' `CoarseDropout`, which cuts holes in every kind of field."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.media import erasing, holes
from forebay.media.noise import key_halves
from forebay.media.points import Points
from forebay.transforms._draw import Draw
from forebay.transforms._step import Step, lerp

_RANDOM_FILLS = "random_uniform", "random"


@dataclass(frozen=True)
class CoarseDropout(Step):
    """Fill some rectangles. Boxes shrink to what stays visible, and hidden points are dropped."""

    num_holes_range: tuple[int, int]
    side_ranges: tuple[tuple[float, float], tuple[float, float]]
    """The limits of heights and of widths: fractions if heights stay under 1, or else pixels."""
    fill: tuple[float, ...] | str
    fill_mask: float | None
    box_limits: tuple[float, float] | None
    """The least visible area and share of a box that is kept. Without them, no box changes."""
    drops_keypoints: bool

    _changes_rasters = True

    @property
    def _needs_rgb_bytes(self) -> bool:
        """A random fill reaches the dtype's white, which a kernel cannot tell for a raster."""
        return isinstance(self.fill, str)

    @property
    def _moves(self) -> bool:
        """Unmarked masks are looked for only beside a transform that moves pixels."""
        return self.fill_mask is not None

    @classmethod
    def of(cls, original: Any) -> Self:
        fill = original.fill
        if isinstance(fill, str) and fill not in _RANDOM_FILLS:
            raise UsageError(f"forebay has no fill {fill!r}")
        if np.size(original.fill_mask) > 1:
            raise UsageError("its fill_mask has several values")
        boxes, keypoints = map(original.get_processor, ("bboxes", "keypoints"))
        return cls(
            tuple(original.num_holes_range),
            (tuple(original.hole_height_range), tuple(original.hole_width_range)),
            fill if isinstance(fill, str) else tuple(np.ravel(fill).tolist()),
            np.ravel(original.fill_mask).item(),
            boxes and (float(boxes.params.min_area), float(boxes.params.min_visibility)),
            bool(keypoints and keypoints.params.remove_invisible),
        )

    def _draw(self, draw: Draw) -> None:
        fewest, most = self.num_holes_range
        counts = np.floor(lerp((fewest, most + 1), draw.uniform(1)))
        if not len(draw := draw.where(counts[:, 0] > 0)):
            return
        is_used = np.arange(most) < counts[counts > 0, None]
        rectangles = (self._rectangles(draw.derived(1)) * is_used[..., None]).reshape(len(draw), -1)
        if isinstance(self.fill, str):
            keys, stride = key_halves(draw.derived(2).keys), _RANDOM_FILLS.index(self.fill)
            draw.pixels(self, erasing.holes_with_noise, keys, stride, rectangles)
        else:
            parts = (part for value in self.fill for part in (most, value, rectangles))
            draw.pixels(self, erasing.holes_with_values, *parts, per_channel=len(self.fill))
        if self.fill_mask is not None:
            parameters = most, self.fill_mask, rectangles
            draw.pixels(self, erasing.holes_with_values, *parameters, on_masks=True)
        draw.change_points(functools.partial(self._hide, rectangles, draw.sizes))

    def _rectangles(self, draw: Draw) -> Array:
        """The top, left, height and width of as many holes as a sample can have."""
        draws = draw.uniform(4 * self.num_holes_range[1]).reshape(len(draw), -1, 4)
        sizes, (lows, highs) = draw.sizes[:, None], np.transpose(self.side_ranges)
        if highs[0] >= 1:
            lows, highs = np.floor(lows), np.floor(np.minimum(highs, sizes))
            sides = np.floor(lerp((lows, highs + 1), draws[..., 2:]))
            largest = lows
        else:
            sides = np.floor(sizes * lerp((lows, highs), draws[..., 2:]))
            largest = np.floor(sizes * highs)
        draw.refuse(
            (largest > sizes).any(axis=(1, 2)),
            lambda size: (
                f"is {size[0]}×{size[1]} at CoarseDropout, whose holes do not fit in that; "
                "lower hole_height_range and hole_width_range, and give both in the same unit"
            ),
        )
        sides = np.minimum(sides, sizes)
        return np.concatenate([np.floor(draws[..., :2] * (sizes - sides + 1)), sides], axis=2)

    def _hide(
        self,
        rectangles: Array,
        sizes: Array,
        located: Sequence[Points],
        samples: Array,
        part: slice,
    ) -> None:
        for field in located:
            given = field.values, field.bounds[samples[:, None] + np.arange(2)], rectangles[part]
            if field.box_format and self.box_limits:
                holes.shrink_boxes(*given, sizes[part], *self.box_limits)
            elif not field.box_format and self.drops_keypoints:
                holes.drop_keypoints(*given)
