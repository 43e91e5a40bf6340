"""What `Streams` itself asks of torch and of the driver, which are mocks here."""

import ctypes
import functools
import mmap
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import forebay as fb
from forebay.errors import BudgetError
from forebay.memory import streams

DEVICE = torch.device("cuda:1")


@pytest.fixture
def cuda(monkeypatch):
    """`cuda.modes` has the thread's capture mode at each wait, allocation and pinning."""
    cuda, mode = mock.MagicMock(modes=[]), ctypes.c_int(0)

    def exchange(other):
        mode.value, other._obj.value = other._obj.value, mode.value

    def note(*_, **__):
        cuda.modes.append(mode.value)
        return mock.DEFAULT

    cuda.mode, cuda.driver.cuThreadExchangeStreamCaptureMode = mode, exchange
    cuda.driver.cuMemHostRegister_v2.return_value = 0
    for call in (cuda.driver.cuMemHostRegister_v2, cuda.source.to):
        call.side_effect = note
    cuda.Stream.return_value.record_event.return_value.synchronize.side_effect = note
    cuda.device.return_value.__exit__.return_value = False
    cuda.stream.return_value.__exit__.return_value = False
    for name in ("Stream", "Event", "stream", "device", "cudart"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(streams, "_driver", lambda: cuda.driver)
    monkeypatch.setattr(streams, "_side", functools.cache(streams._side.__wrapped__))
    return cuda


def test_all_threads_and_loaders_upload_on_one_stream(cuda):
    for _ in range(4):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(streams.Streams(DEVICE).upload, cuda.source).result()
    assert cuda.Stream.call_args_list == [mock.call(DEVICE)]


def test_no_call_can_spoil_another_threads_capture(cuda):
    streams.Streams(DEVICE).pin(mmap.mmap(-1, 4096))
    streams.Streams(DEVICE).upload(cuda.source)[1].synchronize()
    assert (cuda.modes, cuda.mode.value) == ([1, 1, 1], 0)


def test_pinning_fails_in_the_driver_where_it_leaves_no_error_behind(cuda):
    cuda.driver.cuMemHostRegister_v2.return_value = 2
    with pytest.raises(BudgetError, match=r"4,096 bytes \(error 2\)"):
        streams.Streams(DEVICE).pin(mmap.mmap(-1, 4096))
    assert not cuda.cudart.called


def test_the_default_budget_has_what_torch_keeps_and_does_not_use(monkeypatch):
    monkeypatch.setattr(streams, "find_device", torch.device)
    answers = {"mem_get_info": (1000, 16_000), "memory_reserved": 9000, "memory_allocated": 2000}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
    assert fb.Budget(device="cuda:1").nbytes == 6000
