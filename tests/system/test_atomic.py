import contextlib
import errno
import os
import stat
from pathlib import Path

import pytest

from forebay._system.atomic import write_aside, write_bytes
from forebay._system.terminal import plain
from forebay.errors import StorageError


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failed_write_raises_and_keeps_the_old_file(call, tmp_path, monkeypatch):
    write_bytes(tmp_path / "file", b"old")

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, call, fail)
    with pytest.raises(StorageError, match="file: No space left"):
        write_bytes(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_a_folder_that_cannot_be_synced_is_no_fault_but_a_failing_disk_is(
    code, tmp_path, monkeypatch
):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(StorageError) if code == errno.EIO else contextlib.nullcontext():
        write_bytes(tmp_path / "file", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"


def test_control_characters_are_spelled_out():
    assert plain("a\x1b[31m\udcff é\n") == "a\\x1b[31m\\udcff é\n"


def test_standard_output_is_written_to_and_not_replaced(capfd):
    from forebay._system.atomic import write_output

    os.write(1, b"before ")
    with write_output(Path("/dev/stdout")) as file:
        file.write(b"ours")
    assert capfd.readouterr().out == "before ours"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666])
def test_a_file_that_is_written_again_keeps_its_permissions(tmp_path, mode):
    (path := tmp_path / "file").write_bytes(b"old")
    path.chmod(mode)
    os.utime(path, (0, 0))
    with write_aside(path) as file:
        assert {each.stat().st_mode & 0o777 for each in tmp_path.iterdir()} == {mode}
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)
    assert path.stat().st_mtime > 0
