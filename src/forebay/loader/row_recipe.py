"""Fixed-size rows, gathered a batch at a time.
# mypy: ignore-errors

A read for each row would cost far more than copying it. So rows that fit the budget are read once,
in order, checked, and held in this process. Others come through the ring like any record, where
`shuffle="blocks"` keeps the reads large.
"""

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes, allocate
from forebay._system.sizes import MIB
from forebay.data.format.rows import check_rows, gather
from forebay.data.stores.protocol import Extents, mismatch
from forebay.loader.recipe import Records, Slot, Worker
from forebay.loader.store_recipe import StoreRecipe
from forebay.media.images import BadMediaError
from forebay.memory.budget import Reservation, unreserved
from forebay.transforms._plan import Plans

_CHUNK_BYTES, _MOST_CHUNK_SAMPLES = 4 * MIB, 4096
_HELD_SHARE = 3 / 4


class RowRecipe(StoreRecipe):
    bundles = True

    def __init__(self, store: Any, plans: Plans) -> None:
        super().__init__(store, plans)
        self._stride, self._starts = store.layout.stride, store.layout.starts
        self.slots = tuple(
            Slot(tuple(field.shape), np.dtype(field.dtype).type) for field in store.spec.fields
        )
        if store.table:
            self.slots = (Slot((store.table.width,), np.float32), self.slots[1])
        widest = max(self._stride, self.slots[0].nbytes)
        self.chunk_samples = min(max(_CHUNK_BYTES // widest, 1), _MOST_CHUNK_SAMPLES)
        self._held: Bytes | None = None
        self._damaged: Array | None = None
        self._lock = threading.Lock()

    def hold_all(self, reservation: Reservation) -> bool:
        nbytes = len(self.store) * self._stride
        wanted = nbytes + min(nbytes, _CHUNK_BYTES)
        if wanted <= _HELD_SHARE * unreserved(reservation.budget) and reservation.try_grow(wanted):
            self._held = allocate(nbytes)
        return self._held is not None

    def extents(self, indices: Array, keys: Array) -> Extents | None:
        return self.store.extents(indices) if self._held is None else None

    def _fill(self, held: Bytes, worker: Worker) -> Array:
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

    def load_many(
        self, sheet: Any, part: slice, records: Records | None, out: list[Array], worker: Worker
    ) -> Iterable[int]:
        indices = sheet[0][part]
        if records is None:
            assert self._held is not None
            damaged = self._fill(self._held, worker)
            memory, starts = self._held, indices * self._stride
            failed = np.flatnonzero(np.isin(indices, damaged)).tolist() if len(damaged) else []
        else:
            memory, starts, whole = records.memory, records.starts, np.empty(len(indices), bool)
            check_rows(memory, starts, self._stride, indices, whole)
            failed = np.flatnonzero(~whole).tolist()
        worker.begin("decode", indices[0])
        stored, expand = list(out), self.store.table
        if expand:
            stored[0] = np.empty((len(indices), len(expand.layout)), np.float32)
        for offset, field in zip(self._starts, stored, strict=False):
            gather(memory, starts, offset, field.reshape(-1).view(np.uint8))
        if expand:
            expand(stored[0], out[0])
        return failed

    def load(
        self, sheet: Any, at: int, record: Bytes | None, out: list[Array] | None, worker: Worker
    ) -> None:
        """Only for rows that have failed, or that were read beside one that did."""
        assert out is not None
        index = int(sheet[0][at])
        try:
            if record is None:
                raise mismatch()
            self.store.check(index, record)
        except BadMediaError as problem:
            raise self.bad(index, problem) from None
        for field, value in zip(
            out, (c.value(index, record) for c in self.store.codecs), strict=True
        ):
            field[...] = value

    def complete(self, loaded: Any, indices: Array) -> Any:
        return self.store.spec.sample(loaded)
