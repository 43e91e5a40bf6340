"""Read traces from the logs of other trainers. Lines of any other shape are ignored."""

import itertools
import math
import re
import statistics
from dataclasses import dataclass

from forebay._system.terminal import count
from forebay.diagnosis.finding import duration
from forebay.diagnosis.trace import Trace
from forebay.diagnosis.waits import Waits

_NUMBER = r"\d{1,12}(?:\.\d+)?(?:e[-+]?\d{1,2})?"


def _pattern(text: str) -> re.Pattern[str]:
    """`<name>` is a number, a space is any white space or none, and `...` is any text."""
    text = re.sub(r"<(\w+)>", lambda name: rf"(?P<{name[1]}>{_NUMBER})", text)
    return re.compile(text.replace(" ", r"\s*").replace("...", ".{0,300}?"), re.IGNORECASE)


@dataclass(frozen=True)
class _Format:
    """The patterns of one trainer's log."""

    name: str
    line: re.Pattern[str]
    loss: re.Pattern[str]
    time_includes_wait: bool = True
    shows_means: bool = False
    """Whether a line's figures are means over the batches since the line before."""


_FORMATS = (
    _Format(
        "imagenet-multiGPU.torch",
        _pattern(r"Epoch: \[<epoch>\] \[ <step>/\d+\] Time <time>\s...DataLoadingTime <wait>"),
        _pattern("Err <loss>"),
        time_includes_wait=False,
    ),
    _Format(
        "PyTorch's ImageNet example",
        _pattern(
            r"Epoch: \[<epoch>\] \[ <step>/\d+\] Time <time> \( <mean_time>\) "
            r"Data <wait> \( <mean_wait>\)"
        ),
        _pattern("Loss <loss>"),
    ),
    _Format(
        "timm",
        _pattern(
            r"Train: <epoch> \[ <step>/...Time: <time>s,...\(<mean_time>s,..."
            r"Data: <wait> \(<mean_wait>\)"
        ),
        _pattern("Loss: <loss>"),
    ),
    _Format(
        "MMEngine",
        _pattern(
            r"(?:Epoch|Iter)\(train\) (?:\[<epoch>\])? \[ <step>/..."
            r"\stime: <time> data_time: <wait>"
        ),
        _pattern(r"\sloss: <loss>"),
        shows_means=True,
    ),
)
_RUN = _pattern("Run: <time> sec; Steps: <step>; Duration: <elapsed> sec")
_EVALUATION = _pattern(r"Global steps: <step>; Evaluation metric: <metric>")
_TENSORFX_LOSS = _pattern("Global steps: <step>;...Loss: <loss>")

NAMES = [*(known.name for known in _FORMATS), "TensorFX"]

Row = dict[str, float]


def _rows(
    pattern: re.Pattern[str], lines: list[str], extra: re.Pattern[str] | None = None
) -> list[Row]:
    rows = []
    for line in lines:
        if match := pattern.search(line):
            more = extra and extra.search(line)
            values = match.groupdict("0") | (more.groupdict() if more else {})
            rows.append({name: float(value) for name, value in values.items()})
    return rows


def read_foreign(lines: list[str]) -> Trace | None:
    """Read a trace in the format that matches the most lines, if at least two match."""
    matched = [(known, _rows(known.line, lines, known.loss)) for known in _FORMATS]
    known, rows = max(matched, key=lambda pair: len(pair[1]))
    if len(runs := _rows(_RUN, lines)) > len(rows):
        return _from_tensorfx(runs, lines) if len(runs) >= 2 else None
    return _from_steps(known, rows) if len(rows) >= 2 else None


def _intervals(known: _Format, rows: list[Row]) -> list[tuple[int, float, float, Row]]:
    """From each line to the next: the batches, their time, their wait, and the later line."""
    # Some trainers number a batch from 0, and others count the batches done.
    counted = int(any(row["step"] == 0 for row in rows))
    intervals, before = [], rows[0]
    for row in rows:
        if (row["epoch"], row["step"]) <= (before["epoch"], before["step"]):
            continue  # Another rank's line, or a restart.
        done = row["step"] + counted
        had = before["step"] + counted if row["epoch"] == before["epoch"] else 0
        batches = done - had if known.shows_means or "mean_time" in row else 1
        time, wait = row["time"] * batches, row["wait"] * batches
        if "mean_time" in row and batches > 1:
            # Such lines show one batch in many. The epoch's running means cover them all.
            time, wait = (
                row[mean] * done - before[mean] * had for mean in ("mean_time", "mean_wait")
            )
        if batches >= 1:
            intervals.append((int(batches), time, wait, row))
        before = row
    return intervals


def _from_steps(known: _Format, rows: list[Row]) -> Trace | None:
    if not (intervals := _intervals(known, rows)):
        return None
    trace, waits = Trace(known.name), Waits()
    spans = [
        (batches, time - wait if known.time_includes_wait else time, wait)
        for batches, time, wait, _ in intervals
    ]
    counts, step_times, wait_times = zip(*spans, strict=True)
    trace.seconds = {"step": max(math.fsum(step_times), 0), "wait": max(math.fsum(wait_times), 0)}
    if set(counts) == {1}:
        for _, step, wait in spans:
            waits.add(max(step, 0), wait)
        waits.describe(trace)
    else:
        trace.batches = sum(counts)
        trace.timeline = coarse_timeline(
            [[batches, max(step, 0), max(wait, 0)] for batches, step, wait in spans]
        )
        trace.notes.append("The log does not show every batch, so a regular stall cannot be seen.")
    steps = itertools.accumulate(counts)
    trace.curves["training loss"] = [
        [step, row["loss"]]
        for step, (*_, row) in zip(steps, intervals, strict=True)
        if "loss" in row
    ]
    return trace


def coarse_timeline(spans: list[list[float]], most: int = 256) -> list[list[float]]:
    group = -(-len(spans) // most) or 1
    return [
        list(map(math.fsum, zip(*spans[at : at + group], strict=True)))
        for at in range(0, len(spans), group)
    ]


def _from_tensorfx(runs: list[Row], lines: list[str]) -> Trace | None:
    """TensorFX times single steps and the whole run. The gap is evaluation, if there is any."""
    steps, wall = (runs[-1][name] - runs[0][name] for name in ("step", "elapsed"))
    if steps <= 0 or wall <= 0:
        return None
    step_time = statistics.fmean(run["time"] for run in runs)
    evaluations = _rows(_EVALUATION, lines)
    stepping = min(steps * step_time, wall)
    gap = "evaluation" if evaluations else "wait"
    trace = Trace("TensorFX", int(steps), {"step": stepping, gap: wall - stepping})
    trace.notes.append(
        f"A step takes {duration(step_time)}, but {count(int(steps), 'step')} "
        f"took {duration(wall)}, "
        f"which is {duration(wall / steps)} each. The log does not time waits for data."
    )
    gaps = [after["step"] - before["step"] for before, after in itertools.pairwise(evaluations)]
    if gaps:
        period = int(statistics.median_low(gaps))
        trace.notes.append(f"There is an evaluation every {count(period, 'step')}.")
    trace.curves = {
        "evaluation metric": [[row["step"], row["metric"]] for row in evaluations],
        "training loss": [[row["step"], row["loss"]] for row in _rows(_TENSORFX_LOSS, lines)],
    }
    return trace
