import itertools
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from making import events, flip_byte, weights
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import forebay as fb
from forebay.errors import DataError, ForebayWarning, StorageError, UsageError

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than")

DATA = TensorDataset(torch.linspace(-1, 1, 92).reshape(23, 4), torch.arange(23) % 2)


def fit(output, make=fb.Loader, on_batch=None, batch_size=4, rate=0.1, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2))
    batches = itertools.count(1)
    if on_batch:
        model.register_forward_pre_hook(lambda *_: on_batch(next(batches)))
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 7])
    options = {
        "epochs": 3,
        "accumulate": 2,
        "checkpoint_interval_steps": 2,
        "eval_interval_steps": 3,
    } | options
    loaders = make(DATA, batch_size, shuffle=True), make(DATA, 23)
    return fb.fit(model, *loaders, output=output, scheduler=scheduler, **options)


def assert_same_run(run, expected):
    found = weights(run)
    assert all(np.array_equal(found[name], value) for name, value in weights(expected).items())
    lines = [[(line["step"], line["loss"]) for line in events(r, "eval")] for r in (run, expected)]
    assert lines[0] == lines[1]


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr("forebay.Report.save", lambda *_: None)


@pytest.mark.parametrize("make", [fb.Loader, DataLoader])
@pytest.mark.parametrize("way", ["crash", signal.SIGINT, signal.SIGTERM])
def test_a_run_stopped_at_any_batch_ends_as_an_unbroken_one(make, way, tmp_path):
    fit(tmp_path / "whole", make)
    for last in range(1, 21):

        def stop(batch, last=last):
            if batch == last:
                signal.raise_signal(way) if way != "crash" else 1 / 0

        run = tmp_path / str(last)
        with pytest.raises((ZeroDivisionError, KeyboardInterrupt, SystemExit)):
            fit(run, make, stop)
        if way != "crash":
            assert events(run, "checkpoint")[-1]["step"] >= (last - last // 7 + 1) // 2
        assert fit(run, make).samples == 3 * 23
        assert_same_run(run, tmp_path / "whole")


def test_a_changed_job_is_refused_with_what_differs(tmp_path):
    fit(tmp_path)
    with pytest.raises(UsageError, match=r"lr was '0.1' and is '0.2'; batch_size was 4 and is 5"):
        fit(tmp_path, batch_size=5, rate=0.2)
    with pytest.raises(UsageError, match="more than is asked for"):
        fit(tmp_path, epochs=2)
    assert fit(tmp_path, epochs=5).steps == 15


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path):
    for name in ("whole", "run"):
        fit(tmp_path / name)
    flip_byte(
        last := tmp_path / "run/checkpoints/step-000000009.safetensors", last.stat().st_size - 9
    )
    with pytest.warns(ForebayWarning, match="checksum"):
        fit(tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    fit(tmp_path / "one", keep_checkpoints=1)
    (tmp_path / "one/checkpoints" / last.name).write_bytes(b"")
    with pytest.raises(DataError, match="damaged"):
        fit(tmp_path / "one")


@pytest.mark.parametrize(
    "call", ["os.fsync", "os.replace", "forebay.memory.weights.writing.in_order"]
)
def test_a_save_that_fails_at_any_point_raises_and_loses_nothing(call, tmp_path, monkeypatch):
    fit(tmp_path / "whole")
    module, _, name = call.rpartition(".")
    real = getattr(sys.modules[module], name)
    for failing in range(1, 5):
        calls = itertools.count(1)

        def flaky(*arguments, failing=failing, calls=calls):
            if next(calls) == failing:
                raise OSError(28, "No space left on device")
            return real(*arguments)

        run = tmp_path / str(failing)
        with pytest.raises(StorageError, match="No space left"):
            fit(
                run, on_batch=lambda batch: monkeypatch.setattr(call, flaky) if batch == 8 else None
            )
        monkeypatch.setattr(call, real)
        assert (run / "checkpoints/step-000000002.safetensors").exists()
        fit(run)
        assert_same_run(run, tmp_path / "whole")
        assert not list(run.rglob("*.forebay-tmp"))


def test_a_command_killed_at_random_ends_with_the_same_weights(packed, command, tmp_path):
    flags = ["train", "--data-train", packed._store.path, "--model", "cnn", "--image-size", 16]
    flags += ["--batch-size", 10, "--max-steps", 60, "--checkpoint-interval-steps", 3, "--output"]
    command(*flags, tmp_path / "whole")
    arguments = [sys.executable, "-m", "forebay", *map(str, flags), tmp_path / "run"]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        while not list(tmp_path.glob("run/checkpoints/step-*")) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)  # Or it might finish meanwhile.
        try:
            assert "Another run is using" in command(*flags, tmp_path / "run", status=2).err
        finally:
            process.send_signal(signal.SIGCONT)
        time.sleep(random.uniform(0, 0.05))
        os.kill(process.pid, signal.SIGKILL)
    assert "Resuming" in command(*flags, tmp_path / "run", "--workers", 1).err
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("change", ["dropout", "loss", "transform"])
def test_a_job_whose_arguments_alone_have_changed_is_refused(change, packed, tmp_path):
    def fit(dropout=0.0, loss=0.0, transform=0.5):
        model = nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(48, 5))
        loader = fb.Loader(packed, 8, transform=fb.transforms.RandomResizedCrop(4, (transform, 1)))
        loss = nn.CrossEntropyLoss(label_smoothing=loss)
        fb.fit(model, loader, loss=loss, output=tmp_path, max_steps=1)

    fit()
    assert "RandomResizedCrop(size=(4, 4), scale=(0.5, 1.0))" in (tmp_path / "job.yaml").read_text()
    with pytest.raises(UsageError, match="another job"):
        fit(**{change: 0.1})
