import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.reading import File
from forebay._system.remote import Location, RemoteFile, Url
from forebay.data.format.index import STAMP, Index
from forebay.data.format.manifest import Manifest, digest, shard_name
from forebay.data.stores.disk_cache import CachedFile, DiskCache
from forebay.data.stores.protocol import Readable, Store, mismatch


@dataclass(frozen=True, eq=False)
class ShardFiles:
    """A pack's shards. Codecs hold this and not their store, to avoid a reference cycle."""

    folder: Location
    sizes: list[int]
    cache: DiskCache | None

    def open(self, number: int) -> Readable:
        path = self.folder / shard_name(number)
        if isinstance(path, Url):
            remote = RemoteFile(path, self.sizes[number])
            return self.cache.open(number, remote) if self.cache else remote
        return File(path, follow_links=False)

    def renew(self, number: int, offset: int, data: Bytes) -> None:
        """Read `data` again from the remote pack, in case the disk cache has damaged it."""
        if self.cache and isinstance(file := self.open(number), CachedFile):
            file.renew(offset, data.data)


class Sharded(Store):
    """A pack of records or of rows. It pickles as its path, and is reopened when unpickled."""

    is_packed = True
    reopen: Callable[..., Store]
    """Opens the pack from its path, identity and cache settings. `open_pack` sets this."""

    def __init__(
        self, files: ShardFiles, manifest: Manifest, index: Index, *facts: tuple[str, str]
    ) -> None:
        """`facts` go into the identity, beside the checksums of the index."""
        self.files, self.manifest, self.index = files, manifest, index
        self.path, self.spec, self.classes = files.folder, manifest.spec, manifest.classes
        self.file_sizes = np.array(manifest.shard_bytes, np.int64)
        self.nbytes = int(self.file_sizes.sum()) + manifest.index_bytes
        self.cache = files.cache
        self.disk_cache_bytes = files.cache.nbytes if files.cache else 0
        checksums = {name: column.checksum for name, column in manifest.columns.items()}
        checksums.pop(STAMP, None)  # Stamps depend on the times of the source's files.
        content = sorted(checksums.items())
        self.identity = digest(json.dumps([*content, *facts]).encode())

    def __len__(self) -> int:
        return self.manifest.samples

    def __reduce__(self) -> tuple[Any, ...]:
        caching = self.cache and self.cache.settings
        return self.reopen, (self.path, self.identity, caching)

    @property
    def labels(self) -> Array:
        if self.spec.label is None:
            return super().labels
        self.index.check_columns()
        return self.index.columns[self.spec.label.name]

    def stored(self, positions: Array) -> Array:
        """Return the indices of the samples at these positions in the order of the shards."""
        raise NotImplementedError

    def _is_intact(self, index: int, record: Bytes) -> bool:
        return bool(self.match_checksums(record, np.zeros(1, np.int64), np.array([index]))[0])

    def _unchecked_key(self, index: int) -> str:
        return self.key(index)

    def open_file(self, number: int) -> Readable:
        return self.files.open(number)

    def file_name(self, index: int) -> str:
        return shard_name(self.extents(np.array([index])).files.item())

    def describe_sample(self, index: int) -> str:
        key = self._unchecked_key(index)
        prefix = "Sample " if key.isdigit() else ""
        return f"{prefix}{key:.500} in {self.path / self.file_name(index)}"

    def _refetch(self, index: int, start: int, data: Bytes) -> None:
        """Read part of a record again, after it has failed its checksum."""
        number, offset, _ = (column.item() for column in self.extents(np.array([index])))
        self.files.renew(number, offset + start, data)

    def check(self, index: int, record: Bytes) -> None:
        if not self._is_intact(index, record):
            self._refetch(index, 0, record)
            if not self._is_intact(index, record):
                raise mismatch()
