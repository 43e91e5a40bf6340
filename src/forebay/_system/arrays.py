"""Flat arrays of bytes that come straight from the operating system and go straight back."""

import contextlib
import ctypes
import functools
import mmap
import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forebay._system.sizes import MIB, round_up

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]


def map_pages(nbytes: int) -> mmap.mmap:
    """Private, page-aligned memory that is resident only once touched.

    malloc keeps freed blocks for later, which a budget could not account for.
    """
    pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def allocate(nbytes: int) -> Bytes:
    return np.frombuffer(map_pages(nbytes), np.uint8, nbytes)


@functools.cache
def _libc(name: str) -> Any:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None


def return_freed_memory() -> None:
    """Have glibc give the blocks that were freed back to the system, which it seldom does."""
    if trim := _libc("malloc_trim"):
        trim(0)


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 7),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def heap_bytes_in_use() -> int:
    """Return the bytes of glibc's heap that are allocated, or 0 without glibc. The largest blocks
    are mapped apart from the heap."""
    if not (info := _libc("mallinfo2")):
        return 0
    info.restype = _MallocInfo
    return int(info().in_use)


def return_freed_thread_memory(nbytes: int) -> None:
    """`return_freed_memory`, for a thread other than the main one that has just freed `nbytes`.

    glibc gives each thread a heap, and never trims the free space at the end of such a heap unless
    it exceeds up to 64 MiB. With a block in use behind that space, it is no longer at the end.
    """
    blocks = [np.empty(MIB, np.uint8) for _ in range(nbytes // MIB + 1)]
    del blocks[:-1]
    return_freed_memory()


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Make it cheaper to touch a large block of the heap again, once it has been given back."""
    if sys.platform == "linux" and nbytes >= 1 << 21:
        start = address - address % mmap.PAGESIZE
        size = ctypes.c_size_t(round_up(address + nbytes, mmap.PAGESIZE) - start)
        _libc("madvise")(ctypes.c_void_p(start), size, mmap.MADV_HUGEPAGE)


def drop_mapped_pages(address: int, nbytes: int) -> None:
    """Take part of a mapped file out of this process's memory. It must not have been written to."""
    if advise := _libc("madvise"):
        start = address - address % mmap.PAGESIZE
        advise(
            ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start), mmap.MADV_DONTNEED
        )
