import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay.loader.producer import Needs
from forebay.loader.sizing import Job, Sizes, divide, least

KIB, MIB = 1 << 10, 1 << 20
PHOTOS = Job(Needs(124 * KIB, 3 * MIB), 2, samples=10**6, batch_bytes=10 * MIB, index_bytes=MIB)


def test_the_least_is_two_batches_one_read_and_one_large_image():
    assert least(PHOTOS) == {
        "batches": 20 * MIB,
        "the index": MIB,
        "threads": 2 * 384 * KIB,
        "decoding": 7 * MIB,
        "reading": 128 * KIB,
    }


@pytest.mark.parametrize(
    ("spare", "scratch", "ring", "prepared"),
    [
        (0, 2 * MIB, 128 * KIB, 128),
        (32 * MIB, 2560 * KIB, 1540 * KIB, 512),
        (16384 * MIB, 6 * MIB, 64 * MIB, 1024),
    ],
)
def test_buffers_grow_with_what_is_spare(spare, scratch, ring, prepared):
    sizes = divide(PHOTOS, spare, 32 * MIB + spare, reads=True)
    assert sizes == Sizes(scratch, ring, 1, prepared, sizes.extra)


sizes = st.integers(1, 1 << 31)
needs = st.builds(Needs, sizes, st.none() | sizes, st.integers(1024, 1 << 16))
counts = st.integers(1, 64)
jobs = st.builds(Job, needs, counts, sizes, sizes, sizes, st.integers(0, 999), sizes, counts)


@given(jobs, st.integers(0, 1 << 40))
def test_buffers_never_take_more_than_is_reserved_or_spare(job, spare):
    found, floor = divide(job, spare, spare, reads=True), divide(job, 0, 0, reads=True)
    grown = job.threads * (found.scratch - floor.scratch) + found.ring - floor.ring
    assert 0 <= grown <= found.extra <= spare
    assert found.ring >= job.needs.read
