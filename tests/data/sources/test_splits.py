"""`split=` chooses one split of any source, and a source with several needs it."""

import io
import json
import shutil
import tarfile

import datasets
import pandas as pd
import pytest
from PIL import Image

import forebay as fb
from forebay.cli.pack import pack as pack_command
from forebay.data import split_names
from forebay.errors import DataError, UsageError
from forebay.memory.budget import as_budget
from forebay.train.tasks.job import Job
from forebay.train.tasks.tables import TableTask

SIZES = {"train": 6, "validation": 4, "test": 2}
ROWS = [(split, n) for split, size in SIZES.items() for n in range(size)]


def png():
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def tree(root, *names):
    for name in names:
        write(root / name, png())
    return root


def pictures(pattern):
    def make(root):
        return tree(root, *(pattern.format(split=s, label="ab"[n % 2], n=n) for s, n in ROWS)), {}

    return make


def tables(pattern, *others):
    def make(root):
        for split, size in SIZES.items():
            text = "size,kind\n" + "".join(f"{n * 7 % 11}.5,{'ab'[n % 2]}\n" for n in range(size))
            write(root / pattern.format(split=split), text.encode())
        for name in others:
            write(root / name, b"About the data.")
        return root, {"target": "kind"}

    return make


def tars(tar_name, member_name="{split}{n}"):
    def make(root):
        for split, n in ROWS:
            (path := root / tar_name.format(split=split)).parent.mkdir(parents=True, exist_ok=True)
            with tarfile.open(path, "a") as tar:
                for ending, data in (("png", png()), ("cls", b"%d" % (n % 2))):
                    member = tarfile.TarInfo(f"{member_name.format(split=split, n=n)}.{ending}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        return root, {}

    return make


def archived(make, kind):
    def make_archive(root):
        _, options = make(root)
        return shutil.make_archive(str(root), kind, root.parent, root.name), options

    return make_archive


def matching(make, pattern):
    return lambda root: (str(root / pattern), make(root)[1])


def hub(root):
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=["a", "b"])
    )
    columns = {
        split: {"image": [{"bytes": png(), "path": None}] * size, "label": [0, 1] * (size // 2)}
        for split, size in SIZES.items()
    }
    parts = {split: datasets.Dataset.from_dict(it, features) for split, it in columns.items()}
    return datasets.DatasetDict(parts), {}


def saved_hub(root):
    hub(root)[0].save_to_disk(root)
    return root, {}


def streamed_hub(root):
    parts = {split: part.to_iterable_dataset() for split, part in hub(root)[0].items()}
    return datasets.IterableDatasetDict(parts), {}


def parquet(root):
    for split, part in hub(root)[0].items():
        part.to_parquet(root / "data" / f"{split}-00000-of-00001.parquet")
    return root, {}


def coco(root):
    pictures("{split}2017/{n}.png")(root)
    for split, size in SIZES.items():
        images = [{"id": n, "file_name": f"{n}.png", "width": 8, "height": 8} for n in range(size)]
        boxes = [
            {"id": n, "image_id": n, "category_id": 1, "bbox": [1, 1, 4, 4]} for n in range(size)
        ]
        content = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "a"}]}
        write(root / "annotations" / f"instances_{split}2017.json", json.dumps(content).encode())
    return root, {}


def column(root):
    rows = [(n * 7 % 11 + 0.5, "ab"[n % 2], split) for split, n in ROWS]
    return pd.DataFrame(rows, columns=["size", "kind", "split"]), {"target": "kind"}


def table_of_paths(root):
    pictures("{split}{n}.png")(root)
    text = "path,kind,split\n" + "".join(f"{s}{n}.png,{'ab'[n % 2]},{s}\n" for s, n in ROWS)
    write(root / "all.csv", text.encode())
    return root / "all.csv", {"root": root, "target": "kind"}


def metadata(root):
    pictures("{split}/{n}.png")(root)
    text = "file_name,label\n" + "".join(f"{s}/{n}.png,{'ab'[n % 2]}\n" for s, n in ROWS)
    write(root / "metadata.csv", text.encode())
    return root, {}


SOURCES = {
    "classes in splits": pictures("{split}/{label}/{n}.png"),
    "splits in classes": pictures("{label}/{split}/{n}.png"),
    "wrapped classes": pictures("data/{split}/{split}/{label}/{n}.png"),
    "no classes": pictures("seg_{split}/{n}.png"),
    "zip": archived(pictures("{split}/{label}/{n}.png"), "zip"),
    "tar": archived(pictures("{split}/{label}/{n}.png"), "gztar"),
    "tables": tables("adult_{split}.csv", "README.md"),
    "folders of tables": tables("{split}/part-0.csv"),
    "zip of tables": archived(tables("{split}.csv"), "zip"),
    "pattern of tables": matching(tables("{split}.csv"), "*.csv"),
    "shards": tars("{split}-000.tar"),
    "folders of shards": tars("{split}/000.tar"),
    "pattern of shards": matching(tars("{split}-000.tar"), "*.tar"),
    "members": tars("all.tar", "{split}/{n}"),
    "coco with annotations": lambda root: (coco(root)[0], {"annotations": root / "annotations"}),
    "zip of coco": archived(coco, "zip"),
} | {
    make.__name__: make
    for make in (hub, saved_hub, streamed_hub, parquet, coco, column, table_of_paths, metadata)
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_with_splits_needs_one_chosen(name, tmp_path):
    source, options = SOURCES[name](tmp_path / "source")
    with pytest.raises(DataError, match=r'splits test, train, validation\.\n.*split="train"'):
        fb.pack(source, tmp_path / "all.fb", **options)
    with pytest.raises(UsageError, match=r"no split 'extra'.\n.* test, train, validation"):
        fb.pack(source, tmp_path / "all.fb", split="extra", **options)
    assert len(fb.pack(source, tmp_path / "train.fb", split="train", **options)) == 6
    data = fb.pack(source, tmp_path / "val.fb", split="val", **options)
    assert len(data) == 4
    if "coco" in name:
        assert data.classes == ["0", "a"]
    elif "classes" in name:
        assert data.classes == ([] if name == "no classes" else ["a", "b"])
    with pytest.raises(UsageError, match="another source or with other options"):
        fb.pack(source, tmp_path / "train.fb", split="test", **options)


@pytest.mark.parametrize("name", ["splits in classes", "tables", "shards", "hub", "column"])
def test_splits_are_joined_on_request(name, tmp_path):
    source, options = SOURCES[name](tmp_path / "source")
    assert len(fb.pack(source, tmp_path / "two.fb", split="train+val", **options)) == 10
    assert len(fb.pack(source, tmp_path / "all.fb", split="all", **options)) == 12


def test_a_source_without_splits_refuses_one(tmp_path):
    for source in (tree(tmp_path / "pets", "a/1.png", "b/1.png"), [(b"a", 0), (b"b", 1)]):
        with pytest.raises(UsageError, match="has no splits"):
            fb.pack(source, tmp_path / "p.fb", split="train")


@pytest.mark.parametrize(
    ("paths", "splits"),
    [
        (["test/a/train.csv", "test/a/dev.csv"], ["train", "dev"]),
        (["speed_test_train.csv", "speed_test_val.csv"], ["train", "val"]),
        (["latest.csv", "interval.csv", "constraint.csv"], ["", "", ""]),
        (["vehicle=train/0.csv", "vehicle=test/0.csv"], ["", ""]),
        (["split=train/0.csv", "split=test/0.csv"], ["train", "test"]),
        (["train-00000-of-00001.parquet", "extra-00000-of-00001.parquet"], ["train", "extra"]),
    ],
)
def test_the_splits_of_files(paths, splits):
    assert split_names.of_files(paths) == splits


def test_another_spelling_is_taken_only_if_it_is_clear():
    assert split_names.choose(["train", "dev"], "validation", "data") == {"dev"}
    assert split_names.choose(["train", "dev", "valid"], "val", "data") == {"valid"}
    for names in (["val", "valid"], ["dev", "eval"], ["train", "test"]):
        with pytest.raises(UsageError, match="Give split= one of"):
            split_names.choose(names, "validation", "data")


@pytest.mark.parametrize(
    "classes", [["bus", "test_tube", "train"], ["mask", "no_mask"], ["face", "mask"]]
)
def test_classes_that_resemble_splits_or_masks_are_classes(classes, tmp_path):
    root = tree(tmp_path / "source", *(f"{name}/{n}.png" for name in classes for n in range(2)))
    assert fb.pack(root, tmp_path / "p.fb").classes == fb.open(root).classes == classes


@pytest.mark.parametrize(
    "names",
    [
        ("images/1.jpg", "masks/1.png"),
        ("JPEGImages/1.jpg", "SegmentationClass/1.png", "ImageSets/a.txt"),
        ("images/1.jpg", "labels/1.txt"),
        ("rgb/1.png", "depth/1.png"),
        ("lungs/1.png", "gt/1_mask.png"),
        ("case1/images/1.png", "case1/masks/a.png"),
    ],
)
def test_images_beside_their_targets_are_not_classes(names, tmp_path):
    root = tree(tmp_path / "source", *names)
    for read in (fb.open, lambda root: fb.pack(root, tmp_path / "p.fb")):
        with pytest.raises(DataError, match="these folders are not classes"):
            read(root)


def test_the_command_refuses_tars_of_several_splits_that_a_shell_lists(tmp_path):
    root, _ = tars("{split}-000.tar")(tmp_path / "source")
    listed = sorted(map(str, root.iterdir()))
    with pytest.raises(DataError, match="holds the splits"):
        pack_command(listed, str(tmp_path / "all.fb"))
    pack_command(listed, str(tmp_path / "test.fb"), split="test")
    assert len(fb.open(tmp_path / "test.fb")) == 2
    assert len(fb.pack(listed, tmp_path / "all.fb")) == 12


def test_training_refuses_a_table_with_a_column_of_splits(tmp_path):
    column(tmp_path)[0].to_csv(path := tmp_path / "all.csv", index=False)
    with pytest.raises(DataError, match=r"column split of .* holds the splits"):
        TableTask(Job(str(path), target="kind"), as_budget(None), fb.open)
