"""The translations of timm's RandAugment, AutoAugment, RandomErasing and Mixup.

Their fields go into a run's settings, and so hold only names and numbers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.transforms._crops import below
from forebay.transforms._draw import Draw
from forebay.transforms._erasing import erase
from forebay.transforms._mixing import BatchStep, Mix
from forebay.transforms._operations import FACTORS, MOVES, groups, operate, signs
from forebay.transforms._pasted.timm_crops import any_filter
from forebay.transforms._recorded import Fill
from forebay.transforms._step import Step

FULL_MAGNITUDE = 10

Op: TypeAlias = tuple[str, float, float]
"""A name in `LEVELS`, a probability and a magnitude."""


@dataclass(frozen=True)
class Hparams:
    """What all the operations of a transform share."""

    interpolation: tuple[str, ...]
    fill: tuple[float, ...]
    magnitude_std: float = 0
    """If infinite, magnitudes are uniform from 0 to the operation's own."""
    magnitude_max: float = FULL_MAGNITUDE
    translate_const: float = 0
    translate_pct: float = 0.45


class _Level(NamedTuple):
    """What was drawn for the samples that have one operation."""

    level: Array
    """The magnitude, as a fraction of the full one."""
    chance: Array
    """A number from 0 to 1, for a sign or a radius."""
    sizes: Array
    hparams: Hparams

    def signed(self, most: float) -> Array:
        return self.level * most * signs(self.chance)

    def floored(self, most: int) -> Array:
        return np.floor(self.level * most)  # type: ignore[no-any-return]

    def between(self, least: float, most: float) -> Array:
        return least + (most - least) * np.minimum(self.level, 1)


LEVELS: dict[str, tuple[str, Callable[[_Level], Any]]] = {
    **{name: (name, lambda x: x.level) for name in ("AutoContrast", "Equalize", "Invert")},
    **{name: (name, lambda x: x.level * 1.8 + 0.1) for name in FACTORS},
    **{f"{n}Increasing": (n, lambda x: np.maximum(1 + x.signed(0.9), 0.1)) for n in FACTORS},
    "Desaturate": ("Color", lambda x: 1 - x.between(0.5, 1)),
    "GaussianBlur": ("GaussianBlur", lambda x: x.between(0.1, 2)),
    "GaussianBlurRand": ("GaussianBlur", lambda x: 0.1 + (x.between(0, 2) - 0.1) * x.chance),
    "Posterize": ("Posterize", lambda x: np.minimum(x.floored(4), 8)),
    "PosterizeIncreasing": ("Posterize", lambda x: np.maximum(4 - x.floored(4), 0)),
    "PosterizeOriginal": ("Posterize", lambda x: np.minimum(4 + x.floored(4), 8)),
    "Solarize": ("Solarize", lambda x: np.minimum(x.floored(256), 256)),
    "SolarizeIncreasing": ("Solarize", lambda x: np.maximum(256 - x.floored(256), 0)),
    "SolarizeAdd": ("SolarizeAdd", lambda x: np.minimum(x.floored(110), 128)),
    "Rotate": ("Rotate", lambda x: x.signed(30)),
    "ShearX": ("ShearX", lambda x: x.signed(0.3)),
    "ShearY": ("ShearY", lambda x: x.signed(0.3)),
    "TranslateX": ("TranslateX", lambda x: x.signed(x.hparams.translate_const)),
    "TranslateY": ("TranslateY", lambda x: x.signed(x.hparams.translate_const)),
    "TranslateXRel": ("TranslateX", lambda x: x.signed(x.hparams.translate_pct) * x.sizes[:, 1]),
    "TranslateYRel": ("TranslateY", lambda x: x.signed(x.hparams.translate_pct) * x.sizes[:, 0]),
}
"""For each of timm's names, the operation and its amounts."""


@dataclass(frozen=True)
class _Augment(Step):
    """The base of timm's automatic augmentations."""

    ops: tuple[Op, ...]
    hparams: Hparams

    @property
    def _moves(self) -> bool:
        return any(LEVELS[name][0] in MOVES for name, _, _ in self.ops)

    @property
    def _counts_pixels(self) -> bool:
        return self._moves

    def _operate(self, draw: Draw, ops: Array) -> None:
        """Give each sample the operation at its index in `self.ops`, with that one's chance."""
        names, probabilities, magnitudes = zip(*self.ops, strict=True)
        applies, radii, angles, chances, filters = draw.uniform(5).T
        levels = self._magnitudes(np.take(magnitudes, ops), radii, angles) / FULL_MAGNITUDE
        filters = any_filter(self.hparams.interpolation, filters)
        kinds = np.take([names.index(name) for name in names], ops)
        for kind, chosen in groups(kinds, applies < np.take(probabilities, ops)):
            (name, amounts), subset = LEVELS[names[kind]], draw.where(chosen)
            drawn = _Level(levels[chosen], chances[chosen], subset.sizes, self.hparams)
            operate(subset, self, name, amounts(drawn), filters[chosen], Fill(self.hparams.fill))

    def _magnitudes(self, means: Array, radii: Array, angles: Array) -> Array:
        if (deviation := self.hparams.magnitude_std) == math.inf:
            means = means * radii
        elif deviation:
            # The Box-Muller method makes normal numbers of uniform ones.
            means = means + deviation * np.sqrt(-2 * np.log1p(-radii)) * np.cos(math.tau * angles)
        return np.clip(means, 0, self.hparams.magnitude_max)


@dataclass(frozen=True)
class RandAugment(_Augment):
    """Apply `num_layers` random operations to each sample."""

    num_layers: int
    choice_weights: tuple[float, ...] | None = None
    """If weights are given, no operation is chosen twice."""

    def _draw(self, draw: Draw) -> None:
        for turn, ops in enumerate(self._chosen(draw).T):
            self._operate(draw.derived(turn), ops)

    def _chosen(self, draw: Draw) -> Array:
        if self.choice_weights is None:
            return below(draw.uniform(self.num_layers), len(self.ops))
        # Sorting exponential variates with these rates samples without replacement.
        possible = np.flatnonzero(self.choice_weights)
        times = -np.log1p(-draw.uniform(len(possible))) / np.take(self.choice_weights, possible)
        return possible[times.argsort(axis=1)[:, : self.num_layers]]  # type: ignore[no-any-return]


@dataclass(frozen=True)
class AutoAugment(_Augment):
    """Apply one random sub-policy to each sample."""

    lengths: tuple[int, ...]
    """The lengths of the sub-policies, which are concatenated in `ops`."""

    def _draw(self, draw: Draw) -> None:
        lists = below(draw.uniform(1)[:, 0], len(self.lengths))
        lengths = np.take(self.lengths, lists)
        starts = np.cumsum(self.lengths)[lists] - lengths
        for turn in range(max(self.lengths)):
            chosen = turn < lengths
            self._operate(draw.where(chosen).derived(turn), starts[chosen] + turn)


@dataclass(frozen=True)
class RandomErasing(Step):
    """Erase some rectangles, whose areas are divided by their number."""

    p: float
    scale: Sequence[float]
    ratio: Sequence[float]
    value: Any
    counts: tuple[int, int]

    def _for_device(self) -> tuple[None, Step]:
        return None, self

    def _draw(self, draw: Draw) -> None:
        (erases, counts), (least, most) = draw.uniform(2).T, self.counts
        for count, chosen in groups(least + below(counts, most - least + 1), erases < self.p):
            for turn in range(count):
                scale = self.scale[0] / count, self.scale[1] / count
                erase(draw.where(chosen).derived(turn), self, scale, self.ratio, self.value)


@dataclass(frozen=True)
class Mixup(BatchStep):
    """Apply MixUp or CutMix with the reversed batch, drawn per batch, per pair or per sample."""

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
