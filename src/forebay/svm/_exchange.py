import dataclasses
import os
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from forebay._system.local_paths import local_path
from forebay.errors import UsageError
from forebay.svm._classifiers import SVC, NuSVC
from forebay.svm._estimator import Estimator
from forebay.svm._model_file import read_model, write_model
from forebay.svm._points import KERNELS
from forebay.svm._regressors import SVR, NuSVR, OneClassSVM


def load_model(path: str | os.PathLike[str]) -> Any:
    """Load a fitted estimator from a LIBSVM, ThunderSVM or forebay model file.

    Feature 1 in the file is column 0 of X, and X may have any number of columns. The file does not
    store `C`, `nu` or `epsilon`, so they have their default values. It also does not store the
    support vectors' indices in the training data.
    """
    model = read_model(local_path(path, "path"))
    model = model.in_order(np.argsort(model.labels))
    kernel = model.kernel
    arguments: dict[str, Any] = {"kernel": KERNELS[kernel.kind], "degree": kernel.degree}
    arguments |= {"gamma": kernel.gamma, "coef0": kernel.coef0}
    if model.classifies:
        arguments["probability"] = bool(len(model.prob_a))
    estimator = (SVC, NuSVC, OneClassSVM, SVR, NuSVR)[model.kind](**arguments)
    estimator._is_loaded = True
    estimator._adopt(model)
    estimator.n_features_in_, estimator.fit_status_ = model.vectors.shape[1], 0
    estimator.shape_fit_, estimator.history_ = model.vectors.shape, []
    estimator.n_iter_ = np.zeros(len(model.rho), np.int64) if model.classifies else 0
    estimator.objective_ = np.nan
    return estimator


def save_model(estimator: Any, path: str | os.PathLike[str]) -> None:
    """Save a fitted estimator, without rounding, as a file that LIBSVM's svm-predict reads."""
    if not isinstance(estimator, Estimator) or callable(estimator.kernel):
        raise UsageError("save_model takes one of forebay's SVMs with a named kernel, then a path.")
    check_is_fitted(estimator)
    model = estimator._model
    if model.classifies:
        labels = model.labels
        if labels.dtype.kind not in "biuf" or (labels % 1).any() or np.abs(labels).max() >= 2**31:
            raise UsageError(
                "LIBSVM's files have whole numbers as labels, and these are "
                f"{labels[:3].tolist()}.\n"
                "Encode the labels as numbers, or pickle the estimator."
            )
        model = dataclasses.replace(model, labels=labels.astype(np.int64))
        model = model.in_order(np.argsort(model.tie_ranks))
    write_model(model, local_path(path, "path"))
