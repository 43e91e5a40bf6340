"""Write the shards that are not yet committed: on threads here, or as an executor's tasks."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import Any

import numpy as np

from forebay._system.remote import Location
from forebay._system.terminal import Progress, count, warn
from forebay.data.codecs.record import Record
from forebay.data.packing.records import build_records
from forebay.data.packing.shards import Shard, read_part, write_shard
from forebay.data.skip_policy import SkipPolicy, reason
from forebay.data.sources.listing import Source
from forebay.errors import ForebayError
from forebay.media import losses

_TASKS_AT_ONCE, _TASKS_WITH_DATA = 4096, 16


class _Skips:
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
    if stale:
        warn(f"The source or the options have changed, so {count(stale, 'shard')} will be redone.")
    total = len(source.listing.keys)
    done = total - sum(len(shard.samples) for shard in pending)
    told: set[str] = set()

    def lose(loss: str, place: str) -> None:
        if loss not in told:
            told.add(loss)
            warn(losses.message(place, loss))

    with Progress("Packing", total, "samples", done) as progress:
        if executor is None:
            _write(source, pending, folder, work, skips, workers, progress.advance, lose)
            return
        places = folder.absolute(), work.absolute()
        tasks = (
            functools.partial(
                _task,
                source.only(shard.samples),
                dataclasses.replace(shard, samples=np.arange(len(shard.samples))),
                *places,
                policy,
                workers,
            )
            for shard in pending
        )
        most = _TASKS_WITH_DATA if source.kind in ("sequence", "dicts") else _TASKS_AT_ONCE
        for samples, skipped, lost in results(executor, tasks, most):
            progress.advance(samples)
            skips.add(skipped)
            for loss, place in lost.items():
                lose(loss, place)


def _write(
    source: Source,
    shards: list[Shard],
    folder: Location,
    work: Location,
    skips: _Skips,
    workers: int,
    advance: Callable[[], None],
    lose: Callable[[str, str], object],
) -> list[tuple[str, str]]:
    """Returns the key of each sample that was left out, and why."""
    skipped: list[tuple[str, str]] = []

    def screened(shard: Shard) -> Iterator[Record | tuple[str, str]]:
        for sample, built in zip(shard.samples, records, strict=False):
            advance()
            if isinstance(built, Record):
                for loss, part in built.losses.items():
                    lose(loss, source.place(sample) + (f" ({part})" if part else ""))
                yield built
                continue
            if not skips.policy.skips:
                raise built
            skipped.append((source.listing.keys[sample], reason(built)))
            skips.add(skipped[-1:])
            yield skipped[-1]

    with build_records(source, shards, workers) as records:
        for shard in shards:
            write_shard(shard, screened(shard), folder, work)
    return skipped


def _task(
    source: Source, shard: Shard, folder: Location, work: Location, policy: SkipPolicy, workers: int
) -> tuple[int, list[tuple[str, str]], dict[str, str]]:
    lost: dict[str, str] = {}
    skipped = _write(
        source, [shard], folder, work, _Skips(policy), workers, lambda: None, lost.setdefault
    )
    return len(shard.samples), skipped, lost


def _caught(task: Callable[[], Any]) -> Any:
    """Our own errors travel as results, since a cluster would wrap them in its tracebacks."""
    try:
        return task()
    except ForebayError as error:
        return error


def results(executor: Executor, tasks: Iterable[Callable[[], Any]], most: int) -> Iterator[Any]:
    """What each task returns, as they end, with at most `most` handed over at a time."""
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
