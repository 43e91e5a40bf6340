"""What `Streams` itself asks of torch and of the driver, which are mocks here."""

import ctypes
import functools
import mmap
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import forebay as fb
from forebay.errors import BudgetError, UsageError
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
    streams.Streams(DEVICE).wait(cuda.Stream().record_event())
    assert (cuda.modes, cuda.mode.value) == ([1, 1, 1, 1], 0)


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


SRUN = {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "8", "SLURM_PROCID": "6", "SLURM_LOCALID": "2"}


@pytest.mark.parametrize(
    ("variables", "gpus", "current", "expected"),
    [
        ({}, 4, 0, "cuda"),
        ({"LOCAL_RANK": "3"}, 4, 0, "cuda:3"),
        (SRUN, 4, 0, "cuda:2"),
        (SRUN | {"RANK": "0", "WORLD_SIZE": "1"}, 4, 0, "cuda:2"),
        (SRUN | {"LOCAL_RANK": "0"}, 4, 0, "cuda:0"),
        (SRUN, 1, 0, "cuda:0"),
        (SRUN | {"SLURM_LOCALID": "5"}, 4, 0, "cuda:1"),
        (SRUN, 4, 1, "cuda"),
        (SRUN | {"SLURM_STEP_ID": ""}, 4, 0, "cuda"),
    ],
)
def test_each_process_of_a_launcher_takes_its_own_gpu(variables, gpus, current, expected):
    answers = {"device_count": gpus, "is_initialized": True, "current_device": current}
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch("torch.empty", lambda _, device: mock.Mock(device=device)),
        mock.patch.multiple(
            torch.cuda, **{k: mock.Mock(return_value=v) for k, v in answers.items()}
        ),
    ):
        assert str(streams.find_device("cuda")) == expected
        assert str(streams.find_device("cuda:0")) == "cuda:0"


def test_on_rocm_the_functions_are_those_of_torchs_own_runtime(monkeypatch):
    from torch.utils.hipify import cuda_to_hip_mappings

    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(ctypes, "CDLL", load := mock.Mock())
    driver, runtime = streams._driver.__wrapped__(), load.return_value
    load.assert_called_once_with(torch._C.__file__)
    source = Path(streams.__file__).read_text()
    assert set(re.findall(r"\bcu[A-Z]\w+", source)) == vars(driver).keys()
    known = {
        str(name) for table in cuda_to_hip_mappings.CUDA_TO_HIP_MAPPINGS for name in table.values()
    }
    assert set(streams._HIP_NAMES.values()) <= known
    assert driver.cuMemHostRegister_v2 is runtime.hipHostRegister
    assert [driver.cuMemHostRegister_v2.errcheck(status) for status in (0, 2)] == [0, 2]
    runtime.hipGetLastError.assert_called_once()


@pytest.mark.parametrize("hip", [None, "7.0"])
def test_a_driver_that_does_not_load_is_a_clear_error(hip, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(ctypes, "CDLL", mock.Mock(side_effect=OSError("no such file")))
    with pytest.raises(UsageError, match=r"driver.*no such file"):
        streams._driver.__wrapped__()
