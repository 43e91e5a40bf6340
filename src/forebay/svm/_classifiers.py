from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from forebay._system.arrays import Array
from forebay._system.options import choice
from forebay.errors import UsageError
from forebay.svm import _predicting
from forebay.svm._estimator import ADDED, Estimator
from forebay.svm._model import Model
from forebay.svm._problems import C_SVC, NU_SVC


def _one_against_rest(model: Model, decisions: Array) -> Array:
    """Return the votes, with ties broken by the summed decisions, scaled into ±1/3."""
    sums = np.zeros((len(model.labels), len(decisions)))
    for pair, (i, j) in enumerate(model.pairs):
        sums[i] += decisions[:, pair]
        sums[j] -= decisions[:, pair]
    return _predicting.votes(model, decisions) + (sums / (3 * (np.abs(sums) + 1))).T  # type: ignore[no-any-return]


class _Classifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    """The methods that `SVC` and `NuSVC` share."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to a dense, CSR or memory-mapped X, or to a square precomputed kernel matrix."""
        choice("decision_function_shape", self.decision_function_shape, ["ovr", "ovo"])
        with self._afresh():
            X, y = self._checked_with(X, y)
            if y.dtype.kind not in "iu":
                check_classification_targets(y)
            labels, codes = np.unique(y, return_inverse=True)
            weights = self._weights(sample_weight, len(y))
            class_weights = np.ones(len(labels))
            if self.class_weight is not None:
                class_weights = compute_class_weight(self.class_weight, classes=labels, y=y)
            weights *= class_weights[codes]
            if len(weighted := np.unique(codes[weights > 0])) < 2:
                raise UsageError(f"It takes two classes with weight; got {len(weighted)} class.")
            self.classes_, self.class_weight_ = labels, class_weights
            self._fit(X, np.searchsorted(weighted, codes), weights, labels[weighted])
        return self

    def _adopt(self, model: Model) -> None:
        if self._is_loaded:
            self.classes_, self.class_weight_ = model.labels, np.ones(len(model.labels))
        super()._adopt(model)
        shown = self._shown()
        self.probA_, self.probB_ = shown.prob_a, shown.prob_b

    def _shown(self) -> Model:
        return self._model.among(self.classes_)

    def _for_all_classes(self, values: Array, absent: float) -> Array:
        """Add a column of `absent` for each class that had no weight, which the model lacks."""
        if len(self._model.labels) == len(self.classes_):
            return values
        wide = np.full((len(values), len(self.classes_)), absent, values.dtype)
        wide[:, np.searchsorted(self.classes_, self._model.labels)] = values
        return wide

    def _for_all_pairs(self, decisions: Array) -> Array:
        if len(self._model.labels) == len(self.classes_):
            return decisions
        wide = np.tile(self.intercept_, (len(decisions), 1))
        wide[:, self._model.pairs_among(self.classes_)] = decisions
        return wide

    def decision_function(self, X: Any) -> Array:
        """Return a score per class or pair. With two classes, positive means the second."""
        check_is_fitted(self)
        if len(self.classes_) == 2:
            return self._decide(X, lambda _, decisions: -decisions[:, 0])
        if self.decision_function_shape == "ovo":
            return self._for_all_pairs(self._decide(X, lambda _, decisions: decisions))
        return self._for_all_classes(self._decide(X, _one_against_rest), -1)

    def predict(self, X: Any) -> Array:
        """Return the class with the most votes, regardless of `probability`."""
        check_is_fitted(self)
        if self.break_ties and self.decision_function_shape == "ovo":
            raise UsageError("break_ties must be False when decision_function_shape is 'ovo'")
        if self.break_ties and len(self.classes_) > 2:
            return self._decide(
                X, lambda model, d: model.labels[_one_against_rest(model, d).argmax(1)]
            )
        return super().predict(X)

    def _has_probabilities(self) -> bool:
        if not self.probability:
            raise AttributeError("predict_proba is not available when probability=False")
        return True

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """Return probabilities, with one column for each of `classes_`."""
        check_is_fitted(self)
        if not len(self._model.prob_a):
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )
        return self._for_all_classes(self._decide(X, _predicting.chances), 0)

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):  # A class with no weight has a probability of 0.
            return np.log(self.predict_proba(X))  # type: ignore[no-any-return]


class SVC(_Classifier):
    __doc__ = "C-support vector classification, one-vs-one for more than two classes.\n" + ADDED
    _kind = C_SVC

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float | None = None,
        class_weight: Any = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        memory: Any = None,
        working_set_size: int | None = None,
        n_jobs: int | None = None,
        device: Any = "cpu",
    ) -> None:
        self._keep(locals())


class NuSVC(_Classifier):
    __doc__ = (
        "Support vector classification with at most `nu` of the samples in the margin.\n" + ADDED
    )
    _kind = NU_SVC

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float | None = None,
        class_weight: Any = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        memory: Any = None,
        working_set_size: int | None = None,
        n_jobs: int | None = None,
        device: Any = "cpu",
    ) -> None:
        self._keep(locals())
