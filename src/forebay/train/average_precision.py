import numpy as np

from forebay._system.arrays import Array

_EXACT_SCORES = 1 << 22
_BINS, _LARGEST_LOGIT = 2048, 16


class AveragePrecision:
    """Mean average precision in bounded memory: exact up to `_EXACT_SCORES`, and then binned."""

    def __init__(self) -> None:
        self._batches: list[tuple[Array, Array]] = []
        self._size = 0
        self._counts: Array | None = None
        """labels×bins×2: the negatives and the positives."""

    def add(self, logits: Array, present: Array) -> None:
        """Add a batch. Both arrays have the shape samples×labels."""
        self._batches.append((logits.astype(np.float32), present))
        self._size += logits.size
        if self._size > _EXACT_SCORES:
            self._count()

    def _count(self) -> None:
        for logits, present in self._batches:
            if self._counts is None:
                self._counts = np.zeros((logits.shape[1], _BINS, 2), np.int64)
            bins = (np.nan_to_num(logits) / _LARGEST_LOGIT + 1).clip(0, 2) * (_BINS - 1) / 2
            where = np.arange(logits.shape[1]), bins.astype(np.intp), present.astype(np.intp)
            np.add.at(self._counts, where, 1)
        self._batches, self._size = [], 0

    def join(self, other: "AveragePrecision") -> None:
        if other._counts is not None:
            self._counts = other._counts + (0 if self._counts is None else self._counts)
        for batch in other._batches:
            self.add(*batch)

    def mean(self) -> float | None:
        """Return the mean over the labels that at least one sample has."""
        if self._counts is not None:
            self._count()
            tables = list(self._counts)
        elif self._batches:
            logits, present = map(np.concatenate, zip(*self._batches, strict=True))
            tables = list(map(_by_score, logits.T, present.T))
        else:
            return None
        precisions = [_average_precision(table[::-1]) for table in tables if table[:, 1].any()]
        return float(np.mean(precisions)) if precisions else None


def _by_score(logits: Array, present: Array) -> Array:
    _, ranks = np.unique(logits, return_inverse=True)
    return np.stack([np.bincount(ranks, ~present), np.bincount(ranks, present)], axis=1)


def _average_precision(falling: Array) -> float:
    positives, taken = falling[:, 1], np.maximum(falling.sum(1).cumsum(), 1)
    return float((positives * positives.cumsum() / taken).sum() / positives.sum())
