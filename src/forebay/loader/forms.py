"""The form of a batch: which arrays it has, and where its samples lie in them.

The form may differ from batch to batch. Memory is planned for the largest, and every batch takes
blocks of that size, so any free block fits the next batch and none is mapped or pinned again.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from forebay._system.arrays import Array
from forebay.loader.collate import rows_of
from forebay.loader.sampling.batching import BatchSampler
from forebay.loader.sampling.grouped_batches import Placed


@dataclass(frozen=True)
class FixedShape:
    """The shape and dtype of an array or of each of its rows, known before any sample is read."""

    shape: tuple[int, ...]
    dtype: type

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class ComingBatch(NamedTuple):
    """What is known about a batch before it is read."""

    count: int  # type: ignore[assignment]
    look_up: Callable[[], Array]
    """Returns the samples' indices in the store."""
    steps: BatchSampler | None = None
    """`None` for the example from which an empty batch is made."""
    numbers: range = range(1)
    """The steps that are made as this one batch."""
    placed: Placed | None = None
    """Its samples, if they are grouped by size and were looked up together."""


class BatchForm(Protocol):
    """The arrays of one batch, which may hold several steps."""

    def arrays(self) -> Sequence[FixedShape]: ...

    def of_chunk(self, arrays: list[Array], samples: slice) -> list[Array]:
        """The parts of the arrays that a chunk of samples is written to."""

    def finish(self, arrays: list[Array], kept: Array | None) -> list[Array]:
        """The arrays for `Producer.batch`. If some samples failed, `kept` lists the others."""

    def cut(self, value: Any, ends: list[int]) -> list[Any]:
        """Each step's batch, or `None` if it has no sample. `ends` count the kept samples."""


@runtime_checkable
class VaryingProducer(Protocol):
    """A producer whose batches differ in form. Its `shapes` are the largest."""

    def form(self, batch: ComingBatch) -> BatchForm: ...


@dataclass(frozen=True)
class Stacked:
    """The usual form: each array has a row for each sample."""

    count: int
    shapes: Sequence[FixedShape]

    def arrays(self) -> list[FixedShape]:
        return [FixedShape((self.count, *row.shape), row.dtype) for row in self.shapes]

    def of_chunk(self, arrays: list[Array], samples: slice) -> list[Array]:
        return [array[samples] for array in arrays]

    def finish(self, arrays: list[Array], kept: Array | None) -> list[Array]:
        if kept is None:
            return arrays
        for array in arrays:
            for row in np.flatnonzero(kept != np.arange(len(kept))):
                array[row] = array[kept[row]]
        return [array[: len(kept)] for array in arrays]

    def cut(self, value: Any, ends: list[int]) -> list[Any]:
        if len(ends) == 1:
            return [value]
        edges = itertools.pairwise([0, *ends])
        return [rows_of(value, slice(a, b)) if b > a else None for a, b in edges]
