"""The bookkeeping of a pipeline: what may be read or decoded next. It does no work and never waits.

Reads run ahead as far as the ring allows, and at most into the next epoch. Decoding runs ahead by
the number of batches that the budget allows. The pipeline holds its lock around every call.
"""

from collections import deque
from typing import Any

from forebay.loader.assembly import Assembler, Batch, Chunk
from forebay.loader.ring import Ring
from forebay.loader.schedule import Load, Schedule, Span, Stretch

_MOST_LOADS = 1024


class Flow:
    def __init__(
        self, schedule: Schedule, assembler: Assembler, ring_bytes: int, epoch: int, position: int
    ) -> None:
        self._schedule, self._assembler = schedule, assembler
        self._ring = Ring(ring_bytes)
        self._most_loads = _MOST_LOADS if ring_bytes else 4
        self._coming = schedule.loads(epoch, position)
        self._next: Load | None = None
        self._in_ring: deque[Load] = deque()
        self._uncut: deque[Load] = deque()
        self._cut = 0
        self._batch: Batch | None = None
        self._sheet: tuple[Stretch, int, Any] | None = None
        self.reads: deque[tuple[Load, list[Span]]] = deque()
        self.epoch = epoch
        """The epoch that the caller is in."""
        self.delivered = 0

    def top_up(self) -> None:
        """Queue the reads of as many more loads as there is room for."""
        while len(self._uncut) < self._most_loads:
            load = self._next = self._next or next(self._coming, None)
            if load is None or load.stretch.epoch > self.epoch + 1:
                return
            if load.nbytes:
                load.memory = self._ring.take(load.nbytes)
                if load.memory is None:
                    return
                self._in_ring.append(load)
            self._uncut.append(load)
            self.reads.extend((load, spans) for spans in load.reads)
            self._next = None

    def is_starved(self) -> bool:
        """Whether the next samples are still being read."""
        return bool(self._uncut and self._uncut[0].reads_left)

    def has_chunk(self) -> bool:
        if not self._uncut or (load := self._uncut[0]).reads_left:
            return False
        stretch = load.stretch
        step, _ = stretch.bundles.locate(stretch.first_slot + load.start + self._cut)
        return stretch.first_batch + step < self.delivered + self._assembler.memory.depth

    def take_chunk(self) -> Chunk:
        load, in_load = self._uncut[0], self._cut
        stretch, at = load.stretch, load.start + in_load
        step, row = stretch.bundles.locate(stretch.first_slot + at)
        if row == 0:
            self._batch = self._assembler.begin(
                stretch.first_batch + step, stretch.bundles.count(step)
            )
        batch, in_sheet = self._batch, at % self._schedule.sheet_samples
        assert batch is not None
        count = min(
            self._schedule.chunk_samples,
            load.stop - at,
            self._schedule.sheet_samples - in_sheet,
            len(batch.indices) - row,
        )
        batch.indices[row : row + count] = stretch.indices[at : at + count]
        batch.reported[row : row + count] = stretch.reported[at : at + count]
        if self._schedule.cut.pad:
            positions = stretch.positions[at : at + count]
            batch.repeated[row : row + count] = positions >= self._schedule.order.size
        if row + count == len(batch.indices):
            self._batch = None
        self._cut += count
        if at + count == load.stop:
            self._uncut.popleft()
            self._cut = 0
        return Chunk(
            count, load, in_load, self._sheet_at(stretch, at - in_sheet), in_sheet, batch, row
        )

    def _sheet_at(self, stretch: Stretch, start: int) -> Any:
        if self._sheet is None or self._sheet[:2] != (stretch, start):
            part = slice(start, start + self._schedule.sheet_samples)
            keys = self._schedule.keys(stretch, part)
            self._sheet = (
                stretch,
                start,
                self._assembler.recipe.prepare(stretch.indices[part], keys),
            )
        return self._sheet[2]

    def chunk_done(self, chunk: Chunk) -> bool:
        """Take back what the chunk held. Returns whether it was the last of its batch."""
        chunk.load.samples_left -= chunk.count
        while self._in_ring and not self._in_ring[0].samples_left:
            self._in_ring.popleft()
            self._ring.give_back_oldest()
        chunk.batch.samples_left -= chunk.count
        return not chunk.batch.samples_left
