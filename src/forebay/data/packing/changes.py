"""Compare a source with its pack: which records an update keeps, and which it writes."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Array
from forebay._system.sizes import MIB
from forebay._system.terminal import Progress
from forebay.data.codecs.record import Record, checksum, members_of
from forebay.data.codecs.references import KEPT
from forebay.data.codecs.spilled import streamed
from forebay.data.codecs.tokens import is_tokenized
from forebay.data.packing.records import build_run
from forebay.data.packing.shards import key_hashes
from forebay.data.sources.listing import Source
from forebay.data.stores.pack import Pack
from forebay.media.images import BadMediaError

ABSENT = -1

_COMPARED_AT_ONCE = 1024
_NUMBER_BYTES = 20
# Emptying a shard that is a quarter dead moves three bytes for each that it frees. So an update
# that may move three times what it drops keeps up with the waste that it makes.
_DEAD_SHARE, _MOVED_PER_DROPPED = 0.25, 3
# Any update may move this much, so that small ones reclaim space too.
_SHARE_MOVED, _BYTES_MOVED = 0.03, 256 * MIB
_MOST_SMALL_SHARDS = 8
_FRAME_BYTES = 2048  # The most that a shard holds beside its records.


@dataclass(frozen=True, eq=False)
class Changes:
    """How each of the source's samples relates to the pack."""

    rows: Array
    """The sample's row in the pack's index, or `ABSENT` for a new sample."""
    is_same: Array
    """Whether that row's record is still right."""


def pair_up(new: Array, old: Array) -> Array:
    """For each of `new`, the place of an equal value in `old`, or `ABSENT`. None is used twice."""
    new_order, old_order = np.argsort(new, kind="stable"), np.argsort(old, kind="stable")
    new, old = new[new_order], old[old_order]
    places = np.searchsorted(old, new) + np.arange(len(new)) - np.searchsorted(new, new)
    is_found = places < np.searchsorted(old, new, "right")
    rows = np.full(len(new), ABSENT)
    rows[new_order[is_found]] = old_order[places[is_found]]
    return rows


def find_changes(source: Source, stamps: Array, pack: Pack, workers: int) -> Changes:
    """Match samples by key and stamp, and compare the content where only the key matches.

    A stamp also changes when a file is merely touched or copied, or when a neighbour in its tar
    changes, and the packs of earlier releases have no stamps.
    """
    pack.index.check_keys()
    new_keys, old_keys = key_hashes(source.listing.keys), key_hashes(pack.index.keys)
    if (old_stamps := pack.index.stamps()) is None:
        rows = np.full(len(stamps), ABSENT)
    elif source.listing.is_positional:
        rows = pair_up(stamps, old_stamps)
    else:
        rows = pair_up(stamps ^ new_keys, old_stamps ^ old_keys)
    is_same = rows != ABSENT

    is_free = np.ones(len(pack), bool)
    is_free[rows[is_same]] = False
    free, samples = np.flatnonzero(is_free), np.flatnonzero(~is_same)
    found = pair_up(new_keys[samples], old_keys[free])
    samples = samples[found != ABSENT]
    rows[samples] = free[found[found != ABSENT]]
    if source.listing.root or pack.manifest.root:
        return Changes(rows, is_same)  # Equal bytes may have moved, and a reference costs little.
    samples = samples[source.listing.labels[samples] == pack.labels[rows[samples]]]
    is_same[samples] = _compare(source, samples, pack, rows[samples], workers)
    return Changes(rows, is_same)


def _compare(source: Source, samples: Array, pack: Pack, rows: Array, workers: int) -> list[bool]:
    same: list[bool] = []
    compare = functools.partial(_is_same, source, pack)
    with (
        ThreadPoolExecutor(workers, "forebay-pack") as pool,
        Progress("Comparing", len(samples), "samples") as progress,
    ):
        for start in range(0, len(samples), _COMPARED_AT_ONCE):
            part = slice(start, start + _COMPARED_AT_ONCE)
            for is_same in pool.map(compare, samples[part].tolist(), rows[part].tolist()):
                same.append(is_same)
                progress.advance()
    return same


def _is_same(source: Source, pack: Pack, sample: int, row: int) -> bool:
    """Build the sample under its old record's number, which the checksum covers."""
    shard, offset, length = (column.item() for column in pack.extents(np.array([row])))
    has_members, number = not is_tokenized(pack.spec), 0
    try:
        if has_members:
            name = pack.fetch(shard, offset, min(length, _NUMBER_BYTES)).tobytes()
            number = int(name.partition(b".")[0])
        (record,) = build_run(source, number, [sample])
        if not isinstance(record, Record) or record.length != length:
            return False
        if record.checksum_of(*record.pieces) == pack.columns["checksum"].item(row):
            return True
        # Earlier releases wrote the members of some samples in another order.
        return has_members and _members(pack.read(row).data) == _members(
            b"".join(streamed(record.pieces))
        )
    except (BadMediaError, ValueError):  # The old record is damaged, so it is written again.
        return False


def _members(record: bytes | memoryview) -> list[tuple[str, int]]:
    view = memoryview(record)
    found = members_of(view, in_place=False)
    return sorted((suffix, checksum(view[start : start + size])) for suffix, start, size in found)


def records_to_move(pack: Pack, kept: Array) -> Array:
    """Choose places in `kept` to write again, so that wasteful and small shards become empty.

    The work is bounded by the size of the change. A shard may take several updates to empty.
    """
    in_shards = pack.take(KEPT if pack.manifest.root else "length", slice(None))
    shards, lengths = pack.take("shard", kept), in_shards[kept]
    sizes, total = np.array(pack.manifest.shard_bytes), int(in_shards.sum())
    live = np.bincount(shards, lengths, len(sizes))
    allowed = _MOVED_PER_DROPPED * (total - int(lengths.sum()))
    allowed = max(allowed, int(min(_SHARE_MOVED * total, _BYTES_MOVED)))

    live_share = (live + _FRAME_BYTES) / np.maximum(sizes, 1)
    is_wasteful = live_share <= 1 - _DEAD_SHARE
    is_small = (live > 0) & (sizes < sizes.max() // 4) & ~is_wasteful
    if is_small.sum() <= _MOST_SMALL_SHARDS:
        is_small[:] = False
    chosen = np.flatnonzero((is_wasteful | is_small)[shards])
    # The most wasteful shard goes first, and then the smallest.
    urgency = np.where(is_wasteful, live_share, 1 + live)[shards[chosen]]
    chosen = chosen[np.lexsort((shards[chosen], urgency))]
    moved: Array = chosen[np.cumsum(lengths[chosen]) <= allowed]
    return moved
