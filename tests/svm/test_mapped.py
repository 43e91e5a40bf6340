"""A memory-mapped X is read one huge page at a time, whatever its layout."""

import numpy as np
import pytest

from forebay.svm import _matrix

HUGE_PAGE = 2 << 20


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-2, 3:], np.s_[5:, ::-3]])
def test_rows_are_copied_in_blocks_that_each_lie_in_one_page(order, view, tmp_path, monkeypatch):
    x = np.arange(3000 * 301, dtype=float).reshape(3000, 301)
    np.save(tmp_path / "x.npy", np.asarray(x, order=order))
    mapped, blocks, pages = np.load(tmp_path / "x.npy", "r")[view], _matrix._blocks, []

    def watched(outer, inner):
        for some, others in blocks(outer, inner):
            pages.append(np.unique(np.add.outer(outer[some], inner[others]) // HUGE_PAGE))
            yield some, others

    monkeypatch.setattr(_matrix, "_blocks", watched)
    rows = np.random.default_rng(0).permutation(len(mapped) + 50) % len(mapped)
    assert np.array_equal(_matrix.take(mapped, rows), x[view][rows])
    assert {len(touched) for touched in pages} == {1}
    assert len(np.unique(pages)) >= x.nbytes // HUGE_PAGE
