"""A pack's blocks: neighbouring records, which `shuffle="blocks"` reads together."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from forebay._keyed import permute
from forebay._system.arrays import Array
from forebay.data.stores.concat import Concat, Part
from forebay.data.stores.sharded import Sharded
from forebay.errors import UsageError


@dataclass(frozen=True)
class Blocks:
    """How many records are read together, and how many are mixed together."""

    records: int
    window: int
    run: int
    """Successive windows take this many neighbouring blocks from each place on the disk."""

    def moved(self, keys: Array, places: Array, samples: int) -> Array:
        """Each place on the disk, once its key has mixed the runs. What is left stays last."""
        numbers, within = np.divmod(places, self.records)
        runs, side_by_side = samples // self.records // self.run, -(-self.window // self.records)
        moved = numbers < runs * self.run
        groups, rest = np.divmod(numbers[moved], side_by_side * self.run)
        steps, lanes = np.divmod(rest, np.minimum(side_by_side, runs - groups * side_by_side))
        numbers[moved] = (
            permute(keys[moved], groups * side_by_side + lanes, runs) * self.run + steps
        )
        found: Array = numbers * self.records + within
        return found


def mixed(keys: Array, places: Array, starts: Array, stops: Array) -> Array:
    """Each place, permuted among those of its window."""
    found, lengths = np.empty_like(places), stops - starts
    for length in np.unique(lengths).tolist():
        at = np.flatnonzero(lengths == length)
        found[at] = starts[at] + permute(keys[at], places[at] - starts[at], length)
    return found


def under_fields(part: Part) -> Part:
    """The same samples, without what `with_field` has added."""
    store, rows = part
    while isinstance(store, Concat) and store.attached:
        ((store, own),) = store.parts
        rows = rows if own is None else own if rows is None else own[rows]
    return Part(store, rows)


def _pack_of(part: Part | None) -> tuple[Sharded, Array | None]:
    store, rows = under_fields(part) if part else (None, None)
    if not isinstance(store, Sharded):
        which = f", and the data {store.origin} is none" if store else ""
        raise UsageError(
            f'shuffle="blocks" needs a pack{which}. Pack the data, or pass shuffle=True.'
        )
    return store, rows


def block_sizes(part: Part | None) -> tuple[int, int, int]:
    """The records of a block, the blocks of a window, and those of a run."""
    store, rows = _pack_of(part)
    records = min(store.manifest.block_records, Part(store, rows).size)
    return records, store.manifest.window_blocks, store.manifest.run_blocks


def disk_order(part: Part | None) -> tuple[Callable[[Array], Array], int]:
    """What gives the samples at places in the order of the shards, and the memory that it holds."""
    store, rows = _pack_of(part)
    if rows is None:
        return store.stored, 0
    files, offsets, _ = store.extents(rows)
    return np.lexsort((offsets, files)).take, rows.nbytes
