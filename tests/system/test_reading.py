import errno
import os

import numpy as np
import pytest
from outside import drop_cache, resident_bytes

from forebay._system.arrays import allocate
from forebay._system.reading import PAGE, File


@pytest.mark.parametrize("refusal", [None, "open", "alignment"])
def test_an_uncached_read_is_right_and_leaves_no_pages(refusal, tmp_path, monkeypatch):
    content = np.random.default_rng(0).bytes(20 * PAGE + 77)
    (path := tmp_path / "file").write_bytes(content)
    drop_cache(tmp_path)
    real_open, real_read, direct = os.open, os.preadv, set()

    def opening(name, flags):
        if flags & os.O_DIRECT and refusal == "open":
            raise OSError(errno.EINVAL, "Invalid argument")
        descriptor = real_open(name, flags)
        direct.update([descriptor] if flags & os.O_DIRECT else [])
        return descriptor

    def reading(descriptor, buffers, offset):
        if refusal == "alignment" and descriptor in direct and (offset | len(buffers[0])) % PAGE:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_read(descriptor, buffers, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", opening)
        patch.setattr(os, "preadv", reading)
        file = File(path)
        file.stop_read_ahead()
        for offset, length in [
            (512, 1024),
            (5000, 3 * PAGE),
            (19 * PAGE + 1, PAGE + 76),
            (20 * PAGE, 500),
        ]:
            pages, expected = allocate(8 * PAGE), content[offset : offset + length]
            assert file.read_uncached(offset, length, pages.data) == len(expected)
            assert pages[offset % PAGE :][: len(expected)].tobytes() == expected
    assert resident_bytes(tmp_path) == 0


def test_a_named_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a plain file"):
        File(tmp_path / "pipe")
