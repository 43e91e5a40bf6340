"""A user's function inside a pasted `Compose` gets what it gets in torchvision."""

import numpy as np
import pytest
import torch
from PIL import Image

import forebay as fb

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv = pytest.importorskip("torchvision.tv_tensors")

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 20, 3), np.uint8)
IMAGE = fb.Image(PIXELS)
FORMS = {
    "dict": ({"image": IMAGE, "caption": "noise"}, lambda batch: batch["image"]),
    "second item": (("noise", IMAGE), lambda batch: batch[1]),
    "nested": (({"image": IMAGE}, 3), lambda batch: batch[0]["image"]),
}


def to_grey(image):
    return image.convert("L")


def first_batch(data, transform):
    return next(iter(fb.Loader(data, 1, transform=transform, workers=0)))


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "recipe",
    [
        v1.Compose([v1.CenterCrop(8), to_grey, v1.ToTensor(), lambda x: x * 2]),
        v1.Compose([v1.RandomApply([to_grey], 1), v1.ToTensor()]),
        v1.Compose([to_grey, v1.functional.to_tensor]),
        v2.Compose([v2.CenterCrop(8), to_grey, v2.ToImage(), lambda x: x // 2]),
    ],
)
def test_a_function_for_images_gets_the_image_of_any_sample(recipe, form, is_packed, tmp_path):
    sample, image_of = FORMS[form]
    data = fb.pack([sample], tmp_path / "pack") if is_packed else [sample]
    assert torch.equal(image_of(first_batch(data, recipe))[0], recipe(Image.fromarray(PIXELS)))


@pytest.mark.parametrize("compose", [v1.Compose, v2.Compose])
def test_a_function_for_dicts_gets_the_dict(compose):
    recipe = compose([lambda sample: sample | {"caption": sample["caption"].upper()}])
    assert first_batch([FORMS["dict"][0]], recipe)["caption"] == ["NOISE"]


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_function_of_image_and_mask_gets_a_pillow_image_before_to_image(is_packed, tmp_path):
    data = [(Image.fromarray(PIXELS), tv.Mask(PIXELS[..., 0]))]
    recipe = v2.Compose([lambda image, mask: (to_grey(image), mask), v2.ToImage()])
    x, _ = first_batch(fb.pack(data, tmp_path / "pack") if is_packed else data, recipe)
    assert np.array_equal(x[0, 0], to_grey(data[0][0]))


def test_an_untranslated_transform_leaves_no_field_behind():
    flip = v2.RandomOrder([v2.RandomHorizontalFlip(1)])
    for transform in (flip, v2.ElasticTransform()):
        with pytest.raises(fb.errors.UsageError, match=r"item 1 .*behind"):
            first_batch([(Image.fromarray(PIXELS), PIXELS[..., 0])], transform)
    with pytest.raises(fb.errors.UsageError, match="would not swap"):
        first_batch([(IMAGE, fb.Keypoints([[[1, 2], [3, 4]]], flip_pairs=[(0, 1)]))], flip)


@pytest.mark.parametrize("before", [[], [v2.CenterCrop(12)], [v2.ToImage()]])
def test_a_plain_tensor_beside_a_mask_stays_plain_until_to_image(before):
    sample = torch.from_numpy(PIXELS).permute(2, 0, 1), tv.Mask(PIXELS[..., 0])
    turn = v2.RandomRotation((45, 45), fill={tv.Image: 200, "others": 7})
    recipe = v2.Compose([*before, turn])
    for found, expected in zip(first_batch([sample], recipe), recipe(*sample), strict=True):
        assert torch.equal(found[0], expected)


@pytest.mark.parametrize("turn", [-0.0391, 0.0977, 0.25])
def test_hue_differs_from_pillows_by_its_rounding_to_hsv(turn):
    colours = np.stack(np.meshgrid(*[np.arange(0, 256, 5)] * 3), axis=-1).reshape(52, -1, 3)
    image = Image.fromarray(np.uint8(colours))
    recipe = v1.Compose([v1.ColorJitter(hue=(turn, turn)), v1.PILToTensor()])
    assert (first_batch([(image, 0)], recipe)[0][0].int() - recipe(image)).abs().max() <= 18
