"""All that a loader owns: its share of the budget, its files, and the pipeline that is running."""

import contextlib
import os
from typing import Any

from forebay._system.ranks import local_ranks
from forebay._system.reading import PAGE
from forebay._system.remote import REQUESTS_AT_ONCE
from forebay._system.sizes import KIB, MIB, format_size, round_up
from forebay.data.stores.storage import Storage
from forebay.loader.assembly import Assembler
from forebay.loader.batch_memory import FEWEST_BATCHES, BatchMemory
from forebay.loader.flow import Flow
from forebay.loader.order import Order
from forebay.loader.output import Output
from forebay.loader.pipeline import Pipeline
from forebay.loader.recipe import Recipe
from forebay.loader.schedule import Schedule
from forebay.loader.scratch import Scratch
from forebay.loader.steps import Cut
from forebay.loader.store_recipe import StoreRecipe
from forebay.memory.budget import Budget, Reservation, unreserved

_FEWEST_READERS, _MOST_READERS = 8, 16
_REMOTE_GAP = 512 * KIB
# Stacks, the kernels' rows and the decoder's tables. Any thread may also plan a sheet of samples,
# and malloc keeps what that took.
_THREAD_BYTES = 256 * KIB
_PLAN_BYTES_A_SAMPLE = 1024
_FEWEST_PLANNED, _MOST_PLANNED = 128, 1024
_WINDOW_BYTES_A_RECORD = 256
_LEAST_SCRATCH, _UNKNOWN_SCRATCH = 2 * MIB, 64 * MIB
_RING_BYTES, _RING_BYTES_A_WORKER = 64 * MIB, 4 * MIB
_WINDOWS_IN_RING = 3
_LOADS_AHEAD = 4
# Samples that a thread can take so many of are too cheap for threads to share a batch.
_CHEAP_CHUNK = 512
_BUNDLE_BYTES = 4 * MIB


class Engine:
    """The least that can work is reserved first, in one piece, so that an error can name it. Then
    each buffer grows by a share of what is left, and the hot set gets the rest."""

    def __init__(self, order: Order, budget: Budget, collate: Any) -> None:
        self._order, self._budget, self._collate = order, budget, collate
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

    def set_up(self, recipe: Recipe, cut: Cut, workers: int, output: Output) -> None:
        """Give back all that is held, and take what these need. The recipe must be unused."""
        self.close()
        order, budget = self._order, self._budget
        self.workers, self._readers = workers, 0
        self._reservation = Reservation(
            budget, "this loader", "use a smaller batch or fewer workers", self._give_way
        )
        self._owned.callback(self._reservation.release)
        self._storage: Storage | None = None
        self._ring_bytes, self._windows, self._is_remote = 0, 1, False

        threads, rows = max(workers, 1), min(cut.batch_size, order.size)
        sample_bytes = sum(slot.nbytes for slot in recipe.slots)
        batch_bytes = sum(round_up(rows * slot.nbytes, PAGE) for slot in recipe.slots)
        planning = min(order.size, _FEWEST_PLANNED) * _PLAN_BYTES_A_SAMPLE
        needs = {
            "batches": FEWEST_BATCHES * batch_bytes,
            "the index": order.nbytes,
            "threads": threads * (_THREAD_BYTES + planning),
        }
        sharing = 1 if recipe.chunk_samples >= _CHEAP_CHUNK else threads
        chunk = min(-(-rows // sharing), recipe.chunk_samples)
        depth = max(3, 1 + -(-2 * sharing * chunk // rows))
        self._memory = BatchMemory(
            self._reservation, needs["batches"], depth, output.streams and output.streams.pin
        )
        self._owned.callback(self._memory.close)
        if isinstance(recipe, StoreRecipe):
            self._provide_for_store(recipe, order, needs, batch_bytes)
        else:
            self._reservation.grow(needs)
        bundle = 1
        if recipe.bundles and not self._collate:
            room = min(unreserved(budget) // 32, _BUNDLE_BYTES) // max(sample_bytes, 1)
            bundle = max(min(room, recipe.chunk_samples) // rows, 1)
            self._memory.fit(bundle * rows * sample_bytes)
            chunk = chunk if bundle == 1 else bundle * rows
        load_bytes = self._ring_bytes // (2 if order.blocks else 2 * threads + _LOADS_AHEAD)
        each = threads * _PLAN_BYTES_A_SAMPLE * len(recipe.plans.each)
        planned = max(min(budget.nbytes // 64 // each, _MOST_PLANNED), _FEWEST_PLANNED)
        if not self._reservation.try_grow(
            max(min(planned, order.size) - _FEWEST_PLANNED, 0) * each
        ):
            planned = _FEWEST_PLANNED
        if recipe.bundles:  # Planning a row takes next to nothing.
            planned *= 8
        gap = 0 if not order.blocks else _REMOTE_GAP if self._is_remote else PAGE
        self.schedule = Schedule(
            order,
            cut,
            recipe,
            chunk,
            load_bytes,
            bundle,
            planned,
            gap,
            self._windows,
            self._is_remote,
        )
        self.assembler = Assembler(recipe, self._memory, order.samples, self._collate, output)
        self._sharers = local_ranks()

    def _give_way(self, nbytes: int) -> None:
        """An idle engine that was sized before ranks joined is set up anew before its next loop."""
        if self._sharers and not self.is_set_up and (not self._pipeline or self.waiting_at):
            self.close()

    def _provide_for_store(
        self, recipe: StoreRecipe, order: Order, needs: dict[str, int], batch_bytes: int
    ) -> None:
        store, threads, budget = recipe.store, max(self.workers, 1), self._reservation.budget
        most = recipe.most_scratch()
        kept = _LEAST_SCRATCH if most is None else min(most, _LEAST_SCRATCH)
        shared = most if most and most > kept else 0
        needs["the index"] += store.index_bytes + 2 * store.file_sizes.nbytes
        needs["decoding"] = threads * (kept + recipe.thread_bytes()) + shared
        needs["reading"] = longest = round_up(recipe.longest_read(), PAGE) + PAGE
        if order.blocks:
            needs["reading"] += order.blocks.window * _WINDOW_BYTES_A_RECORD
        self._reservation.grow(needs)
        self._memory.fit(batch_bytes)
        if recipe.hold_all(self._reservation):
            return

        def more(wanted: int, share: float) -> int:
            extra = max(min(wanted, int(share * unreserved(budget))), 0) // PAGE * PAGE
            return extra if self._reservation.try_grow(extra) else 0

        wanted = _UNKNOWN_SCRATCH if most is None else round_up(most, PAGE) + PAGE
        recipe.scratch = Scratch(
            self._reservation, kept + more(threads * (wanted - kept), 1 / 32) // threads, shared
        )
        self._is_remote = store.is_remote
        if order.blocks:
            window = order.blocks.window * (store.nbytes // len(store))
            if store.is_remote:  # Requests are dear, so each brings as much of a run as fits.
                planning = order.blocks.window * _WINDOW_BYTES_A_RECORD
                fitting = unreserved(budget) // 3 // (_WINDOWS_IN_RING * (window + planning))
                self._windows = max(min(order.blocks.run, fitting), 1)
                more((self._windows - 1) * planning, 1)
                more(window := window * self._windows, 1 / 4)  # For replies on their way in.
            self._ring_bytes = longest + more(_WINDOWS_IN_RING * window, 1 / 3)
        else:
            # More than the next epoch is never read ahead.
            wanted = min(
                max(_RING_BYTES, threads * _RING_BYTES_A_WORKER), 2 * (order.size * longest)
            )
            self._ring_bytes = longest + more(min(3 * threads, 2 * order.size) * longest, 1 / 4)
            self._ring_bytes += more(wanted - self._ring_bytes, 1 / 48)
        if self.workers:
            self._readers = min(max(self.workers, _FEWEST_READERS), _MOST_READERS)
            self._readers = REQUESTS_AT_ONCE if store.is_remote else self._readers
        self._storage = Storage(store, budget, order.rows)
        self._owned.callback(self._storage.close)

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
        if (
            isinstance(recipe := self.assembler.recipe, StoreRecipe)
            and recipe.store.spec.is_labelled_image
        ):
            found["packed_images" if recipe.store.is_packed else "unpacked_images"] = len(
                recipe.store
            )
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

    def pipeline_at(self, epoch: int, position: int) -> Pipeline:
        """The running pipeline if it has worked ahead to just this point, or else a new one."""
        # A forked child has the pipeline, and none of its threads.
        if self._process != os.getpid():
            self.stop()
        if not self._pipeline or self._pipeline.is_stopped or self.waiting_at != (epoch, position):
            self.stop()
            flow = Flow(self.schedule, self.assembler, self._ring_bytes, epoch, position)
            self._pipeline = Pipeline(
                flow, self.assembler, self._storage, self.workers, self._readers, self.seconds
            )
            self._pipeline.start()
        self.waiting_at = None
        return self._pipeline

    def stop(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline and self._process == os.getpid():
            pipeline.stop()
        self._process = os.getpid()

    def close(self) -> None:
        self.stop()
        self._sharers = 0
        self._owned.close()
