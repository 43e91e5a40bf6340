import gzip
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from making import encoded, picture, read_files, write_files, write_table, write_tar

import forebay as fb
from forebay.data.format.destination import WORK

pytestmark = pytest.mark.usefixtures("small_shards")

FILES = {f"c{n % 2}/{n}.jpg": encoded(picture(64, 64, n), quality=92) for n in range(30)}

# The child sends the signal itself, so that a seed gives one moment and the pack cannot end first.
PACKER = """
import os, pickle, signal, sys, forebay as fb, forebay.data.packing.shards as shards
shards._SMALLEST = 1 << 14
source, options, commits, calls = pickle.load(sys.stdin.buffer)

def count(event, arguments):
    global commits, calls
    if commits:
        commits -= event == "os.rename" and str(arguments[1]).endswith(".part")
    elif event in ("open", "os.rename", "os.remove") and "pack" in str(arguments[0]).split("/"):
        if (calls := calls - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count)
fb.pack((each for each in source) if isinstance(source, list) else source, "out/pack", **options)
"""


def parquet(root):
    pq.write_table(
        pa.table({"image": list(FILES.values()), "label": [0, 1] * 15}), root / "a.parquet"
    )
    return root / "a.parquet", {}


def webdataset(root):
    captions = {name.replace("jpg", "txt"): name.encode() for name in FILES}
    members = dict(sorted((FILES | captions).items()))
    return write_tar(root / "a.tar", members), {"fields": {"image": "jpg", "caption": "txt"}}


def zipped(root):
    with zipfile.ZipFile(root / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in FILES.items():
            archive.writestr(name, data)
    return root / "a.zip", {}


def compressed_tar(root):
    path = write_tar(root / "a.tgz", FILES)
    path.write_bytes(gzip.compress(path.read_bytes()))
    return path, {}


def table_of_paths(root):
    rows = [["path", "kind"], *([name, name[:2]] for name in FILES)]
    options = {"root": write_files(root / "images", FILES), "target": "kind"}
    return write_table(root / "a.csv", rows), options


def coco(root):
    document = {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(FILES)],
        "annotations": [
            {"id": n, "image_id": n, "category_id": 1, "bbox": [n, 2, 3, 4]} for n in range(30)
        ],
    }
    (root / "a.json").write_text(json.dumps(document))
    return write_files(root / "images", FILES), {"annotations": root / "a.json"}


def generator(_):
    return [(fb.Image(data), n % 2) for n, data in enumerate(FILES.values())], {}


def _videos(root):
    av = pytest.importorskip("av")
    for number in range(12):
        with av.open(file := io.BytesIO(), "w", "mp4") as out:
            stream = out.add_stream("mpeg4", 25, width=64, height=64)
            for frame in range(4):
                pixels = picture(64, 64, 4 * number + frame, noise=60)
                out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            out.mux(stream.encode())
        write_files(root, {f"c{number % 2}/{number}.mp4": file.getvalue()})
    return root


def video_copy(root):
    return _videos(root), {"video": "copy"}


def video_h264(root):
    return _videos(root), {"video": "h264"}


def pack(source, dest, options):
    fb.pack((each for each in source) if isinstance(source, list) else source, dest, **options)


def stamps(paths):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def outside(dest):
    return {path for path in Path().rglob("*") if not path.is_relative_to(dest)}


LONG = [parquet, zipped, compressed_tar, table_of_paths, coco, generator, video_copy, video_h264]


@pytest.mark.parametrize(
    "make", [webdataset, *(pytest.param(make, marks=pytest.mark.long) for make in LONG)]
)
def test_a_killed_pack_keeps_its_shards_and_leaves_nothing_else(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("source", "out", "temporary"):
        os.mkdir(name)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    source, options = make(tmp_path / "source")
    dest, whole = Path("out/pack"), Path("whole")
    pack(source, whole, options)
    before, shards = outside(dest), len(list(whole.glob("*.tar")))

    random = np.random.default_rng(zlib.crc32(make.__name__.encode()))
    commits, calls = int(random.integers(1, shards - 1)), int(random.integers(10))
    task = pickle.dumps((source, options, commits, calls))
    child = subprocess.run(
        [sys.executable, "-c", PACKER], input=task, capture_output=True, timeout=300
    )
    assert child.returncode == -signal.SIGKILL, child.stderr.decode()
    assert outside(dest) == before
    committed = stamps(dest / part.stem for part in (dest / WORK).glob("*.part"))
    assert commits <= len(committed) < shards

    pack(source, dest, options)
    assert stamps(committed) == committed
    assert read_files(dest) == read_files(whole)
    assert not (dest / WORK).exists()
    assert outside(dest) == before
    assert not os.listdir("temporary")
