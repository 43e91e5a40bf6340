"""A concatenation gives what its parts give alone, and `with_field` what the array holds."""

import json
import pickle

import numpy as np
import pytest
import torch
from making import (
    damage_record,
    encoded,
    flow_tree,
    forge,
    index_table,
    npy,
    people,
    picture,
    pillow,
    write_files,
    write_table,
)

import forebay as fb
import forebay.transforms as T
from forebay.data.codecs.joined import Numbering
from forebay.data.concat import concat
from forebay.data.tokens import tokens
from forebay.errors import DataError, ForebayError, UsageError

CROP = [T.CenterCrop(32)]


def rows(data, batch_size=7, **options):
    """Each sample's index, with its row of each field."""
    found = []
    with fb.Loader(data, batch_size, output="numpy", with_index=True, **options) as loader:
        for *fields, indices in loader:
            fields = list(fields[0].values()) if isinstance(fields[0], dict) else fields
            found += [(i, [f[at].copy() for f in fields]) for at, i in enumerate(indices.tolist())]
    return found


def in_order(data, **options):
    return [fields for _, fields in sorted(rows(data, **options), key=lambda row: row[0])]


def assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    for one, other in zip(ours, theirs, strict=True):
        for field, expected in zip(one, other, strict=True):
            np.testing.assert_array_equal(field, expected)


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    """A folder whose classes overlap with those of `packed`, and its pack."""
    root = tmp_path_factory.mktemp("pets")
    names = ["ant", "class3", "class1"]
    files = {f"{names[n % 3]}/{n:04d}.jpg": encoded(picture(130, 140 + n, n)) for n in range(9)}
    write_files(root / "pets", files)
    return root / "pets", fb.pack(root / "pets", root / "pets.fb")


def test_samples_and_classes_are_those_of_the_files(folder, packed, pets):
    some = packed.subset([50, 3, 3, 90])
    both = concat([some, concat([pets[1].subset([8, 0]), fb.open(pets[0])]), packed.subset([7])])
    roots = [folder] * 4 + [pets[0]] * 11 + [folder]
    assert both.classes == [*packed.classes, "ant"]
    assert len(both) == len(roots)
    copy, loaded = pickle.loads(pickle.dumps(both)), in_order(both, transform=CROP, shuffle=True)
    for at, root in enumerate(roots):
        pixels, name = pillow(root / both.key(at)), both.key(at).split("/")[0]
        top, left = (round((side - 32) / 2) for side in pixels.shape[:2])
        assert_same([both[at], copy[at]], [(pixels, both.classes.index(name))] * 2)
        assert both.labels[at] == loaded[at][1] == both.classes.index(name)
        assert (loaded[at][0].transpose(1, 2, 0) == pixels[top : top + 32, left : left + 32]).all()
    assert "in part 1" in repr(fb.Loader(both, transform=CROP))


def test_packs_stay_on_the_fast_path(packed, pets, monkeypatch):
    indexed = np.flatnonzero(index_table(packed._store.path)["x.crop_size"])
    parts = [pets[1], packed.subset(indexed[::5])]
    expected = [x for part in parts for x, _ in in_order(part, transform=CROP)]
    both = concat(parts).with_field("number", np.arange(len(expected)))
    monkeypatch.setattr("forebay.data.codecs.image.ImageCodec._region", None)
    monkeypatch.setattr("forebay.data.codecs.attached.AttachedCodec.value", None)
    for shuffle in (True, "blocks"):
        assert_same(
            in_order(both, transform=CROP, shuffle=shuffle),
            list(zip(expected, both.labels, range(len(both)), strict=True)),
        )


def test_the_hot_set_counts_what_the_parts_use_and_a_pack_once(packed):
    def measures(data):
        with fb.Loader(data, 4, transform=CROP) as loader:
            return loader._measures()["data_bytes"], loader._engine._storage._cache.wanted

    few = packed.subset(range(5))
    assert measures(concat([packed, fb.open(packed._store.path)])) == measures(packed)
    assert measures(concat([few, few.subset([0])]))[1] < measures(packed)[1] / 4


def test_a_remote_part_and_a_damaged_one(pets, tmp_path):
    import fsspec

    local = fb.pack(pets[0], tmp_path / "local.fb")
    expected = in_order(local, transform=CROP)
    fsspec.filesystem("memory").put(str(tmp_path / "local.fb"), "/concat/far.fb", recursive=True)
    far = fb.open("memory://concat/far.fb", cache_dir=tmp_path / "cache", disk="64MB")
    assert_same(in_order(concat([far, local]), transform=CROP, shuffle=True), expected * 2)
    damage_record(tmp_path / "local.fb", 2)
    with pytest.raises(DataError, match=f"{local.key(2)} in .*local.fb"):
        rows(concat([far, local]), transform=CROP)


def test_masks_and_boxes_in_any_order_of_fields(tmp_path):
    def sample(n):
        mask = encoded(picture(50, 60, n)[..., 0] // 64, "PNG")
        boxes = fb.Boxes([[n, 2, 40, 30]] * (1 + n % 2))
        return {"image": fb.Image(encoded(picture(50, 60, n))), "mask": fb.Mask(mask), "b": boxes}

    first = fb.pack([sample(n) for n in range(3)], tmp_path / "a.fb")
    second = fb.pack([dict(reversed(sample(n).items())) for n in range(3, 5)], tmp_path / "b.fb")
    expected = in_order(first, transform=CROP) + [f[::-1] for f in in_order(second, transform=CROP)]
    assert_same(in_order(concat([first, second]), transform=CROP, shuffle=True), expected)


def test_videos_that_are_stored_in_different_ways(tmp_path):
    frames = [picture(40, 48, n) for n in range(5)]
    write_files(tmp_path / "a", {f"v/{n}.jpg": encoded(frame) for n, frame in enumerate(frames)})
    write_files(tmp_path / "b", {f"w/{n}.npy": npy(frame) for n, frame in enumerate(frames[1:])})
    parts = [fb.pack(tmp_path / name, tmp_path / f"{name}.fb", frames=True) for name in "ab"]
    steps = [T.CenterClip(2), T.CenterCrop(32)]
    expected = [row for part in parts for row in in_order(part, transform=steps)]
    assert_same(in_order(concat(parts), transform=steps), expected)
    assert_same(in_order(concat(parts[::-1]), transform=steps), expected[::-1])
    flow_tree(tmp_path / "flow", {"f": 3})
    with pytest.raises(UsageError, match=r"(?s)video of 3 uint8.*flow of 2 float32"):
        concat([parts[0], fb.pack(tmp_path / "flow", tmp_path / "flow.fb")])


@pytest.mark.parametrize("is_held", [True, False])
def test_rows(tmp_path, monkeypatch, is_held):
    monkeypatch.setattr("forebay.data.stores.concat._STAGED_BYTES", 200)
    monkeypatch.setattr("forebay.loader.sizing._HELD_SHARE", 0.75 * is_held)
    x, y = np.arange(150, dtype=np.float32).reshape(50, 3), np.arange(50) % 3 - 1
    first = fb.pack((x[:30], y[:30]), tmp_path / "a.fb", classes=["no", "yes"])
    second = fb.pack((x[30:], y[30:]), tmp_path / "b.fb", classes=["yes", "maybe"])
    chosen, y = [*range(49, 29, -1), 4, 4], np.where(np.arange(50) < 30, y, y + (y >= 0))
    both = concat([first, concat([second.subset(range(19, -1, -1)), first.subset([4, 4])])])
    assert both.classes == ["no", "yes", "maybe"]
    expected = [(x[at], y[at], -n) for n, at in enumerate([*range(30), *chosen])]
    both = both.with_field("minus", -torch.arange(52))
    assert_same(in_order(both, shuffle=True), expected)
    assert_same([sample.values() for sample in both], expected)

    shard = tmp_path / "b.fb/shard-00000.tar"
    shard.write_bytes(shard.read_bytes()[:512] + b"\xff" * 28 + shard.read_bytes()[540:])
    with pytest.warns(UserWarning, match="b.fb"):
        kept = rows(both, on_error="skip")
    assert len(kept) == 51
    assert_same([fields for _, fields in kept], [expected[index] for index, _ in kept])


@pytest.mark.parametrize("is_held", [True, False])
def test_tokens_of_different_widths_under_a_mix(tmp_path, monkeypatch, is_held):
    monkeypatch.setattr("forebay.loader.sizing._HELD_SHARE", 0.75 * is_held)
    texts = np.arange(801, dtype=np.uint16), np.arange(70_000, 70_161, dtype=np.uint32)
    parts, expected = [], []
    for number, text in enumerate(texts):
        np.save(tmp_path / f"{number}.npy", text)
        parts.append(tokens(tmp_path / f"{number}.npy", length=8))
        expected += zip(text[:-1].reshape(-1, 8), text[1:].reshape(-1, 8), strict=True)
    found = rows(pickle.loads(pickle.dumps(concat(parts))), shuffle=True, mix=[1, 1])
    assert sum(index >= 100 for index, _ in found) == 60
    assert_same([fields for _, fields in found], [expected[index] for index, _ in found])


def test_what_cannot_be_joined(packed, pets, tmp_path):
    arrays = fb.pack((np.zeros((4, 3), np.float32), np.arange(4)), tmp_path / "rows.fb")
    with pytest.raises(UsageError, match=r"\(x: image, y: class.*\n.*rows.fb.*\(x: 3 float32, y"):
        concat([packed, arrays])
    for parts in ([], packed, [packed, [1, 2]], [packed, "a.fb"]):
        with pytest.raises(UsageError, match=r"fb\.concat"):
            concat(parts)
    with pytest.raises(DataError, match="names both"):
        concat([pets[1], fb.open(pets[0])]).subset([pets[1].key(0)])
    assert len(concat([pets[1], pets[1]]).subset([pets[1].key(0)])) == 1
    one, other = (write_table(tmp_path / f"{seed}.csv", people(40, seed)) for seed in (0, 1))
    first = fb.pack(one, tmp_path / "0.fb", target="rich")
    with pytest.raises(UsageError, match="like="):
        concat([first, fb.pack(other, tmp_path / "1.fb", target="rich")])
    alike = fb.pack(other, tmp_path / "2.fb", like=first)
    assert_same(in_order(concat([first, alike]), shuffle=True), [*first, *alike])


def test_the_labels_of_coco_boxes_are_merged_by_name(tmp_path):
    write_files(tmp_path / "images", {"0.jpg": encoded(picture(40, 40))})
    parts = []
    for names in (["cat", "dog"], ["emu", "cat"]):
        box = {"image_id": 1, "bbox": [8, 8, 9, 9], "iscrowd": 0}
        described = {
            "images": [{"id": 1, "file_name": "0.jpg", "height": 40, "width": 40}],
            "categories": [{"id": n, "name": name} for n, name in enumerate(names, start=1)],
            "annotations": [box | {"id": n, "category_id": n} for n in (1, 2)],
        }
        (path := tmp_path / f"{names[0]}.json").write_text(json.dumps(described))
        parts.append(fb.pack(tmp_path / "images", path.with_suffix(".fb"), annotations=path))
    (batch,) = fb.Loader(both := concat(parts), 2, transform=[*CROP, T.SanitizeBoundingBoxes()])
    found = [[both.classes[n] for n in labels] for labels in (*batch["labels"], both[1]["labels"])]
    assert found == [["cat", "dog"], ["emu", "cat"], ["emu", "cat"]]


def test_vectors_of_targets_must_have_the_same_names(tmp_path):
    parts = []
    for names in (["sea", "sky"], ["sky", "sea"]):
        path = tmp_path / f"{names[0]}.fb"
        fb.pack((np.zeros((2, 1)), np.eye(2)), path)
        forge(path, lambda manifest, _, names=names: manifest.update(classes=names))
        parts.append(fb.open(path))
    assert concat([parts[1]] * 2).classes == ["sky", "sea"]
    with pytest.raises(UsageError, match="same classes, in the same order"):
        concat(parts)


def test_classes_of_one_part_that_share_a_name_stay_apart():
    from forebay.data.class_names import merge_classes

    names, (_, second) = merge_classes([["crane", "hen", "crane"], ["hen", "crane", "crane"]])
    assert (names, second.tolist()) == (["crane", "hen", "crane"], [1, 0, 2, -1])


def test_a_field_follows_the_samples_of_a_subset(packed):
    some, logits = packed.subset([5, 9, 5, 70]), np.arange(12, dtype=">f4").reshape(4, 3)
    data = some.with_field("logits", logits).subset([2, 0, 3]).with_field("w", [0.5, 1.5, 2.5])
    assert list(data[0]) == ["x", "y", "logits", "w"]
    alone = in_order(some, transform=CROP)
    expected = [(*alone[at], logits[at], n + 0.5) for n, at in enumerate([2, 0, 3])]
    assert_same(in_order(data, transform=CROP), expected)
    assert_same(in_order(data, transform=[*CROP, lambda sample: sample]), expected)
    assert_same(in_order(concat([data, data]), transform=CROP, shuffle=True), expected * 2)
    data[0]["logits"][:] = -1
    assert logits.min() == 0


def test_a_field_counts_in_the_budget_unless_it_is_mapped(packed, tmp_path):
    shape = 104, 1 << 16
    mapped = np.lib.format.open_memmap(tmp_path / "wide.npy", "w+", np.float32, shape)
    mapped[:, -1] = np.arange(104)
    options = {"transform": CROP, "memory": "20MB", "workers": 0}
    with pytest.raises(ForebayError, match="the index"):
        fb.Loader(packed.with_field("wide", np.zeros(shape, np.float32)[1:]), 2, **options)
    stored = pickle.dumps(packed.with_field("wide", mapped[:0:-1]))
    assert len(stored) < 2000
    assert next(iter(fb.Loader(pickle.loads(stored), 2, **options)))["wide"][1, -1] == 102
    mapped[50, 0] = 1
    with pytest.raises(DataError, match="has changed"):
        pickle.loads(stored)


def test_a_state_knows_the_field_and_the_parts(packed, pets):
    values = np.arange(103)
    state = fb.Loader(packed.with_field("v", values)).state_dict()
    fb.Loader(packed.with_field("v", torch.arange(103))).load_state_dict(state)
    for other in (packed, packed.with_field("v", values[::-1]), packed.with_field("w", values)):
        with pytest.raises(DataError, match="other data"):
            fb.Loader(other).load_state_dict(state)
    state = fb.Loader(concat([packed, pets[1]])).state_dict()
    with pytest.raises(DataError, match="other data"):
        fb.Loader(concat([pets[1], packed])).load_state_dict(state)


def test_fields_that_are_refused(packed):
    values = np.zeros(103)
    for name, array, message in [
        ("y", values, "already have"),
        (values, "v", "a name and then"),
        ("v", values[1:], r"each of the 103 samples.*\(102,\)"),
        ("v", ["text"] * 103, "array of numbers"),
        ("v", torch.zeros(103, dtype=torch.bfloat16), "float16 or float32"),
    ]:
        with pytest.raises(UsageError, match=message):
            packed.with_field(name, array)
    with pytest.raises(UsageError, match="logits would still describe the unmixed"):
        fb.Loader(packed.with_field("logits", values), transform=[*CROP, T.CutMix()])


def test_every_slice_of_parts_and_subsets_is_collected_in_order():
    parts, rows = [np.arange(3), np.arange(10, 15), np.arange(20, 22)], np.array([4, 0, 4])
    numbering, whole = Numbering([3, 3, 2], [None, rows, None]), [0, 1, 2, 14, 10, 14, 20, 21]
    for some in (slice(a, b, step) for a in range(9) for b in range(10) for step in (1, 2)):
        assert numbering.collect(some, lambda n, _, at: parts[n][at]).tolist() == whole[some]
