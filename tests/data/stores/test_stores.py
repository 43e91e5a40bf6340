import gc
import weakref

import numpy as np
import pytest

import forebay as fb

ROWS = np.arange(60, dtype=np.float32).reshape(20, 3), np.arange(20) % 2


@pytest.fixture(params=["pack", "rows", "folder"])
def data(request, packed, folder, tmp_path):
    if request.param == "rows":
        return fb.pack(ROWS, tmp_path / "pack")
    return packed if request.param == "pack" else fb.open(folder)


def test_many_records_are_checked_at_once(data):
    store, indices = data._store, np.array([5, 0, 3])
    records = [store.read(index) for index in indices]
    memory, starts = np.concatenate(records), np.cumsum([0, *map(len, records[:-1])])
    assert store.match_checksums(memory, starts, indices).tolist() == [True] * 3
    memory[starts[2] - 1] ^= 1
    assert store.match_checksums(memory, starts, indices).tolist() == [
        True,
        not store.is_packed,
        True,
    ]


def test_a_store_is_freed_with_its_last_reference(data):
    gc.disable()
    try:
        store = weakref.ref(fb.open(data._store.path)._store)
        assert store() is None
    finally:
        gc.enable()
