"""`pad=` gives what `np.pad` makes of the batches that come without it."""

import numpy as np
import pytest
import torch
from making import encoded, picture, write_files
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.errors import BudgetError, UsageError

SIZES = [(40, 70), (50, 30), (33, 33), (16, 64), (20, 21)]


def scene(number):
    size, rng = SIZES[number], np.random.default_rng(number)
    return {
        "image": fb.Image(picture(*size, seed=number)),
        "mask": fb.Mask(rng.integers(0, 5, size, np.uint8)),
        "masks": fb.Mask(rng.integers(0, 2, (number, *size), np.uint8)),
        "boxes": fb.Boxes(np.tile(np.float32([2, 3, 12, 14]), (number, 1))),
        "flow": fb.Flow(rng.random((*size, 2), np.float32)),
        "depth": rng.random(size, np.float32),
        "caption": f"scene {number}",
    }


SCENES = list(map(scene, range(len(SIZES))))


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return fb.pack(SCENES, tmp_path_factory.mktemp("padding") / "scenes.fb")


def batches(data, batch_size=3, **options):
    with fb.Loader(data, batch_size, output="numpy", **options) as loader:
        return list(loader)


def check_padded(padded, arrays, multiple, fill=0):
    sides = [-(-max(a.shape[axis] for a in arrays) // multiple) * multiple for axis in (-2, -1)]
    for ours, array in zip(padded, arrays, strict=True):
        after = [0] * (array.ndim - 2) + list(np.subtract(sides, array.shape[-2:]))
        expected = np.pad(array, [(0, extra) for extra in after], constant_values=fill)
        np.testing.assert_array_equal(ours, expected, strict=True)


def darken(sample):
    return sample | {"image": sample["image"] // 2}


@pytest.mark.parametrize("is_packed", [True, False])
@pytest.mark.parametrize(
    ("transform", "multiple"),
    [
        (None, 32),
        ([T.RandomShortestSize([24, 40]), T.RandomHorizontalFlip(), T.Normalize(0.5, 0.2)], 1),
        (T.Resize((20, 30)), 16),
        (darken, 7),
    ],
)
def test_every_field_is_padded(scenes, is_packed, transform, multiple):
    data, options = scenes if is_packed else SCENES, {"transform": transform, "shuffle": True}
    pairs = batches(data, pad=multiple, **options), batches(data, **options)
    for padded, plain in zip(*pairs, strict=True):
        assert list(padded) == [*plain, "pixel_mask"]
        for name in ("image", "mask", "masks", "flow", "depth"):
            assert isinstance(padded[name], list if name == "masks" else np.ndarray)
            check_padded(padded[name], plain[name], multiple, 255 if name == "mask" else 0)
        ones = [np.ones(image.shape[1:], np.int64) for image in plain["image"]]
        check_padded(padded["pixel_mask"], ones, multiple)
        np.testing.assert_equal(padded["boxes"], plain["boxes"])
        assert padded["caption"] == plain["caption"]


def test_a_folder_gives_pairs(tmp_path):
    files = {f"a/{number}.jpg": encoded(picture(*size)) for number, size in enumerate(SIZES)}
    folder = write_files(tmp_path, files)
    for (x, y), (images, labels) in zip(batches(folder, pad=8), batches(folder), strict=True):
        check_padded(x, images, 8)
        np.testing.assert_array_equal(y, labels)


@pytest.mark.parametrize("form", [Image.fromarray, np.asarray])
def test_unmarked_samples_are_padded(form):
    images = [picture(*size) for size in SIZES]
    masks, planes = [x[..., 0] % 3 for x in images], [x.transpose(2, 0, 1) for x in images]
    pairs = [(form(image), mask) for image, mask in zip(images, masks, strict=True)]
    ((x, y),) = batches(pairs, 5, pad=4)
    (named,) = batches([{"image": image, "mask": mask} for image, mask in pairs], 5, pad=4)
    (alone,) = batches([image for image, _ in pairs], 5, pad=4)
    for padded in (x, named["image"], alone):
        check_padded(padded, planes, 4)
    for padded in (y, named["mask"]):
        check_padded(padded, masks, 4, 255)


def test_what_an_image_processor_returns_is_padded():
    samples = [
        {"pixel_values": torch.rand(3, *size), "pixel_mask": torch.ones(size, dtype=torch.int64)}
        for size in SIZES
    ]
    (batch,) = batches(samples, 5, pad=2)
    for name in samples[0]:
        check_padded(batch[name], [sample[name].numpy() for sample in samples], 2)


@pytest.mark.parametrize("fill", [0, 19, -100])
def test_a_transform_chooses_the_fill_of_masks(scenes, fill):
    batch, _ = batches(scenes, pad=32, transform=T.Pad(0, fill={fb.Mask: fill}))
    assert set(batch["mask"][batch["pixel_mask"] == 0].tolist()) == {fill}
    assert batch["masks"][2].max() == 1


def test_stacks_of_masks_without_boxes():
    def padding(counts):
        stacks = [np.ones((count, 20, 21), np.uint8) for count in counts]
        samples = [{"image": fb.Image(picture(20, 21)), "masks": fb.Mask(x)} for x in stacks]
        return {int(masks[0, -1, -1]) for masks in batches(samples, pad=8)[0]["masks"]}

    assert (padding([1, 1]), padding([1, 2]), padding([2, 2])) == ({255}, {0}, {0})


def test_views_are_padded_apart(scenes):
    views = T.Views([T.Resize(10)], [T.RandomVerticalFlip(1)])
    pairs = batches(scenes, pad=8, transform=views)[0], batches(scenes, transform=views)[0]
    for padded, plain in zip(*pairs, strict=True):
        check_padded(padded["image"], plain["image"], 8)
        assert padded["pixel_mask"].shape[1:] == padded["image"].shape[2:]


def test_clips_are_padded():
    clips = [np.stack([picture(*size)] * 3) for size in SIZES]
    (batch,) = batches([{"video": fb.Video(clip)} for clip in clips], 5, pad=8)
    check_padded(batch["video"], [clip.transpose(0, 3, 1, 2) for clip in clips], 8)


@pytest.mark.parametrize("is_packed", [True, False])
def test_collate_gets_padded_samples(scenes, is_packed):
    samples, _ = batches(scenes if is_packed else SCENES, pad=32, collate=list)
    assert {(s["image"].shape, s["pixel_mask"].shape) for s in samples} == {((3, 64, 96), (64, 96))}


def test_processes_give_the_same_batches():
    np.testing.assert_equal(batches(SCENES, pad=8, processes=1), batches(SCENES, pad=8))


def test_the_budget_counts_the_padding():
    images = [np.zeros((8, 3000, 3), np.uint8), np.zeros((3000, 8, 3), np.uint8)]
    with pytest.raises(BudgetError):
        batches(list(map(Image.fromarray, images)), pad=1, memory="32MiB")


def test_what_cannot_be_padded_raises(scenes, tmp_path):
    with pytest.raises(UsageError, match="cannot go with pad="):
        fb.Loader(scenes, 2, pad=8, transform=T.CutMix())
    with pytest.raises(UsageError, match="has none"):
        fb.Loader(fb.pack([{"text": "a"}, {"text": "bc"}], tmp_path / "d.fb"), 2, pad=8)
    with pytest.raises(UsageError, match="finds no image"):
        batches([{"x": np.zeros(3)}] * 2, pad=8)
    many = {"image": fb.Image(picture(8, 8)), "mask": fb.Mask(np.full((8, 8), 300))}
    with pytest.raises(UsageError, match="values up to 300"):
        batches([many] * 2, pad=16)
