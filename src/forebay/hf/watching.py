"""Time a `Trainer`'s waits for batches, and write forebay's report in its output folder."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, cast

from accelerate.utils import gather_object

from forebay.diagnosis.stored import slowest_trace, store_report
from forebay.diagnosis.watching import watch


class RunWatch:
    """Watches the iterators of a run's epochs as one iterable."""

    def __init__(self, dataset: Any) -> None:
        self._measures = getattr(dataset, "_measures", dict)
        self._epoch: Iterator[Any] = iter(())
        self._timed: Generator[Any, None, None] | None = None
        self.watched = watch(self, warn_above=None)

    def __iter__(self) -> Iterator[Any]:
        return self._epoch

    def timed(self, epoch: Iterator[Any]) -> Iterator[Any]:
        if self._timed is None:
            self._epoch = epoch
            self._timed = cast("Generator[Any, None, None]", iter(self.watched))
        return self._timed

    def end_epoch(self) -> None:
        """`Trainer` never asks for more than the last batch, so its iterator does not end."""
        if self._timed is not None:
            self._timed.close()
        self._epoch, self._timed = iter(()), None

    def write_report(self, folder: Path, history: list[dict[str, Any]], *, writes: bool) -> None:
        """Every rank must call this. The report has the figures of the one that waited longest."""
        trace = slowest_trace(gather_object([self.watched._trace()]))
        if not writes:
            return
        for key, name in (("loss", "train loss"), ("eval_loss", "evaluation loss")):
            if points := [[line["step"], line[key]] for line in history if key in line]:
                trace.curves[name] = points
        folder.mkdir(parents=True, exist_ok=True)
        store_report(trace, folder)
