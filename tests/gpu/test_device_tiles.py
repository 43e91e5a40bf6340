"""Tiled activations on a GPU.

Without one, they run on the stand-in, and on the "meta" device. That has no values, so any wait for
the device raises there, and so does a tensor that was made on the CPU by mistake.
"""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import forebay as fb
from forebay.errors import UsageError
from forebay.memory.tiles import formula
from forebay.memory.tiles.catalogue import tiler_of
from forebay.memory.tiles.dropout import _scaled
from forebay.memory.tiles.tensor import is_deferred

pytestmark = pytest.mark.filterwarnings("ignore:.*shadow buffer is full")
MEMORY, WORDS = "600kB", 1403


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.back = nn.Linear(24, WORDS), nn.Linear(WORDS, 24)
        self.x = nn.Parameter(torch.randn(120, 24))
        self.register_buffer("labels", torch.randint(WORDS, (120,)))
        self.to(device)

    def forward(self):
        return self.head(self.x)

    def mlp(self, x):
        return self.back(F.dropout(F.gelu(self.head(x)), 0.1))


def attention(model):
    x = model.x.view(1, 2, 360, 4)
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(x, x * 2, x + 1, dropout_p=0.1, is_causal=True)


USES = {
    "loss": lambda m: F.cross_entropy(m().float(), m.labels, label_smoothing=0.1),
    "a scalar on the CPU": lambda m: (m() * torch.tensor(0.5)).logsumexp(-1),
    "log-probabilities": lambda m: m().log_softmax(-1).gather(1, m.labels[:, None]),
    "picked rows": lambda m: m()[m.labels % 120].mean(-1),
    "topk": lambda m: m().topk(3).values.detach() + m.x[:, :3],
    "dropout": lambda m: m.mlp(m.x),
    "checkpoint": lambda m: checkpoint(m.mlp, m.x, use_reentrant=False),
    "attention": attention,
}


def step(model, use, around, dtype=None):
    torch.manual_seed(1)
    with torch.autocast(model.x.device.type, dtype) if dtype else contextlib.nullcontext(), around:
        result = USES[use](model)
    result.float().square().sum().backward()
    return [result.detach(), *(each.grad for each in model.parameters() if each.grad is not None)]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("use", USES)
def test_tiles_give_plain_torchs_results_and_draws(use, dtype, gpu):
    if dtype and not gpu.is_real:
        pytest.skip("the stand-in does not have CUDA's autocast")
    expected = step(Model(gpu.device), use, contextlib.nullcontext(), dtype)
    draw = torch.rand(1, device=gpu.device)
    gpu.delay_copies()
    with fb.Pool(MEMORY, device=gpu.device, host_memory="1MB") as pool:
        found = step(Model(gpu.device), use, fb.offload(pool), dtype)
        assert set(pool.stats.to_dict()["made_whole"]) <= {"dropout"}
    assert torch.rand(1, device=gpu.device) == draw
    rounding = torch.finfo(dtype or torch.float32).eps * (8 if dtype else 100)
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=rounding * theirs.abs().max().item())


@pytest.fixture(params=["meta", "cuda"])
def without_waits(request):
    """A pool, and a context in which a wait for its device raises."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    @contextlib.contextmanager
    def refusing():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with fb.Pool(MEMORY, device="cuda" if request.param == "cuda" else "cpu") as pool:
        if request.param == "cuda":
            yield pool, refusing
        else:
            pool._core.tiers.device = torch.device("meta")
            with (  # That device has no bytes for a pool to hold, and no autocast.
                mock.patch.object(fb.offload, "_core_for", return_value=None),
                mock.patch("torch.is_autocast_enabled", return_value=False),
            ):
                yield pool, contextlib.nullcontext


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("use", USES)
def test_a_step_in_tiles_stays_on_the_device_and_never_waits_for_it(use, without_waits):
    pool, refusing = without_waits
    model = Model(device := pool._core.tiers.device)
    with refusing():
        found = step(model, use, offload := fb.offload(pool))
        with offload:
            assert is_deferred(model())
    assert {each.device for each in found} == {device}


def test_a_write_that_has_no_version_is_noticed_after_the_block(gpu, monkeypatch):
    if not gpu.is_real:
        monkeypatch.setattr(formula, "_checksum", lambda x: formula._device_checksum(x.detach()))
    model = Model(gpu.device)
    model.head.weight.data = (model.head.weight.data * 64).round() / 64  # Its sums are exact.
    with fb.Pool(MEMORY, device=gpu.device) as pool:
        with fb.offload(pool):
            logits = model()
        logits.sum()
        model.head.weight.data[0] += 0.25  # As in a step of SGD, the sum stays the same.
        model.head.weight.data[1] -= 0.25
        with pytest.raises(UsageError, match=rf"\[{WORDS}, 24\], has been changed"):
            logits.sum()


@pytest.mark.parametrize("dtype", ["bool", "int64", "bfloat16", "float32", "float64", "complex64"])
def test_the_devices_checksum_follows_the_values(dtype):
    torch.manual_seed(0)
    values = (torch.randn(6, 10) * 9 + 1).to(getattr(torch, dtype)).T
    changes = [values.clone().index_fill_(0, torch.tensor(3), 0)]
    changes += [] if dtype == "bool" else [-values]
    checksum = formula._device_checksum(values)
    assert checksum == formula._device_checksum(values.clone())
    assert all(formula._device_checksum(each) != checksum for each in changes)


def test_off_the_cpu_dropouts_scale_is_not_rounded_to_bfloat16():
    class OnDevice(torch.Tensor):
        is_cpu = False

    tile = torch.linspace(1, 2, 128, dtype=torch.bfloat16)
    found = _scaled(0.1, tile.dtype, tile.as_subclass(OnDevice), torch.ones(128, dtype=torch.uint8))
    assert found.tolist() == (tile.double() / 0.9).bfloat16().tolist()


def test_the_pool_that_the_first_tensor_chooses_is_in_the_running_block(gpu):
    first = torch.ones(1, device="cuda") if gpu.is_real else mock.Mock(is_cuda=True, device="cpu")
    with fb.offload(MEMORY) as offload:
        before, tiler = tiler_of(offload._pool), offload._tiler_for(first)
        assert (tiler is not before, tiler.open_blocks) == (True, 1)
    assert tiler.open_blocks == before.open_blocks == 0


def test_the_peak_on_the_gpu_is_far_below_the_logits(gpu):
    if not gpu.is_real:
        pytest.skip("the stand-in has no allocator")
    head, x = nn.Linear(256, 50_000).cuda(), torch.randn(8192, 256, device="cuda")
    labels, offload = torch.randint(50_000, (8192,), device="cuda"), fb.offload("200MB")
    for _ in range(2):  # The first step makes the gradients, and cuBLAS its workspaces.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with offload:
            loss = F.cross_entropy(head(x), labels)
        loss.backward()
    assert torch.cuda.max_memory_allocated() - before <= 200e6  # The logits have 1.6 GB.
