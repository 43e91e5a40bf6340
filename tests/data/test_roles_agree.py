"""The same samples give the same batches, however they reach the loader."""

import io
import tarfile

import numpy as np
import pytest
from PIL import Image

import forebay as fb
import forebay.transforms as T
from forebay.errors import UsageError

RGB = np.random.default_rng(0).integers(0, 255, (8, 10, 3), dtype=np.uint8)
CLASSES = RGB[..., 0] % 4
DEPTH = CLASSES.astype(np.uint16) * 1300
BANDS = np.dstack([RGB, CLASSES])
PHOTO, GREY = Image.fromarray(RGB), Image.fromarray(CLASSES)
PALETTE = GREY.convert("P")
PALETTE.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0])
BOXES, MASK = fb.Boxes([[1, 1, 4, 4]]), fb.Mask(CLASSES)

# Each kind has a sample, the key of one of its values, and the numbers that this value holds.
KINDS = {
    "palette mask": ({"image": PHOTO, "mask": PALETTE}, "mask", CLASSES),
    "palette gt": ({"image": PHOTO, "gt": PALETTE}, "gt", CLASSES),
    "one bit": ({"image": PHOTO, "gt": Image.fromarray(CLASSES > 1)}, "gt", CLASSES > 1),
    "grey": ({"image": PHOTO, "annotation": GREY}, "annotation", CLASSES),
    "tuple": ((PHOTO, GREY), 1, CLASSES),
    "palette and boxes": ({"image": PHOTO, "gt": PALETTE, "boxes": BOXES}, "gt", CLASSES),
    "grey and boxes": ({"image": PHOTO, "gt": GREY, "boxes": BOXES}, "gt", CLASSES),
    "four bands": ({"bands": BANDS, "m": MASK}, "m", CLASSES),
    "depth": ({"image": PHOTO, "depth": Image.fromarray(DEPTH), "mask": MASK}, "depth", DEPTH),
}


def as_png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def ways_to_load(sample, folder):
    yield [sample] * 2
    yield fb.pack([sample] * 2, folder / "list")
    yield fb.pack(iter([sample] * 2), folder / "iterator")
    if not isinstance(sample, dict) or not all(isinstance(v, Image.Image) for v in sample.values()):
        return
    files = {name: as_png(picture) for name, picture in sample.items()}
    with tarfile.open(folder / "a.tar", "w") as tar:
        for key in "ab":
            for name, file in files.items():
                (folder / f"{key}.{name}.png").write_bytes(file)
                tar.add(folder / f"{key}.{name}.png", f"{key}.{name}.png")
    yield fb.pack(folder / "a.tar", folder / "tar", fields={n: f"{n}.png" for n in files})
    rows = [list(files), *([f"{key}.{name}.png" for name in files] for key in "ab")]
    (folder / "a.csv").write_text("\n".join(map(",".join, rows)))
    fields = {name: name for name in files}
    yield fb.pack(folder / "a.csv", folder / "paths", root=folder, fields=fields)
    datasets = pytest.importorskip("datasets")
    yield fb.pack(datasets.Dataset.from_list([sample] * 2), folder / "hub", fields=fields)


def first_batch(data, transform=None):
    with fb.Loader(data, 2, shuffle=False, transform=transform, workers=1) as loader:
        return next(iter(loader))


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_of_loading_keeps_the_numbers(kind, tmp_path):
    sample, key, numbers = KINDS[kind]
    doubled = numbers.repeat(2, 0).repeat(2, 1)
    for data in ways_to_load(sample, tmp_path):
        assert first_batch(data)[key].tolist() == [numbers.tolist()] * 2
        assert first_batch(data, [T.Resize((16, 20))])[key].tolist() == [doubled.tolist()] * 2


def test_two_grey_pictures_need_marks(tmp_path):
    samples = [{"image": GREY, "target": GREY}] * 2
    with pytest.raises(UsageError, match=r"fb\.Image.*fb\.Mask"):
        fb.pack(samples, tmp_path / "pack")
    with pytest.raises(UsageError, match=r"fb\.Image.*fb\.Mask"):
        first_batch(samples, [T.Resize((16, 20))])


@pytest.mark.parametrize("name", ["labels", "target"])
def test_tars_and_tables_of_paths_find_the_label(name, tmp_path):
    PHOTO.save(tmp_path / "a.png")
    (tmp_path / "a.cls").write_text("1")
    (tmp_path / "a.csv").write_text("png,cls\na.png,1\n")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for file in ("a.png", "a.cls"):
            tar.add(tmp_path / file, file)
    fields = {"image": "png", name: "cls"}
    tars = fb.pack(tmp_path / "a.tar", tmp_path / "tar", fields=fields)
    table = fb.pack(tmp_path / "a.csv", tmp_path / "table", root=tmp_path, fields=fields)
    assert tars.labels.tolist() == table.labels.tolist() == [1]


@pytest.mark.parametrize("value", [BANDS, CLASSES[:3, :5], Image.fromarray(DEPTH)])
def test_packing_keeps_what_an_image_file_would_change(value, tmp_path):
    data = fb.pack([{"first": value, "m": MASK}] * 2, tmp_path / "pack")
    assert np.array_equal(data[0]["first"], np.asarray(value))


@pytest.mark.parametrize("name", ["label", "labels", "target"])
def test_a_cmyk_photo_packs_with_its_label(name, tmp_path):
    data = fb.pack(iter([{"image": PHOTO.convert("CMYK"), name: 1}] * 2), tmp_path / "pack")
    assert data.labels.tolist() == [1, 1]
    assert np.array_equal(first_batch(data)["image"][0], RGB.transpose(2, 0, 1))
