"""Arrow files, Hugging Face datasets and tars, in the forms that people publish them in."""

import gzip
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from PIL import Image

import forebay as fb
from forebay.errors import DataError, UsageError

datasets = pytest.importorskip("datasets")
datasets.disable_progress_bars()

CHAT = [{"role": "user", "content": "Ça va ?"}, {"role": "assistant", "content": "Oui."}]
SOUND = b"RIFF\x24\0\0\0WAVEfmt " + bytes(range(40))


def picture(value, mode="RGB", kind="PNG"):
    Image.new(mode, (10, 6), (value,) * len(mode)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def tar_of(files):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return file.getvalue()


@pytest.fixture
def pack(tmp_path):
    """Pack a source. Bytes become a file with this name, and an Arrow table a Parquet file."""
    folders = (tmp_path / f"{number}.fb" for number in range(99))

    def pack(source, name="a.tar", **options):
        if isinstance(source, bytes):
            (tmp_path / name).write_bytes(source)
            source = tmp_path / name
        elif isinstance(source, pa.Table):
            pq.write_table(source, source := tmp_path / "rows.parquet", compression="zstd")
        return fb.pack(source, next(folders), **options)

    return pack


def with_pictures(values, **feature):
    cells = [{"bytes": value, "path": None} for value in values]
    data = datasets.Dataset.from_dict({"image": cells, "label": list(range(len(cells)))})
    return data.cast_column("image", datasets.Image(**feature))


def test_a_saved_dataset_packs_from_its_path(pack, tmp_path):
    train, test = with_pictures([picture(1), picture(2)]), with_pictures([picture(9)])
    datasets.DatasetDict(train=train, test=test).save_to_disk(saved := tmp_path / "saved")
    assert [(x[0, 0, 0], y) for x, y in pack(saved / "train")] == [(1, 0), (2, 1)]
    assert [(x[0, 0, 0], y) for x, y in pack(saved, split="test")] == [(9, 0)]
    next((saved / "test").glob("*.arrow")).write_bytes(b"cut")
    with pytest.raises(DataError, match="save_to_disk, and cannot be read"):
        pack(saved / "test")


@pytest.mark.parametrize("mode", ["L", "RGB", "1"])
def test_an_image_has_the_mode_and_orientation_that_datasets_gives(pack, mode):
    (exif := Image.Exif())[0x0112] = 6
    pixels = np.random.default_rng(0).integers(0, 256, (6, 10, 4), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", exif=exif)
    source = with_pictures([file.getvalue(), picture(7, "L")], mode=mode)
    for (x, _), row in zip(pack(source), source, strict=True):
        assert np.array_equal(x, row["image"].convert("RGB"))


def test_sounds_pack_as_bytes(pack, tmp_path):
    table = pa.table({"audio": [{"bytes": SOUND, "path": "a.wav"}], "bird": ["wren"]})
    features = datasets.Features(audio=datasets.Audio(), bird=datasets.Value("string"))
    source = datasets.Dataset(table, datasets.DatasetInfo(features=features))
    assert pack(source)[0] == pack(table)[0] == {"audio": SOUND, "bird": "wren"}
    labelled = pack(table, target="bird")
    assert (labelled[0], labelled.classes) == ({"audio": SOUND, "label": 0}, ["wren"])
    tar = tar_of({"0.flac": SOUND, "0.txt": b"wren"})
    assert pack(tar, fields={"audio": "flac"})[0] == {"audio": SOUND}
    with pytest.raises(DataError, match=r'fields=\{"flac": "flac"'):
        pack(gzip.compress(tar), "a.tgz")


def test_chats_structs_and_maps_are_json_text(pack):
    counts = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int32()))
    table = pa.table({"messages": [CHAT], "about": [{"year": 1999}], "counts": counts})
    sample = pack(table, fields=table.column_names)[0]
    assert list(map(json.loads, sample.values())) == [CHAT, {"year": 1999}, {"a": 1}]
    rows = [{"messages": []}, {"messages": CHAT}]
    for source in datasets.Dataset.from_list(rows), pa.Table.from_pylist(rows):
        assert [json.loads(sample["messages"]) for sample in pack(source)] == [[], CHAT]


@pytest.mark.parametrize("length", [4, -1])
def test_a_row_with_no_boxes_keeps_their_width(pack, length):
    boxes = pa.array([[], [[1, 2, 3, 4]]], pa.list_(pa.list_(pa.float32(), length)))
    data = pack(pa.table({"b": boxes}), fields=["b"])
    assert [sample["b"].shape for sample in data] == [(0, 4), (1, 4)]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 2, 1)])
def test_a_tensor_column_keeps_its_shape(pack, order):
    values = np.arange(48, dtype="float32").reshape(2, 2, 3, 4).transpose(order)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    data = pack(pa.table({"image": [picture(0)] * 2, "v": column}), fields=["image", "v"])
    assert np.array_equal([sample["v"] for sample in data], values)


def test_a_tensors_axes_are_permuted_as_arrows_specification_says(pack):
    kind = pa.fixed_shape_tensor(pa.int32(), [2, 3, 4], permutation=[2, 0, 1])
    column = pa.ExtensionArray.from_storage(kind, pa.array([range(24)], kind.storage_type))
    value = pack(pa.table({"v": column}), fields=["v"])[0]["v"]
    assert np.array_equal(value, np.einsum("abc->cab", np.arange(24).reshape(2, 3, 4)))


@pytest.mark.parametrize("prefix", ["", "label="])
def test_folders_of_parquet_files_keep_their_classes(pack, tmp_path, prefix):
    for value, name in enumerate(["dog", "cat"]):
        (folder := tmp_path / "pets" / f"{prefix}{name}").mkdir(parents=True)
        pq.write_table(pa.table({"image": [picture(value)]}), folder / "0.parquet")
    if not prefix:
        with pytest.raises(UsageError, match="target='folder'"):
            pack(tmp_path / "pets")
    data = pack(tmp_path / "pets", target=None if prefix else "folder")
    assert [(x[0, 0, 0], data.classes[y]) for x, y in data] == [(1, "cat"), (0, "dog")]


def test_paths_are_not_packed_in_place_of_images(pack):
    table = pa.table({"file": ["a.jpg"], "caption": ["A wren."]})
    with pytest.raises(UsageError, match="pass root="):
        pack(table, fields={"image": "file", "caption": "caption"})
    assert pack(table, fields=["file", "caption"])[0]["file"] == "a.jpg"


def test_a_dictionary_that_expands_hugely_is_refused(pack, monkeypatch):
    monkeypatch.setattr("forebay.data.files.archive_paths.ANY_RATIO_BYTES", 1 << 20)
    cells = pa.DictionaryArray.from_arrays(np.zeros(100_000, "int32"), ["a" * 100_000])
    with pytest.raises(DataError, match="the limit is 250 times its size"):
        pack(pa.table({"text": cells}), fields=["text"])


def test_grey_pairs_are_settled_by_their_names(pack):
    tar = tar_of({"0.l.png": picture(1, "L"), "0.r.png": picture(2, "L")})
    with pytest.raises(UsageError, match=r'"image_right".*"right_mask"'):
        pack(tar, fields={"left": "l.png", "right": "r.png"})
    sample = pack(tar, fields={"image_left": "l.png", "image_right": "r.png"})[0]
    assert [value[0, 0].tolist() for value in sample.values()] == [[1, 1, 1], [2, 2, 2]]
    assert pack(tar, fields={"left": "l.png", "right_mask": "r.png"})[0]["right_mask"].ndim == 2


def test_a_plain_tar_keeps_its_class_folders(pack, tmp_path):
    tar = tar_of({"pets/dog/a.1.jfif": picture(0, kind="JPEG"), "pets/cat/b.png": picture(1)})
    data = pack(tar)
    assert (data.classes, data.labels.tolist()) == (["cat", "dog"], [0, 1])
    with pytest.raises(DataError, match="pets/cat, pets/dog may be classes"):
        pack([tmp_path / "a.tar"])


SHARD = tar_of({"0.png": picture(5), "0.cls": b"3"})


def test_the_metadata_members_of_webdataset_are_skipped(pack):
    tar = tar_of({"__meta__/about.png": picture(1), "0.png": picture(5), "0.cls": b"3"})
    assert pack(tar).labels.tolist() == [3]


def test_zstd_with_a_long_window_is_read(pack):
    settings = zstandard.ZstdCompressionParameters.from_level(1, window_log=28)
    coder = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    assert pack(coder.compress(SHARD) + coder.flush(), "a.tar.zst").labels.tolist() == [3]


def test_large_records_are_padding_and_other_zeros_are_damage(pack):
    assert pack(SHARD.ljust(1 << 20, b"\0")).labels.tolist() == [3]
    zeros = bytes(10240 * 300)
    for damaged in SHARD + zeros, gzip.compress(SHARD + zeros), gzip.compress(SHARD) + zeros:
        with pytest.raises(DataError, match="of zeros where its data should be"):
            pack(damaged)
