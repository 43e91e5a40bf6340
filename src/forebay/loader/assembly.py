"""Fill a batch, a chunk at a time, and finish it. Several threads fill one batch together."""

import itertools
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
from forebay.loader.forms import BatchForm, ComingBatch, FixedShape, Stacked, VaryingProducer
from forebay.loader.memory import Allocate, LoaderMemory, Scratch
from forebay.loader.output import Output
from forebay.loader.producers.protocol import BadSampleError, BatchChunk, Producer, Records, Worker
from forebay.loader.producers.records import RecordProducer
from forebay.loader.read_planner import ReadGroup
from forebay.loader.sizing import Measured, with_waiting
from forebay.media.images import BadMediaError

_EXAMPLE_TRIES = 100


@dataclass(eq=False)
class BatchState:
    """A batch while threads fill it, and its value once it is finished."""

    number: int
    indices: Array
    reported: Array
    repeated: Array
    """A mask of the rows that only pad the step."""
    keys: Array
    """The samples' random keys. Batch transforms such as MixUp use the first."""
    form: BatchForm
    arrays: list[Array]
    samples_left: int
    samples: dict[int, Any] = field(default_factory=dict)
    failures: dict[int, Exception] = field(default_factory=dict)
    """By row: a `BadSampleError`, or an error that cannot be skipped."""
    value: Any = None
    returned_indices: Any = None
    """The indices that `with_index` returns with the batch."""
    ragged_bytes: int = 0
    ragged_samples: int = 0
    """The bytes outside `arrays` so far, and the number of samples that they belong to."""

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
    batch: BatchState
    row: int


class Assembler:
    """Allocates batches, fills them through a producer, and collates them."""

    def __init__(
        self,
        producer: Producer,
        memory: LoaderMemory,
        samples: int,
        collate: Any,
        output: Output,
        fill: Callable[[BatchChunk], None],
        units: int,
    ) -> None:
        """No batch has more than `units` times the bytes of the producer's `shapes`."""
        self.producer, self.memory, self.scratch = producer, memory, Scratch(memory)
        self._samples, self._collate, self._output = samples, collate, output
        self._fill, self._lock = fill, threading.Lock()
        self._empty: Any = None
        self._make_chunk = partial(BatchChunk, producer, self.scratch, memory.take)
        self._varying = producer if isinstance(producer, VaryingProducer) else None
        self._capacities = [units * unit.nbytes for unit in producer.shapes]
        self._pads = bool(getattr(producer.plan, "padding", None))
        self._templates = [producer.template] if isinstance(producer, RecordProducer) else []
        self._largest: dict[int, int] = {}

    def begin(self, number: int, coming: ComingBatch) -> BatchState:
        count, varying = coming.count, self._varying
        form = varying.form(coming) if varying else Stacked(count, self.producer.shapes)
        arrays = []
        for array, capacity in zip(form.arrays(), self._capacities, strict=True):
            if array.nbytes > capacity:
                raise RuntimeError(f"A batch needs {array}, and {capacity} bytes were planned.")
            arrays.append(self.memory.take(array.shape, array.dtype, capacity))
        (indices, reported), repeated = np.empty((2, count), np.int64), np.zeros(count, bool)
        keys = np.empty(count, np.uint64)
        return BatchState(number, indices, reported, repeated, keys, form, arrays, count)

    def fill(
        self,
        task: Task,
        worker: Worker,
        stopped: threading.Event,
        wait_for_turn: Callable[[], None] | None = None,
    ) -> None:
        group, batch, count = task.group, task.batch, len(task.keys)
        rows = slice(task.row, task.row + count)
        records = group.records(task.in_group, count)
        arrays = batch.form.of_chunk(batch.arrays, rows)
        samples = batch.indices[rows], task.keys, task.prepared, task.in_prepared, records, arrays
        charge = partial(self._charge, batch)
        chunk = self._make_chunk(*samples, worker, stopped, charge, batch.form, task.row)
        for row in range(count if group.failures else 0):
            if problem := group.failure(task.in_group + row):
                chunk.fail(row, problem)
        batch.keys[rows] = task.keys
        if wait_for_turn:
            self._fill_in_turn(chunk, wait_for_turn)
        else:
            self._fill(chunk)
        chunk.charge_kept()
        batch.samples.update({task.row + row: sample for row, sample in chunk.samples.items()})
        batch.failures.update({task.row + row: error for row, error in chunk.failures.items()})

    def _fill_in_turn(self, chunk: BatchChunk, wait_for_turn: Callable[[], None]) -> None:
        """Decode the samples right away, and make only the user's code wait for its turn."""

        def finish(row: int, sample: Any, is_started: bool) -> None:
            wait_for_turn()
            if not chunk.stopped.is_set():
                chunk.transform(row, sample, is_started)

        if self.producer.store is None:
            chunk.wait_for_turn = wait_for_turn
        else:
            chunk.send, chunk.scratch = finish, ScratchInTurn(chunk.scratch, wait_for_turn)
        try:
            self._fill(chunk)
        finally:
            chunk.send = None

    def _charge(self, batch: BatchState, nbytes: int, samples: int) -> None:
        with self._lock:
            batch.ragged_bytes += nbytes
            batch.ragged_samples += samples
        fixed = sum(array.nbytes for array in batch.arrays)
        expected = batch.ragged_bytes * len(batch.indices) // max(batch.ragged_samples, 1)
        so_far = Measured(batch=with_waiting(fixed, batch.ragged_bytes))
        self.memory.fit(so_far, with_waiting(fixed, expected))

    def finish(self, batch: BatchState) -> None:
        """Set the batch's value, without the samples that failed. If all did, it has none."""
        by_row, arrays, batch.samples, batch.arrays = batch.samples, batch.arrays, {}, []
        count = len(batch.indices) - len(batch.failures)
        batch.returned_indices = np.where(batch.repeated, -1, batch.reported)[batch.kept()]
        if not count:
            return
        arrays = batch.form.finish(arrays, batch.kept() if batch.failures else None)
        samples = [by_row[row] for row in sorted(by_row)]
        batch.value = self._value(arrays, samples, batch.keys[batch.kept()], batch.keys[:1])
        fixed = sum(array.nbytes for array in arrays)
        if by_row:
            stacked = batch_bytes(batch.value) - fixed - self.memory.needs.soft_labels
            self.memory.fit_whole_batch(with_waiting(fixed, max(stacked, 0)))
        sent = self._output.send(batch.value, batch.returned_indices, self.memory, fixed)
        batch.value, batch.returned_indices = sent

    def _value(self, arrays: list[Array], samples: list[Any], keys: Array, key: Array) -> Any:
        """Join the samples that have these `keys`. Mixing draws from `key`."""
        producer, collate = self.producer, self._collate
        if collate and producer.store is None and not self._pads:
            return collate(self._output.on_host(samples) if producer.plan.entries else samples)
        plan, samples, endings = producer.plan, samples or self._templates, None
        if plan.leaves_endings and samples:
            endings = self._output.endings.Endings(plan, samples, keys)
            samples = endings.samples
        value = producer.batch(arrays, samples, self._allocator(arrays))
        if collate:
            return collate(self._output.on_host([rows_of(value, row) for row in range(len(keys))]))
        classes = len(producer.store.classes) if producer.store else 0
        value = plan.mix(value, key, classes, endings.mixes if endings else {})
        return endings.finish(value) if endings else value

    def _allocator(self, arrays: list[Array]) -> Allocate:
        """Allocate the arrays in which one batch's samples are stacked, and reserve them first.

        Padded arrays differ in size. The nth of a batch takes a block as large as the largest nth
        so far, so that blocks are reused.
        """
        fixed, numbers, largest = sum(a.nbytes for a in arrays), itertools.count(), self._largest

        def allocate(shape: tuple[int, ...], dtype: Any) -> Array:
            nbytes, number = FixedShape(shape, dtype).nbytes, next(numbers)
            with self._lock:
                capacity = largest[number] = max(largest.get(number, 0), nbytes)
                stacked = sum(largest.values())
            self.memory.fit(Measured(batch=with_waiting(fixed, stacked)))
            return self.memory.take(shape, dtype, capacity)

        return allocate if self._pads else self.memory.take

    def empty(self) -> Any:
        """Return a batch with no samples, for a rank that must still take the step."""
        if self._empty is None:
            (form, arrays, samples), key = self._example(), derive(0)
            doubled = [np.concatenate([array, array]) for array in arrays]
            # A collate function may modify its samples, so each one is loaded again.
            twice = [*self._example()[2], *self._example()[2]]
            one = self._output.finished_on_host(self._value(arrays, samples, key, key))
            two = self._output.finished_on_host(self._value(doubled, twice, key.repeat(2), key))
            self._empty = emptied(*(form.cut(value, [1])[0] for value in (one, two)))
        return self._empty

    def _example(self) -> tuple[BatchForm, list[Array], list[Any]]:
        producer, key = self.producer, derive(0)
        for index in range(min(self._samples, _EXAMPLE_TRIES)):
            indices, records = np.array([index]), None
            batch = self.begin(0, ComingBatch(1, indices.copy))
            arrays = batch.arrays
            try:
                if producer.store and (extents := producer.extents(indices, key)):
                    records = _fetch_sample(producer.store, extents)
            except BadMediaError as problem:
                error = producer.bad(index, problem)
                continue
            prepared = producer.prepare(indices, key, [records] if records else [])
            samples = indices, key, prepared, 0, records, arrays
            stopped = threading.Event()
            chunk = self._make_chunk(*samples, Worker(), stopped, lambda *_: None, batch.form)
            self._fill(chunk)
            if (failure := chunk.failures.get(0)) is None:
                return batch.form, batch.form.finish(arrays, None), list(chunk.samples.values())
            if not isinstance(failure, BadSampleError):
                raise failure
            error = failure.error
        raise error


def _fetch_sample(store: Store, extents: Extents) -> Records:
    """Fetch all extents of one sample in a single read."""
    files, offsets, lengths = extents
    first = int(offsets.min())
    data = store.fetch(files.item(0), first, int((offsets + lengths).max()) - first)
    return Records(data, offsets - first, offsets - first + lengths)
