import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from forebay._system.arrays import Array
from forebay._system.atomic import write_output
from forebay.errors import DataError
from forebay.svm import _matrix
from forebay.svm._data_file import bad_line, format_rows, numbered_lines, parse_rows
from forebay.svm._matrix import Csr
from forebay.svm._model import Model
from forebay.svm._points import LINEAR, POLY, PRECOMPUTED, SIGMOID, Kernel
from forebay.svm._problems import C_SVC, NU_SVC, TYPES

_KERNELS = ("linear", "polynomial", "rbf", "sigmoid", "precomputed")
_KEYS = "svm_type kernel_type degree gamma coef0 nr_class total_sv rho label proba probb nr_sv"
_INTEGER_KEYS = ("degree", "nr_class", "total_sv", "label", "nr_sv")


def write_model(model: Model, path: Path) -> None:
    kernel = model.kernel
    header = {
        "degree": [kernel.degree] if kernel.kind == POLY else [],
        "gamma": [] if kernel.kind in (LINEAR, PRECOMPUTED) else [kernel.gamma],
        "coef0": [kernel.coef0] if kernel.kind in (POLY, SIGMOID) else [],
        "nr_class": [len(model.labels) if model.classifies else 2],
        "total_sv": [len(model.support)],
        "rho": model.rho.tolist(),
        "label": model.labels.tolist(),
        "probA": model.prob_a.tolist(),
        "probB": model.prob_b.tolist(),
        "nr_sv": model.counts.tolist() if model.classifies else [],
    }
    lines = [f"svm_type {TYPES[model.kind]}\n", f"kernel_type {_KERNELS[kernel.kind]}\n"]
    lines += (
        " ".join([key, *(f"{number:.17g}" for number in numbers)]) + "\n"
        for key, numbers in header.items()
        if numbers or key == "rho"
    )
    with write_output(path) as file:
        file.writelines(map(str.encode, itertools.chain(lines, ["SV\n"], _vector_lines(model))))


def _vector_lines(model: Model) -> Iterator[str]:
    for rows in _matrix.tiles(len(model.support), 256):
        heads, part = model.coefficients[:, rows].T, _matrix.take(model.vectors, rows)
        if model.kernel.kind == PRECOMPUTED:
            indptr = np.arange(len(rows) + 1)
            serials = Csr(indptr, np.zeros(len(rows), int), model.support[rows] + 1, 1)
            yield from format_rows(heads, serials, 0)
            continue
        if not isinstance(part, Csr):
            owners, indices = np.nonzero(part)
            indptr = np.searchsorted(owners, np.arange(len(rows) + 1))
            part = Csr(indptr, indices, part[owners, indices].astype(float), part.shape[1])
        yield from format_rows(heads, part, 1, lambda value: repr(value).removesuffix(".0"))


class _ModelHeader:
    """The key-value lines of a LIBSVM model file, up to the line `SV`."""

    def __init__(self, path: Path, lines: Iterator[tuple[int, str]]) -> None:
        self._path, self.entries = path, dict[str, tuple[int, list[str]]]()
        for number, line in lines:
            key, *words = line.lower().split()
            if key == "sv" and not words:
                return
            if key in self.entries or key not in (*_KEYS.split(), "prob_density_marks"):
                raise bad_line(path, number, f"{key!r:.40} does not belong here in a LIBSVM model")
            self.entries[key] = number, words
        raise DataError(f"{path} is cut short, or is no LIBSVM model: it has no line SV.")

    def _entry(self, key: str) -> tuple[int, list[str]]:
        if key not in self.entries:
            raise DataError(f"{self._path} lacks the line {key}.")
        return self.entries[key]

    def name(self, key: str, names: tuple[str, ...]) -> int:
        number, words = self._entry(key)
        if len(words) != 1 or words[0] not in names:
            raise bad_line(self._path, number, f"{key} must be one of {', '.join(names)}")
        return names.index(words[0])

    def numbers(self, key: str, count: int, least: float = -math.inf) -> Array:
        number, words = self._entry(key)
        try:
            values = np.array(words, float)
        except ValueError:
            values = np.array([math.nan])
        is_int = key in _INTEGER_KEYS
        if (
            len(values) != count
            or not (np.isfinite(values) & (values >= least)).all()
            or (is_int and ((values % 1).any() or (np.abs(values) >= 2**31).any()))
        ):
            kind = "whole numbers" if is_int else "numbers"
            raise bad_line(self._path, number, f"{key} must have {count} {kind} in their range")
        return values.astype(np.int64) if is_int else values


def read_model(path: Path) -> Model:
    with numbered_lines(path, is_saved=True) as lines:
        header = _ModelHeader(path, lines)
        kind, form = header.name("svm_type", TYPES), header.name("kernel_type", _KERNELS)
        classifies = kind in (C_SVC, NU_SVC)
        classes = int(header.numbers("nr_class", 1, 1)[0]) if classifies else 2
        rho = header.numbers("rho", pairs := classes * (classes - 1) // 2)
        # ThunderSVM ends a linear model with its weights.
        vector_lines = itertools.takewhile(lambda entry: not entry[1].startswith("coef"), lines)
        heads, vectors, numbers = parse_rows(
            path, vector_lines, classes - 1, int(form != PRECOMPUTED)
        )
    kernel = Kernel(
        form,
        0.0 if form in (LINEAR, PRECOMPUTED) else float(header.numbers("gamma", 1, 0)[0]),
        float(header.numbers("coef0", 1)[0]) if form in (POLY, SIGMOID) else 0.0,
        int(header.numbers("degree", 1, 0)[0]) if form == POLY else 3,
    )
    total = header.numbers("total_sv", 1, 0)
    labels = header.numbers("label", classes) if classifies else np.empty(0)
    counts = header.numbers("nr_sv", classes, 0) if classifies else total
    if not total[0] == counts.sum() == len(vectors):
        raise DataError(
            f"{path} is cut short or damaged: it has {len(vectors):,} support vectors, total_sv "
            f"says {total[0]:,}, and the classes have {counts.sum():,}."
        )
    if len(np.unique(labels)) < len(labels):
        raise DataError(f"{path} has a label twice.")
    support = (
        serial_numbers(path, vectors, numbers) if form == PRECOMPUTED else np.arange(len(vectors))
    )
    prob_a = header.numbers("proba", pairs) if "proba" in header.entries else np.empty(0)
    prob_b = header.numbers("probb", pairs) if classifies and len(prob_a) else np.empty(0)
    coefficients = np.ascontiguousarray(heads.T)
    ranks = np.arange(len(labels))
    return Model(
        kind, kernel, vectors, support, coefficients, rho, labels, counts, prob_a, prob_b, ranks
    )


def serial_numbers(path: Path, rows: Csr, lines: Array) -> Array:
    """Return the 0-based training sample that each row of a precomputed kernel names."""
    starts = rows.indptr[:-1]
    serials = np.append(rows.values, 0)[starts]
    bad = (np.diff(rows.indptr) == 0) | (np.append(rows.indices, 1)[starts] != 0)
    if (bad := bad | (serials < 1) | (serials >= 2**31) | (serials % 1 != 0)).any():
        raise bad_line(
            path, lines[bad.argmax()], "a precomputed row starts with 0:its number, from 1"
        )
    return serials.astype(np.int64) - 1
