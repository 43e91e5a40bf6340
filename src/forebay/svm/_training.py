"""Train a model: one problem for each pair of classes, and five more to calibrate each pair."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from forebay._keyed import derive, permute
from forebay._system.arrays import Array
from forebay._system.terminal import Progress
from forebay.memory.budget import Budget, Reservation, as_budget, unreserved
from forebay.svm import _matrix, _pairs, _probability
from forebay.svm._history import Monitor
from forebay.svm._matrix import Matrix
from forebay.svm._model import Model
from forebay.svm._planning import TooSmallError, plan_for
from forebay.svm._points import LINEAR, PRECOMPUTED, RBF, InputSpace, PointSet
from forebay.svm._predicting import along_shifts
from forebay.svm._problems import C_SVC, EPSILON_SVR, NU_SVC, NU_SVR, ONE_CLASS
from forebay.svm._records import RecordStore
from forebay.svm._solution import FitData, FitSpec, Solution, fit_one
from forebay.svm._threads import one_blas_thread, spread

_FOLDS, _JOINED = 5, 16
_BYTES_A_PAIR, _BYTES_A_JOB = 2500, 200
# The points take a third while they are converted, and half of that afterwards.
_POINTS_SHARE, _SOLVER_SHARE = 1 / 3, 3 / 4
_HISTORY_SHARE = 1 / 64


@contextlib.contextmanager
def reserved(budget: Budget, wanted: float) -> Iterator[int]:
    """Reserve up to `wanted` bytes of a budget for the block, and yield how many were granted."""
    reservation = Reservation(budget, "this SVM", "free some of it")
    try:
        with budget._lock:
            reservation.try_grow(int(min(wanted, unreserved(budget))))
        yield reservation.nbytes
    except SystemError as error:  # Ctrl-C can arrive while numba hands a kernel's result over.
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        raise cause if isinstance(cause, KeyboardInterrupt) else error from None
    finally:
        reservation.release()


def device_for(device: Any, memory: Any) -> Budget | None:
    """The budget of the GPU that `device` names, if it names one."""
    if str(device) == "cpu":
        return None
    from forebay.memory.streams import find_device

    is_gpus = isinstance(memory, Budget) and memory.device != "cpu"
    return as_budget(memory if is_gpus else None, str(find_device(device)))


def folds_of(y: Array, count: int, seed: int, *, stratified: bool) -> Array:
    """Each row's fold."""
    order = permute(derive(2, seed), np.arange(len(y)), len(y))
    if stratified:
        order = order[np.argsort(y[order], kind="stable")]
    return np.argsort(order) % count


def _recording(settings: FitSpec, store: RecordStore | None) -> FitSpec:
    return dataclasses.replace(settings, limits=dataclasses.replace(settings.limits, records=store))


def _job(
    settings: FitSpec, data: FitData, pair: tuple[int, ...], fold: int | None, monitor: Monitor
) -> Any:
    """The problem's `Solution`, or for a fold the decisions for its held-out rows."""
    parts = data.of(pair)
    if fold is None:
        return fit_one(settings, data, parts, np.empty(0, np.int64), monitor)
    is_test = folds_of(parts[1], _FOLDS, settings.seed, stratified=len(pair) == 2) == fold
    rest = tuple(part[~is_test] for part in parts)
    if not is_test.any() or is_test.all() or (len(pair) == 2 and np.ptp(rest[1]) == 0):
        return np.full(is_test.sum(), np.sign(rest[1].sum()))
    settings = _recording(settings, None)
    if settings.kind == NU_SVC:
        smaller = min(rest[2][rest[1] == sign].sum() for sign in (1, -1))
        settings = dataclasses.replace(settings, nu=min(settings.nu, 2 * smaller / rest[2].sum()))
    return fit_one(settings, data, rest, parts[0][is_test], monitor).held_out


def points_of(settings: FitSpec, matrix: Matrix, memory: int) -> PointSet:
    kernel = settings.kernel
    centres = kernel.kind == RBF or (kernel.kind == LINEAR and settings.kind != ONE_CLASS)
    space = InputSpace(kernel, matrix, centres=centres, memory=memory)
    return PointSet(matrix, space, int(memory * _POINTS_SHARE), is_symmetric=True)


def train(
    settings: FitSpec,
    matrix: Matrix,
    y: Array,
    weights: Array,
    labels: Array,
    budget: Budget,
    verbose: bool,
) -> tuple[Model, list[Solution]]:
    """Train within `limits.memory`. A classifier's `y` is each row's index in `labels`."""
    classifies, limits = settings.kind in (C_SVC, NU_SVC), settings.limits
    with reserved(budget, limits.memory) as memory, one_blas_thread():
        # Each pair of classes has an answer and a history, and a job for each fold.
        per_pair = _BYTES_A_PAIR + (_BYTES_A_JOB * _FOLDS if settings.probability else 0)
        fixed = math.comb(len(labels), 2) * per_pair
        points = points_of(settings, matrix, left := max(memory - fixed, 0))
        kept = np.flatnonzero(weights > 0)
        members = [kept[y[kept] == i] for i in range(len(labels))] if classifies else [kept]
        along = along_shifts(points, np.arange(len(y))) if settings.kernel.kind == LINEAR else None
        data = FitData(points, points.hashes(), y, weights, members, along)
        folds = [None, *range(_FOLDS if settings.probability else 0)]
        count = max(math.comb(len(labels), 2), 1) * len(folds)
        window = _matrix.window_bytes(matrix)
        settings = _recording(settings, RecordStore(for_history := int(left * _HISTORY_SHARE)))
        held = points.nbytes + points.tile_bytes + window + for_history
        share = min(left * _SOLVER_SHARE, left - held)
        try:
            settings, workers = shared_out(settings, points, list(map(len, members)), share, count)
            pairs = list(itertools.combinations(range(len(labels)), 2)) if classifies else [(0,)]
            jobs = list(itertools.product(pairs, folds))
            solutions, sigmoids = _run(settings, data, jobs, workers, verbose)
        except TooSmallError as error:
            raise error.explained(memory, _SOLVER_SHARE, fixed, len(labels), window) from None
    return _assemble(settings, matrix, y, labels, pairs, solutions, sigmoids), solutions


def shared_out(
    settings: FitSpec, points: PointSet, classes: list[int], memory: float, jobs: int
) -> tuple[FitSpec, int]:
    """Return one problem's settings, and how many can run at once without lacking memory.

    `classes` has the number of rows in each.
    """
    limits, largest = settings.limits, sum(sorted(classes)[-2:])
    variables = largest * (2 if settings.kind in (EPSILON_SVR, NU_SVR) else 1)
    sizes = largest, variables, np.float64, memory, limits.working_set_size, limits.shrinking
    # Each problem reads X for itself. The caller has left room for the first one to do so.
    reading = 0 if points.nbytes else points.tile_bytes + _matrix.window_bytes(points.matrix)
    fitting = int((memory + reading) // (plan_for(points.space, *sizes).nbytes + reading))
    workers = max(min(limits.threads, jobs, fitting), 1) if limits.device is None else 1
    memory -= (workers - 1) * reading
    limits = dataclasses.replace(limits, memory=memory / workers, threads=limits.threads // workers)
    return dataclasses.replace(settings, limits=limits), workers


def _run(
    settings: FitSpec, data: FitData, jobs: list[Any], workers: int, verbose: bool
) -> tuple[list[Solution], Array]:
    """Each pair's answer, and its sigmoid."""
    solutions, sigmoids, held_out = list[Solution](), [], list[Array]()
    with contextlib.ExitStack() as stack:
        counted = (100, "%") if len(jobs) == 1 else (len(jobs), "problems")
        progress = stack.enter_context(Progress("Solving", *counted)) if verbose else None
        monitor = Monitor(progress if len(jobs) == 1 else None, settings.limits.tolerance)
        stack.callback(setattr, monitor, "is_cancelled", True)
        pairs, ready = [pair for pair, fold in jobs if fold is None], {}
        if _pairs.takes(settings, data):
            found = zip(pairs, _pairs.solutions(settings, data, pairs, workers), strict=True)
            ready = {(pair, None): solution for pair, solution in found if solution}
        left = [(settings, data, *job, monitor) for job in jobs if job not in ready]
        results = spread(_job, left, workers)
        for pair, fold in jobs:
            result: Any = ready.get((pair, fold)) or next(results)
            (solutions if fold is None else held_out).append(result)
            if len(held_out) == _FOLDS:
                sigmoids.append(_calibrate(settings, data.of(pair)[1], held_out, len(pair) == 2))
                held_out = []
            if progress and len(jobs) > 1:
                progress.advance()
        next(results, None)  # joblib ends its threads once it has no more results.
        if progress:
            progress.say(_summary(solutions))
    return solutions, np.array(sigmoids).reshape(-1, 2)


def _summary(solutions: list[Solution]) -> str:
    last = [solution.history.last for solution in solutions]
    steps = sum(solution.steps for solution in solutions)
    return (
        f"Solved in {sum(record['round'] for record in last):,} rounds and "
        f"{steps:,} inner steps: gap {max(r['gap'] for r in last):.3g}, "
        f"dual {sum(r['dual'] for r in last):.8g}, hinge loss "
        f"{np.mean([r['hinge_loss'] for r in last]):.4g}."
    )


def _calibrate(
    settings: FitSpec, y: Array, held_out: list[Array], classifies: bool
) -> tuple[float, float]:
    decisions, folds = np.empty(len(y)), folds_of(y, _FOLDS, settings.seed, stratified=classifies)
    for fold, values in enumerate(held_out):
        decisions[folds == fold] = values
    if classifies:
        return _probability.fit_sigmoid(decisions, y)
    return _probability.laplace_scale(y - decisions), 0


def _assemble(
    settings: FitSpec,
    matrix: Matrix,
    y: Array,
    labels: Array,
    pairs: list[Any],
    solutions: list[Solution],
    sigmoids: Array,
) -> Model:
    classifies = settings.kind in (C_SVC, NU_SVC)
    # Solutions are joined a few at a time: alone they are slow, and all at once they are large.
    runs = [slice(at, at + _JOINED) for at in range(0, len(pairs), _JOINED)]
    is_used = np.zeros(len(y), bool)
    for run in runs:
        is_used[np.concatenate([solution.rows for solution in solutions[run]])] = True
    support = np.flatnonzero(is_used)
    if classifies:
        support = support[np.argsort(y[support], kind="stable")]
    columns = np.zeros(len(y), np.int64)
    columns[support] = np.arange(len(support))
    coefficients = np.zeros((len(labels) - 1 if classifies else 1, len(support)))
    for run in runs:
        rows, values = zip(*((s.rows, s.coefficients) for s in solutions[run]), strict=True)
        ends, used = np.repeat(pairs[run], list(map(len, rows)), axis=0).T, np.concatenate(rows)
        lines = np.where(y[used] == ends[0], ends[1] - 1, ends[0]) if classifies else 0
        coefficients[lines, columns[used]] = np.concatenate(values)
    is_gram = settings.kernel.kind == PRECOMPUTED
    return Model(
        settings.kind,
        settings.kernel,
        np.empty((len(support), 0)) if is_gram else _matrix.take(matrix, support),
        support,
        coefficients,
        np.array([solution.rho for solution in solutions]),
        labels,
        np.bincount(y[support], minlength=len(labels)) if classifies else np.array([len(support)]),
        sigmoids[:, 0],
        sigmoids[:, 1] if classifies else np.empty(0),
        np.arange(len(labels)),
        settings.limits.tolerance,
    )
