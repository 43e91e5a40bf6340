"""A model's decisions for new rows, a tile of them at a time."""

import functools
from collections.abc import Callable

import numpy as np

from forebay._system.arrays import Array
from forebay._system.sizes import MIB
from forebay.svm import _matrix
from forebay.svm._columns import Columns, aligned, padded, part_of
from forebay.svm._matrix import Matrix
from forebay.svm._model import Model
from forebay.svm._points import LINEAR, RBF, Batch, InputSpace, Points
from forebay.svm._probability import probabilities
from forebay.svm._problems import ONE_CLASS
from forebay.svm._rows import PANEL
from forebay.svm._solver import precision_for
from forebay.svm._threads import Threads, one_blas_thread

WANTED_BYTES = 256 * MIB

_TILE, _STORED_ROWS = 1024, 256
_SAFETY = 8


def decide(
    model: Model,
    matrix: Matrix,
    reduce: Callable[[Array], Array],
    memory: int,
    threads: int,
    *,
    signs: bool = False,
) -> Array:
    """`reduce` of the rows × pairs decisions, which for many classes would not fit whole.

    With `signs`, it looks at nothing else of them.
    """
    if not len(model.support) or not len(model.rho) or not len(matrix):
        return reduce(np.tile(-model.rho, (len(matrix), 1)))
    decider = _Predictor(model, matrix, memory, threads)
    tiles = list(_matrix.tiles(len(matrix), decider.tile))
    results: list[Array] = [np.empty(0)] * len(tiles)

    def run(first: int, last: int) -> None:
        for at in range(first, last):
            results[at] = reduce((decider.signs if signs else decider.decisions)(tiles[at]))

    with one_blas_thread():
        pool = Threads(decider.threads)
        step = 16 * decider.threads  # Between two runs, Ctrl-C is heard.
        for start in range(0, len(tiles), step):
            count = min(step, len(tiles) - start)
            pool.run(lambda a, b, start=start: run(start + a, start + b), count, 1e12)
    return np.concatenate(results)


class _Predictor:
    def __init__(self, model: Model, matrix: Matrix, memory: int, threads: int) -> None:
        self._model, kind = model, model.kernel.kind
        centres = kind == RBF or (kind == LINEAR and model.kind != ONE_CLASS)
        space = InputSpace(model.kernel, model.vectors, centres=centres, memory=memory)
        weight = float(np.sqrt(np.square(model.coefficients).mean())) * 4
        self._dtype = precision_for(space, len(model.support), weight, model.tolerance)
        self._vectors = Points(model.vectors, space, memory // 4, holds=False)
        self._points = Points(matrix, space, memory // 4, holds=False)
        itemsize = np.dtype(self._dtype).itemsize
        each = space.layout_bytes(itemsize) + _STORED_ROWS * itemsize + 48 * len(model.rho)
        self.tile = int(min(max(memory // 4 // each // PANEL, 1) * PANEL, _TILE))
        self.threads = int(max(min(threads, memory // 2 // (self.tile * each)), 1))
        ends = model.starts if len(model.rho) > 1 else np.array([0, len(model.support)])
        step = _STORED_ROWS if len(model.rho) > 1 else max(self._vectors.tile, 2 * _STORED_ROWS)
        self._parts = [
            (own, np.arange(start, min(start + step, ends[own + 1])))
            for own in range(len(ends) - 1)
            for start in range(ends[own], ends[own + 1], step)
        ]
        self._held: list[Batch] = []
        held = 0
        if len(model.support) <= _STORED_ROWS:  # One conversion serves all the classes.
            whole = self._batch(np.arange(len(model.support)))
            self._held = [part_of(whole, rows[0], rows[-1] + 1) for _, rows in self._parts]
        for _, rows in self._parts[len(self._held) :]:
            if held > memory // 4:
                break
            self._held.append(batch := self._batch(rows))
            held += batch.nbytes
        self._offsets = model.rho - (linear_shifts(model, space) if kind == LINEAR else 0)

    def _batch(self, rows: Array) -> Batch:
        is_gram = self._vectors.space.method == "precomputed"
        return self._vectors.take(self._model.support[rows] if is_gram else rows, self._dtype)

    def signs(self, rows: Array) -> Array:
        """Decisions from rounded products, and from floats wherever the sign could be wrong.

        The rows that are nearest to a boundary show how large the error is.
        """
        space = self._points.space
        gains = space.method == "product" and space.kernel.kind == RBF and len(rows) >= 4 * PANEL
        if not gains or self._dtype is not np.float32:
            return self.decisions(rows)
        found = self.decisions(rows, rough=True)
        order = np.argsort(margins := np.abs(found).min(axis=1))
        nearest, others = order[:PANEL], order[PANEL:]
        exact = self.decisions(rows[nearest])
        error, found[nearest] = np.abs(exact - found[nearest]).max(), exact
        if len(unsure := others[~(margins[others] > _SAFETY * error)]):
            found[unsure] = self.decisions(rows[unsure])
        return found

    def decisions(self, rows: Array, *, rough: bool = False) -> Array:
        model, size = self._model, padded(len(rows))
        columns = Columns(self._points, rows, self._dtype, Threads(1), rough=rough)
        batches = (
            self._held[at] if at < len(self._held) else self._batch(part)
            for at, (_, part) in enumerate(self._parts)
        )
        sums = aligned((len(model.rho), size), np.float64)
        if len(model.rho) == 1:
            for (_, part), batch in zip(self._parts, batches, strict=True):
                columns.add(batch, model.coefficients[0, part], sums[0])
        else:
            lines, pairs = aligned((_STORED_ROWS, size), self._dtype), pairs_of(len(model.labels))
            for (own, part), batch in zip(self._parts, batches, strict=True):
                columns.write(batch, lines, np.arange(len(part)))
                sums[pairs[own]] += (
                    model.coefficients[:, part].astype(self._dtype) @ lines[: len(part)]
                )
        return sums[:, : len(rows)].T - self._offsets


@functools.lru_cache(maxsize=1)
def pairs_of(classes: int) -> Array:
    """For each class, the pair that each row of its coefficients belongs to."""
    numbers = np.zeros((classes, classes), np.int64)
    numbers[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    return (numbers + numbers.T)[~np.eye(classes, dtype=bool)].reshape(classes, -1)


def along_shifts(points: Points, rows: Array) -> Array:
    """Each centred row's product with what was subtracted from it."""
    space, found = points.space, list[Array]([np.empty(0)])
    shifts = np.zeros(space.width)
    shifts[space.shifted if space.used is None else np.searchsorted(space.used, space.shifted)] = (
        space.shifts
    )
    for start in range(0, len(rows), points.tile):
        indptr, indices, values, _ = points.take(rows[start : start + points.tile], np.float64)
        if indptr is None:
            found.append(values @ shifts)
        else:
            owners = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
            found.append(np.bincount(owners, values * shifts[indices], len(indptr) - 1))
    return np.concatenate(found)


def linear_shifts(model: Model, space: InputSpace) -> Array:
    """What centring takes from each decision of a linear kernel, whose coefficients add up to 0."""
    along = along_shifts(Points(model.vectors, space, 8 * MIB), np.arange(len(model.support)))
    weighted = model.coefficients * along
    if len(model.rho) == 1:
        return weighted.sum(axis=1)  # type: ignore[no-any-return]
    pairs = np.repeat(pairs_of(len(model.labels)), model.counts, axis=0).T
    return np.bincount(pairs.ravel(), weighted.ravel(), len(model.rho))


def votes(model: Model, decisions: Array) -> Array:
    """Rows × classes."""
    counted, start = np.zeros((len(model.labels), len(decisions)), np.int32), 0
    for own in range(len(model.labels) - 1):
        wins = decisions.T[start : (start := start + len(model.labels) - 1 - own)] > 0
        counted[own] += wins.sum(axis=0)
        counted[own + 1 :] += ~wins
    return counted.T


def answers(model: Model, decisions: Array) -> Array:
    """The label or the value of each row."""
    if model.classifies:
        ranked = votes(model, decisions) * len(model.labels) - model.tie_ranks
        return model.labels[ranked.argmax(axis=1)]  # type: ignore[no-any-return]
    return np.where(decisions[:, 0] > 0, 1, -1) if model.kind == ONE_CLASS else decisions[:, 0]


def chances(model: Model, decisions: Array) -> Array:
    return probabilities(decisions, model.prob_a, model.prob_b, len(model.labels))
