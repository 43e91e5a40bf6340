"""A training step does not wait for the device, and still logs and stops as it does on a CPU."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import forebay as fb
from forebay.errors import DataError
from forebay.train.host_copies import Reading, note_source, on_host, read_ahead
from forebay.train.loop import TrainingLoop
from forebay.train.stepping import Stepper

pytestmark = pytest.mark.usefixtures("blank_charts")

STEPS = 6


class Waits(TorchDispatchMode):
    """Notes each read of a tensor that a `Reading` has not brought to the host."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.found, self._on_host, result = [], {}, Reading.result
        monkeypatch.setattr(Reading, "result", lambda reading: self._keep(result(reading)))

    def _keep(self, tensor):
        self._on_host[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    def _is_on_host(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._on_host

    def _read(self, tensor, how):
        if not self._is_on_host(tensor):
            self.found.append(how)
        return tensor

    def watching_copies(self, patch, cpu=Tensor.cpu):
        """`cpu` does nothing to the stand-in's tensors, so it never reaches the dispatcher."""
        patch.setattr(Tensor, "cpu", lambda tensor: cpu(self._read(tensor, "cpu")))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, result = func.overloadpacket.__name__, func(*args, **kwargs or {})
        inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if name in ("_local_scalar_dense", "nonzero", "equal", "_unique2"):
            self._read(args[0], name)
        elif inputs and isinstance(result, Tensor) and all(map(self._is_on_host, inputs)):
            self._keep(result)
        return result


class Language(nn.Module):
    def __init__(self, returns_loss):
        super().__init__()
        self.embedding, self.returns_loss = nn.Embedding(5, 5), returns_loss

    def forward(self, input_ids, labels=None):
        logits = self.embedding(input_ids)
        if not self.returns_loss:
            return logits
        return SimpleNamespace(loss=nn.functional.cross_entropy(logits.mT, labels), logits=logits)


def job(kind, device):
    """A model, its batches and fit's options. Each batch ignores another number of labels."""
    torch.manual_seed(0)
    shape = {"pixels": (8, 3, 3), "own loss": (8, 3)}.get(kind, (8,))
    labels = torch.randint(5, (STEPS, *shape))
    ids, x = labels.clone(), torch.randn(STEPS, 8, 4, *shape[1:])
    for step, y in enumerate(labels):
        y[:step] = -100
    if kind == "own loss":
        pairs = zip(ids.to(device), labels.to(device), strict=True)
        return Language(True).to(device), [{"input_ids": i, "labels": y} for i, y in pairs], {}
    model = nn.Conv2d(4, 5, 1) if kind == "pixels" else nn.Linear(4, 5)
    options = {
        "weighted": {"loss": nn.CrossEntropyLoss(torch.rand(5)).to(device)},
        "accumulated": {"loss": nn.CrossEntropyLoss(), "accumulate": 2, "clip_grad_norm": 1},
    }.get(kind, {})
    return model.to(device), list(zip(x.to(device), labels.to(device), strict=True)), options


def run(model, batches, options, folder):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    fb.fit(model, batches, optimizer=optimizer, epochs=1, output=folder, **options)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["loss"]) for line in lines if "learning_rate" in line]


@pytest.mark.parametrize("kind", ["classes", "pixels", "weighted", "accumulated", "own loss"])
def test_a_step_never_waits_and_the_log_is_the_same(kind, gpu, tmp_path, monkeypatch):
    def logged(device, name):
        model, batches, options = job(kind, device)
        return run(model, batches, options | {"log_interval_steps": 4}, tmp_path / name)

    with monkeypatch.context() as patch:
        patch.setattr("forebay.memory.streams.streams_of", lambda _: None)
        expected = logged("cpu", "plain")
    waits = Waits(monkeypatch)

    def watch(owner, name):
        def watched(*arguments, method=getattr(owner, name), **options):  # noqa: B008
            if gpu.is_real:  # torch then raises at any call that waits for the whole queue.
                torch.cuda.set_sync_debug_mode("error")
            try:
                with waits, monkeypatch.context() as patch:
                    waits.watching_copies(patch)
                    return method(*arguments, **options)
            finally:
                if gpu.is_real:
                    torch.cuda.set_sync_debug_mode("default")

        monkeypatch.setattr(owner, name, watched)

    for owner, name in (Stepper, "backward"), (Stepper, "step"), (TrainingLoop, "_end_interval"):
        watch(owner, name)
    found = logged(gpu.device, "queued")
    assert len(found) == (1 if kind == "accumulated" else 2)
    assert found == [(at, pytest.approx(loss, 1e-3 * gpu.is_real, 0)) for at, loss in expected]
    assert waits.found == []


def test_labels_that_a_loss_changes_are_counted_as_it_left_them(gpu, tmp_path):
    def in_place(scores, y):
        y = y.long()
        y[y == 0] = -100
        return nn.functional.cross_entropy(scores, y)

    model, batches, _ = job("classes", gpu.device)
    narrow = [(x, y.int()) for x, y in batches]
    found = run(model, narrow, {"loss": in_place}, tmp_path / "in place")
    masked = [(x, y.masked_fill(y == 0, -100)) for x, y in batches]
    assert found == run(job("classes", gpu.device)[0], masked, {}, tmp_path / "masked")


def test_a_loss_is_read_once_the_next_step_is_queued(gpu, tmp_path, monkeypatch):
    order, result, backward = [], Reading.result, Stepper.backward

    def noted_result(reading):
        values = result(reading)
        order.extend("r" * values.is_floating_point())
        return values

    def noted_backward(*arguments, **options):
        backward(*arguments, **options)
        order.append("b")

    monkeypatch.setattr(Reading, "result", noted_result)
    monkeypatch.setattr(Stepper, "backward", noted_backward)
    run(*job("classes", gpu.device), tmp_path)
    assert "".join(order) == "b" + "br" * (STEPS - 1) + "r"


@pytest.mark.parametrize("bad", [3, 4, STEPS])
def test_a_loss_that_is_not_finite_stops_the_run_before_it_is_saved(bad, gpu, tmp_path):
    model, batches, _ = job("classes", gpu.device)
    batches[bad - 1][0].fill_(torch.nan)
    good = (bad - 1) // 2 * 2
    with pytest.raises(DataError, match=f"The loss is nan at step {bad}, .*is .*0{good}\\b"):
        run(model, batches, {"checkpoint_interval_steps": 2}, tmp_path)


def test_a_copy_on_the_host_is_dropped_when_its_tensor_changes(gpu):
    for remember in (read_ahead, lambda labels: note_source(labels, torch.arange(3))):
        remember(labels := torch.arange(3, device=gpu.device))
        assert on_host(labels).tolist() == [0, 1, 2]
        assert on_host(labels.add_(1)).tolist() == [1, 2, 3]


def test_weights_that_are_not_finite_are_never_kept_as_the_best(gpu, tmp_path):
    model, batches, _ = job("classes", gpu.device)
    model.weight.register_hook(lambda gradient: gradient * torch.nan)  # The first loss is finite.
    with pytest.raises(DataError, match="The weights are not finite after step 1,"):
        run(model, batches, {"eval_loader": batches, "eval_interval_steps": 1}, tmp_path)
    assert not list(tmp_path.rglob("*.safetensors"))
