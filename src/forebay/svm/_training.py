"""Train a model: one problem for each pair of classes, and five more to calibrate each pair."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from forebay._keyed import derive, permute
from forebay._system.arrays import Array
from forebay._system.terminal import Progress
from forebay.errors import UsageError
from forebay.memory.budget import Budget, Reservation, as_budget, unreserved
from forebay.svm import _duplicates, _matrix, _probability
from forebay.svm._history import Monitor
from forebay.svm._matrix import Matrix
from forebay.svm._model import Model
from forebay.svm._planning import TooSmallError, plan_for
from forebay.svm._points import LINEAR, PRECOMPUTED, RBF, InputSpace, Kernel, PointSet
from forebay.svm._precision import DEFAULT_TOLERANCE, margin_error
from forebay.svm._predicting import along_shifts
from forebay.svm._problems import C_SVC, EPSILON_SVR, NU_SVC, NU_SVR, ONE_CLASS, pose, thresholds
from forebay.svm._solver import Limits, solve
from forebay.svm._threads import Threads, one_blas_thread, spread
from forebay.svm._workspace import kernel_sums

_FOLDS = 5
_BYTES_A_PAIR, _BYTES_A_JOB = 2500, 200
# The points take a third while they are converted, and half of that afterwards.
_POINTS_SHARE, _SOLVER_SHARE = 1 / 3, 3 / 4


@dataclass(frozen=True)
class FitSpec:
    """The hyperparameters and limits of one fit."""

    kind: int
    kernel: Kernel
    cost: float
    nu: float
    epsilon: float
    probability: bool
    seed: int
    limits: Limits


@dataclass(eq=False)
class Solution:
    """One problem's answer. `rows` are its support vectors among all of the data."""

    rows: Array
    coefficients: Array
    rho: float
    objective: float
    samples: int
    steps: int
    bounded: int
    margin: float
    """The equivalent C or ε that a ν problem finds."""
    trouble: str
    history: list[dict[str, Any]]
    held_out: Array = field(default_factory=lambda: np.empty(0))
    """The decisions for the held-out rows."""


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


def trouble(solutions: list[Solution], tolerance: float) -> str:
    """The warning for a problem that `max_iter` stopped, or that only just missed its tolerance."""
    stopped = next((solution for solution in solutions if solution.trouble), None)
    return _stopped_short(stopped.trouble, stopped.history, tolerance) if stopped else ""


def _stopped_short(cause: str, history: list[dict[str, Any]], tolerance: float) -> str:
    return (
        f"The solver did not reach the tolerance of {tolerance:g}, because {cause}. Its "
        f"last gap was {history[-1]['gap']:.3g}. Scale the features, or lower C."
    )


def _fit_one(
    settings: FitSpec, points: PointSet, data: tuple[Array, ...], asked: Array, monitor: Monitor
) -> Solution:
    """Solve one problem and predict the `asked` rows. `data` is rows, targets, weights, hashes."""
    rows, y, weights, hashes = data
    firsts, merged, owners = _duplicates.merge(hashes, y, weights)
    problem = pose(settings.kind, y[firsts], merged, settings.cost, settings.nu, settings.epsilon)
    outcome = solve(problem, points, rows[firsts], settings.limits, monitor)
    if outcome.has_failed:
        raise UsageError(
            _stopped_short(outcome.trouble, outcome.history, settings.limits.tolerance)
            + "\nIn Python, max_iter= accepts a model that has not converged."
        )
    first, last = thresholds(problem, outcome.f)
    rho, margin = (first + last) / 2, (first - last) / 2
    limits = weights if settings.kind in (NU_SVC, ONE_CLASS) else weights * settings.cost
    used, coefficients, bounded = _duplicates.share_out(
        problem.points, problem.beta, owners, limits
    )
    if settings.kind == NU_SVC:
        # The decisions are divided by the margin, and so are their rounding errors.
        is_free = np.abs(coefficients) < limits[used] * (1 - 1e-9)
        error = margin_error(points.space, rows[used], coefficients, is_free)
        if not margin * DEFAULT_TOLERANCE > error:
            raise UsageError(
                "With this nu the classes have no margin between them. Raise nu, or scale the "
                "features."
            )
        coefficients, rho = coefficients / margin, rho / margin
        for record in outcome.history:
            record |= {name: record[name] / margin**2 for name in ("dual", "primal")}
            record["hinge_loss"] /= margin
    solution = Solution(
        rows[used],
        coefficients,
        rho,
        outcome.history[-1]["dual"],
        len(rows),
        outcome.steps,
        bounded,
        1 / margin if settings.kind == NU_SVC else -margin,
        outcome.trouble,
        outcome.history,
    )
    if len(asked):
        memory = settings.limits.memory
        plan = plan_for(points.space, len(asked), len(asked), np.float64, memory, 2, False)
        with contextlib.closing(Threads(settings.limits.threads)) as threads:
            sums = kernel_sums(points, solution.rows, solution.coefficients, asked, plan, threads)
        solution.held_out, solution.history = sums - rho, []
    if settings.kernel.kind == LINEAR:
        solution.rho += float(solution.coefficients @ along_shifts(points, solution.rows))
    return solution


def folds_of(y: Array, count: int, seed: int, *, stratified: bool) -> Array:
    """Each row's fold."""
    order = permute(derive(2, seed), np.arange(len(y)), len(y))
    if stratified:
        order = order[np.argsort(y[order], kind="stable")]
    return np.argsort(order) % count


@dataclass(frozen=True, eq=False)
class _FitData:
    """The data that all the problems of one fit share."""

    points: PointSet
    hashes: Array
    y: Array
    weights: Array
    members: list[Array]
    """The rows of each class that have a weight. Without classes, one list of all."""

    def of(self, pair: tuple[int, ...]) -> tuple[Array, ...]:
        rows = np.sort(np.concatenate([self.members[label] for label in pair]))
        y = np.where(self.y[rows] == pair[0], 1.0, -1.0) if len(pair) == 2 else self.y[rows]
        return rows, y, self.weights[rows], self.hashes[rows]


def _job(
    settings: FitSpec, data: _FitData, pair: tuple[int, ...], fold: int | None, monitor: Monitor
) -> Any:
    """The problem's `Solution`, or for a fold the decisions for its held-out rows."""
    parts = data.of(pair)
    if fold is None:
        return _fit_one(settings, data.points, parts, np.empty(0, np.int64), monitor)
    is_test = folds_of(parts[1], _FOLDS, settings.seed, stratified=len(pair) == 2) == fold
    rest = tuple(part[~is_test] for part in parts)
    if not is_test.any() or is_test.all() or (len(pair) == 2 and np.ptp(rest[1]) == 0):
        return np.full(is_test.sum(), np.sign(rest[1].sum()))
    if settings.kind == NU_SVC:
        smaller = min(rest[2][rest[1] == sign].sum() for sign in (1, -1))
        settings = dataclasses.replace(settings, nu=min(settings.nu, 2 * smaller / rest[2].sum()))
    return _fit_one(settings, data.points, rest, parts[0][is_test], monitor).held_out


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
        data = _FitData(points, points.hashes(), y, weights, members)
        folds = [None, *range(_FOLDS if settings.probability else 0)]
        count = max(math.comb(len(labels), 2), 1) * len(folds)
        window = _matrix.window_bytes(matrix)
        share = min(left * _SOLVER_SHARE, left - points.nbytes - points.tile_bytes - window)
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
    settings: FitSpec, data: _FitData, jobs: list[Any], workers: int, verbose: bool
) -> tuple[list[Solution], Array]:
    """Each pair's answer, and its sigmoid."""
    solutions, sigmoids, held_out = list[Solution](), [], list[Array]()
    with contextlib.ExitStack() as stack:
        counted = (100, "%") if len(jobs) == 1 else (len(jobs), "problems")
        progress = stack.enter_context(Progress("Solving", *counted)) if verbose else None
        monitor = Monitor(progress if len(jobs) == 1 else None, settings.limits.tolerance)
        stack.callback(setattr, monitor, "is_cancelled", True)
        results = spread(_job, [(settings, data, *job, monitor) for job in jobs], workers)
        for (pair, fold), result in zip(jobs, results, strict=True):
            (solutions if fold is None else held_out).append(result)
            if len(held_out) == _FOLDS:
                sigmoids.append(_calibrate(settings, data.of(pair)[1], held_out, len(pair) == 2))
                held_out = []
            if progress and len(jobs) > 1:
                progress.advance()
        if progress:
            progress.say(_summary(solutions))
    return solutions, np.array(sigmoids).reshape(-1, 2)


def _summary(solutions: list[Solution]) -> str:
    last = [solution.history[-1] for solution in solutions]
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
    is_used = np.zeros(len(y), bool)
    for solution in solutions:
        is_used[solution.rows] = True
    support = np.flatnonzero(is_used)
    if classifies:
        support = support[np.argsort(y[support], kind="stable")]
    columns = np.zeros(len(y), np.int64)
    columns[support] = np.arange(len(support))
    coefficients = np.zeros((len(labels) - 1 if classifies else 1, len(support)))
    for pair, solution in zip(pairs, solutions, strict=True):
        row = np.where(y[solution.rows] == pair[0], pair[1] - 1, pair[0]) if classifies else 0
        coefficients[row, columns[solution.rows]] = solution.coefficients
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
