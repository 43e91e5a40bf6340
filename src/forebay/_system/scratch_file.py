import contextlib
import errno
import fcntl
import os
import sys
import tempfile
import weakref
from pathlib import Path

import psutil

from forebay._system.arrays import Bytes


def is_in_memory(folder: Path) -> bool:
    mounts = psutil.disk_partitions(all=True)
    above = [mount for mount in mounts if folder.resolve().is_relative_to(mount.mountpoint)]
    nearest = max(reversed(above), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in ("tmpfs", "ramfs")


def default_folder() -> Path:
    """The temporary folder, unless that is RAM and there is another."""
    usual, fallback = Path(tempfile.gettempdir()), Path("/var/tmp")
    return fallback if is_in_memory(usual) and os.access(fallback, os.W_OK) else usual


class ScratchFile:
    """An unnamed file that bypasses the page cache, and that a kill leaves no trace of.

    Offsets, lengths and the addresses of arrays must be whole pages.
    """

    def __init__(self, folder: Path) -> None:
        with tempfile.TemporaryFile(dir=folder, prefix="forebay-") as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._is_direct = self._set_direct(True)

    def _set_direct(self, wanted: bool) -> bool:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT if wanted else 0)
                return wanted
        return False

    def transfer(self, offset: int, data: Bytes, *, writes: bool) -> None:
        """Read or write all of `data`, or raise an `OSError`."""
        done = 0
        while done < len(data):
            was_direct = self._is_direct
            try:
                move = os.pwritev if writes else os.preadv
                count = move(self._descriptor, [data[done:].data], offset + done)
            except OSError as error:
                if error.errno != errno.EINVAL or not was_direct:
                    raise
                self._is_direct = self._set_direct(False)
                continue
            if not count:
                raise OSError(errno.EIO, f"only {done:,} of {len(data):,} bytes went through")
            done += count
        if not self._is_direct and sys.platform == "linux":
            if writes:
                os.fdatasync(self._descriptor)
            os.posix_fadvise(self._descriptor, offset, len(data), os.POSIX_FADV_DONTNEED)
