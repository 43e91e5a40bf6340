"""Boxes, keypoints, flow, instance masks and nested dicts in packs."""

import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from making import ROOT, damage_record, encoded, flo, flow_field, forge, picture, read_files
from numpy.testing import assert_array_equal
from PIL import Image

import forebay as fb
from forebay.data.packing.unpacker import unpack
from forebay.data.packing.verifier import verify
from forebay.errors import DataError, UsageError
from forebay.media import images, instances

SIZE = 64, 80
JPEG = encoded(picture(*SIZE), quality=95)


def target(count):
    random = np.random.default_rng(count)
    return {
        "boxes": random.uniform(0, 30, (count, 4)).astype(np.float32),
        "points": random.uniform(0, 30, (count, 3, 2)[:: 1 + count % 2]).astype(np.float32),
        "masks": random.random((count, *SIZE)) < 0.3,
        "classes": random.integers(9, size=SIZE, dtype=np.uint8),
        "flow": flow_field(*SIZE, count),
        "labels": np.arange(count),
    }


def sample(count):
    marks = {"points": fb.Keypoints, "masks": fb.Mask, "classes": fb.Mask, "flow": fb.Flow}
    marks |= {"boxes": lambda boxes: fb.Boxes(boxes, "xywh"), "labels": np.array}
    return Image.open(io.BytesIO(JPEG)), {k: marks[k](v) for k, v in target(count).items()}


@pytest.fixture
def pack(tmp_path):
    fb.pack(list(map(sample, range(4))), tmp_path / "pack")
    return tmp_path / "pack"


def version(pack):
    return json.loads((pack / "manifest.json").read_text())["version"]


def test_samples_come_back_as_arrays(pack):
    for count, (image, found) in enumerate(fb.open(pack)):
        assert_array_equal(image, Image.open(io.BytesIO(JPEG)))
        assert list(found) == list(target(count))
        for name, expected in target(count).items():
            assert_array_equal(found[name], expected, strict=True)
            assert found[name].flags.writeable
    assert (version(pack), verify(pack)) == (3, (4, []))
    damage_record(pack, 2)
    assert [fault.key for fault in verify(pack)[1]] == ["2"]


@pytest.mark.parametrize("name", ["masks", "classes", "flow"])
def test_only_the_box_is_decoded(pack, name):
    store = fb.open(pack)._store
    codec = next(codec for codec in store.codecs if codec.field.name == f"y.{name}")
    for index, record in store.scan_records():
        own = np.array([index])
        assert codec.sizes(own).tolist() == [list(SIZE)]
        scratch = np.empty(codec.scratch_bytes(own, codec.sizes(own))[0], np.uint8)
        ((pixels, top, left),) = codec.regions(index, record, (5, 17, 40, 61), scratch)
        whole = target(index)[name]
        whole = whole.transpose(2, 0, 1) if name == "flow" else whole
        assert_array_equal(pixels, whole[..., 5:40, 17:61], strict=True)
        assert (top, left, pixels.flags.c_contiguous, pixels.flags.writeable) == (5, 17, True, True)


def test_unpacking_gives_usable_files(pack, tmp_path):
    unpack(fb.open(pack)._store, out := tmp_path / "out")
    assert (out / "2.x.jpg").read_bytes() == JPEG
    assert (out / "2.y.flow.flo").read_bytes() == flo(target(2)["flow"])
    for name in ("boxes", "points", "masks", "labels"):
        assert_array_equal(np.load(out / f"2.y.{name}.npy"), target(2)[name], strict=True)


def test_an_executor_writes_the_same_bytes(pack, tmp_path):
    class Pickling(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            return super().submit(function, *pickle.loads(pickle.dumps(arguments)))

    with Pickling(1) as executor:
        fb.pack(list(map(sample, range(4))), tmp_path / "other", executor=executor)
    assert read_files(tmp_path / "other") == read_files(pack)


def test_a_changed_jpeg_is_stored_as_it_now_is(tmp_path):
    drawn, drafted = Image.open(io.BytesIO(JPEG)), Image.open(io.BytesIO(JPEG))
    drawn.putpixel((0, 0), (1, 2, 3))
    drafted.draft("RGB", (40, 32))
    data = fb.pack([(image, fb.Boxes([])) for image in (drawn, drafted)], tmp_path / "pack")
    assert (data[0][0][0, 0].tolist(), data[1][0].shape) == ([1, 2, 3], (32, 40, 3))


def test_a_pillow_image_beside_a_mask_is_stored_as_an_image(tmp_path):
    data = fb.pack([(Image.new("L", (3, 2)), fb.Mask([[1, 2, 3]] * 2))], pack := tmp_path / "pack")
    assert (version(pack), data[0][0].shape) == (3, (2, 3, 3))
    assert "box_format" not in (pack / "manifest.json").read_text()


def test_nested_dicts_keep_their_shape_and_label(tmp_path):
    samples = [{"a": {"b": {"c": n}, "label": 7}, "label": n} for n in range(3)]
    data = fb.pack(samples, tmp_path / "dicts")
    assert (list(data), data.labels.tolist()) == (samples, [0, 1, 2])
    assert fb.pack([({"a": 5, "b": 6}, 1)], tmp_path / "pairs").labels.tolist() == [1]
    with pytest.raises(UsageError, match=r"Name the field 'b\.c'"):
        fb.pack([{"a": {"b.c": 1}}], tmp_path / "dotted")


def test_flow_keeps_its_bound(tmp_path):
    flow = flow_field(*SIZE)
    flow[3, 4] = 1e10
    exact = fb.pack([fb.Flow(flow)], tmp_path / "exact")
    close = fb.pack([fb.Flow(flo(flow))], tmp_path / "close", max_error=0.05)
    assert_array_equal(exact[0], flow)
    assert 0 < np.abs(close[0] - flow).max() <= 0.05
    with pytest.raises(UsageError, match="cannot take max_error"):
        fb.pack([fb.Boxes([])], tmp_path / "boxes", max_error=0.05)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"boxes": fb.Boxes([[1, 2, -3, 4]], "xywh")}, "negative size"),
        ({"boxes": fb.Boxes([[1, 2, 3]], "xywh")}, "give N×4"),
        ({"boxes": fb.Boxes([[1, 2, 3, np.nan]], "xywh")}, "not finite"),
        ({"boxes": fb.Boxes([])}, "xyxy boxes.*where the first sample holds.*xywh boxes"),
        ({"masks": fb.Mask(np.full((1, *SIZE), 0.5))}, "not whole numbers"),
        ({"flow": fb.Flow("missing.flo")}, "missing.flo"),
        ({"other": 1}, "does not have the fields of the first sample"),
    ],
)
def test_a_bad_sample_is_named_or_skipped(tmp_path, change, words):
    samples = list(map(sample, range(3)))
    samples[1][1].update(change)
    with pytest.raises(DataError, match=f"Sample 1 .*{words}"):
        fb.pack(samples, tmp_path / "pack")
    with pytest.warns(match="Left out 1 bad sample"):
        data = fb.pack(samples, tmp_path / "pack", on_error="skip")
    assert [data.key(index) for index in range(len(data))] == ["0", "2"]


@pytest.mark.parametrize(
    "column", ["y.boxes.size", "y.points.count", "y.masks.decoded_size", "y.classes.width"]
)
def test_a_forged_index_is_refused(pack, column):
    def change(_, columns):
        columns[column][1] -= 1

    def decode():
        store = fb.open(pack)._store
        codec = next(codec for codec in store.codecs if column.startswith(codec.field.name))
        record = dict(store.scan_records())[1]
        codec.value(1, record)
        list(codec.regions(1, record, (0, 0, 1, 1), None))

    forge(pack, change)
    with pytest.raises((DataError, images.BadMediaError), match="damaged"):
        decode()


@pytest.mark.parametrize(("key", "value"), [("name", "x.a"), ("name", "y."), ("box_format", "yx")])
def test_a_forged_field_is_refused(pack, key, value):
    forge(pack, lambda manifest, _: manifest["fields"][1].update({key: value}))
    with pytest.raises(DataError, match="its fields are of no kind"):
        fb.open(pack)


@settings(deadline=None)
@given(st.sampled_from(["?", "u1", "i2", "i8", "f4"]), st.integers(0, 2**32))
def test_any_box_of_instance_masks_is_exact(dtype, seed):
    random = np.random.default_rng(seed)
    count, (height, width) = random.integers(4), random.integers(1, 20, 2)
    masks = random.choice([0, 0, 0, 1, 1, -1], (count, height, width)).astype(dtype)
    top, bottom = np.sort(random.choice(height + 1, 2, replace=False))
    left, right = np.sort(random.choice(width + 1, 2, replace=False))
    data = images.as_array(instances.encode(masks))
    found = instances.decode(data, (height, width), masks.nbytes, (top, left, bottom, right))
    assert_array_equal(found, masks[:, top:bottom, left:right], strict=True)


def test_the_stored_pack_of_version_2_holds_its_samples():
    (image, first), (_, second) = fb.open(ROOT / "tests/fixtures/marks-v2.fb")
    assert_array_equal(image, np.full((2, 5, 3), 7, np.uint8), strict=True)
    assert_array_equal(first["boxes"], np.float32([[1, 0, 2.5, 2]]), strict=True)
    assert_array_equal(first["points"], np.float32([[[1, 2], [np.nan, np.nan]]]), strict=True)
    assert_array_equal(first["masks"], np.bool([[[0, 1, 1, 0, 1], [1, 0, 0, 0, 0]]]), strict=True)
    assert_array_equal(first["flow"], np.arange(20, dtype="f4").reshape(2, 5, 2) / 4, strict=True)
    shapes = {name: value.shape for name, value in second.items()}
    assert shapes == {"boxes": (0, 4), "points": (0, 2), "masks": (0, 2, 5), "flow": (2, 5, 2)}
    assert fb.open(ROOT / "tests/fixtures/marks-v2.fb")._store.spec.fields[1].box_format == "xywh"


def test_a_mask_file_packs_beside_boxes_a_caption_and_two_labels(tmp_path):
    pixels, classes = picture(*SIZE), target(1)["classes"]
    Image.fromarray(classes).save(tmp_path / "mask.png")
    given = {"mask": fb.Mask(tmp_path / "mask.png"), "image": pixels, "caption": "a cat"}
    given |= {"boxes": fb.Boxes([[1, 2, 3, 4]]), "label": 0, "y": 7}
    data = fb.pack([given], tmp_path / "pack")
    roles = [field.role for field in data._store.spec.fields]
    assert roles == ["mask", "image", "plain", "boxes", "plain", "plain"]
    for name, expected in (given | {"mask": classes, "boxes": [[1, 2, 3, 4]]}).items():
        assert_array_equal(data[0][name], expected)
