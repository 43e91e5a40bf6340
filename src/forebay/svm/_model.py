import dataclasses
import functools
import itertools
from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Array
from forebay.svm import _matrix
from forebay.svm._matrix import Matrix
from forebay.svm._points import Kernel
from forebay.svm._problems import C_SVC, NU_SVC


@dataclass(frozen=True, eq=False)
class Model:
    """A trained SVM as plain arrays, in LIBSVM's layout.

    Pairs of classes (i, j), with i < j, are in lexical order. A positive decision votes for i.

    Support vectors are grouped by class. For the pair (i, j), those of i have their coefficients in
    row j - 1, and those of j in row i. A model that is no classifier has one row and one pair.
    """

    kind: int
    kernel: Kernel
    vectors: Matrix
    support: Array
    """The support vectors' rows in the training data, if that is known."""
    coefficients: Array
    rho: Array
    labels: Array
    counts: Array
    prob_a: Array
    prob_b: Array
    tie_ranks: Array
    """Of classes with equally many votes, the one with the lowest rank wins."""
    tolerance: float = 0.0
    """The error that decisions may have. At 0, they are computed in float64."""

    @property
    def classifies(self) -> bool:
        return self.kind in (C_SVC, NU_SVC)

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(itertools.combinations(range(len(self.labels)), 2))

    @property
    def starts(self) -> Array:
        return np.append(0, np.cumsum(self.counts))

    def pairs_among(self, labels: Array) -> Array:
        """Return the indices of this model's pairs among those of `labels`, a sorted superset."""
        is_known = np.isin(np.arange(len(labels)), np.searchsorted(labels, self.labels))
        first, second = np.triu_indices(len(labels), 1)
        return np.flatnonzero(is_known[first] & is_known[second])

    def among(self, labels: Array) -> "Model":
        """Extend the model to `labels`. New classes have no support vectors, and lose by 1."""
        if len(labels) == len(self.labels):
            return self
        indices, pairs = np.searchsorted(labels, self.labels), self.pairs_among(labels)
        counts, is_known = np.zeros(len(labels), np.int64), np.zeros(len(labels))
        counts[indices], is_known[indices] = self.counts, 1
        coefficients, starts = np.zeros((len(labels) - 1, len(self.support))), self.starts
        for old, new in enumerate(indices):
            others, part = np.delete(indices, old), slice(starts[old], starts[old + 1])
            coefficients[others - (others > new), part] = self.coefficients[:, part]
        first, second = np.triu_indices(len(labels), 1)
        rho = is_known[second] - is_known[first]
        rho[pairs] = self.rho
        sigmoids = np.zeros((2, len(rho) if len(self.prob_a) else 0))
        if len(self.prob_a):
            sigmoids[:, pairs] = self.prob_a, self.prob_b
        return dataclasses.replace(
            self,
            coefficients=coefficients,
            rho=rho,
            labels=labels,
            counts=counts,
            prob_a=sigmoids[0],
            prob_b=sigmoids[1],
            tie_ranks=np.arange(len(labels)),
        )

    def in_order(self, classes: Array) -> "Model":
        """The same model, with its classes in another order."""
        if classes.tolist() == list(range(len(classes))):
            return self
        old, starts = classes.tolist(), self.starts
        coefficients = np.empty_like(self.coefficients)
        numbers, moves, signs = {pair: at for at, pair in enumerate(self.pairs)}, [], []
        for i, j in self.pairs:
            signs.append(sign := 1 if old[i] < old[j] else -1)
            moves.append(numbers[min(old[i], old[j]), max(old[i], old[j])])
            for first, second, row in ((old[i], old[j], j - 1), (old[j], old[i], i)):
                part = slice(starts[first], starts[first + 1])
                coefficients[row, part] = sign * self.coefficients[second - (second > first), part]
        order = np.concatenate([np.arange(starts[at], starts[at + 1]) for at in old])
        calibrated = bool(len(self.prob_a))
        return dataclasses.replace(
            self,
            vectors=_matrix.take(self.vectors, order),
            support=self.support[order],
            coefficients=coefficients[:, order],
            rho=self.rho[moves] * signs,
            labels=self.labels[old],
            counts=self.counts[old],
            prob_a=self.prob_a[moves] if calibrated else self.prob_a,
            prob_b=self.prob_b[moves] * signs if calibrated else self.prob_b,
            tie_ranks=self.tie_ranks[old],
        )


@functools.lru_cache(maxsize=1)
def pairs_of(classes: int) -> Array:
    """For each class, the pair that each row of its coefficients belongs to."""
    numbers = np.zeros((classes, classes), np.int64)
    numbers[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    return (numbers + numbers.T)[~np.eye(classes, dtype=bool)].reshape(classes, -1)
