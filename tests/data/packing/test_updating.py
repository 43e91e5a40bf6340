"""`update=True` gives what a fresh pack would, and writes only what changed."""

import json
import os
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from making import (
    encoded,
    epoch_indices,
    flow_tree,
    image_folder,
    picture,
    pillow,
    read_files,
    write_files,
    write_tar,
)
from typer.testing import CliRunner

import forebay as fb
from forebay.cli.app import app
from forebay.data.codecs.label import LabelCodec
from forebay.data.format.index import Index
from forebay.data.packing.changes import pair_up
from forebay.data.packing.unpacker import unpack
from forebay.data.packing.verifier import verify
from forebay.data.sources.fields import FieldSource
from forebay.errors import DataError, UsageError

FIXTURES = Path(__file__).parents[2] / "fixtures"
ENDS = "jpg", "cls"
pytestmark = pytest.mark.usefixtures("small_shards")


def photo(seed, side=24):
    return encoded(picture(side, side, seed))


def photos(root, count, classes=("b", "d"), side=24):
    names = (f"{classes[n % len(classes)]}/{n:03d}.jpg" for n in range(count))
    return write_files(root, {name: photo(n, side) for n, name in enumerate(names)})


def assert_holds(data, source):
    """The pack has the folder's files as Pillow reads them, each in the class of its folder."""
    keys = list(read_files(source))
    assert [data.key(index) for index in range(len(data))] == keys
    for (pixels, label), key in zip(data, keys, strict=True):
        assert np.array_equal(pixels, pillow(source / key))
        assert data.classes[label] == key.partition("/")[0]


def size_of(pack):
    return sum(map(len, read_files(pack).values()))


def written(before, pack):
    return sum(len(data) for name, data in read_files(pack).items() if before.get(name) != data)


@pytest.mark.parametrize("copy", [True, False])
def test_random_updates_give_the_samples_and_order_of_a_fresh_pack(copy, tmp_path):
    source, pack, random = photos(tmp_path / "in", 40), tmp_path / "p", np.random.default_rng(0)
    classes = fb.pack(source, pack, copy=copy, update=True).classes
    for turn in range(12):
        files = random.permutation(sorted(source.glob("*/*"))).tolist()
        files[0].unlink()
        files[1].write_bytes(photo(100 + turn))
        files[2].rename(source / "d" / f"moved{turn}.jpg")
        os.utime(files[3], ns=(turn, turn))
        write_files(source, {f"{random.choice(list('abcd'))}/new{turn}.jpg": photo(200 + turn)})
        classes, earlier = fb.pack(source, pack, update=True).classes, classes
        assert classes[: len(earlier)] == earlier
    data, fresh = fb.open(pack), fb.pack(source, tmp_path / "fresh", copy=copy, classes=classes)
    assert_holds(data, source)
    assert classes == ["b", "d", *classes[2:]]
    assert bool(data._store.manifest.root) != copy
    for shuffle in (True, "blocks"):
        options = {"shuffle": shuffle, "seed": 1}
        assert epoch_indices(data, **options) == epoch_indices(fresh, **options)
    assert verify(pack) == (40, [])
    assert not copy or size_of(pack) < 1.5 * size_of(tmp_path / "fresh")

    before = read_files(pack)
    fb.pack(source, pack, update=True)
    fb.pack(source, pack)
    assert read_files(pack) == before


def test_a_change_of_one_in_a_hundred_reads_one_file_and_writes_little(tmp_path, capsys):
    source, pack = photos(tmp_path / "in", 100, side=160), tmp_path / "p"
    fb.pack(source, pack)
    before, status = read_files(pack), (unread := source / "b/002.jpg").stat()
    unread.write_bytes(bytes(status.st_size))  # Reading it would fail the update.
    os.utime(unread, ns=(status.st_atime_ns, status.st_mtime_ns))
    (source / "b/000.jpg").write_bytes(photo(500, 160))
    with pytest.raises(UsageError, match="Pass update=True"):
        fb.pack(source, pack)
    data = fb.pack(source, pack, update=True)
    assert np.array_equal(data[0][0], pillow(source / "b/000.jpg"))
    assert written(before, pack) < 0.05 * sum(map(len, before.values()))
    assert "0 samples added, 1 changed or relabelled, 0 removed and 99" in capsys.readouterr().err


def test_a_new_class_is_mixed_among_the_others_also_in_a_subset(tmp_path):
    source, pack = photos(tmp_path / "in", 60), tmp_path / "p"
    fb.pack(source, pack)
    data = fb.pack(photos(source, 30, ["a"]), pack, update=True)
    fresh = fb.pack(source, tmp_path / "fresh")
    assert (data.classes, fresh.classes) == (["b", "d", "a"], ["a", "b", "d"])
    ours, theirs = (each.subset(range(0, 90, 2)) for each in (data, fresh))
    options = {"shuffle": "blocks", "seed": 3}
    assert epoch_indices(ours, **options) == epoch_indices(theirs, **options)


def test_a_relabelled_sample_has_its_new_class_in_its_record_too(tmp_path):
    source, pack = photos(tmp_path / "in", 20), tmp_path / "p"
    labels = dict.fromkeys(read_files(source), "dog")
    fb.pack(source, pack, labels=labels)
    data = fb.pack(source, pack, labels=labels | {"b/002.jpg": "cat"}, update=True)
    assert data.classes == ["dog", "cat"]
    assert data.labels.tolist() == [0, 1, *[0] * 18]
    with tarfile.open(max(pack.glob("shard-*"))) as tar:
        assert tar.extractfile("000000020.cls").read() == b"1"


@pytest.mark.parametrize("link", ["c", "003.Sparrow", "b/more"])
def test_a_link_to_a_folder_that_is_gone_removes_nothing(link, tmp_path):
    source, pack = photos(tmp_path / "in", 6), tmp_path / "p"
    (source / link).symlink_to(photos(tmp_path / "disk", 2, "c") / "c")
    fb.pack(source, pack)
    before = read_files(pack)
    shutil.rmtree(tmp_path / "disk")
    with pytest.raises(DataError, match=f"Could not reach .*in/{link}, which may be a link"):
        fb.pack(source, pack, update=True, on_error="skip")
    assert read_files(pack) == before


def test_a_source_that_cannot_be_listed_or_is_empty_removes_nothing(tmp_path, monkeypatch):
    source, pack, scandir = photos(tmp_path / "in", 6), tmp_path / "p", os.scandir

    def refusing(path):
        if path == source / "d":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    fb.pack(source, pack)
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing)
        with pytest.raises(DataError, match=r"Could not list .*in/d: Permission denied"):
            fb.pack(source, pack, update=True)
    for file in source.glob("*/*"):
        file.unlink()
    with pytest.raises(DataError, match="holds no"):
        fb.pack(source, pack, update=True)
    assert len(fb.open(pack)) == 6


def test_the_command_says_how_many_samples_it_removed(tmp_path):
    source, pack = photos(tmp_path / "in", 6), tmp_path / "p"
    fb.pack(source, pack)
    for file in source.glob("d/*"):
        file.unlink()
    result = CliRunner().invoke(app, ["pack", str(source), str(pack), "--update"])
    assert "3 removed and 3 unchanged" in result.output


def test_removing_most_samples_frees_their_space(tmp_path):
    source, pack = photos(tmp_path / "in", 60, "abc"), tmp_path / "p"
    fb.pack(source, pack)
    shutil.rmtree(source / "a")
    shutil.rmtree(source / "b")
    data = fb.pack(source, pack, update=True)
    assert_holds(data, source)
    assert data.classes == ["a", "b", "c"]
    fb.pack(source, tmp_path / "fresh")
    assert size_of(pack) < 1.35 * size_of(tmp_path / "fresh")


@pytest.mark.parametrize("copy", [True, False])
def test_a_tar_that_was_written_again_costs_only_its_changes(copy, tmp_path):
    members = {f"{n}.{end}": [photo(n, 160), b"0"][end == "cls"] for n in range(30) for end in ENDS}
    tar, pack = write_tar(tmp_path / "a.tar", members), tmp_path / "p"
    fb.pack(tar, pack, copy=copy)
    before = read_files(pack)
    del members["3.jpg"], members["3.cls"]
    write_tar(tar, members | {"7.jpg": photo(99, 160)})
    data = fb.pack(tar, pack, update=True)
    expected = [photo(99 if n == 7 else n, 160) for n in range(30) if n != 3]
    assert all(np.array_equal(x, pillow(file)) for (x, _), file in zip(data, expected, strict=True))
    assert not copy or written(before, pack) < 0.15 * sum(map(len, before.values()))


def test_samples_of_a_generator_are_found_again_after_their_numbers_shift(tmp_path):
    samples = [(bytes([n % 50]) * 3000, n % 2) for n in range(100)]
    fb.pack(iter(samples), pack := tmp_path / "p")
    before, samples = read_files(pack), [*samples[1:], (b"new", 2)]
    assert list(fb.pack(iter(samples), pack, update=True)) == samples
    assert written(before, pack) < 0.1 * sum(map(len, before.values()))
    assert verify(pack) == (100, [])


def test_parquet_in_place_follows_a_file_that_was_written_again(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    def pack(files):
        for name, seeds in files.items():
            table = pa.table({"image": [photo(n) for n in seeds], "label": [0] * len(seeds)})
            pq.write_table(table, tmp_path / name, row_group_size=3)
        return fb.pack(str(tmp_path / "*.parquet"), tmp_path / "p", copy=False, update=True)

    pack({"a.parquet": range(6), "b.parquet": range(6, 12)})
    data, seeds = pack({"a.parquet": [0, 1, 2, 30, 5]}), [0, 1, 2, 30, 5, *range(6, 12)]
    assert all(np.array_equal(x, pillow(photo(n))) for (x, _), n in zip(data, seeds, strict=True))
    seen = epoch_indices(data, shuffle="blocks", seed=0)
    assert sorted(index for batch in seen for index in batch) == list(range(11))


def test_videos_keep_their_frames(tmp_path):
    flow_tree(source := tmp_path / "in", {"a": 3, "b": 5, "c": 2, "d": 4}, 8, 8)
    fb.pack(source, pack := tmp_path / "p")
    shutil.rmtree(source / "b")
    flow_tree(source, {"aa": 6}, 8, 8)
    data, fresh = fb.pack(source, pack, update=True), fb.pack(source, tmp_path / "fresh")
    assert [len(x) for x, _ in data] == [3, 6, 2, 4]
    assert all(np.array_equal(a[0], b[0]) for a, b in zip(data, fresh, strict=True))


def test_the_class_numbers_of_boxes_stay(tmp_path):
    source = write_files(tmp_path / "in", {"1.jpg": photo(1), "2.jpg": photo(2)})

    def pack(names):
        images = [{"id": n, "file_name": f"{n}.jpg", "width": 24, "height": 24} for n in (1, 2)]
        boxes = [{"id": n, "image_id": n, "category_id": n, "bbox": [1, 1, 5, 5]} for n in (1, 2)]
        categories = [{"id": n, "name": name} for n, name in enumerate(names, 1)]
        content = {"images": images, "annotations": boxes, "categories": categories}
        (file := tmp_path / "a.json").write_text(json.dumps(content))
        fields = ["image", "boxes", "labels"]
        data = fb.pack(source, tmp_path / "p", annotations=file, fields=fields, update=True)
        return data.classes, [data.classes[sample["labels"][0]] for sample in data]

    first, _ = pack(["cat", "dog"])
    assert pack(["ant", "cat", "dog"]) == ([*first, "ant"], ["ant", "cat"])


def test_an_update_can_change_between_a_copy_and_a_pack_in_place(tmp_path):
    source, pack = photos(tmp_path / "in", 6), tmp_path / "p"
    fb.pack(source, pack)
    assert fb.pack(source, pack, copy=False, update=True)._store.manifest.root
    moved = source.rename(tmp_path / "moved")
    assert_holds(fb.pack(moved, pack, update=True), moved)
    data, kept = fb.pack(moved, pack, copy=True, update=True), moved.rename(tmp_path / "kept")
    assert_holds(data, kept)


def test_bad_files_stop_an_update_or_are_listed_until_they_are_fixed(tmp_path):
    source, pack = photos(tmp_path / "in", 6), tmp_path / "p"
    fb.pack(source, pack)
    (source / "b/000.jpg").write_bytes(b"no picture")
    with pytest.raises(DataError, match=r"000\.jpg"):
        fb.pack(source, pack, update=True)
    assert len(fb.open(pack)) == 6
    with pytest.warns(UserWarning, match="Left out 1 bad sample"):
        assert len(fb.pack(source, pack, update=True, on_error="skip")) == 5
    assert json.loads((pack / "skipped.jsonl").read_text())["key"] == "b/000.jpg"
    assert_holds(fb.pack(photos(source, 1), pack, update=True), source)
    assert not list(pack.glob("skipped*"))


def test_what_an_update_cannot_do_is_refused_and_changes_nothing(tmp_path):
    source, pack = image_folder(tmp_path / "in", 4), tmp_path / "p"
    fb.pack(source, pack, resize=32)
    fb.pack([(b"a", 0), (b"bb", 1)], tmp_path / "named", classes=["cat", "dog"])
    fb.pack((np.ones((4, 2)),), tmp_path / "rows")
    before = read_files(tmp_path)
    for message, given, dest, options in (
        ("resize=32, not None", source, pack, {}),
        ("keeps their numbers", source, pack, {"resize": 32, "classes": ["class1", "class0"]}),
        (r"the fields x \(image\)", [(b"a", 0), (b"bb", 1)], pack, {}),
        ("labels are numbers", [(b"a", 0), (b"ccc", 1)], tmp_path / "named", {}),
        ("update=True cannot", (np.ones((5, 2)),), tmp_path / "rows", {}),
        ("update=True cannot", source, tmp_path / "rows", {}),
    ):
        with pytest.raises(UsageError, match=message):
            fb.pack(given, dest, update=True, **options)
    assert read_files(tmp_path) == before


def test_a_wrong_source_or_forgotten_labels_do_not_replace_the_pack(tmp_path):
    source, pack = photos(tmp_path / "in", 6), tmp_path / "p"
    other = write_files(tmp_path / "val", {"b/000.jpg": photo(50), "d/x.jpg": photo(51)})
    fb.pack(source, pack)
    fb.pack(source, named := tmp_path / "named", labels=dict.fromkeys(read_files(source), "dog"))
    fb.pack(["a", "bb", "ccc"], texts := tmp_path / "texts")
    (tmp_path / "unmounted").mkdir()
    before = read_files(tmp_path)
    for message, given, dest in (
        ("would remove 5 of the 6 samples", other, pack),
        ("would remove 2 of the 3 samples", ["dddd"], texts),
        ("holds no images", tmp_path / "unmounted", pack),
        (r"The source has none\.", source / "b", pack),
        ("has none of them", source, named),
    ):
        with pytest.raises((UsageError, DataError), match=message):
            fb.pack(given, dest, update=True)
    assert read_files(tmp_path) == before
    assert_holds(fb.pack(source, named, classes=["dog", "b", "d"], update=True), source)


def test_a_file_that_was_skipped_is_tried_again_although_its_time_is_the_same(tmp_path):
    source, pack = photos(tmp_path / "in", 4), tmp_path / "p"
    content = (file := source / "b/000.jpg").read_bytes()
    file.write_bytes(bytes(len(content)))
    os.utime(file, ns=(0, 0))
    with pytest.warns(UserWarning, match="Left out 1 bad sample"):
        fb.pack(source, pack, on_error="skip")
    file.write_bytes(content)
    os.utime(file, ns=(0, 0))
    assert_holds(fb.pack(source, pack, update=True), source)


def test_a_pack_of_version_1_keeps_the_records_whose_content_is_the_same(tmp_path):
    pack = shutil.copytree(FIXTURES / "images-v1.fb", tmp_path / "p")
    unpack(fb.open(pack)._store, source := tmp_path / "in")
    old, shard = list(fb.open(pack)), (pack / "shard-00000.tar").read_bytes()
    data = fb.pack(photos(source, 1, ["zebra"]), pack, update=True)
    assert data.classes[-1] == "zebra"
    for (x, y), (old_x, old_y) in zip(data.subset(range(len(old))), old, strict=True):
        assert np.array_equal(x, old_x)
        assert y == old_y
    assert (pack / "shard-00000.tar").read_bytes() == shard
    with tarfile.open(pack / "shard-00001.tar") as tar:
        assert len(tar.getnames()) == 2
    assert verify(pack) == (len(old) + 1, [])


def test_the_fixture_of_an_updated_pack_opens():
    data = fb.open(FIXTURES / "updated-v3.fb")
    assert list(data) == [*[(b"kept", 0)] * 4, (b"changed", 1), (b"added", 2)]
    assert verify(FIXTURES / "updated-v3.fb") == (6, [])


def test_pairing_uses_each_old_value_once():
    random = np.random.default_rng(0)
    for _ in range(50):
        new, old = (random.integers(0, 6, random.integers(0, 12)) for _ in range(2))
        left = {value: np.flatnonzero(old == value).tolist() for value in range(6)}
        assert pair_up(new, old).tolist() == [left[v].pop(0) if left[v] else -1 for v in new]


def test_records_are_kept_if_only_the_order_of_their_members_differs(tmp_path, monkeypatch):
    samples = [{"a": b"a" * n, "label": 0} for n in range(1, 9)]
    with monkeypatch.context() as earlier:  # Like an earlier release: no stamps, the label last.
        earlier.setattr(Index, "stamps", lambda _: None)
        with monkeypatch.context() as writing:
            build = FieldSource.build
            writing.setattr(LabelCodec, "add", lambda *_: None)
            writing.setattr(FieldSource, "build", lambda *a: (build(*a), a[2].add("cls", b"0")))
            fb.pack(samples, pack := tmp_path / "p")
        samples[3]["a"] = b"bbbb"
        data = fb.pack(iter(samples), pack, update=True)
    assert list(data) == samples
    assert np.bincount(data._store.columns["shard"]).tolist()[-1] == 1


def test_an_executor_writes_the_shards_of_an_update(tmp_path):
    source, pack = photos(tmp_path / "in", 10), tmp_path / "p"
    fb.pack(source, pack)
    with ThreadPoolExecutor(2) as executor:
        data = fb.pack(photos(source, 12, "a"), pack, update=True, executor=executor)
    assert_holds(data, source)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize("has_changed", [False, True])
def test_the_samples_of_a_lost_shard_are_packed_again(copy, damage, has_changed, tmp_path, capsys):
    source, pack = photos(tmp_path / "in", 40), tmp_path / "p"
    fb.pack(source, pack, copy=copy)
    damage(pack / "shard-00000.tar")
    if has_changed:
        write_files(source, {"b/new.jpg": photo(99)})
        for path in sorted(source.glob("*/*"))[::2]:
            os.utime(path, ns=(1, 1))
    assert_holds(fb.pack(source, pack, update=True), source)
    assert verify(pack) == (40 + has_changed, [])
    assert "again, whose shards were missing" in capsys.readouterr().err
