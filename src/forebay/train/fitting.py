"""`fb.fit`: the one training loop."""

import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from forebay._system.options import whole
from forebay._system.terminal import Progress
from forebay.errors import DataError, UsageError
from forebay.train.evaluation import evaluate
from forebay.train.run_folder import RunFolder
from forebay.train.tensors import class_numbers, split_batch

Loss = Callable[[Tensor, Tensor], Tensor]

_LOG_STEPS = 100


@dataclass(frozen=True)
class Result:
    """What a run did. `metrics` is its last evaluation, and is empty if there was none."""

    output: Path
    steps: int
    samples: int
    seconds: float
    metrics: dict[str, float]


def fit(
    model: nn.Module,
    train_loader: Iterable[Any],
    eval_loader: Iterable[Any] | None = None,
    *,
    output: str | os.PathLike[str] = "run",
    epochs: int = 10,
    max_steps: int | None = None,
    loss: Loss | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
) -> Result:
    """Train `model` in place on batches of `(x, y)`, and write the run to the folder `output`.

    Batches go to the model's device, and uint8 `x` is scaled to 0..1. The scheduler takes a step
    after each of the optimiser's. The defaults are cross-entropy, AdamW and a cosine schedule.
    """
    return run(
        model, train_loader, eval_loader, output, epochs, max_steps, loss, optimizer, scheduler, {}
    )


def run(
    model: nn.Module,
    train_loader: Any,
    eval_loader: Any,
    output: str | os.PathLike[str],
    epochs: int,
    max_steps: int | None,
    loss: Loss | None,
    optimizer: torch.optim.Optimizer | None,
    scheduler: torch.optim.lr_scheduler.LRScheduler | None,
    job: dict[str, Any],
) -> Result:
    total = whole("epochs", epochs, 1) * len(train_loader)
    total = total if max_steps is None else min(total, whole("max_steps", max_steps, 1))
    if scheduler is not None and optimizer is None:
        optimizer = scheduler.optimizer
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    scheduler = scheduler or torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)
    criterion = loss or nn.CrossEntropyLoss()
    if not total:
        raise UsageError("The training loader has no batch.")
    device = next(model.parameters()).device
    renumber = class_numbers(train_loader, eval_loader)
    folder = RunFolder(Path(output), {"epochs": epochs, "steps": total, **job})
    step = samples = 0
    metrics: dict[str, float] = {}
    with Progress("Training", total, "steps") as progress:
        for epoch in range(epochs):
            model.train()
            seen, summed, waited = 0, 0.0, 0.0
            started = asked = time.perf_counter()
            for number, batch in enumerate(train_loader, start=1):
                waited += time.perf_counter() - asked
                x, y = split_batch(batch, device)
                value = criterion(model(x), y)
                optimizer.zero_grad()
                value.backward()
                optimizer.step()
                scheduler.step()
                if not math.isfinite(latest := value.item()):
                    raise DataError(
                        f"The loss is {latest} at step {step + 1}. Lower the learning rate."
                    )
                step, samples, seen = step + 1, samples + len(y), seen + len(y)
                summed += latest * len(y)
                asked = time.perf_counter()
                line = {
                    "samples": samples,
                    "loss": summed / seen,
                    "samples_per_s": seen / (asked - started),
                    "wait_fraction": waited / (asked - started),
                }
                progress.note = f"loss {line['loss']:.3f}  {line['samples_per_s']:,.0f} samples/s"
                progress.advance()
                if step % _LOG_STEPS == 0 or number == len(train_loader) or step == total:
                    folder.log("train", step, line)
                    seen, summed, waited, started = 0, 0.0, 0.0, asked
                if step == total:
                    break
            text = f"epoch {epoch + 1}  step {step:,}  {progress.note}"
            if eval_loader is not None:
                metrics = evaluate(model, eval_loader, criterion, renumber)
                folder.log("eval", step, metrics)
                text += "".join(
                    f"  eval {n} {metrics[n]:.3f}" for n in ("loss", "accuracy") if n in metrics
                )
            progress.say(text)
            if step == total:
                break
    folder.save_model(model)
    return Result(folder.path, step, samples, folder.elapsed, metrics)
