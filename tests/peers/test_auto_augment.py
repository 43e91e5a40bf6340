"""RandAugment, TrivialAugmentWide and AutoAugment, beside torchvision's."""

from unittest import mock

import numpy as np
import pytest
import torch
from augmenting import assert_same_rates, operations
from making import picture
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.transforms import _auto_augment, _policies
from forebay.transforms._plan import Plan

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
Mode = v1.InterpolationMode

SIZE = 40, 52
IMAGE = Image.fromarray(picture(*SIZE) // 4 * 3 + 11)
NAMES = _auto_augment._POLICY_NAMES
LEVELS = dict.fromkeys(("ShearX", "ShearY", "Rotate", *_auto_augment.FACTORS), 1)
"""All others are exact."""


@pytest.mark.parametrize("mode", [Mode.NEAREST, Mode.BILINEAR, Mode.BICUBIC])
@pytest.mark.parametrize("kind", ["RandAugment", "TrivialAugmentWide"])
def test_each_operation_gives_torchvisions_pixels(kind, mode):
    theirs = getattr(v2, kind)(interpolation=mode, fill=(9, 99, 199))
    space = v2.AutoAugment._AUGMENTATION_SPACE | theirs._AUGMENTATION_SPACE
    names = NAMES if mode is Mode.NEAREST else _auto_augment.MOVES
    cases = [(name, at, sign) for name in names for at in (0, 7, 19, 30) for sign in (-1, 1)]

    def fixed(step, draw):
        name, at, sign = cases[len(found)]
        one = np.ones(len(draw), int)
        step._operate(draw, one * NAMES.index(name), one * at, 31, one * sign)

    found = []
    with mock.patch.object(getattr(T, kind), "_draw", fixed):
        plan = Plan.of(v1.Compose([theirs, v1.PILToTensor()]), None)
        for _ in cases:
            found.append(plan.apply(IMAGE, np.zeros(1, np.uint64)))
    for ours, (name, at, sign) in zip(found, cases, strict=True):
        magnitudes, signed = space[name][0](31, *SIZE), space[name][1]
        magnitude = 0 if magnitudes is None else float(magnitudes[at]) * (sign if signed else 1)
        expected = theirs._apply_image_or_video_transform(
            IMAGE, name, magnitude, mode, theirs._fill
        )
        off = np.abs(np.transpose(expected, (2, 0, 1)).astype(int) - np.asarray(ours))
        if mode is Mode.NEAREST and name in ("ShearX", "ShearY", "Rotate"):
            # Rounding decides between two pixels that are equally near.
            assert off.any(axis=0).mean() <= 0.05, (name, at, sign)
        else:
            assert off.max() <= LEVELS.get(name, 0), (name, at, sign)


def test_a_level_that_equals_the_threshold_is_solarized_as_in_v1():
    """v2's float32 threshold falls on either side of that one level."""
    ramp = Image.fromarray(np.arange(256, dtype=np.uint8)[None])
    thresholds, _ = v1.RandAugment()._augmentation_space(31, SIZE)["Solarize"]
    with mock.patch.object(_auto_augment, "below", return_value=np.r_[NAMES.index("Solarize")]):
        for at, threshold in enumerate(thresholds.tolist()):
            ours = Plan.of(T.RandAugment(1, at), None).apply(ramp, np.zeros(1, np.uint64))
            assert np.array_equal(ours[0], v1.functional.solarize(ramp, threshold))


def amount(name, magnitude):
    """torchvision's magnitude, in the units of our operations."""
    if name in _auto_augment.FACTORS:
        return 1 + magnitude
    if name.startswith("Translate"):
        return -int(magnitude)
    return 255 * magnitude if name == "Solarize" else magnitude


def label(name, amount, *_):
    return name, 0 if name in ("AutoContrast", "Equalize", "Invert") else f"{amount + 1e-4:.2f}"


@pytest.mark.parametrize(
    "step",
    [
        v2.RandAugment(),
        v2.RandAugment(3, 5, 12),
        v2.TrivialAugmentWide(),
        v2.TrivialAugmentWide(4),
        *map(v2.AutoAugment, v2.AutoAugmentPolicy),
    ],
    ids=lambda step: type(step).__name__,
)
def test_operations_magnitudes_and_signs_come_at_torchvisions_rates(step):
    theirs, count = [], 4000

    def record(self, image, name, magnitude, **_):
        theirs[-1].append((name, amount(name, magnitude)))
        return image

    torch.manual_seed(0)
    with mock.patch.object(type(step), "_apply_image_or_video_transform", record):
        for _ in range(count):
            theirs.append([])
            step(IMAGE)
    ours, theirs = (
        [[label(*each) for each in own if each[0] != "Identity"] for own in side]
        for side in (operations(_auto_augment, step, SIZE, count), theirs)
    )
    assert_same_rates(*([each for own in side for each in own] for side in (ours, theirs)))
    assert_same_rates(*([[name for name, _ in own[:2]] for own in side] for side in (ours, theirs)))


@pytest.mark.parametrize("policy", v2.AutoAugmentPolicy)
def test_the_policies_are_torchvisions(policy):
    pairs = v2.AutoAugment(policy)._policies
    expected = [[[NAMES.index(n), round(10 * p), at or 0] for n, p, at in pair] for pair in pairs]
    assert _policies.table(policy.value, NAMES).transpose(2, 0, 1).tolist() == expected


@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandAugment", (3, 4, 11, Mode.BILINEAR, [1, 2, 3])),
        ("TrivialAugmentWide", (9, Mode.BICUBIC, 128)),
        ("AutoAugment", (v1.AutoAugmentPolicy.SVHN,)),
    ],
)
def test_pasted_steps_become_ours(module, name, arguments, packed):
    steps = [module.RandomResizedCrop(16), getattr(module, name)(*arguments), module.PILToTensor()]
    with fb.Loader(packed, 8, transform=module.Compose(steps)) as loader:
        assert "slow" not in repr(loader)
        assert loader._setup.plan.entries[1].step == getattr(T, name)(*arguments)
        assert next(iter(loader))[0].shape == (8, 3, 16, 16)


def test_a_step_whose_tables_were_changed_runs_as_it_is(packed):
    steps = v1.AutoAugment(), v2.AutoAugment(), v2.RandAugment(), v1.TrivialAugmentWide()
    steps[0].policies.pop()
    steps[1]._policies.pop()
    steps[2]._AUGMENTATION_SPACE = {"Identity": steps[2]._AUGMENTATION_SPACE["Identity"]}
    steps[3]._augmentation_space = lambda bins: {"Identity": (torch.tensor(0.0), False)}
    for step in steps:
        assert "operations were changed" in repr(fb.Loader(packed, transform=step))
