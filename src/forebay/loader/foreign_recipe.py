"""Any map-style data set: call it on threads, and transform the first item of each sample."""

from collections.abc import Iterable
from typing import Any

from forebay._system.arrays import Array, Bytes
from forebay.data.skip_policy import bad_sample
from forebay.loader.recipe import BadSampleError, Records, Slot, Worker
from forebay.loader.whole_samples import transform_sample
from forebay.media.images import BadMediaError
from forebay.transforms._plan import Plans


class ForeignRecipe:
    slots: tuple[Slot, ...] = ()
    chunk_samples = 32
    bundles = False
    runs_user_code = True

    def __init__(self, dataset: Any, plans: Plans) -> None:
        self._dataset, self.plans = dataset, plans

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
            return transform_sample(self.plans, sample, key)
        except BadMediaError as problem:
            raise self.bad(index, problem) from None

    def load_many(
        self, sheet: Any, part: slice, records: Records | None, out: list[Array], worker: Worker
    ) -> Iterable[int]:
        return range(part.stop - part.start)

    def complete(self, loaded: Any, indices: Array) -> Any:
        return loaded
