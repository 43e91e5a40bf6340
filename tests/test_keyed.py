from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from forebay._keyed import derive, permute, uniform, unpermute


def test_derive_is_splitmix64():
    # The first outputs of the reference generator from the state 1234567.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert derive(1234567, np.arange(3)).tolist() == expected


@given(st.integers(0, 2**64 - 1), st.integers(1, 3000))
def test_permute_is_a_bijection(key, size):
    images = permute(key, np.arange(size), size)
    assert sorted(images) == unpermute(key, images, size).tolist() == list(range(size))


def test_every_order_of_a_tiny_set_is_about_as_likely():
    orders = Counter(tuple(permute(key, np.arange(4), 4)) for key in derive(0, np.arange(4800)))
    assert len(orders) == 24
    assert 150 < min(orders.values()) <= max(orders.values()) < 250


def test_uniform_fills_the_unit_interval_evenly():
    draws = uniform(derive(0, np.arange(5000)), 4)
    assert np.histogram(draws, 10, (0, 1))[0].min() > 1850
    assert np.abs(np.corrcoef(draws.T) - np.eye(4)).max() < 0.05
