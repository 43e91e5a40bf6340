"""All that a loader owns: its share of the budget, its files, its processes and its pipeline."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.ranks import local_ranks
from forebay._system.reading import PAGE
from forebay._system.remote import REQUESTS_AT_ONCE
from forebay._system.sizes import KIB, MIB, format_size, round_up
from forebay.data.spec import Role
from forebay.data.stores.protocol import Store
from forebay.data.stores.storage import Storage
from forebay.loader import sizing
from forebay.loader.assembly import Assembler
from forebay.loader.batching import Batching
from forebay.loader.calls import Calls
from forebay.loader.from_rows import RowProducer
from forebay.loader.memory import FEWEST_BATCHES, BatchMemory, Scratch
from forebay.loader.order import Order
from forebay.loader.output import Output
from forebay.loader.pipeline import Pipeline
from forebay.loader.producer import Producer
from forebay.loader.schedule import Schedule
from forebay.loader.scheduler import Scheduler
from forebay.memory.budget import Budget, Reservation, unreserved

if TYPE_CHECKING:
    from forebay.loader.processes import Processes

_FEWEST_READERS, _MOST_READERS = 8, 16
_REMOTE_GAP = 512 * KIB
_READS_AHEAD = 4
# Samples that a thread can take so many of are too cheap for threads to share a batch.
_CHEAP_CHUNK = 512
_AMPLE_CHUNK = 16
_STEP_GROUP_BYTES = 4 * MIB
_AMPLE_BYTES = 1 << 50


class Engine:
    def __init__(self, budget: Budget, collate: Any, processes: "Processes | None") -> None:
        self._budget, self._collate, self._processes = budget, collate, processes
        self.reader: object = None
        """The loop that takes the running pipeline's batches."""
        self._pipeline: Pipeline | None = None
        self._process = os.getpid()
        self._owned = contextlib.ExitStack()
        self._sharers = 0
        self.seconds = dict.fromkeys(
            ("read", "decode", "transform", "transfer", "starved", "worker_cpu"), 0.0
        )
        self.waiting_at: tuple[int, int] | None = None
        """The epoch and position of the running pipeline's next batch, between epochs."""

    @property
    def is_set_up(self) -> bool:
        """Whether it holds its memory, sized for as many ranks as share the machine now."""
        return self._sharers == local_ranks()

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
        """Give back all that is held, and take what these need. The producer must be unused."""
        self.release()
        self._thread, self._extra, self._calls = threading.get_ident(), 0, calls
        budget, store = self._budget, producer.store
        self.workers, threads = workers, max(workers, 1)
        self._reservation = reservation = Reservation(
            budget, "this loader", "use a smaller batch or fewer workers", self._give_way
        )
        self._owned.callback(reservation.release)
        rows = min(batching.batch_size, order.size)
        job = _job(producer, order, threads, rows)
        sharing = 1 if producer.chunk_samples >= _CHEAP_CHUNK else threads
        chunk = min(-(-rows // sharing), producer.chunk_samples)
        depth = max(3, 1 + -(-2 * sharing * chunk // rows))
        pin = output.streams and output.streams.pin
        memory = BatchMemory(reservation, FEWEST_BATCHES * job.batch_bytes, depth, pin)
        self._owned.callback(memory.close)
        reservation.unmeasured = sizing.unmeasured(job, rows)
        reservation.grow(sizing.least(job))
        order.weigh()
        memory.fit(job.batch_bytes)

        if memory.depth > 2 and not producer.runs_user_code:
            # Each chunk costs time under the GIL, so threads work on several small batches at once.
            widest = min(rows, producer.chunk_samples, _AMPLE_CHUNK)
            chunk = max(chunk, min(rows * (memory.depth - 1) // threads, widest))

        least, has_rows = reservation.nbytes, isinstance(producer, RowProducer)
        is_held = isinstance(producer, RowProducer) and producer.hold_all(reservation)
        reads = store is not None and not is_held
        sizes = sizing.divide(job, unreserved(budget), budget.nbytes, reads=reads)
        if not reservation.try_grow(sizes.extra):
            sizes = sizing.divide(job, 0, budget.nbytes, reads=reads)
        self._memory, self._extra = memory, reservation.nbytes - least
        most = sizing.divide(job, _AMPLE_BYTES, _AMPLE_BYTES, reads=reads).extra
        reservation.gradual_growth = max(most - sizes.extra, 0) + depth * job.batch_bytes
        scratch = Scratch(reservation, sizes.scratch, job.shared_scratch)
        self._owned.callback(scratch.close)
        self._ring_bytes, is_remote = sizes.ring, bool(reads and store and store.is_remote)
        self._storage = Storage(store, budget, _used(store, order)) if store and reads else None
        if self._storage:
            self._owned.callback(self._storage.close)
        readers = (
            REQUESTS_AT_ONCE if is_remote else min(max(workers, _FEWEST_READERS), _MOST_READERS)
        )
        self._readers = readers if reads and workers else 0

        together = 1
        if has_rows and not self._collate:
            row_bytes = max(sum(shape.nbytes for shape in producer.shapes), 1)
            room = min(unreserved(budget) // 32, _STEP_GROUP_BYTES) // row_bytes
            together = max(min(room, producer.chunk_samples) // rows, 1)
            memory.fit(together * rows * row_bytes)
        self.schedule = Schedule(
            order,
            batching,
            producer,
            chunk_samples=chunk if together == 1 else together * rows,
            group_bytes=sizes.ring // (2 if order.blocks else 2 * threads + _READS_AHEAD),
            steps_together=together,
            # Preparing a row takes next to nothing.
            most_prepared=sizes.prepared * (8 if has_rows else 1),
            gap=0 if not order.blocks else _REMOTE_GAP if is_remote and not order.splits else PAGE,
            windows=sizes.windows,
            is_remote=is_remote,
            crosses_epochs=crosses_epochs,
        )
        if self._processes:
            self._processes.count_against(reservation, threads)
        fill = (self._processes or producer).fill
        self.assembler = Assembler(
            producer, memory, scratch, order.samples, self._collate, output, fill
        )
        self._sharers = local_ranks()

    def _give_way(self, nbytes: int) -> None:
        """An idle engine is set up anew before its next loop. Until then it keeps the least that it
        needs, unless it was sized before ranks joined."""
        if not self._sharers or (self._pipeline and not self.waiting_at):
            return
        if not self.is_set_up:
            self.release()
        elif self._thread == threading.get_ident():  # Another might begin a loop meanwhile.
            least = self._reservation.nbytes - self._extra - self._memory.extra
            self.release()
            self._reservation = Reservation(self._budget, "this loader", "")
            self._reservation.try_grow(least)
            self._owned.callback(self._reservation.release)

    def _held_bytes(self) -> int:
        storage = self._storage
        return self._reservation.nbytes + (
            min(storage.hot_bytes, storage.cached_bytes) if storage else 0
        )

    def measures(self) -> dict[str, float]:
        """What a report wants to know."""
        found = {f"{stage}_seconds": seconds for stage, seconds in self.seconds.items()}
        found |= {
            "workers": self.workers,
            "held_bytes": self._held_bytes(),
            "budget_bytes": self._reservation.budget.nbytes,
        }
        if self._processes:
            found["processes"] = self._processes.count
        elif self._calls.samples_in_turn:
            found["calls_in_turn"] = 1
        elif self.assembler.producer.runs_user_code:
            found["python_workers"] = self.workers
        store = self.assembler.producer.store
        if store and any(
            field.role is Role.IMAGE and not field.timed for field in store.spec.fields
        ):
            found["packed_images" if store.is_packed else "unpacked_images"] = len(store)
        if storage := self._storage:
            found |= {
                "cached_bytes": storage.cached_bytes,
                "uncached_bytes": storage.uncached_bytes,
            }
            found |= {"hot_bytes": storage.hot_bytes, "data_bytes": storage.nbytes}
        return found

    def describe(self) -> str:
        text = f"{format_size(self._reservation.nbytes)} reserved"
        text += f" of {format_size(self._reservation.budget.nbytes)}"
        if storage := self._storage:
            share = storage.hot_bytes / max(storage.nbytes, 1)
            text += f", {format_size(self._ring_bytes)} of it to read ahead"
            text += f"; hot set {format_size(storage.hot_bytes)} ({share:.0%} of the data)"
        return text

    def pipeline_at(self, epoch: int, position: int, reader: object = None) -> Pipeline:
        """The running pipeline if it has worked ahead to just this point, or else a new one."""
        self._thread = threading.get_ident()
        # A forked child has the pipeline, and none of its threads.
        if self._process != os.getpid():
            self.stop()
        if not self._pipeline or self._pipeline.is_stopped or self.waiting_at != (epoch, position):
            self.stop()
            scheduler = Scheduler(self.schedule, self.assembler, self._ring_bytes, epoch, position)
            self._pipeline = Pipeline(
                scheduler,
                self.assembler,
                self._storage,
                self.workers,
                self._readers,
                self.seconds,
                self._calls,
            )
            self._pipeline.start()
        if self._processes:
            self._processes.start()
        self.waiting_at, self.reader = None, reader
        return self._pipeline

    def stop(self, getpid: Callable[[], int] = os.getpid) -> None:
        """A loop that a script left unfinished calls this at exit, when `os` may be gone."""
        pipeline, self._pipeline, self.reader = self._pipeline, None, None
        if pipeline and self._process == getpid():
            pipeline.stop()
        self._process = getpid()

    def release(self) -> None:
        """Give back all that is held, until the next `set_up`."""
        self.stop()
        self._sharers = 0
        self._owned.close()

    def close(self) -> None:
        try:
            self.release()
        finally:
            if self._processes:
                self._processes.close()


def _used(store: Store, order: Order) -> Array | None:
    """The samples that are read, unless they fill the store's files."""
    return np.arange(len(store)) if order.rows is None and store.is_sparse else order.rows


def _job(producer: Producer, order: Order, threads: int, rows: int) -> sizing.Job:
    store, blocks = producer.store, order.blocks
    return sizing.Job(
        producer.needs,
        threads,
        order.size,
        batch_bytes=sum(round_up(rows * shape.nbytes, PAGE) for shape in producer.shapes),
        index_bytes=order.nbytes
        + (store.index_bytes + 2 * store.file_sizes.nbytes if store else 0),
        # Each repeat is planned, and its record is read once.
        window=blocks.window * order.repeats if blocks else 0,
        record_bytes=-(-(store.nbytes // len(store)) // order.repeats) if store else 0,
        most_windows=blocks.run if blocks and store and store.is_remote else 0,
    )
