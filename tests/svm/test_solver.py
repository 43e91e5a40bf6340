import _thread
import json
import os
import pickle
import threading
import time
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from making import ROOT, python
from sklearn.datasets import load_svmlight_file
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import hinge_loss, pairwise_kernels

from forebay import svm
from forebay.errors import BudgetError, UsageError

NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]


def data(name, count, width=4, seed=0, density=1.0, classes=2):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, width)) * (random.random((count, width)) < density)
    y = x @ random.normal(size=width) / np.sqrt(width * density) + random.normal(0, 0.3, count)
    return x, (y.argsort().argsort() * classes // count if name.endswith("SVC") else y)


def decisions(model, x):
    return model.predict(x) if "SVR" in type(model).__name__ else model.decision_function(x)


def beta_of(model, count):
    beta, found = np.zeros(count), model.dual_coef_
    beta[model.support_] = (found.toarray() if scipy.sparse.issparse(found) else found)[0]
    return beta


def gap(model, gram, y):
    """A C-SVC's distance from optimal, worked out in float64 from its attributes alone."""
    beta, signs = beta_of(model, len(y)), 2.0 * y - 1
    gradient = gram @ beta - signs
    low, high = np.minimum(signs, 0) * model.C, np.maximum(signs, 0) * model.C
    return gradient[beta > low + 1e-9].max() - gradient[beta < high - 1e-9].min()


@settings(max_examples=60)
@given(
    name=st.sampled_from(NAMES),
    kernel=st.sampled_from(["linear", "poly", "rbf"]),
    power=st.integers(-3, 5),
    size=st.sampled_from([None, 2, 3, 8, 17]),
    weighted=st.booleans(),
    sparse=st.booleans(),
    seed=st.integers(0, 99),
)
def test_all_five_agree_with_scikit_learn(name, kernel, power, size, weighted, sparse, seed):
    # On a kernel of low rank, a large C takes either solver a very long time.
    assume(power < 1 or (size is None and (power < 3 or kernel == "rbf")))
    x, y = data(name, 40, 6, seed, 0.7)
    if (name, kernel) == ("OneClassSVM", "linear"):
        x = np.abs(x)  # Around the origin, the optimum is w = 0, which scikit-learn never reaches.
    x[-4:], y[-4:] = x[:4], y[:4]
    weights = np.random.default_rng(seed).uniform(0.5, 2, 40) if weighted else None
    options = {"kernel": kernel, "tol": 1e-8, "coef0": 1.0}
    options |= {"C": 10.0**power} if name in ("SVC", "SVR", "NuSVR") else {}
    options |= {} if name in ("SVC", "SVR") else {"nu": 0.61}
    theirs = getattr(sklearn.svm, name)(**options).fit(x, y, weights)
    ours = getattr(svm, name)(**options, working_set_size=size)
    ours.fit(scipy.sparse.csr_matrix(x) if sparse else x, y, weights)
    test = data(name, 30, 6, seed + 1)[0]
    found, expected = decisions(ours, test), decisions(theirs, test)
    if len(np.unique(np.abs(theirs.dual_coef_).round(12))) < 4:
        # With hardly a free variable, a range of intercepts is optimal.
        found, expected = found - ours.intercept_, expected - theirs.intercept_
    assert found == pytest.approx(expected, abs=2e-4, rel=2e-4)


@pytest.mark.parametrize("size", [None, 3, 17])
@pytest.mark.parametrize("seed", range(3))
def test_one_linear_class_around_the_origin_ends_at_a_w_of_zero(seed, size):
    x = np.random.default_rng(seed).normal(size=(20, 6))
    x = np.vstack([x, -x / 2])
    model = svm.OneClassSVM(kernel="linear", nu=0.61, tol=1e-8, working_set_size=size).fit(x)
    assert model.dual_coef_.sum() == pytest.approx(0.61 * len(x))
    assert 0 < model.dual_coef_.min() <= model.dual_coef_.max() <= 1
    assert model.dual_coef_ @ x[model.support_] == pytest.approx(0, abs=2e-4)
    assert model.intercept_ == pytest.approx(0, abs=2e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("width", "density", "memory"),
    [(5, 1, None), (300, 1, None), (300, 0.2, None), (3000, 0.01, None), (300, 1, "5MB")],
)
def test_each_way_of_computing_rows_agrees_and_threads_change_nothing(name, width, density, memory):
    x, y = data(name, 700, width, density=density)
    x = scipy.sparse.csr_matrix(x) if density < 1 else x
    theirs = getattr(sklearn.svm, name)(kernel="precomputed", tol=1e-5)
    gram = pairwise_kernels(x, metric="rbf", gamma=(gamma := 1 / (width * density)))
    options = {"gamma": gamma, "working_set_size": 64, "memory": memory, "tol": 1e-4}
    one, three = (getattr(svm, name)(**options, n_jobs=jobs).fit(x, y) for jobs in (1, 3))
    assert decisions(one, x) == pytest.approx(decisions(theirs.fit(gram, y), gram), abs=3e-3)
    assert np.array_equal(decisions(one, x), decisions(three, x))


@pytest.mark.parametrize("cost", [1e-3, 1, 1e3, 1e5])
@pytest.mark.parametrize("kernel", ["rbf", "sigmoid"])
def test_the_gap_is_met_in_float64(kernel, cost):
    x, y = data("SVC", 1700, 12)
    model = svm.SVC(C=cost, kernel=kernel, gamma=0.2, coef0=-0.5).fit(x, y)
    gram = pairwise_kernels(x, metric=kernel, filter_params=True, gamma=0.2, coef0=-0.5)
    assert gap(model, gram, y) < 1.2e-3
    beta = beta_of(model, len(y))
    assert model.objective_ == pytest.approx(beta @ gram @ beta / 2 - np.abs(beta).sum(), 1e-5)


def test_float32_that_has_drifted_is_followed_by_float64(monkeypatch):
    monkeypatch.setattr("forebay.svm._solver.precision_for", lambda *_: np.float32)
    x, y = data("SVC", 600, 3)
    model = svm.SVC(C=1e4, gamma=2, tol=1e-5).fit(x, y)
    assert gap(model, pairwise_kernels(x, metric="rbf", gamma=2), y) < 1.1e-5


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize("name", NAMES)
def test_an_offset_of_a_million_changes_nothing(name, kernel):
    if (name, kernel) == ("OneClassSVM", "linear"):
        return  # That model does depend on the origin.
    x, y = data(name, 600, classes=3)
    options = {"kernel": kernel, "gamma": 0.3, "tol": 1e-5}
    plain, moved = (decisions(getattr(svm, name)(**options).fit(at, y), at) for at in (x, x + 1e6))
    assert moved == pytest.approx(plain, abs=2e-3)


def test_the_history_tells_the_truth(capsys):
    x, y = data("SVC", 2500)
    model = svm.SVC(C=3, working_set_size=128, verbose=True).fit(x, y)
    history, margins = model.history_, model.decision_function(x)
    assert [record["round"] for record in history] == list(range(1, len(history) + 1))
    assert sum(record["inner_steps"] for record in history) == model.n_iter_[0]
    assert (np.diff([record["dual"] for record in history]) <= 0).all()
    assert all(r["working_set_size"] == 128 and r["rows_reused"] >= 64 for r in history[1:])
    last, beta = history[-1], beta_of(model, len(y))
    assert last["hinge_loss"] == pytest.approx(hinge_loss(y, margins), 2e-3)
    primal = beta @ (margins - model.intercept_) / 2 + 3 * len(y) * hinge_loss(y, margins)
    assert last["primal"] == pytest.approx(primal, 1e-4) == -model.objective_
    assert "round 2  gap" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_crawling_fit_keeps_every_round_and_little_memory():
    x, y = data("SVC", 300)
    options = {"C": 1e6, "working_set_size": 2, "max_iter": 3000}
    roomy = svm.SVC(**options).fit(x, y)
    tracemalloc.start()
    try:
        tight = svm.SVC(memory="4MB", **options).fit(x, y)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 200_000  # The packed records alone are over 300,000 bytes.
    copy = pickle.loads(pickle.dumps(tight))
    assert [record["round"] for record in tight.history_] == list(range(1, 3001))
    assert json.loads(json.dumps(tight.history_)) == copy.history_
    assert [r["dual"] for r in tight.history_] == [r["dual"] for r in roomy.history_]
    assert len(tight.set_params(max_iter=5).fit(x, y).history_) == 5
    assert not hasattr(svm.SVC(), "history_")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_hopeless_fit_returns():
    model = svm.SVC(kernel="poly", degree=2, gamma=1).fit([[1, 99999], [2, 99999]], [0, 1])
    assert len(model.history_) < 100


def test_a_solver_that_stops_short_raises_unless_max_iter_allows_it():
    x, y = data("SVC", 200)
    with pytest.raises(UsageError, match="precision of float64"):
        svm.SVC(kernel="poly", gamma=1).fit(x + 1e9, y)
    with pytest.warns(ConvergenceWarning, match="precision of float64"):
        assert svm.SVC(kernel="poly", gamma=1, max_iter=10**6).fit(x + 1e9, y).fit_status_ == 1
    with pytest.warns(ConvergenceWarning, match="7 steps"):
        assert svm.SVC(max_iter=7).fit(x, y).n_iter_ == [7]


@pytest.mark.parametrize("classes", [2, 4])
def test_ctrl_c_ends_a_fit(classes, monkeypatch):
    # A jump would end the fit too soon, and `max_iter` would also leave out the descent on w.
    monkeypatch.setattr("forebay.svm._interior.affordable_rank", lambda *_: 0)
    x, y = data("SVC", 3000, classes=classes)
    svm.SVC(kernel="linear").fit(x[:200], y[:200])
    before = threading.active_count()
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        svm.SVC(kernel="linear", C=1e9).fit(x, y)
    deadline = time.monotonic() + 20
    while threading.active_count() > before and time.monotonic() < deadline:
        time.sleep(0.05)
    assert threading.active_count() <= before


def test_a_budget_that_cannot_work_names_the_least_that_does():
    x, y = data("SVC", 3000)
    with pytest.raises(BudgetError, match="at least") as caught:
        svm.SVC(memory="1MB").fit(x, y)
    least = str(caught.value).partition("at least ")[2].partition(".\n")[0]
    assert svm.SVC(memory=least).fit(x, y).score(x, y) > 0.8


def test_memory_measured_from_outside_keeps_to_the_budget(tmp_path):
    code = """
        import numpy as np, scipy.sparse
        from outside import growth
        from forebay.svm import SVC
        random = np.random.default_rng(0)
        def measure(x, y, small, **options):
            SVC(**options).fit(x[small], y[small]).predict(x[small])
            with growth() as grown:
                model = SVC(**options).fit(x, y)
                model.predict_proba(x) if model.probability else model.predict(x)
            print(grown[0])
        places = np.arange(2000).repeat(50), random.integers(0, 10**6, 100_000)
        x = scipy.sparse.csr_matrix((random.random(100_000), places), (2000, 10**6))
        measure(x, np.arange(2000) % 2, slice(600), memory="64MB", probability=True)
        x = random.normal(size=(2000, 5))
        measure(x, np.arange(2000) // 30, slice(60), memory="16MB")
        y = np.arange(100_000) % 2
        np.save("x.npy", (random.normal(size=(100_000, 200)) / 9 + y[:, None]).astype("f4"))
        measure(np.load("x.npy", "r"), y, slice(600), memory="50MB", gamma=0.001)
    """
    printed = python(code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")})
    assert (np.array(printed.split(), int) < [64e6, 16e6, 50e6]).all()


@pytest.mark.parametrize(
    "options", [{"working_set_size": 2048}, {"working_set_size": 4096}, {"memory": "64MB"}]
)
def test_a9a_reaches_the_reference_objective(public_data, options):
    import lzma

    with lzma.open(public_data / "svm/a9a.train.xz") as file:
        x, y = load_svmlight_file(file)
    assert svm.SVC(gamma=1 / 123, **options).fit(x, y).objective_ == pytest.approx(-11596.36, 1e-5)


def test_a_few_rows_with_a_huge_stand_in_value_are_right():
    x, y = data("SVC", 1500, 5)
    x[::100, 0] = 99_999
    ours, theirs = (module.SVC(gamma=0.5).fit(x, y) for module in (svm, sklearn.svm))
    assert decisions(ours, x) == pytest.approx(decisions(theirs, x), abs=5e-3)
    x[::100, 0] = 1e12  # The kernel is the same, since those rows were already out of reach.
    far = decisions(svm.SVC(gamma=0.5).fit(x, y), x)
    x[::100, 0] = 99_999
    assert far == pytest.approx(decisions(theirs, x), abs=5e-3)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("width", "density"), [(10, 1), (150, 1), (200, 0.05)])
def test_a_linear_kernel_starts_near_the_optimum_and_ends_on_it(name, width, density):
    x, y = data(name, 1700, width, density=density)
    x = (x + (name == "OneClassSVM") * np.abs(x)) / np.sqrt(width * density)
    x = scipy.sparse.csr_matrix(x) if density < 1 else x
    # A limit on the steps rules the descent out.
    ours, plain = (getattr(svm, name)(kernel="linear", max_iter=n).fit(x, y) for n in (-1, 10**9))
    assert ours.objective_ == pytest.approx(plain.objective_, 3e-4)
    assert beta_of(ours, 1700).sum() == pytest.approx(beta_of(plain, 1700).sum(), abs=1e-8)
    assert np.sum(ours.n_iter_) < np.sum(plain.n_iter_)


@given(st.integers(1, 20), st.integers(1, 300), st.integers(-20, 18), st.integers(0, 99))
@settings(max_examples=30)
def test_rounded_products_are_near_the_true_ones(count, width, power, seed):
    from forebay.svm import _rounded

    random = np.random.default_rng(seed)
    points = (random.standard_cauchy((64, width)).clip(-9, 9) * 2.0**power).astype(np.float32)
    points[1], rows = 0, points[:count]
    found = _rounded.products(_rounded.rounded(rows), _rounded.lay_out(points))[:count]
    norms = np.linalg.norm(points.astype(float), axis=1)
    assert (np.abs(found - rows @ points.T) <= 1e-4 * np.outer(norms[:count], norms)).all()


@pytest.mark.parametrize("classes", [2, 3])
def test_labels_from_rounded_products_are_those_of_the_decisions(classes):
    x, y = data("SVC", 900, 200, classes=classes)
    model = svm.SVC(decision_function_shape="ovo").fit(x, y)
    near, far = x[y == 0][:150], x[y == 1][:150]
    for _ in range(14):  # Halving brings pairs of rows to within rounding of a boundary.
        middle = (near + far) / 2
        is_near = (model.decision_function(middle).reshape(150, -1)[:, :1] > 0) == (classes == 3)
        near, far = np.where(is_near, middle, near), np.where(is_near, far, middle)
    asked = np.concatenate([near, far, x[:100]])
    few_at_a_time = np.concatenate([model.predict(part) for part in np.split(asked, 4)])
    clear = np.abs(model.decision_function(asked).reshape(400, -1)).min(axis=1) > 5e-6
    assert clear[:300].sum() > 100
    assert np.array_equal(model.predict(asked)[clear], few_at_a_time[clear])


@pytest.mark.parametrize("unit", [1e-24, 1e19])
def test_the_unit_of_dense_rows_changes_no_decision(unit):
    x = np.random.default_rng(0).normal(size=(600, 200))
    plain, scaled = (
        svm.SVC().fit(own, x[:, 0] > 0).decision_function(own) for own in (x, x * unit)
    )
    assert scaled == pytest.approx(plain, abs=5e-3)


def test_linear_rows_beyond_float32_are_solved_without_the_descent():
    x = np.random.default_rng(0).normal(size=(200, 3)) * 1e40
    model, y = svm.SVC(kernel="linear", working_set_size=64), x[:, 0] > 0
    assert model.fit(x, y).score(x, y) == 1
