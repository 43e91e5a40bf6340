"""A loader's resources: its share of the budget, its files, its processes and its pipeline."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.ranks import local_ranks
from forebay._system.reading import PAGE
from forebay._system.remote import REQUESTS_AT_ONCE
from forebay._system.sizes import KIB, format_size, round_up
from forebay.data.spec import Role
from forebay.data.stores.protocol import Store
from forebay.data.stores.storage import StoreReader
from forebay.loader.assembly import Assembler
from forebay.loader.calls import Calls
from forebay.loader.memory import LoaderMemory
from forebay.loader.output import Output
from forebay.loader.pipeline import Pipeline
from forebay.loader.producers.protocol import Producer
from forebay.loader.producers.rows import RowProducer
from forebay.loader.producers.tokens import TokenProducer
from forebay.loader.read_planner import ReadPlanner
from forebay.loader.sampling.batching import Batching, BatchSampler
from forebay.loader.sampling.order import Order
from forebay.loader.sizing import MESSAGES_A_THREAD, LoaderNeeds, least_budget
from forebay.loader.task_queue import TaskQueue
from forebay.memory.budget import Budget, Reservation
from forebay.transforms._mixing import BatchStep

if TYPE_CHECKING:
    from forebay.loader.processes.parent import Processes

_FEWEST_READERS, _MOST_READERS = 8, 16
_REMOTE_GAP = 512 * KIB
# If a chunk can have this many samples, they are too cheap for threads to share a batch.
_CHEAP_CHUNK = 512
_AMPLE_CHUNK = 64
# Waking a reader costs as much as reading dozens of samples of tokens.
_SPANS_A_READ, _TOKEN_SPANS_A_READ = 64, 2048
_MOST_TOKEN_STEPS = 512
# The indices and the slot of each sample in a batch of tokens.
_LAYOUT_BYTES = 80


class Engine:
    """Allocates what `plan_memory` decides, and starts and stops pipelines."""

    def __init__(self, budget: Budget, collate: Any, processes: "Processes | None") -> None:
        self._budget, self._collate, self._processes = budget, collate, processes
        self.reader: object = None
        """The loop that takes the running pipeline's batches."""
        self._pipeline: Pipeline | None = None
        self._process = os.getpid()
        self._resources = contextlib.ExitStack()
        self._local_ranks = 0
        self.seconds = dict.fromkeys(
            ("read", "decode", "transform", "transfer", "starved", "worker_cpu"), 0.0
        )
        self.waiting_at: tuple[int, int] | None = None
        """The epoch and position of the running pipeline's next batch, between epochs."""

    @property
    def is_set_up(self) -> bool:
        """Whether the engine holds its memory, sized for the ranks now on this machine."""
        return self._local_ranks == local_ranks()

    def set_up(
        self,
        producer: Producer,
        order: Order,
        batching: Batching,
        output: Output,
        *,
        workers: int,
        calls: Calls,
        crosses_epochs: bool,
    ) -> None:
        """Release all resources, and allocate them for these settings. `producer` must be new."""
        self.release()
        self._thread, self._calls = threading.get_ident(), calls
        budget, store = self._budget, producer.store
        self.workers, threads = workers, max(workers, 1)
        self._reservation = reservation = Reservation(
            budget, "this loader", "use a smaller batch or fewer workers", self._free_idle_memory
        )
        self._resources.callback(reservation.release)
        steps, has_rows = order.sampler(batching), isinstance(producer, RowProducer)
        has_tokens = isinstance(producer, TokenProducer)
        rows, (units, batch_bytes) = steps.largest, _largest_batch(producer, steps)
        sharing = 1 if producer.chunk_samples >= _CHEAP_CHUNK else threads
        chunk = min(-(-rows // sharing), producer.chunk_samples)
        needs = dataclasses.replace(
            _needs(producer, order, threads, rows, batch_bytes),
            depth=max(3, 1 + -(-2 * sharing * chunk // rows)),
            messages=MESSAGES_A_THREAD * threads if self._processes else 0,
            most_steps=1 if self._collate else _most_steps(producer, steps),
            pins=bool(output.streams),
            collates=bool(self._collate),
        )
        memory = LoaderMemory(reservation, needs, output.streams and output.streams.pin)
        self._resources.callback(memory.close)
        order.weigh()
        if order.row_groups:
            self._resources.enter_context(order.row_groups.lent())
        sizes, depth = memory.plan.buffers, memory.plan.depth
        if has_tokens and sharing == 1:
            chunk = min(producer.chunk_samples, sizes.prepared)
        elif sizes.steps_together > 1:
            chunk = sizes.steps_together * rows
        elif depth > 2 and not producer.runs_user_code:
            # Each chunk costs time under the GIL, so threads work on several small batches at once.
            widest = min(rows, producer.chunk_samples, _AMPLE_CHUNK)
            chunk = max(chunk, min(rows * (depth - 1) // threads, widest))
        if isinstance(producer, RowProducer) and sizes.holds_rows:
            producer.hold_all()
        reads = store is not None and not sizes.holds_rows
        self._ring_bytes, is_remote = sizes.ring, bool(reads and store and store.is_remote)
        self._storage = (
            StoreReader(store, budget, _rows_read(store, order)) if store and reads else None
        )
        if self._storage:
            self._resources.callback(self._storage.close)
        local_readers = min(max(workers, _FEWEST_READERS), _MOST_READERS)
        readers = REQUESTS_AT_ONCE if is_remote else local_readers
        self._readers = readers if reads and workers else 0
        spans_a_read = _TOKEN_SPANS_A_READ if has_tokens else _SPANS_A_READ
        self.schedule = ReadPlanner(
            order,
            batching,
            producer,
            chunk_samples=chunk,
            group_bytes=sizes.read_group,
            steps_together=sizes.steps_together,
            # Preparing a row takes almost no memory.
            most_prepared=sizes.prepared * (8 if has_rows else 1),
            gap=0 if not order.blocks else _REMOTE_GAP if is_remote and not order.splits else PAGE,
            windows=sizes.windows,
            is_remote=is_remote,
            # Readers that ran far apart would push each other's row groups out of the cache.
            spans_a_read=1 if order.row_groups else spans_a_read,
            alignment=self._storage.alignment if self._storage else lambda: PAGE,
            crosses_epochs=crosses_epochs,
        )
        if self._processes:
            self._processes.count_against(memory)
        fill = (self._processes or producer).fill
        units *= sizes.steps_together
        self.assembler = Assembler(
            producer, memory, order.samples, self._collate, output, fill, units
        )
        self._resources.callback(self.assembler.scratch.close)
        self._local_ranks = local_ranks()

    def _free_idle_memory(self, nbytes: int) -> None:
        """Free an idle engine's memory for others. It is set up again before its next loop, and
        keeps its minimum reserved until then, unless it was sized before ranks joined."""
        if not self._local_ranks or (self._pipeline and not self.waiting_at):
            return
        if not self.is_set_up:
            self.release()
        elif self._thread == threading.get_ident():  # Another thread might start a loop.
            least = min(least_budget(self.assembler.memory.needs), self._reservation.nbytes)
            self.release()
            self._reservation = Reservation(self._budget, "this loader", "")
            self._reservation.try_grow(least)
            self._resources.callback(self._reservation.release)

    def measures(self) -> dict[str, float]:
        """Return the timings and sizes that a report is made from."""
        values = {f"{stage}_seconds": seconds for stage, seconds in self.seconds.items()}
        values["workers"] = self.workers
        values["held_bytes"] = self._reservation.nbytes
        values["budget_bytes"] = self._reservation.budget.nbytes
        if self._processes:
            values["processes"] = self._processes.count
        elif self._calls.samples_in_turn:
            values["calls_in_turn"] = 1
        elif self.assembler.producer.runs_user_code:
            values["python_workers"] = self.workers
        store = self.assembler.producer.store
        if store and any(f.role is Role.IMAGE and not f.timed for f in store.spec.fields):
            values["packed_images" if store.is_packed else "unpacked_images"] = len(store)
        if storage := self._storage:
            values["held_bytes"] += min(storage.hot_bytes, storage.cached_bytes)
            values["cached_bytes"] = storage.cached_bytes
            values["uncached_bytes"] = storage.uncached_bytes
            values |= {"hot_bytes": storage.hot_bytes, "data_bytes": storage.nbytes}
        return values

    def describe(self) -> str:
        text = f"{format_size(self._reservation.nbytes)} reserved"
        text += f" of {format_size(self._reservation.budget.nbytes)}"
        if storage := self._storage:
            share = storage.hot_bytes / max(storage.nbytes, 1)
            text += f", {format_size(self._ring_bytes)} of it to read ahead"
            text += f"; hot set {format_size(storage.hot_bytes)} ({share:.0%} of the data)"
        return text

    def pipeline_at(self, epoch: int, position: int, reader: object = None) -> Pipeline:
        """Return the running pipeline if its next batch is at this position, or else a new one."""
        self._thread = threading.get_ident()
        # A forked child has the pipeline, and none of its threads.
        if self._process != os.getpid():
            self.stop()
        is_at_position = self.waiting_at == (epoch, position)
        if not self._pipeline or self._pipeline.stopped.is_set() or not is_at_position:
            self.stop()
            tasks = TaskQueue(self.schedule, self.assembler, self._ring_bytes, epoch, position)
            self._pipeline = Pipeline(
                tasks, self._storage, self.workers, self._readers, self.seconds, self._calls
            )
            self._pipeline.start()
        if self._processes:
            self._processes.start()
        self.waiting_at, self.reader = None, reader
        return self._pipeline

    def stop(self, getpid: Callable[[], int] = os.getpid) -> None:
        """Stop the pipeline. `getpid` is bound early, because `os` may be gone at exit."""
        pipeline, self._pipeline, self.reader = self._pipeline, None, None
        if pipeline and self._process == getpid():
            pipeline.stop()
        self._process = getpid()

    def release(self) -> None:
        """Release all resources until the next `set_up`."""
        self.stop()
        self._local_ranks = 0
        self._resources.close()

    def close(self) -> None:
        try:
            self.release()
        finally:
            if self._processes:
                self._processes.close()


def _rows_read(store: Store, order: Order) -> Array | None:
    """The samples that are read, unless they fill the store's files."""
    return np.arange(len(store)) if order.rows is None and store.is_sparse else order.rows


def _largest_batch(producer: Producer, steps: BatchSampler) -> tuple[int, int]:
    """How many of the producer's `shapes` a step's batch may hold, and its bytes."""
    units, layout_bytes = steps.largest, 0
    if isinstance(producer, TokenProducer):
        units = steps.most_tokens or steps.largest * producer.longest
        layout_bytes = steps.largest * _LAYOUT_BYTES
    return units, layout_bytes + sum(round_up(units * s.nbytes, PAGE) for s in producer.shapes)


def _most_steps(producer: Producer, steps: BatchSampler) -> int:
    """How many steps may be made as one batch, which saves time under the GIL."""
    if isinstance(producer, TokenProducer):
        return _MOST_TOKEN_STEPS if steps.most_tokens and producer.has_only_tokens else 1
    return producer.chunk_samples // steps.largest if isinstance(producer, RowProducer) else 1


def _needs(producer: Producer, order: Order, threads: int, rows: int, batch: int) -> LoaderNeeds:
    store, blocks = producer.store, order.blocks
    mixers = (e.step for e in producer.plan.all_entries() if isinstance(e.step, BatchStep))
    classes = [step.num_classes or (len(store.classes) if store else 0) for step in mixers]
    return LoaderNeeds(
        producer.needs,
        threads,
        order.size,
        rows,
        batch=batch,
        index=order.nbytes + (store.index_bytes + 2 * store.file_sizes.nbytes if store else 0),
        soft_labels=rows * max(classes, default=0) * np.float32().itemsize,
        # Each repeat is planned, and its record is read once.
        window=blocks.window * order.repeats if blocks else 0,
        record=-(-(store.nbytes // len(store)) // order.repeats) if store else 0,
        most_windows=blocks.run if blocks and store and store.is_remote else 0,
        row_groups=order.row_groups.cache_bytes if order.row_groups else 0,
    )
