from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from forebay.loader.memory import Ring


@given(st.lists(st.integers(1, 50), max_size=60))
def test_lent_pieces_never_overlap_and_an_empty_ring_serves_any(sizes):
    ring, lent = Ring(50), deque()
    for number, size in enumerate(sizes):
        while (piece := ring.take(size)) is None:
            lent.popleft()
            ring.give_back_oldest()
        piece[:] = number
        lent.append((piece, [number] * size))
        assert all(piece.tolist() == expected for piece, expected in lent)
