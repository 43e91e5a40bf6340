import itertools
import json
import pickle
from collections import Counter
from itertools import chain

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from making import ROOT, encoded, epoch_indices, forge, index_table, picture, write_files

import forebay as fb
from forebay import transforms as T
from forebay.errors import UsageError
from forebay.loader.sampling.batching import Batching

AUGMENT = [T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ColorJitter(0.4)]


def flat(batches):
    return list(chain.from_iterable(batches))


def test_the_order_is_pinned():
    assert flat(epoch_indices(range(12), shuffle=True, seed=7)) == [
        6,
        4,
        9,
        1,
        5,
        10,
        0,
        7,
        11,
        3,
        2,
        8,
    ]


@pytest.mark.parametrize("workers", range(5))
def test_batches_do_not_depend_on_the_workers(packed, workers):
    batches = epoch_indices(packed, shuffle=True, workers=workers)
    assert batches == epoch_indices(range(103), shuffle=True, workers=1)
    assert list(map(len, batches)) == [10] * 10 + [3]
    assert len(fb.Loader(packed, 10, workers=workers)) == 11
    assert sorted(flat(batches)) == list(range(103))


@pytest.mark.parametrize("transform", [AUGMENT, AUGMENT[:2]])
def test_bytes_depend_only_on_seed_epoch_and_position(packed, folder, transform):
    def epochs(data=packed, batch_size=10, **options):
        loader = fb.Loader(data, batch_size, transform=transform, output="numpy", **options)
        return [b"".join(x.tobytes() for x, _ in loader) for _ in range(2)]

    first, second = expected = epochs(workers=0)
    assert first != second
    assert first not in epochs(seed=1)
    assert epochs(workers=1) == epochs(workers=8) == epochs(batch_size=64, memory="6MB") == expected
    assert epochs(folder) == epochs(list(packed)) == expected


def test_each_loop_is_the_next_epoch_and_set_epoch_goes_to_any():
    loader = fb.Loader(range(20), 20, shuffle=True)
    iter(loader)
    orders = [next(iter(loader)).tolist() for _ in range(4)]
    assert len(set(map(tuple, orders))) == 4
    for epoch in (2, 2, 0, 3):
        loader.sampler.set_epoch(epoch)
        assert [batch.tolist() for batch in loader] == [orders[epoch]]


def test_a_batch_larger_than_the_data_is_one_short_batch(packed):
    assert epoch_indices(packed, 50_000, transform=T.CenterCrop(64), memory="20MB") == [
        list(range(103))
    ]
    with pytest.raises(UsageError, match="no step"):
        epoch_indices(packed, 50_000, drop_last=True)


def test_with_an_epoch_size_every_sample_comes_before_any_repeats():
    loader = fb.Loader(range(10), 4, shuffle=True, epoch_size=6)
    stream = flat(batch.tolist() for _ in range(5) for batch in loader)
    assert [sorted(stream[at : at + 10]) for at in (0, 10, 20)] == [list(range(10))] * 3


def test_weights_set_how_often_a_sample_comes():
    counts = Counter(flat(epoch_indices(range(4), 500, weights=[0, 1, 3, 0], epoch_size=4000)))
    assert set(counts) == {1, 2}
    assert counts[2] == pytest.approx(3000, abs=100)


@pytest.fixture(scope="module")
def tiny_images(tmp_path_factory):
    """3,000 images, sorted by class: 1,020 in the first of 100 classes and 20 in each other."""
    root, image = tmp_path_factory.mktemp("tiny"), encoded(picture(8, 8))
    files = {f"{max(number - 1000, 0) // 20:03d}/{number}.jpg": image for number in range(3000)}
    fb.pack(write_files(root / "source", files), root / "pack")
    forge(root / "pack", lambda manifest, _: manifest.update(block_records=14, window_blocks=8))
    return root / "pack"


def test_balanced_sampling_draws_every_class_as_often(tiny_images):
    labels = flat(y.tolist() for _, y in fb.Loader(tiny_images, 500, weights="balanced"))
    assert 10 < min(np.bincount(labels)) <= max(np.bincount(labels)) < 55


def test_blocks_mix_classes_as_a_full_shuffle_does(tiny_images):
    def classes_a_batch(shuffle):
        return np.mean([len(y.unique()) for _, y in fb.Loader(tiny_images, 16, shuffle=shuffle)])

    assert classes_a_batch("blocks") == pytest.approx(classes_a_batch(True), rel=0.04)
    assert "blocks of 14, windows of 112" in repr(fb.Loader(tiny_images, shuffle="blocks"))


def test_blocks_are_read_whole_in_an_order_that_no_budget_changes(tiny_images, monkeypatch):
    from forebay.data.stores.storage import StoreReader

    reads, read = [], StoreReader.read
    monkeypatch.setattr(StoreReader, "read", lambda *a: (reads.append(a[3]), read(*a))[1])
    loader = fb.Loader(tiny_images, 100, shuffle="blocks", with_index=True, workers=0)
    first, second = (flat(index.tolist() for *_, index in loader) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(3000))
    assert first[:112] != second[:112]
    assert len(reads) < 2 * 3000 / 13
    block_of = np.argsort(index_table(tiny_images)["stored"].to_numpy()) // 14
    assert len(set(block_of[first[:112]])) == 8
    assert flat(epoch_indices(tiny_images, shuffle="blocks", workers=1, memory="2.3MB")) == first


@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 6), st.booleans(), st.booleans())
def test_ranks_take_equal_steps_and_share_the_positions(size, batch_size, ranks, drop_last, pad):
    cuts = [
        Batching(batch_size, rank, ranks, drop_last, pad).sampler(size) for rank in range(ranks)
    ]
    assert len({len(steps) for steps in cuts}) == 1
    own, positions = [steps.positions(0, steps.samples).tolist() for steps in cuts], []
    for step in range(len(cuts[0])):
        counts = [steps.first_sample(step + 1) - steps.first_sample(step) for steps in cuts]
        assert max(counts) <= cuts[0].largest <= batch_size
        for steps in cuts:
            samples = range(steps.first_sample(step), steps.first_sample(step + 1))
            assert all(steps.locate(sample) == step for sample in samples)
        assert max(counts) - min(counts) <= (not pad)
        assert min(counts) or size < ranks or batch_size == 1
        positions += [
            left.pop(0) for left, count in zip(own, counts, strict=True) for _ in range(count)
        ]
        assert cuts[0].end(step) == min(len(positions), size)
    expected = size - size % (batch_size * ranks) if drop_last else size + -size % ranks * pad
    assert positions == list(range(expected))


def test_ranks_agree_on_the_order_and_padding_is_marked(packed):
    whole = flat(epoch_indices(packed, shuffle=True))
    for uneven, padding in (("split", []), ("pad", [-1])):
        ranks = [
            epoch_indices(packed, 5, shuffle=True, rank=r, world_size=4, uneven=uneven)
            for r in range(4)
        ]
        assert flat(flat(zip(*ranks, strict=True))) == whole + padding


@pytest.mark.parametrize("transform", [T.CenterCrop(8), [T.CenterCrop(8), lambda x: x]])
def test_a_rank_with_no_sample_gets_an_empty_batch(packed, transform):
    loader = fb.Loader(packed, 2, transform=transform, epoch_size=3, rank=3, world_size=4)
    for _ in range(2):
        assert [(x.shape, y.shape) for x, y in loader] == [((0, 3, 8, 8), (0,))]


def test_the_rank_comes_from_torchruns_variables(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert epoch_indices(range(8), 2) == [[2, 3], [6, 7]]


@settings(max_examples=40)
@given(st.integers(1, 5), st.integers(1, 40), st.integers(1, 3000), st.booleans())
def test_ranks_with_blocks_of_their_own_see_each_sample_once_a_pass(
    tiny_images, ranks, batch, epoch_size, is_joined
):
    from forebay.loader.sampling.order import Order

    data = fb.open(tiny_images)
    data = fb.concat([data, data.subset(range(99))]) if is_joined else data
    order = Order(len(data), data, shuffle="rank_blocks", seed=1, weights=None, epoch_size=None)
    order.set_split((ranks, batch))
    passes = [order.indices(epoch, np.arange(len(data))) for epoch in range(2)]
    assert np.array_equal(np.sort(passes), [np.arange(len(data))] * 2)
    assert not set(passes[0][-9:]) & set(passes[1][-9:])  # What drop_last leaves out.
    order.size = epoch_size = max(epoch_size, len(data) // 5)
    epochs = -(-len(data) // epoch_size)
    seen = np.concatenate([order.indices(e, np.arange(epoch_size)) for e in range(epochs)])
    assert len(set(seen.tolist())) == len(data)


def test_an_epoch_in_rank_blocks_is_finished_exactly_by_other_ranks(tiny_images):
    def loaders(ranks, batch):
        options = {"shuffle": "rank_blocks", "with_index": True, "workers": 0, "output": "numpy"}
        return [
            fb.Loader(tiny_images, batch, rank=rank, world_size=ranks, **options)
            for rank in range(ranks)
        ]

    first = loaders(3, 20)
    seen = [batch[-1] for each in first for batch in itertools.islice(each, 7)]
    for each in loaders(2, 50):
        each.load_state_dict(json.loads(json.dumps(first[0].state_dict())))
        seen += [batch[-1] for batch in pickle.loads(pickle.dumps(each))]
    assert sorted(np.concatenate(seen)) == list(range(len(first[0].dataset)))


def test_a_stored_state_of_rank_blocks_goes_on_as_it_did():
    stored = json.loads((ROOT / "tests/fixtures/loader-state-v4.json").read_text())
    options = {"shuffle": "rank_blocks", "seed": 5, "with_index": True}
    loader = fb.Loader(ROOT / "tests/fixtures/rows-v1.fb", 3, **options)
    loader.load_state_dict(stored["state"])
    assert [at for _ in range(2) for each in loader for at in each[-1].tolist()] == stored["rest"]


@given(st.lists(st.sampled_from([0, 0, 1e-9, 0.3, 7]), min_size=1, max_size=300).filter(any))
def test_weighted_draws_are_those_of_a_whole_cumulative_sum(values):
    from forebay.loader.sampling.sample_weights import SampleWeights

    sums = np.cumsum(np.array(values) / max(values))
    sums /= sums[-1]
    draws, weights = (
        np.append(sums[sums < 1], [0, 0.4, 1 - 2**-53]),
        SampleWeights(values, len(values), None),
    )
    assert weights.samples(draws).tolist() == np.searchsorted(sums, draws, "right").tolist()
    assert weights.digest == xxhash.xxh3_64_hexdigest(sums)
