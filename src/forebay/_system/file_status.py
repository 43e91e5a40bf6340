"""The size of a remote file, and a stamp that changes when the file does."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import xxhash

from forebay._system.sizes import MIB

# What fsspec's back ends call a file's version. The first that is present counts.
_VERSION_KEYS = (
    *("ETag", "etag", "mtime", "Content-MD5", "Digest", "Last-Modified", "generation"),
    *("blob_id", "sha", "LastModified", "last_modified", "modificationTime", "modify"),
)


class RemoteStatus:
    """The part of `os.stat_result` that forebay uses, from fsspec's `info` about a file."""

    def __init__(self, info: Mapping[str, Any], read: Callable[[int, memoryview], int]) -> None:
        self.st_size: int = info["size"]
        self._version = next((info[key] for key in _VERSION_KEYS if info.get(key)), None)
        self._read = read

    @functools.cached_property
    def st_mtime_ns(self) -> int:
        """A hash of the file's version, or of its content if the storage tells no version."""
        if self._version is not None:
            return xxhash.xxh3_64_intdigest(str(self._version).encode()) >> 1
        state, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(self.st_size, 8 * MIB)))
        for offset in range(0, self.st_size, max(len(buffer), 1)):
            state.update(buffer[: self._read(offset, buffer)])
        return state.intdigest() >> 1
