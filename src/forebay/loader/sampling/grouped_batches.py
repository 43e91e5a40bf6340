"""Deal the batches of a `Grouping` to the ranks, and lay their samples out."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from forebay._system.arrays import Array
from forebay.loader.sampling.batch_rule import BatchLayout, StepLayouts
from forebay.loader.sampling.batching import Batching
from forebay.loader.sampling.grouping import Grouping, find

# Laying out costs about as much for this many samples as for one.
_LAID_OUT_TOGETHER = 1024


class _Deal(NamedTuple):
    unit_edges: Array
    edges: Array
    """The position at which each batch of any rank starts, and then where the last one stops."""
    firsts: Array
    """How many samples this rank gets before each step, and then in all."""


class Placed(NamedTuple):
    """The pieces at some positions, and each one's offset in its unit."""

    indices: Array
    firsts: Array
    sizes: Array
    offsets: Array

    def part(self, rows: slice) -> "Placed":
        return Placed(*(column[rows] for column in self))


class GroupedBatches:
    """A `BatchSampler` in which the ranks take an epoch's batches in turn.

    If the last step would lack batches, some of the last batches are cut in two. The possible cuts
    have one order of preference, wherever the sampler starts. So a sampler that starts at the end
    of another's step makes the same cuts after it, which is what makes a resumed epoch the same.
    """

    def __init__(self, grouping: Grouping, batching: Batching, epoch: int, start: int) -> None:
        self._grouping, self._batching, self._epoch, self._start = grouping, batching, epoch, start
        self.largest, self.most_tokens = grouping.largest, grouping.most_tokens
        self._laid_out: tuple[range, StepLayouts] | None = None

    @functools.cached_property
    def _deal(self) -> _Deal:
        grouping, batching, ranks = self._grouping, self._batching, self._batching.world_size
        unit_edges, together = grouping.unit_edges(self._epoch), grouping.units_a_batch
        last = min(grouping.batches * together, grouping.units.count)
        whole = np.append(unit_edges[:last:together], unit_edges[last])
        start = min(self._start, int(whole[-1]))
        edges = whole[find(whole, start) :].copy()
        edges[0] = start
        if batching.drop_last:
            edges = edges[: len(edges) - (len(edges) - 1) % ranks]
        elif missing := (1 - len(edges)) % ranks:
            more = (
                edges[-1] + np.resize(np.diff(whole[: missing + 1]), missing).cumsum()
                if batching.pad
                else self._cuts(unit_edges, whole[-len(edges) :], missing)
            )
            edges = np.insert(edges, find(edges, more) + 1, more)
        firsts = np.zeros((len(edges) - 1) // ranks + 1, edges.dtype)
        np.subtract(
            edges[batching.rank + 1 :: ranks], edges[batching.rank : -1 : ranks], firsts[1:]
        )
        return _Deal(unit_edges, edges, np.cumsum(firsts, out=firsts))

    def _cuts(self, unit_edges: Array, edges: Array, missing: int) -> Array:
        """Where to cut the batches between `edges`, to have `missing` more of them.

        A cut between rows is better than one within a packed row. If there are too few samples,
        the remaining cuts are at the end, where they leave empty batches.
        """
        ranks, cuts = self._batching.world_size, set[int]()
        between_rows = (unit_edges.item(at) for at in _halvings(find(unit_edges, edges), ranks))
        for candidates in (between_rows, _halvings(edges, ranks)):
            for cut in candidates:
                if cut > self._start:
                    cuts.add(cut)
                if len(cuts) == missing:
                    return np.array(sorted(cuts))
        return np.array(sorted(cuts) + [edges.item(-1)] * (missing - len(cuts)))

    def __len__(self) -> int:
        if self._start:
            return len(self._deal.firsts) - 1
        full, rest = divmod(self._grouping.batches, self._batching.world_size)
        return full + bool(rest and not self._batching.drop_last)

    @property
    def samples(self) -> int:
        return self.first_sample(len(self))

    def first_sample(self, step: int) -> int:
        return int(self._deal.firsts.item(step))

    def locate(self, sample: int) -> int:
        return int(find(self._deal.firsts, sample))

    def end(self, step: int) -> int:
        end: int = self._deal.edges.item((step + 1) * self._batching.world_size)
        return min(end, self._grouping.size)

    def positions(self, start: int, stop: int) -> Array:
        _, edges, firsts = self._deal
        samples = np.arange(start, min(stop, self.samples))
        steps = find(firsts, samples)
        starts = edges[steps * self._batching.world_size + self._batching.rank]
        positions: Array = samples - firsts[steps] + starts
        return positions

    def place(self, positions: Array) -> Placed:
        pieces, offsets = self._grouping.pieces(self._epoch, positions % self._grouping.size)
        return Placed(*pieces, offsets)

    def layouts(self, steps: range, placed: Placed | None = None) -> StepLayouts:
        """`placed` has the samples of these steps, if the caller has already looked them up."""
        rule = self._grouping.rule
        edges = self._deal.firsts[steps.start : steps.stop + 1].astype(np.int64)
        _, firsts, sizes, offsets = placed or self.place(self.positions(edges[0], edges[-1]))
        edges -= edges[0]
        samples, shapes = np.diff(edges), np.zeros((len(steps), 2), np.int64)
        filled = np.flatnonzero(samples)
        starts_row = offsets == 0 if rule.pack_to else np.ones(len(sizes), bool)
        starts_row[edges[filled]] = True
        rows_before = np.append(0, starts_row.cumsum())
        rows = rows_before[1:] - 1
        counts = np.ones_like(sizes) if rule.buckets else sizes
        before = counts.cumsum() - counts
        if rule.buckets:
            shapes[filled] = np.array(rule.buckets)[sizes[edges[filled]] - 1]
        else:
            shapes[:, 0] = np.diff(rows_before[edges])
            shapes[filled, 1] = rule.pack_to or np.maximum.reduceat(sizes, edges[filled])
        columns = before - before[starts_row][rows]
        rows -= rows_before[edges[:-1]].repeat(samples)
        return StepLayouts(shapes, edges, rows, columns, firsts, counts)

    def layout(self, step: int) -> BatchLayout:
        laid_out = self._laid_out  # Another thread may replace it.
        if laid_out is None or step not in laid_out[0]:
            stop = self.locate(min(self.first_sample(step) + _LAID_OUT_TOGETHER, self.samples))
            steps = range(step, max(stop, step + 1))
            laid_out = self._laid_out = steps, self.layouts(steps)
        return laid_out[1].of_step(step - laid_out[0].start)


def _halvings(edges: Array, most: int) -> Iterator[int]:
    """The points within the last `most` intervals that have any, of those between `edges`.

    First come their middles, from the last one back, then their quarters, and so on.
    """
    wide = np.flatnonzero(np.diff(edges) > 1)[::-1][:most]
    intervals = list(
        zip(edges[wide].tolist(), (edges[wide + 1] - edges[wide]).tolist(), strict=True)
    )
    parts = 2
    while intervals:
        for start, length in intervals:
            offsets = (length * odd // parts for odd in range(parts - 1, 0, -2))
            yield from (start + offset for offset in offsets if offset)
        intervals = [(start, length) for start, length in intervals if length > parts]
        parts *= 2
