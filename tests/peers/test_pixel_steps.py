"""The steps that change pixels, beside torchvision's: results, draws and translation."""

from collections import Counter

import numpy as np
import pytest
import torch
from making import picture
from PIL import Image
from reference import check_step

import forebay as fb
from forebay import transforms as T
from forebay.media import colour, erasing, filters, tones
from forebay.transforms._draw import Draw, OperationList
from forebay.transforms._entries import flatten

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
F = v2.functional


ORIGINALS = {
    colour.brightness: F.adjust_brightness,
    colour.contrast: F.adjust_contrast,
    colour.saturation: F.adjust_saturation,
    colour.hue: lambda image, turn: F.to_pil_image(F.adjust_hue(F.pil_to_tensor(image), turn)),
    colour.permute: F.permute_channels,
    colour.to_grey: lambda image: F.rgb_to_grayscale(image, 3),
    tones.invert: F.invert,
    tones.solarize_from_value: F.solarize,
    tones.posterize: F.posterize,
    tones.equalize: F.equalize,
    tones.autocontrast: F.autocontrast,
    filters.sharpness: F.adjust_sharpness,
    filters.gaussian_blur: lambda image, *shape: F.gaussian_blur(image, shape[:2], shape[2]),
    erasing.with_values: lambda image, sides, value: F.erase(
        image, *map(int, sides), torch.tensor(value)
    ),
}


@pytest.mark.parametrize(
    ("step", "levels"),
    [
        (T.Grayscale(3), 0),
        (T.RandomGrayscale(0.7), 0),
        (T.RandomInvert(), 0),
        (T.RandomSolarize(100), 0),
        (T.RandomPosterize(3), 0),
        (T.RandomEqualize(), 0),
        (T.RandomAutocontrast(), 0),
        (T.RandomAdjustSharpness(2), 0),
        (T.GaussianBlur((23, 5)), 1),
        (T.RandomErasing(0.8, value=9), 0),
        (T.RandomPhotometricDistort(hue=(0, 0), p=0.8), 1),
        (T.RandomPhotometricDistort(p=0.8), 3),
    ],
    ids=str,
)
def test_a_step_is_torchvisions_with_the_same_parameters(step, levels):
    check_step([step], levels, pixels=lambda image, kernel, *own: ORIGINALS[kernel](image, *own))


CERTAIN = [
    ("Grayscale", (), 1),
    ("Grayscale", (3,), 1),
    ("RandomGrayscale", (1,), 1),
    ("RandomInvert", (1,), 0),
    ("RandomSolarize", (0.5, 1), 0),
    ("RandomPosterize", (3, 1), 0),
    ("RandomEqualize", (1,), 0),
    ("RandomAutocontrast", (1,), 1),
    ("RandomAdjustSharpness", (0.3, 1), 1),
    ("RandomAdjustSharpness", (2, 1), 1),
    ("GaussianBlur", ([3, 9], 1.5), 1),
    ("GaussianBlur", (23, [0.6, 0.6]), 1),
]


@pytest.mark.parametrize(("name", "arguments", "levels"), CERTAIN, ids=str)
def test_a_pasted_step_is_translated_and_gives_its_own_result(name, arguments, levels):
    image = Image.fromarray(picture(37, 53) // 4 * 3 + 9)
    for library in (v1, v2):
        step = getattr(library, name)(*arguments)
        assert flatten(step)[0].step == getattr(T, name)(*arguments)
    for sample in (image, F.pil_to_tensor(image), F.pil_to_tensor(image) / 255):
        with fb.Loader([(sample, 0)], transform=step, workers=0) as loader:
            found, expected = next(iter(loader))[0][0], F.to_image(step(sample))
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        off = (found.float() - expected.float()).abs().max()
        assert off <= (1e-5 if found.is_floating_point() else levels)


@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize("value", [0, 0.5, (1, 2, 3), [4], "random"])
def test_erasing_is_translated(library, value):
    step = library.RandomErasing(0.25, [0.1, 0.2], value=value, inplace=True)
    assert flatten(step)[0].step == T.RandomErasing(0.25, (0.1, 0.2), value=value)


def test_other_forms_of_arguments_are_translated():
    step = v2.RandomPhotometricDistort(contrast=[0.9, 1.2], p=1)
    assert flatten(step)[0].step == T.RandomPhotometricDistort(contrast=(0.9, 1.2), p=1)
    assert flatten(v1.GaussianBlur(22.4 + 1))[0].step == T.GaussianBlur(23)
    assert flatten(v2.GaussianBlur(3, [2]))[0].step == T.GaussianBlur(3, 2)
    assert flatten(v1.RandomSolarize(torch.tensor(9.0)))[0].step == T.RandomSolarize(9)


@pytest.mark.filterwarnings("ignore:Scale and ratio")
@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (lambda: v1.RandomErasing(ratio=(3, 1)), "ratio"),
        (lambda: v2.RandomErasing(value=float("nan")), "value"),
        (lambda: v1.RandomAdjustSharpness(-1), "sharpness_factor"),
        (lambda: v2.RandomSolarize(1000), "threshold"),
        (lambda: v2.RandomPosterize(12), "bits"),
        (lambda: v1.Grayscale(2), "num_output_channels"),
    ],
)
def test_an_argument_that_we_cannot_honour_leaves_a_step_as_it_is(make, argument):
    assert argument in flatten(make())[0].step.why_untranslated


COUNT = 3000


def calls_of(step, size=(30, 90)):
    """For each of many samples, its kernels in order, with their parameters."""
    drawn = OperationList(np.tile(size, (COUNT, 1)), [])
    keys = np.random.default_rng(0).integers(0, 2**64, COUNT, np.uint64)
    step._draw(Draw(drawn, np.arange(COUNT), keys))
    calls = [{} for _ in range(COUNT)]
    for operation in drawn.operations:
        if hasattr(operation, "kernel"):
            for sample, row in zip(operation.samples, operation.parameters, strict=True):
                calls[sample][operation.kernel.__name__] = row
    return calls


def draws_of(step, size=(30, 90)):
    torch.manual_seed(0)
    return [step.make_params([torch.empty(3, *size)]) for _ in range(COUNT)]


def assert_alike(ours, theirs):
    """As many, and by Kolmogorov and Smirnov's test from one distribution."""
    assert abs(len(ours) - len(theirs)) < 3 * COUNT**0.5
    ours, theirs = np.sort(ours), np.sort(theirs)
    both = np.concatenate([ours, theirs])
    gaps = np.searchsorted(ours, both) / len(ours) - np.searchsorted(theirs, both) / len(theirs)
    assert np.abs(gaps).max() < 2 * (1 / len(ours) + 1 / len(theirs)) ** 0.5


@pytest.mark.parametrize("scale", [(0.02, 0.33), (0.6, 0.9)])
def test_rectangles_have_torchvisions_distribution(scale):
    ours = np.array([own["with_values"] for own in calls_of(T.RandomErasing(1, scale)) if own])
    theirs = [own for own in draws_of(v2.RandomErasing(1, scale)) if own["v"] is not None]
    for column, name in enumerate("ijhw"):
        assert_alike(ours[:, column], [own[name] for own in theirs])


def test_sigmas_have_torchvisions_distribution():
    ours = [own["gaussian_blur"][2] for own in calls_of(T.GaussianBlur(3))]
    assert_alike(ours, [own["sigma"][0] for own in draws_of(v2.GaussianBlur(3))])


def test_distortions_have_torchvisions_distribution():
    ours, theirs = calls_of(T.RandomPhotometricDistort()), draws_of(v2.RandomPhotometricDistort())
    for name in ("brightness", "contrast", "saturation", "hue"):
        factors = [own[f"{name}_factor"] for own in theirs]
        assert_alike([own[name][0] for own in ours if name in own], list(filter(None, factors)))
    orders = [own["channel_permutation"] for own in theirs]
    assert_alike(
        [np.dot(own.get("permute", (0, 1, 2)), (9, 3, 1)) for own in ours],
        [np.dot((0, 1, 2) if order is None else order.tolist(), (9, 3, 1)) for order in orders],
    )
    full = Counter(tuple(own) for own in ours if len(own) == 5)
    assert set(full) == {
        ("brightness", "contrast", "saturation", "hue", "permute"),
        ("brightness", "saturation", "hue", "contrast", "permute"),
    }
    assert min(full.values()) > full.total() / 3
