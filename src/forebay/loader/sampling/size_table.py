"""A dataset's samples sorted by size, and the slots that they fill in an epoch.

A *size* is a number of tokens, or one more than the number of an image's bucket. A *piece* is a
sample, or one of the parts that `overflow="split"` makes of it. An epoch has a fixed list of
*slots*, sorted by size, from which its batches are formed. Usually slot i holds the i-th piece.

With `mix` or `epoch_size`, a part of n pieces has q slots. Its slot j then holds its piece
(j × n + u) div q, where u moves on by q in each epoch, modulo n. So every piece has its turn
equally often, while a slot only ever holds pieces of almost one size. The slot's size is the
largest of them.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from forebay._system.arrays import Array
from forebay._system.jit import leaf
from forebay._system.terminal import count
from forebay.data.dataset import Dataset
from forebay.data.stores.sizes import picture_sizes
from forebay.data.stores.token_fields import TokenFields, has_tokens
from forebay.errors import UsageError
from forebay.loader.sampling.batch_rule import BatchRule
from forebay.loader.sampling.mixture import Piece
from forebay.transforms._buckets import nearest_bucket

_SLICE = 1 << 15
_MOST_SLOTS = 2**31


class Pieces(NamedTuple):
    """For each piece, its sample's index in the dataset, its first token and its size."""

    indices: Array
    firsts: Array
    sizes: Array


class SizeTable:
    """Counts the sizes when it is made. `sort` then makes the table, which takes `nbytes`."""

    def __init__(
        self,
        data: Dataset,
        rule: BatchRule,
        parts: list[Piece],
        shares: list[int],
        epoch_size: int | None,
    ) -> None:
        self._rule, self._parts, self._samples = rule, parts, len(data)
        self._limit = rule.token_limit or len(rule.buckets or ())
        self._sizes_of, self.nbytes = _size_reader(data, rule)
        self._most_cuts, self.too_long, self.empty = 0, 0, 0
        histograms = self._count()
        self.sizes = np.unique(np.concatenate([np.flatnonzero(each) for each in histograms]))
        """The sizes that occur, in rising order."""
        counts = np.zeros((len(parts), len(self.sizes)), np.int64)
        for row, histogram in zip(counts, histograms, strict=True):
            sizes = self.sizes[self.sizes < len(histogram)]
            row[: len(sizes)] = histogram[sizes]
        self._piece_edges = np.append(0, counts.cumsum())
        self._pieces = counts.sum(axis=1)
        self._quotas = _quotas(self._pieces, shares, epoch_size)
        # A cell is the slots of one size and one part. Cells are in the order of their sizes.
        up_to = counts.cumsum(axis=1) * self._quotas[:, None] // self._pieces.clip(1)[:, None]
        cells = np.diff(up_to, axis=1, prepend=0)
        self._cell_edges, self._cell_firsts = (
            np.append(0, cells.T.cumsum()),
            (up_to - cells).T.ravel(),
        )
        self.slots = cells.sum(axis=0)
        """How many slots have each of the `sizes`."""
        self._types = np.min_scalar_type(self._samples), np.min_scalar_type(self._most_cuts)
        self._numbered = int(self._pieces.sum()) if self._most_cuts else 0
        self.nbytes += int(self._pieces.sum()) * self._types[0].itemsize + 3 * counts.nbytes
        self.nbytes += self._numbered * self._types[1].itemsize
        self.nbytes += sum(p.indices.nbytes * 2 for p in parts if not isinstance(p.indices, int))
        self._sorted: tuple[Array, Array] | None = None

    def _slices(self, part: Piece) -> Iterator[tuple[Array, Array]]:
        for start in range(0, part.part.size, _SLICE):
            indices = part.take(np.arange(start, min(start + _SLICE, part.part.size)))
            yield indices, self._sizes_of(indices).astype("<i8")

    def _cut(self, sizes: Array) -> tuple[Array, Array]:
        """How many full pieces come before each sample's last, and the size of the last one.

        That size is 0 for a sample that is left out.
        """
        cuts, overflow = np.zeros_like(sizes), self._rule.overflow
        if len(long := np.flatnonzero(sizes > self._limit)):
            sizes = sizes.copy()
            if overflow == "split":
                cuts[long] = (sizes[long] - 1) // self._limit
                sizes[long] -= cuts[long] * self._limit
            else:
                sizes[long] = self._limit if overflow == "truncate" else 0
        return cuts, sizes

    def _count(self) -> list[Array]:
        """Return each part's histogram of sizes, or raise for samples that fit no batch."""
        histograms, state, longest = [], xxhash.xxh3_64(), (0, 0)
        for part in self._parts:
            histogram = np.zeros(1, np.int64)
            for indices, sizes in self._slices(part):
                state.update(sizes.data)
                self.too_long += int(np.count_nonzero(sizes > self._limit))
                self.empty += len(sizes) - int(np.count_nonzero(sizes))
                longest = max(longest, (int(sizes.max()), int(indices[sizes.argmax()])))
                cuts, last = self._cut(sizes)
                if (more := min(longest[0], self._limit) + 1 - len(histogram)) > 0:
                    histogram = np.pad(histogram, (0, more))
                histogram += np.bincount(last, minlength=len(histogram))
                histogram[-1] += cuts.sum()
                self._most_cuts = max(self._most_cuts, int(cuts.max()))
            histogram[0] = 0
            histograms.append(histogram)
        self.digest = state.hexdigest()
        self._check(*longest)
        return histograms

    def _check(self, longest: int, index: int) -> None:
        rule, of_all = self._rule, f"of the {count(self._samples, 'sample')}"
        if self.too_long and rule.overflow == "raise":
            raise UsageError(
                f"{self.too_long:,} {of_all} {'is' if self.too_long == 1 else 'are'} longer than "
                f"{rule.grouped_by}={self._limit}. The longest is sample {index}, with {longest:,} "
                f'tokens.\nRaise {rule.grouped_by}, or pass overflow="truncate", "split" or "skip".'
            )
        if self.empty and rule.overflow != "skip":
            raise UsageError(
                f"{self.empty:,} {of_all} {'is' if self.empty == 1 else 'are'} empty, and a model "
                "cannot take a sample with no tokens.\nLoad data.subset(data.sizes > 0), or pass "
                'overflow="skip".'
            )
        if rule.overflow == "skip" and self.too_long + self.empty == self._samples:
            raise UsageError(
                f'overflow="skip" leaves none {of_all}: each is empty or longer than '
                f'{rule.grouped_by}={self._limit}.\nRaise {rule.grouped_by}, or pass "split".'
            )

    def sort(self) -> tuple[Array, Array]:
        """Each piece's sample, and its number within the sample if any sample has several."""
        if self._sorted is None:
            indices = np.empty(self._piece_edges[-1], self._types[0])
            numbers = np.empty(self._numbered, self._types[1])
            cursors = np.empty(self.sizes[-1] + 1, np.int64)
            starts = self._piece_edges[:-1].reshape(len(self._parts), -1)
            for part, part_starts in zip(self._parts, starts, strict=True):
                cursors[self.sizes] = part_starts
                for some, sizes in self._slices(part):
                    _place(some, *self._cut(sizes), cursors, indices, numbers)
            self._sorted = indices, numbers
        return self._sorted

    def pieces(self, slots: Array, turn: int) -> Pieces:
        """The pieces that these slots hold. `turn` grows by one with each epoch."""
        indices, numbers = self.sort()
        cells = np.searchsorted(self._cell_edges, slots, "right") - 1
        parts, in_part = cells % len(self._parts), self._cell_firsts[cells] + slots
        in_part -= self._cell_edges[cells]
        pairs = zip(self._quotas.tolist(), self._pieces.tolist(), strict=True)
        shifts = np.array([turn * quota % max(pieces, 1) for quota, pieces in pairs])
        at = (in_part * self._pieces[parts] + shifts[parts]) // self._quotas[parts]
        at += self._piece_edges[parts * len(self.sizes)]
        sizes = self.sizes[(np.searchsorted(self._piece_edges, at, "right") - 1) % len(self.sizes)]
        firsts = numbers[at].astype(np.int64) * self._limit if len(numbers) else np.zeros_like(at)
        return Pieces(indices[at].astype(np.int64), firsts, sizes)


def _size_reader(data: Dataset, rule: BatchRule) -> tuple[Callable[[Array], Array], int]:
    """Return a function from a dataset's indices to sizes, and the bytes that it holds."""
    store, rows = data._part
    if rule.buckets:
        sizes = np.empty(len(data), np.min_scalar_type(len(rule.buckets)))
        for start in range(0, len(sizes), _SLICE):
            part = slice(start, min(start + _SLICE, len(sizes)))
            pictures = picture_sizes(store, part if rows is None else rows[part])
            sizes[part] = nearest_bucket(pictures, rule.buckets) + 1
        return sizes.take, sizes.nbytes
    if not has_tokens(store.spec):
        raise UsageError(
            f"{rule.grouped_by}= needs samples with a field input_ids, and those {store.origin} "
            f"have {', '.join(field.name for field in store.spec.fields)}.\nPack text with "
            "tokenizer=, or pack dicts that have input_ids."
        )
    lengths = TokenFields(store).lengths
    return lambda indices: lengths(indices if rows is None else rows[indices]), 0


def _quotas(pieces: Array, shares: list[int], epoch_size: int | None) -> Array:
    """Divide an epoch's slots among the parts, by largest remainder."""
    size, total = epoch_size or int(pieces.sum()), sum(shares)
    if max(size, pieces.sum()) > _MOST_SLOTS:
        raise UsageError(
            f"Samples that are grouped by size can number at most {_MOST_SLOTS:,}, in the data and "
            "in an epoch.\nUse a subset, or a smaller epoch_size."
        )
    quotas = [size * share // total for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda part: -(size * shares[part] % total))
    for part in by_remainder[: size - sum(quotas)]:
        quotas[part] += 1
    for part, share in enumerate(shares):
        if share and not pieces[part]:
            raise UsageError(
                f'mix gives a share to part {part}, of which overflow="skip" leaves no sample.\n'
                "Give it 0."
            )
        if share and not quotas[part]:
            raise UsageError(
                f"mix gives part {part} less than one of an epoch's {count(size, 'sample')}.\n"
                "Give it a larger share or 0, or pass a larger epoch_size."
            )
    return np.array(quotas)


@leaf
def _place(
    samples: Array, cuts: Array, last: Array, cursors: Array, indices: Array, numbers: Array
) -> None:
    """The second pass of a counting sort. A full piece has the largest size that there is."""
    for at in range(len(samples)):
        for number in range(cuts[at] + 1 if last[at] else 0):
            size = last[at] if number == cuts[at] else len(cursors) - 1
            indices[cursors[size]] = samples[at]
            if len(numbers):
                numbers[cursors[size]] = number
            cursors[size] += 1
