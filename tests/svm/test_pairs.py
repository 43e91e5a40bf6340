"""Small pairs that are solved together get the answers that the solver gives each one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forebay import svm
from forebay.errors import UsageError
from forebay.svm import _pairs, _solution


def classes(count, seed=0):
    random = np.random.default_rng(seed)
    y = random.permutation(np.arange(6 * count) % count)
    x = random.normal(size=(len(y), 4)) + random.normal(size=(count, 4))[y]
    x[-3:], y[-3:] = x[:3], y[:3]
    return x, y, random.uniform(0.5, 2, len(y)) * (np.arange(len(y)) != 5)


@settings(max_examples=20)
@given(
    model=st.sampled_from([svm.SVC(), svm.SVC(C=300), svm.NuSVC(nu=0.1)]),
    kernel=st.sampled_from(["linear", "poly", "rbf"]),
    count=st.sampled_from([3, 4, 13]),
    seed=st.integers(0, 99),
)
def test_together_or_alone_makes_no_difference(model, kernel, count, seed):
    def fitted():
        model.set_params(kernel=kernel, coef0=1).fit(*classes(count, seed))
        history = [record | {"seconds": 0} for record in model.history_]
        return [model.support_, model.dual_coef_, model.intercept_, model.n_iter_], history

    together, history = fitted()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_pairs, "takes", lambda *_: False)
        alone, expected = fitted()
    assert all(map(np.array_equal, together, alone))
    for found, record in zip(history, expected, strict=True):
        assert found.pop("pair") == record.pop("pair")
        assert found == pytest.approx(record, abs=1e-7)


def test_easy_pairs_never_reach_the_solver(monkeypatch):
    monkeypatch.setattr(_solution, "solve", None)
    x, y, _ = classes(13)
    assert svm.SVC(C=30).fit(x, y).score(x, y) > 0.9


def test_a_nu_that_one_pair_cannot_meet_is_refused():
    x, y, _ = classes(4)
    with pytest.raises(UsageError, match="infeasible"):
        svm.NuSVC(nu=0.5).fit(x, y, np.where(y == 3, 0.1, 1))
