import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from making import epoch_indices, flow_tree

import forebay as fb
from forebay import transforms as T
from forebay.data.splits import by_class
from forebay.errors import DataError, UsageError


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_a_subset_gives_its_own_indices_and_the_packs_pixels(packed, shuffle):
    subset = pickle.loads(pickle.dumps(packed.subset(range(100, 0, -3)).subset([5, 0, -1, 5, 9])))
    rows, crop = [85, 100, 1, 85, 73], T.CenterCrop(32)
    assert [subset.key(at) for at in range(5)] == [packed.key(row) for row in rows]
    ((whole, labels),) = fb.Loader(packed, 103, transform=crop)
    ((x, y, indices),) = fb.Loader(subset, 5, shuffle=shuffle, transform=crop, with_index=True)
    assert sorted(indices.tolist()) == [0, 1, 2, 3, 4]
    assert torch.equal(x, whole[rows][indices])
    assert y.tolist() == labels[rows][indices].tolist() == subset.labels[indices].tolist()


def test_torchs_subsets_keep_the_fast_path_and_a_state_knows_its_subset(packed):
    first, second = torch.utils.data.random_split(packed, [50, 53])
    loader = fb.Loader(first, 50, transform=T.CenterCrop(8))
    assert "hot set" in repr(loader)
    assert next(iter(loader))[1].tolist() == [y for _, y in first]
    with pytest.raises(DataError, match="other data"):
        fb.Loader(packed.subset(second.indices[:50]), 50).load_state_dict(loader.state_dict())


@given(st.lists(st.integers(0, 5), min_size=10), st.floats(0.1, 0.9), st.integers(0, 9))
def test_a_split_gives_each_class_its_share(labels, fraction, seed):
    labels = np.array(labels)
    held = by_class(labels, fraction, seed)
    assert held.sum() == round(fraction * len(labels))
    shares = np.bincount(labels, held) - np.bincount(labels) * held.mean()
    assert np.abs(shares).max() <= 1


def test_a_split_is_disjoint_and_follows_its_seed(packed):
    keys = [
        [{part.key(at) for at in range(len(part))} for part in packed.split(0.2, seed=seed)]
        for seed in (0, 0, 1)
    ]
    assert (len(keys[0][0] | keys[0][1]), len(keys[0][0]), len(keys[0][1])) == (103, 82, 21)
    assert keys[0] == keys[1] != keys[2]


def test_a_split_keeps_the_repeats_of_a_sample_on_one_side(packed):
    oversampled = packed.subset([*range(103), *range(40), *range(20)])
    for data in oversampled, fb.concat([packed, oversampled]):
        train, val = ({part.key(at) for at in range(len(part))} for part in data.split(0.2))
        assert (len(train), len(val), train & val) == (82, 21, set())


def test_rows_of_a_subset_that_does_not_fit_are_read_in_blocks(tmp_path):
    x = np.arange(4_000_000, dtype=np.float32).reshape(-1, 40)
    train, _ = fb.pack((x,), tmp_path / "pack").split(0.3)
    with fb.Loader(
        train, 64, shuffle="blocks", memory="12MB", with_index=True, output="numpy"
    ) as loader:
        rows, indices = map(np.concatenate, zip(*loader, strict=True))
    assert np.array_equal(rows[np.argsort(indices)], x[train._rows])


def test_a_subsets_hot_set_reaches_further_into_the_pack(packed):
    budget = packed.nbytes // 3
    hot = []
    for data in (packed, packed.subset(range(0, 103, 8))):
        storage = fb.data.stores.storage.StoreReader(data._store, fb.Budget(budget), data._rows)
        hot.append(storage.hot_bytes)
    assert hot[0] == budget < hot[1] / 2
    assert len(epoch_indices(data, transform=T.CenterCrop(8))) == 2


def test_ucf101s_lists_select_by_key_and_never_give_the_labels(tmp_path):
    names = ["HandstandPushups/v_a", "HandStandWalk/v b", "Hammering/v_c"]
    flow_tree(tmp_path / "flow", dict.fromkeys(names, 2), 4, 4)
    data = fb.pack(tmp_path / "flow", tmp_path / "pack")
    lists = [
        "HandstandPushups/v_a.avi 1\r\nHandStandWalk/v b.avi 2\r\n\r\n",
        "\ufeffHandStandPushups\\v_a.avi\nHandStandWalk/v b",
        'video,label\n"HandstandPushups/v_a.avi",7\n# one more\nHandStandWalk/v b.avi;9\n,,\n',
    ]
    for text in lists:
        (path := tmp_path / "list.txt").write_bytes(text.encode())
        subset = data.subset(path)
        assert [data.classes[y] for y in subset.labels] == ["HandstandPushups", "HandStandWalk"]
    assert data.subset(["Hammering/v_c.avi"]).key(0) == "Hammering/v_c"
    path.write_text("Hammering/v_c.avi\nHammering/v_d.avi 3\n")
    with pytest.raises(DataError, match=r"line 2 \('Hammering/v_d"):
        data.subset(path)


@pytest.mark.parametrize("which", [[], [103], [0.5], [True, False], [[1]], 3])
def test_a_subset_that_makes_no_sense_is_refused(packed, which):
    with pytest.raises(UsageError):
        packed.subset(which)


def test_finding_a_key_holds_none_of_the_others(tmp_path):
    import tracemalloc

    data = fb.pack((np.zeros((50_000, 1), "f4"), np.arange(50_000) % 2), tmp_path / "rows.fb")
    tracemalloc.start()
    try:
        assert data.subset(["49999"]).key(0) == "49999"
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
