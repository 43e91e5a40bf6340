"""What current loops have, each beside a plain torch loop, and the batches that they take."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from making import events, weights
from sklearn.metrics import average_precision_score
from torch import nn
from torch.nn import functional

import forebay as fb
from forebay import transforms as T
from forebay.errors import UsageError
from forebay.train import average_precision as precision

pytestmark = [pytest.mark.usefixtures("blank_charts"), pytest.mark.filterwarnings("ignore:At step")]


def batches(count=6, seed=0):
    x = torch.randn(count, 8, 5, generator=torch.Generator().manual_seed(seed))
    return list(zip(x, x[..., :3].argmax(2), strict=True))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.ReLU(), nn.Linear(7, 3))


def assert_same(found, expected):
    for name, value in expected.items():
        torch.testing.assert_close(torch.as_tensor(found[name]), value)


def test_clipping_warmup_and_the_average_are_a_plain_loops(tmp_path):
    model, plain, average, rates = network(), network(), network(), []
    optimizer = torch.optim.SGD(plain.parameters(), 0.5, 0.9)
    for step, (x, y) in enumerate(batches() * 2):
        rates.append(0.5 * 0.9**step * min((step + 1) / 4, 1))
        optimizer.param_groups[0]["lr"] = rates[-1]
        optimizer.zero_grad()
        functional.cross_entropy(plain(x), y, label_smoothing=0.1).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.2)
        optimizer.step()
        for mean, live in zip(
            average.state_dict().values(), plain.state_dict().values(), strict=True
        ):
            mean.copy_(0.8 * mean + 0.2 * live if mean.is_floating_point() else live)

    optimizer = torch.optim.SGD(model.parameters(), 0.5, 0.9)
    options = {
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        "loss": nn.CrossEntropyLoss(label_smoothing=0.1),
        "eval_loss": nn.CrossEntropyLoss(),
        "log_interval_steps": 1,
    }
    recipe = {"clip_grad_norm": 0.2, "warmup_steps": 4, "ema": 0.8}
    held_out = batches(1, seed=1)
    result = fb.fit(model, batches(), held_out, output=tmp_path, epochs=2, **options, **recipe)
    assert_same(model.state_dict(), plain.state_dict())
    assert_same(weights(tmp_path), average.state_dict())
    expected = functional.cross_entropy(average.eval()(held_out[0][0]), held_out[0][1])
    assert result.metrics["loss"] == pytest.approx(expected.item(), 1e-5)
    assert fb.evaluate(tmp_path, held_out, model=network())["loss"] == result.metrics["loss"]
    assert [line["learning_rate"] for line in events(tmp_path, "train")] == pytest.approx(rates)
    assert "Training learning rate" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("pool", [{}, {"offload": "1MB", "offload_weights": True}])
def test_the_recipe_resumes_to_the_bit(pool, tmp_path):
    def run(folder, fails_at=None):
        def on_eval(step, metrics):
            if step == fails_at:
                raise KeyError(step)

        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 400), nn.Dropout(), nn.Linear(400, 3))
        recipe = {"clip_grad_norm": 0.2, "warmup_steps": 9, "ema": 0.9, "on_eval": on_eval}
        intervals = {"checkpoint_interval_steps": 4, "epochs": 3}
        fb.fit(model, batches(), batches(1), output=folder, **recipe, **intervals, **pool)
        return weights(folder)

    with pytest.raises(KeyError):
        run(tmp_path / "broken", fails_at=6)
    resumed, whole = run(tmp_path / "broken"), run(tmp_path / "whole")
    assert all(np.array_equal(resumed[name], whole[name]) for name in whole)


def test_on_eval_ends_a_run_which_then_stays_complete(tmp_path):
    seen = []

    def fit(**length):
        def on_eval(step, metrics):
            seen.append((step, "accuracy" in metrics))
            return np.True_ if step == 4 else "what a logger returns"

        options = {"on_eval": on_eval, "eval_interval_steps": 2, "output": tmp_path}
        return fb.fit(network(), batches(), batches(1), **options, **length).steps

    assert (fit(epochs=5), fit(epochs=5), seen) == (4, 4, [(2, True), (4, True)])
    assert fit(epochs=1) == 6
    with pytest.raises(UsageError, match="need an eval_loader"):
        fb.fit(network(), batches(), on_eval=print, output=tmp_path / "other")


class Wrapped(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.inner, self.kind = network(), kind

    def forward(self, features, labels=None):
        logits = self.inner(features)
        loss = None if labels is None else functional.cross_entropy(logits, labels)
        return self.kind(logits=logits, loss=loss)


class OfBatch(Wrapped):
    def forward(self, batch):
        return self.inner(batch["image"])


def as_dicts(x_name, y_name):
    return [{x_name: x, y_name: y, "caption": ["a"] * 8, "id": y + 9} for x, y in batches()]


@pytest.mark.parametrize(
    ("make", "data", "loss"),
    [
        (network, as_dicts("image", "label"), None),
        (lambda: OfBatch(None), as_dicts("image", "target"), None),
        (lambda: Wrapped(SimpleNamespace), as_dicts("features", "labels"), None),
        (lambda: Wrapped(dict), as_dicts("image", "labels"), None),
        (lambda: Wrapped(dict), batches(), nn.CrossEntropyLoss()),
        (
            lambda: Wrapped(dict),
            batches(),
            lambda out, y: functional.cross_entropy(out["logits"], y),
        ),
        (network, [(x, functional.one_hot(y, 3).float()) for x, y in batches()], None),
    ],
)
def test_other_batches_and_outputs_train_as_pairs_do(make, data, loss, tmp_path):
    expected = fb.fit(plain := network(), batches(), batches(), output=tmp_path / "a", epochs=1)
    found = fb.fit(model := make(), data, data, output=tmp_path / "b", epochs=1, loss=loss)
    for name in ("loss", "accuracy"):
        assert found.metrics[name] == pytest.approx(expected.metrics[name], 1e-3)
    torch.testing.assert_close(list(model.parameters())[-1], list(plain.parameters())[-1])
    assert len(list(fb.predict(tmp_path / "b", data, model=make()))) == 48


def test_a_language_model_counts_its_tokens_with_its_own_loss_or_without(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 11, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(11, (4, 7))
    labels = tokens.clone()
    labels[0, 2:] = -100
    for name, data in {
        "own": [
            {"input_ids": x, "labels": y}
            for x, y in zip(tokens[:, None], labels[:, None], strict=True)
        ],
        "ours": [(tokens[:, :-1], labels[:, 1:])],
    }.items():
        result = fb.fit(own := copy.deepcopy(model), data, data, output=tmp_path / name, epochs=1)
        expected = own.eval()(tokens, labels=labels).loss.item()
        assert result.metrics["loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("takes_list", [False, True])
def test_views_go_to_the_model_together_or_in_turn(takes_list, packed, tmp_path):
    class Both(nn.Linear):
        def forward(self, views):
            return sum(super(Both, self).forward(view.mean((2, 3))) for view in views)

    pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 5))
    model = Both(3, 5) if takes_list else pooled
    loader = fb.Loader(packed, 200, transform=T.Views([T.Resize((8, 8))], [T.CenterCrop(4)]))
    ((views, y),) = loader
    views = [view / 255 for view in views]
    scores = [model(views)] if takes_list else map(model, views)
    expected = np.mean([functional.cross_entropy(each, y).item() for each in scores])
    result = fb.fit(model, loader, loader, output=tmp_path, epochs=1)
    assert events(tmp_path, "train")[0]["loss"] == pytest.approx(expected, 1e-5)
    assert (result.samples, result.metrics["samples"]) == (len(packed), len(packed))


@pytest.mark.parametrize(("exact", "error"), [(1 << 22, 1e-6), (50, 5e-3)])
def test_mean_average_precision_is_scikit_learns(exact, error, monkeypatch, tmp_path):
    monkeypatch.setattr(precision, "_EXACT_SCORES", exact)
    data = [(x, (x[:, :3] + x[:, 2:] > 0).float()) for x, _ in batches(20)]
    model, loss = network(), nn.BCEWithLogitsLoss()
    found = fb.fit(model, data, data, output=tmp_path, epochs=1, loss=loss).metrics["map"]
    x, y = map(torch.cat, zip(*data, strict=True))
    assert found == pytest.approx(average_precision_score(y, model.eval()(x).detach()), abs=error)


def test_a_loss_for_soft_labels_evaluates_on_one_hot_ones(packed, tmp_path, blank_charts):
    def soft(scores, y):
        return -(y * scores.log_softmax(1)).sum(1).mean()

    steps = [fb.transforms.Resize((4, 4)), fb.transforms.ToTensor()]
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5))
    train = fb.Loader(packed, 50, transform=[*steps, fb.transforms.MixUp()])
    val = fb.Loader(packed.subset(range(100)), 5, transform=steps)  # As many as there are classes.
    result = fb.fit(model, train, val, output=tmp_path, epochs=1, loss=soft)
    losses = [torch.nn.functional.cross_entropy(model(x), y).item() for x, y in val]
    assert result.metrics["loss"] == pytest.approx(sum(losses) / len(losses), 1e-5)
    assert "accuracy" in result.metrics
