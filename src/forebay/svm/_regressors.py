from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin, RegressorMixin

from forebay._system.arrays import Array
from forebay.svm._estimator import ADDED, Estimator
from forebay.svm._model import Model
from forebay.svm._problems import EPSILON_SVR, NU_SVR, ONE_CLASS


class _Regressor(RegressorMixin, Estimator):  # type: ignore[misc]
    """The `fit` that `SVR` and `NuSVR` share."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to a dense, CSR or memory-mapped X, or to a square precomputed kernel matrix."""
        with self._afresh():
            X, y = self._checked_with(X, y, y_numeric=True)
            self._fit(X, np.asarray(y, float), self._weights(sample_weight, len(y)), np.empty(0))
        return self


class SVR(_Regressor):
    __doc__ = "Support vector regression, in which errors up to `epsilon` cost nothing.\n" + ADDED
    _kind = EPSILON_SVR

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        epsilon: float = 0.1,
        shrinking: bool = True,
        cache_size: float | None = None,
        verbose: bool = False,
        max_iter: int = -1,
        memory: Any = None,
        working_set_size: int | None = None,
        n_jobs: int | None = None,
        device: Any = "cpu",
    ) -> None:
        self._keep(locals())


class NuSVR(_Regressor):
    __doc__ = (
        "Support vector regression with at most `nu` of the samples outside the tube.\n" + ADDED
    )
    _kind = NU_SVR

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float | None = None,
        verbose: bool = False,
        max_iter: int = -1,
        memory: Any = None,
        working_set_size: int | None = None,
        n_jobs: int | None = None,
        device: Any = "cpu",
    ) -> None:
        self._keep(locals())


class OneClassSVM(OutlierMixin, Estimator):  # type: ignore[misc]
    __doc__ = "Outlier detection: find a region that holds all but `nu` of the samples.\n" + ADDED
    _kind = ONE_CLASS

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        nu: float = 0.5,
        shrinking: bool = True,
        cache_size: float | None = None,
        verbose: bool = False,
        max_iter: int = -1,
        memory: Any = None,
        working_set_size: int | None = None,
        n_jobs: int | None = None,
        device: Any = "cpu",
    ) -> None:
        self._keep(locals())

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to X. `y` is ignored."""
        with self._afresh():
            X = X if callable(self.kernel) else self._checked(X)
            count = X.shape[0] if hasattr(X, "shape") else len(X)
            self._fit(X, np.ones(count), self._weights(sample_weight, count), np.empty(0))
        return self

    def _adopt(self, model: Model) -> None:
        super()._adopt(model)
        self.offset_ = model.rho

    def decision_function(self, X: Any) -> Array:
        """Return a score that is positive for inliers and negative for outliers."""
        return self._decide(X, lambda _, decisions: decisions[:, 0])

    def score_samples(self, X: Any) -> Array:
        """Return the decision function without its offset."""
        return self.decision_function(X) + self.offset_
