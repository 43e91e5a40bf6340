import numpy as np
import pytest

import forebay as fb
from forebay.errors import DataError, UsageError


def test_pictures_give_heights_and_widths(tmp_path):
    sizes = [[4, 6], [9, 3], [5, 5]]
    rows = [{"input_ids": [1], "image": fb.Image(np.zeros((*s, 3), np.uint8))} for s in sizes]
    data = fb.pack(rows, tmp_path / "p")
    assert fb.concat([data.subset([2, 0]), data]).sizes.tolist() == [sizes[2], sizes[0], *sizes]


def test_samples_with_no_size_raise(tmp_path):
    with pytest.raises(UsageError, match="no image, video or input_ids"):
        _ = fb.pack([("a", 1), ("b", 0)], tmp_path / "text").sizes
    with pytest.raises(DataError, match=r"Sample 1 .*shape \(1, 2\)"):
        _ = fb.pack([{"input_ids": [1]}, {"input_ids": [[1, 2]]}], tmp_path / "nested").sizes
