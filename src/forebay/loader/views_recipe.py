"""Several views of an image or a video, from one read. An image is decoded once too."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.stores.protocol import Extents, Store
from forebay.loader.clip_recipe import ClipRecipe
from forebay.loader.image_recipe import ImageRecipe
from forebay.loader.recipe import Slot, Worker
from forebay.loader.store_recipe import StoreRecipe
from forebay.media.images import BadMediaError
from forebay.transforms._plan import Plans


class _Views(StoreRecipe):
    """`views` has a recipe for each plan."""

    def __init__(self, store: Store, plans: Plans, views: Sequence[StoreRecipe]) -> None:
        super().__init__(store, plans)
        self._views = views
        slots = []
        for group in plans.groups:
            own = {
                view.slots for view in ([views[group]] if isinstance(group, int) else views[group])
            }
            axis = () if isinstance(group, int) else (group.stop - group.start,)
            slots += [Slot((*axis, *slot.shape), slot.dtype) for slot in own.pop() if not own]
        self.slots = tuple(slots) if len(slots) == len(plans.groups) else ()

    def most_scratch(self) -> int | None:
        needs = [view.most_scratch() for view in self._views]
        return None if None in needs else max(filter(None, needs), default=0)

    def thread_bytes(self) -> int:
        return max(view.thread_bytes() for view in self._views)

    def prepare(self, indices: Array, keys: Array) -> list[Any]:
        return [view.prepare(indices, keys) for view in self._views]

    def _targets(self, out: list[Array] | None) -> list[Any]:
        if not out:
            return [None] * len(self._views)
        pairs = zip(self.plans.groups, out, strict=True)
        return [view for at, slot in pairs for view in ([slot] if isinstance(at, int) else slot)]

    def complete(self, loaded: Any, indices: Array) -> Any:
        if self.slots:
            loaded = tuple(loaded) if self.plans.is_tuple else loaded[0]
        return loaded, self.store.labels[indices].astype(np.int64)


class ImageViews(_Views):
    chunk_samples = 8

    def __init__(self, store: Store, plans: Plans) -> None:
        self._images = [ImageRecipe(store, plans, plan) for plan in plans.each]
        super().__init__(store, plans, self._images)

    def load(
        self, sheet: Any, at: int, record: Bytes | None, out: list[Array] | None, worker: Worker
    ) -> Any:
        assert record is not None
        views, first = list(zip(self._images, sheet, strict=True)), self._images[0]
        try:
            need = max([first.need(sheet[0], at, record, worker), *(s.rows[at, 1] for s in sheet)])
            with self.scratch.lend(worker, int(need)) as scratch:
                boxes = filter(None, (view.region(own, at) for view, own in views))
                sides = list(zip(*boxes, strict=True))
                box = [*map(min, sides[:2]), *map(max, sides[2:])]
                decoded = first.decode(sheet[0], at, record, box, scratch, worker)
                results = [
                    view.transform(own, at, *decoded, target)
                    for (view, own), target in zip(views, self._targets(out), strict=True)
                ]
            return None if out else self.plans.arrange(results)
        except BadMediaError as problem:
            raise self.bad(int(sheet[0].rows[at, 0]), problem) from None


class ClipViews(_Views):
    chunk_samples = 1

    def __init__(self, store: Store, plans: Plans) -> None:
        self._clips = [ClipRecipe(store, plans, plan) for plan in plans.each]
        super().__init__(store, plans, self._clips)

    def _extents(self, indices: Array, keys: Array) -> tuple[Extents, Array]:
        """All that any view needs, and where in that each view's own part starts."""
        files, starts, lengths = map(
            np.stack, zip(*(clip.extents(indices, keys) for clip in self._clips), strict=True)
        )
        first = starts.min(axis=0)
        return Extents(files[0], first, (starts + lengths).max(axis=0) - first), starts - first

    def extents(self, indices: Array, keys: Array) -> Extents:
        return self._extents(indices, keys)[0]

    def prepare(self, indices: Array, keys: Array) -> list[Any]:
        return [super().prepare(indices, keys), self._extents(indices, keys)[1]]

    def load(
        self, sheet: Any, at: int, record: Bytes | None, out: list[Array] | None, worker: Worker
    ) -> Any:
        assert record is not None
        results = []
        for clip, own, starts, target in zip(self._clips, *sheet, self._targets(out), strict=True):
            clip.scratch = self.scratch
            wanted = None if target is None else [target]
            results.append(clip.load(own, at, record[starts[at] :], wanted, worker))
        return None if out else self.plans.arrange(results)
