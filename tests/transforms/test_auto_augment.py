"""The comparisons with torchvision's operations and draws are in `peers`."""

import numpy as np
import pytest
from making import picture
from PIL import Image, ImageOps

import forebay as fb
from forebay import transforms as T
from forebay.errors import UsageError

PIXELS = picture(24, 30)
STEPS = [T.RandAugment(3, 20, interpolation="bilinear"), T.TrivialAugmentWide(), T.AutoAugment()]
each_step = pytest.mark.parametrize("step", STEPS, ids=lambda step: type(step).__name__)


def batch_of(data, transform, size=200, **options):
    with fb.Loader(
        data, size, transform=transform, epoch_size=size, output="numpy", **options
    ) as loader:
        return next(iter(loader))


@each_step
def test_draws_repeat_with_any_workers_and_from_any_source(step, tmp_path):
    data = [{"image": fb.Image(PIXELS), "mask": fb.Mask(PIXELS[..., 0] // 64)}]
    steps, pack = [T.RandomResizedCrop(16), step], fb.pack(data, tmp_path / "pack")
    expected = batch_of(data, steps, 60, workers=0)
    for workers in (0, 1, 3):
        np.testing.assert_equal(batch_of(pack, steps, 60, workers=workers), expected)
    assert not np.array_equal(batch_of(pack, steps, 60, seed=1)["image"], expected["image"])


def test_operations_are_pillows_and_equally_likely():
    image = Image.fromarray(PIXELS)
    batch = batch_of([{"image": fb.Image(PIXELS)}], T.RandAugment(1, 15, fill=7), 840)["image"]
    shifts = (1, 0, 6, 0, 1, 0), (1, 0, 0, 0, 1, -5)
    expected = [
        *((each, 60) for each in (ImageOps.posterize(image, 6), ImageOps.solarize(image, 128))),
        (ImageOps.equalize(image), 60),
        *((image.transform(image.size, 0, each, fillcolor=(7,) * 3), 30) for each in shifts),
    ]
    for result, count in expected:
        found = (batch == np.transpose(result, (2, 0, 1))).all(axis=(1, 2, 3)).sum()
        assert abs(found - count) < 3.5 * count**0.5


def test_masks_boxes_and_keypoints_follow_the_image():
    mask = np.zeros((60, 64), np.uint8)
    mask[24:34, 22:38] = 1
    sample = {
        "image": fb.Image(np.dstack([60 + 120 * mask] * 3)),
        "mask": fb.Mask(mask),
        "boxes": fb.Boxes([[22, 24, 38, 34]]),
        "points": fb.Keypoints([[30, 29]]),
    }
    batch = batch_of([sample], T.RandAugment(1, 15, fill={fb.Image: 9, fb.Mask: 255}), 100)
    assert len({each.tobytes() for each in batch["mask"]}) == 11
    for image, own, boxes, points in zip(*(batch[name] for name in sample), strict=True):
        rows, columns = np.nonzero(own == 1)
        box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(boxes[0], box, atol=1.5)
        np.testing.assert_allclose(points[0], [columns.mean(), rows.mean()], atol=1.5)
        if not np.array_equal(own, mask):
            assert np.array_equal(image[0], np.select([own == 0, own == 1], [60, 180], 9))


@each_step
def test_the_frames_of_a_clip_share_one_draw(step, tmp_path):
    (video := tmp_path / "videos/a/1").mkdir(parents=True)
    for frame in range(3):
        Image.fromarray(PIXELS).save(video / f"{frame}.png")
    pack = fb.pack(tmp_path / "videos", tmp_path / "pack", frames=True)
    clips, _ = batch_of(pack, [T.CenterClip(3), step], 40)
    assert (clips == clips[:, :1]).all()
    assert len({clip.tobytes() for clip in clips}) > 10


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 9, 3), (9, 7, 1)])
def test_tiny_and_grey_pictures_keep_their_shapes(shape):
    data = [{"image": fb.Image(np.full(shape, 99, np.uint8))}]
    assert batch_of(data, STEPS, 80)["image"].shape == (80, shape[2], *shape[:2])


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: T.RandAugment(-1), "num_ops"),
        (lambda: T.RandAugment(magnitude=31), "magnitude"),
        (lambda: T.RandAugment(interpolation="lanczos"), "interpolation"),
        (lambda: T.TrivialAugmentWide(1), "num_magnitude_bins"),
        (lambda: T.TrivialAugmentWide(fill="grey"), "fill"),
        (lambda: T.AutoAugment("mnist"), "policy"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, named):
    with pytest.raises(UsageError, match=named):
        make()
