"""Dense, wide rows: the products, and training from 16-bit ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics.pairwise import rbf_kernel

from forebay import svm
from forebay.svm import _dense, _drift, _precision


@settings(max_examples=25)
@given(
    count=st.sampled_from([1, 5, 6, 7, 200]),
    width=st.integers(1, 600),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_products_are_those_of_numpy(count, width, dtype):
    # Small whole numbers have exact sums in any order.
    rows, points = np.split(
        np.random.default_rng(width).integers(-9, 10, (count + 192, width)).astype(dtype), [count]
    )
    groups = np.zeros(_dense.shape_for(192, width, dtype), dtype)
    _dense.fill(points[:70], groups, 0)
    _dense.fill(points[70:], groups, 70)
    assert np.array_equal(_dense.products(rows, groups, 64, 512), rows @ points[64:].T)


@pytest.mark.parametrize(("cost", "corrects"), [(0.1, False), (30, True)])
def test_training_from_rounded_products_meets_the_gap_in_float64(cost, corrects, monkeypatch):
    random, types, exact = np.random.default_rng(0), set(), _drift.Drift._exact
    x = random.normal(size=(1200, 10)) @ random.normal(size=(10, 160)) / 3
    signs = np.sign(x[:, 0] + random.normal(size=len(x)))

    def watched(drift, chosen, plan):
        types.add(plan.dtype)
        return exact(drift, chosen, plan)

    monkeypatch.setattr(_precision, "_LEAST_ROUNDED", 0)
    monkeypatch.setattr(_drift.Drift, "_exact", watched)
    one, three = (svm.SVC(C=cost, gamma=0.001, n_jobs=jobs).fit(x, signs) for jobs in (1, 3))
    assert (np.float32 in types) == corrects
    assert np.array_equal(one.dual_coef_, three.dual_coef_)
    beta = np.zeros(len(x))
    beta[one.support_] = one.dual_coef_[0]
    gradient = rbf_kernel(x, gamma=0.001) @ beta - signs
    low, high = np.minimum(signs, 0) * cost, np.maximum(signs, 0) * cost
    assert gradient[beta > low].max() - gradient[beta < high].min() < 1.2e-3
    assert one.objective_ == pytest.approx(beta @ (gradient - signs) / 2, 1e-5)
