import io
import os
import pickle
import struct
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
import zstandard
from making import encoded, flow_tree, picture, pillow, read_files, write_tar

import forebay as fb
from forebay._system.remote import open_file
from forebay.data.files.archives import locate_in
from forebay.data.files.patterns import files_named
from forebay.errors import DataError, ForebayWarning, UsageError

# In the order of a folder's listing, which is not that of the names as text.
NAMES = ["cat/b.jpg", "cat/a/1.jpg", "cat-2/é.jpg", "dog/10.png", "dog/9.jpg"]
FILES = {
    name: encoded(picture(40, 48, seed), "PNG" if name.endswith("png") else "JPEG")
    for seed, name in enumerate(NAMES)
}


class Pickling(ThreadPoolExecutor):
    def submit(self, *task):
        return super().submit(*pickle.loads(pickle.dumps(task)))


def under(folder, files=FILES):
    return {folder + name: data for name, data in reversed(files.items())}


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def write_archive(path, files):
    if path.suffix == ".zip":
        return write_zip(path, files)
    if path.suffix == ".zst":
        data = write_tar(path, files).read_bytes()
        path.write_bytes(zstandard.compress(data[:999]) + zstandard.compress(data[999:]))
        return path
    with tarfile.open(path, "w:" + path.suffix[1:].replace("tgz", "gz")) as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def change_directory(path, offset, form, value):
    """Overwrite a number in the last entry of a zip's directory."""
    data = bytearray(path.read_bytes())
    struct.pack_into(form, data, data.rindex(b"PK\1\2") + offset, value)
    path.write_bytes(data)


def check(data):
    assert [data.key(n) for n in range(len(data))] == NAMES
    assert (data.classes, data.labels.tolist()) == (["cat", "cat-2", "dog"], [0, 0, 1, 2, 2])
    assert all(np.array_equal(x, pillow(f)) for (x, _), f in zip(data, FILES.values(), strict=True))


@pytest.mark.parametrize(
    ("name", "top"),
    [
        ("a.zip", ""),
        ("a.zip", "train/"),
        ("a.zip", "data/train/train/"),
        ("a.tgz", "./"),
        ("a.tar.gz", "train/"),
        ("a.tar.bz2", ""),
        ("a.tar.xz", ""),
        ("a.tar.zst", ""),
    ],
)
def test_an_archive_is_the_folder_in_it(name, top, tmp_path):
    clutter = {"__MACOSX/cat/._b.jpg": b"\0", "README.txt": b"", f"{top}dog/.DS_Store": b""}
    check(fb.pack(write_archive(tmp_path / name, under(top) | clutter), tmp_path / "pack"))


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_an_archive_is_read_from_a_url_and_a_path_may_lead_into_it(name, tmp_path):
    path = write_archive(tmp_path / name, under("all/train/") | under("all/val/"))
    url = f"memory://{tmp_path.name}/{name}"
    fsspec.filesystem("memory").put_file(path, url)
    with pytest.raises(DataError, match=f"{url}/all holds the splits train, val"):
        fb.pack(url, tmp_path / "pack")
    with pytest.raises(DataError, match=r"does not exist.* holds train, val"):
        fb.pack(f"{url}/test", tmp_path / "pack")
    check(fb.pack(f"{url}/all/train", tmp_path / "pack"))
    check(fb.pack(path / "val", tmp_path / "other"))
    check(fb.pack(write_archive(path, under("all/train/")) / "train", tmp_path / "lone"))


def test_one_folder_of_images_is_a_class_only_if_something_says_so(tmp_path):
    path = write_zip(tmp_path / "a.zip", {"cat/b.jpg": FILES["cat/b.jpg"]})
    assert fb.pack(path, tmp_path / "loose").labels.tolist() == [-1]
    assert fb.pack(path, tmp_path / "named", classes=["dog", "cat"]).labels.tolist() == [1]
    write_zip(path, {"train/cat/b.jpg": FILES["cat/b.jpg"]})
    assert fb.pack(path, tmp_path / "deeper").classes == ["cat"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_names_as_other_programs_write_them(encoding, tmp_path):
    stand_in = "#" * len("é".encode(encoding))
    files = {name.replace("/", "\\").replace("é", stand_in): data for name, data in FILES.items()}
    path = write_zip(tmp_path / "a.zip", files, zipfile.ZIP_STORED)
    real = "é.jpg".encode(encoding)
    path.write_bytes(path.read_bytes().replace(f"{stand_in}.jpg".encode(), real))
    check(fb.pack(path, tmp_path / "pack"))


def test_zip64_is_read(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 100)
        path = write_zip(tmp_path / "a.zip", FILES)
    assert b"PK\6\6" in path.read_bytes()
    check(fb.pack(path, tmp_path / "pack"))


def test_frames_and_tars_are_found_in_a_zip(tmp_path):
    videos = flow_tree(tmp_path / "flow", {"a/v": 2, "b/w": 3}, 8, 8)
    data = fb.pack(write_zip(tmp_path / "a.zip", read_files(tmp_path / "flow")), tmp_path / "pack")
    assert all(np.array_equal(x, v) for (x, _), v in zip(data, videos.values(), strict=True))
    tar = write_tar(tmp_path / "a.tar", {"0.jpg": FILES["cat/b.jpg"], "0.cls": b"2"}).read_bytes()
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        path = write_zip(tmp_path / "b.zip", {"shards/0.tar": tar}, method)
        ((x, y),) = fb.pack(path, tmp_path / f"tars{method}")
        assert (x.tolist(), y) == (pillow(FILES["cat/b.jpg"]).tolist(), 2)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_any_part_of_a_member_can_be_read(method, tmp_path, monkeypatch):
    monkeypatch.setattr("forebay.data.files.zips._PIECE_BYTES", 300)
    data = np.random.default_rng(0).bytes(2000) + bytes(3000)
    inner = write_zip(tmp_path / "in.zip", {"a/b.bin": data, "a/empty": b""}, method)
    write_zip(tmp_path / "out.zip", {"in.zip": inner.read_bytes()}, method)
    for top in (inner, tmp_path / "out.zip" / "in.zip"):
        (path,) = files_named(f"{top}/*/*.bin", None)
        assert (path.read_bytes(), locate_in(top / "a/empty", None).read_bytes()) == (data, b"")
        file = open_file(path)
        for start, size in [(0, 7), (7, 1000), (4000, 2000), (5, 1999), (6000, 1)]:
            done = file.read(start, memoryview(out := bytearray(size)))
            assert out[:done] == data[start : start + size]


def test_a_zip_goes_to_an_executor_and_a_compressed_tar_is_refused(tmp_path):
    with Pickling(1) as executor:
        check(fb.pack(write_zip(tmp_path / "a.zip", FILES), tmp_path / "zip", executor=executor))
        with pytest.raises(UsageError, match="cannot be sent to an executor"):
            fb.pack(write_archive(tmp_path / "a.tgz", FILES), tmp_path / "tar", executor=executor)


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_a_stopped_pack_resumes(name, tmp_path, monkeypatch):
    monkeypatch.setattr("forebay.data.packing.shards._SMALLEST", 1 << 12)
    path, dest, replace = write_archive(tmp_path / name, FILES), tmp_path / "pack", os.replace

    def stopping(source, target):
        if str(target).endswith("2.tar"):
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", stopping)
        with pytest.raises(KeyboardInterrupt):
            fb.pack(path, dest)
    done = {shard: shard.stat().st_ino for shard in dest.glob("*.tar")}
    check(fb.pack(path, dest))
    assert len(done) == 2
    assert done == {shard: shard.stat().st_ino for shard in done}
    write_archive(path, FILES | {"dog/9.jpg": FILES["cat/b.jpg"]})
    with pytest.raises(UsageError, match="its source has changed"):
        fb.pack(path, dest)


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [(16, 0, "does not match its CRC"), (24, 99, "expands past"), (24, 99_999, "of the 99,999")],
)
def test_a_member_that_is_not_as_declared_is_a_bad_sample(offset, value, message, tmp_path):
    change_directory(path := write_zip(tmp_path / "a.zip", FILES), offset, "<I", value)
    with pytest.raises(DataError, match=f"a.zip/dog/9.jpg .*{message}"):
        fb.pack(path, tmp_path / "pack")
    with pytest.warns(ForebayWarning):
        assert len(fb.pack(path, tmp_path / "pack", on_error="skip")) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ((8, "<H", 1), "is encrypted"),
        ((10, "<H", 9), "compressed with deflate64"),
        ((24, "<I", 3 << 30), "limit is 250 times"),
        ((38, "<I", 0o120777 << 16), "is a link"),
        ((42, "<I", 0), "overlap"),
        ((0, "<I", 0), "not a whole zip"),
    ],
)
def test_a_zip_that_cannot_be_taken_is_refused(change, message, tmp_path):
    change_directory(path := write_zip(tmp_path / "a.zip", FILES), *change)
    with pytest.raises(DataError, match=message):
        fb.pack(path, tmp_path / "pack")


@pytest.mark.parametrize("archive", ["a.zip", "a.tgz"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "leads out") for name in ("../a.jpg", "a\\..\\..\\b.jpg", "/a.jpg", "C:\\a.jpg")),
        ("./cat//b.jpg", "cat/b.jpg twice"),
        ("dog", "as a file and as a folder"),
    ],
)
def test_a_name_that_leads_out_or_repeats_is_refused(archive, name, message, tmp_path):
    with pytest.raises(DataError, match=message):
        fb.pack(write_archive(tmp_path / archive, FILES | {name: b"x"}), tmp_path / "pack")


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"type": tarfile.SYMTYPE, "linkname": "../b.jpg"}, "is a link"),
        ({"size": 1 << 30}, "limit is 250 times"),
        ({"size": 1 << 40}, "limit for a member is 64 GiB"),
        ({"size": 1 << 30, "type": tarfile.XHDTYPE}, "header is damaged"),
    ],
)
def test_a_compressed_tar_is_refused_by_its_header(facts, message, tmp_path):
    member = tarfile.TarInfo("a.jpg")
    for name, value in facts.items():
        setattr(member, name, value)
    path = tmp_path / "a.tar.zst"
    path.write_bytes(zstandard.compress(member.tobuf(tarfile.GNU_FORMAT) + bytes(1024)))
    with pytest.raises(DataError, match=message):
        fb.pack(path, tmp_path / "pack")


def test_the_limit_holds_for_bytes_that_no_header_declares(tmp_path, monkeypatch):
    monkeypatch.setattr("forebay.data.files.archive_paths.ANY_RATIO_BYTES", 1 << 20)
    data = write_tar(path := tmp_path / "a.tar.zst", FILES).read_bytes()
    path.write_bytes(zstandard.compress(data + bytes(8 << 20)))
    with pytest.raises(DataError, match="limit is 250 times"):
        fb.pack(path, tmp_path / "pack")
