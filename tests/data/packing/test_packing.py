import errno
import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from making import encoded, image_folder, index_table, picture, read_files, write_files

import forebay as fb
from forebay.data.packing.unpacker import unpack
from forebay.data.packing.verifier import verify
from forebay.data.sources.folders.images import ImageFolder
from forebay.data.stores.paths import open_pack
from forebay.errors import DataError, ForebayWarning, StorageError, UsageError

pytestmark = pytest.mark.usefixtures("small_shards")


@pytest.fixture
def built(monkeypatch):
    """The samples that packing reads."""
    seen, build = [], ImageFolder.build
    monkeypatch.setattr(ImageFolder, "build", lambda *a: (seen.append(a[1]), build(*a)))
    return seen


def test_a_pack_is_small_mixed_and_gives_every_file_back(folder, tmp_path):
    data, files = fb.pack(folder, tmp_path / "pack"), read_files(folder)
    assert data.nbytes <= 1.08 * sum(map(len, files.values())) + 3000 * len(files)
    on_disk = data.labels[index_table(tmp_path / "pack")["stored"].to_numpy()]
    assert all(len(set(part)) >= 4 for part in np.array_split(on_disk, 4))
    assert index_table(tmp_path / "pack")["key"].to_pylist() == list(files)
    unpack(open_pack(tmp_path / "pack"), tmp_path / "out")
    assert read_files(tmp_path / "out") == files


def test_the_number_of_workers_changes_no_byte(folder, tmp_path):
    fb.pack(folder, tmp_path / "one", workers=1), fb.pack(folder, tmp_path / "five", workers=5)
    assert read_files(tmp_path / "one") == read_files(tmp_path / "five")


def test_resize_shrinks_the_short_side_and_leaves_small_images_alone(tmp_path):
    files = {
        "large.png": encoded(picture(200, 300, noise=0), "PNG"),
        "small.png": encoded(picture(20, 90), "PNG"),
    }
    folder = write_files(tmp_path / "source", files)
    data = fb.pack(folder, tmp_path / "pack", resize=100)
    assert [x.shape for x, _ in data] == [(100, 150, 3), (20, 90, 3)]
    assert np.abs(data[0][0] - picture(200, 300, noise=0)[::2, ::2].astype(int)).mean() < 4
    unpack(open_pack(tmp_path / "pack"), tmp_path / "out")
    assert list(read_files(tmp_path / "out")) == ["large.png.jpg", "small.png"]
    assert {x.shape for x, _ in fb.pack(folder, tmp_path / "exact", resize=(30, 40))} == {
        (30, 40, 3)
    }


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")]
)
def test_a_stopped_pack_does_not_open_and_resumes_where_it_was(
    error, folder, tmp_path, monkeypatch, built
):
    fb.pack(folder, tmp_path / "whole")
    shards, replace = len(list((tmp_path / "whole").glob("*.tar"))), os.replace

    def stopping(source, target):
        if target.name == f"shard-{int(0.6 * shards):05d}.tar":
            raise error
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", stopping)
        with pytest.raises((KeyboardInterrupt, StorageError)):
            fb.pack(folder, tmp_path / "pack")
    with pytest.raises(DataError, match="only partly packed"):
        fb.open(tmp_path / "pack")
    built.clear()
    fb.pack(folder, tmp_path / "pack")
    assert 0 < len(built) < 0.5 * 103
    assert read_files(tmp_path / "pack") == read_files(tmp_path / "whole")


def test_a_failure_at_any_sync_leaves_a_pack_that_a_rerun_completes(tmp_path, monkeypatch):
    folder = image_folder(tmp_path / "source", 5)
    fb.pack(folder, tmp_path / "whole")
    for failing in range(1000):
        calls = iter(range(1000))

        def sync(_, failing=failing, calls=calls):
            if next(calls) == failing:
                raise OSError(errno.EIO, "Input/output error")

        shutil.rmtree(tmp_path / "pack", ignore_errors=True)
        monkeypatch.setattr(os, "fsync", sync)
        try:
            fb.pack(folder, tmp_path / "pack")
            break
        except StorageError:
            fb.pack(folder, tmp_path / "pack")
            assert read_files(tmp_path / "pack") == read_files(tmp_path / "whole")
    assert failing > 10


PACKER = """
import sys, forebay as fb, forebay.data.packing.shards as shards
shards._SMALLEST = 1 << 14
fb.pack(sys.argv[1], sys.argv[2])
"""


def test_kills_at_random_points_and_reruns_give_the_same_pack(folder, tmp_path):
    fb.pack(folder, tmp_path / "whole")
    dest, random, kills = tmp_path / "pack", np.random.default_rng(0), 0
    while not (dest / "manifest.json").exists():
        enough = len(list(dest.glob("*.tar"))) + random.integers(2, 9)
        with subprocess.Popen([sys.executable, "-c", PACKER, folder, dest]) as child:
            while child.poll() is None and len(list(dest.glob("*.tar"))) < enough:
                time.sleep(0.0005)
            time.sleep(random.random() * 0.004)
            child.kill()
        assert child.returncode in (0, -9)
        kills += child.returncode == -9
    fb.pack(folder, dest)
    assert kills >= 2
    assert read_files(dest) == read_files(tmp_path / "whole")


def test_several_processes_may_pack_the_same_thing_at_once(folder, tmp_path):
    children = [
        subprocess.Popen([sys.executable, "-c", PACKER, folder, tmp_path / "pack"])
        for _ in range(3)
    ]
    assert [child.wait() for child in children] == [0, 0, 0]
    assert verify(tmp_path / "pack") == (103, [])


@pytest.mark.parametrize(
    "mend", [os.remove, lambda path: path.write_bytes(encoded(picture(96, 96), quality=92))]
)
def test_mending_a_bad_file_keeps_the_work_before_it(mend, folder, tmp_path, built):
    source = shutil.copytree(folder, tmp_path / "source")
    late = fb.pack(source, tmp_path / "first").key(
        index_table(tmp_path / "first")["stored"][90].as_py()
    )
    (source / late).write_bytes(b"")
    with pytest.raises(DataError, match=late):
        fb.pack(source, tmp_path / "pack")
    mend(source / late)
    built.clear()
    fb.pack(source, tmp_path / "pack")
    assert len(built) < 25
    fb.pack(source, tmp_path / "fresh")
    assert read_files(tmp_path / "pack") == read_files(tmp_path / "fresh")


def test_a_finished_pack_is_kept_and_a_changed_source_is_noticed(tmp_path, built):
    source = image_folder(tmp_path / "source", 4)
    fb.pack(source, tmp_path / "pack")
    before = read_files(tmp_path / "pack")
    assert len(fb.pack(source, tmp_path / "pack")) == len(built) == 4
    with pytest.raises(UsageError, match="other options"):
        fb.pack(source, tmp_path / "pack", resize=32)
    os.utime(source / "class0/0000.jpg", (1, 1))
    with pytest.raises(UsageError, match="changed since"):
        fb.pack(source, tmp_path / "pack")
    assert read_files(tmp_path / "pack") == before


def test_a_partial_pack_of_a_changed_source_is_redone_with_a_warning(tmp_path, monkeypatch):
    source = image_folder(tmp_path / "source", 30)
    with monkeypatch.context() as patch:
        patch.setattr("forebay.data.packing.runs.finish", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fb.pack(source, tmp_path / "pack")
    shutil.rmtree(source / "class1")
    with pytest.warns(ForebayWarning, match="will be redone"):
        fb.pack(source, tmp_path / "pack")
    fb.pack(source, tmp_path / "fresh")
    assert read_files(tmp_path / "pack") == read_files(tmp_path / "fresh")


@pytest.mark.parametrize("name", ["notes.txt", "shard-00000.tar", "manifest.json"])
def test_a_folder_that_holds_anything_else_is_refused_and_untouched(name, folder, tmp_path):
    write_files(tmp_path, {name: b"mine"})
    with pytest.raises(UsageError, match=name):
        fb.pack(folder, tmp_path)
    assert read_files(tmp_path) == {name: b"mine"}


def test_a_pack_inside_its_source_is_refused(folder):
    with pytest.raises(UsageError, match="inside the source"):
        fb.pack(folder, folder / "pack")


def test_skipped_files_are_listed_and_capped(tmp_path):
    bad = {f"class0/{number}-bad.jpg": b"<html>" for number in range(3)}
    source = write_files(image_folder(tmp_path / "source", 6), bad)
    with pytest.raises(DataError, match="at most 2 may be skipped"):
        fb.pack(source, tmp_path / "pack", on_error="skip", max_errors=2)
    with pytest.warns(ForebayWarning, match="Left out 3 bad samples"):
        data = fb.pack(source, tmp_path / "pack", on_error="skip")
    assert [y for _, y in data] == [0, 0, 0, 1, 1, 1]
    listed = map(json.loads, (tmp_path / "pack/skipped.jsonl").read_text().splitlines())
    assert [(row["key"], "web page" in row["reason"]) for row in listed] == [
        (key, True) for key in bad
    ]
    with pytest.raises(DataError, match="lacks the 3 bad samples"):
        fb.pack(source, tmp_path / "pack")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    source = write_files(tmp_path / "source", {"vast.jpg": b""})
    os.truncate(source / "vast.jpg", 50 << 30)
    with pytest.raises(DataError, match=r"vast.jpg is too large: 53.7 GB"):
        fb.pack(source, tmp_path / "pack")


def test_threads_take_turns_at_huge_images(tmp_path, monkeypatch):
    from forebay.media import images
    from forebay.memory.turns import Turns

    turns, decode, busy, most = Turns(50_000), images.decode, [], []

    def slowly(*arguments, **options):
        busy.append(0)
        time.sleep(0.01)
        most.append(len(busy))
        busy.pop()
        return decode(*arguments, **options)

    monkeypatch.setattr("forebay.data.codecs.preparing._turns", lambda: turns)
    monkeypatch.setattr("forebay.data.packing.records._TASK_SAMPLES", 1)
    monkeypatch.setattr(images, "decode", slowly)
    for side, expected in ((100, 1), (40, 2)):
        files = {f"{n}.png": encoded(picture(side, side), "PNG") for n in range(24)}
        most.clear()
        fb.pack(write_files(tmp_path / f"{side}", files), tmp_path / f"{side}.fb", workers=6)
        assert max(most) == expected
