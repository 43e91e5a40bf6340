"""Problems on which pairs of variables crawl end soon, at an optimum that NumPy confirms."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.metrics import pairwise_kernels

from forebay import svm
from forebay.errors import UsageError
from forebay.svm import _solver


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    """A fit that does not jump raises after 1,000 steps a row."""
    monkeypatch.setattr(_solver, "_MOST_STEPS", 5000)


def skewed(count, width, seed=0):
    random = np.random.default_rng(seed)
    x = random.lognormal(size=(count, width))
    return x, np.log(x).sum(axis=1) + 2 * random.normal(size=count)


def duality_gap(model, x, y):
    """The primal objective less the dual, over the primal. It is 0 only at the optimum."""
    options = {"gamma": model._gamma, "degree": model.degree, "coef0": model.coef0}
    gram = pairwise_kernels(x, metric=model.kernel, filter_params=True, **options)
    beta = np.zeros(len(y))
    beta[model.support_] = scipy.sparse.csr_matrix(model.dual_coef_).toarray()[0]
    assert np.abs(beta).max() <= model.C
    assert abs(beta.sum()) < 1e-9 * model.C
    f, square = gram @ beta + model.intercept_, beta @ gram @ beta
    if isinstance(model, svm.SVC):
        losses, gain = 1 - (2 * y - 1) * f, beta @ (2 * y - 1)
    elif isinstance(model, svm.SVR):
        losses, gain = np.abs(f - y) - model.epsilon, beta @ y - model.epsilon * np.abs(beta).sum()
    else:
        epsilon = np.quantile(np.abs(f - y), 1 - model.nu)
        losses, gain = np.abs(f - y) - epsilon, beta @ y - model.C * model.nu * len(y) * epsilon
    primal = square / 2 + model.C * np.maximum(losses, 0).sum()
    return abs(primal + square / 2 - gain) / primal


@pytest.mark.parametrize(("size", "stored"), [(None, np.asarray), (64, scipy.sparse.csr_matrix)])
def test_a_linear_kernel_with_a_large_cost_on_noisy_classes(size, stored):
    x, y = skewed(300, 5)
    model = svm.SVC(kernel="linear", C=1e4, working_set_size=size).fit(stored(x), y > 0)
    assert duality_gap(model, x, y > 0) < 1e-4
    assert model.history_[-1]["gap"] < model.tol
    assert sum(record["inner_steps"] for record in model.history_) == model.n_iter_[0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["SVR", "NuSVR"])
def test_a_quartic_regression_on_skewed_rows(name, seed):
    x, y = skewed(200, 2, seed)
    model = getattr(svm, name)(kernel="poly", degree=4, coef0=seed % 2, C=100).fit(x, y)
    assert duality_gap(model, x, y) < 1e-4


def test_a_problem_beyond_float64_is_refused_before_the_limit_on_steps():
    with pytest.raises(UsageError, match=r"precision of float64.*Scale the features"):
        svm.SVR(kernel="poly", degree=4, gamma=100, C=100).fit(*skewed(300, 2))


def test_a_fit_that_fails_for_want_of_room_to_jump_names_the_budget():
    x, y = skewed(1500, 40)
    model = svm.SVC(kernel="linear", C=1e4, n_jobs=1)
    with pytest.raises(UsageError, match="a larger memory budget"):
        model.set_params(memory="5MB").fit(x, y > 0)
    assert duality_gap(model.set_params(memory="16MB").fit(x, y > 0), x, y > 0) < 1e-4
