import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from forebay._system.options import real
from forebay._system.terminal import warn
from forebay.diagnosis.recorder import Recorder
from forebay.diagnosis.report import Report
from forebay.diagnosis.sampler import Sampler
from forebay.diagnosis.trace import Trace
from forebay.errors import UsageError

Batch = TypeVar("Batch")

_SECONDS_BEFORE_WARNING = 1.0


class Watched(Generic[Batch]):
    """The iterable that `fb.watch` returns. It forwards `len` and attributes to the original."""

    def __init__(self, iterable: Iterable[Batch], warn_above: float | None) -> None:
        self._iterable, self._warn_above = iterable, warn_above
        # forebay's own loader measures its stages itself.
        self._recorder = Recorder(getattr(iterable, "_measures", dict))
        self._sampler = Sampler()
        self._waiting_cpu_seconds = 0.0

    def __iter__(self) -> Iterator[Batch]:
        clock, cpu_clock = time.perf_counter, time.thread_time
        recorder, sampler = self._recorder, self._sampler
        asked, cpu_when_asked = recorder.asking(), cpu_clock()
        handover: list[Batch] = []
        first = True
        try:
            for batch in self._iterable:
                sampler.waiting = False
                if recorder.started is not None:
                    self._waiting_cpu_seconds += cpu_clock() - cpu_when_asked
                if recorder.batch(asked, clock()):
                    self._consider_warning()
                if first:
                    first = False
                    sampler.start()
                # No reference may stay here, or the loader could not reuse the batch's memory.
                handover.append(batch)
                del batch
                yield handover.pop()
                sampler.waiting = True
                asked, cpu_when_asked = recorder.asking(), cpu_clock()
        finally:
            if sampler.waiting:  # The iterable has ended, well or with an error.
                recorder.end_of_epoch(asked, clock())
            sampler.waiting = False
            sampler.stop()

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterable, name)

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Count a `with` block as "evaluation" or "checkpoint" time, outside any step."""
        return self._recorder.phase(name)

    def report(self) -> Report:
        """Return a `Report` on all batches so far."""
        return Report(self._trace())

    def _trace(self) -> Trace:
        trace, sampler = self._recorder.trace(type(self._iterable).__name__), self._sampler
        waited = self._recorder.waited
        cpu_share = self._waiting_cpu_seconds / waited if waited else 0.0
        trace.signals["own_cpu_while_waiting"] = min(cpu_share, 1.0)
        counts = {
            "running_while_waiting": sampler.states["R"],
            "blocked_while_waiting": sampler.states["D"],
            "busy_share_of_waiting": sampler.busy_looks,
        }
        for name, count in counts.items():
            trace.signals[name] = count / sampler.looks if sampler.looks else None
        return trace

    def _consider_warning(self) -> None:
        wall = self._recorder.wall
        if self._warn_above is None or wall < _SECONDS_BEFORE_WARNING:
            return
        if self._recorder.waited > self._warn_above * wall:
            self._warn_above = None
            warn(
                f"Training is waiting for data {self._recorder.waited / wall:.0%} of the time. "
                "The report says why."
            )


def watch(iterable: Iterable[Batch], *, warn_above: float | None = 0.25) -> Watched[Batch]:
    """Wrap an iterable to measure how long the training loop waits for its batches, and why.

        watched = fb.watch(loader)
        for batch in watched: ...
        print(watched.report())

    Args:
        iterable: torch's `DataLoader`, a DALI iterator, a generator or any other iterable.
        warn_above: Warn once if waiting exceeds this fraction of the time. `None` never warns.
    """
    if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
        raise UsageError(f"fb.watch needs something to loop over, not a {type(iterable).__name__}.")
    return Watched(iterable, None if warn_above is None else real("warn_above", warn_above, 0, 1))
