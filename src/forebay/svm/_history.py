"""Report the solver's rounds as a progress bar, a log or a plot."""

import codecs
import contextlib
import csv
import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forebay._system.atomic import write_output
from forebay._system.terminal import Progress
from forebay.svm._records import History, Record

_LOGGED = ("gap", "dual", "primal", "hinge_loss")
_MOST_CURVES = 50


def _figures(record: Record) -> str:
    return "  ".join(f"{name.replace('_', ' ')} {record[name]:.6g}" for name in _LOGGED)


@dataclass
class Monitor:
    """The callback after each round. Setting `is_cancelled` stops solvers on other threads.

    The bar shows how far the gap has fallen towards the tolerance, on a logarithmic scale.
    """

    progress: Progress | None
    tolerance: float = 0.0
    is_cancelled: bool = False
    _widest: float = 0.0
    _percent: int = 0

    def __call__(self, record: Record) -> None:
        if self.is_cancelled:
            raise InterruptedError
        if progress := self.progress:
            left = math.log(record["gap"] / self.tolerance) if record["gap"] > self.tolerance else 0
            self._widest = max(self._widest, left)
            percent = int(100 - 100 * left / self._widest) if 0 < self._widest < math.inf else 0
            progress.note = _figures(record)
            progress.advance(max(percent - self._percent, 0))
            self._percent = max(percent, self._percent)
            if record["round"].bit_count() == 1:
                progress.say(f"round {record['round']:,}  {progress.note}")


def write_records(records: Iterable[Record], lines: Iterable[str], path: Path) -> None:
    """Write `records` if the file's name ends in .csv, and otherwise `lines`."""
    with contextlib.ExitStack() as stack:
        text: Any = sys.stdout
        # Standard output may lead to a file, which must not be replaced.
        if str(path) not in ("-", "/dev/stdout"):
            text = codecs.getwriter("utf-8")(stack.enter_context(write_output(path)))
        if path.suffix.lower() == ".csv":
            writer = csv.writer(text, lineterminator="\n")
            for number, record in enumerate(records):
                writer.writerows([record.values()] if number else [record, record.values()])
        else:
            for line in lines:
                text.write(f"{line}\n")


def write_log(histories: Mapping[str, History], path: Path) -> None:
    """Write every round of `histories`, whose keys name the pairs of classes."""
    records = (
        {"pair": name} | record if len(histories) > 1 else record
        for name, history in histories.items()
        for record in history
    )
    lines = (f"{r.get('pair', '')}  round {r['round']}  {_figures(r)}".lstrip() for r in records)
    write_records(records, lines, path)


def plot(histories: Mapping[str, History], tolerance: float, path: Path) -> None:
    """Plot the convergence of the problems that took the most rounds."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 2.6), layout="constrained")
    charts = figure.subplots(1, 3)
    shown = sorted(histories.values(), key=len)[-_MOST_CURVES:]
    for history in shown:
        rounds, gap, dual, primal, loss = (
            [record[name] for record in history] for name in ("round", *_LOGGED)
        )
        style = {"alpha": 1 if len(shown) == 1 else 0.5, "marker": "." if len(rounds) < 30 else ""}
        charts[0].plot(rounds, gap, "C0-", **style)
        charts[1].plot(rounds, primal, "C0-", label="primal", **style)
        charts[1].plot(rounds, [-value for value in dual], "C1-", label="-dual", **style)
        charts[2].plot(rounds, loss, "C0-", **style)
    charts[0].axhline(tolerance, color="grey", linestyle=":")
    charts[0].set_yscale("log")
    if all(record["dual"] < 0 < record["primal"] for history in shown for record in history):
        charts[1].set_yscale("log")
    if shown:
        charts[1].legend(handles=charts[1].lines[:2], frameon=False)
    for chart, title in zip(charts, ("gap", "objectives", "hinge loss"), strict=True):
        chart.set(title=title, xlabel="round")
        chart.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, nbins=5))
        chart.spines[["top", "right"]].set_visible(False)
    save(figure, path)


def save(figure: Any, path: Path) -> None:
    with write_output(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=100)
