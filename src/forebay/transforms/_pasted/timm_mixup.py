"""The translation of timm's `Mixup`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.transforms._mixing import BatchStep, Mix


@dataclass(frozen=True)
class Mixup(BatchStep):
    """timm's: MixUp or CutMix with the reversed batch, for all of it, each pair or each sample."""

    mixup_alpha: float
    cutmix_alpha: float
    cutmix_minmax: Sequence[float] | None
    mix_prob: float
    switch_prob: float
    mode: str
    correct_lam: bool
    label_smoothing: float
    num_classes: int
    multi_label: bool
    is_enabled: Any
    """A function, since timm's training script turns its object off for the last epochs."""

    @classmethod
    def of(cls, theirs: Any) -> "Mixup":
        if max(theirs.mixup_alpha, theirs.cutmix_alpha) <= 0:
            raise UsageError("Mixup needs a mixup_alpha or a cutmix_alpha above 0.")
        *names, _ = cls.__dataclass_fields__
        return cls(*(getattr(theirs, name, False) for name in names), lambda: theirs.mixup_enabled)  # type: ignore[arg-type, call-arg]

    def _smoothed(self, labels: Array) -> Array:
        spread = self.label_smoothing / (2 if self.multi_label else labels.shape[1])
        return labels * (1 - self.label_smoothing) + spread

    def _mix(self, count: int, size: Sequence[int], rng: np.random.Generator) -> Mix:
        rows, sides = np.arange(count), np.array(size)
        draws = {"elem": rows, "pair": np.minimum(rows, rows[::-1])}.get(self.mode, 0 * rows)
        number = int(draws.max()) + 1
        has_both = min(self.mixup_alpha, self.cutmix_alpha) > 0
        cuts = rng.random(number) < (self.switch_prob if has_both else self.cutmix_alpha > 0)
        alphas = np.where(cuts, self.cutmix_alpha, self.mixup_alpha)
        mixes = rng.random(number) < self.mix_prob * self.is_enabled()
        shares, cuts = np.where(mixes, rng.beta(alphas, alphas), 1), cuts & mixes
        if self.cutmix_minmax is None:
            patch = (sides * np.sqrt(1 - shares)[:, None]).astype(int)
            centres = rng.integers(sides, size=(number, 2))
            starts = np.maximum(centres - patch // 2, 0)
            stops = np.minimum(centres + (patch + 1) // 2, sides)
        else:
            low, high = (np.outer(self.cutmix_minmax, sides)).astype(int)
            patch = rng.integers(low, np.maximum(high, low + 1), (number, 2))
            starts = rng.integers(sides - patch + 1)
            stops = starts + patch
        if self.correct_lam or self.cutmix_minmax is not None:
            shares = np.where(cuts, 1 - (stops - starts).prod(axis=1) / sides.prod(), shares)
        boxes = np.where(cuts[:, None], np.hstack([starts, stops]), -1)
        return Mix(rows[::-1].copy(), shares[draws], boxes[draws])
