from dataclasses import dataclass

from forebay._system.options import check_int, real
from forebay.media import tones
from forebay.transforms._draw import Draw
from forebay.transforms._step import Sometimes, Step, probability, settle, title


@dataclass(frozen=True)
class RandomSolarize(Step):
    """With probability `p`, invert the values at or above `threshold`.

    The threshold is in the pixels' own units: the middle is 128 for uint8, and 0.5 for floats.
    """

    threshold: float
    p: float = 0.5

    def __post_init__(self) -> None:
        threshold = real(title(self, "threshold"), self.threshold, 0, 256)
        settle(self, threshold=threshold, p=probability(self))

    def _draw(self, draw: Draw) -> None:
        draw.sometimes(self.p).pixels(self, tones.solarize_from_value, self.threshold)


@dataclass(frozen=True)
class RandomPosterize(Step):
    """With probability `p`, keep only the highest `bits` of each value, from 0 to 8."""

    bits: int
    p: float = 0.5

    def __post_init__(self) -> None:
        settle(self, bits=check_int(title(self, "bits"), self.bits, 0, 8), p=probability(self))

    def _draw(self, draw: Draw) -> None:
        draw.sometimes(self.p).pixels(self, tones.posterize, self.bits)


@dataclass(frozen=True)
class RandomInvert(Sometimes):
    """With probability `p`, invert the image: `255 - x` for uint8, and `1 - x` for floats."""

    def _draw(self, draw: Draw) -> None:
        draw.sometimes(self.p).pixels(self, tones.invert)


@dataclass(frozen=True)
class RandomEqualize(Sometimes):
    """With probability `p`, equalize the histogram of each channel of each frame.

    Floats are assumed to range from 0 to 1, and are first quantized to 256 levels.
    """

    def _draw(self, draw: Draw) -> None:
        draw.sometimes(self.p).pixels(self, tones.equalize)


@dataclass(frozen=True)
class RandomAutocontrast(Sometimes):
    """With probability `p`, stretch each channel of each frame to span black to white."""

    def _draw(self, draw: Draw) -> None:
        draw.sometimes(self.p).pixels(self, tones.autocontrast)
