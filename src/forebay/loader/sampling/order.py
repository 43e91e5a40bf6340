"""Which sample stands at each position of an epoch: a pure function of seed, epoch and position.

docs/formats.md specifies it. Saved states rely on it, so a change needs a new `VERSION`.
"""

import weakref
from typing import Any

import numpy as np

from forebay._keyed import derive, expect_permutations, permute, uniform
from forebay._system.arrays import Array
from forebay._system.options import check_int, choice
from forebay.data.dataset import Dataset
from forebay.errors import UsageError
from forebay.loader.sampling.batch_rule import BatchRule
from forebay.loader.sampling.batching import Batching, BatchSampler, Split
from forebay.loader.sampling.blocks import BlockShuffle, block_sizes, disk_order, shuffle_in_windows
from forebay.loader.sampling.grouped_batches import GroupedBatches
from forebay.loader.sampling.grouping import Grouping
from forebay.loader.sampling.mixture import BILLION, Mixture, Piece, billionths, pieces_of
from forebay.loader.sampling.row_groups import RowGroups, has_row_groups
from forebay.loader.sampling.sample_weights import SampleWeights, weight_bytes
from forebay.loader.sampling.size_table import SizeTable

VERSION = 1

_SHUFFLE, _AUGMENT, _WEIGHTED, _WINDOW, _PARTS, _TURN, _GROUPING = range(7)
_IN_BLOCKS = "blocks", "rank_blocks"
_PLAIN, _ONE_BY_ONE = BatchRule(), Batching(1, 0, 1, drop_last=False, pad=False)


class Order:
    """Epochs are consecutive parts of one stream: one pass over the data after another.

    So with an `epoch_size`, every sample is still seen once before any is seen twice. With
    `repeats`, each sample of the stream takes that many positions in a row. With a `mix`, the
    stream is merged from one for each part. If the `rule` groups samples by size, a `Grouping`
    takes the place of the stream.
    """

    def __init__(
        self,
        samples: int,
        data: Dataset | None,
        *,
        shuffle: bool | str,
        seed: int,
        weights: Any,
        epoch_size: int | None,
        repeats: int = 1,
        mix: Any = None,
        rule: BatchRule = _PLAIN,
        batching: Batching = _ONE_BY_ONE,
    ) -> None:
        self.rule = rule
        self.samples, self.rows = samples, data._rows if data else None
        """For a subset, each sample's number in the store."""
        shuffle = choice(
            "shuffle", False if shuffle is None else shuffle, [False, True, *_IN_BLOCKS]
        )
        self.shuffle = shuffle if isinstance(shuffle, str) else bool(shuffle)
        self.seed = check_int("seed", seed, 0, 2**64 - 1)
        self.size = samples if epoch_size is None else check_int("epoch_size", epoch_size, 1, 2**48)
        self.repeats = check_int("repeats", repeats, 1, 2**16)
        if shuffle:
            expect_permutations()
        self._root = derive(0, self.seed)
        in_blocks, self.splits = shuffle in _IN_BLOCKS, shuffle == "rank_blocks"
        if rule.grouped_by:
            _check_can_group(rule, data, shuffle, weights, epoch_size, repeats, mix)
        if weights is not None and (in_blocks or mix is not None):
            conflict = f'shuffle="{shuffle}"' if in_blocks else "mix="
            raise UsageError(f"weights draw samples one by one, so they cannot go with {conflict}.")
        if self.splits and repeats > 1:
            raise UsageError('repeats go to different ranks, so use shuffle="blocks" with them.')
        self._split, self._kept_split = Split(1, 1), dict[int, Split]()
        self.is_weighted, self._to_weigh = weights is not None, (weights, samples, data)
        self._weights: SampleWeights | None = None
        self.nbytes = 0 if self.rows is None else self.rows.nbytes
        self.nbytes += weight_bytes(*self._to_weigh) if self.is_weighted else 0

        part, has_turns = data._part if data else None, in_blocks or mix is not None
        pieces = pieces_of(Piece(part, 0)) if part and has_turns else []
        shares = None if mix is None else billionths(mix, pieces)
        self.mix = [share / BILLION for share in shares] if shares else None
        self.blocks: BlockShuffle | None = None
        self._mixture: Mixture | None = None
        self.grouping: Grouping | None = None
        self._samplers = weakref.WeakValueDictionary[tuple[Batching, int, int], GroupedBatches]()
        self.row_groups = RowGroups(part) if part and has_row_groups(part) else None
        self.by_row_groups = bool(self.row_groups and in_blocks and mix is None)
        if self.row_groups:
            option = "weights" if self.is_weighted else "mix" if shares else rule.grouped_by
            self.row_groups.check(self.shuffle, option)
            self.nbytes += self.row_groups.table_bytes
        if self.by_row_groups:
            return
        if rule.grouped_by and data and part:
            size = None if epoch_size is None else self.size
            table = SizeTable(data, rule, pieces or [Piece(part, 0)], shares or [1], size)
            key = derive(self._root, _GROUPING) if self.shuffle else None
            self.grouping = Grouping(table, rule, batching, key)
            self.size, self.nbytes = self.grouping.size, self.nbytes + self.grouping.nbytes
        elif pieces:
            self._mixture = Mixture(
                pieces, shares, derive(self._root, _PARTS), "blocks" if in_blocks else self.shuffle
            )
            self.blocks = self._mixture.blocks
            self.nbytes += self._mixture.nbytes
        elif in_blocks:
            records, window_blocks, run = block_sizes(part)
            self.blocks = BlockShuffle(records, min(records * window_blocks, samples), run)
            self._stored, nbytes = disk_order(part)
            self.nbytes += nbytes

    def weigh(self) -> None:
        """Build the table of weights or of sizes, if any. Call this after `nbytes` is reserved."""
        if self.grouping:
            self.grouping.table.sort()
        if self.is_weighted and not self._weights:
            self._weights = SampleWeights(*self._to_weigh)

    def sampler(self, batching: Batching, epoch: int = 0, start: int = 0) -> BatchSampler:
        """One rank's batches of an epoch, from position `start` on."""
        if not self.grouping:
            return batching.sampler(self.size, epoch, start)
        # The loop, the pipeline and a trainer each ask, and share the sampler's tables.
        sampler = GroupedBatches(self.grouping, batching, epoch, start)
        return self._samplers.setdefault((batching, epoch, start), sampler)

    def split(self, epoch: int) -> Split:
        return self._kept_split.get(epoch, self._split)

    def set_split(self, split: tuple[int, int], epoch: int | None = None) -> None:
        """Set the split of one epoch that began with it, or else that of all other epochs."""
        if epoch is None:
            self._split = Split(*split)
        else:
            self._kept_split = {epoch: Split(*split)}

    def settings(self) -> dict[str, Any]:
        """All that the sequence depends on, besides the data."""
        return {
            "order_version": VERSION,
            "seed": self.seed,
            "shuffle": self.shuffle,
            "weights": self._weights and self._weights.digest,
            "epoch_size": self.size,
            "repeats": self.repeats,
            "mix": self.mix,
        } | ({"grouping": self.grouping.settings} if self.grouping else {})

    def keys(self, epoch: int, positions: Array) -> Array:
        """The key from which each position's augmentation is drawn."""
        return derive(self._root, _AUGMENT, epoch, positions, 0)

    def indices(self, epoch: int, positions: Array) -> Array:
        if self.grouping:
            return self.grouping.pieces(epoch, positions)[0].indices
        if self._weights:
            # A repeat takes the draw of its first position, which may be in an earlier epoch.
            repeat = (epoch * self.size % self.repeats + positions) % self.repeats
            back, firsts = np.divmod(positions - repeat, self.size)
            draws = uniform(derive(self._root, _WEIGHTED, epoch + back, firsts), 1)[:, 0]
            return self._weights.samples(draws)
        first_pass, passes, in_pass, windows = self._locate(epoch, positions)
        if self._mixture:
            # The stream starts again where its counts would overflow.
            firsts = (passes + first_pass % (2**62 // self.samples)) * self.samples
            windows = None if windows is None else firsts + windows
            return self._mixture.stream.indices(firsts + in_pass, windows)
        if not self.shuffle:
            return in_pass
        passes += first_pass
        if self.row_groups and self.by_row_groups:
            return self.row_groups.indices(derive(self._root, _SHUFFLE, passes), in_pass)
        if self.blocks is None or windows is None:
            return permute(derive(self._root, _SHUFFLE, passes), in_pass, self.samples)
        # Shuffle the samples within each window, then the runs of blocks.
        keys = derive(self._root, _WINDOW, passes, in_pass // self.blocks.window)
        in_pass = shuffle_in_windows(keys, in_pass, *windows)
        keys = derive(self._root, _SHUFFLE, passes)
        return self._stored(self.blocks.moved(keys, in_pass, self.samples))

    def _locate(self, epoch: int, positions: Array) -> tuple[int, Array, Array, Array | None]:
        """The epoch's first pass, and for each position: its pass after that one, its offset in the
        pass, and in blocks where its window starts and stops there, as 2×N."""
        chosen_before, begun = divmod(epoch * self.size, self.repeats)
        first_pass, start = divmod(chosen_before, self.samples)
        positions, reach = (
            self._deal_to_ranks(epoch, positions) if self.splits else (positions, None)
        )
        passes, in_pass = np.divmod(start + (begun + positions) // self.repeats, self.samples)
        if not self.blocks:
            return first_pass, passes, in_pass, None
        starts = in_pass - in_pass % self.blocks.window
        windows = np.minimum([starts, starts + self.blocks.window], self.samples)
        if reach is not None:
            windows = np.clip(windows, *(in_pass + reach))
        return first_pass, passes, in_pass, windows

    def _deal_to_ranks(self, epoch: int, positions: Array) -> tuple[Array, Array]:
        """Give each rank one stretch of the epoch, from a random start and round its end.

        Returns where the positions lie then, and as 2×N how far their stretch goes to each side.
        """
        starts, offsets, lengths = self.split(epoch).stretches(positions, self.size)
        turn = int(derive(self._root, _TURN, epoch)[0]) % self.size
        moved = (starts + offsets + turn) % self.size
        before, after = np.minimum(offsets, moved), np.minimum(lengths - offsets, self.size - moved)
        return moved, np.array([-before, after])

    def in_same_windows(self, epoch: int, positions: Array, windows: int) -> Array:
        """The positions, as far as they stay in the first one's group of so many windows."""
        assert self.blocks is not None
        _, passes, in_pass, _ = self._locate(epoch, positions % self.size)
        groups = in_pass // (windows * self.blocks.window)
        leaves = (passes != passes[0]) | (groups != groups[0])
        return positions[: leaves.argmax()] if leaves.any() else positions


def _check_can_group(
    rule: BatchRule,
    data: Dataset | None,
    shuffle: bool | str,
    weights: Any,
    epoch_size: int | None,
    repeats: int,
    mix: Any,
) -> None:
    name = rule.grouped_by
    if data is None:
        raise UsageError(
            f"{name}= needs every sample's size in advance, which only a pack's index has.\n"
            "Pack the data with fb.pack, and load the pack."
        )
    if shuffle in _IN_BLOCKS:
        raise UsageError(
            f"{name}= takes the samples of a batch from all over the data, so it cannot go with "
            f'shuffle="{shuffle}".\nPass shuffle=True.'
        )
    given = {"weights": weights is not None, "repeats": repeats > 1}
    remedy = "Use mix= on an fb.concat, or a subset that lists some samples several times."
    if rule.buckets:
        given |= {"mix": mix is not None, "epoch_size": epoch_size is not None}
        remedy = "Load a subset instead, which may list a sample several times."
    if conflict := next((option for option, is_given in given.items() if is_given), None):
        raise UsageError(
            f"{name}= cannot go with {conflict}=, since the number of batches would differ from "
            f"epoch to epoch.\n{remedy}"
        )
