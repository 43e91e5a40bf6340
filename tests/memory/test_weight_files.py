"""Weights go between a pool and files without the model ever being whole in RAM."""

import copy
import functools
import json
import os
import pickle
import resource
import signal
import subprocess
import sys

import pytest
import torch
from pooling import TIGHT, Net, assert_same, train
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim import AdamW

import forebay as fb
from forebay.errors import DataError, StorageError, UsageError


def empty(make=Net):
    with torch.device("meta"):
        return make()


def untied(model):
    return {name: value for name, value in model.state_dict().items() if name != "embed.weight"}


@pytest.fixture
def saved(tmp_path):
    save_file(untied(Net()), path := tmp_path / "model.safetensors")
    return path


def test_a_meta_model_trains_from_its_file_and_saves_over_it(saved):
    model, plain = fb.offload_weights(empty(), fb.Pool(TIGHT), checkpoint=saved), Net()
    model.embed.requires_grad_(False), plain.embed.requires_grad_(False)
    ours, theirs = AdamW(model.parameters()), AdamW(plain.parameters())
    for _ in range(2):
        assert train(model, ours) == train(plain, theirs)
        fb.save_weights(model, saved)
    (loaded := Net()).load_state_dict(load_file(saved))
    assert_same(loaded, plain)


def test_frozen_weights_are_never_written(saved):
    model = fb.offload_weights(empty(), pool := fb.Pool(250_000), checkpoint=saved).eval()
    with torch.no_grad():
        for tokens in torch.randint(701, (3, 5)):
            assert torch.equal(model(tokens), Net().eval()(tokens))
    stats = pool.stats.to_dict()["weights"]
    assert stats["read_bytes"] > 2 * stats["bytes"]
    assert stats["written_bytes"] == 0


@pytest.mark.parametrize("has_index", [True, False])
def test_shards_of_another_dtype_and_layout(tmp_path, has_index):
    def make():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 64, 5), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 3), nn.Linear(99, 99)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    plain, places = make().bfloat16(), {}
    for number, (name, value) in enumerate(plain.state_dict().items()):
        places[name] = f"part-{number}.safetensors"
        save_file({name: value.contiguous()}, tmp_path / places[name])
    (tmp_path / "._part-0.safetensors").write_text("Finder")
    if has_index:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        save_file({"0.bias": torch.ones(64)}, tmp_path / "other.safetensors")
    model = fb.offload_weights(empty(make), fb.Pool(TIGHT), checkpoint=tmp_path)
    assert_same(model, plain.float())
    assert model[2].weight.is_contiguous(memory_format=torch.channels_last)


def test_a_checkpoint_that_does_not_match_is_named(saved):
    load = functools.partial(fb.offload_weights, pool=fb.Pool(TIGHT), checkpoint=saved)
    with pytest.raises(UsageError, match=r"embed.weight is on the .meta. device.*checkpoint="):
        load(empty(), checkpoint=None)
    with pytest.raises(UsageError, match=r"lacks weight.* has .*layers\.0"):
        load(nn.Linear(3, 3))
    (model := empty()).layers[0] = nn.Linear(67, 130)
    with pytest.raises(UsageError, match=r"layers.0.weight .*\[130, 67\].*\[131, 67\]"):
        load(model)
    (model := empty()).layers.append(nn.LayerNorm(3))
    with pytest.raises(UsageError, match=r"lacks layers\.\d+\.weight"):
        load(model)
    del (model := empty()).layers[4]
    with pytest.raises(UsageError, match=r"has layers\.4.*which the model lacks"):
        load(model)
    (model := empty()).register_buffer("angles", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(UsageError, match="angles is on the"):
        load(model)
    (saved.parent / "copy.safetensors").write_bytes(saved.read_bytes())
    with pytest.raises(UsageError, match=r"Both .*copy\.safetensors and model\.safetensors"):
        load(empty(), checkpoint=saved.parent)
    os.truncate(saved, saved.stat().st_size - 1)
    with pytest.raises(DataError, match=r"model\.safetensors is damaged"):
        load(empty())


def stack(layers, *last):
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)), *last)


def with_head(**head):
    return nn.ModuleDict({"body": stack(2), **head})


@pytest.mark.parametrize(
    ("stored", "model", "problem"),
    [
        (stack(9), stack(10), r"lacks 9\.weight"),
        (stack(10), stack(9), r"has 9\.bias"),
        (stack(2), stack(2, nn.LayerNorm(8)), r"lacks 2\.weight"),
        (stack(2), stack(3, nn.Linear(8, 2)), r"lacks 2\.weight, 2\.bias\."),
        (stack(0, nn.Linear(8, 3)), stack(0, nn.Linear(8, 2)), "has the shape"),
        (with_head(), with_head(fc=nn.Linear(8, 2, device="meta")), "needs values of its own"),
    ],
)
def test_a_checkpoint_of_another_network_is_refused(tmp_path, stored, model, problem):
    save_file(stored.state_dict(), path := tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match=problem):
        fb.offload_weights(model, fb.Pool(TIGHT), checkpoint=path)


@pytest.mark.parametrize(
    ("stored", "model", "head"),
    [
        (stack(2, nn.Linear(8, 5)), stack(2, nn.Linear(8, 2)), "2."),
        (stack(2), stack(2, nn.Linear(8, 2)), "2."),
        (with_head(fc=nn.Linear(8, 5)), with_head(fc=stack(1, nn.Linear(8, 2))), "fc."),
        (with_head(classifier=nn.Linear(8, 5)), with_head(), "classifier."),
    ],
)
def test_only_a_classifier_head_starts_afresh(tmp_path, stored, model, head):
    save_file(stored.state_dict(), path := tmp_path / "model.safetensors")
    before = copy.deepcopy(model.state_dict())
    for name, value in (
        fb.offload_weights(model, fb.Pool(TIGHT), checkpoint=path).state_dict().items()
    ):
        assert torch.equal(value, (before if name.startswith(head) else stored.state_dict())[name])


def test_a_checkpoint_that_is_overwritten_in_place_is_noticed(saved):
    model = fb.offload_weights(empty(), fb.Pool(TIGHT), checkpoint=saved)
    with saved.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"1234")
    os.utime(saved, (0, 0))
    with pytest.raises(DataError, match="was changed"):
        model(torch.tensor([1]))


def test_torch_save_writes_ordinary_tensors_and_keeps_ties(tmp_path):
    model, plain = fb.offload_weights(Net(), fb.Pool(TIGHT)), Net()
    ours, theirs = AdamW(model.parameters()), AdamW(plain.parameters())
    train(model, ours)
    torch.save([model.state_dict(), ours.state_dict()], path := tmp_path / "state.pt")
    assert_same(pickle.loads(pickle.dumps(model)), model)
    assert torch.equal(copy.copy(model.embed.weight), model.embed.weight)
    expected = train(model, ours)
    for each, optimizer in (plain, theirs), (model, ours):
        weights, state = torch.load(path, weights_only=True, mmap=each is model)
        assert weights["embed.weight"].data_ptr() == weights["head.weight"].data_ptr() != 0
        each.load_state_dict(weights)
        optimizer.load_state_dict(state)
        assert train(each, optimizer) == expected
    for name, each in ("pooled", model), ("plain", plain):
        save_file(untied(each), tmp_path / name)
    assert (tmp_path / "pooled").read_bytes() == (tmp_path / "plain").read_bytes()
    with pytest.raises(UsageError, match="no address"):
        model.embed.weight.untyped_storage().resize_(0)


def fit(output, steps, **options):
    model = nn.Sequential(Net(), nn.Flatten())
    tokens = torch.randint(701, (6, 4, 1), generator=torch.Generator().manual_seed(0))
    batches = [(x, x[:, 0]) for x in tokens]
    optimizer = AdamW(model.parameters())
    rates = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    settings = {"output": output, "max_steps": steps, "scheduler": rates, "accumulate": 2}
    return model, fb.fit(model, batches, batches, **settings, **options)


def test_fit_resumes_to_the_bit_in_a_pool_and_out_of_it(tmp_path):
    pooled = {"offload": TIGHT, "offload_weights": True}
    plain, expected = fit(tmp_path / "plain", 7)
    for steps, options in (2, {}), (4, pooled), (5, {}), (7, pooled):
        model, result = fit(tmp_path / "run", steps, **options)
    assert_same(model, plain)
    assert result.metrics["loss"] == expected.metrics["loss"]
    assert "A step writes" in (tmp_path / "run/report.html").read_text()
    with pytest.raises(UsageError, match="need a budget"):
        fit(tmp_path / "other", 1, offload_weights=True)


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    pooled = {"offload": "2MB", "offload_weights": True}
    fit(tmp_path / "run", 2, **pooled)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (700_000, limits[1]))
    try:
        with pytest.raises(StorageError, match="room"):
            fit(tmp_path / "run", 4, **pooled)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_same(fit(tmp_path / "run", 4, **pooled)[0], fit(tmp_path / "plain", 4)[0])


def test_tied_weights_with_different_values_in_the_file_are_untied(tmp_path):
    (plain := Net()).head.weight = nn.Parameter(torch.randn(701, 67))
    save_file(plain.state_dict(), path := tmp_path / "model.safetensors")
    model = fb.offload_weights(empty(), fb.Pool(TIGHT), checkpoint=path)
    assert train(model, AdamW(model.parameters())) == train(plain, AdamW(plain.parameters()))
    fb.save_weights(Net(), path)
    model = fb.offload_weights(empty(), fb.Pool(TIGHT), checkpoint=path)
    assert model.head.weight is model.embed.weight


def test_a_shared_module_with_different_values_in_the_file_is_refused(tmp_path):
    save_file(stack(2).state_dict(), path := tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match=r"shares 1\.weight between several places"):
        fb.offload_weights(nn.Sequential(*[nn.Linear(8, 8)] * 2), fb.Pool(TIGHT), checkpoint=path)


@pytest.mark.parametrize(
    ("layer", "dtype", "scale"),
    [
        ("body.0", torch.int8, None),
        ("body.0", torch.float8_e4m3fn, "weight_scale"),
        ("lm_head", torch.float8_e4m3fn, "weight_scale"),
        ("lm_head", torch.uint8, "SCB"),
    ],
)
def test_a_quantized_checkpoint_is_refused(tmp_path, layer, dtype, scale):
    state = (model := with_head(lm_head=nn.Linear(8, 8))).state_dict()
    state[f"{layer}.weight"] = torch.ones(8, 8).to(dtype)
    state |= {f"{layer}.{scale}": torch.ones(1)} if scale else {}
    save_file(state, path := tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match=f"is quantized: it has {layer}.weight as {dtype}"):
        fb.offload_weights(model, fb.Pool(TIGHT), checkpoint=path)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64, torch.float8_e8m0fnu])
def test_unsigned_tensors_are_read_and_written(tmp_path, dtype):
    (model := nn.Linear(8, 8)).register_buffer("codes", torch.ones(3, dtype=dtype))
    codes = torch.tensor([1, 2, 4]).to(dtype)
    save_file(model.state_dict() | {"codes": codes}, path := tmp_path / "model.safetensors")
    fb.save_weights(fb.offload_weights(model, fb.Pool(TIGHT), checkpoint=path), path)
    assert load_file(path)["codes"].tolist() == codes.tolist()


def frozen_steps(path, pool, autocast=False):
    """Train a small layer in front of frozen ones, and return the pool's statistics."""

    def make():
        return nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(16)))

    fb.save_weights(plain := make().requires_grad_(False), path)
    model = fb.offload_weights(empty(make), pool, checkpoint=path).requires_grad_(False)
    for _ in range(5):
        gradients, x = [], torch.randn(4, 128, requires_grad=True)
        for each in model, plain:
            with torch.autocast("cpu", enabled=autocast):
                loss = each(x).sum()
            gradients += torch.autograd.grad(loss, x)
        assert torch.equal(*gradients)
    return pool.stats.to_dict()


def test_autocast_writes_no_copy_of_a_frozen_weight(tmp_path):
    stats = frozen_steps(tmp_path / "model.safetensors", fb.Pool(TIGHT), autocast=True)
    assert stats["device_to_disk"]["bytes"] == 0


def test_frozen_weights_are_read_once_if_the_host_tier_holds_them(tmp_path):
    stats = frozen_steps(tmp_path / "model.safetensors", fb.Pool(TIGHT, host_memory="2MB"))
    assert stats["disk_to_device"]["bytes"] == stats["weights"]["peak_bytes"] == 16 * 128 * 128 * 4


def test_frozen_weights_leave_the_host_tier_to_what_would_be_written(saved):
    model = fb.offload_weights(
        empty(), pool := fb.Pool(TIGHT, host_memory="820kB"), checkpoint=saved
    )
    expected = Net().eval()(torch.tensor([1]))
    assert torch.equal(model.eval()(torch.tensor([1])), expected)
    handles = [pool.put(torch.ones(1 << 14)) for _ in range(13)]
    assert {handle.tier for handle in handles} == {"host", "device"}


def test_loaded_optimizer_state_is_in_the_pool_before_any_step():
    plain, model = Net(), fb.offload_weights(Net(), pool := fb.Pool(TIGHT))
    train(plain, theirs := AdamW(plain.parameters()))
    (ours := AdamW(model.parameters())).load_state_dict(theirs.state_dict())
    stats = pool.stats.to_dict()
    assert stats["state"]["bytes"] == 2 * stats["weights"]["bytes"]
    assert torch.equal(
        *(o.state[m.head.weight]["exp_avg"] for o, m in [(ours, model), (theirs, plain)])
    )


def test_a_script_ends_quietly_and_can_save_from_an_exit_handler(tmp_path):
    code = """if True:
        import atexit, sys, torch, forebay as fb
        model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(20)))
        optimizer = torch.optim.Adam(fb.offload_weights(model, fb.Pool("400kB")).parameters())
        atexit.register(fb.save_weights, model, sys.argv[1])
        for _ in range(3):
            model(torch.ones(128)).sum().backward()
            optimizer.step()
    """
    path = tmp_path / "model.safetensors"
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, timeout=100)
    assert (done.returncode, done.stderr, len(load_file(path))) == (0, b"", 40)
