"""Cut an epoch's positions into steps, and each step among the ranks."""

from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import whole
from forebay._system.ranks import present_rank, unconfirmed_rank
from forebay.errors import UsageError


@dataclass(frozen=True)
class Batching:
    """How an epoch is cut into batches."""

    batch_size: int
    rank: int
    world_size: int
    drop_last: bool
    pad: bool


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The arguments, or else what the process group or the launcher says now."""
    if (rank is None) != (world_size is None):
        raise UsageError("Give rank and world_size together, or neither.")
    if rank is None:
        rank, world_size = present_rank()
    world_size = whole("world_size", world_size, 1)
    return whole("rank", rank, 0, world_size - 1), world_size


def check_rank_is_meant() -> None:
    """Before a loop whose rank was not given. Until then, a process group may still be made."""
    if task := unconfirmed_rank():
        raise UsageError(
            f"This process is task {task[0]} of the {task[1]} that srun started, and there is no "
            "process group and no MASTER_ADDR, so the loader cannot tell whether the tasks share "
            "the data.\nIf they do, make the process group before the loop, or pass "
            f"rank={task[0]} and world_size={task[1]}. If each task needs all of the data, pass "
            "rank=0 and world_size=1, or set RANK=0 and WORLD_SIZE=1."
        )


class Steps:
    """The steps that one rank takes from position `start` to the end of an epoch of `size`.

    The rank's samples are numbered from 0 through all of its steps. With padding, positions run
    past `size`, and stand for those from the start of the epoch again.
    """

    def __init__(self, batching: Batching, start: int, size: int) -> None:
        self._batching, self._start, self._size = batching, start, size
        self._global = batching.batch_size * batching.world_size
        self._full, rest = divmod(size - start, self._global)
        uneven = [rest] if rest and not batching.drop_last else []
        if uneven and batching.pad:
            uneven = [-(-rest // batching.world_size) * batching.world_size]
        elif uneven and rest < batching.world_size and self._full:
            # Some rank would get nothing, so share the last two steps out again.
            self._full -= 1
            joined = self._global + rest
            last = max(joined // 2, joined - self._global)
            uneven = [joined - last, last] if last >= batching.world_size else [self._global, rest]
        # For each uneven step: this rank's positions, and where the step ends.
        self._tail: list[tuple[range, int]] = []
        position = start + self._full * self._global
        for count in uneven:
            each, extra = divmod(count, batching.world_size)
            first = position + batching.rank * each + min(batching.rank, extra)
            position += count
            self._tail.append((range(first, first + each + (batching.rank < extra)), position))
        self._tail_positions = np.array([at for own, _ in self._tail for at in own], np.int64)
        self.samples = self._full * batching.batch_size + len(self._tail_positions)

    def __len__(self) -> int:
        return self._full + len(self._tail)

    def count(self, step: int) -> int:
        """How many samples this rank gets."""
        return (
            self._batching.batch_size
            if step < self._full
            else len(self._tail[step - self._full][0])
        )

    def end(self, step: int) -> int:
        """The first position that no rank has received after this step."""
        if step < self._full:
            return self._start + (step + 1) * self._global
        return min(self._tail[step - self._full][1], self._size)

    def first_sample(self, step: int) -> int:
        regular = min(step, self._full)
        return regular * self._batching.batch_size + sum(map(self.count, range(regular, step)))

    def locate(self, sample: int) -> tuple[int, int]:
        """The step of a sample, and its row in that step's batch."""
        step = min(sample // self._batching.batch_size, self._full)
        row = sample - step * self._batching.batch_size
        while row >= self.count(step):
            step, row = step + 1, row - self.count(step)
        return step, row

    def positions(self, start: int, stop: int) -> Array:
        """The positions of a range of the rank's samples."""
        batch_size, regular = self._batching.batch_size, self._full * self._batching.batch_size
        steps, rows = np.divmod(np.arange(start, min(stop, regular)), batch_size)
        own = self._start + steps * self._global + self._batching.rank * batch_size + rows
        tail = self._tail_positions[max(start - regular, 0) : max(stop - regular, 0)]
        return np.concatenate([own, tail])


@dataclass(frozen=True)
class StepGroups:
    """Runs of `size` steps, whose batches the pipeline makes as one and the loader cuts apart."""

    steps: Steps
    size: int

    def __len__(self) -> int:
        return -(-len(self.steps) // self.size)

    def __getitem__(self, number: int) -> range:
        return range(number * self.size, min((number + 1) * self.size, len(self.steps)))

    def count(self, number: int) -> int:
        steps = self[number]
        return self.steps.first_sample(steps.stop) - self.steps.first_sample(steps.start)

    def locate(self, sample: int) -> tuple[int, int]:
        """The group of a sample, and its row there."""
        number = self.steps.locate(sample)[0] // self.size
        return number, sample - self.steps.first_sample(number * self.size)
