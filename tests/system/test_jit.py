import importlib
import sys

import pytest
from numba.core.caching import IndexDataCacheFile

SOURCE = "from forebay._system.jit import leaf\n@leaf\ndef double(x):\n    return 2 * x\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """The kernel, as a new process would have it."""
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "doubling.py").write_text(SOURCE)
    monkeypatch.delitem(sys.modules, "doubling", raising=False)
    return lambda: importlib.reload(importlib.import_module("doubling")).double


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_cache_that_is_cut_short_is_made_again(suffix, load, tmp_path):
    assert load()(2) == 4
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:60])
    assert load()(3) == 6
    assert (again := load())(4) == 8
    assert sum(again.stats.cache_hits.values()) == 1


def test_a_full_disk_costs_only_the_cache(load, monkeypatch):
    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", lambda *_: open("/dev/full", "wb"))  # noqa: SIM115
    assert [load()(2), load()(3)] == [4, 6]
