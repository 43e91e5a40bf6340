from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import check_int, choice
from forebay.media.taps import FILTERS
from forebay.transforms import _policies
from forebay.transforms._crops import Warping, below
from forebay.transforms._draw import Draw
from forebay.transforms._operations import FACTORS, MOVES, groups, operate, signs
from forebay.transforms._recorded import Fill
from forebay.transforms._step import settle, title

_NAMES = ("Identity", *MOVES, *FACTORS, "Posterize", "Solarize", "AutoContrast", "Equalize")
_POLICY_NAMES = (*_NAMES, "Invert")
_POLICY_BINS = 10


@dataclass(frozen=True)
class _Strongest:
    """The amount of each operation at the highest magnitude."""

    shear: float = 0.3
    shift: float = 150 / 331
    shift_is_relative: bool = True
    degrees: float = 30
    factor: float = 0.9
    bits_dropped: int = 4


class _Automatic(Warping):
    """A transform that applies operations from `_POLICY_NAMES`."""

    _strongest: ClassVar = _Strongest()

    def _operate(self, draw: Draw, kinds: Array, bins: Array, count: int, draws: Array) -> None:
        """`kinds` index `_POLICY_NAMES`, `bins` are below `count`, and `draws` choose signs."""
        interpolations = np.full(len(draw), FILTERS.index(self.interpolation))
        directions, fill = signs(draws), Fill.of(self.fill)
        for kind, chosen in groups(kinds):
            name, subset = _POLICY_NAMES[kind], draw.where(chosen)
            amounts = self._amounts(subset, name, bins[chosen] / (count - 1), directions[chosen])
            operate(subset, self, name, amounts, interpolations[chosen], fill)

    def _amounts(self, draw: Draw, name: str, strengths: Array, directions: Array) -> Array:
        most, signed = self._strongest, strengths * directions
        amounts: Array = strengths
        if name.startswith("Shear"):
            amounts = signed * most.shear
        elif name.startswith("Translate"):
            sides = draw.sizes[:, int(name == "TranslateX")] if most.shift_is_relative else 1
            amounts = -np.trunc(signed * most.shift * sides)
        elif name == "Rotate":
            amounts = signed * most.degrees
        elif name in FACTORS:
            amounts = 1 + signed * most.factor
        elif name == "Posterize":
            amounts = np.rint(8 - strengths * most.bits_dropped)
        elif name == "Solarize":
            amounts = 255 * (1 - strengths)
        return amounts


def _bins(step: Any) -> int:
    return check_int(title(step, "num_magnitude_bins"), step.num_magnitude_bins, 2)


@dataclass(frozen=True)
class RandAugment(_Automatic):
    """Apply `num_ops` of 14 random operations, at a `magnitude` below `num_magnitude_bins`.

    At the highest magnitude, the operations shear by 0.3 or shift by 45% along either axis, rotate
    by 30°, change brightness, saturation, contrast or sharpness by 90%, keep 4 bits, or solarize
    all values. The direction is random. Autocontrast, equalize and identity have no magnitude.

    `interpolation` is "nearest", "bilinear" or "bicubic", and `fill` is as in `RandomCrop`. Masks,
    boxes, keypoints and flow move with the image.
    """

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Any = "nearest"
    fill: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(
            self,
            num_ops=check_int(title(self, "num_ops"), self.num_ops, 0),
            num_magnitude_bins=_bins(self),
            magnitude=check_int(title(self, "magnitude"), self.magnitude, 0, _bins(self) - 1),
        )

    def _draw(self, draw: Draw) -> None:
        bins = np.full(len(draw), self.magnitude)
        for turn in range(self.num_ops):
            kinds, directions = draw.derived(turn).uniform(2).T
            kinds = below(kinds, len(_NAMES))
            self._operate(draw, kinds, bins, self.num_magnitude_bins, directions)


@dataclass(frozen=True)
class TrivialAugmentWide(_Automatic):
    """Apply one of `RandAugment`'s operations, at a random magnitude.

    At the highest magnitude, it shears by 0.99, shifts by 32 pixels, rotates by 135°, changes
    brightness, saturation, contrast or sharpness by 99%, or keeps 2 bits. The arguments are as in
    `RandAugment`.
    """

    num_magnitude_bins: int = 31
    interpolation: Any = "nearest"
    fill: Any = None

    _strongest: ClassVar = _Strongest(0.99, 32, False, 135, 0.99, 6)

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, num_magnitude_bins=_bins(self))

    def _draw(self, draw: Draw) -> None:
        (kinds, bins, directions), count = draw.uniform(3).T, self.num_magnitude_bins
        self._operate(draw, below(kinds, len(_NAMES)), below(bins, count), count, directions)


@dataclass(frozen=True)
class AutoAugment(_Automatic):
    """Pick one of a policy's 25 pairs of operations, and apply each with its own probability.

    `policy` is "imagenet", "cifar10", "svhn" or a torchvision `AutoAugmentPolicy`. The operations
    are those of `RandAugment`, plus inversion. The other arguments are as in `RandAugment`.
    """

    policy: Any = "imagenet"
    interpolation: Any = "nearest"
    fill: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        given = getattr(self.policy, "value", self.policy)
        settle(self, policy=choice(title(self, "policy"), given, _policies.POLICIES))

    def _draw(self, draw: Draw) -> None:
        table = _policies.table(self.policy, _POLICY_NAMES)
        pairs = below(draw.uniform(1)[:, 0], table.shape[2])
        for turn, (kinds, tenths, bins) in enumerate(table[..., pairs]):
            chances, directions = draw.derived(turn).uniform(2).T
            kinds = np.where(chances < tenths / 10, kinds, _NAMES.index("Identity"))
            self._operate(draw, kinds, bins, _POLICY_BINS, directions)
