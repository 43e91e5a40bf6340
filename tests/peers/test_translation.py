"""A pasted pipeline gives what it gives in its own library, whatever the sample is."""

import numpy as np
import pytest
import torch
from making import flow_tree, picture
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.errors import UsageError

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
timm = pytest.importorskip("timm.data.transforms")


PIXELS = picture(37, 53)
RGB, TENSOR = Image.fromarray(PIXELS), torch.from_numpy(PIXELS).permute(2, 0, 1)
RGBA = Image.fromarray(np.dstack([PIXELS, PIXELS[::-1, :, 0]]))
NEAREST = v1.InterpolationMode.NEAREST
CASES = {
    "timm's ToTensor": (RGB, [timm.ToTensor()]),
    "RGBA": (RGBA, [v1.Resize(20), v1.ToTensor()]),
    "CMYK": (RGB.convert("CMYK"), [v1.ToTensor()]),
    "one bit": (RGB.convert("1"), [v1.ToTensor()]),
    "16 bits": (Image.fromarray(PIXELS[..., 0] * np.uint16(99)), [v1.PILToTensor()]),
    "palette": (RGB.quantize(8), [v1.Resize(20), v1.PILToTensor()]),
    "palette alone": (RGB.quantize(8), [v1.PILToTensor()]),
    "nearest on a tensor": (TENSOR, [v1.Resize((16, 20), NEAREST)]),
    "no antialiasing on a tensor": (TENSOR, [v1.Resize((16, 20), antialias=None)]),
    "Pillow's constant": (RGB, [v2.ToImage(), v2.Resize((16, 20), interpolation=0)]),
    "float64": (TENSOR.double(), [v1.Normalize(3, 2)]),
    "more channels than rows": (np.ones((5, 5, 20), "f4").cumsum(2), [v1.ToTensor()]),
    "int16": (PIXELS.astype("i2") * 3, [v1.ToTensor()]),
}


def first(samples, transform):
    with fb.Loader(samples, transform=transform, workers=0) as loader:
        return next(iter(loader))


@pytest.mark.parametrize("name", CASES)
def test_an_unusual_sample_gets_what_the_library_gives(name):
    sample, steps = CASES[name]
    compose = v1.Compose(steps)
    found, expected = first([(sample, 0)], compose)[0][0], compose(sample)
    assert found.dtype == expected.dtype
    assert np.array_equal(found, expected)


def test_interleaved_pixels_that_a_step_returns_in_a_dict_keep_their_channels():
    def to_numpy(sample):
        return {"image": sample["image"].permute(1, 2, 0).numpy()}

    found = first([{"image": fb.Image(PIXELS)}], [to_numpy, T.RandomHorizontalFlip(1)])
    assert torch.equal(found["image"][0], TENSOR.flip(2))


def test_a_step_that_does_not_know_flow_is_refused(tmp_path):
    flow_tree(tmp_path / "flow", {"a/1": 2})
    with pytest.raises(UsageError, match="flow"):
        first(fb.pack(tmp_path / "flow", tmp_path / "pack"), v2.ElasticTransform())
