"""The bookkeeping of a pipeline: what may be read or decoded next. It does no work and never waits.

Reads run ahead as far as the ring allows, and at most into the next epoch. Decoding runs ahead by
the number of batches that the budget allows, and enters the next epoch only if nothing that it
depends on can change unnoticed. The pipeline holds its lock around every call.
"""

from collections import deque
from typing import Any, NamedTuple

from forebay._system.arrays import Array
from forebay._system.reading import PAGE
from forebay.loader.assembly import Assembler, BatchState, Task
from forebay.loader.forms import ComingBatch
from forebay.loader.memory import Ring
from forebay.loader.producers.protocol import Records
from forebay.loader.read_planner import ReadGroup, ReadPlanner, SampleRun, Spans

_MOST_GROUPS = 1024


class _Prepared(NamedTuple):
    """What the producer has prepared for the samples of a run from `start` on, one for each key."""

    run: SampleRun
    start: int
    keys: Array
    value: Any


class TaskQueue:
    """Decides which reads and which chunks of samples may start next."""

    def __init__(
        self, planner: ReadPlanner, assembler: Assembler, ring_bytes: int, epoch: int, position: int
    ) -> None:
        self._planner, self.assembler = planner, assembler
        self._ring = Ring(ring_bytes)
        self._most_groups = _MOST_GROUPS if ring_bytes else 4
        # Each planned sample takes memory outside the ring, however small its record is.
        self._most_samples, self._samples_ahead = ring_bytes // PAGE, 0
        self._groups = planner.groups(epoch, position)
        self._next: ReadGroup | None = None
        self._in_ring: deque[ReadGroup] = deque()
        self._unassigned: deque[ReadGroup] = deque()
        self._assigned_samples = 0
        self._batch: BatchState | None = None
        self._prepared: _Prepared | None = None
        self._located: tuple[SampleRun, int, tuple[int, int]] | None = None
        self.reads: deque[tuple[ReadGroup, Spans]] = deque()
        self.epoch = epoch
        """The epoch that the caller is in."""
        self.delivered = 0
        self.is_awaited = False

    def top_up(self) -> None:
        """Queue the reads of as many more groups as there is room for."""
        while len(self._unassigned) < self._most_groups:
            group = self._next = self._next or next(self._groups, None)
            if group is None or group.run.epoch > self.epoch + 1:
                return
            if group.alignment < PAGE and self._samples_ahead >= self._most_samples:
                return
            if group.nbytes:
                group.memory = self._ring.take(group.nbytes)
                if group.memory is None:
                    assert self._in_ring, "The ring is too small, and nothing will make room."
                    return
                self._in_ring.append(group)
            self._unassigned.append(group)
            self._samples_ahead += group.stop - group.start
            self.reads.extend((group, spans) for spans in group.reads)
            self._next = None

    def is_starved(self) -> bool:
        """Whether the next samples are still being read."""
        return bool(self._unassigned and self._unassigned[0].reads_left)

    def is_held_back(self) -> bool:
        """Whether the next batch must wait until the caller drops a batch, or asks for this one."""
        return not self.is_awaited and self.assembler.memory.is_with_the_caller

    def has_task(self) -> bool:
        if not self._unassigned or (group := self._unassigned[0]).reads_left:
            return False
        run = group.run
        if run.epoch > self.epoch and not self._planner.crosses_epochs:
            return False
        step, row = self._locate(run, group.start + self._assigned_samples)
        if not row and self.is_held_back():
            return False
        return run.first_batch + step < self.delivered + self.assembler.memory.plan.depth

    def _locate(self, run: SampleRun, at: int) -> tuple[int, int]:
        """A sample's batch and row. The pipeline asks about each sample several times in a row."""
        if self._located is None or self._located[:2] != (run, at):
            self._located = run, at, run.step_groups.locate(run.first_sample + at)
        return self._located[2]

    def take_task(self, most: int | None = None) -> Task:
        group, in_group = self._unassigned[0], self._assigned_samples
        run, at = group.run, group.start + in_group
        step, row = self._locate(run, at)
        if row == 0:
            self._batch = self.assembler.begin(run.first_batch + step, self._coming(run, at, step))
        batch, prepared = self._batch, self._prepare(run, at)
        in_prepared = at - prepared.start
        assert batch is not None
        count = min(
            most or self._planner.chunk_samples,
            group.stop - at,
            len(prepared.keys) - in_prepared,
            len(batch.indices) - row,
        )
        batch.indices[row : row + count] = run.indices[at : at + count]
        batch.reported[row : row + count] = run.reported[at : at + count]
        if self._planner.batching.pad:
            positions = run.positions[at : at + count]
            batch.repeated[row : row + count] = positions >= self._planner.order.size
        if row + count == len(batch.indices):
            self._batch = None
        self._assigned_samples += count
        self._samples_ahead -= count
        if at + count == group.stop:
            self._unassigned.popleft()
            self._assigned_samples = 0
        keys = prepared.keys[in_prepared : in_prepared + count]
        return Task(keys, group, in_group, prepared.value, in_prepared, batch, row)

    def _coming(self, run: SampleRun, start: int, number: int) -> ComingBatch:
        """Describe the batch that begins with sample `start` of a run."""
        groups, order = run.step_groups, self._planner.order
        steps, count = groups.steps, groups.count(number)
        rows, first = slice(start, start + count), run.first_sample + start
        is_in_run = rows.stop <= len(run.indices)

        def look_up() -> Array:
            if is_in_run:
                return run.indices[rows]
            indices = order.indices(run.epoch, steps.positions(first, first + count) % order.size)
            return indices if order.rows is None else order.rows[indices]

        placed = run.placed.part(rows) if run.placed and is_in_run else None
        return ComingBatch(count, look_up, steps, groups[number], placed)

    def _prepare(self, run: SampleRun, start: int) -> _Prepared:
        """Return what is prepared for the next sample, and prepare many more if nothing is."""
        last, producer = self._prepared, self.assembler.producer
        if last and last.run is run and start < last.start + len(last.keys):
            return last
        stop, records = start + self._planner.prepared_samples, []
        if producer.draws_from_records:
            records = self._records_read(run, start, stop)
            stop = start + sum(len(part.starts) for part in records)
        keys = self._planner.keys(run, slice(start, stop))
        value = producer.prepare(run.indices[start:stop], keys, records)
        self._prepared = _Prepared(run, start, keys, value)
        return self._prepared

    def _records_read(self, run: SampleRun, start: int, stop: int) -> list[Records]:
        """The records of the next samples up to `stop`, or up to one that is still being read."""
        parts = []
        for group in self._unassigned:
            if group.run is not run or group.reads_left or start >= stop:
                break
            records = group.records(start - group.start, stop - start)
            assert records is not None
            parts.append(records)
            start = group.stop
        return parts

    def task_done(self, task: Task) -> bool:
        """Release the task's part of the ring. Return whether it was the last task of its batch."""
        task.group.samples_left -= len(task.keys)
        while self._in_ring and not self._in_ring[0].samples_left:
            self._in_ring.popleft()
            self._ring.give_back_oldest()
        task.batch.samples_left -= len(task.keys)
        return not task.batch.samples_left
