"""How a loader divides its budget: pure functions of the job and of the bytes that are free.

The least that can work is reserved first, in one piece, so that an error can name it. Then each
buffer grows by a share of what is left, and the hot set gets the rest.
"""

from dataclasses import dataclass

from forebay._system.reading import PAGE
from forebay._system.sizes import KIB, MIB, round_up
from forebay.loader.memory import FEWEST_BATCHES, with_waiting
from forebay.loader.producer import Needs

# Stacks, the kernels' rows and the decoder's tables. Any thread may also prepare samples, and
# malloc keeps what that took.
_THREAD_BYTES = 256 * KIB
_LEAST_PREPARED_BYTES, _FEWEST_PREPARED, _MOST_PREPARED = 128 * KIB, 32, 1024
_WINDOW_BYTES_A_RECORD = 256
_LEAST_SCRATCH, _UNKNOWN_SCRATCH = 2 * MIB, 64 * MIB
_RING_BYTES, _RING_BYTES_A_WORKER = 64 * MIB, 4 * MIB
_WINDOWS_IN_RING = 3
# A run of steps holds its source twice, two buffers and its result.
_COPIES_BETWEEN = 5


@dataclass(frozen=True)
class Job:
    needs: Needs
    threads: int
    samples: int
    """In an epoch."""
    batch_bytes: int
    index_bytes: int
    window: int = 0
    """Under `shuffle="blocks"`, the records that are mixed together."""
    record_bytes: int = 0
    most_windows: int = 0
    """Where requests are dear, how many windows one of them may serve."""

    @property
    def longest_read(self) -> int:
        return round_up(self.needs.read, PAGE) + PAGE if self.needs.read else 0

    @property
    def least_scratch(self) -> int:
        return min(_LEAST_SCRATCH if (most := self.needs.scratch) is None else most, _LEAST_SCRATCH)

    @property
    def shared_scratch(self) -> int:
        """For the samples that need more than a thread keeps, which take turns."""
        return most if (most := self.needs.scratch or 0) > self.least_scratch else 0

    @property
    def fewest_prepared(self) -> int:
        return max(_LEAST_PREPARED_BYTES // self.needs.draws, _FEWEST_PREPARED)


@dataclass(frozen=True)
class Sizes:
    scratch: int
    """For each thread."""
    ring: int
    windows: int
    prepared: int
    """How many samples are prepared at once."""
    extra: int
    """What all this takes beyond `least`."""


def least(job: Job) -> dict[str, int]:
    """The bytes without which the job cannot run, by their purpose."""
    preparing = min(job.samples, job.fewest_prepared) * job.needs.draws
    needs = {
        "batches": FEWEST_BATCHES * job.batch_bytes,
        "the index": job.index_bytes,
        "threads": job.threads * (_THREAD_BYTES + preparing),
    }
    if job.needs.read:
        needs["decoding"] = job.threads * job.least_scratch + job.shared_scratch
        needs["reading"] = job.longest_read + job.window * _WINDOW_BYTES_A_RECORD
    return needs


def unmeasured(job: Job, rows: int) -> int:
    """A guess at what will be needed beyond `least`, once samples show their sizes."""
    between = max(_COPIES_BETWEEN * job.needs.between - job.shared_scratch, 0)
    loose = (rows - 1) * job.needs.loose + job.needs.most_loose
    return FEWEST_BATCHES * with_waiting(0, loose) + between


def divide(job: Job, spare: int, budget: int, *, reads: bool) -> Sizes:
    """Share out some of the `spare` bytes that a budget has beyond `least`."""
    left, threads, longest = spare, job.threads, job.longest_read

    def take(wanted: int, share: float) -> int:
        nonlocal left
        left -= (taken := max(min(wanted, int(share * left)), 0) // PAGE * PAGE)
        return taken

    scratch, ring, windows = job.least_scratch, 0, 1
    if reads:
        most = job.needs.scratch
        wanted = _UNKNOWN_SCRATCH if most is None else round_up(2 * most, PAGE)  # Draws vary.
        scratch += take(threads * (wanted - scratch), 1 / 32) // threads
    if reads and job.window:
        window = job.window * job.record_bytes
        if job.most_windows:
            planning = job.window * _WINDOW_BYTES_A_RECORD
            windows = max(
                min(job.most_windows, left // 3 // (_WINDOWS_IN_RING * (window + planning))), 1
            )
            take((windows - 1) * planning, 1)
            take(window := window * windows, 1 / 4)  # For replies on their way in.
        ring = longest + take(_WINDOWS_IN_RING * window, 1 / 3)
    elif reads:
        # More than the next epoch is never read ahead.
        wanted = min(max(_RING_BYTES, threads * _RING_BYTES_A_WORKER), 2 * job.samples * longest)
        ring = longest + take(min(3 * threads, 2 * job.samples) * longest, 1 / 4)
        ring += take(wanted - ring, 1 / 48)
    each, fewest = threads * job.needs.draws, job.fewest_prepared
    prepared = max(min(budget // 64 // each, _MOST_PREPARED), fewest)
    if (preparing := max(min(prepared, job.samples) - fewest, 0) * each) > left:
        prepared, preparing = fewest, 0
    return Sizes(scratch, ring, windows, prepared, spare - left + preparing)
