"""A stand-in for `memory.streams`, on CPU tensors, and a fixture that gives it or a real GPU."""

import itertools
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from forebay.memory import streams as real
from forebay.memory.core import PoolCore

MILLISECOND = 2_000_000  # Of a GPU's cycles, roughly.


class Copy:
    """It happens only when someone waits for its event. Till then, the target is junk."""

    def __init__(self, target, source):
        self._tensors = target, source
        target.as_strided([target.numel()], [1]).view(torch.uint8).fill_(0xFF)
        self.earlier = None

    def synchronize(self):
        if self.earlier:
            self.earlier.synchronize()
        if self._tensors:
            time.sleep(0.0005)
            self._tensors[0].copy_(self._tensors[1])
        self._tensors = self.earlier = None


class StandIn:
    def __init__(self):
        self._clock, self._local = itertools.count(1), threading.local()
        self.faults, self.pinned, self.uploaded = [], [], []
        self._copies, self._uses, self._writes, self.pins = {}, {}, {}, 0

    def mark(self):
        return next(self._clock)

    def wait(self, event):
        """The stand-in's computing is done as soon as it is queued."""

    def _queue(self, target, source):
        copy = self._copies[target.untyped_storage().data_ptr()] = Copy(target, source)
        copy.earlier, self._local.last = getattr(self._local, "last", None), copy
        return copy

    def copy(self, target, source, after):
        for tensor, uses in (target, self._uses), (source, self._writes):
            if after is None or after < uses.get(tensor.untyped_storage().data_ptr(), 0):
                self.faults.append("a copy does not wait for a use of its memory")
        return self._queue(target, source)

    def upload(self, source):
        self.uploaded.append(source.dtype)
        return (target := torch.empty_like(source)), self._queue(target, source)

    def use(self, tensor, after):
        address = tensor.untyped_storage().data_ptr()
        if address in self._copies and self._copies[address]._tensors:
            self.faults.append("a tensor is used before its copy's event")
        self._uses[address] = self.mark()
        if getattr(self._local, "writes", True):  # A copy may read beside another reader.
            self._writes[address] = self._uses[address]

    def pin(self, pages):
        self.pins += 1
        self.pinned.append(size := len(pages))
        return lambda: self.pinned.remove(size)


@pytest.fixture
def streams(monkeypatch):
    stand_in, lock = StandIn(), PoolCore.lock

    def told(core, entry, *, writes):
        stand_in._local.writes = writes
        try:
            return lock(core, entry, writes=writes)
        finally:
            stand_in._local.writes = True

    monkeypatch.setattr(PoolCore, "lock", told)
    monkeypatch.setattr("forebay.memory.streams.streams_of", lambda device: stand_in)
    return stand_in


@pytest.fixture(params=["stand-in", "cuda"])
def gpu(request, monkeypatch):
    """It has a `device`, `keep_busy(milliseconds)` and `delay_copies()`."""
    is_real, side = request.param == "cuda", real._side
    if is_real and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    stand_in = None if is_real else request.getfixturevalue("streams")

    def keep_busy(milliseconds):
        if is_real:
            torch.cuda._sleep(milliseconds * MILLISECOND)

    def slow_side(*arguments):
        with torch.cuda.stream(stream := side(*arguments)):
            keep_busy(3)
        return stream

    yield SimpleNamespace(
        device="cuda" if is_real else "cpu",
        is_real=is_real,
        keep_busy=keep_busy,
        delay_copies=lambda: monkeypatch.setattr(real, "_side", slow_side),
    )
    assert is_real or not stand_in.faults
