"""A value means the same in a list, in an iterator and in a dataset that is not packed."""

import io

import numpy as np
import pytest
from making import encoded, picture
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.data.sources.options import Options
from forebay.data.sources.sequence.iterable import ReadOnce
from forebay.errors import UsageError

PIXELS = picture(8, 12)
CLASSES = np.arange(96, dtype=np.uint8).reshape(8, 12)
PHOTO, GREY = Image.fromarray(PIXELS), Image.fromarray(CLASSES)
MIRROR = T.RandomHorizontalFlip(1.0)


def first_batch(data, transform=MIRROR):
    with fb.Loader(data, 1, transform=transform, output="numpy", workers=0) as loader:
        return next(iter(loader))


@pytest.mark.parametrize(
    ("sample", "image", "mask", "roles"),
    [
        ((PHOTO, 1), 0, None, ["image", "plain"]),
        ((PHOTO, GREY), 0, 1, ["image", "plain"]),
        ((PIXELS, GREY), 0, 1, ["image", "plain"]),
        ((PIXELS, fb.Mask(CLASSES)), 0, 1, ["image", "mask"]),
        ({"label": 1, "photo": PHOTO}, "photo", None, ["plain", "image"]),
        ({"mask": GREY, "image": PHOTO}, "image", "mask", ["mask", "image"]),
        ({"mask": GREY, "image": fb.Image(PIXELS)}, "image", "mask", ["mask", "image"]),
    ],
)
def test_every_way_of_loading_finds_the_same_image_and_mask(sample, image, mask, roles, tmp_path):
    packs = fb.pack([sample], tmp_path / "list"), fb.pack(iter([sample]), tmp_path / "iterator")
    for data in packs:
        assert [field.role for field in data._store.spec.fields] == roles
    for data in (*packs, [sample]):
        batch = first_batch(data)
        np.testing.assert_array_equal(batch[image][0], PIXELS[:, ::-1].transpose(2, 0, 1))
        if mask is not None:
            np.testing.assert_array_equal(batch[mask].squeeze(), CLASSES[:, ::-1])


def test_a_jpeg_in_a_list_keeps_the_size_of_its_file(tmp_path):
    file = encoded(picture(300, 400, noise=2))
    data = fb.pack([(Image.open(io.BytesIO(file)), n % 2) for n in range(4)], tmp_path / "pack")
    assert data.nbytes < 4 * len(file) + 30_000 < 300 * 400 * 3


@pytest.mark.parametrize("pixels", [CLASSES, PIXELS.astype(np.float32), PIXELS[..., :2]])
def test_an_array_that_an_image_file_would_change_is_stored_exactly(pixels, tmp_path):
    stored = fb.pack([(pixels, fb.Mask(CLASSES))], tmp_path / "pack")[0][0]
    np.testing.assert_array_equal(stored, pixels, strict=True)


@pytest.mark.parametrize("sample", [{"a": PHOTO, "b": PHOTO}, {"scan": GREY, "regions": PHOTO}])
def test_pillow_images_of_which_any_could_be_a_mask_are_refused(sample, tmp_path):
    with pytest.raises(UsageError, match="Say what each is"):
        fb.pack([sample], tmp_path / "pack")
    with pytest.raises(UsageError, match="Say what each is"):
        first_batch([sample])


def test_a_hugging_face_dataset_loads_without_packing():
    datasets = pytest.importorskip("datasets")
    batch = first_batch(datasets.Dataset.from_dict({"image": [PHOTO], "label": [4]}))
    np.testing.assert_array_equal(batch["image"][0], PIXELS[:, ::-1].transpose(2, 0, 1))
    assert batch["label"].tolist() == [4]


def test_a_function_gets_an_unmarked_dict_whole():
    def shrink(sample):
        return {"image": sample["image"][:, :2, :4]}

    batch = first_batch([{"image": PHOTO}], [shrink, MIRROR])
    np.testing.assert_array_equal(batch["image"][0], PIXELS[:2, 3::-1].transpose(2, 0, 1))


def test_few_large_samples_of_a_generator_are_held_however_many_workers():
    made = []

    def samples():
        for number in range(40):
            made.append(number)
            yield {"image": fb.Image(PIXELS), "masks": fb.Mask(np.zeros((20, 500, 500), bool))}

    next(iter(ReadOnce(samples(), Options(only_listing=True, workers=16))))
    assert len(made) * 5_000_000 <= 50_000_000
