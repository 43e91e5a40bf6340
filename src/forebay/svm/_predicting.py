"""A model's decisions for new rows, a tile of them at a time."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from forebay._system.arrays import Array, return_freed_memory
from forebay._system.sizes import MIB
from forebay.svm import _matrix, _precision
from forebay.svm._columns import Columns, aligned, padded, part_of, scratch_bytes
from forebay.svm._matrix import Matrix
from forebay.svm._model import Model, pairs_of
from forebay.svm._points import LINEAR, RBF, InputSpace, PointSet, RowSet
from forebay.svm._probability import probabilities
from forebay.svm._problems import ONE_CLASS
from forebay.svm._rows import PANEL
from forebay.svm._threads import Threads, one_blas_thread

WANTED_BYTES = 256 * MIB

_TILE, _STORED_ROWS, _WIDENED_ROWS = 1024, 256, 64
_SAFETY, _LEAST_ROUNDED = 8, 4 * PANEL


class _Types(NamedTuple):
    """The precision of each stage of a prediction."""

    values: type
    """The type of the kernel's values."""
    sums: type
    """The type of the sums over one class's support vectors, with more than two classes."""
    rounds: bool
    """Whether 16-bit products come first."""


def decide(
    model: Model,
    matrix: Matrix,
    reduce: Callable[[Array], Array],
    memory: int,
    threads: int,
    *,
    signs: bool = False,
) -> Array:
    """Apply `reduce` to each tile of the rows × pairs decisions, which may not all fit at once.

    Pass `signs` if `reduce` uses only the decisions' signs.
    """
    if not len(model.support) or not len(model.rho) or not len(matrix):
        return reduce(np.tile(-model.rho, (len(matrix), 1)))
    kind = model.kernel.kind
    centres = kind == RBF or (kind == LINEAR and model.kind != ONE_CLASS)
    space = InputSpace(model.kernel, model.vectors, centres=centres, memory=memory)
    allowance = _precision.allowance_for(model, space, min(_STORED_ROWS, int(model.counts.max())))

    def answer(rows: Array, types: _Types) -> Array:
        predictor = _Predictor(model, space, matrix, types, memory, threads)

        def of_tile(tile: Array) -> Array:
            if not types.rounds:
                return reduce(predictor.decisions(tile))
            return reduce(predictor.signs(tile, sizes[tile], allowance.rounded_errors))

        return _by_tiles(of_tile, rows, predictor.tile, predictor.threads)

    rows, exact = np.arange(len(matrix)), _Types(np.float64, np.float64, rounds=False)
    if allowance.size < 1:
        return answer(rows, exact)
    sizes = np.empty(len(rows), np.float32)
    with np.errstate(over="ignore"):  # A size beyond float32 is infinite, and so is too large.
        for tile in _matrix.tiles(len(rows), 16 * _TILE):
            sizes[tile] = _precision.sizes(model.kernel, space.norms_of(matrix, tile))
    rounds = signs and kind == RBF and space.method == "product" and len(rows) >= _LEAST_ROUNDED
    fast = _Types(np.float32, allowance.sum_dtype, rounds)
    if not (is_large := sizes > allowance.size).any():
        return answer(rows, fast)
    large = answer(rows[is_large], exact)
    answers = np.empty((len(rows), *large.shape[1:]), large.dtype)
    answers[is_large] = large
    if not is_large.all():
        answers[~is_large] = answer(rows[~is_large], fast)
    return answers


def _alternating(coefficients: Array) -> Array:
    """An order that spreads each sign evenly, so that partial sums and their errors stay small."""
    ranks = np.empty(len(coefficients))
    for side in (coefficients > 0, coefficients <= 0):
        ranks[side] = np.linspace(0, 1, side.sum())
    return np.argsort(ranks, kind="stable")


def _by_tiles(function: Callable[[Array], Array], rows: Array, size: int, threads: int) -> Array:
    tiles = [rows[start : start + size] for start in range(0, len(rows), size)]
    results: list[Array] = [np.empty(0)] * len(tiles)

    def run(first: int, last: int) -> None:
        for at in range(first, last):
            results[at] = function(tiles[at])

    if threads > 1 and len(tiles) > 1:
        # Each thread has a heap of its own, so it cannot reuse what a fit has left in this one.
        return_freed_memory()
    with one_blas_thread(), contextlib.closing(Threads(threads)) as pool:
        step = 16 * threads  # Ctrl-C is handled between two runs.
        for start in range(0, len(tiles), step):
            count = min(step, len(tiles) - start)
            pool.run(lambda a, b, start=start: run(start + a, start + b), count, 1e12)
    return np.concatenate(results)


class _Predictor:
    """Computes decisions. Cached support vectors get 1/4 of `memory`, and the threads 1/2."""

    def __init__(
        self,
        model: Model,
        space: InputSpace,
        matrix: Matrix,
        types: _Types,
        memory: int,
        threads: int,
    ) -> None:
        self._model, kind = model, model.kernel.kind
        self._dtype, self._sum_dtype, rounds = types
        self._vectors = PointSet(model.vectors, space, memory // 4, holds=False)
        self._points = PointSet(matrix, space, memory // 4, holds=False)
        itemsize = np.dtype(self._dtype).itemsize
        # The 16-bit copy of a tile is half its size, and is held twice while it is laid out.
        laid = space.layout_bytes(itemsize) * (2 if rounds else 1)
        per_row = laid + _STORED_ROWS * itemsize + 48 * len(model.rho)
        per_row += 8 * _WIDENED_ROWS * (len(model.rho) > 1)
        self.tile = int(min(max(memory // 4 // per_row // PANEL, 1) * PANEL, _TILE))
        reading = self._points.tile_bytes + _matrix.window_bytes(matrix)
        a_thread = self.tile * per_row + reading + scratch_bytes(space, self.tile, itemsize)
        self.threads = int(max(min(threads, memory // 2 // a_thread), 1))
        ends = model.starts if len(model.rho) > 1 else np.array([0, len(model.support)])
        step = _STORED_ROWS if len(model.rho) > 1 else max(self._vectors.tile, 2 * _STORED_ROWS)
        self._parts = [
            (label, np.arange(start, min(start + step, ends[label + 1])))
            for label in range(len(ends) - 1)
            for start in range(ends[label], ends[label + 1], step)
        ]
        self._cached: list[RowSet] = []
        cached_bytes = 0
        if len(model.support) <= _STORED_ROWS:  # One conversion serves all the classes.
            vectors = self._batch(np.arange(len(model.support)))
            self._cached = [part_of(vectors, rows[0], rows[-1] + 1) for _, rows in self._parts]
        elif len(model.rho) == 1:
            order = _alternating(model.coefficients[0])
            self._parts = [(label, order[part]) for label, part in self._parts]
        for _, rows in self._parts[len(self._cached) :]:
            if cached_bytes > memory // 4:
                break
            self._cached.append(batch := self._batch(rows))
            cached_bytes += batch.nbytes
        self._offsets = model.rho - (linear_shifts(model, space) if kind == LINEAR else 0)

    def _batch(self, rows: Array) -> RowSet:
        is_gram = self._vectors.space.method == "precomputed"
        return self._vectors.take(self._model.support[rows] if is_gram else rows, self._dtype)

    def signs(self, rows: Array, sizes: Array, errors: Array) -> Array:
        """Decisions from rounded products, and from floats wherever the sign could be wrong.

        A decision is in doubt if it is within the error that is expected for its row's size and
        its pair, or near the error that is seen in the rows that are nearest to a boundary.
        """
        if len(rows) < _LEAST_ROUNDED:
            return self.decisions(rows)
        values = self.decisions(rows, rough=True)
        order = np.argsort(margins := np.abs(values).min(axis=1))
        nearest, others = order[:PANEL], order[PANEL:]
        exact = self.decisions(rows[nearest])
        error, values[nearest] = np.abs(exact - values[nearest]).max(), exact
        is_sure = margins > _SAFETY * error
        is_sure &= (np.abs(values) > np.outer(sizes, errors)).all(axis=1)
        if len(unsure := others[~is_sure[others]]):
            values[unsure] = self.decisions(rows[unsure])
        return values

    def decisions(self, rows: Array, *, rough: bool = False) -> Array:
        model, size = self._model, padded(len(rows))
        columns = Columns(self._points, rows, self._dtype, Threads(1), rough=rough)
        batches = (
            self._cached[at] if at < len(self._cached) else self._batch(part)
            for at, (_, part) in enumerate(self._parts)
        )
        sums = aligned((len(model.rho), size), np.float64)
        if len(model.rho) == 1:
            for (_, part), batch in zip(self._parts, batches, strict=True):
                columns.add(batch, model.coefficients[0, part], sums[0])
        else:
            lines, pairs = aligned((_STORED_ROWS, size), self._dtype), pairs_of(len(model.labels))
            for (label, part), batch in zip(self._parts, batches, strict=True):
                columns.write(batch, lines, np.arange(len(part)))
                weights: Array = model.coefficients[:, part].astype(self._sum_dtype)
                # Widening a few lines at a time keeps the copy small and in the cache.
                step = len(part) if self._sum_dtype is self._dtype else _WIDENED_ROWS
                stored = lines[: len(part)]
                sums[pairs[label]] += sum(
                    weights[:, at : at + step] @ stored[at : at + step]
                    for at in range(0, len(part), step)
                )
        return sums[:, : len(rows)].T - self._offsets


def along_shifts(points: PointSet, rows: Array) -> Array:
    """Each centred row's product with what was subtracted from it."""
    space, products = points.space, list[Array]([np.empty(0)])
    shifts = np.zeros(space.width)
    columns = space.shifted if space.used is None else np.searchsorted(space.used, space.shifted)
    shifts[columns] = space.shifts
    for start in range(0, len(rows), points.tile):
        indptr, indices, values, _ = points.take(rows[start : start + points.tile], np.float64)
        if indptr is None:
            products.append(values @ shifts)
        else:
            owners = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
            products.append(np.bincount(owners, values * shifts[indices], len(indptr) - 1))
    return np.concatenate(products)


def linear_shifts(model: Model, space: InputSpace) -> Array:
    """What centring takes from each decision of a linear kernel, whose coefficients add up to 0."""
    along = along_shifts(PointSet(model.vectors, space, 8 * MIB), np.arange(len(model.support)))
    weighted = model.coefficients * along
    if len(model.rho) == 1:
        return weighted.sum(axis=1)  # type: ignore[no-any-return]
    pairs = np.repeat(pairs_of(len(model.labels)), model.counts, axis=0).T
    return np.bincount(pairs.ravel(), weighted.ravel(), len(model.rho))


def votes(model: Model, decisions: Array) -> Array:
    """Count the votes, as rows × classes."""
    counted, start = np.zeros((len(model.labels), len(decisions)), np.int32), 0
    for i in range(len(model.labels) - 1):
        wins = decisions.T[start : (start := start + len(model.labels) - 1 - i)] > 0
        counted[i] += wins.sum(axis=0)
        counted[i + 1 :] += ~wins
    return counted.T


def answers(model: Model, decisions: Array) -> Array:
    """The label or the value of each row."""
    if model.classifies:
        ranked = votes(model, decisions) * len(model.labels) - model.tie_ranks
        return model.labels[ranked.argmax(axis=1)]  # type: ignore[no-any-return]
    return np.where(decisions[:, 0] > 0, 1, -1) if model.kind == ONE_CLASS else decisions[:, 0]


def chances(model: Model, decisions: Array) -> Array:
    return probabilities(decisions, model.prob_a, model.prob_b, len(model.labels))
