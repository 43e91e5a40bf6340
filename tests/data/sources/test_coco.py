import json
import pickle
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from making import encoded, picture, pillow, write_files
from PIL import Image

import forebay as fb
import forebay.transforms as T
from forebay.data.codecs.record import Record
from forebay.data.sources.catalogue import choose_source
from forebay.data.sources.coco.annotations import CocoFile
from forebay.data.sources.options import Options
from forebay.errors import DataError, ForebayWarning, UsageError
from forebay.media.images import BadMediaError

masks = pytest.importorskip("pycocotools.mask")
COCO = pytest.importorskip("pycocotools.coco").COCO
pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning:pycocotools")

FILES = {
    name: encoded(picture(20, 30, at)) for at, name in enumerate(["b.jpg", "s/a.jpg", "c.jpg"])
}
ALL = {name: name for name in ("masks", "keypoints", "area")}


@pytest.fixture
def coco(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path / "train", FILES)
    blob = np.zeros((20, 30), np.uint8, order="F")
    blob[3:9, 20:28] = 1
    shapes = [
        (9, 3, [1.5, 2.25, 8, 7], [[1.5, 2.3, 9.5, 2.7, 6.1, 9.1], [2, 8, 4, 8, 3, 9.9]]),
        (4, 1, [0, 5, 1, 10], {"size": [20, 30], "counts": [5, 10, 585]}),
        (9, 1, [20, 3, 8, 6], {"size": [20, 30], "counts": masks.encode(blob)["counts"].decode()}),
    ]
    return {
        "annotations": [
            {"id": 50 - at, "image_id": image, "category_id": category, "bbox": box}
            | {"segmentation": shape, "iscrowd": at % 2, "area": 10.5 + at}
            | {"keypoints": [box[0], box[1], 2, 0, 0, 0, 3, 4, 1]}
            for at, (image, category, box, shape) in enumerate(shapes)
        ],
        "images": [
            {"id": key, "file_name": name, "height": 20, "width": 30}
            for key, name in zip([9, 4, 6], FILES, strict=True)
        ],
        "categories": [{"id": 3, "name": "café"}, {"id": 1, "name": "person"}],
    }


def save(document, encoding="utf-8"):
    Path("a.json").write_text(json.dumps(document, ensure_ascii=False), encoding)
    return "a.json"


def pack(document, dest="d.fb", **options):
    return fb.pack("train", dest, annotations=save(document), **options)


def source_of(document, encoding="utf-8", **options):
    return choose_source("train", Options(annotations=save(document, encoding), **options))


def records(source):
    """What would be packed, without the time that writing takes."""
    built = [Record(0) for _ in source.listing.keys]
    for at, record in enumerate(built):
        source.build(at, record)
    return [record.pieces for record in built], source.listing.classes


def test_samples_are_those_of_pycocotools(coco):
    data, reference = pack(coco, fields=list(ALL)), COCO("a.json")
    assert data.classes == ["0", "person", "2", "café"]
    for sample, image in zip(data, coco["images"], strict=True):
        own = reference.loadAnns(reference.getAnnIds(image["id"]))
        np.testing.assert_array_equal(sample["image"], pillow(FILES[image["file_name"]]))
        assert sample["image_id"] == image["id"]
        corners = [[x, y, x + w, y + h] for x, y, w, h in (a["bbox"] for a in own)]
        assert (sample["boxes"].tolist(), sample["boxes"].dtype) == (corners, np.float32)
        for name, key in (("labels", "category_id"), ("iscrowd", "iscrowd"), ("area", "area")):
            assert sample[name].tolist() == [a[key] for a in own]
        assert sample["labels"].dtype == np.int64
        assert sample["masks"].tolist() == [reference.annToMask(a).tolist() for a in own]
        points = np.reshape([[a["bbox"][:2], [np.nan] * 2, [3, 4]] for a in own], (-1, 3, 2))
        np.testing.assert_array_equal(sample["keypoints"], points)

    steps = [T.CenterCrop((20, 20)), T.SanitizeBoundingBoxes(min_size=5)]
    batch = next(iter(fb.Loader(data, 3, transform=steps)))
    assert [labels.tolist() for labels in batch["labels"]] == [[1], [], []]
    for name in ("boxes", "iscrowd", "area", "masks", "keypoints"):
        assert list(map(len, batch[name])) == [1, 0, 0]
    np.testing.assert_array_equal(batch["masks"][0][0], data[0]["masks"][1][:, 5:25])


def test_zips(coco):
    with zipfile.ZipFile("t.zip", "w") as images, zipfile.ZipFile("a.zip", "w") as notes:
        for name, data in FILES.items():
            images.writestr(f"train/{name}", data)
        notes.writestr("notes/a.json", json.dumps(coco))
    data = fb.pack("t.zip", "d.fb", annotations="a.zip/notes/a.json")
    assert list(data[1]) == ["image", "boxes", "labels", "iscrowd", "image_id"]
    np.testing.assert_array_equal(data[1]["image"], pillow(FILES["s/a.jpg"]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_people_save_it(coco, encoding):
    clean = records(source_of(coco, fields=ALL))
    for image in coco["images"]:
        image["file_name"] = "train\\" + image["file_name"].replace("/", "\\").upper()
    del coco["images"][0]["width"], coco["annotations"][0]["iscrowd"]
    for entry in coco["annotations"]:
        entry["image_id"], entry["category_id"] = str(entry["image_id"]), entry["category_id"] + 0.0
        entry["bbox"] = list(map(str, entry["bbox"]))
    assert records(source_of(coco, encoding, fields=ALL)) == clean


def test_captions(coco):
    texts = [(4, "A dog.\n"), (9, "A cat."), (4, "Two\nlines")]
    coco["annotations"] = [{"image_id": key, "caption": text} for key, text in texts]
    assert [sample["caption"] for sample in pack(coco)] == ["A cat.", "A dog.\nTwo lines", ""]


def test_category_ids(coco):
    source = source_of(coco, classes=["café", "person"])
    assert source.values(0)[2].tolist() == [0, 1]
    coco["categories"][0]["id"] = coco["annotations"][0]["category_id"] = 10**9
    with pytest.warns(ForebayWarning, match="count from 0"):
        assert records(source_of(coco)) == records(source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [1, 2, 3]}, r"bbox is \[1, 2, 3\]"),
        ({"bbox": "1234"}, "bbox is '1234'"),
        ({"bbox": [5, 5, -1, 2]}, "bbox is"),
        ({"iscrowd": "no"}, "iscrowd is 'no'"),
        ({"category_id": 2}, "category_id 2 is not among"),
        ({"keypoints": [1, 2, 13, 4, 5, 16]}, "keypoints are not"),
        ({"rotation": 0.5}, "rotation is 0.5"),
        ({"segmentation": [[0, 0, 1e9, 0, 5, 5]]}, "segmentation is"),
        ({"segmentation": [[0.1, 0.1, 0.9, 0.1, 0.5, 0.5]]}, "segmentation is"),
        ({"segmentation": {"size": [30, 20], "counts": [5, 595]}}, "segmentation is"),
        ({"segmentation": {"size": [20, 30], "counts": [5, 10]}}, "segmentation is"),
        ({"segmentation": {"size": [20, 30], "counts": "5:"}}, "segmentation is"),
        ({"segmentation": {"size": [20, 30], "counts": "5o"}}, "segmentation is"),
    ],
)
def test_a_bad_annotation_is_a_bad_sample(coco, change, message):
    coco["annotations"][1] |= change
    source = source_of(coco, fields=ALL)
    source.build(0, Record(0))
    with pytest.raises(BadMediaError, match=f"annotation 49, whose {message}"):
        source.build(1, Record(0))


def _boxes(*boxes):
    return lambda coco: [a.update(bbox=b) for a, b in zip(coco["annotations"], boxes, strict=True)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_boxes(*[[0.1, 0.2, 0.5, 0.5]] * 3), "fractions"),
        (_boxes([1, 2, 5, 5], [15, 10, 28, 19], [20, 3, 28, 9]), "two corners"),
        (_boxes([25, 15, 8, 8], [20, 14, 16, 10], [5, 5, 4, 4]), "a centre and a size"),
        (_boxes([50, 30, 8, 8], [40, 28, 16, 10], [5, 5, 4, 4]), "Convert or scale"),
        (lambda coco: coco["annotations"][2].update(image_id=77), 'on_error="skip"'),
        (lambda coco: coco.update(objects=coco.pop("annotations")), "not in a list called"),
        (lambda coco: coco["images"][1].update(id="9"), "both have the id"),
        (lambda coco: coco["categories"][1].update(id=3), "both have the id"),
        (
            lambda coco: coco["images"][1].update(file_name="../a.json"),
            r"images\[1\]: .* leads out",
        ),
        (lambda coco: coco["images"][1].pop("file_name"), "needs an id and a file_name"),
        (lambda coco: [a.update(image_id=1) for a in coco["annotations"]], "lacks the image_id"),
        (
            lambda coco: [a.pop("bbox") for a in coco["annotations"]],
            "No annotation .* has any bbox",
        ),
        (
            lambda coco: [i.update(file_name="x.jpg") for i in coco["images"]],
            "No image .* holds s/",
        ),
    ],
)
def test_a_file_that_would_be_misread_is_refused(coco, change, message):
    change(coco)
    with pytest.raises(DataError, match=message):
        source_of(coco)


@pytest.mark.parametrize(
    ("part", "key"), [("images", "file_name"), ("images", "id"), ("categories", "name")]
)
def test_text_with_half_of_a_character_is_refused(coco, part, key):
    coco[part][-1][key] = "a\ud83d"
    Path("a.json").write_text(json.dumps(coco))
    with pytest.raises(DataError, match="half of a character"):
        fb.pack("train", "d.fb", annotations="a.json")


def test_results_are_refused(coco):
    with pytest.raises(DataError, match="list of results"):
        source_of(coco["annotations"])


def test_strays_and_repeated_ids_bring_warnings(coco):
    coco["annotations"][2] |= {"image_id": 77}
    with pytest.warns(ForebayWarning, match="1 annotation: 77"):
        assert source_of(coco, skips=True).values(0)[2].tolist() == [3]
    coco["annotations"][2] |= {"image_id": 9, "id": 50}
    with pytest.warns(ForebayWarning, match="same id: 50"):
        assert source_of(coco).values(0)[2].tolist() == [3, 1]


def test_a_turned_photo(coco):
    (exif := Image.Exif())[0x0112] = 6
    Path("train/b.jpg").write_bytes(encoded(picture(30, 20), exif=exif))
    with pytest.raises(DataError, match=r"20 wide and 30 high.* with exif_rotate=True"):
        pack(coco, exif_rotate=False)
    sample = pack(coco, "e.fb", fields=["masks"])[0]
    np.testing.assert_array_equal(sample["image"], np.rot90(pillow("train/b.jpg"), -1))


@pytest.mark.parametrize(("orientation", "remedy"), [(3, "True if"), (6, "False")])
def test_annotations_that_may_not_be_upright_need_exif_rotate(coco, orientation, remedy):
    (exif := Image.Exif())[0x0112] = orientation
    Path("train/b.jpg").write_bytes(encoded(picture(20, 30), exif=exif))
    with pytest.raises(BadMediaError, match=f"exif_rotate={remedy}"):
        records(source_of(coco))
    stored = pack(coco, exif_rotate=False)[0]["image"]
    np.testing.assert_array_equal(stored, pillow("train/b.jpg"))


@pytest.mark.parametrize("degrees", [90, 30, 200.5, 0])
def test_a_rotated_box_becomes_the_box_around_it(coco, degrees):
    turned = {"bbox": [10, 8, 8, 2], "segmentation": [], "attributes": {"rotation": degrees}}
    coco["annotations"][1] |= turned
    corners = np.array([4 + 1j, 4 - 1j, -4 + 1j, -4 - 1j]) * 1j ** (degrees / 90) + (14 + 9j)
    around = [corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max()]
    np.testing.assert_allclose(pack(coco)[1]["boxes"], [around], atol=1e-5)


def test_empty_segmentations_and_runs_of_no_length(coco):
    runs = {"size": [20, 30], "counts": [45, 70, 0, 2, 3, 0, 480]}
    compressed = masks.frPyObjects(runs, 20, 30)["counts"].decode()
    shapes = [[], [[]], None, runs, runs | {"counts": compressed}]
    first = coco["annotations"][0]
    coco["annotations"] = [first | {"id": at, "segmentation": it} for at, it in enumerate(shapes)]
    expected = np.zeros((5, 600), np.uint8)
    expected[3:, 45:117] = 1
    found = pack(coco, fields=["masks"])[0]["masks"]
    np.testing.assert_array_equal(found, expected.reshape(5, 30, 20).transpose(0, 2, 1))


def test_a_false_size_is_refused_before_masks_are_drawn(coco):
    coco["images"][0] |= {"height": 60_000, "width": 60_000}
    with pytest.raises(BadMediaError, match="annotations say 60000"):
        source_of(coco, fields={"masks": "masks", "image": "image"}).values(0)[0].read()


def test_a_changed_annotation_changes_only_its_stamp(coco):
    before = source_of(coco, fields=ALL).listing.stamps
    for change in (
        {"category_id": 3},
        {"bbox": [0, 5, 2, 10]},
        {"segmentation": [[0, 0, 5, 0, 5, 5]]},
    ):
        coco["annotations"][1] |= change
        after = source_of(coco, fields=ALL).listing.stamps
        assert (before != after).tolist() == [False, True, False]
        before = after


def test_a_part_can_be_sent(coco):
    source = source_of(coco, fields=ALL)
    assert records(pickle.loads(pickle.dumps(source.only(np.arange(3)))))[0] == records(source)[0]


def test_masks_need_pycocotools(coco, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools", None)
    source_of(coco)
    with pytest.raises(UsageError, match="pip install pycocotools"):
        source_of(coco, fields=ALL)


def test_memory_follows_the_file(coco):
    polygon = np.random.default_rng(0).uniform(10, 600, 48).round(2).tolist()
    entry = coco["annotations"][0] | {"segmentation": [polygon]}
    path = Path(save(coco | {"annotations": [entry | {"id": key} for key in range(500)]}))
    tracemalloc.start()
    try:
        CocoFile(path, ["segmentation"])
        assert tracemalloc.get_traced_memory()[1] < 4 * path.stat().st_size
    finally:
        tracemalloc.stop()
