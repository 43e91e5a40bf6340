import gc
import importlib
import os
import pickle
import shutil
import sys
import threading

import cloudpickle
import numba
import numpy as np
import pytest

from forebay._system import compile_notice, kernel_cache
from forebay._system.jit import kernel, leaf

SOURCES = {
    "doubling": """
import factors
from factors import OFFSET, shifted
from forebay._system.jit import leaf
@leaf
def double(x):
    return shifted(factors.FACTOR * x) + OFFSET
@leaf
def first_of(pair):
    return pair.first
""",
    "factors": """
from typing import NamedTuple
import numpy as np
from forebay._system.jit import inline, leaf
FACTOR, OFFSET, TABLE, UNUSED = 2, 0, np.array([0, 5]), 7
Pair = NamedTuple("Pair", [("first", int), ("second", int)])
@inline
def entry(at=0):
    return TABLE[at]
@leaf
def shifted(x):
    return x + entry() + left(a=0, b=9)
@inline
def left(a, b): return a
""",
}
INTEGER = (numba.int64,)


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    (folder := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(folder)
    for name, source in SOURCES.items():
        (folder / f"{name}.py").write_text(source)
    yield folder
    for name in SOURCES:
        sys.modules.pop(name, None)


def load(name="double"):
    """The kernel, as a new process would have it."""
    for module in SOURCES:
        sys.modules.pop(module, None)
    return getattr(importlib.import_module("doubling"), name)


def edit(site, old, new):
    assert old in SOURCES["factors"]
    (site / "factors.py").write_text(SOURCES["factors"].replace(old, new))


def is_loaded(function):
    return function(4) == 8 and sum(function.stats.cache_hits.values()) == 1


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("= 2, 0", "= 3, 0", 30),
        ("= 2, 0", "= 2, 1", 21),
        ("[0, 5]", "[4, 5]", 24),
        ("at=0", "at=1", 25),
        ("x + entry()", "-x + entry()", -20),
        ("(a, b): return a", "(b, a): return b", 29),
    ],
)
def test_a_change_to_what_a_kernel_uses_in_another_file_is_noticed(old, new, expected, site):
    assert load()(10) == 20
    edit(site, old, new)
    assert load()(10) == expected
    assert len(list(site.rglob("*.nbc"))) == 1


def test_a_change_to_anything_else_keeps_the_cache(site):
    assert load()(10) == 20
    edit(site, "]), 7", "]), 8\n# A comment, which also moves the lines below.")
    assert is_loaded(load())


def test_a_named_tuple_whose_fields_change_places_is_noticed(site):
    assert load("first_of")(sys.modules["factors"].Pair(first=1, second=2)) == 1
    edit(site, '("first", int), ("second", int)', '("second", int), ("first", int)')
    assert load("first_of")(sys.modules["factors"].Pair(first=1, second=2)) == 1


@pytest.mark.parametrize("damage", [lambda b: b[:60], lambda b: b[:999] + b"????" + b[1003:]])
def test_a_damaged_file_is_made_again(damage, site):
    assert load()(2) == 4
    (path,) = site.rglob("*.nbc")
    path.write_bytes(damage(path.read_bytes()))
    assert not is_loaded(load())
    assert is_loaded(load())


def test_a_full_disk_costs_only_the_cache(site, monkeypatch):
    monkeypatch.setattr(kernel_cache, "write_bytes", lambda *_: os.write(full.fileno(), b"x"))
    with open("/dev/full", "wb") as full:
        assert [load()(2), load()(3)] == [4, 6]


@pytest.mark.parametrize("has_cache_dir", [False, True])
def test_a_read_only_install_uses_its_kernels_and_keeps_new_ones_elsewhere(
    has_cache_dir, site, monkeypatch
):
    assert load()(2) == 4
    elsewhere = site.parent / ("chosen" if has_cache_dir else "home")
    monkeypatch.setattr("numba.config.CACHE_DIR", str(elsewhere) * has_cache_dir)
    # Permissions would not stop root.
    monkeypatch.setattr(os, "access", lambda path, mode: not path.is_relative_to(site))
    assert is_loaded(load())
    assert load()(0.25) == 0.5
    assert [len(list(folder.rglob("*.nbc"))) for folder in (site, elsewhere)] == [1, 1]
    assert load().is_ready((numba.float64,))


def test_a_moved_install_keeps_its_kernels(site, monkeypatch):
    assert load()(2) == 4
    monkeypatch.syspath_prepend(shutil.move(site, site.parent / "moved"))
    assert is_loaded(load())


def test_a_kernel_that_another_process_compiles_is_waited_for_and_then_loaded(site, monkeypatch):
    assert load()(2) == 4
    (path,) = site.rglob("*.nbc")
    aside, other, mine = path.rename(site / "aside"), load(), load()
    is_waiting, sleep = threading.Event(), kernel_cache.time.sleep
    with other._cache.claim(INTEGER, wait=False) as is_mine:
        assert is_mine
        assert mine.compile(INTEGER, wait=False) is None
        monkeypatch.setattr(kernel_cache.time, "sleep", lambda s: (is_waiting.set(), sleep(s)))
        (thread := threading.Thread(target=mine, args=(2,))).start()
        assert is_waiting.wait(60)
        aside.rename(path)
    thread.join()
    assert is_loaded(mine)
    assert not list(site.rglob("*.lock"))


def test_a_holder_that_was_killed_or_suspended_stops_nobody(site, monkeypatch):
    double = load()
    double._cache.destination(INTEGER).with_suffix(".lock").touch()
    assert double.compile(INTEGER, wait=False)
    monkeypatch.setattr(kernel_cache, "_PATIENCE_SECONDS", 0)
    with load()._cache.claim((numba.float64,), wait=False):
        assert double(0.25) == 0.5


def test_users_own_numba_code_is_compiled_as_usual_and_can_call_kernels(site):
    @kernel
    def ramp(size):
        if size < 0:
            raise ValueError("negative")
        return np.zeros(size, np.int8)

    assert ramp(2).tolist() == [0, 0]
    assert gc.isenabled()
    theirs = numba.njit(lambda size: len(ramp(size)) + len(np.zeros(size, np.int8)))
    assert theirs(3) == 6
    assert type(theirs.overloads[INTEGER].library).__module__ == "numba.core.codegen"
    with pytest.raises(ValueError, match="negative"):
        theirs(-1)


def test_kernels_can_be_sent_to_another_process(site):
    double = load()
    assert pickle.loads(pickle.dumps(double)) is double
    assert pickle.loads(cloudpickle.dumps(leaf(lambda x: x + 1)))(1) == 2


def test_compiling_is_announced_once_and_loading_never(site, monkeypatch, capsys):
    assert load()(2) == 4
    monkeypatch.setattr(compile_notice, "QUIET_SECONDS", 0)
    monkeypatch.setattr(compile_notice, "_has_told", False)
    assert is_loaded(load())
    assert not capsys.readouterr().err
    assert [load()(0.25), load()(True)] == [0.5, 2]
    assert capsys.readouterr().err.count("compiling") == 1
