"""Translations of albumentations' transforms that move no pixel.

Each draws from the same distributions as its original, and applies to every sample: the adapter
handles `p`. The library has already checked the arguments and made pairs (low, high) of them.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.media import adjustments, colour, filters, noise
from forebay.transforms._colours import GREY_OR_RGB
from forebay.transforms._draw import Draw
from forebay.transforms._operations import groups
from forebay.transforms._pasted.albumentations_dropout import CoarseDropout
from forebay.transforms._step import Shape, Step, lerp

Limits: TypeAlias = tuple[float, float]

_JITTERS = colour.brightness, adjustments.contrast, adjustments.saturation, adjustments.turn_hue
_NO_JITTER = 1, 1, 1, 0
_SIGMAS_IN_REACH = 3.5


def _between(draw: Draw, *limits: Limits) -> Array:
    """A column of uniform numbers for each pair of limits."""
    return lerp(np.transpose(limits), draw.uniform(len(limits)))


def _whole_numbers(low: float, high: float, draws: Array) -> Array:
    """Map numbers from 0 to 1 evenly onto the whole numbers from `low` to `high`, inclusive."""
    numbers: Array = np.floor(lerp((low, high + 1), draws)).astype(np.int64)
    return numbers


def _odd_sizes(limits: Limits, draws: Array) -> Array:
    """Odd numbers of at least 3. An even limit stands for the next odd number."""
    low, high = (max(limit // 2, 1) for limit in limits)
    sizes: Array = 2 * _whole_numbers(low, max(low, high), draws) + 1
    return sizes


@dataclass(frozen=True)
class RandomBrightnessContrast(Step):
    brightness_limit: Limits
    contrast_limit: Limits
    brightness_by_max: bool
    ensure_safe_range: bool

    def _draw(self, draw: Draw) -> None:
        contrasts, offsets = _between(draw, self.contrast_limit, self.brightness_limit).T
        flags = not self.brightness_by_max, self.ensure_safe_range
        draw.pixels(self, adjustments.brightness_contrast, 1 + contrasts, offsets, *flags)


@dataclass(frozen=True)
class RandomGamma(Step):
    gamma_limit: Limits

    def _draw(self, draw: Draw) -> None:
        draw.pixels(self, adjustments.gamma, _between(draw, self.gamma_limit) / 100)


@dataclass(frozen=True)
class HueSaturationValue(Step):
    hue_shift_limit: Limits
    sat_shift_limit: Limits
    val_shift_limit: Limits

    def _draw(self, draw: Draw) -> None:
        shifts = _between(draw, self.hue_shift_limit, self.sat_shift_limit, self.val_shift_limit)
        chosen = np.abs(shifts).sum(axis=1) > 0  # A trip through 8-bit HSV itself changes pixels.
        draw.where(chosen).pixels(self, adjustments.shift_hsv, shifts[chosen], takes=GREY_OR_RGB)


@dataclass(frozen=True)
class RGBShift(Step):
    ranges: tuple[Limits, ...]
    """Each channel's limits, as fractions of white."""

    def _draw(self, draw: Draw) -> None:
        shifts = _between(draw, *self.ranges)
        draw.pixels(self, adjustments.shift_channels, shifts, takes=GREY_OR_RGB)


@dataclass(frozen=True)
class ColorJitter(Step):
    brightness: Limits
    contrast: Limits
    saturation: Limits
    hue: Limits

    def _draw(self, draw: Draw) -> None:
        amounts = _between(draw, self.brightness, self.contrast, self.saturation, self.hue)
        changes = amounts != _NO_JITTER
        for kinds in draw.derived(1).uniform(len(_JITTERS)).argsort(axis=1).T:
            for kind, chosen in groups(kinds, changes[np.arange(len(draw)), kinds]):
                subset = draw.where(chosen)
                subset.pixels(self, _JITTERS[kind], amounts[chosen, kind], takes=GREY_OR_RGB)


@dataclass(frozen=True)
class ToGray(Step):
    num_output_channels: int
    method: str

    def __post_init__(self) -> None:
        if self.method not in ("weighted_average", *adjustments.GREY_METHODS):
            raise UsageError(f"forebay has no method {self.method!r}")
        if self.num_output_channels not in GREY_OR_RGB:
            raise UsageError(f"it makes {self.num_output_channels} channels")

    @property
    def _needs_rgb_bytes(self) -> bool:
        """The other methods take any number of channels, and do not clip floats."""
        return self.method != "weighted_average"

    @property
    def _channels(self) -> int | None:
        """A grey image keeps its one channel, whatever `num_output_channels` is."""
        return 1 if self.num_output_channels == 1 else None

    def _result(self, shape: Shape) -> Shape:
        return shape._replace(channels=self._channels or shape.channels)

    def _draw(self, draw: Draw) -> None:
        kernel, methods = colour.to_grey, []
        if self.method in adjustments.GREY_METHODS:
            kernel = adjustments.unweighted_grey
            methods = [adjustments.GREY_METHODS.index(self.method)]
        draw.pixels(self, kernel, *methods, takes=GREY_OR_RGB, channels=self._channels)


@dataclass(frozen=True)
class GaussNoise(Step):
    std_range: Limits
    mean_range: Limits
    per_channel: bool

    def _draw(self, draw: Draw) -> None:
        moments = _between(draw, self.mean_range, self.std_range)
        keys = noise.key_halves(draw.derived(1).keys)
        draw.pixels(self, noise.add_normal, moments, self.per_channel, keys)


@dataclass(frozen=True)
class Blur(Step):
    blur_limit: Limits

    def _draw(self, draw: Draw) -> None:
        sizes = _odd_sizes(self.blur_limit, draw.uniform(1))
        draw.pixels(self, filters.gaussian_blur, sizes, sizes, math.inf)


@dataclass(frozen=True)
class GaussianBlur(Step):
    blur_limit: Limits
    sigma_limit: Limits

    def __post_init__(self) -> None:
        if min(self.sigma_limit) < 0 or max(self.sigma_limit) == 0:
            raise UsageError("its sigma is not over 0")

    def _draw(self, draw: Draw) -> None:
        for_size, for_sigma = draw.uniform(2).T
        sigmas = lerp(self.sigma_limit, for_sigma)
        sizes = _whole_numbers(*self.blur_limit, for_size)
        sizes = 2 * np.where(sizes, sizes // 2, np.floor(_SIGMAS_IN_REACH * sigmas)) + 1
        draw.pixels(self, filters.clipped_gaussian_blur, sizes, sizes, sigmas)


@dataclass(frozen=True)
class MotionBlur(Step):
    """The mean of the pixels along a line, which has as many points as the kernel has rows."""

    blur_limit: Limits
    allow_shifted: bool
    angle_range: Limits
    direction_range: Limits

    def _draw(self, draw: Draw) -> None:
        shift = (-0.5, 0.5) if self.allow_shifted else (0, 0)
        lines = _between(draw, self.angle_range, self.direction_range, shift, shift)
        for size, chosen in groups(_odd_sizes(self.blur_limit, draw.derived(1).uniform(1)[:, 0])):
            counts, offsets = _points_on_lines(size, lines[chosen])
            draw.where(chosen).pixels(self, filters.mean_of_neighbours, counts, offsets)


def _points_on_lines(size: int, lines: Array) -> tuple[Array, Array]:
    """The number of distinct pixels on each line, and their offsets from the kernel's centre.

    A line is an angle, a direction and a shift. A direction over 0 shortens the line's first half,
    and one under 0 its second. The shift is (vertical, horizontal), as fractions of the reach.
    """
    reach, angles, directions = size // 2, np.radians(lines[:, 0]), lines[:, 1].clip(-1, 1)
    ends = reach * (directions.clip(0, 1) - 1), reach * (directions.clip(-1, 0) + 1)
    along = lerp(ends, np.linspace(0, 1, size)[:, None]).T[..., None]
    points = reach + along * np.transpose([np.sin(angles), np.cos(angles)])[:, None]
    offsets = np.rint(points + reach * lines[:, None, 2:]).clip(0, size - 1) - reach
    # Both coordinates run one way along a line, so equal points are neighbours.
    is_repeat = ~np.diff(offsets, axis=1, prepend=np.inf).any(axis=2)
    order = is_repeat.argsort(axis=1, kind="stable")[..., None]
    distinct_first = np.take_along_axis(offsets, order, axis=1)
    return size - is_repeat.sum(axis=1), distinct_first.reshape(len(lines), -1)


def _with_same_arguments(kind: Any) -> Callable[[Any], Step]:
    """Translate to a class whose fields have the names of the original's attributes."""

    def translate(original: Any) -> Any:
        given = (getattr(original, field.name) for field in dataclasses.fields(kind))
        return kind(*(tuple(value) if isinstance(value, list) else value for value in given))

    return translate


def _rgb_shift(original: Any) -> Step:
    return RGBShift(tuple(map(tuple, original.noise_params["ranges"])))


def _to_gray(original: Any) -> Step:
    if original.num_output_channels == 1 and original.p < 1:
        raise UsageError("it would give only some samples one channel")
    return ToGray(original.num_output_channels, original.method)


def _gauss_noise(original: Any) -> Step:
    if original.noise_scale_factor != 1:
        raise UsageError("its noise_scale_factor is not 1")
    return _with_same_arguments(GaussNoise)(original)


TRANSLATIONS: dict[str, Callable[[Any], Step]] = {
    "Blur": _with_same_arguments(Blur),
    "CoarseDropout": CoarseDropout.of,
    "ColorJitter": _with_same_arguments(ColorJitter),
    "GaussNoise": _gauss_noise,
    "GaussianBlur": _with_same_arguments(GaussianBlur),
    "HueSaturationValue": _with_same_arguments(HueSaturationValue),
    "MotionBlur": _with_same_arguments(MotionBlur),
    "RGBShift": _rgb_shift,
    "RandomBrightnessContrast": _with_same_arguments(RandomBrightnessContrast),
    "RandomGamma": _with_same_arguments(RandomGamma),
    "ToGray": _to_gray,
}
"""By class name, the function that translates a transform or raises a `UsageError`."""
