"""Transforms that crop, resize, flip or pad. At the start of a list they choose what is decoded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import check_int, choice
from forebay.errors import UsageError
from forebay.media.taps import PADDING_MODES
from forebay.transforms._draw import Draw
from forebay.transforms._recorded import Fill, Padding
from forebay.transforms._step import (
    LONGEST_SIDE,
    Shape,
    SizeArgument,
    Sometimes,
    Step,
    bounds,
    checked_fill,
    filter_name,
    lerp,
    pair,
    settle,
    sides,
    title,
)

_ATTEMPTS = 10


class Geometric(Step):
    """A transform that moves pixels."""

    _moves = True
    _mask_filter = "nearest"
    """The filter for masks. A translation may replace it with its original's filter."""


class Cropping(Geometric):
    """A transform that moves an image differently at different resolutions, as a crop does."""

    _counts_pixels = True


class Warping(Cropping):
    """A transform that warps with `interpolation`, and pads with `fill`."""

    interpolation: Any
    fill: Any

    def __post_init__(self) -> None:
        settle(self, interpolation=filter_name(self, self.interpolation))
        settle(self, fill=checked_fill(self, self.fill))


@dataclass(frozen=True)
class ToSize(Cropping):
    """A crop whose result always has one size."""

    size: Any

    def __post_init__(self) -> None:
        settle(self, size=pair(self, self.size))

    def _result(self, shape: Shape) -> Shape:
        return shape._replace(size=self.size)


def below(draws: Array, limits: Array | int) -> Array:
    """Scale random numbers from 0 to 1 to integers below each limit."""
    return (draws * limits).astype(np.int64)


def margins(step: object, padding: SizeArgument | None) -> tuple[int, ...]:
    """Check a padding argument, and return it as (left, top, right, bottom)."""
    given = padding if isinstance(padding, Sequence) else [padding or 0]
    if len(given) not in (1, 2, 4):
        raise UsageError(f"{title(step, 'padding')} must be 1, 2 or 4 numbers, not {padding!r}.")
    checked = tuple(check_int(title(step, "padding"), side, 0, LONGEST_SIDE) for side in given)
    return checked * (4 // len(checked))


def short_side_to(length: Array | int, sizes: Array) -> Array:
    return length * sizes // sizes.min(axis=1, keepdims=True)  # type: ignore[no-any-return]


def central(spare: Array) -> Array:
    """torchvision rounds a half to the even pixel when it crops, and down when it pads."""
    return np.where(spare >= 0, np.rint(spare / 2).astype(np.int64), -(-spare // 2))


@dataclass(frozen=True)
class Resize(Geometric):
    """Resize to (height, width), or resize the short side to `size` and keep the aspect ratio.

    `max_size` limits the long side if `size` is one number. `interpolation` is "bilinear",
    "bicubic" or "nearest".
    """

    size: SizeArgument
    interpolation: Any = "bilinear"
    max_size: int | None = None
    antialias: bool | None = True

    def __post_init__(self) -> None:
        given = sides(self, self.size)
        settle(self, size=given if len(given) == 2 else given[0])
        settle(self, interpolation=filter_name(self, self.interpolation, self.antialias))
        if self.max_size is not None:
            if len(given) == 2:
                raise UsageError("Resize's max_size goes with one number, not (height, width).")
            check_int("Resize's max_size", self.max_size, given[0] + 1, LONGEST_SIDE)

    def _sizes(self, sizes: Array) -> Array:
        if not isinstance(self.size, int):
            return np.broadcast_to(self.size, sizes.shape)
        sizes = short_side_to(self.size, sizes)
        if self.max_size is not None:
            longest = sizes.max(axis=1, keepdims=True)
            sizes = np.where(longest > self.max_size, self.max_size * sizes // longest, sizes)
        return np.maximum(sizes, 1)

    def _result(self, shape: Shape) -> Shape:
        if shape.size is None and isinstance(self.size, int):
            return shape
        height, width = self._sizes(np.array([shape.size or (1, 1)]))[0].tolist()
        return shape._replace(size=(height, width))

    def _draw(self, draw: Draw) -> None:
        draw.resize(self._sizes(draw.sizes), self.interpolation, self._mask_filter)


@dataclass(frozen=True)
class CenterCrop(ToSize):
    """Crop the centre of the image. A smaller image is padded with black."""

    def _draw(self, draw: Draw) -> None:
        draw.crop(central(draw.sizes - self.size), self.size, Padding())


@dataclass(frozen=True)
class RandomCrop(ToSize):
    """Crop a region of the given size at a random position.

    `padding` is added first: one number, (left and right, top and bottom), or (left, top, right,
    bottom). An image that is still too small raises an error, unless `pad_if_needed` is set.
    `padding_mode` is "constant", "edge", "reflect" or "symmetric". `fill` is the constant: a
    number, one number per channel, or a dict such as `{fb.Image: 128, fb.Mask: 255}`.
    """

    padding: Any = None
    pad_if_needed: bool = False
    fill: Any = 0
    padding_mode: str = "constant"

    def __post_init__(self) -> None:
        super().__post_init__()
        choice("RandomCrop's padding_mode", self.padding_mode, PADDING_MODES)
        settle(self, padding=margins(self, self.padding), fill=checked_fill(self, self.fill))

    def _draw(self, draw: Draw) -> None:
        left, top, right, bottom = self.padding
        before = np.array([top, left])
        spare = draw.sizes + before + (bottom, right) - self.size
        lacking = np.maximum(-spare, 0)
        if not self.pad_if_needed:
            draw.refuse(lacking.any(axis=1), self._too_small)
        # The missing pixels are added on both sides, so the crop can move by that many.
        self._crop(draw, below(draw.uniform(2), np.abs(spare) + 1) - before - lacking)

    def _crop(self, draw: Draw, starts: Array) -> None:
        """`starts` count from the corner of the image before any padding."""
        padding = Padding(self.padding_mode, Fill.of(self.fill))
        draw.crop(starts, self.size, padding if self.pad_if_needed or any(self.padding) else None)

    def _too_small(self, size: tuple[int, int]) -> str:
        return (
            f"has height and width {size}, too small for a RandomCrop of {self.size}; put a Resize "
            "before it, or give it pad_if_needed=True"
        )


@dataclass(frozen=True)
class RandomResizedCrop(ToSize):
    """Crop a random `scale` of the area, with a random width-to-height `ratio`, and resize it."""

    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: Any = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        settle(
            self,
            size=pair(self, self.size),
            scale=bounds("RandomResizedCrop's scale", self.scale, 0, 1e6),
            ratio=bounds("RandomResizedCrop's ratio", self.ratio, 1e-6, 1e6),
            interpolation=filter_name(self, self.interpolation, self.antialias),
        )

    def _draw(self, draw: Draw) -> None:
        self._crop(draw)
        draw.resize(self.size, self.interpolation, self._mask_filter)

    def _crop(self, draw: Draw) -> None:
        sizes = draw.sizes
        heights, widths = sizes[:, :1], sizes[:, 1:]
        draws = draw.uniform(2 * _ATTEMPTS + 2)
        narrowest, widest = self.ratio
        areas = heights * widths * lerp(self.scale, draws[:, :_ATTEMPTS])
        ratios = narrowest * np.exp(draws[:, _ATTEMPTS:-2] * math.log(widest / narrowest))
        tried = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2)))
        fits = ((tried > 0) & (tried <= sizes[:, None])).all(axis=2)
        has_fit = fits.any(axis=1, keepdims=True)

        # Where no attempt fits, take the largest central part with an allowed ratio.
        largest = np.minimum(sizes, np.rint(np.hstack([widths / narrowest, heights * widest])))
        first_fit = tried[np.arange(len(sizes)), fits.argmax(axis=1)]
        parts = np.where(has_fit, first_fit, np.maximum(largest, 1)).astype(np.int64)
        spare = sizes - parts
        draw.crop(np.where(has_fit, below(draws[:, -2:], spare + 1), spare // 2), parts)


@dataclass(frozen=True)
class _Flip(Sometimes, Geometric):
    """A random flip along `_axis`."""

    _axis: ClassVar[int]

    def _draw(self, draw: Draw) -> None:
        draw.sometimes(self.p).flip(self._axis)


@dataclass(frozen=True)
class RandomHorizontalFlip(_Flip):
    """Mirror the image, left to right, with probability `p`."""

    _axis = 1


@dataclass(frozen=True)
class RandomVerticalFlip(_Flip):
    """Mirror the image, top to bottom, with probability `p`."""

    _axis = 0
