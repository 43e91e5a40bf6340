"""Samples of a pack, whole, one at a time. The faster recipes for its kinds build on this one."""

from collections.abc import Iterable
from typing import Any

from forebay._system.arrays import Array, Bytes
from forebay.data.stores.protocol import Extents, Store
from forebay.loader.recipe import BadSampleError, Records, Slot, Worker
from forebay.loader.scratch import Scratch
from forebay.loader.whole_samples import transform_sample
from forebay.media.images import BadMediaError
from forebay.memory.budget import Reservation
from forebay.transforms._plan import Plans

# Decoded, as planes, a view's own copy, and interleaved for the resize.
_BYTES_A_PIXEL = 12


class StoreRecipe:
    slots: tuple[Slot, ...] = ()
    chunk_samples = 32
    bundles = False
    scratch: Scratch
    """Set by the engine, once it knows what the budget allows."""

    def __init__(self, store: Store, plans: Plans) -> None:
        self.store, self.plans = store, plans
        self.runs_user_code = any(plan.has_callables for plan in plans.each)
        self._kinds = {
            field.name if store.spec.named else at: str(field.role)
            for at, field in enumerate(store.spec.fields)
            if field.role.has_pixels and not field.timed
        }

    def longest_read(self) -> int:
        return self.store.longest_record

    def most_scratch(self) -> int | None:
        """What the most demanding sample needs of `scratch`, if that is known."""
        return 0

    def thread_bytes(self) -> int:
        """What each thread may allocate besides."""
        codecs: list[Any] = [c for c in self.store.codecs if c.field.role.has_pixels]
        return _BYTES_A_PIXEL * sum(int(c.sizes(slice(None)).prod(axis=1).max()) for c in codecs)

    def hold_all(self, reservation: Reservation) -> bool:
        """Keep all of the data in memory, if that is faster and the budget allows."""
        return False

    def place(self, index: int) -> str:
        return self.store.place(index)

    def bad(self, index: int, problem: BadMediaError) -> BadSampleError:
        return BadSampleError(self.store.bad(index, problem))

    def extents(self, indices: Array, keys: Array) -> Extents | None:
        return self.store.extents(indices)

    def read(self, indices: Array, keys: Array) -> Bytes | None:
        try:
            extents = self.extents(indices, keys)
            return extents and self.store.fetch(*(column.item() for column in extents))
        except BadMediaError as problem:
            raise self.bad(indices.item(), problem) from None

    def prepare(self, indices: Array, keys: Array) -> Any:
        return indices, keys

    def load_many(
        self, sheet: Any, part: slice, records: Records | None, out: list[Array], worker: Worker
    ) -> Iterable[int]:
        return range(part.stop - part.start)

    def load(
        self, sheet: Any, at: int, record: Bytes | None, out: list[Array] | None, worker: Worker
    ) -> Any:
        assert record is not None
        index = int(sheet[0][at])
        worker.begin("decode", index)
        try:
            self.store.check(index, record)
            sample = self.store.sample(index, record)
            worker.begin("transform", index)
            return transform_sample(self.plans, sample, sheet[1][at : at + 1], self._kinds)
        except BadMediaError as problem:
            raise self.bad(index, problem) from None

    def complete(self, loaded: Any, indices: Array) -> Any:
        return loaded
