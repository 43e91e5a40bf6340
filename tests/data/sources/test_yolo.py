"""YOLO's files, as people save them, give the right boxes or an error that names the place."""

import pickle
import shutil

import fsspec
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import forebay as fb
from forebay.data.sources.catalogue import choose_source
from forebay.data.sources.options import Options
from forebay.errors import DataError, UsageError

NAMES = "names: [cat, dog]\n"
USUAL = f"train: images/train\n{NAMES}"
LINE, BOX = "1 0.5 0.25 0.2 0.1\n", [[40, 10, 60, 15]]
POLYGON = "1 0.4 0.2 0.6 0.2 0.6 0.3 0.5 0.25 0.4 0.3\n"
ORIENTED = "1 0.5 0.2 0.6 0.25 0.5 0.3 0.4 0.25\n"


def put(name, content, root):
    (path := root / name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_bytes(content.encode())
    else:
        Image.new("RGB", (100, 50)).save(path, **content)


@pytest.fixture
def dataset(tmp_path):
    """Write a dataset with an image for each label text, and return its data.yaml."""

    def write(*labels, yaml=USUAL, images="images/train"):
        for number, text in enumerate(labels):
            put(f"{images}/{number}.jpg", {}, tmp_path / "set")
            if text is not None:
                put(f"{images.replace('images', 'labels')}/{number}.txt", text, tmp_path / "set")
        put("data.yaml", yaml, tmp_path / "set")
        return tmp_path / "set/data.yaml"

    return write


@pytest.fixture
def pack(tmp_path):
    return lambda source, name="d.fb", **options: fb.pack(source, tmp_path / name, **options)


def has_the_box(sample):
    assert_allclose(sample["boxes"], BOX, atol=1e-4)
    return sample["labels"].tolist() == [1] and sample["labels"].dtype == np.int64


@pytest.mark.parametrize(
    ("paths", "images"),
    [
        ("path: .\ntrain: images/train/\ntest:", "images/train"),
        ("train: ../train/images", "train/images"),
        ("path: ../datasets/pets\ntrain: images/train", "images/train"),
        ("path: /content/pets\ntrain: [images/train]", "pets/images/train"),
        ('train: "images\\train"', "images/train"),
        ("train: C:\\Users\\me\\pets\\images\\train", "images/train"),
        ("path: D:\\pets\\\ntrain: train", "train/images"),
        ("train: photos", "photos"),
        ("path: images\ntrain: train", "images/train"),
    ],
)
def test_paths_as_people_write_them(dataset, pack, paths, images):
    data = pack(dataset(LINE, yaml=f"{paths}\n{NAMES}", images=images))
    assert has_the_box(data[0])
    assert data.key(0) == f"{images}/0.jpg"


def test_a_path_that_could_be_two_folders_or_none_is_refused(dataset, pack, tmp_path):
    file = dataset(LINE, yaml=f"train: ../train/images\nval: /x/val/images\n{NAMES}")
    for root in (tmp_path, file.parent):
        put("train/images/0.jpg", {}, root)
    with pytest.raises(DataError, match=r"train/images could be .* or "):
        pack(file, split="train")
    with pytest.raises(DataError, match="names /x/val/images, which does not exist"):
        pack(file, split="val")


def test_splits_of_folders_and_lists(dataset, pack):
    dataset(LINE, images="images/more")
    yaml = f"train: [images/train, images/more]\nval: lists/val.txt\n{NAMES}"
    file = dataset(LINE, LINE, yaml=yaml)
    listed = "./images/train/1.jpg\r\n\r\nC:\\pets\\images\\more\\0.JPG\r\n../images/train/0.jpg"
    put("lists/val.txt", listed, file.parent)
    with pytest.raises(DataError, match="holds the splits train, val"):
        pack(file)
    assert len(pack(file, "train.fb", split="train")) == 3
    data = pack(file, split="validation")
    assert [data.key(at)[7:] for at in range(3)] == ["train/1.jpg", "more/0.jpg", "train/0.jpg"]
    assert all(map(has_the_box, data))


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        ("nc: 2\nnames: [no, 007]", ["no", "007"]),
        ("names:\n  1: dog\n  0: cat", ["cat", "dog"]),
        ("names: {'0': \"\\u732b\", '2': dog}", ["猫", "1", "dog"]),
        ("names:\n  - 0: cat\n  - 1: dog", ["cat", "dog"]),
        ("nc: 2", ["0", "1"]),
    ],
)
def test_names_as_people_write_them(dataset, pack, names, classes):
    assert pack(dataset(LINE, yaml=f"\ufefftrain: images/train\n{names}")).classes == classes


@pytest.mark.parametrize(
    ("rest", "problem"),
    [
        (f"nc: 3\n{NAMES}", "nc: is 3, but names: has 2"),
        ("names:\n  0:cat\n  1:dog", "with a space after the colon"),
        ("names: [cat", "line 2, is not YAML"),
        ("epochs: 3", "is not YOLO's description"),
        (f"{NAMES}kpt_shape: [2, 3]\nflip_idx: [1, 1]", "flip_idx: must give each"),
    ],
)
def test_a_faulty_description_is_refused(dataset, pack, rest, problem):
    with pytest.raises(DataError, match=problem):
        pack(dataset(LINE, yaml=f"train: images/train\n{rest}"))


def test_labels_as_people_save_them(dataset, pack, capsys):
    saved = "\ufeff\r\n1.0\t5e-1  .25 0.2 0.1 \r\n\r\n", POLYGON, "", " \n", None
    data = pack(dataset(*saved))
    assert has_the_box(data[0])
    assert has_the_box(data[1])
    for at in (2, 3, 4):
        assert data[at]["boxes"].shape == (0, 4)
        assert data[at]["labels"].shape == (0,)
    assert "1 image with no label file: images/train/4.jpg" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("2 0.5 0.5 0.1 0.1", "the class 2, and names: has 0 to 1"),
        ("0.5 0.5 0.1 0.1 1", "the class 0.5"),
        ("cat 0.5 0.5 0.1 0.1", "'cat 0.5"),
        ("0 0,5 0,5 0,1 0,1", "'0 0,5"),
        ("0 50 25 20 10", "the number 50"),
        ("0 0.5 nan 0.1 0.1", "the number nan"),
        ("0 0.5 0.5 0.1 0.1 0.93", "a class and 5 numbers"),
    ],
)
def test_a_faulty_line_is_named(dataset, pack, line, problem):
    with pytest.raises(DataError, match=f"labels/train/0.txt.* line 2 of its labels, {problem}"):
        pack(dataset(LINE + line))


def test_labels_that_were_missed_do_not_become_background(dataset, pack):
    with pytest.raises(DataError, match=r"No image of .* has a label file"):
        pack(file := dataset(None, None))
    put("labels/train/1.jpg.txt", LINE, dataset(LINE, None).parent)
    with pytest.raises(DataError, match=r"1.jpg. .*with no image: labels/train/1.jpg.txt"):
        pack(file)


def test_corners_are_not_taken_for_a_centre_and_a_size(dataset, pack):
    with pytest.raises(DataError, match="all would fit as two corners"):
        pack(dataset("0 0.1 0.1 0.6 0.7\n" * 3))


@pytest.mark.parametrize(
    "points", ["0.45 0.22 2 0.55 0.28 1 0 0 0 0 0 0", "0.45 0.22 0.55 0.28 0 0 0 0"]
)
def test_keypoints_need_their_shape(dataset, pack, points):
    line, shape = f"{LINE.strip()} {points}", f"kpt_shape: [4, {len(points.split()) // 4}]"
    with pytest.raises(DataError, match=shape.replace("[", r"\[")):
        pack(dataset(line))
    data = pack(dataset(line, "", yaml=f"{USUAL}{shape}\nflip_idx: [1, 0, 2, 3]"))
    assert has_the_box(data[0])
    assert data[1]["keypoints"].shape == (0, 4, 2)
    assert_allclose(data[0]["keypoints"], [[[45, 11], [55, 14], *[[np.nan] * 2] * 2]])
    assert data._store.spec.fields[-1].flip_pairs == (((0, 1),),)


def test_oriented_boxes_lose_their_angle_only_on_request(dataset, pack):
    with pytest.raises(DataError, match="are oriented boxes"):
        pack(file := dataset(ORIENTED))
    sample = pack(file, fields=["keypoints"])[0]
    assert has_the_box(sample)
    assert_allclose(sample["keypoints"], [[[50, 10], [60, 12.5], [50, 15], [40, 12.5]]])
    assert has_the_box(pack(file, "upright.fb", fields=["image", "boxes", "labels"])[0])


def test_polygons_become_masks(dataset, pack):
    data = pack(dataset("1 0.4 0.2 0.6 0.2 0.6 0.3 0.4 0.3", ""), fields=["masks"])
    expected = np.zeros((1, 50, 100), np.uint8)
    expected[0, 10:15, 40:60] = 1
    assert_array_equal(data[0]["masks"], expected)
    assert data[1]["masks"].shape == (0, 50, 100)


def test_labels_describe_the_upright_photo(dataset, pack):
    (exif := Image.Exif())[274] = 6
    put("images/train/0.jpg", {"exif": exif}, (file := dataset(LINE)).parent)
    sample = pack(file)[0]
    assert sample["image"].shape == (100, 50, 3)
    assert_allclose(sample["boxes"], [[20, 20, 30, 30]])
    assert has_the_box(pack(file, "stored.fb", exif_rotate=False)[0])


@pytest.mark.parametrize("copy", [True, False])
def test_an_update_keeps_class_numbers_and_takes_in_changed_labels(dataset, pack, copy):
    pack(dataset(LINE, "0" + LINE[1:]), copy=copy)
    yaml = "train: images/train\nnames: [ant, cat, dog]"
    data = pack(dataset("2" + LINE[1:], "0" + LINE[1:] + LINE, None, yaml=yaml), update=True)
    assert data.classes == ["cat", "dog", "ant"]
    assert [sample["labels"].tolist() for sample in data] == [[1], [2, 0], []]


def test_classes_must_name_every_class(dataset, pack):
    with pytest.raises(UsageError, match="classes lacks cat"):
        pack(dataset(LINE), classes=["dog"])


def test_archives_and_urls_are_read_in_place(dataset, pack, tmp_path):
    file = dataset(LINE, yaml=f"train: ../train/images\n{NAMES}", images="train/images")
    archive = shutil.make_archive(tmp_path / "set", "zip", file.parent)
    assert has_the_box(pack(f"{archive}/data.yaml", copy=False)[0])
    url = f"memory://{tmp_path.name}/set"
    fsspec.filesystem("memory").put(str(file.parent), url, recursive=True)
    assert has_the_box(pack(f"{url}/data.yaml", "url.fb", copy=False)[0])


def test_a_part_can_be_sent_to_another_machine(dataset):
    part = pickle.loads(pickle.dumps(choose_source(dataset(LINE), Options()).only(np.arange(1))))
    assert_allclose(part._complete([value.read() for value in part.values(0)])[1].array, BOX)
