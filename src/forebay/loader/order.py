"""Which sample stands at each position of an epoch: a pure function of seed, epoch and position.

docs/formats.md specifies it. Saved states rely on it, so a change needs a new `VERSION`.
"""

from typing import Any

import numpy as np

from forebay._keyed import derive, permute, uniform
from forebay._system.arrays import Array
from forebay._system.options import choice, whole
from forebay.data.dataset import Dataset
from forebay.data.format.manifest import digest
from forebay.errors import UsageError
from forebay.loader.blocks import Blocks, block_sizes, disk_order
from forebay.loader.parts import BILLION, Mixture, Piece, billionths, pieces_of

VERSION = 1

_SHUFFLE, _AUGMENT, _WEIGHTED, _WINDOW, _PARTS = range(5)


class Order:
    """Epochs are consecutive parts of one stream: one pass over the data after another.

    So with an `epoch_size`, every sample is still seen once before any is seen twice. With
    `repeats`, each sample of the stream takes that many positions in a row. With a `mix`, the
    stream is merged from one for each part.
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
        if weights is not None and (shuffle == "blocks" or mix is not None):
            other = 'shuffle="blocks"' if shuffle == "blocks" else "mix="
            raise UsageError(f"weights draw samples one by one, so they cannot go with {other}.")
        self._cumulative = None if weights is None else _cumulative(weights, samples, data)
        held = self.rows, self._cumulative
        self.nbytes = sum(array.nbytes for array in held if array is not None)

        part, has_turns = data._part if data else None, shuffle == "blocks" or mix is not None
        pieces = pieces_of(Piece(part, 0)) if part and has_turns else []
        shares = None if mix is None else billionths(mix, pieces)
        self.mix = [share / BILLION for share in shares] if shares else None
        self.blocks: Blocks | None = None
        self._mixture: Mixture | None = None
        if pieces:
            self._mixture = Mixture(pieces, shares, derive(self._root, _PARTS), self.shuffle)
            self.blocks = self._mixture.blocks
            self.nbytes += self._mixture.nbytes
        elif shuffle == "blocks":
            records, window_blocks, run = block_sizes(part)
            self.blocks = Blocks(records, min(records * window_blocks, samples), run)
            self._stored, nbytes = disk_order(part)
            self.nbytes += nbytes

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
            **({"mix": self.mix} if self.mix else {}),  # A run's job has these too.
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
        if self._mixture:
            # The stream starts again where its counts would overflow.
            firsts = (passes + first_pass % (2**62 // self.samples)) * self.samples
            return self._mixture.indices(firsts + places, self._windows(firsts, places))
        if not self.shuffle:
            return places
        passes += first_pass
        if self.blocks:
            return self._in_blocks(self.blocks, passes, places)
        return permute(derive(self._root, _SHUFFLE, passes), places, self.samples)

    def _windows(self, firsts: Array, places: Array) -> Array | None:
        """Where in the stream each place's window starts and stops, as 2×N."""
        if not self.blocks:
            return None
        starts = places - places % self.blocks.window
        edges: Array = firsts + np.minimum([starts, starts + self.blocks.window], self.samples)
        return edges

    def _in_blocks(self, blocks: Blocks, passes: Array, places: Array) -> Array:
        """Mix the places within each window, then the runs of blocks."""
        windows, within = np.divmod(places, blocks.window)
        whole_windows, short_window = divmod(self.samples, blocks.window)
        keys = derive(self._root, _WINDOW, passes, windows)
        is_whole = windows < whole_windows
        for chosen, size in ((is_whole, blocks.window), (~is_whole, short_window)):
            within[chosen] = permute(keys[chosen], within[chosen], size)
        keys = derive(self._root, _SHUFFLE, passes)
        return self._stored(blocks.moved(keys, windows * blocks.window + within, self.samples))

    def window_end(self, epoch: int, position: int, windows: int) -> int:
        """The position at which the group of so many windows that holds `position` ends."""
        assert self.blocks is not None
        chosen, repeat = divmod(epoch * self.size + position, self.repeats)
        place, size = chosen % self.samples, windows * self.blocks.window
        return position - repeat + self.repeats * min(size - place % size, self.samples - place)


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
