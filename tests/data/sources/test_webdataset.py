import gzip
import json
import pickle
import tarfile

import numpy as np
import pytest
from making import encoded, flo, flow_field, npy, picture, pillow, read_files, write_tar

import forebay as fb
from forebay.data.packing.unpacker import unpack
from forebay.data.sources.catalogue import choose_source
from forebay.data.sources.options import Options
from forebay.data.stores.paths import open_pack
from forebay.errors import DataError, ForebayWarning, UsageError

IMAGES = [encoded(picture(90, 90, seed), quality=95) for seed in range(4)]


def members(numbers):
    files = {}
    for number in numbers:
        files |= {f"s/{number}.cls": b"%d\r\n" % (number % 3), f"s/{number}.JPG": IMAGES[number]}
    return files


@pytest.mark.parametrize(
    "pattern", ["", "part-*.tar", "part-{00..01}.tar", "part-0{0,1}.tar", "{part-00,*1}.tar", None]
)
def test_tars_are_named_by_folder_pattern_range_or_list(pattern, tmp_path):
    (folder := tmp_path / "tars").mkdir()
    tars = [write_tar(folder / f"part-0{n}.tar", members([2 * n, 2 * n + 1])) for n in range(2)]
    data = fb.pack(tars if pattern is None else folder / pattern, tmp_path / "pack")
    assert data.labels.tolist() == [0, 1, 2, 0]
    assert data.key(3) == "s/3.JPG"
    assert all(np.array_equal(x, pillow(file)) for (x, _), file in zip(data, IMAGES, strict=True))


def test_tars_are_listed_with_double_colons_unless_a_file_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["a.tar", "b.tar", "{a,b}.tar", "c::d.tar"]):
        write_tar(tmp_path / name, members([number]))
    assert fb.pack("b.tar::a.tar::{a,b}.tar", "listed").labels.tolist() == [1, 0, 2]
    assert fb.pack("c::d.tar", "named").key(0) == "s/3.JPG"


def test_every_member_of_any_length_comes_back(tmp_path):
    extras = {
        "s/0.txt": b"",
        "s/0.meta.json": b"{}",
        "s/1.txt": b"abc",
        "s/1.bin": bytes(range(256)) * 9000,
    }
    files = members([0, 1]) | extras
    fb.pack(
        write_tar(tmp_path / "a.tar", files | {"s/._0.JPG": b"\0", ".DS_Store": b""}),
        tmp_path / "pack",
    )
    unpack(open_pack(tmp_path / "pack"), tmp_path / "out")
    assert read_files(tmp_path / "out") == files


def test_names_that_repeat_across_tars_are_told_apart(tmp_path):
    data = fb.pack(
        [write_tar(tmp_path / name, members([0])) for name in ("a.tar", "b.tar")], tmp_path / "pack"
    )
    assert [data.key(0), data.key(1)] == ["a.tar/s/0.JPG", "b.tar/s/0.JPG"]


def test_a_sample_that_lacks_the_label_that_others_have_is_bad(tmp_path):
    tar = write_tar(tmp_path / "a.tar", members([2]) | {"x.jpg": IMAGES[0]})
    with pytest.raises(DataError, match=r"x\.jpg.* has no \.cls member"):
        fb.pack(tar, tmp_path / "pack")


def test_a_test_split_may_have_no_labels(tmp_path):
    files = {"train/0.jpg": IMAGES[0], "train/0.cls": b"2", "test/0.jpg": IMAGES[0]}
    with pytest.warns(ForebayWarning, match="1 sample got the label -1"):
        data = fb.pack(write_tar(tmp_path / "a.tar", files), tmp_path / "pack", split="test")
    assert data.labels.tolist() == [-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:1024], "not a whole tar"),
        (lambda data: data[:3000], "not a whole tar"),
        (lambda data: gzip.compress(data)[:-4], "not a whole tar"),
        (lambda data: gzip.compress(data)[:-8] + bytes(8), "CRC check failed"),
        (lambda data: gzip.compress(data[:3000]), "not a whole tar"),
        (lambda data: gzip.compress(data + data), "joined by cat"),
        (lambda data: data[:1024] + b"x" + data[1025:], "header at byte 1,024 is damaged"),
        (lambda data: data[:1024] + bytes(4096) + data[5120:], "after the zeros at byte 1,024"),
        (lambda data: data + data, "joined by cat"),
    ],
)
def test_a_tar_that_is_damaged_is_refused(change, message, tmp_path):
    path = write_tar(tmp_path / "a.tar", members([0, 1]))
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(DataError, match=message):
        fb.pack(path, tmp_path / "pack")


@pytest.mark.parametrize("size", [-512, -1024, 1 << 40, 1 << 80])
@pytest.mark.parametrize("kind", [b"0", b"L", b"x", b"S", b"Z"])
def test_a_header_with_an_impossible_size_is_refused(kind, size, tmp_path):
    data = (path := write_tar(tmp_path / "a.tar", members([0]))).read_bytes()
    member = tarfile.TarInfo("s/0.txt")
    member.type, member.size = kind, size
    path.write_bytes(data[:1024] + member.tobuf(tarfile.GNU_FORMAT) + data[1024:])
    with pytest.raises(DataError, match=r"a\.tar is not a whole tar"):
        fb.pack(path, tmp_path / "pack")


def test_a_download_that_ends_in_zeros_is_refused(tmp_path):
    path = write_tar(tmp_path / "a.tar", members([0]))
    path.write_bytes(path.read_bytes() + bytes(50_000))
    with pytest.raises(DataError, match="of zeros where its data should be"):
        fb.pack(path, tmp_path / "pack")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.1.jpg": IMAGES[0], "a.2.jpg": IMAGES[1]}, "not clear which is its image"),
        ({"a.cls": b"1"}, "has no image"),
        ({"a.jpg": IMAGES[0], "a.cls": "1".encode("utf-16")}, "not one class number"),
    ],
)
def test_an_ambiguous_sample_is_named(files, message, tmp_path):
    with pytest.raises(DataError, match=message):
        fb.pack(write_tar(tmp_path / "a.tar", files), tmp_path / "pack")


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_webdataset_reads_a_packs_shards(packed, folder):
    webdataset = pytest.importorskip("webdataset")
    shards = sorted(map(str, (folder.parent / "images.fb").glob("*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False))
    expected = {data: int(name[len("class")]) for name, data in read_files(folder).items()}
    assert {sample["jpg"]: int(sample["cls"]) for sample in samples} == expected


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize("ending", ["tar", "tar.gz"])
def test_fields_have_the_values_that_webdataset_reads(ending, tmp_path):
    webdataset = pytest.importorskip("webdataset")
    shards = [str(tmp_path / f"{n}.{ending}") for n in range(2)]
    for number, shard in enumerate(shards):
        with webdataset.TarWriter(shard) as writer:
            for n in (2 * number, 2 * number + 1):
                image = {"png": picture(90, 90, n)} if n == 1 else {"JPG": IMAGES[n]}
                others = {"txt": f"chat n° {n}\n", "cls": n % 3, "index": -n, "json": {"n": n}}
                others |= {"seg.png": encoded(picture(90, 90, n)[..., 0] // 32, "PNG")}
                others |= {
                    "npy": np.arange(n + 1.0),
                    "bin": bytes(n),
                    "flo": flo(flow_field(90, 90)),
                }
                writer.write({"__key__": f"s/{n}", **image, **others})
    fields = {"image": "jpg;png", "caption": "txt", "label": "cls", "number": "index"}
    fields |= {"about": ".JSON", "mask": "seg.png", "array": "npy", "raw": "bin", "flow": "flo"}
    data = fb.pack(tmp_path / f"{{0..1}}.{ending}", tmp_path / "pack", fields=fields)
    theirs = list(webdataset.WebDataset(shards, shardshuffle=False).decode("pil"))
    assert data.labels.tolist() == [0, 1, 2, 0]
    for n, (ours, sample) in enumerate(zip(data, theirs, strict=True)):
        assert (list(ours), data.key(n)) == (list(fields), sample["__key__"])
        assert np.array_equal(ours["image"], sample.get("jpg") or sample["png"])
        assert np.array_equal(ours["mask"], sample["seg.png"].getchannel(0))
        assert np.array_equal(ours["array"], sample["npy"])
        assert np.array_equal(ours["flow"], flow_field(90, 90))
        found = (
            ours["caption"],
            ours["label"],
            ours["number"],
            json.loads(ours["about"]),
            ours["raw"],
        )
        assert found == tuple(sample[key] for key in ("txt", "cls", "index", "json", "bin"))
    stored = b"".join(shard.read_bytes() for shard in (tmp_path / "pack").glob("*.tar"))
    assert IMAGES[3] in stored


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        ({"b.npy": npy(np.ones(2))}, "b in .*a.tar has no .txt member for its text"),
        ({"b.txt": b"\xe9", "b.npy": npy(np.ones(2))}, "text that is not UTF-8"),
        ({"b.txt": b"", "b.npy": b"nothing"}, "has the array x, which"),
    ],
)
def test_a_sample_whose_member_is_missing_or_wrong_is_bad(broken, message, tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.txt": b"one", "a.npy": npy(np.ones(3))} | broken)
    fields = {"text": "txt", "x": "npy"}
    with pytest.raises(DataError, match=message):
        fb.pack(path, tmp_path / "pack", fields=fields)
    with pytest.warns(ForebayWarning):
        data = fb.pack(path, tmp_path / "pack", fields=fields, on_error="skip")
    assert [(sample["text"], sample["x"].tolist()) for sample in data] == [("one", [1, 1, 1])]


def test_messages_give_the_endings_and_the_fields_to_pass(tmp_path, capsys):
    path = write_tar(tmp_path / "a.tar", members([0]) | {"s/0.txt": b"a", "s/0.b.txt": b"b"})
    advice = 'fields={"label": "cls", "image": "jpg", "text": "txt", "b_txt": "b.txt"}'
    fb.pack(path, tmp_path / "pairs")
    assert advice in capsys.readouterr().err
    with pytest.raises(DataError, match=r"has a \.png member.* 1 \.jpg") as caught:
        fb.pack(path, tmp_path / "pack", fields={"image": "png"})
    assert advice in str(caught.value)
    with pytest.raises(UsageError, match="of one kind"):
        fb.pack(path, tmp_path / "pack", fields={"image": "jpg;txt"})
    with pytest.raises(UsageError, match="cannot take classes"):
        fb.pack(path, tmp_path / "pack", fields={"image": "jpg"}, classes=["a"])
    assert fb.pack(path, tmp_path / "pack", fields={"text": "txt"})[0] == {"text": "a"}
    with pytest.raises(UsageError, match="another source or with other options"):
        fb.pack(path, tmp_path / "pack", fields={"text": "b.txt"})


def test_samples_with_fields_can_be_sent_to_an_executor(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.txt": b"one", "b.txt": b"two"})
    source = choose_source(path, Options(fields={"text": "txt"}))
    assert pickle.loads(pickle.dumps(source.only(np.array([1])))).values(0)[0].read() == "two"
