import errno
import os

import pytest

from forebay._system.atomic import write_bytes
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


def test_control_characters_are_spelled_out():
    assert plain("a\x1b[31m\udcff é\n") == "a\\x1b[31m\\udcff é\n"
