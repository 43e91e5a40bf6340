"""Read and add to parts of a pooled tensor, with one block in memory at a time."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from forebay.memory.layouts import Strided
from forebay.memory.weights.deferred import in_blocks
from forebay.memory.weights.storage import Locks, Storage
from forebay.memory.weights.views import StorageView


def read_part(matrix: StorageView, rows: slice, columns: slice, *, sweeps: bool = True) -> Tensor:
    """Return an ordinary copy of some rows and columns, in the matrix's own layout.

    A caller that `sweeps` asks for the adjacent part next.
    """
    storage, place = matrix.stored, matrix.place
    shape = rows.stop - rows.start, columns.stop - columns.start
    is_transposed = _is_transposed(place)
    part = torch.empty(
        shape[::-1] if is_transposed else shape, dtype=place.dtype, device=matrix.device
    )
    part = part.T if is_transposed else part
    if (
        not (is_transposed or matrix.is_contiguous())
        or place.dtype != storage.dtype
        or place.is_neg
    ):
        return part.copy_(matrix.detach()[rows, columns])
    window = _Window(storage, place, rows, columns, part)
    pieces = in_blocks(storage, window.blocks, window.unfinished if sweeps else ())
    for block, values in zip(window.blocks, pieces, strict=True):
        for stored, wanted in window.pairs(block, values):
            wanted.copy_(stored)
    return part


def _is_transposed(place: Strided) -> bool:
    return place.strides == (1, place.shape[0]) and min(place.shape) > 1


class PooledGradient:
    """The gradient of a pooled matrix, which is added up in the pool."""

    def __init__(self, like: StorageView, *, sweeps: bool = True) -> None:
        self._sweeps = sweeps
        rows, columns = shape = like.place.shape
        strides = (1, rows) if _is_transposed(like.place) else (columns, 1)
        self._kind, self._place = type(like), Strided(like.place.dtype, shape, strides, 0)
        weights = like.stored.weights
        self._storage = Storage(weights, rows * columns, like.dtype, "gradients", like.stored)

    def add(self, index: tuple[Any, ...], values: Tensor) -> None:
        window = _Window(self._storage, self._place, index[0], index[1], values)
        for block in window.blocks:
            with self._storage.weights, Locks() as locks:
                comes_again = self._sweeps and block in window.unfinished
                for stored, given in window.pairs(block, self._writable(locks, block, comes_again)):
                    stored.add_(given)

    def _writable(self, locks: Locks, block: int, comes_again: bool = False) -> Tensor:
        is_new = self._storage.blocks[block] is None
        values = locks.block(self._storage, block, writes=True, comes_again=comes_again)
        return values.zero_() if is_new else values

    def result(self) -> Tensor:
        for block, entry in enumerate(self._storage.blocks):
            if entry is None:
                with self._storage.weights, Locks() as locks:
                    self._writable(locks, block)
        return self._kind(self._storage, self._place)


class _Window:
    """Matches an ordinary matrix with some rows and columns of a dense one in a storage."""

    def __init__(
        self, storage: Storage, place: Strided, rows: slice, columns: slice, part: Tensor
    ) -> None:
        width = place.shape[1]
        if _is_transposed(place):
            rows, columns, part, width = columns, rows, part.T, place.shape[0]
        self._storage, self._columns, self._part, self._width = storage, columns, part, width
        self._start, self._stop = (place.offset + row * width for row in (rows.start, rows.stop))
        self.blocks = storage.blocks_in(self._start, self._stop)
        end = place.offset + math.prod(place.shape)
        ends_within = self._stop < min(storage.part(self.blocks[-1]).stop, end)
        self.unfinished = (
            self.blocks if columns.stop < width else self.blocks[-1:] if ends_within else ()
        )
        """The blocks that the adjacent window needs too."""

    def pairs(self, block: int, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield views of a block's values, each with the same elements of the ordinary matrix.

        A block may begin and end within a row, so it has up to three rectangles.
        """
        span, width, columns = self._storage.part(block), self._width, self._columns
        at, stop = max(span.start, self._start), min(span.stop, self._stop)
        while at < stop:
            row, column = divmod(at - self._start, width)
            length = min(width - column, stop - at)
            count = (stop - at) // width if length == width else 1
            left, right = max(column, columns.start), min(column + length, columns.stop)
            if left < right:
                stored = values[at - span.start :][: count * length].view(count, length)
                own = self._part[row : row + count, left - columns.start : right - columns.start]
                yield stored[:, left - column : right - column], own
            at += count * length
