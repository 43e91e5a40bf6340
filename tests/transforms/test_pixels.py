"""The steps that change pixels, beside Pillow and numpy."""

import itertools
from statistics import NormalDist

import numpy as np
import pytest
from making import picture
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

import forebay as fb
from forebay import transforms as T
from forebay.errors import UsageError
from forebay.media import colour, erasing, filters, tones

SIZES = [(1, 1), (1, 7), (7, 1), (2, 2), (3, 3), (5, 33), (40, 31), (37, 64), (50, 97)]
PIXELS = picture(20, 30)
PLANES = PIXELS.transpose(2, 0, 1)
LEVELS = np.arange(256, dtype=np.uint8).reshape(1, 16, 16)


def run(kernel, planes, *parameters, dtype=None):
    """A kernel's result. It must not write beyond it."""
    memory = np.full(planes.size + 128, 77, dtype or planes.dtype)
    out = memory[64:-64].reshape(planes.shape)
    work = [np.full(2**17, 255, np.uint8)] if hasattr(kernel, "work_bytes") else []
    kernel(np.array(planes, order="C"), np.array(parameters, float), out, *work)
    assert (memory[:64] == 77).all()
    assert (memory[-64:] == 77).all()
    return out


def planes_of(image):
    return np.atleast_3d(image).transpose(2, 0, 1)


def images():
    for size in SIZES:
        yield Image.fromarray(picture(*size))
        yield Image.fromarray(picture(*size, seed=1)[..., 0] // 3 + 40)
    yield Image.fromarray(np.random.default_rng(0).integers(0, 2, (40, 40), np.uint8) * 255)
    yield Image.new("RGB", (30, 30), (0, 99, 255))


def batch_of(data, transform, size=1, **options):
    with fb.Loader(
        data, size, transform=transform, epoch_size=size, output="numpy", **options
    ) as loader:
        return next(iter(loader))


def results(transform, size=1, pixels=PIXELS):
    return batch_of([{"image": fb.Image(pixels)}], transform, size)["image"]


@pytest.mark.parametrize(
    ("kernel", "amounts", "original"),
    [
        (tones.invert, [0], lambda image, _: ImageOps.invert(image)),
        (tones.solarize_from_value, [0, 0.5, 128, 255, 256], ImageOps.solarize),
        (tones.posterize, range(1, 9), ImageOps.posterize),
        (tones.autocontrast, [0], ImageOps.autocontrast),
        (tones.equalize, [None], ImageOps.equalize),
        (colour.to_grey, [0], lambda image, _: image.convert("L").convert(image.mode)),
        (filters.sharpness, [0, 0.1, 1, 1.9, 8], lambda i, f: ImageEnhance.Sharpness(i).enhance(f)),
        (
            filters.pillow_blur,
            [0, 0.1, 0.73, 1, 1.5, 2, 3.3, 9],
            lambda i, r: i.filter(ImageFilter.GaussianBlur(r)),
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_kernel_gives_pillows_pixels(kernel, amounts, original):
    for image, amount in itertools.product(images(), amounts):
        found = run(kernel, planes_of(image), amount or 0)
        assert np.array_equal(found, planes_of(original(image, amount)))


def test_a_fraction_of_white_is_a_whole_grey_level():
    values = LEVELS.astype(int)
    for level in range(257):
        expected = np.where(values >= level, 255 - values, values)
        assert np.array_equal(run(tones.solarize, LEVELS, level / 255), expected)
        expected = np.where(values < level, np.minimum(values + level, 255), values)
        assert np.array_equal(run(tones.solarize_add, LEVELS, level / 255, level / 255), expected)


def test_no_bits_leave_black():
    assert not run(tones.posterize, LEVELS, 0).any()


@pytest.mark.parametrize(
    ("kernel", "parameters", "levels"),
    [
        (tones.solarize, [0.4], 1e-3),
        (tones.solarize_add, [0.2, 0.4], 1e-3),
        (filters.pillow_blur, [1.7], 3),
    ],
)
def test_floats_are_changed_as_grey_levels_are(kernel, parameters, levels):
    found = run(kernel, PLANES / np.float32(255), *parameters)
    np.testing.assert_allclose(found * 255, run(kernel, PLANES, *parameters), atol=levels)


def test_normalise_is_two_divisions_to_the_last_bit():
    expected = (LEVELS / np.float32(255) - np.float32(0.485)) / np.float32(0.229)
    assert np.array_equal(run(colour.normalise, LEVELS, 0.485, 0.229, dtype="f4"), expected)
    assert np.array_equal(run(colour.normalise, LEVELS, 0, 1, dtype="f4"), LEVELS / np.float32(255))


def blurred(planes, width, height, sigma):
    values = planes.astype(float)
    for axis, size in ((2, width), (1, height)):
        weights = np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2)
        margins = [(size // 2,) * 2 if each == axis else (0, 0) for each in range(3)]
        padded = np.pad(values, margins, "reflect")
        values = np.lib.stride_tricks.sliding_window_view(padded, size, axis) @ weights
        values /= weights.sum()
    return values


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 3, 0.1), (9, 3, 0.7), (23, 23, 2), (5, 71, 30)])
def test_a_blur_is_a_convolution_with_reflected_edges(shape):
    for planes in map(planes_of, images()):
        expected = blurred(planes, *shape)
        assert np.abs(run(filters.gaussian_blur, planes, *shape) - expected).max() < 1
        found = run(filters.gaussian_blur, planes.astype(np.float32), *shape)
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_noise_is_standard_normal_and_independent():
    blank = np.zeros((3, 200, 200), np.float32)
    keys = np.random.default_rng(0).integers(0, 2**32, (2, 2))
    noise, other = (run(erasing.with_noise, blank, 0, 0, 200, 200, *key) for key in keys)
    shares = np.array([0.001, 0.02, 0.2, 0.4, 0.5, 0.6, 0.8, 0.98, 0.999])
    found = [(noise < NormalDist().inv_cdf(share)).mean() for share in shares]
    assert (np.abs(found - shares) < 4 * np.sqrt(shares * (1 - shares) / noise.size)).all()
    for neighbours in (other, *(np.roll(noise, 1, axis) for axis in range(3))):
        assert abs(np.corrcoef(noise.ravel(), neighbours.ravel())[0, 1]) < 0.015


def test_a_random_colour_is_one_normal_value_for_each_channel():
    blank = np.zeros((3, 2, 3), np.float32)
    found = np.array([run(erasing.with_colour, blank, 0, 1, 2, 2, key, 9) for key in range(999)])
    assert not found[..., 0].any()
    assert (found[..., 1:] == found[..., :1, 1:2]).all()
    np.testing.assert_allclose(np.cov(found[..., 0, 1].T), np.eye(3), atol=0.15)


@pytest.mark.parametrize("value", [7, (1, 2, 3)])
def test_erasing_fills_one_rectangle(value):
    white = np.full((20, 30, 3), 255, np.uint8)
    for planes in results(T.RandomErasing(1, value=value), 50, white):
        rows, columns = np.nonzero(planes[0] != 255)
        expected = white.copy()
        expected[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] = value
        assert np.array_equal(planes, planes_of(expected))


def test_nothing_is_erased_if_no_rectangle_fits():
    assert (results(T.RandomErasing(1, (1, 1)), 9) == PLANES).all()


STEPS = [
    T.RandomGrayscale(0.7),
    T.RandomSolarize(128, 0.7),
    T.RandomPosterize(3, 0.7),
    T.RandomInvert(0.7),
    T.RandomEqualize(0.7),
    T.RandomAutocontrast(0.7),
    T.RandomAdjustSharpness(2, 0.7),
    T.RandomErasing(0.7),
]


@pytest.mark.parametrize("step", STEPS, ids=str)
def test_a_step_acts_at_its_rate(step):
    dull = PIXELS // 2 + 64
    changed = (results(step, 400, dull) != planes_of(dull)).any(axis=(1, 2, 3))
    assert abs(changed.mean() - 0.7) < 0.08


ALL = [*STEPS, T.GaussianBlur(5), T.RandomPhotometricDistort()]


def test_other_fields_stay_and_a_pack_gives_the_same(tmp_path):
    mask, boxes = PIXELS[..., 0] // 64, [[1, 2, 3, 4]]
    data = [{"image": fb.Image(PIXELS), "mask": fb.Mask(mask), "boxes": fb.Boxes(boxes)}]
    steps = [*ALL, T.Grayscale()]
    batch = batch_of(fb.pack(data, tmp_path / "pack"), steps, 16, workers=2)
    np.testing.assert_equal(batch, batch_of(data, steps, 16, workers=0))
    assert batch["image"].shape == (16, 1, 20, 30)
    assert (batch["mask"] == mask).all()
    assert all(np.array_equal(each, boxes) for each in batch["boxes"])


def test_the_frames_of_a_clip_share_one_draw(tmp_path):
    (folder := tmp_path / "videos" / "class" / "video").mkdir(parents=True)
    for frame in range(3):
        Image.fromarray(PIXELS).save(folder / f"{frame}.png")
    pack = fb.pack(tmp_path / "videos", tmp_path / "pack", frames=True)
    steps = [T.CenterClip(3), *ALL, T.ToTensor(), T.RandomErasing(1, value="random")]
    clips, _ = batch_of(pack, steps, 8)
    assert clips.shape == (8, 3, 3, 20, 30)
    assert (clips == clips[:, :1]).all()
    assert len({clip.tobytes() for clip in clips}) == 8
    assert (clips.min(axis=(1, 2, 3, 4)) < 0).all()


def test_all_steps_take_one_grey_pixel():
    assert results([T.Grayscale(), *ALL, T.Grayscale(3)], 20, PIXELS[:1, :1]).shape == (20, 3, 1, 1)


def test_a_threshold_for_uint8_is_refused_on_floats():
    with pytest.raises(UsageError, match="Divide the threshold by 255"):
        results([T.ToTensor(), T.RandomSolarize(128, 1)])


def test_values_for_other_channels_are_refused():
    with pytest.raises(UsageError, match="3 channels"):
        results(T.RandomErasing(1, value=(1, 2)))


@pytest.mark.parametrize(
    ("step", "arguments"),
    [
        (T.Grayscale, {"num_output_channels": 2}),
        (T.RandomGrayscale, {"p": 2}),
        (T.RandomInvert, {"p": -1}),
        (T.RandomSolarize, {"threshold": "half"}),
        (T.RandomPosterize, {"bits": 9}),
        (T.RandomAdjustSharpness, {"sharpness_factor": -1}),
        (T.GaussianBlur, {"kernel_size": 4}),
        (T.GaussianBlur, {"kernel_size": (3, 3, 3)}),
        (T.GaussianBlur, {"sigma": 0, "kernel_size": 3}),
        (T.RandomPhotometricDistort, {"hue": (0, 0.6)}),
        (T.RandomErasing, {"value": "noise"}),
        (T.RandomErasing, {"value": ()}),
        (T.RandomErasing, {"ratio": (0, 1)}),
        (T.RandomErasing, {"scale": (0.5, 0.1)}),
    ],
)
def test_a_bad_argument_is_named(step, arguments):
    with pytest.raises(UsageError, match=f"{step.__name__}'s {next(iter(arguments))}"):
        step(**arguments)
