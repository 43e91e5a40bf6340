"""Whatever the batches, a loss is what plain torch gives for all of the samples at once."""

import copy
import functools
import json

import pytest
import torch
from making import events, python
from torch import nn
from torch.nn import functional as F

import forebay as fb
from forebay.errors import DataError, UsageError

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than")

X = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
WEIGHT = torch.tensor([1.0, 9.0, 0.0])
LABELS = torch.tensor([2, 2, 2, 0, 0, 1, 1, 2])


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr("forebay.Report.save", lambda *_: None)


def check_one_step(output, loss, y, width=3, reference=None):
    model, reference = nn.Linear(3, width), reference or loss
    expected = copy.deepcopy(model)
    (before := reference(expected(X), y)).backward()
    batches = list(zip(X.split([3, 4, 1]), y.split([3, 4, 1]), strict=True))
    options = {"loss": loss, "optimizer": torch.optim.SGD(model.parameters(), 1), "accumulate": 3}
    metrics = fb.fit(model, batches, batches, output=output, epochs=1, **options).metrics
    torch.testing.assert_close(model.weight, expected.weight - expected.weight.grad)
    assert events(output, "train")[0]["loss"] == pytest.approx(before.item(), 1e-5)
    assert metrics["loss"] == pytest.approx(reference(model(X), y).item(), 1e-5)
    assert fb.evaluate(output, batches, model=model, loss=loss)["loss"] == metrics["loss"]
    return model, metrics


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (nn.CrossEntropyLoss(WEIGHT), LABELS),
        (nn.CrossEntropyLoss(WEIGHT + 1, label_smoothing=0.1), LABELS),
        (nn.CrossEntropyLoss(WEIGHT), X.softmax(1)),
        (nn.CrossEntropyLoss(WEIGHT, reduction="sum"), LABELS),
        (nn.NLLLoss(WEIGHT + 1, ignore_index=0), LABELS),
        (functools.partial(F.cross_entropy, ignore_index=2), LABELS),
        (lambda s, y: 2 * F.nll_loss(s.log_softmax(1), y, WEIGHT) + 1, LABELS),
        (lambda s, y: F.cross_entropy(s, y, WEIGHT, reduction="sum") / len(y), LABELS),
        (lambda s, y: F.cross_entropy(s, y, reduction="sum").div_(len(y)), LABELS),
        (lambda s, y: F.cross_entropy(s, y, reduction="sum").__itruediv__(len(y)), LABELS),
        (lambda s, y: F.cross_entropy(s, y, reduction="none").mean(), LABELS),
        (lambda s, y: F.mse_loss(s[y > 0], y[y > 0]), X.flip(0)),
        (lambda s, y: F.l1_loss(s, y, weight=y.abs()), X),
        (lambda s, y: (s - y).square().mean() + F.mse_loss(WEIGHT, WEIGHT / 2), X),
        (nn.MSELoss(reduction="sum"), X),
        (nn.KLDivLoss(reduction="batchmean"), X.softmax(1)),
        (nn.MultiMarginLoss(weight=WEIGHT), LABELS),
    ],
)
def test_batches_add_up_to_one_of_all_their_samples(loss, y, tmp_path):
    check_one_step(tmp_path, loss, y)


@pytest.mark.parametrize(
    ("loss", "ignored"), [(None, -100), (nn.CrossEntropyLoss(ignore_index=255), 255)]
)
def test_ignored_targets_count_in_no_metric(loss, ignored, tmp_path):
    y, kept = LABELS.where(LABELS != 2, ignored), LABELS != 2
    reference = nn.CrossEntropyLoss(ignore_index=ignored)
    model, metrics = check_one_step(tmp_path, loss, y, reference=reference)
    assert metrics["accuracy"] == (model(X).argmax(1) == y)[kept].float().mean()
    assert metrics["baseline"] == 0.5


def test_with_every_target_ignored_no_weight_moves_and_evaluation_says_so(tmp_path):
    model, batches = nn.Linear(3, 3), [(X, torch.full([8], -100))]
    before = model.weight.clone()
    with pytest.raises(DataError, match="ignores every target"):
        fb.fit(model, batches, batches, output=tmp_path, epochs=1)
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize(
    "loss",
    [
        nn.MSELoss(),
        nn.L1Loss(),
        nn.HuberLoss(),
        nn.PoissonNLLLoss(),
        nn.BCEWithLogitsLoss(),
        lambda s, y: F.smooth_l1_loss(s.tanh(), y / 2),
        lambda s, y: F.mse_loss(y, s),
        lambda s, y: (s - y.float()).square().mean(),
        lambda s, y: (y - s).abs().mean(),
    ],
)
def test_a_column_of_outputs_meets_a_vector_of_targets_one_to_one(loss, tmp_path):
    check_one_step(tmp_path, loss, (X[:, 0] > 0).float(), 1, lambda s, y: loss(s[:, 0], y))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.MSELoss(), r"shape \(3, 3\) and the targets have shape \(3,\)"),
        (lambda s, y: (s[:, 0] - y).square(), 'reduction="mean"'),
    ],
)
def test_a_loss_that_cannot_be_right_is_refused(loss, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        fb.fit(nn.Linear(3, 3), [(X[:3], X[:3, 0])], output=tmp_path, loss=loss)


def test_two_ranks_take_the_step_of_one_batch(tmp_path):
    code = """
        import copy, json, os, torch, forebay as fb
        from torch import distributed, nn
        fit, fb.Report.save = fb.fit, lambda *_: None
        rank = int((child := os.fork()) == 0)
        store = distributed.FileStore("store", 2)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
        torch.manual_seed(0)
        x, y = torch.randn(9, 3), torch.tensor([2, 2, 2, 2, 0, 1, 1, 2, 1])
        data, errors = torch.utils.data.TensorDataset(x, y), []
        options = {"weight": torch.arange(1.0, 4), "ignore_index": 2}
        losses = {
            "mean": nn.CrossEntropyLoss(**options),
            "sum": nn.CrossEntropyLoss(**options, reduction="sum"),
            "masked": lambda s, y: (s.square().sum(1) * (y < 2)).sum() / (y < 2).sum(),
        }
        for reduction, loss in losses.items():
            start = copy.deepcopy(model := nn.Linear(3, 3))
            loss(start(x), y).backward()
            found = fit(
                model, fb.Loader(data, 2), fb.Loader(data, 2), output=reduction, epochs=1,
                loss=loss, accumulate=3, optimizer=torch.optim.SGD(model.parameters(), 1),
            ).metrics["loss"]
            errors.append((start.weight - start.weight.grad - model.weight).abs().max().item())
            errors.append(abs(found / loss(model(x), y).item() - 1))
        def root(s, y):
            return (s[:, 0] - y).square().mean().sqrt()
        found = fit(
            model, fb.Loader(data, 2), fb.Loader(data, 2), output="root", epochs=1, eval_loss=root
        ).metrics["loss"]
        errors.append(abs(found / root(model(x), y).item() - 1))
        own = torch.utils.data.DataLoader(torch.utils.data.Subset(data, range(rank, 9, 2)), 2)
        found = fit(model, fb.Loader(data, 2), own, output="own", epochs=1).metrics["loss"]
        errors.append(abs(found / nn.functional.cross_entropy(model(x), y).item() - 1))
        distributed.destroy_process_group()
        if child:
            print(json.dumps(errors), flush=True)
            assert os.waitpid(child, 0)[1] == 0
    """
    assert max(json.loads(python(code, cwd=tmp_path))) < 1e-4


@pytest.mark.parametrize(
    ("loss", "field", "expected"),
    [
        (nn.BCEWithLogitsLoss(), "scores", torch.sigmoid),
        (nn.MultiLabelSoftMarginLoss(), "scores", torch.sigmoid),
        (lambda s, y: F.binary_cross_entropy_with_logits(s, y.float()), "scores", torch.sigmoid),
        (nn.BCELoss(), "scores", torch.clone),
        (nn.MSELoss(), "value", torch.clone),
        (nn.CrossEntropyLoss(), "scores", nn.Softmax(1)),
    ],
)
def test_predictions_are_what_the_loss_took_the_outputs_for(loss, field, expected, tmp_path):
    model, batches = nn.Sequential(nn.Linear(3, 3), nn.Sigmoid()), [(X, (X > 0).float())]
    for _ in range(2):  # The second call finds the run complete, and never calls the loss.
        fb.fit(model, batches, output=tmp_path, loss=loss, epochs=1)
    found = [prediction[field] for prediction in fb.predict(tmp_path, batches, model=model)]
    torch.testing.assert_close(torch.tensor(found), expected(model(X)))


@pytest.mark.parametrize("whole", [False, True])
def test_frozen_layers_stay_frozen_and_the_rest_trains(whole, tmp_path):
    frozen, live = nn.BatchNorm1d(3).requires_grad_(not whole).eval(), nn.BatchNorm1d(3)
    model, batches = nn.Sequential(frozen, live), [(X, LABELS)]
    if whole:
        model.eval()
    fb.fit(model, batches, batches, output=tmp_path, epochs=3, eval_interval_steps=1)
    assert (frozen.num_batches_tracked, live.num_batches_tracked) == (0, 3)
    assert (frozen.training, live.training) == (False, not whole)


@pytest.mark.parametrize("channels", [1, 2])
def test_the_loss_advised_for_binary_masks_learns_the_foreground(tmp_path, channels):
    torch.manual_seed(0)
    is_foreground = torch.rand(4, 6, 6) < 0.5
    x, masks = is_foreground[:, None] * 2.0 - 1, is_foreground.to(torch.uint8) * 255
    loader, model = fb.Loader(list(zip(x, masks, strict=True)), 4), nn.Conv2d(1, channels, 1)
    with pytest.raises(UsageError, match="255 is the foreground") as raised:
        fb.fit(model, loader, epochs=1, output=tmp_path / "refused")
    assert "ignore_index" not in str(raised.value)
    advised = eval(str(raised.value).partition("loss=")[2].removesuffix("."))
    optimizer = torch.optim.SGD(model.parameters(), lr=5)
    fb.fit(model, loader, loss=advised, optimizer=optimizer, epochs=5, output=tmp_path / "run")
    found = model(x)[:, 0] > 0 if channels == 1 else model(x).argmax(1) == 1
    assert torch.equal(found, is_foreground)
