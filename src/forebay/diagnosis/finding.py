"""What a diagnosis concludes, and how its sentences write a length of time."""

from dataclasses import dataclass, field

_HEADLINES = {
    "none": "Nothing that forebay measures holds training up.",
    "storage": "The storage is too slow.",
    "cache": "The data does not stay in RAM, so it is read from disk again and again.",
    "swap": "The job is swapping.",
    "cpu": "Preparing the samples takes too long.",
    "transfer": "Moving tensors to or from the device takes too long.",
    "evaluation": "Evaluation takes too much of the run.",
    "checkpoint": "Saving checkpoints takes too much of the run.",
    "input": "The data arrives too slowly, and the measurements do not show why.",
}


@dataclass(frozen=True)
class Finding:
    """A cause of lost time, with its evidence and advice."""

    cause: str
    evidence: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    summary: str = ""
    """A headline that is more exact than the usual one for the cause."""
    lost: float | None = None
    """The share of the run that the cause costs, if that is not the wait for data."""

    @property
    def headline(self) -> str:
        return self.summary or _HEADLINES[self.cause]


def duration(seconds: float) -> str:
    # The limits are where three digits would round up to the next unit.
    if seconds >= 99.95:
        return f"{seconds:,.0f} s"
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1000:.3g} ms" if seconds >= 1e-5 or not seconds else "under 0.01 ms"
