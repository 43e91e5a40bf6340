import io
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from typer.testing import CliRunner

import forebay as fb
from forebay.cli.app import app
from forebay.data.files import spool
from forebay.data.packing import shard_writer, shards
from forebay.data.sources import spooled_samples
from forebay.errors import DataError, ForebayWarning, UsageError

datasets = pytest.importorskip("datasets")
datasets.disable_progress_bars()

NAMES = ["zebra", "ant", "crane", "yak"]


def picture(seed, kind="JPEG", turned=False, size=(40, 56)):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6 if turned else 1
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind, exif=exif)
    return buffer.getvalue()


def hugging_face(count=12, **more):
    files = [picture(n, "PNG" if n == 2 else "JPEG", turned=n == 3) for n in range(count)]
    cells = {"image": [{"bytes": file, "path": None} for file in files]}
    cells["label"] = [n % 4 if n != 5 else -1 for n in range(count)]
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=NAMES)}
    for name, (values, feature) in more.items():
        cells[name], features[name] = values, feature
    return datasets.Dataset.from_dict(cells, datasets.Features(features)), files


def assert_same(data, original):
    assert len(data) == len(original)
    for (x, y), row in zip(data, original, strict=True):
        assert np.array_equal(x, np.asarray(row["image"].convert("RGB")))
        assert y == row["label"]


@pytest.mark.parametrize("form", ["object", "shuffled", "streamed", "file", "pattern", "url"])
def test_pixels_labels_and_class_names_are_those_of_datasets(tmp_path, form):
    original, files = hugging_face(id=(list(range(12)), datasets.Value("int32")))
    if form == "shuffled":
        original = original.shuffle(seed=1).with_format("python")
    source = original.to_iterable_dataset() if form == "streamed" else original
    if form == "file":
        original.to_parquet(source := tmp_path / "all.parquet")
    elif form in ("pattern", "url"):
        folder = f"memory:/{tmp_path}" if form == "url" else f"{tmp_path}/data"
        for part in range(2):
            original.shard(2, part).to_parquet(f"{folder}/train-0000{part}-of-00002.parquet")
        source = folder if form == "url" else f"{folder}/train-*"
    data = fb.pack(source, tmp_path / "d.fb")
    assert data.classes == original.features["label"].names
    assert_same(data, original)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "d.fb").glob("*.tar"))
    assert all(file in stored for file in files)
    assert fb.pack(source, tmp_path / "d.fb")._identity == data._identity


def test_images_that_are_only_paths_are_read_and_classes_can_be_reordered(tmp_path):
    paths = [tmp_path / f"{n}.jpg" for n in range(3)]
    for n, path in enumerate(paths):
        path.write_bytes(picture(n))
    original = datasets.Dataset.from_dict({"image": list(map(str, paths)), "label": [0, 1, 0]})
    original = original.cast_column("image", datasets.Image())
    original = original.cast_column("label", datasets.ClassLabel(names=["b", "a"]))
    assert_same(fb.pack(original, tmp_path / "d.fb"), original)
    assert fb.pack(original, tmp_path / "e.fb", classes=["a", "b"]).labels.tolist() == [1, 0, 1]
    original.to_parquet(url := f"memory:/{tmp_path}/t.parquet")
    with pytest.raises(DataError, match="but only the path"):
        fb.pack(url, tmp_path / "f.fb")


def test_fields_take_text_numbers_lists_masks_and_parts_of_structs(tmp_path):
    Image.fromarray(np.full((40, 56), 7, np.uint8)).save(mask := io.BytesIO(), "PNG")
    floats = datasets.List(datasets.List(datasets.Value("float32")))
    original, _ = hugging_face(
        3,
        text=(["é", "", "c"], datasets.Value("string")),
        seg=([{"bytes": mask.getvalue(), "path": None}] * 3, datasets.Image()),
        ids=([[1, 2], [], [3]], datasets.List(datasets.Value("int16"))),
        objects=([{"bbox": [[1, 2, 3, n]]} for n in range(3)], {"bbox": floats}),
        words=([["a", "é"]] * 3, datasets.List(datasets.Value("string"))),
    )
    with pytest.raises(UsageError, match=r"2 columns of pictures.*seg \(picture\).*\n.*fields=\{"):
        fb.pack(original, tmp_path / "d.fb")
    fields = {"image": "image", "mask": "seg", "caption": "text", "label": "label"}
    fields |= {"ids": "ids", "bbox": "objects.bbox", "words": "words"}
    data = fb.pack(original, tmp_path / "d.fb", fields=fields)
    for sample, row in zip(data, original, strict=True):
        assert list(sample) == list(fields)
        assert np.array_equal(sample["mask"], row["seg"])
        assert (sample["caption"], sample["label"]) == (row["text"], row["label"])
        assert (sample["ids"].tolist(), sample["ids"].dtype) == (row["ids"], np.int16)
        assert sample["bbox"].tolist() == row["objects"]["bbox"]
        assert sample["words"] == '["a", "é"]'


def test_a_list_of_classes_and_several_targets_make_vectors(tmp_path):
    tags = [[0, 2], [], [1]], datasets.List(datasets.ClassLabel(names=["p", "q", "r"]))
    a, b = ([1, 0, 1], datasets.Value("int8")), ([0.5, 0, 1], datasets.Value("float64"))
    original, _ = hugging_face(3, tags=tags, a=a, b=b)
    with pytest.raises(UsageError, match=r"several labels.*\n.*target='label'"):
        fb.pack(original, tmp_path / "d.fb")
    data = fb.pack(original, tmp_path / "d.fb", target="tags")
    assert data.classes == ["p", "q", "r"]
    assert [y.tolist() for _, y in data] == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
    original.to_parquet(tmp_path / "t.parquet")
    arguments = ["pack", str(tmp_path / "t.parquet"), str(tmp_path / "e.fb")]
    assert CliRunner().invoke(app, [*arguments, "--target", "a", "--target", "b"]).exit_code == 0
    data = fb.open(tmp_path / "e.fb")
    assert (data.classes, data[0][1].dtype) == (["a", "b"], np.float32)
    assert [y.tolist() for _, y in data] == [[1, 0.5], [0, 0], [1, 1]]


def test_pandas_bytes_are_pictures_and_a_table_stays_a_table(tmp_path):
    frame = pd.DataFrame({"jpg": [picture(0), picture(1)], "breed": ["pug", "akita"], "n": [1, 2]})
    frame.to_parquet(path := tmp_path / "t.parquet")
    data = fb.pack(path, tmp_path / "d.fb", target="breed")
    assert (data.classes, data.labels.tolist()) == (["akita", "pug"], [1, 0])
    assert np.array_equal(data[1][0], Image.open(io.BytesIO(picture(1))))
    with pytest.raises(UsageError, match="no label, and breed, n would be left out"):
        fb.pack(path, tmp_path / "e.fb")
    frame.drop(columns="jpg").to_parquet(path)
    assert fb.pack(path, tmp_path / "f.fb", target="breed")[0][0].dtype == np.float32
    with pytest.raises(UsageError, match=r"no pictures. Its columns are breed \(text\), n "):
        fb.pack(path, tmp_path / "g.fb")


def test_a_bad_row_is_named_or_skipped(tmp_path):
    table = pa.table({"image": [picture(0), None, b"<html>", picture(1)], "label": [0, 1, 0, 1]})
    pq.write_table(table, path := tmp_path / "t.parquet")
    with pytest.raises(DataError, match=r"Row [12] \(from 0\) of .*t.parquet has "):
        fb.pack(path, tmp_path / "d.fb")
    with pytest.warns(ForebayWarning, match="2 bad samples"):
        data = fb.pack(path, tmp_path / "d.fb", on_error="skip")
    assert [data.key(n) for n in range(2)] == ["0", "3"]


def test_splits_unlike_files_and_damage_are_refused(tmp_path):
    original, _ = hugging_face(2)
    with pytest.raises(DataError, match="holds the splits test, train"):
        fb.pack(datasets.DatasetDict(train=original, test=original), tmp_path / "d.fb")
    train, test = (tmp_path / "data" / f"{n}-00000-of-00001.parquet" for n in ("train", "test"))
    original.to_parquet(train)
    original.cast_column("label", datasets.ClassLabel(names=list("abcd"))).to_parquet(test)
    with pytest.raises(DataError, match="holds the splits test, train"):
        fb.pack(tmp_path / "data", tmp_path / "d.fb")
    with pytest.raises(DataError, match="other classes"):
        fb.pack([train, test], tmp_path / "d.fb")
    train.write_bytes(train.read_bytes()[:-20])
    with pytest.raises(DataError, match=r"Could not read .* as Parquet"):
        fb.pack(train, tmp_path / "d.fb")


def test_a_stopped_pack_keeps_its_shards_and_the_spool_shrinks(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SMALLEST", 1 << 15)
    original, _ = hugging_face(200)
    whole = fb.pack(original, tmp_path / "whole.fb")
    write, written, files = shard_writer.write_shard, [], []
    spools = []
    start = spool.Spool.__init__
    monkeypatch.setattr(spool.Spool, "__init__", lambda s, d: spools.append(s) or start(s, d))

    def stopping(shard, *rest):
        if shard.number == 3 and 3 not in written:
            written.append(3)
            raise KeyboardInterrupt
        written.append(shard.number)
        write(shard, *rest)
        files.append(len(spools[-1]._files))

    monkeypatch.setattr(shard_writer, "write_shard", stopping)
    with pytest.raises(KeyboardInterrupt):
        fb.pack(original, tmp_path / "d.fb")
    assert fb.pack(original, tmp_path / "d.fb")._identity == whole._identity
    assert written[:6] == [0, 1, 2, 3, 3, 4]
    assert files[-1] < 12
    assert sorted(os.listdir(tmp_path)) == ["d.fb", "whole.fb"]


def test_a_row_group_is_never_held_whole(tmp_path, monkeypatch):
    noise = os.urandom(1 << 17)
    table = pa.table({"blob": [b"%d" % n + noise for n in range(400)]})
    pq.write_table(table, path := tmp_path / "t.parquet", write_batch_size=4, use_dictionary=False)
    del table
    assert pq.read_metadata(path).num_row_groups == 1
    before, held, append = pa.total_allocated_bytes(), [], spooled_samples.Samples.append

    def watched(samples, sample):
        held.append(pa.total_allocated_bytes())
        append(samples, sample)

    monkeypatch.setattr(spooled_samples.Samples, "append", watched)
    data = fb.pack(path, tmp_path / "d.fb", fields=["blob"])
    assert data[399]["blob"] == b"399" + noise
    assert max(held) - before < os.path.getsize(path) / 2


def test_text_keeps_its_dict_samples_and_gets_its_class_names(tmp_path):
    original = datasets.Dataset.from_dict({"text": ["good", "bad"], "label": [1, 0]})
    original = original.cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))
    data = fb.pack(original, tmp_path / "d.fb")
    assert (list(data), data.classes) == (list(original), ["neg", "pos"])
    data = fb.pack(original, tmp_path / "e.fb", classes=["pos", "neg"])
    assert [data.classes[sample["label"]] for sample in data] == ["pos", "neg"]


def test_a_picture_in_a_repositorys_readme_is_not_the_data(tmp_path):
    hugging_face(3)[0].to_parquet(tmp_path / "repo/data/train-0.parquet")
    (tmp_path / "repo/banner.png").write_bytes(picture(0, "PNG"))
    assert len(fb.pack(tmp_path / "repo", tmp_path / "d.fb")) == 3


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        ({"label": ["cat", "Cat"]}, {}, "Row 1 .*'Cat' was 'cat' before"),
        ({"label": [0, 1], "class": ["a", "b"]}, {}, "several labels"),
        ({"tags": [[0, 1], [2]]}, {"target": "tags"}, r"target of shape \(1,\)"),
        ({"more": [[b"a"], [b"b"]]}, {"fields": ["more"]}, "several files in each cell"),
        ({"label": [picture(0)] * 2}, {}, '"label": "label"'),
    ],
)
def test_labels_and_lists_that_would_be_misread_are_refused(tmp_path, cells, options, message):
    pq.write_table(pa.table({"image": [picture(0)] * 2, **cells}), tmp_path / "t.parquet")
    with pytest.raises(fb.ForebayError, match=message):
        fb.pack(tmp_path / "t.parquet", tmp_path / "d.fb", **options)
