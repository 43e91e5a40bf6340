import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from making import image_folder

import forebay as fb
from forebay import _keyed
from forebay import transforms as T
from forebay._system import addresses, compile_ahead
from forebay._system.compile_ahead import Backlog
from forebay._system.jit import Kernel, leaf
from forebay.media import crops, tones

PIXELS = numba.uint8[:, :, ::1], numba.float64[::1], numba.uint8[:, :, ::1]


def anew(kernel):
    """A kernel as a new process would have it."""
    return Kernel(kernel.py_func, makes_arrays=kernel.targetoptions["_nrt"])


def wait_for_helpers():
    for thread in threading.enumerate():
        if thread.name == "forebay_compile":
            thread.join()


@pytest.fixture
def backlog(tmp_path, monkeypatch):
    """An empty cache, and a machine with room for one helper."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    numba.config.reload_config()
    monkeypatch.setattr(tones, "invert", anew(tones.invert))
    settings = {"MOST_HELPERS": 1, "_WORTH_A_HELPER": 1, "_IDLE_SECONDS": 0}
    for name, value in {**settings, "cpu_share": lambda: 2, "_HELPER_BYTES": 0}.items():
        monkeypatch.setattr(compile_ahead, name, value)
    yield Backlog()
    monkeypatch.undo()
    numba.config.reload_config()


def check_inverts(*, is_loaded):
    pixels, out = np.uint8([[[0, 55]]]), np.empty((1, 1, 2), np.uint8)
    tones.invert(pixels, np.zeros(1), out)
    assert out.tolist() == [[[255, 200]]]
    assert bool(tones.invert.stats.cache_hits) == is_loaded


def test_a_helper_compiles_what_is_expected_and_then_ends(backlog):
    backlog.expect(tones.invert, PIXELS)
    wait_for_helpers()
    check_inverts(is_loaded=True)


@pytest.mark.parametrize("executable", ["/bin/false", "/no/such/python"])
def test_a_helper_that_fails_costs_only_time(executable, backlog, monkeypatch):
    monkeypatch.setattr("sys.executable", executable)
    backlog.expect(tones.invert, PIXELS)
    wait_for_helpers()
    backlog.compile(tones.invert, PIXELS)
    check_inverts(is_loaded=False)


@pytest.mark.parametrize("lack", ["cpu_share", "available_memory", "kernel"])
def test_no_helper_starts_without_a_spare_cpu_or_memory_or_for_a_users_kernel(
    lack, backlog, monkeypatch
):
    started = []
    monkeypatch.setattr(Backlog, "_feed", started.append)
    if lack != "kernel":
        monkeypatch.setattr(compile_ahead, lack, lambda: int(lack == "cpu_share"))
    backlog.expect(leaf(wait_for_helpers) if lack == "kernel" else tones.invert, PIXELS)
    wait_for_helpers()
    assert not started


def test_a_rank_that_would_wait_for_one_kernel_compiles_another(backlog, monkeypatch):
    monkeypatch.setattr(compile_ahead, "MOST_HELPERS", 0)
    monkeypatch.setattr("forebay._system.kernel_cache._PATIENCE_SECONDS", 0)
    needed = anew(tones.posterize)
    backlog.expect(tones.invert, PIXELS)
    with anew(needed)._cache.claim(PIXELS, wait=False):
        backlog.compile(needed, PIXELS)
    assert needed.signatures == tones.invert.signatures == [PIXELS]


def test_what_is_expected_for_images_is_what_a_loader_calls(tmp_path, monkeypatch):
    expected = []
    for module in (crops, _keyed):
        monkeypatch.setattr(module, "expect", lambda *wanted: expected.append(wanted))
    data = fb.pack(image_folder(tmp_path / "images", 2), tmp_path / "pack")
    assert expected
    with fb.Loader(data, 2, shuffle=True, transform=T.RandomResizedCrop(16)) as loader:
        next(iter(loader))
    for kernel, *arguments in expected:
        assert addresses._signature(tuple(arguments)) in kernel.signatures


def test_a_helper_whose_job_fails_ends_without_dumping_core():
    with compile_ahead._start_helper() as helper:
        helper.stdin.write(pickle.dumps((None, ())))
        assert helper.wait(60) == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_while_a_thread_holds_the_backlog_can_use_it():
    shared = compile_ahead.backlog
    with ThreadPoolExecutor(1) as thread:
        thread.submit(shared._changed.acquire).result()
        if not (child := os.fork()):
            os._exit(not shared._changed.acquire(blocking=False))
        thread.submit(shared._changed.release).result()
    assert os.waitpid(child, 0)[1] == 0
