"""What LIBSVM's svm-scale does, and its files of ranges."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from forebay._system.arrays import Array
from forebay._system.atomic import write_output
from forebay._system.terminal import some, warn
from forebay.errors import DataError
from forebay.svm._data_file import MOST_INDEX, bad_line, format_rows, numbered_lines, read_data
from forebay.svm._matrix import Csr


@dataclass
class Ranges:
    """The source range of each feature, and the target `limits`, as svm-scale saves them."""

    limits: tuple[float, float]
    columns: Array
    least: Array
    most: Array
    y: list[float] | None
    """The target's lower and upper limit, then its minimum and maximum."""

    def text(self) -> str:
        def line(*numbers: float) -> str:
            return " ".join(f"{number:.17g}" for number in numbers) + "\n"

        lines = ["y\n", line(*self.y[:2]), line(*self.y[2:])] if self.y else []
        lines += ["x\n", line(*self.limits), *map(line, self.columns + 1, self.least, self.most)]
        return "".join(lines)


def _measure(
    y: Array, rows: Csr, limits: tuple[float, float], y_limits: list[float] | None
) -> Ranges:
    columns, codes, counts = np.unique(rows.indices, return_inverse=True, return_counts=True)
    least, most = (np.where(counts < len(rows), 0, start) for start in (np.inf, -np.inf))
    np.minimum.at(least, codes, rows.values)
    np.maximum.at(most, codes, rows.values)
    varies = least < most
    ends = y_limits and [*y_limits, y.min(), y.max()]
    return Ranges(limits, columns[varies], least[varies], most[varies], ends)


def _read(path: Path) -> Ranges:
    sections: dict[str, list[list[float]]] = {}
    with numbered_lines(path, is_saved=True) as lines:
        name = ""
        for number, line in lines:
            if line.lower() in {"x", "y"} - sections.keys():
                sections[name := line.lower()] = []
                continue
            try:
                values = list(map(float, line.split()))
                width = 3 if name == "x" and sections[name] else 2
                is_index = width == 2 or (values[0] % 1 == 0 and 1 <= values[0] <= MOST_INDEX)
                if len(values) != width or not np.isfinite(values).all() or not is_index:
                    raise ValueError
                sections[name].append(values)
            except (KeyError, ValueError):
                raise bad_line(path, number, "it is not part of a file of ranges") from None
    if not sections.get("x") or len(sections.get("y", "..")) != 2:
        raise DataError(f"{path} is not a whole file of ranges. Make one with -s.")
    (lower, upper), *features = sections["x"]
    indices, least, most = np.array(sorted(f for f in features if f[1] != f[2])).reshape(-1, 3).T
    y = [number for line in sections.get("y", []) for number in line] or None
    return Ranges((lower, upper), indices.astype(np.int64) - 1, least, most, y)


def _scaled(
    values: Array, least: Array | float, most: Array | float, lower: float, upper: float
) -> Array:
    with np.errstate(all="ignore"):
        inside = lower + (upper - lower) * (values - least) / (most - least)
    return np.where(values == least, lower, np.where(values == most, upper, inside))


def scale(
    data: Path,
    limits: tuple[float, float],
    y_limits: list[float] | None,
    save: Path | None,
    restore: Path | None,
) -> Iterator[str]:
    """The lines of the scaled data."""
    y, rows, _ = read_data(data)
    measured = _measure(y, rows, limits, y_limits)
    ranges = _read(restore) if restore else measured
    if len(unknown := np.setdiff1d(measured.columns, ranges.columns)):
        warn(
            f"{restore} has no range for feature {some((unknown + 1).tolist())}, so it is left out."
        )
    if save:
        with write_output(save) as file:
            file.write(ranges.text().encode())
    if ends := ranges.y or measured.y:
        y = _scaled(y, ends[2], ends[3], ends[0], ends[1])
    columns = ranges.columns
    zeros = _scaled(np.zeros(len(columns)), ranges.least, ranges.most, *ranges.limits)
    always = np.flatnonzero(zeros)
    for row in range(len(rows)):
        part = slice(rows.indptr[row], rows.indptr[row + 1])
        indices = np.searchsorted(columns, rows.indices[part])
        known = indices < len(columns)
        known[known] = columns[indices[known]] == rows.indices[part][known]
        kept = np.union1d(always, indices[known])
        values = np.zeros(len(kept))
        values[np.searchsorted(kept, indices[known])] = rows.values[part][known]
        values = _scaled(values, ranges.least[kept], ranges.most[kept], *ranges.limits)
        line = Csr(np.array([0, len(kept)]), columns[kept], values, rows.width)
        yield from format_rows(y[row : row + 1, None], line, 1, "{:g}".format)
