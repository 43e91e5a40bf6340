"""Bring a finished pack up to date with its source, as its next generation.

Records that are still right stay where they are. The others go into new shards, which are written
as those of a new pack are, so a stopped update resumes too. The new index lists all records in the
order of a fresh pack, wherever they lie, and so `shuffle="blocks"` mixes the new among the old.
"""

import dataclasses
from concurrent.futures import Executor

import numpy as np

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay._system.terminal import count, tell
from forebay.data.codecs.record import END_OF_SHARD
from forebay.data.format import generations, manifest
from forebay.data.format.index import frames_column
from forebay.data.format.manifest import Manifest
from forebay.data.packing.changes import ABSENT, Changes, find_changes, records_to_move
from forebay.data.packing.contents import Contents, finish, join_parts
from forebay.data.packing.shard_writer import write_shards
from forebay.data.packing.shards import Shard, plan_shards, sample_stamps
from forebay.data.skip_policy import SkipPolicy
from forebay.data.sources.listing import Source
from forebay.data.sources.options import Options
from forebay.data.stores.pack import Pack
from forebay.data.stores.paths import lost_shards, open_index
from forebay.data.stores.sharded import ShardFiles
from forebay.errors import UsageError

_FIRST_VERSION_WITH_FPS = 3


def check_alike(source: Source, options: Options, old: Manifest, folder: Location) -> None:
    """Refuse an update that would store samples differently, as after a forgotten option."""
    was, now = manifest.entries_of(old.spec), manifest.entries_of(source.spec)
    names = [[f"{entry['name']} ({entry['type']})" for entry in each] for each in (was, now)]
    differences = []
    if names[0] != names[1]:
        differences.append(f"the fields {', '.join(names[0])}, not {', '.join(names[1])}")
    elif old.named != source.spec.named:
        differences.append("dicts, not tuples" if old.named else "tuples, not dicts")
    else:
        differences += [
            f"{name}={before[name]!r} for {before['name']}, not {after.get(name)!r}"
            for before, after in zip(was, now, strict=True)
            for name in before
            if name not in ("flip_pairs", "tiled") and before[name] != after.get(name)
        ]
        if any(one.get("tiled") != other.get("tiled") for one, other in zip(was, now, strict=True)):
            differences.append(f"tiles={not options.tiles}, not {options.tiles}")
    if old.source.resize != options.resize_sides:
        sides = old.source.resize
        shown = tuple(sides) if len(sides) > 1 else next(iter(sides), None)
        differences.append(f"resize={shown}, not {options.resize}")
    for name in ("fps", "quality") if old.version >= _FIRST_VERSION_WITH_FPS else ():
        if (packed := getattr(old.source, name) or None) != getattr(options, name):
            differences.append(f"{name}={packed}, not {getattr(options, name)}")
    if differences:
        raise UsageError(
            f"{folder} has {differences[0]}, and an update cannot change that.\n"
            "Pass the options that it was packed with, or delete it to pack anew."
        )


def write_update(
    source: Source,
    options: Options,
    old: Manifest,
    origin: manifest.PackOrigin,
    folder: Location,
    work: Location,
    policy: SkipPolicy,
    executor: Executor | None,
) -> None:
    """Write and commit the generation after `old`."""
    generations.reclaim(folder, old, work, keeps_uncommitted=True)
    pack = Pack(ShardFiles(folder, old.shard_bytes, None), old, open_index(folder, old, None))
    stamps = sample_stamps(source, options)
    changes = find_changes(source, stamps, pack, options.workers)
    _check_related(changes, old, folder)
    is_kept = changes.is_same.copy()
    same = np.flatnonzero(is_kept)
    is_kept[same[records_to_move(pack, changes.rows[same])]] = False
    is_lost, lost = np.zeros_like(is_kept), lost_shards(folder, old.shard_bytes)
    is_lost[same] = np.isin(pack.take("shard", changes.rows[same]), lost)
    is_kept &= ~is_lost

    fresh = plan_shards(source, options, manifest.VERSION)
    order = _stored_order(source, fresh, changes, pack)
    written = order[~is_kept[order]]
    first_record = old.next_record or old.samples + old.skipped
    firsts = len(old.shard_bytes), first_record
    shards = plan_shards(source, options, manifest.VERSION, written, *firsts)
    write_shards(source, shards, folder, work, policy, options.workers, executor)

    kept = _kept_rows(pack, changes, np.flatnonzero(is_kept))
    contents = join_parts(source, shards, folder, work, order, stamps, kept)
    contents = _without_empty_shards(contents, old, len(fresh))
    next_record = first_record + len(written)
    finish(contents, source.spec, source.listing.classes, origin, folder, work, old, next_record)
    _report(changes, old, contents, folder)
    if restored := int(is_lost[contents.included].sum()):
        tell(f"Packed {count(restored, 'sample')} again, whose shards were missing or cut short.")


def _check_related(changes: Changes, old: Manifest, folder: Location) -> None:
    """Refuse to replace a pack by other data, since the pack may be the only copy of its own.

    A few keys in common prove nothing: the samples of two splits are often numbered alike.
    """
    found = int((changes.rows != ABSENT).sum())
    if not changes.is_same.any() and 2 * found < old.samples:
        raise UsageError(
            f"This source would remove {old.samples - found:,} of the "
            f"{count(old.samples, 'sample')} in {folder} and leave none as it is, so it seems to "
            "be other data.\nGive the whole source, with the same split=, and not only what is "
            "new. To replace the pack, delete it and pack anew."
        )


def _stored_order(source: Source, fresh: list[Shard], changes: Changes, pack: Pack) -> Array:
    """The samples in the order of a fresh pack.

    Samples that are known only by their position get other keys when one before them is removed.
    They keep their order among themselves, so that a block's records stay neighbours on disk.
    """
    order = np.concatenate([shard.samples for shard in fresh])
    if source.listing.is_positional and not (source.listing.root or pack.manifest.root):
        is_old = changes.rows[order] != ABSENT
        old_places = np.argsort(pack.columns["stored"])[changes.rows[order[is_old]]]
        order[is_old] = order[is_old][np.argsort(old_places)]
    return order


def _kept_rows(pack: Pack, changes: Changes, samples: Array) -> tuple[dict[str, Array], ...]:
    """The columns and the lists of the old index, for these samples of the source."""
    if not len(samples):
        return {}, {}
    rows = changes.rows[samples]
    columns, lists = pack.index.record_columns()
    for name, values in lists.items():
        counts = columns[frames_column(name)].astype(np.int64)
        shifts = np.cumsum(counts)[rows] - np.cumsum(counts[rows])
        lists[name] = values[np.repeat(shifts, counts[rows]) + np.arange(counts[rows].sum())]
    return {"sample": samples} | {name: values[rows] for name, values in columns.items()}, lists


def _without_empty_shards(contents: Contents, old: Manifest, fresh_shards: int) -> Contents:
    sizes = np.array(old.shard_bytes + contents.shard_bytes)
    sizes[np.bincount(contents.columns["shard"].astype(np.int64), minlength=len(sizes)) == 0] = 0
    live_bytes = int(contents.columns["length"].sum(dtype=np.int64))
    live_bytes += fresh_shards * len(END_OF_SHARD)
    return dataclasses.replace(contents, shard_bytes=sizes.tolist(), live_bytes=live_bytes)


def _report(changes: Changes, old: Manifest, contents: Contents, folder: Location) -> None:
    same = int(changes.is_same[contents.included].sum())
    added = int((changes.rows[contents.included] == ABSENT).sum())
    stayed = contents.samples - added
    tell(
        f"Updated {folder}: {count(added, 'sample')} added, {stayed - same:,} changed or "
        f"relabelled, {old.samples - stayed:,} removed and {same:,} unchanged."
    )
