from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import real
from forebay.errors import UsageError
from forebay.transforms._step import probability, settle, title


@dataclass(frozen=True)
class RandomApply:
    """Apply a list of transforms with probability `p`, including torchvision's or any callable.

        T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8)

    Either all of the transforms are applied, or none.
    """

    transforms: Any
    p: float = 0.5

    def __post_init__(self) -> None:
        settle(self, p=probability(self))

    @property
    def _branches(self) -> list[tuple[Any, float]]:
        return [(self.transforms, self.p), ([], 1 - self.p)]


@dataclass(frozen=True)
class RandomChoice:
    """Apply one transform, chosen at random.

        T.RandomChoice([T.MixUp(num_classes=10), T.CutMix(num_classes=10)])

    Each choice may be a list of transforms. `p` gives their weights, which are equal by default.
    """

    transforms: Sequence[Any]
    p: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.transforms, Sequence) and self.transforms):
            raise UsageError(f"RandomChoice needs a list of transforms, not {self.transforms!r}.")
        given = [1] * len(self.transforms) if self.p is None else np.ravel(self.p).tolist()
        weights = [real(title(self, "p"), weight, 0) for weight in given]
        if len(weights) != len(self.transforms) or not sum(weights):
            raise UsageError(f"RandomChoice's p needs a weight per transform, not {self.p!r}.")
        settle(self, p=tuple(weight / sum(weights) for weight in weights))

    @property
    def _branches(self) -> list[tuple[Any, float]]:
        return list(zip(self.transforms, self.p or (), strict=True))


def choose(draws: Array, weights: Sequence[float] | Array) -> Array:
    """Choose a weighted index for each random number from 0 to 1."""
    cumulative = np.cumsum(weights)
    return np.searchsorted(cumulative / cumulative[-1], draws, "right")
