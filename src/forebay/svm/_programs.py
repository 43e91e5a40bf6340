"""What LIBSVM's svm-train, svm-predict and grid.py do, and the lines that they print."""

import dataclasses
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.atomic import write_output
from forebay._system.limits import cpu_share
from forebay._system.sizes import MIB
from forebay._system.terminal import Progress, count, plain, some, warn
from forebay.errors import DataError, UsageError
from forebay.memory.budget import as_budget, unreserved
from forebay.svm import _history, _matrix, _predicting, _training
from forebay.svm._data_file import bad_line, read_data
from forebay.svm._matrix import Csr, Matrix
from forebay.svm._model import Model
from forebay.svm._model_file import read_model, serial_numbers, write_model
from forebay.svm._points import LINEAR, PRECOMPUTED, Kernel
from forebay.svm._problems import C_SVC, EPSILON_SVR, NU_SVC, NU_SVR, ONE_CLASS
from forebay.svm._solution import FitSpec, Solution, trouble
from forebay.svm._solver import Limits
from forebay.svm._threads import spread


def _gram(path: Path, rows: Csr, lines: Array, width: int) -> Array:
    lengths = np.diff(rows.indptr)
    if (short := lengths < width + 1).any() or rows.width > 2 * lengths.max():
        raise bad_line(path, lines[short.argmax()], f"a precomputed row needs all {width} values")
    return rows.dense()[:, 1:]


def _targets(flags: dict[str, Any], y: Array) -> tuple[Array, Array, Array]:
    """`y` as the solver takes it, each row's weight, and the classes in LIBSVM's order."""
    kind, labels, weights = flags["s"], np.empty(0), np.ones(len(y))
    if kind in (C_SVC, NU_SVC):
        for label, weight in flags["w"].items() if kind == C_SVC else ():
            weights[y == label] *= weight
        labels, firsts, codes = np.unique(y, return_index=True, return_inverse=True)
        order = np.array([1, 0]) if labels.tolist() == [-1, 1] else np.argsort(firsts)
        labels, y = labels[order].astype(np.int64), np.argsort(order)[codes]
    return weights if kind == ONE_CLASS else y, weights, labels


def _settings(flags: dict[str, Any], threads: int) -> FitSpec:
    device = _training.device_for("cpu" if flags["u"] is None else f"cuda:{flags['u']}", None)
    size = flags["-working-set-size"]
    limits = Limits(flags["e"], -1, bool(flags["h"]), size, math.inf, threads, device)
    kernel = Kernel(flags["t"], flags["g"], flags["r"], flags["d"])
    return FitSpec(
        flags["s"], kernel, flags["c"], flags["n"], flags["p"], bool(flags["b"]), 0, limits
    )


def _fit(
    flags: dict[str, Any], matrix: Matrix, y: Array, memory: int, threads: int
) -> tuple[Model, list[Solution]]:
    shows = not flags["q"] and not flags["v"] and sys.stderr.isatty()
    model, solutions = _training.train(
        _settings(flags, threads), matrix, *_targets(flags, y), as_budget(memory), shows
    )
    if text := trouble(solutions, flags["e"]):
        warn(text)
    return model, solutions


def _answers(model: Model, matrix: Matrix, probable: bool, memory: int, threads: int) -> Array:
    """A label or a value for each row, and with `probable` the probabilities after it."""

    def reduce(decisions: Array) -> Array:
        if not (probable and model.classifies):
            return _predicting.answers(model, decisions)[:, None]
        chances = _predicting.chances(model, decisions)
        return np.column_stack([model.labels[chances.argmax(axis=1)], chances])

    # In float64 throughout, as LIBSVM's own output is.
    model = dataclasses.replace(model, tolerance=0)
    return _predicting.decide(model, matrix, reduce, memory, threads)


def _fold(
    flags: dict[str, Any], matrix: Any, y: Array, is_test: Array, memory: int, threads: int
) -> Array:
    rest, test_rows = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    train, test = (
        matrix[np.ix_(rows, rest)] if flags["t"] == PRECOMPUTED else _matrix.take(matrix, rows)
        for rows in (rest, test_rows)
    )
    model, _ = _fit(flags, train, y[rest], memory, threads)
    return _answers(model, test, bool(flags["b"]), memory, threads)[:, 0]


def _regression_figures(predicted: Array, y: Array) -> tuple[float, float]:
    with np.errstate(all="ignore"):
        error = np.mean((predicted - y) ** 2)
        covariance = np.mean((predicted - predicted.mean()) * (y - y.mean()))
        return float(error), float(covariance**2 / (predicted.var() * y.var()))


def _read(flags: dict[str, Any], data: Path) -> tuple[Matrix, Array, Array | None]:
    """The rows, their targets, and for a precomputed kernel their serial numbers."""
    y, rows, lines = read_data(data, precomputed=flags["t"] == PRECOMPUTED)
    kind, matrix, serials = flags["s"], rows, None
    if kind in (C_SVC, NU_SVC) and (bad := (y % 1 != 0) | (np.abs(y) >= 2**31)).any():
        raise bad_line(
            data, lines[bad.argmax()], "a class is a whole number. For regression, pass -s 3"
        )
    if flags["t"] == PRECOMPUTED:
        serials = serial_numbers(data, rows, lines)
        matrix = _gram(data, rows, lines, serials.max() + 1)[:, serials]  # type: ignore[assignment]
    for label in flags["w"]:
        if kind != C_SVC:
            raise UsageError(f"-w{label} weights a class of -s 0, not of -s {kind}. Leave it out.")
        if label not in y:
            labels = some([f"{value:g}" for value in np.unique(y)])
            raise UsageError(
                f"-w{label} names a class that {plain(str(data))} does not have. Its classes are "
                f"{labels}. Name one of those, or leave the flag out."
            )
    flags["g"] = flags["g"] or 1 / rows.width
    return matrix, y, serials


def _resources(flags: dict[str, Any]) -> tuple[int, int]:
    """Return the memory in bytes, and the number of threads."""
    memory = int(flags["m"] * MIB) if flags["m"] else unreserved(as_budget(None))
    return memory, flags["o"] if flags["o"] > 0 else cpu_share()


def train(flags: dict[str, Any], data: Path, output: Path) -> Iterator[str]:
    """Run svm-train, and yield the lines to print. `flags` lack their first dash."""
    (matrix, y, serials), kind = _read(flags, data), flags["s"]
    memory, threads = _resources(flags)
    if flags["v"]:
        yield from _cross_validate(flags, matrix, y, memory, threads)
        return
    model, solutions = _fit(flags, matrix, y, memory, threads)
    if serials is not None:
        model = dataclasses.replace(model, support=serials[model.support])
    write_model(model, output)
    names = [f"{model.labels[i]} against {model.labels[j]}" for i, j in model.pairs] or [""]
    histories = {name: result.history for name, result in zip(names, solutions, strict=False)}
    if flags["-log"]:
        _history.write_log(histories, flags["-log"])
    if flags["-plot"]:
        _history.plot(histories, flags["e"], flags["-plot"])
    for result in solutions if not flags["q"] else ():
        yield f"optimization finished, #iter = {result.steps}"
        if kind in (NU_SVC, NU_SVR):
            yield f"{'C' if kind == NU_SVC else 'epsilon'} = {result.margin:f}"
        elif kind != ONE_CLASS and not flags["w"]:
            yield f"nu = {np.abs(result.coefficients).sum() / (flags['c'] * result.samples):f}"
        yield f"obj = {result.objective:f}, rho = {result.rho:f}"
        yield f"nSV = {len(result.rows)}, nBSV = {result.bounded}"
    if model.classifies and not flags["q"]:
        yield f"Total nSV = {len(model.support)}"


def _folds(flags: dict[str, Any], y: Array) -> Array:
    if len(y) < 2:
        raise DataError("Cross-validation needs at least two rows.")
    stratified = flags["s"] in (C_SVC, NU_SVC)
    return _training.folds_of(y, min(flags["v"], len(y)), 0, stratified=stratified)


def _cross_validate(
    flags: dict[str, Any], matrix: Matrix, y: Array, memory: int, threads: int
) -> Iterator[str]:
    folds = _folds(flags, y)
    jobs = [(flags, matrix, y, folds == fold, memory, threads) for fold in range(folds.max() + 1)]
    predicted = np.empty(len(y))
    for fold, answers in enumerate(spread(_fold, jobs, 1)):
        predicted[folds == fold] = answers
    if flags["s"] in (EPSILON_SVR, NU_SVR):
        error, correlation = _regression_figures(predicted, y)
        yield f"Cross Validation Mean squared error = {error:g}"
        yield f"Cross Validation Squared correlation coefficient = {correlation:g}"
    else:
        yield f"Cross Validation Accuracy = {100 * np.mean(predicted == y):g}%"


def grid(flags: dict[str, Any], data: Path) -> Iterator[str]:
    """Run a grid search. The flags `log2c` and `log2g` are the powers of two to try."""
    from forebay.svm import _grid, _heat_map

    (matrix, y, _), (memory, threads) = _read(flags, data), _resources(flags)
    folds, (y, weights, labels) = _folds(flags, y), _targets(flags, y)
    if len(labels) == 1:
        raise DataError(
            f"Every row of {plain(str(data))} has the class {labels[0]}, so no C or gamma is "
            "better than another. Give it rows of two classes or more."
        )
    has_gamma = flags["t"] not in (LINEAR, PRECOMPUTED)
    powers = np.unique(flags["log2g"] if has_gamma else []), np.unique(flags["log2c"])
    gammas, costs = (2.0 ** powers[0]).tolist() or [0.0], (2.0 ** powers[1]).tolist()
    fits = len(gammas) * len(costs) * (int(folds.max()) + 1)
    with Progress("Searching", fits, "fits", shown=not flags["q"]) as progress:
        arguments = matrix, y, weights, folds, (gammas, costs), as_budget(memory), progress
        scores = _grid.search(_settings(flags, threads), *arguments)
    failed = int(np.isnan(scores.values).sum())
    remedy = "Scale the features with `forebay svm scale`, or lower -log2c."
    if failed == scores.values.size:
        raise UsageError(f"The solver did not converge at any point of the grid. {remedy}")
    if failed:
        warn(f"The solver did not converge at {count(failed, 'point')}, scored as nan. {remedy}")
    name, unit = ("accuracy", "%") if scores.classifies else ("mean squared error", "")
    values, best = scores.values * (100 if unit else 1), scores.ranked()[0]

    def point(row: int, column: int) -> str:
        return f"-c {costs[column]:.10g}" + (f" -g {gammas[row]:.10g}" if has_gamma else "")

    if flags["-log"]:
        records = [
            {"C": costs[c], "gamma": gammas[g] if has_gamma else "", name.replace(" ", "_"): value}
            | {"exact": int(scores.is_exact[g, c])}
            for (g, c), value in np.ndenumerate(values)
        ]
        lines = (f"{point(*at)}  {name} {value:g}{unit}" for at, value in np.ndenumerate(values))
        _history.write_records(records, lines, flags["-log"])
    title = f"Cross-validated {name}, {unit}".rstrip(", ")
    _heat_map.plot(values, powers, best, title, flags["-plot"])
    if not flags["q"]:
        yield f"The heat map is in {plain(str(flags['-plot']))}."
        is_perfect = values[best] == (100 if scores.classifies else 0)
        for flag, tried, at in zip(("-log2g", "-log2c"), powers, best, strict=True):
            if len(tried) > 2 and at in (0, len(tried) - 1) and not is_perfect:
                yield f"The best point is at the edge of the grid. A wider {flag} may do better."
    yield f"Best: {point(*best)}, with a cross-validated {name} of {values[best]:g}{unit}"


def predict(data: Path, model_path: Path, output: Path, probable: bool) -> Iterator[str]:
    model = read_model(model_path)
    if probable and not len(model.prob_a):
        raise UsageError(f"{model_path} has no probabilities. Train it with -b 1.")
    y, rows, lines = read_data(data, precomputed=(is_gram := model.kernel.kind == PRECOMPUTED))
    matrix = _gram(data, rows, lines, model.support.max(initial=0) + 1) if is_gram else rows
    memory = min(unreserved(as_budget(None)), _predicting.WANTED_BYTES)
    answers = _answers(model, matrix, probable, memory, cpu_share())
    with write_output(output) as file:
        if answers.shape[1] > 1:
            file.write(" ".join(["labels", *map(str, model.labels)]).encode() + b"\n")
        np.savetxt(file, answers, ["%.17g", *["%g"] * (answers.shape[1] - 1)])
    if model.kind in (EPSILON_SVR, NU_SVR):
        if probable:
            yield f"The errors follow a Laplace distribution with sigma={model.prob_a[0]:g}"
        error, correlation = _regression_figures(answers[:, 0], y)
        yield f"Mean squared error = {error:g} (regression)"
        yield f"Squared correlation coefficient = {correlation:g} (regression)"
    else:
        right = int((answers[:, 0] == y).sum())
        yield f"Accuracy = {100 * right / len(y):g}% ({right}/{len(y)}) (classification)"
