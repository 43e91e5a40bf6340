import json
import os
import shutil

import numpy as np
import pytest
from making import damage_record, flip_byte, forge, image_folder, read_files

import forebay as fb
from forebay import transforms as T
from forebay.data.packing.unpacker import unpack
from forebay.data.packing.verifier import verify
from forebay.data.stores.paths import open_pack
from forebay.errors import DataError, ForebayWarning, UsageError


@pytest.fixture
def pack(tmp_path):
    fb.pack(image_folder(tmp_path / "source", 6), tmp_path / "pack")
    return tmp_path / "pack"


def test_a_damaged_record_raises_with_its_path_however_it_is_read(pack, tmp_path):
    damage_record(pack, 4)
    data = fb.open(pack)
    for read in (
        lambda: data[4],
        lambda: list(fb.Loader(data, 2, transform=T.CenterCrop(8))),
        lambda: list(fb.Loader(data, 2, shuffle="blocks")),
        lambda: unpack(open_pack(pack), tmp_path / "out"),
    ):
        with pytest.raises(DataError, match=r"class1/0003.jpg in .*shard-00000.tar is damaged"):
            read()
    assert [fault.key for fault in verify(pack)[1]] == ["class1/0003.jpg"]
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize("name", ["manifest.json", "index.arrow", "shard-00000.tar"])
def test_verify_finds_a_flipped_byte_anywhere(name, pack):
    size = (pack / name).stat().st_size
    for offset in [0, size - 1, *np.random.default_rng(0).integers(size, size=40).tolist()]:
        flip_byte(pack / name, offset)
        assert verify(pack)[1], offset
        flip_byte(pack / name, offset)
    assert verify(pack) == (6, [])


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize("name", ["manifest.json", "index.arrow", "shard-00000.tar"])
def test_a_missing_or_short_file_is_named_at_once(name, harm, pack):
    harm(pack / name)
    with pytest.raises(DataError, match=name):
        fb.open(pack)


def test_a_shard_that_shrinks_under_a_loader_costs_only_the_records_past_the_cut(pack):
    loader = fb.Loader(pack, 6, on_error="skip", shuffle="blocks")
    os.truncate(pack / "shard-00000.tar", (pack / "shard-00000.tar").stat().st_size - 1500)
    with pytest.warns(ForebayWarning, match="cut short"):
        assert [len(y) for _, y in loader] == [5]


def test_a_record_past_four_gigabytes_is_read_right(pack):
    before, shard, gap = list(fb.open(pack)), pack / "shard-00000.tar", (1 << 32) + 512
    content = shard.read_bytes()
    with shard.open("wb") as file:
        file.seek(gap)
        file.write(content)

    def move(manifest, columns):
        manifest["shard_bytes"][0] += gap
        columns["offset"] += gap

    forge(pack, move)
    assert all(np.array_equal(a[0], b[0]) for a, b in zip(before, fb.open(pack), strict=True))
    ((x, _),) = fb.Loader(pack, 6, output="numpy", memory="50MB")
    assert all(np.array_equal(a[0], b.transpose(1, 2, 0)) for a, b in zip(before, x, strict=True))


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("offset", 2**63),
        ("offset", 10**6),
        ("shard", 1),
        ("x.size", 65535),
        ("x.height", 0),
        ("y", 2),
        ("stored", 6),
    ],
)
def test_a_forged_index_cannot_point_outside(column, value, pack):
    forge(pack, lambda _, columns: columns[column].__setitem__(3, value))
    with pytest.raises(DataError, match=f"{column} is out of range in row 3"):
        fb.open(pack)


@pytest.mark.parametrize("start", [b"../../", b"/tmp//", b"a/../."])
def test_a_forged_key_cannot_make_unpack_write_outside(start, pack, tmp_path):
    forge(pack, lambda _, columns: columns["key.bytes"].__setitem__(slice(6), list(start)))
    before = read_files(tmp_path)
    with pytest.raises(DataError, match="outside the folder"):
        unpack(open_pack(pack), tmp_path / "deep/out")
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("name", ["manifest.json", "index.arrow", "shard-00000.tar"])
def test_a_link_in_a_pack_is_not_followed(name, pack, tmp_path):
    (pack / name).symlink_to(shutil.move(pack / name, tmp_path / "elsewhere"))
    with pytest.raises(DataError, match="it is a link"):
        fb.open(pack)
    assert verify(pack)[1]


def test_unpack_overwrites_nothing(pack, tmp_path):
    with pytest.raises(UsageError, match="new or empty"):
        unpack(open_pack(pack), tmp_path / "source")


def test_a_vast_manifest_is_refused_unread(pack):
    os.truncate(pack / "manifest.json", 20 << 30)
    with pytest.raises(DataError, match="limit is 64 MiB"):
        fb.open(pack)


def test_a_newer_format_asks_for_an_upgrade(pack):
    manifest = json.loads((pack / "manifest.json").read_text())
    (pack / "manifest.json").write_text(json.dumps(manifest | {"version": 99}))
    with pytest.raises(DataError, match=r"version 99.*\nUpgrade"):
        fb.open(pack)


def test_an_index_that_is_overwritten_while_open_does_no_harm(folder, tmp_path):
    data = fb.pack(folder, tmp_path / "pack")
    expected = data.labels.tolist()
    (tmp_path / "pack/index.arrow").write_bytes(b"")
    batches = fb.Loader(data, 200, transform=fb.transforms.CenterCrop(8), output="numpy")
    assert [y.tolist() for _, y in batches] == [expected]
    with pytest.raises(fb.ForebayError, match="cut short since it was opened"):
        data.key(0)
