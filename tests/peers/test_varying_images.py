"""Pasted transforms run after the crop of `buckets=`, and before the padding of `pad=`."""

import numpy as np
import pytest
import torch
from making import encoded, picture

import forebay as fb

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")

SIZES = [(64, 70), (50, 96), (90, 48), (48, 75)]


@pytest.mark.parametrize("library", [v1, v2])
def test_a_pasted_list_follows_the_bucket(library, tmp_path):
    data = fb.pack([(fb.Image(encoded(picture(*size))), 0) for size in SIZES], tmp_path / "d.fb")
    steps = [library.RandomHorizontalFlip(1), library.Lambda(lambda x: x), library.PILToTensor()]
    options = {"buckets": [(32, 32), (24, 40), (40, 24)], "shuffle": True}
    pasted = fb.Loader(data, 2, transform=library.Compose(steps), **options)
    for (x, _), (plain, _) in zip(pasted, fb.Loader(data, 2, **options), strict=True):
        assert torch.equal(x, plain.flip(-1))


@pytest.mark.parametrize(("fill", "expected"), [(0, 255), ({tv_tensors.Mask: 7, "others": 0}, 7)])
def test_torchvision_samples_are_padded(fill, expected):
    images = [tv_tensors.Image(np.moveaxis(picture(*size), 2, 0)) for size in SIZES]
    samples = [(image, tv_tensors.Mask(image[:1] % 3)) for image in images]
    ((x, masks),) = fb.Loader(samples, 4, transform=v2.Pad(0, fill=fill), pad=32)
    for row, ((image, mask), (height, width)) in enumerate(zip(samples, SIZES, strict=True)):
        margins = 0, 96 - width, 0, 96 - height
        assert torch.equal(x[row], torch.nn.functional.pad(image, margins))
        assert torch.equal(masks[row], torch.nn.functional.pad(mask, margins, value=expected))
