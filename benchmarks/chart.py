"""Draw docs/figures.png from the README's table of speed-ups."""

import re
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]

if __name__ == "__main__":
    text = (ROOT / "README.md").read_text().replace("`", "")
    rows = re.findall(r"^\| (.*) \| (.*) \| ([\d.]+)× \|$", text, re.MULTILINE)
    figure = Figure(figsize=(8, 0.45 * len(rows) + 0.6), layout="constrained")
    axes = figure.subplots()
    names = [f"{job}\nagainst {peer}" for job, peer, _ in rows]
    bars = axes.barh(names, [float(ratio) for *_, ratio in rows], color="#2a6f97")
    axes.bar_label(bars, [f"{ratio}×" for *_, ratio in rows], padding=4)
    axes.axvline(1, color="white", linestyle=":")
    axes.invert_yaxis()
    axes.set_xlabel("forebay's speed over the peer's, on two cores")
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(ROOT / "docs/figures.png", dpi=110)
