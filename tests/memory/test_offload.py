import gc
import os
import time

import pytest
import torch
from making import ROOT, python, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

import forebay as fb
from forebay.memory.policies import POLICIES


def convolutions():
    blocks = [
        (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.RReLU(), nn.ReLU(True))
        for _ in range(4)
    ]
    model = nn.Sequential(*sum(blocks, ()), nn.MaxPool2d(2))
    return model, torch.randn(8, 8, 24, 24).to(memory_format=torch.channels_last)


def transformer():
    return nn.Sequential(*(nn.TransformerEncoderLayer(32, 4, 64) for _ in range(2))), torch.randn(
        40, 8, 32
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.cell = nn.LSTM(32, 32, 2), nn.LSTMCell(32, 32)

    def forward(self, x):
        state = None
        with torch.autocast("cpu", enabled=False):  # Not every CPU has an LSTM for bfloat16.
            steps = self.layers(x)[0]
        for step in steps:
            state = self.cell(step, state)
        return state[0]


def lstm():
    return Recurrent(), torch.randn(6, 64, 32)


def gradients(make, context, way="plain"):
    torch.manual_seed(0)
    model, x = make()
    call = torch.compile(model, backend="aot_eager") if way == "compiled" else model
    with context, torch.autocast("cpu", enabled=way == "autocast"):
        if way == "checkpointed":
            y = checkpoint(call, x.requires_grad_() * 2, use_reentrant=False)
        else:
            y = call(x)
        loss = y.float().tanh().square().mean()
        del y
    loss.backward()
    return [weight.grad for weight in model.parameters()]


def stat(offload, name, part="bytes"):
    return offload.stats.to_dict()[name][part]


@pytest.mark.parametrize("make", [convolutions, transformer, lstm])
@pytest.mark.parametrize("way", ["plain", "autocast", "checkpointed"])
def test_gradients_are_the_same_at_every_budget_and_policy(make, way):
    expected = gradients(make, torch.enable_grad(), way)
    for memory in (0, "40kB", "400kB", "1GB"):
        for policy in POLICIES if way == "plain" else ["planned"]:
            offload = fb.offload(memory, policy=policy)
            assert all(map(torch.equal, gradients(make, offload, way), expected))
            assert stat(offload, "device", "peak_bytes") <= offload._pool._core.budget.nbytes
            if memory in (0, "1GB"):
                assert (stat(offload, "device_to_disk") > 0) == (memory == 0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch")
@pytest.mark.parametrize("make", [convolutions, transformer, lstm])
def test_gradients_are_the_same_when_compiled(make):
    expected = gradients(make, torch.enable_grad(), "compiled")
    offload = fb.offload("100kB")
    assert all(map(torch.equal, gradients(make, offload, "compiled"), expected))
    assert stat(offload, "disk_to_device") > 0


def test_views_of_a_storage_are_spilled_once_and_come_back_as_they_were():
    def loss(x):
        h = x + 1
        views = h.T, h[3::2, 1:], h[:1].expand(1000, -1), h.view(2, 4, 8, 64).permute(0, 3, 1, 2)
        return (h @ h.T).sum() + sum(view.sin().sum() for view in views)

    x = torch.randn(64, 64, requires_grad=True)
    with fb.offload(0) as offload:
        found = loss(x)
    assert stat(offload, "device_to_disk") == x.nbytes
    assert torch.equal(*(torch.autograd.grad(y, x)[0] for y in (found, loss(x))))


@pytest.mark.parametrize("autocast", [False, True])
def test_only_the_excess_of_new_activations_is_spilled_at_every_step(autocast):
    model = nn.Sequential(*(layer for _ in range(50) for layer in (nn.Linear(128, 128), nn.Tanh())))
    x, size = torch.randn(128, 128), 128 * 128 * (2 if autocast else 4)
    offload = fb.offload(10 * size)
    for step in (1, 2, 3):
        with torch.autocast("cpu", enabled=autocast), offload:
            loss = model(x).float().sum()
        loss.backward()
        expected, ahead = 40 + autocast, 4
        assert (
            expected * step <= stat(offload, "device_to_disk") / size <= (expected + ahead) * step
        )
        assert stat(offload, "disk_to_device") == expected * step * size


@pytest.mark.parametrize("memory", [0, "1GB"])
@pytest.mark.parametrize("size", [1, 5000])
def test_a_change_in_place_raises_as_in_plain_autograd(memory, size):
    with fb.offload(memory):
        y = torch.ones(size, requires_grad=True).exp()
        y.mul_(3)
        loss = y.sum()
        del y
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_retained_graph_and_double_backward_work():
    def penalty(context):
        torch.manual_seed(0)
        model, x = transformer()
        with context, nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            loss = model(x.requires_grad_()).tanh().sum()
            first = torch.autograd.grad(loss, x, retain_graph=True)[0]
            torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()
        return first, x.grad

    assert all(map(torch.equal, penalty(fb.offload("200kB")), penalty(torch.enable_grad())))


@pytest.mark.parametrize("end", ["forward only", "error in backward", "retained"])
def test_every_tier_empties_with_the_graph(end):
    model, x = convolutions()
    gc.disable()
    try:
        with fb.Pool("300kB") as pool:
            with fb.offload(pool) as offload:
                loss = model(x).sum()
            assert stat(offload, "disk") > 0
            if end == "retained":
                loss.backward(retain_graph=True)
            elif end == "error in backward":
                model[8].weight.register_hook(lambda _: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    loss.backward()
                torch.ones(1, requires_grad=True).sum().backward()  # torch clears its queue now.
            del loss
            deadline = time.monotonic() + 10
            while stat(offload, "device") + stat(offload, "disk") and time.monotonic() < deadline:
                time.sleep(0.01)
            assert (stat(offload, "device"), stat(offload, "disk")) == (0, 0)
    finally:
        gc.enable()


def test_waiting_for_the_disk_shows_as_transfer(monkeypatch):
    # On a busy machine the report would rightly blame other processes.
    monkeypatch.setattr("forebay.diagnosis.cpus.queued_loop", lambda _: None)
    real = os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda *arguments: time.sleep(0.02) or real(*arguments))
    model, x = convolutions()
    for batch in (watched := fb.watch([x] * 99)):
        with fb.offload(0):
            model(batch).sum().backward()
        if watched.report().to_dict()["seconds"].get("transfer", 0) > 0.3:  # Enough to judge.
            break
    assert watched.report().cause == "transfer"


def test_the_command_offloads_within_its_budget_to_the_same_weights(packed, command, tmp_path):
    flags = ["train", "--data-train", packed._store.path, "--model", "cnn", "--image-size", 16]
    flags += ["--max-steps", 2, "--memory", "30MB", "--output"]
    refused = command(*flags, tmp_path / "a", "--offload", "30MB", status=2)
    assert "30 MB for offloaded tensors" in refused.err
    command(*flags, tmp_path / "a", "--offload", "500kB")
    command(*flags, tmp_path / "b")
    assert (weights(tmp_path / "a")["0.weight"] == weights(tmp_path / "b")["0.weight"]).all()


def test_resident_memory_stays_near_the_budget():
    code = """
        import torch, forebay as fb
        from outside import growth
        def step(layers):
            x = torch.ones(1 << 20, requires_grad=True)
            with fb.offload("20MB"):
                for _ in range(layers):
                    x = x.tanh()
                x.sum().backward()
        step(1)
        with growth() as grown:
            step(150)
        print(grown[0])
    """
    assert int(python(code, env=os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")})) < 90e6
