import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import check_int, real
from forebay.errors import UsageError
from forebay.media import colour
from forebay.transforms._draw import Draw
from forebay.transforms._step import Shape, Step, bounds, lerp, probability, settle, title

GREY_OR_RGB = (1, 3)

_ADJUSTMENTS = {
    "brightness": colour.brightness,
    "contrast": colour.contrast,
    "saturation": colour.saturation,
    "hue": colour.hue,
}


def _limits(name: str) -> tuple[float, float, float]:
    """Return an adjustment's neutral amount, its minimum and its maximum."""
    return (0, -0.5, 0.5) if name == "hue" else (1, 0, math.inf)


def _amounts(step: Step, draws: Array) -> Array:
    return lerp(np.transpose([getattr(step, name) for name in _ADJUSTMENTS]), draws)


def _adjust(step: Step, draw: Draw, kinds: Array, amounts: Array) -> None:
    """Make one adjustment to each sample. `kinds` are columns of `amounts`."""
    for kind in set(kinds.tolist()):
        name, kernel = list(_ADJUSTMENTS.items())[kind]
        chosen = (kinds == kind) & (amounts[:, kind].astype(np.float32) != _limits(name)[0])
        draw.where(chosen).pixels(step, kernel, amounts[chosen, kind], takes=GREY_OR_RGB)


@dataclass(frozen=True)
class ColorJitter(Step):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    Each argument is a range (low, high), or one number for the largest change in either direction.
    The first three are factors. `hue` is a fraction of the colour wheel, from -0.5 to 0.5.
    """

    brightness: Any = 0
    contrast: Any = 0
    saturation: Any = 0
    hue: Any = 0

    def __post_init__(self) -> None:
        for name in _ADJUSTMENTS:
            neutral, least, most = _limits(name)
            given = getattr(self, name) or 0
            if not isinstance(given, Sequence):
                distance = real(title(self, name), given, 0, most)
                given = (max(neutral - distance, least), neutral + distance)
            settle(self, **{name: bounds(title(self, name), given, least, most)})

    def _draw(self, draw: Draw) -> None:
        draws = draw.uniform(8)
        amounts = _amounts(self, draws[:, 4:])
        for kinds in draws[:, :4].argsort(axis=1).T:
            _adjust(self, draw, kinds, amounts)


@dataclass(frozen=True)
class RandomPhotometricDistort(Step):
    """Apply SSD's four colour adjustments and channel shuffle, each with probability `p`.

    Each range is (low, high), in `ColorJitter`'s units. Brightness is adjusted first, then
    saturation and hue. Contrast is adjusted before or after those two, with equal probability.

    Rounding errors add up on uint8. With the default ranges, results are within about 5 grey levels
    of torchvision's on tensors, and 12 on Pillow images, which adjust hue in 8-bit HSV.
    """

    brightness: Sequence[float] = (0.875, 1.125)
    contrast: Sequence[float] = (0.5, 1.5)
    saturation: Sequence[float] = (0.5, 1.5)
    hue: Sequence[float] = (-0.05, 0.05)
    p: float = 0.5

    def __post_init__(self) -> None:
        settle(self, p=probability(self))
        for name in _ADJUSTMENTS:
            _, least, most = _limits(name)
            settle(self, **{name: bounds(title(self, name), getattr(self, name), least, most)})

    def _draw(self, draw: Draw) -> None:
        chances, draws, order, shuffles, ranks = np.hsplit(draw.uniform(13), [4, 8, 9, 10])
        neutral = [_limits(name)[0] for name in _ADJUSTMENTS]
        amounts = np.where(chances < self.p, _amounts(self, draws), neutral)
        for kinds in np.where(order < 0.5, (0, 1, 2, 3), (0, 2, 3, 1)).T:
            _adjust(self, draw, kinds, amounts)
        channels = ranks.argsort(axis=1)
        chosen = (shuffles[:, 0] < self.p) & (channels != (0, 1, 2)).any(axis=1)
        draw.where(chosen).pixels(self, colour.permute, channels[chosen], takes=GREY_OR_RGB)


@dataclass(frozen=True)
class Grayscale(Step):
    """Convert the image to grayscale, with one channel or three equal channels."""

    num_output_channels: int = 1

    def __post_init__(self) -> None:
        name = title(self, "num_output_channels")
        if self.num_output_channels not in GREY_OR_RGB:
            raise UsageError(f"{name} must be 1 or 3, not {self.num_output_channels!r}.")
        settle(self, num_output_channels=check_int(name, self.num_output_channels, 1))

    def _result(self, shape: Shape) -> Shape:
        return shape._replace(channels=self.num_output_channels)

    def _draw(self, draw: Draw) -> None:
        draw.pixels(self, colour.to_grey, takes=GREY_OR_RGB, channels=self.num_output_channels)


@dataclass(frozen=True)
class RandomGrayscale(Step):
    """With probability `p`, convert the image to grayscale, keeping its number of channels."""

    p: float = 0.1

    def __post_init__(self) -> None:
        settle(self, p=probability(self))

    def _draw(self, draw: Draw) -> None:
        draw.sometimes(self.p).pixels(self, colour.to_grey, takes=GREY_OR_RGB)
