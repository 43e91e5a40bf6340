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


def transform_sample(plan: Plan, sample: Any, key: Array) -> Any:
    """Run the plan on the first item of a tuple or list, or else on the whole sample."""
    if not plan.rest:
        return sample
    is_several = isinstance(sample, tuple | list)
    value = sample[0] if is_several else sample
    # A step may work in place, and the value may be the data set's own storage.
    if isinstance(value, np.ndarray):
        value = np.array(channels_first(value), order="C")
    elif hasattr(value, "clone"):
        value = value.clone()
    value = plan.finish(value, key)
    if not is_several:
        return value
    return sample._make([value, *sample[1:]]) if hasattr(sample, "_make") else (value, *sample[1:])


class ForeignRecipe:
    slots: tuple[Slot, ...] = ()
    chunk_samples = 32
    bundles = stacks_views = False
    runs_user_code = True

    def __init__(self, dataset: Any, plan: Plan) -> None:
        self._dataset, self.plan = dataset, plan

    def place(self, index: int) -> str:
        return f"{type(self._dataset).__name__}[{index}]"

    def bad(self, index: int, problem: BadMediaError) -> BadSampleError:
        return BadSampleError(bad_sample(self.place(index), problem, "Mend the sample"))

    def extents(self, indices: Array, keys: Array) -> None:
        return None

    def read(self, indices: Array, keys: Array) -> None:
        return None

    def prepare(self, indices: Array, keys: Array) -> tuple[list[int], Array]:
        return indices.tolist(), keys

    def load(
        self, sheet: Any, at: int, record: Bytes | None, out: list[Array] | None, worker: Worker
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
        worker.begin("transform", index)
        try:
            return transform_sample(self.plan, sample, key)
        except BadMediaError as problem:
            raise self.bad(index, problem) from None

    def load_many(
        self, sheet: Any, part: slice, records: Records | None, out: list[Array], worker: Worker
    ) -> Iterable[int]:
        return range(part.stop - part.start)

    def complete(self, loaded: Any, indices: Array) -> Any:
        return loaded
