"""Fused resizes take the pixels that Pillow takes when it runs one transform at a time."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import forebay as fb
from forebay import transforms as T

NOISE = np.random.default_rng(0).integers(0, 256, (24, 36, 3), np.uint8)
ACROSS, DOWN = T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)


def first(data, transform):
    with fb.Loader(data, transform=transform, output="numpy", workers=0) as loader:
        return next(iter(loader))


def in_pillow(pixels, transforms):
    """Every resize takes the nearest pixels."""
    image = Image.fromarray(pixels)
    for transform in transforms:
        if isinstance(transform, T.Resize):
            image = image.resize(transform.size[::-1], Image.Resampling.NEAREST)
        elif isinstance(transform, T.CenterCrop):
            (height, width), (wide, high) = transform.size, image.size
            left, top = (wide - width) // 2, (high - height) // 2
            image = image.crop((left, top, left + width, top + height))
        else:
            image = ImageOps.mirror(image) if transform is ACROSS else ImageOps.flip(image)
    return np.array(image)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_flips_around_a_resize_take_pillows_nearest_pixels(interpolation, is_packed, tmp_path):
    mask = np.ascontiguousarray(NOISE[..., 0])
    data = [{"image": fb.Image(NOISE), "mask": fb.Mask(mask)}]
    data = fb.pack(data, tmp_path / "pack") if is_packed else data
    smaller, larger = T.Resize((12, 6), interpolation), T.Resize((36, 54), interpolation)
    for transforms in (
        [ACROSS, smaller],
        [DOWN, larger, ACROSS],
        [ACROSS, ACROSS, smaller],
        [ACROSS, DOWN, T.CenterCrop((20, 24)), smaller, ACROSS, T.CenterCrop((8, 4))],
        [larger, DOWN, smaller],
    ):
        batch = first(data, transforms)
        assert np.array_equal(batch["mask"][0], in_pillow(mask, transforms))
        if interpolation == "nearest":
            found = batch["image"][0].transpose(1, 2, 0)
            assert np.array_equal(found, in_pillow(NOISE, transforms))


@pytest.mark.parametrize("size", [(50, 60), (17, 20), (9, 40)])
def test_a_bicubic_resize_of_a_grey_image_is_clipped_as_a_colour_one_is(size):
    edges = (NOISE[..., 0] > 128) * np.uint8(255)
    transforms = [T.Resize(size, "bicubic"), ACROSS, T.CenterCrop((12, 14))]
    grey = first([(Image.fromarray(edges), 0)], transforms)[0][0, 0]
    colour = first([(np.dstack([edges] * 3), 0)], transforms)[0][0, 0]
    assert np.abs(grey - colour.astype(int)).max() <= 1
