"""Which of the user's code is called in turn. The reference is torch's `DataLoader`."""

import itertools
import random
import sqlite3
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, TensorDataset

import forebay as fb
from forebay import transforms as T
from forebay.errors import ForebayWarning, StallError


@pytest.fixture(autouse=True)
def four_cpus(monkeypatch):
    monkeypatch.setattr("forebay.loader.setup.cpu_share", lambda: 4)


def draws():
    return [random.random(), np.random.rand(), torch.rand(1).item()]


def train(loader, epochs=2, log=None):
    """Each batch with the loop's own draws, from a seeded start."""
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    seen = []
    for _ in range(epochs):
        for batch in loader:
            seen.append((batch, draws()))
            if log is not None:
                log.append("step")
    return seen


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Stateful:
    """It has a counter, a database that belongs to one thread, and draws from every generator."""

    def __init__(self):
        self.log, self.database = [], sqlite3.connect(":memory:")

    def __len__(self):
        return 22

    def __getitem__(self, index):
        self.log.append(index)
        (square,) = self.database.execute("select ? * ?", (index, index)).fetchone()
        return np.array([square, len(self.log), *draws()])


def noisy_collate(samples):
    return torch.from_numpy(np.stack(samples)) + torch.rand(1)


@pytest.mark.parametrize("collate", [None, noisy_collate])
def test_a_stateful_dataset_gets_the_calls_and_gives_the_samples_of_a_dataloader(collate):
    ours, theirs = Stateful(), Stateful()
    expected = train(DataLoader(theirs, 4, collate_fn=collate), log=theirs.log)
    assert_same(train(fb.Loader(ours, 4, collate=collate), log=ours.log), expected)
    assert ours.log == theirs.log
    ours.database.close(), theirs.database.close()


class Watched(list):
    def __getitem__(self, index):
        return threading.get_ident()


def test_subclasses_and_wrappers_of_unknown_datasets_are_called_in_turn():
    plain, own = TensorDataset(torch.arange(4)), Watched(range(4))
    safe = [[1], np.ones(4), Subset(plain, [0]), ConcatDataset([plain, plain]), StackDataset(plain)]
    for data in safe:
        text = str(fb.Loader(data))
        assert "4 workers" in text
        assert "at a time" not in text
    for data in (own, Subset(own, [0, 1]), ConcatDataset([own, [threading.get_ident()]])):
        loader = fb.Loader(data, 2)
        assert set(torch.cat(list(loader)).tolist()) == {threading.get_ident()}
        assert "one sample at a time" in str(loader)
        assert "processes= to run several at once, or workers=" in str(loader)


def test_a_hugging_face_dataset_is_safe_until_it_gets_a_transform():
    data = pytest.importorskip("datasets").Dataset.from_dict({"n": range(4)})
    loader = fb.Loader(data, 4)
    assert "at a time" not in str(loader)
    data.set_transform(lambda rows: {"n": [threading.get_ident() for _ in rows["n"]]})
    assert next(iter(loader))["n"].tolist() == [threading.get_ident()] * 4


def test_workers_lets_threads_call_a_dataset_at_once():
    both = threading.Barrier(2, timeout=30)

    class Meeting(list):
        def __getitem__(self, index):
            return both.wait()

    assert sorted(next(iter(fb.Loader(Meeting("ab"), 2, workers=2))).tolist()) == [0, 1]


def test_a_callable_without_shared_state_runs_on_several_threads(packed):
    both = threading.Barrier(2, timeout=30)

    def meet(x, rng):
        return x + 0 * int(rng.random() + both.wait())

    assert len(list(fb.Loader(packed.subset([0, 1]), 2, transform=[T.CenterCrop(8), meet]))) == 1


class Counting:
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return x + self.calls


def imports_its_generator(x):
    from numpy.random import rand

    return x + rand()


def seeds_and_restores(x):
    with torch.random.fork_rng():
        torch.manual_seed(int(x.sum()))
        return x + torch.rand(1)


def with_own_generator():
    rng = np.random.default_rng(0)
    return lambda x: x + rng.random()


def with_counter():
    counter = itertools.count()
    return lambda x: x + next(counter)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: x + sum(draws()),
        lambda: lambda x: x + torch.empty(1).cauchy_(),  # Only running it shows the draw.
        lambda: imports_its_generator,
        lambda: seeds_and_restores,
        Counting,
        with_own_generator,
        with_counter,
    ],
)
def test_a_callable_that_shares_state_gives_the_batches_of_a_plain_loop(packed, make):
    def load(**options):
        transform = [T.RandomResizedCrop(8), T.ToTensor(), make()]
        return fb.Loader(packed.subset(range(22)), 4, transform=transform, **options)

    loader = load()
    assert_same(train(loader), train(load(workers=0)))
    assert "4 workers\n  calls: one sample at a time" in str(loader)


def test_large_images_take_turns_at_memory_and_at_the_callable_without_a_deadlock(tmp_path):
    images = [(fb.Image(np.full((900, 900, 3), n, np.uint8)), 0) for n in range(8)]
    data, order = fb.pack(images, tmp_path / "pack"), []

    def shrink(x):
        order.append(int(x[0, 0, 0]) + 0 * random.random())
        return x[:, :2, :2].clone()

    assert len(list(fb.Loader(data, 4, transform=shrink, memory="40MB"))) == 2
    assert order == list(range(8))


def test_a_collate_that_draws_is_called_in_turn_and_threads_make_the_samples():
    data = list(np.arange(44.0).reshape(22, 2))
    loader = fb.Loader(data, 4, collate=noisy_collate)
    assert_same(train(loader), train(fb.Loader(data, 4, collate=noisy_collate, workers=0)))
    assert "4 workers\n  calls: one batch at a time, because collate draws" in str(loader)


def test_code_that_seeds_a_global_generator_is_called_in_turn_even_with_workers():
    class Pairs(list):
        def __getitem__(self, index):
            pair = []
            for _ in range(2):
                np.random.seed(index)
                pair.append(np.random.rand(2000))
            return tuple(pair)

    loader = fb.Loader(Pairs(range(64)), 16, workers=4)
    assert all(image.equal(mask) for image, mask in loader)
    assert "because Pairs seeds a global random generator; pass processes=" in str(loader)


def test_with_workers_a_global_generator_brings_one_warning():
    loader = fb.Loader(range(4), transform=lambda x: x + 0 * random.random(), workers=2)
    with pytest.warns(ForebayWarning, match="global generator of random") as caught:
        list(loader), list(loader)
    assert len(caught) == 1


def test_a_timeout_that_is_given_watches_a_dataset_that_is_called_in_turn():
    released, log = threading.Event(), []

    class Stuck(list):
        def __getitem__(self, index):
            log.append(index)
            return released.wait(60) if index == 5 else index

    with pytest.raises(StallError, match="Sample 5"):
        log.extend("step" for _ in fb.Loader(Stuck(range(8)), 2, timeout=0.5))
    released.set()
    assert log == [0, 1, "step", 2, 3, "step", 4, 5]
