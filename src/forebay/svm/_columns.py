"""Points stored as the columns of a kernel matrix, in the layout that `InputSpace` chose.

A layout can `write` the rows of a batch against its points, or `add` a weighted sum of them to `f`.
Both fill whole panels, so lines and `f` have `padded(count)` entries.
"""

import math
from collections.abc import Iterator

import numpy as np

from forebay._system.arrays import Array, allocate
from forebay._system.sizes import MIB, round_up
from forebay.svm import _dense, _differences, _matrix, _rounded, _rows
from forebay.svm._matrix import Csr
from forebay.svm._points import LINEAR, InputSpace, PointSet, RowSet
from forebay.svm._rows import PANEL
from forebay.svm._threads import Threads

_PRODUCT_TILE, _PRODUCT_ROWS = 512, 512
_SLAB_BYTES = 24 << 10


def padded(count: int) -> int:
    return round_up(max(count, 1), PANEL)


def aligned(shape: tuple[int, ...], dtype: type) -> Array:
    """Allocate zeros that start on a cache line, so that no SIMD vector straddles two lines."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    is_large = nbytes > 4 * MIB
    raw = allocate(round_up(nbytes, 2 * MIB)) if is_large else np.zeros(nbytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def scratch_bytes(space: InputSpace, points: int, itemsize: int) -> int:
    """Return one thread's scratch memory for computing rows against this many points."""
    if space.method != "product":
        return 0 if space.method == "panels" else MIB * itemsize // 4
    # A tile of products is still held while the next one is computed.
    return 2 * _PRODUCT_ROWS * min(padded(points), _PRODUCT_TILE) * itemsize


def part_of(batch: RowSet, start: int, stop: int) -> RowSet:
    if batch.indptr is None:
        return RowSet(None, None, batch.values[start:stop], batch.offsets[start:stop])
    return batch._replace(indptr=batch.indptr[start : stop + 1], offsets=batch.offsets[start:stop])


class Columns:
    """Computes kernel rows against `chosen` points. `rough` allows 16-bit products (`_rounded`)."""

    def __init__(
        self, points: PointSet, chosen: Array, dtype: type, threads: Threads, *, rough: bool = False
    ) -> None:
        self._space = space = points.space
        self._dtype, self._threads, self.size = dtype, threads, padded(len(chosen))
        self._form = space.kernel.kind, space.kernel.degree
        self._offsets = aligned((self.size,), dtype)
        self._rounded: list[tuple[Array, Array]] = []
        if space.method == "precomputed":
            self._gram, self._chosen, self._stored = points.matrix, chosen, points.stored
        elif space.method == "index":
            batch = points.take(chosen, dtype)
            self._offsets[: len(chosen)] = batch.offsets
            self._index = _rows.invert(tuple(batch), space.width, space.kernel.scale, self.size)
        elif space.method == "differences":
            self._sparse = tuple(points.take(chosen, dtype))
        elif rough:
            self._round(points, chosen)
        else:
            self._lay_out(points, chosen)

    def _round(self, points: PointSet, chosen: Array) -> None:
        for start in range(0, len(chosen), _PRODUCT_TILE):
            part = chosen[start : start + _PRODUCT_TILE]
            values: Array = np.zeros((padded(len(part)), self._space.width), self._dtype)
            for rows in _matrix.tiles(len(part), points.tile):
                _, _, values[rows], self._offsets[start + rows] = points.take(
                    part[rows], self._dtype
                )
            self._rounded.append(_rounded.lay_out(values))

    def _lay_out(self, points: PointSet, chosen: Array) -> None:
        space, step = self._space, padded(points.tile)
        is_panels = space.method == "panels"
        panels = self.size // PANEL, space.width * PANEL
        shape = panels if is_panels else _dense.shape_for(self.size, space.width, self._dtype)
        self._laid = aligned(shape, self._dtype)
        for start in range(0, len(chosen), step):
            batch = points.take(chosen[start : start + step], self._dtype)
            part = slice(start, start + len(batch.offsets))
            self._offsets[part] = batch.offsets
            if is_panels:
                _rows.fill_panels(tuple(batch), space.kernel.scale, self._laid[start // PANEL :])
            else:
                _dense.fill(batch.values, self._laid, start)

    def _cycles(self, rows: int) -> float:
        return rows * self.size * self._space.cycles

    def write(self, batch: RowSet, out: Array, slots: Array) -> None:
        """Write the kernel row of the batch's point r to `out[slots[r]]`."""
        run, cycles, method = self._threads.run, self._cycles(len(slots)), self._space.method
        common = self._offsets, tuple(batch), self._form, out, slots
        if method == "panels" and self._laid[0].nbytes > 2 * _SLAB_BYTES:
            slab = _SLAB_BYTES // (PANEL * self._laid.itemsize)
            starts = _rows.slab_starts(tuple(batch), self._space.width, slab)
            run(_rows.wide_panel_rows, len(self._laid), cycles, starts, self._laid, *common)
        elif method == "panels":
            run(_rows.panel_rows, len(self._laid), cycles, self._laid, *common)
        elif method == "index":
            run(_rows.index_rows, len(slots), cycles, self._index, *common)
        elif method == "differences":
            operands = self._sparse, float(self._space.kernel.gamma), tuple(batch), out, slots
            run(_differences.rbf_rows, len(slots), cycles, *operands)
        elif method == "product":
            run(self._products, -(-self.size // _PRODUCT_TILE), cycles, batch, out, slots)
        elif self._stored is not None:
            arguments = self._stored, self._space.decay, batch.values, self._chosen, out, slots
            run(_rows.gram_rows, len(slots), cycles, *arguments)
        else:
            # The batch names columns of the matrix, and the points are its rows.
            step = max(MIB // (8 * self._gram.shape[1]), 1)
            for start in range(0, len(self._chosen), step):
                rows = _matrix.take(self._gram, self._chosen[start : start + step])
                assert not isinstance(rows, Csr)
                out[slots, start : start + len(rows)] = rows[:, batch.values].T

    def _tiles(self, first: int, last: int, batch: RowSet) -> Iterator[tuple[slice, int, Array]]:
        """Yield a slice of the batch, the first point of a tile, and their dot products."""
        for row in range(0, len(batch.values), _PRODUCT_ROWS):
            values = batch.values[rows := slice(row, row + _PRODUCT_ROWS)]
            integers = _rounded.rounded(values) if self._rounded else None
            for number in range(first, last):
                start = number * _PRODUCT_TILE
                if integers:
                    products = _rounded.products(integers, self._rounded[number])[: len(values)]
                else:
                    products = _dense.products(values, self._laid, start, _PRODUCT_TILE)
                yield rows, start, products

    def _products(self, first: int, last: int, batch: RowSet, out: Array, slots: Array) -> None:
        for rows, start, tile in self._tiles(first, last, batch):
            terms = self._offsets, batch.offsets[rows], self._form
            _rows.from_products(tile, self._space.kernel.scale, *terms, out, slots[rows], start)

    def _product_sums(self, first: int, last: int, batch: RowSet, weights: Array, f: Array) -> None:
        for rows, start, tile in self._tiles(first, last, batch):
            terms = self._offsets[start:], batch.offsets[rows], self._form
            lines = np.arange(len(tile))
            _rows.from_products(tile, self._space.kernel.scale, *terms, tile, lines, 0)
            _rows.add_rows(0, tile.shape[1] // PANEL, tile, lines, weights[rows], f[start:])

    def add(self, batch: RowSet, weights: Array, f: Array) -> None:
        if self._form[0] == LINEAR:
            batch, weights = self._combined(batch, weights), np.ones(1)
        run, cycles = self._threads.run, self._cycles(len(weights))
        if self._space.method == "panels":
            operands: tuple[object, ...] = tuple(batch), self._form, weights.astype(self._dtype), f
            run(_rows.panel_sums, len(self._laid), cycles, self._laid, self._offsets, *operands)
        elif self._space.method == "product":
            run(self._product_sums, -(-self.size // _PRODUCT_TILE), cycles, batch, weights, f)
        else:
            step = min(max(MIB // (4 * self.size), 8), len(weights))
            lines = aligned((step, self.size), self._dtype)
            for start in range(0, len(weights), step):
                slots = np.arange(min(step, len(weights) - start))
                self.write(part_of(batch, start, start + step), lines, slots)
                add_stored(lines, slots, weights[start : start + step], f, self._threads)

    def _combined(self, batch: RowSet, weights: Array) -> RowSet:
        """With a linear kernel, a weighted sum of rows is the row of one point."""
        zero: Array = np.zeros(1, self._dtype)
        if batch.indptr is None or batch.indices is None:
            return RowSet(None, None, (weights @ batch.values)[None].astype(self._dtype), zero)
        total = np.bincount(batch.indices, batch.values * np.repeat(weights, np.diff(batch.indptr)))
        used = np.flatnonzero(total).astype(np.int32)
        return RowSet(np.array([0, len(used)]), used, total[used].astype(self._dtype), zero)


def add_stored(lines: Array, slots: Array, weights: Array, f: Array, threads: Threads) -> None:
    size = lines.shape[1]
    threads.run(_rows.add_rows, size // PANEL, len(slots) * size, lines, slots, weights, f)


class Tiled:
    """`Columns` within `memory`. Tiles that do not fit are laid out again on every call."""

    def __init__(
        self,
        points: PointSet,
        chosen: Array,
        dtype: type,
        threads: Threads,
        memory: float,
        rough: bool = False,
    ) -> None:
        self._arguments, self._chosen = (points, dtype, threads), chosen
        fitting = int(memory / points.space.layout_bytes(np.dtype(dtype).itemsize))
        self._tile = max(fitting // 4 // PANEL, 1) * PANEL
        self._kept = len(chosen) if fitting >= len(chosen) else 2 * self._tile
        self.fits = self._kept >= len(chosen)
        self.first = Columns(points, chosen[: self._kept], dtype, threads, rough=rough)

    def add(self, batch: RowSet, weights: Array, f: Array) -> None:
        self.first.add(batch, weights, f)
        points, dtype, threads = self._arguments
        for start in range(self._kept, len(self._chosen), self._tile):
            tile = Columns(points, self._chosen[start : start + self._tile], dtype, threads)
            tile.add(batch, weights, f[start:])
            del tile
