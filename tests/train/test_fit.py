import copy
import math
import os
import time

import pytest
import torch
from making import events, weights
from sklearn.metrics import roc_auc_score, top_k_accuracy_score
from torch import nn
from torch.utils.data import TensorDataset

import forebay as fb
from forebay.errors import DataError, ForebayWarning, UsageError
from forebay.train.batches import Batch
from forebay.train.metrics import MetricSums
from forebay.train.reduction import BatchLoss, Reduction

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than")


@pytest.fixture(autouse=True)
def blank_charts(monkeypatch):
    """Laying out the report's charts takes longer than these runs. The diagnosis tests do it."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def points(count):
    torch.manual_seed(0)
    x = torch.randn(count, 4)
    return TensorDataset(x, (x[:, 0] > 0.5).long())


def test_fit_learns_counts_truly_and_writes_the_run(tmp_path):
    data, model = points(203), nn.Linear(4, 2)
    x, y = data.tensors
    optimizer = torch.optim.Adam(model.parameters(), 0.2)
    loaders = fb.Loader(data, 50, shuffle=True), fb.Loader(data, 100)
    result = fb.fit(
        model, *loaders, output=tmp_path, epochs=8, optimizer=optimizer, tensorboard=True
    )

    assert (result.steps, result.samples) == (40, 8 * 203)
    assert {"elapsed", "loss", "samples_per_s", "wait_fraction"} <= set(
        events(tmp_path, "train")[-1]
    )
    last = events(tmp_path, "eval")[-1]
    assert (last["step"], last["samples"], last["batches"]) == (40, 203, 3)
    assert last["accuracy"] > 0.95
    assert last["baseline"] == pytest.approx(1 - y.float().mean())
    assert last["loss"] == pytest.approx(nn.functional.cross_entropy(model(x), y).item())
    assert last["auc"] == pytest.approx(roc_auc_score(y, model(x).detach().diff()))
    assert (weights(tmp_path)["weight"] == model.weight.detach().numpy()).all()
    assert b"eval/accuracy" in next((tmp_path / "tensorboard").iterdir()).read_bytes()
    again = fb.evaluate(tmp_path, loaders[1], model=nn.Linear(4, 2))
    assert again["loss"] == last["loss"]


def test_a_short_run_charts_the_loss_of_each_step_also_after_resuming(tmp_path):
    def curves(folder, steps, **options):
        torch.manual_seed(0)
        model, loader = nn.Linear(4, 2), fb.Loader(points(60), 2, workers=0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options["scheduler"] = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
        options |= {"optimizer": optimizer, "output": tmp_path / folder, "max_steps": steps}
        return fb.fit(model, loader, **options).report.to_dict()["curves"]

    curves("logged", 30, log_interval_steps=1)
    logged = [[line["step"], line["loss"]] for line in events(tmp_path / "logged", "train")]
    assert len(logged) == 30
    assert curves("run", 20)["training loss"] == logged[:20]
    resumed = curves("run", 30)
    assert resumed["training loss"][0] == pytest.approx([20, sum(v for _, v in logged[:20]) / 20])
    assert resumed["training loss"][1:] == logged[20:]
    assert len(resumed["training learning_rate"]) == 11


def test_a_metric_does_not_depend_on_the_batch_size(tmp_path, capsys):
    data, model = points(10), nn.Linear(4, 2)
    found = []
    for size in (1, 3, 50_000):
        still = torch.optim.SGD(model.parameters(), 0)
        loader, run = fb.Loader(data, size), tmp_path / str(size)
        result = fb.fit(model, loader, fb.Loader(data, size), output=run, epochs=1, optimizer=still)
        found.append([events(run, "train")[-1]["loss"], result.metrics["loss"], result.samples])
    assert found[1] == pytest.approx(found[0]) == found[2]
    assert capsys.readouterr().err.count("each epoch is one batch of 10,") == 1


def test_accumulated_batches_of_4_4_and_2_equal_one_of_10(tmp_path):
    data, start = points(10), nn.Linear(4, 2)
    expected = copy.deepcopy(start)
    nn.functional.cross_entropy(expected(data.tensors[0]), data.tensors[1]).backward()
    for accumulate in (3, 5):
        model = copy.deepcopy(start)
        options = {"optimizer": torch.optim.SGD(model.parameters(), 1), "accumulate": accumulate}
        result = fb.fit(
            model, fb.Loader(data, 4), output=tmp_path / str(accumulate), epochs=1, **options
        )
        assert result.steps == 1
        torch.testing.assert_close(model.weight, expected.weight - expected.weight.grad)


def test_intervals_count_steps_across_epochs_and_never_repeat(tmp_path):
    data = points(14)
    for max_steps in (10, 10, 17):
        loaders = fb.Loader(data, 2), fb.Loader(data, 14)
        options = {
            "accumulate": 3,
            "eval_interval_steps": 5,
            "checkpoint_interval_steps": 4,
            "keep_checkpoints": 2,
        }
        torch.manual_seed(0)
        result = fb.fit(nn.Linear(4, 2), *loaders, output=tmp_path, max_steps=max_steps, **options)
    assert [line["step"] for line in events(tmp_path, "eval")] == [5, 10, 15, 17]
    assert [line["step"] for line in events(tmp_path, "checkpoint")] == [4, 8, 10, 12, 16, 17]
    assert result.samples == 5 * 14 + 12
    kept = ["best", "step-000000016", "step-000000017"]
    assert sorted(path.stem for path in (tmp_path / "checkpoints").iterdir()) == kept


class Sleepy(nn.Linear):
    def forward(self, x):
        time.sleep(0.01 if self.training else 0.02)
        return super().forward(x)


@pytest.mark.alone
def test_evaluation_keeps_to_a_tenth_of_the_run_and_ends_it(tmp_path):
    batch = [points(8).tensors]
    fb.fit(Sleepy(4, 2), batch, batch, output=tmp_path, epochs=150)
    lines = events(tmp_path, "eval")
    assert len(lines) > 1
    assert lines[-1]["step"] == 150
    assert sum(line["seconds"] for line in lines) < 0.12 * lines[-1]["elapsed"]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_computes_in_that_type_and_learns(precision, tmp_path):
    model, seen, batches = nn.Linear(4, 2), set(), [points(64).tensors]
    model.register_forward_hook(lambda _, __, out: seen.add(out.dtype))
    options = {"optimizer": torch.optim.Adam(model.parameters(), 0.3), "precision": precision}
    result = fb.fit(model, batches, batches, output=tmp_path, epochs=50, **options)
    assert seen == {getattr(torch, precision)}
    assert result.metrics["accuracy"] > 0.9


def test_regression_gives_the_rmse(tmp_path):
    x, model = points(50).tensors[0], nn.Linear(4, 1)
    found = fb.fit(model, [(x, x[:, 0])], [(x, x[:, 0])], output=tmp_path).metrics
    assert found["rmse"] == pytest.approx((model(x)[:, 0] - x[:, 0]).square().mean().sqrt().item())
    assert found["baseline_rmse"] == pytest.approx(x[:, 0].std(correction=0).item())


def test_top_five_and_the_auc_of_many_scores_agree_with_scikit_learn():
    torch.manual_seed(0)
    for classes, name in ((9, "top5"), (2, "auc")):
        scores, tally = torch.randn(200_000, classes), MetricSums()
        y = (scores + torch.randn_like(scores)).argmax(1)
        for part in zip(scores.split(7000), y.split(7000), strict=True):
            tally.add(
                "classes",
                part[0],
                Batch(None, part[1], len(part[1])),
                BatchLoss(torch.tensor(0), Reduction(1)),
            )
        expected = (
            roc_auc_score(y, scores.diff())
            if classes == 2
            else top_k_accuracy_score(y, scores, k=5)
        )
        assert tally.metrics()[name] == pytest.approx(expected, abs=1e-6)


def test_a_model_that_only_names_the_majority_class_is_called_out(tmp_path):
    batches, model = [(torch.zeros(4, 1), torch.tensor([0, 0, 0, 1]))], nn.Linear(1, 2)
    with pytest.warns(ForebayWarning, match="no better than the majority class"):
        fb.fit(model, batches, batches, output=tmp_path, epochs=1)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_checkpoint(tmp_path):
    batches = [points(4).tensors] * 5 + [(torch.full((1, 4), math.nan), torch.tensor([0]))]
    with pytest.raises(DataError, match=r"nan at step 6.*step-000000004"):
        fb.fit(nn.Linear(4, 2), batches, output=tmp_path, checkpoint_interval_steps=2)
    assert math.isfinite(weights(tmp_path)["weight"].sum())


def test_a_sample_with_no_label_is_an_error_and_not_a_class(tmp_path):
    good, bad = ([(torch.ones(1, 1), torch.tensor([label]))] for label in (0, -1))
    with pytest.raises(DataError, match="no label"):
        fb.fit(nn.Linear(1, 2), good, bad, output=tmp_path)


def test_a_run_with_its_own_loss_is_evaluated_only_with_that(tmp_path):
    x, y = points(20).tensors
    batches, model, loss = [(x, y[:, None].float())], nn.Linear(4, 1), nn.BCEWithLogitsLoss()
    found = fb.fit(model, batches, batches, output=tmp_path, loss=loss).metrics
    with pytest.raises(UsageError, match="Pass it as loss="):
        fb.evaluate(tmp_path, batches, model=model)
    assert fb.evaluate(tmp_path, batches, model=model, loss=loss)["auc"] == found["auc"]
    labels = [prediction["label"] for prediction in fb.predict(tmp_path, batches, model=model)]
    assert labels == (model(x)[:, 0] > 0).tolist()
    with pytest.raises(UsageError, match="evaluation was"):
        fb.fit(model, batches, batches * 2, output=tmp_path, loss=loss)


def test_a_folder_with_other_things_in_it_is_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UsageError, match=r"notes\.txt"):
        fb.fit(nn.Linear(1, 2), [(torch.ones(1, 1), torch.tensor([0]))], output=tmp_path)
    assert os.listdir(tmp_path) == ["notes.txt"]
