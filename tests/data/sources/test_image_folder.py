import os
import pickle

import numpy as np
import pytest
import torch
from making import encoded, picture, pillow, write_files

import forebay as fb
from forebay.errors import DataError, UsageError

IMAGE = encoded(picture(8, 8))


def tree(root, *names):
    return write_files(root / "source", dict.fromkeys(names, IMAGE))


def keys(data):
    return [data.key(index) for index in range(len(data))]


@pytest.fixture(params=["folder", "pack"])
def read(request, tmp_path):
    return fb.open if request.param == "folder" else lambda path: fb.pack(path, tmp_path / "pack")


def test_order_and_labels_are_those_of_image_folder(read, tmp_path):
    ordered = [
        "B/x.png",
        "a/10.JPG",
        "a/2.jpg",
        "a/z.v1.jpg",
        "a/in/1.jpg",
        "a/in-2/1.jpg",
        "a/in/deep/1.jpg",
        "a b/é.jpeg",
    ]
    clutter = [
        ".DS_Store",
        "a/._2.jpg",
        "a/Thumbs.db",
        "a/notes.txt",
        ".ipynb_checkpoints/1.jpg",
        "__MACOSX/a/1.jpg",
    ]
    data = read(tree(tmp_path, *ordered[::-1], *clutter))
    assert keys(data) == ordered
    assert data.classes == ["B", "a", "a b"]
    assert data.labels.tolist() == [y for _, y in data] == [0, 1, 1, 1, 1, 1, 1, 2]


def test_a_flat_folder_has_no_labels(read, tmp_path):
    data = read(tree(tmp_path, "1.jpg", "2.jpg"))
    assert (data.classes, data.labels.tolist()) == ([], [-1, -1])


def test_a_name_that_is_not_utf8_is_kept(read, tmp_path):
    name = os.fsdecode(b"caf\xe9/\xff.jpg")
    assert keys(read(tree(tmp_path, name))) == [name]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("loose.jpg", "no class folder holds: loose.jpg"),
        ("b/x.txt", "files but no images in b"),
    ],
)
def test_what_is_not_a_class_needs_the_classes_named(extra, message, read, tmp_path):
    root = tree(tmp_path, "a/1.jpg", extra)
    with pytest.raises(DataError, match=message):
        read(root)
    assert keys(fb.pack(root, tmp_path / "named.fb", classes=["a"])) == ["a/1.jpg"]


def test_pictures_with_rare_endings_are_not_left_out(read, tmp_path):
    names = ["a/1.jpg", "a/2.gif", "a/3.heic"]
    assert keys(read(tree(tmp_path, *names))) == names


def test_a_video_among_images_is_not_left_out(tmp_path):
    with pytest.raises(DataError, match=r"also holds a/4\.mp4"):
        fb.pack(tree(tmp_path, "a/1.jpg", "a/2.jpg", "a/3.jpg", "a/4.mp4"), tmp_path / "p.fb")


def test_splits_are_not_taken_for_classes(read, tmp_path):
    with pytest.raises(DataError, match="holds the splits train, val"):
        read(tree(tmp_path, "train/a/1.jpg", "Val/a/1.jpg"))


def test_a_folder_with_no_images_says_what_it_has(read, tmp_path):
    with pytest.raises(DataError, match=r"no images. Its files: 2 \.txt"):
        read(tree(tmp_path, "a/1.txt", "a/2.txt"))


def test_links_are_followed_but_not_in_circles(read, tmp_path):
    folder = tree(tmp_path, "a/1.jpg")
    (folder / "b").symlink_to("a")
    assert keys(read(folder)) == ["a/1.jpg", "b/1.jpg"]
    (folder / "a/up").symlink_to("..")
    with pytest.raises(DataError, match="link to a folder that holds it"):
        read(folder)


def test_classes_orders_the_labels_and_must_name_them_all(tmp_path):
    folder = tree(tmp_path, "a/1.jpg", "b/1.jpg")
    data = fb.pack(folder, tmp_path / "pack", classes=["b", "unused", "a"])
    assert (keys(data), data.labels.tolist()) == (["a/1.jpg", "b/1.jpg"], [2, 0])
    with pytest.raises(UsageError, match="lacks a"):
        fb.pack(folder, tmp_path / "other", classes=["b"])


@pytest.mark.parametrize(
    ("labels", "numbers", "classes"),
    [
        ({"1.jpg": "dog", "in\\2": "cat"}, [1, 0], ["cat", "dog"]),
        ({"./1": np.int64(2), "in/2.jpg": -1}, [2, -1], ["0", "1", "2"]),
    ],
)
def test_labels_map_keys_with_or_without_their_extension(labels, numbers, classes, tmp_path):
    data = fb.pack(tree(tmp_path, "1.jpg", "in/2.jpg"), tmp_path / "pack", labels=labels)
    assert (data.labels.tolist(), data.classes) == (numbers, classes)


def test_a_key_that_labels_lacks_is_an_error(tmp_path):
    with pytest.raises(DataError, match=r"no entry for 1 sample: 2\.jpg"):
        fb.pack(tree(tmp_path, "1.jpg", "2.jpg"), tmp_path / "pack", labels={"1": 0})


def test_indexing_is_that_of_a_list(packed, folder):
    assert np.array_equal(packed[-1][0], pillow(folder / packed.key(102)))
    with pytest.raises(IndexError):
        packed[103]
    with pytest.raises(ValueError, match="read-only"):
        packed.labels[0] = 1


def test_a_dataset_pickles_and_works_in_torchs_loader(packed, folder):
    for data in (packed, fb.open(folder)):
        copy = pickle.loads(pickle.dumps(data))
        samples = list(torch.utils.data.DataLoader(copy, batch_size=None, num_workers=1))
        assert [y for _, y in samples] == data.labels.tolist()
        assert np.array_equal(samples[7][0], data[7][0])
