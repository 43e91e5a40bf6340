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
from typing import Any, cast

import numpy as np

from forebay._keyed import derive, uniform
from forebay._system.arrays import Array
from forebay.data.spec import Field, Path, Role, Spec
from forebay.errors import UsageError
from forebay.transforms._choices import choose
from forebay.transforms._clips import Clip, StackFrames
from forebay.transforms._decoded import apply_fused
from forebay.transforms._entries import ListItem, flatten, for_pixels, for_rgb_bytes
from forebay.transforms._floats import Normalize, Scaling, ToDtype
from forebay.transforms._forms import as_numpy, size_of, tuple_like
from forebay.transforms._functions import Function
from forebay.transforms._fused import Fused
from forebay.transforms._mirroring import Mirrored, swap_sides
from forebay.transforms._mixing import BatchStep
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
from forebay.transforms._views import TenCrop, UniformClips, Views


class Chain:
    """The transforms of one view. `head` is the run before the first function, and may be empty."""

    def __init__(self, entries: Sequence[ListItem]) -> None:
        self.entries = entries
        self.clip: ListItem | None = None
        first: list[ListItem] = []
        runs: list[ListItem | list[ListItem]] = [first]
        for entry in entries:
            run = runs[-1]
            if isinstance(entry.step, Clip):
                if self.clip or run is not first or Fused(first).stacks:
                    raise UsageError(
                        "Give one clip, and put it before StackFrames and any callable."
                    )
                self.clip = entry
            elif entry.holds(Function):
                runs.append(entry)
            # A run changes the dtype of masks last, so no padding may follow that within it.
            elif isinstance(run, list) and not (
                getattr(entry.step, "_moves", False)
                and any(isinstance(e.step, ToDtype) for e in run)
            ):
                run.append(entry)
            else:
                runs.append([entry])
        self.head = Fused(first)
        self.tail = [Fused(run) if isinstance(run, list) else run for run in runs[1:]]
        forks = (run for run in runs if isinstance(run, ListItem))
        self._branches = {fork.number: list(map(Chain, fork.lists)) for fork in forks}

    def __str__(self) -> str:
        parts = (self.clip, self.head, *self.tail)
        names = (part.name if isinstance(part, ListItem) else str(part) for part in parts if part)
        return ", ".join(filter(None, names))

    def frames(self, counts: Array, keys: Array) -> Array | None:
        """Return the N×length frame indices for videos with `counts` frames, or `None` for all."""
        if self.clip is None:
            return None
        return self.clip.step._choose(counts, derive(keys, self.clip.number))  # type: ignore[no-any-return]

    def finish(self, sample: Sample, key: Array) -> Sample:
        """Run what follows the head. `key` is an array of the sample's one key."""
        for part in self.tail:
            if isinstance(part, Fused):
                apply_fused(part, sample, key)
            elif isinstance(part.step, Function):
                part.step.apply(sample, derive(key, part.number))
            else:
                fork_key = derive(key, part.number)
                chain = self._branches[part.number][_branch(part, fork_key)]
                chain.finish(chain.start(sample, fork_key), fork_key)
        return sample

    def start(self, sample: Sample, key: Array) -> Sample:
        """Take the clip from a fully decoded sample, and run the head on it."""
        if self.clip:
            frames = sample.common_frames()
            self.clip.step._check(frames)
            sample.take_frames(cast(Array, self.frames(np.array([frames]), key))[0])
        if self.head.entries:
            apply_fused(self.head, sample, key)
        return sample


def _branch(choice: ListItem, key: Array) -> int:
    return int(choose(uniform(key, 1)[:, 0], choice.step.weights)[0])


class Plan:
    """A compiled transform list. `spec` describes the samples, if they come from a store."""

    def __init__(self, entries: list[ListItem], spec: Spec | None) -> None:
        self.entries, self.spec = entries, spec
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
            self.chains += map(Chain, _stacked(steps))
            has_axis = any(isinstance(entry.step, TenCrop | UniformClips) for entry in steps)
            self.outputs.append(slice(first, len(self.chains)) if has_axis else first)
        self._is_one_run = self.outputs == [0] and not (views or self.mixing or self.chains[0].tail)
        getters = self.chains[0].head.labels_getters
        self.is_quick = self._is_one_run and all(getter == "default" for getter in getters)
        chained = [entry for chain in self.chains for entry in chain.entries]
        self._for_time = [e for e in chained if isinstance(e.step, Clip | StackFrames)]
        if misplaced := next((entry for entry in chained if entry.holds(BatchStep)), None):
            raise UsageError(f"{misplaced.name} mixes whole batches, so it must stand last.")
        if spec:
            self._check_has_time(spec.fields)
        steps = [entry.step for entry in self.all_entries()]
        self.has_functions = any(isinstance(step, Function) for step in steps)
        self.needs_image = any(not isinstance(step, Function) or step.needs_image for step in steps)
        if self.has_functions:
            importlib.import_module("torch")  # Now, and not on a worker that a timeout is watching.

    @classmethod
    def of(cls, transform: Any, spec: Spec | None) -> "Plan":
        entries = flatten(transform)
        if is_rgb := bool(spec and spec.has_only_rgb_bytes):
            entries = for_rgb_bytes(entries)
        return cls(for_pixels(entries, is_rgb=is_rgb or spec is None), spec)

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
        return ", ".join(filter(None, [" | ".join(texts), *(e.name for e in self.mixing)]))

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
            total += nbytes(shape._replace(floats=shape.floats or bool(chain.tail)))
        return total, most

    def without_scaling(self) -> tuple["Plan", Array] | None:
        """Split off a final scaling of uint8 RGB, if any: the rest, and the 2×3 means and stds."""
        head = self.chains[0].head
        if not (self._is_one_run and head.active):
            return None
        *before, last = head.active
        shape = Fused(before).result(Shape(3, None, False))
        if not isinstance(last.step, Scaling) or shape.floats or shape.size is None:
            return None
        if shape.channels != 3 or len(pairs := last.step._pairs) not in (1, 3):
            return None
        if isinstance(last.step, Normalize):
            last.step._check_unit_range()
        return Plan(before, self.spec), np.broadcast_to(pairs, (3, 2)).T.astype(np.float32)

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
        items = [
            views[at].result() if isinstance(at, int) else _stack(views[at]) for at in self.outputs
        ]
        return self.arrange(items, views)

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

    def mix(self, batch: Any, key: Array, classes: int) -> Any:
        """Run the transforms for batches, with the key of the batch's first sample."""
        coming, given = [(entry, key) for entry in self.mixing], batch
        while coming:
            entry, key = coming.pop(0)
            subkey = derive(key, entry.number)
            if entry.lists:
                coming[:0] = [(inner, subkey) for inner in entry.lists[_branch(entry, subkey)]]
            else:
                batch = entry.step._apply(batch, classes, np.random.default_rng(int(subkey[0])))
        if self.mixing and batch is given:
            first = next(e.step for e in self.all_entries() if isinstance(e.step, BatchStep))
            return first._apply(batch, classes, None)
        return batch

    def arrange(self, items: list[Any], views: list[Sample]) -> Any:
        """Combine views as a tuple of dicts, or else as a tuple in place of each moved item."""
        if not self.is_tuple:
            return items[0]
        if isinstance(views[0].tree, Mapping) or () in views[0].fields:
            return tuple(items)
        moved = {path[0] for v in views for path in (*v.fields, *v.sanitized, *v.followers)}
        parts = enumerate(zip(*items, strict=True))
        return tuple_like(items[0], [part if at in moved else part[0] for at, part in parts])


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
