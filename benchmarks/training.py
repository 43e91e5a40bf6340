"""The trainer on tables: its cost over a bare loop, and what it learns in what time."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import harness
from harness import DATA, WORK, alternate, isolated, report, report_ratio

import forebay as fb

CENSUS, ADULT = DATA / "tables/census", DATA / "tables/adult"
BATCH, EPOCHS = 128, 10


def parts(width):
    import torch

    from forebay.train.tasks.networks import mlp

    torch.manual_seed(0)
    model = mlp(2, width, [200, 100, 20])
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def bare_seconds(pack):
    import torch

    ((x, y),) = fb.Loader(data := fb.open(pack), len(data))
    model, optimizer = parts(x.shape[1])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(x) // BATCH)
    for epoch in range(EPOCHS):
        if epoch == 1:
            started = time.perf_counter()
        for rows in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            scheduler.step()
    return time.perf_counter() - started


def fit_seconds(pack):
    """From the end of the first epoch, as in the bare loop, to that of the last."""
    loader = fb.Loader(data := fb.open(pack), BATCH, shuffle=True)
    model, optimizer = parts(len(data[0][0]))
    with tempfile.TemporaryDirectory() as run:
        fb.fit(model, loader, output=run, epochs=EPOCHS, optimizer=optimizer, log_interval_steps=85)
        lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    times = {line["step"]: line["elapsed"] for line in lines if line["event"] == "train"}
    return times[EPOCHS * len(loader)] - times[len(loader)]


def overhead():
    fb.pack(CENSUS / "train.csv", pack := WORK / "census.fb", like=CENSUS)
    runs = {
        "fit": partial(isolated, fit_seconds, pack),
        "bare": partial(isolated, bare_seconds, pack),
    }
    report_ratio(
        "census at batch 128: time over a bare loop", *alternate(runs, 9).values(), most=1.05
    )


def train(*flags):
    """The last evaluation, and the seconds that the whole command took."""
    with tempfile.TemporaryDirectory() as run:
        started = time.perf_counter()
        command = [sys.executable, "-m", "forebay", "train", *map(str, flags), "--output", run]
        subprocess.run(command, check=True, capture_output=True)
        lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if line["event"] == "eval"][
            -1
        ], time.perf_counter() - started


def accuracy():
    names = "train.csv", "eval.csv", "schema.yaml", "metadata.json", "features.yaml"
    files = [f"--data-{name.split('.')[0]}={CENSUS / name}" for name in names]
    last, seconds = train(*files, "--batch-size", 50_000, "--max-steps", 500)
    report(
        "census, 500 whole batches: accuracy",
        last["accuracy"],
        least=0.84,
        detail=f"{seconds:.0f} s",
    )
    for seed in range(3):
        files = "--data-train", ADULT / "adult.data", "--data-eval", ADULT / "adult.test"
        last, seconds = train(
            *files, "--target", 15, "--label-map", "<=50K.=<=50K,>50K.=>50K", "--seed", seed
        )
        report(f"adult, seed {seed}: accuracy", last["accuracy"], least=0.85)
        report(f"adult, seed {seed}: AUC", last["auc"], least=0.905)
        report(f"adult, seed {seed}: seconds", seconds, most=60)


if __name__ == "__main__":
    harness.main(overhead, accuracy)
