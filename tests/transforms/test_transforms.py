import colorsys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from making import encoded, picture, pillow, write_files
from PIL import Image, ImageEnhance, ImageOps

import forebay as fb
from forebay import transforms as T
from forebay.errors import DataError, UsageError

FILE = encoded(picture(101, 150), quality=95)
PIXELS = pillow(FILE)


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    root = tmp_path_factory.mktemp("one")
    return fb.pack(write_files(root / "source", {"a.jpg": FILE}), root / "pack")


def draws(data, transform, count=1, **options):
    """`count` results for the same image, each H×W×C."""
    with fb.Loader(
        data, count, transform=transform, epoch_size=count, output="numpy", workers=0, **options
    ) as loader:
        return next(iter(loader))[0].transpose(0, 2, 3, 1)


def in_pillow(image, step):
    width, height = image.size
    if isinstance(step, T.RandomHorizontalFlip):
        return ImageOps.mirror(image)
    if isinstance(step, T.Resize):
        short = min(image.size)
        size = (
            step.size
            if isinstance(step.size, tuple)
            else (step.size * height // short, step.size * width // short)
        )
        return image.resize(size[::-1], Image.Resampling.BILINEAR)
    top, left = (
        round((have - want) / 2) if have >= want else -((want - have) // 2)
        for have, want in zip((height, width), step.size, strict=True)
    )
    return image.crop((left, top, left + step.size[1], top + step.size[0]))


sides = st.integers(8, 170)
steps = st.one_of(
    st.builds(T.Resize, sides | st.tuples(sides, sides)),
    st.builds(T.CenterCrop, st.tuples(sides, sides)),
    st.just(T.RandomHorizontalFlip(1)),
)


@settings(max_examples=200)
@given(transform=st.lists(steps, max_size=5))
def test_a_fused_list_is_within_a_level_a_resize_of_its_steps_in_pillow(one, transform):
    image = Image.fromarray(PIXELS)
    for step in transform:
        image = in_pillow(image, step)
    resizes = sum(isinstance(step, T.Resize) for step in transform)
    (found,) = draws(one, transform)
    assert found.shape == np.shape(image)
    assert np.abs(found - np.array(image, int)).max() <= resizes
    if transform:
        assert np.array_equal(found, draws([(PIXELS, 0)], transform)[0])


def test_max_size_caps_the_long_side(one):
    assert draws(one, T.Resize(80, max_size=100)).shape == (1, 67, 100, 3)


def coordinates(height, width):
    """An image whose red and green are each pixel's row and column."""
    return np.dstack([*np.indices((height, width)), np.full((height, width), 9)]).astype(np.uint8)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_a_random_crop_is_any_window_of_the_padded_image(mode):
    image = coordinates(6, 7)
    fill = {"constant_values": 200} if mode == "constant" else {}
    padded = np.pad(image, ((2, 4), (1, 3), (0, 0)), mode, **fill)[:, ::-1]
    windows = np.lib.stride_tricks.sliding_window_view(padded, (9, 8, 3)).reshape(-1, 9, 8, 3)
    transform = [
        T.RandomCrop((9, 8), (1, 2, 3, 4), fill=200, padding_mode=mode),
        T.RandomHorizontalFlip(1),
    ]
    found = draws([(image, 0)], transform, 300)
    assert {crop.tobytes() for crop in found} == {window.tobytes() for window in windows}


def test_an_image_that_is_too_small_to_crop_is_named_or_padded(one):
    with pytest.raises(DataError, match=r"a.jpg .* \(101, 150\), too small"):
        draws(one, T.RandomCrop(120))
    assert draws(one, T.RandomCrop(120, pad_if_needed=True)).shape == (1, 120, 120, 3)


def test_random_resized_crops_have_the_given_areas_ratios_and_places():
    found = draws([(coordinates(200, 250), 0)], T.RandomResizedCrop(256, (0.2, 0.5), (0.5, 1)), 300)
    first, last = found[:, 0, 0, :2].astype(int), found[:, -1, -1, :2].astype(int)
    heights, widths = (last - first + 1).T
    areas, ratios = heights * widths / 50_000, widths / heights
    assert areas.min() == pytest.approx(0.2, abs=0.01)
    assert areas.max() == pytest.approx(0.5, abs=0.01)
    assert (ratios.min(), ratios.max()) == pytest.approx((0.5, 1), abs=0.03)
    assert (*first.min(0), *last.max(0)) == pytest.approx((0, 0, 199, 249), abs=2)


def test_where_no_attempt_fits_the_middle_is_taken():
    (found,) = draws([(coordinates(10, 250), 0)], T.RandomResizedCrop((10, 13), (0.9, 1)))
    assert np.array_equal(found, coordinates(10, 250)[:, 118:131])


def test_a_flip_happens_at_its_rate(one):
    found = draws(one, T.RandomHorizontalFlip(0.25), 400)
    mirrored = sum(np.array_equal(image, PIXELS[:, ::-1]) for image in found)
    assert mirrored + sum(np.array_equal(image, PIXELS) for image in found) == 400
    assert 70 < mirrored < 130


@pytest.mark.parametrize("before", [[], [T.ToTensor()], [T.ToTensor(), lambda x: x]])
def test_normalize_is_torchs_arithmetic(one, before):
    mean, deviation = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.25])
    (found,) = draws(one, [*before, T.Normalize(mean.tolist(), deviation.tolist())])
    assert np.array_equal(found, (torch.tensor(PIXELS) / 255 - mean) / deviation)


def test_geometry_after_to_tensor_works_on_floats(one):
    (floats,), (integers,) = draws(one, [T.ToTensor(), T.Resize(40)]), draws(one, T.Resize(40))
    assert floats.dtype == np.float32
    assert np.abs(floats * 255 - integers).max() < 0.51


@pytest.mark.parametrize("factor", [0.3, 1.6])
@pytest.mark.parametrize(
    ("name", "enhancer"),
    [
        ("brightness", ImageEnhance.Brightness),
        ("contrast", ImageEnhance.Contrast),
        ("saturation", ImageEnhance.Color),
    ],
)
def test_colour_jitter_is_pillows(one, name, enhancer, factor):
    (found,) = draws(one, T.ColorJitter(**{name: (factor, factor)}))
    assert (
        np.abs(found - np.array(enhancer(Image.fromarray(PIXELS)).enhance(factor), int)).max() <= 1
    )


@pytest.mark.parametrize("turn", [-0.4, 0.1])
def test_hue_turns_the_colour_wheel(one, turn):
    (found,) = draws(one, T.ColorJitter(hue=(turn, turn)))
    for before, after in zip(PIXELS.reshape(-1, 3)[::37], found.reshape(-1, 3)[::37], strict=True):
        hue, saturation, value = colorsys.rgb_to_hsv(*before.astype(float))
        assert after == pytest.approx(
            colorsys.hsv_to_rgb((hue + turn) % 1, saturation, value), abs=0.51
        )


def test_callables_get_a_tensor_and_may_stand_anywhere(one):
    def negate(x):
        assert (type(x), x.shape, x.dtype) == (torch.Tensor, (3, 101, 150), torch.uint8)
        return 255 - x

    (found,) = draws(one, [negate, T.RandomHorizontalFlip(1), T.OnPIL(ImageOps.flip), T.ToTensor()])
    assert np.array_equal(found, (255 - PIXELS)[::-1, ::-1] / np.float32(255))


def test_each_callable_gets_its_own_generator_for_each_sample(one):
    def stamp(x, rng):
        return torch.cat(
            [x[:, :1, :1].double(), torch.tensor([[[rng.random()]]], dtype=torch.double)]
        )

    found = draws(one, [stamp, stamp], 50)[..., 3:]
    assert len(np.unique(found)) == 100
    assert np.array_equal(found, draws(one, [stamp, stamp], 50)[..., 3:])


@pytest.mark.parametrize(
    "make",
    [
        lambda: T.Resize(0),
        lambda: T.Resize((1, 2, 3)),
        lambda: T.Resize(8, "lanczos"),
        lambda: T.Resize(8, antialias=False),
        lambda: T.CenterCrop(2.5),
        lambda: T.RandomResizedCrop(8, scale=(1, 0.5)),
        lambda: T.RandomCrop(8, padding_mode="wrap"),
        lambda: T.RandomHorizontalFlip(2),
        lambda: T.Normalize(0, 0),
        lambda: T.ColorJitter(hue=0.7),
        lambda: fb.Loader([1], transform=[T.ToTensor]),
        lambda: fb.Loader([1], transform="flip"),
    ],
)
def test_wrong_arguments_raise_at_once(make):
    with pytest.raises(UsageError):
        make()
