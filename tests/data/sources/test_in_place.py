"""Every source that can stay in place gives what its copy gives, and the others say why not."""

import json
import os
import pickle
import shutil
import tarfile
import zipfile
from concurrent.futures import Executor, Future

import fsspec
import numpy as np
import pytest
from making import encoded, flo, flow_field, npy, picture, read_files, write_files, write_tar
from PIL import Image

import forebay as fb
from forebay.errors import DataError, UsageError

COUNT = 6
PHOTOS = [encoded(picture(200, 220 + n, n, noise=60), quality=98) for n in range(COUNT)]
NAMES = [f"{'ab'[n % 2]}/{n}.jpg" for n in range(COUNT)]
TREE = dict(zip(NAMES, PHOTOS, strict=True))


def mask(n):
    return encoded(picture(200, 220 + n, n)[..., 0] // 64, "PNG")


def write_zip(path, files, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def members(numbers):
    return {
        f"{n}.{ending}": data
        for n in numbers
        for ending, data in {
            "jpg": PHOTOS[n],
            "cls": b"%d" % (n % 2),
            "txt": b"\xef\xbb\xbfphoto %d" % n,
            "seg.png": mask(n),
            "wav": bytes(range(256)) * (9 + n),
            "npy": npy(np.arange(5) + n),
        }.items()
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    write_files(root / "photos", TREE)
    turned = Image.Exif()
    turned[274] = 6
    odd = {
        "a/turned.jpg": encoded(picture(90, 70), exif=turned),
        "a/progressive.jpg": encoded(picture(70, 80), progressive=True),
        "b/clear.png": encoded(
            np.dstack([picture(70, 80), 255 * np.tri(70, 80, dtype="u1")]), "PNG"
        ),
        "b/é 1.webp": encoded(picture(70, 80), "WEBP"),
    }
    write_files(root / "odd", odd)
    write_files(root / "splits", {f"{s}/{n}": d for s in ("train", "val") for n, d in TREE.items()})
    write_files(root / "frames", {f"walk/{n // 3}/{n}.jpg": PHOTOS[0] for n in range(COUNT)})
    write_files(root / "photos_masks", TREE | {f"{n}.png": mask(n) for n in range(COUNT)})
    rows = "".join(f"{name},{n}.png,{name[0]}\n" for n, name in enumerate(NAMES))
    (root / "table.csv").write_text(f"path,mask_path,kind\n{rows}")
    lines = "".join(json.dumps({"file_name": name, "text": name}) + "\n" for name in NAMES)
    write_files(root / "hub", TREE | {"metadata.jsonl": lines.encode()})
    box = {"bbox": [1, 1, 8, 8], "segmentation": [[1, 1, 9, 1, 9, 9]], "category_id": 1}
    coco = {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(NAMES)],
        "annotations": [{"id": n, "image_id": n, **box} for n in range(COUNT)],
        "categories": [{"id": 1, "name": "cat"}],
    }
    (root / "coco.json").write_text(json.dumps(coco))
    (root / "shards").mkdir()
    write_tar(root / "shards/0.tar", members(range(3)))
    write_tar(root / "shards/1.tar", members(range(3, COUNT)))
    wrapped = {f"photos/{name}": data for name, data in TREE.items()}
    write_tar(root / "tree.tar", wrapped)
    write_zip(root / "stored.zip", wrapped)
    write_zip(root / "deflated.zip", wrapped, zipfile.ZIP_DEFLATED)
    write_zip(root / "shards.zip", read_files(root / "shards"))
    write_zip(root / "deflated_shards.zip", read_files(root / "shards"), zipfile.ZIP_DEFLATED)
    with tarfile.open(root / "tree.tgz", "w:gz", compresslevel=1) as tar:
        tar.add(root / "photos", "photos")
    write_files(root / "flow", {f"walk/1/{n}.flo": flo(flow_field(20, 30, n)) for n in range(3)})
    return root


SOURCES = {
    "folder": ("photos", {}),
    "split": ("splits", {"split": "val"}),
    "frames": ("frames", {"frames": True}),
    "table": ("table.csv", {"root": "photos", "fields": {"image": "path", "label": "kind"}}),
    "table in a zip": ("table.csv", {"root": "stored.zip", "fields": {"image": "path"}}),
    "masks": ("table.csv", {"root": "photos_masks", "fields": {"x": "path", "mask": "mask_path"}}),
    "metadata": ("hub", {}),
    "coco": ("photos", {"annotations": "coco.json"}),
    "coco in a zip": ("deflated.zip", {"annotations": "coco.json"}),
    "webdataset": ("shards/{0..1}.tar", {}),
    "members": (
        "shards",
        {"fields": {"image": "jpg", "mask": "seg.png", "t": "txt", "s": "wav", "a": "npy"}},
    ),
    "tar of folders": ("tree.tar", {}),
    "stored zip": ("stored.zip", {}),
    "deflated zip": ("deflated.zip/photos", {}),
    "tars in a zip": ("shards.zip", {}),
}


def pack(name, base, dest, **more):
    source, options = SOURCES[name]
    paths = {key: f"{base}/{options[key]}" for key in ("root", "annotations") if key in options}
    return fb.pack(f"{base}/{source}", dest, **options | paths | more)


def as_bytes(value):
    if isinstance(value, dict):
        return {name: as_bytes(part) for name, part in value.items()}
    if isinstance(value, tuple | list):
        return list(map(as_bytes, value))
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


def contents(data):
    crop = fb.transforms.RandomCrop(64)
    with fb.Loader(data, 4, transform=crop, seed=3, output="numpy", workers=1) as loader:
        batches = list(map(as_bytes, loader))
    samples = [(data.key(index), as_bytes(data[index])) for index in range(len(data))]
    return data.classes, samples, batches


def size_of(folder):
    return sum(map(len, read_files(folder).values()))


@pytest.mark.parametrize("name", SOURCES)
def test_a_pack_in_place_gives_the_samples_and_batches_of_a_copy(name, root, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    copy, index = pack(name, root, tmp_path / "a"), pack(name, root, tmp_path / "b", copy=False)
    assert contents(index) == contents(copy)
    assert size_of(tmp_path / "b") < sum(map(len, PHOTOS)) / 10
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before


@pytest.mark.parametrize("name", ["folder", "table", "webdataset", "stored zip", "deflated zip"])
def test_a_source_at_a_url_stays_there(name, root, tmp_path):
    system, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    system.pipe({f"{url}/{file}": data for file, data in read_files(root).items()})
    try:
        pack(name, url, tmp_path / "b", copy=False, storage_options={"secret": "hunter2"})
        assert contents(fb.open(tmp_path / "b")) == contents(pack(name, root, tmp_path / "a"))
    finally:
        system.rm(url, recursive=True)
    assert size_of(tmp_path / "b") < sum(map(len, PHOTOS)) / 10
    assert not any(b"hunter2" in data for data in read_files(tmp_path / "b").values())


def test_unusual_images_load_as_they_do_from_a_copy(root, tmp_path):
    index = fb.pack(root / "odd", tmp_path / "b", copy=False)
    assert contents(index) == contents(fb.pack(root / "odd", tmp_path / "a"))


class Pickling(Executor):
    def submit(self, function, *arguments):
        (future := Future()).set_result(function(*pickle.loads(pickle.dumps(arguments))))
        return future


@pytest.mark.parametrize("name", ["folder", "coco", "webdataset", "stored zip", "tar of folders"])
def test_an_executor_writes_the_same_index(name, root, tmp_path):
    pack(name, root, tmp_path / "a", copy=False)
    pack(name, root, tmp_path / "b", copy=False, executor=Pickling())
    assert read_files(tmp_path / "a") == read_files(tmp_path / "b")


@pytest.mark.parametrize("name", ["folder", "table", "webdataset", "deflated zip"])
def test_a_relative_source_is_found_from_anywhere(name, root, tmp_path, monkeypatch):
    (job := tmp_path / "job").mkdir()
    monkeypatch.chdir(job)
    expected = as_bytes(pack(name, os.path.relpath(root), tmp_path / "b", copy=False)[1])
    monkeypatch.chdir(tmp_path)
    job.rmdir()
    assert as_bytes(fb.open("b")[1]) == expected


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        ("tree.tgz", {}, "is compressed"),
        ("tree.tgz/photos", {}, "is compressed"),
        ("deflated_shards.zip", {}, "is compressed"),
        ("flow", {}, "flow"),
        ("photos", {"resize": 32}, "resize"),
        ("frames", {"frames": True, "video": "h264"}, "video"),
        ([(fb.Image(PHOTOS[0]), 0)], {}, "sequence"),
        ((np.zeros((4, 2)), np.arange(4)), {}, "rrays"),
    ],
)
def test_what_cannot_stay_in_place_says_why(source, options, reason, root, tmp_path):
    source = root / source if isinstance(source, str) else source
    with pytest.raises(UsageError, match=reason) as raised:
        fb.pack(source, tmp_path / "b", copy=False, **options)
    assert "copy=False" in str(raised.value)
    assert not (tmp_path / "b").exists()


def test_a_generator_is_refused_before_it_is_read(tmp_path):
    samples = ((np.zeros(2), n) for n in range(3))
    with pytest.raises(UsageError, match="copy=False"):
        fb.pack(samples, tmp_path / "b", copy=False)
    assert len(list(samples)) == 3


def test_text_and_arrays_stay_in_their_tar(tmp_path):
    values, text = np.arange(20_000, dtype="f4"), "word " * 20_000
    write_tar(tmp_path / "0.tar", {"1.npy": npy(values), "1.txt": text.encode()})
    data = fb.pack(tmp_path / "0.tar", tmp_path / "b", fields=["npy", "txt"], copy=False)
    assert as_bytes(data[0]) == as_bytes({"npy": values, "txt": text})
    assert size_of(tmp_path / "b") < 8_000


@pytest.mark.parametrize("ending", ["mp4", "flo"])
def test_members_that_a_pack_would_change_are_refused(ending, tmp_path):
    write_tar(tmp_path / "0.tar", {f"1.{ending}": b"never read"})
    with pytest.raises(UsageError, match="cannot be read in place"):
        fb.pack(tmp_path / "0.tar", tmp_path / "b", fields={"x": ending}, copy=False)


@pytest.mark.parametrize("source", ["tree.tgz/photos", "{0..1}.tar"])
def test_a_compressed_tar_is_refused_before_it_is_spooled(source, root, tmp_path, monkeypatch):
    shutil.copy(root / "shards/0.tar", tmp_path)
    for name in ("tree.tgz", "1.tar"):
        shutil.copy(root / "tree.tgz", tmp_path / name)
    monkeypatch.delattr("forebay.data.files.spool.Spool.add")
    with pytest.raises(UsageError, match="compressed as one stream"):
        fb.pack(f"{tmp_path}/{source}", tmp_path / "b", copy=False)


@pytest.mark.parametrize(("name", "write"), [("a.zip", write_zip), ("a.tar", write_tar)])
def test_an_update_follows_members_that_only_moved(name, write, tmp_path):
    write(archive := tmp_path / name, TREE)
    status = archive.stat()
    expected = contents(fb.pack(archive, tmp_path / "b", copy=False))
    write(archive, dict(reversed(TREE.items())))
    os.utime(archive, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(DataError, match=name):
        fb.open(tmp_path / "b")[0]
    assert contents(fb.pack(archive, tmp_path / "b", update=True)) == expected


def test_an_update_follows_a_tar_that_was_renamed(root, tmp_path):
    shards = shutil.copytree(root / "shards", tmp_path / "shards")
    expected = contents(fb.pack(shards, tmp_path / "b", copy=False))
    (shards / "1.tar").rename(shards / "2.tar")
    assert contents(fb.pack(shards, tmp_path / "b", update=True)) == expected


def test_root_may_name_the_archive_that_moved(root, tmp_path):
    archive = shutil.copy(root / "stored.zip", tmp_path)
    expected = as_bytes(fb.pack(archive, tmp_path / "b", copy=False)[0])
    os.unlink(archive)
    assert as_bytes(fb.open(tmp_path / "b", root=root / "stored.zip")[0]) == expected


def test_tars_in_several_folders_move_together(tmp_path):
    for folder, numbers in (("part", range(3)), ("party", range(3, COUNT))):
        (tmp_path / "old" / folder).mkdir(parents=True)
        write_tar(tmp_path / "old" / folder / "0.tar", members(numbers))
    expected = contents(fb.pack(f"{tmp_path}/old/*/0.tar", tmp_path / "b", copy=False))
    (tmp_path / "old").rename(tmp_path / "new")
    assert contents(fb.open(tmp_path / "b", root=tmp_path / "new")) == expected


def test_tars_with_no_folder_in_common_are_refused(root, tmp_path):
    url = f"memory://{tmp_path.name}/1.tar"
    fsspec.filesystem("memory").pipe(url, (root / "shards/1.tar").read_bytes())
    with pytest.raises(UsageError, match=r"(?s)1\.tar is not under.*fb\.concat"):
        fb.pack([str(root / "shards/0.tar"), url], tmp_path / "b", copy=False)
