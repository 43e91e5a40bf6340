"""The order of data whose samples can be read only with their whole Parquet row group.

In blocks, a pass shuffles the row groups, cuts them into windows of a few, and shuffles the samples
of each window. The caches hold two windows, as reads of one overlap those of the next. So a pass
inflates each row group once. Any order that would inflate them again and again is refused.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np

from forebay._keyed import derive, permute
from forebay._system.arrays import Array
from forebay._system.sizes import MIB
from forebay.data.codecs.references import ROW_GROUP_BYTES, ROW_GROUP_ID
from forebay.data.stores.concat import Concat, Part
from forebay.data.stores.in_place import InPlacePack
from forebay.data.stores.protocol import Store
from forebay.data.stores.row_groups import INFLATING_COPIES, RowGroupCache
from forebay.errors import UsageError
from forebay.loader.sampling.blocks import shuffle_in_windows

# These three decide the order, so they cannot depend on the budget.
_WINDOW_BYTES, _FEWEST_IN_WINDOW, _MOST_IN_WINDOW = 128 * MIB, 2, 64
_MOST_INFLATING = 4
_GROUPS, _SAMPLES = range(2)
_OR_COPY = "or pack without copy=False, which allows any order"


def _cache_of(store: Store) -> RowGroupCache | None:
    if isinstance(store, InPlacePack) and np.any(store.columns.get(ROW_GROUP_BYTES, 0)):
        return store.row_groups
    return None


def has_row_groups(part: Part) -> bool:
    """Whether some of the data's stores are read by row groups."""
    stores = part.store.holders if isinstance(part.store, Concat) else [part.store]
    return any(map(_cache_of, stores))


class RowGroups:
    """The row group of each sample of some data, and the memory that reading by them takes."""

    def __init__(self, part: Part) -> None:
        self._group = np.zeros(part.size, np.int64)
        self._caches: list[tuple[RowGroupCache, Array]] = []
        """Each cache, with the sizes of its row groups that must be inflated, largest first."""
        sizes, others = [np.zeros(0, np.int64)], []
        for store, positions, rows in part.origins():
            if not (cache := _cache_of(store)):
                others.append(positions)
                continue
            assert isinstance(store, InPlacePack)
            ids, nbytes = (store.columns[name] for name in (ROW_GROUP_ID, ROW_GROUP_BYTES))
            _, firsts, numbers = np.unique(ids[rows], return_index=True, return_inverse=True)
            self._group[positions] = numbers + sum(map(len, sizes))
            sizes.append(own := nbytes[rows[firsts]].astype(np.int64))
            self._caches.append((cache, np.sort(own[own > 0])[::-1]))
        self._sizes = np.concatenate(sizes)
        if others:  # The other samples of a concatenation take part in groups of the usual size.
            positions = np.concatenate(others)
            usual = max((part.size - len(positions)) // max(len(self._sizes), 1), 1)
            self._group[positions] = len(self._sizes) + np.arange(len(positions)) // usual
        self._counts = np.bincount(self._group)
        self._sizes = np.pad(self._sizes, (0, len(self._counts) - len(self._sizes)))
        self._firsts = np.cumsum(self._counts) - self._counts
        self._by_group = np.argsort(self._group, kind="stable")

        largest = max(int(self._sizes.max()), 1)
        self.window = min(max(_WINDOW_BYTES // largest, _FEWEST_IN_WINDOW), _MOST_IN_WINDOW)
        """How many row groups are mixed together."""
        self._kept = 2 * self.window
        self._inflating = min(max(self.window // 4, 1), _MOST_INFLATING)
        self.table_bytes = 2 * self._group.nbytes + 8 * self._counts.nbytes
        self.cache_bytes = sum(
            int(own[: self._kept].sum() + INFLATING_COPIES * own[: self._inflating].sum())
            for _, own in self._caches
        )
        self.all_fit = all(len(own) <= self._kept for _, own in self._caches)
        """Whether the caches hold every row group, which makes any order cheap."""

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Let the caches use `cache_bytes`."""
        with contextlib.ExitStack() as loans:
            for cache, _ in self._caches:
                loans.enter_context(cache.lent(self._kept, self._inflating))
            yield

    def check(self, shuffle: bool | str, option: str | None) -> None:
        """Refuse an order that is too slow. `option` names one that draws from all of the data."""
        if self.all_fit:
            return
        if option:
            cause, remedy = f"{option}=", f"Leave out {option}="
        elif shuffle is True:
            cause, remedy = "shuffle=True", 'Pass shuffle="blocks"'
        elif not shuffle and self._jumps():
            cause, remedy = "the order of this subset", 'Sort its indices or pass shuffle="blocks"'
        else:
            return
        raise UsageError(
            "This data is read in place from compressed Parquet, a row group at a time, and "
            f"{cause} would inflate a whole row group for most samples.\n{remedy}, {_OR_COPY}."
        )

    def _jumps(self) -> bool:
        """Whether reading in order would inflate the row groups over twice each."""
        groups = self._group[self._sizes[self._group] > 0]
        kept, left = OrderedDict[int, None](), 2 * np.count_nonzero(self._sizes)
        for group in map(int, groups[np.flatnonzero(np.diff(groups, prepend=-1))]):
            if group not in kept and (left := left - 1) < 0:
                return True
            kept[group] = None
            kept.move_to_end(group)
            if len(kept) > self._kept:
                kept.popitem(last=False)
        return False

    def indices(self, keys: Array, offsets: Array) -> Array:
        """The samples at these offsets of the passes that have these keys."""
        indices, total = np.empty_like(offsets), len(self._counts)
        for key in np.unique(keys):
            at = np.flatnonzero(keys == key)
            groups = permute(derive(key, _GROUPS), np.arange(total), total)
            starts = np.concatenate([[0], np.cumsum(self._counts[groups])])
            # Windows are as even as can be, so that the last one is mixed as well as the others.
            windows = -(-total // self.window)
            edges = starts[np.arange(windows + 1) * total // windows]
            window = np.searchsorted(edges, offsets[at], "right") - 1
            mixed = shuffle_in_windows(
                derive(key, _SAMPLES, window), offsets[at], edges[window], edges[window + 1]
            )
            turn = np.searchsorted(starts, mixed, "right") - 1
            indices[at] = self._by_group[self._firsts[groups[turn]] + mixed - starts[turn]]
        return indices
