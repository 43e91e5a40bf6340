import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from forebay._system import gpu_clock, limits, pools, processes
from forebay._system.options import choice
from forebay.diagnosis.trace import OFFLOAD, PHASES, Trace
from forebay.diagnosis.waits import Waits

_PROBE_SECONDS = 0.5
# A probe holds the GIL for milliseconds, so they thin out to this once the run is long enough.
_SETTLED_SECONDS = 2.0
# However many processes there are, probing takes at most this share of the time.
_PROBE_SHARE = 0.005
_MOST_MEMORY_POINTS = 256
_TOTALS = (
    "cpu_seconds",
    "idle_cpu_seconds",
    "queued_seconds",
    "throttled_seconds",
    "disk_bytes",
    "requested_bytes",
    "refault_bytes",
    "major_faults",
    "swap_in_bytes",
)
_LEVELS = ("swapped_bytes", "processes")


class Recorder:
    """Times a training loop's steps and waits, for `fb.watch` and `Loader`.

    `measures` gives the loader's running totals, if it is forebay's own.
    """

    def __init__(self, measures: Callable[[], dict[str, float]] = dict) -> None:
        self.started: float | None = None
        self.waited = 0.0
        self._measures = measures
        self._at_start: dict[str, float] = {}
        self._in_epoch = self._epoch_batches = 0
        self._waits = Waits()
        self._phases = dict.fromkeys(PHASES, 0.0)
        self._offloaded = 0.0
        self._steps_before = weakref.WeakKeyDictionary(
            {pool: pool._steps for pool in pools.training}
        )
        self._given = self._ended = self._next_probe = self._aside = 0.0
        # The wait for an epoch's end has no batch of its own, so it joins the next batch's wait.
        self._carried = 0.0
        self._queued: dict[int, float] = {}
        self._first: dict[str, float] = {}
        self._latest: dict[str, float] = {}
        self._memory: list[list[float]] = []
        self._interval = _PROBE_SECONDS
        self._asked: Any = None
        self._in_flight: deque[tuple[float, float, float, Any, Any]] = deque()

    def asking(self) -> float:
        """Note that a batch is asked for. Returns the time."""
        self._asked = gpu_clock.mark()
        return time.perf_counter()

    def _count(self, step: float, wait: float, carried: float) -> None:
        self.waited += wait
        self._waits.add(step, wait + carried)

    def _settle(self, *, all_of_them: bool) -> None:
        """Count the waits whose CUDA events are done. The host runs ahead of the GPU, so only the
        part of a wait in which the GPU was idle counts."""
        while self._in_flight and (all_of_them or self._in_flight[0][-1].query()):
            step, wait, carried, asked, given = self._in_flight.popleft()
            given.synchronize()
            is_one_device = asked.device == given.device
            idle = min(asked.elapsed_time(given) / 1000, wait) if is_one_device else wait
            self._count(step + wait - idle, idle, carried)

    def batch(self, asked: float, given: float) -> bool:
        """Note a batch, by `time.perf_counter`. Returns whether the probes were read too."""
        if self.started is None:
            self.started, self._at_start = given, self._measures()
            self._offloaded = pools.waited_seconds
        else:
            step = max(asked - self._given - self._aside, 0)
            if (offloaded := pools.waited_seconds - self._offloaded) > 0:
                self._offloaded += offloaded
                self._phases[OFFLOAD] = self._phases.get(OFFLOAD, 0) + min(offloaded, step)
            times, self._carried = (step, given - asked, self._carried), 0.0
            if self._asked is None:
                self._count(*times)
            else:
                self._in_flight.append((*times, self._asked, gpu_clock.mark()))
                self._settle(all_of_them=False)
        self._given = self._ended = given
        self._aside = 0.0
        self._in_epoch += 1
        if given < self._next_probe:
            return False
        self._probe(given)
        return True

    def end_of_epoch(self, asked: float, told: float) -> None:
        self._epoch_batches, self._in_epoch = self._in_epoch, 0
        if self.started is not None:
            self.waited += told - asked
            self._aside += told - asked
            self._carried += told - asked
            self._ended = told
            self._catch_up(told)

    def _catch_up(self, now: float) -> None:
        """Probe, unless that would add little to the totals: short epochs must not each pay."""
        assert self.started is not None
        covered = self._latest["seconds"]
        if now - self.started - covered > max(self._interval / 5, covered / 4):
            self._probe(now)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        choice("A phase", name, PHASES)
        begun, counted = time.perf_counter(), self._counted()
        try:
            yield
        finally:
            if self.started is not None:
                self._ended = time.perf_counter()
                # Waits and other phases inside this one keep their own time.
                seconds = self._ended - max(begun, self.started) - (self._counted() - counted)
                self._phases[name] += seconds
                self._aside += seconds

    def _counted(self) -> float:
        return self.waited + sum(self._phases.values())

    def _probe(self, now: float) -> None:
        assert self.started is not None
        begun, totals = time.thread_time(), processes.counters()
        if (queued := processes.queued_seconds()) is not None:
            # Each thread has its own counter, and another thread may run the next epoch.
            thread = threading.get_native_id()
            added = queued - self._queued.get(thread, queued)
            totals["queued_seconds"] = self._latest.get("queued_seconds", 0) + added
            self._queued = {thread: queued}
        # A worker that has ended but is not yet reaped makes a total dip for a moment.
        self._latest = {
            name: max(value, self._latest.get(name, 0)) for name, value in totals.items()
        }
        self._latest["seconds"] = now - self.started
        self._first = self._first or self._latest
        loader_bytes = self._measures().get("held_bytes", 0)
        self._memory.append([now - self.started, totals.get("resident_bytes", 0), loader_bytes])
        if len(self._memory) > _MOST_MEMORY_POINTS:
            self._memory = self._memory[::2]
            self._interval *= 2
        interval = max(self._interval, min((now - self.started) / 4, _SETTLED_SECONDS))
        self._next_probe = now + max(interval, (time.thread_time() - begun) / _PROBE_SHARE)

    @property
    def wall(self) -> float:
        return 0.0 if self.started is None else self._ended - self.started

    def trace(self, source: str) -> Trace:
        self._settle(all_of_them=True)
        # A loop that was left early had no last probe. A late one would measure something else.
        if (now := time.perf_counter()) - self._ended < self.wall / 10:
            self._catch_up(now)
        trace = Trace(source, memory=list(self._memory))
        self._waits.describe(trace, self._carried)
        aside = {"wait": self.waited, **self._phases}
        trace.seconds = {"step": max(self.wall - sum(aside.values()), 0), **aside}
        trace.loader = {
            name: value - self._at_start.get(name, 0) if name.endswith("_seconds") else value
            for name, value in self._measures().items()
        }
        first, latest = self._first, self._latest
        for name in ("seconds", *_TOTALS):
            is_known = name in first and name in latest
            trace.signals[name] = latest[name] - first[name] if is_known else None
        trace.signals |= {name: latest.get(name) for name in _LEVELS}
        trace.signals["epoch_batches"] = self._epoch_batches
        trace.signals |= {"cpu_limit": limits.cpu_limit(), "memory_limit": limits.memory_limit()}
        trace.signals["ranks_sharing_cpus"] = limits.ranks_sharing_cpus()
        stepped = (pool for pool in pools.training if pool._steps > self._steps_before.get(pool, 0))
        trace.notes += [pool._summary() for pool in stepped]
        return trace
