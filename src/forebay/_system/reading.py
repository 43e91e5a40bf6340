"""Positional reads that go through the page cache or past it, as the caller chooses."""

import contextlib
import errno
import io
import mmap
import os
import stat
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from forebay._system.sizes import round_up

PAGE = mmap.PAGESIZE
_SECTOR = 512
DIRECT = getattr(os, "O_DIRECT", 0)


def advise(descriptor: int, offset: int, length: int, advice: str) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, offset, length, getattr(os, f"POSIX_FADV_{advice}"))


class Readable(Protocol):
    """A `File`, or anything else that is read as one is."""

    size: int

    def read(self, offset: int, out: memoryview) -> int: ...

    def read_uncached(self, offset: int, length: int, pages: memoryview) -> int: ...

    def stop_read_ahead(self) -> None: ...

    def drop(self, start: int, stop: int) -> None: ...


class File:
    """A regular file, open for reading from any number of threads until the last reference goes.

    With `follow_links=False` a symbolic link is refused, like anything else that is no plain file.
    """

    def __init__(self, path: Path | str, *, follow_links: bool = True) -> None:
        self._descriptors: list[int] = []
        self._path = path
        self._lock = threading.Lock()
        # Opening a named pipe would wait for a writer.
        self._flags = os.O_RDONLY | os.O_NONBLOCK
        if not follow_links:
            self._flags |= os.O_NOFOLLOW
        try:
            self.descriptor = self._open(self._flags)
        except OSError as error:
            if error.errno == errno.ELOOP and not follow_links:
                raise OSError(error.errno, "it is a link, not a plain file") from None
            raise
        status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "it is not a plain file")
        self.size = status.st_size
        self._direct: int | None = None
        # The alignments that direct reads may still need, smallest first. None left: no such reads.
        self._alignments: tuple[int, ...] = (_SECTOR, PAGE) if DIRECT else ()

    def _open(self, flags: int) -> int:
        descriptor = os.open(self._path, flags)
        self._descriptors.append(descriptor)
        return descriptor

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        """`close` is bound early, because `os` may be gone at exit."""
        while self._descriptors:
            close(self._descriptors.pop())

    def stop_read_ahead(self) -> None:
        """Have the kernel cache just what is asked for."""
        advise(self.descriptor, 0, 0, "RANDOM")

    def drop(self, start: int, stop: int) -> None:
        """Take the pages that hold these bytes out of the page cache."""
        start -= start % PAGE
        advise(self.descriptor, start, round_up(stop, PAGE) - start, "DONTNEED")

    def read(self, offset: int, out: memoryview) -> int:
        """Fill `out` through the page cache. Returns the bytes read: fewer at the file's end."""
        done = count = os.preadv(self.descriptor, [out], offset)
        while count and done < len(out):
            done += (count := os.preadv(self.descriptor, [out[done:]], offset + done))
        return done

    def read_uncached(self, offset: int, length: int, pages: memoryview) -> int:
        """Read to `pages[offset % PAGE :]`, and leave nothing in the page cache.

        `pages` is aligned in memory, and is as long as the whole pages that hold those bytes.
        """
        lead = offset % PAGE
        while alignments := self._alignments:
            before = offset % alignments[0]
            target = pages[lead - before : round_up(lead + length, alignments[0])]
            try:
                done = os.preadv(self.direct_descriptor(), [target], offset - before) - before
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                    raise
                self._alignments = alignments[1:]
                continue
            if max(done, 0) >= length:
                return length
            break
        done = self.read(offset, pages[lead : lead + length])
        self.drop(offset, offset + length)
        return done

    def direct_descriptor(self) -> int:
        if self._direct is None:
            with self._lock:
                if self._direct is None:
                    self._direct = self._open(self._flags | DIRECT)
        return self._direct


class Stream(io.RawIOBase):
    """A file object, for the libraries that need one, from `read(offset, out)` and a size."""

    def __init__(self, read: Callable[[int, memoryview], int], size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, out: Any) -> int:
        left = max(self._size - self._position, 0)
        self._position += (done := self._read(self._position, memoryview(out)[:left]))
        return done

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""
