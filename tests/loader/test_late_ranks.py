"""A loader follows ranks that appear after it was made. The group here is torch's fake one."""

import pickle

import numpy as np
import pytest
import torch
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

import forebay as fb
from forebay import transforms as T
from forebay._system import limits
from forebay._system.ranks import local_ranks, present_rank
from forebay.errors import ForebayWarning, UsageError


@pytest.fixture
def join():
    yield lambda rank, size: distributed.init_process_group(
        "fake", rank=rank, world_size=size, store=FakeStore()
    )
    if distributed.is_initialized():
        distributed.destroy_process_group()


def epoch(loader):
    return [batch.tolist() for batch in loader]


def test_a_state_loaded_before_the_group_is_shared_out_after_it(join):
    loader, own = fb.Loader(range(12), 2), fb.Loader(range(4), 2, rank=0, world_size=1)
    loader.load_state_dict(state := loader.state_dict() | {"epoch": 1, "position": 4})
    join(1, 2)
    assert loader.state_dict() == state
    assert epoch(loader) == [[6, 7], [10, 11]]
    assert (len(loader), len(loader.sampler)) == (3, 6)
    assert epoch(own) == [[0, 1], [2, 3]]


def test_a_length_that_the_group_has_changed_brings_a_warning(join):
    assert len(loader := fb.Loader(range(8), 2)) == 4
    join(0, 2)
    with pytest.warns(ForebayWarning, match="was 4 and is 2 now, with 2 ranks"):
        assert epoch(loader) == [[0, 1], [4, 5]]


@pytest.mark.parametrize("between", [repr, id])
def test_ranks_that_change_in_mid_epoch_raise(join, between, tmp_path):
    loader = fb.Loader(fb.pack((np.arange(8.0)[:, None], np.arange(8)), tmp_path / "rows"), 2)
    next(batches := iter(loader))
    join(1, 2)
    between(loader)
    with pytest.raises(UsageError, match=r"rank 0 of 1 when epoch 0 began.* rank 1 of 2"):
        next(batches)
    assert [y.tolist() for _, y in loader] == [[2, 3], [6, 7]]


def test_loaders_that_held_their_rows_make_room_for_the_other_ranks(join, tmp_path, monkeypatch):
    data = fb.pack((np.zeros((2000, 1000), np.float32), np.arange(2000)), tmp_path / "rows")
    monkeypatch.setattr(limits, "available_memory", lambda: 64_000_000)
    budget = fb.Budget()
    loaders = [fb.Loader(data, 50, memory=budget, workers=1) for _ in range(2)]
    assert budget._reserved > 24_000_000
    join(3, 4)
    for loader in loaders:
        assert [int(y[0]) for _, y in loader] == list(range(150, 2000, 200))
    assert budget._reserved <= budget.nbytes == 12_000_000


def test_a_pickled_loader_goes_on_from_the_same_place(packed, folder):
    transform = [T.RandomResizedCrop(8), T.ColorJitter(0.5), T.ToTensor()]
    for data in (packed.subset(range(20)), folder):
        loader = fb.Loader(data, 8, shuffle=True, transform=transform, memory=fb.Budget("90MB"))
        loader.load_state_dict(loader.state_dict() | {"epoch": 2, "position": 8})
        for (x, _), (expected, _) in zip(pickle.loads(pickle.dumps(loader)), loader, strict=True):
            assert torch.equal(x, expected)


JOB = {"PROCID": 0, "NTASKS": 11, "TASKS_PER_NODE": "4(x2),3", "NODEID": 0}
STEP = JOB | {"STEP_ID": 0, "STEP_NUM_TASKS": 11, "STEP_TASKS_PER_NODE": "4(x2),3"}


@pytest.mark.parametrize(
    ("variables", "rank", "local", "cpus"),
    [
        (JOB, (0, 1), 1, 8),
        (STEP | {"STEP_ID": 4294967290}, (0, 1), 1, 8),
        (STEP | {"PTY_PORT": 1}, (0, 1), 1, 8),
        (STEP | {"STEP_NUM_TASKS": 1, "STEP_TASKS_PER_NODE": 1}, (0, 1), 1, 8),
        (STEP | {"PROCID": 5, "NODEID": 1}, (5, 11), 4, 2),
        (STEP | {"PROCID": 9, "NODEID": 2, "CPUS_PER_TASK": 8}, (9, 11), 3, 8),
    ],
    ids=["sbatch", "salloc", "shell", "one task", "srun", "bound"],
)
def test_only_sruns_tasks_are_ranks(variables, rank, local, cpus, monkeypatch):
    monkeypatch.setattr(limits, "cpu_limit", lambda: 8)
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (present_rank(), local_ranks(), limits.cpu_share()) == (rank, local, cpus)


def test_a_task_on_each_machine_may_start_several_ranks(join, monkeypatch):
    for name, value in {"STEP_ID": 0, "PROCID": 1, "NTASKS": 2, "NNODES": 2}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    join(5, 8)
    assert (present_rank(), local_ranks()) == ((5, 8), 4)


@pytest.mark.parametrize(
    ("settled_by", "expected"),
    [
        ("group", [2, 3]),
        ("address", [2, 3]),
        ("arguments", [0, 1, 2, 3]),
        ("variables", [0, 1, 2, 3]),
    ],
)
def test_sruns_tasks_are_ranks_only_if_something_else_says_so(
    settled_by, expected, join, monkeypatch
):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in {"STEP_ID": 0, "PROCID": 1, "NTASKS": 2}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    loader = fb.Loader(range(4), 2)
    with pytest.raises(UsageError, match=r"(?s)task 1 of the 2.*rank=0 and world_size=1"):
        epoch(loader)
    if settled_by == "group":
        join(1, 2)
    elif settled_by == "address":
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    elif settled_by == "arguments":
        loader = fb.Loader(range(4), 2, rank=0, world_size=1)
    else:
        monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "1")
    assert [index for batch in epoch(loader) for index in batch] == expected


def test_fit_refuses_tasks_that_cannot_meet(monkeypatch, tmp_path):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in STEP.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with pytest.raises(UsageError, match=r"(?s)rank 0 of 11.*MASTER_ADDR"):
        fb.fit(torch.nn.Linear(1, 2), fb.Loader([(torch.ones(1), 0)]), output=tmp_path)
