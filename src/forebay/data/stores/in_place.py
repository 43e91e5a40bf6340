"""A pack that holds only an index, and reads its samples' bytes where they lie."""

import functools
from pathlib import Path

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.reading import PAGE
from forebay._system.remote import Url
from forebay.data.codecs.catalogue import codec_of
from forebay.data.format.index import Index, narrow
from forebay.data.format.manifest import Manifest, shard_name
from forebay.data.skip_policy import bad_sample
from forebay.data.stores.disk_cache import CachedFile, DiskCache
from forebay.data.stores.pack import Pack
from forebay.data.stores.protocol import Extents, Readable
from forebay.data.stores.sharded import ShardFiles
from forebay.data.stores.source_files import BUFFER_BYTES, SourceRoot
from forebay.data.stores.spliced import Layout, SourceFileError, SplicedFile
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError

_BUFFERS = 8


class InPlacePack(Pack):
    """A pack whose records are spliced from its shards and its source's files.

    To the loader it has one file, with all records in their stored order. So read-ahead, the hot
    set, the disk cache and the checksums are those of any pack.
    """

    def __init__(
        self,
        files: ShardFiles,
        manifest: Manifest,
        index: Index,
        root: SourceRoot,
        caching: tuple[Path, int] | None,
    ) -> None:
        super().__init__(files, manifest, index)
        self.root, self.own_bytes = root.folder, self.nbytes
        self.row_groups = root.row_groups
        stored = self.columns["stored"]
        starts = np.zeros(len(self) + 1, np.int64)
        starts[1:] = self.columns["length"][stored]
        self.nbytes = int(starts.sum()) + manifest.index_bytes
        if not self.is_remote:  # The hot set is measured in this file, and a cached file in pages.
            starts += -starts % PAGE
        np.cumsum(starts, out=starts)
        self._positions = np.zeros(len(self), narrow(np.array([len(self)])).dtype)
        self._positions[stored] = np.arange(len(self), dtype=self._positions.dtype)
        self._layout = Layout(files, root, self.columns, starts)
        self.file_sizes = starts[-1:]
        self.index_bytes += starts.nbytes + self._positions.nbytes
        self.index_bytes += min(_BUFFERS * BUFFER_BYTES, starts.item(-1))
        self.cache = self._disk_cache(caching) if caching else None
        self.disk_cache_bytes = self.cache.nbytes if self.cache else 0
        refetch = functools.partial(_refetch, self._layout, self._positions, self.cache)
        self.codecs = [codec_of(field)(field, self.columns, refetch) for field in self.spec.fields]

    def _disk_cache(self, caching: tuple[Path, int]) -> DiskCache:
        if not self.is_remote:
            raise UsageError(f"cache_dir and disk go with a URL, and the source is {self.root}.")
        return DiskCache(*caching, self.manifest, self.file_sizes.tolist(), lambda: self.index.file)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, Url) or isinstance(self.root, Url)

    @property
    def origin(self) -> str:
        return f"{super().origin}, in place under {str(self.root)!r}"

    def extents(self, indices: Array) -> Extents:
        starts = self._layout.starts[self._positions[indices]]
        return Extents(np.zeros_like(starts), starts, self.take("length", indices))

    def _extent(self, index: int) -> tuple[int, int, int]:
        start = self._layout.starts.item(self._positions.item(index))
        return 0, start, self.columns["length"].item(index)

    def open_file(self, number: int) -> Readable:
        file = SplicedFile(self._layout)
        return self.cache.open(0, file) if self.cache else file

    def file_name(self, index: int) -> str:
        return shard_name(self.columns["shard"].item(index))

    def describe_sample(self, index: int) -> str:
        return super().describe_sample(index).removesuffix(f"/{self.file_name(index)}")

    def _refetch(self, index: int, start: int, data: Bytes) -> None:
        _refetch(self._layout, self._positions, self.cache, index, start, data)

    def bad(self, index: int, problem: BadMediaError) -> DataError:
        if isinstance(problem, SourceFileError):
            return bad_sample(self.describe_sample(index), problem, problem.remedy)
        return super().bad(index, problem)


def _refetch(
    layout: Layout, positions: Array, cache: DiskCache | None, index: int, start: int, data: Bytes
) -> None:
    """Read part of a record from files that are opened anew, and repair any cached copy."""
    (spliced := SplicedFile(layout)).read_again(index, start, data.data)
    if cache and isinstance(file := cache.open(0, spliced), CachedFile):
        file.renew(layout.starts.item(positions.item(index)) + start, data.data)
