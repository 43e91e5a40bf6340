"""Fixed-size rows, gathered a batch at a time.

A read for each row would cost far more than copying it. So rows that fit the budget are read once,
in order, checked, and held in this process. Others come through the ring like any record, where
`shuffle="blocks"` keeps the reads large.
"""

import threading
from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes, allocate
from forebay._system.sizes import MIB
from forebay.data.stores.protocol import Extents
from forebay.data.stores.rows import Rows
from forebay.loader.memory import Allocate
from forebay.loader.producers.protocol import BatchChunk, FixedShape, Records, Worker
from forebay.loader.sizing import Needs
from forebay.transforms._plan import Plan

_CHUNK_BYTES, _MOST_CHUNK_SAMPLES = 4 * MIB, 4096


class RowProducer:
    """Gathers rows straight into the arrays of a batch."""

    draws_from_records = False
    runs_user_code = False

    def __init__(self, store: Rows, plan: Plan) -> None:
        self.store, self.plan = store, plan
        self.describe_sample, self.bad = store.describe_sample, store.bad
        self.shapes = tuple(FixedShape(f.shape, np.dtype(f.dtype).type) for f in store.batch_fields)
        widest = max(store.longest_record, self.shapes[0].nbytes)
        self.chunk_samples = min(max(_CHUNK_BYTES // widest, 1), _MOST_CHUNK_SAMPLES)
        nbytes = store.held_bytes
        self.needs = Needs(read=store.longest_record, all_rows=nbytes + min(nbytes, _CHUNK_BYTES))
        self._cache: Bytes | None = None
        self._damaged: Array | None = None
        self._lock = threading.Lock()

    def hold_all(self) -> None:
        """Keep all of the rows in memory, from the first batch on."""
        self._cache = allocate(self.store.held_bytes)

    def extents(self, indices: Array, keys: Array) -> Extents | None:
        return self.store.extents(indices) if self._cache is None else None

    def prepare(self, indices: Array, keys: Array, records: list[Records]) -> None:
        return None

    def _read_all(self, cache: Bytes, worker: Worker) -> Array:
        """Read all rows, the first time. Returns the samples that are damaged."""
        with self._lock:
            if self._damaged is None:
                damaged = []
                for index, bad in self.store.read_all(cache):
                    worker.begin("read", index)
                    damaged.append(bad)
                self._damaged = np.concatenate(damaged)
            return self._damaged

    def _cached_records(self, chunk: BatchChunk) -> tuple[Bytes, Array]:
        cache, indices = self._cache, chunk.indices
        assert cache is not None
        damaged, starts = self._read_all(cache, chunk.worker), self.store.held_starts(indices)

        def read_again(row: int) -> None:
            """Read a damaged record again, which raises if it is still damaged."""
            record = self.store.read(int(indices[row]))
            cache[starts[row] : starts[row] + len(record)] = record

        if len(damaged):
            chunk.for_rows(np.flatnonzero(np.isin(indices, damaged)).tolist(), "read", read_again)
        return cache, starts

    def fill(self, chunk: BatchChunk) -> None:
        if chunk.records is None:
            memory, starts = self._cached_records(chunk)
        else:
            memory, starts = chunk.records.memory, chunk.records.starts
            chunk.check_records(self.store)
        if chunk.stopped.is_set():  # Then damaged records may have gone unnoticed.
            return
        chunk.worker.begin("decode", chunk.indices[0])
        is_intact = np.ones(len(chunk), bool)
        if chunk.failures:
            is_intact[list(chunk.failures)] = False
        self.store.fill(memory, starts, chunk.indices, chunk.arrays, is_intact)

    def batch(self, arrays: list[Array], samples: list[Any], allocate: Allocate) -> Any:
        return self.store.spec.sample(arrays)

    def speeds(self) -> list[tuple[str, bool, str]]:
        fields = self.store.spec.fields
        return [(field.name, True, "gathered a batch at a time") for field in fields]
