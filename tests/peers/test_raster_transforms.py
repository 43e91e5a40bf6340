"""Rasters under pasted transforms of torchvision's v2."""

import numpy as np
import pytest
import torch

import forebay as fb

v2 = pytest.importorskip("torchvision.transforms.v2")


@pytest.fixture(params=["list", "pack"])
def load(request, tmp_path):
    def first_sample(sample, steps):
        data = fb.pack([sample], tmp_path / "pack") if request.param == "pack" else [sample]
        with fb.Loader(data, 1, transform=v2.Compose(steps)) as loader:
            return {name: value[0] for name, value in next(iter(loader)).items()}

    return first_sample


def scene(dtype, bands):
    values = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (12, 14, bands), dtype)
    return values, torch.from_numpy(values).permute(2, 0, 1)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16"])
@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("normalizes", [True, False])
def test_conversions_scale_as_torchvision_does(load, dtype, scale, normalizes):
    (values, tensor), (depth, _) = scene(dtype, 5), scene("int16", 1)
    steps = [v2.ToImage(), v2.CenterCrop(8), v2.ToDtype(torch.float32, scale=scale)]
    steps += [v2.Normalize([0.1, 0.2, 0.3, 0.4, 0.5], [0.5] * 5)] * normalizes
    got = load({"image": fb.Raster(values), "depth": fb.Raster(depth)}, steps)
    torch.testing.assert_close(got["image"], v2.Compose(steps)(tensor).as_subclass(torch.Tensor))
    np.testing.assert_array_equal(got["depth"][0].numpy(), depth[2:10, 3:11, 0], strict=True)


@pytest.mark.parametrize("has_photo", [True, False])
def test_untranslated_transforms_move_rasters_and_do_not_colour_them(load, has_photo):
    values, tensor = scene("uint8", 3)
    sample = {"image": (fb.Image if has_photo else fb.Raster)(values), "heat": fb.Raster(values)}
    got = load(sample, [v2.GaussianNoise(), v2.RandomOrder([v2.RandomHorizontalFlip(1)])])
    assert torch.equal(got["heat"], tensor.flip(2))
    assert torch.equal(got["image"], tensor.flip(2)) != has_photo


def test_an_untranslated_list_that_moves_and_colours_is_refused(load):
    steps = [v2.RandomOrder([v2.RandomHorizontalFlip(), v2.RandomInvert()])]
    with pytest.raises(fb.errors.UsageError, match=r"RandomInvert.* raster"):
        load({"image": fb.Raster(scene("uint8", 3)[0])}, steps)
