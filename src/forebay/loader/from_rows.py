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
from forebay.data.format.rows import gather
from forebay.data.stores.protocol import Extents, mismatch
from forebay.data.stores.rows import RowPack
from forebay.loader.memory import Allocate
from forebay.loader.producer import Chunk, FixedShape, Needs, Records, Worker
from forebay.memory.budget import Reservation, unreserved
from forebay.transforms._plan import Plan

_CHUNK_BYTES, _MOST_CHUNK_SAMPLES = 4 * MIB, 4096
_HELD_SHARE = 3 / 4


class RowProducer:
    draws_from_records = False
    runs_user_code = False

    def __init__(self, store: RowPack, plan: Plan) -> None:
        self.store, self.plan, self.place, self.bad = store, plan, store.place, store.bad
        self._stride, self._starts = store.layout.stride, store.layout.starts
        self.shapes = tuple(FixedShape(f.shape, np.dtype(f.dtype).type) for f in store.spec.fields)
        if store.table:
            self.shapes = (FixedShape((store.table.width,), np.float32), self.shapes[1])
        widest = max(self._stride, self.shapes[0].nbytes)
        self.chunk_samples = min(max(_CHUNK_BYTES // widest, 1), _MOST_CHUNK_SAMPLES)
        self.needs = Needs(read=self._stride)
        self._held: Bytes | None = None
        self._damaged: Array | None = None
        self._lock = threading.Lock()

    def hold_all(self, reservation: Reservation) -> bool:
        """Keep all of the rows in memory, if the budget allows."""
        nbytes = len(self.store) * self._stride
        wanted = nbytes + min(nbytes, _CHUNK_BYTES)
        if wanted <= _HELD_SHARE * unreserved(reservation.budget) and reservation.try_grow(wanted):
            self._held = allocate(nbytes)
        return self._held is not None

    def extents(self, indices: Array, keys: Array) -> Extents | None:
        return self.store.extents(indices) if self._held is None else None

    def prepare(self, indices: Array, keys: Array, records: Records | None) -> None:
        return None

    def _read_all(self, held: Bytes, worker: Worker) -> Array:
        """Read all rows, the first time. Returns the samples that are damaged."""
        with self._lock:
            if self._damaged is None:
                damaged = []
                for indices, rows, whole in self.store.scan_rows():
                    worker.begin("read", int(indices[-1]))
                    held.reshape(len(self.store), -1)[indices] = rows
                    damaged.append(indices[~whole])
                self._damaged = np.concatenate(damaged)
            return self._damaged

    def fill(self, chunk: Chunk) -> None:
        indices, out = chunk.indices, chunk.arrays
        if chunk.records is None:
            assert self._held is not None
            damaged = self._read_all(self._held, chunk.worker)
            memory, starts = self._held, indices * self._stride
            for row in np.flatnonzero(np.isin(indices, damaged)).tolist() if len(damaged) else ():
                chunk.fail(row, mismatch())
        else:
            memory, starts = chunk.records.memory, chunk.records.starts
            chunk.check_records(self.store)
        chunk.worker.begin("decode", indices[0])
        stored, expand = list(out), self.store.table
        if expand:
            stored[0] = np.empty((len(indices), len(expand.layout)), np.float32)
        for offset, field in zip(self._starts, stored, strict=False):
            gather(memory, starts, offset, field.reshape(-1).view(np.uint8))
        if expand:
            stored[0][list(chunk.failures)] = 0
            expand(stored[0], out[0])

    def batch(self, arrays: list[Array], samples: list[Any], allocate: Allocate) -> Any:
        return self.store.spec.sample(arrays)

    def speeds(self) -> list[tuple[str, bool, str]]:
        return [
            (field.name, True, "is gathered a batch at a time") for field in self.store.spec.fields
        ]
