"""Transforms that pad, or resize by a random amount. They are fused with a crop that follows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import check_int, choice
from forebay.errors import UsageError
from forebay.media.taps import PADDING_MODES
from forebay.transforms._crops import Cropping, Geometric, ToSize, below, margins, short_side_to
from forebay.transforms._draw import Draw
from forebay.transforms._recorded import Fill, Padding
from forebay.transforms._step import (
    LONGEST_SIDE,
    Shape,
    SizeArgument,
    bounds,
    checked_fill,
    filter_name,
    lerp,
    pair,
    probability,
    settle,
    title,
)


def _scaled(sizes: Array, factors: Array) -> Array:
    """Scale sizes, rounding down. The factors must be float32 wherever torchvision's are."""
    scaled: Array = sizes.astype(factors.dtype) * factors[:, None]
    return np.maximum(scaled.astype(np.int64), 1)


@dataclass(frozen=True)
class Pad(Cropping):
    """Pad the image. `padding` cannot be negative. The arguments are as in `RandomCrop`."""

    padding: Any
    fill: Any = 0
    padding_mode: str = "constant"

    def __post_init__(self) -> None:
        choice("Pad's padding_mode", self.padding_mode, PADDING_MODES)
        settle(self, padding=margins(self, self.padding), fill=checked_fill(self, self.fill))

    def _result(self, shape: Shape) -> Shape:
        if shape.size is None:
            return shape
        (height, width), (left, top, right, bottom) = shape.size, self.padding
        return shape._replace(size=(top + height + bottom, left + width + right))

    def _draw(self, draw: Draw) -> None:
        left, top, right, bottom = self.padding
        sizes = draw.sizes + np.array([top + bottom, left + right])
        draw.pad(np.array([top, left]), sizes, Padding(self.padding_mode, Fill.of(self.fill)))


@dataclass(frozen=True)
class RandomZoomOut(Cropping):
    """With probability `p`, place the image at a random position on a larger canvas.

    The canvas is larger by a factor from `side_range`. `fill` is its colour, as in `RandomCrop`.
    """

    fill: Any = 0
    side_range: Sequence[float] = (1.0, 4.0)
    p: float = 0.5

    def __post_init__(self) -> None:
        settle(
            self,
            fill=checked_fill(self, self.fill),
            side_range=bounds(title(self, "side_range"), self.side_range, 1, LONGEST_SIDE),
            p=probability(self),
        )

    def _result(self, shape: Shape) -> Shape:
        return shape._replace(size=None)

    def _draw(self, draw: Draw) -> None:
        chosen = draw.sometimes(self.p)
        sizes, draws = chosen.sizes, chosen.uniform(4)
        canvases = _scaled(sizes, lerp(self.side_range, draws[:, 1]).astype(np.float32))
        before = below(draws[:, 2:], canvases - sizes)
        chosen.pad(before, canvases, Padding(fill=Fill.of(self.fill)))


@dataclass(frozen=True)
class Letterbox(ToSize):
    """Resize the image to fit `size`, keeping its aspect ratio, then centre and pad it.

    `fill` is the padding's colour: a number, or one number per channel. Masks are padded with 0
    unless `fill` is a dict such as `{fb.Image: 114, fb.Mask: 255}`. If the padding is odd, the
    extra pixel goes at the bottom or right. `interpolation` is as in `Resize`.
    """

    fill: Any = 0
    interpolation: Any = "bilinear"

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, fill=checked_fill(self, self.fill))
        settle(self, interpolation=filter_name(self, self.interpolation))

    def _draw(self, draw: Draw) -> None:
        fit = (self.size / draw.sizes).min(axis=1, keepdims=True)
        sizes = np.maximum(np.rint(draw.sizes * fit).astype(np.int64), 1)
        draw.resize(sizes, self.interpolation, self._mask_filter)
        fill = self.fill if isinstance(self.fill, Fill) else Fill(self.fill)
        draw.pad((self.size - sizes) // 2, self.size, Padding(fill=fill))


class _Rescaling(Geometric):
    """A resize that keeps the shape, to a size that differs from sample to sample."""

    interpolation: Any
    antialias: bool | None

    def __post_init__(self) -> None:
        settle(self, interpolation=filter_name(self, self.interpolation, self.antialias))

    def _sizes(self, sizes: Array, draws: Array) -> Array:
        raise NotImplementedError

    def _result(self, shape: Shape) -> Shape:
        return shape._replace(size=None)

    def _draw(self, draw: Draw) -> None:
        sizes = self._sizes(draw.sizes, draw.uniform(1)[:, 0])
        draw.resize(sizes, self.interpolation, self._mask_filter)


@dataclass(frozen=True)
class ScaleJitter(_Rescaling):
    """Resize the image to fit `target_size`, multiplied by a random factor from `scale_range`.

    As in torchvision, and unlike every other size, `target_size` is (width, height).
    """

    target_size: SizeArgument
    scale_range: Sequence[float] = (0.1, 2.0)
    interpolation: Any = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        super().__post_init__()
        limits = bounds(title(self, "scale_range"), self.scale_range, 0, LONGEST_SIDE)
        settle(self, target_size=pair(self, self.target_size), scale_range=limits)

    def _sizes(self, sizes: Array, draws: Array) -> Array:
        fit = (np.flip(self.target_size) / sizes).min(axis=1).astype(np.float32)
        return _scaled(sizes, fit * lerp(self.scale_range, draws).astype(np.float32))


@dataclass(frozen=True)
class RandomShortestSize(_Rescaling):
    """Resize the short side to a random choice from `min_size`, limiting the long to `max_size`."""

    min_size: SizeArgument
    max_size: int | None = None
    interpolation: Any = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        super().__post_init__()
        name = title(self, "min_size")
        given = self.min_size if isinstance(self.min_size, Sequence) else [self.min_size]
        if not given:
            raise UsageError(f"{name} is empty. Give at least one length.")
        settle(self, min_size=tuple(check_int(name, side, 1, LONGEST_SIDE) for side in given))
        if self.max_size is not None:
            check_int(title(self, "max_size"), self.max_size, 1, LONGEST_SIDE)

    def _sizes(self, sizes: Array, draws: Array) -> Array:
        lengths = np.array(self.min_size)
        factors = lengths[below(draws, len(lengths))] / sizes.min(axis=1)
        if self.max_size is not None:
            factors = np.minimum(factors, self.max_size / sizes.max(axis=1))
        return _scaled(sizes, factors)


@dataclass(frozen=True)
class RandomResize(_Rescaling):
    """Resize the short side to a random length, at least `min_size` and below `max_size`."""

    min_size: int
    max_size: int
    interpolation: Any = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        super().__post_init__()
        least = check_int(title(self, "min_size"), self.min_size, 1, LONGEST_SIDE - 1)
        check_int(title(self, "max_size"), self.max_size, least + 1, LONGEST_SIDE)

    def _sizes(self, sizes: Array, draws: Array) -> Array:
        lengths = self.min_size + below(draws, self.max_size - self.min_size)
        return short_side_to(lengths[:, None], sizes)
