"""Each step beside torchvision's v2 with the same parameters, for every role."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from making import geometric_steps, picture
from PIL import Image
from reference import check_step, torchvision_sample

import forebay as fb
from forebay import transforms as T

v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")


@pytest.mark.parametrize(
    ("step", "levels"),
    [
        (T.Resize((31, 50)), 1),
        (T.Resize(90, "bicubic"), 2),
        (T.CenterCrop((30, 70)), 0),
        (T.RandomCrop(40, 6, fill={fb.Image: (1, 2, 3), fb.Mask: 255}), 0),
        (T.RandomResizedCrop(33), 1),
        (T.RandomHorizontalFlip(), 0),
        (T.RandomVerticalFlip(), 0),
    ],
    ids=str,
)
def test_a_crop_is_torchvisions(step, levels):
    check_step([step], levels)


@settings(max_examples=60)
@given(st.lists(geometric_steps, min_size=1, max_size=4), st.integers(0, 99))
def test_any_list_of_geometric_steps_is_torchvisions(steps, seed):
    check_step(steps, None, seed=seed, count=1)


@pytest.mark.parametrize("packed", [False, True])
def test_a_pasted_detection_pipeline_gives_torchvisions_sample(packed, tmp_path):
    sample = torchvision_sample()
    sample = sample.pop("image"), sample | {"labels": torch.tensor([7, 8, 9])}
    compose = v2.Compose(
        [
            v2.ToImage(),
            v2.CenterCrop((20, 24)),
            v2.RandomVerticalFlip(1),
            v2.SanitizeBoundingBoxes(),
            v2.ToDtype(
                {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None},
                True,
            ),
        ]
    )
    del sample[1]["points"]
    data = fb.pack([sample], tmp_path / "pack") if packed else [sample]
    with fb.Loader(data, transform=compose) as loader:
        assert all(
            " slow" not in line for line in repr(loader).split("transforms:\n")[1].splitlines()
        )
        (x, target), (image, expected) = next(iter(loader)), compose(*sample)
    assert 0 < len(expected["labels"]) < 3
    torch.testing.assert_close(x[0], image.as_subclass(torch.Tensor))
    for name, value in expected.items():
        torch.testing.assert_close(target[name][0], value.as_subclass(torch.Tensor))


def test_an_untranslated_step_of_v2_moves_our_marks():
    data = [{"image": fb.Image(picture(20, 30)), "boxes": fb.Boxes([[1, 2, 3, 4]], "xywh")}]

    class Mirror(v2.RandomHorizontalFlip):
        pass

    batch = next(iter(fb.Loader(data, transform=[Mirror(1), T.RandomVerticalFlip(1)])))
    assert batch["boxes"][0].tolist() == [[26, 14, 3, 4]]
    assert np.array_equal(batch["image"][0].permute(1, 2, 0), picture(20, 30)[::-1, ::-1])


def test_torchvisions_own_collate_gets_its_own_marks():
    sample = Image.fromarray(picture(9, 9)), {"boxes": torchvision_sample()["boxes"]}
    sample[1]["boxes"].canvas_size = 9, 9
    (found,) = next(iter(fb.Loader([sample], collate=list)))
    assert found[0] is sample[0]
    assert isinstance(found[1]["boxes"], tv_tensors.BoundingBoxes)
