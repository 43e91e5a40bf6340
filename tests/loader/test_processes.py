"""Starting a process imports torch, so each test makes several checks with one loader.

What goes to a process is defined inside its test, and so travels by value, as a script's code does.
"""

import collections
import ctypes
import gc
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import warnings

import numpy as np
import psutil
import pytest
import torch

import forebay as fb
from forebay import transforms as T
from forebay.diagnosis.causes import _preparation
from forebay.diagnosis.trace import Trace
from forebay.errors import BudgetError, ForebayError, ForebayWarning, StallError, UsageError
from forebay.loader.processes import messages


def is_gone(pid, seconds=0):
    deadline = time.monotonic() + seconds
    while True:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)


def test_values_cross_a_socket_unchanged():
    big = torch.arange(2**20, dtype=torch.float32)
    tensors = [
        big[:6],
        big[:6000].reshape(10, 20, 30).permute(2, 0, 1),
        big[::2],
        big[::2][:1],
        big[:0].reshape(0, 4),
        big[7],
        big[:9].bfloat16(),
        big[:9] > 4,
    ]
    arrays = [np.arange(6000).reshape(10, 20, 30).transpose(2, 0, 1), *np.ones((600, 1024))]
    assert messages.size(messages.pack(tensors[0])) < 1000
    ours, theirs = socket.socketpair()
    with ours, theirs:
        parts = messages.pack((tensors, arrays))
        (sender := threading.Thread(target=messages.send, args=(ours, parts))).start()
        found, found_arrays = messages.unpack(messages.receive(theirs))
        sender.join()
    for got, sent in zip(found, tensors, strict=True):
        torch.testing.assert_close(got, sent, rtol=0, atol=0)
        assert not got.is_shared()
    assert found[1].stride() == tensors[1].stride()
    assert all(map(np.array_equal, found_arrays, arrays))
    assert found_arrays[0].strides == arrays[0].strides


def test_a_packs_batches_equal_those_of_threads(packed):
    scale = 0.1

    def noise(x, rng):
        return x + torch.from_numpy(rng.normal(0, scale, x.shape)).float()

    own = [T.RandomResizedCrop(24), T.ToTensor(), noise, lambda x: x.flip(0), T.RandomCrop(16)]
    options = {"transform": T.Views(own, [T.RandomResizedCrop(8)]), "shuffle": True, "repeats": 2}
    threads = fb.Loader(packed, 16, **options)
    assert "processes=" in str(threads)
    with fb.Loader(packed, 16, processes=1, **options) as loader:
        assert "noise: slow, runs in Python, in 1 process" in str(loader)
        for _ in range(2):
            torch.testing.assert_close(list(loader), list(threads), rtol=0, atol=0)


def test_a_data_set_runs_in_the_same_seeded_processes_until_the_loader_is_dropped():
    Sample, draw = collections.namedtuple("Sample", "x draws pid threads"), random.random

    class Odd(Exception):
        def __init__(self, index, why):
            super().__init__(f"{index} is {why}")
            self.lock = threading.Lock()

    class Data:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            time.sleep(0.01)
            if index == 5:
                raise Odd(index, "odd")
            draws = [draw(), np.random.rand(), torch.rand(1).item()]
            return Sample(torch.full((3,), index), draws, os.getpid(), torch.get_num_threads())

    def epoch(number):
        loader.set_epoch(number)
        batches = list(loader)
        assert {type(batch) for batch in batches} == {Sample}
        return Sample(*map(torch.cat, zip(*batches, strict=True)))

    loader = fb.Loader(Data(), 8, processes=2, on_error="skip")
    with pytest.warns(ForebayWarning, match="Skipping a bad sample: Odd: 5 is odd"):
        first = epoch(0)
    assert first.x[:, 0].tolist() == [index for index in range(40) if index != 5]
    pids = set(first.pid.tolist())
    for _ in range(100):
        pids |= set((later := epoch(1)).pid.tolist())
        if len(pids) == 2:
            break
    assert torch.cat([first.draws, later.draws]).unique().numel() == 2 * 39 * 3
    for pid in pids:
        os.kill(pid, signal.SIGINT)
    next(iter(loader))
    assert (again := epoch(0)).draws.equal(first.draws)
    assert set(again.pid.tolist()) == pids - {os.getpid()}
    assert set(again.threads.tolist()) == {1}
    assert loader._measures()["read_seconds"] > 1
    loader = None
    gc.collect()
    assert not any(map(psutil.pid_exists, pids))


def test_errors_warnings_stalls_and_deaths_name_their_sample(tmp_path):
    (mode := tmp_path / "mode").write_text("")

    class Odd(Exception):
        def __init__(self, index):
            super().__init__(f"{index} is odd")

    def step(sample):
        if sample["index"] == 5:
            match mode.read_text():
                case "raise":
                    raise Odd(5)
                case "warn":
                    warnings.warn("five", RuntimeWarning, stacklevel=1)
                case "lock":
                    return {"index": threading.Lock()}
                case "large":
                    return {"index": np.zeros(2**24, np.uint8)}
                case "stick":
                    re.match("(a+)+b", "a" * 99)
                case "crash":
                    ctypes.string_at(0)
                case "exit":
                    os._exit(3)
        return sample | {"pid": os.getpid()}

    def fails(how, kind, text):
        mode.write_text(how)
        loader.load_state_dict(start)
        with pytest.raises(kind, match=text) as caught:
            list(loader)
        return caught.value

    data = [{"index": index} for index in range(12)]
    options = {"on_error": "skip", "timeout": 2, "memory": "32MB"}
    with fb.Loader(data, 12, transform=step, processes=1, **options) as loader:
        start, pid = loader.state_dict(), int(next(iter(loader))["pid"][0])
        error = fails("raise", Odd, "^5 is odd")
        assert error.__notes__ == ["Raised while transforming sample 5, list[5]."]
        assert "raise Odd(5)" in "".join(traceback.format_exception(error))
        fails("warn", RuntimeWarning, "five")
        fails("lock", UsageError, "Sample 5 cannot be pickled")
        fails("large", BudgetError, "processes")
        fails("stick", StallError, r"Sample 5 \(list\[5\]\) .* transform stage .* match at")
        assert not psutil.pid_exists(pid)
        fails("crash", ForebayError, r"killed by SIGSEGV in the transform stage of sample 5 .*_at")
        fails("exit", ForebayError, r"exited with status 3 .* sample 5 \(list\[5\]\)")


SCRIPT = """
import os, re, sys
import forebay as fb

class Data:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 3:
            print(os.getpid(), flush=True)
            re.match("(a+)+b", "a" * 99)
        return index

print("ran", flush=True)
batches = iter(fb.Loader(Data(), processes=1, workers=1, output="numpy"))
next(batches)
sys.stdin.readline()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_script_runs_once_and_its_stuck_process_ends_with_it(tmp_path, is_killed):
    (tmp_path / "train.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, tmp_path / "train.py"], **pipes) as script:
        assert script.stdout.readline() == "ran\n"
        pid = int(script.stdout.readline())
        if is_killed:
            script.kill()
        script.stdin.close()
        assert script.wait(30) == -signal.SIGKILL * is_killed
        assert is_gone(pid, 10)


@pytest.mark.parametrize(("cpus", "is_advised"), [(1, True), (3, False)])
def test_the_report_advises_processes_where_threads_take_turns(packed, cpus, is_advised):
    measures = fb.Loader(packed, transform=lambda x: x, workers=4)._measures()
    trace = Trace("Loader", seconds={"step": 1, "wait": 9})
    trace.loader = measures | {"transform_seconds": 40, "worker_cpu_seconds": 10 * cpus}
    assert ("processes=" in " ".join(_preparation(trace).advice)) == is_advised


def test_what_cannot_take_effect_raises_at_once(packed):
    lock = threading.Lock()

    def locked(x):
        return lock and x

    for data, options, text in (
        (packed, {"transform": T.CenterCrop(8)}, "nothing to run"),
        (range(4), {"workers": 0}, "needs a worker"),
        (packed, {"transform": locked}, "pickle the transform locked"),
        ([lock], {}, "pickle the dataset list"),
    ):
        with pytest.raises(UsageError, match=text):
            fb.Loader(data, processes=1, **options)
