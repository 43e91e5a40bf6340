"""Measure memory and reads as the kernel sees them, not as forebay counts them. Linux only."""

import contextlib
import ctypes
import mmap
import os
from pathlib import Path

import numpy as np


def _files(folder):
    return (path for path in Path(folder).rglob("*") if path.is_file() and path.stat().st_size)


def drop_cache(folder):
    """Take a folder's files out of the page cache."""
    for path in _files(folder):
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def resident_bytes(folder):
    """How much of a folder's files is in the page cache."""
    mincore, pages = ctypes.CDLL(None).mincore, 0
    for path in _files(folder):
        with path.open("rb") as file:
            mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
        flags = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
        address, out = (ctypes.c_void_p(array.ctypes.data) for array in (mapped, flags))
        assert mincore(address, ctypes.c_size_t(len(mapped)), out) == 0
        pages += int((flags & 1).sum())
    return pages * mmap.PAGESIZE


def _counter(path, name):
    rows = (line.split() for line in Path(path).read_text().splitlines())
    return next(int(row[1]) for row in rows if row[0] == f"{name}:")


def private_bytes(process="self"):
    """Resident memory that no file backs. Mapped files are counted by `resident_bytes`."""
    return 1024 * sum(_counter(f"/proc/{process}/status", name) for name in ("RssAnon", "RssShmem"))


def resident():
    return 1024 * _counter("/proc/self/status", "VmRSS")


def peak_bytes():
    return 1024 * _counter("/proc/self/status", "VmHWM")


@contextlib.contextmanager
def growth():
    """Yields a list that will hold by how much resident memory rose, at its peak, in the block."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_bytes()
    yield (grown := [])
    grown.append(peak_bytes() - before)


def forget_huge_page_advice():
    """Keep the kernel from filling the gaps in memory that was used before a measurement.

    numpy asks for huge pages, and the advice outlasts its arrays. Every ten seconds khugepaged then
    makes up to 16 MB of such memory resident. Advice that is given after this call still holds.
    """
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        if inode == "0" and permissions == "rw-p":
            start, stop = (int(address, 16) for address in span.split("-"))
            region = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
            ctypes.CDLL(None).madvise(*region, mmap.MADV_NOHUGEPAGE)


def disk_bytes(process="self"):
    """Bytes that the process has fetched from storage."""
    return _counter(f"/proc/{process}/io", "read_bytes")


@contextlib.contextmanager
def memory_cap(extra):
    """Put this process in a child of its memory cgroup, where it may take `extra` bytes more."""
    from forebay._system.cgroups import groups

    own = groups("memory")[0]
    child = own.folder / f"forebay-{os.getpid()}"
    child.mkdir()
    try:
        (child / ("memory.limit_in_bytes", "memory.max")[own.version - 1]).write_text(str(extra))
        (child / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        for process in (child / "cgroup.procs").read_text().split():
            (own.folder / "cgroup.procs").write_text(process)
        child.rmdir()


def remove_abandoned_caps():
    """Remove the groups of `memory_cap` whose processes were killed in them."""
    from forebay._system.cgroups import groups

    for child in groups("memory")[0].folder.glob("forebay-*"):
        if not Path("/proc", child.name.partition("-")[2]).exists():
            child.rmdir()
