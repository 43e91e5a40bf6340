import base64
import io
from collections.abc import Callable
from importlib import resources

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from forebay.diagnosis.finding import duration
from forebay.diagnosis.trace import OFFLOAD, Trace

_COLOURS = {
    "step": "#2b7a9b",
    "wait": "#e07b39",
    "evaluation": "#7b62a8",
    "checkpoint": "#8a8f98",
    OFFLOAD: "#b5484d",
}
_MOST_CURVE_POINTS = 1000


def _chart(draw: Callable[[Axes], None], x: str, y: str) -> str:
    figure = Figure(figsize=(5.2, 2.5), layout="constrained")
    axes = figure.subplots()
    draw(axes)
    axes.set(xlabel=x, ylabel=y)
    low, high = min(axes.dataLim.y0, 0), max(axes.dataLim.y1, axes.get_ylim()[1], 0)
    axes.set_ylim(1.05 * low, high + (0.05 * (high - low) or 1))
    # An automatic count would follow the layout, and longer labels would then be cut off.
    axes.locator_params("y", nbins=5)
    if x != "seconds":
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _timeline_charts(trace: Trace) -> dict[str, str]:
    counts, steps, waits = np.transpose(trace.timeline)
    edges = np.concatenate([[0], np.cumsum(counts)])

    def timeline(axes: Axes) -> None:
        for name, seconds in (("wait", steps + waits), ("step", steps)):
            axes.stairs(1000 * seconds / counts, edges, fill=True, color=_COLOURS[name], label=name)

    def throughput(axes: Axes) -> None:
        rates = counts / np.maximum(steps + waits, 1e-9)
        axes.stairs(rates, edges, baseline=None, color=_COLOURS["step"])

    return {
        "Steps and waits": _chart(timeline, "batch", "ms per batch"),
        "Throughput": _chart(throughput, "batch", "batches per second"),
    }


def _memory_chart(trace: Trace) -> str:
    seconds, resident, loader_bytes = np.transpose(trace.memory)
    limit = trace.loader.get("budget_bytes") or trace.signals.get("memory_limit") or 0

    def draw(axes: Axes) -> None:
        axes.plot(seconds, resident / 1e6, color=_COLOURS["checkpoint"], label="all processes")
        if trace.loader:
            axes.plot(seconds, loader_bytes / 1e6, color=_COLOURS["step"], label="loader")
        if limit < 4 * resident.max():  # One that is far off would flatten the curves.
            name = "budget" if trace.loader else "limit"
            axes.axhline(limit / 1e6, ls="--", color=_COLOURS["wait"], label=name)

    return _chart(draw, "seconds", "MB")


def _curve_chart(points: list[list[float]]) -> str:
    steps, values = np.transpose(points[:: -(-len(points) // _MOST_CURVE_POINTS)])

    def draw(axes: Axes) -> None:
        axes.plot(steps, values, color=_COLOURS["step"], marker="." if len(steps) < 60 else "")

    return _chart(draw, "step", "")


def render(trace: Trace, figures: dict[str, str], **verdict: object) -> str:
    """Return one HTML page, with inline charts. The template escapes the text in `verdict`."""
    charts = _timeline_charts(trace) if trace.timeline else {}
    if len(trace.memory) > 1:
        charts["Memory"] = _memory_chart(trace)
    for name, points in trace.curves.items():
        title = name.replace("_", " ").capitalize()
        if len(points) > 1:
            charts[title] = _curve_chart(points)
        elif points:
            figures = figures | {title: f"{points[0][1]:.4g} at step {points[0][0]:,.0f}"}
    parts = [
        {
            "name": part,
            "share": trace.share(part),
            "time": duration(seconds),
            "colour": _COLOURS[part],
        }
        for part, seconds in trace.seconds.items()
        if seconds and part in _COLOURS
    ]
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True).render(  # type: ignore[no-any-return]
        source=trace.source, parts=parts, charts=charts, figures=figures, **verdict
    )
