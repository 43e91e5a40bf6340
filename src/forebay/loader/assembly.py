"""Fill a batch, a chunk at a time, and finish it. Several threads fill one batch together."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array
from forebay.data.stores.protocol import Extents, Store
from forebay.loader.calls import ScratchInTurn
from forebay.loader.collate import rows_of
from forebay.loader.containers import batch_bytes, emptied
from forebay.loader.memory import LoaderMemory, Scratch
from forebay.loader.output import Output
from forebay.loader.producers.protocol import BadSampleError, Chunk, Producer, Records, Worker
from forebay.loader.read_planner import ReadGroup
from forebay.loader.sizing import Measured, with_waiting
from forebay.media.images import BadMediaError

_EXAMPLE_TRIES = 100


@dataclass(eq=False)
class Batch:
    """A batch while threads fill it, and its value once it is finished."""

    number: int
    indices: Array
    reported: Array
    repeated: Array
    """Which rows are there only to pad the step."""
    arrays: list[Array]
    samples_left: int
    samples: dict[int, Any] = field(default_factory=dict)
    failures: dict[int, Exception] = field(default_factory=dict)
    """By row: a `BadSampleError`, or an error that no setting passes over."""
    key: Any = None
    """That of its first sample, from which the steps for batches draw."""
    value: Any = None
    shown: Any = None
    """The indices that `with_index` gives with it."""
    loose_bytes: int = 0
    loose_samples: int = 0
    """What lies outside `arrays` so far, and for how many samples."""

    def kept(self) -> Array:
        rows = np.arange(len(self.indices))
        return np.delete(rows, list(self.failures)) if self.failures else rows


@dataclass(frozen=True, eq=False)
class Task:
    """Consecutive samples that were read together and prepared together, and lie in one batch."""

    keys: Array
    group: ReadGroup
    in_group: int
    prepared: Any
    in_prepared: int
    batch: Batch
    row: int


class Assembler:
    """Has a producer fill batches, measures them, and collates them."""

    def __init__(
        self,
        producer: Producer,
        memory: LoaderMemory,
        samples: int,
        own_collate: Any,
        output: Output,
        fill: Callable[[Chunk], None],
    ) -> None:
        self.producer, self.memory, self.scratch = producer, memory, Scratch(memory)
        self._samples, self._own_collate, self._output = samples, own_collate, output
        self._fill, self._lock = fill, threading.Lock()
        self._empty: Any = None

    def begin(self, number: int, count: int) -> Batch:
        arrays = [
            self.memory.take((count, *each.shape), each.dtype) for each in self.producer.shapes
        ]
        (indices, reported), repeated = np.empty((2, count), np.int64), np.zeros(count, bool)
        return Batch(number, indices, reported, repeated, arrays, count)

    def fill(
        self,
        task: Task,
        worker: Worker,
        stopped: threading.Event,
        wait_for_turn: Callable[[], None] | None = None,
    ) -> None:
        group, batch, count = task.group, task.batch, len(task.keys)
        rows = slice(task.row, task.row + count)
        samples = batch.indices[rows], task.keys, task.prepared, task.in_prepared
        places = group.records(task.in_group, count), [array[rows] for array in batch.arrays]
        chunk = Chunk(
            self.producer,
            *samples,
            *places,
            worker,
            self.scratch,
            self.memory.take,
            stopped,
            partial(self._charge, batch),
        )
        for row in range(count if group.failures else 0):
            if problem := group.failure(task.in_group + row):
                chunk.fail(row, problem)
        if not task.row:
            batch.key = task.keys[:1]
        if wait_for_turn:
            self._fill_in_turn(chunk, wait_for_turn)
        else:
            self._fill(chunk)
        batch.samples.update({task.row + row: each for row, each in chunk.samples.items()})
        batch.failures.update({task.row + row: error for row, error in chunk.failures.items()})

    def _fill_in_turn(self, chunk: Chunk, wait_for_turn: Callable[[], None]) -> None:
        """Samples are decoded at once, and only the user's code waits for its turn."""
        plan = self.producer.plan

        def finish(row: int, given: Any, is_started: bool) -> None:
            wait_for_turn()
            if not chunk.stopped.is_set():
                chunk.worker.begin("transform", int(chunk.indices[row]))
                run = plan.finish if is_started else plan.apply
                chunk.keep(row, run(given, chunk.keys[row : row + 1], chunk.scratch.reserve))

        if self.producer.store is None:
            chunk.wait_for_turn = wait_for_turn
        else:
            chunk.send, chunk.scratch = finish, ScratchInTurn(chunk.scratch, wait_for_turn)
        try:
            self._fill(chunk)
        finally:
            chunk.send = None

    def _charge(self, batch: Batch, nbytes: int, samples: int) -> None:
        with self._lock:
            batch.loose_bytes += nbytes
            batch.loose_samples += samples
        fixed = sum(array.nbytes for array in batch.arrays)
        expected = batch.loose_bytes * len(batch.indices) // max(batch.loose_samples, 1)
        so_far = Measured(batch=with_waiting(fixed, batch.loose_bytes))
        self.memory.fit(so_far, with_waiting(fixed, expected))

    def finish(self, batch: Batch) -> None:
        """Set the batch's value, without the samples that failed. If all did, it has none."""
        by_row, arrays, batch.samples, batch.arrays = batch.samples, batch.arrays, {}, []
        count = len(batch.indices) - len(batch.failures)
        batch.shown = np.where(batch.repeated, -1, batch.reported)[batch.kept()]
        if not count:
            return
        if batch.failures:
            kept = batch.kept()
            for array in arrays:
                for row in range(min(batch.failures), count):
                    array[row] = array[kept[row]]
            arrays = [array[:count] for array in arrays]
        batch.value = self._value(arrays, [by_row[row] for row in sorted(by_row)], count, batch.key)
        if by_row:
            fixed = sum(array.nbytes for array in arrays)
            stacked = batch_bytes(batch.value) - fixed - self.memory.needs.soft_labels
            self.memory.fit_whole_batch(with_waiting(fixed, max(stacked, 0)))
        batch.value, batch.shown = self._output.send(batch.value, batch.shown)

    def _value(self, arrays: list[Array], samples: list[Any], count: int, key: Array) -> Any:
        producer, own = self.producer, self._own_collate
        if own and producer.store is None:
            return own(self._output.on_host(samples) if producer.plan.entries else samples)
        value = producer.batch(arrays, samples, self.memory.take)
        if own:
            return own(self._output.on_host([rows_of(value, row) for row in range(count)]))
        return producer.plan.mix(value, key, len(producer.store.classes) if producer.store else 0)

    def empty(self) -> Any:
        """A batch with no samples, for a rank that must still take the step."""
        if self._empty is None:
            arrays, samples, key = self._example()
            doubled = [np.concatenate([array, array]) for array in arrays]
            # A collate function may take its samples apart, so each is made anew.
            twice = [*self._example()[1], *self._example()[1]]
            self._empty = emptied(
                self._value(arrays, samples, 1, key), self._value(doubled, twice, 2, key)
            )
        return self._empty

    def _example(self) -> tuple[list[Array], list[Any], Array]:
        producer, key = self.producer, derive(0)
        for index in range(min(self._samples, _EXAMPLE_TRIES)):
            indices, arrays, records = np.array([index]), self.begin(0, 1).arrays, None
            try:
                if producer.store and (extents := producer.extents(indices, key)):
                    records = _fetched(producer.store, extents)
            except BadMediaError as problem:
                error = producer.bad(index, problem)
                continue
            samples = indices, key, producer.prepare(indices, key, records), 0
            chunk = Chunk(
                producer,
                *samples,
                records,
                arrays,
                Worker(),
                self.scratch,
                self.memory.take,
                threading.Event(),
                lambda *_: None,
            )
            self._fill(chunk)
            if (failure := chunk.failures.get(0)) is None:
                return arrays, list(chunk.samples.values()), key
            if not isinstance(failure, BadSampleError):
                raise failure
            error = failure.error
        raise error


def _fetched(store: Store, extents: Extents) -> Records:
    """Of one sample, in one read."""
    files, offsets, lengths = extents
    first = int(offsets.min())
    data = store.fetch(files.item(0), first, int((offsets + lengths).max()) - first)
    return Records(data, offsets - first, offsets - first + lengths)
