"""Tests for a GPU, which `make gpu-check` runs. Without one, most run on the stand-in."""

import contextlib
import time

import pytest
import torch
from outside import private_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint

import forebay as fb
from forebay import transforms as T

pytestmark = pytest.mark.filterwarnings("ignore:.*shadow buffer is full")


def only_real(gpu, why):
    if not gpu.is_real:
        pytest.skip(f"the stand-in has no {why}")


@pytest.mark.parametrize("delayed", ["compute", "copies"])
@pytest.mark.parametrize("options", [{}, {"host_memory": "2MB"}, {"allocator": "unified"}], ids=str)
def test_gradients_with_offload_are_the_same_whichever_stream_is_late(delayed, options, gpu):
    def gradients(context):
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Sequential(nn.Linear(128, 128), nn.GELU()) for _ in range(24))
        layers, x = layers.to(gpu.device), torch.randn(1024, 128, device=gpu.device)
        with context:
            for number, layer in enumerate(layers):
                gpu.keep_busy(3 * (delayed == "compute"))
                x = x + (layer(x) if number % 3 else checkpoint(layer, x, use_reentrant=False))
                torch.full_like(x, torch.nan)  # Would land in memory that was freed too early.
            loss = x.square().mean()
        del x
        loss.backward()
        return [weight.grad for weight in layers.parameters()]

    if "allocator" in options:
        only_real(gpu, "managed memory")
    expected = gradients(contextlib.nullcontext())
    if delayed == "copies":
        gpu.delay_copies()
    offload = fb.offload("3MB", **{"host_memory": "100MB"} | options)
    assert all(map(torch.equal, gradients(offload), expected))
    assert offload.stats.to_dict()["evict"]["count"] > 20


@pytest.mark.parametrize("host", ["100kB", "50MB"])
def test_weights_in_a_pool_train_as_plain_ones_do_when_copies_are_late(host, gpu, tmp_path):
    def losses(model, around):
        torch.manual_seed(1)
        optimizer, found = torch.optim.AdamW(model.parameters()), []
        for x in torch.randn(3, 32, 256, device=gpu.device):
            with around:
                loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return found

    def network():
        return nn.Sequential(*(each for _ in range(8) for each in (nn.Linear(256, 256), nn.GELU())))

    gpu.delay_copies()
    fb.save_weights(plain := network(), path := tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = network()
    with fb.Pool("2MB", device=gpu.device, host_memory=host) as pool:
        found = losses(fb.offload_weights(model, pool, checkpoint=path), fb.offload(pool))
        assert pool.stats.to_dict()["evict"]["count"] > 20
    assert found == pytest.approx(losses(plain.to(gpu.device), contextlib.nullcontext()), 1e-5)


def test_batches_on_the_device_equal_the_hosts_when_copies_are_late(packed, gpu):
    gpu.delay_copies()
    steps = [T.RandomResizedCrop(128), T.Normalize(0.4, 0.2)]
    options = {"shuffle": True, "transform": steps, "with_index": True}
    found = list(fb.Loader(packed, 8, device=gpu.device, **options))
    for ours, expected in zip(found, fb.Loader(packed, 8, **options), strict=True):
        assert {part.device.type for part in ours} == {gpu.device}
        torch.testing.assert_close([part.cpu() for part in ours], list(expected))


def test_a_graph_is_captured_while_the_loader_works(packed, gpu):
    only_real(gpu, "graphs")
    steps, graph = T.RandomResizedCrop(256), torch.cuda.CUDAGraph()
    with fb.Loader(
        packed, 8, transform=[steps, lambda x: time.sleep(0.02) or x], device="cuda"
    ) as loader:
        x = next(batches := iter(loader))[0].float()
        with torch.cuda.graph(graph):
            time.sleep(0.5)  # Meanwhile the workers pin, allocate, copy and wait.
            total = x.sum()
        graph.replay()
        assert total.item() == x.sum().item()
        assert len(list(batches)) == len(loader) - 1


def test_pinned_memory_is_charged_at_its_true_size(gpu):
    size = 65 << 20
    with fb.Pool(size, device=gpu.device, host_memory="1GB") as pool:
        handles = [pool.put(torch.ones(size // 4, device=gpu.device))]
        before = private_bytes()
        handles += [pool.put(torch.ones(size // 4, device=gpu.device)) for _ in range(6)]
        assert pool.stats.to_dict()["host"]["bytes"] == 6 * size
        assert private_bytes() - before == pytest.approx(6 * size, rel=0.05)


def test_queued_work_is_not_blamed_on_data(gpu):
    only_real(gpu, "clock")
    torch.zeros(1, device="cuda")
    for _ in (watched := fb.watch(time.sleep(0.005) for _ in range(50))):
        gpu.keep_busy(20)
    assert watched.report().wait_fraction < 0.1


def test_a_run_on_the_gpu_resumes(packed, command, tmp_path, gpu, blank_charts):
    flags = ["train", "--data-train", packed._store.path, "--model", "cnn", "--image-size", 32]
    flags += ["--eval-fraction", 0.2, "--offload", "1MB", "--device", gpu.device]
    flags += ["--precision", "float16" if gpu.is_real else "float32", "--output", tmp_path]
    command(*flags, "--max-steps", 3)
    assert "Resuming" in command(*flags, "--max-steps", 6).err
