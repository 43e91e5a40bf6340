"""Reports of runs that have ended: from a run folder, our `metrics.jsonl`, or any known log."""

import contextlib
import dataclasses
import json
import math
import re
from pathlib import Path
from typing import Any

from forebay._system.atomic import write_bytes
from forebay._system.sizes import GIB
from forebay.diagnosis import logs
from forebay.diagnosis.report import Report
from forebay.diagnosis.trace import PHASES, Trace
from forebay.errors import DataError

METRICS_NAME, TRACE_NAME, PAGE_NAME = "metrics.jsonl", "trace.json", "report.html"

_VERSION = 1
_LONGEST_LINE = 2000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_EVENT_KINDS = {"train": "training", "eval": "evaluation", "checkpoint": "checkpoint"}
_NOT_METRICS = {
    "event",
    "step",
    "elapsed",
    "samples",
    "batches",
    "seconds",
    "samples_per_s",
    "wait_fraction",
    "baseline",
    "baseline_rmse",
}


def slowest_trace(traces: list[Trace]) -> Trace:
    """Choose the rank that waited longest. The others wait for it in their steps, unseen."""
    slowest = max(range(len(traces)), key=lambda rank: traces[rank].seconds["wait"])
    if len(traces) > 1:
        shares = [trace.share("wait") for trace in traces]
        traces[slowest].notes.append(
            f"Rank {slowest} of {len(traces)} is the slowest, and these are its figures. It "
            f"waits for data {shares[slowest]:.0%} of the time, and the fastest rank waits "
            f"{min(shares):.0%}."
        )
    return traces[slowest]


def store_report(trace: Trace, folder: Path) -> Report:
    """A run that had no steps left to take keeps its earlier report."""
    trace.source = folder.resolve().name
    report = Report(trace)
    if trace.batches or not (folder / PAGE_NAME).exists():
        content = {"version": _VERSION, **dataclasses.asdict(trace)}
        write_bytes(folder / TRACE_NAME, json.dumps(content).encode())
        report.save(folder / PAGE_NAME)
    return report


def read_report(path: Path) -> Report:
    """Read a finished run's trace, which has all signals, or else the times in a log."""
    if path.is_dir() and (saved := path / TRACE_NAME).exists():
        try:
            content = json.loads("\n".join(_lines(saved)))
            if content.pop("version") != _VERSION:
                raise DataError(f"{saved} is from a newer forebay. Upgrade to read it.")
            str(report := Report(Trace(**content)))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise DataError(f"{saved} is damaged. Delete it to use {METRICS_NAME}.") from None
        return report
    path = path / METRICS_NAME if path.is_dir() else path
    lines = [_COLOUR.sub("", line[:_LONGEST_LINE]) for line in _lines(path)]
    trace = metrics_trace(lines) or logs.read_foreign(lines)
    if trace is None or not trace.wall:
        raise DataError(
            f"{path} does not have two training steps, in UTF-8, in a format that forebay knows.\n"
            f"Those are its own {METRICS_NAME}, and the logs of {', '.join(logs.NAMES)}."
        )
    trace.source = f"{path.name} ({trace.source})"
    return Report(trace)


def _lines(path: Path) -> list[str]:
    try:
        if path.stat().st_size > GIB:
            raise DataError(f"{path} is larger than the limit of 1 GiB. Give a part of it.")
        return path.read_text("utf-8-sig", "replace").splitlines()
    except OSError as error:
        raise DataError(f"Could not read {path}: {error.strerror}.") from None


def _events(lines: list[str]) -> list[dict[str, Any]]:
    events = []
    for line in lines:
        # A run that was killed may have left half a line.
        with contextlib.suppress(
            ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError
        ):
            event = json.loads(line) if line.lstrip().startswith("{") else {}
            numbers = {
                k: v for k, v in event.items() if type(v) in (int, float) and math.isfinite(v)
            }
            events.append({**numbers, "event": event["event"], "step": numbers["step"]})
    return events


def metrics_trace(lines: list[str]) -> Trace | None:
    trace = Trace("forebay", seconds=dict.fromkeys(("step", "wait", *PHASES), 0.0))
    step = samples = 0
    for event in _events(lines):
        kind = _EVENT_KINDS.get(str(event["event"]))
        is_timed = event.get("samples_per_s", 0) > 0 and 0 <= event.get("wait_fraction", -1) <= 1
        if kind == "training" and is_timed:
            if event["step"] > step and event.get("samples", 0) > samples:
                seconds = (event["samples"] - samples) / event["samples_per_s"]
                wait = seconds * event["wait_fraction"]
                trace.timeline.append([event["step"] - step, seconds - wait, wait])
            step, samples = event["step"], event.get("samples", 0)
        elif kind in trace.seconds:
            trace.seconds[kind] += event.get("seconds", 0)
        for name in event.keys() - _NOT_METRICS if kind else ():
            trace.curves.setdefault(f"{kind} {name}", []).append([event["step"], event[name]])
    if not trace.timeline:
        return None
    columns = zip(*trace.timeline, strict=True)
    batches, trace.seconds["step"], trace.seconds["wait"] = map(math.fsum, columns)
    trace.batches, trace.timeline = int(batches), logs.coarse_timeline(trace.timeline)
    trace.curves = dict(sorted(trace.curves.items(), reverse=True))
    return trace
