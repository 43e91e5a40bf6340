"""The one training loop: it counts, and decides when to log, to evaluate, to save and to stop.

Evaluation and saving may follow the clock, so neither may change what training computes. With
several ranks, every decision is taken from sums that all of them share.

A GPU's loss is read a step late, when the GPU has the next step to work on. The loop catches up
before it logs, evaluates or saves, so nothing that it writes comes from a step that diverged.
"""

import contextlib
import dataclasses
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forebay._system.terminal import Progress, count, warn
from forebay.diagnosis.report import Report
from forebay.errors import DataError, UsageError
from forebay.memory.weights.files import TensorFile
from forebay.memory.weights.offloading import weights_of
from forebay.train import metrics as measures
from forebay.train.counts import Counts
from forebay.train.evaluation import Evaluation
from forebay.train.host_copies import is_queued
from forebay.train.interruption import Interruption
from forebay.train.modes import training
from forebay.train.ranks import Ranks
from forebay.train.reduction import Agreement, refusal
from forebay.train.resumable_loader import ResumableLoader
from forebay.train.run_folder import BEST_NAME, RunFolder
from forebay.train.run_log import RunLog
from forebay.train.settings import Settings
from forebay.train.state_file import encode, read_state, write_state
from forebay.train.stepping import StepLoss, Stepper

_EVALUATION_SHARE = 0.1
_LEAST_GAIN = 1e-3


@dataclass(frozen=True)
class Result:
    """The result of `fb.fit`. Its totals include the work done before a resume.

    Attributes:
        output: The run folder.
        steps: The number of optimizer steps.
        samples: The number of samples trained on, over all ranks.
        seconds: The time taken, including evaluation and saving.
        metrics: The last evaluation's metrics, or an empty dict if there was none.
        report: A `Report` of why the run waited.
    """

    output: Path
    steps: int
    samples: int
    seconds: float
    metrics: dict[str, float]
    report: Report = field(repr=False)


class TrainingLoop:
    """Trains until the run is done, from its newest checkpoint if it has one."""

    def __init__(
        self,
        stepper: Stepper,
        loader: ResumableLoader,
        evaluation: Evaluation | None,
        settings: Settings,
        folder: RunFolder,
        ranks: Ranks,
    ) -> None:
        self._stepper, self._loader, self._evaluation = stepper, loader, evaluation
        self._settings, self._folder, self._ranks = settings, folder, ranks
        self._epochs, self._max_steps = settings.epochs or math.inf, settings.max_steps or math.inf
        self._counts, self._interruption = Counts(), Interruption()
        self._recorder = loader.watched._recorder
        self._best, self._said_at = -math.inf, 0
        self._saved: tuple[int, int] = (0, 0)
        self._warned = self._has_begun = False
        self._reads_late, self._unread = is_queued(stepper.device), StepLoss()

    def run(self) -> Result:
        encode(self._stepper.state_dict(), "", {})  # Refuse unsavable state before training.
        self._resume()
        counts, loader = self._counts, self._loader
        epoch_steps = -(-loader.length // self._settings.accumulate)
        total = min(counts.step + (self._epochs - loader.epochs) * epoch_steps, self._max_steps)
        self._saved_at = time.perf_counter()
        shown = self._ranks.writes and not self._settings.quiet
        self._progress = Progress("Training", round(total), "steps", counts.step, shown=shown)
        self._log = log = RunLog(counts, loader, self._folder, self._ranks, self._progress)
        with self._progress, self._interruption.listening():
            if counts.step:
                path, step = self._folder.path, f"step {counts.step:,}"
                self._progress.say(
                    f"{path} is complete after {step}. To train afresh, give a new output folder."
                    if self._is_done()
                    else f"Resuming {path} after {step}."
                )
                self._run_due_tasks(ends_epoch=False)
            with training(self._stepper.model) as start_training:
                while not self._is_done():
                    start_training()
                    self._train_epoch()
            report = log.report()
            if report._trace.batches:
                self._progress.say(str(report))
        return Result(
            self._folder.path, counts.step, counts.samples, log.elapsed(), counts.metrics, report
        )

    def _resume(self) -> None:
        folder, ranks = self._folder, self._ranks
        weights = weights_of(self._stepper.model)
        if state := ranks.first_state(lambda: folder.latest(weights), weights):
            self._counts = counts = Counts(**state["counts"])
            self._stepper.load_state_dict(state)
            rank_state = state["random"][ranks.rank] if ranks.rank < len(state["random"]) else None
            self._loader.load_state_dict(state["loader"], rank_state)
            self._saved = counts.step, counts.evaluated_step
            if counts.step > self._max_steps or self._loader.epochs > self._epochs:
                raise UsageError(
                    f"{folder.path} has run for {count(counts.step, 'step')} and "
                    f"{self._loader.epochs:.3g} epochs already, which is more than is asked for "
                    "now.\n"
                    "Ask for at least as much, or give a new output folder."
                )
            self._best = ranks.first(lambda: folder.best_score(weights))
            # A kill may have come between the checkpoint and the weights.
            ranks.first(lambda: folder.save_weights(counts.step, state))
        ranks.first(lambda: folder.start_log(self._counts.step, self._settings.tensorboard))

    def _fraction_done(self) -> float:
        return max(self._counts.step / self._max_steps, self._loader.epochs / self._epochs)

    def _is_done(self) -> bool:
        return self._counts.is_finished(self._loader.epochs, self._epochs, self._max_steps)

    def _train_epoch(self) -> None:
        loader, stepper, before = self._loader, self._stepper, self._counts.step
        batches = loader.batches()
        expected = loader.left
        try:
            for batch in batches:
                if not self._has_begun:  # The wait for the very first batch is start-up.
                    self._has_begun = True
                    self._log.restart_interval()
                samples = loader.took_batch()
                is_last = stepper.batches + 1 == self._settings.accumulate or not loader.left
                inputs = stepper.adapter.split(loader.for_model(batch), samples=samples)
                stepper.backward(inputs, is_last=is_last)
                del batch, inputs
                if is_last:
                    self._step(ends_epoch=not loader.left)
                    if self._counts.step >= self._max_steps or (loader.left and self._is_done()):
                        return
        except RuntimeError:
            # Ctrl-C reaches a DataLoader's worker processes too, and ends them.
            if self._interruption.signal and self._ranks.size == 1 and not stepper.batches:
                self._stop()
            raise
        finally:
            batches.close()  # type: ignore[attr-defined]
        if expected and self._counts.step == before and not stepper.batches:
            raise DataError(
                f"The training loader gave no batch in the epoch after step {before:,}.\n"
                "It must start again each time that it is looped over."
            )
        if stepper.batches:  # The loader was shorter than it said, as skipped samples make it.
            self._step(ends_epoch=False)
        loader.end_epoch()
        if loader.left:
            self._run_due_tasks(ends_epoch=True)

    def _step(self, *, ends_epoch: bool) -> None:
        stepper, counts, settings = self._stepper, self._counts, self._settings
        is_time = time.perf_counter() - self._saved_at >= settings.checkpoint_interval_secs
        due = self._unread if self._reads_late else stepper.loss
        local_sums = stepper.samples, due.total(), stepper.weight, stepper.sums
        samples, loss, weight, sums, stop, save, *agreement = self._ranks.sum(
            *local_sums, self._interruption.signal, is_time, *stepper.agreement.sums()
        )
        if not Agreement(*agreement).holds():
            raise refusal(
                "The loss adds up means whose divisors are not in the same ratio in every batch, "
                "as class weights or ignored targets in only one of them make it."
            )
        divisor = 1 if sums else weight
        stepper.loss.step, stepper.loss.divisor = counts.step + 1, divisor
        self._take_loss(due, loss)
        if self._reads_late:
            self._unread = stepper.loss
        stepper.step(divisor, counts.step, self._fraction_done(), self._loader.epochs)
        self._loader.took_step()
        counts.step, counts.samples = counts.step + 1, counts.samples + int(samples)
        self._log.add_step(samples, stepper.rates.latest)
        if stop:
            self._stop()
        self._run_due_tasks(ends_epoch=ends_epoch, save=bool(save))

    def _take_loss(self, loss: StepLoss, total: float) -> None:
        if not math.isfinite(total):
            raise self._diverged(f"The loss is {total} at step {loss.step:,}")
        self._log.add_loss(loss.step, total, loss.divisor)

    def _end_interval(self) -> None:
        if (loss := self._unread).step:
            self._unread = StepLoss()
            self._take_loss(loss, *self._ranks.sum(loss.total()))
        self._log.end_interval()

    def _run_due_tasks(self, *, ends_epoch: bool, save: bool = False) -> None:
        settings, step, is_done = self._settings, self._counts.step, self._is_done()
        if step % settings.log_interval_steps == 0 or is_done:
            self._end_interval()
        if self._evaluation and self._counts.evaluated_step != step:
            if settings.eval_interval_steps:
                is_due = step % settings.eval_interval_steps == 0
            else:
                # An evaluation that affects training must not depend on the clock.
                steers = bool(settings.on_eval) or self._stepper.rates.follows_metrics
                is_due = ends_epoch and (steers or self._ranks.first(self._can_afford_evaluation))
            if is_due or is_done:
                self._evaluate(self._evaluation, is_done and not settings.patience)
                self._steer(self._evaluation)
                is_done = self._is_done()
        interval = settings.checkpoint_interval_steps
        if save or is_done or (interval and step % interval == 0):
            self._save()

    def _can_afford_evaluation(self) -> bool:
        """Whether evaluating now and at the end stays within evaluation's share of the time."""
        assert self._evaluation is not None
        counts, elapsed = self._counts, self._log.elapsed()
        spent, trained = counts.evaluation_seconds, elapsed - counts.evaluation_seconds
        cost = counts.metrics.get("seconds")
        if cost is None:
            cost = (
                trained / self._loader.epochs * self._loader.relative_size(self._evaluation.batches)
            )
        allowed = trained * _EVALUATION_SHARE / (1 - _EVALUATION_SHARE)
        return spent + cost <= allowed and spent + 3 * cost <= allowed / self._fraction_done()

    def _evaluate(self, evaluation: Evaluation, is_last: bool) -> None:
        self._end_interval()
        counts, model, started = self._counts, self._stepper.model, time.perf_counter()
        self._stepper.share_buffers()
        average, alone = self._stepper.average, self._ranks.size == 1
        with average.applied() if average else contextlib.nullcontext():
            with self._recorder.phase("evaluation"):
                metrics = evaluation.run(
                    model, self._ranks, lambda: alone and self._interruption.signal > 0
                )
            if metrics:
                self._keep_if_best(metrics)
        if not metrics:
            self._stop()
        counts.evaluated_step, counts.metrics = counts.step, metrics
        self._log.write("eval", metrics)
        line = f"{measures.summary(metrics)}, {self._log.elapsed():.1f} s into the run"
        if is_last or not self._settings.patience or counts.step >= 2 * self._said_at:
            self._said_at = counts.step
            self._progress.say(f"step {counts.step:,}  {self._progress.note}\n  eval: {line}")
        text = measures.no_better_than_guessing(metrics)
        if text and (is_last or not (self._warned or self._settings.patience)):
            self._warned = True
            if self._ranks.writes:
                warn(f"At step {counts.step:,}: {text[0].lower()}{text[1:]}")
        counts.evaluation_seconds += time.perf_counter() - started
        self._log.restart_interval()

    def _keep_if_best(self, metrics: dict[str, float]) -> None:
        score = -metrics["loss"] if self._settings.patience else measures.score(metrics)
        if score > self._best:
            self._check_weights()  # Even scores that are all NaN have an accuracy.
            self._best, path, model = score, self._folder.path / BEST_NAME, self._stepper.model
            notes = {"score": repr(score), "step": str(self._counts.step)}
            with self._recorder.phase("checkpoint"):
                self._ranks.first(lambda: write_state(path, model.state_dict(), **notes))

    def _steer(self, evaluation: Evaluation) -> None:
        """Act on an evaluation: lower the learning rate, or end the run early."""
        counts, settings, stepper = self._counts, self._settings, self._stepper
        stepper.rates.evaluated(counts.metrics, self._loader.epochs)
        counts.evaluations_since += 1
        if (loss := counts.metrics["loss"]) + abs(loss) * _LEAST_GAIN < counts.least_loss:
            counts.least_loss, counts.evaluations_since = loss, 0
        on_eval, metrics = settings.on_eval, dict(counts.metrics)
        if counts.evaluations_since >= (settings.patience or math.inf) or (
            on_eval and self._ranks.first(lambda: _is_true(on_eval(counts.step, metrics)))
        ):
            counts.ended_early = [self._epochs, self._max_steps]
        if settings.patience and stepper.average and self._is_done():
            path = self._folder.path / BEST_NAME
            best, notes = self._ranks.first(lambda: (read_state(path), TensorFile(path).metadata))
            self._progress.say(f"The loss was least at step {int(notes['step']):,}. Keeping that.")
            stepper.average.load_state_dict(best)
            self._evaluate(evaluation, True)

    def _save(self) -> None:
        counts, started = self._counts, time.perf_counter()
        if self._saved == (counts.step, counts.evaluated_step):
            return
        self._end_interval()
        self._check_weights()
        with self._recorder.phase("checkpoint"):
            counts.seconds = self._log.elapsed()
            state = {
                **self._stepper.state_dict(),
                "counts": dataclasses.asdict(counts),
                "loader": self._loader.state_dict(),
                "random": self._ranks.gather(self._loader.rank_state()),
            }
            keep = self._settings.keep_checkpoints
            self._ranks.first(lambda: self._folder.note_outputs(self._stepper.criterion.outputs))
            self._ranks.first(lambda: self._folder.save_checkpoint(counts.step, state, keep))
        self._saved, self._saved_at = (counts.step, counts.evaluated_step), time.perf_counter()
        self._log.write("checkpoint", {"seconds": self._saved_at - started})
        self._log.restart_interval()

    def _check_weights(self) -> None:
        """A step with a finite loss may still have had a gradient that was not finite."""
        if not self._stepper.is_finite():
            raise self._diverged(f"The weights are not finite after step {self._counts.step:,}")

    def _stop(self) -> None:
        self._save()
        self._progress.say(
            f"Stopped and saved after step {self._counts.step:,}. {self._folder.how_to_resume}"
        )
        raise self._interruption.error()

    def _diverged(self, problem: str) -> DataError:
        kept = self._folder.checkpoints()[-1:]
        return DataError(
            f"{problem}, so the run has stopped. "
            + (f"The last good checkpoint is {kept[0]}." if kept else "It has no checkpoint yet.")
            + "\nTry a lower learning rate in a new output folder, or look for values in the data "
            "that are not finite, or labels that the model has no output for."
        )


def _is_true(answer: Any) -> bool:
    """Accept only `True`, or numpy's or torch's, since a logging callback may return anything."""
    return answer is True or (str(getattr(answer, "dtype", "")).endswith("bool") and bool(answer))
