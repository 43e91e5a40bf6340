"""The order of samples that are grouped by size, for `max_tokens`, `pack_to` and `buckets`.

`size_table` gives an epoch its slots, and `patterns` divides them among units, once. An epoch
permutes the units, and the slots of each pool. Its positions run through the units in turn, and do
not depend on the ranks, so a position resumes on any number of them.
"""

import weakref
from typing import Any

import numpy as np

from forebay._keyed import derive, permute
from forebay._system.arrays import Array
from forebay.loader.sampling.batch_rule import BatchRule
from forebay.loader.sampling.batching import Batching
from forebay.loader.sampling.patterns import Units, bucket_batches, length_batches, packed_rows
from forebay.loader.sampling.size_table import Pieces, SizeTable

VERSION = 1

_UNITS, _POOLS, _TURN = range(3)
_SLICE = 1 << 15
# The caller's epoch, the next, and one that a trainer or a second loop looks at.
_EPOCHS_HELD = 3
_TABLES_A_SAMPLER = 2


def find(edges: Array, values: Array | int) -> Any:
    """The number of the last edge that is at or before each value."""
    # With values of another dtype, numpy would convert all of the edges.
    return edges.searchsorted(np.asarray(values, edges.dtype), "right") - 1


class Grouping:
    """Maps an epoch's positions to pieces. `key` is `None` if they are not shuffled."""

    def __init__(
        self, table: SizeTable, rule: BatchRule, batching: Batching, key: Array | None
    ) -> None:
        self.table, self.rule, self._key = table, rule, key
        histogram, rows, drops = (table.sizes, table.slots), batching.batch_size, batching.drop_last
        self.settings: dict[str, Any] = {"version": VERSION}
        """All that the sequence depends on, besides the settings of `Order`."""
        if rule.pack_to:
            self.units = Units(packed_rows(*histogram, rule.pack_to))
            self.settings |= {"pack_to": rule.pack_to, "overflow": rule.overflow}
        elif rule.max_tokens:
            self.units = Units(length_batches(*histogram, rule.max_tokens))
            self.settings |= {"max_tokens": rule.max_tokens, "overflow": rule.overflow}
        else:
            self.units = Units(bucket_batches(*histogram, rows, drops))
            buckets = list(map(list, rule.buckets or ()))
            self.settings |= {"buckets": buckets, "batch_size": rows, "drop_last": drops}
        self.settings["sizes"] = table.digest
        self.size = self.units.slots
        self.units_a_batch = rows if rule.pack_to else 1
        whole, rest = divmod(self.units.count, self.units_a_batch)
        self.batches = whole + bool(rest and not drops)
        self.largest = self.units.most_slots(self.units_a_batch)
        self.most_tokens = (rule.pack_to or 0) * min(rows, self.units.count)
        if rule.max_tokens:
            counts, slots = self.units.last_slots()
            widths = table.sizes[np.searchsorted(table.slots.cumsum(), slots, "right")]
            self.most_tokens = int((counts * widths).max())
        # Positions that pad the last step run past the end, by a batch for each rank.
        is_narrow = self.size < 2**31 and not batching.pad
        self._dtype = np.dtype(np.int32 if is_narrow else np.int64)
        entries = _EPOCHS_HELD * (self.units.count + _TABLES_A_SAMPLER * self.batches)
        self.nbytes = table.nbytes + self.units.nbytes + entries * self._dtype.itemsize
        self._turn = 0 if key is None else int(derive(key, _TURN)[0])
        self._edges = weakref.WeakValueDictionary[int, Array]()

    def _units_at(self, epoch: int, numbers: Array) -> Array:
        if self._key is None:
            return numbers
        return permute(derive(self._key, _UNITS, epoch), numbers, self.units.count)

    def unit_edges(self, epoch: int) -> Array:
        """The position at which each unit of an epoch starts, and then the epoch's size.

        It is computed once for as long as a sampler holds it.
        """
        if (edges := self._edges.get(epoch)) is None:
            edges = np.zeros(self.units.count + 1, self._dtype)
            for start in range(0, self.units.count, _SLICE):
                numbers = np.arange(start, min(start + _SLICE, self.units.count))
                sizes = self.units.sizes(self._units_at(epoch, numbers))
                edges[start + 1 :][: len(sizes)] = edges[start] + sizes.cumsum()
            self._edges[epoch] = edges
        return edges

    def pieces(self, epoch: int, positions: Array) -> tuple[Pieces, Array]:
        """The pieces at these positions, and each one's offset in its unit."""
        edges = self.unit_edges(epoch)
        numbers = find(edges, positions)
        offsets = positions - edges[numbers]
        starts, lengths, places = self.units.places(self._units_at(epoch, numbers), offsets)
        if self._key is not None:
            at = np.flatnonzero(lengths > 1)  # The smallest pools take the longest to permute.
            keys = derive(self._key, _POOLS, epoch, starts[at])
            places[at] = permute(keys, places[at], lengths[at])
        return self.table.pieces(starts + places, self._turn + epoch), offsets
