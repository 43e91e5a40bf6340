"""Build records on many threads, and hand them over in order, with bounded memory."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from forebay._system.sizes import MIB
from forebay.data.codecs.record import Record
from forebay.data.packing.shards import Shard
from forebay.data.skip_policy import bad_sample
from forebay.data.sources.listing import BatchSource, Source
from forebay.errors import DataError
from forebay.media.images import BadMediaError

_TASK_BYTES = MIB
_TASK_SAMPLES = 32
# Enough work to keep the threads busy while a finished shard is synced.
_AHEAD_BYTES = 32 * MIB
_TASKS_PER_WORKER = 16


def _build_one(source: Source, sample: int, record: Record) -> BadMediaError | None:
    try:
        source.build(sample, record)
    except BadMediaError as problem:
        return problem.with_traceback(None)  # Its frames would keep the sample's bytes.
    return None


def build_run(
    source: Source, first_record: int, samples: list[int], scratch: Path | None = None
) -> list[Record | DataError]:
    root, has_head = source.listing.root, source.spec.has_head
    records = [Record(first_record + at, root, scratch) for at in range(len(samples))]
    if isinstance(source, BatchSource):
        problems = source.build_batch(samples, records)
    else:
        problems = [_build_one(source, *pair) for pair in zip(samples, records, strict=True)]
    built: list[Record | DataError] = list(records)
    for at, problem in enumerate(problems):
        try:
            if problem is None:
                records[at].finish(has_head)
        except BadMediaError as too_large:
            problem = too_large
        if problem is not None:
            description = problem.describe_sample(source.describe_sample(samples[at]))
            built[at] = bad_sample(description, problem, "Fix the source")
    return built


def _tasks(source: Source, shards: list[Shard]) -> Iterator[tuple[int, list[int], int]]:
    """Runs of samples: the number of the first record, the samples, and their bytes."""
    for shard in shards:
        first, samples, nbytes = shard.first_record, [], 0
        for sample in map(int, shard.samples):
            samples.append(sample)
            nbytes += int(source.listing.sizes[sample]) * source.listing.growth
            if nbytes >= _TASK_BYTES or len(samples) == _TASK_SAMPLES:
                yield first, samples, nbytes
                first, samples, nbytes = first + len(samples), [], 0
        if samples:
            yield first, samples, nbytes


def build_records(
    source: Source, shards: list[Shard], workers: int, scratch: Path | None = None
) -> Generator[Record | DataError, None, None]:
    """Yield a record or an error for each sample of each shard. Close it to stop the threads."""
    pool = ThreadPoolExecutor(workers, "forebay-pack")
    pending: deque[tuple[Future[list[Record | DataError]], int]] = deque()
    ahead = 0
    try:
        for first, samples, nbytes in _tasks(source, shards):
            pending.append((pool.submit(build_run, source, first, samples, scratch), nbytes))
            ahead += nbytes
            while len(pending) > (workers if ahead > _AHEAD_BYTES else workers * _TASKS_PER_WORKER):
                future, freed = pending.popleft()
                ahead -= freed
                yield from future.result()
        while pending:
            yield from pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
