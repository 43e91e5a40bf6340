from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay.loader.sizing import LoaderNeeds, Measured, Needs, least_budget, plan_memory

KIB, MIB = 1 << 10, 1 << 20
PHOTOS = LoaderNeeds(
    Needs(124 * KIB, 3 * MIB, rare_scratch=6 * MIB),
    2,
    epoch_size=10**6,
    batch_size=64,
    batch=10 * MIB,
    index=MIB,
)


def test_the_least_is_two_batches_one_read_and_one_large_image():
    least = 20 * MIB + MIB + 2 * 384 * KIB + 2 * 256 * KIB + 3 * MIB + 128 * KIB
    assert least_budget(PHOTOS) == least
    plan = plan_memory(PHOTOS, least)
    assert (plan.nbytes, plan.batches, plan.depth, plan.shared_scratch) == (least, 2, 1, 3 * MIB)


@pytest.mark.parametrize(
    ("spare", "scratch", "ring", "prepared", "depth"),
    [
        (0, 256 * KIB, 128 * KIB, 128, 1),
        (35 * MIB + 512 * KIB, 2560 * KIB, 1540 * KIB, 364, 2),
        (16384 * MIB, 6 * MIB, 64 * MIB, 1024, 3),
    ],
)
def test_buffers_grow_with_what_is_spare(spare, scratch, ring, prepared, depth):
    plan = plan_memory(PHOTOS, least_budget(PHOTOS) + spare)
    found = plan.buffers.scratch, plan.buffers.ring, plan.buffers.prepared, plan.depth
    assert found == (scratch, ring, prepared, depth)


sizes = st.builds(lambda digits, shift: digits << shift, st.integers(1, 999), st.integers(0, 22))
maybe, counts = st.just(0) | sizes, st.integers(1, 64)
common = {"threads": counts, "epoch_size": sizes, "batch_size": counts, "index": sizes}
common |= {"depth": st.integers(3, 20), "window": st.integers(0, 999), "record": sizes}
common |= {"most_windows": st.integers(0, 64)}
rows = st.builds(
    LoaderNeeds, st.builds(Needs, sizes, all_rows=maybe), batch=sizes, most_steps=counts, **common
)
samples = st.builds(
    LoaderNeeds,
    st.builds(
        Needs, maybe, st.none() | maybe, st.integers(1024, 1 << 16), maybe, rare_scratch=maybe
    ),
    batch=maybe,
    soft_labels=maybe,
    messages=st.integers(0, 8),
    measured=st.builds(Measured, maybe, maybe, maybe),
    **common,
)


@given(rows | samples, maybe)
def test_no_plan_exceeds_its_budget_and_every_plan_meets_the_needs(needs, spare):
    plan = plan_memory(needs, budget := least_budget(needs) + spare)
    buffers, sample, measured = plan.buffers, needs.sample, needs.measured
    prepared = min(buffers.prepared, needs.epoch_size) * sample.draws
    built = needs.index + plan.batches * plan.batch + plan.shared_scratch + buffers.ring
    built += needs.threads * (buffers.scratch + prepared) + buffers.holds_rows * sample.all_rows
    built += needs.messages * max(buffers.message, measured.message)
    assert built <= plan.nbytes <= budget
    assert plan.batches > plan.depth >= 1
    assert plan.batch >= max(needs.batch * buffers.steps_together, measured.batch)
    assert max(buffers.scratch, plan.shared_scratch) >= max(sample.scratch or 0, measured.scratch)
    assert buffers.holds_rows or buffers.ring >= sample.read


@given(rows | samples, sizes)
def test_the_named_budget_is_the_least_that_has_a_plan(needs, distance):
    least = least_budget(needs)
    for step in 1, 2, 3, distance:
        assert plan_memory(needs, least - step) is None
        assert plan_memory(needs, least + step - 1) is not None


@given(samples, maybe)
def test_a_loader_that_starts_at_the_named_budget_can_plan_again(needs, spare):
    budget = least_budget(needs) + spare
    first = plan_memory(replace(needs, measured=Measured()), budget)
    assert plan_memory(needs, budget, first.buffers) == plan_memory(needs, budget)
