from dataclasses import dataclass, field

PHASES = ("evaluation", "checkpoint")
OFFLOAD = "transfer"
"""The part of the steps that goes to waiting for a pool."""


@dataclass
class Trace:
    """All that is known of a run. Times are in seconds, from the end of the first batch's wait."""

    source: str
    batches: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    """The wall time, split among `step`, `wait` (if it is known), the `PHASES` and `OFFLOAD`."""
    wait_percentiles: dict[str, float] = field(default_factory=dict)
    stall_period: int | None = None
    timeline: list[list[float]] = field(default_factory=list)
    """For each run of batches: how many, their step time, and their wait."""
    signals: dict[str, float | None] = field(default_factory=dict)
    """What the probes saw over the run. `None` where the system has no such signal."""
    loader: dict[str, float] = field(default_factory=dict)
    """What forebay's own loader measured."""
    memory: list[list[float]] = field(default_factory=list)
    """Samples of the time, the resident bytes, and the bytes that the loader holds."""
    curves: dict[str, list[list[float]]] = field(default_factory=dict)
    """Loss and metrics, as steps and values."""
    notes: list[str] = field(default_factory=list)

    @property
    def wall(self) -> float:
        return sum(self.seconds.values())

    def share(self, part: str) -> float:
        return self.seconds.get(part, 0) / self.wall if self.wall else 0.0

    def signal(self, name: str) -> float:
        """A signal's value, or 0 if it was not measured."""
        return self.signals.get(name) or 0.0

    def rate(self, name: str) -> float:
        """A signal's total for each second that the probes covered."""
        return self.signal(name) / max(self.signal("seconds"), 1e-9)
