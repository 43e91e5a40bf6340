"""Write the shards that are not yet committed: on threads here, or as an executor's tasks."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from pathlib import Path
from typing import Any

import numpy as np

from forebay._system.remote import Location
from forebay._system.terminal import Progress, count, tell, warn
from forebay.data.codecs.record import Record
from forebay.data.packing.estimate import check_room_for
from forebay.data.packing.records import build_records
from forebay.data.packing.shards import Shard, read_part, write_shard
from forebay.data.skip_policy import SkipPolicy, reason
from forebay.data.sources.listing import Source
from forebay.errors import DataError, ForebayError
from forebay.media import losses

_TASKS_AT_ONCE, _TASKS_WITH_DATA = 4096, 16
_SAMPLES_FOR_HINT = 8


class _Skips:
    """Counts skipped samples, and raises when the policy's limit is passed."""

    def __init__(self, policy: SkipPolicy) -> None:
        self.policy, self._count = policy, 0

    def add(self, skipped: list[tuple[str, str]]) -> None:
        if skipped:
            self._count += len(skipped)
            self.policy.check(self._count, skipped[-1][1])


def write_shards(
    source: Source,
    shards: list[Shard],
    folder: Location,
    work: Location,
    policy: SkipPolicy,
    workers: int,
    executor: Executor | None,
) -> None:
    pending, skips, stale = [], _Skips(policy), 0
    for shard in shards:
        part = read_part(shard, folder, work)
        if part is None or (part.skipped and not policy.skips):
            pending.append(shard)
            stale += part is None and (work / shard.part_name).exists()
        else:
            skips.add(part.skipped)
    check_room_for(source, pending, folder)
    if stale:
        warn(f"The source or the options have changed, so {count(stale, 'shard')} will be redone.")
    total = len(source.listing.keys)
    done = total - sum(len(shard.samples) for shard in pending)
    warned: set[str] = set()

    def warn_of_loss(loss: str, description: str) -> None:
        if loss not in warned:
            warned.add(loss)
            warn(losses.message(description, loss))

    with Progress("Packing", total, "samples", done) as progress:
        if executor is None:
            _write(source, pending, folder, work, skips, workers, progress.advance, warn_of_loss)
            return
        folders = folder.absolute(), work.absolute()
        tasks = (
            functools.partial(
                _task,
                source.only(shard.samples),
                dataclasses.replace(shard, samples=np.arange(len(shard.samples))),
                *folders,
                policy,
                workers,
            )
            for shard in pending
        )
        most = _TASKS_WITH_DATA if source.kind in ("sequence", "dicts", "text") else _TASKS_AT_ONCE
        for samples, skipped, lost in results(executor, tasks, most):
            progress.advance(samples)
            skips.add(skipped)
            for loss, description in lost.items():
                warn_of_loss(loss, description)


def _write(
    source: Source,
    shards: list[Shard],
    folder: Location,
    work: Location,
    skips: _Skips,
    workers: int,
    advance: Callable[[], None],
    warn_of_loss: Callable[[str, str], object],
) -> list[tuple[str, str]]:
    """Write the shards, and return the key and the reason for each skipped sample."""
    skipped: list[tuple[str, str]] = []
    scratch = work if isinstance(work, Path) else None

    def screened(shard: Shard) -> Iterator[Record | tuple[str, str]]:
        for sample, built in zip(shard.samples, records, strict=False):
            advance()
            if isinstance(built, Record):
                for loss, part in built.losses.items():
                    warn_of_loss(
                        loss, source.describe_sample(sample) + (f" ({part})" if part else "")
                    )
                yield built
                continue
            if not skips.policy.skips:
                raise built
            skipped.append((source.listing.keys[sample], reason(built)))
            skips.add(skipped[-1:])
            yield skipped[-1]

    with contextlib.closing(build_records(source, shards, workers, scratch)) as all_records:
        is_start = shards and not shards[0].number and not source.listing.in_place
        total = min(sum(len(shard.samples) for shard in shards), _SAMPLES_FOR_HINT)
        records = _with_hint(all_records, total if is_start else 0)
        for shard in shards:
            write_shard(shard, screened(shard), folder, work)
    return skipped


def _with_hint(records: Iterator[Record | DataError], total: int) -> Iterator[Record | DataError]:
    """Pass the records on, and recommend tiles if most of the first `total` would gain by them."""
    suited = 0
    for number, record in enumerate(records, start=1):
        suited += isinstance(record, Record) and record.suits_tiles
        if number == total and 2 * suited > total:
            tell(
                "These are large lossless images, which have to be decoded whole. With tiles=True "
                "(--tiles), crops would load several times as fast, and no pixel would change."
            )
        yield record


def _task(
    source: Source, shard: Shard, folder: Location, work: Location, policy: SkipPolicy, workers: int
) -> tuple[int, list[tuple[str, str]], dict[str, str]]:
    lost: dict[str, str] = {}
    skipped = _write(
        source, [shard], folder, work, _Skips(policy), workers, lambda: None, lost.setdefault
    )
    return len(shard.samples), skipped, lost


def _caught(task: Callable[[], Any]) -> Any:
    """Run a task, returning any forebay error: a cluster would wrap it in its own traceback."""
    try:
        return task()
    except ForebayError as error:
        return error


def results(executor: Executor, tasks: Iterable[Callable[[], Any]], most: int) -> Iterator[Any]:
    """Yield the tasks' results as they finish, with at most `most` submitted at a time."""
    coming, running = iter(tasks), set[Future[Any]]()
    try:
        while True:
            while len(running) < most and (task := next(coming, None)):
                running.add(executor.submit(_caught, task))
            if not running:
                return
            ended, running = wait(running, return_when=FIRST_COMPLETED)
            for future in ended:
                if isinstance(result := future.result(), ForebayError):
                    raise result
                yield result
    finally:
        for future in running:
            future.cancel()
