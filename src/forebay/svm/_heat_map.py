from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Rectangle

from forebay._system.arrays import Array
from forebay.svm import _history

_TITLE_INCHES, _MARGIN_INCHES = 4.5, 0.1


def plot(
    scores: Array, powers: tuple[Array, Array], best: tuple[int, int], title: str, path: Path
) -> None:
    """Draw a grid search's scores. `powers` holds log₂ of the gammas (if any) and of the Cs."""
    rows, columns = scores.shape
    width = min(max(2 + 0.55 * columns, _TITLE_INCHES), 16)
    layout = ConstrainedLayoutEngine(w_pad=_MARGIN_INCHES)
    figure = Figure(figsize=(width, min(1.3 + 0.4 * rows, 12)), layout=layout)
    chart, is_error = figure.subplots(), title.endswith("error")
    # The colour scale covers only the best three quarters, to tell good scores apart.
    ranked = np.sort((-scores if is_error else scores)[~np.isnan(scores)])
    shades = np.maximum(-scores if is_error else scores, worst := ranked[len(ranked) // 4])
    shades = (shades - worst) / ((ranked[-1] - worst) or 1)
    chart.imshow(shades, cmap="viridis", vmin=0, vmax=1, origin="lower", aspect="auto")
    for (row, column), score in np.ndenumerate(scores) if max(rows, columns) <= 24 else ():
        colour = "white" if shades[row, column] <= 0.6 else "black"  # A cell of NaN is blank.
        text = f"{score:.3g}" if is_error else f"{score:.1f}"
        chart.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    corner = best[1] - 0.5, best[0] - 0.5
    chart.add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor="red", linewidth=2))
    for axis, values, name in zip((chart.yaxis, chart.xaxis), powers, ("gamma", "C"), strict=True):
        ticks = np.arange(len(values))[:: len(values) // 24 + 1]
        axis.set_ticks(ticks, [f"{power:g}" for power in values[ticks]])
        axis.set_label_text(f"log₂ {name}" if len(values) else "")
    chart.set_title(title)
    _history.save(figure, path)
