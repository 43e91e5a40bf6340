import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forebay._system.options import check_int, real
from forebay.errors import UsageError
from forebay.media import filters
from forebay.transforms._draw import Draw
from forebay.transforms._step import LONGEST_SIDE, Step, bounds, lerp, probability, settle, title


def _both(value: Any) -> list[Any]:
    """Return the value as a list, with a single number repeated to make a pair."""
    given = list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    return given * 2 if len(given) == 1 else given


@dataclass(frozen=True)
class GaussianBlur(Step):
    """Apply a Gaussian blur. `sigma` is the standard deviation in pixels, or a range for it.

        T.RandomApply([T.GaussianBlur(23, sigma=(0.1, 2.0))], p=0.5)

    `kernel_size` is an odd number, or (width, height). Edges are reflected, repeatedly if the image
    is small. uint8 results are within one grey level of torchvision's.
    """

    kernel_size: int | Sequence[int]
    sigma: float | Sequence[float] = (0.1, 2.0)

    def __post_init__(self) -> None:
        name = title(self, "kernel_size")
        sides = tuple(check_int(name, side, 1, LONGEST_SIDE) for side in _both(self.kernel_size))
        if len(sides) != 2 or not all(side % 2 for side in sides):
            raise UsageError(f"{name} must be one odd number or two, not {self.kernel_size!r}.")
        sigma = bounds(title(self, "sigma"), _both(self.sigma), 0, math.inf)
        if not sigma[0]:
            raise UsageError(f"{title(self, 'sigma')} must be over 0, not {self.sigma!r}.")
        settle(self, kernel_size=sides, sigma=sigma)

    def _draw(self, draw: Draw) -> None:
        sigmas = lerp(self.sigma, draw.uniform(1)[:, 0])
        draw.pixels(self, filters.gaussian_blur, *_both(self.kernel_size), sigmas)


@dataclass(frozen=True)
class RandomAdjustSharpness(Step):
    """With probability `p`, change the sharpness. A factor of 0 blurs, and above 1 sharpens.

    The outermost pixels are not blurred. uint8 results are within one grey level of torchvision's.
    """

    sharpness_factor: float
    p: float = 0.5

    def __post_init__(self) -> None:
        factor = real(title(self, "sharpness_factor"), self.sharpness_factor, 0)
        settle(self, sharpness_factor=factor, p=probability(self))

    def _draw(self, draw: Draw) -> None:
        draw.sometimes(self.p).pixels(self, filters.sharpness, self.sharpness_factor)
