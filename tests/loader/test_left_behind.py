"""No field falls out of step with the others, and no step changes the data set."""

import numpy as np
import pytest
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.errors import UsageError

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 52, 3), np.uint8)
MASK = PIXELS[..., 0]
BOXES = np.float32([[1, 1, 6, 6], [44, 30, 50, 38]])
MIRROR = T.RandomHorizontalFlip(1)


def batch_of(data, transform, **options):
    with fb.Loader(data, 2, transform=transform, workers=0, output="numpy", **options) as loader:
        return next(iter(loader))


@pytest.fixture(params=["packed", "unpacked"])
def stored(request, tmp_path):
    return lambda data: fb.pack(data, tmp_path / "pack") if request.param == "packed" else data


def test_an_unmarked_pillow_mask_moves_unless_it_has_another_size():
    image, mask = Image.fromarray(PIXELS), Image.fromarray(MASK)
    assert np.array_equal(batch_of([(image, mask)], MIRROR)[1][0], MASK[:, ::-1])
    small = mask.crop((0, 0, 5, 5))
    assert np.array_equal(batch_of([(image, small)], MIRROR)[1][0], MASK[:5, :5])


@pytest.mark.parametrize("image", [PIXELS, Image.fromarray(PIXELS), np.float32(PIXELS)])
def test_a_plain_first_array_moves_with_its_mask(stored, image):
    x, y = batch_of(stored([(image, fb.Mask(MASK))] * 2), [T.RandomCrop(16), MIRROR])
    assert x.shape == (2, 3, 16, 16)
    assert np.array_equal(x[:, 0], y)


def test_boxes_move_with_an_image_of_floats(stored):
    batch = batch_of(stored([{"image": np.float32(PIXELS), "boxes": fb.Boxes(BOXES)}] * 2), MIRROR)
    assert np.array_equal(batch["image"][0, 0], MASK[:, ::-1])
    assert batch["boxes"][0][0].tolist() == [46, 1, 51, 6]


def test_a_function_that_resizes_only_the_image_is_named():
    with pytest.raises(UsageError, match="left its mask"):
        batch_of([(fb.Image(PIXELS), fb.Mask(MASK))] * 2, lambda x: x[:, :20])
    with pytest.raises(UsageError, match="left its flow"):
        batch_of([(fb.Image(PIXELS), fb.Flow(np.float32(PIXELS[..., :2])))], lambda x: x[:, :20])


def test_functions_that_work_in_place_leave_the_data_set_alone(tmp_path):
    def blacken(image):
        assert image.format == "PNG"
        image.paste(0, (0, 0, *image.size))
        return image

    def append(sample):
        sample["labels"].append(3)
        return sample

    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        assert not batch_of([(image, 0)], T.OnPIL(blacken))[0].any()
        assert np.array_equal(image, PIXELS)
    sample = {"image": fb.Image(PIXELS), "boxes": fb.Boxes(BOXES), "labels": [1, 2]}
    batch_of([sample], append)
    assert sample["labels"] == [1, 2]


def test_each_view_has_the_labels_of_its_own_boxes(stored):
    data = stored([(fb.Image(PIXELS), fb.Boxes(BOXES), np.array([1, 2]))] * 2)
    views = T.Views([], [T.CenterCrop(4)])
    _, _, (whole, middle) = batch_of(data, [views, T.SanitizeBoundingBoxes()])
    assert (whole[0].tolist(), middle[0].tolist()) == ([1, 2], [])


def test_what_follows_the_boxes_is_a_list_even_where_it_could_be_stacked(stored):
    data = stored([{"image": fb.Image(PIXELS), "boxes": fb.Boxes(BOXES), "kinds": [1, 2]}] * 2)
    step = T.SanitizeBoundingBoxes(labels_getter=lambda sample: sample["kinds"])
    assert isinstance(batch_of(data, step)["kinds"], list)
    assert [boxes.shape for boxes in batch_of(data, T.TenCrop(20))["boxes"]] == [(10, 2, 4)] * 2
    assert isinstance(batch_of(data, T.TenCrop(20))["boxes"], list)


def test_names_of_classes_stay_with_their_samples():
    sample = {"image": fb.Image(PIXELS), "boxes": fb.Boxes(BOXES), "labels": ["cat", "dog"]}
    assert batch_of([sample] * 2, MIRROR)["labels"] == [["cat", "dog"]] * 2


def test_an_empty_list_of_labels_has_the_dtype_of_the_others(stored):
    data = [(fb.Image(PIXELS), {"boxes": fb.Boxes(BOXES[:n]), "labels": [7] * n}) for n in (0, 2)]
    assert [each.dtype for each in batch_of(stored(data), MIRROR)[1]["labels"]] == [np.int64] * 2


def test_an_array_beside_a_mask_is_plain_if_no_step_needs_an_image_or_it_is_none(stored):
    floats = PIXELS.astype(np.float32)  # A pack would store uint8 RGB as an image.
    data = stored([(floats, fb.Mask(MASK)), (np.ones((3, 7)), fb.Mask(MASK))])
    for transform in (None, lambda x: x):
        assert np.array_equal(batch_of(data, transform)[0][0], floats)
    assert batch_of(data, T.CenterCrop(8))[0][1].shape == (3, 7)


def test_an_empty_batch_holds_no_sample_under_the_usual_collate_for_detection(stored):
    data = stored([(fb.Image(PIXELS), {"boxes": fb.Boxes(BOXES)})])
    options = {"collate": lambda samples: tuple(zip(*samples, strict=True)), "world_size": 2}
    assert batch_of(data, MIRROR, rank=1, **options) == ((), ())
