"""Tensors that can be read a range of elements at a time: those of files, and what is made of them.

Elements are numbered in row-major order. Casts, views and joins read only what the range needs,
so a tensor that is made of many, such as the merged weights of experts, is never whole in RAM.
"""

import bisect
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from forebay._system.arrays import Bytes
from forebay._system.sizes import MIB
from forebay.memory.layouts import Strided
from forebay.memory.weights.storage import Weights
from forebay.memory.weights.tensor import Pooled, empty_like

PIECE_BYTES = 2 * MIB
_REARRANGED_BLOCKS = 8


class Source(ABC):
    """Values for a weight, which are read only on demand."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    is_sequential = True
    """Whether reading a range takes no more than that range from the files."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    @abstractmethod
    def read_into(self, first: int, out: Tensor) -> None:
        """Fill a vector with the elements from `first` on, converted to its dtype."""

    def read(self, first: int, count: int, dtype: torch.dtype | None = None) -> Tensor:
        self.read_into(first, out := torch.empty(count, dtype=dtype or self.dtype, device="cpu"))
        return out

    def load(self, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(self.shape, dtype=dtype or self.dtype, device="cpu")
        self.read_into(0, tensor.view(-1))
        return tensor

    def has_same_values(self, other: "Source") -> bool:
        is_alike = other.dtype == self.dtype
        dtype = self.dtype if is_alike else torch.float64
        step = PIECE_BYTES // dtype.itemsize
        for first in range(0, self.count, step):
            pair = [
                each.read(first, min(step, self.count - first), dtype) for each in (self, other)
            ]
            if not torch.equal(*(each.view(torch.uint8) if is_alike else each for each in pair)):
                return False
        return True

    def pooled(self, weights: Weights, dtype: torch.dtype | None = None) -> Pooled:
        """If it is sequential, it is read from the files whenever needed, until it is changed."""
        like = torch.empty(self.shape, dtype=dtype or self.dtype, device="meta")
        storage = (tensor := empty_like(like, weights, "weights")).stored

        def read(start: int, out: Bytes) -> None:
            self.read_into(start // like.itemsize, torch.from_numpy(out).view(like.dtype))

        if self.is_sequential:
            storage.read_from(read)
            return tensor
        # Each read of a transposed matrix passes over all of it, so take several blocks at once.
        for lowest in range(0, len(storage.blocks), _REARRANGED_BLOCKS):
            blocks = range(lowest, min(lowest + _REARRANGED_BLOCKS, len(storage.blocks)))
            start, stop = storage.part(blocks[0]).start, storage.part(blocks[-1]).stop
            values = self.read(start, stop - start, like.dtype)
            for block in blocks:
                part = storage.part(block)
                with weights:
                    own = values[part.start - start : part.stop - start]
                    storage.set_block(block, storage.new_entry(block, own))
        return tensor


class Cast(Source):
    """Another source in another dtype."""

    def __init__(self, base: Source, dtype: torch.dtype) -> None:
        self.base, self.dtype, self.shape = base, dtype, base.shape
        self.is_sequential = base.is_sequential

    def read_into(self, first: int, out: Tensor) -> None:
        if out.dtype == self.dtype:
            self.base.read_into(first, out)
        else:
            out.copy_(self.read(first, len(out)))


class View(Source):
    """A strided view of another source."""

    def __init__(self, base: Source, place: Strided) -> None:
        self._base, self._place = base, place
        self.dtype, self.shape = base.dtype, tuple(place.shape)
        self._inner = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        steps = zip(self.shape, place.strides, self._inner, strict=True)
        self._is_contiguous = all(side == 1 or stride == inner for side, stride, inner in steps)
        self.is_sequential = base.is_sequential and self._is_contiguous

    def read_into(self, first: int, out: Tensor) -> None:
        place = self._place
        if self._is_contiguous:
            self._base.read_into(place.offset + first, out)
            return
        while len(out):  # A range of elements is a few boxes. Take the largest that starts here.
            axis, inner = next(
                (axis, inner)
                for axis, inner in enumerate(self._inner)
                if first % inner == 0 and inner <= len(out)
            )
            index = np.unravel_index(first, self.shape)
            count = min(self.shape[axis] - int(index[axis]), len(out) // inner)
            box = out[: count * inner].view(count, *self.shape[axis + 1 :])
            self._read_box(place.offset + int(np.dot(index, place.strides)), box)
            first, out = first + box.numel(), out[box.numel() :]

    def _read_box(self, offset: int, box: Tensor) -> None:
        """Halve the box along its longest stride until its span of the base is small."""
        strides = self._place.strides[-box.ndim :]
        span = 1 + sum((side - 1) * step for side, step in zip(box.shape, strides, strict=True))
        if span * self.dtype.itemsize <= PIECE_BYTES:
            box.copy_(self._base.read(offset, span).as_strided(box.shape, strides))
            return
        axis = max(range(box.ndim), key=lambda axis: strides[axis] * (box.shape[axis] > 1))
        low, high = box.chunk(2, axis)
        self._read_box(offset, low)
        self._read_box(offset + low.shape[axis] * strides[axis], high)


class Joined(Source):
    """Sources that are concatenated or stacked along an axis, to give `like`'s shape and dtype."""

    def __init__(self, parts: Sequence[Source], axis: int, like: Tensor) -> None:
        self.dtype, self.shape = like.dtype, tuple(like.shape)
        self._parts = [part for part in parts if part.count]
        self.is_sequential = all(part.is_sequential for part in parts)
        # Seen as a matrix with a row for each index before the axis, each part is some columns.
        rows = math.prod(self.shape[:axis])
        self._edges = [0, *itertools.accumulate(part.count // rows for part in self._parts)]

    def read_into(self, first: int, out: Tensor) -> None:
        edges, width = self._edges, self._edges[-1]
        while len(out):
            row, column = divmod(first, width)
            rows = min(len(out), PIECE_BYTES // self.dtype.itemsize) // width
            if column == 0 and rows > 1:
                matrix = out[: (done := rows * width)].view(rows, width)
                for part, (left, right) in zip(self._parts, itertools.pairwise(edges), strict=True):
                    values = part.read(row * (right - left), rows * (right - left))
                    matrix[:, left:right] = values.view(rows, -1)
            else:
                number = bisect.bisect_right(edges, column) - 1
                left, right = edges[number : number + 2]
                done = min(right - column, len(out))
                self._parts[number].read_into(row * (right - left) + column - left, out[:done])
            first, out = first + done, out[done:]


class Computed(Source):
    """The result of any other operator, which is computed whole for each read."""

    is_sequential = False

    def __init__(self, compute: Callable[[], Tensor], like: Tensor) -> None:
        self._compute, self.dtype, self.shape = compute, like.dtype, tuple(like.shape)

    def read_into(self, first: int, out: Tensor) -> None:
        out.copy_(self._compute().reshape(-1)[first : first + len(out)])
