"""Activations that are computed in tiles, against plain torch in float64 where it can be."""

import contextlib
import copy
import io
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import forebay as fb
from forebay._system.sizes import parse_size
from forebay.errors import BudgetError, UsageError

WIDTH, WORDS, BATCH, LENGTH = 24, 701, 3, 40
# The logits take 673 kB. With SMALL, the embedding of 135 kB does not fit either.
MEMORY, SMALL = 600_000, 100_000


class Model(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(WORDS, WIDTH, padding_idx=5)
        self.head, self.scale = nn.Linear(WIDTH, WORDS), nn.Parameter(torch.tensor(0.5))
        self.head.weight = self.embed.weight
        self.up, self.down = nn.Linear(WIDTH, 640), nn.Linear(640, WIDTH)
        self.tokens, self.labels = torch.randint(WORDS, (2, BATCH, LENGTH))
        self.to(dtype)

    def hidden(self):
        return self.embed(self.tokens) * 0.3

    def mlp(self, x):
        return x + self.down(F.dropout(F.gelu(self.up(x)), 0.2))

    def forward(self):
        return self.head(self.hidden())


def outcome(model, use, around):
    torch.manual_seed(1)
    with around:
        found = use(model)
    found = [each + 0 for each in (found if isinstance(found, tuple | list) else [found])]
    losses = [each for each in found if each.requires_grad]
    if losses:
        sum((each * torch.randn(each.shape)).sum() for each in losses).backward()
    gradients = [None if each.grad is None else each.grad.cpu() for each in model.parameters()]
    return [each.detach().clone() for each in found], gradients, torch.rand(1)


def check(use, memory=MEMORY, pools_weights=False, dtype=torch.float64, **tolerance):
    """Return the operators that made a tensor whole."""
    model, pool = Model(dtype), fb.Pool(memory)
    if pools_weights:
        fb.offload_weights(model, pool)
    expected = outcome(Model(dtype), use, contextlib.nullcontext())
    tolerance = tolerance or {"rtol": 1e-9, "atol": 1e-9}
    torch.testing.assert_close(outcome(model, use, fb.offload(pool)), expected, **tolerance)
    return list(pool.stats.to_dict()["made_whole"])


def loss_of(logits, model, **options):
    return F.cross_entropy(logits.flatten(0, 1), model.labels.flatten(), **options)


def shifted(model):
    logits = model()[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, WORDS), model.labels[:, 1:].reshape(-1))


def in_place(model):
    logits = model()
    early = logits * 2
    logits /= 3
    logits.add_(model.scale)
    return loss_of(F.relu(logits, inplace=True), model), loss_of(early, model)


def gated(model):
    gate, value = model.up(model.hidden()).chunk(2, -1)
    return F.linear(F.silu(gate) * value, model.down.weight[:, :320])


def eager_attention(model):
    x = model.hidden().view(BATCH, 2, -1, 2)
    mask = torch.full((x.shape[2],) * 2, -torch.inf).triu(1)
    return F.dropout((x @ x.mT * model.scale + mask).softmax(-1), 0.1) @ x


def attention(model, **options):
    x = model.hidden().view(BATCH, 2, -1, 2)
    shared = x[:, :1] * 2 if options.get("enable_gqa") else x * 2
    return F.scaled_dot_product_attention(x, shared, shared + 1, dropout_p=0.1, **options)


def masked_words(model):
    is_banned = torch.arange(WORDS) < 400
    logits = model().masked_fill(is_banned, -torch.inf)
    return F.cross_entropy(logits.flatten(0, 1), model.labels.flatten().clamp(min=400))


def distilled(model):
    with torch.no_grad():
        teacher = (model() * 2).softmax(-1)
    return F.kl_div(model().log_softmax(-1), teacher, reduction="batchmean")


def without_gradients(model):
    with torch.inference_mode():
        logits = model()[:, 1:].reshape(-1, WORDS).float()
        found = logits.argmax(-1), logits.double().logsumexp(-1)
    return [each.clone() for each in found]


IN_TILES = {
    "soft cap": lambda m: loss_of(30 * torch.tanh(m() / 30), m),
    "a trained scale": lambda m: loss_of(m() * m.scale.exp(), m),
    "classes in the middle": lambda m: F.cross_entropy(m().transpose(1, 2) * 2, m.labels),
    "fewer words": lambda m: F.cross_entropy(m()[..., 3:650].flatten(0, 1), m.labels.view(-1) % 9),
    "soft targets": lambda m: F.cross_entropy(
        m().flatten(0, 1), torch.rand(BATCH * LENGTH, WORDS).double(), label_smoothing=0.1
    ),
    "nll_loss": lambda m: F.nll_loss(m().log_softmax(-1).flatten(0, 1), m.labels.flatten()),
    "gather": lambda m: m().log_softmax(-1).gather(-1, m.labels.unsqueeze(-1)),
    "indexing": lambda m: m().flatten(0, 1)[torch.arange(BATCH * LENGTH), -m.labels.flatten()],
    "chosen rows": lambda m: F.cross_entropy(m()[m.labels > 99], m.labels[m.labels > 99]),
    "chosen words": lambda m: (m()[..., [3, -1]], m()[:, :, torch.tensor([600, 2])]),
    "a checkpointed loss": lambda m: checkpoint(loss_of, m(), m, use_reentrant=False),
    "entropy": lambda m: -((x := m()).softmax(-1) * x.log_softmax(-1)).sum(-1),
    "detached part": lambda m: ((x := m()) * x.detach().sigmoid() - x.amax(-1, True)).mean(),
    "searches": lambda m: [
        (x := m()).argmax(-1),
        *x.max(-1),
        *x.topk(70),
        x.min(),
        x.isnan().any(),
    ],
    "small parts": lambda m: [(x := m())[:, -1].sort().values, x[..., 7].cumsum(1), x[1, 2, 3] + 1],
    "masked logits of rows": lambda m: (m() * (m.labels > 99).unsqueeze(-1)).square().sum((0, 2)),
    "mse": lambda m: F.mse_loss(m(), torch.randn(BATCH, LENGTH, WORDS).double()),
    "mlp": lambda m: loss_of(m.head(m.mlp(m.hidden())), m),
    "normalized mlp": lambda m: m.down(F.layer_norm(m.up(m.hidden()), [640], m.up.bias)),
    "addmm": lambda m: (
        torch.addmm(m.up.bias, m.hidden().flatten(0, 1), m.up.weight.T).tanh().sum(1)
    ),
    "causal attention": lambda m: attention(m, is_causal=True, enable_gqa=True),
    "masked attention": lambda m: attention(m, attn_mask=torch.rand(BATCH, 1, 240, 240) > 0.5),
    "biased attention": lambda m: attention(m, attn_mask=m.up.bias[:480].view(2, 1, 240), scale=2),
    "checkpoint": lambda m: checkpoint(m.mlp, m.hidden(), use_reentrant=False),
    "reentrant checkpoint": lambda m: checkpoint(m.mlp, m.hidden(), use_reentrant=True),
    **{use.__name__: use for use in (shifted, in_place, gated, eager_attention, masked_words)},
    **{use.__name__: use for use in (distilled, without_gradients)},
}
# These need whole rows of a layer or a view of a weight, which SMALL cannot hold.
NEED_MORE = ("normalized mlp", "gated")


@pytest.mark.parametrize("use", IN_TILES)
@pytest.mark.parametrize("memory", [MEMORY, SMALL])
def test_a_use_runs_in_tiles_and_gives_plain_torchs_results(use, memory):
    is_small = memory == SMALL
    memory = MEMORY if use in NEED_MORE else memory
    # Where torch draws with MKL, a mask cannot be drawn in parts.
    assert set(check(IN_TILES[use], memory, pools_weights=is_small)) <= {"dropout"}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(model):
    (logits := model()).register_hook(lambda gradient: gradient * 3)
    return loss_of(logits.tanh(), model)


def retained_late(model):
    loss = loss_of(view := model()[:, :, :], model)
    view.retain_grad()
    loss.backward(retain_graph=True)
    return view.grad, loss


def written_view(model):
    view = (logits := model()).view(-1, WORDS)
    view[:, 3] = 0
    logits[0] *= 2
    return loss_of(logits, model), view.sum(0)


def second_derivative(model):
    (gradient,) = torch.autograd.grad(loss_of(model(), model), model.head.bias, create_graph=True)
    return gradient.square().sum()


def saved_and_assigned(model):
    logits, holder = model().detach(), torch.zeros(1, dtype=torch.float64)
    holder.data = model().data
    torch.save(logits, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    return loaded, holder, copy.deepcopy(model().detach()), torch.tensor(model().detach().numpy())


def gradient_of_logits(model):
    logits = model()
    return torch.autograd.grad(loss_of(logits * 2, model), logits)


def asked_after_whole(model):
    loss = loss_of(logits := model(), model)
    logits.var()
    return torch.autograd.grad(loss, logits)


def given_as_input(model):
    loss_of(logits := model(), model).backward(inputs=[logits])
    return logits.grad


def written_through_itself(model):
    first, second = model(), model()
    first.cpu().div_(2)
    second.to(memory_format=torch.preserve_format).mul_(2)
    return loss_of(first, model), loss_of(second, model)


AS_ORDINARY = {
    **{use.__name__: use for use in (asked_after_whole, given_as_input, written_through_itself)},
    "sort": lambda m: m().sort(-1).values,
    "the tensor itself": lambda m: m(),
    "over the tokens": lambda m: m().mean(1),
    "joined": lambda m: torch.cat([m(), m() + 1]),
    "squeezed in place": lambda m: m().detach().unsqueeze_(0).sum(-1),
    "a custom function": lambda m: loss_of(Reversed.apply(m()), m),
    "out of a checkpoint": lambda m: loss_of(checkpoint(m.head, m.hidden(), use_reentrant=True), m),
    "a new leaf": lambda m: loss_of(m().detach().requires_grad_(), m),
    "a long chain": lambda m: loss_of(sum([m()] * 100), m),
    **{use.__name__: use for use in (hooked, retained_late, written_view, second_derivative)},
    **{use.__name__: use for use in (saved_and_assigned, gradient_of_logits)},
}


@pytest.mark.parametrize("use", AS_ORDINARY)
def test_a_tiled_tensor_behaves_as_an_ordinary_one(use):
    check(AS_ORDINARY[use])


@settings(max_examples=25)
@given(
    reduction=st.sampled_from(["mean", "sum", "none"]),
    ignored=st.sampled_from([0, 0.5, 1]),
    ignore_index=st.sampled_from([-100, 0]),
    smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    is_weighted=st.booleans(),
    scale=st.floats(-1e3, 1e3),
    memory=st.sampled_from([MEMORY, SMALL]),
)
def test_cross_entropy_equals_plain_torchs(
    reduction, ignored, ignore_index, smoothing, is_weighted, scale, memory
):
    def use(model):
        model.labels[torch.rand(BATCH, LENGTH) < ignored] = ignore_index
        options = {"reduction": reduction, "label_smoothing": smoothing}
        weight = torch.rand(WORDS).double() if is_weighted else None
        return scale * loss_of(model(), model, weight=weight, ignore_index=ignore_index, **options)

    assert not check(use, memory, memory == SMALL, rtol=1e-9, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_close_to_the_truth_as_plain_torch(autocast):
    def gradient(dtype, around):
        model = Model(dtype)
        model.tokens, model.labels = model.tokens.repeat(2, 1), model.labels.repeat(2, 1)
        with around, torch.autocast("cpu", enabled=autocast and dtype != torch.float64):
            hidden = model.hidden()
            loss = loss_of(model.head(hidden + model.down(model.up(hidden).tanh())), model)
        loss.backward()
        weights = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
        return loss.dtype, torch.cat(weights).double()

    dtype, plain = torch.float32 if autocast else torch.bfloat16, contextlib.nullcontext()
    truth, theirs = gradient(torch.float64, plain)[1], gradient(dtype, plain)
    ours = gradient(dtype, fb.offload(200_000))
    assert ours[0] == theirs[0]
    assert not torch.equal(ours[1], theirs[1])  # The sums of tiles round differently.
    assert 0 < (ours[1] - truth).norm() < 1.5 * (theirs[1] - truth).norm()


@pytest.mark.parametrize("is_transposed", [False, True])
def test_float32_tiles_of_the_usual_height_agree_with_plain_torch(is_transposed):
    def use(model):
        x = model.embed(torch.randint(WORDS, (2100,)))
        weight = model.up.weight.T.contiguous().T if is_transposed else model.up.weight
        hidden = F.linear(x, weight, model.up.bias).tanh()
        return model.down(hidden), model.head(x).logsumexp(-1)

    assert not check(use, "12MB", dtype=torch.float32, rtol=1e-4, atol=1e-4)


def test_nothing_changes_by_a_bit_when_nothing_is_tiled():
    check(IN_TILES["mlp"], "20MB", pools_weights=True, rtol=0, atol=0)
    with fb.offload(MEMORY, tile=False):
        assert type(Model()()) is torch.Tensor


def test_the_statistics_name_an_operator_that_needed_a_whole_tensor():
    with (offload := fb.offload(MEMORY)):
        logits = Model()()
    logits.cumsum(-1)
    assert offload.stats.to_dict()["made_whole"] == {"cumsum": BATCH * LENGTH * WORDS * 8}
    text = " ".join(str(offload.stats).split())
    assert re.search(r"grown by .* with a budget of 600 kB.* whole: cumsum \(673 kB\)", text)


CHANGES = {
    "a fused step": lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
    "a write to data": lambda model: model.head.weight.data.mul_(2),
    "new data": lambda model: setattr(model.head.weight, "data", model.head.weight.data * 2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("pools_weights", [False, True])
def test_using_a_tiled_tensor_raises_once_its_inputs_have_changed(change, pools_weights):
    model, pool = Model(), fb.Pool(MEMORY)
    model = fb.offload_weights(model, pool) if pools_weights else model
    with fb.offload(pool):
        logits, kept = model(), model().clone()
    loss_of(logits, model).backward()
    assert torch.equal(logits.argmax(-1), kept.argmax(-1))
    CHANGES[change](model)
    with pytest.raises(UsageError, match="changed in place since"):
        logits.argmax(-1)
    torch.testing.assert_close(kept, Model()())


def test_a_target_out_of_range_raises():
    model = Model()
    with fb.offload(MEMORY), pytest.raises(RuntimeError, match="out of bounds"):
        F.cross_entropy(model().flatten(0, 1), model.labels.flatten() + WORDS)


def test_an_operator_that_cannot_fit_names_a_budget_that_works():
    model = nn.Sequential(nn.Conv1d(1, 8, 1), nn.Tanh(), nn.Conv1d(8, 16, 1), nn.Tanh())

    def step(memory):
        with fb.offload(memory):
            return model(torch.ones(1, 1, 200_000)).sum()

    with pytest.raises(BudgetError, match="too small for tanh") as raised:
        step("4MB")
    step(parse_size("it", re.search(r"at least ([\d.]+ \w+)", str(raised.value))[1])).backward()


@pytest.mark.parametrize("around", [contextlib.nullcontext, fb.offload])
def test_a_weight_larger_than_the_budget_trains_with_clipping_and_accumulation(around):
    def train(model, pool):
        optimizer, scaler, norms = (
            torch.optim.AdamW(model.parameters()),
            torch.GradScaler("cpu"),
            [],
        )
        for _ in range(2):
            for _ in range(2):
                with around(pool) if pool else contextlib.nullcontext():
                    loss = loss_of(model(), model)
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return norms, model.embed.weight[3:9].sum(1)

    model, plain = fb.offload_weights(Model(), pool := fb.Pool(SMALL)), Model()
    torch.testing.assert_close(train(model, pool), train(plain, None))
    assert torch.allclose(model.embed.weight, plain.embed.weight)
    assert pool.stats.to_dict()["device"]["peak_bytes"] <= SMALL
    with pytest.raises(BudgetError, match=r"too small for cumsum.* at least"):
        model.embed.weight.cumsum(0)


@pytest.mark.parametrize("memory", [MEMORY, "1GB"])
def test_an_absolute_error_keeps_its_weight(memory):
    model, weight = Model(), torch.rand(BATCH, LENGTH, WORDS, dtype=torch.float64)
    expected = F.l1_loss(model.head(model.hidden()), weight, weight=weight)
    with fb.offload(memory):
        logits = model.head(model.hidden())
        torch.testing.assert_close(F.l1_loss(logits, weight, weight=weight), expected)
    torch.testing.assert_close(F.l1_loss(logits, weight, weight=weight), expected)
