"""A pickled SVM is stored data. It names forebay's modules and classes, so they cannot move."""

import pickle
from pathlib import Path

import numpy as np
import sklearn.svm

X = np.array([[0, 0], [0, 1], [1, 0], [4, 4], [4, 5], [5, 4], [0, 8], [1, 8], [0, 9.0]])


def test_svms_pickled_by_an_earlier_release_predict_as_libsvm_does():
    stored = pickle.loads((Path(__file__).parent / "fixtures/svm-v1.pickle").read_bytes())
    classifier = sklearn.svm.SVC(gamma=0.1, tol=1e-6).fit(X, list("aaabbbccc"))
    regressor = sklearn.svm.SVR(gamma=0.1, tol=1e-6).fit(X, X.sum(axis=1))
    new = X + 0.3
    assert stored["SVC"].predict(new).tolist() == list("aaabbbccc")
    expected = classifier.decision_function(new)
    np.testing.assert_allclose(stored["SVC"].decision_function(new), expected, atol=1e-4)
    np.testing.assert_allclose(stored["SVR"].predict(new), regressor.predict(new), atol=1e-4)
