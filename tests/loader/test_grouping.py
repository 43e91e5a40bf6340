import json
import math
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from making import ROOT

import forebay as fb
from forebay.errors import DataError, UsageError
from forebay.loader.sampling.batch_rule import BatchRule
from forebay.loader.sampling.batching import Batching
from forebay.loader.sampling.grouped_batches import GroupedBatches
from forebay.loader.sampling.order import Order
from forebay.loader.view import view_of

BUCKETS = [(8, 8), (6, 12), (12, 6)]
SIDES = [(8, 8), (9, 8), (5, 12), (6, 11), (13, 6)]
KINDS = {
    "max_tokens": {"max_tokens": 96},
    "pack_to": {"batch_size": 2, "pack_to": 64},
    "split": {"pack_to": 24, "overflow": "split"},
    "buckets": {"batch_size": 4, "buckets": BUCKETS},
}


@pytest.fixture(scope="module")
def ladder(tmp_path_factory):
    """Sample n has n tokens, so a subset's indices are its lengths."""
    samples = [{"input_ids": np.arange(n, dtype=np.int16)} for n in range(2049)]
    return fb.pack(samples, tmp_path_factory.mktemp("ladder") / "pack")


@pytest.fixture(scope="module")
def datasets(ladder, tmp_path_factory):
    samples = [(fb.Image(np.zeros((*sides, 3), np.uint8)), 0) for sides in SIDES]
    images = fb.pack(samples, tmp_path_factory.mktemp("sides") / "pack")
    text = ladder.subset([1 + n * n % 41 for n in range(31)])
    return dict.fromkeys(KINDS, text) | {"buckets": images.subset([n * 3 % 5 for n in range(31)])}


def make(data, **options):
    defaults = {"shuffle": True, "with_index": True, "output": "numpy", "workers": 0}
    return fb.Loader(data, **defaults | options)


def indices(batches):
    return [batch[-1].tolist() for batch in batches]


def order_of(data, rule, batching=None, **options):
    options = {"shuffle": True, "seed": 1, "weights": None, "epoch_size": None} | options
    batching = batching or Batching(1, 0, 1, False, False)
    return Order(len(data), data, **options, rule=rule, batching=batching)


def batches_of(order, steps, epoch):
    """For each step, its layout and its pieces as (index, first token, count)."""
    samples = order.indices(epoch, steps.positions(0, steps.samples) % order.size)
    for step in range(len(steps)):
        layout, own = steps.layout(step), range(*map(steps.first_sample, (step, step + 1)))
        assert all(steps.locate(sample) == step for sample in own)
        yield layout, list(zip(samples[own], layout.firsts, layout.counts, strict=True))


def check_layout(layout, rule, rows):
    used = [0] * layout.shape[0]
    assert layout.rows.tolist() == sorted(layout.rows)
    for row, column, tokens in zip(layout.rows, layout.columns, layout.counts, strict=True):
        assert column == used[row]
        used[row] += tokens
    assert all(0 < tokens <= layout.shape[1] for tokens in used)
    if rule.pack_to:
        assert layout.shape[0] <= rows
        assert not used or layout.shape[1] == rule.pack_to
    else:
        assert len(used) == len(layout.rows)
        assert layout.shape[1] == max(used, default=0)
        assert math.prod(layout.shape) <= rule.max_tokens


@settings(max_examples=120, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=60),
    name=st.sampled_from(["max_tokens", "pack_to"]),
    limit=st.integers(5, 120),
    overflow=st.sampled_from(["split", "truncate"]),
    rows=st.integers(1, 4),
    shuffle=st.booleans(),
    legs=st.lists(st.tuples(st.integers(1, 7), st.integers(1, 4)), min_size=1, max_size=4),
)
def test_every_piece_comes_once_however_the_ranks_change(
    ladder, lengths, name, limit, overflow, rows, shuffle, legs
):
    rule, rows = BatchRule(**{name: limit}, overflow=overflow), rows if name == "pack_to" else 1
    order = order_of(
        ladder.subset(lengths), rule, Batching(rows, 0, 1, False, False), shuffle=shuffle
    )
    expected = [
        (index, first, min(length - first, limit))
        for index, length in enumerate(lengths)
        for first in (range(0, length, limit) if overflow == "split" else [0])
    ]
    seen, position = [], 0
    for ranks, taken in [*legs, (2, 10**6)]:
        batchings = [Batching(rows, rank, ranks, False, False) for rank in range(ranks)]
        samplers = [order.sampler(batching, 3, position) for batching in batchings]
        batches = [list(batches_of(order, steps, 3)) for steps in samplers]
        assert len({len(own) for own in batches}) == 1
        if not all(pieces for own in batches for _, pieces in own):
            assert all(len(pieces) <= 1 for own in batches for _, pieces in own)
        for step in range(min(taken, len(batches[0]))):
            for steps, own in zip(samplers, batches, strict=True):
                layout, pieces = own[step]
                check_layout(layout, rule, rows)
                assert len(pieces) <= steps.largest
                assert math.prod(layout.shape) <= steps.most_tokens
                seen += pieces
            position = samplers[0].end(step)
            assert position == len(seen)
            resumed = GroupedBatches(order.grouping, batchings[-1], 3, position)
            rest = [pieces for _, pieces in batches[-1][step + 1 :]]
            assert [pieces for _, pieces in batches_of(order, resumed, 3)] == rest
    assert sorted(seen) == expected


@pytest.mark.parametrize("samples", [3000, 30_000])
@pytest.mark.parametrize(
    ("rule", "most"), [(BatchRule(max_tokens=8192), 0.05), (BatchRule(pack_to=4096), 0.01)]
)
def test_a_long_tail_is_padded_little_and_has_new_company_each_epoch(ladder, samples, rule, most):
    lengths = np.random.default_rng(0).lognormal(math.log(180), 0.9, samples)
    lengths = lengths.astype(int).clip(1, 2048)
    order, company = order_of(ladder.subset(lengths), rule), []
    for epoch in range(2):
        steps = order.sampler(Batching(1, 0, 1, False, False), epoch)
        layouts = steps.layouts(range(len(steps)))
        assert 1 - lengths.sum() / layouts.shapes.prod(axis=1).sum() < most
        assert lengths.sum() > 0.8 * len(steps) * rule.token_limit
        batches = np.split(order.indices(epoch, np.arange(samples)), layouts.edges[1:-1])
        company.append(set(map(frozenset, batches)))
    assert len(company[0]) == len(company[1]) > 4 * len(company[0] & company[1])


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_from_any_batch_gives_the_rest_on_any_ranks(datasets, kind):
    def on_ranks(ranks):
        options = KINDS[kind] | {"world_size": ranks}
        return [make(datasets[kind], rank=rank, **options) for rank in range(ranks)]

    first, same, others = on_ranks(2), on_ranks(2), on_ranks(3)
    whole = Counter(at for batch in indices(on_ranks(1)[0]) for at in batch)
    assert len(whole) == 31
    states, steps = [first[0].state_dict()], []
    for step in zip(*first, strict=True):
        steps.append(indices(step))
        states.append(json.loads(json.dumps(first[1].state_dict())))
    later = indices(first[0])
    assert len(steps) == len(later) == len(first[1])
    for taken, state in enumerate(states):
        for loader in (*same, *others):
            loader.load_state_dict(state)
        assert [indices(step) for step in zip(*same, strict=True)] == steps[taken:]
        assert indices(same[0]) == later
        rest = [indices(step) for step in zip(*others, strict=True)]
        assert Counter(at for step in steps[:taken] + rest for own in step for at in own) == whole


@pytest.mark.parametrize("kind", KINDS)
def test_the_stored_states_of_version_5_go_on_as_they_did(datasets, kind):
    stored = json.loads((ROOT / "tests/fixtures/loader-state-v5.json").read_text())[kind]
    loader = make(datasets[kind], seed=5, rank=1, world_size=3, **KINDS[kind])
    # The pack is made anew, and its fingerprint is no part of the order.
    loader.load_state_dict(stored["state"] | {"data": loader.state_dict()["data"]})
    assert indices(loader) + indices(loader) == stored["rest"]


def test_the_order_of_a_mix_is_pinned(ladder):
    data = fb.concat([ladder.subset([3, 9, 4, 4, 7, 2, 8]), ladder.subset([5, 4])])
    loader = make(data, pack_to=16, mix=[1, 1], epoch_size=8, seed=5)
    assert indices(loader) + indices(loader) == [
        [4, 8, 8],
        [7, 7],
        [1, 2, 5],
        [7, 7],
        [6, 0, 5],
        [3, 8, 8],
    ]


def test_without_shuffle_the_order_is_fixed_and_buckets_are_apart(datasets):
    loader = make(datasets["buckets"], shuffle=False, **KINDS["buckets"])
    batches = list(loader)
    assert indices(loader) == indices(batches)
    for x, _, index in batches:
        assert {BUCKETS[[0, 0, 1, 1, 2][at * 3 % 5]] for at in index} == {x.shape[2:]}


@pytest.mark.parametrize("kind", ["pack_to", "buckets"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_drop_last_leaves_full_batches_and_drops_other_samples_each_epoch(datasets, kind, ranks):
    options = KINDS[kind] | {"drop_last": True, "world_size": ranks}
    loaders = [make(datasets[kind], rank=rank, **options) for rank in range(ranks)]
    ever = set()
    for _ in range(12):
        batches = [batch for loader in loaders for batch in loader]
        assert len(batches) == ranks * len(loaders[0])
        rows = {len(x["input_ids"] if kind == "pack_to" else x) for x, *_ in batches}
        assert rows == {loaders[0].batch_size}
        seen = [at for batch in indices(batches) for at in batch]
        assert len(seen) == len(set(seen))
        ever.update(seen)
    assert len(ever) == 31


def test_padding_the_last_step_repeats_whole_batches(ladder):
    options = {"max_tokens": 20, "uneven": "pad", "world_size": 5, "shuffle": False}
    ranks = [indices(make(ladder.subset([10, 10, 4]), rank=r, **options)) for r in range(5)]
    assert ranks == [[[0, 1]], [[2]], [[-1, -1]], [[-1]], [[-1, -1]]]


@pytest.mark.parametrize("rule", [BatchRule(max_tokens=100), BatchRule(pack_to=50)])
def test_a_mix_gives_each_part_its_share_and_each_sample_its_turn(ladder, rule):
    lengths = np.random.default_rng(1).integers(1, 50, 103)
    data = fb.concat([ladder.subset(part) for part in np.split(lengths, [90, 97])])
    order, seen = order_of(data, rule, mix=[3, 2, 0], epoch_size=60), np.zeros(103, int)
    for epoch in range(12):
        batches = list(batches_of(order, order.sampler(Batching(1, 0, 1, 0, 0), epoch), epoch))
        for layout, pieces in batches:
            check_layout(layout, rule, 1)
            assert all(lengths[index] == tokens for index, _, tokens in pieces)
            np.add.at(seen, [index for index, _, _ in pieces], 1)
        parts = np.split(seen, [90, 97])
        assert [part.sum() for part in parts] == [36 * (epoch + 1), 24 * (epoch + 1), 0]
        assert all(np.ptp(part) <= 1 for part in parts)


def test_samples_that_fit_no_batch_raise_with_a_count_or_are_skipped(ladder):
    data = ladder.subset([0, 5, 30, 7, 40])
    with pytest.raises(UsageError, match=r"2 of the 5 samples are longer.*sample 4, with 40"):
        make(data, max_tokens=20)
    with pytest.raises(UsageError, match="1 of the 5 samples is empty"):
        make(data, pack_to=20, overflow="split")
    with pytest.raises(UsageError, match="leaves none"):
        make(data, pack_to=2, overflow="skip")
    loader = make(data, pack_to=16, overflow="skip")
    assert indices(loader) == [[3, 1]]
    assert view_of(loader).last_layout.columns.tolist() == [0, 7]
    assert "2 too long and skipped, 1 empty and skipped" in repr(loader)
    assert "25.0% padding" in repr(loader)
    assert "input_ids: fast, copied many batches at a time" in repr(loader)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("max_tokens", {"batch_size": 4}, "Leave batch_size out"),
        ("max_tokens", {"pack_to": 64}, "only one"),
        ("max_tokens", {"max_tokens": 0}, "whole number"),
        ("max_tokens", {"shuffle": "blocks"}, "Pass shuffle=True"),
        ("max_tokens", {"weights": np.ones(31)}, "weights="),
        ("max_tokens", {"mix": [1]}, "fb.concat"),
        ("max_tokens", {"max_tokens": None, "overflow": "skip"}, "Pass one of those"),
        ("pack_to", {"repeats": 2}, "repeats="),
        ("pack_to", {"overflow": "wrap"}, "must be one of"),
        ("pack_to", {"batch_size": 99, "drop_last": True}, "no step"),
        ("pack_to", {"pack_to": None, "buckets": BUCKETS}, "no image"),
        ("buckets", {"batch_size": 20, "drop_last": True}, "no step"),
        ("buckets", {"epoch_size": 8}, "epoch_size="),
        ("buckets", {"pad": 8}, "only one"),
        ("buckets", {"buckets": (8, 8)}, "list of"),
        ("buckets", {"buckets": [(8, 8), (4, 4)]}, "same aspect ratio"),
        ("buckets", {"buckets": None, "pack_to": 8}, "input_ids"),
    ],
)
def test_what_cannot_work_raises_when_the_loader_is_made(datasets, kind, options, message):
    with pytest.raises(UsageError, match=message):
        make(datasets[kind], **KINDS[kind] | options)


def test_data_without_an_index_is_refused():
    with pytest.raises(UsageError, match=r"fb\.pack"):
        make([{"input_ids": np.arange(3)}], max_tokens=8)


def test_a_state_from_other_settings_is_refused(datasets):
    data = datasets["max_tokens"]
    loader = make(data, max_tokens=96)
    state, grouping = loader.state_dict(), loader.state_dict()["grouping"]
    for options, message in (
        ({"max_tokens": 97}, "max_tokens was 96 and is 97"),
        ({"pack_to": 96}, "max_tokens was 96 and is None"),
        ({}, "max_tokens was 96 and is None"),
    ):
        with pytest.raises(DataError, match=message):
            make(data, **options).load_state_dict(state)
    for other, message in (
        (make(data).state_dict(), "max_tokens was None and is 96"),
        (state | {"grouping": grouping | {"sizes": "0"}}, "sizes was"),
        (state | {"grouping": grouping | {"version": 2}}, "Upgrade"),
        (state | {"grouping": 3}, "damaged"),
    ):
        with pytest.raises(DataError, match=message):
            loader.load_state_dict(other)


def test_a_copy_and_set_epoch_give_the_same_epoch(datasets):
    loader, other = (make(datasets["max_tokens"], max_tokens=96) for _ in range(2))
    first = indices(loader)
    other.sampler.set_epoch(1)
    assert indices(pickle.loads(pickle.dumps(loader))) == indices(other) != first
    assert (loader.batch_size, len(loader.sampler)) == (None, 31)
