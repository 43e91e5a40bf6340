"""Write a source of fixed-size rows, many rows at a time."""

import functools
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor

import numpy as np

from forebay._system.arrays import Array
from forebay._system.atomic import write_aside
from forebay._system.remote import Location
from forebay._system.terminal import Progress
from forebay.data.codecs.record import MOST_RECORD_BYTES
from forebay.data.files.room import check_room
from forebay.data.format import manifest
from forebay.data.format.rows import RowLayout, row_bytes, seal_rows
from forebay.data.packing.estimate import replaced_bytes
from forebay.data.packing.shard_writer import results
from forebay.data.packing.shards import (
    Shard,
    ShardPart,
    begin,
    commit_part,
    read_part,
    shard_size,
)
from forebay.data.sources.listing import RowSource
from forebay.errors import DataError

_SHARDS_SENT_AT_ONCE = 4
_LAYOUT_VERSION = 1  # Rows are laid out alike in every version of the pack format.


def plan_rows(source: RowSource) -> tuple[RowLayout, list[Shard]]:
    stride = row_bytes(source.spec.fields)
    if stride > MOST_RECORD_BYTES // 8:
        raise DataError(f"A row has {stride:,} bytes, and the limit is 2 GiB.")
    layout = RowLayout(
        source.spec.fields, source.samples, max(shard_size(stride * source.samples) // stride, 1)
    )
    facts = [_LAYOUT_VERSION, manifest.entries_of(source.spec), source.fingerprint()]
    fingerprint = manifest.digest(json.dumps(facts).encode())
    nothing = np.empty(0, np.int64)
    return layout, [
        Shard(n, n * layout.shard_rows, nothing, fingerprint) for n in range(layout.shards)
    ]


def write_rows(
    source: RowSource,
    layout: RowLayout,
    shards: list[Shard],
    folder: Location,
    work: Location,
    executor: Executor | None,
) -> None:
    pending = [shard for shard in shards if read_part(shard, folder, work) is None]
    if not hasattr(source, "at_hand"):  # A spool gives its room back as the shards are written.
        needed = sum(layout.shard_bytes(shard.number) for shard in pending)
        check_room(folder, needed - replaced_bytes(pending, folder))
    done = layout.samples - sum(layout.rows_in(shard.number) for shard in pending)
    at_once = max(source.slice_bytes // layout.stride, 1)

    def slices(shard: Shard) -> Iterator[tuple[Array, list[Array]]]:
        stop = shard.first_record + layout.rows_in(shard.number)
        for start in range(shard.first_record, stop, at_once):
            indices = layout.stored(np.arange(start, min(start + at_once, stop)))
            yield indices, source.rows(indices)
            progress.advance(len(indices))

    with Progress("Packing", layout.samples, "samples", done) as progress:
        if executor is None:
            for shard in pending:
                _write_shard(layout, shard, slices(shard), folder, work)
            return
        folders = folder.absolute(), work.absolute()
        tasks = (
            functools.partial(_write_shard, layout, s, list(slices(s)), *folders) for s in pending
        )
        list(results(executor, tasks, _SHARDS_SENT_AT_ONCE))


def _write_shard(
    layout: RowLayout,
    shard: Shard,
    slices: Iterable[tuple[Array, list[Array]]],
    folder: Location,
    work: Location,
) -> None:
    before, after = layout.frame(shard.number)
    with write_aside(begin(shard, folder, work), work) as file:
        file.write(before)
        for indices, columns in slices:
            rows = np.empty((len(indices), layout.stride), np.uint8)
            for field, at, values in zip(layout.fields, layout.starts, columns, strict=False):
                flat = np.ascontiguousarray(values, field.dtype).reshape(-1).view(np.uint8)
                rows[:, at : at + field.nbytes] = flat.reshape(len(rows), field.nbytes)
            seal_rows(rows.reshape(-1), layout.stride, indices)
            file.write(rows.data)
        file.write(after)
    commit_part(shard, ShardPart({}, {}, layout.shard_bytes(shard.number), []), work)
