import numba
import numpy as np
import pytest

from forebay import _simd16 as simd
from forebay._simd import store


def arithmetic(values, products, dots, clipped):
    for at in range(0, len(values), 32):
        a, b = simd.load(values, at, 16), simd.load(values, at + 16, 16)
        store(products, at // 2, simd.rounded_product(a, -23401))
        store(dots, at // 2, simd.narrow(simd.dot_pairs(a, 3, -2), simd.dot_pairs(b, 3, -2)))
        simd.store_alternate(clipped, at, a, b)


@pytest.mark.parametrize("is_portable", [False, True])
def test_named_instructions_and_portable_code_agree_with_numpy(is_portable, monkeypatch):
    if is_portable:
        monkeypatch.setattr(simd, "_has_avx2", lambda _: False)
    random = np.random.default_rng(0)
    values = random.integers(-32768, 32768, (200, 2, 16)) >> random.integers(0, 10, (200, 2, 16))
    products, dots = np.empty((2, 200 * 16), np.int16)
    clipped = np.empty(values.size, np.uint8)
    numba.njit(arithmetic)(values.astype(np.int16).ravel(), products, dots, clipped)

    assert np.array_equal(products, (values[:, 0].ravel() * -23401 + 2**14) >> 15)
    by_half = (values.reshape(-1, 2, 2, 4, 2) @ (3, -2)).swapaxes(1, 2)
    assert np.array_equal(dots, by_half.ravel().clip(-32768, 32767))
    assert np.array_equal(clipped, values.swapaxes(1, 2).ravel().clip(0, 255))
