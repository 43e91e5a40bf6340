"""Read a store under a budget, by steering the page cache.

Under a shuffle, the kernel's least-recently-used rule evicts just what is needed next, and data
that is a little too large is read again in full. So a fixed *hot set*, a prefix of the store, is
read through the page cache, and the rest past it. A pack is mixed, so that every batch has the same
share of hot samples; in other stores the shuffle does the same. The hot set is shared with every
process on the machine and outlives this one.
"""

import contextlib
import functools
import threading

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.limits import local_ranks, open_file_limit
from forebay._system.many_reads import read_many
from forebay._system.reading import PAGE, File
from forebay._system.sizes import round_up
from forebay.data.format.manifest import digest
from forebay.data.stores.protocol import Readable, Store
from forebay.data.stores.spliced import ReadMany, SplicedFile
from forebay.data.stores.token_fields import has_tokens
from forebay.memory.budget import Budget, Cache

_MOST_OPEN_SHARDS = 1024
_STRETCHES, _SLICE = 256, 1 << 16
_WORD = 8


def _shares_files(store: Store) -> bool:
    """Whether a file holds many records, and so is read in parts, again and again."""
    return store.is_packed or len(store.file_sizes) < len(store)


def _open(store: Store, number: int) -> Readable:
    file = store.open_file(number)
    if _shares_files(store):
        file.stop_read_ahead()
    return file


class StoreReader:
    """Reads a store's hot set through the page cache, and the rest past it."""

    def __init__(self, store: Store, budget: Budget, rows: Array | None) -> None:
        self._store = store
        self._starts = np.concatenate([[0], np.cumsum(-(-store.file_sizes // PAGE) * PAGE)])
        self.nbytes = int(self._starts[-1])
        self.hot_bytes = 0
        self.cached_bytes = self.uncached_bytes = 0
        """How much has been read through the page cache, and past it."""
        self._lock = threading.RLock()
        # A shard may take two descriptors, and the program needs some for itself.
        most = min(open_file_limit() // (12 if store.disk_cache_bytes else 8), _MOST_OPEN_SHARDS)
        kept_open = most if _shares_files(store) else 0
        self._file = functools.lru_cache(kept_open)(functools.partial(_open, store))
        self._ranks = local_ranks()
        self._has_local_tokens = has_tokens(store.spec) and not store.is_remote
        all_stay_open = len(store.file_sizes) <= kept_open
        self._reads_many, self._splices_many = all_stay_open and not store.is_remote, all_stay_open
        self._forget_descriptors()
        self._edges = self._used = np.array([0, self.nbytes])
        if rows is not None:
            self._measure(rows)
        content = str(store.path), store.identity, None if rows is None else digest(rows)
        local = store.disk_cache_bytes if store.is_remote else self.nbytes
        wanted = int(np.interp(local, self._edges, self._used))
        self._cache = Cache(budget, content, -(-wanted // self._ranks), self._resize)

    def _measure(self, rows: Array) -> None:
        """Measure how many bytes, in whole pages, a subset uses before each offset in `_edges`."""
        step = round_up(self.nbytes // _STRETCHES + 1, PAGE)
        self._edges = np.arange(_STRETCHES + 1) * step
        used = np.zeros(_STRETCHES)
        for part in np.split(rows, range(_SLICE, len(rows), _SLICE)):
            files, offsets, lengths = self._store.extents(part)
            pages = (offsets + lengths + PAGE - 1) // PAGE - offsets // PAGE
            used += np.bincount((self._starts[files] + offsets) // step, pages * PAGE, _STRETCHES)
        if self._store.longest_record <= step:
            used = np.minimum(used, step)  # Small records share pages.
        self._used = np.concatenate([[0], np.cumsum(used)]).astype(np.int64)

    def _forget_descriptors(self) -> None:
        """Replace files and descriptors as a pair, so a read in progress keeps its files open."""
        descriptors = np.full(len(self._store.file_sizes) if self._reads_many else 0, -1, np.intc)
        self._opened: tuple[dict[int, File], Array] = {}, descriptors
        self._spliced: dict[int, ReadMany | None] = {}

    def alignment(self) -> int:
        """What reads that are planned now are aligned to: pages, if any may bypass the cache.

        A sample of tokens is much smaller than a page, and is faster to read and to copy if its
        neighbours share the processor's cache with it.
        """
        return _WORD if self._has_local_tokens and self.hot_bytes >= self.nbytes else PAGE

    def read_together(self, spans: Array, memory: Bytes, alignment: int) -> list[list[int]]:
        """Read the spans that kernels can read many at a time. Returns the others, for `read`."""
        hot_bytes, reads_hot = self.hot_bytes, self._reads_many and self.hot_bytes
        if not (reads_hot or self._spliced):
            return spans.tolist()  # type: ignore[no-any-return]
        opened, done = self._opened, np.zeros(len(spans), bool)
        if reads_hot:
            limits = hot_bytes - self._starts
            self.cached_bytes += read_many(opened[1], limits, spans, alignment, memory, done)
        for number in set(spans[:, 0].tolist()) if self._spliced else ():
            if splice := self._spliced.get(number):
                limit = hot_bytes - self._starts.item(number)
                cached, uncached, is_encoded = splice(number, limit, spans, memory, done)
                self.cached_bytes += cached
                self.uncached_bytes += uncached
                if is_encoded:  # Trying such records would read their kept bytes twice.
                    self._spliced[number] = None
        if self.hot_bytes < hot_bytes:  # The hot set shrank meanwhile.
            self._drop(self.hot_bytes, hot_bytes)
        return spans[~done].tolist()  # type: ignore[no-any-return]

    def read(
        self, number: int, offset: int, length: int, pages: memoryview, alignment: int = PAGE
    ) -> int:
        """Read part of a file to `pages[offset % alignment :]`. Returns the bytes read."""
        file = self._file(number)
        if number not in self._spliced and self._splices_many and isinstance(file, SplicedFile):
            with self._lock:
                if number not in self._spliced:
                    self._spliced[number] = file.many_reader()
        end = self._starts.item(number) + offset + length
        if end > self.hot_bytes and alignment == PAGE:
            self.uncached_bytes += length
            return file.read_uncached(offset, length, pages)
        self.cached_bytes += length
        if self._reads_many and isinstance(file, File):
            files, descriptors = self._opened
            descriptors[number] = files.setdefault(number, file).descriptor
        lead = offset % alignment
        done = file.read(offset, pages[lead : lead + length])
        if end > self.hot_bytes:  # The hot set shrank meanwhile.
            file.drop(offset, offset + length)
        return done

    def _resize(self, share: int) -> None:
        with self._lock:
            before = self.hot_bytes
            reach = np.interp(share * self._ranks, self._used, self._edges)
            self.hot_bytes = min(round(float(reach)), self.nbytes)
            if self.cached_bytes and self.hot_bytes < before:
                self._drop(self.hot_bytes, before)

    def _drop(self, start: int, stop: int) -> None:
        first, last = np.searchsorted(self._starts, [start, stop - 1], "right") - 1
        for number in range(first, last + 1):
            base = int(self._starts[number])
            with contextlib.suppress(OSError):  # The next read of the file reports it.
                self._store.open_file(number).drop(max(start - base, 0), stop - base)

    def close(self) -> None:
        self._cache.release()
        self._file.cache_clear()
        self._forget_descriptors()
