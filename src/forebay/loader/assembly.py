"""Fill a batch, a chunk at a time, and finish it. Several threads fill one batch together."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array
from forebay.errors import ForebayError
from forebay.loader.batch_memory import BatchMemory
from forebay.loader.collate import batch_bytes, collate, emptied, rows_of
from forebay.loader.foreign_recipe import ForeignRecipe
from forebay.loader.output import Output
from forebay.loader.recipe import BadSampleError, Recipe, Worker
from forebay.loader.schedule import Load

_EXAMPLE_TRIES = 100


@dataclass(eq=False)
class Batch:
    number: int
    indices: Array
    reported: Array
    repeated: Array
    """Which rows are there only to pad the step."""
    arrays: list[Array]
    samples: list[Any]
    samples_left: int
    failures: dict[int, Exception] = field(default_factory=dict)
    """By row: a `BadSampleError`, or an error that no setting passes over."""
    value: Any = None

    def kept(self) -> Array:
        rows = np.arange(len(self.indices))
        return np.delete(rows, list(self.failures)) if self.failures else rows


@dataclass(frozen=True, eq=False)
class Chunk:
    """`count` consecutive samples, which lie in one load, one sheet and one batch."""

    count: int
    load: Load
    in_load: int
    sheet: Any
    in_sheet: int
    batch: Batch
    row: int


class Assembler:
    def __init__(
        self, recipe: Recipe, memory: BatchMemory, samples: int, own_collate: Any, output: Output
    ) -> None:
        self.recipe, self.memory, self._samples = recipe, memory, samples
        self._empty: Any = None
        self._own_collate, self._output = own_collate, output

    def begin(self, number: int, count: int) -> Batch:
        arrays = [self.memory.take((count, *slot.shape), slot.dtype) for slot in self.recipe.slots]
        (indices, reported), repeated = np.empty((2, count), np.int64), np.zeros(count, bool)
        return Batch(
            number, indices, reported, repeated, arrays, [] if arrays else [None] * count, count
        )

    def fill(self, chunk: Chunk, worker: Worker, stopped: list[bool]) -> None:
        load, batch, recipe = chunk.load, chunk.batch, self.recipe
        records = load.records(chunk.in_load, chunk.count)
        out = [array[chunk.row : chunk.row + chunk.count] for array in batch.arrays]
        left: Iterable[int] = range(chunk.count)
        if out and not load.failures:
            part = slice(chunk.in_sheet, chunk.in_sheet + chunk.count)
            left = recipe.load_many(chunk.sheet, part, records, out, worker)
        for step in left:
            if stopped[0]:
                return
            row, at = chunk.row + step, chunk.in_sheet + step
            try:
                if problem := load.failure(chunk.in_load + step):
                    raise recipe.bad(int(batch.indices[row]), problem)
                record = None if records is None else records[step]
                if not out:
                    batch.samples[row] = recipe.load(chunk.sheet, at, record, None, worker)
                else:
                    recipe.load(
                        chunk.sheet, at, record, [array[step, ...] for array in out], worker
                    )
            except BadSampleError as failure:
                batch.failures[row] = failure.with_traceback(None)
            except Exception as error:
                index = int(batch.indices[row])
                if not isinstance(error, ForebayError):
                    error.add_note(
                        f"Raised while transforming sample {index}, {recipe.place(index)}."
                    )
                batch.failures[row] = error

    def finish(self, batch: Batch) -> None:
        """Set the batch's value, without the samples that failed. If all did, it has none."""
        samples, arrays, batch.samples, batch.arrays = batch.samples, batch.arrays, [], []
        indices = batch.indices
        if batch.failures:
            kept = batch.kept()
            if not len(kept):
                return
            for array in arrays:
                for row in range(min(batch.failures), len(kept)):
                    array[row] = array[kept[row]]
            indices, arrays = indices[kept], [array[: len(kept)] for array in arrays]
            samples = samples and [samples[row] for row in kept]
        batch.value = self._value(arrays, samples, indices)
        if samples:
            # Half as much again, for the samples that wait to be stacked.
            self.memory.fit(batch_bytes(batch.value) * 3 // 2)
        batch.value = self._output.send(batch.value)

    def _value(self, arrays: list[Array], samples: list[Any], indices: Array) -> Any:
        recipe, own = self.recipe, self._own_collate
        if own and isinstance(recipe, ForeignRecipe):
            return own(self._output.on_host(samples) if str(recipe.plans) else samples)
        value = recipe.complete(arrays or collate(samples, self.memory.take), indices)
        if own:
            return own(self._output.on_host([rows_of(value, row) for row in range(len(indices))]))
        return value

    def empty(self) -> Any:
        """A batch with no samples, for a rank that must still take the step."""
        if self._empty is None:
            arrays: list[Array] = [
                np.empty((0, *slot.shape), slot.dtype) for slot in self.recipe.slots
            ]
            none = np.empty(0, np.int64)
            is_known = arrays and not self._own_collate
            self._empty = self.recipe.complete(arrays, none) if is_known else self._example()
        return self._empty

    def _example(self) -> Any:
        for index in range(min(self._samples, _EXAMPLE_TRIES)):
            try:
                sheet = self.recipe.prepare(indices := np.array([index]), key := derive(0))
                arrays = self.begin(0, 1).arrays
                out = [array[0, ...] for array in arrays] or None
                sample = self.recipe.load(sheet, 0, self.recipe.read(indices, key), out, Worker())
                return emptied(self._value(arrays, [] if arrays else [sample], indices))
            except BadSampleError as failure:
                error = failure.error
        raise error
