import numpy as np
import pytest
from making import picture

import forebay as fb
from forebay import transforms as T
from forebay.errors import UsageError

PIXELS = picture(20, 30)
PLANES = PIXELS.transpose(2, 0, 1)
DATA = [{"image": fb.Image(PIXELS), "boxes": fb.Boxes([[1, 2, 3, 4]])}]
MIRROR, TURN = T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return fb.pack(DATA, tmp_path_factory.mktemp("choices") / "pack")


def batch_of(data, transform, size=400, **options):
    with fb.Loader(
        data, size, transform=transform, epoch_size=size, output="numpy", **options
    ) as loader:
        return next(iter(loader))


def test_a_choice_takes_each_list_at_its_rate_and_moves_all_fields(pack):
    choice = T.RandomChoice([MIRROR, [T.RandomApply([TURN], 0.5), T.CenterCrop((20, 28))]], [1, 3])
    batch = batch_of(pack, choice)
    np.testing.assert_equal(batch, batch_of(DATA, choice, workers=0))
    expected = {
        (27, 2, 29, 4): (PLANES[..., ::-1], 100),
        (0, 2, 2, 4): (PLANES[..., 1:29], 150),
        (0, 16, 2, 18): (PLANES[:, ::-1, 1:29], 150),
    }
    boxes = [tuple(each[0]) for each in batch["boxes"]]
    for box, image in zip(boxes, batch["image"], strict=True):
        assert np.array_equal(image, expected[box][0])
    assert all(abs(boxes.count(box) - count) < 35 for box, (_, count) in expected.items())


def test_a_choice_with_a_callable_repeats_and_chooses_as_one_without(pack):
    plain = batch_of(pack, [T.RandomApply([MIRROR], 0.3), T.ToTensor()], 60)
    for workers in (0, 2):
        steps = [T.RandomApply([MIRROR, lambda sample: sample], 0.3), T.ToTensor()]
        np.testing.assert_equal(batch_of(pack, steps, 60, workers=workers), plain)


def test_a_choice_of_one_size_still_writes_into_the_batch(packed):
    choice = T.RandomChoice([T.RandomResizedCrop(8), [T.Resize(9), T.CenterCrop(8)]])
    assert "of 3×8×8 uint8" in repr(fb.Loader(packed, transform=choice))


@pytest.mark.parametrize(
    "make",
    [
        lambda: T.RandomApply([T.ToTensor()]),
        lambda: T.RandomApply([T.SanitizeBoundingBoxes()]),
        lambda: T.RandomApply([T.Views([])]),
        lambda: T.RandomChoice([]),
        lambda: T.RandomChoice([MIRROR, TURN], [1]),
        lambda: T.RandomChoice([MIRROR, T.MixUp()]),
        lambda: [T.MixUp(), MIRROR],
    ],
)
def test_what_cannot_be_chosen_is_refused_at_once(make):
    with pytest.raises(UsageError):
        fb.Loader(DATA, transform=make())
