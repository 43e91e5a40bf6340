"""Decide from the worst row whether float32 is precise enough to train or to predict.

The rounding error in a value of the kernel, K(x, z), is about ε × size(x) × size(z), where ε is the
precision of the type and a row's *size* follows from its length (Cauchy-Schwarz):

    linear, polynomial   (|gamma| ‖x‖² + |coef0|) ^ (degree / 2)
    sigmoid              (|gamma| ‖x‖² + |coef0|) ^ (1 / 2)
    RBF                  (gamma ‖x‖²) ^ (1 / 2), where x is centred

An RBF value is 0 unless z is near x, so its error is ε × size(x)² wherever z lies. A decision sums
such errors, weighted by the coefficients. They are independent, so they add as squares, except for
the error in z itself, which is in proportion to the whole sum.
"""

import math
from typing import NamedTuple

import numpy as np

from forebay._system.arrays import Array
from forebay.svm._model import Model, pairs_of
from forebay.svm._points import LINEAR, POLY, PRECOMPUTED, RBF, InputSpace, Kernel

DEFAULT_TOLERANCE = 1e-3
HARMLESS_ERROR = 1e-4
"""A rounding error in the decisions that is accepted, however fine the tolerance is."""

_ALWAYS_EXACT = 512
"""Up to this many points or support vectors, float32 gains nothing worth having."""
# Within these limits, no product or power leaves the range of float32.
_MOST_SCALE, _MOST_SIZE = 1e20, 1e7
_MOST_TRAINING_SIZE = 64.0
_FLOAT32_ERROR = 2.0**-22
"""The relative error of a few float32 roundings."""
_ROUNDED_ERROR = 3e-5
"""The error of a `_rounded` product, relative to its rows' lengths: three standard deviations."""
_LEAST_ROUNDED = 2048
"""With fewer points, rounding them takes about as long as it saves."""
_CORRECTABLE = 10
"""An error of this many tolerances leaves so little to correct that the same rows serve for it."""


def sizes(kernel: Kernel, norms: Array) -> Array:
    """The size of rows with these squared lengths, and at least 1."""
    with np.errstate(over="ignore"):
        base = abs(kernel.scale) * norms + abs(kernel.coef0) * (kernel.kind not in (RBF, LINEAR))
        return np.maximum(base, 1) ** (kernel.degree / 2 if kernel.kind == POLY else 0.5)


def _may_use_float32(space: InputSpace, count: int) -> bool:
    return (
        count > _ALWAYS_EXACT
        and space.kernel.kind not in (LINEAR, PRECOMPUTED)
        and space.method != "differences"
        and 1 / _MOST_SCALE < abs(space.kernel.scale) < _MOST_SCALE
    )


def precision_for(space: InputSpace, count: int, weight: float, tolerance: float) -> type:
    """The type in which to start training on `count` rows whose coefficients may reach `weight`."""
    if not _may_use_float32(space, count):
        return np.float64
    size = float(sizes(space.kernel, space.norms.max(keepdims=True))[0])
    is_enough = size < _MOST_TRAINING_SIZE and _FLOAT32_ERROR * weight * size**2 < tolerance
    return np.float32 if is_enough else np.float64


def may_round(space: InputSpace, count: int, weight: float, tolerance: float) -> bool:
    """Whether training that starts in float32 may take its rows from 16-bit products."""
    if space.kernel.kind != RBF or space.method != "product" or count < _LEAST_ROUNDED:
        return False
    size = float(sizes(space.kernel, space.norms.max(keepdims=True))[0])
    return _ROUNDED_ERROR * weight * size**2 < _CORRECTABLE * tolerance


def float64_error(space: InputSpace, rows: Array, coefficients: Array) -> float:
    """The error that float64 leaves in the decision for a typical one of these rows."""
    if space.kernel.kind not in (LINEAR, POLY) or not coefficients.any():
        return 0.0
    row_sizes, used = sizes(space.kernel, space.norms[rows]), coefficients != 0
    typical = float(np.partition(row_sizes, len(rows) // 2)[len(rows) // 2])
    with np.errstate(over="ignore"):
        return 2.0**-53 * float(np.abs(coefficients[used] * row_sizes[used]).max()) * typical


def is_surely_exact(space: InputSpace, count: int, weight: float) -> bool:
    """Whether any `count` rows train in float64, which serves for coefficients up to `weight`."""
    if space.kernel.kind not in (LINEAR, POLY):
        return count <= _ALWAYS_EXACT
    size = float(sizes(space.kernel, space.norms.max(keepdims=True))[0])
    return count <= _ALWAYS_EXACT and 2.0**-53 * weight * size * size < HARMLESS_ERROR


def margin_error(space: InputSpace, rows: Array, coefficients: Array, is_free: Array) -> float:
    """The error that float64 leaves in the decision for the longest support vector on the margin.

    A row beyond the margin may be far longer, but then its decision grows with its error.
    """
    if space.kernel.kind not in (LINEAR, POLY) or not is_free.any():
        return float64_error(space, rows, coefficients)
    row_sizes = sizes(space.kernel, space.norms[rows])
    with np.errstate(over="ignore"):
        return 2.0**-53 * float(np.linalg.norm(coefficients * row_sizes) * row_sizes[is_free].max())


class Allowance(NamedTuple):
    """Which rows a model may decide in less than float64."""

    size: float
    """The largest size of a row that float32 serves. It is below 1 if float32 serves none."""
    rounded_errors: Array
    """For each pair, the error that 16-bit products leave in the decision for a row of size 1."""
    sum_dtype: type
    """The type in which a model of more than two classes sums a run of one class's terms."""


def allowance_for(model: Model, space: InputSpace, run: int) -> Allowance:
    """Bound the errors. `space` is the support vectors', and `run` terms are summed at once."""
    kernel, none = model.kernel, Allowance(0.0, np.empty(0), np.float64)
    if not model.tolerance or not _may_use_float32(space, len(model.support)):
        return none
    sv_sizes = sizes(kernel, space.norms)
    if sv_sizes.max() > _MOST_SIZE or np.abs(model.coefficients).max() > _MOST_SCALE:
        return none
    # A loose tolerance for training does not permit decisions that disagree with the coefficients.
    allowed = min(model.tolerance, DEFAULT_TOLERANCE) / _FLOAT32_ERROR
    spread, sums = _lengths(model, sv_sizes), np.abs(model.rho)
    if kernel.kind != RBF:
        powers = max(kernel.degree, 1) if kernel.kind == POLY else 1
        worst = max(float(((powers + 1) * spread + powers * sums).max()), 1e-300)
        return Allowance(min(allowed / worst, _MOST_SIZE), np.empty(0), np.float64)
    errors = _lengths(model, sv_sizes**2 / 2 + 1) + sums
    if errors.max() > allowed:
        return none
    # The terms of a run have one sign, so the sum that is rounded grows with the run's length.
    with_runs = errors + run / 4 * _lengths(model, np.ones(len(sv_sizes)))
    sum_dtype = np.float32 if with_runs.max() <= allowed else np.float64
    return Allowance(_MOST_SIZE, _ROUNDED_ERROR * math.log(2) * spread, sum_dtype)


def _lengths(model: Model, factors: Array) -> Array:
    """For each pair, the length of its coefficients once each is multiplied by its factor."""
    if len(model.rho) == 1:
        return np.linalg.norm(model.coefficients * factors, axis=1)  # type: ignore[no-any-return]
    squares, starts = np.zeros(len(model.rho)), model.starts
    for label, pairs in enumerate(pairs_of(len(model.labels))):
        part = slice(starts[label], starts[label + 1])
        squares[pairs] += np.square(model.coefficients[:, part] * factors[part]).sum(axis=1)
    return np.sqrt(squares)
