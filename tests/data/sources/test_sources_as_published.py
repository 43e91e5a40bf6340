"""Sources with the extras and odd names that published datasets have."""

import json
import zipfile

import numpy as np
import pytest
from PIL import Image

import forebay as fb
from forebay.errors import DataError


def pictures(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), "red").save(root / name)
    return root


@pytest.mark.parametrize(("first", "second"), [("train_augmented", "test"), ("train", "unlabeled")])
def test_splits_with_unlike_names_are_not_classes(tmp_path, first, second):
    names = [
        f"{first}/cat/1.jpg",
        f"{first}/dog/1.jpg",
        f"{second}/cat/2.jpg",
        f"{second}/dog/2.jpg",
    ]
    root = pictures(tmp_path / "pets", *names)
    with pytest.raises(DataError, match="holds the splits"):
        fb.pack(root, tmp_path / "pack")
    data = fb.pack(root, tmp_path / "pack", split="train")
    assert [data.key(at) for at in range(len(data))] == ["cat/1.jpg", "dog/1.jpg"]


def test_a_cover_picture_is_not_a_sample(tmp_path):
    root = pictures(tmp_path / "pets", "Cover.png", "cat/1.jpg", "dog/1.jpg")
    assert fb.pack(root, tmp_path / "pack").labels.tolist() == [0, 1]


def test_the_phases_of_a_project_are_not_splits(tmp_path):
    phases = ["design", "dev", "test", "release"]
    rows = "".join(f"{at * 7 % 11}.5,{phases[at % 4]},{at % 3}\n" for at in range(60))
    (tmp_path / "bugs.csv").write_text("hours,phase,y\n" + rows)
    assert len(fb.pack(tmp_path / "bugs.csv", tmp_path / "pack", target="y")) == 60


@pytest.mark.parametrize("kind", [list, iter])
def test_the_first_chats_may_be_empty(tmp_path, kind):
    chats = [[], [], [{"role": "user", "content": "Hello"}], []]
    data = fb.pack(kind([{"messages": chat} for chat in chats]), tmp_path / "pack")
    assert [json.loads(data[at]["messages"]) for at in range(4)] == chats


def test_an_arrow_file_packs_from_its_path(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = {"x": [[1.0, 2.0], [3.0, 4.0]], "label": [1, 0]}
    datasets.Dataset.from_dict(rows).save_to_disk(tmp_path / "saved")
    data = fb.pack(next((tmp_path / "saved").glob("*.arrow")), tmp_path / "pack")
    assert [np.asarray(data[at]["x"]).tolist() for at in range(2)] == rows["x"]
    assert data.labels.tolist() == rows["label"]


@pytest.mark.parametrize("name", ["part2.txt", "more.csv.gz"])
def test_a_part_of_a_zipped_table_is_not_left_out(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("part1.csv", "x,y\n1.5,0\n2.5,1\n")
        archive.writestr(name, "x,y\n3.5,0\n")
    with pytest.raises(DataError, match=f"{name} seems to be a part of the table"):
        fb.pack(tmp_path / "t.zip", tmp_path / "pack", target="y")
