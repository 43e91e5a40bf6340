"""Several loops over one loader."""

import itertools

import numpy as np
import pytest

import forebay as fb
from forebay.errors import UsageError


@pytest.fixture(params=["list", "rows", "rank"])
def make(request, tmp_path):
    data = [(0, n) for n in range(21)]
    if request.param == "rows":
        data = fb.pack((np.zeros((21, 1)), np.arange(21)), tmp_path / "rows")
    ranks = {"rank": 1, "world_size": 2} if request.param == "rank" else {}
    return lambda: fb.Loader(data, 2, shuffle=True, output="numpy", **ranks)


def labels(batches):
    return [y.tolist() for _, y in batches]


@pytest.mark.parametrize("peeked", [1, 2])
def test_peeking_changes_neither_the_loop_nor_the_state_nor_later_epochs(make, peeked):
    loader, plain = make(), make()
    for _ in range(2):
        for step, (ours, expected) in enumerate(zip(loader, plain, strict=True)):
            assert ours[1].tolist() == expected[1].tolist()
            if peeked == 1 or 0 < step < len(loader) - 1:
                assert len(list(itertools.islice(loader, peeked))) == peeked
            assert loader.state_dict() == plain.state_dict()
    assert labels(loader) == labels(plain)


def test_a_peek_just_before_a_break_takes_no_epoch(make):
    loader, plain = make(), make()
    for each in (loader, plain):
        for step, _ in enumerate(each):
            if step == 2:
                assert each is plain or next(iter(loader))
                break
    assert loader.state_dict() == plain.state_dict()
    assert labels(loader) == labels(plain)


def test_zipped_and_nested_loops_are_each_a_whole_epoch(make):
    plain = make()
    epochs = [labels(plain) for _ in range(5)]
    loader = make()
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert [labels(first), labels(second)] == epochs[:2]
    outer = []
    for step, (_, y) in enumerate(loader):
        outer.append(y.tolist())
        if step == 2:
            assert labels(loader) == epochs[3]
            (resumed := make()).load_state_dict(loader.state_dict())
            assert labels(resumed) == epochs[2][3:]
    assert (outer, labels(loader)) == (epochs[2], epochs[4])


def test_an_iterator_that_is_kept_after_a_look_leaves_the_state_alone(make):
    loader, plain = make(), make()
    next(kept := iter(loader)), next(iter(plain))
    for _ in range(2):
        for _ in zip(loader, plain, strict=True):
            assert loader.state_dict() == plain.state_dict()
        assert loader.state_dict() == plain.state_dict()
    del kept
    assert labels(loader) == labels(plain)


def test_set_epoch_within_a_loop_that_peeks_holds(make):
    loader, plain = make(), make()
    for _ in loader:
        next(iter(loader))
        loader.set_epoch(7)
    plain.set_epoch(7)
    assert labels(loader) == labels(plain)


def test_a_loop_over_a_loader_that_was_closed_raises(make):
    next(batches := iter(loader := make()))
    loader.close()
    with pytest.raises(UsageError, match="closed"):
        next(batches)
