"""Which sample stands at each position of an epoch: a pure function of seed, epoch and position.

docs/formats.md specifies it. Saved states rely on it, so a change needs a new `VERSION`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._keyed import derive, permute, uniform
from forebay._system.arrays import Array
from forebay._system.options import choice, whole
from forebay.data.dataset import Dataset
from forebay.data.format.manifest import digest
from forebay.data.stores.sharded import Sharded
from forebay.errors import UsageError

VERSION = 1

_SHUFFLE, _AUGMENT, _WEIGHTED, _WINDOW = range(4)


@dataclass(frozen=True, eq=False)
class Blocks:
    """A pack's records in the order of its shards, and how many are read and mixed together."""

    stored: Callable[[Array], Array]
    records: int
    window: int
    run: int
    """Successive windows take this many neighbouring blocks from each place on the disk."""


class Order:
    """Epochs are consecutive parts of one stream: one pass over the data after another.

    So with an `epoch_size`, every sample is still seen once before any is seen twice. With
    `repeats`, each sample of the stream takes that many positions in a row.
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
    ) -> None:
        self.samples, self.rows = samples, data._rows if data else None
        """For a subset, each sample's number in the store."""
        shuffle = choice(
            "shuffle", bool(shuffle) if shuffle is None else shuffle, [False, True, "blocks"]
        )
        self.shuffle = shuffle if isinstance(shuffle, str) else bool(shuffle)
        self.seed = whole("seed", seed, 0, 2**64 - 1)
        self.size = samples if epoch_size is None else whole("epoch_size", epoch_size, 1, 2**48)
        self.repeats = whole("repeats", repeats, 1, 2**16)
        self._root = derive(0, self.seed)
        self.blocks = _blocks(data, weights) if shuffle == "blocks" else None
        self._cumulative = None if weights is None else _cumulative(weights, samples, data)

    @property
    def nbytes(self) -> int:
        subset = 0 if self.rows is None else self.rows.nbytes * (2 if self.blocks else 1)
        return subset + (0 if self._cumulative is None else self._cumulative.nbytes)

    @property
    def is_weighted(self) -> bool:
        return self._cumulative is not None

    def settings(self) -> dict[str, Any]:
        """All that the sequence depends on, besides the data."""
        return {
            "order_version": VERSION,
            "seed": self.seed,
            "shuffle": self.shuffle,
            "weights": None if self._cumulative is None else digest(self._cumulative),
            "epoch_size": self.size,
            "repeats": self.repeats,
        }

    def keys(self, epoch: int, positions: Array) -> Array:
        """The key from which each position's augmentation is drawn."""
        return derive(self._root, _AUGMENT, epoch, positions, 0)

    def indices(self, epoch: int, positions: Array) -> Array:
        chosen_before, begun = divmod(epoch * self.size, self.repeats)
        chosen, repeat = np.divmod(begun + positions, self.repeats)
        if self._cumulative is not None:
            # A repeat takes the draw of its first position, which may be in an earlier epoch.
            back, firsts = np.divmod(positions - repeat, self.size)
            draws = uniform(derive(self._root, _WEIGHTED, epoch + back, firsts), 1)[:, 0]
            return np.searchsorted(self._cumulative, draws, "right")
        first_pass, start = divmod(chosen_before, self.samples)
        passes, places = np.divmod(start + chosen, self.samples)
        if not self.shuffle:
            return places
        passes += first_pass
        if self.blocks:
            return self._in_blocks(self.blocks, passes, places)
        return permute(derive(self._root, _SHUFFLE, passes), places, self.samples)

    def _in_blocks(self, blocks: Blocks, passes: Array, places: Array) -> Array:
        """Mix the places within each window, then the runs of blocks. What is left stays last."""
        windows, within = np.divmod(places, blocks.window)
        whole_windows, short_window = divmod(self.samples, blocks.window)
        keys = derive(self._root, _WINDOW, passes, windows)
        is_whole = windows < whole_windows
        for chosen, size in ((is_whole, blocks.window), (~is_whole, short_window)):
            within[chosen] = permute(keys[chosen], within[chosen], size)
        numbers, within = np.divmod(windows * blocks.window + within, blocks.records)
        runs, side_by_side = (
            self.samples // blocks.records // blocks.run,
            -(-blocks.window // blocks.records),
        )
        moved = numbers < runs * blocks.run
        groups, rest = np.divmod(numbers[moved], side_by_side * blocks.run)
        steps, lanes = np.divmod(rest, np.minimum(side_by_side, runs - groups * side_by_side))
        keys = derive(self._root, _SHUFFLE, passes[moved])
        numbers[moved] = permute(keys, groups * side_by_side + lanes, runs) * blocks.run + steps
        return blocks.stored(numbers * blocks.records + within)

    def window_end(self, epoch: int, position: int, windows: int) -> int:
        """The position at which the group of so many windows that holds `position` ends."""
        assert self.blocks is not None
        chosen, repeat = divmod(epoch * self.size + position, self.repeats)
        place, size = chosen % self.samples, windows * self.blocks.window
        return position - repeat + self.repeats * min(size - place % size, self.samples - place)


def _blocks(data: Dataset | None, weights: Any) -> Blocks:
    if data is None or not isinstance(store := data._store, Sharded):
        raise UsageError('shuffle="blocks" needs a pack. Pack the data, or pass shuffle=True.')
    if weights is not None:
        raise UsageError(
            'weights draw samples one by one, so they cannot go with shuffle="blocks".'
        )
    records = min(store.manifest.block_records, len(data))
    window = min(records * store.manifest.window_blocks, len(data))
    if data._rows is None:
        return Blocks(store.stored, records, window, store.manifest.run_blocks)
    files, offsets, _ = store.extents(data._rows)
    return Blocks(np.lexsort((offsets, files)).take, records, window, store.manifest.run_blocks)


def _cumulative(weights: Any, samples: int, data: Dataset | None) -> Array:
    if isinstance(weights, str):
        choice("weights, if it is text,", weights, ["balanced"])
        labels = None if data is None else data.labels
        if labels is None or labels.min() < 0:
            raise UsageError(
                'weights="balanced" needs a forebay Dataset with a label for every sample. '
                "Pass an array with a weight for each sample."
            )
        weights = (1 / np.maximum(np.bincount(labels), 1))[labels]
    try:
        values = np.asarray(weights, np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(f'weights must be numbers or "balanced": {error}.') from None
    if values.shape != (samples,):
        raise UsageError(f"weights must have the shape ({samples},), and has {values.shape}.")
    if not (np.isfinite(values).all() and values.min() >= 0 and values.max() > 0):
        raise UsageError("weights must be finite, not negative and not all zero.")
    cumulative = np.cumsum(values / values.max())
    cumulative /= cumulative[-1]
    return cumulative
