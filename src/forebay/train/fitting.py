"""`fb.fit`: the one training loop."""

import math
import os
import time
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from forebay._system.options import whole
from forebay._system.terminal import Progress
from forebay.diagnosis.report import Report
from forebay.diagnosis.watching import watch
from forebay.errors import DataError, UsageError
from forebay.train.evaluation import evaluate
from forebay.train.run_folder import RunFolder
from forebay.train.tensors import class_numbers, cross_entropy, split_batch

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
    report: Report = field(repr=False)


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
    after each of the optimiser's. The defaults are cross-entropy, AdamW and a cosine schedule. At
    the end it prints why training waited, if it did.
    """
    run = Run(model, train_loader, eval_loader, epochs, max_steps, loss, optimizer, scheduler)
    return run.to_the_end(Path(output), {})


@dataclass
class _Interval:
    """The steps since the last line of `metrics.jsonl`."""

    started: float
    waited_before: float
    samples: int = 0
    loss: float = 0.0


class Run:
    def __init__(
        self,
        model: nn.Module,
        train_loader: Iterable[Any],
        eval_loader: Iterable[Any] | None,
        epochs: int,
        max_steps: int | None,
        loss: Loss | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
    ) -> None:
        if not isinstance(train_loader, Sized) or not len(train_loader):
            raise UsageError("The training loader must have a length, and at least one batch.")
        self._epochs = whole("epochs", epochs, 1)
        self._total = self._epochs * len(train_loader)
        if max_steps is not None:
            self._total = min(self._total, whole("max_steps", max_steps, 1))
        self._model, self._device = model, next(model.parameters()).device
        self._batches, self._eval_loader = watch(train_loader), eval_loader
        self._renumber = class_numbers(train_loader, eval_loader)
        self._loss = loss or cross_entropy
        optimizer = (
            optimizer
            or (scheduler and scheduler.optimizer)
            or torch.optim.AdamW(model.parameters())
        )
        self._optimizer = optimizer
        self._scheduler = scheduler or torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, self._total
        )
        self._step = self._samples = 0

    def to_the_end(self, output: Path, job: dict[str, Any]) -> Result:
        folder = RunFolder(output, {"epochs": self._epochs, "steps": self._total, **job})
        metrics: dict[str, float] = {}
        with Progress("Training", self._total, "steps") as progress:
            for epoch in range(1, self._epochs + 1):
                self._train_epoch(folder, progress)
                with self._batches.phase("checkpoint"):
                    folder.save_model(self._model, self._step)
                text = f"epoch {epoch}  step {self._step:,}  {progress.note}"
                if self._eval_loader is not None:
                    with self._batches.phase("evaluation"):
                        metrics = evaluate(
                            self._model, self._eval_loader, self._loss, self._renumber
                        )
                    folder.log("eval", self._step, metrics)
                    shown = (name for name in ("loss", "accuracy") if name in metrics)
                    text += "".join(f"  eval {name} {metrics[name]:.3f}" for name in shown)
                progress.say(text)
                if self._step == self._total:
                    break
            seconds, report = folder.elapsed, folder.save_report(self._batches._trace())
            progress.say(str(report))
        return Result(folder.path, self._step, self._samples, seconds, metrics, report)

    def _train_epoch(self, folder: RunFolder, progress: Progress) -> None:
        self._model.train()
        recorder, line = self._batches._recorder, {}
        interval = _Interval(time.perf_counter(), recorder.waited)
        for batch in self._batches:
            if not self._step:  # The wait for the very first batch is start-up.
                interval.started = time.perf_counter()
            count, loss = self._train_step(batch)
            interval.samples += count
            interval.loss += loss * count
            seconds = time.perf_counter() - interval.started
            line = {
                "samples": self._samples,
                "loss": interval.loss / interval.samples,
                "samples_per_s": interval.samples / seconds,
                "wait_fraction": (recorder.waited - interval.waited_before) / seconds,
            }
            progress.note = f"loss {line['loss']:.3f}  {line['samples_per_s']:,.0f} samples/s"
            progress.advance()
            if self._step == self._total:
                break
            if self._step % _LOG_STEPS == 0:
                folder.log("train", self._step, line)
                interval = _Interval(time.perf_counter(), recorder.waited)
        if not line:
            raise DataError(
                f"The training loader gave no batch in the epoch after step {self._step:,}.\n"
                "It must start again each time that it is looped over."
            )
        if interval.samples:
            folder.log("train", self._step, line)

    def _train_step(self, batch: Any) -> tuple[int, float]:
        x, y = split_batch(batch, self._device)
        loss = self._loss(self._model(x), y)
        self._optimizer.zero_grad()
        loss.backward()
        # Reading the loss waits for the device, so that its queued work is never blamed on data.
        if not math.isfinite(value := loss.item()):
            raise DataError(
                f"The loss is {value} at step {self._step + 1}. Lower the learning rate."
            )
        self._optimizer.step()
        self._scheduler.step()
        self._step, self._samples = self._step + 1, self._samples + len(y)
        return len(y), value
