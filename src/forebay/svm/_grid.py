"""Cross-validation over a grid of C and gamma.

One job solves one gamma and fold for every C, in rising order. Each solution is scaled to start the
next, and one with no variable at its bound also solves every larger C. If RBF rows are costly and
half of the budget holds 8 bytes a pair and 384 rows, the squared distances are computed once and
shared.

Most solver steps no longer change a prediction. So every grid point is first scored at a rough
tolerance, and the best are scored again at the true one, until the best score is an exact one. On
the data that was tried, the rough tolerance moved an accuracy by a few tenths of a point at most.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Array
from forebay._system.terminal import Progress
from forebay.memory.budget import Budget
from forebay.svm import _duplicates, _history, _matrix, _training
from forebay.svm._columns import Columns, aligned, padded
from forebay.svm._matrix import Matrix
from forebay.svm._planning import TooSmallError
from forebay.svm._points import DISTANCES, LINEAR, RBF, InputSpace, Kernel, PointSet
from forebay.svm._problems import C_SVC, NU_SVR, pose, thresholds
from forebay.svm._rows import PANEL
from forebay.svm._selection import survey
from forebay.svm._small import Blocks
from forebay.svm._solution import FitSpec
from forebay.svm._solver import Limits, solve
from forebay.svm._threads import Threads, one_blas_thread, spread

# A kernel value that takes fewer cycles than this is as fast to compute as to read from memory.
_COSTLY = 8
_ROWS, _FINALISTS = 256, 4
_LEAST_ROWS = 6 * PANEL
"""To compute distances, a panel of rows is held on each side, and again while it is converted."""
_ROUGH_GAP = 0.03
_SOLVER_SHARE = 1 / 2


@dataclass(frozen=True, eq=False)
class _Shared:
    """The data that all jobs share. `memory` is the limit for one job."""

    matrix: Matrix
    hashes: Array
    y: Array
    weights: Array
    folds: Array
    classes: int
    memory: int


@dataclass(eq=False)
class Scores:
    """The cross-validation score of each grid point."""

    values: Array
    """The accuracy or mean squared error by gamma and C, or NaN if any fold's solver failed."""
    is_exact: Array
    classifies: bool

    def ranked(self) -> list[tuple[int, int]]:
        """Return the points, best first and NaN last. Ties go to the lowest C, then gamma.

        Those give the smoothest model.
        """
        order = np.argsort((-self.values if self.classifies else self.values).T, None, "stable")
        return [divmod(at, len(self.values))[::-1] for at in order.tolist()]


def search(
    settings: FitSpec,
    matrix: Matrix,
    y: Array,
    weights: Array,
    folds: Array,
    grid: tuple[Sequence[float], Sequence[float]],
    budget: Budget,
    progress: Progress,
) -> Scores:
    """Score `grid`, which is (gammas, rising Cs). A classifier's `y` counts from 0."""
    (gammas, costs), classifies = grid, settings.kind == C_SVC
    tolerance, shape = settings.limits.tolerance, (len(gammas), len(costs))
    scores = Scores(np.zeros(shape), np.zeros(shape, bool), classifies)
    monitor = _history.Monitor(None)

    def score(parts: list[tuple[int, slice]], gap: float) -> None:
        """Score parts of the grid. Each part is a gamma's row and a slice of its columns."""
        limits = dataclasses.replace(settings.limits, tolerance=gap)
        jobs, calls = list(itertools.product(parts, range(data.folds.max() + 1))), []
        for (row, columns), fold in jobs:
            kernel = dataclasses.replace(settings.kernel, gamma=gammas[row])
            job_settings = dataclasses.replace(settings, kernel=kernel, limits=limits)
            calls.append((job_settings, data, fold, costs[columns], monitor))
        results = spread(_fold, calls, workers)
        for (part, fold), sums in zip(jobs, results, strict=True):
            scores.values[part] = sums + (scores.values[part] if fold else 0)
            progress.advance(0 if scores.is_exact.any() else len(sums))
        for part in parts:
            scores.values[part] /= len(data.y)
            scores.is_exact[part] = gap == tolerance

    with _training.reserved(budget, settings.limits.memory) as memory, one_blas_thread():
        try:
            settings, workers, data = _prepared(settings, matrix, y, weights, folds, gammas, memory)
        except TooSmallError as error:
            raise error.explained(memory, _SOLVER_SHARE) from None
        try:
            rough = max(_ROUGH_GAP * (1 if classifies else y.std() / 3), tolerance)
            score([(row, slice(None)) for row in range(len(gammas))], rough)
            while not scores.is_exact[(ranked := scores.ranked())[0]]:
                if not (ranked := [at for at in ranked if not np.isnan(scores.values[at])]):
                    break
                best = [at for at in ranked if not scores.is_exact[at]][:_FINALISTS]
                score([(row, slice(c, c + 1)) for row, c in best], tolerance)
        finally:
            monitor.is_cancelled = True
    return scores


def _prepared(
    settings: FitSpec,
    matrix: Matrix,
    y: Array,
    weights: Array,
    folds: Array,
    gammas: Sequence[float],
    memory: int,
) -> tuple[FitSpec, int, _Shared]:
    """Return the settings for one job, the number of workers, and the shared data."""
    points = _training.points_of(settings, matrix, memory)
    sizes = np.bincount(y).tolist() if settings.kind == C_SVC else [len(y)]
    hashes, order, nbytes = points.hashes(), np.arange(len(y)), 8 * len(y) * padded(len(y))
    gains = settings.kernel.kind == RBF and points.space.cycles > _COSTLY and len(gammas) > 1
    fits = max(nbytes, _LEAST_ROWS * points.space.layout_bytes(8)) < memory // 2
    cancels = Kernel(RBF, max(gammas)).cancels(float(points.space.norms.max()))
    if gains and fits and not cancels:
        # A pair of classes then reads two runs of each row.
        order = np.argsort(y, kind="stable") if settings.kind == C_SVC else order
        memory -= nbytes
        matrix = _distances(matrix, order, memory - points.nbytes, settings.limits.threads)
        settings = dataclasses.replace(settings, kernel=Kernel(DISTANCES))
        points = _training.points_of(settings, matrix, memory)
    jobs = len(gammas) * (folds.max() + 1)
    settings, workers = _training.shared_out(settings, points, sizes, memory * _SOLVER_SHARE, jobs)
    parts = hashes[order], y[order], weights[order], folds[order]
    return settings, workers, _Shared(matrix, *parts, len(sizes), memory // workers)


def _distances(matrix: Matrix, order: Array, memory: int, threads: int) -> Array:
    """Return the squared distances between the rows, taken in `order`."""
    space = InputSpace(Kernel(LINEAR), matrix, centres=True, memory=memory)
    points = PointSet(matrix, space, memory // 3)
    out = aligned((len(order), padded(len(order))), float)
    row_bytes = space.layout_bytes(8)
    step = padded(int(memory // 3 // row_bytes))
    # A tile of rows is held twice while it is converted, and has its products with the columns.
    tile = int(min(max(memory // 3 // (2 * row_bytes + 8 * min(step, len(order))), 1), _ROWS))
    with contextlib.closing(Threads(threads)) as pool:
        for start in range(0, len(order), step):
            columns = Columns(points, order[start : start + step], np.float64, pool)
            for rows in _matrix.tiles(len(order), tile):
                part = np.empty((len(rows), columns.size))
                columns.write(points.take(order[rows], np.float64), part, np.arange(len(rows)))
                out[rows[0] : rows[-1] + 1, start : start + columns.size] = part
            del columns
    norms = np.zeros(out.shape[1])
    norms[: len(order)] = out.diagonal()
    for row, line in enumerate(out):
        np.maximum(norms + norms[row] - 2 * line, 0, out=line)
    return out


def _fold(
    settings: FitSpec, data: _Shared, fold: int, costs: Sequence[float], monitor: _history.Monitor
) -> Array:
    """Return, for each C, the held-out rows' number correct or summed squared error, or NaN."""
    points = _training.points_of(settings, data.matrix, data.memory)
    test, rest = np.flatnonzero(data.folds == fold), np.flatnonzero(data.folds != fold)
    if settings.kind != C_SVC:
        decisions, failed = _path(settings, points, data, rest, data.y[rest], test, costs, monitor)
        return np.where(failed, np.nan, np.square(decisions - data.y[test]).sum(axis=1))
    votes = np.zeros((data.classes, len(costs), len(test)), np.int32)
    votes[present := np.unique(data.y[rest])] = 1
    failed = np.zeros(len(costs), bool)
    for first, second in itertools.combinations(present, 2):
        rows = rest[(data.y[rest] == first) | (data.y[rest] == second)]
        signs = np.where(data.y[rows] == first, 1.0, -1.0)
        decisions, fails = _path(settings, points, data, rows, signs, test, costs, monitor)
        votes[first] += decisions > 0
        votes[second] += decisions <= 0
        failed |= fails
    return np.where(failed, np.nan, (votes.argmax(axis=0) == data.y[test]).sum(axis=1))


def _path(
    settings: FitSpec,
    points: PointSet,
    data: _Shared,
    rows: Array,
    y: Array,
    test: Array,
    costs: Sequence[float],
    monitor: _history.Monitor,
) -> tuple[Array, Array]:
    """Return one problem's decisions for the `test` rows at each C, and which Cs failed."""
    firsts, weights, _ = _duplicates.merge(data.hashes[rows], y, data.weights[rows])
    solutions = _solutions(settings, points, rows[firsts], y[firsts], weights, costs, monitor)
    coefficients, rhos, failed = map(np.array, zip(*solutions, strict=True))
    used = coefficients.any(axis=0)
    sums = _decisions(points, rows[firsts][used], coefficients[:, used], test, settings.limits)
    # Beyond the last solution, C makes no difference.
    lasts = np.minimum(np.arange(len(costs)), len(sums) - 1)
    return (sums - rhos[:, None])[lasts], failed[lasts]


def _decisions(
    points: PointSet, rows: Array, coefficients: Array, test: Array, limits: Limits
) -> Array:
    """`coefficients @ K[rows, test]`. Each value of the kernel serves every C."""
    sums, slots = np.zeros((len(coefficients), len(test))), np.arange(_ROWS)
    row_bytes = points.space.layout_bytes(8)
    step = padded(int(min(limits.memory // 2 // (row_bytes + 8 * _ROWS), 1024)))
    tile = int(min(max(limits.memory // 4 // row_bytes, 1), _ROWS))
    for start in range(0, len(test), step):
        columns = Columns(points, chosen := test[start : start + step], np.float64, Threads(1))
        lines = np.empty((_ROWS, columns.size))
        for part in _matrix.tiles(len(rows), tile):
            columns.write(points.take(rows[part], np.float64), lines, slots[: len(part)])
            values = lines[: len(part), : len(chosen)]
            sums[:, start : start + step] += coefficients[:, part] @ values
        del columns
    return sums


def _solutions(
    settings: FitSpec,
    points: PointSet,
    rows: Array,
    y: Array,
    weights: Array,
    costs: Sequence[float],
    monitor: _history.Monitor,
) -> Iterator[tuple[Array, float, bool]]:
    """The coefficients, the threshold and whether the solver failed, for each C that matters."""
    blocks, beta, f, is_bounded = Blocks(), None, np.zeros(len(rows)), True
    has_failed = False
    for at, cost in enumerate(costs):
        problem = pose(settings.kind, y, weights, cost, settings.nu, settings.epsilon)
        if beta is not None:
            # Scaling keeps bounded variables at their bounds, and only ν-SVR must scale the rest.
            factor = cost / costs[at - 1] if is_bounded or settings.kind == NU_SVR else 1
            problem.beta[:], f = np.clip(factor * beta, problem.low, problem.high), factor * f
        if beta is None or survey(problem, f)[2] >= settings.limits.tolerance:
            known = None if beta is None else f
            outcome = solve(problem, points, rows, settings.limits, monitor, known, blocks)
            f, has_failed = outcome.f, outcome.has_failed
        beta = problem.beta
        yield np.bincount(problem.points, beta), sum(thresholds(problem, f)) / 2, has_failed
        bounded = np.count_nonzero(np.abs(beta) >= problem.high - problem.low)
        if not bounded and settings.kind != NU_SVR:
            return
        is_bounded = bool(2 * bounded > np.count_nonzero(beta))
