import math
import time

from forebay._system.terminal import Progress
from forebay.diagnosis.curve import Curve
from forebay.diagnosis.report import Report
from forebay.diagnosis.stored import slowest_trace
from forebay.train.counts import Counts
from forebay.train.ranks import Ranks
from forebay.train.resumable_loader import ResumableLoader
from forebay.train.run_folder import RunFolder

_NOTE_SECONDS = 0.25


class RunLog:
    """Writes a run's progress line, its `metrics.jsonl` (a line per interval) and its report."""

    def __init__(
        self,
        counts: Counts,
        loader: ResumableLoader,
        folder: RunFolder,
        ranks: Ranks,
        progress: Progress,
    ) -> None:
        self._counts, self._loader, self._folder, self._ranks = counts, loader, folder, ranks
        self._progress, self._recorder = progress, loader.watched._recorder
        self._started = time.perf_counter() - counts.seconds
        self._noted_at = self._rate = 0.0
        # The log has a line for each interval, which is too coarse to chart a short run.
        self._losses, self._rates = Curve(), Curve()
        self.restart_interval()

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def restart_interval(self) -> None:
        self._since, self._waited = time.perf_counter(), self._recorder.waited
        self._samples = self._loss = self._divisor = 0.0

    def add_loss(self, step: int, loss: float, divisor: float) -> None:
        self._losses.add(step, loss, divisor)
        self._loss, self._divisor = self._loss + loss, self._divisor + divisor

    def add_step(self, samples: float, rate: float) -> None:
        self._samples, self._rate = self._samples + samples, rate
        self._rates.add(self._counts.step, rate)
        if self._divisor and (now := time.perf_counter()) - self._noted_at > _NOTE_SECONDS:
            self._noted_at = now
            self._show_interval()
        self._progress.advance()

    def _show_interval(self) -> dict[str, float]:
        """Put the interval's figures on the progress line, and return them."""
        seconds = time.perf_counter() - self._since
        loss = self._loss / self._divisor if self._divisor else math.nan
        speed, epochs = self._samples / seconds, self._loader.epochs
        self._progress.note = f"epoch {epochs:.2f}  loss {loss:.4g}  {speed:,.0f} samples/s"
        return {
            "samples": self._counts.samples,
            "loss": loss,
            "learning_rate": float(self._rate),
            "samples_per_s": speed,
            "wait_fraction": min((self._recorder.waited - self._waited) / seconds, 1),
        }

    def end_interval(self) -> None:
        if self._samples or self._divisor:
            self.write("train", self._show_interval())
            self.restart_interval()

    def write(self, event: str, values: dict[str, float]) -> None:
        if self._ranks.writes:
            self._folder.log(event, self._counts.step, self.elapsed(), values)

    def report(self) -> Report:
        trace = slowest_trace(self._ranks.gather(self._loader.watched._trace()))
        trace.curves = {
            "training loss": self._losses.points(),
            "training learning_rate": self._rates.points(),
        }
        return self._ranks.first(lambda: self._folder.save_report(trace))
