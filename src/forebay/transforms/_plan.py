"""Compile a transform list, once, into the least work that gives its result.

A plan has a chain of transforms for each view. The user's functions cut a chain into runs of
forebay's own transforms. The clip tells storage which frames to read, and the first run tells the
decoder which pixels are needed.
"""

import dataclasses
import importlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array
from forebay.data.spec import Field, Path, Role, Spec
from forebay.errors import UsageError
from forebay.transforms._buckets import BucketSizes, CropToBucket
from forebay.transforms._chain import Chain, chosen_branch
from forebay.transforms._clips import Clip, StackFrames
from forebay.transforms._entries import ListItem, flatten, for_pixels, for_rgb_bytes
from forebay.transforms._expansion import expanded
from forebay.transforms._forms import as_numpy, size_of, tuple_like
from forebay.transforms._functions import Function
from forebay.transforms._fused import Fused
from forebay.transforms._mirroring import Mirrored, swap_sides
from forebay.transforms._mixing import BatchStep, Mix
from forebay.transforms._padding import PadBatch, mark_for_padding, named_mask_fill
from forebay.transforms._sample import (
    InBatch,
    Reserve,
    Sample,
    Unstacked,
    at_path,
    replaced,
    with_plain_planes,
)
from forebay.transforms._settings import settings, settings_pattern
from forebay.transforms._step import Shape
from forebay.transforms._unmarked import of_size
from forebay.transforms._unscaled import UnscaledImage, UnscaledSample
from forebay.transforms._views import TenCrop, UniformClips, Views

# No transform of a list has this number, so a list draws the same with buckets as without.
_BUCKET_NUMBER = (1 << 31) - 1


class Plan:
    """A compiled transform list. `spec` describes the samples, if they come from a store.

    A plan that `leaves_endings` for a GPU may give an `UnscaledSample` in place of a sample.
    """

    def __init__(
        self, entries: list[ListItem], spec: Spec | None, leaves_endings: bool = False
    ) -> None:
        self.entries, self.spec, self.leaves_endings = entries, spec, leaves_endings
        self.buckets: BucketSizes = next(
            (entry.step.buckets for entry in entries if isinstance(entry.step, CropToBucket)), ()
        )
        self.padding = next((e.step for e in entries if isinstance(e.step, PadBatch)), None)
        entries = [entry for entry in entries if entry.step is not self.padding]
        self.mixing = [entry for entry in entries if entry.holds(BatchStep)]
        """The transforms for whole batches."""
        entries = entries[: len(entries) - len(self.mixing)]
        views = [entry for entry in entries if isinstance(entry.step, Views)]
        self.is_tuple = bool(views)
        self.chains: list[Chain] = []
        self.outputs: list[slice | int] = []
        """For each item of the result, the chains along its axis of views, or its one chain."""
        for steps in _lists_of(entries, views[0]) if views else [entries]:
            first = len(self.chains)
            has_axis = any(isinstance(entry.step, TenCrop | UniformClips) for entry in steps)
            # Views along an axis share a dtype, and a function may give each of them another.
            may_differ = has_axis and any(entry.holds(Function) for entry in steps)
            self.chains += (Chain(s, leaves_endings and not may_differ) for s in _stacked(steps))
            self.outputs.append(slice(first, len(self.chains)) if has_axis else first)
        has_more = views or self.mixing or self.padding or self.chains[0].tail
        self._is_one_run = self.outputs == [0] and not has_more
        self._mask_fills = [named_mask_fill(e.step for e in chain.entries) for chain in self.chains]
        getters = self.chains[0].head.labels_getters
        self.is_quick = self._is_one_run and all(getter == "default" for getter in getters)
        self.is_quick &= not self.chains[0].head.closings
        chained = [entry for chain in self.chains for entry in chain.entries]
        self._for_time = [e for e in chained if isinstance(e.step, Clip | StackFrames)]
        if misplaced := next((entry for entry in chained if entry.holds(BatchStep)), None):
            raise UsageError(f"{misplaced.name} mixes whole batches, so it must stand last.")
        if self.padding and self.mixing:
            raise UsageError(
                f"{self.mixing[0].name} would mix one image's padding into another, so it cannot "
                "go with pad=. Use buckets= or a crop, which give a batch one size."
            )
        if spec:
            self._check_has_time(spec.fields)
        if spec and self.padding:
            self.padding.check(spec)
        steps = [entry.step for entry in self.all_entries()]
        self.has_functions = any(isinstance(step, Function) for step in steps)
        self.needs_image = any(not isinstance(step, Function) or step.needs_image for step in steps)
        if self.has_functions:
            importlib.import_module("torch")  # Now, and not on a worker that a timeout is watching.

    @classmethod
    def of(
        cls,
        transform: Any,
        spec: Spec | None,
        *,
        buckets: BucketSizes = (),
        crops_at_random: bool = False,
        pad: int | None = None,
    ) -> "Plan":
        """Compile `transform`, after the crop to one of the `buckets` and before any padding."""
        entries = expanded(flatten(transform), spec)
        if is_rgb := bool(spec and spec.has_only_rgb_bytes):
            entries = for_rgb_bytes(entries)
        entries = for_pixels(entries, is_rgb=is_rgb or spec is None)
        if buckets:
            entries.insert(0, ListItem(CropToBucket(buckets, crops_at_random), _BUCKET_NUMBER))
        if pad:
            entries.append(ListItem(PadBatch(pad), len(entries)))
        return cls(entries, spec)

    def _check_has_time(self, fields: Iterable[Field]) -> None:
        if self._for_time and not any(field.timed for field in fields):
            raise UsageError(
                f"{self._for_time[0].name} needs a pack of videos, or samples with an fb.Video. "
                "Folders of images become videos when they are packed with frames=True."
            )

    def all_entries(self) -> Iterator[ListItem]:
        """Yield each transform once, with `Views` and choices replaced by their contents."""
        coming = self.entries[::-1]
        while coming:
            if (entry := coming.pop()).lists:
                coming += [inner for nested in entry.lists for inner in nested][::-1]
            else:
                yield entry

    def __str__(self) -> str:
        texts = [
            str(self.chains[at])
            if isinstance(at, int)
            else f"{at.stop - at.start} views of {self.chains[at.start]}"
            for at in self.outputs
        ]
        last = [entry.name for entry in self.mixing]
        last += [f"padded to multiples of {self.padding.multiple}"] if self.padding else []
        return ", ".join(filter(None, [" | ".join(texts), *last]))

    @property
    def settings(self) -> str:
        return settings(self.entries)

    def had_settings(self, text: str) -> bool:
        """Whether this forebay or an earlier one would have written these for the same list."""
        return re.fullmatch(settings_pattern(self.entries), text) is not None

    def guess(self, source: Shape) -> tuple[int, int]:
        """Estimate an image's final bytes over all views, and its largest intermediate bytes.

        This assumes that functions only make floats, and that random resizes keep the size.
        """

        def nbytes(shape: Shape) -> int:
            return shape.channels * math.prod(shape.size or (0,)) * (4 if shape.floats else 1)

        total = most = 0
        for chain in self.chains:
            shape = source
            for part in (chain.head, *chain.tail):
                for entry in part.active if isinstance(part, Fused) else ():
                    result = entry.step._result(shape)
                    shape = result._replace(size=result.size or shape.size)
                    most = max(most, nbytes(shape))
            shape = shape._replace(floats=shape.floats or bool(chain.tail))
            total += nbytes(shape)
            if self.padding:  # The sample is held as it is, and again when it is padded.
                total += self.padding.guess(shape.size or (0, 0), nbytes(shape))
        return total, most

    def apply(
        self, tree: Any, key: Array, reserve: Reserve | None = None, *, keeps_wrappers: bool = False
    ) -> Any:
        """Run all transforms on a sample that is decoded whole. Raises `BadMediaError`.

        With `keeps_wrappers` and no transform, a sample with a library's marks stays as it is.
        """
        sample = Sample.of(tree, needs_image=self.needs_image)
        sample.reserve = reserve
        self._check_has_time(sample.fields.values())
        if not self.entries and (not sample.is_marked or (keeps_wrappers and sample.is_wrapped)):
            return tree if sample.is_marked else with_plain_planes(tree)
        views = [chain.start(sample.copy(), key) for chain in self.chains]
        return self.finish(views, key, reserve)

    def finish(self, views: list[Sample], key: Array, reserve: Reserve | None = None) -> Any:
        """Run each chain's tail on the result of its head, and join the views into one sample."""
        for view in views:
            view.reserve = reserve
        views = [chain.finish(view, key) for chain, view in zip(self.chains, views, strict=True)]
        if self.mixing and _cannot_be_mixed(views[0]):
            raise UsageError(f"{self.mixing[0].name} cannot mix masks, boxes or keypoints.")
        sample = self.arrange([self._item(views, at) for at in self.outputs], views)
        images = self.unscaled_images(views) if self.leaves_endings else ()
        return UnscaledSample(sample, images) if images else sample

    def unscaled_images(self, views: list[Sample]) -> tuple[UnscaledImage, ...]:
        """The views' unscaled images, with the paths that `arrange` gives them."""
        images, depth = [], 0 if _stays_whole(views[0]) else 1
        for number, at in enumerate(self.outputs):
            first, count = (at, 1) if isinstance(at, int) else (at.start, at.stop - at.start)
            for path, channels in views[first].unscaled:
                arranged = (*path[:depth], number, *path[depth:]) if self.is_tuple else path
                images.append(UnscaledImage(arranged, first, channels, count))
        return tuple(images)

    def _item(self, views: list[Sample], at: slice | int) -> Any:
        """The result of one view, or those of several along an axis."""
        first = at if isinstance(at, int) else at.start
        if self.padding:
            views[first].find_image_in_dict()
        item = views[at].result() if isinstance(at, int) else _stack(views[at])
        if not self.padding:
            return item
        return mark_for_padding(item, views[first], self.padding.multiple, self._mask_fills[first])

    def finish_quickly(
        self,
        fields: Mapping[Path, Field],
        values: dict[Path, Any],
        points: dict[Path, Array],
        unstacked: Sequence[Path],
    ) -> dict[Path, Any] | None:
        """The values of the sample that `finish` would give, or `None` if only `finish` can tell.

        Call it only if `is_quick`. It takes a third of the time, all of which holds the GIL.
        `values` has the transformed images, and `points` the moved boxes and keypoints.
        """
        moved = {path: rows.reshape(values[path].shape) for path, rows in points.items()}
        values = values | moved
        for path, rows in moved.items():
            if isinstance(rows, Mirrored):
                values |= swap_sides(path, fields[path], rows, values)
        ragged = {path: np.asarray(values[path]).view(Unstacked) for path in unstacked}
        if self.chains[0].head.labels_getters:
            boxes, *others = points.values()
            kept = boxes[:, 0] == boxes[:, 0]  # Dropped boxes are NaN.
            if others or any(len(array) != len(kept) for array in ragged.values()):
                return None
            ragged = {path: array[kept] for path, array in ragged.items()}
        return values | ragged

    def mix(self, batch: Any, key: Array, classes: int, later: Mapping[Path, list[Mix]]) -> Any:
        """Run the transforms for batches, with the key of the batch's first sample."""
        coming, given = [(entry, key) for entry in self.mixing], batch
        while coming:
            entry, key = coming.pop(0)
            subkey = derive(key, entry.number)
            if entry.lists:
                branch = entry.lists[chosen_branch(entry, subkey)]
                coming[:0] = [(inner, subkey) for inner in branch]
            else:
                rng = np.random.default_rng(int(subkey[0]))
                batch = entry.step._apply(batch, classes, rng, later)
        if self.mixing and batch is given:
            first = next(e.step for e in self.all_entries() if isinstance(e.step, BatchStep))
            return first._apply(batch, classes, None, later)
        return batch

    def arrange(self, items: list[Any], views: list[Sample]) -> Any:
        """Combine views as a tuple of dicts, or else as a tuple in place of each moved item."""
        if not self.is_tuple:
            return items[0]
        if _stays_whole(views[0]):
            return tuple(items)
        moved = {path[0] for v in views for path in (*v.fields, *v.sanitized, *v.followers)}
        parts = enumerate(zip(*items, strict=True))
        return tuple_like(items[0], [part if at in moved else part[0] for at, part in parts])


def _stays_whole(view: Sample) -> bool:
    """Whether each view is an item of the result, and not a part of each item that moves."""
    return isinstance(view.tree, Mapping) or () in view.fields


def _cannot_be_mixed(sample: Sample) -> bool:
    if sample.paths(Role.MASK, Role.BOXES, Role.KEYPOINTS):
        return True
    planes = [item for item in sample.unmarked().items() if getattr(item[1], "ndim", 0) > 1]
    images = sample.paths(Role.IMAGE) if planes else []
    return any(any(of_size(planes, size_of(sample.values[path]))) for path in images)


def _lists_of(entries: list[ListItem], views: ListItem) -> list[list[ListItem]]:
    at = entries.index(views)
    lists = [[*entries[:at], *view, *entries[at + 1 :]] for view in views.lists]
    if any(isinstance(entry.step, Views) for steps in lists for entry in steps):
        raise UsageError("A transform list can hold only one Views.")
    return lists


def _stacked(entries: list[ListItem]) -> Iterator[list[ListItem]]:
    """Yield a list for each index on the views axis: every crop of the first clip, and so on."""
    for at, entry in enumerate(entries):
        if isinstance(entry.step, TenCrop | UniformClips):
            for steps in entry.step._lists():
                expanded = (dataclasses.replace(entry, step=step) for step in steps)
                yield from _stacked([*entries[:at], *expanded, *entries[at + 1 :]])
            return
    yield entries


def _stack(views: list[Sample]) -> Any:
    results = [view.result() for view in views]

    problem = "The ten crops have kept different boxes. Remove the transform that drops them."
    for path in views[0].sanitized:
        if not all(np.array_equal(*(at_path(r, path) for r in (results[0], e))) for e in results):
            raise UsageError(problem)

    def stacked(values: list[Any]) -> Any:
        if isinstance(values[0], InBatch):
            return values[0]
        if isinstance(values[0], Mapping):
            return {name: stacked([value[name] for value in values]) for name in values[0]}
        if len({np.shape(value) for value in values}) > 1:
            raise UsageError(problem)
        if isinstance(values[0], Unstacked):
            return np.stack(values).view(Unstacked)
        return np.stack(list(map(as_numpy, values)))

    paths = {path for view in views for path in (*view.fields, *view.followers)}
    return replaced(results[0], {p: stacked([at_path(r, p) for r in results]) for p in paths})
