"""A mirror swaps left and right keypoints, or is refused."""

import json

import numpy as np
import pytest
from making import ROOT
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.data.sources.coco.keypoint_sides import flip_pairs
from forebay.data.sources.coco.source import Coco
from forebay.errors import UsageError

MIRROR, UPSIDE_DOWN = T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)
PIXELS = np.zeros((30, 40, 3), np.uint8)
FACE = [[20, 15], [26, 10], [14, 11]]
MIRRORED_FACE = [[19, 15], [25, 11], [13, 10]]
NAMES = ["nose", "left_eye", "right_eye"]


def coco_pack(folder, *skeletons, fields=("keypoints",)):
    """One image with an object of each category, whose points are the first of `FACE`."""
    (folder / "images").mkdir(parents=True)
    Image.fromarray(PIXELS).save(folder / "images/1.png")
    objects, categories = [], []
    for number, names in enumerate(skeletons, start=1):
        points = [value for point in FACE[: len(names)] for value in (*point, 2)]
        objects.append(
            {"image_id": 1, "category_id": number, "bbox": [5, 5, 30, 20], "keypoints": points}
        )
        categories.append({"id": number, "name": f"kind {number}", "keypoints": names})
    images = [{"id": 1, "file_name": "1.png", "width": 40, "height": 30}]
    content = {"images": images, "annotations": objects, "categories": categories}
    (file := folder / "coco.json").write_text(json.dumps(content))
    return fb.pack(folder / "images", folder / "pack", annotations=file, fields=fields)


def first_batch(data, transform):
    return next(iter(fb.Loader(data, 1, transform=transform, workers=0, output="numpy")))


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        ([MIRROR], MIRRORED_FACE),
        ([MIRROR, T.SanitizeBoundingBoxes()], MIRRORED_FACE),
        ([lambda sample: sample, T.RandomApply([MIRROR], 1)], MIRRORED_FACE),
        ([UPSIDE_DOWN], [[20, 14], [14, 18], [26, 19]]),
        ([MIRROR, UPSIDE_DOWN], [[19, 14], [13, 19], [25, 18]]),
        ([MIRROR, lambda sample: sample, MIRROR], FACE),
    ],
)
def test_an_odd_number_of_flips_swaps_the_sides(transform, expected, tmp_path):
    marked = fb.Keypoints([FACE], flip_pairs=[(1, 2)])
    sample = {"image": fb.Image(PIXELS), "boxes": fb.Boxes([[5, 5, 35, 25]]), "keypoints": marked}
    for data in (coco_pack(tmp_path, NAMES), [sample], fb.pack([sample], tmp_path / "own")):
        assert first_batch(data, transform)["keypoints"][0].tolist() == [expected]


def test_only_the_mirrored_crops_of_ten_swap(tmp_path):
    crops = first_batch(coco_pack(tmp_path, NAMES), T.TenCrop((30, 40)))["keypoints"][0]
    assert crops[:, 0].tolist() == [FACE] * 5 + [MIRRORED_FACE] * 5


def test_each_category_swaps_its_own_points(tmp_path):
    data = coco_pack(tmp_path, NAMES, ["wingL", "wingR"])
    for transform in ([MIRROR], [lambda sample: sample, MIRROR]):
        found = first_batch(data, transform)["keypoints"][0]
        np.testing.assert_equal(found, [MIRRORED_FACE, [[13, 10], [19, 15], [np.nan] * 2]])


@pytest.mark.parametrize("is_packed", [False, True])
def test_visibility_swaps_with_its_points(is_packed, tmp_path):
    points = fb.Keypoints(FACE, flip_pairs=[(1, 2)])
    data = [{"image": np.float32(PIXELS), "points": points, "visible": np.array([2, 1, 0])}]
    batch = first_batch(fb.pack(data, tmp_path / "pack") if is_packed else data, MIRROR)
    assert (batch["points"][0].tolist(), batch["visible"].tolist()) == (MIRRORED_FACE, [[2, 0, 1]])


@pytest.mark.parametrize(
    "names",
    [
        ("left_eye", "right_eye"),
        ("Right Ear", "Left Ear"),
        ("LShoulder", "RShoulder"),
        ("L_F_Paw", "R_F_Paw"),
        ("hand.l", "hand.r"),
        ("leftEye", "rightEye"),
        ("lefteye", "righteye"),
        ("lsho", "rsho"),
        ("paw_FL", "paw_FR"),
        ("左目", "右目"),
    ],
)
def test_the_usual_spellings_of_left_and_right_are_paired(names):
    assert flip_pairs(["lower_lip", names[0], "tail", names[1], "root"]) == ((1, 3),)


def test_points_of_unknown_sides_load_but_are_not_mirrored(tmp_path):
    unknown = [
        coco_pack(tmp_path / "numbers", ["1", "2", "3"]),
        coco_pack(tmp_path / "single", ["left_eye", "right_eye", "left_ear"]),
        coco_pack(tmp_path / "unlabelled", NAMES, NAMES[1:], fields=["image", "keypoints"]),
        [{"image": fb.Image(PIXELS), "keypoints": fb.Keypoints([FACE])}],
    ]
    for data in unknown:
        assert first_batch(data, T.Pad(1))["keypoints"][0][0, 0].tolist() == [21, 16]
        with pytest.raises(UsageError, match="flip_pairs="):
            first_batch(data, MIRROR)
    with pytest.raises(UsageError, match="same left and right keypoints"):
        fb.concat([coco_pack(tmp_path / "named", NAMES), unknown[0]])


def test_one_skeleton_without_pairs_is_not_mirrored():
    with pytest.raises(UsageError, match="flip_pairs="):
        first_batch([(PIXELS, fb.Keypoints(FACE))], MIRROR)
    separate = first_batch([(PIXELS, fb.Keypoints(FACE, flip_pairs=[]))], MIRROR)
    assert separate[1][0].tolist() == [[19, 15], [13, 10], [25, 11]]
    assert first_batch([(PIXELS, fb.Keypoints(FACE[:1]))], MIRROR)[1][0].tolist() == [[19, 15]]


def test_a_pack_that_was_made_without_pairs_opens_but_is_not_mirrored(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Coco, "_flip_pairs", lambda *_: ())
        coco_pack(tmp_path, NAMES)
    arguments = tmp_path / "images", tmp_path / "pack"
    with pytest.raises(UsageError, match=r"fb\.open"):
        fb.pack(*arguments, annotations=tmp_path / "coco.json", fields=["keypoints"])
    data = fb.open(tmp_path / "pack")
    assert first_batch(data, None)["keypoints"][0].tolist() == [FACE]
    with pytest.raises(UsageError, match="delete it and pack it again"):
        first_batch(data, MIRROR)
    with pytest.raises(UsageError, match="other options"):
        fb.pack(*arguments, annotations=tmp_path / "coco.json", fields=["image", "keypoints"])


def test_a_pack_of_version_2_is_not_mirrored_and_one_of_version_3_is():
    with pytest.raises(UsageError, match="pack it again"):
        first_batch(fb.open(ROOT / "tests/fixtures/keypoints-v2.fb"), MIRROR)
    stored = fb.open(ROOT / "tests/fixtures/keypoints-v3.fb")
    assert first_batch(stored, MIRROR)["keypoints"][0].tolist() == [MIRRORED_FACE]


@pytest.mark.parametrize("pairs", [[1, 2], [(1, 1)], [(0, 1), (1, 2)], [(-1, 0)], [(0.5, 1)], "ab"])
def test_flip_pairs_are_checked(pairs):
    with pytest.raises(UsageError, match="flip_pairs such as"):
        fb.Keypoints([FACE], flip_pairs=pairs)
