"""`resize=` moves a sample's annotations and rasters with its image."""

import json
import tarfile

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import forebay as fb
from forebay.data.sources import resizing
from forebay.errors import DataError, UsageError
from forebay.media.rasters.opening import open_raster

PHOTO = np.zeros((40, 60, 3), np.uint8)


def nearest(mask, size):
    return np.array(Image.fromarray(mask).resize(size[::-1], Image.Resampling.NEAREST))


@pytest.mark.parametrize("as_source", [list, iter])
@pytest.mark.parametrize(("resize", "size"), [(15, (15, 22)), ((20, 90), (20, 90)), (99, (40, 60))])
def test_every_field_follows_the_image(tmp_path, resize, size, as_source):
    rng = np.random.default_rng(0)
    classes = rng.integers(0, 999, (40, 60), np.uint16)
    objects = rng.integers(0, 2, (2, 40, 60), np.uint8)
    sample = {
        "boxes": fb.Boxes([[6, 4, 30, 20]], format="xywh"),
        "mask": fb.Mask(classes),
        "image": fb.Image(PHOTO),
        "masks": fb.Mask(objects),
        "nothing": fb.Mask(objects[:0]),
        "points": fb.Keypoints([[[30, 10], [np.nan, np.nan]]]),
        "depth": fb.Raster(np.full((40, 60), -7, np.int16)),
    }
    found = fb.pack(as_source([sample]), tmp_path / "d.fb", resize=resize)[0]
    x, y = size[1] / 60, size[0] / 40
    assert found["image"].shape == (*size, 3)
    assert found["nothing"].shape == (0, *size)
    assert_array_equal(found["mask"], nearest(classes, size))
    assert_array_equal(found["masks"], [nearest(mask, size) for mask in objects])
    assert_allclose(found["boxes"], [[6 * x, 4 * y, 30 * x, 20 * y]], 1e-6)
    assert_allclose(found["points"], [[[30 * x, 10 * y], [np.nan, np.nan]]], 1e-6)
    assert_array_equal(found["depth"], np.full(size, -7, np.int16), strict=True)


@pytest.mark.parametrize("kind", ["list", "iterator", "folder", "tar"])
def test_with_tiles_a_resized_image_stays_lossless(tmp_path, kind):
    colours = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8))
    pictures = {"0.png": colours, "1.bmp": colours.convert("L"), "2.jpg": colours}
    (folder := tmp_path / "images/cat").mkdir(parents=True)
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, picture in pictures.items():
            picture.save(folder / name)
            tar.add(folder / name, name)
    samples = [(fb.Image(folder / name), 0) for name in pictures]
    sources = {"list": samples, "iterator": iter(samples), "folder": folder.parent}
    options = {"labels": dict.fromkeys(pictures, 0)} if kind == "tar" else {}
    source = sources.get(kind, tmp_path / "a.tar")
    data = fb.pack(source, tmp_path / "d.fb", resize=20, tiles=True, **options)
    for index, name in enumerate(["0.png", "1.bmp"]):
        wanted = pictures[name].convert("RGB").resize((30, 20), Image.Resampling.BILINEAR)
        assert_array_equal(data[index][0], wanted)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "d.fb").glob("*.tar"))
    assert stored.count(b"JFIF") == 1


@pytest.mark.parametrize("gap", [np.nan, np.inf, np.int16(-9999)])
@pytest.mark.parametrize("size", [(12, 10), (36, 15), (108, 90)])
def test_a_gap_spreads_no_further_than_the_filter_reaches(tmp_path, monkeypatch, gap, size):
    monkeypatch.setattr(resizing, "_STRIP_BYTES", 2000)
    values = np.full((36, 30), 7, getattr(gap, "dtype", np.float32))
    values[16, 13] = gap
    tifffile.imwrite(path := tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "-9999")])
    found = fb.pack([(fb.Raster(path), 0)], tmp_path / "d.fb", resize=size)[0][0]
    rows, columns = (
        abs((2 * np.arange(after) + 1) * before - (2 * at + 1) * after) < 2 * max(before, after)
        for at, before, after in zip((16, 13), values.shape, size, strict=True)
    )
    assert_allclose(found, np.where(np.outer(rows, columns), gap, 7), 1e-6)


def test_a_frame_of_flow_is_scaled(tmp_path):
    sample = {"image": fb.Image(PHOTO), "flow": fb.Flow(np.full((40, 60, 2), 6, np.float32))}
    flow = fb.pack([sample], tmp_path / "d.fb", resize=(20, 20))[0]["flow"]
    assert_allclose(flow, np.full((20, 20, 2), (2, 3)), 1e-5)


def test_annotations_follow_a_turned_photo(tmp_path):
    (exif := Image.Exif())[274] = 6
    Image.fromarray(PHOTO).save(path := tmp_path / "a.jpg", exif=exif)
    classes = np.random.default_rng(0).integers(0, 9, (40, 60), np.uint8)
    masked = fb.pack([(fb.Image(path), fb.Mask(classes))], tmp_path / "a.fb", resize=20)
    assert_array_equal(masked[0][1], nearest(np.rot90(classes, -1), (30, 20)))
    sample = fb.Image(path), fb.Boxes([[0, 0, 40, 60]])
    boxed = fb.pack([sample], tmp_path / "b.fb", resize=(10, 10), exif_rotate=True)
    assert_allclose(boxed[0][1], [[0, 0, 10, 10]])


def test_cocos_areas_shrink_with_its_boxes(tmp_path):
    (tmp_path / "images").mkdir()
    Image.fromarray(PHOTO).save(tmp_path / "images/1.jpg")
    coco = {
        "images": [{"id": 1, "file_name": "1.jpg", "width": 60, "height": 40}],
        "annotations": [
            {"id": 1, "image_id": 1, "category_id": 1, "bbox": [4, 4, 8, 6], "area": 48}
        ],
    }
    (file := tmp_path / "coco.json").write_text(json.dumps(coco))
    options = {"annotations": file, "fields": ["area"], "resize": 20}
    sample = fb.pack(tmp_path / "images", tmp_path / "d.fb", **options)[0]
    assert (sample["boxes"].tolist(), sample["area"].tolist()) == ([[2, 2, 6, 5]], [12])


@pytest.mark.parametrize("seed", range(8))
def test_a_raster_resized_in_strips_is_as_if_resized_whole(monkeypatch, seed):
    monkeypatch.setattr(resizing, "_STRIP_BYTES", 2000)
    rng = np.random.default_rng(seed)
    before, after = rng.integers(1, 90, (2, 2)).tolist()
    values = rng.random((*before, 2), np.float32)
    with open_raster(values) as reader:
        found = resizing.resized_raster(reader, tuple(after)).rows(0, after[0])
    for band in range(2):
        whole = Image.fromarray(values[..., band]).resize(after[::-1], Image.Resampling.BILINEAR)
        assert_allclose(found[..., band], whole, atol=1e-4)


@pytest.mark.parametrize(
    ("sample", "error", "problem"),
    [
        ((fb.Image(PHOTO), fb.Mask(PHOTO[..., 0].T)), DataError, r"of \(60, 40\) in y"),
        ((fb.Image(PHOTO), fb.Image(PHOTO[:30]), fb.Boxes([[1, 2, 3, 4]])), DataError, "any of"),
        ((fb.Boxes([[1, 2, 3, 4]]), 1), UsageError, "resize is for samples with images"),
        ((fb.Video(PHOTO[None]), fb.Boxes([[1, 2, 3, 4]])), UsageError, "cannot move the boxes"),
    ],
)
def test_what_has_no_one_image_to_follow_is_refused(tmp_path, sample, error, problem):
    with pytest.raises(error, match=problem):
        fb.pack([sample], tmp_path / "d.fb", resize=(10, 10))
