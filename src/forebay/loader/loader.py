"""`fb.Loader`: the handle that the caller holds, which counts epochs and hands batches over."""

import dataclasses
import itertools
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any, Self

import numpy as np

from forebay._system.limits import cpu_share
from forebay._system.options import choice, real, whole
from forebay._system.ranks import group_rank
from forebay._system.sizes import Size
from forebay._system.terminal import count, warn
from forebay.data.dataset import as_own
from forebay.data.skip_policy import SkipPolicy, reason
from forebay.diagnosis.recorder import Recorder
from forebay.diagnosis.report import Report
from forebay.errors import UsageError
from forebay.loader.assembly import Batch
from forebay.loader.batching import Batching, StepGroups, Steps, find_rank
from forebay.loader.collate import rows_of
from forebay.loader.description import describe_batch, describe_order, speed_lines
from forebay.loader.engine import Engine
from forebay.loader.factory import check_mixing, make_processes, make_producer
from forebay.loader.from_dataset import map_style
from forebay.loader.order import Order
from forebay.loader.output import Output
from forebay.loader.pipeline import Pipeline
from forebay.loader.producer import BadSampleError
from forebay.loader.schedule import Schedule
from forebay.loader.state import make_state, read_state
from forebay.loader.threads import global_generators
from forebay.memory.budget import Budget, as_budget
from forebay.transforms._plan import Plan

_DEFAULT_TIMEOUT = 600.0


class Loader:
    """Batches from a pack, a folder or any map-style data set, within a memory budget.

        loader = fb.Loader("train.fb", batch_size=256, shuffle=True,
                           transform=[T.RandomResizedCrop(224), T.RandomHorizontalFlip()])
        for x, y in loader: ...    # N×3×224×224 uint8, and N int64 labels

    Each loop runs the next epoch. Its samples and their augmentation depend only on `seed`, the
    epoch and the position in it. Starting a loop ends any older one. The caller owns each batch.

    Args:
        data: A `Dataset`, a path for `fb.open`, or anything with `len` and integer indexing.
        batch_size: Samples in a batch, for each rank.
        shuffle: `False`, `True`, or "blocks" for large reads from disks that seek slowly.
            "rank_blocks" gives each rank blocks of its own, for many ranks on object storage.
        transform: A list of forebay's transforms and of any callables, or one of them.
        memory: A size or a shared `Budget`, for this process. By default, most of what is free.
        seed: The same on all ranks.
        drop_last: Leave out a short last step.
        workers: Threads that decode, by default this process's share of the CPUs. With 0, all
            happens on the caller's thread.
        device: Where to put the tensors. A GPU gets them ahead of time, from pinned memory.
        output: "torch" or "numpy".
        with_index: Yield each sample's index as a last item.
        weights: A weight for each sample, or "balanced" for equal classes. Samples are then drawn
            at random, with replacement.
        epoch_size: Samples in an epoch, over all ranks. By default, the length of the data.
        collate: Makes a batch of a list of transformed samples, in place of stacking them.
        on_error: "raise" at a bad sample, or "skip" it and list it in `skipped`.
        max_errors: How many samples may be skipped. By default 1% of them, and at least 20.
        timeout: Seconds that a sample may spend in one stage: 600 by default, and 0 for no limit.
        uneven: What ranks do with a short last step: "split" it, or "pad" it with repeats.
        rank, world_size: By default from torch.distributed as each loop starts, or else from
            torchrun's or srun's variables.
        repeats: Each chosen sample comes this many times in a row, with draws of its own. An epoch
            keeps its length, and the next takes up the samples that it left out.
        processes: Run a data set that is not forebay's, or your own steps of a pack, in this many
            spawned processes, for code that holds the GIL. With 0, they run on the threads.
        mix: For data from `fb.concat`, each part's share of every batch, in any unit. An epoch
            keeps its length. Each part runs through its samples, and carries on in the next epoch.
    """

    batch_sampler = None
    """Lightning reads this of whatever has a `sampler`."""

    def __init__(
        self,
        data: Any,
        batch_size: int = 1,
        *,
        shuffle: bool | str = False,
        transform: Any = None,
        memory: Budget | Size | None = None,
        seed: int = 0,
        drop_last: bool = False,
        workers: int | None = None,
        device: Any = None,
        output: str = "torch",
        with_index: bool = False,
        weights: Any = None,
        epoch_size: int | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        on_error: str = "raise",
        max_errors: int | None = None,
        timeout: float | None = None,
        uneven: str = "split",
        rank: int | None = None,
        world_size: int | None = None,
        repeats: int = 1,
        processes: int = 0,
        mix: Any = None,
    ) -> None:
        self._arguments = {name: value for name, value in locals().items() if name != "self"}
        self._last_batching = Batching(
            whole("batch_size", batch_size, 1, 2**40),
            *find_rank(rank, world_size),
            bool(drop_last),
            choice("uneven", uneven, ["split", "pad"]) == "pad",
        )
        self._workers = None if workers is None else whole("workers", workers, 0, 1024)
        self._timeout = _DEFAULT_TIMEOUT if timeout is None else real("timeout", timeout, 0)
        if timeout and self._workers == 0:
            raise UsageError("timeout needs a worker: with workers=0 nothing can watch the caller.")
        self._processes = whole("processes", processes, 0, 512)
        if self._workers is not None and self._workers < self._processes:
            raise UsageError(
                f"processes={processes} needs a worker to feed each, and workers={workers}. "
                "Leave workers= out."
            )
        self._with_index = bool(with_index)
        if not (collate is None or callable(collate)):
            raise UsageError(f"collate must be a function, not {collate!r}.")
        self._dataset = self._arguments["data"] = map_style(data)
        self._own = own = as_own(self._dataset)
        samples = len(self._dataset)
        self._policy = SkipPolicy(on_error, max_errors, samples)
        self._order = Order(
            samples,
            own,
            shuffle=shuffle,
            seed=seed,
            weights=weights,
            epoch_size=epoch_size,
            repeats=repeats,
            mix=mix,
        )
        self._plan = Plan.of(transform, own._store.spec if own else None)
        check_mixing(self._plan, collate)
        self._budget = as_budget(memory)
        children = make_processes(
            self._dataset,
            own,
            self._plan,
            collate=collate,
            processes=self._processes,
            timeout=self._timeout,
        )
        self._engine = Engine(self._order, self._budget, collate, children)
        self._finalizer = weakref.finalize(self, self._engine.close)
        self._set_up(self._last_batching)
        identity = own._identity if own else None
        self._sequence = {"data": identity, "samples": samples, **self._order.settings()}
        self._checks_generators = self._producer.runs_user_code
        self._measures = self._engine.measures
        self._recorder = Recorder(self._measures)
        self._skipped: dict[int, str] = {}
        self._iterator: object = None
        self._switches = self._plan.switches
        self._upcoming = self._received = (0, 0)
        self._told_length: int | None = None

    def _set_up(self, batching: Batching) -> None:
        """Make all that depends on the ranks, which includes the GPU that "cuda" stands for."""
        self._output = Output(
            self._arguments["output"], self._arguments["device"], self._with_index
        )
        self._producer = make_producer(
            self._dataset,
            self._own,
            self._plan,
            self._output,
            collate=self._arguments["collate"],
            processes=self._processes,
        )
        self._order.set_split((batching.world_size, batching.batch_size))
        workers = self._usual_workers() if self._workers is None else self._workers
        self._engine.set_up(self._producer, batching, workers, self._output)
        self._last_batching = batching

    def _usual_workers(self) -> int:
        """Two for each process, so that one's samples wait while the other's are worked on."""
        feeders = 2 * self._processes
        return feeders if feeders and self._own is None else max(cpu_share(), feeders)

    @property
    def _batching(self) -> Batching:
        """How steps are cut among the ranks that there are now. The engine is made to agree."""
        last = self._last_batching
        now = find_rank(*map(self._arguments.get, ("rank", "world_size")))
        if now != (last.rank, last.world_size) and self._finalizer.alive:
            self._set_up(dataclasses.replace(last, rank=now[0], world_size=now[1]))
        return self._last_batching

    def _steps(self, position: int = 0) -> Steps:
        return Steps(self._batching, position, self._order.size)

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets a loader at the same place, with threads and a rank of its own."""
        kept = ("_arguments", "_upcoming", "_received", "_skipped", "_told_length")
        own = {k: v for k, v in vars(self).items() if k in kept or not k.startswith("_")}
        return own | {"_split": self._order.split(self._upcoming[0])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Loader.__init__(self, **state["_arguments"])
        if (split := state.pop("_split", None)) and state["_upcoming"][1]:
            self._order.set_split(split, state["_upcoming"][0])
        vars(self).update(state)

    @property
    def dataset(self) -> Any:
        """What was given as `data`, and for a path its `Dataset`."""
        return self._dataset

    @property
    def batch_size(self) -> int:
        """Samples in a full batch, for this rank."""
        return self._last_batching.batch_size

    @property
    def sampler(self) -> "_Sampler":
        """For code that calls `loader.sampler.set_epoch(epoch)` or `len(loader.sampler)`."""
        return _Sampler(self)

    @property
    def skipped(self) -> dict[int, str]:
        """The index of each sample that `on_error="skip"` has left out, and why."""
        return dict(self._skipped)

    @property
    def _is_in_order(self) -> bool:
        """Whether an epoch is each sample once, from the first to the last."""
        order = self._order
        is_plain = not (order.shuffle or order.is_weighted or order.mix or self._policy.skips)
        is_once = order.size == order.samples and order.repeats == 1
        return is_plain and is_once and self._batching.world_size == 1

    def __len__(self) -> int:
        """The steps in a whole epoch, which are the same on every rank."""
        self._told_length = len(self._steps())
        return self._told_length

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop run this epoch, from a position that was loaded for it, if any."""
        if whole("epoch", epoch, 0, 2**40) != self._upcoming[0]:
            self._upcoming = (int(epoch), 0)
        self._received = self._upcoming

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how many of its positions the ranks have received, as plain JSON."""
        split = list(self._order.split(self._received[0])) if self._order.splits else None
        return make_state(self._sequence, *self._received, split)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop give just what the saved loader's loop had left.

        Workers, budget, batch size and the number of ranks may differ from the saved loader's.
        """
        epoch, position, split = read_state(state, self._sequence)
        self._upcoming = self._received = epoch, position
        self._iterator = None
        self._engine.stop()
        if split and position:
            self._order.set_split(split, epoch)

    def report(self) -> Report:
        """How long the caller has waited for batches and why, with the time of each stage."""
        return Report(self._recorder.trace("Loader"))

    def __iter__(self) -> Iterator[Any]:
        asked = self._recorder.asking()
        self._check_ready()
        if not self._engine.is_set_up:
            self._set_up(self._batching)
        self._warn_of_length()
        if self._switches != (switches := self._plan.switches):
            self._switches = switches
            self._engine.stop()
        schedule, group = self._engine.schedule, group_rank()
        epoch, position = self._received = self._upcoming
        self._upcoming = (epoch + 1, 0)
        self._iterator = this = object()
        steps = schedule.steps(position)
        step_groups = StepGroups(steps, schedule.steps_together)
        coming: deque[tuple[Any, Any]] = deque()
        try:
            pipeline = self._engine.pipeline_at(epoch, position)
            for step in range(len(steps)):
                if group != (group := group_rank()) or self._engine.schedule is not schedule:
                    self._check_same_ranks(schedule, epoch)
                if not coming:
                    coming += self._next_steps(
                        pipeline, epoch, step_groups, step // step_groups.size
                    )
                held = self._finish(*coming.popleft())
                self._received = (epoch, steps.end(step))
                if step + 1 == len(steps):
                    self._engine.waiting_at = (epoch + 1, 0)
                if held:
                    self._recorder.batch(asked, time.perf_counter())
                    yield held.pop()  # No local may keep the batch from being reused.
                    asked = self._recorder.asking()
                if self._iterator is not this:
                    self._check_ready()
                    return
            self._received = self._upcoming
            self._recorder.end_of_epoch(asked, time.perf_counter())
        finally:
            if self._iterator is this and self._engine.waiting_at is None:
                self._engine.stop()

    def _check_ready(self) -> None:
        if not self._finalizer.alive:
            raise UsageError("This loader is closed.")
        if not len(self._steps()):
            raise UsageError(
                "An epoch would have no step: drop_last=True, and "
                f"{count(self._order.size, 'sample')} "
                f"do not fill a step of {self.batch_size * self._batching.world_size:,}.\n"
                "Use a smaller batch, or drop_last=False."
            )

    def _warn_of_length(self) -> None:
        told, self._told_length = self._told_length, None
        if told and told != (steps := len(self._steps())):
            warn(
                f"len(loader) was {told:,} and is {steps:,} now, with "
                f"{count(self._batching.world_size, 'rank')}. If a schedule was made from it, "
                "make that after the process group."
            )

    def _check_same_ranks(self, schedule: Schedule, epoch: int) -> None:
        was, now = schedule.batching, self._batching
        if self._engine.schedule is not schedule:
            raise UsageError(
                f"This process was rank {was.rank} of {was.world_size} when epoch {epoch} began, "
                f"and has since become rank {now.rank} of {now.world_size}, so samples would be "
                "repeated or missed.\nMake or end the process group between loops, or give the "
                "loader rank= and world_size=."
            )

    def _next_steps(
        self, pipeline: Pipeline, epoch: int, step_groups: StepGroups, number: int
    ) -> list[tuple[Any, Any]]:
        """For each of a group's steps: its batch, if it has any sample, and their indices."""
        # The caller is not running now, so a draw from a global generator is the loader's.
        before = global_generators() if self._checks_generators else {}
        batch = pipeline.get(epoch, step_groups.count(number), self._timeout)
        if before:
            self._warn_of_generators(before)
        if batch is None:
            return [(None, np.empty(0, np.int64))] * len(step_groups[number])
        self._deal_with_failures(batch)
        value, indices = batch.value, batch.shown
        if step_groups.size == 1:
            return [(value, indices)]
        ends = np.searchsorted(
            batch.kept(), np.cumsum(list(map(step_groups.steps.count, step_groups[number])))
        )
        parts = itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))
        return [
            (rows_of(value, part) if part.stop > part.start else None, indices[part])
            for part in parts
        ]

    def _finish(self, value: Any, indices: Any) -> list[Any]:
        """A step's batch in a list, which is empty if there is no need to take the step."""
        if value is None:
            if self._last_batching.world_size == 1:
                return []
            value = self._engine.assembler.empty()
        if self._with_index:
            value = (*value, indices) if isinstance(value, tuple) else (value, indices)
        started = time.perf_counter()
        value = self._output.hand_over(value)
        self._engine.seconds["transfer"] += self._output.transfers * (time.perf_counter() - started)
        return [value]

    def _warn_of_generators(self, before: dict[str, object]) -> None:
        self._checks_generators = False
        after = global_generators()
        if used := [name for name, state in before.items() if after[name] != state]:
            warn(
                f"A transform or the data set draws from the global generator of "
                f"{' and '.join(used)}, "
                "so batches will not repeat exactly. A transform that takes rng= gets its own."
            )

    def _deal_with_failures(self, batch: Batch) -> None:
        for row, failure in sorted(batch.failures.items()):
            if not isinstance(failure, BadSampleError):
                raise failure
            if not self._policy.skips:
                raise failure.error
            first = not self._skipped
            why = self._skipped[int(batch.reported[row])] = reason(failure.error)
            self._policy.check(len(self._skipped), why)
            if first:
                warn(f"Skipping a bad sample: {why} Loader.skipped lists it, and any more.")

    def close(self) -> None:
        """Stop the threads and processes, and give the memory back. Batches stay valid."""
        self._iterator = None
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        order, batching = self._order, self._batching
        processes = f", {count(self._processes, 'process', 'processes')}" * bool(self._processes)
        data = self._own or type(self._dataset).__name__
        return (
            f"Loader(\n  data: {data}\n"
            f"  epoch: {describe_order(order)}\n"
            f"  steps: {len(self._steps()):,} with {describe_batch(batching, self._producer)}, "
            f"rank {batching.rank} of {batching.world_size}, "
            f"{count(self._engine.workers, 'worker')}{processes}\n"
            f"  plan: {str(self._plan) or 'samples as they are'}\n"
            f"{speed_lines(self._producer, self._plan, self._processes)}"
            f"  memory: {self._engine.describe()}\n)"
        )


class _Sampler:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return self._loader._steps().samples
