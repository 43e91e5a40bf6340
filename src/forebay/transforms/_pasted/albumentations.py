"""The adapter for albumentations 2.0.8. Its translations are in the modules beside this one."""

import copy
import random
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay.data.codecs.array import ArrayCodec
from forebay.data.spec import Role, Spec
from forebay.errors import UsageError
from forebay.transforms._choices import RandomApply, RandomChoice
from forebay.transforms._draw import Draw
from forebay.transforms._floats import Normalize, Unchanged
from forebay.transforms._pasted import albumentations_calls as calls
from forebay.transforms._pasted import (
    albumentations_crops,
    albumentations_pixels,
    albumentations_warps,
)
from forebay.transforms._pasted.adapter import Adapter
from forebay.transforms._pasted.albumentations_copies import is_a, moves, transposes_masks
from forebay.transforms._pasted.albumentations_targets import Filter, Finish, Start, has_rules
from forebay.transforms._sample import Sample
from forebay.transforms._step import Shape, Step

_TRANSLATIONS = (
    albumentations_crops.TRANSLATIONS
    | albumentations_warps.TRANSLATIONS
    | albumentations_pixels.TRANSLATIONS
)
_WHITE = 255


@dataclass(frozen=True)
class Applied(Step):
    """A translation that always applies, with its original's name and probability."""

    _shown_as: str
    step: Step
    p: float
    is_filtered: bool
    """Whether a `Filter` cuts the boxes, which needs to know how much of each is outside."""

    def _draw(self, draw: Draw) -> None:
        if self._moves:
            draw.allow_unknown_sides()
        chosen = draw if self.p >= 1 else draw.sometimes(self.p).derived(0)
        if len(chosen):
            self.step._draw(chosen.leaving_boxes_whole() if self.is_filtered else chosen)

    def _result(self, shape: Shape) -> Shape:
        result = self.step._result(shape)
        return result if self.p >= 1 or result == shape else result._replace(size=None)

    @property
    def _needs_rgb_bytes(self) -> bool:
        return self.step._needs_rgb_bytes

    @property
    def _moves(self) -> bool:
        return self.step._moves

    @property
    def _counts_pixels(self) -> bool:
        return self.step._counts_pixels

    @property
    def _reads_boxes(self) -> bool:
        return self.step._reads_boxes


@dataclass(frozen=True)
class _Normalize(Normalize):
    """The library divides floats by `max_pixel_value` too, so this matches it only on bytes."""

    _needs_rgb_bytes = True
    _is_for_levels = False


class OneOf(RandomChoice):
    """A choice that descriptions show under the library's name."""


class Albumentations(Adapter):
    """The adapter for albumentations, which takes a sample's values by keyword, as H×W×C."""

    module = "albumentations."
    title = "albumentations"
    takes_samples = True
    runs_samples = True

    def is_plain(self, value: Any) -> bool:
        # A transform's own generators are never used, since each call gets others.
        return super().is_plain(value) or type(value) is random.Random

    def contents(self, step: Any) -> list[Any]:
        inner = []
        for child in super().contents(step):
            inner.append(child)
            if getattr(step, "check_each_transform", None) and not is_a(
                child, "ImageOnlyTransform"
            ):
                inner.append(Filter.of(step.check_each_transform))
        return inner

    def is_compose(self, step: Any) -> bool:
        return _is_sequence(step) and step.p >= 1 and not has_rules(step)

    def may_move(self, kind: type) -> bool:
        return moves(kind)

    def seed(self, step: Any) -> int | None:
        seed = getattr(step, "seed", None)
        return int(seed) if isinstance(seed, int | np.integer) else None

    def users_code(self, step: Any) -> list[Any]:
        return calls.users_code(step)

    def translate(self, step: Any) -> Any:
        name = type(step).__name__
        if replaced := [key for key in vars(step) if callable(getattr(type(step), key, None))]:
            raise UsageError(f"its method {replaced[0]} was replaced")
        if step.replay_mode or getattr(step, "deterministic", False):
            raise UsageError("it records or replays its parameters")
        if has_rules(step):
            raise UsageError("its boxes or keypoints have no mark, or it is inside another list")
        if _is_sequence(step):
            return RandomApply(self.contents(step), step.p)
        if name == "OneOf" and step.transforms:
            weights = [step.p * weight for weight in step.transforms_ps]
            return OneOf([*map(_forced, step.transforms), []], [*weights, 1 - step.p])
        if name == "NoOp" or (name == "ToTensorV2" and step.p >= 1):
            return Unchanged()
        if name == "Normalize":
            return _normalize(step)
        if name not in _TRANSLATIONS:
            return super().translate(step)
        return Applied(name, _TRANSLATIONS[name](step), step.p, "bboxes" in step.processors)

    def expand(self, step: Any) -> list[Any]:
        if not has_rules(step):
            return []
        rules = tuple(step.processors.values())
        inner = [*self.contents(step), Filter.of(rules)]
        body = inner if step.p >= 1 else [RandomApply(inner, step.p)]
        return [Start.of(rules), *body, Finish.of(rules)]

    def suits_spec(self, step: Any, spec: Spec) -> bool:
        plain = (field.name for field in spec.fields if field.role is Role.PLAIN)
        return _is_sequence(step) and not any(calls.target_of(step, name) for name in plain)

    def needs_original(self, step: Any, spec: Spec) -> bool:
        return transposes_masks(step) and any(
            field.role is Role.PLAIN
            and (field.codec == ArrayCodec.name or len(field.shape) == 3)
            and (not spec.named or calls.target_of(step, field.name))
            for field in spec.fields
        )

    def suits_sample(self, step: Any, sample: Sample) -> bool:
        return not calls.needs_the_library(step, sample)

    def run(self, step: Any, sample: Sample, key: Array) -> None:
        calls.run(step, sample, key)


def _is_sequence(step: Any) -> bool:
    return type(step).__name__ in ("Compose", "Sequential") and not step.save_applied_params


def _forced(step: Any) -> Any:
    """The transform as `OneOf` runs it, which is always, except for `SomeOf` and its kin."""
    if is_a(step, "SomeOf") or is_a(step, "OneOrOther"):
        return step
    twin = copy.copy(step)
    twin.p = 1
    return twin


def _normalize(step: Any) -> Normalize:
    if step.normalization != "standard":
        raise UsageError("only the standard normalization has a translation")
    if step.p < 1:
        raise UsageError("it would give only some samples floats")
    # The library calculates with these two, which do not follow `mean` and `std`.
    mean, factor = np.asarray(step.mean_np, float), np.asarray(step.denominator, float)
    return _Normalize((mean / _WHITE).tolist(), (1 / factor / _WHITE).tolist())
