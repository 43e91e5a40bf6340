"""`mix=`, and the order of a concatenation in blocks."""

import json
from pathlib import Path

import numpy as np
import pytest
from making import forge

import forebay as fb
from forebay._keyed import derive, permute
from forebay.data.concat import concat
from forebay.errors import DataError, UsageError

SIZES = 700, 90, 210
STARTS = 0, 700, 790, 1000


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Each sample holds its number in the concatenation. Blocks have five of them."""
    root, found = tmp_path_factory.mktemp("parts"), []
    for start, size in zip(STARTS, SIZES, strict=False):
        path = root / f"{start}.fb"
        fb.pack(np.arange(start, start + size)[:, None], path)
        forge(path, lambda manifest, _: manifest.update(block_records=5, run_blocks=2))
        found.append(fb.open(path))
    return found


def loader(data, batch_size=50, **options):
    return fb.Loader(
        data, batch_size, **{"shuffle": True, "output": "numpy", "workers": 0} | options
    )


def epoch(batches):
    return np.concatenate(list(batches))[:, 0]


def counts(values):
    return np.histogram(values, STARTS)[0]


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_every_batch_has_the_shares_and_each_part_carries_on(parts, shuffle):
    batches = loader(concat(parts), shuffle=shuffle, mix=[5, 3.3, 1.7])
    stream = np.concatenate([epoch(batches) for _ in range(3)])
    assert len(stream) == 3000
    assert [counts(each).tolist() for each in stream.reshape(3, -1)] == [[500, 330, 170]] * 3
    assert all(abs(counts(each) - [25, 16.5, 8.5]).max() <= 1 for each in stream.reshape(-1, 50))
    for start, size in zip(STARTS, SIZES, strict=False):
        own = stream[(start <= stream) & (stream < start + size)]
        first, second, *_ = passes = own[: len(own) // size * size].reshape(-1, size)
        assert (np.sort(passes) == np.arange(start, start + size)).all()
        assert (first == second).mean() < 0.2 if shuffle else (passes == np.sort(passes)).all()


def test_the_order_is_as_the_format_gives_it(parts):
    batches = loader(concat(parts[:2]), mix=[0.7, 0.3], seed=9)
    batches.set_epoch(12345)
    expected = []
    for at in range(12345 * 790, 12345 * 790 + 50):
        before = (7 * at + 5) // 10
        part = int((7 * (at + 1) + 5) // 10 == before)
        number, place = divmod(at - before if part else before, SIZES[part])
        key = derive(0, 9, 4, part, 0, number)
        expected.append(STARTS[part] + permute(key, np.array([place]), SIZES[part]).item())
    assert next(iter(batches))[:, 0].tolist() == expected


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": "blocks"}, {"repeats": 3, "epoch_size": 401}], ids=str
)
def test_it_resumes_on_another_number_of_ranks(parts, options):
    data, options = concat(parts), options | {"mix": [1, 1, 1]}
    (whole := loader(data, **options)).set_epoch(2)
    expected = epoch(whole)
    (stopped := loader(data, 25, rank=1, world_size=2, **options)).set_epoch(2)
    next(iter(stopped))
    ranks = [loader(data, 10, rank=rank, world_size=3, **options) for rank in range(3)]
    for each in ranks:
        each.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert (epoch(b for step in zip(*ranks, strict=True) for b in step) == expected[50:]).all()


def test_repeats_subsets_fields_and_a_share_of_nothing(parts):
    stream = epoch(loader(concat(parts), mix=[1, 0, 1], repeats=2))
    assert counts(stream).tolist() == [500, 0, 500]
    assert (stream[::2] == stream[1::2]).all()
    chosen = np.arange(999, -1, -5)
    data = concat(parts).subset(chosen).with_field("own", chosen).subset(range(100))
    for shuffle in (True, "blocks"):
        (batch,) = loader(data, 100, mix=[0.2, 0.5, 0.3], shuffle=shuffle)
        assert counts(batch["x"]).tolist() == [20, 50, 30]
        assert (batch["x"][:, 0] == batch["own"]).all()
        assert set(batch["own"]) <= set(chosen[:100])


def test_blocks_without_a_mix_give_each_sample_once_in_long_reads(parts):
    data = concat([concat(parts[:2]), parts[2].subset(range(209, -1, -1))])
    batches = loader(data, shuffle="blocks", with_index=True)
    first, second = (np.concatenate([indices for _, indices in batches]) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(1000))
    assert (first == second).mean() < 0.05
    assert all(abs(counts(each) - [35, 4.5, 10.5]).max() <= 1.5 for each in first.reshape(-1, 50))
    for window in first[:960].reshape(-1, 80):  # 16 blocks, and each part's may be cut.
        files, offsets, lengths = data._store.extents(window)
        assert (np.diff(np.sort(files * 10**6 + offsets)) > lengths[0]).sum() < 16 + 2 * 3


def test_a_state_has_its_mix(parts):
    data = concat(parts[:2])
    state = loader(data, mix=np.array([7, 3])).state_dict()
    assert (state["version"], state["mix"]) == (4, [0.7, 0.3])
    loader(data, mix=(0.7, 0.3)).load_state_dict(state)
    for other in ([0.3, 0.7], None):
        with pytest.raises(DataError, match=r"mix was \[0.7, 0.3\]"):
            loader(data, mix=other).load_state_dict(state)
    with pytest.raises(DataError, match="mix was None"):
        loader(data, mix=[7, 3]).load_state_dict(loader(data).state_dict())


def test_a_stored_state_goes_on_as_it_did():
    fixtures = Path(__file__).parents[1] / "fixtures"
    stored = json.loads((fixtures / "loader-state-v3.json").read_text())
    data = concat([fb.open(fixtures / "rows-v1.fb")] * 2)
    batches = loader(data, mix=[2, 1], seed=5, epoch_size=12, with_index=True)
    batches.load_state_dict(stored["state"])
    assert [at for _ in range(2) for batch in batches for at in batch[-1].tolist()] == stored[
        "rest"
    ]


def test_mixes_that_are_refused(parts):
    both = concat(parts[:2])
    for data, options, message in [
        (parts[0], {"mix": [1]}, "this data is none"),
        ([1, 2], {"mix": [1, 1]}, "this data is none"),
        (both, {"mix": [1, 1, 1]}, "2 parts"),
        (both, {"mix": {"a": 1, "b": 1}}, "2 parts"),
        (both, {"mix": [1, -1]}, "not negative"),
        (both, {"mix": [0, 0]}, "not all zero"),
        (both, {"mix": [1, 1], "weights": np.ones(790)}, "cannot go with mix="),
        (both.subset([3]), {"mix": [1, 1]}, "part 1, of which this subset has no sample"),
    ]:
        with pytest.raises(UsageError, match=message):
            loader(data, **options)
