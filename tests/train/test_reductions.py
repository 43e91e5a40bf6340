"""A loss that reduces by hand gives one large batch's step and evaluation, or is refused."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import forebay as fb
from forebay.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than")

X, Y = torch.randn(2, 10, 3, generator=torch.Generator().manual_seed(0))
Y[4:7], Y[8, 1] = 0, 0  # Zeros are padding, and the first batch has none.
SIZES = [3, 1, 2, 4]
PENALISED = nn.Parameter(torch.ones(2))


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr("forebay.Report.save", lambda *_: None)


def errors(scores, y):
    return (scores - y).square()


def masked(scores, y):
    return errors(scores, y) * (y != 0)


def masked_or_zero(scores, y):
    return errors(scores, y)[y != 0].mean() if (y != 0).any() else scores.sum() * 0


def per_sample_dice(scores, y):
    chances, y = scores.sigmoid(), y.abs()
    return (1 - (2 * (chances * y).sum(1) + 1) / (chances.sum(1) + y.sum(1) + 1)).mean()


def dice(scores, y):
    chances, y = scores.sigmoid().view(len(y), -1), y.abs()
    return 1 - (2 * (chances * y).sum() + 1) / (chances.sum() + y.sum() + 1)


def contrastive(scores, y):
    return F.cross_entropy(scores @ y.T, torch.arange(len(y)))


COMBINE = {
    "sum": lambda s, y: errors(s, y).sum(),
    "sum over a constant": lambda s, y: errors(s, y).sum() / 3,
    "sum over columns": lambda s, y: errors(s, y).sum() / y.shape[1],
    "sum over rows": lambda s, y: errors(s, y).sum() / y.shape[0],
    "sum over elements": lambda s, y: torch.sum(errors(s, y)) / y.numel(),
    "halved": lambda s, y: errors(s, y).sum() / (2 * len(y)),
    "reciprocal": lambda s, y: 1 / len(y) * errors(s, y).sum(),
    "divided first": lambda s, y: (errors(s, y) / y.size(0)).sum(),
    "mean times rows": lambda s, y: errors(s, y).mean() * len(y),
    "mean of sums": lambda s, y: errors(s, y).sum(1).mean(),
    "sum of means": lambda s, y: errors(s, y).mean(1).sum(),
    "mean of columns' sums": lambda s, y: errors(s, y).sum(0).mean(),
    "stacked": lambda s, y: torch.stack([errors(s, y), s.abs()]).sum(0).mean(),
    "masked": lambda s, y: masked(s, y).sum() / (y != 0).sum(),
    "masked, clamped": lambda s, y: masked(s, y).sum() / (y != 0).sum().clamp(min=1),
    "masked, guarded": lambda s, y: masked(s, y).sum() / ((y != 0).float().sum() + 1e-8),
    "masked, max": lambda s, y: masked(s, y).sum() / max((y != 0).sum().item(), 1),
    "masked, means": lambda s, y: masked(s, y).mean() / (y != 0).float().mean(),
    "masked, weights": lambda s, y: (errors(s, y) * (y.abs() / y.abs().sum())).sum(),
    "masked, selected": lambda s, y: errors(s, y)[y != 0].mean(),
    "masked, or zero": masked_or_zero,
    "two means": lambda s, y: F.mse_loss(s, y) + 0.5 * s.abs().sum(1).mean(),
    "penalty": lambda s, y: errors(s, y).mean() + PENALISED.square().sum(),
    "loop": lambda s, y: sum(F.mse_loss(a, b) for a, b in zip(s, y, strict=True)) / len(y),
    "dice of each": per_sample_dice,
    "cosine": lambda s, y: F.cosine_embedding_loss(s, y + 1, torch.ones(len(y))),
}
FORMULAS = {
    "root": lambda s, y: F.mse_loss(s, y).sqrt(),
    "dice": dice,
    "two divisors": lambda s, y: errors(s, y)[y >= 0].mean() + s.abs().mean(),
    "sum and mean": lambda s, y: errors(s, y).sum() + s.abs().mean(),
    "sum and penalty": lambda s, y: errors(s, y).sum() + PENALISED.square().sum(),
}
ACROSS_SAMPLES = {
    "contrastive": contrastive,
    "worst": lambda s, y: errors(s, y).max(),
    "centred": lambda s, y: errors(s - s.mean(0), y).mean(),
    "hardest": lambda s, y: errors(s, y).flatten().topk(2).values.mean(),
}


class OwnLoss(nn.Linear):
    def __init__(self, loss):
        super().__init__(3, 3)
        self.loss = loss

    def forward(self, x, y):
        scores = super().forward(x)
        return {"logits": scores, "loss": self.loss(scores, y)}


def fit(output, loss, *, in_model=False, **options):
    torch.manual_seed(0)
    model = OwnLoss(loss) if in_model else nn.Linear(3, 3)
    start = copy.deepcopy(model)
    batches = [{"x": x, "y": y} for x, y in zip(X.split(SIZES), Y.split(SIZES), strict=True)]
    options = {"accumulate": 4, "loss": None if in_model else loss, **options}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    result = fb.fit(
        model, batches, batches, output=output, epochs=1, optimizer=optimizer, **options
    )
    return start, model, result.metrics["loss"]


def scores_of(model, x=X):
    return F.linear(x, model.weight, model.bias)


def check_one_step(output, loss, **options):
    start, model, evaluated = fit(output, loss, **options)
    loss(scores_of(start), Y).backward()
    torch.testing.assert_close(model.weight, start.weight - 0.01 * start.weight.grad)
    assert evaluated == pytest.approx(loss(scores_of(model), Y).item(), 1e-5)


@pytest.mark.parametrize("name", COMBINE)
def test_a_handwritten_loss_takes_the_step_of_one_large_batch(name, tmp_path):
    check_one_step(tmp_path, COMBINE[name])


@pytest.mark.parametrize(
    "name",
    [
        "sum",
        "sum over rows",
        "sum over elements",
        "divided first",
        "masked",
        "masked, max",
        "masked, weights",
        "masked, or zero",
        "two means",
    ],
)
def test_so_does_a_loss_that_the_model_computes(name, tmp_path):
    check_one_step(tmp_path, COMBINE[name], in_model=True)


def test_a_loss_that_passes_on_the_models_own_counts_as_that_does(tmp_path):
    start, model, _ = fit(tmp_path / "own", COMBINE["masked"], in_model=True)
    optimizer = torch.optim.SGD(start.parameters(), 0.01)
    batches = [{"x": x, "y": y} for x, y in zip(X.split(SIZES), Y.split(SIZES), strict=True)]
    options = {"loss": lambda output, _: output["loss"], "optimizer": optimizer, "accumulate": 4}
    fb.fit(start, batches, output=tmp_path / "passed", epochs=1, **options)
    torch.testing.assert_close(start.weight, model.weight)


def test_a_loss_that_cannot_be_watched_is_tried_on_pieces(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        summed, mean, root = (
            torch.jit.trace(loss, (X, Y))
            for loss in (COMBINE["sum"], COMBINE["mean of sums"], FORMULAS["root"])
        )
    check_one_step(tmp_path / "sum", summed)
    check_one_step(tmp_path / "mean", mean)
    with pytest.raises(UsageError, match="loss_reduction="):
        fit(tmp_path / "root", root)


@pytest.mark.parametrize("name", FORMULAS | ACROSS_SAMPLES)
def test_a_loss_whose_batches_do_not_add_up_is_refused(name, tmp_path):
    with pytest.raises(UsageError, match="loss_reduction="):
        fit(tmp_path, (FORMULAS | ACROSS_SAMPLES)[name])


@pytest.mark.parametrize("loss", [contrastive, dice, FORMULAS["two divisors"]])
def test_so_is_such_a_loss_of_the_models_own(loss, tmp_path):
    with pytest.raises(UsageError, match="loss_reduction="):
        fit(tmp_path, loss, in_model=True)


@pytest.mark.parametrize("name", FORMULAS)
def test_evaluation_gives_any_function_of_sums_as_one_large_batch_does(name, tmp_path):
    _, model, evaluated = fit(tmp_path, FORMULAS[name], accumulate=1)
    assert evaluated == pytest.approx(FORMULAS[name](scores_of(model), Y).item(), 1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_stated_reduction_combines_the_batches_own_losses(reduction, tmp_path):
    start, model, evaluated = fit(tmp_path, contrastive, loss_reduction=reduction)

    def combined(model):
        pairs = zip(scores_of(model).split(SIZES), Y.split(SIZES), strict=True)
        return sum(
            contrastive(s, y) * (len(y) / 10 if reduction == "mean" else 1) for s, y in pairs
        )

    combined(start).backward()
    torch.testing.assert_close(model.weight, start.weight - 0.01 * start.weight.grad)
    assert evaluated == pytest.approx(combined(model).item(), 1e-5)


def test_an_ordinary_mean_is_called_once_for_each_batch(tmp_path):
    sizes = []

    def loss(scores, y):
        sizes.append(len(y))
        return errors(scores, y).sum() / len(y)

    fit(tmp_path, loss)
    assert sizes == SIZES * 2


class KeepsScores(nn.Linear):
    def forward(self, x):
        self.kept = super().forward(x).square()
        return super().forward(x)


def test_a_sum_over_what_the_model_kept_aside_is_seen(tmp_path):
    model = KeepsScores(3, 3)
    start = copy.deepcopy(model)
    (errors(start(X), Y).sum() + start.kept.sum()).backward()
    fb.fit(
        model,
        list(zip(X.split(SIZES), Y.split(SIZES), strict=True)),
        output=tmp_path,
        epochs=1,
        accumulate=4,
        loss=lambda s, y: errors(s, y).sum() + model.kept.sum(),
        optimizer=torch.optim.SGD(model.parameters(), 0.01),
    )
    torch.testing.assert_close(model.weight, start.weight - 0.01 * start.weight.grad)


class CountsCalls(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, scores, y):
        self.calls += 1
        return errors(scores, y).sum() / y.shape[0]


def test_trying_a_loss_leaves_its_buffers_as_they_were(tmp_path):
    fit(tmp_path, loss := CountsCalls())
    assert loss.calls == 2 * len(SIZES)


def balanced(scores, y, number=lambda ratio: ratio, **options):
    present = (y > 0).float()
    ratio = number((2 - present).sum() / (1 + present).sum())
    return F.binary_cross_entropy_with_logits(scores, present, pos_weight=ratio, **options).mean()


WITH_STATISTICS = {
    "centred": ACROSS_SAMPLES["centred"],
    "hardest": ACROSS_SAMPLES["hardest"],
    "balanced": balanced,
    "balanced, unreduced": lambda s, y: balanced(s, y, reduction="none"),
    "scaled": lambda s, y: F.mse_loss(s, y / (1 + torch.linalg.norm(y, dim=0))),
    "pairs": lambda s, y: (s[:, None] - s[None]).square().mean(),
    "running": lambda s, y: errors(s.cumsum(0), y).mean(),
}


@pytest.mark.parametrize("in_model", [False, True])
@pytest.mark.parametrize("name", WITH_STATISTICS)
def test_a_mean_of_values_that_depend_on_the_whole_batch_is_refused(name, in_model, tmp_path):
    with pytest.raises(UsageError, match="loss_reduction="):
        fit(tmp_path, WITH_STATISTICS[name], in_model=in_model)


def test_a_statistic_that_passes_through_a_plain_number_is_refused(tmp_path):
    with pytest.raises(UsageError, match="loss_reduction="):
        fit(tmp_path, lambda s, y: balanced(s, y, lambda ratio: torch.tensor(ratio.item())))


def test_a_models_loss_may_take_a_mask_from_the_longest_length(tmp_path):
    def loss(scores, y):
        lengths = (y != 0).sum(1).clamp(min=3)
        return (errors(scores, y) * (torch.arange(lengths.max()) < lengths[:, None])).mean()

    check_one_step(tmp_path, loss, in_model=True)
