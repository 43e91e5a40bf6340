"""Steps that change the colours of images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import real
from forebay.media import colour
from forebay.transforms._draw import Draw
from forebay.transforms._step import Step, bounds, settle, title

GREY_OR_RGB = (1, 3)

_ADJUSTMENTS = {
    "brightness": colour.brightness,
    "contrast": colour.contrast,
    "saturation": colour.saturation,
    "hue": colour.hue,
}


@dataclass(frozen=True)
class ColorJitter(Step):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    Each is a pair (low, high) or a distance from no change. The first three are factors, and hue is
    a fraction of the colour wheel, from -0.5 to 0.5.
    """

    brightness: Any = 0
    contrast: Any = 0
    saturation: Any = 0
    hue: Any = 0

    def __post_init__(self) -> None:
        for name in _ADJUSTMENTS:
            neutral, least, most = (0, -0.5, 0.5) if name == "hue" else (1, 0, math.inf)
            given = getattr(self, name) or 0
            if not isinstance(given, Sequence):
                distance = real(title(self, name), given, 0, most)
                given = (max(neutral - distance, least), neutral + distance)
            settle(self, **{name: bounds(title(self, name), given, least, most)})

    def _amounts(self, draws: Array) -> Array:
        low, high = np.transpose([getattr(self, name) for name in _ADJUSTMENTS])
        return low + draws * (high - low)  # type: ignore[no-any-return]

    def _adjust(self, draw: Draw, kinds: Array, amounts: Array) -> None:
        """Make one adjustment to each sample. `kinds` are columns of `amounts`."""
        for kind in set(kinds.tolist()):
            name, kernel = list(_ADJUSTMENTS.items())[kind]
            chosen = (kinds == kind) & (amounts[:, kind].astype(np.float32) != (name != "hue"))
            draw.where(chosen).pixels(self, kernel, amounts[chosen, kind], takes=GREY_OR_RGB)

    def _draw(self, draw: Draw) -> None:
        draws = draw.uniform(8)
        amounts = self._amounts(draws[:, 4:])
        for kinds in draws[:, :4].argsort(axis=1).T:
            self._adjust(draw, kinds, amounts)
