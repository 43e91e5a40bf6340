"""`buckets=` gives the pixels that Pillow gives, and a sample's other fields follow them."""

import math

import numpy as np
import pytest
from making import encoded, picture, pillow
from PIL import Image, ImageOps

import forebay as fb
from forebay import transforms as T
from forebay.data.codecs.image import ImageCodec
from forebay.loader.producers.decoding import ChunkDecoder
from forebay.transforms._buckets import nearest_bucket

BUCKETS = [(32, 32), (24, 40), (40, 24)]
SIZES = [(64, 70), (50, 96), (90, 48), (20, 44), (61, 57), (75, 40), (48, 75), (33, 33)]


def bucket_of(size):
    return min(BUCKETS, key=lambda bucket: abs(math.log(bucket[0] * size[1] / bucket[1] / size[0])))


def covering(pixels, resample=Image.Resampling.BILINEAR):
    """The picture as Pillow resizes it to cover its bucket, and that bucket."""
    size, bucket = pixels.shape[:2], bucket_of(pixels.shape[:2])
    scale = max(bucket[0] / size[0], bucket[1] / size[1])
    resized = Image.fromarray(pixels).resize([round(side * scale) for side in size[::-1]], resample)
    return np.asarray(resized), bucket


def find_crop(crop, pixels):
    """Where a C×H×W crop lies in the covering picture, and the room that it has there."""
    whole, (height, width) = covering(pixels)
    assert crop.shape == (3, height, width)
    spare = whole.shape[0] - height, whole.shape[1] - width
    errors = {
        (y, x): np.abs(whole[y : y + height, x : x + width] - crop.transpose(1, 2, 0) * 1.0).max()
        for y, x in np.ndindex(spare[0] + 1, spare[1] + 1)
    }
    start = min(errors, key=errors.get)
    assert errors[start] <= 1
    return start, spare


def classes_of(size):
    return np.random.default_rng(size).integers(0, 9, size, np.uint8)


@pytest.fixture(scope="module")
def files():
    return [encoded(picture(*size, seed=seed)) for seed, size in enumerate(SIZES)]


@pytest.fixture(scope="module")
def photos(files, tmp_path_factory):
    samples = [(fb.Image(file), number) for number, file in enumerate(files)]
    return fb.pack(samples, tmp_path_factory.mktemp("buckets") / "photos.fb")


def load(data, batch_size=2, **options):
    options = {"buckets": BUCKETS, "output": "numpy", "with_index": True} | options
    return fb.Loader(data, batch_size, **options)


def by_index(loader):
    return {at: x[row] for x, *_, indices in loader for row, at in enumerate(indices.tolist())}


def test_the_nearest_bucket_crops_least():
    sizes = np.random.default_rng(0).integers(1, 3000, (500, 2))
    chosen = nearest_bucket(sizes, tuple(BUCKETS))
    assert [BUCKETS[at] for at in chosen] == list(map(bucket_of, sizes.tolist()))


def test_crops_are_central_in_order(photos, files):
    images = by_index(load(photos))
    assert sorted(images) == list(range(len(files)))
    for at, image in images.items():
        start, spare = find_crop(image, pillow(files[at]))
        assert start == tuple(round(side / 2) for side in spare)


def test_crops_are_random_under_shuffle(photos, files):
    loader, starts = load(photos, shuffle=True), set()
    for _ in range(6):
        found = {at: find_crop(x, pillow(files[at]))[0] for at, x in by_index(loader).items()}
        starts.add(found[3])
    assert len(starts) > 2


def test_crops_take_the_fast_path(tmp_path, monkeypatch):
    files = [encoded(picture(4 * height, 4 * width), quality=95) for height, width in SIZES]
    data = fb.pack([(fb.Image(file), 0) for file in files], tmp_path / "d.fb")
    monkeypatch.setattr(ImageCodec, "regions", None)
    monkeypatch.setattr(ChunkDecoder, "_allocate", None)
    for at, image in by_index(load(data)).items():
        find_crop(image, pillow(files[at]))


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (T.RandomHorizontalFlip(1), lambda x: x[..., ::-1]),
        (T.ToTensor(), lambda x: x / np.float32(255)),
        (T.Pad(2), lambda x: np.pad(x, [(0, 0), (2, 2), (2, 2)])),
        (lambda x: x[:, 1:], lambda x: x[:, 1:]),
    ],
)
def test_transforms_come_after_the_crop(photos, transform, expected):
    plain = by_index(load(photos, shuffle=True))
    for at, image in by_index(load(photos, shuffle=True, transform=transform)).items():
        np.testing.assert_allclose(image, expected(plain[at]), atol=1e-6)


def test_views_share_the_crop(photos):
    plain = by_index(load(photos))
    for x, _, indices in load(photos, transform=T.TenCrop(16)):
        np.testing.assert_array_equal(x[:, 0], [plain[at][:, :16, :16] for at in indices])
    for (x, flipped), _, indices in load(photos, transform=T.Views([], [T.RandomVerticalFlip(1)])):
        np.testing.assert_array_equal(x, [plain[at] for at in indices])
        np.testing.assert_array_equal(flipped, x[:, :, ::-1])


def test_batches_are_mixed_within_a_bucket(photos):
    for x, y, indices in load(photos, transform=T.CutMix(num_classes=len(SIZES))):
        assert {x.shape[2:]} == {bucket_of(SIZES[at]) for at in indices}
        assert y.shape == (len(x), len(SIZES))


def test_fields_follow_the_image(files, tmp_path):
    samples = [
        {
            "image": fb.Image(file),
            "mask": fb.Mask(classes_of(size)),
            "boxes": fb.Boxes([[0, 8, 18, 16]]),
            "points": fb.Keypoints([[10, 12]]),
            "caption": f"photo {number}",
        }
        for number, (file, size) in enumerate(zip(files, SIZES, strict=True))
    ]
    for batch, indices in load(fb.pack(samples, tmp_path / "d.fb"), shuffle=True):
        assert batch["caption"] == [f"photo {at}" for at in indices]
        for row, at in enumerate(indices):
            (top, left), _ = find_crop(batch["image"][row], pillow(files[at]))
            mask, (height, width) = covering(classes_of(SIZES[at]), Image.Resampling.NEAREST)
            expected = mask[top : top + height, left : left + width]
            np.testing.assert_array_equal(batch["mask"][row], expected)
            scale = np.divide(mask.shape, SIZES[at])[::-1]
            corners = np.clip([[0, 8], [18, 16]] * scale - (left, top), 0, (width, height))
            np.testing.assert_allclose(batch["boxes"][row], corners.reshape(1, 4), atol=1e-4)
            point = [[10, 12]] * scale - (left, top)
            np.testing.assert_allclose(batch["points"][row], point, atol=1e-4)


def test_a_second_image_takes_the_bucket_of_the_first(tmp_path):
    # Alone, the small image would go to the square bucket.
    large, small = picture(100, 130, noise=0), picture(10, 12, noise=0)
    samples = [{"image": fb.Image(large), "small": fb.Image(small)}] * 2
    ((batch, _),) = load(fb.pack(samples, tmp_path / "d.fb"))
    assert batch["image"].shape == batch["small"].shape == (2, 3, 24, 40)


@pytest.mark.parametrize("resize", [None, 30])
def test_images_are_bucketed_as_they_load(tmp_path, resize):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned, level = encoded(picture(48, 90), exif=exif), encoded(picture(48, 90))
    samples = [(fb.Image(turned), 0), (fb.Image(level), 1)]
    data = fb.pack(samples, tmp_path / "d.fb", resize=resize)
    images = by_index(load(data))
    assert [images[at].shape[1:] for at in range(2)] == [(40, 24), (24, 40)]
    if resize is None:
        (tmp_path / "turned.jpg").write_bytes(turned)
        with Image.open(tmp_path / "turned.jpg") as photo:
            find_crop(images[0], np.asarray(ImageOps.exif_transpose(photo)))
