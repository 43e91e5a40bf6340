"""These need torchvision, and so the peers' environment: `make test-peers`."""

import runpy
import sys

import numpy as np
import pytest
import torch
from making import ROOT, picture

import forebay as fb
from forebay.errors import UsageError

torchvision = pytest.importorskip("torchvision")
v1, v2 = torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")
Mode = v1.InterpolationMode
MEAN, STD = [0.4, 0.5, 0.6], [0.25, 0.5, 1]


def both(packed, folder, transform):
    """Our first batch, torchvision's, and our plan."""
    with fb.Loader(packed, 6, transform=transform) as loader:
        theirs = torchvision.datasets.ImageFolder(folder, transform)
        return next(iter(loader))[0], torch.stack([theirs[at][0] for at in range(6)]), repr(loader)


PIPELINES = {
    "v1": lambda mode: [
        v1.Resize(40, mode),
        v1.CenterCrop(32),
        v1.RandomHorizontalFlip(1),
        v1.ToTensor(),
        v1.Normalize(MEAN, STD),
    ],
    "v2": lambda mode: [
        v2.Resize((30, 28), mode),
        v2.RandomCrop((36, 32), (1, 2, 3, 4), fill=9),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
    ],
}


@pytest.mark.parametrize("version", PIPELINES)
@pytest.mark.parametrize(
    ("mode", "levels"), [(Mode.BILINEAR, 1), (Mode.BICUBIC, 2), (Mode.NEAREST, 0)]
)
def test_a_pasted_pipeline_gets_the_fast_path_and_its_own_pixels(
    version, mode, levels, packed, folder
):
    compose = (v1 if version == "v1" else v2).Compose(PIPELINES[version](mode))
    ours, theirs, plan = both(packed, folder, compose)
    assert "×32 float32" in plan
    assert ((ours - theirs) * torch.tensor(STD)[:, None, None] * 255).abs().max() < levels + 0.01


@pytest.mark.parametrize(
    "steps",
    [
        [v1.Resize((20, 20), Mode.LANCZOS), v1.ToTensor()],
        [v1.CenterCrop(50), v1.PILToTensor(), v1.Resize(20, antialias=False)],
        [v1.CenterCrop((50, 41)), v1.PILToTensor(), v1.RandomRotation((90, 90))],
        [v2.CenterCrop(50), v2.ToImage(), v2.ToDtype(torch.float32)],
        [
            v1.CenterCrop(50),
            v1.Lambda(lambda image: image.rotate(9)),
            v1.Grayscale(3),
            v1.ToTensor(),
        ],
        [
            v1.CenterCrop(50),
            v1.ToTensor(),
            v1.ToPILImage(),
            v1.RandomVerticalFlip(1),
            v1.PILToTensor(),
        ],
    ],
    ids=["lanczos", "no antialias", "quarter turn", "no scaling", "on Pillow", "back to Pillow"],
)
def test_a_step_that_ours_would_do_differently_runs_as_it_is(steps, packed, folder):
    ours, theirs, _ = both(packed, folder, v1.Compose(steps))
    assert torch.equal(ours, theirs)


class TwoViews:
    def __call__(self, image):
        return torch.stack([v1.functional.to_tensor(view) for view in (image, image.rotate(90))])


PICTURES = torchvision.tv_tensors.Image
AS_THEY_ARE = {
    "functional": v1.Compose([v1.CenterCrop(40), v1.functional.to_tensor, v1.Normalize(MEAN, STD)]),
    "own tensor": v1.Compose(
        [v1.CenterCrop(40), lambda image: torch.from_numpy(np.array(image)).permute(2, 0, 1)]
    ),
    "numpy": v1.Compose(
        [v1.CenterCrop(40), np.array, lambda a: a[..., ::-1].copy(), v1.ToTensor()]
    ),
    "five crops": v1.Compose(
        [v1.FiveCrop(9), lambda crops: torch.stack(list(map(v1.PILToTensor(), crops)))]
    ),
    "wrapper": v1.Compose([v1.CenterCrop(40), TwoViews()]),
    "hsv": v1.Compose([lambda image: image.convert("HSV"), v1.CenterCrop(40), v1.ToTensor()]),
    "hsv and back": v1.Compose(
        [lambda x: x.convert("HSV"), v1.CenterCrop(40), lambda x: x.convert("RGB"), v1.ToTensor()]
    ),
    "one bit": v1.Compose([v1.CenterCrop(40), lambda image: image.convert("1"), v1.ToTensor()]),
    "dtype by type": v2.Compose(
        [v2.ToImage(), v2.CenterCrop(40), v2.ToDtype({PICTURES: torch.float32}, scale=True)]
    ),
    "fill by type": v2.Compose([v2.ToImage(), v2.CenterCrop(40), v2.Pad(2, {PICTURES: 200})]),
    "bfloat16": v2.Compose(
        [v2.CenterCrop(40), v2.ToImage(), v2.ToDtype(torch.bfloat16, True), v2.Normalize(MEAN, STD)]
    ),
}


@pytest.mark.parametrize("name", AS_THEY_ARE)
def test_each_step_gets_what_it_would_in_torchvision(name, packed, folder):
    ours, theirs, _ = both(packed, folder, AS_THEY_ARE[name])
    torch.testing.assert_close(ours, theirs.as_subclass(torch.Tensor))


def test_a_pipeline_for_tensors_gets_tensors():
    data = [(torch.ones(3, 9, 9, dtype=torch.uint8), 0)]
    for module in (v1, v2):
        transform = module.Compose([module.CenterCrop(5), lambda x: x.add(1)])
        assert next(iter(fb.Loader(data, transform=transform)))[0].unique().tolist() == [2]
    x = torch.from_numpy(picture(30, 41)).permute(2, 0, 1)
    nearest = v2.Compose([v2.Resize((16, 16), Mode.NEAREST)])
    assert torch.equal(next(iter(fb.Loader([(x, 0)], transform=nearest)))[0][0], nearest(x))


def test_masks_and_boxes_are_never_left_behind():
    pixels, wrappers = picture(20, 30), torchvision.tv_tensors
    marked = [(fb.Image(pixels), fb.Mask(np.ascontiguousarray(pixels[..., 0])))]
    with pytest.raises(UsageError, match="together"):
        next(iter(fb.Loader([marked[0][:1] * 2], transform=v1.ElasticTransform(sigma=1.0))))
    x, mask = next(iter(fb.Loader(marked, transform=torch.nn.Sequential(v2.RandomVerticalFlip(1)))))
    assert torch.equal(x[:, 0], mask)
    assert np.array_equal(mask[0], pixels[::-1, :, 0])
    theirs = [(wrappers.Image(x[0]), {"masks": wrappers.Mask(mask)})]
    flipped, target = next(iter(fb.Loader(theirs, transform=v2.RandomHorizontalFlip(1))))
    assert torch.equal(target["masks"][0], mask.flip(-1))
    assert torch.equal(flipped, x.flip(-1))


def test_other_steps_run_after_the_fused_crop(packed):
    timm = pytest.importorskip("timm.data")
    steps = [
        v1.RandomResizedCrop(32),
        v1.RandomHorizontalFlip(),
        v1.AugMix(),
        v1.ToTensor(),
        v1.RandomErasing(1),
    ]
    theirs = timm.create_transform(
        32, is_training=True, auto_augment="augmix-m3", interpolation="bicubic", re_prob=1
    )
    for transform in (v1.Compose(steps), theirs):
        with fb.Loader(packed, 8, transform=transform) as loader:
            assert "RandomResizedCrop + RandomHorizontalFlip, AugMix" in repr(loader)
            assert next(iter(loader))[0].shape == (8, 3, 32, 32)


def test_ten_crops_equal_torchvisions(packed, folder):
    image = torchvision.datasets.ImageFolder(folder)[0][0]
    expected = torch.stack(list(map(v1.PILToTensor(), v1.TenCrop((31, 40))(image))))
    assert torch.equal(
        next(iter(fb.Loader(packed, transform=v1.TenCrop((31, 40)))))[0][0], expected
    )
    with pytest.raises(UsageError, match="vertical_flip"):
        fb.Loader(packed, transform=v1.TenCrop(8, vertical_flip=True))


def test_v2s_own_geometry_moves_masks_too_and_v1s_is_refused():
    pixels = picture(20, 30)
    data = [{"image": fb.Image(pixels), "mask": fb.Mask(np.ascontiguousarray(pixels[..., 0]))}] * 4
    steps = [v2.ElasticTransform(sigma=1, interpolation=Mode.NEAREST), v2.RandomCrop(9)]
    batch = next(iter(fb.Loader(data, 4, transform=v2.Compose(steps))))
    assert torch.equal(batch["image"][:, 0], batch["mask"])
    with pytest.raises(UsageError, match="Use v2"):
        next(
            iter(
                fb.Loader(
                    data, transform=v1.Compose([v1.ElasticTransform(sigma=1.0), v1.ToTensor()])
                )
            )
        )


def test_the_plain_loop_runs(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", str(folder)])
    runpy.run_path(str(ROOT / "examples/imagenet_loop.py"), run_name="__main__")
    assert "epoch 1 [2/2] loss" in capsys.readouterr().out
