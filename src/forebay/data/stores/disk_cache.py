"""A remote pack's hot set on a local disk, within a byte limit, shared by the machine's processes.

As in RAM, the hot set is a fixed prefix of the pack, so nothing is ever evicted from it. It is
mirrored in sparse files, with a byte for each chunk that says whether it is there. That byte is set
only after the chunk is synced. Two processes that fetch one chunk write the same bytes.
"""

import contextlib
import hashlib
import os
import re
import shutil
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from forebay._system.atomic import TEMPORARY_SUFFIX, locked, write_aside, write_bytes, writing
from forebay._system.reading import PAGE, File, Readable
from forebay._system.sizes import KIB, MIB, round_up
from forebay._system.terminal import warn
from forebay.data.format import manifest
from forebay.data.format.manifest import Manifest

_CHUNK = 256 * KIB
_PACK_FOLDER = re.compile(r"forebay-[0-9a-f]{16}-(\d+)")


def download(remote: Readable, path: Path) -> None:
    buffer = np.empty(min(remote.size, 8 * MIB), np.uint8)
    with write_aside(path) as file:
        for start in range(0, remote.size, max(len(buffer), 1)):
            file.write(buffer[: remote.read(start, buffer.data)].data)


@contextlib.contextmanager
def _tolerating(folder: Path) -> Iterator[None]:
    """Turn a write error into a warning, since a deleted or full cache costs only time."""
    try:
        yield
    except OSError as error:
        warn(f"The cache {folder} cannot be written, so reads pass it by: {error.strerror}.")


def _is_intact(index: Path, described: Manifest) -> bool:
    with index.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest() == described.index_checksum


def _name_of(described: Manifest) -> str:
    return f"forebay-{manifest.digest(described.to_bytes())}"


def cached_index(root: Path, described: Manifest) -> Path | None:
    """A sound copy of a pack's index, if an earlier `DiskCache` has left one in `root`."""
    for index in root.glob(f"{_name_of(described)}-*/{manifest.INDEX_NAME}"):
        with contextlib.suppress(OSError):
            if _is_intact(index, described):
                return index
    return None


def _remove_if_unused(folder: Path) -> bool:
    with contextlib.suppress(BlockingIOError), locked(folder, wait=False):
        shutil.rmtree(folder)
        return True
    return False


class DiskCache:
    """One pack's cache. `limit` covers all packs in `root`, and a folder's name has its share."""

    def __init__(
        self,
        root: Path,
        limit: int,
        described: Manifest,
        file_sizes: Sequence[int],
        open_index: Callable[[], Readable],
    ) -> None:
        self.settings = root, limit
        sizes = np.array(file_sizes)
        self._firsts = np.append(0, np.cumsum(-(-sizes // _CHUNK)))
        ends = np.cumsum(-(-sizes // PAGE) * PAGE)
        overhead = (
            round_up(described.index_bytes, PAGE) + round_up(int(self._firsts[-1]), PAGE) + PAGE
        )
        wanted = min(overhead + int(ends[-1]), limit)
        stack = contextlib.ExitStack()
        weakref.finalize(self, stack.close)
        with writing(root):
            root.mkdir(parents=True, exist_ok=True)
            with locked(root):
                self._folder, share = _allot(root, _name_of(described), wanted, limit)
                self.index = self._folder / manifest.INDEX_NAME if share >= overhead else None
                if self.index:
                    self._folder.mkdir(exist_ok=True)
                    stack.enter_context(locked(self._folder, shared=True))
                    self._prepare(described, open_index)
        self.nbytes = max(share - overhead, 0)
        room = np.clip(self.nbytes - np.append(0, ends[:-1]), 0, None)
        self._kept = np.where(room >= np.diff(ends, prepend=0), sizes, room // _CHUNK * _CHUNK)

    def _prepare(self, described: Manifest, open_index: Callable[[], Readable]) -> None:
        for leftover in self._folder.glob(f".*{TEMPORARY_SUFFIX}"):
            leftover.unlink()
        if not (flags := self._folder / "present").exists():
            write_bytes(flags, bytes(int(self._firsts[-1])))
        index = self._folder / manifest.INDEX_NAME
        if not index.exists() or not _is_intact(index, described):
            download(open_index(), index)

    def open(self, number: int, remote: Readable) -> Readable:
        if kept := int(self._kept[number]):
            with _tolerating(self._folder):
                return CachedFile(remote, self._folder, number, int(self._firsts[number]), kept)
        return remote


def _allot(root: Path, name: str, wanted: int, limit: int) -> tuple[Path, int]:
    """Return this pack's folder and share. To make room, remove unused packs, oldest first."""
    folders = sorted(root.iterdir(), key=lambda path: path.lstat().st_mtime)
    shares = {
        path: int(match[1])
        for path in folders
        if (match := _PACK_FOLDER.fullmatch(path.name)) and not path.is_symlink()
    }
    existing = next((path for path in shares if path.name.startswith(name)), None)
    if existing and (shares[existing] == wanted or not _remove_if_unused(existing)):
        return existing, shares[existing]
    shares.pop(existing or root, None)
    for path in list(shares):
        if sum(shares.values()) + wanted > limit and _remove_if_unused(path):
            del shares[path]
    share = max(min(wanted, limit - sum(shares.values())), 0)
    return root / f"{name}-{share}", share


class CachedFile:
    """A shard whose first `kept` bytes are mirrored, with the methods of a `File`."""

    def __init__(self, remote: Readable, folder: Path, number: int, first: int, kept: int) -> None:
        self._remote, self._first, self._kept, self.size = remote, first, kept, remote.size
        self._path, self._flags = folder / manifest.shard_name(number), folder / "present"
        self._path.touch()
        self._local, self._present = File(self._path), File(self._flags)

    def renew(self, offset: int, out: memoryview) -> None:
        """Read from the remote pack, and repair the damaged copy on the disk."""
        self._fill(offset, len(out), again=True)
        self._remote.read(offset, out)

    def _fill(self, offset: int, length: int, *, again: bool = False) -> int:
        """Fetch what is missing of these bytes. Returns how many of them are on the disk."""
        if (length := min(length, self._kept - offset)) <= 0:
            return 0
        first, last = offset // _CHUNK, (offset + length - 1) // _CHUNK
        flags = np.zeros(last + 1 - first, np.uint8)
        self._present.read(self._first + first, flags.data)
        # A cleaner of temporary folders may have deleted the file and left its flags.
        again = again or os.fstat(self._local.descriptor).st_size < offset + length
        if not len(missing := np.flatnonzero((flags == 0) | again) + first):
            return length
        start, stop = int(missing[0]) * _CHUNK, min(int(missing[-1] + 1) * _CHUNK, self._kept)
        with (
            _tolerating(self._path.parent),
            self._path.open("r+b") as file,
            self._flags.open("r+b", 0) as marks,
        ):
            if not os.path.sameopenfile(file.fileno(), self._local.descriptor):
                return 0  # It was deleted, and someone has made it again.
            self._remote.read(start, (data := np.empty(stop - start, np.uint8)).data)
            file.seek(start)
            file.write(data.data)
            file.flush()
            os.fsync(file.fileno())
            marks.seek(self._first + missing[0])
            marks.write(b"\1" * (missing[-1] + 1 - missing[0]))
            self._local.drop(start, stop)
            return length
        return 0

    def read(self, offset: int, out: memoryview) -> int:
        local = self._fill(offset, len(out))
        done = self._local.read(offset, out[:local])
        return done + self._remote.read(offset + local, out[local:])

    def read_uncached(self, offset: int, length: int, pages: memoryview) -> int:
        local, lead = self._fill(offset, length), offset % PAGE
        done = self._local.read_uncached(offset, local, pages) if local else 0
        return done + self._remote.read(offset + local, pages[lead + local : lead + length])

    def stop_read_ahead(self) -> None:
        self._local.stop_read_ahead()

    def drop(self, start: int, stop: int) -> None:
        self._local.drop(start, stop)
