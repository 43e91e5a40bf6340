"""The translations of timm's crops and resizes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import check_int, choice, real
from forebay.errors import UsageError
from forebay.media.taps import FILTERS, PADDING_MODES
from forebay.transforms._crops import Cropping, Geometric, RandomResizedCrop, ToSize, below, central
from forebay.transforms._draw import Draw
from forebay.transforms._recorded import Fill, Padding
from forebay.transforms._step import (
    LONGEST_SIDE,
    Shape,
    bounds,
    checked_fill,
    filter_name,
    pair,
    settle,
    title,
)


def filter_names(step: object, interpolation: Any) -> tuple[str, ...]:
    """timm takes one interpolation, or several to choose among."""
    given = interpolation if isinstance(interpolation, list | tuple) else [interpolation]
    if not given:
        raise UsageError(f"{title(step, 'interpolation')} is empty.")
    return tuple(filter_name(step, item) for item in given)


def any_filter(names: tuple[str, ...], draws: Array) -> Array:
    """An index into `taps.FILTERS` for each number from 0 to 1."""
    return np.take([FILTERS.index(name) for name in names], below(draws, len(names)))


@dataclass(frozen=True)
class RandomResizedCropAndInterpolation(RandomResizedCrop):
    """A `RandomResizedCrop` that chooses a filter for each sample."""

    interpolations: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, interpolations=filter_names(self, self.interpolations))

    def _draw(self, draw: Draw) -> None:
        self._crop(draw)
        draw.resize(self.size, any_filter(self.interpolations, draw.derived(0).uniform(1)[:, 0]))


@dataclass(frozen=True)
class ResizeKeepRatio(Geometric):
    """Resize to cover `size` if `longest` is 0, or to fit within it if 1, and perhaps stretch."""

    size: Any
    longest: float
    interpolation: Any
    random_scale_prob: float
    random_scale_range: tuple[float, float]
    random_scale_area: bool
    random_aspect_prob: float
    random_aspect_range: tuple[float, float]

    def __post_init__(self) -> None:
        settle(self, size=pair(self, self.size))
        settle(self, interpolation=filter_names(self, self.interpolation))
        for name in ("longest", "random_scale_prob", "random_aspect_prob"):
            settle(self, **{name: real(title(self, name), getattr(self, name), 0, 1)})
        for name in ("random_scale_range", "random_aspect_range"):
            settle(self, **{name: bounds(title(self, name), getattr(self, name), 1e-6, 1e6)})

    def _result(self, shape: Shape) -> Shape:
        return shape._replace(size=None)

    def _draw(self, draw: Draw) -> None:
        scaled, scales, stretched, aspects, filters = draw.uniform(5).T
        scales = np.interp(scales, (0, 1), self.random_scale_range)
        scales = 1 / np.sqrt(scales) if self.random_scale_area else scales
        scales[scaled >= self.random_scale_prob] = 1
        aspects = np.exp(np.interp(aspects, (0, 1), np.log(self.random_aspect_range)) / 2)
        aspects[stretched >= self.random_aspect_prob] = 1
        ratios = draw.sizes / self.size
        ratio = ratios.max(axis=1) * self.longest + ratios.min(axis=1) * (1 - self.longest)
        sizes = draw.sizes * np.transpose([scales / aspects, scales * aspects]) / ratio[:, None]
        sizes = np.maximum(np.rint(sizes), 1).astype(np.int64)
        draw.resize(sizes, any_filter(self.interpolation, filters))


@dataclass(frozen=True)
class _CropOrPad(ToSize):
    """A crop that pads an image which is too small."""

    fill: Any
    padding_mode: str

    def __post_init__(self) -> None:
        super().__post_init__()
        choice(title(self, "padding_mode"), self.padding_mode, PADDING_MODES)
        settle(self, fill=checked_fill(self, self.fill))

    def _crop(self, draw: Draw, starts: Array) -> None:
        draw.crop(starts, self.size, Padding(self.padding_mode, Fill.of(self.fill)))


class CenterCropOrPad(_CropOrPad):
    """Crop or pad around the centre."""

    def _draw(self, draw: Draw) -> None:
        self._crop(draw, central(draw.sizes - self.size))


class RandomCropOrPad(_CropOrPad):
    """Crop or pad at a random offset."""

    def _draw(self, draw: Draw) -> None:
        spare = draw.sizes - self.size
        self._crop(draw, np.sign(spare) * below(draw.uniform(2), np.abs(spare) + 1))


@dataclass(frozen=True)
class TrimBorder(Cropping):
    """Remove `border_size` pixels from each edge."""

    border_size: int

    def __post_init__(self) -> None:
        name = title(self, "border_size")
        settle(self, border_size=check_int(name, self.border_size, 0, LONGEST_SIDE))

    def _result(self, shape: Shape) -> Shape:
        if shape.size is None:
            return shape
        height, width = (max(side - 2 * self.border_size, 1) for side in shape.size)
        return shape._replace(size=(height, width))

    def _draw(self, draw: Draw) -> None:
        left = draw.sizes - 2 * self.border_size
        draw.refuse(left.min(axis=1) < 1, self._too_small)
        draw.crop(np.where(left < 1, 0, self.border_size), np.maximum(left, 1))

    def _too_small(self, size: tuple[int, int]) -> str:
        return (
            f"has height and width {size}, of which a TrimBorder of {self.border_size} leaves "
            "nothing; trim less"
        )
