import pickle

import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from sklearn.base import clone
from sklearn.datasets import load_iris, make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from forebay import svm
from forebay.errors import UsageError

NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]
X, Y = make_blobs(150, 3, centers=3, cluster_std=4, random_state=0)
LABELS = np.array([7, -1, 3])[Y]


def excused(estimator):
    """Some of those that scikit-learn excuses for its own estimators."""
    reason = "The solver stops at a tolerance, and gamma='scale' does not see the weights."
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    names += ["check_class_weight_classifiers"] * isinstance(estimator, svm.NuSVC)
    return dict.fromkeys(names, reason)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([getattr(svm, name)() for name in NAMES], expected_failed_checks=excused)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", NAMES)
def test_defaults_and_attributes_are_scikit_learns(name):
    ours, theirs = (getattr(module, name)() for module in (svm, sklearn.svm))
    differing = {
        key for key, value in theirs.get_params().items() if ours.get_params()[key] != value
    }
    assert differing <= {"cache_size", "probability"}
    for kernel, x in (("rbf", 50 * X), ("linear", X / 5)):
        for model in (ours, theirs):
            model.set_params(kernel=kernel, tol=1e-8, **{"nu": 0.513} if "Nu" in name else {}).fit(
                x, LABELS
            )
        if (name, kernel) == ("OneClassSVM", "linear"):
            continue  # Its w is zero here, so the support vectors are not unique.
        for attribute in ("support_", "n_support_", "support_vectors_", "dual_coef_", "intercept_"):
            assert getattr(ours, attribute) == pytest.approx(getattr(theirs, attribute), abs=3e-3)
        if kernel == "linear":
            assert ours.coef_ == pytest.approx(theirs.coef_, abs=1e-3)


@pytest.mark.parametrize(
    "options", [{"decision_function_shape": "ovo"}, {"break_ties": True}, {"class_weight": {7: 9}}]
)
def test_many_classes_are_decided_as_by_scikit_learn(options):
    ours, theirs = (module.SVC(tol=1e-7, **options).fit(X, LABELS) for module in (svm, sklearn.svm))
    assert ours.decision_function(2 * X) == pytest.approx(theirs.decision_function(2 * X), abs=1e-4)
    assert np.array_equal(ours.predict(2 * X), theirs.predict(2 * X))
    assert ours.objective_.shape == (3,)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_probabilities_follow_the_sorted_classes_and_change_no_prediction():
    model = svm.SVC(probability=True, random_state=0).fit(X, LABELS)
    found = model.predict_proba(X)
    expected = sklearn.svm.SVC(probability=True, random_state=0).fit(X, LABELS).predict_proba(X)
    assert model.classes_.tolist() == [-1, 3, 7]
    assert np.abs(found - expected).mean() < 0.02
    assert np.array_equal(model.predict(X), svm.SVC().fit(X, LABELS).predict(X))
    assert np.abs(clone(model).fit(X[::-1], LABELS[::-1]).predict_proba(X) - found).mean() < 0.02


def test_weights_equal_repeats_and_a_given_kernel_equals_linear():
    weights, options = np.arange(150) % 3, {"tol": 1e-9, "C": 0.1}
    expected = svm.SVC(kernel="linear", **options).fit(X, LABELS, weights).decision_function(X)
    rows = np.arange(150).repeat(weights)
    for kernel, x, test in (
        ("linear", scipy.sparse.coo_matrix(X[rows]), X),
        ("precomputed", X[rows] @ X[rows].T, X @ X[rows].T),
        (lambda a, b: a @ b.T, X[rows], X),
    ):
        found = svm.SVC(kernel=kernel, **options).fit(x, LABELS[rows]).decision_function(test)
        assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_a_model_survives_pickle_and_its_file(name, tmp_path):
    options = {"probability": True} if name.endswith("C") else {}
    model = getattr(svm, name)(gamma=1 / 3, **options).fit(X, LABELS)
    svm.save_model(model, tmp_path / "model")
    for copy in (pickle.loads(pickle.dumps(model)), svm.load_model(tmp_path / "model")):
        assert (type(copy), copy.gamma) == (type(model), 1 / 3)
        assert np.array_equal(copy.dual_coef_, model.dual_coef_)
        assert np.array_equal(copy.predict(X), model.predict(X))
        assert not options or np.array_equal(copy.predict_proba(X), model.predict_proba(X))


def test_a_pipeline_is_searched_on_two_processes():
    pipeline = make_pipeline(StandardScaler(), svm.SVC(memory="50MB"))
    search = GridSearchCV(pipeline, {"svc__gamma": [1e3, 0.1]}, n_jobs=2, cv=2, error_score="raise")
    assert search.fit(*load_iris(return_X_y=True)).best_params_ == {"svc__gamma": 0.1}


@pytest.mark.parametrize(
    "options",
    [
        {"C": 0},
        {"kernel": "cubic"},
        {"working_set_size": 1},
        {"memory": "1GB", "cache_size": 5},
        {"device": "cuda:99"},
    ],
)
def test_a_wrong_argument_is_refused(options):
    with pytest.raises(UsageError):
        svm.SVC(**options).fit(X, LABELS)


@pytest.mark.parametrize("absent", [[0], [2], [0, 3]])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("name", ["SVC", "NuSVC"])
def test_a_class_with_no_weight_is_as_if_its_rows_were_gone(name, form, absent):
    x, y = make_blobs(80, centers=4 * np.eye(4), random_state=0)
    kept = ~np.isin(y, absent)
    options = {"kernel": "linear", "probability": True, "random_state": 0, "tol": 1e-7}
    options["break_ties"] = True
    model = getattr(svm, name)(**options).fit(form(x), y, kept.astype(float))
    rest = getattr(svm, name)(**options).fit(x[kept], y[kept])

    assert np.array_equal(model.predict(x), rest.predict(x))
    assert np.array_equal(model.decision_function(x).argmax(1), rest.predict(x))
    assert model.predict_proba(x)[:, rest.classes_] == pytest.approx(
        rest.predict_proba(x), abs=1e-4
    )
    assert (model.predict_log_proba(x)[:, absent] == -np.inf).all()
    assert np.array_equal(model.n_support_, np.bincount(y[model.support_], minlength=4))
    pairs = model.set_params(decision_function_shape="ovo").decision_function(x)
    assert pairs.shape == (80, 6)
    assert pairs == pytest.approx(x @ model.coef_.T + model.intercept_, abs=1e-5)


@pytest.mark.parametrize("error", [KeyboardInterrupt, UsageError])
@pytest.mark.parametrize("kernel", ["rbf", lambda a, b: a @ b.T / 99], ids=["named", "callable"])
@pytest.mark.parametrize("name", NAMES)
def test_a_fit_that_fails_leaves_the_estimator_as_it_was(name, kernel, error, monkeypatch):
    def fail(*_):
        raise error

    fresh, fitted = getattr(svm, name)(kernel=kernel), getattr(svm, name)(kernel=kernel).fit(X, Y)
    expected = fitted.predict(X)
    # Each solved problem makes one of these, whether it was solved alone or with others.
    monkeypatch.setattr("forebay.svm._solution.Solution", fail)
    for model in (fresh, fitted):
        with pytest.raises(error):
            model.fit(X[:50, :2], LABELS[:50])
    with pytest.raises(NotFittedError):
        fresh.predict(X)
    assert np.array_equal(fitted.predict(X), expected)
