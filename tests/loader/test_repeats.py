import json
from collections import Counter

import numpy as np
import pytest
from making import ROOT

import forebay as fb
from forebay import transforms as T
from forebay.errors import DataError, UsageError

ORDERS = [
    {},
    {"shuffle": True},
    {"shuffle": "blocks"},
    {"weights": "balanced"},
    {"shuffle": True, "epoch_size": 2},
    {"weights": "balanced", "epoch_size": 1},
]


def make(data, batch_size=10, **options):
    options = {"transform": T.RandomResizedCrop(8), "repeats": 3} | options
    return fb.Loader(data, batch_size, with_index=True, output="numpy", **options)


def samples(batches):
    return [(int(i), x.tobytes()) for b in batches for x, i in zip(b[0], b[-1], strict=True)]


def stream(loader, epochs):
    return [index for _ in range(epochs) for index, _ in samples(loader)]


@pytest.mark.parametrize("options", ORDERS, ids=str)
@pytest.mark.parametrize("is_subset", [False, True])
def test_each_sample_of_the_plain_order_comes_three_times(packed, options, is_subset):
    data = packed.subset(range(0, 100, 2)) if is_subset else packed
    found, plain = stream(make(data, **options), 6), stream(make(data, repeats=1, **options), 6)
    assert len(found) == len(plain)
    chosen = plain[::3] if "weights" in options else plain[: len(plain) // 3]
    assert found == np.repeat(chosen, 3).tolist()


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
@pytest.mark.parametrize("memory", ["1GB", "8MB"])
def test_rows_are_all_seen_over_as_many_epochs(tmp_path, shuffle, memory):
    x = np.arange(5000 * 64, dtype=np.float32).reshape(5000, 64)
    data = fb.pack((x, np.arange(5000)), tmp_path / "rows.fb")
    loader = make(data, 512, transform=None, shuffle=shuffle, memory=memory, workers=1)
    batches = [batch for _ in range(3) for batch in loader]
    assert all((rows == x[index]).all() for rows, _, index in batches)
    assert Counter(i for *_, index in batches for i in index) == dict.fromkeys(range(5000), 3)


def test_repeats_have_draws_of_their_own(packed):
    assert len(set(samples(make(packed)))) > 95


@pytest.mark.parametrize("options", ORDERS[1:4], ids=str)
def test_other_ranks_resume_from_any_batch(packed, options):
    loader = make(packed, 20, **options)
    list(loader)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    for taken, state in enumerate(states, start=1):
        ranks = [make(packed, 4, rank=rank, world_size=2, **options) for rank in range(2)]
        for rank in ranks:
            rank.load_state_dict(json.loads(json.dumps(state)))
        steps = zip(*ranks, strict=True)
        assert samples(batch for step in steps for batch in step) == samples(batches[taken:])


def test_a_state_is_written_in_the_current_version_with_its_repeats(packed):
    stored = json.loads((ROOT / "tests/fixtures/loader-state-v1.json").read_text())["state"]
    options = {"shuffle": True, "epoch_size": 12, "seed": 5, "repeats": 1}
    plain = make(ROOT / "tests/fixtures/images-v1.fb", **options)
    plain.load_state_dict(stored)
    added = {"version": 4, "repeats": 1, "mix": None, "split": None}
    assert plain.state_dict() == stored | added
    for was, now in ((1, 3), (3, 1), (2, 3)):
        with pytest.raises(DataError, match=f"repeats was {was} and is {now}"):
            make(packed, repeats=now).load_state_dict(make(packed, repeats=was).state_dict())
    with pytest.raises(UsageError, match="repeats"):
        make(packed, repeats=0)


def test_the_stored_state_of_version_2_goes_on_as_it_did():
    stored = json.loads((ROOT / "tests/fixtures/loader-state-v2.json").read_text())
    loader = fb.Loader(range(11), 4, shuffle=True, seed=5, repeats=3, output="numpy")
    loader.load_state_dict(stored["state"])
    assert np.concatenate([*loader, *loader]).tolist() == stored["rest"]
