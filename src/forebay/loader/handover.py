"""Take a loop's batches from the pipeline, and make each ready for the caller."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from forebay._system.terminal import warn
from forebay.data.skip_policy import reason
from forebay.loader.assembly import BatchState
from forebay.loader.loops import Loop
from forebay.loader.producers.protocol import BadSampleError
from forebay.loader.sampling.batching import StepGroups
from forebay.loader.setup import LoaderSetup
from forebay.loader.shared_state import generator_states

# Comparing the global generators takes as long as a small batch does.
_WATCHED_EVERY = 8


class Handover:
    """Splits the pipeline's batches into steps, handles bad samples, and converts the output."""

    def __init__(self, setup: LoaderSetup, with_index: bool) -> None:
        self._setup, self._engine, self._with_index = setup, setup.engine, with_index
        self.skipped: dict[int, str] = {}
        self.last_indices = np.empty(0, np.int64)
        """The indices of the samples in the batch that was handed over last."""

    def steps_of(self, loop: Loop) -> Iterator[tuple[Any, Any]]:
        """Yield the batch and the indices of each step, from the loop's position on."""
        engine = self._engine
        if not engine.is_set_up:
            self._setup.set_up(self._setup.batching)
        groups = engine.schedule.step_groups(loop.epoch, loop.position)
        pipeline = None
        for number in range(len(groups)):
            # The caller is not running now, so a draw from a global generator is the loader's.
            is_watched = self._setup.calls.is_watched and number % _WATCHED_EVERY == 0
            states = generator_states() if is_watched else None
            pipeline = pipeline or engine.pipeline_at(loop.epoch, loop.position, loop)
            batch = pipeline.get(loop.epoch, groups.count(number), self._setup.timeout)
            if states and self._setup.discards_after_draws(states):
                del batch
                yield from self.steps_of(loop)
                return
            pending = deque(self._cut_into_steps(batch, groups, number))
            del batch
            while pending:
                yield pending.popleft()

    def _cut_into_steps(
        self, batch: BatchState | None, step_groups: StepGroups, number: int
    ) -> list[tuple[Any, Any]]:
        """For each of a group's steps: its batch, if it has any sample, and their indices."""
        if batch is None:
            return [(None, np.empty(0, np.int64))] * len(step_groups[number])
        self._raise_or_skip_failures(batch)
        value, indices = batch.value, batch.returned_indices
        if step_groups.size == 1:
            ends = [len(indices)]
        else:
            ends = np.searchsorted(batch.kept(), step_groups.ends(number)).tolist()
        values = batch.form.cut(value, ends) if len(indices) else [None] * len(ends)
        parts = itertools.starmap(slice, itertools.pairwise([0, *ends]))
        return [(value, indices[part]) for value, part in zip(values, parts, strict=True)]

    def finish(self, value: Any, indices: Any) -> list[Any]:
        """Return a list with the step's batch, or an empty list if the step can be skipped."""
        self.last_indices = indices
        if value is None:
            if self._setup.last_batching.world_size == 1:
                return []
            value = self._engine.assembler.empty()
        if self._with_index:
            value = (*value, indices) if isinstance(value, tuple) else (value, indices)
        output, started = self._setup.output, time.perf_counter()
        value = output.hand_over(value)
        if output.transfers:
            self._engine.seconds["transfer"] += time.perf_counter() - started
        return [value]

    def _raise_or_skip_failures(self, batch: BatchState) -> None:
        for row, failure in sorted(batch.failures.items()):
            if not isinstance(failure, BadSampleError):
                raise failure
            if not self._setup.policy.skips:
                raise failure.error
            first = not self.skipped
            why = self.skipped[int(batch.reported[row])] = reason(failure.error)
            self._setup.policy.check(len(self.skipped), why)
            if first:
                warn(f"Skipping a bad sample: {why} Loader.skipped lists it, and any more.")
