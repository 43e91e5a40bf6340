"""Divide an epoch's slots among batches or rows, from the histogram of their sizes alone.

A *pool* is a range of slots that may take each other's place, and a *unit* is a batch, or a row
under `pack_to`. A *pattern* says how many slots a unit takes from which pools, and how many units
are like that. The patterns are the same in every epoch, so the number of batches is too.

docs/formats.md specifies them. Saved states rely on it, so a change needs a new version.
"""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from forebay._system.arrays import Array

# A pool's lengths lie within this part of its longest, so padding takes about half of that. Short
# samples have the tolerance of the mean, since they would otherwise fill few of their batches.
_TOLERANCE = 18
_PAIRS_TRIED = 128


class Pattern(NamedTuple):
    repeats: int
    takes: list[tuple[range, int]]
    """Each pool, and the number of its slots in a unit."""


def _pools(sizes: Array, slots: Array) -> dict[int, range]:
    """The slots of each size that has any."""
    columns = sizes.tolist(), slots.tolist(), slots.cumsum().tolist()
    return {size: range(stop - n, stop) for size, n, stop in zip(*columns, strict=True) if n}


def bucket_batches(sizes: Array, slots: Array, rows: int, drop_last: bool) -> Iterator[Pattern]:
    """Each bucket's full batches, and then its short one."""
    for pool in _pools(sizes, slots).values():
        full, rest = divmod(len(pool), rows)
        if full:
            yield Pattern(full, [(pool, rows)])
        if rest and not drop_last:
            yield Pattern(1, [(pool, rest)])


def length_batches(sizes: Array, slots: Array, max_tokens: int) -> Iterator[Pattern]:
    """Batches of similar lengths, from the longest down."""
    lengths, edges = sizes.tolist(), [0, *slots.cumsum().tolist()]
    mean = int(sizes @ slots) // edges[-1]

    def below(stop: int) -> tuple[int, int]:
        """The longest of the slots before `stop`, and the first slot that is similar to it."""
        longest = lengths[bisect.bisect_left(edges, stop) - 1]
        shortest = longest - max(longest, mean) // _TOLERANCE
        return longest, edges[bisect.bisect_left(lengths, shortest)]

    stop = edges[-1]
    while stop:
        longest, start = below(stop)
        rows = max_tokens // longest
        full, rest = divmod(stop - start, rows)
        # What fills no batch joins the next pool, if both pools then have company to vary.
        if full > 1 and rest and below(start + rest)[1] < start:
            start += rest
        pool, stop = range(start, stop), start
        batches = -(-len(pool) // rows)
        fewest, larger = divmod(len(pool), batches)
        if larger:
            yield Pattern(larger, [(pool, fewest + 1)])
        yield Pattern(batches - larger, [(pool, fewest)])


def packed_rows(sizes: Array, slots: Array, width: int) -> Iterator[Pattern]:
    """Rows of whole samples. Each is repeated for as long as its lengths last."""
    pools = _pools(sizes, slots)
    left = {length: len(pool) for length, pool in pools.items()}
    lengths = list(left)
    while lengths:
        row = _fill_row(lengths, left, width)
        repeats = min(left[length] // n for length, n in row.items())
        for length, n in row.items():
            left[length] -= repeats * n
            if not left[length]:
                del lengths[bisect.bisect_left(lengths, length)]
        yield Pattern(repeats, [(pools[length], n) for length, n in row.items()])


def _fill_row(lengths: list[int], left: dict[int, int], room: int) -> Counter[int]:
    """Take the longest samples that fit, but end with two that fill the row if there are any.

    Best fit alone uses up the short samples early, and then leaves a gap in each later row.
    """
    row, at = Counter[int](), len(lengths)
    while at := bisect.bisect_right(lengths, room, 0, at):
        length = lengths[at - 1]
        if not (spare := left[length] - row[length]):
            at -= 1
            continue
        if row and length < room <= 2 * length:
            for first in reversed(lengths[max(at - _PAIRS_TRIED, 0) : at]):
                if (second := room - first) > first:
                    break
                if left.get(second, 0) - row[second] > (first == second):
                    row.update((first, second))
                    return row
        taken = min(spare, max(room // length - 1, 1))
        row[length] += taken
        room -= taken * length
    return row


class Units:
    """All patterns as arrays. Units are numbered through the patterns in turn."""

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        repeats, sizes, takes, used = [], [], [], Counter[int]()
        for pattern in patterns:
            repeats.append(pattern.repeats)
            sizes.append(sum(n for _, n in pattern.takes))
            for pool, n in pattern.takes:
                takes.append((pool.start, len(pool), used[pool.start], n))
                used[pool.start] += n * pattern.repeats
        self._repeats, self._sizes = np.array([repeats, sizes], np.int64)
        self._takes = np.array(takes, np.int64).reshape(-1, 4)
        self._unit_edges, self._pattern_edges, self._take_edges = (
            np.append(0, counts.cumsum())
            for counts in (self._repeats, self._sizes, self._takes[:, 3])
        )
        self.count, self.slots = int(self._unit_edges[-1]), int(self._repeats @ self._sizes)
        self.nbytes = 4 * self._sizes.nbytes + self._takes.nbytes + self._take_edges.nbytes

    def sizes(self, units: Array) -> Array:
        """The number of slots in each unit."""
        sizes: Array = self._sizes[np.searchsorted(self._unit_edges, units, "right") - 1]
        return sizes

    def most_slots(self, units: int) -> int:
        """The most slots that so many units have together."""
        order = np.argsort(-self._sizes)
        taken = np.diff(np.minimum(self._repeats[order].cumsum(), units), prepend=0)
        return int(taken @ self._sizes[order])

    def last_slots(self) -> tuple[Array, Array]:
        """For each pool that a pattern takes from: how many slots, and the pool's last slot."""
        starts, lengths, _, counts = self._takes.T
        return counts, starts + lengths - 1

    def places(self, units: Array, offsets: Array) -> tuple[Array, Array, Array]:
        """For offsets in units: their pool's first slot, its length, and their place in it."""
        patterns = np.searchsorted(self._unit_edges, units, "right") - 1
        offsets = self._pattern_edges[patterns] + offsets
        takes = np.searchsorted(self._take_edges, offsets, "right") - 1
        starts, lengths, used, counts = self._takes[takes].T
        places = used + (units - self._unit_edges[patterns]) * counts
        return starts, lengths, places + offsets - self._take_edges[takes]
