import csv
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from making import events, people, weights, write_table
from torch import nn

import forebay as fb
from forebay import transforms as T
from forebay.train.tasks.models import build_model
from forebay.train.tasks.optimizers import SCHEDULES

pytestmark = pytest.mark.usefixtures("blank_charts")


def tensorfx(folder):
    names = "train.csv", "eval.csv", "schema.yaml", "metadata.json", "features.yaml"
    return [part for name in names for part in (f"--data-{name.split('.')[0]}", folder / name)]


def test_tensorfxs_census_command_counts_truly(public_data, command, tmp_path):
    flags = "--log-level-tensorflow ERROR --log-level INFO --batch-size 50000 --max-steps 12 "
    flags += "--checkpoint-interval-secs 1 --hidden-layers:1 200 --hidden-layers:2=100 --job_dir"
    printed = command("train", *tensorfx(public_data / "tables/census"), *flags.split(), tmp_path)
    assert all(line["samples"] == 32_561 * line["step"] for line in events(tmp_path, "train"))
    assert {(line["samples"], line["batches"]) for line in events(tmp_path, "eval")} == {
        (16_278, 1)
    }
    assert "1 row with no label" in printed.err
    assert [weights(tmp_path)[f"{n}.weight"].shape for n in (0, 2)] == [(200, 99), (100, 200)]


def test_iris_is_learned_and_predicted_with_or_without_its_target(public_data, command, tmp_path):
    iris, run = public_data / "tables/iris", tmp_path / "run"
    command("train", *tensorfx(iris), "--output", run, "--max-steps", 300)
    assert events(run, "eval")[-1]["accuracy"] >= 0.9
    rows = [line.split(",") for line in (iris / "eval.csv").read_text().split()]
    bare = write_table(tmp_path / "bare.csv", [row[1:] for row in rows])
    printed = command("predict", run, bare).out
    assert printed == command("predict", run, iris / "eval.csv").out
    right = [
        json.loads(line)["label"] == row[0]
        for line, row in zip(printed.splitlines(), rows, strict=True)
    ]
    assert np.mean(right) == events(run, "eval")[-1]["accuracy"]


def test_adult_as_published_needs_only_a_label_map(public_data, command, tmp_path):
    adult = public_data / "tables/adult"
    flags = ["train", "--data-train", adult / "adult.data", "--data-eval", adult / "adult.test"]
    flags += ["--target", 15, "--output", tmp_path, "--epochs", 1]
    assert '\'{"<=50K.": "<=50K", ">50K.": ">50K"}\'' in command(*flags, status=1).err
    command(*flags, "--label-map", "<=50K.=<=50K,>50K.=>50K")
    last = events(tmp_path, "eval")[-1]
    assert (last["samples"], last["accuracy"] > 0.85, last["auc"] > 0.905) == (16_281, True, True)


def test_a_table_is_evaluated_and_predicted_from_the_model_folder_alone(command, tmp_path):
    rows, run = people(400), tmp_path / "run"
    rows[1][0] = "=cmd()"
    table = write_table(tmp_path / "t.csv", rows)
    flags = ["train", "--data-train", table, "--max-steps", 150, "--eval-fraction", 0.25]
    assert "the key of each prediction" in command(*flags, "--target", "rich", "--output", run).err
    assert events(run, "eval")[-1]["samples"] == 100
    shutil.copytree(run / "model", tmp_path / "copy/model")
    found = json.loads(command("evaluate", tmp_path / "copy", table, "--json").out)
    assert (found["samples"], found["accuracy"] > 0.9) == (400, True)

    command("predict", tmp_path / "copy", table, "-o", tmp_path / "out.csv")
    written = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert (written[0], written[1][0]) == (["key", "label", "score no", "score yes"], "'=cmd()")
    frame = pd.DataFrame(rows[1:], columns=rows[0]).drop(columns="rich")
    assert [p["label"] for p in fb.predict(run, frame)] == [row[1] for row in written[1:]]

    files = [
        f"--data-{name.split('.')[0]}={run / 'model' / name}"
        for name in ("schema.yaml", "features.yaml")
    ]
    command(*flags, *files, "--output", tmp_path / "edited")
    assert np.array_equal(
        *(weights(each)["layers.0.weight"] for each in (run, tmp_path / "edited"))
    )
    write_table(table, rows[:-1])
    assert "training data was" in command(*flags, "--target", "rich", "--output", run, status=2).err


def test_a_numeric_target_is_regressed_in_its_own_units(command, tmp_path):
    rows = [["x", "price"], *([n / 7, 5e5 + 300.5 * n] for n in range(0, 900, 3))]
    table = write_table(tmp_path / "t.csv", rows)
    flags = ["--data-train", table, "--data-eval", table, "--target", "price", "--max-steps", 200]
    command("train", *flags, "--output", tmp_path / "run")
    last = events(tmp_path / "run", "eval")[-1]
    assert last["rmse"] < 0.1 * last["baseline_rmse"]
    assert next(fb.predict(tmp_path / "run", table))["value"] == pytest.approx(5e5, rel=0.05)


def test_the_imagenet_recipe_with_classes_matched_by_name(packed, folder, command, tmp_path):
    shutil.copytree(folder / "class3", tmp_path / "val/class3")
    flags = "--model cnn --image-size 16 --crop plain --schedule alexnet --balanced --epoch-size 30"
    flags = [*flags.split(), "--ten-crop", "--epochs", 2, "--output", run := tmp_path / "run"]
    command("train", "--data-train", packed._store.path, "--data-eval", tmp_path / "val", *flags)
    assert events(run, "train")[-1]["samples"] == 60
    card = json.loads((run / "model/model.json").read_text())
    mean, std = (card["preprocessing"][name] for name in ("mean", "std"))
    assert mean == pytest.approx(np.mean([x.mean((0, 1)) for x, _ in packed], 0) / 255, abs=0.03)

    model = build_model(card).eval()
    model.load_state_dict({name: torch.tensor(value) for name, value in weights(run).items()})
    steps = [T.Resize(18), T.TenCrop(16), T.Normalize(mean, std)]
    ((x, _),) = fb.Loader(tmp_path / "val", 99, transform=steps)
    expected = model(x.flatten(0, 1)).softmax(1).reshape(20, 10, 5).mean(1).detach()
    predictions = list(fb.predict(run, tmp_path / "val"))
    assert predictions[0]["key"] == "class3/0003.jpg"
    torch.testing.assert_close(torch.tensor([p["scores"] for p in predictions]), expected)
    loss = nn.functional.nll_loss(expected.log(), torch.full([20], 3)).item()
    assert events(run, "eval")[-1]["loss"] == pytest.approx(loss, 1e-5)
    assert fb.evaluate(run, tmp_path / "val")["loss"] == pytest.approx(loss, 1e-5)


def test_the_alexnet_regime_changes_at_its_epochs():
    found = []
    for epoch in (1, 18, 19, 29, 30, 44, 53):
        SCHEDULES["alexnet"](group := {"initial_lr": 0.01, "weight_decay": 5e-4}, 0, epoch - 1)
        found.append((group["lr"], group["weight_decay"] > 0))
    assert [rate for rate, _ in found] == pytest.approx([1e-2, 1e-2, 5e-3, 5e-3, 1e-3, 5e-4, 1e-4])
    assert [decays for _, decays in found] == [True] * 4 + [False] * 3


def test_a_model_that_cannot_take_a_batch_is_found_out_before_the_run(packed, command, tmp_path):
    flags = ["train", "--data-train", packed._store.path, "--output", tmp_path, "--image-size", 32]
    assert "larger --image-size" in command(*flags, "--model", "alexnet", status=2).err
    assert "leaves one out" in command(*flags, "--batch-size", 51, "--max-steps", 1).err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--target=y", "does not apply"),
        ("--epoch=3", "does not take"),
        ("--hidden-layers:2=5", "from 1"),
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(flag, message, folder, command, tmp_path):
    assert (
        message
        in command("train", "--data-train", folder, "--output", tmp_path, flag, status=2).err
    )


# The noise alone gives an RMSE of 0.2, and a model without any one column gives 0.49 at best.
# A word that only one row has lets the network memorise that row, which costs about 0.17.
@pytest.mark.parametrize(
    ("ending", "most_rmse"), [(" n{}", 0.45), pytest.param("", 0.3, marks=pytest.mark.long)]
)
def test_a_table_with_no_length_stops_early_on_its_best_weights(
    ending, most_rmse, command, tmp_path, monkeypatch
):
    monkeypatch.setattr("forebay.train.tasks.tables._PATIENCE", 2)
    random = np.random.default_rng(0)
    days, shops = random.integers(0, 700, 2400), random.integers(0, 150, 2400)
    words = random.choice(["cheap", "dear"], 2400)
    frame = pd.DataFrame(
        {
            "day": np.datetime64("2021-01-01") + days,
            "shop": [f"s{shop}" for shop in shops],
            "note": [f"a {word} thing{ending.format(row)}" for row, word in enumerate(words)],
            "sold": (days % 7 < 2) + shops % 2 + (words == "dear") + random.normal(0, 0.2, 2400),
        }
    )
    frame[:2000].to_csv(table := tmp_path / "t.csv", index=False)
    flags = ["train", "--data-train", table, "--target", "sold", "--output", run := tmp_path / "r"]
    assert "200 rows are held out" in command(*flags).err
    *earlier, last = events(run, "eval")
    assert last["loss"] == pytest.approx(min(line["loss"] for line in earlier), 1e-6)
    assert last["step"] < 3000
    assert fb.evaluate(run, frame[2000:])["rmse"] < most_rmse
    assert fb.evaluate(run, run / "data/train.fb")["loss"] == pytest.approx(
        fb.evaluate(run, table)["loss"], 1e-4
    )
    assert "is complete" in command(*flags).err
    assert "without --epochs" in command(*flags, "--epochs", 999, status=2).err


def test_a_run_starts_from_anothers_weights_with_todays_augmentations(packed, command, tmp_path):
    flags = ["train", "--data-train", packed._store.path, "--model", "cnn", "--max-steps", 1]
    command(*flags, "--image-size", 16, "--output", first := tmp_path / "first")
    flags += ["--weights", first / "model/model.safetensors", "--output", run := tmp_path / "run"]
    recipe = "--augment trivial --mixup 0.2 --cutmix 1 --label-smoothing 0.1 --ema 0.9 "
    recipe += "--clip-grad-norm 1 --warmup-steps 100 --eval-fraction 0.2"
    command(*flags, *recipe.split())
    assert np.abs(weights(run)["0.weight"] - weights(first)["0.weight"]).max() < 2e-6
    assert json.loads((run / "model/model.json").read_text())["preprocessing"]["image_size"] == 16
    flags[-1] = tmp_path / "other"
    assert "lacks conv1.weight" in command(*flags, "--model", "resnet18", status=2).err
