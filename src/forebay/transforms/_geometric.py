"""Transforms that move pixels. Each draws its parameters for many samples in one call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from forebay._keyed import uniform
from forebay._system.arrays import Array
from forebay._system.options import choice, real, whole
from forebay.errors import UsageError
from forebay.media.taps import FILTERS, PADDING_MODES
from forebay.transforms._arguments import bounds, settle
from forebay.transforms._view import View

SizeArgument: TypeAlias = int | Sequence[int]

LONGEST_SIDE = 1 << 16

_ATTEMPTS = 10
_OTHER_NAMES = {0: "nearest", 2: "bilinear", 3: "bicubic", "nearest-exact": "nearest"}


class Geometric:
    """What a stage needs to know of a step, to tell whether it composes with the others."""

    _crops: ClassVar[bool] = False
    _resizes: ClassVar[bool] = False

    @property
    def _padding(self) -> tuple[str, tuple[float, ...]] | None:
        """The mode and fill colour, if the step may reach outside the image."""
        return None

    @property
    def _output_size(self) -> tuple[int, int] | None:
        """The size of the result, if it is the same for every image."""
        return None

    def _move(self, view: View, keys: Array) -> None:
        raise TypeError(f"{type(self).__name__} is not one of forebay's transforms.")


def _sides(owner: object, size: SizeArgument) -> tuple[int, ...]:
    name = f"{type(owner).__name__}'s size"
    sides = list(size) if isinstance(size, Sequence) and not isinstance(size, str) else [size]
    if len(sides) not in (1, 2):
        raise UsageError(f"{name} must be a number or (height, width), not {size!r}.")
    return tuple(whole(name, side, 1, LONGEST_SIDE) for side in sides)


def _pair(owner: object, size: SizeArgument) -> tuple[int, int]:
    sides = _sides(owner, size)
    return sides[0], sides[-1]


def _filter(owner: object, interpolation: Any, antialias: bool | None) -> str:
    """The filter's name, from a name or from torchvision's or Pillow's constant."""
    name = type(owner).__name__
    if antialias is not None and not antialias:
        raise UsageError(f"{name} always antialiases, as Pillow does. Leave antialias out.")
    value = getattr(interpolation, "value", interpolation)
    value = _OTHER_NAMES.get(value, value) if isinstance(value, int | str) else value
    return str(choice(f"{name}'s interpolation", value, FILTERS))


def _below(draws: Array, limits: Array) -> Array:
    """Whole numbers from 0 to just below each limit."""
    return (draws * limits).astype(np.int64)


@dataclass(frozen=True)
class Resize(Geometric):
    """Resize to (height, width), or the short side to one number, keeping the shape.

    `max_size` caps the long side in the second case. `interpolation` is "bilinear", "bicubic" or
    "nearest".
    """

    size: SizeArgument
    interpolation: Any = "bilinear"
    max_size: int | None = None
    antialias: bool | None = True

    _resizes = True

    def __post_init__(self) -> None:
        sides = _sides(self, self.size)
        settle(self, size=sides if len(sides) == 2 else sides[0])
        settle(self, interpolation=_filter(self, self.interpolation, self.antialias))
        if self.max_size is not None:
            if len(sides) == 2:
                raise UsageError("Resize's max_size goes with one number, not (height, width).")
            whole("Resize's max_size", self.max_size, sides[0] + 1, LONGEST_SIDE)

    @property
    def _output_size(self) -> tuple[int, int] | None:
        return None if isinstance(self.size, int) else _pair(self, self.size)

    def _move(self, view: View, keys: Array) -> None:
        if not isinstance(self.size, int):
            view.resize(_pair(self, self.size), self.interpolation)
            return
        sizes = view.sizes
        sizes = self.size * sizes // sizes.min(axis=1, keepdims=True)
        if self.max_size is not None:
            longest = sizes.max(axis=1, keepdims=True)
            sizes = np.where(longest > self.max_size, self.max_size * sizes // longest, sizes)
        view.resize(np.maximum(sizes, 1), self.interpolation)


@dataclass(frozen=True)
class CenterCrop(Geometric):
    """Keep the middle of the image. A smaller image is padded with black."""

    size: SizeArgument

    _crops = True

    def __post_init__(self) -> None:
        settle(self, size=_pair(self, self.size))

    @property
    def _padding(self) -> tuple[str, tuple[float, ...]]:
        return "constant", (0,)

    @property
    def _output_size(self) -> tuple[int, int]:
        return _pair(self, self.size)

    def _move(self, view: View, keys: Array) -> None:
        spare = view.sizes - self._output_size
        # torchvision rounds a half to the even pixel when it crops, and down when it pads.
        starts = np.where(spare >= 0, np.rint(spare / 2).astype(np.int64), -(-spare // 2))
        view.crop(starts, self._output_size)


@dataclass(frozen=True)
class RandomCrop(Geometric):
    """Keep a part of the given size, from anywhere in the image.

    `padding` is added first: one number, (left and right, top and bottom), or (left, top, right,
    bottom). An image that is still too small is an error, unless `pad_if_needed`. `padding_mode` is
    "constant" (the colour `fill`), "edge", "reflect" or "symmetric".
    """

    size: SizeArgument
    padding: SizeArgument | None = None
    pad_if_needed: bool = False
    fill: float | Sequence[float] = 0
    padding_mode: str = "constant"

    _crops = True

    def __post_init__(self) -> None:
        choice("RandomCrop's padding_mode", self.padding_mode, PADDING_MODES)
        padding = self.padding if isinstance(self.padding, Sequence) else [self.padding or 0]
        if len(padding) not in (1, 2, 4):
            raise UsageError(f"RandomCrop's padding must be 1, 2 or 4 numbers, not {padding!r}.")
        sides = tuple(whole("RandomCrop's padding", side, 0, LONGEST_SIDE) for side in padding)
        colour = self.fill if isinstance(self.fill, Sequence) else [self.fill]
        settle(self, size=_pair(self, self.size), padding=sides * (4 // len(sides)))
        settle(self, fill=tuple(real("RandomCrop's fill", value) for value in colour))

    @property
    def _padding(self) -> tuple[str, tuple[float, ...]] | None:
        pads = self.pad_if_needed or np.any(self.padding)
        return (self.padding_mode, tuple(np.asarray(self.fill).tolist())) if pads else None

    @property
    def _output_size(self) -> tuple[int, int]:
        return _pair(self, self.size)

    def _move(self, view: View, keys: Array) -> None:
        left, top, right, bottom = np.asarray(self.padding).tolist()
        before = np.array([top, left])
        sizes = view.sizes
        spare = sizes + before + (bottom, right) - self._output_size
        lacking = np.maximum(-spare, 0)
        if not self.pad_if_needed:
            for at in np.flatnonzero(lacking.any(axis=1)).tolist():
                view.problems[at] = (
                    f"has height and width {tuple(sizes[at].tolist())}, too small for a RandomCrop "
                    f"of {self.size}; put a Resize before it, or give it pad_if_needed=True"
                )
        # What is lacking is added on both sides, which leaves as much again to spare.
        starts = _below(uniform(keys, 2), np.abs(spare) + 1) - before - lacking
        view.crop(starts, self._output_size)


@dataclass(frozen=True)
class RandomResizedCrop(Geometric):
    """Keep a random part, with `scale` of the area and a width-to-height `ratio`, and resize it."""

    size: SizeArgument
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: Any = "bilinear"
    antialias: bool | None = True

    _crops = True
    _resizes = True

    def __post_init__(self) -> None:
        settle(
            self,
            size=_pair(self, self.size),
            scale=bounds("RandomResizedCrop's scale", self.scale, 0, 1e6),
            ratio=bounds("RandomResizedCrop's ratio", self.ratio, 1e-6, 1e6),
            interpolation=_filter(self, self.interpolation, self.antialias),
        )

    @property
    def _output_size(self) -> tuple[int, int]:
        return _pair(self, self.size)

    def _move(self, view: View, keys: Array) -> None:
        sizes = view.sizes
        heights, widths = sizes[:, :1], sizes[:, 1:]
        draws = uniform(keys, 2 * _ATTEMPTS + 2)
        (least, most), (narrowest, widest) = self.scale, self.ratio
        areas = heights * widths * (least + draws[:, :_ATTEMPTS] * (most - least))
        ratios = narrowest * np.exp(draws[:, _ATTEMPTS:-2] * math.log(widest / narrowest))
        tried = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2)))
        fits = ((tried > 0) & (tried <= sizes[:, None])).all(axis=2)
        found = fits.any(axis=1, keepdims=True)

        # Where no attempt fits, take the largest central part with an allowed ratio.
        central = np.minimum(sizes, np.rint(np.hstack([widths / narrowest, heights * widest])))
        first_fit = tried[np.arange(len(sizes)), fits.argmax(axis=1)]
        parts = np.where(found, first_fit, np.maximum(central, 1)).astype(np.int64)
        spare = sizes - parts
        view.crop(np.where(found, _below(draws[:, -2:], spare + 1), spare // 2), parts)
        view.resize(self._output_size, self.interpolation)


@dataclass(frozen=True)
class RandomHorizontalFlip(Geometric):
    """Mirror the image, left to right, with probability `p`."""

    p: float = 0.5

    def __post_init__(self) -> None:
        settle(self, p=real("RandomHorizontalFlip's p", self.p, 0, 1))

    def _move(self, view: View, keys: Array) -> None:
        view.flip(uniform(keys, 1)[:, 0] < self.p)
