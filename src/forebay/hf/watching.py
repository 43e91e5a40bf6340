"""Time a `Trainer`'s waits for batches, and write forebay's report in its output folder."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from accelerate.utils import gather_object

from forebay.diagnosis.curve import Curve, continued
from forebay.diagnosis.stored import slowest_trace, store_report
from forebay.diagnosis.watching import watch


class RunWatch:
    """Watches the iterators of a run's epochs as one iterable."""

    def __init__(self, dataset: Any) -> None:
        self._measures = getattr(dataset, "_measures", dict)
        self._epoch: Iterator[Any] = iter(())
        self._timed: Generator[Any, None, None] | None = None
        self.watched = watch(self, warn_above=None)
        self._losses, self._step = Curve(), 0

    def __iter__(self) -> Iterator[Any]:
        return self._epoch

    def timed(self, epoch: Iterator[Any]) -> Iterator[Any]:
        if self._timed is None:
            self._epoch = epoch
            self._timed = cast("Generator[Any, None, None]", iter(self.watched))
        return self._timed

    def add_loss(self, step: int, loss: torch.Tensor) -> None:
        """Note one batch's part of a step's loss. `Trainer` itself logs only every 500 steps."""
        self._losses.add(step, loss.detach().float(), int(step != self._step))
        self._step = step

    def end_epoch(self) -> None:
        """`Trainer` never asks for more than the last batch, so its iterator does not end."""
        if self._timed is not None:
            self._timed.close()
        self._epoch, self._timed = iter(()), None

    def write_report(self, folder: Path, history: list[dict[str, Any]], *, writes: bool) -> None:
        """Every rank must call this. The report has the figures of the one that waited longest."""
        trace = slowest_trace(gather_object([self.watched._trace()]))
        losses = np.mean(gather_object([self._losses.points()]), axis=0).tolist()
        if not writes:
            return
        finite = [point for point in losses if np.isfinite(point[1])]
        for key, name, recent in (
            ("loss", "training loss", finite),
            ("eval_loss", "evaluation loss", []),
        ):
            logged = [[line["step"], line[key]] for line in history if key in line]
            if points := continued(logged, recent):
                trace.curves[name] = points
        folder.mkdir(parents=True, exist_ok=True)
        store_report(trace, folder)
