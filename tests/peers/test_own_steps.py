"""Users' own steps, and steps that do nothing, within pasted pipelines."""

import pytest
import torch
from PIL import Image

import forebay as fb

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv = pytest.importorskip("torchvision.tv_tensors")

FLIP = v2.RandomHorizontalFlip(1)
BOXES = tv.BoundingBoxes([[5.0, 6, 20, 9]], format="XYXY", canvas_size=(10, 100))
SAMPLE = Image.new("RGB", (100, 10)), {"boxes": BOXES}


class AnyInputs(torch.nn.Module):
    def forward(self, *inputs):
        return FLIP(*inputs)


class AsInTheReferences(v1.RandomHorizontalFlip):
    def forward(self, image, target=None):
        return FLIP(image, target)


class OnlyImages(v1.RandomHorizontalFlip):
    pass


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    "step",
    [
        AnyInputs(),
        AsInTheReferences(),
        lambda sample: FLIP(sample),
        v2.RandomApply([AnyInputs()], 1),
    ],
)
def test_an_own_step_in_a_v2_compose_gets_the_boxes(step, is_packed, tmp_path):
    data = fb.pack([SAMPLE], tmp_path / "pack") if is_packed else [SAMPLE]
    _, target = next(iter(fb.Loader(data, 1, transform=v2.Compose([v2.ToImage(), step]))))
    assert target["boxes"][0].tolist() == [[80, 6, 95, 9]]


def test_a_subclass_of_a_v1_step_cannot_leave_the_boxes_behind():
    with pytest.raises(fb.errors.UsageError, match="cannot move a sample's fields together"):
        next(iter(fb.Loader([SAMPLE], 1, transform=[OnlyImages(1)])))


def test_conversions_to_what_a_pack_gives_anyway_cost_nothing(packed):
    steps = [v2.ToImage(), v2.ToDtype(torch.uint8, scale=True), v2.RGB(), v2.Identity()]
    loader = fb.Loader(packed, 4, transform=v2.Compose([*steps, v2.CenterCrop(8)]))
    assert "runs in Python" not in repr(loader)
    plain = fb.Loader(packed, 4, transform=v2.CenterCrop(8))
    assert torch.equal(next(iter(loader))[0], next(iter(plain))[0])
    late = v2.Compose([v2.CenterCrop(8), v2.ToDtype(torch.float32, scale=True), steps[1]])
    assert next(iter(fb.Loader(packed, 4, transform=late)))[0].dtype == torch.uint8


def test_a_mean_in_grey_levels_is_refused(packed):
    with pytest.raises(fb.errors.UsageError, match="Divide its mean and std by 255"):
        fb.Loader(packed, 4, transform=v2.Normalize([127] * 3, [58] * 3))


def test_fills_that_differ_for_two_kinds_of_image_are_left_to_torchvision():
    pad = v2.Pad(1, fill={tv.Image: 200, Image.Image: 50})
    x, _ = next(iter(fb.Loader([(SAMPLE[0], 0)], 1, transform=v2.Compose([v2.ToImage(), pad]))))
    assert x[0, 0, 0, 0] == 200
