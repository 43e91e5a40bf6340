"""Copy an albumentations transform for one call.

A transform keeps its generators and its last parameters in itself, so threads cannot share one, and
its draws would depend on the order of the calls. A shallow copy with new generators has neither
fault, and takes a few microseconds.
"""

import copy
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_IN_PLACE = ("ImageOnlyTransform", "BaseDropout", "MaskDropout", "PixelDropout", "NoOp")
_FOR_RASTERS = ("Normalize", "ToFloat", "FromFloat", "Lambda", "BaseDropout")
_MIRRORS = ("HorizontalFlip", "VerticalFlip", "Transpose")
_MIRRORING_ELEMENTS = ("h", "v", "t", "hvt")


def is_a(step: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(step).__mro__)


def moves(kind: type) -> bool:
    """Whether a class of transform that has no contents may move pixels."""
    names = {base.__name__ for base in kind.__mro__}
    return "ToTensorV2" not in names and names.isdisjoint(_IN_PLACE)


def changes_masks(step: Any) -> bool:
    """Whether a transform that has no contents may move a mask or change its values."""
    function = getattr(step, "custom_apply_fns", {}).get("mask")
    is_given = function and not getattr(function, "__module__", "").startswith("albumentations.")
    fills = (getattr(step, name, None) is not None for name in ("fill_mask", "mask_drop_value"))
    return bool(moves(type(step)) or is_given or any(fills) or is_a(step, "MaskDropout"))


def transforms_in(step: Any) -> Iterator[Any]:
    """Yield the transforms that have no contents, however deeply they are nested."""
    if is_a(step, "BaseCompose"):
        for child in step.transforms:
            yield from transforms_in(child)
    else:
        yield step


def transposes_masks(step: Any, *, in_last_call: bool = False) -> bool:
    """Whether a transform may put the channels of masks first, or else whether its copy has."""
    return any(
        is_a(inner, "ToTensorV2") and inner.transpose_mask and (inner.params or not in_last_call)
        for inner in transforms_in(step)
    )


def seeded_copy(step: Any, key: int, targets: Mapping[str, str], rasters: list[str]) -> Any:
    """A copy that draws from `key`, and takes and returns arrays under the names `targets`.

    `rasters` are those of the names whose values no colour transform may change.
    """
    twin = _copy(step, targets, rasters)
    twin.set_random_state(np.random.default_rng(key), random.Random(key))
    return twin


def _copy(step: Any, targets: Mapping[str, str], rasters: list[str]) -> Any:
    twin = copy.copy(step)
    if is_a(step, "BaseCompose"):
        twin.transforms = [_copy(child, targets, rasters) for child in step.transforms]
        twin._additional_targets = step._additional_targets | dict(targets)
        # The caller converts boxes and keypoints, and passes values that are no targets.
        twin.main_compose = twin._strict = False
        return twin
    twin.params, known = {}, twin.targets
    names = {name: name for name in known} | step._additional_targets | dict(targets)
    if is_a(step, "ToTensorV2"):
        names = {name: target for name, target in names.items() if name not in targets}
    elif not moves(type(step)):
        is_users = not type(step).__module__.startswith("albumentations.")
        applies = is_users or any(is_a(step, name) for name in _FOR_RASTERS)
        kept = [name for name in rasters if not (applies and name == "image")]
        names = {name: target for name, target in names.items() if name not in kept}
        twin.p = 0 if "image" in kept else twin.p
    twin._key2func = {name: known[target] for name, target in names.items() if target in known}
    return twin


def has_mirrored(twin: Any) -> bool:
    """Whether the call of a copy has flipped the image an odd number of times."""
    flips = sum(
        any(is_a(step, name) for name in _MIRRORS)
        or step.params.get("group_element") in _MIRRORING_ELEMENTS
        for step in transforms_in(twin)
        if step.params
    )
    return bool(flips % 2)
