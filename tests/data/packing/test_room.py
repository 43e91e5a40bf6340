"""A pack that cannot fit is refused at the start."""

import errno
import shutil
import types

import numpy as np
import pytest
from making import read_files

import forebay as fb
from forebay.errors import DataError, StorageError


@pytest.fixture
def set_free(monkeypatch):
    def set_free(nbytes, total=1 << 40):
        disk = types.SimpleNamespace(f_frsize=1, f_blocks=total, f_bfree=nbytes, f_bavail=nbytes)
        monkeypatch.setattr("os.statvfs", lambda path: disk)

    return set_free


def size_of(folder):
    return sum(map(len, read_files(folder).values()))


def test_a_copy_that_cannot_fit_names_the_way_that_does(folder, tmp_path, set_free):
    set_free(size_of(folder) // 2)
    with pytest.raises(StorageError, match="copy=False") as raised:
        fb.pack(folder, tmp_path / "a")
    assert raised.value.errno == errno.ENOSPC
    assert not size_of(tmp_path)
    assert len(fb.pack(folder, tmp_path / "a", copy=False)) == 103


def test_a_resumed_run_needs_room_only_for_the_rest(folder, tmp_path, set_free, small_shards):
    source = shutil.copytree(folder, tmp_path / "source")
    whole = fb.pack(source, tmp_path / "whole")
    last = source / whole.key(int(whole._store.columns["stored"][-1]))
    last.write_bytes(bytes(last.stat().st_size))
    with pytest.raises(DataError):
        fb.pack(source, tmp_path / "a")
    last.unlink()
    set_free(size_of(folder) // 4)
    assert len(fb.pack(source, tmp_path / "a")) == 102


def test_a_pack_that_shrinks_its_images_is_judged_by_its_own_size(folder, tmp_path, set_free):
    set_free(1000)
    with pytest.raises(StorageError, match="another disk"):
        fb.pack(folder, tmp_path / "a", resize=8)
    set_free(size_of(folder) * 3 // 4)
    assert len(fb.pack(folder, tmp_path / "a", resize=8)) == 103


def test_sources_that_must_be_copied_are_not_told_otherwise(folder, tmp_path, set_free):
    archive = shutil.make_archive(tmp_path / "photos", "gztar", folder)
    set_free(1000)
    for source in (archive, (np.zeros((100, 10)), np.arange(100))):
        with pytest.raises(StorageError, match="another disk"):
            fb.pack(source, tmp_path / "a")


def test_a_mount_that_reports_no_size_is_not_taken_for_full(folder, tmp_path, set_free):
    set_free(0, total=0)
    assert len(fb.pack(folder, tmp_path / "a")) == 103
