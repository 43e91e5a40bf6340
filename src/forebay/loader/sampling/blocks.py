"""A pack's blocks: neighbouring records, which `shuffle="blocks"` reads together."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from forebay._keyed import permute
from forebay._system.arrays import Array
from forebay.data.stores.concat import Concat, Part
from forebay.data.stores.pack import Pack
from forebay.data.stores.sharded import Sharded
from forebay.errors import UsageError


@dataclass(frozen=True)
class BlockShuffle:
    """How many records are read together, and how many are mixed together."""

    records: int
    window: int
    run: int
    """Successive windows take this many neighbouring blocks from each region of the disk."""

    def moved(self, keys: Array, offsets: Array, samples: int) -> Array:
        """Shuffle the runs of blocks, and return where each offset lands. The remainder stays
        last."""
        numbers, within = np.divmod(offsets, self.records)
        runs, side_by_side = samples // self.records // self.run, -(-self.window // self.records)
        moved = numbers < runs * self.run
        groups, rest = np.divmod(numbers[moved], side_by_side * self.run)
        steps, lanes = np.divmod(rest, np.minimum(side_by_side, runs - groups * side_by_side))
        new_runs = permute(keys[moved], groups * side_by_side + lanes, runs)
        numbers[moved] = new_runs * self.run + steps
        shuffled: Array = numbers * self.records + within
        return shuffled


def shuffle_in_windows(keys: Array, offsets: Array, starts: Array, stops: Array) -> Array:
    """Permute each offset among those of its window."""
    shuffled, lengths = np.empty_like(offsets), stops - starts
    for length in np.unique(lengths).tolist():
        at = np.flatnonzero(lengths == length)
        shuffled[at] = starts[at] + permute(keys[at], offsets[at] - starts[at], length)
    return shuffled


def under_fields(part: Part) -> Part:
    """The same samples, without what `with_field` has added."""
    store, rows = part
    while isinstance(store, Concat) and store.attached:
        ((store, inner),) = store.parts
        rows = rows if inner is None else inner if rows is None else inner[rows]
    return Part(store, rows)


def _pack_of(part: Part | None) -> tuple[Sharded, Array | None]:
    store, rows = under_fields(part) if part else (None, None)
    if not isinstance(store, Sharded):
        which = f", and the data {store.origin} is not one" if store else ""
        raise UsageError(
            f'shuffle="blocks" needs a pack{which}. Pack the data, or pass shuffle=True.'
        )
    return store, rows


def block_sizes(part: Part | None) -> tuple[int, int, int]:
    """Return the records in a block, the blocks in a window, and the blocks in a run."""
    store, rows = _pack_of(part)
    records = min(store.manifest.block_records, Part(store, rows).size)
    return records, store.manifest.window_blocks, store.manifest.run_blocks


def disk_order(part: Part | None) -> tuple[Callable[[Array], Array], int]:
    """Return a function from offsets in disk order to samples, and the bytes that it holds."""
    store, rows = _pack_of(part)
    if rows is None:
        return store.stored, 0
    if isinstance(store, Pack) and store.manifest.generation:
        # The records that an update wrote lie together, and only `stored` mixes them with the rest.
        places = np.empty_like(stored := store.columns["stored"])
        places[stored] = np.arange(len(stored), dtype=stored.dtype)
        return np.argsort(places[rows], kind="stable").take, rows.nbytes
    files, offsets, _ = store.extents(rows)
    return np.lexsort((offsets, files)).take, rows.nbytes
