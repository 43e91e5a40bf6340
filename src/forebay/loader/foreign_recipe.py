"""Any map-style data set: call it on threads, and transform the first item of each sample."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.skipping import bad_sample
from forebay.loader.recipe import BadSampleError, Records, Slot, Worker
from forebay.media.images import BadMediaError
from forebay.transforms._custom import channels_first
from forebay.transforms._plan import Plan


class ForeignRecipe:
    slot: Slot | None = None
    runs_user_code = True

    def __init__(self, dataset: Any, plan: Plan) -> None:
        self._dataset, self._plan = dataset, plan

    def place(self, index: int) -> str:
        return f"{type(self._dataset).__name__}[{index}]"

    def bad(self, index: int, problem: Exception) -> BadSampleError:
        return BadSampleError(bad_sample(self.place(index), problem, "Mend the sample"))

    def extents(self, indices: Array, keys: Array) -> None:
        return None

    def read(self, index: int, key: Array) -> None:
        return None

    def prepare(self, indices: Array, keys: Array) -> tuple[list[int], Array]:
        return indices.tolist(), keys

    def load(
        self, sheet: Any, at: int, record: Bytes | None, out: Array | None, worker: Worker
    ) -> Any:
        index, key = sheet[0][at], sheet[1][at : at + 1]
        worker.begin("read", index)
        try:
            sample = self._dataset[index]
        except MemoryError:
            raise
        except Exception as error:
            error.add_note(f"Raised by {self.place(index)}, while loading sample {index}.")
            raise BadSampleError(error) from None
        if not self._plan.rest:
            return sample
        worker.begin("transform", index)
        try:
            if not isinstance(sample, tuple | list):
                return self._transform(sample, key)
            items = (self._transform(sample[0], key), *sample[1:])
        except BadMediaError as problem:
            raise self.bad(index, problem) from None
        return sample._make(items) if hasattr(sample, "_make") else items

    def _transform(self, value: Any, key: Array) -> Any:
        # A step may work in place, and the value may be the data set's own storage.
        if isinstance(value, np.ndarray):
            value = np.array(channels_first(value), order="C")
        elif hasattr(value, "clone"):
            value = value.clone()
        return self._plan.finish(value, key)

    def load_many(
        self, sheet: Any, part: slice, records: Records, out: Array, worker: Worker
    ) -> Iterable[int]:
        return range(len(out))

    def complete(self, loaded: Any, indices: Array) -> Any:
        return loaded
