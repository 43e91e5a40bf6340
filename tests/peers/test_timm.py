"""What `timm.data.create_transform` builds, beside our steps for it."""

import random
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from augmenting import assert_same_rates, assert_same_spread, drawn, operations
from making import ROOT, picture
from PIL import Image, ImageFilter

import forebay as fb
from forebay.errors import UsageError
from forebay.media import taps
from forebay.transforms import _operations
from forebay.transforms._pasted import timm_augment
from forebay.transforms._recorded import Pixels

timm = pytest.importorskip("timm.data")
auto = pytest.importorskip("timm.data.auto_augment")
crops = pytest.importorskip("timm.data.transforms")
RandomErasing = pytest.importorskip("timm.data.random_erasing").RandomErasing
v1 = pytest.importorskip("torchvision.transforms")

pytestmark = pytest.mark.filterwarnings("ignore:.*majority class")

SIZE = 40, 52
IMAGE = Image.fromarray(picture(*SIZE) // 4 * 3 + 11)
HPARAMS = {"translate_const": 20, "img_mean": (9, 99, 199)}
LEVELS = dict.fromkeys((*_operations.MOVES, "Color", "Contrast", "Sharpness", "GaussianBlur"), 1)
"""All others are exact."""
COUNT = 3000


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)


def results(steps, count, image=IMAGE):
    with fb.Loader([(image, 0)] * count, count, transform=v1.Compose(steps), workers=0) as loader:
        assert "not translated" not in repr(loader)
        return next(iter(loader))[0]


@pytest.mark.parametrize("name", auto.NAME_TO_OP)
def test_each_operation_gives_timms_pixels(name):
    operation = timm_augment.LEVELS[name][0]
    for magnitude, kind in ((0, 2), (3, 3), (7.3, 2), (10, 3), (26, 3)):
        hparams = HPARAMS | {"interpolation": kind, "magnitude_max": 30}
        op, expected = auto.AugmentOp(name, 1, magnitude, hparams), []
        for chance in (0.25, 0.75):
            with mock.patch.multiple(
                random,
                random=lambda c=chance: 1 - c,
                uniform=lambda a, b, c=chance: a + (b - a) * c,
            ):
                expected.append(np.transpose(op(IMAGE), (2, 0, 1)).astype(int))
            with mock.patch("forebay.transforms._draw.uniform") as uniform:
                uniform.side_effect = lambda keys, count, c=chance: np.full((len(keys), count), c)
                ours = results([auto.AutoAugment([[op]]), crops.MaybePILToTensor()], 1)[0].numpy()
            assert np.abs(ours - expected[-1]).max() <= LEVELS.get(operation, 0), magnitude


def timms_operations(step):
    """As `operations` gives ours, from the calls that timm makes."""
    found = []

    def recorder(op):
        name = timm_augment.LEVELS[op.name][0]
        side = {"TranslateXRel": SIZE[1], "TranslateYRel": SIZE[0]}.get(op.name, 1)

        def record(image, amount=0, **options):
            if op.name == "Desaturate":
                amount = 1 - amount
            elif op.name == "GaussianBlurRand":
                amount = auto.gaussian_blur_rand(mock.Mock(filter=lambda blur: blur), amount).radius
            elif name == "Posterize":
                amount = min(max(amount, 0), 8)
            kind = Image.Resampling(auto._interpolation(options)).name.lower()
            found[-1].append((name, amount * side, kind))

        return record

    for op in getattr(step, "ops", None) or [op for own in step.policy for op in own]:
        op.aug_fn = recorder(op)
    for _ in range(COUNT):
        found.append([])
        step(None)
    return found


@pytest.mark.parametrize(
    "config",
    [
        "rand-m9-mstd0.5-inc1",
        "rand-m7-n3-p0.8",
        "rand-m8-mstd101",
        "rand-m14-mstd4-mmax25-inc1-n1",
        "rand-m6-n3-p1-mstd1-tweights",
        "rand-m6-t3a",
        "rand-m6-t3aw",
        "v0",
        "v0r-mstd0.5",
        "original-mstd2",
        "originalr",
        "3a",
    ],
)
def test_operations_magnitudes_signs_and_interpolations_have_timms_distributions(config):
    make = auto.rand_augment_transform if "rand" in config else auto.auto_augment_transform
    step = make(config, dict(HPARAMS))
    sides = operations(timm_augment, step, SIZE, COUNT), timms_operations(step)
    assert_same_rates(*([[each[0] for each in own[:2]] for own in side] for side in sides))
    assert_same_rates(*([len({each[0] for each in own}) for own in side] for side in sides))
    ours, theirs = ([each for own in side for each in own] for side in sides)
    assert_same_rates(*([each[::2] for each in side] for side in (ours, theirs)))
    for name in {each[0] for each in theirs} - {"AutoContrast", "Equalize", "Invert"}:
        assert_same_spread(*([a for n, a, _ in side if n == name] for side in (ours, theirs)))


def test_erased_rectangles_have_timms_distribution():
    step = RandomErasing(0.7, max_area=0.9, min_aspect=0.2, max_count=3, device="cpu")
    ours, theirs = ([[] for _ in range(COUNT)] for _ in range(2))
    for operation in drawn(step, SIZE, COUNT).operations:
        for at, sample in enumerate(operation.samples if isinstance(operation, Pixels) else ()):
            ours[sample].append(operation.parameters[at, :4])

    class Spy(list):
        def __setitem__(self, place, _):
            _, y, x = place
            self.append((y.start, x.start, y.stop - y.start, x.stop - x.start))

    for at in range(COUNT):
        step._erase(spy := Spy(), 3, *SIZE, torch.float32)
        theirs[at] = list(spy)
    assert_same_rates(*(list(map(len, side)) for side in (ours, theirs)))
    ours, theirs = (np.array([each for own in side for each in own]).T for side in (ours, theirs))
    for columns in (*zip(ours, theirs, strict=True), (ours[2] * ours[3], theirs[2] * theirs[3])):
        assert_same_spread(*columns)


@pytest.mark.parametrize(("mode", "values"), [("const", 1), ("rand", 3), ("pixel", None)])
def test_erased_values_are_zero_or_normal(mode, values):
    white = Image.new("RGB", (20, 20), "white")
    batch = results([v1.ToTensor(), RandomErasing(1, mode=mode, device="cpu")], 200, white)
    erased = [image[image != 1] for image in batch]
    assert all(abs(len(own.unique()) - (values or len(own))) <= (not values) for own in erased)
    found = torch.cat([own.unique() for own in erased])
    assert abs(found.mean()) < 0.15
    assert abs(found.std().item() - (mode != "const")) < 0.1


@pytest.mark.parametrize(
    "step",
    [
        crops.RandomResizedCropAndInterpolation(16, interpolation="random"),
        crops.ResizeKeepRatio((30, 24), 0.3, "random", 0.5, (0.3, 1), True, 0.6, (0.5, 1.5)),
        crops.ResizeKeepRatio(30, 1, "random", 0.8),
    ],
    ids=lambda step: type(step).__name__,
)
def test_sizes_and_interpolations_have_timms_distributions(step):
    is_crop = isinstance(step, crops.RandomResizedCropAndInterpolation)
    with mock.patch.object(crops.F, "resized_crop" if is_crop else "resize") as call:
        for _ in range(COUNT):
            step(IMAGE)
    calls = [each.args for each in call.call_args_list]
    (operation,) = drawn(step, SIZE, COUNT).operations
    sizes = operation.geometry[..., taps.BOX_SIZE if is_crop else taps.RESIZED]
    expected = np.array([each[3:5] if is_crop else each[1] for each in calls])
    for axis in (0, 1):
        assert_same_spread(sizes[:, axis], expected[:, axis])
    filters = np.take(taps.FILTERS, operation.geometry[:, 0, taps.FILTER])
    assert_same_rates(filters, [each[-1].value for each in calls])


@pytest.mark.parametrize("mode", taps.PADDING_MODES)
@pytest.mark.parametrize("kind", [crops.CenterCropOrPad, crops.RandomCropOrPad])
def test_crops_that_pad_take_just_the_places_that_timms_do(kind, mode):
    for size in ((43, 51), (37, 53)):
        steps = [kind(size, (1, 2, 3), mode), crops.MaybePILToTensor()]
        expected = {v1.Compose(steps)(IMAGE).numpy().tobytes() for _ in range(80)}
        assert {each.numpy().tobytes() for each in results(steps, 80)} == expected


TRAINING = [
    {},
    {"no_aug": True},
    {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25},
    {"auto_augment": "rand-m9-tweights", "interpolation": "random", "use_prefetcher": True},
    {"auto_augment": "v0", "interpolation": "nearest", "re_prob": 1, "re_mode": "rand"},
    {"auto_augment": "3a", "re_prob": 1, "re_mode": "pixel", "re_count": 3, "re_num_splits": 2},
    {"train_crop_mode": "rkrc", "vflip": 0.5, "interpolation": "random", "normalize": False},
    {"train_crop_mode": "rkrr", "auto_augment": "original-mstd0.5"},
    {"color_jitter_prob": 0.8, "grayscale_prob": 0.2, "gaussian_blur_prob": 0.5},
]


@pytest.mark.parametrize("options", TRAINING, ids=str)
def test_training_transforms_are_translated_whole_and_repeat(options, packed):
    batches = []
    for workers in (0, 2):
        transform = timm.create_transform((3, 32, 28), is_training=True, **options)
        with fb.Loader(packed, 12, transform=transform, workers=workers) as loader:
            assert "slow" not in repr(loader)
            assert " at 0x" not in loader._setup.plan.settings
            batches.append(next(iter(loader))[0])
    assert torch.equal(*batches)
    assert (batches[0].shape[1:], batches[0].dtype) == ((3, 32, 28), transform(IMAGE).dtype)


@pytest.mark.parametrize("size", [32, (3, 24, 36)])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    ("options", "levels"),
    [({}, 1), ({"interpolation": "bicubic", "crop_pct": 1, "crop_border_pixels": 3}, 2)],
)
def test_evaluation_transforms_equal_timms(size, mode, options, levels, packed, folder):
    transform = timm.create_transform(size, crop_mode=mode, normalize=False, **options)
    theirs = pytest.importorskip("torchvision.datasets").ImageFolder(folder, transform)
    with fb.Loader(packed, 6, transform=transform) as loader:
        assert "slow" not in repr(loader)
        for at, ours in enumerate(next(iter(loader))[0]):
            assert (ours.int() - theirs[at][0]).abs().max() <= levels


def test_a_border_that_leaves_nothing_is_an_error():
    with pytest.raises(fb.errors.ForebayError, match="leaves nothing"):
        results([crops.TrimBorder(20), v1.ToTensor()], 1)


def changed(**attributes):
    step = auto.rand_augment_transform("rand-m9")
    vars(step.ops[3]).update(attributes)
    return v1.Compose([step, v1.ToTensor()])


def training(**options):
    return timm.create_transform(32, is_training=True, **options)


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (training(auto_augment="augmix-m3"), "blends several"),
        (training(naflex=True, max_seq_len=4), "NaFlex"),
        (training(naflex=True, max_seq_len=4, patchify=True), "makes patches"),
        (training(auto_augment="v0", interpolation="lanczos"), "AutoAugment's interpolation"),
        (changed(aug_fn=lambda image, *_, **__: image.filter(ImageFilter.BLUR)), "aug_fn of its"),
        (changed(level_fn=lambda *_: (5,)), "level_fn of its Rotate"),
        (changed(magnitude_std=3), "differ in their hparams"),
        (changed(kwargs={"expand": True}), "argument expand"),
        (changed(kwargs={"resample": 2, "fillcolor": 128}), "as red"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_plan_says_what_is_not_translated(transform, reason, packed):
    with fb.Loader(packed, transform=transform) as loader:
        assert reason in " ".join(repr(loader).split())


def fit(output, steps, *, magnitude=9, p=0.5, config="rand-m9-mstd0.5", count=2, border=1):
    """The release made `fixtures/pasted-run-v1` with `fit(output, 2)`."""
    train = [
        crops.RandomResizedCropAndInterpolation(4, interpolation="random"),
        v1.RandomVerticalFlip(p),
        v1.RandAugment(magnitude=magnitude),
        v1.RandomApply([v1.ColorJitter(0.4)], p),
        auto.rand_augment_transform(config),
        v1.ToTensor(),
        RandomErasing(max_count=count, device="cpu"),
    ]
    evaluation = timm.create_transform(4, crop_mode="border", crop_border_pixels=border)
    data = [(IMAGE, n % 2) for n in range(6)]
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2))
    loaders = (fb.Loader(data, 2, transform=each) for each in (v1.Compose(train), evaluation))
    return fb.fit(model, *loaders, output=output, max_steps=steps)


def test_a_run_from_before_these_steps_were_translated_goes_on(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/pasted-run-v1", tmp_path / "run")
    assert fit(run, 3).samples == 6
    assert fit(run, 4).samples == 8


def test_a_new_run_refuses_other_arguments(tmp_path):
    fit(tmp_path, 2)
    for change in ({"magnitude": 8}, {"p": 0.4}, {"config": "rand-m9-mstd1"}, {"count": 3}):
        with pytest.raises(UsageError, match="holds another job: transform"):
            fit(tmp_path, 3, **change)
    with pytest.raises(UsageError, match="holds another job: evaluation"):
        fit(tmp_path, 3, border=2)
    assert fit(tmp_path, 3).samples == 6
