"""Cut an epoch's positions into steps, and each step among the ranks."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import check_int
from forebay._system.ranks import present_rank, unconfirmed_rank
from forebay.errors import UsageError
from forebay.loader.sampling.batch_rule import BatchLayout


class BatchSampler(Protocol):
    """The batches that one rank takes, from some position to the end of an epoch.

    Batches may differ in size. Their number must be the same in every epoch and on every rank.
    The rank's samples are numbered from 0 through all of its batches.
    """

    largest: int
    """No batch of any epoch has more samples than this. Memory is planned for it."""
    most_tokens: int
    """Nor has any more tokens than this, with its padding. It is 0 unless batches are of tokens."""

    @property
    def samples(self) -> int:
        """How many samples the rank gets."""

    def __len__(self) -> int: ...

    def first_sample(self, step: int) -> int:
        """How many samples the rank gets before this step, which may be `len(self)`."""

    def locate(self, sample: int) -> int:
        """The step whose batch holds a sample."""

    def positions(self, start: int, stop: int) -> Array:
        """The positions in the epoch of a range of the rank's samples."""

    def end(self, step: int) -> int:
        """The first position that no rank has received after this step."""

    def layout(self, step: int) -> BatchLayout | None:
        """Where a step's samples go in its batch, if samples are grouped by size."""


class Split(NamedTuple):
    """The number of ranks and the batch size for which "rank_blocks" lays out an epoch."""

    ranks: int
    batch_size: int

    def stretches(self, positions: Array, size: int) -> tuple[Array, Array, Array]:
        """Move the positions so that each rank's form one stretch of an epoch of `size`.

        Returns the start of each position's stretch, its offset there, and the stretch's length.
        Each position of a short last step is a stretch, so that no rank's lie among another's.
        """
        per_rank = size // (self.ranks * self.batch_size) * self.batch_size
        step, in_step = np.divmod(positions, self.ranks * self.batch_size)
        rank, row = np.divmod(in_step, self.batch_size)
        is_full = positions < self.ranks * per_rank
        offsets = np.where(is_full, step * self.batch_size + row, 0)
        return (
            np.where(is_full, rank * per_rank, positions),
            offsets,
            np.where(is_full, per_rank, 1),
        )


@dataclass(frozen=True)
class Batching:
    """The settings by which an epoch is cut into batches."""

    batch_size: int
    rank: int
    world_size: int
    drop_last: bool
    pad: bool

    @property
    def split(self) -> Split:
        return Split(self.world_size, self.batch_size)

    @property
    def step_size(self) -> int:
        """The samples in a full step, over all ranks."""
        return self.batch_size * self.world_size

    def sampler(self, size: int, epoch: int = 0, start: int = 0) -> BatchSampler:
        """The batches of an epoch of `size` samples, from position `start` on."""
        return FixedBatches(self, start, size)  # Every epoch is cut the same way.


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The arguments, or else what the process group or the launcher says now."""
    if (rank is None) != (world_size is None):
        raise UsageError("Give rank and world_size together, or neither.")
    if rank is None:
        rank, world_size = present_rank()
    world_size = check_int("world_size", world_size, 1)
    return check_int("rank", rank, 0, world_size - 1), world_size


def check_rank_is_meant() -> None:
    """Raise if srun started several tasks, and nothing says whether they share the data."""
    if task := unconfirmed_rank():
        raise UsageError(
            f"This process is task {task[0]} of the {task[1]} that srun started, and there is no "
            "process group and no MASTER_ADDR, so the loader cannot tell whether the tasks share "
            "the data.\nIf they do, make the process group before the loop, or pass "
            f"rank={task[0]} and world_size={task[1]}. If each task needs all of the data, pass "
            "rank=0 and world_size=1, or set RANK=0 and WORLD_SIZE=1."
        )


class FixedBatches:
    """A `BatchSampler` whose batches have one size, except at the end of the epoch.

    With padding, positions run past `size`, and stand for those from the start of the epoch again.
    """

    most_tokens = 0

    def __init__(self, batching: Batching, start: int, size: int) -> None:
        self._batching, self._start, self._size = batching, start, size
        self._step_size, self.largest = batching.step_size, min(batching.batch_size, size)
        self._full_steps, rest = divmod(size - start, self._step_size)
        uneven = [rest] if rest and not batching.drop_last else []
        if uneven and batching.pad:
            uneven = [-(-rest // batching.world_size) * batching.world_size]
        elif uneven and rest < batching.world_size and self._full_steps:
            # Some rank would get nothing, so share the last two steps out again.
            self._full_steps -= 1
            joined = self._step_size + rest
            last = max(joined // 2, joined - self._step_size)
            uneven = (
                [joined - last, last] if last >= batching.world_size else [self._step_size, rest]
            )
        # For each uneven step: this rank's positions, and where the step ends.
        self._tail: list[tuple[range, int]] = []
        position = start + self._full_steps * self._step_size
        for count in uneven:
            per_rank, extra = divmod(count, batching.world_size)
            first = position + batching.rank * per_rank + min(batching.rank, extra)
            position += count
            self._tail.append((range(first, first + per_rank + (batching.rank < extra)), position))
        self._tail_positions = np.array([at for part, _ in self._tail for at in part], np.int64)
        self.samples = self._full_steps * batching.batch_size + len(self._tail_positions)

    def __len__(self) -> int:
        return self._full_steps + len(self._tail)

    def end(self, step: int) -> int:
        """The first position that no rank has received after this step."""
        if step < self._full_steps:
            return self._start + (step + 1) * self._step_size
        return min(self._tail[step - self._full_steps][1], self._size)

    def first_sample(self, step: int) -> int:
        """How many samples the rank gets before this step, which may be `len(self)`."""
        regular = min(step, self._full_steps)
        uneven = sum(len(positions) for positions, _ in self._tail[: step - regular])
        return regular * self._batching.batch_size + uneven

    def locate(self, sample: int) -> int:
        """The step whose batch holds a sample."""
        step = min(sample // self._batching.batch_size, self._full_steps)
        while step >= self._full_steps and sample >= self.first_sample(step + 1):
            step += 1
        return step

    def positions(self, start: int, stop: int) -> Array:
        """The positions in the epoch of a range of the rank's samples."""
        batch_size, regular = (
            self._batching.batch_size,
            self._full_steps * self._batching.batch_size,
        )
        steps, rows = np.divmod(np.arange(start, min(stop, regular)), batch_size)
        head = self._start + steps * self._step_size + self._batching.rank * batch_size + rows
        tail = self._tail_positions[max(start - regular, 0) : max(stop - regular, 0)]
        return np.concatenate([head, tail])

    def layout(self, step: int) -> None:
        return None


@dataclass(frozen=True)
class StepGroups:
    """Runs of `size` steps, whose batches the pipeline makes as one and the loader cuts apart."""

    steps: BatchSampler
    size: int

    def __len__(self) -> int:
        return -(-len(self.steps) // self.size)

    def __getitem__(self, number: int) -> range:
        return range(number * self.size, min((number + 1) * self.size, len(self.steps)))

    def count(self, number: int) -> int:
        steps = self[number]
        return self.steps.first_sample(steps.stop) - self.steps.first_sample(steps.start)

    def ends(self, number: int) -> list[int]:
        """The row of a group at which each of its steps ends."""
        first = self.steps.first_sample(number * self.size)
        return [self.steps.first_sample(step + 1) - first for step in self[number]]

    def locate(self, sample: int) -> tuple[int, int]:
        """The group of a sample, and its row there."""
        number = self.steps.locate(sample) // self.size
        return number, sample - self.steps.first_sample(number * self.size)
