"""The translation of an image processor of transformers.

Its fields go into a run's settings, and so hold only names and numbers.
"""

from dataclasses import dataclass, replace

import numpy as np

from forebay._system.arrays import Array
from forebay.transforms._crops import short_side_to
from forebay.transforms._draw import Draw
from forebay.transforms._floats import Scaling
from forebay.transforms._recorded import Padding
from forebay.transforms._step import Shape, Step


@dataclass(frozen=True)
class _ImageProcessor(Scaling):
    """The scaling of an `ImageProcessor`, which messages show under the same name."""

    scaling: tuple[tuple[float, float], ...]

    _changes_rasters = False

    @property
    def _pairs(self) -> Array:
        return np.array(self.scaling)


@dataclass(frozen=True)
class ImageProcessor(Step):
    """Resize, crop and normalize uint8 RGB, with transformers' rounding. Each part is optional."""

    size: tuple[int, int] | None = None
    shortest_edge: int | None = None
    longest_edge: int | None = None
    within: tuple[int, int] | None = None
    """The height and width into which the image is fitted."""
    interpolation: str = "bilinear"
    crops: tuple[tuple[int, int], ...] = ()
    pads_more_before: bool = False
    """Whether the odd pixel of a crop's padding goes above and to the left."""
    scaling: tuple[tuple[float, float], ...] = ()
    """A mean and a deviation for pixels from 0 to 1: for all channels, or for each."""

    _needs_rgb_bytes = True

    @property
    def _resizes(self) -> bool:
        return bool(self.size or self.shortest_edge or self.within)

    @property
    def _moves(self) -> bool:
        return self._resizes or self._counts_pixels

    @property
    def _counts_pixels(self) -> bool:
        return bool(self.crops)

    @property
    def _summary(self) -> str:
        kind = next(k for k in ("bilinear", "bicubic", "nearest") if k in self.interpolation)
        target = f"of the short side to {self.shortest_edge}"
        if self.longest_edge:
            target += f" (the long side at most {self.longest_edge})"
        elif sides := self.size or self.within:
            target = f"to {'fit ' if self.within else ''}{sides[0]}×{sides[1]}"
        parts = [f"a {kind} resize {target}"] if self._resizes else []
        parts += [f"a centre crop of {height}×{width}" for height, width in self.crops]
        parts += ["normalization"] if self.scaling else []
        return ", ".join(parts) or "no change"

    def _sizes(self, sizes: Array) -> Array:
        if self.size:
            return np.broadcast_to(self.size, sizes.shape)
        if self.within:
            sizes = sizes * (np.array(self.within) / sizes).min(axis=1, keepdims=True)
        elif self.shortest_edge and self.longest_edge:
            sizes = _capped(sizes, self.shortest_edge, self.longest_edge)
        elif self.shortest_edge:
            sizes = short_side_to(self.shortest_edge, sizes)
        return np.maximum(sizes.astype(np.int64), 1)

    def _result(self, shape: Shape) -> Shape:
        size = self.size
        if self.crops:
            size = self.crops[-1]
        elif shape.size:
            height, width = self._sizes(np.array([shape.size]))[0].tolist()
            size = height, width
        return Shape(3, size, bool(self.scaling))

    def _for_device(self) -> tuple[Step, Step | None]:
        return replace(self, scaling=()), _ImageProcessor(self.scaling) if self.scaling else None

    def _draw(self, draw: Draw) -> None:
        if self._resizes:
            draw.resize(self._sizes(draw.sizes), self.interpolation)
        for crop in self.crops:
            spare = draw.sizes - crop
            starts = spare // 2 if self.pads_more_before else np.sign(spare) * (abs(spare) // 2)
            draw.crop(starts, crop, Padding())
        if self.scaling:
            _ImageProcessor(self.scaling)._draw(draw)


def _capped(sizes: Array, shortest: int, longest: int) -> Array:
    """The short side is rounded, and the long side follows from its length before that."""
    short, long = sizes.min(axis=1, keepdims=True), sizes.max(axis=1, keepdims=True)
    exact = np.where(long / short * shortest > longest, longest * short / long, shortest)
    is_short = np.arange(2) == sizes.argmin(axis=1, keepdims=True)
    resized = np.where(is_short, np.rint(exact), exact * long / short)
    return np.where(short == np.rint(exact), sizes, resized)
