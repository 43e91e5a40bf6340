"""Translate albumentations' resizes, crops, padding, flips and quarter turns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.media import points
from forebay.transforms import _crops
from forebay.transforms._crops import Cropping, Geometric, below
from forebay.transforms._draw import Draw
from forebay.transforms._recorded import Fill, Padding
from forebay.transforms._step import Shape, Step, settle
from forebay.transforms._turns import RandomRotate90, Turning

# By the values of OpenCV's INTER_ and BORDER_ constants.
_FILTERS = {0: "opencv nearest", 1: "opencv bilinear", 2: "opencv bicubic"}
_PADDING_MODES = {0: "constant", 1: "edge", 2: "symmetric", 4: "reflect"}
_MASK_FILTER = _FILTERS[0]
# The shares of the padding that go above the image and to its left.
_POSITIONS = {
    "center": (0.5, 0.5),
    "top_left": (0, 0),
    "top_right": (0, 1),
    "bottom_left": (1, 0),
    "bottom_right": (1, 1),
}


def filter_of(step: Any) -> str:
    if step.interpolation not in _FILTERS or getattr(step, "area_for_downscale", None):
        raise UsageError("only INTER_NEAREST, INTER_LINEAR and INTER_CUBIC have a translation")
    if _FILTERS.get(step.mask_interpolation) != _MASK_FILTER:
        raise UsageError("it blends masks")
    return _FILTERS[step.interpolation]


def padding_of(step: Any) -> Padding:
    if (mode := _PADDING_MODES.get(step.border_mode)) is None:
        raise UsageError("its border_mode has no translation")
    if mode in ("symmetric", "reflect") and step.processors:
        raise UsageError("its reflected border repeats boxes and keypoints")
    if mode != "constant":
        return Padding(mode)
    fills = step.fill, 0.0 if step.fill_mask is None else step.fill_mask
    if any(isinstance(fill, int) and fill for fill in fills):
        raise UsageError("its fill was changed after it was made")
    colour, mask = (np.ravel(fill).astype(float).tolist() for fill in fills)
    if len(mask) > 1 or any(value % 1 for value in colour) or mask[0] not in range(256):
        raise UsageError("only whole numbers have a translation as fill, and 0 to 255 as fill_mask")
    return Padding(mode, Fill(tuple(colour), mask[0]))


def _sampled_as(step: Any, ours: Step) -> Step:
    settle(ours, interpolation=filter_of(step), _mask_filter=_MASK_FILTER)
    return ours


@dataclass(frozen=True)
class MaxSize(Geometric):
    """Resize, keeping the shape, until the image just fits into or just covers one of `limits`."""

    limits: tuple[tuple[float, float], ...]
    """Heights and widths. A side with no limit is NaN."""
    covers: bool
    interpolation: str

    def _scaled(self, sizes: Array, limits: Array) -> tuple[Array, Array]:
        scales = (np.fmax if self.covers else np.fmin).reduce(limits / sizes, axis=1)[:, None]
        return np.maximum(np.rint(sizes * scales), 1).astype(np.int64), scales

    def _result(self, shape: Shape) -> Shape:
        if shape.size is None or len(self.limits) > 1:
            return shape._replace(size=None)
        height, width = self._scaled(np.array([shape.size]), np.array(self.limits))[0][0].tolist()
        return shape._replace(size=(height, width))

    def _draw(self, draw: Draw) -> None:
        before, chosen = draw.sizes, below(draw.uniform(1)[:, 0], len(self.limits))
        sizes, scales = self._scaled(before, np.array(self.limits)[chosen])
        draw.resize(sizes, self.interpolation, _MASK_FILTER)

        def move(located: Sequence[points.Points], samples: Array, part: slice) -> None:
            """The library scales keypoints by the factor from before the sides were rounded."""
            for field in (field for field in located if not field.box_format):
                matrices = np.tile(np.eye(3), (len(samples), 1, 1))
                matrices[:, (1, 0), (1, 0)] = (scales * before / sizes)[part]
                points.move(field.values, field.bounds, samples, matrices, sizes[:0])

        draw.change_points(move)


def _max_size(step: Any) -> Step:
    if step.max_size is None:
        height, width = (side or np.nan for side in step.max_size_hw)
        limits: tuple[tuple[float, float], ...] = ((height, width),)
    else:
        limits = tuple((side, side) for side in np.ravel(step.max_size).tolist())
    return MaxSize(limits, type(step).__name__ == "SmallestMaxSize", filter_of(step))


@dataclass(frozen=True)
class PadIfNeeded(Cropping):
    """Pad each side to at least `least`, and then to a multiple of `multiple`."""

    least: tuple[int, int]
    multiple: tuple[int, int]
    position: str
    padding: Padding

    def _sizes(self, sizes: Array) -> Array:
        padded: Array = -(-np.maximum(sizes, self.least) // self.multiple) * self.multiple
        return padded

    def _result(self, shape: Shape) -> Shape:
        return shape._replace(size=shape.size and tuple(self._sizes(np.array(shape.size)).tolist()))

    def _draw(self, draw: Draw) -> None:
        small = draw.where((self._sizes(draw.sizes) != draw.sizes).any(axis=1))
        spare = (sizes := self._sizes(small.sizes)) - small.sizes
        if self.position == "random":
            before = below(small.uniform(2), spare + 1)
        else:
            before = (spare * _POSITIONS[self.position]).astype(np.int64)
        if len(small):
            small.pad(before, sizes, self.padding)


def _pad_if_needed(step: Any) -> Step:
    least = step.min_height or 0, step.min_width or 0
    multiple = step.pad_height_divisor or 1, step.pad_width_divisor or 1
    return PadIfNeeded(least, multiple, step.position, padding_of(step))


@dataclass(frozen=True)
class Crop(_crops.ToSize):
    """Keep a part from anywhere in the image or from its middle, after any padding."""

    is_random: bool
    pad: PadIfNeeded | None

    def _draw(self, draw: Draw) -> None:
        if self.pad:
            self.pad._draw(draw.derived(1))
        spare = draw.sizes - self.size
        draw.refuse((spare < 0).any(axis=1), self._too_small)
        spare = np.maximum(spare, 0)
        draw.crop(below(draw.uniform(2), spare + 1) if self.is_random else spare // 2, self.size)

    def _too_small(self, size: tuple[int, int]) -> str:
        return (
            f"has height and width {size}, too small for a crop of {self.size}; put a resize "
            "before it, or give it pad_if_needed=True"
        )


def _crop(step: Any) -> Step:
    size, pad = (step.height, step.width), None
    if step.pad_if_needed:
        pad = PadIfNeeded(size, (1, 1), step.pad_position, padding_of(step))
    return Crop(size, type(step).__name__ == "RandomCrop", pad)


@dataclass(frozen=True)
class Transpose(Geometric):
    """Swap the rows and the columns."""

    def _result(self, shape: Shape) -> Shape:
        return shape._replace(size=shape.size and shape.size[::-1])

    def _draw(self, draw: Draw) -> None:
        draw.transpose()


@dataclass(frozen=True)
class D4(Turning):
    """One of the eight symmetries of a square, each as likely."""

    def _draw(self, draw: Draw) -> None:
        down, across, transposed = (draw.uniform(3) < 0.5).T
        draw.where(down).flip(0)
        draw.where(across).flip(1)
        draw.where(transposed).transpose()


TRANSLATIONS: dict[str, Callable[[Any], Step]] = {
    "CenterCrop": _crop,
    "D4": lambda _: D4(),
    "HorizontalFlip": lambda _: _crops.RandomHorizontalFlip(1),
    "LongestMaxSize": _max_size,
    "PadIfNeeded": _pad_if_needed,
    "RandomCrop": _crop,
    "RandomResizedCrop": lambda step: _sampled_as(
        step, _crops.RandomResizedCrop(step.size, step.scale, step.ratio)
    ),
    "RandomRotate90": lambda _: RandomRotate90(),
    "Resize": lambda step: _sampled_as(step, _crops.Resize((step.height, step.width))),
    "SmallestMaxSize": _max_size,
    "SquareSymmetry": lambda _: D4(),
    "Transpose": lambda _: Transpose(),
    "VerticalFlip": lambda _: _crops.RandomVerticalFlip(1),
}
