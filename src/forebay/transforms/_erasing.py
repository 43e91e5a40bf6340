import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from forebay._system.options import choice, real
from forebay.errors import UsageError
from forebay.media import erasing
from forebay.media.noise import key_halves
from forebay.transforms._draw import Draw
from forebay.transforms._step import Step, bounds, lerp, probability, settle, title

_ATTEMPTS = 10
_RANDOM_FILLS = {"random": erasing.with_noise, "colour": erasing.with_colour}


def erase(
    draw: Draw,
    step: object,
    scale: Sequence[float],
    ratio: Sequence[float],
    value: Sequence[float] | str,
) -> None:
    """Erase one rectangle of each sample, unless none of ten attempts fits inside it.

    `value` is one number or one for each channel, "random" for a normal value in each pixel, or
    "colour" for one in each channel. The draws are independent of `draw.sometimes`.
    """
    draws, sizes = draw.derived(1).uniform(2 * _ATTEMPTS + 2), draw.sizes
    shares = lerp(scale, draws[:, :_ATTEMPTS])
    areas = shares * sizes.prod(axis=1, keepdims=True)
    ratios = ratio[0] * np.exp(draws[:, _ATTEMPTS:-2] * math.log(ratio[1] / ratio[0]))
    attempts = np.rint(np.sqrt(np.stack([areas * ratios, areas / ratios], axis=2)))
    fits = (attempts < sizes[:, None]).all(axis=2)
    sides, has_fit = attempts[np.arange(len(draw)), fits.argmax(axis=1)], fits.any(axis=1)
    starts = np.floor(draws[:, -2:] * (sizes - sides + 1))
    rectangles, draw = np.hstack([starts, sides])[has_fit], draw.where(has_fit)
    if isinstance(value, str):
        draw.pixels(step, _RANDOM_FILLS[value], rectangles, key_halves(draw.derived(2).keys))
    else:
        parts = (part for level in value for part in (rectangles, level))
        draw.pixels(step, erasing.with_values, *parts, per_channel=len(value))


@dataclass(frozen=True)
class RandomErasing(Step):
    """With probability `p`, erase a random rectangle of the image. Other fields are unchanged.

    `scale` is the range of the rectangle's share of the area, and `ratio` of its height divided by
    its width. If ten attempts do not fit, nothing is erased. `value` is a number or one number per
    channel, in the pixels' units, or "random" for standard normal noise, which suits normalized
    images. All frames of a clip get the same rectangle and noise. `inplace` has no effect.
    """

    p: float = 0.5
    scale: Sequence[float] = (0.02, 0.33)
    ratio: Sequence[float] = (0.3, 3.3)
    value: float | Sequence[float] | str = 0.0
    inplace: bool = False

    _changes_rasters = True

    def __post_init__(self) -> None:
        ratio = bounds(title(self, "ratio"), self.ratio, 0, math.inf)
        if not ratio[0]:
            raise UsageError(f"{title(self, 'ratio')} must be over 0, not {self.ratio!r}.")
        scale = bounds(title(self, "scale"), self.scale, 0, 1)
        settle(self, p=probability(self), scale=scale, ratio=ratio)
        if isinstance(self.value, str):
            choice(title(self, "value"), self.value, ["random"])
            return
        given = np.ravel(np.asarray(self.value, object)).tolist() or [self.value]
        values = tuple(real(title(self, "value"), value) for value in given)
        settle(self, value=values if len(values) > 1 else values[0])

    def _for_device(self) -> tuple[None, Step]:
        return None, self

    def _draw(self, draw: Draw) -> None:
        value = self.value if isinstance(self.value, Sequence) else (self.value,)
        erase(draw.sometimes(self.p), self, self.scale, self.ratio, value)
