"""What the user changes between loops applies from the first sample of the next loop."""

import importlib
import os
import time

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import forebay as fb
from forebay import transforms as T
from forebay.errors import UsageError


def epoch(loader):
    """The pause lets threads work ahead, if they would."""
    values = [value for batch in loader for value in batch.tolist()]
    time.sleep(0.05)
    return values


@pytest.mark.parametrize("workers", [None, 2])
def test_a_dataset_a_list_a_callable_and_collate_may_change(workers):
    class Staged(list):
        stage = 0

        def __getitem__(self, index):
            return self.stage

    staged, listed, added = Staged(range(6)), [0] * 6, [0]
    loaders = [
        fb.Loader(staged, 2, workers=workers),
        fb.Loader(listed, 2, workers=workers),
        fb.Loader([0] * 6, 2, transform=lambda x: x + added[0], workers=workers),
        fb.Loader([0] * 6, 2, collate=lambda xs: np.array(xs) + added[0], workers=workers),
    ]
    for stage in range(3):
        staged.stage, listed[:], added[0] = stage, [stage] * 6, stage
        assert list(map(epoch, loaders)) == [[stage] * 6] * 4


def test_a_packs_callable_collate_and_added_field_may_change(packed):
    added, field = [0], np.zeros(103, np.int64)
    options = {"batch_size": 50, "transform": T.CenterCrop(4)}
    called = fb.Loader(packed, 50, transform=[T.CenterCrop(4), lambda x: x * 0 + added[0]])
    collated = fb.Loader(packed, collate=lambda samples: added[0], **options)
    attached = fb.Loader(packed.with_field("stage", field), **options)
    for stage in range(3):
        added[0] = field[:] = stage
        assert {int(x.max()) for x, _ in called} == set(collated) == {stage}
        assert {int(batch["stage"].min()) for batch in attached} == {stage}
        time.sleep(0.05)


def test_a_list_of_transforms_may_change_the_shape_of_the_batches(packed):
    transform = [T.RandomResizedCrop(8)]
    loader = fb.Loader(packed, 50, shuffle=True, transform=transform)
    list(loader)
    transform[0] = T.RandomResizedCrop(16)
    transform.append(T.ToTensor())
    (fresh := fb.Loader(packed, 50, shuffle=True, transform=transform)).set_epoch(1)
    torch.testing.assert_close(batches := list(loader), list(fresh), rtol=0, atol=0)
    assert (batches[0][0].shape, batches[0][0].dtype) == ((50, 3, 16, 16), torch.float32)


def test_a_dataset_may_grow_and_shrink():
    data = list(range(4))
    loader = fb.Loader(data, 2, shuffle=True)
    for length in (4, 9, 3):
        data[:] = range(length)
        assert (len(loader), len(loader.sampler)) == (-(-length // 2), length)
        assert sorted(epoch(loader)) == data
    (resumed := fb.Loader(data, 2, shuffle=True)).load_state_dict(loader.state_dict())
    assert epoch(resumed) == epoch(loader)


def test_a_loop_whose_dataset_was_resized_under_it_raises():
    loader = fb.Loader(data := list(range(6)), 2)
    next(batches := iter(loader))
    data.append(6)
    next(iter(loader))
    with pytest.raises(UsageError, match="had 6 samples when epoch 0 began"):
        next(batches)


def test_the_indices_of_a_subset_of_a_pack_may_change(packed):
    subset = Subset(packed, [0, 1])
    loader = fb.Loader(subset, 2, transform=T.CenterCrop(4))
    for indices in ([0, 1], [101, 102], [50, 60, 70]):
        subset.indices = indices
        assert [label for _, y in loader for label in y.tolist()] == packed.labels[indices].tolist()


def test_processes_get_changes_and_seed_the_generators_that_a_dataset_holds(tmp_path, monkeypatch):
    (tmp_path / "stage_settings.py").write_text("SCALE = 0\nclass Stage:\n    offset = 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    settings = importlib.import_module("stage_settings")
    settings.SCALE = 100

    class Staged:
        stage, length = 0, 4

        def __init__(self):
            self.pairs = [
                (make(), make())
                for make in (lambda: np.random.default_rng(0), lambda: np.random.RandomState(0))
            ]

        def __len__(self):
            return self.length

        def __getitem__(self, index):
            draws = [[rng.random() for rng in pair] for pair in self.pairs]
            return self.stage + settings.SCALE * settings.Stage.offset, os.getpid(), np.array(draws)

    data, transform, pids, draws = Staged(), [lambda stage: stage], set(), []
    with fb.Loader(data, 8, transform=transform, processes=1) as loader:
        for stage in range(3):
            ((stages, pid, drawn),) = loader
            assert stages.tolist() == [111 * stage] * (4 + stage)
            assert drawn[..., 0].equal(drawn[..., 1])
            pids, draws = pids | set(pid.tolist()), draws + drawn[..., 0].flatten().tolist()
            data.stage, data.length, settings.Stage.offset = stage + 1, 5 + stage, stage + 1
            transform.append(lambda stage: stage + 10)
    assert (len(pids), len(set(draws))) == (1, 2 * 15)


@pytest.mark.parametrize("make", [list, np.array])
def test_weights_may_change_between_epochs(packed, make):
    weights = make([1.0, 0.0, 0.0, 0.0])
    loader = fb.Loader(
        packed.subset(range(4)), 4, transform=T.CenterCrop(8), weights=weights, with_index=True
    )
    assert [index.tolist() for *_, index in loader] == [[0] * 4]
    weights[0], weights[2] = 0.0, 1.0
    assert [index.tolist() for *_, index in loader] == [[2] * 4]
