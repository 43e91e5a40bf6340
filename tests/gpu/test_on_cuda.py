"""What only a GPU can show. `make gpu-check` runs these."""

import contextlib
import time

import pytest
import torch
from outside import private_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint

import forebay as fb
from forebay import transforms as T
from forebay.memory.streams import Streams

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:.*shadow buffer is full"),
]

MILLISECOND = 2_000_000  # Of a GPU's cycles, roughly.


def delay_side_streams(monkeypatch):
    real = Streams._side

    def slow(self):
        with torch.cuda.stream(side := real(self)):
            torch.cuda._sleep(3 * MILLISECOND)
        return side

    monkeypatch.setattr(Streams, "_side", slow)


@pytest.mark.parametrize("delayed", ["compute", "copies"])
@pytest.mark.parametrize("options", [{}, {"host_memory": "8MB"}, {"allocator": "unified"}], ids=str)
def test_gradients_with_offload_are_the_same_whichever_stream_is_late(
    delayed, options, monkeypatch
):
    def gradients(context):
        torch.manual_seed(0)
        layers = nn.ModuleList(
            nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(24)
        ).cuda()
        x = torch.randn(1024, 512, device="cuda")
        with context:
            for number, layer in enumerate(layers):
                torch.cuda._sleep(3 * MILLISECOND * (delayed == "compute"))
                x = x + (layer(x) if number % 3 else checkpoint(layer, x, use_reentrant=False))
                torch.full_like(x, torch.nan)  # Would land in memory that was freed too early.
            loss = x.square().mean()
        del x
        loss.backward()
        return [weight.grad for weight in layers.parameters()]

    expected = gradients(contextlib.nullcontext())
    if delayed == "copies":
        delay_side_streams(monkeypatch)
    offload = fb.offload("12MB", **options)
    assert all(map(torch.equal, gradients(offload), expected))
    assert offload.stats.to_dict()["evict"]["count"] > 20


def test_batches_on_the_device_equal_the_hosts_when_copies_are_late(packed, monkeypatch):
    delay_side_streams(monkeypatch)
    options = {"shuffle": True, "transform": [T.RandomResizedCrop(128), T.Normalize(0.4, 0.2)]}
    found = list(fb.Loader(packed, 8, device="cuda", **options))
    for ours, expected in zip(found, fb.Loader(packed, 8, **options), strict=True):
        assert ours[0].is_cuda
        torch.testing.assert_close([part.cpu() for part in ours], list(expected))


def test_pinned_memory_is_charged_at_its_true_size():
    size = 65 << 20
    with fb.Pool(size, device="cuda", host_memory="1GB") as pool:
        handles = [pool.put(torch.ones(size // 4, device="cuda"))]
        before = private_bytes()
        handles += [pool.put(torch.ones(size // 4, device="cuda")) for _ in range(6)]
        assert pool.stats.to_dict()["host"]["bytes"] == 6 * size
        assert private_bytes() - before == pytest.approx(6 * size, rel=0.05)


def test_queued_work_is_not_blamed_on_data():
    torch.zeros(1, device="cuda")
    for _ in (watched := fb.watch(time.sleep(0.005) for _ in range(50))):
        torch.cuda._sleep(20 * MILLISECOND)
    assert watched.report().wait_fraction < 0.1


def test_a_run_on_the_gpu_resumes(packed, command, tmp_path):
    flags = ["train", "--data-train", packed._store.path, "--model", "cnn", "--image-size", 32]
    flags += [
        "--eval-fraction",
        0.2,
        "--precision",
        "float16",
        "--offload",
        "1MB",
        "--output",
        tmp_path,
    ]
    command(*flags, "--max-steps", 3)
    assert "Resuming" in command(*flags, "--max-steps", 6).err
