"""Transforms that change the values of pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from forebay._keyed import uniform
from forebay._system.arrays import Array
from forebay._system.options import real
from forebay.errors import UsageError
from forebay.media import colour
from forebay.transforms._arguments import bounds, settle


class Valued:
    """A step that keeps the shape of C×H×W pixels, which are uint8 or float32."""

    _makes_floats: ClassVar[bool] = True

    @property
    def _channels(self) -> int | None:
        """How many channels the step's arguments are for, if they say."""
        return None

    def _draw(self, keys: Array) -> Array:
        """Each sample's parameters, a row each."""
        return keys

    def _scaling(self, channels: int) -> Array | None:
        """The means and deviations, as 2×channels, if applying those is all that the step does."""
        return None

    def _apply(self, planes: Array, drawn: Array, out: Array) -> None:
        raise TypeError(f"{type(self).__name__} is not one of forebay's transforms.")


def _peak(planes: Array) -> float:
    return 255.0 if planes.dtype == np.uint8 else 1.0


@dataclass(frozen=True)
class ToTensor(Valued):
    """Turn uint8 pixels into float32 from 0 to 1. Floats stay as they are."""

    def _scaling(self, channels: int) -> Array:
        return Normalize(0, 1)._scaling(channels)

    def _apply(self, planes: Array, drawn: Array, out: Array) -> None:
        np.divide(planes, np.float32(_peak(planes)), out=out)


@dataclass(frozen=True)
class Normalize(Valued):
    """`(x - mean) / std` for each channel, in float32. uint8 pixels are first scaled to 0..1.

    `inplace` makes no difference, as the result always goes straight into the batch.
    """

    mean: float | Sequence[float]
    std: float | Sequence[float]
    inplace: bool = False

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            given = np.ravel(np.asarray(getattr(self, name), object)).tolist()
            values = tuple(real(f"Normalize's {name}", value) for value in given)
            if not values or (name == "std" and 0 in values):
                raise UsageError(f"Normalize's {name} cannot be {getattr(self, name)!r}.")
            settle(self, **{name: values})

    @property
    def _channels(self) -> int:
        return max(np.size(self.mean), np.size(self.std))

    def _scaling(self, channels: int) -> Array:
        if {np.size(self.mean), np.size(self.std)} - {1, channels}:
            raise UsageError(
                f"{self} does not fit pixels with {channels} channels. "
                "Give one number, or one for each channel."
            )
        scaling = np.empty((2, channels), np.float32)
        scaling[0], scaling[1] = self.mean, self.std
        return scaling

    def _apply(self, planes: Array, drawn: Array, out: Array) -> None:
        mean, deviation = self._scaling(len(planes))
        colour.normalise(planes, _peak(planes), mean, deviation, out)


@dataclass(frozen=True)
class ColorJitter(Valued):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    Each is a pair (low, high) or a distance from no change. The first three are factors, and hue is
    a fraction of the colour wheel, from -0.5 to 0.5.
    """

    brightness: Any = 0
    contrast: Any = 0
    saturation: Any = 0
    hue: Any = 0

    _makes_floats = False

    def __post_init__(self) -> None:
        for name in ("brightness", "contrast", "saturation", "hue"):
            neutral, least, most = (0, -0.5, 0.5) if name == "hue" else (1, 0, math.inf)
            given, title = getattr(self, name) or 0, f"ColorJitter's {name}"
            if not isinstance(given, Sequence):
                distance = real(title, given, 0, most)
                given = (max(neutral - distance, least), neutral + distance)
            settle(self, **{name: bounds(title, given, least, most)})

    def _draw(self, keys: Array) -> Array:
        low, high = np.transpose([self.brightness, self.contrast, self.saturation, self.hue])
        draws = uniform(keys, 8)
        return np.stack([draws[:, :4].argsort(axis=1), low + draws[:, 4:] * (high - low)], axis=1)

    def _apply(self, planes: Array, drawn: Array, out: Array) -> None:
        if len(planes) not in (1, 3):
            raise UsageError(f"ColorJitter needs grey or RGB pixels, not {len(planes)} channels.")
        values = planes.astype(np.float32).reshape(len(planes), -1)
        colour.jitter(values, _peak(planes), drawn[0].astype(np.int64), drawn[1])
        out[...] = values.reshape(planes.shape)
