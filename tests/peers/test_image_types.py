"""A translation matches its original on Pillow images, on tensors and on torchvision's types."""

import numpy as np
import pytest
import torch
from PIL import Image

import forebay as fb
from forebay.transforms._entries import flatten

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv = pytest.importorskip("torchvision.tv_tensors")
Mode = v1.InterpolationMode

pytestmark = pytest.mark.filterwarnings("ignore:scale was set")

NOISE = np.random.default_rng(0).integers(0, 256, (48, 30, 3), np.uint8)
EDGES = (NOISE > 128) * np.uint8(255)
TENSOR = torch.from_numpy(EDGES).permute(2, 0, 1).contiguous()
MASK = tv.Mask(NOISE[..., 0])
IMAGES = {
    "Pillow": Image.fromarray(EDGES),
    "grey Pillow": Image.fromarray(EDGES[..., 0]),
    "tensor": TENSOR,
    "grey tensor": TENSOR[:1],
    "floats": TENSOR / 255,
    "Image": tv.Image(TENSOR),
    "Video": tv.Video(torch.stack([TENSOR, TENSOR])),
}
V1_IMAGES = [name for name in IMAGES if name not in ("Image", "Video")]


def first(data, transform):
    with fb.Loader(data, transform=transform, workers=0) as loader:
        assert "not translated" not in repr(loader)
        return [field[0] for field in next(iter(loader))]


def levels_off(found, expected):
    if isinstance(expected, Image.Image):
        expected = v1.functional.pil_to_tensor(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    off = (found.double() - expected.as_subclass(torch.Tensor)).abs().max().item()
    return off * 255 if found.is_floating_point() else off


def moves(library):
    """Lists of transforms, each with the grey levels by which rounding may change the result."""
    flip, turn = library.RandomHorizontalFlip(1), (33, 33)
    return [
        ([flip, library.Resize((12, 9), Mode.NEAREST)], 0),
        ([flip, library.Resize((72, 15), Mode.NEAREST_EXACT), library.CenterCrop(9)], 0),
        ([library.RandomApply([library.Resize((7, 41), Mode.NEAREST)], 1)], 0),
        ([library.Resize((31, 40), Mode.BICUBIC)], 2),
        ([library.Resize((70, 45), Mode.BICUBIC), flip], 2),
        ([library.RandomRotation(turn, Mode.BILINEAR, fill=99)], 1),
        ([library.RandomAffine(turn, None, (0.7, 0.7), None, Mode.BILINEAR, None)], 1),
    ]


@pytest.mark.parametrize("name", V1_IMAGES)
def test_v1_moves_each_type_of_image_in_its_own_way(name):
    for transforms, levels in moves(v1):
        compose = v1.Compose(transforms)
        found, _ = first([(IMAGES[name], 0)], compose)
        assert levels_off(found, compose(IMAGES[name])) <= levels, compose


@pytest.mark.parametrize("name", IMAGES)
def test_v2_moves_each_type_of_image_and_its_mask_in_their_own_ways(name):
    for transforms, levels in moves(v2):
        compose = v2.Compose(transforms)
        found, mask = first([(IMAGES[name], MASK)], compose)
        expected, expected_mask = compose(IMAGES[name], MASK)
        assert levels_off(found, expected) <= levels, compose
        if not hasattr(transforms[0], "degrees"):
            assert levels_off(mask, expected_mask) == 0, compose


@pytest.mark.parametrize("position", [0, 9], ids=["on tensors", "on Pillow images"])
def test_the_images_of_a_pack_have_the_type_that_their_place_implies(position, tmp_path):
    pack = fb.pack([(fb.Image(EDGES), fb.Mask(NOISE[..., 0]))], tmp_path / "pack")
    pad = v2.Pad(2, fill={tv.Image: 200, tv.Mask: 255, "others": 7})
    for transforms, levels in [*moves(v2)[:5], ([pad], 0)]:
        compose = v2.Compose([*transforms[:position], v2.ToImage(), *transforms[position:]])
        (found, mask), expected = first(pack, compose), compose(IMAGES["Pillow"], MASK)
        assert levels_off(found, expected[0]) <= levels, compose
        assert levels_off(mask, expected[1]) == 0, compose


@pytest.mark.parametrize("name", ["Pillow", "tensor", "Image", "Video"])
@pytest.mark.parametrize(
    "fill",
    [{tv.Image: 200, "others": 7}, {Image.Image: 50, tv.Mask: 255}, {tv.Video: 5, "others": 9}],
)
def test_a_fill_is_chosen_by_the_type_of_each_value(name, fill):
    pad = v2.Pad(2, fill)
    for transforms in ([pad, v2.ToImage()], [v2.ToImage(), pad], [v2.PILToTensor(), pad]):
        compose = v2.Compose(transforms)
        found, expected = first([(IMAGES[name], MASK)], compose), compose(IMAGES[name], MASK)
        assert list(map(levels_off, found, expected)) == [0, 0], compose


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge"])
@pytest.mark.parametrize("library", [v1, v2])
def test_a_crop_that_pads_twice_gives_the_originals_crops(library, mode):
    image = Image.fromarray(NOISE[:6, :7])
    crop = library.RandomCrop((12, 13), (1, 2, 3, 2), pad_if_needed=True, padding_mode=mode)
    compose = library.Compose([crop, library.PILToTensor()])
    torch.manual_seed(0)
    expected = {compose(image).numpy().tobytes() for _ in range(200)}
    with fb.Loader([(image, 0)] * 200, 200, transform=compose, workers=0) as loader:
        assert {each.numpy().tobytes() for each in next(iter(loader))[0]} == expected


@pytest.mark.parametrize(
    ("image", "transform"),
    [
        (TENSOR[:1], v1.Grayscale(3)),
        (IMAGES["Video"], v2.Grayscale()),
        (TENSOR, v2.ToDtype({tv.Image: torch.float32, "others": None}, scale=True)),
        (TENSOR / 60 - 2, v1.ColorJitter(hue=(0.21, 0.21))),
        (TENSOR[:1] / 60 - 2, v2.ColorJitter(saturation=(0.5, 0.5), hue=(0.21, 0.21))),
        (IMAGES["Image"], v2.Resize(9, antialias=None)),
        (tv.Image(TENSOR.double()), v2.RandomHorizontalFlip(1)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_unusual_tensor_gets_what_the_original_gives(image, transform):
    with fb.Loader([(image, 0)], transform=transform, workers=0) as loader:
        assert levels_off(next(iter(loader))[0][0], transform(image)) < 0.01


def test_a_transform_that_was_patched_is_not_translated(monkeypatch):
    replaced, hooked, stale = v1.RandomCrop(4), v2.CenterCrop(4), v2.RandomResizedCrop(4)
    replaced.get_params = lambda image, size: (0, 0, *size)
    hooked.register_forward_hook(lambda module, inputs, output: output // 2)
    stale.ratio = (1, 1)
    monkeypatch.setattr(v1.RandomInvert, "forward", lambda self, image: image)
    reasons = [
        entry.step.why_untranslated
        for entry in flatten([replaced, hooked, stale, v1.RandomInvert()])
    ]
    assert reasons == [
        "its method get_params was replaced",
        "it has a forward hook",
        "its ratio was changed after it was made",
        "its method forward was replaced",
    ]
