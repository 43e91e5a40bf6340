import dataclasses
import os
import textwrap
from typing import Any

from forebay._system.atomic import write_output
from forebay._system.local_paths import local_path
from forebay._system.sizes import format_size
from forebay._system.terminal import count, plain
from forebay.diagnosis.causes import LEAST_SECONDS, find_cause
from forebay.diagnosis.finding import duration
from forebay.diagnosis.trace import Trace
from forebay.errors import UsageError

_STAGES = ("read", "decode", "transform", "transfer")
_SIGNAL_NAMES = {
    "throttled_seconds": "CPU throttling",
    "disk_bytes": "bytes read",
    "refault_bytes": "refaults",
    "swapped_bytes": "swapped pages",
    "swap_in_bytes": "swap traffic",
}
_PERCENTILE_NAMES = {"p50": "median", "max": "longest"}
_WIDTH = 96


class Report:
    """A diagnosis of why training waits. Print it, or read its attributes.

    Attributes:
        wait_fraction: The fraction of wall time spent waiting for data, after the first batch. It
            is `None` for a log that does not record waits.
        stall_period: The number of batches between periodic long waits, or `None`.
        cause: "none", "storage", "cache", "swap", "cpu", "transfer", "evaluation", "checkpoint" or
            "input".
        evidence: Sentences with the measurements that show the cause.
        advice: Sentences that say what to change.
    """

    def __init__(self, trace: Trace) -> None:
        if not isinstance(trace, Trace):
            raise UsageError("A Report comes from fb.watch(...).report() or Loader.report().")
        self._trace, finding = trace, find_cause(trace)
        self.wait_fraction = trace.share("wait") if "wait" in trace.seconds else None
        self.cause = finding.cause
        is_waiting = self.cause != "none" and finding.lost is None
        self.stall_period = trace.stall_period if is_waiting else None
        self.evidence = finding.evidence + trace.notes + _flat_curves(trace)
        self.advice = finding.advice
        self._summary = finding.headline
        self._speedup = 1 / max(1 - (finding.lost or trace.share("wait")), 1e-3)

    def to_dict(self) -> dict[str, Any]:
        """Return the diagnosis and all measurements, as plain JSON values."""
        names = "wait_fraction", "stall_period", "cause", "evidence", "advice"
        content = dataclasses.asdict(self._trace) | {name: getattr(self, name) for name in names}
        return content | {"speedup": self._speedup, "missing": self._missing()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the report as one self-contained HTML page."""
        from forebay.diagnosis.page import render

        verdict = {"cause": self.cause, "evidence": self.evidence, "advice": self.advice}
        page = render(self._trace, headline=self._headline(), figures=self._figures(), **verdict)
        with write_output(local_path(path, "Report.save")) as file:
            file.write(page.encode(errors="backslashreplace"))

    def _headline(self) -> str:
        if not self._trace.batches:
            return "There is nothing to say yet: a report needs at least two batches."
        if self._trace.wall < LEAST_SECONDS:
            return f"The run is too short to judge: a report needs {duration(LEAST_SECONDS)}."
        text = self._summary
        if self.wait_fraction is not None:
            text += f" Training waits for data {self.wait_fraction:.0%} of the time."
        if self.cause != "none":
            gain = "over 100" if self._speedup > 100 else f"up to {self._speedup:.1f}"
            text += f" The run could be {gain} times faster."
        return text

    def _missing(self) -> list[str]:
        signals = self._trace.signals if self._trace.batches else {}
        return [title for name, title in _SIGNAL_NAMES.items() if signals.get(name, 0) is None]

    def _figures(self) -> dict[str, str]:
        trace, loader = self._trace, self._trace.loader
        parts = (
            f"{part} {trace.share(part):.0%}" for part, seconds in trace.seconds.items() if seconds
        )
        waits = (
            f"{_PERCENTILE_NAMES.get(name, name)} {duration(seconds)}"
            for name, seconds in trace.wait_percentiles.items()
        )
        figures = {
            "Time": f"{count(trace.batches, 'batch', 'batches')} after the first, "
            f"in {duration(trace.wall)}: {', '.join(parts)}",
            "Wait per batch": ", ".join(waits),
            "Stalls": f"every {self.stall_period} batches" if self.stall_period else "",
            "Not measured on this system": ", ".join(self._missing()),
        }
        if loader:
            stages = (f"{stage} {duration(loader[f'{stage}_seconds'])}" for stage in _STAGES)
            figures["Stages"] = f"{', '.join(stages)}, summed over threads"
        if read := loader.get("cached_bytes", 0) + loader.get("uncached_bytes", 0):
            figures["Reads"] = (
                f"{format_size(read)}, {loader['cached_bytes'] / read:.0%} of it in the hot set, "
                "which the loader keeps in RAM"
            )
        return {name: text for name, text in figures.items() if text and trace.batches}

    def __str__(self) -> str:
        lines = [f"Cause: {self.cause}. {self._headline()}"]
        lines += (f"{name}: {text}." for name, text in self._figures().items())
        for title, sentences in (("Evidence:", self.evidence), ("What to do:", self.advice)):
            lines += [title, *(f"- {sentence}" for sentence in sentences)] if sentences else []
        wrapped = (textwrap.fill(line, _WIDTH, subsequent_indent="  ") for line in lines)
        return plain("\n".join(wrapped))

    __repr__ = __str__


def _flat_curves(trace: Trace) -> list[str]:
    return [
        f"The {name} never moved: it was {points[0][1]:g} all {len(points)} times. Check whether "
        "the model always predicts the most common class."
        for name, points in trace.curves.items()
        if name.startswith("evaluation")
        and not ("loss" in name or "rmse" in name)
        and len(points) >= 3
        and len({value for _, value in points}) == 1
        if points[0][1] not in (1, 100)
    ]
