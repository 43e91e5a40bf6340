"""Build a loader's order, transform plan and engine from its arguments.

They are rebuilt when the ranks, the dataset or the transform change.
"""

import dataclasses
import weakref
from typing import Any

import numpy as np

from forebay._system.limits import cpu_share
from forebay._system.options import check_int, choice, real
from forebay._system.terminal import count, warn
from forebay.data.codecs.image import expect_loading
from forebay.data.dataset import as_dataset
from forebay.data.skip_policy import SkipPolicy
from forebay.errors import UsageError
from forebay.loader.calls import Calls, choose_calls
from forebay.loader.engine import Engine
from forebay.loader.factory import added_fields, check_mixing, job_for_processes, make_producer
from forebay.loader.output import Output
from forebay.loader.producers.dataset import map_style
from forebay.loader.sampling.batch_rule import BatchRule
from forebay.loader.sampling.batching import Batching, BatchSampler, find_rank
from forebay.loader.sampling.order import Order
from forebay.loader.shared_state import generators_used_since, restore_generators
from forebay.memory.budget import as_budget
from forebay.transforms._plan import Plan
from forebay.transforms._snapshot import Snapshot, take_snapshot

_DEFAULT_TIMEOUT = 600.0


class LoaderSetup:
    """Checks the arguments of `Loader`, given by name, and builds what they describe."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        workers, timeout, processes, collate = (
            arguments[name] for name in ("workers", "timeout", "processes", "collate")
        )
        self.last_batching = Batching(
            check_int("batch_size", arguments["batch_size"], 1, 2**40),
            *find_rank(arguments["rank"], arguments["world_size"]),
            bool(arguments["drop_last"]),
            choice("uneven", arguments["uneven"], ["split", "pad"]) == "pad",
        )
        self.rule = BatchRule.of(arguments)
        self._workers = None if workers is None else check_int("workers", workers, 0, 1024)
        self.timeout = _DEFAULT_TIMEOUT if timeout is None else real("timeout", timeout, 0)
        if timeout and self._workers == 0:
            raise UsageError("timeout needs a worker: with workers=0 nothing can watch the caller.")
        self.processes = check_int("processes", processes, 0, 512)
        if self._workers is not None and self._workers < self.processes:
            raise UsageError(
                f"processes={processes} needs a worker to feed each, and workers={workers}. "
                "Leave workers= out."
            )
        if not (collate is None or callable(collate)):
            raise UsageError(f"collate must be a function, not {collate!r}.")
        self.dataset = self._arguments["data"] = map_style(arguments["data"])
        self.native = as_dataset(self.dataset)
        """The dataset as a forebay `Dataset`, or `None` if it is any other kind."""
        if self.native:
            expect_loading(self.native._store.spec)
        self._make_order()
        self._make_plan()
        self._has_drawn = False
        """Whether the user's code was seen to draw from a global generator."""
        self.budget = as_budget(arguments["memory"])
        self._processes = None
        if self.processes:
            from forebay.loader.processes.parent import Processes

            job = job_for_processes(self.dataset, self.native, self.plan, collate)
            self._processes = Processes(self.processes, *job, self.timeout)
        self.engine = Engine(self.budget, collate, self._processes)
        self.finalizer = weakref.finalize(self, self.engine.close)
        self.set_up(self.last_batching)

    def _make_order(self) -> None:
        arguments, samples = self._arguments, len(map_style(self.dataset))
        self.policy = SkipPolicy(arguments["on_error"], arguments["max_errors"], samples)
        names = "shuffle", "seed", "weights", "epoch_size", "repeats", "mix"
        options = {name: arguments[name] for name in names}
        self.order = Order(
            samples, self.native, **options, rule=self.rule, batching=self.last_batching
        )
        if self.order.grouping:
            self.check_has_steps(self.last_batching)
        self._weights = self._snapshot_of_weights()

    def _snapshot_of_weights(self) -> Snapshot:
        weights = self._arguments["weights"]
        return take_snapshot(np.array(weights) if isinstance(weights, list | tuple) else weights)

    def _make_plan(self) -> None:
        transform, native = self._arguments["transform"], self.native
        spec, rule = native._store.spec if native else None, self.rule
        plan = Plan.of(
            transform, spec, buckets=rule.buckets or (), crops_at_random=rule.shuffle, pad=rule.pad
        )
        check_mixing(plan, self._arguments["collate"])
        self.plan, self._snapshot = plan, take_snapshot(transform)

    def _choose_calls(self) -> Calls:
        return choose_calls(
            None if self.native else self.dataset,
            self.plan,
            self._arguments["collate"],
            workers=self._workers,
            processes=self.processes,
            has_drawn=self._has_drawn,
        )

    def set_up(self, batching: Batching) -> None:
        """Build everything that depends on the ranks, including the GPU that "cuda" refers to."""
        arguments, native = self._arguments, self.native
        collate, with_index = arguments["collate"], bool(arguments["with_index"])
        self.output = Output(arguments["output"], arguments["device"], with_index)
        self.producer = make_producer(
            self.dataset,
            native,
            self.plan,
            self.output,
            collate=collate,
            processes=self.processes,
            rule=self.rule,
        )
        self.order.set_split(batching.split)
        self.calls = self._choose_calls()
        may_change = collate or self._snapshot.has_user_code or self.calls.samples_in_turn
        self.engine.set_up(
            self.producer,
            self.order,
            batching,
            self.output,
            workers=self._count_workers(),
            calls=self.calls,
            crosses_epochs=not (native is None or may_change or added_fields(native._store.spec)),
        )
        self.last_batching = batching
        identity = native._identity if native else None
        self.sequence = {"data": identity, "samples": self.order.samples}
        self.sequence |= self.order.settings()

    def _count_workers(self) -> int:
        if self.calls.samples_in_turn and self.native is None and not self.calls.decodes_on_threads:
            # Some objects, such as SQLite's connections, work only on the thread that made them.
            # But only another thread can be watched for a timeout.
            return 1 if self._arguments["timeout"] else 0
        if self._workers is not None:
            return self._workers
        # Two threads feed each process, so that it always has samples waiting.
        feeders = 2 * self.processes
        return feeders if feeders and self.native is None else max(cpu_share(), feeders)

    def take_up_changes(self) -> None:
        """Apply any changes that the user made to the dataset, the weights or the transform."""
        batching, native, schedule = self.batching, as_dataset(self.dataset), self.engine.schedule
        is_other_data = (
            native is not self.native and (native and native._identity) != self.sequence["data"]
        )
        is_reweighted = self._snapshot_of_weights() != self._weights
        if is_other_data or is_reweighted or len(self.dataset) != self.order.samples:
            self.native = native
            self._make_order()
        if is_other_data or take_snapshot(self._arguments["transform"]) != self._snapshot:
            self._make_plan()
            self.engine.release()
        is_same = self.order is schedule.order and self._choose_calls() == self.calls
        if not (is_same and self.engine.is_set_up):
            self.set_up(batching)

    @property
    def batching(self) -> Batching:
        """The batching for the current ranks. If they changed, the engine is set up again."""
        last = self.last_batching
        now = find_rank(*map(self._arguments.get, ("rank", "world_size")))
        if now != (last.rank, last.world_size) and self.finalizer.alive:
            self.set_up(dataclasses.replace(last, rank=now[0], world_size=now[1]))
        return self.last_batching

    def steps(self, epoch: int = 0, position: int = 0) -> BatchSampler:
        batching = self.batching
        if self.order.grouping:
            return self.order.sampler(batching, epoch, position)
        size = self._arguments["epoch_size"] or len(self.dataset)
        return batching.sampler(int(size), epoch, position)

    def check_has_steps(self, batching: Batching) -> None:
        """Raise if `drop_last` leaves an epoch nothing."""
        if len(self.order.sampler(batching)):
            return
        step = f"a step of {batching.step_size:,}"
        if name := self.rule.grouped_by:
            step = f"a step under {name}=, with {count(batching.world_size, 'rank')}"
        raise UsageError(
            "An epoch would have no step: drop_last=True, and "
            f"{count(self.order.size or self.order.samples, 'sample')} do not fill {step}.\n"
            "Use a smaller batch, or drop_last=False."
        )

    def refresh_processes(self) -> None:
        """Send the current dataset and transform to any processes, before a loop."""
        if self._processes:
            collate = self._arguments["collate"]
            self._processes.set_job(
                *job_for_processes(self.dataset, self.native, self.producer.plan, collate)
            )

    def discards_after_draws(self, states: dict[str, Any]) -> bool:
        """If threads have drawn from a global generator, undo that and change to calls in turn."""
        if not (used := generators_used_since(states)):
            return False
        self._has_drawn = True
        if self._workers is not None:
            self.calls = self._choose_calls()
            warn(
                f"A transform or the dataset draws from the global generator of "
                f"{' and '.join(used)} on several threads, so batches will not repeat exactly. "
                "Leave workers= out, pass processes=, or have the transform take rng=."
            )
            return False
        self.set_up(self.last_batching)
        restore_generators(states)
        return True
