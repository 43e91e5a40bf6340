"""Every decision about a loader's bytes, as pure functions of its needs and its budget.

`plan_memory` sets aside what the loader cannot run without. Each buffer then takes a share of what
is left, and the hot set gets the rest. A larger budget never leaves less for a later need, so a
loader that fits one budget fits every larger one, and `least_budget` can search by bisection.
"""

import bisect
import operator
from dataclasses import dataclass, replace

from forebay._system.reading import PAGE
from forebay._system.sizes import KIB, MIB, round_up

MESSAGES_A_THREAD = 2
"""How many messages to a process each thread may have under way."""

# One batch is under way, and the caller has the other.
_FEWEST_BATCHES = 2
# In a `for` loop, the caller drops a batch only after it has received the next.
_WITH_THE_CALLER = 2
# Stacks, the kernels' rows and the decoder's tables. Any thread may also prepare samples, and
# malloc keeps what that took.
_THREAD_BYTES = 256 * KIB
_LEAST_PREPARED_BYTES, _FEWEST_PREPARED = 128 * KIB, 32
_WINDOW_BYTES_A_RECORD = 256
_HELD_SHARE = 3 / 4
_LEAST_SCRATCH, _USUAL_SCRATCH, _UNKNOWN_SCRATCH = 256 * KIB, 2 * MIB, 64 * MIB
# malloc returns larger blocks to the system, and keeps smaller ones in the thread's own heap.
_LARGEST_HEAP_BLOCK = 32 * MIB
_RING_BYTES, _RING_BYTES_A_WORKER, _READS_AHEAD = 64 * MIB, 4 * MIB, 4
_STEP_GROUP_BYTES, _MESSAGE_BYTES = 16 * MIB, MIB
# A sequence of transforms holds its source twice, two buffers and its result.
_INTERMEDIATE_COPIES = 5


@dataclass(frozen=True)
class Needs:
    """The memory that a producer takes, in bytes, besides its batches."""

    read: int = 0
    """For the longest read of one sample."""
    scratch: int | None = 0
    """To decode and transform the most demanding sample, if that is known."""
    draws: int = 1024
    """For each sample whose parameters are drawn ahead."""
    ragged_bytes: int = 0
    most_ragged_bytes: int = 0
    intermediate_bytes: int = 0
    """These three are estimates for error messages: the bytes outside the fixed-shape arrays, for a
    typical sample and for the largest, and the most bytes passed between two transforms."""
    rare_scratch: int = 0
    """An estimate of the scratch for random parameters more extreme than the trial draws."""
    all_rows: int = 0
    """For keeping the whole dataset in memory, if it consists of fixed-size rows."""
    most_prepared: int = 1024
    """How many samples are worth preparing at once."""


@dataclass(frozen=True)
class Measured:
    """The largest sizes, in bytes, that the samples have shown while the loader runs."""

    batch: int = 0
    scratch: int = 0
    message: int = 0
    staging: int = 0
    """The pinned copy of those arrays of a batch that are not pinned themselves."""

    def __or__(self, other: "Measured") -> "Measured":
        return Measured(*map(max, vars(self).values(), vars(other).values()))

    def covers(self, other: "Measured") -> bool:
        return all(map(operator.ge, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class LoaderNeeds:
    """All that a loader's memory depends on. Sizes are in bytes."""

    sample: Needs
    threads: int
    epoch_size: int
    batch_size: int
    batch: int
    """The arrays of a batch whose shapes are known in advance."""
    index: int
    depth: int = 3
    """How many batches under way keep all threads busy."""
    soft_labels: int = 0
    """What MixUp or CutMix makes of a batch's labels."""
    messages: int = 0
    """How many messages to and from processes can be under way."""
    window: int = 0
    """Under `shuffle="blocks"`, how many records are mixed together."""
    record: int = 0
    most_windows: int = 0
    """For remote data, how many windows one request may serve."""
    row_groups: int = 0
    """For Parquet in place, the row groups that are kept or being inflated."""
    most_steps: int = 1
    """For rows and tokens, how many batches may be gathered at once."""
    measured: Measured = Measured()
    pins: bool = False
    """Whether batches go to a GPU."""
    collates: bool = False
    """Whether the user's function makes the batches, which may copy all of their arrays."""

    def with_guess_of_staging(self) -> "LoaderNeeds":
        """The needs that are expected once a batch of the measured size has gone to the GPU."""
        if not self.pins or self.measured.staging:
            return self
        loose = max(self.measured.batch - self.batch, 0) + self.batch * self.collates
        guess = Measured(self.batch + loose, staging=staging_bytes(loose, loose))
        return replace(self, measured=self.measured | guess)

    def with_guesses(self) -> "LoaderNeeds":
        """The needs that are expected once samples have been measured."""
        sample = self.sample
        stacked = (self.batch_size - 1) * sample.ragged_bytes + sample.most_ragged_bytes
        scratch = max(_INTERMEDIATE_COPIES * sample.intermediate_bytes, sample.rare_scratch)
        guess = Measured(with_waiting(self.batch, stacked), scratch, 2 * sample.most_ragged_bytes)
        return replace(self, measured=self.measured | guess)


@dataclass(frozen=True)
class Buffers:
    """The sizes that are fixed when a loader is set up. They do not depend on `Measured`."""

    scratch: int
    """For each thread."""
    ring: int
    read_group: int
    """The most of the ring that is read as one unit."""
    windows: int
    prepared: int
    """How many samples are prepared at once."""
    message: int
    """A message is sent once it has this size. There is room for twice as much."""
    steps_together: int
    holds_rows: bool
    extra: int
    """What these buffers take beyond their smallest sizes."""


@dataclass(frozen=True)
class MemoryPlan:
    """The division of a budget among a loader's batches and buffers."""

    buffers: Buffers
    batch: int
    batches: int
    """How many batches there is room for, including those that the caller has."""
    depth: int
    """How many batches may be under way."""
    shared_scratch: int
    """For the samples that need more scratch than a thread keeps."""
    required: dict[str, int]
    """By purpose, the bytes that the loader cannot run without."""
    nbytes: int


class _Spare:
    """The bytes of a budget that are not yet assigned."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    def take(self, wanted: int, share: float) -> int:
        """Take `wanted` bytes, but at most this share of the spare ones."""
        self.nbytes -= (taken := max(min(wanted, int(share * self.nbytes)), 0))
        return taken


def with_waiting(fixed: int, stacked: int) -> int:
    """A batch's bytes, with half as much again for the samples that wait to be stacked."""
    return fixed + stacked + stacked // 2


def staging_bytes(nbytes: int, before: int) -> int:
    """The size of the pinned blocks for `nbytes`, with room to spare if they grew from `before`."""
    return round_up(nbytes + (nbytes // 4 if before else 0), PAGE)


def plan_memory(
    needs: LoaderNeeds, budget: int, buffers: Buffers | None = None
) -> MemoryPlan | None:
    """Divide `budget` bytes, or return `None` if they are too few.

    A running loader that plans again passes the `buffers` that it has built.
    """
    sample, threads, measured = needs.sample, needs.threads, needs.measured
    labels = 2 * needs.soft_labels  # Mixing holds each sample's labels and its partner's.
    mixing = labels if needs.soft_labels < _LARGEST_HEAP_BLOCK else 0
    labels -= mixing // 2
    scratch, shared = _USUAL_SCRATCH if sample.scratch is None else sample.scratch, 0
    if scratch > _USUAL_SCRATCH:
        scratch, shared = _LEAST_SCRATCH, scratch
    longest = round_up(sample.read, PAGE) + PAGE if sample.read else 0
    prepared = max(_LEAST_PREPARED_BYTES // sample.draws, _FEWEST_PREPARED)
    required = {
        "batches": _FEWEST_BATCHES * (needs.batch + labels),
        "the index": needs.index,
        "threads": threads * (_THREAD_BYTES + min(needs.epoch_size, prepared) * sample.draws),
        "mixing labels": threads * mixing,
        "decoding": threads * scratch + shared,
        "row groups of Parquet": needs.row_groups,
        "reading": longest + needs.window * _WINDOW_BYTES_A_RECORD,
    }
    spare = budget - sum(required.values())
    buffers = buffers or _plan_buffers(needs, max(spare, 0), scratch, longest, prepared)

    batch = max(needs.batch * buffers.steps_together, measured.batch) + labels + measured.staging
    large = measured.scratch if measured.scratch > buffers.scratch else 0
    required["batches"] = _FEWEST_BATCHES * batch
    left = _Spare(budget - sum(required.values()) - buffers.extra)
    # Batches that are under way cannot be taken back, so a large sample must fit beside them.
    # Samples of unequal size are the likeliest to need more, so their batches leave more room.
    share = 1 / 2 if sample.ragged_bytes else 3 / 4
    ahead = left.take(2 * batch, share) + left.take((needs.depth - 2) * batch, 1 / 32)
    excess = max(measured.message - 2 * buffers.message, 0)
    larger = {
        "working on a large sample": max(large - shared, 0),
        "messages to and from processes": needs.messages * excess,
    }
    left.nbytes -= sum(larger.values())
    if left.nbytes < 0:
        return None
    batches = _FEWEST_BATCHES + ahead // max(batch, 1)
    in_parallel = left.take(threads * large - max(shared, large), 1 / 8)
    required |= larger
    nbytes = sum(required.values()) + buffers.extra + (batches - _FEWEST_BATCHES) * batch
    depth, shared = max(batches - _WITH_THE_CALLER, 1), max(shared, large) + in_parallel
    return MemoryPlan(buffers, batch, batches, depth, shared, required, nbytes + in_parallel)


def _plan_buffers(
    needs: LoaderNeeds, spare: int, scratch: int, longest: int, prepared: int
) -> Buffers:
    """Grow the buffers from their smallest sizes, each by a share of the `spare` bytes."""
    left, sample, threads = _Spare(spare), needs.sample, needs.threads
    holds_rows = 0 < sample.all_rows <= _HELD_SHARE * spare
    left.take(sample.all_rows if holds_rows else 0, 1)
    ring, windows = 0, 1
    if longest and not holds_rows:
        most = round_up(max(sample.scratch or 0, sample.rare_scratch), PAGE)
        wanted = _UNKNOWN_SCRATCH if sample.scratch is None else most
        more = left.take(threads * (min(wanted, _USUAL_SCRATCH) - scratch), 1 / 2)
        more += left.take(threads * (wanted - max(scratch, min(wanted, _USUAL_SCRATCH))), 1 / 32)
        scratch += more // threads
        window = needs.window * needs.record
        if window and needs.most_windows:
            # The ring holds three windows, and the replies on their way in hold a fourth.
            planning = needs.window * _WINDOW_BYTES_A_RECORD
            taken = left.take(needs.most_windows * (4 * window + planning), 4 / 9)
            windows = max(taken // (4 * window + planning), 1)
            ring = (taken - (windows - 1) * planning) * 3 // 4
        elif needs.window:
            ring = left.take(3 * window, 1 / 3)
        else:
            two_epochs = 2 * needs.epoch_size * longest  # No more is ever read ahead.
            wanted = min(max(_RING_BYTES, threads * _RING_BYTES_A_WORKER), two_epochs)
            ring = left.take(min(3 * threads * longest, two_epochs), 1 / 4)
            ring += left.take(wanted - longest - ring, 1 / 48)
        ring = longest + ring // PAGE * PAGE
    read_group = ring // (2 if needs.window else 2 * threads + _READS_AHEAD)
    per_sample = threads * sample.draws
    more_samples = min(sample.most_prepared, needs.epoch_size) - prepared
    prepared += left.take(more_samples * per_sample, 1 / 64) // per_sample
    message = left.take(2 * needs.messages * _MESSAGE_BYTES, 1 / 16) // max(2 * needs.messages, 1)
    group = min(left.nbytes // 32, _STEP_GROUP_BYTES)
    together = max(min(group // max(needs.batch, 1), needs.most_steps), 1)
    extra = spare - left.nbytes
    return Buffers(
        scratch, ring, read_group, windows, prepared, message, together, holds_rows, extra
    )


def least_budget(needs: LoaderNeeds, buffers: Buffers | None = None) -> int:
    """The least budget for which `plan_memory` succeeds."""
    return bisect.bisect_left(
        range(1 << 62), True, key=lambda budget: plan_memory(needs, budget, buffers) is not None
    )
