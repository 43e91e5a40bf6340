"""Training with weights in a pool gives plain torch's numbers, to the bit."""

import copy
import functools
import gc
import re

import pytest
import torch
from pooling import AMPLE, TIGHT, Net, check, token_loss, train
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop

import forebay as fb
from forebay.errors import BudgetError, UsageError

OPTIMIZERS = [
    functools.partial(SGD, lr=0.1, momentum=0.9, weight_decay=0.01, nesterov=True),
    functools.partial(Adam, weight_decay=0.01, amsgrad=True),
    AdamW,
]


@pytest.mark.parametrize("form", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=["SGD", "Adam", "AdamW"])
def test_each_form_of_an_optimiser_writes_each_tensor_about_once(optimizer, form):
    stats = check(Net, functools.partial(optimizer, **form))
    for kind in ("weights", "state"):
        assert 0 < stats[kind]["step_written_bytes"] < stats[kind]["written_bytes"]
        assert stats[kind]["written_bytes"] <= (4 + 1.5) * stats[kind]["peak_bytes"]


@pytest.mark.parametrize("optimizer", [RMSprop, Adagrad, torch.optim.Adafactor, torch.optim.NAdam])
def test_other_optimisers(optimizer):
    check(Net, optimizer, memory=500_000)


def test_nothing_is_written_when_all_fits():
    check(Net, memory=AMPLE, offloads=True)


clip_norm = functools.partial(nn.utils.clip_grad_norm_, max_norm=0.5)
LOOPS = {
    "accumulation": {"parts": 3},
    "zeroed gradients": {"keep": True},
    "clipped norm": {"clip": clip_norm},
    "clipped norm, foreach": {"clip": functools.partial(clip_norm, foreach=True)},
    "clipped values": {"clip": functools.partial(nn.utils.clip_grad_value_, clip_value=0.01)},
    "autocast": {"around": torch.autocast("cpu", torch.bfloat16)},
    "activations": {"offloads": True},
    "a penalty": {"loss": lambda m: token_loss(m) + sum(p.square().sum() for p in m.parameters())},
}


@pytest.mark.parametrize("loop", LOOPS)
def test_loops(loop):
    check(Net, **LOOPS[loop])


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant):
    check(functools.partial(Net, reentrant))


@pytest.mark.filterwarnings("ignore:.*contiguous chunk")
def test_a_recurrent_network_whose_parameters_must_be_replaced():
    def make():
        torch.manual_seed(0)
        return nn.LSTM(48, 48, 3)

    check(make, loss=lambda model: model(torch.randn(5, 2, 48))[0].square().mean())
    optimizer = AdamW((model := make()).parameters())
    fb.offload_weights(model, fb.Pool(TIGHT))
    with pytest.raises(UsageError, match="Make the optimizer after"):
        optimizer.step()


def test_convolutions_with_channels_last():
    def make():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 64, 5), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    check(make, loss=lambda model: model(torch.randn(2, 3, 9, 9)).square().mean())


def test_an_optimiser_that_was_made_before_and_has_state_goes_on():
    plain, model = Net(), Net()
    theirs, ours = AdamW(plain.parameters()), AdamW(model.parameters())
    assert train(model, ours, keep=True) == train(plain, theirs, keep=True)
    fb.offload_weights(model, pool := fb.Pool(TIGHT))
    assert train(model, ours) == train(plain, theirs)
    assert pool.stats.to_dict()["state"]["bytes"] == 2 * pool.stats.to_dict()["weights"]["bytes"]


def test_frozen_weights_are_written_once_and_can_be_thawed():
    plain, model = Net(), Net()
    for each in (plain, model):
        each.embed.requires_grad_(False)
    fb.offload_weights(model, pool := fb.Pool(TIGHT))
    theirs, ours = AdamW(plain.parameters()), AdamW(model.parameters())
    assert train(model, ours) == train(plain, theirs)
    assert pool.stats.to_dict()["weights"]["step_written_bytes"] < model.embed.weight.nbytes
    for each in (plain, model):
        each.embed.requires_grad_()
    assert train(model, ours) == train(plain, theirs)
    assert pool.stats.to_dict()["gradients"]["peak_bytes"] > model.embed.weight.nbytes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_between_steps(mode):
    def evaluated_first(model):
        with mode(), torch.autocast("cpu", torch.bfloat16):
            before = token_loss(model).item()
        with mode():
            before += token_loss(model).item() + model.head.weight.to(torch.float64).sum().item()
        return token_loss(model) + before

    check(Net, memory=600_000, loss=evaluated_first)


def test_states_load_in_both_directions():
    plain, model = Net(), fb.offload_weights(Net(), fb.Pool(TIGHT))
    theirs, ours = AdamW(plain.parameters()), AdamW(model.parameters())
    train(plain, theirs)
    model.load_state_dict(plain.state_dict())
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    kept = copy.deepcopy([model.state_dict(), ours.state_dict()])
    expected = train(plain, theirs)
    assert train(model, ours) == expected
    for each, optimizer in (plain, theirs), (model, ours):
        each.load_state_dict(kept[0])
        optimizer.load_state_dict(copy.deepcopy(kept[1]))
        assert train(each, optimizer) == expected


def test_a_model_can_be_copied_cast_and_changed_through_data():
    plain, model = Net(), fb.offload_weights(Net(), fb.Pool(600_000))
    for each in (plain, model):
        each.layers[0].weight.data = each.layers[0].weight.data.flip(0)
        each.embed.weight.data[3:5] = 0.5
        nn.init.normal_(each.layers[3].weight, generator=torch.Generator().manual_seed(0))
    plain, model = (copy.deepcopy(each).to(torch.bfloat16) for each in (plain, model))
    assert model.head.weight is model.embed.weight
    assert train(model, SGD(model.parameters(), 0.1)) == train(plain, SGD(plain.parameters(), 0.1))
    assert model.head.weight.tolist() == plain.head.weight.tolist()
    assert "701×67" in repr(model.head.weight)


def test_autograd_sees_a_weight_that_was_changed_before_backward():
    loss = token_loss(model := fb.offload_weights(Net(), fb.Pool(TIGHT)))
    with torch.no_grad():
        model.head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_the_least_budget_is_named_at_once_and_works():
    def make():
        torch.manual_seed(0)
        return nn.Conv1d(200, 80, 3)

    def loss(model):
        return model(torch.randn(200, 9)).square().mean()

    with pytest.raises(BudgetError, match="too small for weight") as caught:
        fb.offload_weights(model := make(), fb.Pool(100_000))
    assert type(model.weight) is nn.Parameter
    least = float(re.search(r"at least ([\d.]+) kB", str(caught.value))[1]) * 1000
    assert least < 1.15 * model.weight.nbytes
    check(make, memory=int(least), offloads=True, clip=clip_norm, loss=loss)


def test_an_update_that_met_a_full_disk_goes_on_once_there_is_room():
    plain, model = Net(), fb.offload_weights(Net(), pool := fb.Pool(TIGHT))
    theirs, ours = AdamW(plain.parameters()), AdamW(model.parameters())
    assert train(model, ours, 1) == train(plain, theirs, 1)
    spill = pool._core.tiers.spill
    spill.limit = 0
    with pytest.raises(BudgetError, match="disk="):
        token_loss(model)
    spill.limit = None
    assert train(model, ours) == train(plain, theirs)


def test_a_steps_reads_are_predicted(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(40)))
    core = (pool := fb.Pool(TIGHT))._core
    optimizer = AdamW(fb.offload_weights(model, pool).parameters())
    steps = functools.partial(train, model, optimizer, loss=lambda m: m(torch.ones(64)).sum())
    steps(3)
    predicted, lock = [], core.lock

    def watched(entry, writes):
        predicted.append(entry in core.policy.predicted or entry.buffer is not None)
        return lock(entry, writes=writes)

    monkeypatch.setattr(core, "lock", watched)
    steps(2)
    assert len(predicted) > 300
    assert sum(predicted) > 0.97 * len(predicted)


def test_a_dropped_model_leaves_the_pool():
    model = fb.offload_weights(Net(), pool := fb.Pool(TIGHT))
    train(model, AdamW(model.parameters()))
    del model
    gc.collect()
    assert [pool.stats.to_dict()[tier]["bytes"] for tier in ("device", "disk")] == [0, 0]


compiled = functools.partial(torch.compile, backend="eager")


def test_wrappers_that_need_addresses_are_refused_at_once(tmp_path):
    from torch.distributed.fsdp import fully_shard

    model = fb.offload_weights(Net(), pool := fb.Pool(TIGHT))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for wrap in nn.DataParallel, compiled, fully_shard:
            with pytest.raises(UsageError, match=r"use fb\.offload"):
                wrap(model)
            with pytest.raises(UsageError, match=r"use fb\.offload"):
                fb.offload_weights(wrap(Net()), pool)
    finally:
        torch.distributed.destroy_process_group()


def test_a_compiled_function_is_refused():
    model = fb.offload_weights(Net(), fb.Pool(TIGHT))
    with pytest.raises(UsageError, match="compile cannot work on weights"):
        compiled(lambda x: model(x))(torch.tensor([1]))
    model.compile(backend="eager")
    with pytest.raises(UsageError, match="compile cannot work on weights"):
        token_loss(model)


def test_an_optimizer_that_compiles_its_update_runs_it_uncompiled():
    class Compiling(SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                compiled(lambda w, g: w.sub_(0.1 * g), fullgraph=True)(weight.detach(), weight.grad)

    check(Net, Compiling)
    assert compiled(lambda x: x + torch.compiler.is_compiling())(torch.zeros(1)).item() == 1


def test_the_report_has_each_kind_and_what_a_step_writes():
    model = fb.offload_weights(Net(), pool := fb.Pool(TIGHT))
    optimizer = AdamW(model.parameters())
    for _ in (watched := fb.watch(range(3))):
        train(model, optimizer, 1, around=fb.offload(pool))
    (note,) = (line for line in watched.report().evidence if "The pool holds" in line)
    assert re.search(
        "weights 258 kB, gradients .*, state 516 kB, activations .* A step writes", note
    )
    assert re.search(r"a step\nweights +258 kB", str(pool.stats))
    assert "pool" not in str(fb.watch(range(3)).report())


def test_a_step_leaves_no_tensor_for_the_collector_to_free():
    with fb.Pool("1MB") as pool:
        model = fb.offload_weights(nn.Sequential(*(nn.Linear(128, 128) for _ in range(8))), pool)
        optimizer = torch.optim.AdamW(model.parameters())
        for is_watched in (False, True):
            gc.collect()
            gc.set_debug(gc.DEBUG_SAVEALL * is_watched)
            with fb.offload(pool):
                model(torch.ones(4, 128)).sum().backward()
            optimizer.step()
        gc.collect()
        gc.set_debug(0)
    held, gc.garbage[:] = [type(each) for each in gc.garbage], []
    assert torch.Tensor not in held


@pytest.mark.parametrize("view", [torch.t, lambda weight: weight[:2], torch.flatten])
def test_a_tie_through_another_view_is_refused_and_not_cut(view):
    model = nn.Linear(100, 100)
    model.other = nn.Parameter(view(model.weight.detach()))
    with pytest.raises(UsageError, match="weight and other share their memory"):
        fb.offload_weights(model, fb.Pool(TIGHT))
    del model.other
    model.register_buffer("other", model.weight.detach())
    with pytest.raises(UsageError, match="weight and other share their memory"):
        fb.offload_weights(model, fb.Pool(TIGHT))


def test_parameters_side_by_side_in_one_storage_are_pooled():
    values = torch.randn(2, 100, 100)
    model = fb.offload_weights(nn.ParameterList(values.clone().unbind()), pool := fb.Pool(TIGHT))
    assert all(map(torch.equal, model, values))
    assert pool.stats.to_dict()["weights"]["bytes"] == values.nbytes
