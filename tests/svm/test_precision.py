"""Decisions agree with float64 NumPy on the model's own coefficients, whatever the rows' sizes."""

import itertools

import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from scipy.spatial.distance import cdist
from sklearn.datasets import dump_svmlight_file
from sklearn.exceptions import ConvergenceWarning

from forebay import svm
from forebay.errors import UsageError
from forebay.svm import _predicting, _solver


def noisy(name, x, classes=2):
    y = np.tanh(x[:, 0] - np.median(x[:, 0])) + np.random.default_rng(1).normal(size=len(x))
    return y.argsort().argsort() * classes // len(x) if name.endswith("SVC") else y


def dense(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix


def decisions(model, x):
    return model.predict(x) if "SVR" in type(model).__name__ else model.decision_function(x)


def by_coefficients(model, x):
    vectors, weights = dense(model.support_vectors_), dense(model.dual_coef_)
    if model.kernel == "rbf":
        gram = np.exp(-model.gamma * cdist(x, vectors, "sqeuclidean"))
    else:
        gram = model.gamma * x @ vectors.T + model.coef0
        gram = gram**model.degree if model.kernel == "poly" else np.tanh(gram)
    if len(weights) == 1:
        return gram @ weights[0] + model.intercept_
    owners = np.repeat(np.arange(len(weights) + 1), model.n_support_)
    pairs = itertools.combinations(range(len(weights) + 1), 2)
    columns = [weights[j - 1] * (owners == i) + weights[i] * (owners == j) for i, j in pairs]
    return gram @ np.transpose(columns) + model.intercept_


@pytest.fixture
def types(monkeypatch):
    """The types in which kernel values were computed, for training and for prediction."""
    seen, converge, decide = set(), _solver._Solver._converge, _predicting._Predictor.decisions

    def training(solver, plan, f):
        seen.add(("fit", plan.dtype))
        return converge(solver, plan, f)

    def predicting(predictor, rows, **options):
        seen.add(("predict", predictor._dtype))
        return decide(predictor, rows, **options)

    monkeypatch.setattr(_solver._Solver, "_converge", training)
    monkeypatch.setattr(_predicting._Predictor, "decisions", predicting)
    return seen


def test_a_quartic_on_one_heavy_tailed_feature():
    random = np.random.default_rng(0)
    x = random.standard_t(4, (1000, 1))
    x = (x - x.mean()) / x.std()
    y = random.random(1000) < 0.52 + 0.05 * np.tanh(x[:, 0])
    options = {"C": 100, "gamma": 0.96, "tol": 0.01, "class_weight": {0: 1.05, 1: 0.95}}
    model = svm.SVC(kernel="poly", degree=4, **options).fit(x, y)
    expected = by_coefficients(model, x)
    assert model.decision_function(x) == pytest.approx(expected, abs=1e-3)
    assert np.array_equal(model.predict(x), expected > 0)


@pytest.mark.parametrize("kernel", ["poly", "sigmoid", "rbf"])
@pytest.mark.parametrize(
    ("name", "classes", "sparse"),
    [("SVC", 2, False), ("SVC", 3, True), ("SVR", 1, True), ("OneClassSVM", 1, False)],
)
def test_heavy_tails_and_rows_far_larger_than_the_training_rows(name, classes, sparse, kernel):
    x = np.random.default_rng(0).standard_t(3, (1200, 2)) / 2
    options = {"decision_function_shape": "ovo"} if name == "SVC" else {}
    model = getattr(svm, name)(kernel=kernel, gamma=0.3, coef0=0.5, **options)
    stored = scipy.sparse.csr_matrix if sparse else np.asarray
    model.fit(stored(x), noisy(name, x, classes))
    assert len(model.support_) > 512
    asked = np.concatenate([x, x[:50] * 30, x[:50] * 1e4, x[:50] * 1e40])
    expected = by_coefficients(model, asked)
    assert decisions(model, stored(asked)) == pytest.approx(expected, abs=1e-3, rel=1e-8)


@pytest.mark.parametrize(("classes", "cost"), [(2, 30), (3, 10), (2, 1000)])
def test_many_large_coefficients_of_one_sign_add_up_precisely(classes, cost):
    x = np.random.default_rng(0).normal(size=(1500, 1))
    model = svm.SVC(C=cost, gamma=0.1, decision_function_shape="ovo")
    model.fit(x, noisy("SVC", x, classes))
    assert model.decision_function(x) == pytest.approx(by_coefficients(model, x), abs=5e-4)


@pytest.mark.parametrize("kernel", ["poly", "sigmoid", "rbf"])
@pytest.mark.parametrize("width", [20, 200])
def test_well_scaled_data_stays_in_float32(kernel, width, types):
    x = np.random.default_rng(0).normal(size=(1200, width))
    model = svm.SVC(kernel=kernel, gamma=1 / width).fit(x, noisy("SVC", x))
    assert model.decision_function(x) == pytest.approx(by_coefficients(model, x), abs=1e-4)
    assert types == {("fit", np.float32), ("predict", np.float32)}


def test_one_long_row_is_enough_to_train_in_float64(types):
    x = np.random.default_rng(0).normal(size=(700, 20))
    x[301] *= 30
    y, options = noisy("SVC", x), {"kernel": "poly", "gamma": 0.05}
    ours, theirs = svm.SVC(**options).fit(x, y), sklearn.svm.SVC(**options).fit(x, y)
    assert types == {("fit", np.float64)}
    assert decisions(ours, x) == pytest.approx(decisions(theirs, x), abs=5e-3, rel=5e-3)


@pytest.mark.parametrize("name", ["SVC", "SVR", "OneClassSVM"])
@pytest.mark.parametrize(("stand_in", "share"), [(1e9, 0.1), (1e30, 0.6)])
def test_rbf_with_a_huge_stand_in_for_missing_values(name, stand_in, share, tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 4)) * (random.random((300, 4)) < 0.8)
    y = noisy(name, x)
    x[random.random(300) < share, 1] = stand_in
    gram = np.exp(-0.5 * cdist(x, x, "sqeuclidean"))
    theirs = getattr(sklearn.svm, name)(kernel="precomputed", tol=1e-6).fit(gram, y)
    for rows, size in ((x, None), (scipy.sparse.csr_matrix(x), 32)):
        ours = getattr(svm, name)(gamma=0.5, tol=1e-6, working_set_size=size).fit(rows, y)
        assert decisions(ours, rows) == pytest.approx(decisions(theirs, gram), abs=1e-4)
    svm.save_model(ours, tmp_path / "model")
    wider = np.column_stack([x, np.arange(300) % 2])
    expected = (decisions(ours, x) - ours.intercept_) * np.exp(-0.5 * wider[:, 4]) + ours.intercept_
    assert decisions(svm.load_model(tmp_path / "model"), wider) == pytest.approx(expected, abs=1e-9)


def test_rounded_products_keep_the_labels_when_the_nearest_rows_show_no_error():
    x = np.random.default_rng(0).normal(size=(800, 200))
    model = svm.SVC(gamma=0.005, C=10).fit(x, x[:, 0] > 0)
    # Without an intercept, rows that are out of the kernel's reach have the smallest decisions.
    model._model.rho[:] = model.intercept_[:] = 0
    sides = by_coefficients(model, x) > 0
    low, high = x[~sides][:200], x[sides][:200]
    for _ in range(15):
        middle = (low + high) / 2
        is_high = by_coefficients(model, middle)[:, None] > 0
        low, high = np.where(is_high, low, middle), np.where(is_high, middle, high)
    asked = np.concatenate([x[:100] * 100, low, high])
    clear = np.abs(expected := by_coefficients(model, asked)) > 1e-5
    assert clear.sum() > 200
    assert np.array_equal(model.predict(asked)[clear], expected[clear] > 0)


def test_the_default_limit_on_steps_raises(monkeypatch):
    monkeypatch.setattr(_solver, "_MOST_STEPS", 1000)
    x = np.random.default_rng(0).normal(size=(60, 3)) * [1, 1e2, 1e4]
    with pytest.raises(UsageError, match=r"(?s)60,000 steps.*max_iter="):
        svm.SVC(kernel="precomputed", C=100).fit(x @ x.T, noisy("SVC", x))


def test_a_tolerance_finer_than_float64_gives_the_right_model(monkeypatch):
    monkeypatch.setattr(_solver, "_MOST_STEPS", 1000)
    x = np.random.default_rng(0).normal(size=(200, 3))
    y = noisy("SVC", x)
    with pytest.warns(ConvergenceWarning):
        ours = svm.SVC(tol=1e-300).fit(x, y)
    theirs = sklearn.svm.SVC(tol=1e-9).fit(x, y)
    assert decisions(ours, x) == pytest.approx(decisions(theirs, x), abs=1e-5)


@pytest.fixture
def data_file(tmp_path, monkeypatch):
    """Its classes overlap, so a huge polynomial kernel uses up the solver's steps."""
    monkeypatch.setattr(_solver, "_MOST_STEPS", 1000)
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(120, 2))
    dump_svmlight_file(x, noisy("SVC", x), "data", zero_based=False)


def test_a_point_of_the_grid_that_is_not_solved_has_no_score(data_file, command, blank_charts):
    line = "svm grid -t 1 -log2c 0,0,1 -log2g -2,38,40 -v 2 --log - data"
    printed = command(*line.split()).out
    assert f"-g {2**38:.10g}  accuracy nan" in printed
    assert "Best: -c 1 -g 0.25," in printed


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("grid -t 1 -log2c 0,0,1 -log2g 38,38,1 -v 2 data", "any point"),
        ("train -t 1 -g 1e12 data", "did not reach"),
        ("train -w-1 5 data", "classes are 0, 1"),
        ("train -s 1 -w1 5 data", "not of -s 1"),
        ("train data s3://bucket/model", "is a URL"),
    ],
)
def test_commands_refuse_what_would_give_a_wrong_model(line, cause, data_file, command):
    assert cause in command("svm", *line.split(), status=2).err


def test_nu_svc_refuses_a_margin_that_rounding_hides_from_its_longest_support_vectors():
    rng = np.random.default_rng(81)
    x, y = rng.standard_t(1, (60, 2)), rng.integers(0, 2, 60)
    with pytest.raises(UsageError, match="no margin"):
        svm.NuSVC(nu=0.3, kernel="poly", degree=2, gamma=0.5).fit(x, y)
    model = svm.NuSVC(nu=0.3, kernel="poly", degree=2, gamma=0.5).fit(x, abs(x[:, 0]) > 1)
    np.testing.assert_allclose(model.decision_function(x), by_coefficients(model, x), 1e-6, 1e-6)
