"""Cut a formula's matrix into tiles that fit the budget."""

from dataclasses import dataclass

from forebay._system.sizes import round_up
from forebay.memory.tiles.formula import Formula
from forebay.memory.tiles.matmul import USUAL_ROWS
from forebay.memory.tiles.tiler import Tiler

_FLOAT_BYTES = 4
# Matrix products reach their speed with this many rows, and with columns in whole vectors.
_EFFICIENT_ROWS, _ALIGNED_COLUMNS = 512, 64
# A larger tile is no faster on a CPU, where it would leave the cache between two functions.
_MOST_CPU_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class TileGrid:
    """The ranges of a matrix's tiles, and the bytes that working on one takes."""

    rows: list[slice]
    columns: list[slice]
    nbytes: int


def plan_grid(tiler: Tiler, formula: Formula) -> TileGrid:
    nodes, count = list(formula.node.walk()), formula.node.columns
    # Each value has a gradient, and the function that consumes the tile makes a few more.
    element_bytes = _FLOAT_BYTES * (2 * sum(node.temporaries for node in nodes) + 2)
    column_bytes = sum(node.weight_bytes_a_column for node in nodes)
    most = _MOST_CPU_ELEMENTS if tiler.core.tiers.device.type == "cpu" else tiler.tiles_bytes
    if any(node.needs_whole_rows for node in nodes):
        width, widest = count, max(node.columns for node in nodes)
    else:
        elements = min(tiler.tiles_bytes // element_bytes, most)
        width = elements // min(max(formula.rows, 1), _EFFICIENT_ROWS)
        width = max(min(width, tiler.weight_parts_bytes // max(column_bytes, 1)), 1)
        width = widest = min(round_up(_even_size(count, width), _ALIGNED_COLUMNS), count)
    row_bytes = element_bytes * widest + 2 * column_bytes
    height = max(min(tiler.tiles_bytes // row_bytes, most // widest, formula.rows), 1)
    period = max(node.period for node in nodes)
    if height < period:
        starts = range(0, formula.rows, period)
        rows = [part for at in starts for part in _cut(at, at + period, _even_size(period, height))]
    elif period:
        rows = _cut(0, formula.rows, height // period * period)
    else:
        rows = _cut(0, formula.rows, height - height % USUAL_ROWS or height)
    # A part of a weight, the sum of its gradient, and one tile's share of that.
    return TileGrid(rows, _cut(0, count, width), height * row_bytes + 3 * column_bytes * widest)


def _even_size(count: int, most: int) -> int:
    """Return the size of equal parts, so that the last is not much smaller than the others."""
    return -(-count // -(-count // most))


def _cut(start: int, stop: int, size: int) -> list[slice]:
    return [slice(at, min(at + size, stop)) for at in range(start, stop, size)]
