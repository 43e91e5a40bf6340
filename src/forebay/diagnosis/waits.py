import copy

import numpy as np

from forebay._system.arrays import Array
from forebay.diagnosis.trace import Trace

# From 0.1 µs to a day, in bins 2% wide.
_EDGES = np.geomspace(1e-7, 1e5, 1400)
_BUFFERED = 1024
_MOST_POINTS = 256


class Waits:
    """The wait and the step time of every batch, summarised in a fixed amount of memory."""

    def __init__(self) -> None:
        self.batches = 0
        self._buffer: list[float] = []
        self._histogram = np.zeros(len(_EDGES) + 1, np.int64)
        self._longest = 0.0
        self._recent = np.empty(0)
        self._timeline = np.zeros((_MOST_POINTS, 3))
        self._per_point = 1

    def add(self, step: float, wait: float) -> None:
        """One batch: the time spent on the one before it, and then the wait for this one."""
        # Flush first, so that `describe` finds the last batch in the buffer.
        if len(self._buffer) >= 2 * _BUFFERED:
            self._flush()
        self._buffer += step, wait

    def _flush(self) -> None:
        steps, waits = np.reshape(self._buffer, (-1, 2)).T
        self._buffer = []
        self._histogram += np.bincount(np.searchsorted(_EDGES, waits), minlength=len(_EDGES) + 1)
        self._longest = max(self._longest, float(waits.max(initial=0)))
        self._recent = np.concatenate([self._recent, waits])[-_BUFFERED:]
        while self.batches + len(waits) > _MOST_POINTS * self._per_point:
            merged = self._timeline.reshape(-1, 2, 3).sum(axis=1)
            self._timeline = np.concatenate([merged, np.zeros_like(merged)])
            self._per_point *= 2
        points = (self.batches + np.arange(len(waits))) // self._per_point
        for column, values in enumerate((None, steps, waits)):
            self._timeline[:, column] += np.bincount(points, values, _MOST_POINTS)
        self.batches += len(waits)

    def describe(self, trace: Trace, final_wait: float = 0.0) -> None:
        """Fill in the trace. `final_wait` came after the last batch, and counts as part of its
        wait, so that the waits add up to their total."""
        if self._buffer:
            recent = np.concatenate([self._recent, self._buffer[1::2]])[-_BUFFERED:]
            trace.stall_period = stall_period(recent)
            summary = copy.deepcopy(self)
            summary._buffer[-1] += final_wait
            summary._summarize(trace)

    def _summarize(self, trace: Trace) -> None:
        self._flush()
        trace.batches = self.batches
        trace.timeline = self._timeline[self._timeline[:, 0] > 0].tolist()
        shares = np.cumsum(self._histogram) / self.batches
        for percent in (50, 90, 99):
            edge = _EDGES[min(int(np.searchsorted(shares, percent / 100)), len(_EDGES) - 1)]
            trace.wait_percentiles[f"p{percent}"] = min(float(edge), self._longest)
        trace.wait_percentiles["max"] = self._longest


def stall_period(waits: Array) -> int | None:
    """The number of batches from one long wait to the next, if that is mostly the same."""
    ascending = np.sort(waits)
    # Half of all waiting is done in waits at least this long.
    typical = ascending[np.searchsorted(np.cumsum(ascending), ascending.sum() / 2)]
    intervals = np.diff(np.flatnonzero(waits > 0.3 * typical))
    if len(intervals) < 2:
        return None
    periods, counts = np.unique(intervals, return_counts=True)
    period = int(periods[counts.argmax()])
    return period if period > 1 and counts.max() >= 0.6 * len(intervals) else None
