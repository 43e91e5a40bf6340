"""Fuse consecutive transforms into one program that runs without the GIL.

Their parameters depend only on a sample's size, boxes and key, and so are drawn for many samples
at once. One draw serves every field, and all the frames of a clip.
"""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array
from forebay.data.spec import Field, Path, Role
from forebay.media.points import Points
from forebay.transforms._boxes import SanitizeBoundingBoxes
from forebay.transforms._clips import StackFrames
from forebay.transforms._dialects import adapted
from forebay.transforms._draw import Draw, OperationList
from forebay.transforms._enclosing import Closing
from forebay.transforms._entries import ListItem
from forebay.transforms._floats import Normalize, Scaling, ToDtype, ToTensor, Unchanged
from forebay.transforms._pasted.tv_tensors import ImageType
from forebay.transforms._sample import Sample
from forebay.transforms._step import Shape, settle


class Fused:
    """A run of consecutive transforms, with no Python callable between them."""

    def __init__(self, entries: Sequence[ListItem]) -> None:
        self.entries = entries
        steps = [entry.step for entry in entries]
        self.stacks = any(isinstance(step, StackFrames) for step in steps)
        self.labels_getters = [
            s.labels_getter for s in steps if isinstance(s, SanitizeBoundingBoxes)
        ]
        self.closings = [step for step in steps if isinstance(step, Closing)]
        self.mask_dtype = next((s.mask for s in steps[::-1] if isinstance(s, ToDtype)), None)
        self.active: list[ListItem] = []
        """The entries that have work to do."""
        for entry in entries:
            # Normalize scales uint8 just as ToTensor does.
            previous = self.active[-1].step if self.active else None
            if isinstance(entry.step, Normalize) and isinstance(previous, ToTensor):
                self.active.pop()
                if previous._scales_16_bits:
                    settle(step := copy.copy(entry.step), _scales_16_bits=True)
                    self.active.append(dataclasses.replace(entry, step=step))
                    continue
            if not isinstance(entry.step, StackFrames | Unchanged):
                self.active.append(entry)
        self._adapted: dict[ImageType, Fused] = {}
        self._is_without_ending = False

    @functools.cached_property
    def _split(self) -> tuple[list[ListItem], list[ListItem]]:
        """The active entries for the host, and those that a GPU can run if the images are uint8."""
        ending: list[ListItem] = []
        beside: list[ListItem] = []
        for at, entry in reversed(list(enumerate(self.active))):
            if entry.step._leaves_pixels:
                beside.insert(0, entry)
                continue
            on_host, on_device = entry.step._for_device()
            if on_device is None:
                break
            ending.insert(0, dataclasses.replace(entry, step=on_device))
            before = self.active[:at] + [dataclasses.replace(entry, step=on_host)] * bool(on_host)
            gets_floats = Fused(before).result(Shape(3, None, False)).floats
            if isinstance(on_device, Scaling) and not gets_floats:
                return before + beside, ending
            if on_host:
                break
        return self.active, []

    @functools.cached_property
    def ending(self) -> "Fused":
        """The scaling of uint8, if only scaling and erasing follow it, and all of those."""
        return Fused(self._split[1])

    @functools.cached_property
    def without_ending(self) -> "Fused":
        """The same run, which leaves images as uint8 and still does all else to a sample."""
        run = Fused(self.entries)
        run.active, run._is_without_ending = self._split[0], True
        return run

    def unscaled(
        self, images: Mapping[Path, tuple[Field, int, Any]]
    ) -> tuple[tuple[Path, int], ...]:
        """Each image's channels after `without_ending`, or nothing if the ending cannot be left.

        `images` has the field, the channels and the dtype of each image of a sample.
        """
        are_bytes = all(np.uint8 == dtype and not f.is_raster for f, _, dtype in images.values())
        if not (are_bytes and self.ending.active):
            return ()
        return tuple(
            (path, self.result(Shape(channels, None, False)).channels)
            for path, (_, channels, _) in images.items()
        )

    def __str__(self) -> str:
        """Transforms that move pixels together are joined with a plus."""
        text, moved = "", False
        for entry in (entry for entry in self.active if entry.name):
            text += (" + " if moved and entry.step._moves else ", ") + entry.name
            moved = entry.step._moves
        return (text + ", StackFrames" if self.stacks else text)[2:]

    def result(self, shape: Shape) -> Shape:
        return functools.reduce(lambda shape, entry: entry.step._result(shape), self.active, shape)

    def for_type(self, image_type: ImageType) -> "Fused":
        """The same run, in which translations match their originals on this type of image."""
        if image_type not in self._adapted:
            run = Fused(adapted(self.entries, image_type))
            self._adapted[image_type] = run.without_ending if self._is_without_ending else run
        return self._adapted[image_type]

    def draw(
        self, sizes: Array, keys: Array, points: Sequence[Points] | None, first: Array | None = None
    ) -> OperationList:
        """`first` has the sizes of the samples' first pictures, if `sizes` are another field's."""
        drawn, everyone = OperationList(sizes, points, first), np.arange(len(sizes))
        for entry in self.active:
            entry.step._draw(Draw(drawn, everyone, derive(keys, entry.number)))
        drawn.finish()
        return drawn

    @property
    def reads_boxes(self) -> bool:
        return any(entry.step._reads_boxes for entry in self.active)

    @property
    def needs_one_size(self) -> bool:
        """Whether images of different sizes would be moved differently."""
        for entry in self.active:
            if entry.step._counts_pixels or entry.step._result(Shape(3, None, False)).size:
                return entry.step._counts_pixels and not entry.step._evens_sizes
        return False

    def layout(self, field: Field, frames: int, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of a field's result, from the channels, height and width of a frame."""
        if not field.timed:
            return tuple(shape[1:] if field.role is Role.MASK else shape)
        return (frames * shape[0], *shape[1:]) if self.stacks else (frames, *shape)

    def set_points(self, sample: Sample, moved: Mapping[Path, list[Array]], at: int) -> None:
        """Give the sample its moved boxes and keypoints, once its masks have been moved."""
        for path, rows in moved.items():
            sample.set_points(path, rows[at])
        if self.labels_getters:
            sample.drop_boxes(self.labels_getters)
        for closing in self.closings:
            closing._finish(sample)
