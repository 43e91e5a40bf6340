import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    validate_data,
)

from forebay._system.arrays import Array
from forebay._system.limits import cpu_share
from forebay._system.options import check_int, choice, real
from forebay._system.sizes import MIB
from forebay.errors import ForebayWarning, UsageError
from forebay.memory.budget import Budget, as_budget, unreserved
from forebay.svm import _matrix, _predicting, _training
from forebay.svm._matrix import Csr, Matrix
from forebay.svm._model import Model, pairs_of
from forebay.svm._points import KERNELS, LINEAR, PRECOMPUTED, Kernel
from forebay.svm._problems import EPSILON_SVR, NU_SVR
from forebay.svm._records import Record
from forebay.svm._solution import FitSpec, trouble
from forebay.svm._solver import Limits

ADDED = """
    It takes the arguments of scikit-learn's estimator of the same name, plus the following.

    Args:
        memory: A size or a shared `Budget`, for fitting and predicting. `cache_size` sets the same
            limit in MB. X and the fitted model do not count towards it. A GPU's `Budget` limits
            the memory that fitting uses on that GPU.
        working_set_size: The number of variables optimized in each round of the solver, at least 2.
            By default it is chosen from the data and the budget.
        n_jobs: The number of threads. The default is this process's share of the CPUs.
        device: "cpu", or a GPU to fit on.

    Attributes:
        objective_: After fitting, the dual objective as LIBSVM prints it. With more than two
            classes, it is an array with one value per pair of classes.
        history_: After fitting, one dict for each round of the solver.
    """


# Less work than this takes less time than counting the CPUs and starting threads.
_LEAST_SHARED_WORK = 20_000_000


class _ConvergenceWarning(ConvergenceWarning, ForebayWarning):  # type: ignore[misc]
    """A warning that a filter for either base class catches."""


def _positive(name: str, value: Any, most: float = math.inf) -> float:
    if real(name, value, 0, most) == 0:
        raise UsageError(f"{name} must be above 0.")
    return float(value)


def _is_clean(X: Any, *y: Any) -> bool:
    """Whether scikit-learn's checks, which outlast a small fit, would pass these unchanged."""
    return (
        all(type(array) is np.ndarray for array in (X, *y))
        and X.ndim == 2
        and 0 < X.size < 1 << 16
        and X.dtype in (np.float64, np.float32)
        and all(array.shape == X.shape[:1] and array.dtype.kind in "iuf" for array in y)
        and all(np.isfinite(array).all() for array in (X, *y))
    )


def as_matrix(X: Any) -> Matrix:
    if not scipy.sparse.issparse(X):
        return X  # type: ignore[no-any-return]
    if not X.has_canonical_format:
        (X := X.copy()).sum_duplicates()
    return Csr(X.indptr, X.indices, X.data, X.shape[1])


def _as_scipy(matrix: Matrix) -> Any:
    if isinstance(matrix, Csr):
        return scipy.sparse.csr_matrix(
            (matrix.values, matrix.indices, matrix.indptr), matrix.shape, float
        )
    return np.asarray(matrix, float)


class Estimator(BaseEstimator):  # type: ignore[misc]
    """The argument checks, fitting and prediction that the five estimators share."""

    _kind: ClassVar[int]
    _model: Model
    _is_loaded = False

    def _keep(self, arguments: dict[str, Any]) -> None:
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = self.kernel != "precomputed"
        return tags

    @contextlib.contextmanager
    def _afresh(self) -> Iterator[None]:
        """Clear the results of an earlier fit, and restore them if this fit raises."""
        before = vars(self).copy()
        try:
            self.__dict__ = {
                name: value
                for name, value in before.items()
                if not name.endswith("_") and name not in ("_is_loaded", "_histories")
            }
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _budget(self) -> tuple[Budget, float]:
        """Return the budget, and the most bytes to take from it."""
        if self.cache_size is not None and self.memory is not None:
            raise UsageError("Give memory or cache_size, not both.")
        if self.cache_size is not None:
            return as_budget(int(_positive("cache_size", self.cache_size) * MIB)), math.inf
        is_gpus = isinstance(self.memory, Budget) and self.memory.device != "cpu"
        budget = as_budget(None if is_gpus else self.memory)
        # Fits that run at once, as in a grid search on threads, share the default budget.
        return budget, unreserved(budget) / 2 if self.memory is None or is_gpus else math.inf

    def _threads(self, matrix: Matrix, others: int) -> int:
        """Return the number of threads for the kernel between `matrix` and `others` points."""
        if self.n_jobs is not None and check_int("n_jobs", self.n_jobs, -1024, 1024) == 0:
            raise UsageError("n_jobs cannot be 0.")
        if len(matrix) * others * (_matrix.values_a_row(matrix) + 32) < _LEAST_SHARED_WORK:
            return 1
        if self.n_jobs is None:
            return cpu_share()
        return int(self.n_jobs if self.n_jobs > 0 else max(cpu_share() + 1 + self.n_jobs, 1))

    def _checked(self, X: Any, *y: Any, **options: Any) -> Any:
        is_mapped = isinstance(X, np.ndarray) and _matrix.is_mapped(X)
        options |= {
            "accept_sparse": self.kernel != "precomputed" and "csr",
            "dtype": "numeric" if is_mapped else [np.float64, np.float32],
            # A mapped file is checked as it is read, a tile at a time.
            "ensure_all_finite": not is_mapped or self.kernel == "precomputed",
        }
        if self._is_loaded and options.get("reset") is False:
            del options["reset"]  # A model file does not say how wide its data was.
            return check_array(X, **options)
        if _is_clean(X, *y) and not is_mapped and not hasattr(self, "feature_names_in_"):
            if options.get("reset", True):
                self.n_features_in_ = X.shape[1]
            if self.n_features_in_ == X.shape[1]:
                return (X, *y) if y else X
        return validate_data(self, X, *y, **options)

    def _checked_with(self, X: Any, y: Any, **options: Any) -> Any:
        if not callable(self.kernel):
            return self._checked(X, y, **options)
        check_consistent_length(X, y)  # Its rows may be anything, such as text.
        return X, validate_data(self, y=y, **options)

    def _kernel(self, matrix: Matrix) -> Kernel:
        if callable(self.kernel) or self.kernel == "precomputed":
            if matrix.shape[0] != matrix.shape[1]:
                raise UsageError(f"Precomputed matrix must be a square matrix, not {matrix.shape}.")
            return Kernel(PRECOMPUTED)
        kind = KERNELS.index(choice("kernel", self.kernel, KERNELS))
        if not isinstance(self.gamma, str):
            gamma = real("gamma", self.gamma, 0)
        elif choice("gamma", self.gamma, ["scale", "auto"]) == "auto" or kind == LINEAR:
            gamma = 1 / matrix.shape[1]
        else:
            variance = _matrix.variance(matrix, max(MIB // (16 * matrix.shape[1]), 1))
            gamma = 1 / (matrix.shape[1] * variance) if variance else 1.0
        coef0, degree = real("coef0", self.coef0), check_int("degree", self.degree, 0, 1 << 20)
        return Kernel(kind, gamma, coef0, degree)

    def _weights(self, sample_weight: Any, count: int) -> Array:
        weights = np.asarray(1 if sample_weight is None else sample_weight, float)
        if weights.shape not in ((), (count,)) or not np.isfinite(weights).all():
            raise UsageError(f"sample_weight must be {count} finite numbers, not {weights.shape}.")
        if not (weights > 0).any():
            raise UsageError("Invalid input: all sample weights are zero or negative.")
        return np.broadcast_to(weights, (count,)).copy()

    def _fit(self, X: Any, y: Array, weights: Array, labels: Array) -> None:
        self._training_rows = X if callable(self.kernel) else None
        matrix = self._gram(X) if callable(self.kernel) else as_matrix(X)
        (budget, most), size = self._budget(), self.working_set_size
        limits = Limits(
            _positive("tol", self.tol),
            check_int("max_iter", self.max_iter, -1),
            bool(self.shrinking),
            None if size is None else check_int("working_set_size", size, 2),
            most,
            self._threads(matrix, len(matrix)),
            _training.device_for(self.device, self.memory),
        )
        probability = bool(getattr(self, "probability", False))
        settings = FitSpec(
            self._kind,
            self._kernel(matrix),
            _positive("C", getattr(self, "C", 1)),
            _positive("nu", getattr(self, "nu", 1), 1),
            real("epsilon", getattr(self, "epsilon", 0), 0),
            probability,
            int(check_random_state(self.random_state).randint(2**31 - 1)) if probability else 0,
            limits,
        )
        model, solutions = _training.train(
            settings, matrix, y, weights, labels, budget, bool(self.verbose)
        )
        self._adopt(model)
        self.shape_fit_ = matrix.shape
        steps, objectives = np.array([[s.steps, s.objective] for s in solutions]).T
        self.n_iter_ = steps.astype(np.int64) if model.classifies else int(steps[0])
        self.objective_ = objectives if len(solutions) > 1 else float(objectives[0])
        pairs = model.pairs or [(0, 0)]
        self._histories = {pair: s.history for pair, s in zip(pairs, solutions, strict=True)}
        self.fit_status_ = int(bool(text := trouble(solutions, limits.tolerance)))
        if text:
            warnings.warn(text, _ConvergenceWarning, stacklevel=3)

    @functools.cached_property
    def history_(self) -> list[Record]:
        # The dicts take six times the room of the packed records, so they are made on request.
        return self._records()

    def _records(self) -> list[Record]:
        if "_histories" not in vars(self):
            raise AttributeError(f"This {type(self).__name__} has no history_ until it is fitted.")
        return [
            record | {"pair": pair} if len(self._histories) > 1 else record
            for pair, history in self._histories.items()
            for record in history
        ]

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has `history_` as a plain list, since the records may be in a temporary file."""
        state = dict(super().__getstate__())
        if state.pop("_histories", None) and "history_" not in state:
            state["history_"] = self._records()
        return state

    def _shown(self) -> Model:
        """Return the model that the public attributes describe."""
        return self._model

    def _adopt(self, model: Model) -> None:
        """Set scikit-learn's attributes, whose signs differ from LIBSVM's for two classes."""
        self._model, self._gamma = model, model.kernel.gamma
        model = self._shown()
        sign = -1 if model.classifies and len(model.labels) == 2 else 1
        self.support_ = model.support.astype(np.int32)
        self.n_support_ = model.counts.astype(np.int32)
        is_gram = model.kernel.kind == PRECOMPUTED
        self.support_vectors_ = np.empty((0, 0)) if is_gram else _as_scipy(model.vectors)
        self.dual_coef_, self.intercept_ = sign * model.coefficients, -sign * model.rho
        if isinstance(model.vectors, Csr) and not is_gram and not self._is_loaded:
            self.dual_coef_ = scipy.sparse.csr_matrix(self.dual_coef_)

    @property
    def coef_(self) -> Any:
        """The weights of a linear kernel. A classifier has one row per pair of classes."""
        if self.kernel != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        check_is_fitted(self)
        model, rows = self._shown(), self.dual_coef_
        if len(model.rho) > 1:
            pairs = np.repeat(pairs_of(len(model.labels)), model.counts, axis=0).T
            indices = pairs.ravel(), np.tile(np.arange(pairs.shape[1]), len(pairs))
            rows = scipy.sparse.csr_matrix(
                (model.coefficients.ravel(), indices), (len(model.rho), pairs.shape[1])
            )
        return rows @ self.support_vectors_

    def _gram(self, X: Any) -> Array:
        gram = self.kernel(X, self._training_rows)
        return check_array(gram.toarray() if scipy.sparse.issparse(gram) else gram)  # type: ignore[no-any-return]

    def _decide(
        self, X: Any, reduce: Callable[[Model, Array], Array], *, signs: bool = False
    ) -> Array:
        check_is_fitted(self)
        X, model = X if callable(self.kernel) else self._checked(X, reset=False), self._model
        matrix = self._gram(X) if callable(self.kernel) else as_matrix(X)
        if model.kernel.kind == PRECOMPUTED and matrix.shape[1] <= model.support.max(initial=0):
            raise UsageError("X must have a column for each sample that the model was trained on.")
        (budget, most), threads = self._budget(), self._threads(matrix, len(model.support))
        with _training.reserved(budget, min(most, _predicting.WANTED_BYTES)) as memory:
            return _predicting.decide(
                model, matrix, lambda d: reduce(model, d), memory, threads, signs=signs
            )

    def predict(self, X: Any) -> Array:
        """Return the prediction for each row. `OneClassSVM` returns 1 or -1."""
        return self._decide(X, _predicting.answers, signs=self._kind not in (EPSILON_SVR, NU_SVR))
