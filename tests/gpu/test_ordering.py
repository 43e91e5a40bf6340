"""The GPU paths' order of copies and uses, on CPU tensors, through a stand-in for the streams."""

import contextlib
import time

import numpy as np
import pytest
import torch
from pooling import TIGHT, Net, assert_same, train
from torch import nn

import forebay as fb
from forebay import transforms as T
from forebay.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore:.*shadow buffer is full")


def test_the_stand_in_notices_both_kinds_of_fault(streams):
    tensor, _ = streams.upload(torch.zeros(3))
    before = streams.mark()
    streams.use(tensor, None)
    streams.copy(torch.empty(3), tensor, before)
    assert len(streams.faults) == 2


def test_batches_cross_as_uint8_from_pinned_memory_and_equal_the_hosts(packed, streams):
    steps = [T.RandomResizedCrop(64), T.ToTensor(), T.Normalize([0.4, 0.5, 0.6], 0.2)]
    with fb.Loader(packed, 16, transform=steps, shuffle=True, device="cpu") as loader:
        found = [batch for _ in range(2) for batch in loader]
        assert set(streams.pinned) == {16 * 3 * 64 * 64}
    with fb.Loader(packed, 16, transform=steps, shuffle=True, output="numpy") as loader:
        expected = [batch for _ in range(2) for batch in loader]
    for ours, theirs in zip(found, expected, strict=True):
        assert all(map(np.array_equal, ours, theirs))
    assert streams.uploaded.count(torch.uint8) >= len(found)
    assert not streams.faults


def test_indices_cross_with_their_batch(packed, streams):
    options = {"transform": T.CenterCrop(8), "device": "cpu", "with_index": True, "workers": 0}
    with fb.Loader(packed, 200, **options) as loader:
        assert [indices.tolist() for _, _, indices in loader] == [list(range(len(packed)))]
    assert streams.uploaded == [torch.uint8, torch.int64, torch.int64]


@pytest.mark.parametrize("host", ["100kB", "2MB", "50MB"])
def test_offload_through_the_shadow_and_the_disk_keeps_the_order(host, streams):
    def gradients(context):
        torch.manual_seed(0)
        model = nn.Sequential(
            *(layer for _ in range(12) for layer in (nn.Linear(256, 256), nn.GELU()))
        )
        with context:
            loss = model(torch.randn(250, 256)).sum()
        loss.backward()
        return [weight.grad for weight in model.parameters()]

    with fb.Pool("1MB", host_memory=(budget := fb.Budget(host))) as pool:
        assert all(
            map(torch.equal, gradients(fb.offload(pool)), gradients(contextlib.nullcontext()))
        )
        assert 0 < sum(streams.pinned) <= budget.nbytes
        assert (pool.stats.to_dict()["disk"]["peak_bytes"] > 0) == (host != "50MB")
    assert (streams.faults, streams.pinned) == ([], [])


@pytest.mark.parametrize("host", ["100kB", "50MB"])
def test_weights_cross_from_a_checkpoint_the_shadow_and_the_disk_in_order(host, streams, tmp_path):
    fb.save_weights(plain := Net(), path := tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = Net()
    with fb.Pool(TIGHT, host_memory=host) as pool:
        fb.offload_weights(model, pool, checkpoint=path)
        losses = train(model, torch.optim.AdamW(model.parameters()), 3, around=fb.offload(pool))
        assert losses == train(plain, torch.optim.AdamW(plain.parameters()), 3)
        assert_same(model, plain)
        assert (pool.stats.to_dict()["disk"]["peak_bytes"] > 0) == (host != "50MB")
    assert (streams.faults, streams.pinned) == ([], [])


def test_tiles_and_a_weight_larger_than_the_budget_keep_the_order(streams):
    def loss(model):
        tokens, labels = torch.randint(701, (2, 8, 30))
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())

    plain = Net()
    with fb.Pool("160kB", host_memory="100kB") as pool:
        model = fb.offload_weights(Net(), pool)
        ours, theirs = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, plain))
        losses = train(model, ours, 3, loss, around=fb.offload(pool))
        assert losses == pytest.approx(train(plain, theirs, 3, loss), rel=1e-5)
        torch.testing.assert_close(model.embed.weight.cpu(), plain.embed.weight)
        assert not pool.stats.to_dict()["made_whole"]
    assert (streams.faults, streams.pinned) == ([], [])


@pytest.mark.parametrize("host", [1_500_000, 8_000_000])
def test_shadows_of_unequal_sizes_are_carved_from_a_few_pinned_slabs(host, streams):
    random, held = np.random.default_rng(0), {}
    with fb.Pool("300kB", host_memory=host) as pool:
        for place in random.integers(30, size=200):
            values = torch.randn(random.integers(1, 40_000))
            held[place] = pool.put(values.clone()), values
            assert sum(streams.pinned) <= host
        for handle, values in held.values():
            with handle.read() as tensor:
                assert torch.equal(tensor, values)
        stats = pool.stats.to_dict()
    assert streams.pins <= 9 < 50 < stats["device_to_host"]["count"]
    assert (stats["disk"]["peak_bytes"] > 0) == (host == 1_500_000)
    assert (streams.faults, streams.pinned) == ([], [])


def test_a_write_is_finished_before_it_is_copied_out(streams):
    with fb.Pool(8192, host_memory="1MB") as pool:
        handles = [pool.put(torch.zeros(1024)) for _ in range(5)]
        for handle in handles * 3:
            with handle.write() as tensor:
                tensor += 1
        for handle in handles:
            with handle.read() as tensor:
                assert (tensor == 3).all()
    assert not streams.faults


@pytest.mark.parametrize(("backlog", "expected"), [(60, 0), (0, 1)])
def test_a_wait_that_the_gpu_spends_on_queued_work_is_not_blamed_on_data(
    backlog, expected, monkeypatch
):
    class Event:
        device = None

        def __init__(self):
            self.at = max(time.perf_counter(), busy_until[0])

        def query(self):
            return time.perf_counter() >= self.at

        def synchronize(self):
            pass

        def elapsed_time(self, later):
            return 1000 * (later.at - self.at)

    busy_until = [0.0]
    monkeypatch.setattr("forebay._system.gpu_clock.mark", Event)
    for _ in (watched := fb.watch(time.sleep(0.01) for _ in range(20))):
        busy_until[0] = time.perf_counter() + backlog
    assert watched.report().wait_fraction == pytest.approx(expected, abs=0.3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_gpu_where_there_is_none_is_a_clear_error(packed, command, tmp_path):
    for attempt in (
        lambda: fb.Loader(packed, device="cuda"),
        lambda: fb.Pool("1GB", device="cuda"),
        lambda: fb.Budget("1GB", device="cuda"),
        lambda: fb.svm.SVC(device="cuda").fit([[0], [1]], [0, 1]),
    ):
        with pytest.raises(UsageError, match="'cuda' is not available"):
            attempt()
    (tmp_path / "data").write_text("1 1:1\n2 1:2\n")
    assert "not available" in command("svm", "train", "-u", 0, tmp_path / "data", status=2).err
