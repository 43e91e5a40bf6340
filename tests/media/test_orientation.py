"""Photos load upright with their masks, and annotations that fit either view are refused."""

import io

import numpy as np
import pytest
from making import encoded, write_files, write_tar
from PIL import Image, ImageOps

import forebay as fb
from forebay.errors import DataError, UsageError
from forebay.train.decoding import as_trained, decoding_of

STORED = np.zeros((32, 48), np.uint8)
STORED[:16, :8] = 1


def tagged(pixels, orientation, kind="PNG"):
    exif = Image.Exif()
    exif[274] = orientation
    return encoded(pixels, kind, exif=exif)


def upright(orientation):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(tagged(STORED, orientation)))))


def photo(orientation):
    return tagged(STORED * 255, orientation, "JPEG")


def loaded(data):
    with fb.Loader(data, 1, workers=0, output="numpy") as loader:
        return next(iter(loader))


def every_way(sample, tmp_path, **options):
    yield loaded(fb.pack([sample], tmp_path / "list", **options))
    yield loaded(fb.pack(iter([sample]), tmp_path / "stream", **options))
    if not options:
        yield loaded([sample])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_loads_upright_from_every_source(orientation, tmp_path):
    file = photo(orientation)
    root = write_files(tmp_path / "source", {"a/1.jpg": file})
    tar = write_tar(tmp_path / "a.tar", {"1.jpg": file, "1.cls": b"0"})
    pairs = [(fb.Image(Image.open(io.BytesIO(file))), 0)]
    packs = [fb.pack(source, tmp_path / str(n)) for n, source in enumerate([root, tar, pairs])]
    for data in (*packs, root, pairs):
        assert np.array_equal(loaded(data)[0][0, 0] > 127, upright(orientation))
    kept = fb.pack(root, tmp_path / "kept", exif_rotate=False)
    assert np.array_equal(kept[0][0][..., 0] > 127, STORED)


@pytest.mark.parametrize(
    ("orientation", "mask"),
    [
        *((n, tagged(STORED, n)) for n in range(2, 9)),
        *((n, mask) for n in (5, 6, 7, 8) for mask in (STORED, upright(n))),
    ],
    ids=lambda value: value if isinstance(value, int) else type(value).__name__,
)
def test_a_mask_whose_view_is_known_covers_its_photo(orientation, mask, tmp_path):
    sample = {"image": fb.Image(photo(orientation)), "mask": fb.Mask(mask)}
    for batch in every_way(sample, tmp_path):
        assert np.array_equal(batch["image"][0, 0] > 127, upright(orientation))
        assert np.array_equal(batch["mask"][0], upright(orientation))


@pytest.mark.parametrize(
    ("orientation", "mark"),
    [(3, fb.Mask(STORED)), (2, fb.Mask(STORED[None])), (6, fb.Boxes([[0, 0, 8, 16]]))],
)
def test_annotations_that_fit_either_view_are_refused(orientation, mark, tmp_path):
    samples = [{"image": fb.Image(photo(orientation)), "target": mark}]
    for use in (loaded, lambda samples: fb.pack(samples, tmp_path / "pack")):
        with pytest.raises(DataError, match=r"exif_rotate=True.*exif_rotate=False"):
            use(samples)


@pytest.mark.parametrize(("rotate", "mask"), [(True, upright(3)), (False, STORED)])
def test_exif_rotate_says_which_view_a_mask_describes(rotate, mask, tmp_path):
    sample = {"image": fb.Image(photo(3)), "mask": fb.Mask(mask)}
    for batch in every_way(sample, tmp_path, exif_rotate=rotate):
        assert np.array_equal(batch["image"][0, 0] > 127, mask)
        assert np.array_equal(batch["mask"][0], mask)


@pytest.mark.parametrize("plain", [{"depth": STORED / 2}, {"bbox": np.array([[0, 0, 8, 16]])}])
def test_a_plain_array_is_not_left_behind_by_a_turned_photo(plain, tmp_path):
    for use in (loaded, lambda samples: fb.pack(samples, tmp_path / "pack")):
        with pytest.raises(DataError, match="exif_rotate=False"):
            use([{"image": fb.Image(photo(6)), **plain}])


def test_exif_rotate_needs_pictures(tmp_path):
    with pytest.raises(UsageError, match="have none"):
        fb.pack([(b"abc", 0)], tmp_path / "pack", exif_rotate=True)


def test_prediction_on_a_folder_keeps_the_stored_pixels_if_training_did(tmp_path):
    root = write_files(tmp_path / "source", {"a/1.jpg": photo(6)})
    card = decoding_of(fb.pack(root, tmp_path / "pack", exif_rotate=False))
    for recorded in (card, {}):
        pixels, _ = as_trained(fb.open(root), recorded)["data"][0]
        assert np.array_equal(pixels[..., 0] > 127, STORED)
