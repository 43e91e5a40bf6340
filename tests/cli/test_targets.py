"""`forebay train` on several labels, on numbers, and on dicts."""

import csv
import json

import numpy as np
import pytest
import torch
from making import events, forge, weights
from sklearn.metrics import f1_score, log_loss

import forebay as fb

COLOURS = ["red", "green", "blue"]
LIT = np.float32([[n & 1, n >> 1 & 1, n >> 2 & 1] for n in range(24)])
FACTORY = "lamps:linear"
MODEL = """
from torch import nn
def linear(outputs):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, outputs))
"""


@pytest.fixture(autouse=True)
def workplace(monkeypatch, tmp_path):
    monkeypatch.setattr("forebay.diagnosis.report.Report.save", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lamps.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)


def images():
    return [fb.Image(np.tile(np.uint8(200 * lit), (8, 8, 1))) for lit in LIT]


def pack(path, targets, names=()):
    fb.pack(list(zip(images(), targets, strict=True)), path)
    if names:
        forge(path, lambda manifest, _: manifest.update(classes=names))
    return path


def train(data, *more, run="run"):
    flags = f"--model {FACTORY} --image-size 8 --learning-rate 0.2 --schedule constant"
    return ["train", "--data-train", data, "--output", run, *flags.split(), "--workers", 0, *more]


def test_a_run_of_one_step_is_reported_in_the_singular(command, tmp_path):
    data = pack(tmp_path / "data", LIT, COLOURS)
    assert "1 step in " in command(*train(data, "--max-steps", 1)).out


def test_several_labels_are_learned_resumed_and_matched_by_name(command, tmp_path):
    data = pack(tmp_path / "data", LIT, COLOURS)
    flags = "--eval-fraction", 0.25, "--eval-interval-steps", 99, "--max-steps"
    assert "f1 1" in command(*train(data, *flags, 12)).out
    assert events(tmp_path / "run", "eval")[-1]["samples"] == 6
    for steps in (5, 12):
        command(*train(data, *flags, steps, run="resumed"))
    assert np.array_equal(*(weights(tmp_path / run)["2.weight"] for run in ("run", "resumed")))

    predictions = list(fb.predict("run", data, model=FACTORY))
    assert predictions[5]["labels"] == ["red", "blue"]
    scores, truth = np.array([each["scores"] for each in predictions]), LIT.copy()
    truth[:7, 0] = 0
    turned = pack(tmp_path / "turned", truth[:, [1, 2, 0]], ["green", "blue", "red"])
    found = json.loads(command("evaluate", "run", turned, "--model", FACTORY, "--json").out)
    assert found["loss"] == pytest.approx(log_loss(truth.ravel(), scores.ravel()), 1e-4)
    assert (found["f1"], found["macro_f1"]) == pytest.approx(
        [f1_score(truth, scores > 0.5, average=kind) for kind in ("micro", "macro")]
    )
    rows = list(
        csv.reader(
            command("predict", "run", data, "--model", FACTORY, "--format", "csv").out.splitlines()
        )
    )
    assert rows[0] == ["key", "label", "labels", "score red", "score green", "score blue"]
    assert rows[6][2] == "red; blue"

    for name, targets, names, message in (
        ("names", LIT, ["red", "green", "cyan"], "--label-map"),
        ("width", LIT[:, :2], (), "has 2 targets for each sample"),
        ("range", 2 * LIT, (), "outside 0 to 1"),
        ("class", [0, 1] * 12, (), "has a class for each sample"),
    ):
        other = pack(tmp_path / name, targets, names)
        assert message in command("evaluate", "run", other, "--model", FACTORY, status=1).err


@pytest.mark.parametrize("targets", [LIT[:, 0] / 2, LIT[:, :2] * 30 + np.float32([5e3, -70])])
def test_numbers_are_regressed_in_their_own_units(targets, command, tmp_path):
    data = pack(tmp_path / "data", targets)
    flags = "--data-eval", data, "--eval-interval-steps", 99, "--max-steps", 25
    command(*train(data, *flags))
    last = events(tmp_path / "run", "eval")[-1]
    errors = np.array([each["value"] for each in fb.predict("run", data, model=FACTORY)]) - targets
    assert last["rmse"] ** 2 == pytest.approx(last["loss"], 1e-3)
    assert last["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), 1e-3)
    assert last["baseline_rmse"] == pytest.approx(np.sqrt(targets.var(0).mean()))
    assert last["rmse"] < last["baseline_rmse"] / 2


def test_a_dict_trains_as_its_image_and_label_would(command, tmp_path):
    labels = LIT[:, 0].astype(int).tolist()
    pairs = zip(images(), labels, strict=True)
    fb.pack([{"caption": "lit", "label": y, "photo": x} for x, y in pairs], "dicts")
    assert "not on caption" in command(*train("dicts", "--max-steps", 6)).err
    command(*train(pack(tmp_path / "pairs", labels), "--max-steps", 6, run="same"))
    torch.testing.assert_close(
        weights(tmp_path / "run"), weights(tmp_path / "same"), rtol=0, atol=0
    )
    assert fb.evaluate("run", "dicts", model=FACTORY)["accuracy"] == 1
    fb.pack([{"caption": "new", "image": x} for x in images()], "new")
    assert [each["label"] for each in fb.predict("run", "new", model=FACTORY)] == list(
        map(str, labels)
    )


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([*LIT[:-1], np.float32([0, np.nan, 1])], "Sample 23 in"),
        ([*LIT[:-1], LIT[0, :2]], "where another sample's is"),
        (LIT.astype(int) * 7, "whole numbers"),
        ([fb.Boxes([[0, 0, 4, 4]])] * 24, "x (image), y (xyxy boxes)"),
    ],
)
def test_what_cannot_be_learned_is_refused(targets, message, command, tmp_path):
    assert message in command(*train(pack(tmp_path / "data", targets)), status=1).err
